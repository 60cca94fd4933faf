"""Frames of a local camera, read through OpenCV."""

import os
import sys
import time
from contextlib import suppress
from pathlib import Path

import cv2

from ...config.options import Options
from ...core import log
from ...core.errors import InputError
from ...core.special_files import describe_special_path
from .types import LiveConnection, make_live_frame

PERMISSION_TIMEOUT_SECONDS, PERMISSION_RETRY_SECONDS = 30.0, 1.0  # for the user to answer macOS's camera prompt


class Webcam:
    """A camera index or device path. If `is_only_source`, waits for the camera permission on macOS."""

    # Python aborts at exit if a thread is inside OpenCV, whose read timeout for a webcam is 10 seconds.
    join_timeout_seconds = 15.0

    def __init__(self, address: str, options: Options, is_only_source: bool) -> None:
        self._address, self._options = address, options
        self._initial_capture: cv2.VideoCapture | None = None
        with suppress(InputError, cv2.error):  # `connect` retries and reports the error
            self._initial_capture = self._open_capture()  # macOS asks for permission only from the main thread
            if is_only_source and sys.platform == "darwin" and not self._initial_capture.isOpened():
                self._initial_capture = self._wait_for_permission()

    def _wait_for_permission(self) -> cv2.VideoCapture:
        """OpenCV shows the prompt and fails without waiting for the answer, exactly as for a missing camera."""
        timeout = PERMISSION_TIMEOUT_SECONDS
        log.warning(f"{self._address}: if macOS asks for access to the camera, allow it; retrying for {timeout:.0f}s")
        deadline = time.monotonic() + timeout
        while True:
            time.sleep(PERMISSION_RETRY_SECONDS)
            capture = self._open_capture()
            if capture.isOpened() or time.monotonic() >= deadline:
                return capture

    def connect(self) -> LiveConnection:
        capture, self._initial_capture = self._initial_capture or self._open_capture(), None
        return _read_capture(capture, self._options)

    def _open_capture(self) -> cv2.VideoCapture:
        address = self._address
        if address.isdecimal():
            return cv2.VideoCapture(int(address))
        if os.path.exists(address) and Path(address).is_char_device():
            return cv2.VideoCapture(address, cv2.CAP_V4L2)  # by default a path goes to FFmpeg, which sets no mode
        raise InputError(describe_special_path(address) or "no such camera or file, and not a URL")


def _read_capture(capture: cv2.VideoCapture, options: Options) -> LiveConnection:
    try:
        if not capture.isOpened():
            raise InputError("no such camera, or the camera is in use or access is denied")
        if options.camera_size or options.camera_fps:
            capture.set(cv2.CAP_PROP_FOURCC, cv2.VideoWriter.fourcc(*"MJPG"))  # large modes need MJPG over USB 2
        if options.camera_size:
            capture.set(cv2.CAP_PROP_FRAME_WIDTH, options.camera_size[0])
            capture.set(cv2.CAP_PROP_FRAME_HEIGHT, options.camera_size[1])
        if options.camera_fps:
            capture.set(cv2.CAP_PROP_FPS, options.camera_fps)
        frame_rate = capture.get(cv2.CAP_PROP_FPS)
        while (read_result := capture.read())[0]:
            yield make_live_frame(read_result[1], frame_rate if 0 < frame_rate <= 1000 else 30)
        raise InputError("the camera returned no frame")
    finally:
        capture.release()
