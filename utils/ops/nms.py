"""Non-maximum suppression of one image's candidates, which are sorted by descending score.

torchvision's NMS is slightly faster for a few hundred boxes of one class, but saves far less than its import costs.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Literal

import numpy as np

from ..core.types import Array
from .iou import OverlapMetric, SweepIndex, compute_diou_penalty, compute_overlap, find_group_pairs
from .rotated import RotatedBoxes

NmsMethod = Literal["hard", "soft", "diou", "merge"]
# These five select between equivalent algorithms, so they affect only the speed, which `benchmarks.nms` measures.
SCALAR_NMS_MAX_BOXES, SCALAR_NMS_MAX_KEPT = 400, 48  # up to these, a scalar loop beats the array setup time
MAX_PAIRS_PER_BOX = 16  # above this, filtering by the top-scoring boxes first is faster
SWEEP_OVERHEAD_PAIRS = 20_000  # the setup cost of the additional sweeps, in pairs
SCALAR_LOOP_MAX_PAIRS = 32  # up to this, a scalar loop costs less than another vectorized round
FAST_NMS_INITIAL_BLOCK = 256  # top-scoring boxes that filter the others before those are compared pairwise
SOFT_NMS_SIGMA = 0.5  # from the Soft-NMS paper


def argsort_descending(scores: Array) -> Array:
    """Return the indices that sort positive `scores` in descending order. Ties keep the lower index first."""
    if len(scores) < 200 or scores.dtype != np.float32:
        return (-scores).argsort(kind="stable")
    # Positive floats sort in the order of their bit patterns, and sorting integers is several times faster.
    keys = np.arange(len(scores)) - (scores.view(np.int32).astype(np.int64) << 32)
    keys.sort()
    return keys & 0xFFFFFFFF


class NmsSolver:
    """NMS algorithms over one set of boxes.

    Args:
        boxes: (n, 4) corners, sorted by descending score.
        groups: (n,). Only boxes of one group suppress each other.
        thresholds: (n,) or a scalar. The suppressor's threshold applies.
        method: `diou` subtracts the distance penalty from overlaps.
        metric: The overlap metric for axis-aligned boxes.
        view_ids: (n,). Boxes from one view (a tile) have had NMS already, and do not suppress each other.
        rotated: Computes the overlaps of oriented boxes. `boxes` must then be its `bounds`.
    """

    def __init__(
        self,
        boxes: Array,
        groups: Array,
        thresholds: Array | float,
        method: NmsMethod,
        metric: OverlapMetric,
        view_ids: Array | None = None,
        rotated: RotatedBoxes | None = None,
    ) -> None:
        self._corners = np.ascontiguousarray(boxes.T, np.float64)
        self._groups, self._view_ids, self._thresholds = groups, view_ids, thresholds
        self._method, self._metric, self._rotated = method, metric, rotated
        self._is_axis_aligned_iou = metric == "iou" and rotated is None
        self._supports_scalar_nms = (
            isinstance(thresholds, float) and method != "diou" and self._is_axis_aligned_iou and view_ids is None
        )
        self._min_threshold = thresholds if isinstance(thresholds, float) else float(thresholds.min())

    def run_greedy(self, max_det: int) -> Array:
        """Return the indices of the first `max_det` boxes that no kept, higher-scoring box suppresses."""
        box_count = len(self._groups)
        if self._min_threshold >= 1:
            return np.arange(min(box_count, max_det))
        if (
            box_count <= SCALAR_NMS_MAX_BOXES
            and self._supports_scalar_nms
            and (scalar_kept := self._run_scalar_nms()) is not None
        ):
            return np.array(scalar_kept[:max_det], np.int64)
        # Only higher-scoring boxes can suppress a box, so the loop can stop once `max_det` are kept.
        chunk_size = 2 * max_det + 100
        start = min(box_count, chunk_size)
        kept = self._suppress_within(np.arange(start))
        while start < box_count and len(kept) < max_det:
            chunk_size *= 2
            chunk = np.arange(start, min(box_count, start + chunk_size))
            start += len(chunk)
            kept = np.concatenate([kept, self._suppress_within(self._filter_suppressed(kept, chunk))])
        return kept[:max_det]

    def run_fast(self, max_det: int) -> Array:
        """Run Fast NMS (YOLACT): like `run_greedy`, but a suppressed box still suppresses lower-scoring ones."""
        box_count = len(self._groups)
        keep_mask = np.ones(box_count, bool)
        start, end = 0, FAST_NMS_INITIAL_BLOCK
        while self._min_threshold < 1 and np.count_nonzero(keep_mask[:start]) < max_det and keep_mask[start:].any():
            suppressors, targets = np.arange(start, min(end, box_count)), start + keep_mask[start:].nonzero()[0]
            for suppressor, target in self._iter_suppressed_pairs(suppressors, targets):
                keep_mask[targets[target][suppressors[suppressor] < targets[target]]] = False
            start, end = end, 4 * end
        return keep_mask.nonzero()[0][:max_det]

    def compute_merged_boxes(self, kept: Array, scores: Array) -> Array:
        """Return (n, 4) corners: the score-weighted mean of each `kept` box and the boxes that it overlaps."""
        weighted = np.vstack([self._corners * scores, scores])
        sums = weighted[:, kept]
        for suppressor, target in self._iter_suppressed_pairs(kept, np.arange(len(scores))):
            distinct = kept[suppressor] != target
            np.add.at(sums.T, suppressor[distinct], weighted.T[target[distinct]])
        return (sums[:4] / sums[4]).T

    def run_soft(self, scores: Array, min_scores: Array, max_det: int) -> tuple[Array, Array]:
        """Run Gaussian Soft-NMS. Return the indices of the boxes that stay above `min_scores`, and their scores."""
        order = np.lexsort((self._corners[0], self._groups))
        corners, groups, initial_scores = self._corners[:, order], self._groups[order], scores[order].astype(np.float64)
        # Sums are identical on every CPU. Products of np.exp are not, and would break ties differently.
        squared_overlaps = np.zeros(len(order))
        max_width = (corners[2] - corners[0]).max()
        queue = sorted(zip((-initial_scores).tolist(), order.tolist(), range(len(order)), strict=True))
        kept: dict[int, float] = {}
        while queue and len(kept) < max_det:
            negated_score, box, position = heapq.heappop(queue)
            score = float(initial_scores[position]) * math.exp(-squared_overlaps[position] / SOFT_NMS_SIGMA)
            if score <= min_scores[box]:
                continue
            if score < -negated_score:
                heapq.heappush(queue, (-score, box, position))
                continue
            kept[box] = score
            first, last = groups.searchsorted([groups[position], groups[position] + 1])
            neighbor_range = first + corners[0, first:last].searchsorted(
                [corners[0, position] - max_width, corners[2, position]]
            )
            neighbors = slice(*neighbor_range)
            if self._rotated:
                squared_overlaps[neighbors] += (
                    self._rotated.compute_overlap(np.full_like(order[neighbors], box), order[neighbors]) ** 2
                )
            else:
                squared_overlaps[neighbors] += (
                    compute_overlap(corners[:, position, None], corners[:, neighbors], self._metric) ** 2
                )
        return np.array(list(kept), np.int64), np.array(list(kept.values()))

    def _run_scalar_nms(self) -> list[int] | None:
        """Run greedy NMS in pure Python, which for a few clusters is faster than setting up arrays.

        Returns None if a group keeps more than `SCALAR_NMS_MAX_KEPT` boxes.
        """
        kept, threshold = [], self._min_threshold
        kept_by_group: dict[int, list[tuple[float, ...]]] = defaultdict(list)
        for box, (x1, y1, x2, y2, group) in enumerate(zip(*self._corners.tolist(), self._groups.tolist(), strict=True)):
            area, suppressors = (x2 - x1) * (y2 - y1), kept_by_group[group]
            for left, top, right, bottom, suppressor_area in suppressors:
                width = (right if right < x2 else x2) - (left if left > x1 else x1)  # faster than min and max
                if width > 0:
                    intersection = width * ((bottom if bottom < y2 else y2) - (top if top > y1 else y1))
                    if intersection > 0 and intersection / (suppressor_area + area - intersection) > threshold:
                        break
            else:
                if len(suppressors) == SCALAR_NMS_MAX_KEPT:
                    return None
                suppressors.append((x1, y1, x2, y2, area))
                kept.append(box)
        return kept

    def _suppress_within(self, boxes: Array) -> Array:
        """Return the indices that greedy NMS keeps among `boxes` only."""
        box_count = len(boxes)
        if box_count < 2:
            return boxes
        # Small groups, as in a batch of images, have too few pairs to repay the setup of a sweep.
        pair_limit = min(MAX_PAIRS_PER_BOX * box_count, SWEEP_OVERHEAD_PAIRS)
        if self._is_axis_aligned_iou and (pairs := find_group_pairs(self._groups[boxes], pair_limit)):
            return self._resolve_pairs(boxes, [pairs])
        max_pair_count, pair_chunks = self._build_sweep_index(boxes).find_pairs()
        if max_pair_count > MAX_PAIRS_PER_BOX * box_count + SWEEP_OVERHEAD_PAIRS:
            kept = self._suppress_within(boxes[: box_count // 4])
            return np.concatenate([kept, self._suppress_within(self._filter_suppressed(kept, boxes[box_count // 4 :]))])
        return self._resolve_pairs(boxes, ((np.minimum(a, b), np.maximum(a, b)) for a, b in pair_chunks))

    def _resolve_pairs(self, boxes: Array, pair_chunks: Iterable[tuple[Array, Array]]) -> Array:
        """Return the kept `boxes`, given every index pair into them that may overlap, lower index first."""
        edges = []
        for suppressors, targets in pair_chunks:
            suppressed = self._compute_suppression_mask(boxes[suppressors], boxes[targets]).nonzero()[0]
            edges.append((suppressors[suppressed], targets[suppressed]))
        return boxes[_compute_keep_mask(len(boxes), *np.concatenate(edges, axis=1))]

    def _filter_suppressed(self, suppressors: Array, boxes: Array) -> Array:
        keep_mask = np.ones(len(boxes), bool)
        for _, suppressed in self._iter_suppressed_pairs(suppressors, boxes):
            keep_mask[suppressed] = False
        return boxes[keep_mask]

    def _iter_suppressed_pairs(self, suppressors: Array, boxes: Array) -> Iterator[tuple[Array, ...]]:
        """Yield chunks of index pairs into `suppressors` and `boxes` in which the first suppresses the second."""
        sweep_index = self._build_sweep_index(np.concatenate([suppressors, boxes]))
        for suppressor, target in sweep_index.find_cross_pairs(len(suppressors)):
            target -= len(suppressors)
            is_suppressed = self._compute_suppression_mask(suppressors[suppressor], boxes[target])
            yield suppressor[is_suppressed], target[is_suppressed]

    def _build_sweep_index(self, boxes: Array) -> SweepIndex:
        return SweepIndex(
            self._corners.take(boxes, 1), self._groups[boxes], self._min_threshold if self._is_axis_aligned_iou else 0
        )

    def _compute_suppression_mask(self, suppressors: Array, targets: Array) -> Array:
        a, b = self._corners.take(suppressors, 1), self._corners.take(targets, 1)
        overlaps = (
            self._rotated.compute_overlap(suppressors, targets)
            if self._rotated
            else compute_overlap(a, b, self._metric)
        )
        if self._method == "diou":
            overlaps -= compute_diou_penalty(a, b)
        threshold = self._thresholds if isinstance(self._thresholds, float) else self._thresholds[suppressors]
        mask: Array = (overlaps > threshold) & (self._groups[suppressors] == self._groups[targets])
        return mask if self._view_ids is None else mask & (self._view_ids[suppressors] != self._view_ids[targets])


def _compute_keep_mask(box_count: int, suppressors: Array, targets: Array) -> Array:
    """Return the mask of kept boxes, given every pair in which the suppressor exceeds the overlap threshold."""
    keep_mask = np.ones(box_count, bool)
    # Keep each box with no higher-scoring overlap, suppress the boxes that it overlaps, and drop their pairs. This
    # resolves clusters in one or two rounds; the scalar loop handles long chains.
    while len(suppressors) > SCALAR_LOOP_MAX_PAIRS:
        previous_pair_count, is_unopposed = len(suppressors), np.ones(box_count, bool)
        is_unopposed[targets] = False
        keep_mask[targets[is_unopposed[suppressors]]] = False
        unresolved = (keep_mask[suppressors] & keep_mask[targets]).nonzero()[0]
        suppressors, targets = suppressors[unresolved], targets[unresolved]
        if len(suppressors) > 0.8 * previous_pair_count:  # slow progress indicates chains
            break
    keep_flags = keep_mask.data
    for suppressor, target in sorted(zip(suppressors.tolist(), targets.tolist(), strict=True)):
        if keep_flags[suppressor]:
            keep_flags[target] = False
    return keep_mask
