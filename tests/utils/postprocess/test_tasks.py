"""Keypoints, oriented boxes and classes from predictions, and every task across tile boundaries."""

import math
from dataclasses import replace
from typing import get_args

import cv2
import numpy as np
import pytest
from PIL import Image
from torchvision import transforms

from models.config import ULTRALYTICS_CONFIG
from models.prediction import Prediction
from utils.config.options import Options
from utils.core.errors import NonFiniteError
from utils.core.types import Task
from utils.ops.detection_filter import DetectionFilter
from utils.postprocess.classify import select_top_classes
from utils.postprocess.registry import TASK_HANDLERS
from utils.postprocess.segment import render_masks
from utils.postprocess.views import plan_views, postprocess_tiles, postprocess_views
from utils.preprocess.letterbox import plan_letterbox
from utils.sinks.files import iter_crops
from utils.sinks.label_formats import build_coco_fields, format_label_lines

DETECTION_FILTER = DetectionFilter(1, 0.25, 0.45)
TILES = plan_views(ULTRALYTICS_CONFIG, (64, 64), 320, 0.2, (320, 576), 1.0)  # the full image, then x from 0 and 256


def make_prediction(*boxes, **columns):
    scores = np.linspace(0.9, 0.8, len(boxes), dtype=np.float32)[:, None]
    prediction = Prediction.without_objectness(np.float32(boxes).reshape(-1, 4), scores)
    return replace(prediction, **{name: np.float32(column) for name, column in columns.items()})


def get_handler(prediction):
    task = "pose" if prediction.keypoints is not None else "obb" if prediction.angles is not None else "segment"
    return TASK_HANDLERS[task]


def test_every_task_has_a_handler_that_rejects_only_existing_options():
    assert set(TASK_HANDLERS) == set(get_args(Task))
    options = " ".join(names for handler in TASK_HANDLERS.values() for names, _ in handler.unsupported_options)
    assert {option.partition("=")[0] for option in options.split()} <= vars(Options()).keys()


def postprocess_two_tiles(left, right, detection_filter=DETECTION_FILTER):
    return postprocess_tiles(
        TILES, [left.select_rows(np.arange(0)), left, right], detection_filter, ["thing"], False, get_handler(left)
    )


def postprocess_single_view(prediction, source, size=(64, 64)):
    views = plan_views(ULTRALYTICS_CONFIG, size, None, 0, source, 1.0)
    return postprocess_views(views, [prediction], DETECTION_FILTER, ["thing"], 10, False, get_handler(prediction))[0]


def test_mask_fragments_merge():
    bar = np.full((1, 80, 80), -1)
    bar[:, 30:40] = 1
    fragments = (make_prediction([x, 140, 220, 100], coefficients=[[1]], prototypes=bar) for x in (210, 110))
    (mask,) = render_masks(postprocess_two_tiles(*fragments)).masks
    assert [cv2.boundingRect(part) for part in mask.polygons] == [(100, 120, 376, 40)]


@pytest.mark.parametrize("values", [2, 3])
def test_each_keypoint_comes_from_its_best_tile(values):
    left, right = np.array([[[[110, 100, 0.9], [330, 90, 0.99]]], [[[-9, 95, 0.99], [200, 110, 0.7]]]])[..., :values]
    detections = postprocess_two_tiles(
        make_prediction([210, 140, 220, 100], keypoints=left), make_prediction([110, 140, 220, 100], keypoints=right)
    )
    assert np.allclose(detections.keypoints, np.array([[[110, 100, 0.9], [456, 110, 0.7]]])[..., :values])


@pytest.mark.parametrize("fast_probiou", [False, True])
def test_oriented_fragments_merge_with_own_object_only(fast_probiou):
    def make_fragments(x, *ys):  # of bars on the diagonal, 250 wide
        return make_prediction(*([x, y, 156 * math.sqrt(2), 10] for y in ys), angles=[math.pi / 4] * len(ys))

    detections = postprocess_two_tiles(
        make_fragments(241, 100, 120),
        make_fragments(79, 214, 174),
        DetectionFilter(1, 0.25, 0.45, fast_probiou=fast_probiou),
    )
    assert len(detections) == 3
    joined = detections.xywhr[detections.xywhr[:, 2].argmax()]
    assert np.allclose(joined, [288, 167, 250 * math.sqrt(2), 10, math.pi / 4], atol=0.01)


@pytest.mark.parametrize(
    "columns", [{"keypoints": [[[1, np.nan]]]}, {"coefficients": [[np.nan]], "prototypes": [[[1]]]}]
)
def test_nan_in_mask_or_keypoints_raises(columns):
    with pytest.raises(NonFiniteError):
        render_masks(postprocess_single_view(make_prediction([32, 16, 16, 8], **columns), (64, 64)))


def test_keypoints_without_visibility_in_each_format():
    detections = postprocess_single_view(make_prediction([32, 16, 16, 8], keypoints=[[[16, 8], [70, -3]]]), (100, 200))
    assert format_label_lines(detections, detections.size, True) == ["0 0.5 0.5 0.25 0.25 0.25 0.25 1 0 0.9"]
    assert build_coco_fields(detections, detections.size) == [
        {"bbox": [75, 37.5, 50, 25], "keypoints": [50, 25, 1, 200, 0, 1]}
    ]
    assert build_coco_fields(detections, detections.size, for_training=True)[0]["keypoints"] == [50, 25, 2, 0, 0, 0]
    assert (
        format_label_lines(detections[:0], detections.size) == build_coco_fields(detections[:0], detections.size) == []
    )


@pytest.mark.parametrize("degrees", [30, 120, -150, -20])
def test_oriented_box_crop_is_axis_aligned(degrees):
    sides = [40, 100] if degrees == 120 else [100, 40]
    detections = postprocess_single_view(
        make_prediction([80, 60, *sides], angles=[math.radians(degrees)]), (128, 160), (128, 160)
    )
    image = cv2.fillPoly(
        np.zeros((128, 160, 3), np.uint8), detections.corners.round().astype(np.int32), (255, 255, 255)
    )
    (crop,) = iter_crops(image, detections)
    assert crop.shape == (51, 112, 3) and crop[8:-8, 8:-8].min() == 255 and crop[:3].max() == crop[:, -3:].max() == 0


@pytest.mark.parametrize(
    ("filter_options", "expected"),
    [
        ({}, "bdace"),
        ({"conf_thres": 0.15}, "bd"),
        ({"conf_thres": 0.7}, ""),
        ({"classes": [0, 1, 5]}, "ba"),
        ({"classes": [3]}, ""),
        ({"per_class_conf": {1: 0.9}}, ""),
    ],
)
def test_image_counts_as_top_class_or_none(filter_options, expected):
    detection_filter = DetectionFilter(6, **{"conf_thres": 0, "iou_thres": 1} | filter_options)
    detections = select_top_classes(np.float32([0.1, 0.6, 0.1, 0.2, 0, 0]), detection_filter, "abcdef", (20, 30), 1000)
    assert "".join(detections.name) == expected and detections.counts() == ({"b": 1} if expected else {})
    assert detections.xyxy.tolist() == [[0, 0, 30, 20]] * len(expected)


@pytest.mark.parametrize("source", [(480, 640), (333, 101), (64, 64), (5, 900)])
@pytest.mark.parametrize(("fraction", "short"), [(1.0, 64), (0.875, 73)])
def test_classifier_preprocessing_matches_torchvision(source, fraction, short):
    image = np.random.default_rng(0).integers(0, 256, (*source, 3), np.uint8)
    model_config = replace(ULTRALYTICS_CONFIG, resize_mode="resize then crop", antialias=True, crop_fraction=fraction)
    expected = transforms.CenterCrop(64)(transforms.Resize(short)(Image.fromarray(image)))
    assert np.abs(plan_letterbox(model_config, source, (64, 64)).resize(image) - np.array(expected, int)).max() <= 2
