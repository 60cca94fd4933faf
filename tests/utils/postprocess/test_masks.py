"""Masks: their forms, and how they come from prototypes."""

import pickle
import tracemalloc

import cv2
import numpy as np
import pytest
from pycocotools import mask as coco

from models.prediction import Prediction
from utils.ops.detection_filter import DetectionFilter
from utils.postprocess.detections import Detections
from utils.postprocess.masks import Mask
from utils.postprocess.registry import TASK_HANDLERS
from utils.postprocess.segment import render_masks
from utils.postprocess.views import View, postprocess_views
from utils.preprocess.letterbox import Letterbox


def fill_polygons(polygons, size):
    return cv2.fillPoly(np.zeros(size, np.uint8), polygons, 1).view(bool)


@pytest.mark.parametrize("density", [0, 0.05, 0.5, 0.95, 1])
def test_rle_matches_pycocotools_and_polygons_cover_mask(density):
    rng = np.random.default_rng(0)
    for size in rng.integers(1, 60, (40, 2)).tolist():
        top, left = (rng.integers(size) * rng.integers(2)).tolist()
        mask = Mask(left, top, rng.random((size[0] - top, size[1] - left)) < density)
        full = mask.full(size)
        assert mask.area == full.sum()
        assert mask.rle(size)["counts"] == coco.encode(np.asfortranarray(full.view(np.uint8)))["counts"].decode()
        assert all(len(part) >= 3 for part in mask.polygons)
        assert fill_polygons(mask.polygons, size)[full].all()
        assert not mask.area or fill_polygons([mask.polygon()], size)[full].all()


def test_long_contour_is_simplified_and_joined_by_shortest_edge():
    size, discs = (3000, 4000), np.zeros((3000, 4000), np.uint8)
    cv2.circle(cv2.circle(discs, (1400, 1500), 1300, 1, -1), (3300, 1500), 500, 1, -1)
    mask = Mask(0, 0, discs.view(bool))
    assert len(mask.polygons) == 2 and len(mask.polygon()) < 500
    assert (fill_polygons([mask.polygon()], size) != discs).sum() < 0.002 * mask.area
    assert np.abs(np.diff(mask.polygon(), axis=0)).max() < 150
    assert coco.area(mask.rle(size)) == mask.area


def compute_masks(boxes, prototypes, letterbox, coefficients=None):
    coefficients = np.ones((len(boxes), len(prototypes)), np.float32) if coefficients is None else coefficients
    scores = np.linspace(0.9, 0.5, len(boxes), dtype=np.float32)[:, None]
    prediction = Prediction.without_objectness(np.array(boxes, np.float32), scores)
    prediction.coefficients, prediction.prototypes = coefficients, prototypes
    view = View((0, 0, *letterbox.source_size[::-1]), letterbox)
    return render_masks(
        postprocess_views(
            [view], [prediction], DetectionFilter(1, 0.25, 1.0), ["a"], 1000, False, TASK_HANDLERS["segment"]
        )[0]
    )


@pytest.mark.parametrize("source", [(96, 128), (30, 40), (900, 1200)])
def test_mask_equals_upsampled_logits_inside_box(source):
    prototypes = np.random.default_rng(0).normal(size=(4, 32, 32)).astype(np.float32)
    detections = compute_masks(
        [[64, 64, 200, 200], [50.3, 60.1, 41, 33]], prototypes, Letterbox(source, (96, 128), (128, 128))
    )
    positive = cv2.resize(prototypes.sum(0)[4:28], source[::-1]) > 0
    y, x = np.indices(source)
    for mask, (x1, y1, x2, y2) in zip(detections.full_masks(), detections.xyxy, strict=True):
        expected = positive & (x >= x1) & (x < x2) & (y >= y1) & (y < y2)
        assert (mask != expected).sum() <= 0.02 * expected.sum()  # OpenCV 4 interpolates in 32 steps


def test_empty_masks_are_dropped_and_others_support_indexing_concatenation_and_pickling():
    boxes = [[20, 20, 10, 10], [40, 40, 10, 10], [32, 2, 10, 2], [50, 30, 4, 6]]  # the third is in the padding
    signs, letterbox = np.float32([[1], [-1], [1], [1]]), Letterbox((48, 64), (48, 64), (64, 64))
    detections = compute_masks(boxes, np.ones((1, 16, 16), np.float32), letterbox, signs)
    detections = pickle.loads(
        pickle.dumps(Detections.concatenate([detections[1], detections[:0], detections[detections.confidence > 0.8]]))
    )
    assert [mask.box for mask in detections.masks] == [(48, 19, 52, 25), (15, 7, 25, 17)]
    assert detections.full_masks().sum((1, 2)).tolist() == [24, 100] and detections[:0].full_masks().shape == (
        0,
        48,
        64,
    )


def test_full_image_masks_use_little_memory():
    prototypes = cv2.resize(np.random.default_rng(0).normal(size=(6, 8)).astype(np.float32), (160, 120))[None]
    tracemalloc.start()
    try:
        detections = compute_masks(
            [[320, 240, 640, 480]] * 5, prototypes, Letterbox((3000, 4000), (480, 640), (480, 640))
        )
        kept, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert detections.masks[4].area > 3e6 and kept < 5 * 100e3 and peak < 20e6
