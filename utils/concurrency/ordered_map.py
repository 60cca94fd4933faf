"""A parallel map with ordered results and bounded prefetch."""

import threading
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

ReserveMemory = Callable[[int], None]  # takes a byte count before allocation; may block

MAX_PREFETCH_BYTES = 512 << 20  # fourteen 12 MP images
IDLE_POLL_SECONDS = 0.05  # short enough to keep a window responsive


def skip_reservation(size_bytes: int) -> None:
    """A no-op `ReserveMemory`, for an item that is processed outside a parallel map."""


class _EndOfStream(NamedTuple):
    error: BaseException | None


class OrderedParallelMap[Item, Result]:
    """Maps `function` over `items` on the threads that call `run_worker`, and yields the results in input order.

    One worker runs all stages of an item, so its pixels stay in one core's cache. An item is dequeued only when a
    worker is free, which keeps camera latency low. The oldest item never blocks on memory, so items of any size finish.

    Args:
        function: Takes an item, and a callback to call with a byte count before each large allocation.
        items: The inputs, read by one worker at a time.
        window: The maximum number of items that have started but are not delivered.
        on_idle: Produces a placeholder result after each `IDLE_POLL_SECONDS` without a result.
        get_max_bytes: Returns the limit on the total of reserved bytes.
        get_item_bytes: Returns the bytes that an item already holds when it is dequeued.
    """

    def __init__(
        self,
        function: Callable[[Item, ReserveMemory], Result],
        items: Iterable[Item],
        window: int,
        on_idle: Callable[[], Result] | None = None,
        get_max_bytes: Callable[[], int] = lambda: MAX_PREFETCH_BYTES,
        get_item_bytes: Callable[[Item], int] | None = None,
    ) -> None:
        self._function, self._items, self._window = function, iter(items), window
        self._on_idle, self._get_max_bytes, self._get_item_bytes = on_idle, get_max_bytes, get_item_bytes
        self.reserved_bytes = 0
        self._input_lock = threading.Lock()
        self._condition = threading.Condition()
        self._started_count = self._delivered_count = 0
        self._results: dict[int, Result | _EndOfStream] = {}
        self._bytes_by_index: dict[int, int] = {}
        self._exhausted = self._closed = False

    def iter_results(self) -> Iterator[Result]:
        """Yield results in input order. An error from `function` or `items` is raised at the position of its item."""
        while True:
            with self._condition:
                is_ready = self._condition.wait_for(lambda: self._delivered_count in self._results, IDLE_POLL_SECONDS)
            if self._closed:  # closed by the atexit handler
                return
            if not is_ready:
                if self._on_idle:
                    yield self._on_idle()
                continue
            result = self._results.pop(self._delivered_count)
            if isinstance(result, _EndOfStream):
                if result.error:
                    raise result.error
                return
            yield result
            del result
            with self._condition:
                self.reserved_bytes -= self._bytes_by_index.pop(self._delivered_count, 0)
                self._delivered_count += 1
                self._condition.notify_all()

    def run_worker(self) -> None:
        while self._process_next_item():
            pass

    def close(self) -> None:
        with self._condition:
            self._closed = True
            # Tracebacks and callbacks form cycles with this object, which would retain these until garbage collection.
            self._results.clear()
            self._items, self._get_max_bytes = iter(()), lambda: 0
            self._condition.notify_all()

    def _process_next_item(self) -> bool:
        with self._input_lock:
            with self._condition:
                self._condition.wait_for(
                    lambda: self._closed or self._started_count - self._delivered_count < self._window
                )
                if self._closed or self._exhausted:
                    return False
                index = self._started_count
                self._started_count += 1
            try:
                item = next(self._items)
                if self._get_item_bytes:
                    self._reserve_memory(index, self._get_item_bytes(item))
            except BaseException as error:
                self._exhausted = True
                self._publish_result(index, _EndOfStream(None if isinstance(error, StopIteration) else error))
                return False
        try:
            self._publish_result(index, self._function(item, partial(self._reserve_memory, index)))
        except BaseException as error:
            self._publish_result(index, _EndOfStream(error))
        return True

    def _publish_result(self, index: int, result: Result | _EndOfStream) -> None:
        with self._condition:
            if not self._closed:
                self._results[index] = result
                self._condition.notify_all()

    def _reserve_memory(self, index: int, size_bytes: int) -> None:
        def can_reserve() -> bool:
            return (
                self._closed
                or index == self._delivered_count
                or self.reserved_bytes + size_bytes <= self._get_max_bytes()
            )

        with self._condition:
            self._condition.wait_for(can_reserve)
            if self._closed:
                raise GeneratorExit
            self._bytes_by_index[index] = self._bytes_by_index.get(index, 0) + size_bytes
            self.reserved_bytes += size_bytes
