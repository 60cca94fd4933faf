"""The output layouts of exports. Other detectors have the same shapes, so a layout is validated against values."""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from typing import Literal, NamedTuple

import numpy as np

from ...arrays import corners_to_xywh
from ...errors import ModelError
from ...ops import Array, Pair
from ...prediction import Prediction
from ..yolo.heads.base import MAX_CLASSES

PYRAMID_STRIDES = (2, 4, 8, 16, 32, 64, 128)  # P1 to P7
MAX_ANCHORS_PER_CELL = 16  # YOLOv5 has 3
SCORE_TOLERANCE = 0.02  # five steps of an 8-bit score
POSITION_TOLERANCE = 0.02  # as a fraction of the input side: five steps of an 8-bit coordinate
MIN_XYXY_FRACTION = 0.9  # of boxes that must be valid as xyxy; in real exports, at most 0.11 of xywh boxes are


class AnchorGrid(NamedTuple):
    strides: tuple[int, ...]
    anchor_count: int


class OutputLayout(NamedTuple):
    """The layout of one image's output. A box's mask coefficients, keypoints or angle follow its other values.

    anchors: (boxes, 5 + classes) of center x, center y, width, height, objectness and class scores.
    anchor-free: (4 + classes, boxes), the same without objectness.
    end-to-end: (boxes, 6) of x1, y1, x2, y2, score and class id, which need no NMS.
    end-to-end-xywh: the same with centers and sizes, for oriented boxes and RT-DETR.
    queries: (boxes, 4 + classes) of centers, sizes and class scores, from earlier exports of RT-DETR.
    """

    layout_type: Literal["anchors", "anchor-free", "end-to-end", "end-to-end-xywh", "queries"]
    class_count: int
    stride: int = 32  # of the coarsest level
    score_tolerance: float = SCORE_TOLERANCE  # the maximum rounding error outside the range 0 to 1
    is_normalized: bool = False  # boxes are fractions of the input size, as in RT-DETR

    @property
    def is_dense(self) -> bool:
        return self.layout_type in ("anchors", "anchor-free")

    def decode_output(self, output: Array, min_score: float) -> tuple[Prediction, Array]:
        """Return the rows of `output` that may exceed `min_score`, and their (n, values) task columns.

        Raises:
            ModelError: A score or class id is out of range for this layout.
        """
        if self.layout_type in ("end-to-end", "end-to-end-xywh"):
            output = output[~(output[:, 4] <= min_score)]
            class_ids, extras = np.nan_to_num(output[:, 5]), output[:, 6:]
            if (class_ids % 1).any() or (class_ids < 0).any() or (class_ids >= self.class_count).any():
                raise ModelError(f"class ids must be integers from 0 to {self.class_count - 1}")
            boxes = (
                corners_to_xywh(output[:, :2], output[:, 2:4]) if self.layout_type == "end-to-end" else output[:, :4]
            )
            prediction = Prediction.from_class_ids(boxes, output[:, 4], class_ids.astype(int), self.class_count)
        elif self.layout_type == "anchors":
            rows, extras = np.split(output[~(output[:, 4] <= min_score)], [5 + self.class_count], axis=1)
            prediction = Prediction(rows[:, :4], rows[:, 4], rows[:, 5:])
        else:
            columns, extras_offset = output.T if self.layout_type == "queries" else output, 4 + self.class_count
            rows = columns[:, np.flatnonzero(~(columns[4:extras_offset].max(0) <= min_score))].T
            prediction, extras = (
                Prediction.without_objectness(rows[:, :4], rows[:, 4:extras_offset]),
                rows[:, extras_offset:],
            )
        for scores in (prediction.objectness, prediction.scores):
            _validate_score_range(scores, self.score_tolerance)
            np.clip(scores, 0, 1, out=scores)
        return prediction, extras


def prediction_to_table(prediction: Prediction, anchor_free: bool) -> Array:
    """Return (boxes, values), with the values in the order of a dense layout."""
    return np.column_stack([prediction.boxes, *([] if anchor_free else [prediction.objectness]), prediction.scores])


def identify_layout(
    output: Array,
    input_size: Pair,
    extra_count: int,
    name_count: int,
    is_ultralytics: bool,
    is_end_to_end: bool,
    is_oriented: bool = False,
) -> OutputLayout:
    """Identify the layout of an export's output.

    Args:
        output: The 2-D output for one natural image.
        input_size: That image's height and width in pixels.
        extra_count: The number of task values per box, such as mask coefficients.
        name_count: The number of class names in the metadata, or 0.
        is_ultralytics: Whether Ultralytics wrote the metadata.
        is_end_to_end: Whether the metadata declares boxes that need no NMS.
        is_oriented: Whether the metadata declares oriented boxes.

    Raises:
        ModelError: No layout matches `output`.
    """
    if not np.isfinite(output).all():
        raise ModelError("the model outputs NaN or infinity for the probe image")
    height, width = output.shape
    if is_ultralytics and not extra_count and width in (6, 4 + name_count) and are_normalized_boxes(output[:, :4]):
        has_ids = width == 6 and not (output[:, 5] % 1).any()
        return OutputLayout(
            "end-to-end-xywh" if has_ids or width != 4 + name_count else "queries", name_count, is_normalized=True
        )
    # YOLOv10's original exporter does not declare its output as end-to-end.
    if is_end_to_end or (is_ultralytics and width == 6 + extra_count and height != 4 + name_count + extra_count):
        return _identify_end_to_end_layout(output, extra_count, name_count, is_oriented)
    if is_ultralytics or name_count:
        return _identify_dense_layout(
            output,
            input_size,
            extra_count,
            name_count,
            anchor_free=is_ultralytics or width != 5 + name_count + extra_count,
        )
    if width == 6 + extra_count and are_xyxy_boxes(output[output[:, 4] > 0]):
        raise ModelError("the columns appear to be xyxy, score and class id, but no metadata names the classes")
    if height < width:
        with suppress(ModelError):  # YOLOv5 with more classes than boxes
            return _identify_dense_layout(output, input_size, extra_count, name_count, anchor_free=False)
    return _identify_dense_layout(output, input_size, extra_count, name_count, anchor_free=height < width)


def _identify_dense_layout(
    output: Array, size: Pair, extra_count: int, name_count: int, anchor_free: bool
) -> OutputLayout:
    table = output.T if anchor_free else output
    class_offset = 4 if anchor_free else 5
    class_count = table.shape[1] - class_offset - extra_count
    if name_count not in (0, class_count):
        raise ModelError(f"the metadata has {name_count} class names, but the output has {max(class_count, 0)} classes")
    if not 0 < class_count <= MAX_CLASSES:
        raise ModelError(f"expected 1 to {MAX_CLASSES:,} classes, got {max(class_count, 0):,}")
    # If the class count matches the metadata, skip grid inference, so that a head with a nonstandard grid loads.
    stride = 32 if name_count else _infer_max_stride(table, size, anchor_free)
    boxes, scores = table[:, :4], table[:, 4 : class_offset + class_count]
    step = _estimate_quantization_step(boxes)
    if step >= 2 and not scores.any():
        raise ModelError(f"the output is quantized in steps of {step:.2g}, which rounds every score to 0")
    score_tolerance = SCORE_TOLERANCE + step / 2
    _validate_score_range(scores, score_tolerance)
    _validate_pixel_units(boxes[:, :2], size)
    if are_xyxy_boxes(boxes):
        raise ModelError("expected centers and sizes, but the boxes are corners")
    return OutputLayout("anchor-free" if anchor_free else "anchors", class_count, stride, score_tolerance)


def _identify_end_to_end_layout(output: Array, extra_count: int, name_count: int, is_oriented: bool) -> OutputLayout:
    if output.shape[1] != 6 + extra_count or not name_count:
        raise ModelError(f"end-to-end boxes need {6 + extra_count} values each, and class names in the metadata")
    layout = OutputLayout("end-to-end-xywh" if is_oriented else "end-to-end", name_count)
    layout.decode_output(output, -np.inf)
    rows = output[output[:, 4] > 0]  # the other rows are padding
    if len(rows) and (rows[:, :4].max() < 2 or not (is_oriented or are_xyxy_boxes(rows))):
        raise ModelError("end-to-end boxes must be corners in pixels")
    return layout


def _infer_max_stride(table: Array, size: Pair, anchor_free: bool) -> int:
    """Infer the coarsest stride of the grid that produced the boxes in `table`."""
    grids = [grid for grid in _iter_candidate_grids(len(table), size) if grid.anchor_count == 1 or not anchor_free]
    if not grids:
        raise ModelError(f"the file has no metadata, and {len(table):,} boxes fit no grid on {size[0]}x{size[1]}")
    if not anchor_free and (table[:, 4] != 1).any():  # some anchor-free exports add an objectness of 1 throughout
        grids = [grid for grid in grids if _are_centers_near_cells(table[:, :2], size, grid)]
    if not grids:
        raise ModelError("the file has no metadata, and the boxes are not centered on their grid cells in pixels")
    return max(grids[0].strides)


def _iter_candidate_grids(box_count: int, size: Pair) -> Iterator[AnchorGrid]:
    """Yield every grid with `box_count` boxes, with its levels in both fine-to-coarse and coarse-to-fine order."""
    valid_strides = [stride for stride in PYRAMID_STRIDES if size[0] % stride == size[1] % stride == 0]
    for level_count in range(1, len(valid_strides) + 1):
        for strides in itertools.combinations(valid_strides, level_count):
            cell_count = sum(size[0] * size[1] // stride**2 for stride in strides)
            if box_count % cell_count == 0 and 0 < box_count // cell_count <= MAX_ANCHORS_PER_CELL:
                yield AnchorGrid(strides, box_count // cell_count)
                yield AnchorGrid(strides[::-1], box_count // cell_count)


def _are_centers_near_cells(centers: Array, size: Pair, grid: AnchorGrid) -> bool:
    """Return whether each center is within one stride of its cell's center, as YOLOv5's decoding guarantees."""
    for stride in grid.strides:
        ys, xs = np.indices([side // stride for side in size])
        cell_centers = (np.column_stack([xs.ravel(), ys.ravel()]) + 0.5) * stride
        level_centers, centers = np.split(centers, [grid.anchor_count * len(cell_centers)])
        # PyTorch exports order rows by anchor and then by cell, and TensorFlow exports by cell and then by anchor.
        orderings = (
            level_centers.reshape(grid.anchor_count, -1, 2),
            level_centers.reshape(-1, grid.anchor_count, 2).swapaxes(0, 1),
        )
        if min(
            np.abs(ordered_centers - cell_centers).max() for ordered_centers in orderings
        ) > stride + POSITION_TOLERANCE * max(size):
            return False
    return True


def _estimate_quantization_step(boxes: Array) -> float:
    """Return the step if pixels and scores share one 8-bit scale, and otherwise 0."""
    levels = np.unique(boxes)
    return float(np.diff(levels).min()) if 128 < len(levels) <= 256 else 0


def _validate_score_range(scores: Array, tolerance: float) -> None:
    """Raise ModelError for a score outside 0 to 1. NaN is accepted here, and reported later for its image."""
    low, high = scores.min(initial=0), scores.max(initial=0)
    if low < -tolerance or high > 1 + tolerance:
        raise ModelError(f"the scores reach {high if high > 1 + tolerance else low:.3g}, outside 0 to 1")


def _validate_pixel_units(centers: Array, size: Pair) -> None:
    """Raise ModelError unless some center is beyond a quarter of `size`. Offsets and fractions stay near 0."""
    if (centers.max(0) < np.divide(size[::-1], 4)).any():
        raise ModelError("the boxes are not in pixels")


def are_normalized_boxes(boxes: Array) -> bool:
    """Return whether (n, 4) `boxes` are centers and sizes from 0 to 1."""
    return bool(boxes.min(initial=1) >= 0 and 0 < boxes.max(initial=0) <= 1) and not are_xyxy_boxes(boxes)


def are_xyxy_boxes(boxes: Array) -> bool:
    return len(boxes) > 0 and bool((boxes[:, 2:4] > boxes[:, :2]).all(1).mean() >= MIN_XYXY_FRACTION)
