"""Oriented boxes, as (..., 4, 2) corners. As in Ultralytics, corners may lie outside the image."""

from dataclasses import replace

import numpy as np

from ..core.types import Array
from ..ops.iou import MIN_POSITIVE_FLOAT
from ..ops.rotated import (
    compute_quadrilateral_area,
    compute_rotated_intersection,
    corners_to_xywhr,
    corners_to_xyxy,
    xywhr_to_corners,
    xyxy_to_corners,
)
from ..preprocess.letterbox import Letterbox
from ..preprocess.model_interface import PredictionLike
from .detections import Detections
from .task_handler import Origin, TaskHandler


def _add_corners(
    detections: Detections, prediction: PredictionLike, rows: Array, letterbox: Letterbox, origin: Origin
) -> Detections:
    """Add (n, 4, 2) corners in image coordinates, and replace `xyxy` with their bounds in the view."""
    assert prediction.angles is not None
    xywhr = np.column_stack([prediction.boxes[rows], prediction.angles[rows]])
    corners = (letterbox.restore_points(xywhr_to_corners(xywhr)) + origin).astype(np.float32)
    xyxy = corners_to_xyxy(corners - origin).clip(0, letterbox.source_size[::-1] * 2).astype(np.float32)
    return replace(detections, task="obb", xyxy=xyxy, corners=corners)


def compute_windowed_iou(a: Array, b: Array, windows: Array) -> Array:
    """Return the IoU of box pairs from two views, restricted to the (n, 4) `windows` that both views cover."""
    visible_area_a, visible_area_b = (compute_rotated_intersection(boxes, xyxy_to_corners(windows)) for boxes in (a, b))
    # Corners may extend past their tile, so the intersection is capped.
    intersection = np.minimum(compute_rotated_intersection(a, b), np.minimum(visible_area_a, visible_area_b))
    return intersection / np.maximum(visible_area_a + visible_area_b - intersection, MIN_POSITIVE_FLOAT)


def _merge_corners(detections: Detections, row: int, fragment_rows: Array, view_boxes: Array) -> None:
    """Set `row` to the box that encloses its fragments, at the angle of the largest."""
    assert detections.corners is not None and detections.size
    fragments = detections.corners[fragment_rows]
    angle = corners_to_xywhr(fragments[compute_quadrilateral_area(fragments).argmax()])[4]
    axes = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    along_axes = fragments.reshape(-1, 2) @ axes.T
    low, high = along_axes.min(0), along_axes.max(0)
    detections.corners[row] = xywhr_to_corners(np.array([*((low + high) / 2 @ axes), *(high - low), angle]))
    detections.xyxy[row] = corners_to_xyxy(detections.corners[row]).clip(0, detections.size[::-1] * 2)


HANDLER = TaskHandler(
    unsupported_options=(
        ("save_format", "this model's label files hold the four corners of oriented boxes"),
        ("nms_method=merge", "oriented boxes are not averaged; use hard, soft or diou"),
    ),
    add_columns=_add_corners,
    merge_fragments=_merge_corners,
    shape_type="oriented boxes",
    uses_probiou=True,
    has_polygon_labels=True,
)
