"""Keypoints, which are (..., k, 2) x and y, or (..., k, 3) with visibility."""

from dataclasses import replace

import numpy as np

from ..core.types import Array
from ..ops.detection_filter import validate_finite
from ..preprocess.letterbox import Letterbox
from ..preprocess.model_interface import PredictionLike
from .detections import Detections
from .task_handler import Origin, TaskHandler

MIN_KEYPOINT_VISIBILITY = 0.5  # visibility is a probability, so from 0.5 a keypoint is more likely visible than not


def _add_keypoints(
    detections: Detections, prediction: PredictionLike, rows: Array, letterbox: Letterbox, origin: Origin
) -> Detections:
    """Convert the keypoints of `rows` from a padded view at `origin` (left, top) to image coordinates, clipped to the
    view."""
    assert prediction.keypoints is not None
    keypoints = prediction.keypoints[rows]
    restored = validate_finite(keypoints).astype(np.float32)
    restored[..., :2] = letterbox.restore_points(keypoints[..., :2]).clip(0, letterbox.source_size[::-1]) + origin
    return replace(detections, task="pose", keypoints=restored)


def _merge_keypoints(detections: Detections, row: int, fragment_rows: Array, view_boxes: Array) -> None:
    """Take each keypoint of `row` from its best fragment.

    The best fragment has the highest visibility among unclipped points. Without visibility, it is the one whose point
    is farthest inside its tile.
    """
    assert detections.keypoints is not None
    fragments = detections.keypoints[fragment_rows]
    points = fragments[..., :2]
    edge_distance = np.minimum(points - view_boxes[:, None, :2], view_boxes[:, None, 2:] - points).min(2)
    scores = fragments[..., 2] + (edge_distance > 0) if fragments.shape[2] == 3 else edge_distance
    detections.keypoints[row] = fragments[scores.argmax(0), np.arange(fragments.shape[1])]


HANDLER = TaskHandler(add_columns=_add_keypoints, merge_fragments=_merge_keypoints, shape_type="keypoints")
