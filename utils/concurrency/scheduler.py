"""Creation and lifetime of every thread that lookonce starts.

ThreadPoolExecutor is unsuitable: it rejects work after the main thread returns, which would stop a program that reads a
camera on a background thread. A session must also stay on one thread, because torch caches execution plans per thread.
"""

import atexit
import threading
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, Protocol

from .batching import Batcher, InferenceSession, TensorDevice
from .cpu_limits import CpuLimiter
from .ordered_map import OrderedParallelMap

THREAD_NAME = "lookonce"
_background_scopes: set[object] = set()
_explicit_warmups: set[object] = set()


class SessionProvider[Prediction](Protocol):
    def get_session_count(self, concurrency: int) -> int: ...
    def open_sessions(self, session_count: int) -> Sequence[InferenceSession[Prediction]]: ...


def start_daemon_thread(target: Callable[..., object], *arguments: Any) -> threading.Thread:
    """Start a daemon thread that runs `target(*arguments)`. Raises MemoryError if the thread cannot be created."""
    thread = threading.Thread(target=target, name=THREAD_NAME, args=arguments, daemon=True)
    try:
        thread.start()
    except RuntimeError as error:  # the thread's stack cannot be allocated
        raise MemoryError("cannot start a thread") from error
    return thread


def mark_background_work() -> AbstractContextManager[None]:
    """Mark a scope in which lookonce runs concurrently with the caller's code, as in a loop over a stream."""
    return _register_scope(_background_scopes)


def allow_graph_capture() -> AbstractContextManager[None]:
    """Allow graph capture during an explicit warm-up, whose caller guarantees that no other thread uses the GPU."""
    return _register_scope(_explicit_warmups)


@contextmanager
def _register_scope(scopes: set[object]) -> Iterator[None]:
    scopes.add(token := object())
    try:
        yield
    finally:
        scopes.remove(token)


def is_graph_capture_safe() -> bool:
    """Whether no caller code can use the GPU now: its only thread is blocked in lookonce, or it allowed capture."""
    caller_threads = [thread for thread in threading.enumerate() if thread.name not in (THREAD_NAME, "tqdm_monitor")]
    return bool(_explicit_warmups) or (len(caller_threads) == 1 and not _background_scopes)


@contextmanager
def _run_threads(targets: Iterable[Callable[[], None]], stop: Callable[[], None]) -> Iterator[None]:
    """Run each of `targets` on its own thread. On exit, call `stop`, which must make them return, and join them."""
    threads: list[threading.Thread] = []

    def close() -> None:
        stop()
        if threading.current_thread() not in threads:  # the garbage collector may close this from any thread
            for thread in threads:
                thread.join()

    atexit.register(close)  # native code must not be running at interpreter shutdown
    try:
        threads.extend(map(start_daemon_thread, targets))
        yield
    finally:
        close()
        atexit.unregister(close)


def run_ordered_map[Item, Result](
    parallel_map: OrderedParallelMap[Item, Result], worker_count: int, interrupt: Callable[[], None] | None = None
) -> Generator[Result]:
    """Run `parallel_map` on `worker_count` threads and yield its results in order.

    When the generator closes, it calls `interrupt`, which must unblock a worker that is waiting for the next item.
    """

    def stop() -> None:
        parallel_map.close()
        if interrupt:
            interrupt()

    with _run_threads([parallel_map.run_worker] * worker_count, stop):
        yield from parallel_map.iter_results()


class Scheduler[Prediction]:
    """Shares a device's inference sessions and the CPU cores among all callers of one model.

    `batch_size`, `fixed_batch` and `tensor_device` configure each `Batcher`.
    """

    def __init__(
        self,
        provider: SessionProvider[Prediction],
        cpu_limiter: CpuLimiter,
        batch_size: int,
        fixed_batch: bool,
        tensor_device: TensorDevice | None = None,
    ) -> None:
        self._provider, self._cpu_limiter = provider, cpu_limiter
        self._batch_config = batch_size, fixed_batch, tensor_device
        self._request_batchers: dict[int, Batcher[Prediction]] = {}  # by concurrency; open until `close`
        self._request_stack = ExitStack()
        self._request_count = self._peak_request_count = 0  # in flight, and the peak since the last idle state
        self._lock = threading.RLock()
        self._batchers: dict[int, tuple[Batcher[Prediction], ExitStack]] = {}  # by session count
        self._reference_counts: Counter[int] = Counter()

    @contextmanager
    def acquire_for_request(self) -> Iterator[tuple[Batcher[Prediction], int]]:
        """Yield the batcher for one image, and its concurrency. Concurrent requests divide the cores among them."""
        try:
            with self._lock:
                self._request_count += 1
                self._peak_request_count = max(self._peak_request_count, self._request_count)
                # A power of two, since each session count recompiles the model.
                concurrency = min(1 << (self._peak_request_count - 1).bit_length(), self._cpu_limiter.core_count)
                if concurrency not in self._request_batchers:
                    self._request_batchers[concurrency] = self._request_stack.enter_context(
                        self.acquire_batcher(concurrency)
                    )
            yield self._request_batchers[concurrency], concurrency
        finally:
            with self._lock:
                self._request_count -= 1
                if not self._request_count:
                    self._peak_request_count = 0

    def close(self) -> None:
        """Close the sessions that `acquire_for_request` opened."""
        with self._lock:
            self._request_batchers.clear()
            self._request_stack.close()

    @contextmanager
    def acquire_batcher(self, concurrency: int) -> Iterator[Batcher[Prediction]]:
        """Yield a reference-counted batcher with one worker thread per session. The last release stops the threads."""
        session_count = self._provider.get_session_count(concurrency)
        with self._lock:
            if not self._reference_counts[session_count]:
                batcher, threads = (
                    Batcher[Prediction](session_count, self._cpu_limiter, *self._batch_config),
                    ExitStack(),
                )
                workers = [
                    partial(batcher.run_worker, session) for session in self._provider.open_sessions(session_count)
                ]
                threads.enter_context(_run_threads(workers, batcher.close))
                self._batchers[session_count] = batcher, threads
            self._reference_counts[session_count] += 1
        try:
            yield self._batchers[session_count][0]
        finally:
            with self._lock:
                self._reference_counts[session_count] -= 1
                if not self._reference_counts[session_count]:
                    self._batchers.pop(session_count)[1].close()
