"""Encoding browser-compatible H.264 video with the source's timestamps, color metadata and audio."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from fractions import Fraction
from functools import partial
from typing import Any

import av
import cv2
import numpy as np

from ..concurrency.pipeline import OrderedPipeline
from ..core.types import Array, Size
from ..preprocess.letterbox import Letterbox
from ..sources.frame import VideoStreamInfo
from ..sources.video.colors import LIMITED_RANGE, YuvConverter
from ..storage.atomic_files import is_locked, lock_file

PASSTHROUGH_AUDIO_CODECS = ("aac", "mp3", "mp3float")
SEEK_MARGIN_SECONDS = 1.0  # audio packets may be stored before the video packets of the same time
DISCONTINUITY_SECONDS = 0.5  # heuristic: a larger backward jump is a timestamp reset, not jitter


class AudioMuxer:
    """Muxes every audio stream of a file: copied if browsers support its codec, and otherwise transcoded to AAC."""

    def __init__(self, path: str, output: Any, start_time: float) -> None:
        """Audio before `start_time`, in seconds from the start of the file at `path`, is dropped."""
        self._source, self._output = av.open(path), output
        self._output_streams: dict[int, Any] = {}
        self._passthrough_indices: set[int] = set()
        for track in self._source.streams.audio:
            codec = track.codec_context
            if codec is None or not codec.sample_rate or not codec.layout.nb_channels:
                continue
            if codec.name in PASSTHROUGH_AUDIO_CODECS and codec.sample_rate >= 16_000:
                self._output_streams[track.index] = output.add_stream_from_template(track)
                self._passthrough_indices.add(track.index)
            else:
                layout = {1: "mono", 6: "5.1"}.get(codec.layout.nb_channels, "stereo")
                self._output_streams[track.index] = output.add_stream("aac", 48_000, layout=layout)
        origin = (self._source.start_time or 0) / av.time_base + start_time
        self._time_offsets = dict.fromkeys(self._output_streams, -origin)
        self._min_time = 0.0 if start_time else -float("inf")  # an encoder's priming samples precede time 0
        if start_time > SEEK_MARGIN_SECONDS and not self._source.format.flags & av.format.Flags.ts_discont.value:
            with suppress(av.FFmpegError):  # it is then read from its start
                self._source.seek(round((origin - SEEK_MARGIN_SECONDS) * av.time_base))
        self._end_times = dict.fromkeys(self._output_streams, -float("inf"))
        self._packets = self._iter_packets()
        self._muxed_until = 0.0

    def mux_until(self, time: float) -> None:
        while self._muxed_until < time and (packet := next(self._packets, None)) is not None:
            self._output.mux(packet)

    def close(self, is_complete: bool) -> None:
        with self._source:
            if is_complete:
                self.mux_until(float("inf"))
            for index in self._output_streams.keys() - self._passthrough_indices:
                self._output.mux(self._output_streams[index].encode(None))

    def _iter_packets(self) -> Iterator[Any]:
        with suppress(av.FFmpegError):  # the video decoder reports a corrupt file
            for packet in self._source.demux(tuple(self._output_streams)) if self._output_streams else ():
                if packet.pts is None or not packet.size:
                    continue
                index, time_base = packet.stream_index, packet.time_base
                if index in self._passthrough_indices:
                    time = self._assign_start_time(
                        index, float(packet.pts * time_base), float((packet.duration or 1) * time_base)
                    )
                    packet.pts = packet.dts = round(time / time_base)
                    packet.stream = self._output_streams[index]
                    if time >= self._min_time:
                        yield packet
                else:
                    yield from self._transcode_packet(packet)

    def _transcode_packet(self, packet: Any) -> Iterator[Any]:
        index, timestamp = packet.stream_index, float(packet.pts * packet.time_base)
        with suppress(av.FFmpegError, ValueError):  # a corrupt packet becomes a gap in the audio
            for frame in packet.decode():
                duration = frame.samples / frame.sample_rate  # .dav files report 1 ms as every packet's duration
                time = self._assign_start_time(index, timestamp, duration)
                frame.pts = round(time * frame.sample_rate)
                frame.time_base = Fraction(1, frame.sample_rate)
                timestamp += duration
                if time >= self._min_time:
                    yield from self._output_streams[index].encode(frame)

    def _assign_start_time(self, stream_index: int, timestamp: float, duration: float) -> float:
        """Return the output start time of an audio segment in seconds, clamped to the end of the previous segment."""
        time, end = timestamp + self._time_offsets[stream_index], self._end_times[stream_index]
        if time < end - DISCONTINUITY_SECONDS:
            self._time_offsets[stream_index] += end - time
        time = max(time, end)
        self._end_times[stream_index] = self._muxed_until = time + duration
        return time


# A constant quantizer needs no lookahead, which saves a third of the time at the same size and quality.
# The default motion vector range depends on the thread count, which would make the output depend on it too.
X264_OPTIONS = {"preset": "ultrafast", "qp": "24", "x264-params": "deblock=1:mvrange=128:mvrange-thread=128"}
IDR_START_CODE = b"\0\0\1\x65"  # the start code and NAL header of an IDR slice
# Fragments make a recording playable up to its last half second, however the process ends.
FRAGMENTED_MP4_OPTIONS = {"movflags": "empty_moov+default_base_moof", "frag_duration": "500000", "flush_packets": "1"}
MIN_TIMESCALE = 90_000  # ticks per second: MPEG's standard clock
RECORDING_COMMENT_PREFIX = "lookonce recording "  # plus the filename: marks a file that --max-disk may remove
MAX_VIDEO_SIDE = 16_000  # x264 rejects sides over 16,384, and FFmpeg frames of about that many pixels squared
# Color conversion takes about five times as long as drawing a frame and passing it to x264.
MAX_CONVERTER_THREADS = 4


class VideoEncoder:
    def __init__(
        self,
        path: str,
        first_image: Array,
        stream_info: VideoStreamInfo,
        frame_rate: Fraction,
        is_live: bool,
        threads: int,
        final_name: str = "",
        audio_start_time: float = 0.0,
    ) -> None:
        """Open `path` for frames of the size of `first_image`. With `is_live`, the file is playable while it grows.

        `--max-disk` may remove a file that has a `final_name`, for as long as it keeps that name.
        `audio_start_time` is the source's time, in seconds, that becomes time 0 of the audio.
        """
        self._container = av.open(
            path, "w", "mp4", container_options=FRAGMENTED_MP4_OPTIONS if is_live else {"movflags": "faststart"}
        )
        if stream_info.creation_time:  # the only source tag that is copied: others may hold a location
            self._container.metadata["creation_time"] = stream_info.creation_time
        self._lock_stack = ExitStack()
        if final_name:
            self._container.metadata["comment"] = _format_recording_comment(final_name)
        if is_live:
            self._lock_stack.enter_context(lock_file(path))
        scale = min(MAX_VIDEO_SIDE / max(first_image.shape[:2]), 1)
        size = max(int(first_image.shape[0] * scale), 1), max(int(first_image.shape[1] * scale), 1)
        codec_options = X264_OPTIONS | {"tune": "zerolatency"} if is_live else X264_OPTIONS
        self._stream = stream = self._container.add_stream("libx264", frame_rate, codec_options)
        codec = stream.codec_context
        # Browsers play only 4:2:0, which needs even sides.
        codec.height, codec.width = (side + side % 2 for side in size)
        codec.pix_fmt, codec.color_range = "yuv420p", LIMITED_RANGE
        codec.colorspace, codec.color_primaries, codec.color_trc = stream_info.color
        codec.sample_aspect_ratio = stream_info.pixel_aspect
        codec.thread_count, codec.thread_type = threads, "SLICE" if is_live else "FRAME"
        codec.gop_size = max(round(frame_rate * (2 if is_live else 5)), 1)  # a keyframe after this many seconds
        ticks_per_second = max(MIN_TIMESCALE, min(stream_info.time_base.denominator, 1_000_000))
        self._time_base = codec.time_base = stream.time_base = Fraction(1, ticks_per_second)
        convert = partial(_convert_frame, YuvConverter(stream_info.color.matrix, stream_info.luma_table), size)
        # Live frames are converted inline, since a kill would lose queued ones. With few cores, threads gain nothing.
        self._conversion_pipeline = OrderedPipeline(
            convert, 0 if is_live or threads < 4 else min(threads // 2, MAX_CONVERTER_THREADS)
        )
        self._durations: dict[int, int] = {}
        self._last_pts = -1
        self.size_bytes = 0  # of the video packets so far
        self._audio = (
            AudioMuxer(stream_info.audio_path, self._container, audio_start_time) if stream_info.audio_path else None
        )

    def add_frame(self, image: Array, start_time: float, end_time: float) -> None:
        """Encode a (height, width, 3) BGR image that is displayed from `start_time` to `end_time`, in seconds.

        The caller must not modify the image afterwards.
        """
        for converted in self._conversion_pipeline.submit((image, start_time, end_time)):
            self._encode_frame(*converted)

    def close(self, is_complete: bool) -> None:
        """Flush and close the file. With `is_complete`, audio after the last frame is included."""
        with self._lock_stack, self._container, closing(self._conversion_pipeline.drain()) as remaining:
            for converted in remaining:
                self._encode_frame(*converted)
            self._mux_packets(self._stream.encode(None))
            if self._audio:
                self._audio.close(is_complete)

    def _encode_frame(self, frame: av.VideoFrame, start: float, end: float) -> None:
        self._last_pts = max(round(start / self._time_base), self._last_pts + 1)
        frame.pts, frame.time_base = self._last_pts, self._time_base
        self._durations[self._last_pts] = max(round(end / self._time_base) - self._last_pts, 1)
        self._mux_packets(self._stream.encode(frame))
        if self._audio:
            self._audio.mux_until(end)

    def _mux_packets(self, packets: list[Any]) -> None:
        for packet in packets:
            if not self.size_bytes:
                packet = _strip_x264_sei(packet)
            self.size_bytes += packet.size
            packet.duration = self._durations.pop(packet.pts)
            self._container.mux(packet)


def _convert_frame(
    converter: YuvConverter, size: Size, timed_image: tuple[Array, float, float]
) -> tuple[av.VideoFrame, float, float]:
    """Convert to YUV. As a method, its reference cycle would keep x264's threads alive and hang a fork."""
    image, start, end = timed_image
    return converter(_fit_to_size(image, size)), start, end


def _fit_to_size(image: Array, size: Size) -> Array:
    """Letterbox a frame to `size`, and pad odd sides by replicating the last pixel."""
    height, width = size
    if image.shape[:2] != size:
        letterbox = Letterbox.fit_inside((image.shape[0], image.shape[1]), size)
        canvas = np.zeros((height, width, 3), np.uint8)
        letterbox.crop_padding(canvas)[:] = letterbox.resize(image)
        image = canvas
    if height % 2 or width % 2:
        image = cv2.copyMakeBorder(image, 0, height % 2, 0, width % 2, cv2.BORDER_REPLICATE)
    return image


def is_finished_recording(path: str) -> bool:
    """Return whether `path` is a closed `VideoEncoder` file under its `final_name`. A renamed copy is not."""
    if os.path.islink(path) or not os.path.isfile(path) or is_locked(path):
        return False
    try:
        with av.open(path, format="mp4") as container:
            return container.metadata.get("comment") == _format_recording_comment(path)
    except (av.FFmpegError, OSError):
        return False


def _format_recording_comment(path: str) -> str:
    return RECORDING_COMMENT_PREFIX + ascii(os.path.basename(path))


def _strip_x264_sei(first_packet: Any) -> Any:
    """Remove x264's settings SEI, which would make the file depend on the thread count."""
    data = bytes(first_packet)
    packet = av.Packet(data[data.index(IDR_START_CODE) :])
    for name in ("stream", "time_base", "pts", "dts", "is_keyframe"):
        setattr(packet, name, getattr(first_packet, name))
    return packet
