"""Resuming runs that were killed or have changed."""

import json
import os
import random
import shutil
import subprocess
import time
from pathlib import Path

import pytest

from tests import checkpoints
from tests.helpers import (
    BLUE,
    ONE_SQUARE,
    RED,
    ROOT,
    TWO_SQUARES,
    build_command,
    make_scene,
    read_output_files,
    read_records,
    wait_until,
    write_image,
    write_video,
)

COMMON_FLAGS = [
    "--source",
    "in",
    "--save-txt",
    "--save-conf",
    "--save-csv",
    "--save-crop",
    "--save-json",
    "--save-coco",
]


def write_inputs(images, frames=60):
    for n in range(images):
        write_image(
            f"in/{n // 2}.{'png' if n % 2 else 'jpg'}",
            make_scene(*[(n % 90, 4, RED), (40, 50 + n % 40, BLUE)][: n % 3]),
        )
    write_video("in/clip.mp4", [ONE_SQUARE, TWO_SQUARES] * (frames // 2))


def read_journal_lines(directory="runs/detect/exp"):
    path = Path(directory, ".journal.jsonl")
    return path.read_bytes().count(b"\n") if path.exists() else 0


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_resume_after_random_kills_matches_uninterrupted_run(run_detect_cli, model_arguments, seed):
    write_inputs(200)
    run_detect_cli(*COMMON_FLAGS, "--name", "whole")
    generator = random.Random(seed)
    for attempt, target in enumerate(sorted(generator.sample(range(read_journal_lines("runs/detect/whole")), 5))):
        with subprocess.Popen(
            build_command(*model_arguments, *COMMON_FLAGS, *["--resume"] * bool(attempt)), stdout=subprocess.DEVNULL
        ) as run:
            wait_until(lambda target=target, run=run: read_journal_lines() >= target or run.poll() is not None)
            time.sleep(generator.random() / 100)
            run.kill()
        if read_journal_lines() and generator.random() < 0.5:
            with open("runs/detect/exp/.journal.jsonl", "a") as journal:
                journal.write('{"run": "cut sh')
    assert "Resumed" in run_detect_cli(*COMMON_FLAGS, "--resume").stdout
    assert read_output_files() == read_output_files("runs/detect/whole")


def test_resume_reprocesses_only_failed_changed_added_and_missing_inputs(run_detect_cli):
    write_inputs(6, frames=4)
    Path("in/bad.png").write_text("not yet")
    run_detect_cli(*COMMON_FLAGS, expected_status=1)
    (
        write_image("in/bad.png"),
        write_image("in/0.png", TWO_SQUARES),
        write_image("in/added.png"),
        os.remove("runs/detect/exp/2.png"),
    )
    done = run_detect_cli(*COMMON_FLAGS, "--resume", "--threads", 1)
    assert [
        line.split()[2].split("/")[-1] for line in done.stdout.splitlines() if line.startswith(("image", "video"))
    ] == ["0.png:", "2.png:", "added.png:", "bad.png:"]
    run_detect_cli(*COMMON_FLAGS, "--name", "whole")
    assert read_output_files() == read_output_files("runs/detect/whole")
    assert "Processed nothing" in run_detect_cli(*COMMON_FLAGS, "--resume").stdout


@pytest.mark.parametrize("truncated_path", ["labels/0~png.txt", "1.jpg", "clip.mp4"])
def test_resume_rewrites_zero_length_output(run_detect_cli, truncated_path):
    write_inputs(4, frames=2)
    run_detect_cli(*COMMON_FLAGS)
    complete = read_output_files()
    assert complete[truncated_path]
    Path("runs/detect/exp", truncated_path).write_bytes(b"")
    assert "Resumed: 4 inputs" in run_detect_cli(*COMMON_FLAGS, "--resume").stdout
    assert read_output_files() == complete


def test_resume_accepts_intentionally_empty_label_files(run_detect_cli):
    write_inputs(4, frames=2)
    run_detect_cli("--source", "in", "--save-empty")
    assert read_output_files()["labels/0.txt"] == b""
    assert "Processed nothing" in run_detect_cli("--source", "in", "--save-empty", "--resume").stdout


def test_resume_error_names_changed_weights_or_options(run_detect_cli):
    write_inputs(2, frames=2)
    run_detect_cli(*COMMON_FLAGS)
    before, other = (
        read_output_files(),
        checkpoints.save_checkpoint({"model": checkpoints.build_square_detector(bias=-13)}, "other.pt"),
    )
    for change, message in (
        (["--conf", 0.5], "--conf-thres was 0.25 and is now 0.5"),
        (["--agnostic-nms"], "--agnostic-nms was not given and is now given"),
        (["--weights", other], "other weights"),
        (["--source", "in/0.png"], "--source was"),
    ):
        assert message in run_detect_cli(*COMMON_FLAGS, "--resume", *change, expected_status=2).stderr
    assert read_output_files() == before


def test_newer_journal_format_is_rejected_and_unmodified(run_detect_cli):
    run_detect_cli("--source", write_image("a.png"))
    Path("runs/detect/exp/.journal.jsonl").write_text(json.dumps({"run": "x", "format": 2}) + "\n")
    assert "a later lookonce" in run_detect_cli("--source", "a.png", "--resume", expected_status=2).stderr


def test_format_1_directory_keeps_results(run_detect_cli):
    """tests/formats/1 is what the first release wrote. It must stay readable as it is."""
    shutil.copytree(ROOT / "tests/formats/1", "runs/detect/exp")
    before = read_output_files()
    for _ in range(2):  # the second run rebuilds the tables from the journal
        run_detect_cli(
            "--source", write_image("a.png"), "--save-txt", "--save-csv", "--save-json", "--save-coco", "--exist-ok"
        )
    after = read_output_files()
    assert after["labels/a.txt"] == before["labels/a.txt"] and "labels/a~2.txt" in after
    assert all(after[name].startswith(before[name]) for name in ("predictions.csv", "detections.jsonl"))
    assert len(read_records()) == 4 and len(json.loads(after["coco.json"])) == 5
