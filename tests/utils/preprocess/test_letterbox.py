"""Letterboxing, and restoring boxes to the source image."""

from dataclasses import replace

import numpy as np
import pytest

from models.config import DETR_CONFIG, ULTRALYTICS_CONFIG, YOLOV5_CONFIG
from utils.general import scale_boxes
from utils.postprocess.tiles import plan_tiles
from utils.postprocess.views import View, preprocess_views
from utils.preprocess.letterbox import plan_letterbox, resolve_input_size, restore_boxes


def make_model_config(family, image_size=None, **attributes):
    model_config = {"yolov5": YOLOV5_CONFIG, "ultralytics": ULTRALYTICS_CONFIG, "detr": DETR_CONFIG}[family]
    return replace(
        model_config, input_size=image_size or model_config.input_size, has_fixed_size=bool(image_size), **attributes
    )


@pytest.mark.parametrize("family", ["yolov5", "ultralytics", "detr"])
@pytest.mark.parametrize("seed", range(25))
def test_image_patch_round_trips_through_letterbox(family, seed):
    rng = np.random.default_rng(seed)
    height, width = rng.integers(60, 900, 2).tolist()
    image = np.zeros((height, width, 3), np.uint8)
    box = [width // 4, height // 3, width // 2, height]
    image[box[1] : box[3], box[0] : box[2], 2] = 255
    model_config = make_model_config(family, pad_to_size=bool(seed % 2))
    letterbox = plan_letterbox(
        model_config, (height, width), resolve_input_size(model_config, [int(rng.integers(200, 700))])
    )
    (pixels,) = preprocess_views([View((0, 0, width, height), letterbox)], [image])
    rows, columns = np.nonzero(pixels[..., 0] > 127)
    detections = np.array([[columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]], np.float32)
    detections = restore_boxes(detections, [letterbox], [0])
    assert pixels.shape[:2] == letterbox.padded_size and (
        family == "detr" or not np.any(np.mod(letterbox.padded_size, 32))
    )
    np.testing.assert_allclose(
        detections[0], box, atol=0.1 + 1.5 * max(height / letterbox.resized_size[0], width / letterbox.resized_size[1])
    )


@pytest.mark.parametrize("family", ["yolov5", "ultralytics", "detr"])
@pytest.mark.parametrize("seed", range(10))
def test_box_round_trips_through_letterbox(family, seed):
    """Covers any image size, tile, input size, export shape and pixel aspect ratio."""
    rng = np.random.default_rng(seed)
    for _ in range(200):
        source = tuple(np.exp(rng.uniform(1, 9, 2)).astype(int).tolist())
        export = tuple((32 * rng.integers(1, 41, 2)).tolist()) if rng.random() < 0.4 else None
        stride = int(rng.choice([32, 64]))
        model_config = make_model_config(family, stride=stride, image_size=export, pad_to_size=bool(export))
        size, is_full_image = resolve_input_size(model_config, rng.integers(20, 1400, 2).tolist()), rng.random() < 0.5
        if not is_full_image:
            tile = int(rng.integers(32, 1400))
            source, size = tuple(min(side, tile) for side in source), resolve_input_size(model_config, (tile, tile))
        aspect = rng.choice([1, 1, 4 / 3, 8 / 9])
        letterbox = plan_letterbox(model_config, source, size, is_full_image, aspect)

        box = np.sort(rng.random((2, 2)), 0).ravel() * (source[::-1] * 2)
        gain = np.tile(np.divide(letterbox.resized_size, source)[::-1], 2)
        detections = (box * gain + np.tile(letterbox.margins[::-1], 2)).astype(np.float32)[None]
        detections = restore_boxes(detections, [letterbox], [0])
        # Full images use YOLOv5's formula, whose padding and rounded side are off by up to half a pixel.
        estimated = family == "yolov5" and is_full_image and aspect == 1
        tolerance = 1 + 0.5 * max(letterbox.resized_size) / min(letterbox.padded_size) if estimated else 0.001
        assert (np.abs(detections[0] - box) * gain.min() <= tolerance).all()


@pytest.mark.parametrize(
    ("family", "source", "padded"),
    [
        ("yolov5", (720, 1280), (384, 640)),
        ("yolov5", (1, 2000), (32, 640)),
        ("detr", (480, 640), (800, 1066)),
        ("detr", (1, 2000), (1, 1333)),
    ],
)
def test_known_sizes(family, source, padded):
    assert (
        plan_letterbox(
            make_model_config(family), source, resolve_input_size(make_model_config(family), None)
        ).padded_size
        == padded
    )


@pytest.mark.parametrize("seed", range(50))
def test_tiles_cover_image_with_minimum_overlap(seed):
    rng = np.random.default_rng(seed)
    size, tile, overlap_fraction = (
        tuple(rng.integers(101, 900, 2).tolist()),
        int(rng.integers(32, 100)),
        rng.random() * 0.6,
    )
    tiles = np.array(plan_tiles(size, tile, overlap_fraction))
    assert (tiles[:, 2:] - tiles[:, :2] == tile).all()
    for axis, side in enumerate(size[::-1]):
        starts = np.unique(tiles[:, axis])
        assert (
            starts[0] == 0
            and starts[-1] + tile == side
            and np.diff(starts).max() <= tile - round(tile * overlap_fraction)
        )


def test_yolov5_box_restoration_matches_scale_boxes():
    rng = np.random.default_rng(0)
    for source in rng.integers(1, 5000, (300, 2)).tolist():
        letterbox, boxes = (
            plan_letterbox(YOLOV5_CONFIG, tuple(source), (640, 640)),
            rng.random((9, 4), np.float32) * 640,
        )
        assert np.array_equal(
            restore_boxes(boxes, [letterbox], [0] * 9), scale_boxes(letterbox.padded_size, boxes, source)
        )
