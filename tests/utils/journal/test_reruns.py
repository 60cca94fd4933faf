"""A rerun removes no complete result until its replacement is complete."""

import hashlib
import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from tests.helpers import (
    ONE_SQUARE,
    ROOT,
    TWO_SQUARES,
    build_command,
    read_output_files,
    read_records,
    read_video,
    wait_until,
    write_image,
    write_video,
)

SAVE_FLAGS = ["--save-txt", "--save-csv", "--save-crop", "--save-json", "--save-coco", "--save-table"]
RUN = Path("runs/detect/exp")


def read_results(directory=RUN):
    return {name: data for name, data in read_output_files(directory).items() if name != "run.json"}


@pytest.mark.slow
@pytest.mark.parametrize("rerun_result", ["--resume", "--exist-ok"])
@pytest.mark.parametrize("corrupt", [os.remove, lambda path: os.truncate(path, os.path.getsize(path) * 17 // 20)])
def test_unreadable_inputs_keep_previous_results(run_detect_cli, rerun_result, corrupt):
    inputs = [
        write_image("in/a.jpg", TWO_SQUARES),
        write_image("in/b.png"),
        write_video("in/v.mkv", [ONE_SQUARE, TWO_SQUARES] * 120, g="1"),
    ]
    Path("list.txt").write_text("\n".join(map(str, inputs)))
    run_detect_cli("--source", "list.txt", *SAVE_FLAGS)
    before = read_results()
    shutil.copytree("in", "away")
    for path in inputs:
        corrupt(path)
    assert (
        "Kept the earlier results of 3 inputs"
        in run_detect_cli("--source", "list.txt", *SAVE_FLAGS, rerun_result, expected_status=1).stdout
    )
    assert read_results() == before
    shutil.copytree("away", "in", dirs_exist_ok=True)
    assert "Processed nothing" in run_detect_cli("--source", "list.txt", *SAVE_FLAGS, "--resume").stdout
    assert read_results() == before


def test_stopped_rerun_keeps_video_and_complete_rerun_replaces_it(run_detect_cli):
    write_video("v.mp4", [TWO_SQUARES] * 20)
    run_detect_cli("--source", "v.mp4", *SAVE_FLAGS)
    before, other = read_results(), ["--source", "v.mp4", *SAVE_FLAGS, "--classes", "red"]
    run_detect_cli(*other, "--exist-ok", "--max-frames", 5)
    assert read_results() == before
    run_detect_cli(*other, "--resume")
    run_detect_cli(*other, "--name", "whole")
    assert read_results() == read_results("runs/detect/whole") != before


@pytest.mark.slow
def test_killed_rerun_keeps_complete_video(run_detect_cli, model_arguments):
    write_video("v.mp4", [TWO_SQUARES] * 600)
    run_detect_cli("--source", "v.mp4", *SAVE_FLAGS)
    before = read_results()
    rerun = build_command(*model_arguments, "--source", "v.mp4", *SAVE_FLAGS, "--classes", "red", "--exist-ok")
    with subprocess.Popen(rerun, stdout=subprocess.PIPE) as run:
        run.stdout.readline(), run.stdout.readline()
        run.kill()
    assert {name: data for name, data in read_results().items() if ".lookonce-" not in name} == before
    run_detect_cli("--source", "v.mp4", *SAVE_FLAGS, "--exist-ok", "--max-frames", 1)
    assert read_results() == before


def test_stopped_run_replaces_attempt_with_no_more_progress(run_detect_cli):
    write_video("v.mp4", [TWO_SQUARES] * 20)
    for frames, classes, expected in ((6, "red", (6, "red")), (6, "blue", (6, "blue")), (3, "red", (6, "blue"))):
        run_detect_cli("--source", "v.mp4", *SAVE_FLAGS, "--exist-ok", "--max-frames", frames, "--classes", classes)
        assert (len(read_video(RUN / "v.mp4")[0]), *read_records()[0]["counts"]) == expected
        assert [path.parent.name for path in RUN.glob("crops/*/*")] == [expected[1]] * len(read_records())


def test_stopped_rerun_adds_new_output_types(run_detect_cli):
    write_video("v.mp4", [ONE_SQUARE] * 9)
    run_detect_cli("--source", "v.mp4", "--save-txt", "--nosave")
    run_detect_cli("--source", "v.mp4", "--save-txt", "--exist-ok", "--max-frames", 4)
    assert len(list(RUN.glob("labels/*"))) == 9 and len(read_video(RUN / "v.mp4")[0]) == 4


def test_yolov5_outputs_survive_stopped_or_failed_run(run_detect_cli):
    RUN.mkdir(parents=True)
    (RUN / "v.mp4").write_text("finished")
    (RUN / "predictions.csv").write_bytes(b"Image Name,Prediction,Confidence\r\na.png,cat,0.50\r\nv.mp4,dog,0.60\r\n")
    before = read_results()
    write_image("in/a.png").write_text("spoilt"), write_video("in/v.mp4", [ONE_SQUARE] * 9)
    for _ in range(2):
        run_detect_cli("--source", "in", "--save-csv", "--exist-ok", "--max-frames", 4, expected_status=1)
        assert read_results() == before


@pytest.mark.slow
@pytest.mark.parametrize("second", [["--source", "v.mp4", "--resume", "--max-frames", 1], ["--exist-ok", "--ray"]])
@pytest.mark.posix
def test_active_run_partial_files_are_not_removed(run_detect_cli, model_arguments, second):
    write_video("v.mp4", [ONE_SQUARE] * 600)
    with subprocess.Popen(build_command(*model_arguments, "--source", "v.mp4"), stdout=subprocess.DEVNULL) as first:
        journal = RUN / ".journal.jsonl"
        wait_until(lambda: journal.exists() and b"naming" in journal.read_bytes() and list(RUN.glob("*.part")))
        first.send_signal(signal.SIGSTOP)
        try:
            assert not (RUN / "v.mp4").exists()
            run_detect_cli("--source", write_image("a.png"), *second)
        finally:
            first.send_signal(signal.SIGCONT)
    assert first.returncode == 0 and len(read_video(RUN / "v.mp4")[0]) == 600
    assert not list(RUN.glob(".lookonce-*"))


def test_class_names_are_compared_by_content(run_detect_cli):
    write_video("v.mp4", [ONE_SQUARE] * 9)
    Path("names.yaml").write_text("names: [a, b, c]")
    run_detect_cli("--source", "v.mp4", "--data", "names.yaml", "--max-frames", 6)
    Path("moved.yaml").write_text("names: [a, b, c]  # the same")
    Path("names.yaml").write_text("names: [x, b, c]")
    assert (
        "--data has changed"
        in run_detect_cli("--source", "v.mp4", "--data", "names.yaml", "--resume", expected_status=2).stderr
    )
    run_detect_cli("--source", "v.mp4", "--data", "moved.yaml", "--resume")


def test_partial_run_from_0_2_0_resumes_without_reprocessing(run_detect_cli, square_weights):
    """tests/formats/1-stopped was written from these inputs with --max-frames 4."""
    shutil.copytree(ROOT / "tests/formats/1-stopped", RUN)
    write_image("in/a.png", TWO_SQUARES), write_image("in/b.png"), write_video("in/v.mp4", [ONE_SQUARE] * 4)
    journal = RUN / ".journal.jsonl"
    lines = [json.loads(line) for line in journal.read_text().replace("/photos", os.getcwd()).splitlines()]
    # Only the machine-specific paths and signatures are updated.
    lines[0]["settings"]["weights"] = [hashlib.sha256(square_weights.read_bytes()).hexdigest()]
    for line in lines:
        if "stamp" in line:
            line["stamp"] = [(status := os.stat(line["source"])).st_size, status.st_mtime_ns]
    journal.write_text("".join(json.dumps(line) + "\n" for line in lines))
    flags, before = (
        ["--source", "in", "--save-txt", "--save-csv", "--save-json", "--nosave", "--resume"],
        read_results(),
    )

    assert "--bands was not given" in run_detect_cli(*flags, "--bands", 1, expected_status=2).stderr
    done = run_detect_cli(*flags).stdout
    assert "Resumed: 2 inputs" in done and "Processed 4 frames in" in done
    assert [(Path(record["source"]).name, record["frame"]) for record in read_records()] == [
        ("a.png", None), ("b.png", None), *(("v.mp4", n) for n in range(4)),
    ]  # fmt: skip
    assert all(read_results()[name].startswith(data) for name, data in before.items() if name != "detections.jsonl")


def test_numerically_equal_stems_get_distinct_image_ids(run_detect_cli):
    def read_image_ids():
        return [result["image_id"] for result in json.loads(read_output_files()["coco.json"])]

    for name in ("0012", "007", "07", "7"):
        write_image(f"in/{name}.png")
    run_detect_cli("--source", "in", "--save-coco", "--max-frames", 2)
    run_detect_cli("--source", "in", "--save-coco", "--resume")
    assert read_image_ids() == [12, "007", "07", 7]


@pytest.mark.slow
def test_failed_attempt_replaces_only_attempt_with_no_more_progress(run_detect_cli):
    video = write_video("v.mkv", [ONE_SQUARE, TWO_SQUARES] * 120, g="1")
    complete = Path(video).read_bytes()
    counts = []
    for percent in (60, 30, 80):
        Path(video).write_bytes(complete[: len(complete) * percent // 100])
        run_detect_cli("--source", video, *SAVE_FLAGS, "--resume", expected_status=1)
        counts.append(len(read_records()))
        assert len(list(RUN.glob("labels/*"))) == len(read_video(RUN / "v.mp4")[0]) == counts[-1]
    assert 0 < counts[0] == counts[1] < counts[2]


def test_rerun_replaces_unjournaled_files_of_killed_run(run_detect_cli):
    write_image("in/v-3.png", TWO_SQUARES), write_video("in/v.mp4", [ONE_SQUARE] * 4 + [TWO_SQUARES] * 8)
    run_detect_cli("--source", "in", *SAVE_FLAGS)
    journal = RUN / ".journal.jsonl"
    journal.write_text("".join(journal.read_text().splitlines(keepends=True)[:-7]))
    stale_names = {name for name in read_results() if "v-3" in name and "blue" in name}
    run_detect_cli("--source", "in/v.mp4", *SAVE_FLAGS, "--exist-ok", "--classes", "green")
    assert stale_names and {name for name in read_results() if name.startswith("crops/blue")} == stale_names
    assert [path.name for path in RUN.glob("labels/*")] == ["v-3.txt"]


def test_deleted_results_do_not_block_new_results(run_detect_cli):
    write_video("v.mp4", [ONE_SQUARE] * 9)
    run_detect_cli("--source", "v.mp4", "--save-txt")
    shutil.rmtree(RUN / "labels"), os.remove(RUN / "v.mp4")
    assert "Kept" not in run_detect_cli("--source", "v.mp4", "--save-txt", "--exist-ok", "--max-frames", 5).stdout
    assert len(list(RUN.glob("labels/*"))) == len(read_video(RUN / "v.mp4")[0]) == 5


def test_unjournaled_tables_are_renamed(run_detect_cli):
    write_video("v.mp4", [ONE_SQUARE] * 9)
    run_detect_cli("--source", "v.mp4", *SAVE_FLAGS)
    before = read_results()
    os.remove(RUN / ".journal.jsonl")
    assert "is now coco~" in run_detect_cli("--source", "v.mp4", *SAVE_FLAGS, "--resume", "--max-frames", 1).stderr
    assert {before[name] for name in ("coco.json", "detections.jsonl", "detections.csv")} <= set(
        read_results().values()
    )


def test_run_can_be_resumed_after_one_of_another_source(run_detect_cli):
    write_image("in/a.png"), write_image("in/b.png"), write_image("c.png")
    run_detect_cli("--source", "in", "--save-json", "--max-frames", 1)
    run_detect_cli("--source", "c.png", "--save-json", "--exist-ok", "--conf-thres", 0.3)
    assert "Resumed: 1 input" in run_detect_cli("--source", "in", "--save-json", "--resume").stdout
    assert sorted(Path(record["source"]).name for record in read_records()) == ["a.png", "b.png", "c.png"]
