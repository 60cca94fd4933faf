"""Masks and keypoints as training labels, and text in CSV."""

import csv
import io

import numpy as np
import pytest
from pycocotools import mask as coco_masks

from utils.postprocess.detections import Detections
from utils.postprocess.masks import Mask
from utils.sinks.label_formats import build_coco_fields, build_json_columns, format_label_batch, format_label_lines
from utils.sinks.tables import format_csv_rows


def create_detection(size, **columns):
    box = np.float32([[0, 0, size[1], size[0]]])
    return Detections(box, np.float32([0.9]), np.array([0]), ["a"], size=size, **columns)


def rasterize(polygons, size):
    return coco_masks.merge(coco_masks.frPyObjects(polygons, *size))["counts"].decode()


@pytest.mark.parametrize("density", [0.05, 0.5, 0.8, 0.97, 1])
def test_pycocotools_fills_exactly_mask(density):
    random = np.random.default_rng(0)
    for height, width in random.integers(1, 30, (40, 2)).tolist():
        size, (top, left) = (height, width), (random.integers((height, width)) * random.integers(2)).tolist()
        pixels = random.random((height - top, width - left)) < density
        pixels[0, 0] = True
        mask = Mask(left, top, pixels)
        detection = create_detection(size, task="segment", masks=np.array([mask], object))
        (line,) = format_label_lines(detection, size, for_training=True)
        yolo_polygon = (np.array(line.split()[1:], float).reshape(-1, 2) * size[::-1]).ravel().tolist()
        coco_polygons = build_coco_fields(detection, size, for_training=True)[0]["segmentation"]
        for polygons in (coco_polygons, [yolo_polygon], build_json_columns(detection)["polygons"][0]):
            assert rasterize(polygons, size) == mask.rle(size)["counts"]


@pytest.mark.parametrize("value_count", [2, 3])
def test_keypoint_outside_image_is_unlabeled(value_count):
    clipped = np.float32([[[50, 25, 0.9], [0, 25, 0.9], [200, 25, 0.9], [50, 0, 0.9], [50, 100, 0.9]]])
    detection = create_detection((100, 200), task="pose", keypoints=clipped[..., :value_count])
    (fields,) = build_coco_fields(detection, (100, 200), for_training=True)
    assert fields["keypoints"] == [50, 25, 2] + [0] * 12 and fields["num_keypoints"] == 1
    (line,) = format_label_lines(detection, (100, 200), for_training=True)
    assert line.split()[5:] == ["0.25", "0.25", "2"][:value_count] + ["0"] * 4 * value_count


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
@pytest.mark.parametrize("text", ["a;=1+1;.jpg", "a\t@x\t.jpg", 'a;"=1+1";', "a\n-1+1", "a; +1", "=1;=2"])
def test_no_delimiter_turns_text_into_formula(text, delimiter):
    table = format_csv_rows([(text, text, 0.5, None)])
    rows = list(csv.reader(io.StringIO(table, newline=""), delimiter=delimiter))
    assert not any(cell.lstrip().startswith(tuple("=+-@")) for row in rows for cell in row)
    assert next(csv.reader(io.StringIO(table, newline="")))[0].removeprefix("'") == text


def test_label_batch_scales_each_image_by_its_own_size():
    xyxy, class_ids = np.array([[0, 0, 50, 20], [10, 10, 30, 50]], np.float32), np.array([1, 0])
    boxes = Detections(xyxy, np.array([0.5, 0.25], np.float32), class_ids, ["a", "b"])
    batch, sizes = [boxes, Detections.empty(["a", "b"]), boxes[:1]], [(100, 200), (1, 1), (40, 50)]
    assert format_label_batch(batch, sizes, with_confidence=True) == [
        ["1 0.125 0.1 0.25 0.2 0.5", "0 0.1 0.3 0.1 0.4 0.25"],
        [],
        ["1 0.5 0.25 1 0.5 0.5"],
    ]
