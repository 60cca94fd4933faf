"""Tracked objects: IDs, crossings, dwell times, tracks.csv and summaries."""

import csv
import json
import signal
from collections import Counter
from datetime import datetime
from fractions import Fraction
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import pytest

from benchmarks.tracking import evaluate_tracking
from detect import Detector, run
from tests.cameras import make_mjpeg_handler
from tests.helpers import (
    BLUE,
    RED,
    TWO_SQUARES,
    build_command,
    make_scene,
    read_records,
    start_process,
    wait_until,
    write_image,
    write_video,
)
from utils.analytics.regions import filter_by_regions
from utils.analytics.tracking import MultiSourceTracker
from utils.config.options import Options
from utils.postprocess.detections import Detections
from utils.sources.frame import Frame, InputItem, VideoStreamInfo

LINE = "gate=0.5,0,0.5,1"


@pytest.fixture
def track(square_weights, caplog):
    caplog.set_level("INFO", "lookonce")
    return partial(run, square_weights, imgsz=128, device="cpu", track=True, nosave=True)


def read_track_rows(directory="runs/detect/exp"):
    with open(Path(directory, "tracks.csv"), newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def track_frames(frames, rate=30, trackers=None, **options):
    """Track `frames`, each a list of (x, y, confidence, class) of 40-pixel boxes. Return the IDs, objects and
    crossings.
    """
    trackers, item = trackers or MultiSourceTracker(Options(track=True, **options)), InputItem("clip", "video")
    ids, objects = [], []
    for index, boxes in enumerate(frames):
        table = np.array(boxes, np.float32).reshape(-1, 4)
        xyxy = np.hstack([table[:, :2] - 20, table[:, :2] + 20]).clip(0, [1000, 600] * 2).astype(np.float32)
        detections = Detections(xyxy, table[:, 2], table[:, 3].astype(np.int64), ["car", "truck"])
        frame = Frame(
            item,
            None,
            is_last=index == len(frames) - 1,
            index=index,
            time=index / rate,
            stream_info=VideoStreamInfo(Fraction(rate)),
        )
        is_reported = detections.confidence > 0.25
        if regions := Options(**options).roi:
            is_reported &= np.array(
                [len(filter_by_regions(detections[index], regions, (600, 1000))) for index in range(len(detections))],
                bool,
            )
        tracked = trackers.update(frame, detections[is_reported], detections[~is_reported], (600, 1000))
        ids.append(tracked.detections.track_id.tolist())
        objects += tracked.ended_objects
    return ids, objects, tracked.crossings


def make_path_frames(positions, confidence=0.9):
    return [[] if x is None else [(x, 300, confidence, 0)] for x in positions]


@pytest.mark.parametrize(
    ("positions", "expected"),
    [
        ([*range(400, 600, 8), *range(600, 400, -8)] * 2, {"right": 2, "left": 2}),
        (range(498, 600, 4), {"right": 1}),  # first seen just before the line
        (range(502, 600, 4), {}),
        ([None, 485, 500, 515, None, None], {}),  # a spurious track
        ([485, 500, 515, None, None], {}),
        ([None, 485, 495, 505, 515, None], {"right": 1}),
        ([*range(400, 500, 4), *[497, 503] * 30, *range(500, 400, -4)], {}),
        ([*[490] * 20, 512, *[490] * 20], {}),  # one outlier box
        ([*range(380, 498, 13), *range(497, 380, -13)], {}),  # a sharp turn just before it
        ([*range(300, 440, 4), *[None] * 30, *range(560, 700, 4)], {"right": 1}),  # occluded while it crosses
    ],
)
def test_only_crossings_past_hysteresis_by_counted_tracks_count(positions, expected):
    _, objects, crossings = track_frames(make_path_frames(positions), count_line=LINE)
    assert crossings == {"gate": {direction: {"car": count} for direction, count in expected.items()}}
    assert len(objects) == (sum(x is not None for x in positions) > 3)


@pytest.mark.parametrize("confidence", [0.3, 0.5, 0.9])
@pytest.mark.parametrize(("rate", "step"), [(30, 2), (30, 60), (5, 30), (1, 60), (0.1, 30)])
def test_objects_are_tracked_at_any_speed_rate_and_confidence(confidence, rate, step):
    positions = range(500 - 7 * step - step // 2, 1000, step)[:60]
    frames = [[(x, 100, confidence, 0), (1000 - x, 400, confidence, 1)] for x in positions]
    _, objects, crossings = track_frames(frames, rate, count_line=LINE)
    assert [tracked.frame_count for tracked in objects] == [len(positions)] * 2
    assert crossings == {"gate": {"right": {"car": 1}, "left": {"truck": 1}}}


@pytest.mark.parametrize("step", [1, 4, 25])
@pytest.mark.parametrize("line_x", [3, 9, 994])
def test_a_line_near_the_border_counts_objects_that_enter_and_leave(line_x, step):
    inward = list(range(5, 160, step))  # the model misses a box that is over a third outside the image
    inward = inward if line_x < 500 else [1000 - x for x in inward]
    frames = make_path_frames([None] * 3 + inward + inward[::-1] + [None] * 40)
    _, _, crossings = track_frames(frames, count_line=f"gate={line_x},0,{line_x},600")
    assert crossings == {"gate": {"left": {"car": 1}, "right": {"car": 1}}}


def test_missed_stationary_object_at_border_crosses_no_line():
    jitter = np.random.default_rng(0).uniform(-2, 2, 40)
    assert track_frames(make_path_frames([None, *(12 + jitter), *[None] * 100] * 2), count_line="gate=5,0,5,600")[
        2
    ] == {"gate": {}}


@pytest.mark.parametrize("seed", range(8))
def test_path_between_frames_intersects_thin_region(seed):
    rng = np.random.default_rng(seed)
    step, start = rng.uniform(15, 50), rng.uniform(100, 150)
    frames = [
        [(start + step * index, 100, 0.9, 0), (start + step * index, 500, 0.9, 1)] for index in range(int(750 / step))
    ]
    _, [car], _ = track_frames(frames, roi="strip=500,0,504,300")
    assert car.name == "car" and car.dwell_seconds == pytest.approx({"strip": 4 / step / 30}, rel=0.01)


def test_a_crossing_stays_with_the_class_under_which_it_was_counted():
    frames = [[(440 + 4 * index, 300, 0.9, int(index >= 30))] for index in range(100)]
    assert track_frames(frames[:30], count_line=LINE)[2] == {"gate": {"right": {"car": 1}}}
    _, [detections], crossings = track_frames(frames, count_line=LINE)
    assert crossings == {"gate": {"right": {"car": 1}}} and detections.name == "car"


@pytest.mark.slow
def test_fast_objects_are_counted_at_border_line(testdata):
    count = partial(run, testdata / "trained/yolov8n.pt", imgsz=320, classes="person", track=True, nosave=True)
    summary = count(source=testdata / "faults/fast_walkers.mp4", roi="152,0,162,192", vid_stride=4)
    assert summary.counts == {"person": 2} and summary.regions == {"region1": {"person": 2}}
    summary = count(source=testdata / "faults/queue.mp4", count_line=["exit=0.03,0,0.03,1", "entry=0.98,0,0.98,1"])
    assert list(summary.crossings.values()) == [{name: {"left": {"person": 4}} for name in ("exit", "entry")}]


@pytest.mark.parametrize("seed", range(4))
def test_objects_keep_ids_after_camera_shift(seed):
    offset_x, offset_y = np.random.default_rng(seed).uniform(-120, 120, 2)
    frames = [[(200 + 2 * index, 200), (450 - index, 330), (800, 240)] for index in range(60)]
    frames[20:40] = [[(x + offset_x, y + offset_y) for x, y in centers] for centers in frames[20:40]]
    ids, objects, _ = track_frames([[(x, y, 0.9, 0) for x, y in centers] for centers in frames])
    assert ids == [[0, 1, 2]] * 60 and len(objects) == 3


def test_low_confidence_boxes_continue_tracks_but_start_none():
    positions = [100 + 150 * np.sin(index / 60) for index in range(200)]
    frames = (
        make_path_frames(positions[:20]) + make_path_frames(positions[20:180], 0.15) + make_path_frames(positions[180:])
    )
    ids, [detections], _ = track_frames([boxes + [(800, 100, 0.2, 0)] for boxes in frames])
    assert ids[-1] == [0] and detections.frame_count == 40


def test_stationary_tentative_track_is_confirmed_after_one_second():
    ids, objects, _ = track_frames([[(100, 100, 0.9, 0), (500, 100, 0.4, 0)]] * 40)
    assert ids[20] == [0, -1] and ids[-1] == [0, 1] and objects[1].first_report.time == 0


def test_nearby_class_starts_new_track_but_label_change_does_not():
    before = make_path_frames([300] * 10 + [None] * 5)
    assert [tracked.name for tracked in track_frames(before + [[(330, 300, 0.9, 1)]] * 20)[1]] == ["car", "truck"]
    assert [tracked.name for tracked in track_frames(before + [[(302, 300, 0.9, 1)]] * 20)[1]] == ["truck"]


def test_ended_tracks_are_released():
    """So memory does not grow with the length of a run. Boxes are random, and some have no area or no time."""
    rng, trackers, item = (
        np.random.default_rng(0),
        MultiSourceTracker(Options(count_line=LINE)),
        InputItem("camera", "stream"),
    )
    ended, time = [], 0.0
    for index in range(400):
        if index % 5 == 0:
            corner = rng.uniform(0, 1000, (3, 2))
            xyxy = np.hstack([corner, corner + rng.choice([0, 1, 50], (3, 2))]).astype(np.float32)
        detections = Detections(xyxy, np.array([0.9, 0.8, 0.3], np.float32), np.zeros(3, np.int64), ["car"])
        time += rng.choice([0, 0.1, 0.5])
        frame = Frame(item, None, is_last=False, index=index, time=time, stream_info=VideoStreamInfo(Fraction(5)))
        ended += trackers.update(frame, detections, None, (1000, 1000)).ended_objects
    [(_, left, _)] = trackers.close()
    assert len(left) < 20 < len(ended) and len({tracked.track_id for tracked in ended + left}) == len(ended + left)


def write_walk_video(path="clip.mp4"):
    """For two seconds, red goes right and back again. Blue stands still for the second of them."""
    frames = [
        make_scene((4 + 3 * min(index, 60 - index), 20, RED), *[(4, 84, BLUE)] * (index >= 30)) for index in range(60)
    ]
    return write_video(path, frames, crf="10")


def test_tracks_csv_has_one_row_per_object(track, caplog):
    regions = ["=left;é=0,0,0.35,1", "right=0.65,0,1,1", "empty=0.4,0.9,0.6,1"]
    summary = track(write_walk_video(), count_line=LINE, roi=regions, save_json=True)
    red, blue = read_track_rows()
    assert (red["name"], red["track"], red["first_time"], red["last_frame"]) == ("red", "0", "0.0", "59")
    assert json.loads(red["crossings"]) == {"gate": {"left": 1, "right": 1}}
    assert json.loads(red["seconds_in_regions"]) == pytest.approx({"=left;é": 0.53, "right": 0.62}, abs=0.12)
    assert (blue["name"], blue["first_time"], blue["frames"], blue["crossings"]) == ("blue", "1.0", "30", "{}")
    assert red["source"] == str(Path("clip.mp4").resolve()) and red["first_time_of_day"] == ""
    assert summary.counts == {"red": 1, "blue": 1}
    assert summary.regions == {"=left;é": {"red": 1, "blue": 1}, "right": {"red": 1}, "empty": {}}
    assert "Found 1 red, 1 blue, counting each tracked object once" in caplog.text
    totals = json.loads(Path("runs/detect/exp/run.json").read_text())["totals"]
    assert totals["objects"] == summary.counts
    assert totals["classes"]["red"] == int(red["frames"]) == sum("red" in record["counts"] for record in read_records())


@pytest.mark.parametrize("options", [{}, {"max_frames": 32}, {"vid_stride": 3}, {"roi": "0,0.5,1,1"}])
def test_the_tables_of_a_file_agree_on_every_track(track, options):
    """Blue has no ID in its first frame, and is too short to count if the run stops after its second."""
    summary = track(write_walk_video(), save_table=True, save_json=True, **options)
    expected = {row["track"]: int(row["frames"]) for row in read_track_rows()}
    with open(summary.folder / "detections.csv", newline="") as file:
        assert Counter(row["track"] for row in csv.DictReader(file) if row["track"]) == expected != {}
    json_ids = [detection["track"] for record in read_records() for detection in record["detections"]]
    assert Counter(str(track_id) for track_id in json_ids if track_id is not None) == expected


def test_stop_resume_and_rerun_write_each_object_once(track):
    Path("in").mkdir()
    write_walk_video("in/a.mp4"), write_walk_video("in/b.mp4"), write_image("in/still.png", TWO_SQUARES)
    complete = track("in", name="whole")
    assert complete.counts == {"red": 3, "blue": 3} and len(read_track_rows(complete.folder)) == 4
    assert track("in", max_frames=81).counts == {"red": 3, "blue": 2}
    assert [row["last_frame"] for row in read_track_rows()] == ["59", "59", "19"]
    assert track("in", resume=True).counts == complete.counts and read_track_rows() == read_track_rows(complete.folder)
    track("in", exist_ok=True, max_frames=20)
    assert read_track_rows() == read_track_rows(complete.folder)


@pytest.mark.posix
def test_sigint_writes_open_camera_tracks(model_arguments, start_http_server):
    with start_process(
        build_command(
            *model_arguments,
            "--source",
            start_http_server(make_mjpeg_handler(image=TWO_SQUARES)),
            "--track",
            "--save-json",
        )
    ) as process:
        table = Path("runs/detect/exp/detections.jsonl")
        wait_until(lambda: table.exists() and table.read_text().count("\n") > 10)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 0
    assert sorted(row["name"] for row in read_track_rows()) == ["blue", "red"]
    for row in read_track_rows():
        assert (row["first_time_of_day"], row["last_time_of_day"]) == tuple(
            read_records()[index]["time_of_day"] for index in (0, -1)
        )
        assert datetime.fromisoformat(row["last_time_of_day"]).utcoffset() is not None


def test_trails_cover_last_second(square_weights):
    results = list(Detector(square_weights, imgsz=128, device="cpu", track=True).stream(write_walk_video()))
    trail = results[40].trails[0]
    assert trail.shape in ((30, 2), (31, 2)) and np.abs(trail[[0, -1]] - [(52, 36), (80, 36)]).max() < 12
    assert [tracked.name for tracked in results[-1].ended_objects] == ["red", "blue"]


@pytest.mark.slow
@pytest.mark.parametrize("weights", ["yolov8n-seg", "yolov8n-pose", "yolov8n-obb"])
def test_tracking_changes_no_detection(testdata, weights):
    source = testdata / "tracking/TUD-Campus.mp4"
    if weights.endswith("obb"):
        image = cv2.imread(str(min(testdata.glob("aerial/**/*.[jp][pn]g"))))
        source = write_video(
            "aerial.mp4", [image[index : index + 640, index : index + 640] for index in range(0, 15, 3)]
        )
    settings = {"imgsz": 320, "max_frames": 5, "save_json": True, "nosave": True, "device": "cpu"}
    untracked_records = read_records(run(testdata / f"trained/{weights}.pt", source, **settings).folder)
    tracked = read_records(run(testdata / f"trained/{weights}.pt", source, track=True, **settings).folder)
    assert {detection.pop("track") for record in tracked for detection in record["detections"]} - {None}
    assert tracked == untracked_records


@pytest.mark.slow
def test_people_keep_their_ids(testdata, yolov5n):
    """The threshold is below the measured 78, since the last digits differ between CPUs."""
    run(yolov5n, testdata / "tracking/TUD-Campus.mp4", track=True, classes="person", vid_stride=3, save_json=True)
    scored = evaluate_tracking(Path("runs/detect/exp/detections.jsonl"), testdata / "tracking/TUD-Campus.txt")
    assert scored.idf1 > 70 and 5 <= scored.track_count <= 10


def test_crossings_in_both_directions_are_counted(testdata, yolov5n):
    summary = run(
        yolov5n, testdata / "faults/there_and_back.mp4", count_line=LINE, classes="person", imgsz=320, nosave=True
    )
    assert list(summary.crossings.values()) == [{"gate": {"right": {"person": 1}, "left": {"person": 1}}}]


def test_summary_reports_classes_removed_by_filter(track, caplog):
    write_image("in/a.png", TWO_SQUARES), write_image("in/b.png")
    track("in", track=False, classes="green")
    assert "--classes left out 2 red, 1 blue\n" in caplog.text
    caplog.clear()
    track("in", track=False, classes="blue")
    assert "left out" not in caplog.text
    track(write_video("v.mp4", [TWO_SQUARES] * 3), classes="green", skip_still=True, roi="0,0,0.5,1")
    assert "--classes left out 3 red, adding up all frames" in caplog.text
