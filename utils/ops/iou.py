"""Overlap metrics for axis-aligned boxes, and a spatial index of the pairs that can intersect.

Boxes are (4, ...) float64, with x1, y1, x2, y2 along the first axis. Pairs of arguments broadcast.
"""

from collections.abc import Iterator
from typing import Literal

import numpy as np

from ..core.types import Array

OverlapMetric = Literal["iou", "ios"]
PAIR_CHUNK_SIZE = 1 << 16  # small enough to stay in the CPU cache
MIN_POSITIVE_FLOAT = np.finfo(np.float64).tiny


def compute_area(corners: Array) -> Array:
    return (corners[2] - corners[0]) * (corners[3] - corners[1])


def compute_intersection(a: Array, b: Array) -> Array:
    sides: Array = np.minimum(a[2:], b[2:])
    sides -= np.maximum(a[:2], b[:2])
    np.maximum(sides, 0, out=sides)
    return sides[0] * sides[1]


def compute_overlap(a: Array, b: Array, metric: OverlapMetric = "iou") -> Array:
    """Compute the intersection over the union (`iou`) or over the smaller area (`ios`). Empty boxes give 0."""
    intersection = compute_intersection(a, b)
    denominator = (
        compute_area(a) + compute_area(b) - intersection
        if metric == "iou"
        else np.minimum(compute_area(a), compute_area(b))
    )
    return intersection / np.maximum(denominator, MIN_POSITIVE_FLOAT)


def compute_enclosing_box(a: Array, b: Array) -> Array:
    return np.concatenate([np.minimum(a[:2], b[:2]), np.maximum(a[2:], b[2:])])


def compute_diou_penalty(a: Array, b: Array) -> Array:
    """Compute the squared distance between centers over the squared diagonal of the enclosing box."""
    enclosing_box = compute_enclosing_box(a, b)
    squared_distance = (((a[:2] + a[2:]) - (b[:2] + b[2:])) ** 2).sum(0) / 4
    return squared_distance / np.maximum(((enclosing_box[2:] - enclosing_box[:2]) ** 2).sum(0), MIN_POSITIVE_FLOAT)


def _concatenate_ranges(starts: Array, counts: Array) -> Array:
    """Concatenate `arange(start, start + count)` for each pair of `starts` and `counts`."""
    ends = np.cumsum(counts)
    return np.arange(ends[-1]) + np.repeat(starts - (ends - counts), counts)


def find_group_pairs(groups: Array, max_pair_count: int) -> tuple[Array, Array] | None:
    """Return all index pairs (a, b) with a < b and equal (n,) `groups`, or None if they exceed `max_pair_count`."""
    order = groups.argsort(kind="stable")
    sorted_groups, starts = groups[order], np.arange(1, len(groups) + 1)
    counts = sorted_groups.searchsorted(sorted_groups, "right") - starts
    if counts.sum() > max_pair_count:
        return None
    return order.repeat(counts), order[_concatenate_ranges(starts, counts)]


class SweepIndex:
    """Finds the pairs of boxes in one group that may intersect, in time nearly linear in boxes plus pairs.

    Each box gets an entry in every horizontal strip that it touches. The strips of all groups are offset onto one axis,
    where sorting finds neighbors. The coordinate offset only proposes pairs: rounding can add a pair but never drop
    one, and overlaps are computed on the original coordinates.
    """

    def __init__(self, corners: Array, groups: Array, iou_threshold: float = 0.0) -> None:
        """Index (4, n) `corners` with (n,) `groups`. Pairs whose IoU cannot exceed `iou_threshold` may be omitted."""
        # An IoU above the threshold needs that fraction of both widths and both heights, so the boxes still intersect
        # after shrinking each edge by half of it. 0.49 allows for rounding.
        margins = np.maximum(corners[2:] - corners[:2], 0) * (0.49 * iou_threshold)
        origin = corners[:2].min(1, keepdims=True)
        min_corners = corners[:2] - origin + margins
        max_corners = np.maximum(corners[2:] - origin - margins, min_corners)
        width, height = max_corners.max(1) + 1e-9
        strip_height = max(2 * (max_corners[1] - min_corners[1]).mean(), height / len(groups))
        first_strips = (min_corners[1] / strip_height).astype(np.int64)
        strip_counts = (max_corners[1] / strip_height).astype(np.int64) - first_strips + 1

        boxes, strips = np.repeat(np.arange(len(groups)), strip_counts), _concatenate_ranges(first_strips, strip_counts)
        offsets = (groups[boxes] * (height // strip_height + 2) + strips) * (width * 1.01)
        starts = offsets + min_corners[0, boxes]
        order = starts.argsort()
        self._box_indices = boxes[order]
        self._starts = starts[order]
        self._ends = offsets[order] + max_corners[0, self._box_indices]
        self._is_first_strip = strips[order] == first_strips[self._box_indices]

    def find_pairs(self) -> tuple[int, Iterator[tuple[Array, Array]]]:
        """Return an upper bound on the number of pairs, and an iterator over chunks of index pairs."""
        entries = np.arange(len(self._box_indices))
        counts = self._starts.searchsorted(self._ends, "right") - entries - 1
        return int(counts.sum()), self._iter_pair_chunks(entries, entries, entries + 1, counts)

    def find_cross_pairs(self, split_index: int) -> Iterator[tuple[Array, Array]]:
        """Yield chunks of index pairs (a, b) with a < `split_index` <= b."""
        is_before_split = self._box_indices < split_index
        lower_entries, upper_entries = np.flatnonzero(is_before_split), np.flatnonzero(~is_before_split)
        yield from self._find_covered_pairs(lower_entries, upper_entries, "left")
        yield from (pair[::-1] for pair in self._find_covered_pairs(upper_entries, lower_entries, "right"))

    def _find_covered_pairs(
        self, queries: Array, targets: Array, side: Literal["left", "right"]
    ) -> Iterator[tuple[Array, Array]]:
        starts = self._starts[targets]
        start_indices = starts.searchsorted(self._starts[queries], side)
        return self._iter_pair_chunks(
            queries, targets, start_indices, starts.searchsorted(self._ends[queries], "right") - start_indices
        )

    def _iter_pair_chunks(
        self, queries: Array, targets: Array, start_indices: Array, counts: Array
    ) -> Iterator[tuple[Array, Array]]:
        cumulative_counts = np.cumsum(counts)
        start = 0
        while start < len(queries):
            pair_limit = cumulative_counts[start] - counts[start] + PAIR_CHUNK_SIZE
            end = max(int(cumulative_counts.searchsorted(pair_limit)), start + 1)
            chunk, start = slice(start, end), end
            a, b = (
                np.repeat(queries[chunk], counts[chunk]),
                targets[_concatenate_ranges(start_indices[chunk], counts[chunk])],
            )
            unique = np.flatnonzero(self._is_first_strip[a] | self._is_first_strip[b])  # deduplicates
            yield self._box_indices[a[unique]], self._box_indices[b[unique]]
