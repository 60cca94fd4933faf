"""Long live runs: timestamps, rotation, and the disk quota."""

import json
import os
import shutil
import time
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import pytest

from detect import UsageError, run
from tests.cameras import make_mjpeg_handler
from tests.helpers import (
    ONE_SQUARE,
    ROOT,
    assert_usage_error,
    build_command,
    list_recordings,
    mark_slow,
    read_records,
    read_video,
    start_process,
    wait_until,
    write_image,
)
from utils.config.converters import parse_byte_count

RUN = Path("runs/detect/exp")
TIME_TOLERANCE_SECONDS = 2e-5  # one tick of a recording's 90 kHz clock


@pytest.fixture
def watch(square_weights, start_http_server):
    url = start_http_server(make_mjpeg_handler()) + "/gate"
    return lambda **options: run(square_weights, url, imgsz=128, device="cpu", exist_ok=True, **options)


def read_all_lines():
    tables = [*sorted(RUN.glob("detections_*.jsonl")), *RUN.glob("detections.jsonl")]
    return [json.loads(line) for table in tables for line in table.read_text().splitlines()]


def test_records_and_names_have_local_time_with_its_offset(run_detect_cli, start_http_server):
    flags = "--max-frames", 2, "--save-json", "--save-crop", "--save-csv"
    run_detect_cli(
        "--source", start_http_server(make_mjpeg_handler()) + "/gate", *flags, env=os.environ | {"TZ": "XYZ+3:30"}
    )
    first, second = (datetime.fromisoformat(record["time_of_day"]) for record in read_records())
    assert first.utcoffset() == -timedelta(hours=3.5) and first < second
    assert time.time() - 300 < first.timestamp() < time.time()
    (recording,) = list_recordings("gate")
    named = datetime.fromisoformat(recording.stem.removeprefix("gate_"))
    assert named == first and named.utcoffset() == first.utcoffset()
    assert read_records()[0]["detections"][0]["crop"] == f"crops/red/{recording.stem}.jpg"
    assert recording.name in (RUN / "predictions.csv").read_text()


@pytest.mark.parametrize("with_image", [mark_slow(False), True])
def test_rotation_keeps_all_frames_and_rows(watch, square_weights, with_image):
    outputs = {"save_json": True, "save_coco": True, "save_csv": True}
    if with_image:
        run(square_weights, write_image("a.png"), imgsz=128, device="cpu", **outputs)
    summary = watch(duration=3.6, roll_over=1, **outputs)
    videos = [read_video(path) for path in list_recordings("gate")]
    assert len(videos) >= 3 and sum(len(frames) for frames, _, _ in videos) == summary.frames
    captured = [record["time"] for record in read_all_lines() if record["frame"] is not None]
    for _, times, _ in videos:
        frame_offsets, captured = np.split(np.subtract(captured, captured[0]), [len(times)])
        assert times[0] == 0 and times == pytest.approx(frame_offsets, abs=TIME_TOLERANCE_SECONDS)
        # A frame from just before the second may be rounded onto it.
        assert times[-1] <= 1 and (captured > 1 - TIME_TOLERANCE_SECONDS).all()
    frames = [record["frame"] for record in read_all_lines() if record["frame"] is not None]
    assert frames == sorted(set(frames)) and len(frames) == summary.frames
    assert len(list(RUN.glob("detections_*.jsonl"))) >= 2
    assert sum(len(json.loads(path.read_text())) for path in RUN.glob("coco*.json")) == summary.frames + with_image
    tables = [path.read_text().splitlines() for path in RUN.glob("predictions*.csv")]
    assert {table[0] for table in tables} == {"Image Name,Prediction,Confidence"}
    assert sum(len(table) - 1 for table in tables) == summary.frames + with_image
    assert sum(len(path.read_text().splitlines()) for path in RUN.glob(".journal*.jsonl")) < 45
    assert [record["frame"] for record in read_records()].count(None) == with_image


@pytest.mark.slow
def test_killed_run_rows_are_rotated_by_next_run(model_arguments, start_http_server, watch):
    with start_process(
        build_command(*model_arguments, "--source", start_http_server(make_mjpeg_handler()) + "/gate", "--save-json")
    ):
        wait_until(lambda: (RUN / "detections.jsonl").exists() and len(read_records()) > 35)
    before = len(read_records())
    with open(RUN / "detections.jsonl", "a") as table:
        table.write('{"cut sh')
    watch(max_frames=2, save_json=True)
    assert len(read_records()) >= before + 2
    lines = read_all_lines()
    watch(max_frames=3, save_json=True, roll_over=1)
    assert read_all_lines()[:-3] == lines and len(read_records()) == 3 and len(list_recordings("gate")) == 3


@pytest.mark.slow
@pytest.mark.posix
def test_concurrent_runs_rotate_in_one_directory(model_arguments, start_http_server, watch):
    flags = "--save-json", "--exist-ok", "--roll-over", 1
    with start_process(
        build_command(*model_arguments, "--source", start_http_server(make_mjpeg_handler()) + "/gate", *flags)
    ) as other:
        wait_until((RUN / "detections.jsonl").exists)
        actual = watch(duration=2.5, roll_over=1, save_json=True)
        other.terminate()
        assert other.wait(30) == 0
    expected = json.loads((RUN / "run.json").read_text())["totals"]["frames"]
    assert len({json.dumps(line) for line in read_all_lines()}) == len(read_all_lines()) == actual.frames + expected
    assert list_recordings("gate") and list_recordings("gate~2")


def test_live_journal_format_1_is_read(watch):
    shutil.copytree(ROOT / "tests/formats/live-1", RUN)
    stored = read_records()
    (RUN / "detections.jsonl").unlink()
    watch(max_frames=1, save_json=True, roll_over=1)
    assert len(stored) == 2 and read_all_lines()[:2] == stored and len(read_all_lines()) == 3
    (RUN / ".journal-later.jsonl").write_text('{"format": 2}\n')
    with pytest.raises(UsageError, match="a later lookonce"):
        watch(max_frames=1)


def test_quota_evicts_only_oldest_finished_recordings(square_weights, start_http_server, watch):
    watch(max_frames=3)
    (oldest,) = list_recordings("gate")
    kept = [shutil.copy(oldest, RUN / f"keep_{oldest.name}"), write_image(RUN / "mine.png"), RUN / "link.mp4"]
    Path("elsewhere").mkdir()
    kept[-1].symlink_to(Path(shutil.copy(oldest, "elsewhere")).absolute())
    (RUN / "folder").symlink_to(Path("elsewhere").absolute())
    noise = np.random.default_rng(0).integers(0, 255, ONE_SQUARE.shape, np.uint8)
    url = start_http_server(make_mjpeg_handler(image=noise)) + "/yard"
    summary = run(
        square_weights, url, imgsz=128, device="cpu", exist_ok=True, duration=3, max_disk="100K", save_json=True
    )
    assert not oldest.exists() and all(path.exists() for path in kept) and summary.frames > 10
    assert sum(path.lstat().st_size for path in RUN.iterdir()) <= 100_000
    left = [datetime.fromisoformat(path.stem.removeprefix("yard_")) for path in list_recordings("yard")]
    times = [datetime.fromisoformat(record["time_of_day"]) for record in read_all_lines()]
    assert left[-1] in times and 0 < sum(len(read_video(path)[0]) for path in list_recordings("yard")) < summary.frames


@pytest.mark.slow
def test_quota_keeps_open_recording_of_concurrent_run(model_arguments, start_http_server, square_weights):
    with start_process(
        build_command(*model_arguments, "--source", start_http_server(make_mjpeg_handler()) + "/door", "--exist-ok")
    ):
        wait_until(lambda: list_recordings("door") and list_recordings("door")[0].stat().st_size > 1000)
        noise = np.random.default_rng(0).integers(0, 255, ONE_SQUARE.shape, np.uint8)
        run(
            square_weights,
            start_http_server(make_mjpeg_handler(image=noise)) + "/gate",
            imgsz=128,
            device="cpu",
            exist_ok=True,
            max_frames=60,
            max_disk="0.1 MB",
        )
        assert list_recordings("door") and sum(len(read_video(path)[0]) for path in list_recordings("gate")) < 60


def test_max_disk_size_parsing(model_arguments):
    assert list(map(parse_byte_count, ["1.5G", "500mb", "2 GiB", 123_456])) == [1.5e9, 5e8, 2 << 30, 123_456]
    for size in ("20", "-1G", "1,5G", "G", "1e99"):
        with pytest.raises(ValueError, match="such as 500M"):
            parse_byte_count(size)
    assert "not live" in assert_usage_error(*model_arguments, "--source", write_image("a.png"), "--max-disk", "1G")
