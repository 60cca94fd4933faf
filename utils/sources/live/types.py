"""The interface of a live source, and the frames that it yields."""

from collections.abc import Generator
from fractions import Fraction
from typing import NamedTuple, Protocol

from ...core.types import Array, Size
from ..frame import ImageLoader, VideoStreamInfo


class LiveFrame(NamedTuple):
    load: ImageLoader
    image_size: Size
    stream_info: VideoStreamInfo
    time: float | None = None  # seconds; set only in a recording, whose frames are never dropped


LiveConnection = Generator[LiveFrame]


class LiveSource(Protocol):
    """Constructed on the main thread from `(address, options, is_only_source)`.

    If `is_only_source`, a failed first connection ends the run.
    """

    join_timeout_seconds: float  # how long closing waits for a thread that is blocked in a connection

    def connect(self) -> LiveConnection:
        """Yield frames until the source ends, or raise InputError. Called on a reader thread for each attempt."""


def make_live_frame(pixels: Array, frame_rate: float) -> LiveFrame:
    """Wrap decoded BGR `pixels` from a source that runs at `frame_rate` frames per second."""
    stream_info = VideoStreamInfo(Fraction(frame_rate).limit_denominator(1001))  # keeps NTSC rates such as 30000/1001
    return LiveFrame(lambda reserve: (pixels, None), (pixels.shape[0], pixels.shape[1]), stream_info)
