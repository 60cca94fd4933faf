"""Frames of a network camera, or of a recording that is read as a stream."""

import itertools
import time
from contextlib import ExitStack

from ...config.options import Options
from ...core.errors import InputError
from ...core.text import format_count
from ...net.client import HttpError
from ..frame import TruncatedInputError
from ..video.colors import make_frame_loader
from ..video.decoder import VideoDecoder
from .feeds import READ_TIMEOUT_SECONDS, StreamContainer, describe_ffmpeg_error
from .types import LiveConnection, LiveFrame

MAX_FAILED_ATTEMPTS = 4  # consecutive attempts without progress in a recording; about 4 seconds with the delays
MIN_LIVE_ARRIVAL_RATIO = 0.5  # minimum arrival seconds per second of live video, allowing for an initial burst
EXPIRED_LINK_STATUSES = (403, 410)  # after a complete body, these indicate a finished recording


class NetworkStream:
    """Keeps state across connections, so that each frame of a recording is yielded exactly once."""

    join_timeout_seconds = 0.3  # a reader blocked on a dead connection is abandoned

    def __init__(self, address: str, options: Options, is_only_source: bool) -> None:
        self._address, self._options = address, options
        self._played_count = 0  # frames yielded from a recording
        self._failed_attempts = 0
        self._body_prefix = b""  # of the last body of unknown length, if it may be a recording
        self._is_camera = False

    def connect(self) -> LiveConnection:
        try:
            with ExitStack() as stack:
                container = StreamContainer(stack, self._options)
                container.open(self._address)
                if not self._has_ended(container):
                    yield from self._iter_frames(container)
        except InputError as error:
            has_expired = isinstance(error, HttpError) and error.status in EXPIRED_LINK_STATUSES
            if has_expired and self._is_camera and self._body_prefix:
                return
            self._failed_attempts += 1
            # A body of unknown length may be a camera, which is retried indefinitely.
            if self._played_count and not self._body_prefix and self._failed_attempts > MAX_FAILED_ATTEMPTS:
                raise TruncatedInputError(
                    f"the stream is truncated after {format_count(self._played_count, 'frame')} ({error})"
                ) from None
            raise

    def _has_ended(self, container: StreamContainer) -> bool:
        """A body of unknown length that repeats the previous prefix is a recording. Any other is a camera."""
        if download := container.unbounded_download:
            download.wait_until(lambda: len(download.body_prefix) >= len(self._body_prefix), READ_TIMEOUT_SECONDS)
            is_same = bool(self._body_prefix) and download.body_prefix.startswith(self._body_prefix)
            if is_same and self._is_camera:  # the recording arrived at a real-time rate, and has been read to its end
                return True
            if self._is_camera or (self._body_prefix and not is_same):
                self._is_camera, self._body_prefix = True, b""
                container.mark_live()
        return False

    def _iter_frames(self, container: StreamContainer) -> LiveConnection:
        decoder = VideoDecoder(container.container)
        timed_frames, playback_clock, start_time = iter(decoder), _PlaybackClock(), 0.0
        if first_frame := next(timed_frames, None):
            stream_info = decoder.get_stream_info(first_frame[0])
            for index, (video_frame, start_time, _) in enumerate(itertools.chain([first_frame], timed_frames)):
                if container.is_recording and container.http_files and container.http_files.error_message:
                    break  # the frame decoded from the final bytes is incomplete
                if container.is_recording and index < self._played_count:
                    continue
                container.update_live_detection(start_time)
                if container.is_recording:
                    self._played_count, self._failed_attempts = index + 1, 0
                elif container.container.format.name == "hls":
                    playback_clock.wait_until(start_time)
                size = video_frame.height, video_frame.width
                yield LiveFrame(
                    make_frame_loader(video_frame), size, stream_info, start_time if container.is_recording else None
                )

        error_message = (container.http_files and container.http_files.error_message) or decoder.error_message
        if download := container.unbounded_download:
            if (
                not (error_message or download.has_explicit_end)
                and download.elapsed_seconds > MIN_LIVE_ARRIVAL_RATIO * start_time
            ):
                container.mark_live()  # may be a disconnected camera; the next connection decides
            self._is_camera = not container.is_recording
            self._body_prefix = b"" if self._is_camera and error_message else download.body_prefix
        if not container.is_recording:
            self._played_count = 0
        if error_message or not (container.is_recording and first_frame):
            raise InputError(describe_ffmpeg_error(error_message or "the stream ended"))
        if container.http_files and container.http_files.missing_segment_count:
            raise TruncatedInputError(
                f"the server lacks {format_count(container.http_files.missing_segment_count, 'segment')} "
                "of the playlist"
            )


class _PlaybackClock:
    """Paces the frames of a live playlist in real time, since whole segments arrive at once."""

    def __init__(self) -> None:
        self._time_origin: float | None = None

    def wait_until(self, seconds: float) -> None:
        if self._time_origin is None:
            self._time_origin = time.monotonic() - seconds
        delay_seconds = self._time_origin + seconds - time.monotonic()
        if abs(delay_seconds) >= 1:
            self._time_origin = None
        elif delay_seconds > 0:
            time.sleep(delay_seconds)
