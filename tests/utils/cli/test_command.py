"""The command line, and its compatibility with YOLOv5's detect.py."""

import contextlib
import json
import os
import re
import struct
import subprocess
import time
from pathlib import Path

import cv2
import numpy as np
import pytest

from tests import checkpoints
from tests.helpers import (
    BLUE,
    ONE_SQUARE,
    RED,
    TWO_SQUARES,
    build_command,
    compute_matched_fraction,
    make_scene,
    mark_slow,
    read_output_files,
    read_records,
    run_cli,
    write_image,
)

VARIANTS = "agnostic agnostic-classes-2-7 augment classes-0-2 conf-0.1-iou-0.6 imgsz-320-416 max-det-3 voc-format"


def parse_label_rows(lines, image, is_xyxy):
    height, width = cv2.imread(str(image)).shape[:2]
    table = np.array([line.split() for line in lines], float).reshape(-1, 6)
    if not is_xyxy:
        table[:, 1:5] = np.hstack([table[:, 1:3] - table[:, 3:5] / 2, table[:, 1:3] + table[:, 3:5] / 2])
    return table * [1, width, height, width, height, 1]


def compute_agreement(testdata, weights, name, *flags, **tolerance):
    """`name` is that of the arguments for yolov5n, or else that of a trained model."""
    subdirectory = "yolov5n" if weights.stem == "yolov5n" else "trained"
    expected, images = (
        json.loads((testdata / f"expected/{subdirectory}/{name}.json").read_text()),
        testdata / "coco/images",
    )
    arguments = expected.get("args", ["--save-txt", "--save-conf"])
    run_cli("--weights", weights, "--source", images, "--nosave", *arguments, *flags)
    actual = {path.stem: path.read_text().splitlines() for path in Path("runs/detect/exp/labels").iterdir()}
    row_tables = (
        {stem: parse_label_rows(lines, images / f"{stem}.jpg", name == "voc-format") for stem, lines in labels.items()}
        for labels in (actual, expected["labels"])
    )
    return compute_matched_fraction(*row_tables, **tolerance)


@pytest.mark.parametrize("backend", ["auto", mark_slow("torch")])
@pytest.mark.parametrize("name", ["default", *map(mark_slow, VARIANTS.split())])
def test_boxes_agree_with_upstream(testdata, yolov5n, name, backend):
    matched_fraction = compute_agreement(testdata, yolov5n, name, "--device", "cpu", "--backend", backend)
    print(f"{name} on {backend}: {matched_fraction:.2%}")
    assert matched_fraction >= 0.995


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("name", ["yolov5s", "yolov8n"])
def test_trained_models_match_reference_implementations(testdata, name, backend):
    matched_fraction = compute_agreement(
        testdata, testdata / f"trained/{name}.pt", name, "--device", "cpu", "--backend", backend
    )
    print(f"{name} on {backend}: {matched_fraction:.2%}")
    assert matched_fraction >= 0.995


def test_output_files_and_log_match_upstream(run_detect_cli):
    image = TWO_SQUARES.copy()
    image[76:108, 84:116] = (215, 0, 0)
    write_image("in/a.png", image), write_image("in/b.png", make_scene())
    process = run_detect_cli("--source", "in", "--save-txt", "--save-csv", "--save-crop")
    files = read_output_files()
    assert set(files) == {
        "a.png",
        "b.png",
        "labels/a.txt",
        "crops/red/a.jpg",
        "crops/blue/a.jpg",
        "predictions.csv",
        "run.json",
    }
    assert files["labels/a.txt"] == b"2 0.78125 0.71875 0.25 0.25\n0 0.28125 0.40625 0.25 0.25\n"
    assert files["predictions.csv"] == b"Image Name,Prediction,Confidence\r\na.png,blue,0.94\r\na.png,red,1.00\r\n"
    assert cv2.imread("runs/detect/exp/crops/red/a.jpg").shape == (43, 43, 3)
    assert cv2.imread("runs/detect/exp/a.png")[52, 20].tolist() == [255, 42, 4]
    lines = re.sub(r"[\d.]+ms", "Tms", process.stdout).splitlines()
    assert lines[:3] == [
        f"image 1/2 {Path('in/a.png').resolve()}: 128x128 1 red, 1 blue, Tms",
        f"image 2/2 {Path('in/b.png').resolve()}: 128x128 (no detections), Tms",
        "Speed: Tms pre-process, Tms inference, Tms NMS per image at shape (1, 3, 128, 128)",
    ]
    assert re.fullmatch(r"Processed 2 images in [\d.]+s, [\d.]+ a second, with OpenVINO fp32 on CPU", lines[3])
    assert lines[4:] == [
        "Found 1 red, 1 blue",
        "Results saved to runs/detect/exp",
        "1 labels saved to runs/detect/exp/labels",
    ]
    assert process.stderr == ""
    assert "Results saved to runs/detect/exp2" in run_detect_cli("--source", "in").stdout


def test_class_names_class_thresholds_and_max_det(run_detect_cli):
    def detect_names(*flags):
        process = run_detect_cli("--source", write_image("a.png", TWO_SQUARES), "--save-json", "--exist-ok", *flags)
        return [record["name"] for record in read_records()[0]["detections"]], "--max-det" in process.stdout

    assert detect_names("--classes", "Blue") == (["blue"], False)
    assert detect_names("--classes", "0", "--max-det", 1) == (["red"], False)
    assert detect_names("--per-class-conf", "red=1") == (["blue"], False)
    assert detect_names("--max-det", 1)[1]
    assert detect_names("--classes", "red", "--per-class-iou", "red=0.9")[0] == ["red"] * 5


def test_nms_groups_suppress_across_listed_classes(run_detect_cli):
    detector_model = checkpoints.build_square_detector()
    detector_model.model[-1].anchors *= 4  # so that the boxes of neighboring squares overlap
    arguments = [
        "--weights",
        checkpoints.save_checkpoint({"model": detector_model}, "wide.pt"),
        "--save-json",
        "--exist-ok",
    ]
    write_image("a.png", make_scene((20, 36, RED), (60, 36, BLUE)))
    for flags, count in (("", 2), ("--nms-groups red,green", 2), ("--nms-groups red,blue", 1), ("--agnostic", 1)):
        run_detect_cli("--source", "a.png", *arguments, *flags.split())
        assert len(read_records()[0]["detections"]) == count


def test_sources_are_sorted_and_a_list_saves_images(run_detect_cli):
    for name in ("in/b.png", "in/a.png", "in/c.jpg"):
        write_image(name)
    Path("list.txt").write_text("in/b.png\nin/a.png\n")
    for source, name in (("in/*.png", "glob"), ("list.txt", "list")):
        run_detect_cli("--source", source, "--name", name, "--save-json")
        assert [Path(record["source"]).name for record in read_records(f"runs/detect/{name}")] == ["a.png", "b.png"]
    assert set(read_output_files("runs/detect/list")) == {"a.png", "b.png", "detections.jsonl", "run.json"}


@pytest.mark.posix
def test_a_terminal_gets_a_progress_bar(model_arguments):
    import fcntl
    import pty
    import termios

    for index in range(50):
        write_image(f"in/{index}.png")
    master_fd, slave_fd = pty.openpty()
    fcntl.ioctl(slave_fd, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    command = build_command(*model_arguments, "--source", "in")
    # By default tqdm redraws at most every 0.1 s, and the whole run may take less.
    with subprocess.Popen(command, stdout=slave_fd, stderr=slave_fd, env=os.environ | {"TQDM_MININTERVAL": "0"}):
        os.close(slave_fd)
        output = b""
        with contextlib.suppress(OSError):
            while chunk := os.read(master_fd, 4096):
                output += chunk
    assert re.search(rb"50/50 \[\d\d:\d\d<\d\d:\d\d, +[\d.]+img/s", output)


def test_run_completes_after_stdout_is_closed(model_arguments):
    for index in range(30):
        write_image(f"in/{index}.png")
    with subprocess.Popen(build_command(*model_arguments, "--source", "in"), stdout=subprocess.PIPE) as process:
        process.stdout.close()
    assert process.returncode == 0 and len(read_output_files()) == 31


def test_the_cpu_path_imports_no_torch_and_opens_no_connection(model_arguments):
    Path("sitecustomize.py").write_text(
        "import sys\n"
        "def watch(event, arguments):\n"
        "    if event in ('socket.connect', 'socket.getaddrinfo'):\n"
        "        print('SEEN', event)\n"
        "        raise PermissionError\n"
        "    if event == 'import' and arguments[0] in ('torch', 'av', 'openvino'):\n"
        "        print('SEEN', arguments[0])\n"
        "sys.addaudithook(watch)\n"
    )
    environment = {**os.environ, "PYTHONPATH": os.getcwd(), "LOOKONCE_CACHE": "cold", "CI": ""}
    for backend, library in (("auto", "openvino"), ("torch", "torch")):
        process = run_cli(*model_arguments, "--source", write_image("a.png"), "--backend", backend, env=environment)
        assert set(re.findall(r"SEEN (\S+)", process.stdout)) == {library}


@pytest.mark.slow
@pytest.mark.posix
def test_single_thread_uses_one_core(testdata, yolov5n):
    import resource

    start, initial_usage = time.monotonic(), resource.getrusage(resource.RUSAGE_CHILDREN)
    flags = ["--threads", 1, "--device", "cpu", "--max-frames", 60]
    run_cli("--weights", yolov5n, "--source", testdata / "coco/images", *flags, fresh=True)
    cpu_seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - sum(initial_usage[:2])
    assert cpu_seconds < 1.25 * (time.monotonic() - start)


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_half_runs_on_any_cpu(run_detect_cli, backend):
    process = run_detect_cli(
        "--source", write_image("a.png", ONE_SQUARE), "--half", "--backend", backend, "--save-json"
    )
    assert "bf16" in process.stdout
    assert read_records()[0]["detections"][0]["box"] == [20, 36, 52, 68]
