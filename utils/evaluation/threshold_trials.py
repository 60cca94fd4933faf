"""Evaluation of confidence and NMS parameters on cached candidates, without rerunning the model."""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from ..config.options import Options
from ..core.types import Array
from ..engine.engine import Engine
from ..engine.result import Result
from ..ops.detection_filter import DetectionFilter
from ..ops.iou import MIN_POSITIVE_FLOAT, compute_area, compute_intersection
from ..postprocess.detections import Detections
from ..postprocess.filter_factory import build_detection_filter
from ..replay.records import CandidateRecord
from ..replay.serialization import pack_predictions, unpack_predictions
from .ground_truth import MATCH_IOU_THRESHOLD, GroundTruth
from .prediction import drop_mask_columns

ClassGroups = tuple[tuple[int, ...], ...]


class NmsParams(NamedTuple):
    """Values for the options of these names, with classes as the model's ids."""

    conf_thres: float
    per_class_conf: tuple[tuple[int, float], ...]
    iou_thres: float | None
    agnostic_nms: bool
    nms_groups: ClassGroups


class MatchResults(NamedTuple):
    """Columns with a row for each detection that counts."""

    image_index: Array
    class_id: Array
    confidence: Array
    is_true_positive: Array


class CachedImage(NamedTuple):
    result: Result  # with its views
    candidates: CandidateRecord
    class_ids: frozenset[int]  # of its candidates
    ground_truth: GroundTruth


class NmsEvaluator:
    """Reproduces detect.py's detections for `options` and any `NmsParams` with thresholds of at least `min_score`."""

    def __init__(self, engine: Engine, options: Options, class_mapping: Array, min_score: float) -> None:
        """`class_mapping` gives the dataset's class for each of the model's, or -1."""
        self.options, self.min_score = options, min_score
        self.names, self.model_config = engine.names, engine.model.config
        self._engine, self._class_mapping = engine, class_mapping
        self._class_mask = build_detection_filter(options, self.model_config, self.names).class_mask
        self.images: list[CachedImage] = []  # matches are cached by index: do not reorder after the first
        self.get_matches, self._match_image_cached, self.get_filter = (
            cache(self._match_all_images),
            cache(self._compute_image_matches),
            cache(self._build_filter),
        )

    def add_result(self, result: Result, ground_truth: GroundTruth) -> None:
        candidates = pack_predictions(
            result.views, list(map(drop_mask_columns, result.predictions)), self.model_config, self.min_score
        )
        rows = unpack_predictions(candidates, self.model_config, self.min_score)
        classes = frozenset(class_id for view in rows for class_id in view.scores.argmax(1).tolist())
        if self._class_mask is not None:
            ground_truth = ground_truth[np.isin(ground_truth.class_ids, self._class_mapping[self._class_mask])]
        self.images.append(CachedImage(replace(result, image=None, predictions=[]), candidates, classes, ground_truth))

    def filter_detections(self, image_index: int, nms_params: NmsParams) -> Detections:
        cached_image, detection_filter = self.images[image_index], self.get_filter(nms_params)
        result = replace(
            cached_image.result,
            predictions=unpack_predictions(cached_image.candidates, self.model_config, detection_filter.min_score),
        )
        return self._engine.filter_detections(
            result, detection_filter, self.options.max_det, self.model_config.round_boxes
        )

    def match_image(self, image_index: int, nms_params: NmsParams) -> MatchResults:
        """Match one image. Parameters that differ only in classes absent from the image share a cache entry."""
        class_ids = self.images[image_index].class_ids
        groups = tuple(group for group in nms_params.nms_groups if len(class_ids.intersection(group)) > 1)
        by_class = tuple(pair for pair in nms_params.per_class_conf if pair[0] in class_ids)
        return self._match_image_cached(image_index, nms_params._replace(per_class_conf=by_class, nms_groups=groups))

    def _match_all_images(self, nms_params: NmsParams) -> MatchResults:
        image_matches = [self.match_image(image, nms_params) for image in range(len(self.images))]
        return MatchResults(*map(np.concatenate, zip(*image_matches, strict=True)))

    def _build_filter(self, nms_params: NmsParams) -> DetectionFilter:
        return build_detection_filter(replace(self.options, **nms_params._asdict()), self.model_config, self.names)

    def _compute_image_matches(self, image_index: int, nms_params: NmsParams) -> MatchResults:
        detections = self.filter_detections(image_index, nms_params)
        classes = self._class_mapping[detections.class_id]
        is_true_positive, is_ignored = match_labels(self.images[image_index].ground_truth, detections, classes)
        is_scored = (classes >= 0) & ~is_ignored
        return MatchResults(
            np.full(is_scored.sum(), image_index),
            detections.class_id[is_scored],
            detections.confidence[is_scored],
            is_true_positive[is_scored],
        )


def match_labels(ground_truth: GroundTruth, detections: Detections, classes: Array) -> tuple[Array, Array]:
    """Return (n,) masks of true positives and of other detections on a crowd, by COCO's rules at IoU 0.5.

    `classes` holds the dataset class id of each detection.
    """
    is_same_class, iou = ground_truth.class_ids[:, None] == classes, ground_truth.compute_iou(detections)
    unmatched_iou = np.where(is_same_class & ~ground_truth.is_crowd[:, None], iou, 0)
    is_true_positive = np.zeros(len(detections), bool)
    for detection in np.flatnonzero((unmatched_iou >= MATCH_IOU_THRESHOLD).any(0)).tolist():  # best first
        label = unmatched_iou[:, detection].argmax()
        if unmatched_iou[label, detection] >= MATCH_IOU_THRESHOLD:
            is_true_positive[detection], unmatched_iou[label] = True, 0
    crowd_overlap = iou[ground_truth.is_crowd]
    if ground_truth.corners is None:
        crowd_overlap = compute_intersection(
            ground_truth.boxes[ground_truth.is_crowd].T[:, :, None], detections.xyxy.T[:, None].astype(np.float64)
        )
        crowd_overlap /= np.maximum(compute_area(detections.xyxy.T), MIN_POSITIVE_FLOAT)
    return is_true_positive, ((crowd_overlap >= MATCH_IOU_THRESHOLD) & is_same_class[ground_truth.is_crowd]).any(
        0
    ) & ~is_true_positive
