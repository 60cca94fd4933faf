"""Output files, including after reruns and on a full disk."""

import csv
import hashlib
import json
import shutil
import signal
import subprocess
from pathlib import Path

import cv2
import numpy as np
import pytest
from pycocotools.coco import COCO

from tests import checkpoints
from tests.helpers import (
    ONE_SQUARE,
    RED,
    TWO_SQUARES,
    build_command,
    make_scene,
    read_output_files,
    read_records,
    run_cli,
    write_image,
    write_video,
)
from utils.visualization import fonts

SAVE_FLAGS = ["--save-txt", "--save-csv", "--save-crop", "--save-json", "--save-table", "--save-coco"]


def read_table(name, directory="runs/detect/exp"):
    with open(Path(directory, name), newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def test_structured_outputs_parse_back(run_detect_cli, square_weights):
    source = str(write_image("in/a,b.png", make_scene((20, 36, RED), size=(96, 128))).resolve())
    write_image("in/blank.png", make_scene())
    run_detect_cli("--source", "in", *SAVE_FLAGS, "--save-empty", "--save-hits-only")
    box = {
        "box": [20, 36, 52, 68],
        "confidence": pytest.approx(1, abs=0.01),
        "class": 0,
        "name": "red",
        "crop": "crops/red/a,b.jpg",
    }
    rect = {"source": source, "frame": None, "time": None, "width": 128, "height": 96}
    assert read_records()[0] == {**rect, "detections": [box], "counts": {"red": 1}}
    assert read_records()[1]["detections"] == []
    assert read_table("detections.csv")[1][:9] == [source, "", "", "128", "96", "20.0", "36.0", "52.0", "68.0"]
    assert read_table("predictions.csv")[1] == ["a,b.png", "red", "1.00"]
    files = read_output_files()
    assert json.loads(files["coco.json"])[0]["bbox"] == [20, 36, 32, 32]
    assert files["labels/blank.txt"] == b"" and "blank.png" not in files and "a,b.png" in files
    description = json.loads(files["run.json"])
    assert (description["format"], description["status"], description["options"]["conf_thres"]) == (1, "finished", 0.25)
    assert description["weights"][0]["sha256"] == hashlib.sha256(square_weights.read_bytes()).hexdigest()
    assert (description["totals"]["frames"], description["totals"]["classes"]) == (2, {"red": 1})


def test_pycocotools_loads_results(testdata, yolov5n):
    run_cli("--weights", yolov5n, "--source", testdata / "coco/images/000000000285.jpg", "--save-coco")
    (bear,) = COCO(str(testdata / "coco/instances.json")).loadRes("runs/detect/exp/coco.json").anns.values()
    assert (bear["image_id"], bear["category_id"]) == (285, 23)


def test_each_detection_has_distinct_unannotated_crop(run_detect_cli):
    for name in ("im1", "im12", "im1-2"):
        write_image(f"in/{name}.png", make_scene((4, 4, RED), (84, 4, RED), (44, 84, RED)))
    run_detect_cli("--source", "in", "--save-crop", "--save-json")
    crops = {detection["crop"] for record in read_records() for detection in record["detections"]}
    assert len(crops) == 9 and crops == {name for name in read_output_files() if name.startswith("crops/")}
    assert all(cv2.imread(f"runs/detect/exp/{name}")[..., 0].max() < 140 for name in crops)  # outlines are blue


def test_rerun_replaces_its_inputs_results_and_keeps_others(run_detect_cli):
    (
        write_image("in/a.png", TWO_SQUARES),
        write_image("in/b.png"),
        write_image("other/a.png"),
        write_video("in/v.mp4", [ONE_SQUARE] * 4),
    )
    flags = [*SAVE_FLAGS, "--exist-ok"]
    run_detect_cli("--source", "in", *flags)
    first = read_output_files()
    run_detect_cli("--source", "in", *flags)
    assert read_output_files() == first

    write_video("in/v.mp4", [ONE_SQUARE] * 2)
    for source in (["other"], ["in/a.png", "--conf", 1], ["in/v.mp4"]):
        run_detect_cli("--source", *source, *flags)
    assert {name for name in read_output_files() if "/" in name} == {
        "labels/b.txt", "labels/a~2.txt", "labels/v_1.txt", "labels/v_2.txt",
        "crops/red/b.jpg", "crops/red/a~2.jpg", "crops/red/v.jpg", "crops/red/v-2.jpg",
    }  # fmt: skip
    assert [row[0] for row in read_table("predictions.csv")[1:]] == ["b.png", "a~2.png", "v.mp4", "v.mp4"]
    assert len(read_records()) == 5 and len(json.loads(read_output_files()["coco.json"])) == 4


def test_rerun_leaves_outputs_that_it_does_not_write(run_detect_cli):
    run_detect_cli("--source", write_image("a.png"), "--save-txt", "--save-csv", "--exist-ok")
    run_detect_cli("--source", "a.png", "--exist-ok")
    run_detect_cli("--source", write_image("b.png"), "--save-csv", "--exist-ok")
    run_detect_cli("--source", "b.png", "--save-csv", "--exist-ok")
    assert "labels/a.txt" in read_output_files() and [row[0] for row in read_table("predictions.csv")[1:]] == [
        "a.png",
        "b.png",
    ]


def test_yolov5_directory_keeps_unrelated_rows(run_detect_cli):
    Path("runs/detect/exp/labels").mkdir(parents=True)
    Path("runs/detect/exp/labels/a.txt").write_text("1 0.5 0.5 1 1\n")
    Path("runs/detect/exp/predictions.csv").write_bytes(
        b"Image Name,Prediction,Confidence\r\na.png,cat,0.50\r\nold.jpg,dog,0.60\r\n"
    )
    for name, image in (("a.png", make_scene()), ("b.png", ONE_SQUARE)):
        run_detect_cli("--source", write_image(name, image), "--save-txt", "--save-csv", "--exist-ok")
    assert [row[0] for row in read_table("predictions.csv")] == ["Image Name", "old.jpg", "b.png"]
    assert "labels/a.txt" not in read_output_files()


@pytest.mark.posix
def test_emptied_directory_resets_journal(run_detect_cli):
    run_detect_cli("--source", write_image("a/x.png"), "--exist-ok")
    subprocess.run("rm -r runs/detect/exp/*", shell=True, check=True)
    run_detect_cli("--source", write_image("b/x.png"), "--exist-ok")
    assert set(read_output_files()) == {"x.png", "run.json"}


@pytest.mark.slow
def test_concurrent_runs_in_one_directory_keep_all_results(model_arguments):
    for part in range(4):
        for index in range(40):
            write_image(f"in{part}/{index}.png")
    for _ in range(2):
        runs = [
            subprocess.Popen(
                build_command(*model_arguments, "--source", f"in{n}", *SAVE_FLAGS, "--exist-ok"),
                stdout=subprocess.DEVNULL,
            )
            for n in range(4)
        ]
        assert [run.wait() for run in runs] == [0] * 4
        assert len(read_records()) == len({record["detections"][0]["crop"] for record in read_records()}) == 160
        assert len(read_table("predictions.csv")) == 161 and len(json.loads(read_output_files()["coco.json"])) == 160


def test_input_is_never_overwritten(run_detect_cli):
    before = write_image("photos/a.png").read_bytes(), write_video("photos/v.mp4", [ONE_SQUARE]).read_bytes()
    Path("links").mkdir(), Path("links/a.png").symlink_to("../photos/a.png")
    for source in ("links", "photos"):
        run_detect_cli("--source", source, "--project", ".", "--name", "photos", "--exist-ok")
    assert (Path("photos/a.png").read_bytes(), Path("photos/v.mp4").read_bytes()) == before
    assert Path("photos/v~2.mp4").exists()


@pytest.mark.parametrize("source", ["noise.png", "noise.mp4", "many"])
@pytest.mark.posix
def test_full_disk_stops_run_without_partial_files(run_detect_cli, source):
    import resource

    noise = np.random.default_rng(0).integers(0, 256, (9, 256, 256, 3), np.uint8)
    write_image("noise.png", noise[0]), write_video("noise.mp4", noise)
    for index in range(200):
        write_image(f"many/{index}.png")

    def limit_file_size():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))

    done = run_detect_cli("--source", source, "--save-json", expected_status=1, preexec_fn=limit_file_size)
    assert done.stderr.startswith("error: cannot write runs/detect/exp/") and done.stderr.count("\n") == 1
    assert not [name for name in read_output_files() if "noise" in name or name.endswith(".part")]
    assert json.loads(read_output_files()["run.json"])["status"] == "failed"
    if source == "many":
        assert 0 < len(read_records()) < 200
        run_detect_cli("--source", source, "--save-json", "--resume")
        assert len(read_records()) == 200


@pytest.mark.parametrize(
    "name",
    ["../../escape", "/tmp/escape", "..", "=HYPERLINK(1)", "\x1b[2Jred\r", "CON", "", "x" * 400, "a\0b", "\ud800"],
)
def test_class_name_is_escaped_in_outputs(run_detect_cli, name):
    weights = checkpoints.save_checkpoint({"model": checkpoints.build_square_detector((name, "b", "c"))}, "m.pt")
    done = run_detect_cli("--weights", weights, "--source", write_image("a.png"), *SAVE_FLAGS)
    (detections,) = read_records()[0]["detections"]
    assert (
        detections["name"] == name and detections["crop"].count("/") == 2 and detections["crop"] in read_output_files()
    )
    assert not read_table("predictions.csv")[1][1].startswith("=") and not read_table("detections.csv")[1][
        11
    ].startswith("=")
    assert (done.stdout + done.stderr).replace("\n", "").isprintable()


@pytest.mark.parametrize("pair", [("кот", "пёс"), ("猫猫", "狗狗")])
def test_names_in_other_scripts_are_drawn_with_their_glyphs(run_detect_cli, require_dependency, pair):
    require_dependency(fonts.find_font(pair[0], None) is not None, "a font for this script")
    drawn = []
    for name in pair:
        weights = checkpoints.save_checkpoint({"model": checkpoints.build_square_detector((name, "b", "c"))}, "m.pt")
        run_detect_cli(
            "--weights",
            weights,
            "--source",
            write_image("a.png", make_scene((92, 4, RED))),
            "--hide-conf",
            "--exist-ok",
        )
        drawn.append(cv2.imread("runs/detect/exp/a.png"))
        shutil.rmtree("runs")
    columns = np.flatnonzero((drawn[0] != drawn[1]).any(axis=(0, 2)))
    assert np.ptp(columns) > 15  # missing glyphs would look alike


def test_label_and_count_options_change_drawn_text(run_detect_cli):
    def count_changed_pixels(*flags):
        run_detect_cli("--source", write_image("a.png"), "--exist-ok", *flags)
        return (cv2.imread("runs/detect/exp/a.png") != ONE_SQUARE).any(2).sum()

    assert 0 < count_changed_pixels("--hide-labels") < count_changed_pixels("--hide-conf") < count_changed_pixels()
    assert count_changed_pixels("--line-thickness", 1) < count_changed_pixels("--line-thickness", 3)
    assert count_changed_pixels("--hide-labels", "--show-counts") > count_changed_pixels("--hide-labels")
