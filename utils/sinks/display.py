"""`--view-img`: a window for the files, or one for each camera. Only the main thread may use it."""

import os
import re
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable

import cv2

from ..core.text import escape_unprintable
from ..visualization.labels import NAVY, WHITE
from .base import FrameOutput

MAX_WINDOW_SIDE = 1280  # pixels on the longer side
DISPLAY_PROBE_SCRIPT = "import cv2; cv2.namedWindow('lookonce'); cv2.destroyAllWindows()"


def get_display_error() -> str | None:
    """Return the reason why no window can be opened, or None if one can."""
    if re.search(r"GUI: +NONE", cv2.getBuildInformation()):
        return "the installed OpenCV is a headless build"
    return None if _has_display() else "there is no display"


def _has_display() -> bool:
    """Qt aborts the process when it cannot reach a display, so a child process tries first."""
    if sys.platform == "linux" and not (os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")):
        return False
    try:
        return (
            subprocess.run(
                [sys.executable, "-P", "-c", DISPLAY_PROBE_SCRIPT], capture_output=True, timeout=15
            ).returncode
            == 0
        )
    except subprocess.TimeoutExpired:
        return False


class WindowViewer:
    def __init__(self, on_quit: Callable[[], None]) -> None:
        self._on_quit, self._closed = on_quit, False
        self._frame_times: dict[str, deque[float]] = {}  # by window title: the display times of recent frames
        self._opened_titles: set[str] = set()

    def show(self, output: FrameOutput) -> None:
        self.poll()
        if self._closed:
            return
        item, image = output.result.source_frame.input, output.get_annotated_image()
        title = (
            escape_unprintable(item.label).encode("ascii", "replace").decode()
            if item.media_type == "stream"
            else "lookonce"
        )
        scale = min(MAX_WINDOW_SIDE / max(image.shape), 1)
        resized = cv2.resize(image, [max(round(side * scale), 1) for side in image.shape[1::-1]])
        if title not in self._frame_times:
            cv2.namedWindow(title, cv2.WINDOW_NORMAL | cv2.WINDOW_KEEPRATIO | cv2.WINDOW_GUI_NORMAL)
            cv2.resizeWindow(title, *resized.shape[1::-1])
        times = self._frame_times.setdefault(title, deque(maxlen=30))
        times.append(time.monotonic())
        if len(times) > 1:
            text, corner = f"{(len(times) - 1) / (times[-1] - times[0] or 1):.1f} FPS", (8, resized.shape[0] - 10)
            cv2.rectangle(resized, (0, corner[1] - 22), (120, resized.shape[0]), NAVY, -1)
            cv2.putText(resized, text, corner, cv2.FONT_HERSHEY_SIMPLEX, 0.7, WHITE, 2, cv2.LINE_AA)
        cv2.imshow(title, resized)
        self.poll()

    def poll(self) -> None:
        """Process window events, and call `on_quit` if `q` was pressed or a window was closed."""
        if self._frame_times and not self._closed:
            key = cv2.pollKey() & 0xFF
            visible = {title for title in self._frame_times if _is_visible(title)}
            self._closed = key in b"qQ" or bool(self._opened_titles - visible)
            self._opened_titles |= visible
            if self._closed:
                self._on_quit()

    def close(self) -> None:
        if self._frame_times:
            cv2.destroyAllWindows()


def _is_visible(title: str) -> bool:
    # OpenCV's Cocoa windows have no close button, and WND_PROP_VISIBLE is 0 while one is minimized or hidden.
    if sys.platform == "darwin":
        return True
    try:
        return cv2.getWindowProperty(title, cv2.WND_PROP_VISIBLE) >= 1
    except cv2.error:  # raised by Qt after the last window is closed
        return False
