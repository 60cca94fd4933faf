"""Detection and enforcement of the CPU core limit."""

import math
import os
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from .library_threads import limit_library_threads
from .ordered_map import ReserveMemory


def count_available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def read_cgroup_cpu_quota(root: Path = Path("/sys/fs/cgroup"), cgroup_file: Path = Path("/proc/self/cgroup")) -> float:
    """Return the CPU quota of this process's cgroups in cores, or infinity if there is none."""
    directories = {root, root / "cpu"}
    with suppress(OSError):
        for line in cgroup_file.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                relative_path = Path(group.lstrip("/"))
                directories |= {root / controllers / ancestor for ancestor in (relative_path, *relative_path.parents)}
    quotas = [math.inf]
    for directory in directories:
        for filenames in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):
                quota, period = map(int, " ".join((directory / name).read_text() for name in filenames).split())
                quotas.append(quota / period if quota > 0 else math.inf)
    return min(quotas)


def resolve_thread_count(requested: int | None) -> int:
    """Return `requested`, or else the cgroup quota rounded up, capped at the number of available cores."""
    return math.ceil(min(count_available_cores(), requested or read_cgroup_cpu_quota()))


class CpuLimiter:
    """A context manager held during CPU-bound work, so that at most `core_count` threads do such work at once."""

    def __init__(self, requested_threads: int | None) -> None:
        self.core_count = resolve_thread_count(requested_threads)
        self._semaphore = threading.Semaphore(self.core_count) if self.core_count < count_available_cores() else None
        self.decoder_threads = max(self.core_count // 2, 1)
        # With two threads x264 encodes in the background, which would exceed a --threads limit.
        self.encoder_threads = self.decoder_threads if self._semaphore else max(self.decoder_threads, 2)

    def __enter__(self) -> None:
        if self._semaphore:
            self._semaphore.acquire()

    def __exit__(self, *error: object) -> None:
        if self._semaphore:
            self._semaphore.release()

    def run_decoder[Result](self, load: Callable[[ReserveMemory], Result], reserve: ReserveMemory) -> Result:
        """Call `load` while holding a core. The core is released during `reserve`, or the oldest image could starve."""
        if not self._semaphore:
            return load(reserve)

        def reserve_without_core(size_bytes: int) -> None:
            self.__exit__()
            try:
                reserve(size_bytes)
            finally:
                self.__enter__()

        with self:
            return load(reserve_without_core)

    def limit_libraries(self, concurrency: int) -> AbstractContextManager[None]:
        """Limit the image libraries to one thread if `concurrency` images already run in parallel."""
        return limit_library_threads(
            1 if concurrency > 1 else self.core_count, include_decoders=self._semaphore is not None
        )
