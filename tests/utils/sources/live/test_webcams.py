"""Webcams, with a fake `cv2.VideoCapture`."""

import subprocess
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import pytest

from detect import UsageError, run
from tests.helpers import ROOT, list_recordings, read_video
from utils.cli import job
from utils.sinks import display
from utils.sources.discovery import list_inputs
from utils.sources.live import registry, webcam


class FakeCapture:
    """Supports 640x480 and 1280x720, always at 15 FPS. A device path accepts a mode only with the V4L2 backend."""

    def __init__(self, device, backend=cv2.CAP_ANY):
        self.is_permitted = threading.current_thread() is threading.main_thread()  # as on macOS
        self.accepts_modes = device == 0 or backend == cv2.CAP_V4L2
        self.requested = {}

    def isOpened(self):
        return self.is_permitted

    def set(self, setting, value):
        if self.accepts_modes:
            self.requested[setting] = value

    def get(self, setting):
        return {cv2.CAP_PROP_FPS: 15}[setting]

    def read(self):
        time.sleep(1 / 15)
        is_large = (
            self.requested.get(cv2.CAP_PROP_FRAME_WIDTH, 0) > 1000 and self.requested[cv2.CAP_PROP_FRAME_HEIGHT] > 600
        )
        return True, np.zeros((720, 1280, 3) if is_large else (480, 640, 3), np.uint8)

    def release(self):
        time.sleep(0.6)
        print("released")


@pytest.mark.parametrize(("source", "name"), [(0, "0"), ("/dev/null", "null")])
@pytest.mark.posix
def test_webcam_mode_is_requested_and_actual_mode_is_logged(square_weights, monkeypatch, capsys, caplog, source, name):
    monkeypatch.setattr(cv2, "VideoCapture", FakeCapture)
    caplog.set_level("INFO", "lookonce")
    summary = run(square_weights, source, imgsz=64, device="cpu", camera_size="1920x1080", camera_fps=60, max_frames=3)
    log = caplog.text + capsys.readouterr().out
    assert summary.frames == 3 and f"1/1: {source}... Success (1280x720 at 15.00 FPS)" in log and "released" in log
    assert read_video(*list_recordings(name))[0][0].shape == (720, 1280, 3)


def test_open_stream_releases_webcam_at_exit(square_weights):
    program = f"""
import cv2, detect, tests.utils.sources.live.test_webcams
cv2.VideoCapture = tests.utils.sources.live.test_webcams.FakeCapture
stream = detect.Detector({str(square_weights)!r}, imgsz=64, device="cpu").stream(0)
next(stream)
"""
    process = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True, timeout=60)
    assert (process.returncode, process.stdout, process.stderr) == (0, "released\n", "")


@pytest.mark.parametrize(
    ("address", "expected"),
    [("0", "Webcam"), ("screen", "Screen"), ("screen 1 -5 0 9 9", "Screen"), ("rtsp://host/a", "NetworkStream")],
)
def test_address_selects_source_type_unless_it_is_a_file(address, expected):
    assert registry.get_live_source_type(address).__name__ == expected
    Path("screen 7").touch()
    assert registry.get_live_source_type("screen 7").__name__ == "NetworkStream"


def test_missing_file_in_stream_list_does_not_capture_screen(square_weights):
    Path("cameras.streams").write_text("screencast.mp4\n")
    with pytest.raises(UsageError, match=r"screencast\.mp4: no such camera or file"):
        run(square_weights, "cameras.streams", imgsz=64, device="cpu", max_frames=1, hide_window=True)


def test_missing_device_path_is_listed_as_stream():
    assert [item.media_type for item in list_inputs(["0", "/dev/video97"]).inputs] == ["stream"] * 2


def mock_permission_prompt(monkeypatch, platform, failure_count):
    """Fail the first `failure_count` opens, as AVFoundation does until the user responds. Return all captures."""
    captures = []

    def open_capture(device):
        captures.append(FakeCapture(device))
        captures[-1].is_permitted &= len(captures) > failure_count
        return captures[-1]

    monkeypatch.setattr(cv2, "VideoCapture", open_capture)
    monkeypatch.setattr(webcam, "sys", SimpleNamespace(platform=platform))
    monkeypatch.setattr(webcam, "PERMISSION_RETRY_SECONDS", 0.01)
    return captures


def test_single_webcam_is_retried_during_macos_permission_prompt(square_weights, monkeypatch, caplog):
    captures = mock_permission_prompt(monkeypatch, "darwin", failure_count=4)
    summary = run(square_weights, 0, imgsz=64, device="cpu", max_frames=2, hide_window=True)
    assert (summary.frames, len(captures)) == (2, 5) and caplog.text.count("if macOS asks") == 1


@pytest.mark.parametrize(("platform", "is_retried"), [("darwin", True), ("linux", False)])
def test_single_webcam_without_permission_raises_usage_error(square_weights, monkeypatch, platform, is_retried):
    captures = mock_permission_prompt(monkeypatch, platform, failure_count=float("inf"))
    monkeypatch.setattr(webcam, "PERMISSION_TIMEOUT_SECONDS", 0.1)
    with pytest.raises(UsageError, match="access is denied"):
        run(square_weights, 0, imgsz=64, device="cpu", hide_window=True)
    assert (len(captures) > 1) == is_retried


@pytest.mark.parametrize(("platform", "is_stopped"), [("darwin", False), ("linux", True)])
def test_invisible_window_stops_run_except_on_macos(square_weights, monkeypatch, platform, is_stopped):
    """WND_PROP_VISIBLE is 0 for a minimized window in Cocoa, and for a closed one in Qt and Win32."""
    visibility = iter([1.0])
    for name in ("namedWindow", "resizeWindow", "imshow", "destroyAllWindows"):
        monkeypatch.setattr(cv2, name, lambda *arguments: None)
    monkeypatch.setattr(cv2, "pollKey", lambda: -1)
    monkeypatch.setattr(cv2, "getWindowProperty", lambda title, name: next(visibility, 0.0))
    monkeypatch.setattr(cv2, "VideoCapture", FakeCapture)
    monkeypatch.setattr(job, "get_display_error", lambda: None)
    monkeypatch.setattr(display, "sys", SimpleNamespace(platform=platform))
    summary = run(square_weights, 0, imgsz=64, device="cpu", max_frames=15, nosave=True)
    assert (summary.frames < 15) == is_stopped
