"""Filtering of one image's predictions: best class, confidence threshold, class filter, NMS, then `max_det`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, get_args

import numpy as np

from ..core.errors import NonFiniteError
from ..core.types import Array
from .iou import OverlapMetric
from .nms import NmsMethod, NmsSolver, argsort_descending
from .rotated import RotatedBoxes

NMS_METHODS, OVERLAP_METRICS = get_args(NmsMethod), get_args(OverlapMetric)
MAX_BATCHED_NMS_ROWS = 10_000  # above this, concatenation costs more than the calls that it saves


class NmsResult(NamedTuple):
    """Kept boxes by descending confidence."""

    row_index: Array  # (n,) into the prediction; with `multi_label` a row may repeat, once per class
    xyxy: Array  # (n, 4) corners, in the units of the prediction
    confidence: Array  # (n,)
    class_id: Array  # (n,)


class DetectionFilter:
    """The arguments of `non_max_suppression`, validated and converted to lookup tables by class id.

    Args:
        class_count: The number of classes that the model predicts.
        applies_nms: False for an NMS-free model. `iou_thres` then applies only to merging tiles.
        fast_probiou: Suppress oriented boxes by Fast NMS on ProbIoU, as Ultralytics does, instead of by `method` and
            `overlap`.

    Raises:
        ValueError: A threshold, class id, `method` or `overlap` is invalid.
    """

    def __init__(
        self,
        class_count: int,
        conf_thres: float,
        iou_thres: float,
        classes: Iterable[int] | None = None,
        agnostic: bool = False,
        multi_label: bool = False,
        groups: Iterable[Iterable[int]] = (),
        per_class_conf: Mapping[int, float] | None = None,
        per_class_iou: Mapping[int, float] | None = None,
        method: NmsMethod = "hard",
        overlap: OverlapMetric = "iou",
        applies_nms: bool = True,
        fast_probiou: bool = False,
    ) -> None:
        for name, value, choices in (("method", method, NMS_METHODS), ("overlap", overlap, OVERLAP_METRICS)):
            if value not in choices:
                raise ValueError(f"{name} must be one of {choices}, got {value!r}")
        self.conf_thres, self.method, self.overlap = conf_thres, method, overlap
        self.applies_nms, self.iou_thres = applies_nms, iou_thres if applies_nms else 1.0  # no overlap is above 1
        self.min_score = float(min([conf_thres, *(per_class_conf or {}).values()]))  # no lower score can pass
        self.class_mask = None if classes is None else np.isin(np.arange(class_count), list(classes))  # by class
        self._multi_label, self._fast_probiou = multi_label, fast_probiou
        self._conf_thresholds = _build_threshold_table("confidence", conf_thres, per_class_conf, class_count)
        self._iou_thresholds = _build_threshold_table("IoU", iou_thres, per_class_iou, class_count)
        self._group_ids = _build_group_table(groups, agnostic, class_count)

    def apply(
        self,
        boxes: Array,
        objectness: Array,
        scores: Array,
        max_det: int,
        image_ids: Array | None = None,
        angles: Array | None = None,
    ) -> NmsResult:
        """Filter and suppress candidate rows. Arrays are float32 or wider.

        Args:
            boxes: (n, 4) center x, center y, width and height.
            objectness: (n,).
            scores: (n, classes).
            max_det: The maximum number of boxes to keep.
            image_ids: (n,). Rows with different ids never suppress each other.
            angles: (n,) in radians, for oriented boxes. The result's `xyxy` is then the box before rotation.

        Raises:
            NonFiniteError: A candidate contains NaN or infinity.
        """
        index, class_ids, confidences = self._find_candidates(objectness, scores)
        order = argsort_descending(validate_finite(confidences))
        if self.class_mask is not None:
            order = order[self.class_mask[class_ids[order]]]
        index, class_ids, confidences = index[order], class_ids[order], confidences[order]
        columns = validate_finite(boxes.T.take(index, 1))
        half_size = columns[2:] / 2
        xyxy = np.concatenate([columns[:2] - half_size, columns[:2] + half_size]).T
        kept = index
        if len(index):
            thresholds = self.get_iou_thresholds(class_ids) if self.applies_nms else self.iou_thres
            groups = self.get_group_ids(class_ids)
            if image_ids is not None:
                groups = groups + image_ids[index] * scores.shape[1]
            if angles is None:
                solver = NmsSolver(xyxy, groups, thresholds, self.method, self.overlap)
            else:
                rotated = self.build_rotated_boxes(
                    np.column_stack([columns.T, validate_finite(angles[index])]), thresholds
                )
                solver = NmsSolver(rotated.bounds.T, groups, thresholds, self.method, self.overlap, None, rotated)
            if self.method == "soft":
                min_scores = np.broadcast_to(self.get_conf_thresholds(class_ids), len(index))
                kept, decayed_scores = solver.run_soft(confidences, min_scores, max_det)
                confidences[kept] = decayed_scores
            elif self._fast_probiou:
                kept = solver.run_fast(max_det)
            else:
                kept = solver.run_greedy(max_det)
            if self.method == "merge" and len(kept):
                xyxy[kept] = solver.compute_merged_boxes(kept, confidences)
        return NmsResult(index[kept], xyxy.take(kept, 0), confidences[kept], class_ids[kept])

    def apply_batch(
        self, images: Sequence[tuple[Array, Array, Array]], max_det: int, angles: Sequence[Array] = ()
    ) -> tuple[NmsResult, Array]:
        """Call `apply` on each image's (boxes, objectness, scores).

        Returns:
            The concatenated results in image order, and the (n,) image index of each kept box.
        """
        if len(images) == 1:
            kept = self.apply(*images[0], max_det, angles=angles[0] if angles else None)
            return kept, np.zeros(len(kept.row_index), np.intp)
        counts = np.array([len(boxes) for boxes, _, _ in images])
        # One call equals per-image calls, unless the method's summation order changes or `max_det` could apply.
        if (
            self.method in ("hard", "diou")
            and not (self._multi_label or angles)
            and counts.max() <= max_det
            and counts.sum() <= MAX_BATCHED_NMS_ROWS
        ):
            row_image_ids = np.repeat(np.arange(len(images)), counts)
            boxes, objectness, scores = map(np.concatenate, zip(*images, strict=True))
            kept = self.apply(boxes, objectness, scores, len(row_image_ids), row_image_ids)
            order = row_image_ids[kept.row_index].argsort(kind="stable")
            rows, kept_image_ids = kept.row_index[order], row_image_ids[kept.row_index[order]]
            row_in_image = rows - (counts.cumsum() - counts)[kept_image_ids]
            return NmsResult(
                row_in_image, kept.xyxy[order], kept.confidence[order], kept.class_id[order]
            ), kept_image_ids
        results = [
            self.apply(*columns, max_det, angles=angles[index] if angles else None)
            for index, columns in enumerate(images)
        ]
        kept_image_ids = np.repeat(np.arange(len(images)), [len(kept.row_index) for kept in results])
        return NmsResult(*map(np.concatenate, zip(*results, strict=True))), kept_image_ids

    def get_group_ids(self, class_ids: Array) -> Array:
        """Map class ids to NMS group ids. Only boxes with equal group ids suppress each other."""
        return class_ids if self._group_ids is None else self._group_ids[class_ids]

    def get_iou_thresholds(self, class_ids: Array) -> Array | float:
        """Return the overlap above which each box suppresses a lower-scoring one, as an array or a shared scalar."""
        return _get_class_thresholds(self._iou_thresholds, class_ids)

    def get_conf_thresholds(self, class_ids: Array) -> Array | float:
        """Return the confidence that each box must exceed, as an array or a shared scalar."""
        return _get_class_thresholds(self._conf_thresholds, class_ids)

    def build_rotated_boxes(self, boxes: Array, thresholds: Array | float) -> RotatedBoxes:
        """Wrap (n, 5) oriented boxes with this filter's overlap metric."""
        return RotatedBoxes(boxes, "probiou" if self._fast_probiou else self.overlap, float(np.min(thresholds)))

    def _find_candidates(self, objectness: Array, scores: Array) -> tuple[Array, Array, Array]:
        """Return the row index, class id and confidence of each candidate that passes its threshold or is NaN."""
        thresholds = (
            self._conf_thresholds
            if isinstance(self._conf_thresholds, float)
            else self._conf_thresholds.astype(scores.dtype)
        )
        if self._multi_label:
            confidences = scores * objectness[:, None]
            flat_indices = find_above_or_nan(confidences, thresholds)
            index = flat_indices // scores.shape[1]
            return index, flat_indices - index * scores.shape[1], confidences.ravel()[flat_indices]
        class_ids = scores.argmax(1)
        confidences = scores[np.arange(len(scores)), class_ids] * objectness
        index = find_above_or_nan(confidences, _get_class_thresholds(thresholds, class_ids))
        return index, class_ids[index], confidences[index]


def find_above_or_nan(values: Array, thresholds: Array | float) -> Array:
    """Return the flat indices of `values` above `thresholds`. NaN is included, so that it raises an error later."""
    return (~(values <= thresholds)).ravel().nonzero()[0]


def validate_finite(values: Array) -> Array:
    """Return `values`. Raises NonFiniteError if any is NaN or infinite."""
    if np.count_nonzero(np.isfinite(values)) < values.size:
        raise NonFiniteError("the model gave NaN or infinity in place of boxes or scores")
    return values


def _build_threshold_table(
    name: str, default: float, overrides: Mapping[int, float] | None, class_count: int
) -> Array | float:
    for value in (default, *(overrides or {}).values()):
        if not 0 <= value <= 1:
            raise ValueError(f"{name} threshold must be between 0 and 1, got {value}")
    if not overrides:
        return float(default)
    table = np.full(class_count, default, np.float64)
    table[_validate_class_ids(overrides, class_count)] = list(overrides.values())
    return table


def _build_group_table(groups: Iterable[Iterable[int]], agnostic: bool, class_count: int) -> Array | None:
    if not (groups or agnostic):
        return None
    table = np.zeros(class_count, np.int64) if agnostic else np.arange(class_count)
    for group in groups:
        members = table[_validate_class_ids(group, class_count)]
        table[np.isin(table, members)] = members.min(initial=class_count)  # overlapping groups merge
    return table


def _validate_class_ids(ids: Iterable[int], class_count: int) -> list[int]:
    class_ids = list(ids)
    if any(class_id not in range(class_count) for class_id in class_ids):
        raise ValueError(f"class ids must be from 0 to {class_count - 1}, got {class_ids}")
    return class_ids


def _get_class_thresholds(thresholds: Array | float, class_ids: Array) -> Array | float:
    return thresholds if isinstance(thresholds, float) else thresholds[class_ids]
