"""Labels that must be matched with the right class, image and pixels."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from pycocotools import mask as coco_masks

from tests import checkpoints
from tests.helpers import BLUE, RED, TWO_SQUARES, assert_usage_error, make_scene, mark_slow, run_cli, write_image
from tests.utils.evaluation.test_val import LABELS, run_validation
from utils.config.class_names import match_names
from utils.config.text_files import read_yaml
from utils.core.errors import InputError, UsageError
from utils.evaluation.classifiers import read_class_directories
from utils.evaluation.dataset import read_dataset
from utils.evaluation.prediction import _to_rle


def write_coco(size=(128, 128), **annotation):
    content = {
        "images": [{"id": 7, "file_name": write_image("a.png", TWO_SQUARES).name, "height": size[0], "width": size[1]}],
        "annotations": [{"id": 42, "image_id": 7, "category_id": 1, "bbox": [20, 36, 32, 32]} | annotation],
        "categories": [{"id": 1, "name": "red"}],
    }
    Path("truth.json").write_text(json.dumps(content))
    return "truth.json"


def read_ground_truth(path):
    (ground_truth,) = read_dataset(path, None, None, "val").ground_truths.values()
    return ground_truth


def test_every_label_of_a_dense_scene_can_be_matched(square_weights):
    corners = [(4 + 48 * column, 4 + 48 * row) for column in range(20) for row in range(20)]
    write_image("a.png", make_scene(*((left, top, RED) for left, top in corners), size=(960, 960)))
    Path("a.txt").write_text(
        "".join(f"0 {(x + 16) / 960} {(y + 16) / 960} {32 / 960} {32 / 960}\n" for x, y in corners)
    )
    arguments = ["--weights", square_weights, "--source", "a.png", "--imgsz", 960, "--device", "cpu", "--conf", 0.5]
    default, limited = run_validation(*arguments, "--versus", "max-det 200")[0]
    assert default["AP50"] == pytest.approx(100) and limited["AP50"] == pytest.approx(50, abs=1)


@pytest.mark.parametrize(
    ("names", "candidates", "expected"),
    [
        (["P", "p"], ["p", "P"], [1, 0]),
        (["P", "p"], ["p"], [-1, 0]),
        (["p"], ["p", "P"], [0]),
        (["A b", "a b"], ["a-b", "A_b"], [1, 0]),
        (["Car", "bus"], ["BUS", "car", "van"], [1, 0]),
        (["crane", "x", "crane"], ["crane", "x", "crane"], [0, 1, 2]),
        (["car"], ["car", "car"], [1]),
    ],
)
def test_exact_name_match_takes_precedence(names, candidates, expected):
    assert match_names(names, candidates) == expected


def test_classes_differing_in_case_are_scored_separately(model_arguments):
    weights = checkpoints.save_checkpoint({"model": checkpoints.build_square_detector(("P", "green", "p"))}, "m.pt")
    write_image("a.png", TWO_SQUARES)
    Path("a.txt").write_text(LABELS)
    Path("data.yaml").write_text("val: a.png\nnames: [P, green, p]")
    (row,), _ = run_validation(*model_arguments, "--weights", weights, "--data", "data.yaml")
    assert {class_entry["name"]: round(class_entry["AP"]) for class_entry in row["classes"]} == {"P": 100, "p": 100}


def test_control_codes_in_class_names_are_not_printed(model_arguments):
    names = ("\x1b[31m\x07$\\x$", "green", "\U000f0000" + "long" * 99)
    weights = checkpoints.save_checkpoint({"model": checkpoints.build_square_detector(names)}, "m.pt")
    write_image("a.png", make_scene((20, 36, RED), (84, 76, BLUE)))
    Path("a.txt").write_text(LABELS)
    process = run_cli(*model_arguments, "--weights", weights, "--source", "a.png", script="val.py")
    assert process.stderr == "" and "\x1b" not in process.stdout and "\\x1b[31m" in process.stdout


def test_labels_for_a_resized_image_are_scaled(model_arguments):
    (row,), _ = run_validation(
        *model_arguments, "--data", write_coco((512, 512), bbox=[80, 144, 128, 128], area=128**2)
    )
    assert row["AP"] == row["medium"] == pytest.approx(100) and row["large"] is None


def test_polygons_keypoints_and_run_lengths_are_scaled():
    polygon = [[0, 0, 100, 0, 100, 50, 0, 50]]
    ground_truth = read_ground_truth(write_coco((200, 401), segmentation=polygon, keypoints=[40, 80, 2])).to_pixels(
        (100, 200)
    )
    np.testing.assert_allclose(ground_truth.keypoints, [[[20, 40, 2]]], atol=0.1)
    rle = coco_masks.frPyObjects(polygon, 200, 401)[0]
    for outline in (ground_truth.segmentations[0], rle | {"counts": rle["counts"].decode()}):
        assert coco_masks.toBbox(_to_rle((100, 200), outline, ground_truth.boxes[0])).tolist() == [0, 0, 50, 25]


def test_aspect_ratio_mismatch_raises_input_error():
    with pytest.raises(InputError, match="image is 640x480 pixels, and its labels are for 480x640"):
        read_ground_truth(write_coco((640, 480))).to_pixels((480, 640))


@pytest.mark.parametrize("annotation", [{"image_id": "7"}, {"image_id": 7.0}, {"category_id": "1"}, {"area": None}])
def test_ids_may_be_strings(annotation):
    assert read_ground_truth(write_coco(**annotation)).class_ids.tolist() == [0]


@pytest.mark.parametrize(
    ("annotation", "expected"),
    [
        ({"bbox": [1, None, 3, 4]}, "bbox has a value that is null"),
        ({"bbox": None}, "bbox has a value that is null"),
        ({"bbox": [1, 2, 3]}, "bbox has 3 numbers"),
        ({"keypoints": [1, None, 2]}, "keypoints has a value that is null"),
        ({"segmentation": [[1, 2, 3, 4, 5, "x"]]}, "segmentation has a value that is not a number"),
        ({"category_id": 9}, "category_id 9 is not in"),
        ({"image_id": None}, "image_id is null"),
    ],
)
def test_an_error_names_the_annotation(annotation, expected):
    with pytest.raises(UsageError, match=f"truth.json: annotation 42: {expected}"):
        read_ground_truth(write_coco(**annotation))


@pytest.mark.parametrize(
    ("directories", "class_names"),
    [
        (["train/cat", "test/cat"], ["cat", "dog"]),
        (["train", "test"], ["cat", "dog"]),
        (["train/bus", "train/train"], ["bus", "train"]),
    ],
)
def test_splits_are_never_classes(directories, class_names):
    for directory in directories:
        write_image(f"set/{directory}/a.png")
    for name in ("train.cache", "test.cache", "README.txt"):
        Path("set", name).touch()
    with pytest.raises(UsageError, match="no `val` directory; choose .*train with --split"):
        read_class_directories("set", "val", class_names)


def test_train_may_be_a_class():
    write_image("set/bus/a.png"), write_image("set/train/a.png")
    assert sorted(read_class_directories("set", "val", ["bus", "train"]).values()) == ["bus", "train"]


def test_oversized_yaml_is_rejected(model_arguments):
    Path("data.yaml").write_text("names:\n" + "- a\n" * 300_000)
    with pytest.raises(UsageError, match="data.yaml: file is larger than the limit of 1 MB"):
        read_yaml("data.yaml")
    assert "limit of 1 MB" in assert_usage_error(*model_arguments, "--data", "data.yaml", script="val.py")


@pytest.mark.parametrize("value", ["[" * 17 + "]" * 17, mark_slow("[" + "a," * 100_000 + "]")], ids=["deep", "long"])
def test_yaml_exceeding_node_or_depth_limit_is_rejected(value):
    Path("data.yaml").write_text(f"names: {value}")
    with pytest.raises(
        UsageError, match="data.yaml: line 1: document exceeds the limit of 100,000 values or 16 levels"
    ):
        read_yaml("data.yaml")


@pytest.mark.slow
@pytest.mark.parametrize("labels", ["annotations.json", "data.yaml"])
def test_a_mask_model_scores_100_on_its_own_dataset(testdata, labels):
    Path("in").mkdir()
    for number in (785, 5600):
        shutil.copy(testdata / f"coco/images/{number:012}.jpg", "in")
    weights = ["--weights", testdata / "trained/yolov8n-seg.pt", "--device", "cpu"]
    run_cli(*weights, "--source", "in", "--save-dataset", "coco", "yolo", "--nosave")
    thresholds = ["--conf", 0.25, "--iou", 0.45, "--single-label"]
    (row,), _ = run_validation(*weights, "--data", f"runs/detect/exp/dataset/{labels}", *thresholds)
    assert row["masks"]["AP"] == pytest.approx(100)
