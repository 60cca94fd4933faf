"""Run directories that release 0.4.0 wrote, with the inputs that each test creates."""

import hashlib
import json
import os
import shutil
from pathlib import Path

from tests.helpers import ROOT, read_output_files, read_records, write_image
from tests.scenes import RUN_DIRECTORY, make_moving_frames, read_events, write_scene_video


def restore_fixture(name, weights, server_url=""):
    """Copy the fixture to `RUN_DIRECTORY`, with this machine's paths, port and weights digest."""
    shutil.copytree(ROOT / "tests/formats" / name, RUN_DIRECTORY)
    digest = json.loads((RUN_DIRECTORY / "run.json").read_bytes())["weights"][0]["sha256"]
    for path in RUN_DIRECTORY.glob("*.json*"):
        text = path.read_text().replace("/photos", Path.cwd().as_posix()).replace("http://127.0.0.1:8000", server_url)
        path.write_text(text.replace(digest, hashlib.sha256(weights.read_bytes()).hexdigest()), newline="")


def test_stopped_run_with_events_and_redacted_urls_resumes(run_detect_cli, square_weights, start_http_server):
    """The fixture was stopped by --max-frames 24, in its last video. 0.4.0 did not redact `hunter2`."""
    url = start_http_server()
    restore_fixture("events-urls-1", square_weights, url)
    write_image("a.png"), os.mkdir("hunter2")
    shutil.copy(write_scene_video(make_moving_frames(1)), "hunter2/gate.ts")
    names = ["a.png?id=1", "a.png?id=2", "hunter2/gate.ts", "door.mp4?token=one", "door.mp4?token=two"]
    Path("urls.txt").write_text("\n".join(f"{url}/{name}" for name in names))
    previous_events, previous_clips = read_events(), read_output_files(RUN_DIRECTORY / "events")
    flags = "--source", "urls.txt", "--save-events", "--save-json", "--nosave", "--resume"
    stdout = run_detect_cli(*flags).stdout
    assert "Resumed: 4 inputs" in stdout and "Processed 10 frames" in stdout and "hunter2" not in stdout
    assert len(read_records()) == 32
    *events, last_event = read_events()
    assert events == previous_events and last_event["source"] == f"{url}/door.mp4?token=*** (2)"
    assert previous_clips.items() < read_output_files(RUN_DIRECTORY / "events").items()
    assert "Resumed: 5 inputs" in run_detect_cli(*flags).stdout
