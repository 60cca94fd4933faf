"""The loop that Ray's workers and local worker processes share: shards go out, and records come back in order."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Generator, Sequence

from ..sinks.factory import OutputPlan
from ..sinks.records import FrameRecord
from ..sources.frame import InputItem
from ..sources.reader import FrameReader
from ..storage.run_directory import RunDirectory
from .sharding import split_into_shards

STOP_POLL_SECONDS = 0.1  # how soon a stop is passed on


class WorkerPool[Handle](ABC):
    """A subclass is one transport. `Handle` is its reference to a submitted shard."""

    description: str  # of the runtime, for the summary
    worker_count: int
    shard_size: int  # the most images in a shard

    def process_inputs(
        self, inputs: Sequence[InputItem], reader: FrameReader, output_plan: OutputPlan, run_directory: RunDirectory
    ) -> Generator[list[FrameRecord]]:
        """Process `inputs` on the workers until all are done or `reader` is stopped. Yields records in input order.

        Raises:
            OutputError: A worker failed, or died more often than the transport retries.
        """
        shards = deque(split_into_shards(inputs, self.shard_size, self.worker_count))
        running: deque[Handle] = deque()
        self._start_job(output_plan, run_directory)
        reader.start_duration_timer()
        try:
            while running or (shards and not reader.is_stopped):
                while shards and not reader.is_stopped and self._has_capacity(len(running)):
                    running.append(self._submit_shard(shards.popleft(), is_last=not shards))
                records, is_finished = self._poll_shard(running[0], reader.is_stopped) if running else ([], False)
                if is_finished:
                    running.popleft()
                if records:
                    yield records
        finally:
            self._cancel_shards(running)
            run_directory.remove_partial_files()  # those of workers that died

    @abstractmethod
    def close(self) -> None:
        """End the workers that this pool started."""

    @abstractmethod
    def _start_job(self, output_plan: OutputPlan, run_directory: RunDirectory) -> None: ...

    @abstractmethod
    def _has_capacity(self, running_count: int) -> bool: ...

    @abstractmethod
    def _submit_shard(self, inputs: list[InputItem], is_last: bool) -> Handle: ...

    @abstractmethod
    def _poll_shard(self, shard: Handle, is_stopped: bool) -> tuple[list[FrameRecord], bool]:
        """Wait up to `STOP_POLL_SECONDS`. Returns the shard's new records, and whether it will give no more."""

    @abstractmethod
    def _cancel_shards(self, shards: Sequence[Handle]) -> None: ...
