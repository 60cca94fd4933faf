"""The per-frame stages, run a batch at a time: decoding, inference and postprocessing."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import numpy as np

from ..analytics.low_confidence import (
    MAX_LOW_CONFIDENCE_BOXES,
    TRACKER_MIN_SCORE,
    build_low_confidence_options,
    exclude_reported,
)
from ..analytics.motion import mark_unchanged
from ..analytics.regions import filter_by_regions, get_input_options, validate_shape_bounds
from ..concurrency.batching import Batcher, BatchOutput
from ..concurrency.cpu_limits import CpuLimiter
from ..concurrency.ordered_map import ReserveMemory
from ..config.class_names import choose_class_names
from ..config.options import Options
from ..core.errors import describe_error
from ..core.types import Size
from ..ops.detection_filter import DetectionFilter, find_above_or_nan
from ..postprocess.detections import Detections
from ..postprocess.filter_factory import build_detection_filter
from ..postprocess.panoptic import merge_panoptic_masks
from ..postprocess.registry import TASK_HANDLERS
from ..postprocess.task_constraints import validate_embedded_thresholds
from ..postprocess.views import UNLIMITED_DETECTIONS, View, plan_views, postprocess_tiles, postprocess_views
from ..preprocess.letterbox import resolve_input_size
from ..preprocess.model_interface import ModelConfigLike, PredictionLike
from ..sources.device_sources import DeferrableImageLoader, JpegSource
from ..sources.frame import Frame
from ..sources.jpeg_batches import preload_jpegs
from ..sources.reader import FrameReader
from .fast_paths import FastPaths
from .image_batch import can_letterbox_on_device
from .model_inputs import iter_model_inputs, load_host_image
from .result import FRAME_ERRORS, Result, mark_failed

VIEW_PLAN_CACHE_SIZE = 64  # most directories have few distinct image sizes


class FrameProcessor:
    """Converts frames to results for one set of options. Thread-safe."""

    def __init__(
        self, model_config: ModelConfigLike, options: Options, detection_filters: Sequence[DetectionFilter]
    ) -> None:
        self.options, self.cpu_limiter = options, CpuLimiter(options.threads)
        self.names = choose_class_names(model_config.class_names, model_config.class_count, options.data)
        validate_embedded_thresholds(options, model_config)
        self.detection_filter = build_detection_filter(options, model_config, self.names)
        self.input_size = resolve_input_size(model_config, options.imgsz)
        self._low_confidence_filter = self._all_classes_filter = None
        if options.uses_tracking:
            self._low_confidence_filter = build_detection_filter(
                build_low_confidence_options(options, self.detection_filter.min_score), model_config, self.names
            )
        if options.classes is not None:
            self._all_classes_filter = build_detection_filter(replace(options, classes=None), model_config, self.names)
        self.min_score = min(
            active_filter.min_score
            for active_filter in detection_filters or [self._low_confidence_filter or self.detection_filter]
        )
        self.blur_targets = None
        if options.blur:
            from ..analytics.anonymization import BlurTargets

            self.blur_targets = BlurTargets(options, model_config, self.names, self.detection_filter.min_score)
            self.min_score = min(self.min_score, self.blur_targets.detection_filter.min_score)
        if options.save_candidates:  # a replay may track
            self.min_score = min(self.min_score, TRACKER_MIN_SCORE)
        self._model_config, self._applies_filter = model_config, not detection_filters
        self._handler = TASK_HANDLERS[model_config.task]
        self._plan_views_cached = lru_cache(VIEW_PLAN_CACHE_SIZE)(
            partial(plan_views, model_config, self.input_size, options.tile, options.tile_overlap)
        )
        self._empty_detections = Detections.empty(self.names)
        self.fast_paths: FastPaths | None = None

    def uses_fast_path(self, name: str) -> bool:
        return self.fast_paths is not None and name in self.fast_paths.enabled

    def iter_frames(self, reader: FrameReader, needs_pixels: bool) -> Iterable[Frame]:
        return mark_unchanged(reader) if self.options.skip_still else reader

    def chunk_frames(self, frames: Iterable[Frame], needs_pixels: bool) -> Iterator[list[Frame]]:
        """Yield the chunks of `frames` that one worker processes together, when frames are not bucketed by shape."""
        return ([frame] for frame in frames)

    def preload_frames(self, frames: Sequence[Frame], reserve: ReserveMemory) -> None:
        """Do the part of `decode_frame` that is faster for a chunk of frames together."""
        if not (self.uses_fast_path("jpeg") or self.options.replay):  # a replay may need no pixels
            preload_jpegs(frames, reserve, self.cpu_limiter)

    def decode_frame(
        self,
        frame: Frame,
        reserve: ReserveMemory,
        needs_pixels: bool = True,
        is_batched: bool = False,
    ) -> Result:
        """Return a result with its image and views, or with an error. An unchanged frame gets no views.

        The result may get a `device_source` instead of an image, which `detect_batch` then decodes. That applies always
        to a caller's tensor, and to a file or a video frame only if `is_batched`.
        """
        result = Result(frame, self._empty_detections, error=frame.error_message)
        if frame.load is None or (frame.is_unchanged and not needs_pixels):
            frame.load = None
            return result
        try:
            if self._defer_decoding(result, needs_pixels, is_batched):
                reserve(result.estimate_bytes(needs_pixels))
                return result
            image = load_host_image(result, reserve, self.cpu_limiter)
            if not frame.is_unchanged:
                self.assign_views(result, (image.shape[0], image.shape[1]))
        except FRAME_ERRORS as error:
            mark_failed(result, error)
        return result

    def _defer_decoding(self, result: Result, needs_pixels: bool, is_batched: bool) -> bool:
        """Set the views and `device_source` of `result` and return True, if the device can preprocess its frame."""
        load = result.source_frame.load
        if not (
            self.fast_paths and isinstance(load, DeferrableImageLoader) and self.uses_fast_path(load.source_format)
        ):
            return False
        if self.blur_targets:
            return False
        # A saved video needs the host's exact colors, and a single file decodes faster on the host.
        if (load.source_format == "yuv" and needs_pixels) or (load.source_format != "tensor" and not is_batched):
            return False
        if source := load.get_device_source():
            self.assign_views(result, source.size)
            if isinstance(source, JpegSource):
                result.source_frame.metadata_blocks = source.metadata_blocks
            result.device_source = source if can_letterbox_on_device(result.views) else None
        return result.device_source is not None

    def assign_views(self, result: Result, image_size: Size) -> None:
        stream_info = result.source_frame.stream_info
        if self.options.roi or self.options.count_line:
            input_options = get_input_options(result.source_frame.input, self.options)
            validate_shape_bounds(input_options.roi, input_options.count_line if stream_info else (), image_size)
        pixel_aspect = float(stream_info.pixel_aspect) if stream_info else 1.0
        result.views = self._plan_views_cached(image_size, pixel_aspect)
        if self.blur_targets and result.image is not None:
            blur_views = self.blur_targets.plan_extra_views(result.views, pixel_aspect)
            result.views, result.blur_view_count = [*result.views, *blur_views], len(blur_views)

    def detect_batch(
        self,
        results: Sequence[Result],
        batcher: Batcher[PredictionLike],
        is_stopped: Callable[[], bool] = bool,
        needs_pixels: bool = False,
    ) -> None:
        """Set the detections of each result that has views, or its error. `is_stopped` is polled between tiles.

        With `needs_pixels`, images that the device decodes are downloaded.
        """
        model_inputs = iter_model_inputs(
            results, batcher.batch_size, is_stopped, needs_pixels, self.cpu_limiter, self.fast_paths
        )
        try:
            self._predict_batch(results, batcher, model_inputs)
        except FRAME_ERRORS as error:
            for result in results:
                mark_failed(result, error)
        with self.cpu_limiter:
            self._postprocess_batch([result for result in results if result.views])

    def filter_detections(
        self,
        results: Sequence[Result],
        detection_filter: DetectionFilter,
        max_det: int,
        round_boxes: bool,
        for_blur: bool = False,
    ) -> list[Detections]:
        """Return at most `max_det` detections for each result, with integer coordinates if `round_boxes`.

        With `for_blur`, detections outside the regions and detections with an empty mask are kept.
        """
        start, has_regions = time.perf_counter(), bool(self.options.roi) and not for_blur
        if classify_image := self._handler.classify_image:
            pairs = ((result.predictions[0].scores[0], result.views[0].letterbox.source_size) for result in results)
            batch_detections = [
                classify_image(scores, detection_filter, self.names, size, max_det) for scores, size in pairs
            ]
        elif self.options.tile or for_blur:
            batch_detections = [
                postprocess_tiles(
                    *_get_views(result, for_blur), detection_filter, self.names, round_boxes, self._handler
                )
                for result in results
            ]
        else:
            # One extra row reveals whether `max_det` truncated the result. The region filter needs every box.
            views, predictions = [result.views[0] for result in results], [result.predictions[0] for result in results]
            batch_detections = postprocess_views(
                views,
                predictions,
                detection_filter,
                self.names,
                UNLIMITED_DETECTIONS if has_regions else max_det + 1,
                round_boxes,
                self._handler,
            )
        if has_regions:
            for index, (detections, result) in enumerate(zip(batch_detections, results, strict=True)):
                batch_detections[index] = self._filter_by_regions(detections, result)
                if self.options.save_events or self.options.webhook:
                    result.outside_detections = exclude_reported(detections, batch_detections[index])
        has_export_cap = self._model_config.embedded_max_det is not None
        batch_detections = [
            replace(rows[:max_det], capped=True)
            if len(rows.class_id) > max_det or (has_export_cap and self._is_capped_by_export(result, detection_filter))
            else rows
            for rows, result in zip(batch_detections, results, strict=True)
        ]
        if finalize := self._handler.finalize:
            accelerator = self.fast_paths.accelerator if self.fast_paths and self.uses_fast_path("masks") else None
            batch_detections = finalize(batch_detections, accelerator, for_blur)
        seconds = (time.perf_counter() - start) / len(results)
        for result in results:
            result.timing.nms = seconds
        return batch_detections

    def _is_capped_by_export(self, result: Result, detection_filter: DetectionFilter) -> bool:
        """Return whether the NMS inside an export has filled all of its rows with scores that can pass the filter."""
        row_count = self._model_config.embedded_max_det
        return row_count is not None and any(
            np.count_nonzero(prediction.scores.max(1) * prediction.objectness > detection_filter.min_score) >= row_count
            for prediction in _get_views(result)[1]
        )

    def _postprocess_batch(self, results: Sequence[Result]) -> None:
        try:
            if self.blur_targets:
                for result in results:
                    [result.blur_detections] = self.filter_detections(
                        [result],
                        self.blur_targets.detection_filter,
                        UNLIMITED_DETECTIONS,
                        self._model_config.round_boxes,
                        for_blur=True,
                    )
            if self._applies_filter and results:
                batch_detections = self.filter_detections(
                    results, self.detection_filter, self.options.max_det, self._model_config.round_boxes
                )
                for result, detections in zip(results, batch_detections, strict=True):
                    result.detections = detections
                    self._collect_filtered_detections(result)
            for result in results:
                letterbox, segments = result.views[0].letterbox, result.predictions[0].segments
                if segments and self._model_config.segment_names:
                    result.segmentation = merge_panoptic_masks(*segments, letterbox, self._model_config.segment_names)
                result.image_size, result.input_size = letterbox.source_size, letterbox.padded_size
        except FRAME_ERRORS as error:
            if len(results) == 1:
                mark_failed(results[0], error)
            else:  # retry one at a time to find the results that fail
                for result in results:
                    self._postprocess_batch([result])

    def _collect_filtered_detections(self, result: Result) -> None:
        """Collect unreported detections: low-confidence boxes for the tracker, and the classes that `--classes` removed
        from an empty result.
        """
        if self._low_confidence_filter and result.source_frame.stream_info:
            detections = self._detect_boxes(
                result, self._low_confidence_filter, len(result.detections) + MAX_LOW_CONFIDENCE_BOXES
            )
            result.low_confidence_detections = exclude_reported(detections, result.detections)
        if self._all_classes_filter and not len(result.detections):
            detections = self._detect_boxes(result, self._all_classes_filter, self.options.max_det)
            result.excluded_class_counts = self._filter_by_regions(detections, result).counts()

    def _filter_by_regions(self, detections: Detections, result: Result) -> Detections:
        regions = get_input_options(result.source_frame.input, self.options).roi
        return filter_by_regions(detections, regions, result.views[0].letterbox.source_size) if regions else detections

    def _detect_boxes(self, result: Result, detection_filter: DetectionFilter, limit: int) -> Detections:
        if self.options.tile:
            return postprocess_tiles(*_get_views(result), detection_filter, self.names, False, self._handler)[:limit]
        return postprocess_views(*_get_views(result), detection_filter, self.names, limit, False, self._handler)[0]

    def _predict_batch(
        self,
        results: Sequence[Result],
        batcher: Batcher[PredictionLike],
        model_inputs: Iterable[tuple[list[Result], Any]],
    ) -> None:
        submitted: deque[tuple[list[Result], Future[BatchOutput[PredictionLike]]]] = deque()
        for batch_results, images in model_inputs:
            submitted.append((batch_results, batcher.submit(images, self.min_score)))
            if len(submitted) > 2 * batcher.session_count:  # per session, one running batch and one queued batch
                self._collect_predictions(*submitted.popleft())
        while submitted:
            self._collect_predictions(*submitted.popleft())
        for result in results:
            if result.views and result.error_type:
                mark_failed(result, MemoryError(result.error))

    def _collect_predictions(self, results: Sequence[Result], future: Future[BatchOutput[PredictionLike]]) -> None:
        predictions, seconds = future.result()
        for result, prediction in zip(results, predictions, strict=True):
            result.timing.inference += seconds
            if isinstance(prediction, MemoryError):
                result.error, result.error_type = describe_error(prediction), MemoryError
            elif result.predictions:  # drop feature maps, which would exhaust memory over thousands of tiles
                result.predictions.append(
                    prediction.select_rows(find_above_or_nan(prediction.objectness, self.min_score))
                )
            else:
                result.predictions.append(prediction)


def _get_views(result: Result, with_blur_views: bool = False) -> tuple[Sequence[View], Sequence[PredictionLike]]:
    """The views of `result` and their predictions. Tiles that `--blur` added must not change what is reported."""
    end = len(result.views) - (0 if with_blur_views else result.blur_view_count)
    return result.views[:end], result.predictions[:end]
