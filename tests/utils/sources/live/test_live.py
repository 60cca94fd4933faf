"""Cameras and streams, with real servers on loopback."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

import av
import pytest

from detect import Detector, run
from models.families.yolo.model import YoloModel
from tests.cameras import make_mjpeg_handler
from tests.helpers import (
    ONE_SQUARE,
    assert_usage_error,
    build_command,
    list_recordings,
    make_scene,
    mark_slow,
    read_output_files,
    read_records,
    read_video,
    start_process,
    wait_until,
    write_video,
)
from utils.sources.live import cameras, feeds


def read_detection_lines():
    path = Path("runs/detect/exp/detections.jsonl")
    return path.read_text().splitlines() if path.exists() else []


@pytest.fixture
def slow_model(monkeypatch):
    predict = YoloModel.predict
    monkeypatch.setattr(YoloModel, "predict", lambda *arguments: time.sleep(0.2) or predict(*arguments))


@pytest.mark.parametrize("suffix", [".txt", ".streams"])
@pytest.mark.linux
def test_cameras_with_same_name_get_separate_recordings(run_detect_cli, start_http_server, suffix):
    Path("cameras" + suffix).write_text(
        f"{start_http_server(make_mjpeg_handler())}/live\r\n{start_http_server(make_mjpeg_handler(image=make_scene()))}/live\r\n"
    )
    process = run_detect_cli("--source", "cameras" + suffix, "--duration", 1.5, "--save-txt")
    assert len(list_recordings("live")) == len(list_recordings("live~2")) == 1
    assert f"labels/{list_recordings('live')[0].stem}_0.txt" in read_output_files()
    assert "0: 128x128 1 red, " in process.stdout and "1: 128x128 (no detections), " in process.stdout
    assert "no display" in process.stderr


def test_existing_recording_is_not_overwritten(run_detect_cli, start_http_server):
    url = start_http_server(make_mjpeg_handler()) + "/live"
    for frame_count in (3, 5):
        run_detect_cli("--source", url, "--max-frames", frame_count, "--exist-ok", "--save-json")
    assert [len(read_video(path)[0]) for path in list_recordings("live")] == [3, 5]
    assert len(read_records()) == 8


@pytest.mark.slow
def test_slow_model_reads_latest_frames_round_robin_and_records_in_real_time(
    square_weights, start_http_server, slow_model
):
    Path("cameras.txt").write_text("\n".join(f"{start_http_server(make_mjpeg_handler())}/{name}" for name in "abc"))
    run(square_weights, "cameras.txt", imgsz=128, device="cpu", duration=4, save_json=True)
    frame_counts = Counter(record["source"] for record in read_records())
    assert len(frame_counts) == 3 and max(frame_counts.values()) - min(frame_counts.values()) <= 2
    for source, counts in json.loads(read_output_files()["run.json"])["cameras"].items():
        records = [record for record in read_records() if record["source"] == source]
        assert len({record["frame"] for record in records}) == len(records) == counts["frames"] < counts["dropped"]
        assert records[-1]["frame"] - records[0]["frame"] == pytest.approx(30 * records[-1]["time"], abs=8)
        assert read_video(*list_recordings(source[-1]))[2] == pytest.approx(records[-1]["time"], abs=0.1)
        assert records[-1]["time"] > 2.5


@pytest.mark.slow
def test_failing_camera_reconnects_without_blocking_others(square_weights, start_http_server, monkeypatch):
    monkeypatch.setattr(feeds, "READ_TIMEOUT_SECONDS", 0.5)
    monkeypatch.setattr(cameras, "MAX_RETRY_SECONDS", 0.3)
    stable_camera, flaky_camera = make_mjpeg_handler(), make_mjpeg_handler()
    flaky_camera.state = "down"
    with closing(
        Detector(square_weights, imgsz=128, device="cpu", duration=60).stream(
            [f"{start_http_server(stable_camera)}/a", f"{start_http_server(flaky_camera)}/b"]
        )
    ) as stream:
        for state in ("down", "up", "stalled", "up", "down", "up"):
            flaky_camera.state = state
            if state == "up":
                assert any(result.source.endswith("b") for result in stream)
            else:
                assert [next(stream).source[-1] for _ in range(40)][-15:] == ["a"] * 15


def test_unreachable_camera_is_reported(run_detect_cli, model_arguments, start_http_server):
    offline_camera = make_mjpeg_handler()
    offline_camera.state = "down"
    assert "503 Service Unavailable" in assert_usage_error(
        *model_arguments, "--source", url := start_http_server(offline_camera) + "/live"
    )
    assert "no such camera" in assert_usage_error(*model_arguments, "--source", 97)
    Path("cameras.txt").write_text(f"{url}\n{start_http_server(make_mjpeg_handler())}/live")
    assert (
        f"Failed: 1 input\n  {url}"
        in run_detect_cli("--source", "cameras.txt", "--duration", 1, expected_status=1).stdout
    )


def test_secrets_are_absent_from_logs_and_files(run_detect_cli, model_arguments, start_http_server):
    protected_camera = make_mjpeg_handler()
    protected_camera.authorization = "Basic YWRtaW46aHVudGVyMkAjLw=="
    host = start_http_server(protected_camera).removeprefix("http://")
    output = assert_usage_error(*model_arguments, "--source", f"http://admin:hunter2@{host}") + assert_usage_error(
        *model_arguments, f"http://admin:hunter2@{host}"
    )
    output += assert_usage_error(*model_arguments, "--source", f"rtps://admin:my hunter2@{host}")
    urls = [
        f"http://admin:hunter2@#/@{host}",
        *(f"{start_http_server(make_mjpeg_handler())}/v?token=hunter2{n}" for n in range(2)),
    ]
    Path("cameras.txt").write_text("\n".join(urls))
    for source, frame_count in ((urls[0], 3), ("cameras.txt", 60)):
        process = run_detect_cli(
            "--source", source, "--max-frames", frame_count, "--save-json", "--save-csv", "--save-crop", "--save-table"
        )
        output += process.stdout + process.stderr
    assert len(list(Path("runs/detect/exp2").glob("*.mp4"))) == 3
    assert "hunter2" not in output
    for path in Path("runs").rglob("*"):
        assert "hunter2" not in str(path) and (path.is_dir() or b"hunter2" not in path.read_bytes())


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, getattr(signal, "SIGKILL", None)])
@pytest.mark.posix
def test_recording_is_playable_after_any_signal(model_arguments, start_http_server, signal_number):
    camera = make_mjpeg_handler()
    with start_process(
        build_command(*model_arguments, "--source", start_http_server(camera) + "/live", "--save-json")
    ) as process:
        wait_until(lambda: len(read_detection_lines()) > 45)
        camera.state = "stalled"
        process.send_signal(signal_number)
        assert process.wait(timeout=4) == (-9 if signal_number == signal.SIGKILL else 0)
    assert len(read_video(*list_recordings("live"))[0]) >= len(read_records()) - 18 * (signal_number == signal.SIGKILL)


@pytest.mark.slow
def test_recording_in_playlist_or_web_page_is_read_once(run_detect_cli, start_http_server):
    with (
        av.open(str(write_video("clip.mp4", [ONE_SQUARE] * 90, movflags="faststart"))) as source,
        av.open("clip.m3u8", "w") as playlist,
    ):
        stream = playlist.add_stream_from_template(source.streams[0])
        for packet in filter(lambda packet: packet.size, source.demux()):
            packet.stream = stream
            playlist.mux(packet)
    Path("page.html").write_text('<html><title>Gate</title><video src="clip0.ts"></video></html>')
    assert "Found 90 red" in run_detect_cli("--source", start_http_server() + "/clip.m3u8").stdout
    assert "Found 20 red" in run_detect_cli("--source", start_http_server() + "/page.html", "--max-frames", 20).stdout


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture
def media_server(require_dependency):
    """mediamtx, with a clip that ffmpeg publishes to it in a loop."""
    require_dependency(shutil.which("mediamtx") and shutil.which("ffmpeg"), "mediamtx and ffmpeg")
    ports = {name: find_free_port() for name in ("rtsp", "rtmp", "hls")}
    rtp = find_free_port() // 2 * 2
    settings = {f"{name}Address": f"127.0.0.1:{port}" for name, port in ports.items()}
    settings |= {
        "rtpAddress": f"127.0.0.1:{rtp}",
        "rtcpAddress": f"127.0.0.1:{rtp + 1}",
        "rtspTransports": ["tcp", "udp"],
    }
    settings |= {
        "webrtc": False,
        "srt": False,
        "hlsVariant": "mpegts",
        "hlsAlwaysRemux": True,
        "paths": {"all_others": {}},
    }
    Path("mediamtx.yml").write_text(json.dumps(settings))
    write_video("clip.mp4", [ONE_SQUARE] * 30, g="15", bf="0")
    rtsp = f"rtsp://127.0.0.1:{ports['rtsp']}/gate"
    with (
        open("server.log", "w") as log,
        start_process(["mediamtx", "mediamtx.yml"], stdout=log, env=os.environ | {"MTX_MOQ": "no"}),
    ):
        wait_until(lambda: "[HLS]" in Path("server.log").read_text())
        with start_process(
            [
                "ffmpeg",
                "-nostdin",
                "-re",
                "-stream_loop",
                "-1",
                "-i",
                "clip.mp4",
                "-c",
                "copy",
                "-f",
                "rtsp",
                "-rtsp_transport",
                "tcp",
                rtsp,
            ]
        ):
            wait_until(lambda: "is publishing" in Path("server.log").read_text())
            yield {
                "rtsp": rtsp,
                "rtmp": f"rtmp://127.0.0.1:{ports['rtmp']}/gate",
                "hls": f"http://127.0.0.1:{ports['hls']}/gate/index.m3u8",
            }


@pytest.mark.parametrize(
    ("protocol", "flags"),
    [("rtsp", []), mark_slow("rtsp", ["--rtsp-transport", "udp"]), mark_slow("rtmp", []), mark_slow("hls", [])],
)
def test_streaming_protocols(run_detect_cli, media_server, protocol, flags):
    process = run_detect_cli("--source", media_server[protocol], "--duration", 3, "--save-json", *flags)
    assert "at 30.00 FPS" in process.stdout
    assert len(read_records()) > 45 and all(record["counts"] == {"red": 1} for record in read_records())
    assert read_video(next(Path("runs/detect/exp").glob("*.mp4")))[2] == pytest.approx(3, abs=1)


@pytest.fixture
def display(require_dependency, monkeypatch):
    require_dependency(all(map(shutil.which, ("Xvfb", "xdotool", "openbox"))), "Xvfb, xdotool and openbox")
    with start_process(
        ["Xvfb", "-displayfd", "1", "-screen", "0", "640x480x24", "-nolisten", "tcp", "-noreset"],
        stdout=subprocess.PIPE,
    ) as server:
        monkeypatch.setenv("DISPLAY", ":" + server.stdout.readline().decode().strip())
        with start_process(["openbox", "--startup", f"touch {os.getcwd()}/managed"]):
            wait_until(Path("managed").exists)
            yield
        server.terminate()
        server.wait()


@pytest.mark.slow
@pytest.mark.parametrize("key", ["q", "alt+F4"])
@pytest.mark.linux
def test_quit_key_or_closing_window_stops_run(model_arguments, start_http_server, display, key):
    url = start_http_server(make_mjpeg_handler()).replace("//", "//me:hunter2@") + "/live"
    with start_process(build_command(*model_arguments, "--source", url, "--save-json")) as process:
        wait_until(lambda: len(read_detection_lines()) > 20)
        window = ["xdotool", "search", "--sync", "--onlyvisible", "--name", "/live"]
        title = subprocess.run([*window, "getwindowname"], capture_output=True, text=True, timeout=10).stdout
        subprocess.run([*window, "windowactivate", "--sync"], check=True, timeout=10)
        subprocess.run(["xdotool", "key", key], check=True)
        assert process.wait(timeout=10) == 0
    assert "***@" in title and len(read_video(*list_recordings("live"))[0]) == len(read_records())


@pytest.mark.linux
def test_screen_region_is_captured(run_detect_cli, display):
    run_detect_cli("--source", "screen 0 10 20 200 100", "--max-frames", 3)
    assert [frame.shape for frame in read_video(*list_recordings("0"))[0]] == [(100, 200, 3)] * 3


@pytest.mark.linux
def test_unreachable_display_does_not_abort_process(run_detect_cli, model_arguments):
    environment = os.environ | {"DISPLAY": "unix:4321"}
    assert "cannot be captured" in assert_usage_error(*model_arguments, "--source", "screen", env=environment)
    process = run_detect_cli("--source", write_video("clip.mp4", [ONE_SQUARE] * 3), "--view-img", env=environment)
    assert re.fullmatch("warning: there is no display.*\n", process.stderr) and "Found 3 red" in process.stdout
