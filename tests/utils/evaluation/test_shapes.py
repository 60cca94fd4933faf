import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from pycocotools import mask as coco_masks
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import detect
import val
from tests.helpers import write_image
from utils.core.errors import UsageError
from utils.evaluation.dataset import read_dataset


def run_evaluation(*arguments):
    assert val.main([*map(str, arguments), "--device", "cpu", "--exist-ok"]) == 0
    return json.loads(Path("runs/val/exp/results.json").read_text())["results"][0]


@pytest.fixture
def sample_images(testdata):
    Path("images").mkdir()
    for number in (785, 872, 885, 1000):
        shutil.copy(testdata / f"coco/images/{number:012}.jpg", "images")


@pytest.mark.slow
@pytest.mark.parametrize(("task", "key", "iou_type"), [("seg", "masks", "segm"), ("pose", "keypoints", "keypoints")])
def test_scores_are_those_of_pycocotools_on_detects_results(testdata, sample_images, task, key, iou_type):
    """The labels are the model's own at a larger size."""
    model = {"weights": testdata / f"trained/yolov8n-{task}.pt", "source": "images", "device": "cpu", "nosave": True}
    detect.run(**model, imgsz=384, classes=[0], save_coco=True, save_txt=True, project=".", name=".", exist_ok=True)
    labels = json.loads(Path("coco.json").read_text())
    for number, label in enumerate(labels, 1):
        area = coco_masks.area(label["segmentation"]) if task == "seg" else 0.53 * np.prod(label["bbox"][2:])
        label |= {"id": number, "iscrowd": 0, "area": float(area), "num_keypoints": 17}
    images = [
        {"id": int(path.stem), "file_name": path.name, "height": 0, "width": 0} for path in Path("images").iterdir()
    ]
    categories = [{"id": labels[0]["category_id"], "name": "person"}]
    Path("truth.json").write_text(json.dumps({"images": images, "annotations": labels, "categories": categories}))
    run_directory = detect.run(**model, imgsz=192, classes=[0], conf_thres=0.05, iou_thres=0.6, save_coco=True).folder
    ground_truth = COCO("truth.json")
    reference = COCOeval(ground_truth, ground_truth.loadRes(str(run_directory / "coco.json")), iou_type)
    reference.evaluate(), reference.accumulate(), reference.summarize()

    arguments = ["--weights", model["weights"], "--imgsz", 192, "--conf", 0.05, "--single-label", "--classes", 0]
    from_json = run_evaluation(*arguments, "--data", "truth.json")[key]
    assert [from_json["AP"], from_json["AP50"]] == pytest.approx(100 * reference.stats[:2], abs=0.01)
    assert 10 < from_json["AP"] < 90
    assert run_evaluation(*arguments, "--source", "images")[key]["AP50"] == pytest.approx(from_json["AP50"], abs=8)


@pytest.mark.slow
def test_oriented_boxes_are_scored_by_rotated_overlap(testdata, capsys):
    Path("images").mkdir()
    for suffix in ("png", "txt"):
        shutil.copy(testdata / f"aerial/P1888.{suffix}", "images")
    weights = testdata / "trained/yolov8n-obb.pt"
    arguments = ["--weights", weights, "--imgsz", 704, "--source", "images"]
    from_dota = run_evaluation(*arguments)
    assert from_dota["overlap"] == "rotated" and from_dota["classes"][1]["AP50"] > 50
    detections = detect.Detector(weights, imgsz=704, device="cpu")("images/P1888.png")

    def compute_ap_for_labels(corners):
        rows = np.column_stack([detections.class_id, (corners / detections.size[::-1]).reshape(-1, 8)])
        np.savetxt("images/P1888.txt", rows, "%g")
        return run_evaluation(*arguments, "--conf", 0.25, "--iou", 0.45, "--single-label")["AP"]

    centers = detections.corners.mean(1, keepdims=True)
    assert (
        compute_ap_for_labels(detections.corners) > 95
        and compute_ap_for_labels((detections.corners - centers)[..., ::-1] + centers) < 30
    )


def test_classifier_is_evaluated_on_class_directories(testdata, sample_images, capsys):
    weights = testdata / "trained/yolo11n-cls-pets.pt"
    detector = detect.Detector(weights, device="cpu")
    for number, path in enumerate(Path("images").iterdir()):
        # label the first image with its second-best class
        class_directory = Path("set/val", detector(path).name[number == 0].upper())
        class_directory.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, class_directory)
    result = run_evaluation("--weights", weights, "--data", "set")
    assert (result["top1"], result["top5"]) == (75, 100)
    assert val.main(["--weights", str(weights), "--source", "images"]) == 2
    assert "not in a class directory" in capsys.readouterr().err


def parse_ground_truth(text, keypoint_shape=None):
    write_image("a.png")
    Path("a.txt").write_text(text)
    return next(iter(read_dataset(None, "a.png", None, "val", keypoint_shape).ground_truths.values())).to_pixels(
        (100, 200)
    )


@pytest.mark.parametrize("points", ["0.1 0.2 2 0 0 0", "0.1 0.2 2 0 0 0 0.9", "0.1 0.2 -1 -1", "0.1 0.2 0 0 0.9"])
def test_keypoints_are_read_with_or_without_visibility_and_confidence(points):
    ground_truth = parse_ground_truth(f"0 0.5 0.5 0.2 0.2 {points}\n0 0.4 0.5 0.2 0.2", (2, 3))
    assert ground_truth.keypoints[0, 0, :2].tolist() == [20, 20] and ground_truth.boxes[0].tolist() == [80, 40, 120, 60]
    assert (ground_truth.keypoints[..., 2] > 0).tolist() == [[True, False], [False, False]]


def test_dotas_difficult_objects_do_not_count():
    ground_truth = parse_ground_truth("gsd:null\n1 1 9 1 9 5 1 5 ship 0\n1 1 9 1 9 7 1 7 plane 1\n").to_oriented()
    assert ground_truth.is_crowd.tolist() == [False, True] and ground_truth.corners[1, 2].tolist() == [9, 7]


@pytest.mark.parametrize(
    ("line", "shape", "cause"),
    [
        ("0 0.5 0.5 0.2 0.2 0.1 0.2", (3, 3), "a box and 3 keypoints"),
        ("0 0.5 0.5 0.2 0.2 0.1 0.2 2", None, "kpt_shape"),
        ("0 0.5 0.5 nan 0.2", None, "not numbers"),
    ],
)
def test_invalid_shape_error_includes_line_number(line, shape, cause):
    with pytest.raises(UsageError, match=f"a.txt: line 1 .*{cause}"):
        parse_ground_truth(line, shape)
