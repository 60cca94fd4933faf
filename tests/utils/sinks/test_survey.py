"""crossings.csv, speeds, mot/ and the report's counts and heat map, through the command."""

import csv
import json
import shutil
import signal
from collections import Counter
from pathlib import Path

import cv2
import numpy as np
import pytest

from tests.browsers import PHONE_VIEWPORT
from tests.cameras import make_mjpeg_handler
from tests.helpers import (
    BLUE,
    RED,
    ROOT,
    TWO_SQUARES,
    build_command,
    make_scene,
    read_output_files,
    read_records,
    run_cli,
    start_process,
    wait_until,
    write_video,
)
from tests.road_scene import GROUND_PLANE, render_road
from utils.postprocess.detections import Detections
from utils.sinks.mot import iter_mot_lines

RUN_DIRECTORY = Path("runs/detect/exp")
FRAME_RATE = 10
# Seen from above at 10 pixels to the meter, so 8 pixels a frame is 28.8 km/h.
SURVEY_ARGUMENTS = ["--count-line", "gate=64,0,64,128", "--ground-plane", "0,0,100,0,100,100,0,100", "10x10"]
SURVEY_ARGUMENTS += ["--save-mot", "--nosave"]


def read_table(name, directory=RUN_DIRECTORY):
    with open(Path(directory, name), newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def write_traffic_video(path="road.mp4"):
    """A red square goes right in frames 0-11 and 60-71, and a blue one goes left in frames 30-41."""
    squares = {start + n: [(4 + 8 * n, 20, RED)] for start in (0, 60) for n in range(12)}
    squares |= {30 + n: [(92 - 8 * n, 76, BLUE)] for n in range(12)}
    images = [make_scene(*squares.get(index, ())) for index in range(74)]
    return write_video(path, images, times=[index / FRAME_RATE for index in range(74)], qp="0")


def read_survey_files(directory=RUN_DIRECTORY):
    files = read_output_files(directory)
    return {name: data for name, data in files.items() if name.startswith(("mot/", "tracks.csv", "crossings.csv"))}


def test_crossings_tracks_and_mot_agree(run_detect_cli):
    write_traffic_video()
    run_detect_cli("--source", "road.mp4", *SURVEY_ARGUMENTS, "--save-json")
    crossings, tracks = read_table("crossings.csv"), read_table("tracks.csv")
    assert [[row[key] for key in ("frame", "time", "line", "direction", "name", "track")] for row in crossings] == [
        ["6", "0.6", "gate", "right", "red", "0"],
        ["36", "3.6", "gate", "left", "blue", "1"],
        ["66", "6.6", "gate", "right", "red", "2"],
    ]
    assert [float(row["speed_kmh"]) for row in crossings + tracks] == pytest.approx([28.8] * 6, rel=0.05)
    expected = [
        [
            record["frame"] + 1,
            detection["track"] + 1,
            x1 + 1,
            y1 + 1,
            x2 - x1,
            y2 - y1,
            detection["confidence"],
            -1,
            -1,
            -1,
        ]
        for record in read_records()
        for detection in record["detections"]
        for x1, y1, x2, y2 in [detection["box"]]
    ]
    assert len(expected) == 36
    assert np.loadtxt(RUN_DIRECTORY / "mot/road.txt", delimiter=",") == pytest.approx(np.array(expected), abs=0.02)


def test_mot_has_one_box_for_each_track():
    xyxy = np.array([[0, 0, 10, 20], [1, 1, 10, 20], [50, 50, 60, 60]], np.float32)
    detections = Detections(xyxy, np.array([0.9, 0.8, 0.7]), np.array([0, 1, 0]), "ab", track_id=np.array([4, 4, -1]))
    assert list(iter_mot_lines(0, detections)) == ["1,5,1.00,1.00,10.00,20.00,0.9000,-1,-1,-1\n"]


def test_resume_rerun_and_replay_give_the_same_files(run_detect_cli):
    Path("videos").mkdir()
    shutil.copy(write_traffic_video("videos/a.mp4"), "videos/b.mp4")
    write_video("videos/empty.mp4", [make_scene()] * 3)
    arguments = ["--source", "videos", *SURVEY_ARGUMENTS]
    run_detect_cli(*arguments, "--name", "reference", "--save-candidates")
    expected = read_survey_files("runs/detect/reference")
    assert sorted(expected) == ["crossings.csv", "mot/a.txt", "mot/b.txt", "mot/empty.txt", "tracks.csv"]

    run_detect_cli(*arguments, "--max-frames", 74 + 10)  # just past a crossing whose speed is still pending
    assert [Path(row["source"]).stem for row in read_table("crossings.csv")] == ["a", "a", "a", "b"]
    for flags in (["--resume"], ["--exist-ok"], ["--exist-ok", "--max-frames", 10]):
        run_detect_cli(*arguments, *flags)
        assert read_survey_files() == expected
    modified_times = [path.stat().st_mtime_ns for path in RUN_DIRECTORY.glob("mot/*")]
    run_detect_cli(*arguments, "--resume")
    assert [path.stat().st_mtime_ns for path in RUN_DIRECTORY.glob("mot/*")] == modified_times
    run_detect_cli("--replay", "runs/detect/reference", *SURVEY_ARGUMENTS, "--name", "replay")
    assert read_survey_files("runs/detect/replay") == expected


@pytest.mark.slow
def test_ray_gives_the_same_files(run_detect_cli):
    arguments = ["--source", write_traffic_video(), *SURVEY_ARGUMENTS, "--start", 0.2, "--end", 7]
    run_detect_cli(*arguments, "--name", "reference")
    run_detect_cli(*arguments, "--ray")
    assert read_survey_files() == read_survey_files("runs/detect/reference") and len(read_table("crossings.csv")) == 3


@pytest.mark.slow
def test_a_real_model_measures_speeds_in_perspective(testdata, yolov5n):
    sprite = cv2.imread(str(testdata / "coco/images/000000005037.jpg"))[20:372, 99:574]
    sprite = cv2.resize(sprite, None, fx=0.35, fy=0.35, interpolation=cv2.INTER_AREA)
    vehicles = [(sprite, -3, 10, 30), (sprite, 3, 65, -50), (sprite, 3, 170, -90)]
    images = [render_road(vehicles, index / 15) for index in range(100)]
    write_video("road.mp4", images, times=[index / 15 for index in range(100)], preset="ultrafast")
    arguments = ["--weights", yolov5n, "--source", "road.mp4", "--device", "cpu", "--nosave"]
    run_cli(*arguments, "--count-line", "0,0.45,1,0.45", "--ground-plane", *GROUND_PLANE)
    for name in ("crossings.csv", "tracks.csv"):
        speeds = sorted(
            float(row["speed_kmh"])
            for row in read_table(name)
            if row["crossings" if name[0] == "t" else "line"] != "{}"
        )
        assert speeds == pytest.approx([30, 50, 90], rel=0.05)


@pytest.mark.posix
def test_tracks_in_view_survive_sigkill(model_arguments, run_detect_cli, start_http_server):
    url = start_http_server(make_mjpeg_handler(image=TWO_SQUARES))
    arguments = ["--source", url, "--track", "--nosave", "--exist-ok"]

    def count_open_tracks():
        return sum(len(read_table(path.name)) for path in RUN_DIRECTORY.glob("open-tracks-*.csv"))

    with start_process(build_command(*model_arguments, *arguments)) as process:
        wait_until(lambda: count_open_tracks() == 2)
        process.send_signal(signal.SIGKILL)
        process.wait()
    (snapshot_path,) = RUN_DIRECTORY.glob("open-tracks-*.csv")
    expected, snapshot = read_table(snapshot_path.name), snapshot_path.read_bytes()
    run_detect_cli(*arguments, "--max-frames", 8)
    rows = read_table("tracks.csv")
    assert rows[:2] == expected and Counter(row["name"] for row in rows) == {"red": 2, "blue": 2}
    snapshot_path.write_bytes(snapshot)  # as if the recovery had been killed before it removed the file
    run_detect_cli(*arguments, "--max-frames", 1)
    assert read_table("tracks.csv") == rows
    assert {path.name for path in RUN_DIRECTORY.glob("[!.]*")} == {"run.json", "tracks.csv"}


def test_an_open_tracks_file_of_format_1_is_recovered(run_detect_cli):
    arguments = ["--source", write_video("empty.mp4", [make_scene()] * 2), "--track", "--nosave", "--exist-ok"]
    run_detect_cli(*arguments)
    (fixture,) = (ROOT / "tests/formats").glob("open-tracks-1-*.csv")
    shutil.copy(fixture, RUN_DIRECTORY)
    run_detect_cli(*arguments)
    assert read_table("tracks.csv") == read_table(fixture.name, fixture.parent) != []


def test_a_journal_without_speeds_or_crossings_resumes(run_detect_cli):
    Path("videos").mkdir()
    write_traffic_video("videos/a.mp4")
    arguments = ["--source", "videos", "--count-line", "gate=64,0,64,128", "--nosave"]
    run_detect_cli(*arguments)
    expected = read_survey_files()
    # Convert the directory to what release 0.4.0 wrote.
    journal_path, tracks_path = RUN_DIRECTORY / ".journal.jsonl", RUN_DIRECTORY / "tracks.csv"
    records = [json.loads(line) for line in journal_path.read_text().splitlines()]
    records[0]["kinds"].remove("crossings.csv")
    del records[0]["settings"]["ground_plane"]
    for rows in (record["rows"] for record in records if "rows" in record):
        rows.pop("crossings.csv", None)
        rows["tracks.csv"] = rows.get("tracks.csv", "").replace(",\r\n", "\r\n")
    journal_path.write_text("".join(json.dumps(record) + "\n" for record in records))
    tracks_path.write_bytes(tracks_path.read_bytes().replace(b",speed_kmh", b"").replace(b",\r\n", b"\r\n"))
    (RUN_DIRECTORY / "crossings.csv").unlink()
    shutil.copytree(RUN_DIRECTORY, "runs/detect/shared")

    run_detect_cli(*arguments, "--resume")
    assert read_survey_files() == expected
    run_detect_cli(*arguments, "--source", write_traffic_video("b.mp4"), "--name", "shared", "--exist-ok")
    assert [row["speed_kmh"] for row in read_table("tracks.csv", "runs/detect/shared")] == [""] * 6
    assert {path.name for path in Path("runs/detect").glob("*/[!.]*")} == {"run.json", "tracks.csv", "crossings.csv"}


def test_the_report_bins_crossings_and_maps_tracks(run_detect_cli, browser):
    line_name = "<b>gate"
    run_detect_cli(
        "--source",
        write_traffic_video(),
        *SURVEY_ARGUMENTS[2:],
        "--count-line",
        f"{line_name}=64,0,64,128",
        "--save-report",
    )
    browser.driver.get((RUN_DIRECTORY / "report.html").absolute().as_uri() + "#interval=5")

    def get_table():
        return [text.split() for text in browser.get_properties(".survey tr", "innerText")]

    def get_heat_colors():
        """Return the RGBA on the red squares' path, on the blue one's, and between them."""
        script = "return [45, 115, 80].map(y => [...arguments[0].getContext('2d').getImageData(80, y, 1, 1).data])"
        return np.array(browser.driver.execute_script(script, browser.find_element(".heat-map canvas")))

    assert browser.get_text(".survey .lines .clipped") == line_name
    assert get_table()[:5] == [
        ["From", "left", "right", "All"],
        ["blue", "red"],
        ["0:00", "1", "1", "2"],
        ["0:05", "0", "1", "1"],
        ["Total", "1", "2", "3"],
    ]
    colors = get_heat_colors()
    assert colors[:2, :3].argmax(1).tolist() == [0, 2] and colors[2, 3] == 0  # red is the maximum, blue one track
    browser.click_element("#classes input")  # hides red, the most frequent class
    browser.wait_until(lambda: get_table()[4] == ["Total", "1", "1"])
    assert (get_heat_colors()[:, 3] > 0).tolist() == [False, True, False]
    browser.set_viewport(*PHONE_VIEWPORT)
    assert not browser.has_horizontal_overflow()
