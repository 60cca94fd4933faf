"""Redaction of secrets in URLs and messages."""

import time
from pathlib import Path

import pytest

from tests.cameras import make_mjpeg_handler
from tests.helpers import write_image
from utils.core.errors import UsageError
from utils.core.redaction import redact_text, redact_url
from utils.sources.discovery import list_inputs


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("rtsp://admin:p@ss/w?rd@cam:554/h264", "rtsp://***@cam:554/h264"),
        ("rtsp://admin:12345#x@cam/h264", "rtsp://***@cam/h264"),
        ("rtsp://admin:1234/5@cam/h264", "rtsp://***@cam/h264"),
        ("rtsp://admin:two words@[::1]/a", "rtsp://***@[::1]/a"),
        ("http://cam/video.cgi?channel=1&user=me&pwd=x&abc123", "http://cam/video.cgi?channel=1&user=***&pwd=***&***"),
        ("rtsp://cam/user=admin_password=abc_channel=1.sdp", "rtsp://cam/user=admin_password=***"),
        ("rtsps://cam:7441/AbCdEf0123456789?enableSrtp", "rtsps://cam:7441/***?***"),
        ("rtmp://host/live2/abcd-efgh-1234-ijkl", "rtmp://host/live2/***"),
        ("https://host:8443/photos/me@2x.jpg#token", "https://host:8443/photos/me@2x.jpg"),
        ("rtsp://cam/Streaming/Channels/101", "rtsp://cam/Streaming/Channels/101"),
        ("http://cam/live/alice/hunter2/101.ts", "http://cam/live/***/***/101.ts"),
        ("http://cam/live/cam1/123/101.m3u8", "http://cam/live/***/***/101.m3u8"),
        ("http://cam/movie/alice/hunter2/7.mkv", "http://cam/movie/***/***/7.mkv"),
        ("http://cam:8080/alice/hunter2/101", "http://cam:8080/***/***/101"),
        ("http://cam/alice/hunter2/snapshot.jpg", "http://cam/***/***/snapshot.jpg"),
        ("http://cam/x/alice/hunter2/video", "http://cam/***/***/***/video"),
        ("RTSP://cam/alice/hunter2/gate", "RTSP://cam/***/***/gate"),
        ("http://cam/axis-cgi/mjpg/video.cgi", "http://cam/axis-cgi/mjpg/video.cgi"),
        ("http://cam/gate/index.m3u8", "http://cam/***/index.m3u8"),
        ("rtsp://cam/hunter2/main", "rtsp://cam/***/main"),
        ("http://cam/hunter2/video", "http://cam/***/video"),
        ("rtsp://cam/live/gate", "rtsp://cam/live/gate"),
        ("http://host/photos/gate.jpg", "http://host/photos/gate.jpg"),
        ("http://host/trips/2024/rome/a.mp4", "http://host/trips/2024/rome/a.mp4"),
        ("http://host/items/12345/image", "http://host/items/12345/image"),
        ("http://cam/live/Ab3dEf6hIj9kLm2nOp.flv", "http://cam/live/***.flv"),
        ("http://cam/live/abcd-efgh-1234-ijkl.live.m3u8", "http://cam/live/***.live.m3u8"),
        ("http://cam/vod/0f1e2d3c4b5a69788796a5b4.mp4", "http://cam/vod/***.mp4"),
        ("http://cam/snap/aBcDeFgHiJkLmNoP.jpg", "http://cam/snap/***.jpg"),
        ("http://admin:1234/5@cam/video", "http://***@cam/video"),
        ("http://admin:pw@host/photo@2x.png", "http://***@host/photo@2x.png"),
        ("http://admin:pw@host/v?user=me@example.org", "http://***@host/v?user=***"),
        ("http://proxy/get/http://admin:pw@cam/v", "http://proxy/get/http://***@cam/v"),
        ("http://cam/v?stream=rtsp://admin:pw@cam", "http://cam/v?stream=***"),
        ("door,http://admin:pw@cam/v", "door,http://***@cam/v"),
        ("admin:two words@cam/v?token=x", "***@cam/v?token=***"),
        ("rtsp:/admin:pw@cam", "***@cam"),
        ("cam.local:8080/live/Ab3dEf6hIj9kLm2nOp.flv", "cam.local:8080/live/***.flv"),
    ],
)
def test_redact_url_is_correct_and_idempotent(url, expected):
    assert redact_url(url) == expected == redact_url(expected)


@pytest.mark.parametrize(
    "name",
    [
        "photo@2x.png",
        "IMG_20240101_123456.jpg",
        "000a1249af2bc5f0.jpg",
        "my%20holiday%202024%20beach.jpg",
        "VID_20240101_123456.mp4",
        "BigBuckBunny_1080p_h264.mov",
        "door_2024-01-01_12-00-00.ts",
        "cam1.live.flv",
    ],
)
def test_ordinary_file_names_are_not_redacted(name):
    for source in (name, f"/data/12:30/{name}", f"C:\\data\\{name}", f"http://127.0.0.1:80/videos/{name}"):
        assert redact_url(source) == source
        assert redact_text(f"error: {source}: why?") == f"error: {source}: why?"


@pytest.mark.parametrize("url", ["rtsp://admin:my hunter2@cam/v", "'admin:hunter2@cam'", "--src=cam/v?key=hunter2"])
def test_redact_text_removes_secrets_from_message(url):
    redacted = redact_text(f"unrecognized arguments: {url} (see --help)")
    assert (
        "hunter2" not in redacted
        and redacted.startswith("unrecognized arguments: ")
        and redacted.endswith("(see --help)")
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "unit", ["a", "1", "a1", "aB", "a.", "a:", "@", "/@", "a://", "a://b:c ", "key=", "?", "/", ")"]
)
def test_redaction_takes_linear_time(unit):
    start_time = time.process_time()
    for prefix in ("", "http://h/", "rtsp://u:p@h/"):
        redact_url(text := prefix + unit * 50_000)
        redact_text(text + "?")
    assert time.process_time() - start_time < 10  # the slowest takes 2 seconds, and quadratic time minutes


@pytest.mark.parametrize("suffix", [".txt", ".streams"])
def test_rejected_list_entries_do_not_leak_secrets(run_detect_cli, start_http_server, suffix):
    key = "hunter2Ab3dEf6hIj9k"
    valid_source = (
        write_image("a.png") if suffix == ".txt" else f"{start_http_server(make_mjpeg_handler())}/live/{key}.flv"
    )
    host = start_http_server().removeprefix("http://")
    lines = [f"door,http://admin:hunter2@{host}", f"admin:my hunter2@{host}", f"{host}/v?token=hunter2"]
    Path("in" + suffix).write_text("\n".join([str(valid_source), *lines, f"{host}/live/{key}.flv"]))
    process = run_detect_cli(
        "--source", "in" + suffix, "--duration", 1, "--save-json", "--save-table", "--save-txt", expected_status=1
    )
    assert "Failed: 4 inputs" in process.stdout and "1 red" in process.stdout
    assert "hunter2" not in process.stdout + process.stderr
    for path in Path("runs").rglob("*"):
        assert "hunter2" not in str(path) and (path.is_dir() or b"hunter2" not in path.read_bytes())
    for source in (*lines, [str(write_image("a.png")), f"rtsp://admin:hunter2@{host}"]):
        with pytest.raises(UsageError) as error:
            list_inputs(source)
        assert "hunter2" not in str(error.value)
