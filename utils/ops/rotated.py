"""Oriented boxes and their overlap metrics.

A box is (..., 4, 2) corners in order around it, or (..., 5) center x, center y, width, height and the angle in
radians from x toward y. Pairs of arguments broadcast, so `a[:, None]` and `b` give every pair.
"""

import math
from typing import Literal

import numpy as np

from ..core.types import Array
from .iou import MIN_POSITIVE_FLOAT, OverlapMetric, compute_intersection

RotatedOverlapMetric = OverlapMetric | Literal["probiou"]
# Offsets from the center in half widths and half heights, in the order of Ultralytics' label files
CORNER_SIGNS = np.array([[1, 1], [1, -1], [-1, -1], [-1, 1]], np.float32)
MAX_BHATTACHARYYA_DISTANCE = 37.0  # above this, ProbIoU rounds to 0 in float64


def xywhr_to_corners(boxes: Array) -> Array:
    """Convert (..., 5) oriented boxes to (..., 4, 2) corners."""
    cos, sin = np.cos(boxes[..., 4:]), np.sin(boxes[..., 4:])
    width_offsets, height_offsets = boxes[..., 2:3] / 2 * CORNER_SIGNS[:, 0], boxes[..., 3:4] / 2 * CORNER_SIGNS[:, 1]
    x, y = (
        boxes[..., :1] + width_offsets * cos - height_offsets * sin,
        boxes[..., 1:2] + width_offsets * sin + height_offsets * cos,
    )
    return np.stack([x, y], axis=-1)


def corners_to_xywhr(corners: Array) -> Array:
    """Convert (..., 4, 2) corners to (..., 5) oriented boxes: the inverse of `xywhr_to_corners`."""
    width_edge, height_edge = corners[..., 0, :] - corners[..., 3, :], corners[..., 0, :] - corners[..., 1, :]
    sides = np.linalg.norm(width_edge, axis=-1), np.linalg.norm(height_edge, axis=-1)
    angle = np.arctan2(width_edge[..., 1], width_edge[..., 0])
    return np.concatenate([corners.mean(-2), np.stack([*sides, angle], axis=-1)], axis=-1)


def corners_to_xyxy(corners: Array) -> Array:
    """Return the (..., 4) axis-aligned bounding boxes of (..., 4, 2) corners."""
    return np.concatenate([corners.min(-2), corners.max(-2)], axis=-1)


def compute_quadrilateral_area(corners: Array) -> Array:
    diagonals = corners[..., 2:, :] - corners[..., :2, :]
    return np.abs(_compute_cross_product(diagonals[..., 0, :], diagonals[..., 1, :])) / 2


def xyxy_to_corners(xyxy: Array) -> Array:
    """Convert (..., 4) axis-aligned boxes to (..., 4, 2) corners."""
    return xyxy[..., [[2, 3], [2, 1], [0, 1], [0, 3]]]


def compute_rotated_intersection(a: Array, b: Array) -> Array:
    """Compute exact intersection areas. `a` may be any quadrilaterals, as in DOTA; `b` must be parallelograms."""
    a, b = a.astype(np.float64), b.astype(np.float64)
    # In the basis of its two edges, b is the unit square.
    origin = b[..., :1, :]
    first_edge, second_edge, points = b[..., 1:2, :] - origin, b[..., 3:, :] - origin, a - origin
    determinant = _compute_cross_product(first_edge, second_edge)
    determinant = np.where(determinant == 0, np.inf, determinant)
    return _compute_unit_square_area(
        _compute_cross_product(points, second_edge) / determinant,
        _compute_cross_product(first_edge, points) / determinant,
    ) * compute_quadrilateral_area(b)


def compute_rotated_overlap(a: Array, b: Array, metric: OverlapMetric = "iou") -> Array:
    """Compute the intersection over the union (`iou`) or over the smaller area (`ios`). Empty boxes give 0."""
    area_a, area_b = compute_quadrilateral_area(a.astype(np.float64)), compute_quadrilateral_area(b.astype(np.float64))
    min_area = np.minimum(area_a, area_b)
    # rounding must not raise an overlap above 1
    intersection = np.minimum(compute_rotated_intersection(a, b), min_area)
    return intersection / np.maximum(
        area_a + area_b - intersection if metric == "iou" else min_area, MIN_POSITIVE_FLOAT
    )


def xywhr_to_gaussians(boxes: Array) -> Array:
    """Convert (..., 5) boxes to (5, ...) Gaussians: mean x, mean y, x variance, y variance and covariance."""
    x, y, width, height, angle = np.moveaxis(boxes.astype(np.float64), -1, 0)
    width_variance, height_variance, cos, sin = width**2 / 12, height**2 / 12, np.cos(angle), np.sin(angle)
    variances = width_variance * cos**2 + height_variance * sin**2, width_variance * sin**2 + height_variance * cos**2
    return np.stack([x, y, *variances, (width_variance - height_variance) * cos * sin])


def compute_probiou(a: Array, b: Array) -> Array:
    """Compute ProbIoU (Llerena et al., 2021) of (5, ...) Gaussians: 1 - Hellinger distance. Empty boxes give 0."""
    dx, dy = a[0] - b[0], a[1] - b[1]
    xx, yy, xy = ((a[n] + b[n]) / 2 for n in (2, 3, 4))
    determinant_a, determinant_b = (np.maximum(gaussian[2] * gaussian[3] - gaussian[4] ** 2, 0) for gaussian in (a, b))
    determinant = xx * yy - xy**2
    determinant = np.where(determinant > 0, determinant, np.inf)
    mahalanobis_term = (yy * dx**2 + xx * dy**2 - 2 * xy * dx * dy) / determinant / 8
    bhattacharyya_coefficient = np.sqrt(np.sqrt(determinant_a * determinant_b) / determinant) * np.exp(
        -np.maximum(mahalanobis_term, 0)
    )
    return 1 - np.sqrt(np.maximum(1 - bhattacharyya_coefficient, 0))


def compute_probiou_bounds(gaussians: Array, threshold: float) -> Array:
    """For (5, n) Gaussians, return (4, n) axis-aligned boxes that intersect wherever ProbIoU exceeds `threshold`."""
    distance = -math.log(max(threshold * (2 - threshold), math.exp(-MAX_BHATTACHARYYA_DISTANCE)))
    # The Bhattacharyya distance is at least dx^2 / (4 (variance of a + variance of b)), and likewise in y.
    half_size = 2 * np.sqrt(distance * gaussians[2:4])
    return np.concatenate([gaussians[:2] - half_size, gaussians[:2] + half_size])


class RotatedBoxes:
    """One image's oriented boxes, whose overlaps NMS computes by index."""

    def __init__(self, boxes: Array, metric: RotatedOverlapMetric, threshold: float) -> None:
        """Take (n, 5) `boxes`. The (4, n) axis-aligned `bounds` intersect wherever an overlap exceeds `threshold`."""
        self._metric = metric
        if metric == "probiou":
            self._gaussians = xywhr_to_gaussians(boxes)
            self.bounds = compute_probiou_bounds(self._gaussians, threshold)
        else:
            self._corners = xywhr_to_corners(boxes.astype(np.float64))
            self.bounds = np.ascontiguousarray(corners_to_xyxy(self._corners).T)

    def compute_overlap(self, a: Array, b: Array) -> Array:
        """Compute the (n,) overlaps of the box pairs given by the (n,) index arrays `a` and `b`."""
        if self._metric == "probiou":
            return compute_probiou(self._gaussians.take(a, 1), self._gaussians.take(b, 1))
        overlaps = np.zeros(len(a))
        intersecting = compute_intersection(self.bounds.take(a, 1), self.bounds.take(b, 1)).nonzero()[0]
        overlaps[intersecting] = compute_rotated_overlap(
            self._corners[a[intersecting]], self._corners[b[intersecting]], self._metric
        )
        return overlaps


def _compute_cross_product(a: Array, b: Array) -> Array:
    return a[..., 0] * b[..., 1] - a[..., 1] * b[..., 0]


def _compute_unit_square_area(x: Array, y: Array) -> Array:
    """Compute the area inside the unit square of polygons with (..., points) coordinates.

    Clamping the outline to the square encloses exactly the intersection, with no special case for shared edges. An
    edge stays straight between its crossings of the square's lines, so the trapezoid sum is exact.
    """
    dx, dy = np.roll(x, -1, -1) - x, np.roll(y, -1, -1) - y
    run, rise = np.where(dx == 0, np.inf, dx), np.where(dy == 0, np.inf, dy)
    crossings = [np.zeros_like(x), -x / run, (1 - x) / run, -y / rise, (1 - y) / rise, np.ones_like(x)]
    fractions = np.sort(np.stack(crossings, axis=-1).clip(0, 1), axis=-1)
    xs, ys = (
        (x[..., None] + fractions * dx[..., None]).clip(0, 1),
        (y[..., None] + fractions * dy[..., None]).clip(0, 1),
    )
    return np.abs(((xs[..., 1:] + xs[..., :-1]) * np.diff(ys)).sum((-2, -1))) / 2
