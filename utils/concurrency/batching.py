"""The request queue that forms batches for a device's inference sessions."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext
from typing import Any, Protocol

import numpy as np

from ..core.types import Array
from .cpu_limits import CpuLimiter
from .forks import get_fork_gate

# Takes (batch, height, width, 3) RGB images and the minimum score to report.
type InferenceSession[Prediction] = Callable[[Array, float], Sequence[Prediction]]
type BatchOutput[Prediction] = tuple[list[Prediction | MemoryError], float]  # per-image results, seconds per image
# Images and minimum score by future, oldest first.
type PendingRequests[Prediction] = dict[Future[BatchOutput[Prediction]], tuple[Array, float]]

# Successful full batches after an out-of-memory error before the batch size is doubled. The interval doubles after each
# failed attempt, so that persistent memory pressure wastes few forward passes.
INITIAL_GROWTH_INTERVAL = 8
MAX_BATCH_DELAY_SECONDS = 0.002  # about one forward pass of a small model on a GPU, which a larger batch saves


class TensorDevice(Protocol):
    is_gpu: bool

    def concatenate(self, batches: Sequence[Any]) -> Any: ...


class Batcher[Prediction]:
    """Merges pending requests of one image shape into batches, oldest first, at the lowest of their minimum scores.

    A partial batch waits up to `MAX_BATCH_DELAY_SECONDS`, and only for images that are being decoded. Shapes are never
    mixed, since padding would change detections.

    Args:
        session_count: The number of sessions that call `run_worker`.
        cpu_limiter: Held during each forward pass, unless `device` is a GPU.
        batch_size: The maximum batch size. It is halved after an out-of-memory error, and later grows back.
        is_fixed: The model pads to `batch_size`, so a smaller batch would not save memory.
        device: Concatenates images that are already on the device.
    """

    def __init__(
        self,
        session_count: int,
        cpu_limiter: CpuLimiter,
        batch_size: int,
        is_fixed: bool,
        device: TensorDevice | None = None,
    ) -> None:
        self._device, self._expected_count = device, 0
        # Waiting for a GPU uses no CPU core.
        self._cpu_limiter = nullcontext() if device and device.is_gpu else cpu_limiter
        self.session_count, self.batch_size = session_count, batch_size
        self._max_batch_size, self._is_fixed = batch_size, is_fixed
        self._pending: PendingRequests[Prediction] = {}
        self._condition, self._fork_gate = threading.Condition(), get_fork_gate()
        self.on_batch: Callable[[int], None] | None = None  # called with the image count of each forward pass
        self._closed = self._is_probing_larger_batch = False
        self._success_count, self._growth_interval = 0, INITIAL_GROWTH_INTERVAL

    def submit(self, images: Array, min_score: float) -> Future[BatchOutput[Prediction]]:
        """Queue images for inference.

        Args:
            images: (n, height, width, 3) RGB, on the host or the device.
            min_score: Candidates below this score may be omitted.

        Returns:
            A future of each image's prediction or MemoryError, and the seconds per image. Canceling it removes images
            that have not started.

        Raises:
            RuntimeError: The batcher is closed.
        """
        future: Future[BatchOutput[Prediction]] = Future()
        with self._condition:
            if self._closed:
                raise RuntimeError("cannot submit images: the model's inference sessions are closed")
            self._pending[future] = images, min_score
            self._condition.notify()
        return future

    @contextmanager
    def expect_submission(self) -> Iterator[None]:
        """Announce an image that is being decoded, so that a partial batch waits briefly for it."""
        with self._condition:
            self._expected_count += 1
        try:
            yield
        finally:
            with self._condition:
                self._expected_count -= 1

    def run_worker(self, session: InferenceSession[Prediction]) -> None:
        """Run batches on `session` until the batcher is closed and its queue is empty."""
        while batch := self._dequeue_batch():
            try:
                image_arrays, min_scores = zip(*batch.values(), strict=True)
                array_backend = np if self._device is None or isinstance(image_arrays[0], np.ndarray) else self._device
                images = array_backend.concatenate(image_arrays) if len(image_arrays) > 1 else image_arrays[0]
                predictions, seconds = self._run_batch(session, images, min(min_scores))
            except BaseException as error:
                for future in batch:
                    future.set_exception(error)
            else:
                for future, (images, _) in batch.items():
                    future.set_result((predictions[: len(images)], seconds))
                    del predictions[: len(images)]

    def close(self) -> None:
        """Reject new requests. Workers exit once the queue is empty."""
        with self._condition:
            self._closed = True
            self._condition.notify_all()

    def _dequeue_batch(self) -> PendingRequests[Prediction]:
        """Block until a batch is available and return it. The batch is empty only after `close`."""
        batch: PendingRequests[Prediction] = {}
        with self._condition:
            while not batch and self._condition.wait_for(lambda: self._pending or self._closed) and self._pending:
                self._condition.wait_for(self._is_batch_ready, MAX_BATCH_DELAY_SECONDS)
                batch_key, remaining_capacity = None, self.batch_size
                for future, (images, min_score) in list(self._pending.items()):
                    key = type(images), images.shape[1:]
                    if not batch or (key == batch_key and len(images) <= remaining_capacity):
                        del self._pending[future]
                        if future.set_running_or_notify_cancel():
                            batch[future], batch_key = (images, min_score), key
                            remaining_capacity -= len(images)
            if self._pending:
                self._condition.notify()
        return batch

    def _is_batch_ready(self) -> bool:
        return not self._expected_count or sum(len(images) for images, _ in self._pending.values()) >= self.batch_size

    def _run_batch(
        self, session: InferenceSession[Prediction], images: Array, min_score: float
    ) -> BatchOutput[Prediction]:
        predictions: list[Prediction | MemoryError] = []
        seconds = 0.0
        while len(batch := images[len(predictions) :][: self.batch_size]):
            try:
                with self._cpu_limiter, self._fork_gate:
                    start_time = time.perf_counter()
                    predictions += session(batch, min_score)
                    seconds += time.perf_counter() - start_time
                self._record_success(len(batch))
                if self.on_batch:
                    self.on_batch(len(batch))
            except MemoryError as error:
                if len(batch) > 1 and not self._is_fixed:
                    self._reduce_batch_size(len(batch))
                else:  # a new error, since a traceback would keep the forward pass's tensors alive
                    predictions += [MemoryError(*error.args) for _ in batch]
        return predictions, seconds / len(images)

    def _reduce_batch_size(self, failed_size: int) -> None:
        with self._condition:
            if self._is_probing_larger_batch:
                self._growth_interval *= 2
            # a power of two, like the padded batch sizes on a GPU
            reduced_size = 1 << (failed_size - 1).bit_length() - 1
            self.batch_size, self._success_count, self._is_probing_larger_batch = (
                min(self.batch_size, reduced_size),
                0,
                False,
            )

    def _record_success(self, batch_size: int) -> None:
        with self._condition:
            if batch_size < self.batch_size:
                return
            if self._is_probing_larger_batch:
                self._is_probing_larger_batch, self._growth_interval = False, INITIAL_GROWTH_INTERVAL
            self._success_count += 1
            if self.batch_size < self._max_batch_size and self._success_count >= self._growth_interval:
                self.batch_size = min(2 * self.batch_size, self._max_batch_size)
                self._success_count, self._is_probing_larger_batch = 0, True
