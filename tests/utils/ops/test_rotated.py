"""Oriented boxes, compared with OpenCV's polygon intersection and scalar reference implementations."""

import itertools
import math

import cv2
import numpy as np
import pytest

from utils.core.errors import NonFiniteError
from utils.ops.detection_filter import DetectionFilter
from utils.ops.rotated import (
    compute_probiou,
    compute_rotated_overlap,
    corners_to_xywhr,
    xywhr_to_corners,
    xywhr_to_gaussians,
)


def make_random_boxes(seed, count, extent=120):
    return (np.random.default_rng(seed).uniform([0, 0, 2, 2, -4], [extent, extent, 60, 20, 4], (count, 5))).astype("f4")


def compute_reference_overlap(a, b, metric="iou"):
    first, second = (cv2.boxPoints((box[:2], box[2:4], math.degrees(box[4]))) for box in (a, b))
    intersection, areas = cv2.intersectConvexConvex(first, second)[0], (a[2] * a[3], b[2] * b[3])
    return intersection / (sum(areas) - intersection if metric == "iou" else min(areas))


def compute_covariance(box):
    rotation = np.array([[math.cos(box[4]), -math.sin(box[4])], [math.sin(box[4]), math.cos(box[4])]])
    return rotation @ np.diag([box[2] ** 2 / 12, box[3] ** 2 / 12]) @ rotation.T


def compute_reference_probiou(a, b):
    first, second, offset = compute_covariance(a), compute_covariance(b), np.subtract(a[:2], b[:2])
    mean, determinant = (first + second) / 2, np.linalg.det
    distance = offset @ np.linalg.solve(mean, offset) / 8
    distance += math.log(determinant(mean) / math.sqrt(determinant(first) * determinant(second))) / 2
    return 1 - math.sqrt(1 - math.exp(-distance))


def run_reference_nms(boxes, scores, max_det, fast_probiou=False, method="hard", overlap="iou", **filter_options):
    classes, confidence = scores.argmax(1).tolist(), scores.max(1).tolist()
    min_scores = [filter_options.get("per_class_conf", {}).get(class_id, 0.25) for class_id in classes]
    rows = [
        n
        for n, class_id in enumerate(classes)
        if confidence[n] > min_scores[n] and class_id in filter_options.get("classes", [class_id])
    ]
    grouped_classes = range(3) if filter_options.get("agnostic") else filter_options.get("groups", [[]])[0]
    kept, suppressors = [], []
    while rows:
        rows.sort(key=lambda row: -confidence[row])
        best = rows.pop(0)
        is_suppressed = False
        for suppressor in suppressors:
            if method == "hard" and (
                classes[suppressor] == classes[best] or {classes[suppressor], classes[best]} <= {*grouped_classes}
            ):
                a, b = boxes[suppressor], boxes[best]
                iou = compute_reference_probiou(a, b) if fast_probiou else compute_reference_overlap(a, b, overlap)
                is_suppressed = is_suppressed or iou > filter_options.get("per_class_iou", {}).get(
                    classes[suppressor], 0.3
                )
        for row in rows if method == "soft" else ():
            if classes[row] == classes[best]:
                confidence[row] *= math.exp(-(compute_reference_overlap(boxes[best], boxes[row]) ** 2) / 0.5)
        rows = [row for row in rows if confidence[row] > min_scores[row]]
        kept += [] if is_suppressed else [best]
        suppressors += [best] if fast_probiou or not is_suppressed else []
    return kept[:max_det]


def test_overlaps_match_reference_implementations():
    boxes = make_random_boxes(0, 40, extent=40)
    corners, gaussians = xywhr_to_corners(boxes), xywhr_to_gaussians(boxes)
    actual = {metric: compute_rotated_overlap(corners[:, None], corners, metric) for metric in ("iou", "ios")}
    for (i, a), (j, b) in itertools.permutations(enumerate(boxes.tolist()), 2):
        assert actual["iou"][i, j] == pytest.approx(compute_reference_overlap(a, b), abs=1e-4)
        assert actual["ios"][i, j] == pytest.approx(compute_reference_overlap(a, b, "ios"), abs=1e-4)
        assert compute_probiou(gaussians[:, i], gaussians[:, j]) == pytest.approx(
            compute_reference_probiou(a, b), abs=1e-6
        )
    assert np.allclose(xywhr_to_corners(corners_to_xywhr(corners)), corners, atol=1e-3)


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        ([0, 0, 4, 2, 0], 1),
        ([0, 0, 2, 4, math.pi / 2], 1),
        ([4, 0, 4, 2, 0], 0),
        ([2, 0, 4, 2, math.pi], 1 / 3),
        ([0, 0, 4, 2, math.pi / 2], 1 / 3),
        ([0, 0, 0, 2, 1], 0),
        ([0, 0, 0, 0, 0], 0),
    ],
)
def test_overlap_of_shared_edges_and_empty_boxes(other, expected):
    a, b = xywhr_to_corners(np.array([[0, 0, 4, 2, 0], other], float))
    assert [compute_rotated_overlap(a, b), compute_rotated_overlap(b, a)] == pytest.approx([expected] * 2)
    assert 0 <= compute_probiou(xywhr_to_gaussians(np.array(other)), xywhr_to_gaussians(np.array(other))) <= 1


@pytest.mark.parametrize("metric_options", [{"fast_probiou": True}, {}, {"overlap": "ios"}])
@pytest.mark.parametrize(
    "filter_options",
    [
        {},
        {"agnostic": True},
        {"groups": [[0, 2]], "per_class_iou": {0: 0.05, 2: 0.6}},
        {"classes": [1, 2], "per_class_conf": {1: 0.8}},
    ],
)
def test_rotated_nms_matches_reference_implementation(monkeypatch, metric_options, filter_options):
    monkeypatch.setattr("utils.ops.nms.FAST_NMS_INITIAL_BLOCK", 4)
    boxes, scores = make_random_boxes(1, 120), np.random.default_rng(2).random((120, 3), np.float32)
    detection_filter = DetectionFilter(3, 0.25, 0.3, **metric_options, **filter_options)
    expected = run_reference_nms(boxes.tolist(), scores, 1000, **metric_options, **filter_options)
    assert 10 < len(expected) < 110
    for max_det in (1000, 7, 0):
        kept = detection_filter.apply(boxes[:, :4], np.ones(120, "f4"), scores, max_det, angles=boxes[:, 4])
        assert kept.row_index.tolist() == expected[:max_det]


def test_soft_suppression_decays_by_rotated_overlap():
    boxes, scores = make_random_boxes(3, 80, extent=50), np.random.default_rng(4).random((80, 3), np.float32)
    kept = DetectionFilter(3, 0.25, 0.3, method="soft").apply(
        boxes[:, :4], np.ones(80, "f4"), scores, 99, angles=boxes[:, 4]
    )
    assert kept.row_index.tolist() == run_reference_nms(boxes.tolist(), scores, 99, method="soft")


@pytest.mark.parametrize("metric_options", [{"fast_probiou": True}, {}, {"method": "diou"}])
def test_rotated_nms_keeps_neighbors_and_suppresses_duplicates(metric_options):
    ships = np.array([[12 * (n // 2) + n % 2, 0, 100, 6, math.pi / 4] for n in range(6000)], np.float32)
    scores = np.linspace(0.9, 0.3, 6000, dtype="f4")[:, None]
    kept = DetectionFilter(1, 0.25, 0.45, **metric_options).apply(
        ships[:, :4], np.ones(6000, "f4"), scores, 6000, angles=ships[:, 4]
    )
    assert kept.row_index.tolist() == list(range(0, 6000, 2))


def test_nan_angle_raises_non_finite_error():
    with pytest.raises(NonFiniteError):
        DetectionFilter(1, 0.25, 0.45).apply(np.ones((1, 4)), np.ones(1), np.ones((1, 1)), 9, angles=np.array([np.nan]))
