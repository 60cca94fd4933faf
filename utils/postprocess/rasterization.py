"""Rebuilding masks from the polygons of detections.jsonl and detections.csv."""

from collections.abc import Sequence

import cv2
import numpy as np

from ..core.types import Array, Size
from .masks import Mask


def rasterize_polygons(polygons: Sequence[Sequence[int]], expected_area: int, size: Size) -> Mask:
    """Return the mask that `polygons` describe.

    Args:
        polygons: Flat x, y lists. They follow pixel edges or, up to release 0.4.0, pass through boundary pixels.
        expected_area: The mask's pixel count, which distinguishes the two conventions.
        size: The image's (height, width).
    """
    rings = [np.array(polygon, np.int32).reshape(-1, 2).clip(0, size[::-1]) for polygon in polygons]
    if not rings:
        return Mask(0, 0, np.zeros((0, 0), bool))
    points = np.concatenate(rings)
    origin = points.min(0)
    (left, top), (width, height) = origin.tolist(), (points.max(0) - origin).tolist()
    rings = [ring - origin for ring in rings]
    pixels = _fill_pixel_centers(rings, height, width)
    if missing_area := expected_area - np.count_nonzero(pixels):
        with_boundary = np.zeros((height + 1, width + 1), np.uint8)
        for ring in rings:
            cv2.fillPoly(with_boundary, [ring], 1)
        if abs(expected_area - np.count_nonzero(with_boundary)) < abs(missing_area):
            pixels = with_boundary[: size[0] - top, : size[1] - left].view(bool)
    return Mask(left, top, pixels)


def _fill_pixel_centers(rings: Sequence[Array], height: int, width: int) -> Array:
    """Return the (height, width) bool pixels whose centers are inside `rings`, by the even-odd rule."""
    edges = np.concatenate([np.column_stack([ring, np.roll(ring, 1, axis=0)]) for ring in rings]).astype(np.int64)
    # With one direction, the two passes along a zero-width cut cancel exactly.
    x1, y1, x2, y2 = np.where(edges[:, 1:2] < edges[:, 3:], edges, np.roll(edges, 2, axis=1)).T
    row_counts = y2 - y1
    edge = np.repeat(np.arange(len(edges)), row_counts)
    steps = np.arange(len(edge)) - (row_counts.cumsum() - row_counts)[edge]
    columns = np.rint(x1[edge] + (x2 - x1)[edge] * (steps + 0.5) / row_counts[edge]).astype(np.int64)
    crossings = np.zeros((height, width + 1), bool)
    np.logical_xor.at(crossings, (y1[edge] + steps, columns), True)
    return np.logical_xor.accumulate(crossings, axis=1)[:, :width]
