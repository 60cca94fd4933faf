"""Each task's label files against the reference implementation's, for the same weights and images."""

import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest

from detect import run

IMAGE_COUNT = 24  # only the first 24 reference images have recorded masks


def iter_label_pairs(testdata, model, directory="coco/images", image_count=IMAGE_COUNT):
    """Yield each image's actual label lines, its expected lines, and its (height, width)."""
    recorded = json.loads((testdata / f"expected/trained/{model}.json").read_text())
    paths = sorted(path for path in (testdata / directory).iterdir() if path.suffix != ".txt")[:image_count]
    Path("in").mkdir()
    for path in paths:
        shutil.copyfile(path, Path("in", path.name))
    options = {"imgsz": recorded["arguments"].get("imgsz"), "save_empty": True, "save_conf": True, "nosave": True}
    labels = run(weights=testdata / f"trained/{model}.pt", source="in", device="cpu", **options).folder / "labels"
    for path in paths:
        actual = (labels / f"{path.stem}.txt").read_text().splitlines()
        yield actual, recorded["labels"].get(path.stem, []), cv2.imread(str(path)).shape[:2]


def compute_mask_error(a, b, size):
    polygons = ((points.reshape(-1, 2) * size[::-1]).round().astype(np.int32) for points in (a, b))
    first, second = (cv2.fillPoly(np.zeros(size, np.uint8), [polygon], 1) for polygon in polygons)
    return 1 - (first & second).sum() / (first | second).sum()


def compute_corner_error(a, b, size):
    return np.abs((a - b).reshape(-1, 2) * size[::-1]).max()


def compute_pose_error(a, b, size):
    """In pixels, and in hundredths of visibility."""
    return max(compute_corner_error(a[:4], b[:4], size), np.abs((a - b)[4:].reshape(-1, 3) * [*size[::-1], 100]).max())


def iter_match_errors(pairs, measure):
    """Yield, for each object of either side, the error of its closest match of the same class and confidence."""
    for actual, expected, size in pairs:
        sides = [[np.array(line.split(), float) for line in lines] for lines in (actual, expected)]
        assert [row[-1] for row in sides[0]] == sorted((row[-1] for row in sides[0]), reverse=True)
        for rows, other_rows in (sides, sides[::-1]):
            for a in rows:
                matches = (b for b in other_rows if b[0] == a[0] and abs(b[-1] - a[-1]) < 0.001)
                yield min((measure(a[1:-1], b[1:-1], size) for b in matches), default=np.inf)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "directory", "measure", "tolerance"),
    [
        ("yolov8n-seg", "coco/images", compute_mask_error, 0.05),
        ("yolov8n-pose", "coco/images", compute_pose_error, 1),
        ("yolov8n-obb", "aerial", compute_corner_error, 1),
    ],
)
def test_shapes_match_reference_implementation(testdata, model, directory, measure, tolerance):
    errors = np.array(list(iter_match_errors(iter_label_pairs(testdata, model, directory), measure)))
    assert len(errors) > 50 and (errors <= tolerance).mean() >= 0.99


@pytest.mark.parametrize("model", ["yolo11n-cls-pets", "yolov5n-cls-arms"])
def test_class_scores_match_reference_implementation(testdata, model):
    for actual, expected, _ in iter_label_pairs(testdata, model):
        scores = [{line[5:]: float(line[:4]) for line in lines} for lines in (actual, expected)]
        assert list(scores[0].values()) == sorted(scores[0].values(), reverse=True)
        assert scores[0] == pytest.approx(scores[1], abs=0.011)
