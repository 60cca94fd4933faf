"""The report's thumbnails. They are unannotated, since the page draws the selected boxes."""

import math
import zlib
from collections import deque
from dataclasses import dataclass, field

import cv2

from ...core.types import Array
from ...sources.frame import InputItem
from ..base import FrameOutput, Sink, encode_image

IMAGE_SIDE, FRAME_SIDE = 1600, 1280  # the longer side at most, in pixels; the first fills the viewer at 1920x1080
THUMBNAIL_JPEG_PARAMS = (cv2.IMWRITE_JPEG_QUALITY, 80)
# Heuristics: one thumbnail a second is enough to follow a video, and frames without detections need far fewer.
THUMBNAIL_INTERVAL_SECONDS, EMPTY_THUMBNAIL_INTERVAL_SECONDS = 1.0, 10.0


def to_thousandths(confidence: float) -> int:
    """Round up, so that the page's threshold comparison agrees with `--conf-thres`."""
    return math.ceil(round(confidence * 1000, 4))


@dataclass
class ThumbnailSink(Sink):
    output_type = "thumbnails"
    # For each video's recent thumbnails: the time, and each class's maximum confidence in hundredths.
    _recent_thumbnails: dict[InputItem, deque[tuple[float, dict[int, int]]]] = field(default_factory=dict)

    def prepare(self, output: FrameOutput) -> None:
        if output.is_image:
            self._write_thumbnail(output, IMAGE_SIDE)

    def commit(self, output: FrameOutput) -> None:
        """Save a video frame unless a thumbnail of the last second has each class with at least the same confidence.

        At any threshold, each bar of a timeline therefore has a thumbnail that shows its class.
        """
        if output.is_image:
            return
        result, now = output.result, output.result.time or 0.0
        thumbnails = self._recent_thumbnails.setdefault(result.source_frame.input, deque())
        while len(thumbnails) > 1 and abs(now - thumbnails[0][0]) >= THUMBNAIL_INTERVAL_SECONDS:
            thumbnails.popleft()
        detections = zip(result.detections.class_id.tolist(), result.detections.confidence.tolist(), strict=True)
        confidences = {class_id: math.ceil(to_thousandths(x) / 10) for class_id, x in sorted(detections)}
        recent = [saved for time, saved in thumbnails if abs(now - time) < THUMBNAIL_INTERVAL_SECONDS]
        is_due = not thumbnails or abs(now - thumbnails[-1][0]) >= EMPTY_THUMBNAIL_INTERVAL_SECONDS
        if is_due or any(all(saved.get(class_id, -1) < x for saved in recent) for class_id, x in confidences.items()):
            thumbnails.append((now, confidences))
            self._write_thumbnail(output, FRAME_SIDE)

    def finish_input(self, output: FrameOutput) -> None:
        self._recent_thumbnails.pop(output.result.source_frame.input, None)

    def _write_thumbnail(self, output: FrameOutput, max_side: int) -> None:
        """Save a thumbnail with a checksum in its name, so that a cached page never loads one of a different input."""
        data = encode_thumbnail(output.get_original_image(), max_side)
        self.save_file(output, f"{self.output_type}/{output.stem}.{zlib.crc32(data):08x}.jpg", data)


def encode_thumbnail(image: Array, max_side: int) -> memoryview:
    return encode_image(_downscale_thumbnail(image, max_side), ".jpg", THUMBNAIL_JPEG_PARAMS)


def _downscale_thumbnail(image: Array, max_side: int) -> Array:
    """Resize to twice the target size and then halve, which is several times faster than area averaging."""
    scale = max_side / max(image.shape)
    if scale >= 1:
        return image
    height, width = (max(round(length * scale), 1) for length in image.shape[:2])
    if scale < 0.5:
        image = cv2.resize(image, (2 * width, 2 * height), interpolation=cv2.INTER_LINEAR)
    return cv2.resize(image, (width, height), interpolation=cv2.INTER_LINEAR)
