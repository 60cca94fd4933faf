"""Dynamic inputs from a watched directory or standard input, and `--json` output to a pipe."""

import json
import os
import shutil
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest

from detect import run
from tests.cameras import make_mjpeg_handler
from tests.helpers import (
    ONE_SQUARE,
    TWO_SQUARES,
    assert_usage_error,
    build_command,
    read_output_files,
    read_records,
    run_cli,
    start_process,
    wait_until,
    write_image,
    write_video,
)
from utils.cli import job
from utils.core.version import VERSION
from utils.sources import incoming

PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}


def list_processed_names(directory="runs/detect/exp"):
    """Return the file name of each record in detections.jsonl."""
    return (
        [Path(record["source"]).name for record in read_records(directory)]
        if Path(directory, "detections.jsonl").exists()
        else []
    )


@pytest.fixture
def start_watch(square_weights, monkeypatch):
    """Return a context manager that runs `--watch` on `in` in a thread, with shorter intervals."""
    for name, seconds in {"WATCH_POLL": 0.02, "STABLE": 0.05}.items():
        monkeypatch.setattr(incoming, f"{name}_SECONDS", seconds)
    Path("in").mkdir()
    readers, reader = [], job.FrameReader
    monkeypatch.setattr(job, "FrameReader", lambda *arguments: readers.append(reader(*arguments)) or readers[-1])

    @contextmanager
    def start(**options):
        summaries, count = [], len(readers)
        options |= {"imgsz": 128, "device": "cpu", "watch": True, "save_json": True}
        thread = threading.Thread(target=lambda: summaries.append(run(square_weights, "in", **options)))
        thread.start()
        wait_until(lambda: len(readers) > count)
        try:
            yield summaries
        finally:
            readers[-1].stop()
            thread.join()
        assert summaries

    return start


@pytest.mark.posix
def test_watch_processes_each_file_once_across_restarts(model_arguments):
    run_cli(*model_arguments, "--source", write_image("other.png"))
    write_image("in/a.png")
    arguments = build_command(*model_arguments, "--source", "in", "--watch", "--save-json", "--save-txt")
    with start_process(arguments):
        wait_until(lambda: list_processed_names("runs/detect/exp2") == ["a.png"])
        write_image("in/a.jpg", TWO_SQUARES)
        wait_until(lambda: len(list_processed_names("runs/detect/exp2")) == 2)
    Path("runs/detect/exp2/a.png").unlink()  # consumed by a downstream program
    write_image("in/c.png")
    with start_process(arguments) as process:
        wait_until(lambda: len(list_processed_names("runs/detect/exp2")) >= 3)
        process.terminate()
        assert process.wait(30) == 0
    assert (
        list_processed_names("runs/detect/exp2") == ["a.png", "a.jpg", "c.png"]
        and not Path("runs/detect/exp3").exists()
    )
    assert set(os.listdir("runs/detect/exp2/labels")) == {"a.txt", "a~jpg.txt", "c.txt"}
    assert (
        "--conf-thres was 0.25"
        in run_cli(*model_arguments, "--source", "in", "--watch", "--conf-thres", 0.5, expected_status=2).stderr
    )


@pytest.mark.parametrize("padded", [False, True])
def test_watch_waits_for_partially_written_files(start_watch, padded, monkeypatch):
    monkeypatch.setattr(incoming, "UNVERIFIED_STABLE_SECONDS", 600)
    noisy = ONE_SQUARE + np.random.default_rng(0).integers(0, 2, ONE_SQUARE.shape, np.uint8) * (ONE_SQUARE == 110)
    files = [write_image(f"a{suffix}", noisy) for suffix in (".jpg", ".png", ".webp")]
    files += [write_video("b.mp4", [noisy] * 30), write_video("c.mp4", [noisy] * 30, movflags="faststart")]
    with start_watch() as summaries:
        for path in files:
            data = path.read_bytes()
            Path("in", path.name).write_bytes(data[: len(data) * 2 // 3].ljust(len(data) if padded else 0, b"\0"))
        time.sleep(0.2)
        write_image("in/whole.png")
        wait_until(list_processed_names)
        time.sleep(0.4)
        assert list_processed_names() == ["whole.png"]
        for path in files:
            shutil.copy(path, "in")
        wait_until(lambda: len(list_processed_names()) == 64)
    assert summaries[0].frames == 64 and not summaries[0].failed


def test_watch_handles_modified_corrupt_and_nested_files_and_unmounts(start_watch, monkeypatch):
    monkeypatch.setattr(incoming, "CORRUPT_STABLE_SECONDS", 0.2)
    with start_watch(recursive=True, save_coco=True, project="in/results") as summaries:
        run_directory = "in/results/exp"
        write_image("in/day/a.png"), Path("in/b.jpg").write_text("not yet")
        wait_until(lambda: len(list_processed_names(run_directory)) == 2)
        write_image("in/day/a.png", TWO_SQUARES), write_image("in/b.jpg")
        # Tables that are normally written at the end are refreshed too.
        wait_until(
            lambda: (
                [len(record.get("detections", ())) for record in sorted(read_records(run_directory), key=str)] == [1, 2]
            )
        )
        wait_until(lambda: len(json.loads(Path(run_directory, "coco.json").read_text())) == 3)
    assert not summaries[0].failed and {"day/a.png", "b.jpg"} <= set(read_output_files(run_directory))
    with start_watch(name="share"):
        wait_until(Path("runs/detect/share/b.jpg").exists)
        os.rename("in", "away")
        time.sleep(0.2)
        write_image("away/c.png"), os.rename("away", "in")
        wait_until(Path("runs/detect/share/c.png").exists)
    assert len(read_records("runs/detect/share")) == 2


def test_watch_rotation_drops_only_deleted_inputs(start_watch):
    run_directory, options = (
        Path("runs/detect/exp"),
        {"roll_over": 1, "save_txt": True, "save_coco": True, "nosave": True},
    )
    (
        write_image("in/gone.png"),
        write_image("in/moved.png"),
        write_image("in/stays.png"),
        write_video("in/v.mp4", [ONE_SQUARE] * 3),
    )
    with start_watch(**options):
        wait_until(lambda: len(list_processed_names()) == 6)
        for name in ("in/gone.png", "in/moved.png", run_directory / "labels/gone.txt"):
            os.unlink(name)
        time.sleep(1)
        write_image("in/moved.jpg", TWO_SQUARES)
        wait_until(lambda: list(run_directory.glob("detections_*")) and list_processed_names() == ["moved.jpg"])
    journal = (run_directory / ".journal.jsonl").read_text()
    assert journal.count('"rows"') == 1 and "gone" not in journal
    assert len((run_directory / "labels/moved.txt").read_text().splitlines()) == 1  # its name was still taken
    with start_watch(**options | {"roll_over": 600}) as summaries:
        os.rename(run_directory / "labels", "taken")
        write_image("in/z.png")
        wait_until(lambda: "z.png" in list_processed_names())
    assert list_processed_names() == ["moved.jpg", "z.png"] and summaries[0].counts == {"red": 6, "blue": 1}
    (rotated_table,), (coco,) = run_directory.glob("detections_*.jsonl"), run_directory.glob("coco_*.json")
    assert len(rotated_table.read_text().splitlines()) == len(json.loads(coco.read_text())) == 6


@pytest.mark.parametrize("save_events", [False, True])
def test_videos_deleted_by_quota_are_not_regenerated(start_watch, save_events):
    write_video("in/v.mp4", [ONE_SQUARE] * 15)
    with start_watch(save_events=save_events):
        wait_until(lambda: len(list_processed_names()) == 15)
    (video,) = Path("runs").rglob("*.mp4")
    with start_watch(save_events=save_events, max_disk="100K") as summaries:
        for name in ("y.bmp", "z.bmp"):  # 49 kB each
            write_image(f"in/{name}")
            wait_until(lambda name=name: name in list_processed_names())
    assert (
        not video.exists()
        and Path("runs/detect/exp/z.bmp").exists()
        and len(list_processed_names()) == summaries[0].frames == 17
    )


def test_invalid_watch_and_stdin_sources_are_rejected(model_arguments):
    assert "needs a directory" in assert_usage_error(*model_arguments, "--source", write_image("in/a.png"), "--watch")
    assert "its own results" in assert_usage_error(
        *model_arguments, "--source", "in", "--watch", "--project", ".", "--name", "in", "--resume"
    )
    assert "--ray cannot" in assert_usage_error(*model_arguments, "--source", "in", "--watch", "--ray")
    assert "no images or videos were listed" in assert_usage_error(*model_arguments, "--source", "-", input="\n")
    with open("in/a.png") as image_file:
        assert "one path or URL on each line" in assert_usage_error(*model_arguments, "--source", "-", stdin=image_file)


def test_each_piped_path_gets_an_immediate_json_line(model_arguments):
    write_image("a.png"), write_image("b/a.png", TWO_SQUARES)
    with start_process(
        build_command(*model_arguments, "--source", "-", "--json", "--save-json", "--save-txt"), **PIPES
    ) as process:

        def send_line(line):
            process.stdin.write(line)
            process.stdin.flush()
            return json.loads(process.stdout.readline())

        assert send_line("\ufeffa.png\r\n")["counts"] == {"red": 1}
        assert len(send_line('"b/a.png"\n')["detections"]) == 2
        assert "No such file" in send_line("missing.jpg\n")["error"]
        assert "error" in send_line("0\n")
        write_image("a.png", TWO_SQUARES)
        assert len(send_line("a.png\n")["detections"]) == 2
        assert process.communicate("b/a.png\nb/a.png")[0].count("\n") == 2 and process.returncode == 1
    assert [len(record.get("detections", ())) for record in read_records()] == [2, 2, 0, 0]
    assert set(read_output_files()) == {
        "a.png",
        "a~2.png",
        "labels/a.txt",
        "labels/a~2.txt",
        "detections.jsonl",
        "run.json",
    }


def test_piped_paths_resume_and_are_never_overwritten(run_detect_cli):
    original = write_image("here/a.png").read_bytes()
    flags = "--source", "-", "--project", ".", "--name", "here", "--resume", "--save-json"
    run_detect_cli(*flags, input="here/a.png\n")
    assert (
        "Resumed: 1 input"
        in run_detect_cli(*flags, input=f"here/a.png\n{write_video('v.mp4', [ONE_SQUARE] * 2)}\n").stdout
    )
    assert list_processed_names("here") == ["a.png", "v.mp4", "v.mp4"] and Path("here/a.png").read_bytes() == original


def test_stdout_contains_only_json(run_detect_cli):
    write_image("in/a.png"), write_video("in/v.mp4", [TWO_SQUARES] * 3)
    process = run_detect_cli("--source", "in", "--json", "--save-json")
    assert process.stdout == Path("runs/detect/exp/detections.jsonl").read_text() and "image 1/2" in process.stderr
    Path("in/bad.jpg").write_text("?")
    quiet = run_detect_cli("--source", "in", "--quiet", expected_status=1)
    assert quiet.stdout == "" and quiet.stderr.startswith("error: ") and quiet.stderr.count("\n") == 1
    assert run_cli("--version").stdout == f"lookonce {VERSION}\n"


def test_a_camera_stops_when_its_json_is_no_longer_read(model_arguments, start_http_server):
    with start_process(
        build_command(*model_arguments, "--source", start_http_server(make_mjpeg_handler()), "--json"), **PIPES
    ) as process:
        assert json.loads(process.stdout.readline())["time_of_day"]
        process.stdout.close()
        assert process.wait(30) == 0


@pytest.mark.posix
def test_a_terminal_gets_no_line_for_each_frame(model_arguments):
    import pty

    write_image("in/a.png"), write_video("in/v.mp4", [ONE_SQUARE] * 5)
    master_fd, slave_fd = pty.openpty()
    output = b""
    with start_process(
        build_command(*model_arguments, "--source", "in"),
        stdout=slave_fd,
        stderr=slave_fd,
        env=os.environ | {"COLUMNS": "90"},
    ):
        os.close(slave_fd)
        with suppress(OSError):
            while data := os.read(master_fd, 4096):
                output += data
    assert b"image 1/2" in output and b"video 2/2" not in output and b"Found 6 red" in output


@pytest.mark.parametrize("replace_atomically", [False, True])
def test_watch_processes_a_continuously_replaced_image(start_watch, monkeypatch, replace_atomically):
    monkeypatch.setattr(incoming, "STABLE_SECONDS", 1)
    versions = [write_image("one.jpg").read_bytes(), write_image("two.jpg", TWO_SQUARES).read_bytes()]
    with start_watch() as summaries:

        def write_next_version():
            versions.reverse()
            Path("in/.next" if replace_atomically else "in/a.jpg").write_bytes(versions[0])
            if replace_atomically:
                os.replace("in/.next", "in/a.jpg")
            return list_processed_names()

        wait_until(write_next_version, 60)
        write_image("in/a.jpg", np.zeros_like(ONE_SQUARE))
        wait_until(lambda: [record["counts"] for record in read_records()] == [{}])
    assert summaries[0].frames >= 2 and not summaries[0].failed


def test_invalid_piped_line_does_not_affect_others(run_detect_cli):
    write_image("a.png"), write_image("b.png")
    bad_lines = ["x\x01y.png", "x\0y.png", "x" * 200_000, "y" * 9000, "z/" * 9000 + "*", "[" * 9000]
    flags = "--source", "-", "--json", "--save-txt", "--save-table", "--save-sorted", "--save-report"
    process = run_detect_cli(*flags, input="\n".join(["a.png", *bad_lines, "b.png"]), expected_status=1)
    results = list(map(json.loads, process.stdout.splitlines()))
    assert ["error" in result for result in results] == [False, *[True] * len(bad_lines), False]
    assert "NUL" in results[2]["error"] and "65,536 characters" in results[3]["error"]


def test_piped_lines_may_be_utf16(run_detect_cli):
    write_image("é.png")
    Path("list.txt").write_text("é.png\r\n", "utf-16")
    with open("list.txt") as file:
        assert json.loads(run_detect_cli("--source", "-", "--json", stdin=file).stdout)["counts"] == {"red": 1}


@pytest.mark.parametrize("first_flags", [["--json"], []])
@pytest.mark.parametrize("flags", [["--nosave"], ["--save-json"]])
def test_resume_prints_a_json_line_for_every_input(run_detect_cli, first_flags, flags):
    (
        write_image("in/a.png"),
        write_image("in/b.png"),
        write_image("in/c.png", TWO_SQUARES),
        write_video("in/v.mp4", [ONE_SQUARE] * 3),
    )
    flags = "--source", "in", *flags
    expected = run_detect_cli(*flags, "--json", "--name", "reference").stdout
    run_detect_cli(*flags, *first_flags, "--max-frames", 4)
    write_image("in/b.png")
    assert run_detect_cli(*flags, "--json", "--resume").stdout == expected and expected.count("\n") == 6
    process = run_detect_cli(*flags, "--json", "--resume")
    assert process.stdout == expected and "Resumed: 4 inputs" in process.stderr


def test_resume_answers_piped_paths_in_order(run_detect_cli):
    write_image("a.png"), write_image("b.png"), write_image("c.png")
    flags = "--source", "-", "--json", "--nosave", "--resume"
    run_detect_cli(*flags, input="a.png\nc.png\n")
    lines = run_detect_cli(*flags, input="a.png\nb.png\nc.png\nb.png\n").stdout.splitlines()
    assert [Path(json.loads(line)["source"]).stem for line in lines] == list("abcb")


@pytest.mark.posix
def test_watch_repeats_a_file_whose_json_line_was_not_written(model_arguments):
    write_image("in/a.png")
    arguments = build_command(*model_arguments, "--source", "in", "--watch", "--json", "--nosave")
    with start_process(arguments, **PIPES) as process:
        process.stdout.close()
        process.wait(60)
    with start_process([*arguments, "--duration", "60"], **PIPES) as process:
        assert json.loads(process.stdout.readline())["counts"] == {"red": 1}


def test_summary_reports_an_early_stop(run_detect_cli):
    flags = "--source", write_video("v.mp4", [ONE_SQUARE] * 5), "--nosave", "--max-frames"
    output = run_detect_cli(*flags, 2).stdout
    assert "Stopped early: 1 of 1 input not finished" in output and "v.mp4: stopped after frame 2 of 5" in output
    assert "Stopped" not in run_detect_cli(*flags, 5).stdout
