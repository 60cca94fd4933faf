import asyncio
import json
import os
import re
import signal
import socket
import sys
import threading
import time
from pathlib import Path

import aiohttp
import pytest

import detect as lookonce
from tests.helpers import wait_until
from tests.scenes import (
    RUN_DIRECTORY,
    make_moving_frames,
    make_scripted_camera_handler,
    make_static_frames,
    write_scene_video,
)
from tests.utils.server.helpers import create_walker_camera, get_status, send_get_request, start_dashboard
from utils.engine.frame_processor import FrameProcessor
from utils.server import dashboard, dashboard_state
from utils.server.dashboard_state import create_titles
from utils.visualization import annotator


def test_environment_token_is_not_logged(square_weights, monkeypatch, caplog):
    monkeypatch.setenv("LOOKONCE_WEB_TOKEN", "hunter2" * 3)
    caplog.set_level("INFO")
    lookonce.run(
        square_weights, write_scene_video(make_static_frames(0.1)), imgsz=128, device="cpu", web=0, duration=60
    )
    assert "/?token=$LOOKONCE_WEB_TOKEN" in caplog.text
    assert "hunter2" not in caplog.text + (RUN_DIRECTORY / "run.json").read_text()


def test_a_token_is_required_and_valid_under_any_host_name(model_arguments):
    with start_dashboard(
        *model_arguments, "--source", write_scene_video(make_moving_frames(1)), "--save-events", "--web", "127.0.0.2:0"
    ) as (_, url):
        root, token = url.split("?token=")
        paths = ["", "page.js", "status", "metrics", "live", "events/1/clip", "frames/0", "nothing"]
        assert {send_get_request(root + path + query)[0] for path in paths for query in ("", "?token=%C3%A9")} == {401}
        assert send_get_request(root + "metrics", Host="lookonce")[0] == 401
        authorization = {"Authorization": f"Bearer {token}"}
        status, body = send_get_request(root + "metrics", Host="lookonce", **authorization)
        assert status == 200 and b'lookonce_up{source="files"} 1' in body
        assert send_get_request(root + "status", Origin="http://example.org", **authorization)[0] == 403


def test_without_a_token_only_loopback_names_and_listed_files_are_served(model_arguments):
    with start_dashboard(
        *model_arguments,
        "--source",
        write_scene_video(make_static_frames(1) + make_moving_frames(1)),
        "--save-events",
        "--web",
        0,
    ) as (_, url):
        wait_until(lambda: get_status(url)["finished"])
        assert url.startswith("http://127.0.0.1:") and "token" not in url
        assert send_get_request(url + "events/1/clip")[0] == send_get_request(url, Host="localhost:9")[0] == 200
        for path in ("run.json", "events/door_11.mp4", "events/2/clip", "events/1/id", "frames/20", "%2e%2e/access.py"):
            assert send_get_request(url + path)[0] == 404
        assert (
            send_get_request(url, Host="example.org")[0]
            == send_get_request(url + "live", Origin="http://example.org")[0]
            == 403
        )


@pytest.mark.slow
@pytest.mark.parametrize("is_silent", [False, True])
def test_metrics_report_no_objects_for_a_camera_that_is_down(model_arguments, start_http_server, is_silent):
    camera, resumed = create_walker_camera(), threading.Event()
    show_walker = camera.show
    with start_dashboard(
        *model_arguments, "--source", start_http_server(camera), "--roi", "all=0,0,1,1", "--nosave", "--web", 0
    ) as (_, url):

        def get_gauges():
            return re.findall(
                r"(?m)^lookonce_(up|objects|region_objects)\{.*\} (\d+)$", send_get_request(url + "metrics")[1].decode()
            )

        expected = [("up", "1"), ("objects", "1"), ("region_objects", "1")]
        wait_until(lambda: time.sleep(0.1) or get_gauges() == expected)
        camera.show = (lambda step: resumed.wait() and show_walker(step)) if is_silent else None
        wait_until(lambda: time.sleep(0.1) or ("up", "0") in get_gauges())
        assert get_gauges() == [("up", "0")]
        camera.show = show_walker
        resumed.set()
        wait_until(lambda: time.sleep(0.1) or get_gauges() == expected)


@pytest.mark.parametrize("is_camera", [False, True])
def test_a_hung_model_is_reported_as_stalled(square_weights, start_http_server, monkeypatch, is_camera):
    detect, urls, statuses = FrameProcessor.detect_batch, [], []

    def detect_or_hang(processor, results, *arguments):
        if results[0].source_frame.number > 3:
            wait_until(lambda: time.sleep(0.1) or statuses or record_stall(get_status(urls[0])["sources"][0]), 60)
        detect(processor, results, *arguments)

    def record_stall(status):
        if status["state"] == "stalled":
            statuses.append(status)

    monkeypatch.setattr(FrameProcessor, "detect_batch", detect_or_hang)
    monkeypatch.setattr(dashboard_state, "STALE_SECONDS", 0.5)
    monkeypatch.setattr(
        dashboard.log, "info", lambda *lines: urls.extend(re.findall(r"page is at (\S+)", " ".join(lines)))
    )
    monkeypatch.setattr(dashboard.Dashboard, "wait_for_viewers", lambda *arguments: None)
    source = start_http_server(create_walker_camera()) if is_camera else write_scene_video(make_moving_frames(1))
    lookonce.run(square_weights, source, imgsz=128, device="cpu", nosave=True, hide_window=True, web=0, max_frames=10)
    assert (statuses[0]["up"], statuses[0]["counts"]) == (True, {})


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["rtsp://***@nvr/Streaming/Channels/101"], ["nvr/Streaming/Channels/101"]),
        (
            [f"rtsp://***@nvr/Streaming/Channels/{channel}" for channel in (101, 201)],
            ["Camera 1 · 101", "Camera 2 · 201"],
        ),
        (
            [f"rtsp://nvr/cam?channel={channel}&subtype=0" for channel in (1, 2)],
            ["Camera 1 · channel=1", "Camera 2 · channel=2"],
        ),
        (
            ["rtsp://a/live/1", "rtsp://a/live/2", "rtsp://b/live/1"],
            ["Camera 1 · a/1", "Camera 2 · a/2", "Camera 3 · b/1"],
        ),
        (["http://a/video", "http://a/video/low"], ["Camera 1 · video", "Camera 2 · low"]),
        (["0", "/dev/video2"], ["Camera 1 · 0", "Camera 2 · dev/video2"]),
    ],
)
def test_titles_have_the_camera_number_and_the_differing_segments(labels, expected):
    assert create_titles(labels) == expected


@pytest.mark.posix
def test_frames_are_rendered_only_on_client_request(square_weights, start_http_server, monkeypatch):
    draw_calls, draw, observed = [], annotator.Annotator.draw_results, {}
    monkeypatch.setattr(annotator.Annotator, "draw_results", lambda *arguments: draw_calls.append(draw(*arguments)))
    monkeypatch.setattr(
        dashboard.log, "info", lambda *lines: observed.update(line.split(" at ") for line in lines if "page" in line)
    )

    def wait_for_frames(count):
        def get_frame_count():
            return json.loads(send_get_request(observed["The page is"] + "status")[1])["sources"][0]["frames"]

        target_count = get_frame_count() + count
        wait_until(lambda: time.sleep(0.1) or get_frame_count() >= target_count)

    async def request_two_updates():
        async with aiohttp.ClientSession() as session, session.ws_connect(observed["The page is"] + "live") as live:
            while len(draw_calls) < 2:
                await live.send_str("more")
                while isinstance((await live.receive()).data, bytes):
                    observed["frames_received"] = observed.get("frames_received", 0) + 1
                wait_for_frames(5)

    def request_frames():
        try:
            wait_until(lambda: observed)
            wait_for_frames(5)
            observed["unwatched"] = len(draw_calls)
            asyncio.run(request_two_updates())
        finally:
            os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=request_frames, daemon=True).start()
    summary = lookonce.run(
        square_weights,
        start_http_server(make_scripted_camera_handler()),
        imgsz=128,
        device="cpu",
        nosave=True,
        hide_window=True,
        web=0,
    )
    assert (
        observed["unwatched"] == 0 and 1 <= observed["frames_received"] <= len(draw_calls) <= 4 and summary.frames >= 10
    )


def test_invalid_web_options_are_rejected_before_model_load(monkeypatch):
    def get_usage_error(**options):
        with pytest.raises(lookonce.UsageError) as error_info:
            lookonce.run("missing.pt", **options)
        return str(error_info.value)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert re.fullmatch(
            r"--web 127.0.0.1:\d+: cannot listen .* in use\)", get_usage_error(web=listener.getsockname()[1])
        )
    for invalid_address in ("localhost", "70000", "-1", "a:b", ""):
        assert "expected PORT or HOST:PORT" in get_usage_error(web=invalid_address)
    assert "--ray cannot" in get_usage_error(web=0, ray=True)
    assert "would hide the token" in get_usage_error(web="127.0.0.2:0", quiet=True)
    monkeypatch.setenv("LOOKONCE_WEB_TOKEN", "short")
    assert "at least 16" in get_usage_error(web=0)
    monkeypatch.setitem(sys.modules, "aiohttp", None)
    assert '.[web]"' in get_usage_error(web=0) and not Path("runs").exists()
