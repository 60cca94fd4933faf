"""A bounded queue of independent tasks."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from .scheduler import start_daemon_thread


class QueueFullError(Exception):
    """A task was rejected because the queue is full. The caller may retry later."""


class TaskQueue:
    """Starts tasks in the order of submission. Its threads exist only while there are tasks."""

    def __init__(self, max_workers: int, capacity: int) -> None:
        """`capacity` is the most tasks that may wait for one of the `max_workers` threads."""
        self.max_workers, self._capacity = max_workers, capacity
        self._pending: dict[Future[Any], Callable[[], Any]] = {}  # oldest first
        self._worker_count = 0
        self._lock = threading.Lock()

    def __len__(self) -> int:
        """The number of tasks that have not started."""
        return len(self._pending)

    def submit[Value](self, task: Callable[[], Value]) -> Future[Value]:
        """Queue `task`. Canceling the future before the task starts frees its slot. Raises QueueFullError."""
        future: Future[Value] = Future()
        future.add_done_callback(self._discard_task)
        with self._lock:
            if len(self._pending) >= self._capacity:
                raise QueueFullError(f"the queue is full: {self._capacity} requests are waiting")
            if self._worker_count < self.max_workers:
                start_daemon_thread(self._run_worker)
                self._worker_count += 1
            self._pending[future] = task
        return future

    def _discard_task(self, future: Future[Any]) -> None:
        with self._lock:
            is_withdrawn = self._pending.pop(future, None) is not None
        if is_withdrawn:
            future.set_running_or_notify_cancel()  # wakes `concurrent.futures.wait`

    def _run_worker(self) -> None:
        while True:
            with self._lock:
                if not self._pending:
                    self._worker_count -= 1
                    return
                future = next(iter(self._pending))
                task = self._pending.pop(future)
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(task())
                except BaseException as error:
                    future.set_exception(error)
