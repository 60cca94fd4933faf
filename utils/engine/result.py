"""The engine's result for one frame."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from enum import Enum

import cv2

from ..analytics.crossings import Crossing
from ..analytics.tracked_object import TrackedObject
from ..analytics.tracking import CrossingCounts
from ..core.errors import InputError, NonFiniteError, describe_error
from ..core.types import Array, Size
from ..postprocess.detections import Detections
from ..postprocess.panoptic import Segmentation
from ..postprocess.views import View
from ..preprocess.model_interface import PredictionLike
from ..sources.device_sources import DeviceSource, YuvSource
from ..sources.frame import Frame

FRAME_ERRORS = (InputError, NonFiniteError, MemoryError, cv2.error)  # these fail one frame, and the run continues


class ImageRetention(Enum):
    """How long a caller needs `Result.image`. Freeing it earlier lets the engine prefetch more frames."""

    NONE = 0
    UNTIL_PREPARED = 1  # a still image until `prepare` has run, and a video frame until it is yielded
    ALWAYS = 2

    def should_retain(self, frame: Frame) -> bool:
        return self is ImageRetention.ALWAYS or (
            self is ImageRetention.UNTIL_PREPARED and frame.input.media_type != "image"
        )


@dataclass
class Timing:
    """Stage durations in seconds."""

    preprocess: float = 0.0
    inference: float = 0.0
    nms: float = 0.0


@dataclass(eq=False)
class Result:
    """The result for one image or frame. If reading failed, `error` has the cause and there are no detections."""

    source_frame: Frame = field(repr=False)
    detections: Detections
    image: Array | None = field(default=None, repr=False)  # (height, width, 3) BGR, with EXIF orientation applied
    error: str | None = None  # also set, along with detections, if the file is partly corrupt
    error_type: type[Exception] | None = field(default=None, repr=False)  # of the error that prevented detection
    image_size: Size | None = None
    input_size: Size = (0, 0)
    timing: Timing = field(default_factory=Timing)
    segmentation: Segmentation | None = None
    crossings: CrossingCounts = field(default_factory=dict)  # cumulative for this video or camera
    trails: dict[int, Array] = field(default_factory=dict, repr=False)  # by track ID: (n, 2) centers, the newest last
    ended_objects: list[TrackedObject] = field(default_factory=list, repr=False)  # tracks that ended at this frame
    new_crossings: list[Crossing] = field(default_factory=list, repr=False)  # those that became final at this frame
    low_confidence_detections: Detections | None = field(default=None, repr=False)  # boxes that only the tracker sees
    outside_detections: Detections | None = field(default=None, repr=False)  # in no region; set only for events
    blur_detections: Detections | None = field(default=None, repr=False)  # the objects to blur, reported or not
    # The counts that `classes` removed, if it removed every detection.
    excluded_class_counts: dict[str, int] = field(default_factory=dict, repr=False)
    # `release` clears these fields when the frame leaves its worker.
    views: Sequence[View] = field(default=(), repr=False)
    predictions: list[PredictionLike] = field(default_factory=list, repr=False)
    blur_view_count: int = field(default=0, repr=False)  # the last views are tiles that only feed `blur_detections`
    device_source: DeviceSource | None = field(default=None, repr=False)  # in place of `image`, until it is decoded

    @property
    def source(self) -> str:
        return self.source_frame.input.label

    @property
    def frame(self) -> int | None:
        """The frame's index in its video or stream, from 0."""
        return self.source_frame.index

    @property
    def time(self) -> float | None:
        return self.source_frame.time

    @property
    def time_of_day(self) -> datetime | None:
        """The wall-clock time at which a live source delivered the frame."""
        return self.source_frame.wall_time

    @property
    def reused(self) -> bool:
        """Whether `skip_still` copied the detections from an earlier frame."""
        return self.source_frame.is_unchanged and self.image_size is not None

    def copy_detections_from(self, previous: "Result") -> None:
        if previous.error_type:
            self.error, self.error_type = previous.error, previous.error_type
        if not self.error_type:
            self.detections, self.segmentation = previous.detections, previous.segmentation
            self.image_size, self.input_size = previous.image_size, previous.input_size
            self.blur_detections, self.excluded_class_counts = previous.blur_detections, previous.excluded_class_counts
            self.low_confidence_detections = previous.low_confidence_detections

    def estimate_bytes(self, needs_pixels: bool) -> int:
        """Return the bytes that the image counts for in the engine's memory budgets."""
        if self.device_source is None:
            return 0 if self.image is None else self.image.nbytes
        height, width = self.device_source.size
        if isinstance(self.device_source, YuvSource):
            return height * width * 3 // 2
        return height * width * 3 // (1 if needs_pixels else 4)  # decoded pixels then exist only on the device, briefly

    def release(self, retention: ImageRetention) -> None:
        """Free the views and predictions, and the image unless `retention` keeps it."""
        self.views, self.predictions, self.source_frame.metadata_blocks = (), [], None
        if not retention.should_retain(self.source_frame):
            self.image = None

    def without_image(self) -> "Result":
        return replace(self, image=None, views=(), predictions=[])


def mark_failed(result: Result, error: Exception) -> None:
    """Record `error` in `result` and free its data. Re-raise an OpenCV error other than out-of-memory."""
    if isinstance(error, cv2.error):
        if error.code != cv2.Error.StsNoMem:
            raise error
        error = MemoryError("out of memory for an image of this size")
    result.error, result.error_type = describe_error(error), type(error)
    result.image, result.views, result.detections = None, (), result.detections[:0]
    result.source_frame.load = result.device_source = None
