"""The limits on one request, and on all the requests in flight."""

import math
import statistics
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ..concurrency.task_queue import QueueFullError

MAX_BODY_BYTES = 64 << 20
MAX_REQUEST_PIXELS = 128_000_000  # at 3 bytes a pixel; deeper images count in proportion
MAX_FORM_FIELDS, MAX_FIELD_BYTES = 64, 8192
TRANSFER_TIMEOUT_SECONDS = 60.0  # to receive a body, and again to send a response
# The largest values that a request may set, unless the command line sets larger ones
MAX_OPTION_VALUES = {"imgsz": 2048, "tile": 2048, "max_det": 10_000}
MAX_REQUEST_TILES, REFERENCE_TILE_SIDE = 1024, 640  # larger tiles count in proportion to their area

MIN_QUEUE_CAPACITY = 64
MAX_QUEUE_WAIT_SECONDS = 5.0  # half the default timeout of the DeepStack and CodeProject.AI clients
DURATION_SAMPLE_COUNT = 32


class ApiError(Exception):
    """Ends a request with the HTTP `status`, and `message` as the body's `error`."""

    def __init__(self, status: int, message: str, retry_after_seconds: int = 1) -> None:
        super().__init__(message)
        self.status, self.retry_after_seconds = status, retry_after_seconds


class SharedMemoryBudget:
    """Bounds the bytes that large requests hold together. Thread-safe, and never blocks."""

    def __init__(self, capacity_bytes: int, exempt_bytes: int) -> None:
        """A request of at most `exempt_bytes` is never refused, so that large requests cannot starve small ones."""
        self._capacity_bytes, self._exempt_bytes = capacity_bytes, exempt_bytes
        self._used_bytes, self._lock = 0, threading.Lock()

    @contextmanager
    def open_reservation(self) -> Iterator[Callable[[int], None]]:
        """Yield a function that sets the request's size in bytes, and raises QueueFullError if it does not fit."""
        reserved_bytes = 0

        def resize_reservation(size_bytes: int) -> None:
            nonlocal reserved_bytes
            with self._lock:
                used_bytes = self._used_bytes - reserved_bytes + size_bytes
                if size_bytes > self._exempt_bytes and used_bytes > self._capacity_bytes:
                    raise QueueFullError(f"large images in flight hold the limit of {self._capacity_bytes >> 20} MB")
                self._used_bytes, reserved_bytes = used_bytes, size_bytes

        try:
            yield resize_reservation
        finally:
            resize_reservation(0)


class QueueLimit:
    """Bounds the queue by length and by expected wait, so that a slow model has a shorter queue."""

    def __init__(self, worker_count: int) -> None:
        self._worker_count, self._capacity = worker_count, max(MIN_QUEUE_CAPACITY, 2 * worker_count)
        self._durations: deque[float] = deque(maxlen=DURATION_SAMPLE_COUNT)

    def record_duration(self, seconds: float) -> None:
        """Record how long one request occupied a worker."""
        self._durations.append(seconds)

    def validate_depth(self, queue_depth: int) -> None:
        """Raise ApiError with status 503 if a request may not join `queue_depth` waiting ones."""
        if not queue_depth:
            return
        # The median ignores a single slow request, such as a tiled one.
        wait_seconds = queue_depth * statistics.median(self._durations.copy() or [0.0]) / self._worker_count
        if queue_depth >= self._capacity or wait_seconds > MAX_QUEUE_WAIT_SECONDS:
            message = f"the server is overloaded: {queue_depth} requests are waiting"
            raise ApiError(503, message, max(math.ceil(wait_seconds), 1))
