import json
import os
from pathlib import Path

import pytest

from tests.helpers import wait_until
from tests.scenes import make_moving_frames, make_static_frames, write_scene_video
from tests.utils.server.helpers import create_walker_camera, get_status, start_dashboard
from utils.server.event_list import EventList, find_sibling_directories


def create_event(minute, source="rtsp://gate", **fields):
    time_of_day = f"2020-01-01T10:{minute:02}:00.000+00:00"
    event = {"id": f"gate_{minute}", "source": source, "start": 0, "end": 1, "counts": {"cat": 1}}
    return event | {"time_of_day": time_of_day, "clip": f"events/{minute}.mp4"} | fields


def write_table(path, events):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(json.dumps(event) + "\n" for event in events))


def load_events(directory="exp"):
    events = EventList(Path(directory))
    events.load_earlier_events(find_sibling_directories(Path(directory), "exp"), ["rtsp://gate"])
    return events.get_status()


def test_the_newest_events_are_read_from_rotated_tables_and_earlier_directories():
    write_table("exp2/events.jsonl", map(create_event, range(50, 59)))
    write_table("exp2/events_20200101T103000.000+0000.jsonl", map(create_event, range(30, 50)))
    write_table("exp/events.jsonl", [*map(create_event, range(30)), create_event(59, "rtsp://other")])
    write_table("export/events.jsonl", [create_event(59)])
    assert [event["id"] for event in load_events("exp2")] == [f"gate_{minute}" for minute in range(58, 10, -1)]


def test_invalid_lines_are_skipped():
    invalid = [[], 1, {}, create_event(1, counts=None), create_event(2, start=float("nan")), create_event(3, clip=4)]
    text = "\r\n".join(map(json.dumps, [create_event(0), *invalid, create_event(4)])) + '\r\n\r\n{"id": "trunc'
    Path("exp").mkdir()
    Path("exp/events.jsonl").write_bytes(text.encode("utf-8-sig"))
    assert [event["id"] for event in load_events()] == ["gate_4", "gate_0"]


@pytest.mark.posix
def test_an_edited_table_exposes_no_other_file():
    Path("exp/events").mkdir(parents=True)
    for name in ("private.mp4", "exp/private.mp4", "exp/events/notes.txt", "exp/events/0.mp4"):
        Path(name).touch()
    os.symlink("../../private.mp4", "exp/events/link.mp4")
    clips = ["events/0.mp4", "events/../../private.mp4", os.path.abspath("private.mp4"), "private.mp4"]
    clips += ["events/notes.txt", "events/link.mp4", "events/\0.mp4"]
    write_table("exp/events.jsonl", [create_event(minute, clip=clip) for minute, clip in enumerate(clips)])
    assert [event["clip"] for event in load_events()] == [False] * 6 + [True]


@pytest.mark.parametrize(("flags", "expected_count"), [([], 1), (["--blur"], 0)])
def test_a_blurred_run_lists_no_event_of_another_directory(model_arguments, start_http_server, flags, expected_count):
    source = start_http_server(create_walker_camera()) + "/gate"
    write_table("runs/detect/exp/events.jsonl", [create_event(0, source)])
    with start_dashboard(*model_arguments, "--source", source, "--save-events", *flags, "--web", 0) as (_, url):
        assert [event["id"] for event in get_status(url)["events"]].count("gate_0") == expected_count


@pytest.mark.parametrize(("flag", "expected_ids"), [("--resume", ["door_11"]), ("--exist-ok", ["door_21"])])
def test_the_events_of_a_file_are_listed_until_it_is_processed_again(
    run_detect_cli, model_arguments, flag, expected_ids
):
    flags = ["--source", write_scene_video(make_static_frames(1) + make_moving_frames(1)), "--save-events"]
    run_detect_cli(*flags)
    if flag == "--exist-ok":
        write_scene_video(make_static_frames(2) + make_moving_frames(1))
    with start_dashboard(*model_arguments, *flags, flag, "--web", 0) as (_, url):
        wait_until(lambda: get_status(url)["finished"])
        assert [(event["id"], event["clip"]) for event in get_status(url)["events"]] == [
            (event_id, True) for event_id in expected_ids
        ]
