"""COCO metrics, the confidence with the best F1, and the confusion matrix."""

import io
from collections import Counter
from collections.abc import Sequence
from contextlib import redirect_stdout
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from pycocotools import mask as coco_masks
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from scipy.optimize import linear_sum_assignment

from ..core.types import Array
from ..ops.rotated import compute_quadrilateral_area
from ..postprocess.detections import Detections
from ..postprocess.task_handler import ShapeType
from .ground_truth import MATCH_IOU_THRESHOLD, GroundTruth, compute_rotated_iou_matrix
from .prediction import EvaluationSample

METRIC_NAMES = ("AP", "AP50", "AP75", "small", "medium", "large")
# Estimates the object area for keypoint similarity if the labels have none; from xtcocotools, as in Ultralytics.
MASK_TO_BOX_AREA_RATIO = 0.53


class ClassMetrics(NamedTuple):
    name: str
    label_count: int
    ap: float  # in percent
    ap50: float
    precision: Array  # at IoU 0.5, for recalls from 0 to 1
    precision_at_best_f1: float | None  # in percent, at `Metrics.best_confidence`; None without detections
    recall_at_best_f1: float


class Metrics(NamedTuple):
    average_precisions: dict[str, float | None]  # in percent; None where there are no such objects
    per_class: list[ClassMetrics]  # only classes with labels
    best_f1: float
    best_confidence: float


def compute_coco_metrics(
    samples: Sequence[EvaluationSample], names: Sequence[str], shape_type: ShapeType | None = None
) -> Metrics:
    """Compute AP and the best F1 of `samples` for `shape_type`, or for axis-aligned boxes if it is None."""
    labels, detections = [], []
    for image_id, sample in enumerate(samples):
        ground_truth, image_detections = sample.ground_truth, sample.detections
        labels += _build_annotations(
            image_id, ground_truth.boxes, ground_truth.class_ids, _build_label_columns(ground_truth, shape_type)
        )
        detections += _build_annotations(
            image_id,
            image_detections.xyxy,
            image_detections.class_id,
            _build_detection_columns(image_detections, shape_type),
        )
    scored_labels = [
        annotation for annotation in labels if not annotation["iscrowd"] and annotation.get("num_keypoints", 1)
    ]
    max_label_count = max(
        Counter((annotation["image_id"], annotation["category_id"]) for annotation in scored_labels).values(), default=0
    )
    with redirect_stdout(io.StringIO()):  # pycocotools prints its progress
        datasets = (_build_coco_dataset(rows, len(samples), len(names)) for rows in (labels, detections))
        coco = COCOeval(*datasets, {"masks": "segm", "keypoints": "keypoints"}.get(str(shape_type), "bbox"))
        # COCO scores 100 detections of a class in an image, or 20 with keypoints, which denser labels would exceed.
        coco.params.maxDets = coco.params.maxDets[-1:]
        if shape_type == "oriented boxes" or max_label_count > coco.params.maxDets[0]:
            coco.params.maxDets = [max(len(sample.detections) for sample in samples) + 1]
        if shape_type == "oriented boxes":
            coco.computeIoU = partial(_compute_coco_rotated_iou, coco)
        if shape_type == "keypoints" and (count := len(labels[0]["keypoints"]) // 3) != len(coco.params.kpt_oks_sigmas):
            coco.params.kpt_oks_sigmas = np.full(count, 1 / count)  # as Ultralytics has it
        coco.evaluate()
        coco.accumulate()

    precision = coco.eval["precision"][..., 0]  # by IoU, recall, class and size; -1 where there are no labels
    counts = np.bincount(
        np.array([annotation["category_id"] for annotation in scored_labels], int), minlength=len(names)
    )
    confidences, is_matched, class_ids = _collect_scored_detections(coco)
    f1, confidence = _find_best_f1(confidences, is_matched, int(counts.sum()))
    detection_counts = np.bincount(class_ids[confidences >= confidence], minlength=len(names)).tolist()
    match_counts = np.bincount(class_ids[(confidences >= confidence) & is_matched], minlength=len(names)).tolist()
    classes = []
    for index in np.flatnonzero(counts).tolist():
        curves = precision[:, :, index, 0]
        classes.append(
            ClassMetrics(
                names[index],
                int(counts[index]),
                100 * curves.mean(),
                100 * curves[0].mean(),
                curves[0],
                100 * match_counts[index] / detection_counts[index] if detection_counts[index] else None,
                100 * match_counts[index] / int(counts[index]),
            )
        )
    precision_slices = {"AP": precision[..., 0], "AP50": precision[0, ..., 0], "AP75": precision[5, ..., 0]}
    precision_slices |= {size: precision[..., index] for index, size in enumerate(coco.params.areaRngLbl)}
    valid_precisions = {name: values[values >= 0] for name, values in precision_slices.items()}
    average_precisions = {
        name: 100 * float(valid_precisions[name].mean()) if len(valid_precisions.get(name, ())) else None
        for name in METRIC_NAMES
    }
    return Metrics(average_precisions, classes, f1, confidence)


def _build_label_columns(ground_truth: GroundTruth, shape_type: ShapeType | None) -> dict[str, Any]:
    areas = _compute_box_areas(ground_truth.boxes) if ground_truth.areas is None else ground_truth.areas
    columns = {"iscrowd": ground_truth.is_crowd, "area": areas}
    if shape_type == "masks":
        areas = (
            np.array(list(map(coco_masks.area, ground_truth.segmentations))) if ground_truth.areas is None else areas
        )
        return {
            "iscrowd": ground_truth.is_crowd
            | np.array(["is_box" in segmentation for segmentation in ground_truth.segmentations], bool),
            "area": areas,
            "segmentation": ground_truth.segmentations,
        }
    if shape_type == "keypoints" and ground_truth.keypoints is not None:
        columns["area"] = areas * (MASK_TO_BOX_AREA_RATIO if ground_truth.areas is None else 1)
        return columns | {
            "keypoints": _flatten_keypoints(ground_truth.keypoints),
            "num_keypoints": (ground_truth.keypoints[..., 2] > 0).sum(1),
        }
    if shape_type == "oriented boxes" and ground_truth.corners is not None:
        return columns | {"corners": ground_truth.corners, "area": compute_quadrilateral_area(ground_truth.corners)}
    return columns


def _build_detection_columns(detections: Detections, shape_type: ShapeType | None) -> dict[str, Any]:
    """Areas are those that pycocotools gives a results file."""
    columns = {"score": detections.confidence, "area": _compute_box_areas(detections.xyxy)}
    if shape_type == "masks" and detections.masks is not None:
        return columns | {
            "segmentation": detections.masks,
            "area": np.array(list(map(coco_masks.area, detections.masks))),
        }
    if shape_type == "keypoints" and detections.keypoints is not None:
        points = np.pad(detections.keypoints[..., :2], ((0, 0), (0, 0), (0, 1)), constant_values=1)
        return columns | {"keypoints": _flatten_keypoints(points), "area": np.ptp(points[..., :2], axis=1).prod(1)}
    if shape_type == "oriented boxes" and detections.corners is not None:
        return columns | {"corners": detections.corners, "area": compute_quadrilateral_area(detections.corners)}
    return columns


def _compute_box_areas(boxes: Array) -> Array:
    return (boxes[:, 2:] - boxes[:, :2]).prod(1)


def _flatten_keypoints(keypoints: Array) -> Array:
    return keypoints.reshape(len(keypoints), 3 * keypoints.shape[1])


def _compute_coco_rotated_iou(coco: Any, image: int, category: int) -> Array:
    """In place of COCOeval.computeIoU: (detections, labels), with the best detection first."""
    image_detections = sorted(coco._dts[image, category], key=lambda detection: -detection["score"])
    corners = (
        np.reshape([annotation["corners"] for annotation in annotations], (-1, 4, 2))
        for annotations in (coco._gts[image, category], image_detections)
    )
    return compute_rotated_iou_matrix(*corners).T


def _build_annotations(image_id: int, boxes: Array, classes: Array, columns: dict[str, Any]) -> list[dict[str, Any]]:
    columns |= {"category_id": classes, "bbox": np.column_stack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]])}
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    return [dict(zip(columns, row, strict=True), image_id=image_id) for row in rows]


def _build_coco_dataset(annotations: list[dict[str, Any]], image_count: int, class_count: int) -> Any:
    dataset = COCO()
    dataset.dataset = {
        "images": [{"id": entry_id, "height": 0, "width": 0} for entry_id in range(image_count)],
        "categories": [{"id": entry_id} for entry_id in range(class_count)],
        "annotations": [
            x | {"id": entry_id} for entry_id, x in enumerate(annotations, 1)
        ],  # id 0 would read as unmatched
    }
    dataset.createIndex()
    return dataset


def _collect_scored_detections(coco: Any) -> tuple[Array, Array, Array]:
    """Return the confidence, the match flag at IoU 0.5 and the class of each scored detection, best first."""
    rows = [
        (confidence, matched > 0, image_evaluation["category_id"])
        for image_evaluation in coco.evalImgs
        if image_evaluation and image_evaluation["aRng"] == coco.params.areaRng[0]
        for confidence, matched, ignored in zip(
            image_evaluation["dtScores"], image_evaluation["dtMatches"][0], image_evaluation["dtIgnore"][0], strict=True
        )
        if not ignored
    ]
    confidences, is_matched, class_ids = np.array(sorted(rows, reverse=True)).reshape(-1, 3).T
    return confidences, is_matched.astype(bool), class_ids.astype(int)


def _find_best_f1(confidences: Array, is_matched: Array, label_count: int) -> tuple[float, float]:
    """Return the best micro-averaged F1 and its threshold, for descending `confidences`."""
    if not len(confidences):
        return 0.0, 0.0
    f1 = 2 * is_matched.cumsum() / (np.arange(1, len(is_matched) + 1) + label_count)
    return float(f1.max()), float(confidences[f1.argmax()])


def match_across_classes(
    sample: EvaluationSample, confidence: float
) -> tuple[GroundTruth, Detections, list[tuple[int | None, int | None]]]:
    """Return the scored labels, the detections from `confidence` up, and (label index, detection index) pairs.

    Each label and detection is in one pair. An unmatched one is paired with None.
    """
    labels = sample.ground_truth[~sample.ground_truth.is_crowd]
    detections = sample.detections[sample.detections.confidence >= confidence]
    iou = labels.compute_iou(detections)
    # The added 1 makes a match of the same class outrank any other.
    match_scores = np.where(iou >= MATCH_IOU_THRESHOLD, iou + (labels.class_ids[:, None] == detections.class_id), 0)
    rows, columns = linear_sum_assignment(match_scores, maximize=True)
    rows, columns = (index[match_scores[rows, columns] > 0] for index in (rows, columns))
    pairs: list[tuple[int | None, int | None]] = list(zip(rows.tolist(), columns.tolist(), strict=True))
    pairs += [(index, None) for index in np.delete(np.arange(iou.shape[0]), rows).tolist()]
    pairs += [(None, index) for index in np.delete(np.arange(iou.shape[1]), columns).tolist()]
    return labels, detections, pairs


def compute_confusion_matrix(samples: Sequence[EvaluationSample], class_count: int, confidence: float) -> Array:
    """[label, detection] counts. The last index of each stands for none."""
    matrix = np.zeros((class_count + 1, class_count + 1), np.int64)
    for sample in samples:
        labels, detections, pairs = match_across_classes(sample, confidence)
        for label_index, detection_index in pairs:
            row = class_count if label_index is None else labels.class_ids[label_index]
            column = class_count if detection_index is None else detections.class_id[detection_index]
            matrix[row, column] += 1
    return matrix
