import json
import shutil
import signal
import threading
import time
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import pytest

import detect as lookonce
from tests.helpers import BLUE, GREEN, RED, ROOT, make_scene, read_output_files, read_video, wait_until, write_image
from tests.scenes import (
    EMPTY_SCENE,
    RUN_DIRECTORY,
    make_moving_frames,
    make_moving_square,
    make_scripted_camera_handler,
    make_static_frames,
    read_event_intervals,
    read_events,
    start_cli,
    write_scene_video,
)
from utils.sinks.events import recorder, sink
from utils.visualization import annotator

CAR = (44, 20, BLUE)
TWO_EVENT_FRAMES = (
    make_static_frames(4)
    + make_moving_frames(2)
    + make_static_frames(6)
    + make_moving_frames(1, color=GREEN)
    + make_static_frames(4)
)


@pytest.fixture
def run(square_weights):
    return partial(
        lookonce.run, square_weights, imgsz=128, device="cpu", save_events=True, nosave=True, hide_window=True
    )


def test_each_event_has_clip_snapshot_and_row(run, caplog):
    caplog.set_level("INFO")
    run(write_scene_video(TWO_EVENT_FRAMES), event_before=1, event_after=0.5, nosave=False)
    first, second = read_events()
    assert read_event_intervals() == [(4, 6), (12, 13)]
    assert (first["counts"], second["counts"]) == ({"red": 1}, {"green": 1})
    assert "Event door_41: 1 red" in caplog.messages
    assert first["clip"] == "events/door_41.mp4" and first["source"] == str(Path("door.mp4").absolute())
    frames, _, seconds = read_video(RUN_DIRECTORY / first["clip"])
    assert seconds == pytest.approx(3.5, abs=0.05)
    assert [bool(frame[84:].std() > 5) for frame in frames] == [False] * 10 + [True] * 20 + [False] * 5
    assert (cv2.imread(str(RUN_DIRECTORY / second["snapshot"]))[..., 1] > 240).sum() > 500
    assert len(list((RUN_DIRECTORY / "events").iterdir())) == 4 and not (RUN_DIRECTORY / "door.mp4").exists()


def test_tables_exist_without_events(run):
    run(write_scene_video(make_static_frames(1)), track=True, save_table=True, save_csv=True)
    lines = {name: len(data.splitlines()) for name, data in read_output_files().items() if name != "run.json"}
    assert lines == {"events.jsonl": 0, "tracks.csv": 1, "detections.csv": 1, "images.csv": 11}


def test_spurious_detections_start_no_event_and_short_gaps_split_none(run):
    flickers = [make_scene(make_moving_square(n)) if n % 9 < 1 + (n > 30) else EMPTY_SCENE for n in range(60)]
    blinking = [image if n % 2 else EMPTY_SCENE for n, image in enumerate(make_moving_frames(3))]
    run(
        write_scene_video(
            flickers
            + make_static_frames(2)
            + blinking
            + make_static_frames(1.5)
            + make_moving_frames(1)
            + make_static_frames(3)
        ),
        event_after=0,
    )
    assert read_event_intervals() == [(8.1, 13.5)]


def test_stationary_object_produces_one_event(run):
    passing = [make_scene(CAR, (left, 20, RED)) for left in range(-28, 128, 8)]  # briefly occludes the car
    leaving = [make_scene((left, 20, BLUE)) for left in range(52, 132, 8)]
    write_scene_video(
        make_static_frames(8, CAR)
        + make_static_frames(5)
        + make_static_frames(3, CAR)
        + passing
        + make_static_frames(4, CAR)
        + leaving
        + make_static_frames(4)
    )
    run("door.mp4", event_still=3, classes="blue")
    assert [(event["start"], event["counts"]) for event in read_events()] == [(0, {"blue": 1}), (22.1, {"blue": 1})]
    assert read_events()[0]["end"] == pytest.approx(3, abs=0.15)
    run("door.mp4", event_still=3, name="all")
    assert [list(event["counts"]) for event in read_events(RUN_DIRECTORY.with_name("all"))] == [
        ["blue"],
        ["red"],
        ["blue"],
    ]


def test_return_to_same_position_starts_new_event(run):
    run(write_scene_video((make_static_frames(1, CAR) + make_static_frames(4)) * 3))
    assert read_event_intervals() == [(0, 1), (5, 6), (10, 11)]


def test_events_count_distinct_tracks_inside_regions(run):
    outside = [make_scene(make_moving_square(n, top=4)) for n in range(20)]
    run(
        write_scene_video(
            outside
            + make_static_frames(4)
            + make_moving_frames(1)
            + make_static_frames(2.5)
            + make_moving_frames(1, color=GREEN)
        ),
        roi="yard=0,0.5,1,1",
        track=True,
    )
    (event,) = read_events()
    assert (event["start"], event["regions"], event["counts"]) == (6, ["yard"], {"red": 1, "green": 1})
    assert len(event["tracks"]) == 2


def test_long_activity_is_split_into_linked_events(run, monkeypatch):
    monkeypatch.setattr(recorder, "MAX_EVENT_SECONDS", 4)
    run(write_scene_video(make_moving_frames(10) + make_static_frames(0.1)), event_before=0, event_after=0)
    assert read_event_intervals() == [(0, 4), (4, 8), (8, 10)]
    assert [event.get("continues") for event in read_events()] == [None, "door_1", "door_41"]
    assert [len(read_video(RUN_DIRECTORY / event["clip"])[0]) for event in read_events()] == [40, 40, 20]


def test_preroll_is_drawn_lazily_and_subsampled_above_memory_limit(run, monkeypatch):
    drawn, draw = [], annotator.Annotator.draw_results
    monkeypatch.setattr(annotator.Annotator, "draw_results", lambda *arguments: drawn.append(draw(*arguments)))
    monkeypatch.setattr(recorder, "MAX_PREROLL_BYTES", 8 * EMPTY_SCENE.nbytes)
    run(
        write_scene_video(make_static_frames(10) + make_moving_frames(2) + make_static_frames(5)),
        event_before=4,
        event_after=0,
    )
    frames, times, seconds = read_video(RUN_DIRECTORY / read_events()[0]["clip"])
    assert len(frames) <= 8 + 20 and len(drawn) <= len(frames) + 2  # a snapshot may use an evicted frame
    assert seconds > 5 and np.diff(times).max() < 1.3


@pytest.mark.slow
def test_events_after_stop_resume_and_rerun(run):
    Path("in").mkdir()
    (
        write_scene_video(TWO_EVENT_FRAMES, "in/a.mp4"),
        write_scene_video(make_moving_frames(1), "in/b.mp4"),
        write_image("in/photo.png"),
    )
    run("in", name="whole")
    complete = {
        name: data for name, data in read_output_files(RUN_DIRECTORY.with_name("whole")).items() if name != "run.json"
    }
    run("in", max_frames=51)  # the image comes first
    assert read_event_intervals() == [(4, 5)] and read_video(RUN_DIRECTORY / read_events()[0]["clip"])[
        2
    ] == pytest.approx(3, abs=0.05)
    for rerun_result in ({"resume": True}, {"exist_ok": True, "max_frames": 50}, {"exist_ok": True}):
        run("in", **rerun_result)
        assert {name: data for name, data in read_output_files().items() if name != "run.json"} == complete
    run("in", exist_ok=True, classes="green")
    assert read_event_intervals() == [(12, 13)] and sorted(
        path.suffix for path in (RUN_DIRECTORY / "events").iterdir()
    ) == [
        ".jpg",
        ".mp4",
    ]


def test_replay_gives_same_events(run):
    run(write_scene_video(TWO_EVENT_FRAMES), save_candidates=True)
    lookonce.run(replay=RUN_DIRECTORY, save_events=True, nosave=True)
    rerun_result = RUN_DIRECTORY.with_name("exp2")
    assert (
        len(read_events()) == 2
        and read_events(rerun_result) == read_events()
        and read_output_files(rerun_result / "events") == read_output_files(RUN_DIRECTORY / "events")
    )


@pytest.mark.slow
def test_open_event_and_stationary_object_survive_disconnect(run, start_http_server, monkeypatch):
    camera = make_scripted_camera_handler()
    camera.show = lambda step: make_scene(CAR, make_moving_square(step))

    def disconnect_camera():
        wait_until(lambda: list(RUN_DIRECTORY.glob("events/*.mp4")))
        camera.show = None
        time.sleep(2.5)
        camera.show, before = (lambda step: make_scene(CAR, make_moving_square(step))), camera.sent
        wait_until(lambda: camera.sent > before + 20)
        monkeypatch.setattr(sink, "STREAM_TIMEOUT_SECONDS", 0.5)
        camera.show = None
        wait_until(read_events)  # a long disconnect ends the event without a frame
        camera.show, before = (lambda step: make_scene(CAR)), camera.sent
        wait_until(lambda: camera.sent > before + 15)
        signal.raise_signal(signal.SIGTERM)

    threading.Thread(target=disconnect_camera, daemon=True).start()
    run(start_http_server(camera) + "/gate", event_still=1.5, event_after=0, nosave=False, duration=60)
    (event,) = read_events()
    assert event["end"] - event["start"] > 4 and event["counts"] == {"red": 1, "blue": 1}
    assert event["time_of_day"] < event["end_time_of_day"] and event["id"].startswith("gate_20")
    assert {path.relative_to(RUN_DIRECTORY).as_posix() for path in RUN_DIRECTORY.glob("**/gate*")} == {
        event["clip"],
        event["snapshot"],
    }


def test_kill_leaves_playable_clip_and_next_run_records_its_event(run, model_arguments, start_http_server):
    camera = make_scripted_camera_handler()
    camera.show, url = (lambda step: make_scene(make_moving_square(step))), start_http_server(camera) + "/gate"
    with start_cli(*model_arguments, "--source", url, "--save-events", "--hide-window"):
        wait_until(lambda: any(RUN_DIRECTORY.glob("events/*.mp4")))
    (marker_path,) = RUN_DIRECTORY.glob("events/*.json")
    event = json.loads(marker_path.read_text())
    assert len(read_video(RUN_DIRECTORY / event["clip"])[0]) >= 1 and (RUN_DIRECTORY / event["snapshot"]).exists()

    shutil.copy(ROOT / "tests/formats/event-1.json", RUN_DIRECTORY / "events/yard_20270328T140509.250+0200.json")
    Path(RUN_DIRECTORY, "events/mine.json").write_text("[1]")
    camera.show = lambda step: EMPTY_SCENE
    for _ in range(2):
        run(url, exist_ok=True, max_frames=2)
        assert [(event["id"][:4], event["end"], event["interrupted"]) for event in read_events()] == [
            (name, None, True) for name in ("gate", "yard")
        ]
    assert read_events()[0]["clip"] == event["clip"] and [
        path.name for path in RUN_DIRECTORY.glob("events/*.json")
    ] == ["mine.json"]


@pytest.mark.slow
def test_quota_evicts_finished_clips(run, start_http_server):
    camera = make_scripted_camera_handler()
    noise = np.random.default_rng(0).integers(0, 50, (7, 128, 128, 1), np.uint8)
    camera.show = lambda step: (
        make_scene(make_moving_square(step)) - (make_scene(make_moving_square(step)) == 110) * noise[step % 7]
    )
    run(start_http_server(camera), max_frames=50, max_disk="100K", event_before=0)
    assert len(read_events()) > 1 and read_events()[1]["continues"] == read_events()[0]["id"]
    kept = [[(RUN_DIRECTORY / event[key]).exists() for key in ("clip", "snapshot")] for event in read_events()]
    assert kept[0] == [False, False] and kept[-1] == [True, True] and all(clip == snapshot for clip, snapshot in kept)
    assert sum(path.stat().st_size for path in RUN_DIRECTORY.rglob("*") if path.is_file()) <= 100_000


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"source": "a.png"}, "need a video or a camera"),
        ({"source": "door.mp4", "save_events": False, "event_after": 1}, "--event-after needs --save-events"),
        ({"source": "door.mp4", "event_before": -1}, "--event-before"),
    ],
)
def test_invalid_event_options_are_rejected(run, options, message):
    write_image("a.png"), write_scene_video(make_static_frames(0.2))
    with pytest.raises(lookonce.UsageError, match=message):
        run(**options)
    assert not Path("runs").exists()


@pytest.mark.parametrize("left", [76, 44, 4])
@pytest.mark.parametrize("track", [False, True])
def test_transit_through_thin_region_raises_event(run, left, track):
    """The square's center is in the region for one frame: its second, a middle one or its last but one."""
    frames = make_static_frames(1) + make_moving_frames(1.2) + make_static_frames(1)
    run(write_scene_video(frames), roi=f"gate={left + 13},0,{left + 19},128", track=track)
    (event,) = read_events()
    assert (event["regions"], event["counts"]) == (["gate"], {"red": 1})


def test_flicker_in_thin_region_raises_no_event(run):
    frames = make_static_frames(1, (4, 4, RED))
    run(write_scene_video([*frames, make_scene((4, 4, RED), (44, 84, RED)), *frames]), roi="57,0,63,128")
    assert read_events() == []
