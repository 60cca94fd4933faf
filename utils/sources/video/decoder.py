"""Decoding video with PyAV."""

import itertools
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import Any

import av
import av.filter

from ...core.errors import InputError, describe_error
from ...core.text import format_count
from ..frame import Frame, ImageLoader, InputItem, TruncatedInputError, VideoStreamInfo
from ..time_range import FULL_RANGE, TimeRange
from .colors import get_output_color_info, make_frame_loader
from .seeking import PacketSkipper, probe_stream_start

TimedFrame = tuple[av.VideoFrame, float, float]  # a frame, and its start and end in seconds

MIN_DEINTERLACE_SIDE = 16  # one macroblock; the filters reject frames with very few rows


def deinterlace_frames(timed_frames: Iterable[TimedFrame]) -> Iterator[TimedFrame]:
    """Yield one frame per input frame, with the same times. Progressive video is neither filtered nor delayed."""
    graph: _DeinterlaceGraph | None = None
    for timed_frame in timed_frames:
        video_frame = timed_frame[0]
        if graph and graph.buffer_args != _format_buffer_args(video_frame):
            yield from graph.push_frame(None)
            graph = None
        if (
            not graph
            and video_frame.interlaced_frame
            and min(video_frame.width, video_frame.height) >= MIN_DEINTERLACE_SIDE
        ):
            graph = _DeinterlaceGraph(video_frame)
        if graph:
            yield from graph.push_frame(timed_frame)
        else:
            yield timed_frame
    if graph:
        yield from graph.push_frame(None)


class _DeinterlaceGraph:
    """FFmpeg's idet and yadif filters, for frames of one format. Each filter has one frame of lookahead."""

    def __init__(self, first_frame: av.VideoFrame) -> None:
        self.buffer_args = _format_buffer_args(first_frame)
        self._pending: deque[TimedFrame] = deque()
        self._graph = graph = av.filter.Graph()
        graph.threads = 1
        graph.link_nodes(
            graph.add("buffer", f"{self.buffer_args}:time_base={first_frame.time_base}"),
            graph.add("idet"),
            # Without the spatial check, static regions keep their exact pixels.
            graph.add("yadif", "mode=send_frame_nospatial"),
            graph.add("buffersink"),
        ).configure()

    def push_frame(self, timed_frame: TimedFrame | None) -> Iterator[TimedFrame]:
        """Push a frame and yield those that are ready. None flushes the graph."""
        if timed_frame:
            self._pending.append(timed_frame)
        self._graph.vpush(timed_frame[0] if timed_frame else None)
        while self._pending:
            try:
                filtered = self._graph.vpull()
            except BlockingIOError:
                return
            original, start, end = self._pending.popleft()
            # Camcorders and broadcasters also flag progressive frames as interlaced. idet's multi-frame result is
            # unusable: in a static scene, one false "progressive" persists until there is large motion.
            is_progressive = filtered.metadata["lavfi.idet.single.current_frame"] == "progressive"
            yield filtered if original.interlaced_frame and not is_progressive else original, start, end


def _format_buffer_args(video_frame: av.VideoFrame) -> str:
    """Format the frame's size and pixel format as the arguments of a filter graph's `buffer` source."""
    size = f"video_size={video_frame.width}x{video_frame.height}"
    return (
        f"{size}:pix_fmt={video_frame.format.name}:colorspace={video_frame.colorspace}:range={video_frame.color_range}"
    )


FORMATS_WITH_DURATION = ("mov", "matroska", "avi", "asf")  # others only estimate it
DURATION_TOLERANCE_SECONDS = 0.5  # heuristic: a complete file's last packet may end slightly before its duration
MAX_FRAME_RATE = 240  # frames per second; a higher value is usually the tick rate of the time base


def is_video_file(path: str) -> bool:
    try:
        with av.open(path) as container:
            return bool(container.streams.video) and container.format.name != "tty"
    except av.FFmpegError:
        return False


class VideoDecoder:
    """Decodes a container's main video stream, skipping corrupt packets and keeping timestamps monotonic.

    Raises:
        InputError: `container` has no decodable video stream.
    """

    def __init__(self, container: Any, threads: int = 1) -> None:
        streams = [
            stream for stream in container.streams.video if not stream.disposition & av.stream.Disposition.attached_pic
        ]
        if not streams or streams[0].codec_context is None:
            raise InputError("the file has no video that FFmpeg can decode")
        best_stream = container.streams.best("video")
        self._container, self.stream = container, best_stream if best_stream in streams else streams[0]
        self.stream.codec_context.thread_count = threads
        self.stream.codec_context.thread_type = "AUTO"
        rates = (self.stream.guessed_rate, self.stream.average_rate)
        self.frame_rate = next((Fraction(rate) for rate in rates if rate and rate <= MAX_FRAME_RATE), Fraction(30))
        self.start_time = (container.start_time or 0) / av.time_base
        self._corrupt_packet_count = 0
        self._demuxed_seconds = 0.0  # the latest packet end time of any stream
        self.error_message: str | None = None
        self.first_frame_index = 0  # of the first yielded frame; valid once a frame has been yielded
        self._skipper: PacketSkipper | None = None

    def seek_to_time(self, path: str, time: float) -> None:
        """Make iteration start shortly before `time`, in seconds, unless the file at `path` cannot be counted so."""
        if first := probe_stream_start(path, self.stream.index):
            self.start_time = min(self.start_time, first.time)  # as in a full decode, no time is negative
            self._skipper = PacketSkipper(self._container, self.stream, time + self.start_time, first.undecodable_count)

    def reset_corrupt_packet_count(self) -> None:
        self._corrupt_packet_count = 0

    def get_stream_info(self, first_frame: av.VideoFrame) -> VideoStreamInfo:
        aspect = Fraction(self.stream.sample_aspect_ratio or 1)
        aspect = 1 / aspect if round(first_frame.rotation) % 180 == 90 else aspect
        color_info, luma_table = get_output_color_info(first_frame)
        return VideoStreamInfo(self.frame_rate, color=color_info, pixel_aspect=aspect, luma_table=luma_table)

    def __iter__(self) -> Iterator[TimedFrame]:
        """Yield each frame, deinterlaced, with its start and end in seconds."""
        try:
            yield from deinterlace_frames(self._iter_timed_frames())
        except av.FFmpegError as error:
            raise InputError(f"the video cannot be deinterlaced ({describe_error(error)})") from error

    def _iter_timed_frames(self) -> Iterator[TimedFrame]:
        time_offset, start, end = -self.start_time, -1.0, 0.0
        for video_frame in self._iter_video_frames():
            timestamp = end if video_frame.time is None else video_frame.time + time_offset
            if timestamp <= start or timestamp < 0:  # timestamps restart in concatenated recordings
                if timestamp < start - 1 or start < 0:  # a backward step of under a second is jitter
                    time_offset += end - timestamp
                timestamp = end
            start, end = timestamp, timestamp + self._get_frame_duration(video_frame)
            yield video_frame, start, end

    def _get_frame_duration(self, video_frame: av.VideoFrame) -> float:
        """Return the duration in seconds. A .dav file wrongly declares one millisecond for every frame."""
        if video_frame.duration and self._container.format.name != "dhav":
            return float(video_frame.duration * self.stream.time_base)
        return float(1 / self.frame_rate)

    def _iter_video_frames(self) -> Iterator[av.VideoFrame]:
        skipper, packets = self._skipper, self._iter_packets()
        for packet in itertools.chain(skipper.skip_packets(packets) if skipper else packets, [None]):
            for video_frame in self._decode_packet(packet):
                if skipper:
                    if (index := skipper.get_frame_index(video_frame)) is None:
                        continue
                    self.first_frame_index, skipper = index, None
                yield video_frame

    def _iter_packets(self) -> Iterator[Any]:
        try:
            for packet in self._container.demux():
                if packet.size and (timestamp := packet.dts if packet.pts is None else packet.pts) is not None:
                    self._demuxed_seconds = max(
                        self._demuxed_seconds, float((timestamp + (packet.duration or 0)) * packet.time_base)
                    )
                if packet.size and packet.stream_index == self.stream.index:
                    yield packet
        except av.FFmpegError as error:
            self.error_message = describe_error(error)

    def _decode_packet(self, packet: Any) -> Iterator[av.VideoFrame]:
        try:
            video_frames = self.stream.codec_context.decode(packet)
        except av.FFmpegError:
            self._corrupt_packet_count += 1
            return
        for video_frame in video_frames:
            self._corrupt_packet_count += video_frame.is_corrupt
            video_frame.time_base = self.stream.time_base
            yield video_frame

    def describe_corruption(self, is_at_end: bool = True) -> str | None:
        """Describe the errors so far. Truncation is reported only if `is_at_end`."""
        messages = (
            [f"{format_count(self._corrupt_packet_count, 'corrupt packet')} skipped or concealed"]
            if self._corrupt_packet_count
            else []
        )
        duration = (self._container.duration or 0) / av.time_base
        if self._container.format.name == "avi":  # a truncated AVI loses its index, but keeps its frame count
            duration = float(self.stream.frames * self.stream.time_base)
        if self.error_message:
            messages.append(f"reading stopped at {self._demuxed_seconds:.1f}s ({self.error_message})")
        elif (
            is_at_end
            and self._container.format.name.startswith(FORMATS_WITH_DURATION)
            and self._demuxed_seconds < duration - DURATION_TOLERANCE_SECONDS
        ):
            messages.append(f"the video is truncated at {self._demuxed_seconds:.1f}s of {duration:.1f}s")
        return "; ".join(messages) or None

    def estimate_frame_count(self) -> int:
        """Return the expected frame count, or 0 if unknown. A raw stream's duration is only a bit-rate estimate."""
        if self._container.format.flags & av.format.Flags.no_timestamps.value:
            return 0
        return int(self.stream.frames or round((self._container.duration or 0) / av.time_base * self.frame_rate))


def is_video_complete(path: str) -> bool:
    """Decode the file and return whether it declares its length. Raises InputError if it is corrupt or truncated."""
    try:
        with av.open(path) as container:
            decoder = VideoDecoder(container)
            if not sum(1 for _ in decoder) or decoder.describe_corruption():
                raise InputError("the video is incomplete")
            is_matroska = container.format.name.startswith("matroska")
            declared_frame_count = container.format.name.startswith(FORMATS_WITH_DURATION) and decoder.stream.frames
            return bool(container.duration if is_matroska else declared_frame_count)
    except av.FFmpegError as error:
        raise InputError(describe_error(error)) from error


def read_video(
    input_item: InputItem, path: str, stride: int, threads: int, time_range: TimeRange = FULL_RANGE
) -> Iterator[Frame]:
    """Yield a file's frames from shortly before `time_range`. `frame_count` counts only those that `stride` keeps."""
    file_signature = input_item.get_file_signature()
    try:
        container = av.open(path)
    except (av.FFmpegError, OSError) as error:
        if file_signature and file_signature[0] == 0:
            raise InputError("the file is empty") from error
        raise InputError(f"the file cannot be read as a video ({describe_error(error)})") from error
    with container:
        decoder, stream_info = VideoDecoder(container, threads), None
        if time_range.start:
            decoder.seek_to_time(path, time_range.start)
        for offset, (video_frame, start, end) in enumerate(decoder):
            if not time_range.has_started(start):
                decoder.reset_corrupt_packet_count()
            elif time_range.has_ended(start) and (corruption := decoder.describe_corruption(is_at_end=False)):
                raise TruncatedInputError(corruption)
            stream_info = stream_info or decoder.get_stream_info(video_frame)._replace(
                time_base=Fraction(decoder.stream.time_base),
                frame_count=decoder.estimate_frame_count() // stride,
                audio_path=path if container.streams.audio else None,
                creation_time=container.metadata.get("creation_time"),
            )
            yield Frame(
                input_item,
                make_frame_loader(video_frame),
                file_signature=file_signature,
                index=decoder.first_frame_index + offset,
                time=start,
                display_interval=(start, end),
                stream_info=stream_info,
            )
        if error_message := decoder.describe_corruption():
            raise TruncatedInputError(error_message)


# MPEG-TS has no index, so a seek may land after the key frame that the target needs.
SEEK_MARGINS_SECONDS = (0.0, 15.0)
SEEK_TOLERANCE_SECONDS = 1e-6


def find_frame(path: str, time: float, cancelled: threading.Event) -> ImageLoader | None:
    """Return the loader of the frame whose `Frame.time` is `time`, or None if there is none or `cancelled` is set.

    Decodes from the start if seeking does not find the frame. Raises InputError if the file cannot be opened.
    """
    for seek_time in (*(time - margin for margin in SEEK_MARGINS_SECONDS if time > margin), None):
        try:
            with av.open(path) as container:
                decoder = VideoDecoder(container)
                if seek_time is not None:
                    if container.format.flags & av.format.Flags.no_timestamps.value:
                        continue
                    container.seek(round((seek_time + decoder.start_time) * av.time_base))
                for video_frame, start, _ in decoder:
                    if abs(start - time) < SEEK_TOLERANCE_SECONDS:
                        return make_frame_loader(video_frame)
                    if start > time or cancelled.is_set():
                        break
        except (av.FFmpegError, OSError) as error:
            if seek_time is None:
                raise InputError(f"the file cannot be read as a video ({describe_error(error)})") from error
    return None
