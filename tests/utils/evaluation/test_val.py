import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from models.arrays import softmax
from tests import checkpoints
from tests.helpers import TWO_SQUARES, assert_usage_error, make_scene, read_output_files, run_cli, write_image
from utils.core.errors import UsageError
from utils.evaluation.dataset import read_dataset
from utils.evaluation.prediction import QuerySet, compute_set_loss, match_queries

LABELS = "0 0.28125 0.40625 0.25 0.25\n2 0.78125 0.71875 0.25 0.25\n"


def run_validation(*arguments, **options):
    process = run_cli(*arguments, "--exist-ok", script="val.py", **options)
    return json.loads(Path("runs/val/exp/results.json").read_text())["results"], process


@pytest.fixture
def dataset():
    Path("set/labels/val").mkdir(parents=True)
    for name in "ab":
        write_image(f"set/images/val/{name}.png", TWO_SQUARES)
        Path(f"set/labels/val/{name}.txt").write_text(LABELS)
    write_image("set/images/val/background.png", make_scene())
    Path("set/data.yaml").write_text("val: images/val\nnames: [red, green, blue]")
    return Path("set/labels/val/b.txt")


def test_yaml_without_names_uses_model_class_names(dataset):
    Path("set/data.yaml").write_text("val: images/val\nnc: 3")
    names, mapping = read_dataset("set/data.yaml", None, None, "val").map_model_classes(["x", "y", "z"])
    assert (names, mapping.tolist()) == (["x", "y", "z"], [0, 1, 2])


@pytest.mark.slow
@pytest.mark.parametrize("labels", ["labels", "instances.json"])
def test_yolov5n_scores_its_ap(testdata, yolov5n, labels):
    (row,), _ = run_validation(
        "--weights",
        yolov5n,
        "--source",
        testdata / "coco/images",
        "--labels",
        testdata / "coco" / labels,
        "--device",
        "cpu",
    )
    assert [row[key] for key in ("AP", "AP50", "small", "large")] == pytest.approx(
        [34.34, 52.93, 16.94, 47.96], abs=0.2
    )


def test_models_and_settings_make_one_table(model_arguments, square_weights, dataset):
    empty_weights = checkpoints.save_checkpoint({"model": checkpoints.build_square_detector(bias=-99)}, "blind.pt")
    rows, process = run_validation(
        *model_arguments,
        "--weights",
        square_weights,
        empty_weights,
        "--data",
        "set/data.yaml",
        "--versus",
        "max-det 1",
        "--iou 0.5 --classes blue",
    )
    assert max(map(len, process.stdout.splitlines())) <= 100
    assert [round(row["AP"]) for row in rows] == [100, 50, 100, 0, 0, 0]
    assert rows[0]["best_f1"] == 1 and rows[0]["best_confidence"] > 0.9 and rows[0]["large"] is None
    assert [class_entry["name"] for class_entry in rows[2]["classes"]] == [
        "blue"
    ] and "5 blind.pt max-det 1" in process.stdout
    assert {"1-precision_recall.png", "6-confusion.png"} <= set(read_output_files("runs/val/exp"))


def test_image_losses_are_sorted_by_descending_loss(model_arguments, dataset):
    dataset.write_text("1 0.8 0.2 0.25 0.25\n")
    run_validation(*model_arguments, "--data", "set/data.yaml")
    assert read_output_files("runs/val/exp")["image_losses.csv"].splitlines()[1].split(b",")[0].endswith(b"b.png")


def test_classes_are_matched_by_name_and_labels_read_as_saved(model_arguments, dataset):
    Path("set/data.yaml").write_text("path: .\r\nval: [../images/val]\r\nnames: [Blue, red]", "utf-8-sig")
    text = "\r\n1\t0.28125 0.40625 0.25 0.25 0.9 \r\n0.0 0.65625 0.59375 0.90625 0.59375 0.90625 0.84375\r\n\r\n"
    for path in dataset.parent.iterdir():
        path.write_bytes(text.encode("utf-8-sig"))
    assert run_validation(*model_arguments, "--data", "set/data.yaml")[0][0]["AP"] == pytest.approx(100)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("0 0,5 0,5 0,1 0,1", "decimal points"),
        ("0 0.5 0.5", "3 numbers"),
        ("0 50 50 9 9", "fractions"),
        ("3 0.5 0.5 0.1 0.1", "class 3"),
    ],
)
def test_invalid_label_error_includes_line_number(model_arguments, dataset, line, cause):
    dataset.write_text(LABELS + line)
    message = assert_usage_error(*model_arguments, "--data", "set/data.yaml", script="val.py")
    assert "b.txt: line 3" in message and cause in message


def test_corrupt_image_is_reported_and_remaining_images_are_scored(model_arguments, dataset):
    Path("set/images/val/b.png").write_text("")
    (row,), process = run_validation(*model_arguments, "--source", "set/images", expected_status=1)
    assert row["images"] == 2 and "b.png: the file is empty" in process.stderr


def write_text_file(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def write_labeled_image(root, class_id, name="x"):
    write_image(f"{root}/images/{name}.png")
    write_text_file(f"{root}/labels/{name}.txt", f"{class_id} 0.5 0.5 0.2 0.2")


def write_yaml(path, entry, extra_text=""):
    write_text_file(path, f"val: {entry}\nnames: [red, green, blue]\n{extra_text}")


def write_coco(path, *names, box=(20, 36, 32, 32)):
    content = {
        "images": [{"id": n, "file_name": name} for n, name in enumerate(names)],
        "annotations": [{"image_id": n, "category_id": 1, "bbox": box} for n in range(len(names))],
        "categories": [{"id": 1, "name": "red"}],
    }
    write_text_file(path, json.dumps(content))


def read_class_ids(data=None, source=None, labels=None):
    """Each image's classes, by its path from the working directory."""
    ground_truths = read_dataset(data, source, labels, "val").ground_truths
    return {
        os.path.relpath(item.label): ground_truth.class_ids.tolist() for item, ground_truth in ground_truths.items()
    }


@pytest.mark.parametrize("line", ["./images/x.png", "images/x.png", "images", "images/*.png", '"images\\x.png"'])
def test_list_paths_resolve_relative_to_dataset(monkeypatch, line):
    write_labeled_image("a", 0), write_labeled_image("b", 1)
    write_text_file("a/val.txt", f"# checked\n{line}\n")
    write_yaml("a/data.yaml", "val.txt")
    monkeypatch.chdir("b")
    assert read_class_ids("../a/data.yaml") == read_class_ids(source="../a/val.txt") == {"../a/images/x.png": [0]}
    shutil.rmtree("../a/images")
    with pytest.raises(UsageError, match="no images found"):
        read_class_ids("../a/data.yaml")
    write_yaml("../a/data.yaml", "images")
    with pytest.raises(UsageError, match="images not found at"):
        read_class_ids("../a/data.yaml")


def test_comment_line_is_not_matched_by_suffix():
    write_labeled_image("set", 0), write_labeled_image("set", 1, "old")
    write_text_file("set/val.txt", "images/x.png\n#images/old.png")
    assert read_class_ids(source="set/val.txt") == {"set/images/x.png": [0]}


def test_yolov5_dataset_path_resolves_from_parent_directory(monkeypatch):
    write_labeled_image("datasets/drone/val", 0), write_labeled_image("yolov5/data", 1)
    write_yaml("yolov5/data/drone.yaml", "val/images", "path: ../datasets/drone")
    monkeypatch.chdir("yolov5")
    assert read_class_ids("data/drone.yaml") == {"../datasets/drone/val/images/x.png": [0]}


@pytest.mark.parametrize("link", ["images", "images/x.png"])
@pytest.mark.parametrize("source", ["images", "images/x.png", "images/*.png", "val.txt"])
def test_labels_resolve_relative_to_symlink(link, source):
    write_labeled_image("store", 1)
    write_text_file("set/labels/x.txt", "0 0.5 0.5 0.2 0.2")
    write_text_file("set/val.txt", "./images/x.png")
    Path("set", link).parent.mkdir(exist_ok=True)
    Path("set", link).symlink_to(Path("store", link).absolute())
    assert read_class_ids(source=f"set/{source}") == {"set/images/x.png": [0]}


def test_symlinked_image_directory_falls_back_to_target_labels():
    write_labeled_image("store", 1)
    Path("latest").symlink_to("store/images")
    assert read_class_ids(source="latest") == {"latest/x.png": [1]}


def test_label_directory_mirrors_image_subdirectories():
    for class_id, name in enumerate(["a/x", "b/x"]):
        write_labeled_image("set", class_id, name)
    write_text_file("set/val.txt", "images/a/x.png\nimages/b/x.png")
    Path("set/labels").rename("truth")
    assert read_class_ids(source="set/val.txt", labels="truth") == {
        "set/images/a/x.png": [0],
        "set/images/b/x.png": [1],
    }


@pytest.mark.parametrize(
    "entry", ["proj-1/valid/images", "../valid/images", "/content/gone/valid/images", r"C:\sets\valid\images"]
)
def test_exported_yaml_path_is_matched_by_suffix(entry):
    write_labeled_image("proj-1/valid", 0), write_labeled_image("proj-1/train", 1)
    write_yaml("proj-1/data.yaml", entry, f"train: {entry.replace('valid', 'train')}")
    assert read_class_ids("proj-1/data.yaml") == {"proj-1/valid/images/x.png": [0]}


def test_suffix_matching_two_splits_is_rejected():
    write_labeled_image("set", 0)
    write_yaml("set/data.yaml", "valid/images", "train: train/images")
    with pytest.raises(UsageError, match="not found at .*valid/images"):
        read_class_ids("set/data.yaml")


@pytest.mark.parametrize(
    "name", ["data/images/x.png", r"..\..\upload\4\x.png", "/gone/x.png", "x.png", r"D:\a\images\x.png"]
)
def test_exported_image_paths_are_matched_by_suffix(name):
    write_labeled_image("set", 0), write_labeled_image("data", 1)
    write_text_file("set/train.txt", name)
    write_coco("set/result.json", name)
    assert read_class_ids(source="set/train.txt") == read_class_ids("set/result.json") == {"set/images/x.png": [0]}


@pytest.mark.parametrize(
    ("files", "names", "message"),
    [
        (["images/x.png", "x.png"], ["upload/x.png"], "upload/x.png could be .*images/x.png or .*set/x.png"),
        (["images/x.png"], ["4/x.png", "5/x.png"], "could be either 4/x.png or 5/x.png"),
        (["a/x.png", "b/x.png"], ["x.png"], "x.png could be"),
        (["train/images/x.png"], ["valid/images/x.png"], "images not found in"),
    ],
)
def test_ambiguous_suffix_is_rejected(files, names, message):
    for file in files:
        write_image(f"set/{file}")
    write_coco("set/result.json", *names)
    with pytest.raises(UsageError, match=message):
        read_class_ids("set/result.json")


@pytest.mark.parametrize("data", ["set/data.yaml", "set/result.json"])
def test_missing_image_is_reported_without_basename_fallback(model_arguments, dataset, data):
    names = ["images/val/a.png", "images/val/b.png"]
    Path("set/images/val/b.png").rename("set/images/b.png")
    write_text_file("set/val.txt", "\n".join(names))
    write_yaml("set/data.yaml", "val.txt")
    write_coco("set/result.json", *names)
    (row,), process = run_validation(*model_arguments, "--data", data, expected_status=1)
    assert row["images"] == 1 and "images/val/b.png" in process.stderr


@pytest.mark.parametrize("value", [float("nan"), float("inf"), "NaN"])
def test_non_finite_coco_box_is_rejected(value):
    write_image("x.png")
    write_coco("result.json", "x.png", box=(1, 2, value, 4))
    with pytest.raises(UsageError, match="result.json: .*NaN or infinite .*x.png"):
        read_class_ids("result.json")


# What transformers 5.27.1's HungarianMatcher(1, 5, 2) and ImageLoss give for these tensors
@pytest.mark.parametrize(
    ("seed", "pairs", "losses"),
    [
        (0, [[], []], [2.46623, 0, 0]),
        (1, [[0, 1, 10], [1, 0, 2]], [1.98288, 0.32329, 0.56455]),
        (2, [[1, 2, 5, 9, 10, 11], [5, 4, 0, 2, 3, 1]], [3.81993, 0.40467, 0.7525]),
    ],
)
def test_matching_and_loss_agree_with_transformers(seed, pairs, losses):
    rng = np.random.default_rng(seed)
    queries = QuerySet(softmax(rng.normal(0, 2, (12, 5))), rng.uniform(0.1, 0.6, (12, 4)))
    labels = rng.integers(0, 4, 3 * seed), rng.uniform(0.1, 0.6, (3 * seed, 4))
    assert [indices.tolist() for indices in match_queries(queries, *labels)] == pairs
    assert compute_set_loss(queries, *labels) == pytest.approx(losses, abs=1e-5)
