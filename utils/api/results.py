"""The result types of the Python API, with drawing, notebook display and conversion for other libraries."""

import os
import weakref
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import cv2
import numpy as np

from ..analytics.regions import get_input_options
from ..concurrency.ordered_map import skip_reservation
from ..config.options import Options
from ..core.errors import InputError, UsageError
from ..core.types import Array
from ..engine.result import Result
from ..postprocess.detections import Detections
from ..sinks.base import encode_image
from ..sinks.tables import build_detection_records
from ..sources.frame import InputItem
from ..sources.still_images import image_to_frame
from ..visualization.annotator import Annotator

if TYPE_CHECKING:
    import pandas
    import supervision

DRAWING_OPTIONS = ("line_thickness", "hide_labels", "hide_conf", "font")
RECENT_IMAGE_COUNT = 4  # enough for a notebook cell, at little memory cost
NOTEBOOK_MAX_SIDE = 1280  # pixels

_recent_images: deque[Array] = deque(maxlen=RECENT_IMAGE_COUNT)


class ImageReference:
    """A reference from detections to their image. It is weak, so that a list of results does not retain every frame."""

    def __init__(self, options: Options, pixels: Array | None = None, source_image: Any = None) -> None:
        """`pixels` is the BGR array that was decoded from `source_image`."""
        self.options = options
        self._pixels_ref = None if pixels is None else weakref.ref(pixels)
        self._source_ref = (
            weakref.ref(source_image) if hasattr(source_image, "shape") or hasattr(source_image, "getexif") else None
        )
        # A URL is not downloaded again, since its content may have changed.
        path = os.path.expanduser(source_image) if isinstance(source_image, str | os.PathLike) else ""
        self._path = os.path.abspath(path) if os.path.isfile(path) else None
        self._file_signature = self._read_file_signature()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_pixels_ref": None, "_source_ref": None}

    def load_pixels(self) -> Array:
        if self._pixels_ref and (pixels := self._pixels_ref()) is not None:
            return pixels
        if self._read_file_signature() != self._file_signature:
            raise UsageError(f"{self._path} has changed since these detections were made: write detections.plot(image)")
        if (source_image := self._source_ref() if self._source_ref else self._path) is not None:
            return _decode_source_image(source_image, self.options)
        if self.options.blur:
            raise UsageError("with blur, plot the results of detector.stream, whose images are already blurred")
        raise UsageError("these detections no longer have their image: write detections.plot(image)")

    def _read_file_signature(self) -> list[int]:
        return InputItem(self._path, "image").get_file_signature() if self._path else []


@dataclass(frozen=True, eq=False)
class ImageDetections(Detections):
    """The public `lookonce.Detections`."""

    _image_reference: ImageReference | None = field(default=None, repr=False)

    def plot(self, image: Any = None, **options: Any) -> Array:
        """Return an annotated (height, width, 3) BGR copy of the image.

        Args:
            image: The image to draw on. Defaults to the one that was detected in.
            options: Any of `line_thickness`, `hide_labels`, `hide_conf` and `font`.

        Raises:
            TypeError: An option is unknown.
            UsageError: `image` has another size, or is None and the original has been freed or modified.
        """
        image_reference = self._image_reference or ImageReference(Options())
        pixels = (
            image_reference.load_pixels() if image is None else _decode_source_image(image, image_reference.options)
        ).copy()
        if self.size not in (None, pixels.shape[:2]):
            raise UsageError(f"these detections are from an image of shape {self.size}, not {pixels.shape[:2]}")
        _create_annotator(image_reference.options, options, self).draw_detections(pixels, self)
        return pixels

    def to_dict(self) -> dict[str, Any]:
        """Return JSON-serializable values, with the keys of detections.jsonl."""
        height, width = self.size or (None, None)
        return {"width": width, "height": height, "detections": build_detection_records(self), "counts": self.counts()}

    def to_pandas(self) -> "pandas.DataFrame":
        """Return one row per detection. Each cell of `mask`, `keypoints` and `corners` holds an object."""
        import pandas

        columns: dict[str, Any] = dict(zip(("x1", "y1", "x2", "y2"), self.xyxy.T, strict=True))
        columns |= {"confidence": self.confidence, "class": self.class_id, "name": np.array(self.name, str)}
        if self.track_id is not None:
            columns["track"] = self.track_id
        if self.masks is not None:
            columns["area"] = np.array([mask.area for mask in self.masks], np.int64)
        shapes = {"mask": self.masks, "keypoints": self.keypoints, "corners": self.corners}
        columns |= {name: np.fromiter(rows, object) for name, rows in shapes.items() if rows is not None}
        columns |= {f"in_{name}": is_inside for name, is_inside in self.regions.items()}
        return pandas.DataFrame(columns)

    def to_supervision(self) -> "supervision.Detections":
        """Names are in `data["class_name"]`, oriented boxes in `data["xyxyxyxy"]`, and `keypoints` in `data` too."""
        import supervision

        data = {"class_name": np.array(self.name, str), "xyxyxyxy": self.corners, "keypoints": self.keypoints}
        return supervision.Detections(
            xyxy=self.xyxy.copy(),
            mask=None if self.masks is None else self.full_masks(),
            confidence=self.confidence.copy(),
            class_id=self.class_id.copy(),
            tracker_id=None if self.track_id is None else self.track_id.copy(),
            data={name: column.copy() for name, column in data.items() if column is not None},
        )

    def _repr_jpeg_(self) -> bytes | None:
        """Render for notebooks. None, if the image is unavailable, makes them display the text representation."""
        with suppress(UsageError, InputError):
            return _encode_notebook_jpeg(self.plot())
        return None


@dataclass(eq=False)
class StreamResult(Result):
    """The public `lookonce.Result`."""

    detections: ImageDetections

    def plot(self, **options: Any) -> Array:
        """Draw as `Detections.plot` does, adding trails, crossing counts and panoptic segments."""
        if self.image is None:
            raise InputError(f"{self.source}: {self.error}")
        image_reference, pixels = self.detections._image_reference, self.image.copy()
        _create_annotator(
            image_reference.options if image_reference else Options(), options, self.detections
        ).draw_result(pixels, self)
        return pixels

    def _repr_jpeg_(self) -> bytes | None:
        return None if self.image is None else _encode_notebook_jpeg(self.plot())


def build_image_detections(result: Result, source_image: Any, options: Options) -> ImageDetections:
    """Wrap `result`. The most recent images are retained, so that `detector(cv2.imread(path)).plot()` works."""
    if result.image is not None:
        _recent_images.append(result.image)
    image_reference = ImageReference(options) if options.blur else ImageReference(options, result.image, source_image)
    return ImageDetections(**vars(result.detections), _image_reference=image_reference)


def build_stream_result(result: Result, options: Options) -> StreamResult:
    image_reference = ImageReference(get_input_options(result.source_frame.input, options), result.image)
    detections = ImageDetections(**vars(result.detections), _image_reference=image_reference)
    values: dict[str, Any] = vars(result) | {"detections": detections}
    return StreamResult(**values)


def _decode_source_image(image: Any, options: Options) -> Array:
    load = image_to_frame(image, options).load
    assert load
    return load(skip_reservation)[0]


def _create_annotator(options: Options, overrides: dict[str, Any], detections: Detections) -> Annotator:
    if unknown_names := overrides.keys() - DRAWING_OPTIONS:
        raise TypeError(f"plot takes {', '.join(DRAWING_OPTIONS)}, not {min(unknown_names)!r}")
    return Annotator(replace(options, **overrides) if overrides else options, detections.class_names)


def _encode_notebook_jpeg(pixels: Array) -> bytes:
    if (scale := NOTEBOOK_MAX_SIDE / max(pixels.shape)) < 1:
        size = [max(round(side * scale), 1) for side in pixels.shape[1::-1]]
        pixels = cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)
    return bytes(encode_image(pixels, ".jpg"))
