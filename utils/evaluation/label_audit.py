"""Suspected label errors: the boxes on which the labels and a model disagree, ranked by certainty."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from ..core.types import Array
from ..ops.iou import MIN_POSITIVE_FLOAT, compute_area, compute_intersection, compute_overlap
from ..postprocess.detections import Detections
from ..sinks.tables import format_csv_rows
from .ground_truth import MATCH_IOU_THRESHOLD, GroundTruth, compute_rotated_iou_matrix

DisagreementKind = Literal["missing", "wrong class", "badly placed", "duplicate"]

MIN_CERTAINTY = 0.1  # disagreements below this are omitted
MIN_RELATED_IOU = 0.2  # below this, a label and a detection are different objects
ACCURATE_IOU = 0.8  # from this IoU, a label's position is correct
DUPLICATE_IOU = 0.7  # from this IoU, two labels or two detections are the same object
SUPPRESSION_IOU = 0.45  # detect.py's default; val.py's 0.6 leaves several boxes on one object
MIN_CROWD_COVERAGE = 0.5  # the fraction of a detection's area inside a crowd from which it is ignored, as in COCO
CSV_HEADER = (
    *("source", "kind", "certainty"),
    *("label_class", "label_x1", "label_y1", "label_x2", "label_y2"),
    *("predicted_class", "predicted_x1", "predicted_y1", "predicted_x2", "predicted_y2"),
    *("confidence", "iou", "model"),
)


class ClassifiedBox(NamedTuple):
    class_id: int
    xyxy: list[float]  # in pixels


class Disagreement(NamedTuple):
    source: str
    kind: DisagreementKind
    certainty: float  # from 0 to 1; a ranking score, not a probability
    label: ClassifiedBox | None  # None if `kind` is "missing"
    prediction: ClassifiedBox
    confidence: float
    iou: float | None


def rank_disagreements(images: Iterable[tuple[str, GroundTruth, Detections]]) -> list[Disagreement]:
    """Return the disagreements of all (source, ground truth, detections) in `images`, by descending certainty."""
    disagreements = (disagreement for image in images for disagreement in find_disagreements(*image))
    return sorted(disagreements, key=lambda disagreement: -disagreement.certainty)


def find_disagreements(source: str, ground_truth: GroundTruth, detections: Detections) -> list[Disagreement]:
    """Return at most one disagreement for each label, and one for each detection that has no label."""
    detections = detections[np.argsort(-detections.confidence, kind="stable")]
    labels = ground_truth[~ground_truth.is_crowd]
    iou = labels.compute_iou(detections)
    same_class_iou = iou * (labels.class_ids[:, None] == detections.class_id)
    is_ignored = _find_redundant_detections(detections)
    matches = _match_by_confidence(same_class_iou * ~is_ignored)
    is_ignored |= _find_crowd_members(ground_truth, detections)
    candidates = [
        *_find_duplicate_labels(labels, detections, same_class_iou, matches),
        *_find_inaccurate_labels(detections, iou, matches),
        *_classify_unmatched_detections(labels, detections, iou, matches, is_ignored),
    ]
    disagreements, reported_labels = [], set()
    is_reported = np.zeros(len(detections), bool)  # as any class
    for kind, certainty, label_index, index in sorted(candidates, key=lambda candidate: -candidate.certainty):
        if certainty < MIN_CERTAINTY or label_index in reported_labels or (kind == "missing" and is_reported[index]):
            continue
        is_reported |= _compute_peer_iou(detections.xyxy, detections.corners, index) >= DUPLICATE_IOU
        label = pair_iou = None
        if label_index is not None:
            reported_labels.add(label_index)
            label = ClassifiedBox(int(labels.class_ids[label_index]), labels.boxes[label_index].tolist())
            pair_iou = float(iou[label_index, index])
        prediction = ClassifiedBox(int(detections.class_id[index]), detections.xyxy[index].tolist())
        confidence = float(detections.confidence[index])
        disagreements.append(Disagreement(source, kind, float(certainty), label, prediction, confidence, pair_iou))
    return disagreements


class _Candidate(NamedTuple):
    kind: DisagreementKind
    certainty: float
    label_index: int | None
    detection_index: int


def _compute_peer_iou(boxes: Array, corners: Array | None, index: int) -> Array:
    """Return the IoU of the box at `index` with each of `boxes`, or of `corners` if they are oriented."""
    if corners is not None:
        return compute_rotated_iou_matrix(corners, corners[[index]])[:, 0]
    return compute_overlap(boxes.T.astype(np.float64), boxes[index, :, None].astype(np.float64))


def _find_redundant_detections(detections: Detections) -> Array:
    """Return a mask of the detections that a more confident one of their class suppresses at `SUPPRESSION_IOU`."""
    is_redundant = np.zeros(len(detections), bool)
    for index in np.flatnonzero(detections.confidence >= MIN_CERTAINTY).tolist():
        if not is_redundant[index]:
            is_overlapping = _compute_peer_iou(detections.xyxy, detections.corners, index) > SUPPRESSION_IOU
            is_redundant[index + 1 :] |= (is_overlapping & (detections.class_id == detections.class_id[index]))[
                index + 1 :
            ]
    return is_redundant


def _match_by_confidence(same_class_iou: Array) -> dict[int, int]:
    """Map label indices to detection indices, one to one. The columns are in order of descending confidence."""
    remaining_iou, matches = same_class_iou.copy(), {}
    for index in np.flatnonzero((same_class_iou >= MATCH_IOU_THRESHOLD).any(0)).tolist():
        label_index = int(remaining_iou[:, index].argmax())
        if remaining_iou[label_index, index] >= MATCH_IOU_THRESHOLD:
            matches[label_index] = index
            remaining_iou[label_index] = 0
    return matches


def _find_duplicate_labels(
    labels: GroundTruth, detections: Detections, same_class_iou: Array, matches: dict[int, int]
) -> Iterator[_Candidate]:
    """Yield labels that overlap a matched label of their class, and have no accurate detection of their own."""
    for original_index, index in matches.items():
        label_iou = _compute_peer_iou(labels.boxes, labels.corners, original_index)
        is_duplicate = (label_iou >= DUPLICATE_IOU) & (labels.class_ids == labels.class_ids[original_index])
        is_duplicate[original_index] = False
        for label_index in np.flatnonzero(is_duplicate).tolist():
            is_own = same_class_iou[label_index] >= ACCURATE_IOU
            is_own[index] = False
            margin = detections.confidence[index] - detections.confidence[is_own].max(initial=0)
            yield _Candidate("duplicate", _combine_evidence(margin, label_iou[label_index]), label_index, index)


def _combine_evidence(confidence_margin: float, iou: float) -> float:
    """Return the geometric mean, since a label with a high `iou` confirms that the detected object exists."""
    return math.sqrt(confidence_margin * iou) if confidence_margin >= MIN_CERTAINTY else 0.0


def _find_inaccurate_labels(detections: Detections, iou: Array, matches: dict[int, int]) -> Iterator[_Candidate]:
    """Yield matched labels. The certainty falls from the confidence at `MATCH_IOU_THRESHOLD` to 0 at `ACCURATE_IOU`."""
    for label_index, index in matches.items():
        weight = (ACCURATE_IOU - iou[label_index, index]) / (ACCURATE_IOU - MATCH_IOU_THRESHOLD)
        yield _Candidate("badly placed", weight * detections.confidence[index], label_index, index)


def _classify_unmatched_detections(
    labels: GroundTruth, detections: Detections, iou: Array, matches: dict[int, int], is_ignored: Array
) -> Iterator[_Candidate]:
    """Attribute each unmatched detection to a label with less than half its confidence, or else to a missing label."""
    label_confidences = np.zeros(len(labels.class_ids))
    label_confidences[list(matches)] = detections.confidence[list(matches.values())]
    is_unmatched = (detections.confidence >= MIN_CERTAINTY) & ~is_ignored
    is_unmatched[list(matches.values())] = False
    for index in np.flatnonzero(is_unmatched).tolist():
        confidence, is_same_class = detections.confidence[index], labels.class_ids == detections.class_id[index]
        is_related = iou[:, index] >= np.where(is_same_class, MIN_RELATED_IOU, MATCH_IOU_THRESHOLD)
        related_iou = iou[:, index] * (is_related & (label_confidences < confidence / 2))
        if related_iou.any():
            label_index = int(related_iou.argmax())
            margin = confidence - label_confidences[label_index]
            if is_same_class[label_index]:
                yield _Candidate("badly placed", margin, label_index, index)
            else:
                yield _Candidate("wrong class", _combine_evidence(margin, iou[label_index, index]), label_index, index)
        else:
            # A second detection of a labeled object, or a second class for it, is weak evidence of a missing label.
            max_iou = (iou[:, index] * (iou[:, index] >= MATCH_IOU_THRESHOLD)).max(initial=0)
            yield _Candidate("missing", confidence * (1 - max_iou), None, index)


def _find_crowd_members(ground_truth: GroundTruth, detections: Detections) -> Array:
    """Return a mask of the detections that are inside a crowd label of their class."""
    crowds, boxes = ground_truth[ground_truth.is_crowd], detections.xyxy.T.astype(np.float64)
    intersections = compute_intersection(crowds.boxes.T[:, :, None], boxes[:, None])
    coverage = intersections / np.maximum(compute_area(boxes), MIN_POSITIVE_FLOAT)
    return ((coverage >= MIN_CROWD_COVERAGE) & (crowds.class_ids[:, None] == detections.class_id)).any(0)


def format_disagreements_csv(disagreements: Sequence[Disagreement], names: Sequence[str], model_title: str) -> str:
    def format_box(box: ClassifiedBox | None) -> list[str | float]:
        return [names[box.class_id], *(round(value, 1) for value in box.xyxy)] if box else [""] * 5

    rows = [
        (
            *(row.source, row.kind, round(row.certainty, 4), *format_box(row.label), *format_box(row.prediction)),
            *(round(row.confidence, 4), "" if row.iou is None else round(row.iou, 4), model_title),
        )
        for row in disagreements
    ]
    return format_csv_rows([CSV_HEADER, *rows])
