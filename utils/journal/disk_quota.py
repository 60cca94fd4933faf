"""`--max-disk`: keeping a run directory below a size by removing its oldest results, each as a whole."""

import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from ..concurrency.scheduler import start_daemon_thread
from ..core import log
from ..core.errors import OutputError
from ..core.text import format_count
from ..sinks.video_encoder import is_finished_recording
from ..storage.atomic_files import PARTIAL_SUFFIX, has_concurrent_runs, is_run_active
from ..storage.manifest import MANIFEST_FILENAME, ManifestEntry
from ..storage.run_directory import RunDirectory

QUOTA_SCAN_SECONDS, QUOTA_POLL_SECONDS = 0.1, 0.02
QUOTA_POLL_TO_SCAN_RATIO = 50  # a directory of millions of label files is measured less often, for 2% of a core
TRIGGER_FRACTION, TARGET_FRACTION = 0.95, 0.9  # of the cap: trimming starts at the first, and goes down to the second
OVERFLOW_SECONDS = 10.0  # for how long files that are still being written may exceed the cap
ORIGINAL_COPY_PREFIXES = ("sorted/", "dataset/")


@dataclass
class FileGroup:
    """The files of one input, frame, event, recording or rotated table."""

    sizes: dict[str, int] = field(default_factory=dict)  # in bytes, by path
    modified_ns: int = 0
    is_open: bool = False


class DiskQuota:
    def __init__(self, run_directory: RunDirectory, max_bytes: int, stop_run: Callable[[], None]) -> None:
        self._run_directory, self._max_bytes, self._stop_run = run_directory, max_bytes, stop_run
        self._trigger_bytes = int(max_bytes * TRIGGER_FRACTION)
        self._removed_count = 0
        self._overflow_start: float | None = None  # by time.monotonic
        self._error: Exception | None = None
        self._modified_files: set[tuple[str, int]] = set()  # path and mtime of edits that keep a file's size

    @contextmanager
    def enforce_in_background(self) -> Iterator[None]:
        """Trim in the background, and once more on exit. Raises OutputError if the cap cannot hold."""
        stop_event = threading.Event()
        thread = start_daemon_thread(self._run_eviction_loop, stop_event)
        try:
            yield
        finally:
            stop_event.set()
            thread.join()
        if self._error:
            raise self._error
        self._evict_files(is_final=True)
        if self._removed_count:
            log.info(f"Removed the oldest {format_count(self._removed_count, 'result')} for --max-disk")

    def _run_eviction_loop(self, stop_event: threading.Event) -> None:
        next_scan_time, next_scan_bytes = 0.0, 0
        try:
            while not stop_event.is_set():
                if time.monotonic() >= next_scan_time or self._run_directory.written_bytes > next_scan_bytes:
                    start, written_bytes = time.thread_time(), self._run_directory.written_bytes
                    next_scan_bytes = written_bytes + max(self._trigger_bytes - self._evict_files(is_final=False), 0)
                    next_scan_time = time.monotonic() + max(
                        QUOTA_SCAN_SECONDS, QUOTA_POLL_TO_SCAN_RATIO * (time.thread_time() - start)
                    )
                stop_event.wait(QUOTA_POLL_SECONDS)
        except Exception as error:
            self._error = error
            self._stop_run()

    def _evict_files(self, is_final: bool) -> int:
        """Return the directory's size in bytes afterwards."""
        run_directory, files = self._run_directory, dict(_list_files(self._run_directory.get_absolute_path("")))
        size = sum(status.st_size for status in files.values())
        target = self._max_bytes * (1 if is_final else TARGET_FRACTION)
        if size > (self._max_bytes if is_final else self._trigger_bytes):
            groups = self._group_removable_files(files)
            partial_size = sum(status.st_size for path, status in files.items() if path.endswith(PARTIAL_SUFFIX))
            fixed_size = size - partial_size - sum(sum(group.sizes.values()) for group in groups)
            if fixed_size > self._max_bytes:  # removing results would not help, so they stay
                raise self._describe_overflow(fixed_size, "copied originals, current tables and your own files")
            for group in sorted(groups, key=lambda group: group.modified_ns):
                if size > target and not group.is_open:
                    size -= self._remove_group(group, files)
            if not has_concurrent_runs(run_directory.path, run_directory.run_id):
                with run_directory.wrap_write_errors(MANIFEST_FILENAME):
                    run_directory.manifest.compact()
            size = (
                sum(status.st_size for _, status in _list_files(run_directory.get_absolute_path("")))
                if is_final
                else size
            )
        if size <= self._max_bytes:
            self._overflow_start = None
        else:
            self._overflow_start = self._overflow_start or time.monotonic()
            if is_final or time.monotonic() - self._overflow_start > OVERFLOW_SECONDS:
                raise self._describe_overflow(size, "files that are in use or that lookonce may not remove")
        return size

    def _group_removable_files(self, files: dict[str, os.stat_result]) -> list[FileGroup]:
        entries, groups = self._run_directory.manifest.list_entries(), defaultdict[str, FileGroup](FileGroup)
        for path, status in files.items():
            if path.startswith(ORIGINAL_COPY_PREFIXES) or path in self._run_directory.protected_paths:
                continue
            if path not in entries:
                key = path if self._is_legacy_recording(path) else ""
            elif (path, status.st_mtime_ns) in self._modified_files or not _matches_size(entries[path], status):
                continue
            else:
                key = entries[path][0].provenance.source or entries[path][0].provenance.group
            if key:
                group = groups[key]
                group.sizes[path], group.modified_ns = status.st_size, max(group.modified_ns, status.st_mtime_ns)
        for path, (entry, *_) in entries.items():
            if entry.fingerprint is None and path.endswith(".mp4") and entry.provenance.group in groups:
                groups[entry.provenance.group].is_open = is_run_active(self._run_directory.path, entry.run_id)
        return list(groups.values())

    def _is_legacy_recording(self, path: str) -> bool:
        """Releases without a manifest tagged their recordings. One in another directory is the user's."""
        is_in_place = path.endswith(".mp4") and path.rpartition("/")[0] in ("", "events")
        return is_in_place and is_finished_recording(self._run_directory.get_absolute_path(path))

    def _remove_group(self, group: FileGroup, files: dict[str, os.stat_result]) -> int:
        """Return the number of bytes freed."""
        run_directory, removed = self._run_directory, []
        for path in group.sizes:
            if run_directory.manifest.get_entries(path) and run_directory.is_modified(path):
                self._modified_files.add((path, files[path].st_mtime_ns))
            else:
                with suppress(OutputError):  # Windows keeps a file that is being played
                    run_directory.remove_untracked(path)
                    removed.append(path)
        run_directory.release_files(removed)
        self._removed_count += bool(removed)
        return sum(group.sizes[path] for path in removed)

    def _describe_overflow(self, size: int, content: str) -> OutputError:
        return OutputError(
            f"{self._run_directory.path}: --max-disk is {self._max_bytes:,} bytes, but {content} take {size:,}; "
            "move them away, or raise --max-disk"
        )


def _matches_size(entries: tuple[ManifestEntry, ...], status: os.stat_result) -> bool:
    return any(entry.fingerprint is None or entry.fingerprint[0] == status.st_size for entry in entries)


def _list_files(root: str) -> Iterator[tuple[str, os.stat_result]]:
    """Yield relative paths. `root` ends with a separator, and symbolic links are not followed."""
    for parent, _, names in os.walk(root):
        for name in names:
            path = os.path.join(parent, name)
            with suppress(OSError):  # it has just been renamed
                yield path[len(root) :].replace(os.sep, "/"), os.lstat(path)
