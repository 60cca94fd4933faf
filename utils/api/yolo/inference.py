"""The `Detector` behind `YOLO`."""

from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np

from ...config.options import Options
from ...core import log
from ...core.errors import InputError
from ...core.types import Array, Size
from ...engine.frame_processor import FrameProcessor
from ...engine.result import ImageRetention, Result
from ...ops.detection_filter import DetectionFilter, validate_finite
from ...postprocess.detections import Detections
from ...postprocess.registry import TASK_HANDLERS
from ...preprocess.model_interface import AcceleratorLike, ModelConfigLike
from ...sources.frame import Frame
from ...sources.reader import FrameReader
from ..detector import PER_STREAM_OPTIONS, LoadedDetector, process_images
from .sources import ResolvedSource, get_image_path, has_mixed_sizes


def _select_all_classes(
    probabilities: Array, detection_filter: DetectionFilter, names: Sequence[str], size: Size, limit: int
) -> Detections:
    """A row for each class, in the order of the ids."""
    boxes = np.zeros((len(names), 4), np.float32)
    return Detections(boxes, validate_finite(probabilities), np.arange(len(names)), names, task="classify")


def _render_centered_masks(
    batch: list[Detections], accelerator: AcceleratorLike | None, keep_empty: bool
) -> list[Detections]:
    """Crop each mask to the pixels whose centers are in its box. The engine's rule tests their top left corners."""
    render_batch = TASK_HANDLERS["segment"].finalize
    assert render_batch
    shifted = render_batch([replace(rows, xyxy=rows.xyxy - 0.5) for rows in batch], accelerator, keep_empty)
    return [replace(rows, xyxy=rows.xyxy + 0.5) for rows in shifted]


class YoloFrameProcessor(FrameProcessor):
    """Where ultralytics 8.4.279 differs from the command: in rounding, padding, masks, classes and `vid_stride`."""

    def __init__(
        self, model_config: ModelConfigLike, options: Options, detection_filters: Sequence[Any], pad_to_size: bool
    ) -> None:
        model_config = copy(model_config)
        model_config.round_boxes = False
        model_config.pad_to_size |= pad_to_size
        super().__init__(model_config, options, detection_filters)
        if model_config.task == "classify":
            self._handler = self._handler._replace(classify_image=_select_all_classes)
        elif model_config.task == "segment":
            self._handler = self._handler._replace(finalize=_render_centered_masks)

    def iter_frames(self, reader: FrameReader, needs_pixels: bool) -> Iterable[Frame]:
        reader.keeps_first_frame = True
        return super().iter_frames(reader, needs_pixels)


class YoloDetector(LoadedDetector):
    def iter_results(
        self, source: ResolvedSource, options: dict[str, Any], rect: bool
    ) -> Generator[tuple[Result, str]]:
        """Yield each image's or frame's result with its path. `options` are per-stream fields of `Options`.

        As in ultralytics, images are padded to the full input size without `rect`, and in a list of mixed sizes.
        An unreadable still image raises InputError. An unreadable file of a stream is skipped with a warning, unless
        no file is readable.
        """
        if source.names is None:
            options = options | {"imgsz": source.input_size} if source.input_size else options
            pad_to_size = not rect or has_mixed_sizes(source.images)
            engine = self._get_engine(options, PER_STREAM_OPTIONS, YoloFrameProcessor, pad_to_size)
            with closing(process_images(engine, source.images, ImageRetention.ALWAYS)) as results:
                for index, result in enumerate(results):
                    yield result, get_image_path(source.images[index], index)
            return
        error_message, has_results = None, False
        with closing(self._iter_stream(source.names, options, YoloFrameProcessor, not rect)) as stream:
            for result in stream:
                if result.error:
                    log.warning(error_message := f"{result.source}: {result.error}")
                if result.image is not None:
                    has_results = True
                    yield result, result.source
        if error_message and not has_results:
            raise InputError(error_message)
