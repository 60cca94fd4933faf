"""Frames of a monitor, or of a region of one."""

import time

import cv2
import mss
import numpy as np

from ...config.options import Options
from ...core.errors import InputError, describe_error
from .types import LiveConnection, make_live_frame


class Screen:
    """The address is `screen [NUMBER] [LEFT TOP WIDTH HEIGHT]`."""

    join_timeout_seconds = 15.0  # Python aborts at exit if a thread is inside OpenCV

    def __init__(self, address: str, options: Options, is_only_source: bool) -> None:
        self._address, self._options = address, options

    def connect(self) -> LiveConnection:
        numbers = [int(word) for word in self._address.split()[1:]]
        if len(numbers) not in (0, 1, 4, 5):
            raise InputError(f"expected screen [NUMBER] [LEFT TOP WIDTH HEIGHT], got {self._address!r}")
        frame_rate = self._options.camera_fps or 30
        try:
            with mss.MSS() as screen:
                region = dict(screen.monitors[numbers[0] if len(numbers) % 2 else 0])
                if len(numbers) > 1:
                    left, top, width, height = numbers[-4:]
                    region = {
                        "left": region["left"] + left,
                        "top": region["top"] + top,
                        "width": width,
                        "height": height,
                    }
                while True:
                    deadline = time.monotonic() + 1 / frame_rate
                    yield make_live_frame(cv2.cvtColor(np.asarray(screen.grab(region)), cv2.COLOR_BGRA2BGR), frame_rate)
                    time.sleep(max(deadline - time.monotonic(), 0))
        except (mss.ScreenShotError, IndexError) as error:
            raise InputError(f"the screen cannot be captured ({describe_error(error)})") from error
