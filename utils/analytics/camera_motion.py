"""Detecting a sudden camera movement from boxes alone: most tracks miss their detections by the same offset."""

import numpy as np

from ..core.types import Array
from ..ops.iou import compute_overlap

SHIFT_IOU_THRESHOLD = 0.5
MIN_MATCHES = 2  # a single object that jumps is indistinguishable from a different object
MAX_BOXES = 24  # of tracks, and of detections: the search is O(n^4)


def estimate_camera_shift(predicted: Array, detected: Array) -> Array | None:
    """The (2,) x and y in pixels by which the scene has jumped, or None if it has not.

    `predicted` are the (n, 4) corners at which tracks are expected, and `detected` the (m, 4) corners in this frame.
    """
    if min(len(predicted), len(detected)) < MIN_MATCHES:
        return None
    match_count = int(_count_matches(predicted, detected))
    if 2 * match_count > len(predicted):
        return None
    predicted, detected = (
        boxes[np.argsort(boxes[:, 1] - boxes[:, 3], kind="stable")[:MAX_BOXES]] for boxes in (predicted, detected)
    )
    differences = (detected[:, None] - predicted).reshape(-1, 4)
    shifts = (differences[:, :2] + differences[:, 2:]) / 2
    shifts = shifts[np.argsort(np.hypot(*shifts.T), kind="stable")]  # the smallest wins a tie
    counts = _count_matches(predicted + np.tile(shifts, 2)[:, None], detected)
    is_better = counts.max() >= max(MIN_MATCHES, 2 * match_count) and 2 * counts.max() > len(predicted)
    return shifts[counts.argmax()] if is_better else None


def _count_matches(predicted: Array, detected: Array) -> Array:
    """How many of (..., n, 4) `predicted` boxes overlap one of the (m, 4) `detected` ones."""
    iou = compute_overlap(
        np.moveaxis(predicted, -1, 0)[..., None], detected.T.reshape(4, *[1] * (predicted.ndim - 1), -1)
    )
    return np.asarray((iou.max(-1) >= SHIFT_IOU_THRESHOLD).sum(-1))
