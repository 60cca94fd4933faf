"""The ground truth of one image, and its IoU with detections."""

from dataclasses import dataclass, replace
from typing import Any

import cv2
import numpy as np

from ..core.errors import InputError
from ..core.types import Array, Size
from ..ops.iou import compute_intersection, compute_overlap
from ..ops.rotated import compute_rotated_overlap, corners_to_xyxy
from ..postprocess.detections import Detections

MATCH_IOU_THRESHOLD = 0.5  # that of AP50, for F1 and the confusion matrix too
SegmentationLabel = list[Array] | dict[str, Any] | None  # an object's parts as (points, 2) polygons, or COCO's RLE


@dataclass(frozen=True, eq=False)
class GroundTruth:
    boxes: Array  # (n, 4) as x1, y1, x2, y2, in pixels unless `is_normalized`
    class_ids: Array  # (n,) int64
    is_crowd: Array  # (n,) bool: COCO's iscrowd and DOTA's difficult, which evaluation ignores
    segmentations: Array  # (n,) of `SegmentationLabel`
    keypoints: Array | None = None  # (n, k, 3): x, y, and 0 if the point is not labeled
    areas: Array | None = None  # (n,) square pixels: COCO's own, of the masks
    corners: Array | None = None  # (n, 4, 2) in pixels, set by `to_oriented`
    is_normalized: bool = False  # coordinates are fractions of the image
    declared_size: Size | None = None  # the height and width that a COCO file's pixel coordinates refer to

    def __getitem__(self, index: Array) -> "GroundTruth":
        columns: dict[str, Any] = {name: x[index] for name, x in vars(self).items() if isinstance(x, np.ndarray)}
        return replace(self, **columns)

    def to_pixels(self, size: Size) -> "GroundTruth":
        """Scale the labels to an image of `size`. Raises InputError if they were made for another aspect ratio."""
        declared_size = (1, 1) if self.is_normalized else self.declared_size or size
        if declared_size == size or not len(self.class_ids):
            return replace(self, is_normalized=False, declared_size=None)
        if not (self.is_normalized or has_same_aspect_ratio(declared_size, size)):
            raise InputError(
                f"image is {size[1]}x{size[0]} pixels, and its labels are for {declared_size[1]}x{declared_size[0]}, "
                "which has another aspect ratio"
            )
        scale = np.divide(size, declared_size)[::-1]
        outlines = to_object_array(
            [
                [part * scale for part in segmentation] if isinstance(segmentation, list) else segmentation
                for segmentation in self.segmentations
            ]
        )
        keypoints = None if self.keypoints is None else self.keypoints * (*scale, 1)
        areas = None if self.areas is None else self.areas * scale.prod()
        return GroundTruth(self.boxes * np.tile(scale, 2), self.class_ids, self.is_crowd, outlines, keypoints, areas)

    def to_oriented(self) -> "GroundTruth":
        """Four points are an object's corners. Any other outline gets the smallest rectangle around it."""
        corners = self.boxes[:, [[0, 1], [2, 1], [2, 3], [0, 3]]]
        for row, parts in enumerate(self.segmentations):
            if isinstance(parts, list):
                points = np.concatenate(parts).astype(np.float32)
                corners[row] = points if len(points) == 4 else cv2.boxPoints(cv2.minAreaRect(points))
        return replace(self, corners=corners)

    def compute_iou(self, detections: Detections) -> Array:
        """(labels, detections) IoU, which is the rotated one if both have corners."""
        if self.corners is not None and detections.corners is not None:
            return compute_rotated_iou_matrix(self.corners, detections.corners)
        return compute_overlap(self.boxes.T[:, :, None], detections.xyxy.T[:, None].astype(np.float64))


def has_same_aspect_ratio(first: Size, second: Size) -> bool:
    """Whether one height and width is the other scaled, and rounded or truncated to whole pixels."""
    return abs(first[0] * second[1] - first[1] * second[0]) <= max(*first, *second)


def compute_rotated_iou_matrix(label_corners: Array, detection_corners: Array) -> Array:
    """(n, m) IoU of (n, 4, 2) and (m, 4, 2) corners."""
    iou = np.zeros((len(label_corners), len(detection_corners)))
    intersecting = compute_intersection(
        corners_to_xyxy(label_corners).T[:, :, None], corners_to_xyxy(detection_corners).T[:, None]
    ).nonzero()
    iou[intersecting] = compute_rotated_overlap(label_corners[intersecting[0]], detection_corners[intersecting[1]])
    return iou


def to_object_array(items: list[Any]) -> Array:
    return np.fromiter(items, object, len(items))
