"""`--start` and `--end`: the frames of a video whose times lie in a half-open interval."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ..config.options import Options
from ..core.errors import InputError
from .frame import Frame

TIME_TOLERANCE_SECONDS = 1e-6  # frame times are sums of floats


class TimeRange(NamedTuple):
    """Seconds from the start of a video. `end` is excluded."""

    start: float = 0.0
    end: float = math.inf

    @classmethod
    def from_options(cls, options: Options) -> "TimeRange":
        return cls(options.start or 0.0, options.end or math.inf)

    def has_started(self, time: float) -> bool:
        return time >= self.start - TIME_TOLERANCE_SECONDS

    def has_ended(self, time: float) -> bool:
        return time >= self.end - TIME_TOLERANCE_SECONDS

    def make_empty_error(self, video_end_time: float) -> InputError:
        if video_end_time <= self.start + TIME_TOLERANCE_SECONDS or self.end == math.inf:
            return InputError(f"video has no frames from --start {self.start:g}: the video ends at {video_end_time:g}s")
        return InputError(f"video has no frames from --start {self.start:g} to --end {self.end:g}")


FULL_RANGE = TimeRange()


def select_time_range(frames: Iterable[Frame], time_range: TimeRange) -> Iterator[Frame]:
    """Yield the `frames` in `time_range`, and read no further than the first one after it.

    Raises:
        InputError: There are frames, but none in `time_range`.
    """
    frame, is_empty = None, True
    for frame in frames:
        assert frame.time is not None
        if time_range.has_ended(frame.time):
            break
        if time_range.has_started(frame.time):
            is_empty = False
            yield frame
    if frame and is_empty:
        raise time_range.make_empty_error(frame.display_interval[1])
