"""An ordered parallel map for a caller that submits one item at a time."""

from collections.abc import Callable, Generator
from queue import SimpleQueue

from .ordered_map import OrderedParallelMap
from .scheduler import run_ordered_map


class OrderedPipeline[Item, Result]:
    """Returns results in order, up to `2 * worker_count` items late. With no workers, `function` runs inline."""

    def __init__(self, function: Callable[[Item], Result], worker_count: int) -> None:
        self._function, self._max_pending, self._pending_count = function, 2 * worker_count, 0
        self._queue: SimpleQueue[Item | None] = SimpleQueue()
        items = iter(self._queue.get, None)
        parallel_map = OrderedParallelMap[Item, Result](
            lambda item, reserve: function(item), items, self._max_pending + 1
        )
        self._results = run_ordered_map(parallel_map, worker_count, lambda: self._queue.put(None))

    def submit(self, item: Item) -> list[Result]:
        """Queue `item`. Return a list with the oldest result if the pipeline is full, else an empty list."""
        if not self._max_pending:
            return [self._function(item)]
        self._queue.put(item)
        if self._pending_count < self._max_pending:
            self._pending_count += 1
            return []
        return [next(self._results)]

    def drain(self) -> Generator[Result]:
        """Yield the remaining results. Closing the generator stops the workers."""
        if self._pending_count:
            self._queue.put(None)
            yield from self._results
