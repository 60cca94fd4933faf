"""YOLO's and DOTA's label files."""

from collections.abc import Mapping
from pathlib import Path

import cv2
import numpy as np

from ..config.text_files import read_lines
from ..core.errors import UsageError
from ..core.types import Array
from ..general import xywh2xyxy
from ..sources.frame import InputItem
from .ground_truth import GroundTruth, SegmentationLabel, to_object_array

# Heuristic, as a fraction of the image side: labeling tools let boxes extend slightly past the edge.
COORDINATE_TOLERANCE = 0.1
# Heuristics: most keypoints lie inside their box, extended on each side by this fraction of its size.
KEYPOINT_MARGIN_FRACTION, MIN_INSIDE_FRACTION = 0.1, 0.9
DOTA_HEADER_PREFIXES = ("imagesource:", "gsd:")


def find_label_files(images: list[InputItem], directory: str | None) -> dict[InputItem, Path]:
    """Map `images` to label files in `directory`, or else near each image. Symlinks are resolved only as a fallback."""
    if directory:
        files = {item: Path(directory, item.subdirectory, item.filename).with_suffix(".txt") for item in images}
    else:
        files = {item: _get_label_path(Path(item.label)) for item in images}
    expected = files[images[0]]
    if not directory and not any(path.is_file() for path in files.values()):
        files = {item: _get_label_path(Path(item.label).parent.resolve() / item.filename) for item in images}
    if not any(path.is_file() for path in files.values()):
        raise UsageError(f"no label files found: the first would be {expected}")
    return files


def _get_label_path(image: Path) -> Path:
    """Where YOLOv5 looks (labels/ in place of the last images/), or beside the image."""
    sibling_path = image.with_suffix(".txt")
    prefix, separator, remainder = sibling_path.as_posix().rpartition("/images/")
    return Path(f"{prefix}/labels/{remainder}") if separator and not sibling_path.exists() else sibling_path


class LabelReader:
    def __init__(self, names: list[str] | None, keypoint_shape: tuple[int, int] | None) -> None:
        """`keypoint_shape` distinguishes keypoints from polygons. DOTA files add their class names to `names`."""
        self.names = list(names or ())
        self._class_count = len(names) if names else 1 << 31
        self._keypoint_shape = keypoint_shape

    def read(self, path: Path) -> GroundTruth:
        """No file means no objects. A repeated line is one object, as in YOLOv5."""
        lines = {
            tuple(line.split()): line_number
            for line_number, line in enumerate(read_lines(path) if path.is_file() else [], 1)
        }
        lines = {
            tokens: line_number
            for tokens, line_number in lines.items()
            if tokens and not tokens[0].startswith(DOTA_HEADER_PREFIXES)
        }
        is_dota = any(len(tokens) in (9, 10) and tokens[8][0].isalpha() for tokens in lines)
        rows = []
        for tokens, line_number in lines.items():
            try:
                rows.append(self._parse_dota_row(tokens) if is_dota else self._parse_yolo_row(tokens))
            except ValueError as error:
                raise UsageError(f"{path}: line {line_number} {error}") from None
        classes, boxes, crowd_flags, outlines, keypoints = zip(*rows, strict=True) if rows else [()] * 5
        count = self._keypoint_shape[0] if self._keypoint_shape else 0
        points = [
            np.zeros((count, 3)) if object_keypoints is None else object_keypoints for object_keypoints in keypoints
        ]
        return GroundTruth(
            np.array(boxes, np.float64).reshape(-1, 4),
            np.array(classes, np.int64),
            np.array(crowd_flags, bool),
            to_object_array(list(outlines)),
            np.array(points).reshape(-1, count, 3) if count else None,
            is_normalized=not is_dota,
        )

    def _parse_yolo_row(self, tokens: tuple[str, ...]) -> tuple[int, Array, bool, SegmentationLabel, Array | None]:
        """A class, and then a box, a box with keypoints, or a polygon. A confidence may follow."""
        class_id, values = _parse_numbers(tokens[:1])[0], _parse_numbers(tokens[1:])
        keypoints, outline = self._parse_keypoints(values[4:]), None
        if len(values) in (4, 5) or keypoints is not None:
            values, box = values[:4], xywh2xyxy(values[:4])
        elif len(values) >= 6:
            points = values[: len(values) // 2 * 2].reshape(-1, 2)
            outline, box = [points], np.concatenate([points.min(0), points.max(0)])
        else:
            raise ValueError(f"has {len(tokens)} numbers, not a class and a box")
        if values.min() < -COORDINATE_TOLERANCE or values.max() > 1 + COORDINATE_TOLERANCE:
            hint = "; for keypoints, give kpt_shape in the dataset's YAML" if outline and values.max() <= 2 else ""
            raise ValueError(f"has coordinates that are not fractions of the image{hint}")
        if not (class_id.is_integer() and 0 <= class_id < self._class_count):
            raise ValueError(f"has class {class_id:g}, which is not one of the dataset's")
        return int(class_id), box, False, outline, keypoints

    def _parse_keypoints(self, values: Array) -> Array | None:
        """(k, 3), or None if the line has none."""
        if self._keypoint_shape is None or len(values) <= 1:
            return None
        count, declared_dimensions = self._keypoint_shape
        dimension_count = next((x for x in (declared_dimensions, 3, 2) if len(values) - count * x in (0, 1)), None)
        if dimension_count is None:
            raise ValueError(f"has {len(values) + 5} numbers, not a class, a box and {count} keypoints")
        points = values[: count * dimension_count].reshape(count, dimension_count)
        # Without visibility, a point that is not labeled is written as negative or as 0 0.
        return points if dimension_count == 3 else np.column_stack([points, (points >= 0).all(1) & points.any(1)])

    def _parse_dota_row(self, tokens: tuple[str, ...]) -> tuple[int, Array, bool, SegmentationLabel, None]:
        """Four corners in pixels, a name, and 1 if the object is difficult."""
        if len(tokens) not in (9, 10):
            raise ValueError("is not four corners and a name, as the file's other lines are")
        corners = _parse_numbers(tokens[:8]).reshape(4, 2)
        dota_names = [name.replace(" ", "-") for name in self.names]
        if tokens[8] not in dota_names:
            self.names.append(tokens[8])
        class_id = [*dota_names, tokens[8]].index(tokens[8])
        return (
            class_id,
            np.concatenate([corners.min(0), corners.max(0)]),
            tokens[9:] not in ((), ("0",)),
            [corners],
            None,
        )


def validate_polygon_labels(ground_truths: Mapping[Path, GroundTruth]) -> None:
    """Raise UsageError if the polygons of a dataset without `kpt_shape` also read as boxes with keypoints.

    That requires rows of one length whose points lie in the box that their first four values give. Convex outlines,
    such as oriented boxes, are taken as polygons.
    """
    outlines = [
        (path, outline[0])
        for path, ground_truth in ground_truths.items()
        if ground_truth.is_normalized
        for outline in ground_truth.segmentations
        if outline is not None
    ]
    label_count = sum(len(ground_truth.class_ids) for ground_truth in ground_truths.values())
    if len(outlines) < label_count or len({len(points) for _, points in outlines}) != 1:
        return
    polygons = np.array([points for _, points in outlines])
    centers, sizes, keypoints = polygons[:, :1], polygons[:, 1:2], polygons[:, 2:]
    is_unlabeled = (keypoints <= 0).all(2)
    is_inside = (np.abs(keypoints - centers) <= sizes * (0.5 + KEYPOINT_MARGIN_FRACTION)).all(2)
    is_convex = all(len(points) > 3 and cv2.isContourConvex(points.astype(np.float32)) for points in polygons)
    if (is_inside | is_unlabeled).mean() >= MIN_INSIDE_FRACTION and not is_convex:
        raise UsageError(
            f"{outlines[0][0]}: the labels read both as polygons and as boxes with keypoints; give "
            f"`kpt_shape: [{keypoints.shape[1]}, 2]` in the dataset's YAML, or for polygons a COCO JSON file"
        )


def _parse_numbers(tokens: tuple[str, ...]) -> Array:
    try:
        values = np.array(tokens, np.float64)
        if np.isfinite(values).all():
            return values
    except ValueError:
        pass
    raise ValueError("is not numbers with decimal points, between spaces")
