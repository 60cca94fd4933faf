"""One image's detections, as columns."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from ..core.types import Array, Size, Task
from ..ops.rotated import corners_to_xywhr

# The fields that have one row per detection
DETECTION_COLUMNS = ("xyxy", "confidence", "class_id", "track_id", "attention", "masks", "keypoints", "corners")


class NameColumn(list[str]):
    """A list of class names that behaves like a NumPy column: `==` with a string returns a mask, and a mask indexes
    it."""

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, int | np.integer):
            return super().__getitem__(index)
        return NameColumn(np.array(self, object)[index].tolist())

    def __eq__(self, other: object) -> Any:
        return np.array([name == other for name in self], bool) if isinstance(other, str) else super().__eq__(other)

    def __ne__(self, other: object) -> Any:
        return ~(self == other) if isinstance(other, str) else super().__ne__(other)


@dataclass(frozen=True, eq=False)
class Detections:
    """One image's detections in descending confidence. Index with a mask, a slice or indices to select rows."""

    xyxy: Array  # (n, 4) float32 corners in the image's pixels
    confidence: Array  # (n,) float32
    class_id: Array  # (n,) int64
    class_names: Sequence[str] = field(repr=False)  # indexed by class ID
    regions: dict[str, Array] = field(default_factory=dict)  # for each region, (n,) whether the box is inside
    track_id: Array | None = None  # (n,) int64, or -1 until a track is confirmed
    attention: Array | None = field(default=None, repr=False)  # (n, rows, columns) from DETR with `visualize`
    capped: bool = False  # `max_det` truncated the rows
    task: Task = "detect"  # a classifier's rows are its top classes, each with the full image as its box
    masks: Array | None = field(default=None, repr=False)  # (n,) of `Mask`
    keypoints: Array | None = field(default=None, repr=False)  # (n, k, 2 or 3) x, y in pixels, and visibility
    corners: Array | None = field(default=None, repr=False)  # (n, 4, 2) of oriented boxes, which `xyxy` encloses
    size: Size | None = field(default=None, repr=False)  # the image's height and width

    def __post_init__(self) -> None:
        optional = self.track_id, self.attention, self.masks, self.keypoints, self.corners, *self.regions.values()
        row_count = len(self.class_id)
        if {len(column) for column in (self.xyxy, self.confidence, *optional) if column is not None} != {row_count}:
            lengths = {name: len(column) for name, column in (self.regions | self._get_columns()).items()}
            raise ValueError(f"the columns of Detections must have equal lengths, got {lengths}")

    @classmethod
    def empty(cls, class_names: Sequence[str]) -> "Detections":
        return cls(np.zeros((0, 4), np.float32), np.zeros(0, np.float32), np.zeros(0, np.int64), class_names)

    @classmethod
    def concatenate(cls, parts: Sequence["Detections"]) -> "Detections":
        """Return the rows of all `parts` in order, without sorting by confidence."""
        columns: dict[str, Any] = {
            name: np.concatenate([getattr(part, name) for part in parts]) for name in parts[0]._get_columns()
        }
        return replace(parts[0], **columns)

    def split_by_image(self, row_counts: Sequence[int], sizes: Sequence[Size]) -> list["Detections"]:
        """Split a batch's rows, which have only boxes, into views of `row_counts` rows for images of `sizes`."""
        views, start = [], 0
        for row_count, size in zip(row_counts, sizes, strict=True):
            rows, start = slice(start, start + row_count), start + row_count
            view = object.__new__(Detections)  # slices of valid columns are valid, and a frozen `__init__` is slow
            view.__dict__.update(
                self.__dict__,
                xyxy=self.xyxy[rows],
                confidence=self.confidence[rows],
                class_id=self.class_id[rows],
                regions={},
                size=size,
            )
            views.append(view)
        return views

    def __len__(self) -> int:
        return len(self.class_id)

    def __getitem__(self, index: Any) -> Self:
        if isinstance(index, bool | str):
            raise TypeError(f'index must be a mask (detections.name == "person"), a slice or indices, got {index!r}')
        index = [index] if isinstance(index, int | np.integer) else index
        columns = {name: column[index] for name, column in self._get_columns().items()}
        return replace(self, **columns, regions={name: inside[index] for name, inside in self.regions.items()})

    @property
    def name(self) -> NameColumn:
        return NameColumn(self.class_names[class_id] for class_id in self.class_id.tolist())

    @property
    def xywhr(self) -> Array | None:
        """(n, 5) for oriented boxes: center x, center y, width, height, and the angle in radians from x toward y."""
        return None if self.corners is None else corners_to_xywhr(self.corners)

    def full_masks(self) -> Array:
        """Return (n, height, width) bool masks, at one byte per pixel per object. `masks` stores them compressed."""
        if self.masks is None or self.size is None:
            raise ValueError(f"full_masks needs the masks of a segmentation model, got task {self.task!r}")
        full = np.zeros((len(self), *self.size), bool)
        for plane, mask in zip(full, self.masks, strict=True):
            plane[mask.slices] = mask.pixels()
        return full

    def counts(self) -> dict[str, int]:
        """Return the detection count by class name, in class ID order. A classified image counts as its top class."""
        counts: dict[str, int] = {}  # constructing a Counter is several times slower
        class_ids = self.class_id.tolist()
        for class_id in class_ids[:1] if self.task == "classify" else sorted(class_ids):
            name = self.class_names[class_id]
            counts[name] = counts.get(name, 0) + 1
        return counts

    def _get_columns(self) -> dict[str, Any]:
        return {name: column for name in DETECTION_COLUMNS if (column := getattr(self, name)) is not None}
