"""The pipeline from frames to results, shared by the command, `run`, `Detector`, val.py and distributed workers."""

from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing, contextmanager, suppress
from copy import copy
from dataclasses import replace
from functools import lru_cache, partial
from itertools import product
from typing import Any, NamedTuple, overload

import numpy as np

from ..analytics.tracking import MultiSourceTracker
from ..concurrency.batching import Batcher
from ..concurrency.cpu_limits import resolve_thread_count
from ..concurrency.ordered_map import skip_reservation
from ..concurrency.scheduler import Scheduler, allow_graph_capture
from ..concurrency.task_queue import TaskQueue
from ..config.options import Options
from ..ops.detection_filter import DetectionFilter
from ..postprocess.detections import Detections
from ..preprocess.model_interface import ModelLike, PredictionLike
from ..sources.frame import Frame, InputItem
from ..sources.reader import FrameReader
from .fast_paths import FastPaths, choose_bulk_paths
from .frame_processor import FrameProcessor
from .frame_scheduling import schedule_frames
from .result import ImageRetention, Result
from .stream_transforms import StreamTransforms

ModelLoader = Callable[[Options, int], ModelLike]  # the int is the result of `choose_concurrency`
OptionOverrides = tuple[tuple[str, Any], ...]  # names and converted values of `Options` fields
MALLOC_WARMUP_BYTES = 31 << 20  # just under glibc's limit of 32 MB
VARIANT_CACHE_SIZE = 64  # sets of option overrides; a loop that repeats one set builds its variant once
MAX_PENDING_REQUESTS = 256
WARMUP_PASSES = 4  # for each session: a shape's third pass captures its CUDA graph


class Request(NamedTuple):
    """One still image to detect objects in."""

    frame: Frame
    overrides: OptionOverrides = ()
    retention: ImageRetention = ImageRetention.NONE  # whether the result needs its `image`, after any `blur`
    is_abandoned: Callable[[], bool] = bool  # polled between tiles; if true, the result gets an `error`


def choose_concurrency(inputs: Sequence[object], options: Options) -> int:
    """Return the number of images in flight: the core count if `inputs` can keep half of the cores busy, else 1.

    With a concurrency of 1, all cores work on each image.
    """
    has_frames = any(isinstance(item, InputItem) and item.media_type != "image" for item in inputs)
    has_many_frames = has_frames or options.tile or options.has_dynamic_inputs
    if (
        len(inputs) <= 1 and not has_many_frames
    ):  # counting cores reads files, which would slow down a loop over a Detector
        return 1
    core_count = resolve_thread_count(options.threads)
    return core_count if has_many_frames or 2 * len(inputs) > core_count else 1


class Engine:
    """Runs a model on single requests and on streams, which share its sessions and batches. Thread-safe."""

    def __init__(self, model: ModelLike, options: Options, detection_filters: Sequence[DetectionFilter] = ()) -> None:
        """Create an engine for a loaded `model`.

        Args:
            model: The model, whose sessions are opened on first use.
            options: Thresholds, input size, tiling and thread limits.
            detection_filters: If not empty, results have no detections, and the caller's `prepare` applies these
                filters with `filter_detections`.

        Raises:
            UsageError: `options` are not valid for `model`.
        """
        self.model, self.options, model_config = model, options, model.config
        self._processor = processor = _get_processor_class(options)(model_config, options, detection_filters)
        self.min_score = processor.min_score
        self.names, self.detection_filter = processor.names, processor.detection_filter
        self.input_size, self.cpu_limiter = processor.input_size, processor.cpu_limiter
        batch_size, accelerator = (
            model_config.fixed_batch_size or options.batch_size or model.batch_size,
            model.accelerator,
        )
        self.scheduler = Scheduler(
            model, self.cpu_limiter, batch_size, bool(model_config.fixed_batch_size), accelerator
        )
        self.requests = TaskQueue(2 * max(self.cpu_limiter.core_count, batch_size), MAX_PENDING_REQUESTS)
        processor.fast_paths = FastPaths(accelerator, self.cpu_limiter.core_count) if accelerator else None
        # These options read every mask prototype on the host.
        if not (options.tile or options.blur or options.save_candidates or detection_filters):
            self.enable_fast_paths("masks")
        self._get_variant = lru_cache(VARIANT_CACHE_SIZE)(partial(_create_variant, copy(self)))
        # After glibc frees a block this large, it reuses image memory instead of calling mmap for each image.
        with suppress(MemoryError):
            np.empty(MALLOC_WARMUP_BYTES, np.uint8)

    def with_overrides(self, overrides: OptionOverrides, *processor: Any) -> "Engine":
        """Return an engine that applies `overrides` to the options and shares this engine's sessions.

        `processor` is optional: a subclass of `FrameProcessor`, followed by its extra constructor arguments.
        """
        return self._get_variant(overrides, *processor) if overrides or processor else self

    def enable_fast_paths(self, *names: str) -> None:
        """Enable the GPU paths in `names` that the model and the device support."""
        if self._processor.fast_paths:
            self._processor.fast_paths.enable(names)

    def prepare_for_inputs(self, inputs: Sequence[InputItem]) -> None:
        """Enable the GPU paths that are slow to load, if `inputs` are numerous enough to amortize the load time."""
        if self._processor.fast_paths:
            self.enable_fast_paths(*choose_bulk_paths(inputs))

    def warm_up(self, image_size: tuple[int, int], batch_size: int = 1) -> None:
        """Compile for batches of images of this (height, width), and capture their CUDA graphs.

        No other thread may synchronize the GPU or draw random numbers on it meanwhile.
        """
        with self.scheduler.acquire_batcher(1) as batcher:
            self._run_warmup_passes(batcher, image_size, batch_size, WARMUP_PASSES)

    def warm_up_requests(self, image_sizes: Sequence[tuple[int, int]]) -> list[Batcher[PredictionLike]]:
        """`warm_up` for every number of concurrent requests. Return the batchers, which are open until the scheduler's
        `close`."""
        with ExitStack() as stack:
            acquired = (self.scheduler.acquire_for_request() for _ in range(self.cpu_limiter.core_count))
            batchers = list(dict.fromkeys(stack.enter_context(context)[0] for context in acquired))
        for batcher, image_size in product(batchers, image_sizes):
            self._run_warmup_passes(batcher, image_size, 1, WARMUP_PASSES if self.model.accelerator else 1)
        return batchers

    def _run_warmup_passes(
        self, batcher: Batcher[PredictionLike], image_size: tuple[int, int], batch_size: int, pass_count: int
    ) -> None:
        self.enable_fast_paths("kernels")
        result = Result(Frame(InputItem("", "image"), None), Detections.empty(self.names))
        self._processor.assign_views(result, image_size)
        images = np.zeros((batch_size, *result.views[0].letterbox.padded_size, 3), np.uint8)
        with allow_graph_capture():
            for _ in range(pass_count * batcher.session_count):  # idle sessions take turns
                batcher.submit(images, self.min_score).result()

    @overload
    def submit(self, request: Request) -> Future[Result]: ...
    @overload
    def submit[Value](self, request: Request, finalize: Callable[[Result], Value]) -> Future[Value]: ...
    def submit(self, request: Request, finalize: Callable[[Result], Any] = lambda result: result) -> Future[Any]:
        """Queue a request. Canceling the future withdraws a request that has not started.

        `finalize` runs on the request's worker thread, and maps its result to the future's value.

        Raises:
            QueueFullError: `MAX_PENDING_REQUESTS` requests are waiting already.
            UsageError: The overrides are not valid for this model.
        """
        self.with_overrides(request.overrides)
        return self.requests.submit(lambda: finalize(self.execute(request)))

    def execute(self, request: Request) -> Result:
        """Run a request on the caller's thread. An image that cannot be read gives a result with an `error`."""
        processor, needs_pixels = (
            self.with_overrides(request.overrides)._processor,
            request.retention is not ImageRetention.NONE,
        )
        with (
            self.scheduler.acquire_for_request() as (batcher, concurrency),
            self.cpu_limiter.limit_libraries(concurrency),
        ):
            with batcher.expect_submission():
                result = processor.decode_frame(request.frame, skip_reservation, needs_pixels)
            processor.detect_batch([result], batcher, request.is_abandoned, needs_pixels)
        if processor.blur_targets and needs_pixels:
            from .anonymizer import Anonymizer

            Anonymizer(processor.blur_targets).anonymize_image(result)
        result.views, result.predictions = (), []
        return result

    def process_images(
        self, frames: Sequence[Frame], retention: ImageRetention = ImageRetention.NONE
    ) -> Generator[Result]:
        """Yield a result for each still image in `frames`, in order. A single image runs on the caller's thread."""
        if len(frames) == 1:
            yield self.execute(Request(frames[0], (), retention))
            return

        def finalize(results: list[Result]) -> None:
            for result in results:
                result.release(retention)

        self.prepare_for_inputs([frame.input for frame in frames])
        with (
            self._open_batcher(choose_concurrency(frames, self.options)) as batcher,
            closing(schedule_frames(self._processor, batcher, frames, None, finalize, retention)) as batches,
        ):
            for batch in batches:
                yield from batch

    def run[Prepared](
        self,
        reader: FrameReader,
        concurrency: int,
        prepare: Callable[[Result], Prepared],
        retention: ImageRetention = ImageRetention.ALWAYS,
    ) -> Generator[tuple[Result, Prepared]]:
        """Yield the pairs of `run_batches` one at a time."""
        batches = self.run_batches(reader, concurrency, lambda results: list(map(prepare, results)), retention)
        with closing(batches):
            for batch in batches:
                batch.reverse()
                while batch:  # popping drops this frame's reference to the result's image
                    yield batch.pop()

    def run_batches[Prepared](
        self,
        reader: FrameReader,
        concurrency: int,
        prepare: Callable[[list[Result]], list[Prepared]],
        retention: ImageRetention,
        trackers: MultiSourceTracker | None = None,
    ) -> Generator[list[tuple[Result, Prepared]]]:
        """Run the frames of `reader` through the model, blur and tracking.

        Args:
            reader: The frame source. Inputs may be added to it during the run.
            concurrency: The number of images in flight, from `choose_concurrency`.
            prepare: Computes a value for each result. It runs on worker threads, in any order, after blurring and
                before tracking. With `blur`, video frames are delayed by the lookahead.
            retention: How long each result keeps its `image`.
            trackers: Lets the caller read the objects that are still tracked after a stop.

        Yields:
            The ready (result, prepared value) pairs in the reader's order, or an empty list after a short idle timeout.
        """
        transforms = StreamTransforms(
            self._processor, reader, prepare, retention, trackers or MultiSourceTracker(self.options)
        )
        frames = self._processor.iter_frames(reader, retention is not ImageRetention.NONE)
        with self._open_batcher(concurrency) as batcher, ExitStack() as stack:
            batches = schedule_frames(self._processor, batcher, frames, reader, transforms.run_unordered, retention)
            for results in stack.enter_context(closing(batches)):
                batch = transforms.run_ordered(results)
                ended_inputs = [result.source_frame.input for result, _ in batch if result.source_frame.is_last]
                results.clear()
                yield batch
                batch.clear()  # free the images before blocking on the next batch
                for item in ended_inputs:
                    reader.discard_download(item)
            if batch := transforms.run_ordered([], is_end_of_stream=True):
                yield batch

    def filter_detections(
        self, result: Result, detection_filter: DetectionFilter, max_det: int, round_boxes: bool
    ) -> Detections:
        """Return the detections of `result` under `detection_filter`. Call it from `prepare`, while predictions
        exist."""
        return self._processor.filter_detections([result], detection_filter, max_det, round_boxes)[0]

    @contextmanager
    def _open_batcher(self, concurrency: int) -> Iterator[Batcher[PredictionLike]]:
        with self.scheduler.acquire_batcher(concurrency) as batcher, self.cpu_limiter.limit_libraries(concurrency):
            yield batcher


def _create_variant(
    base: Engine,
    overrides: OptionOverrides,
    processor_class: type[FrameProcessor] = FrameProcessor,
    *processor_args: Any,
) -> Engine:
    model_config = copy(base.model.config)
    model_config.class_names = base.names  # the `data` file is read once, since it may have changed by now
    processor = processor_class(model_config, replace(base.options, data=None, **dict(overrides)), (), *processor_args)
    processor.cpu_limiter, processor.fast_paths = base.cpu_limiter, base._processor.fast_paths
    variant = copy(base)
    variant._processor, variant.options = processor, processor.options
    variant.min_score, variant.input_size = processor.min_score, processor.input_size
    variant.detection_filter = processor.detection_filter
    return variant


def _get_processor_class(options: Options) -> type[FrameProcessor]:
    if options.replay:
        from .replay_processor import ReplayFrameProcessor

        return ReplayFrameProcessor
    return FrameProcessor
