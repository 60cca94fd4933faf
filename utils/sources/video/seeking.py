"""Skipping the start of a video without decoding it, while counting its frames exactly.

A frame's index cannot be computed from its time if the frame rate varies, so packets are counted instead: in the index
of an MP4 or MOV file, and otherwise by demuxing them.
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import av

PROBE_FRAME_COUNT = 8  # more than a typical run of B-frames
# Decoding starts one group of pictures early, for the deinterlacer, open GOPs and intra refresh.
BUFFERED_GOP_COUNT = 2
KEYFRAME_MARGIN_SECONDS = 0.5  # intra refresh with B-frames takes slightly longer than a GOP
LEAD_FRAME_COUNT = 4  # decoded frames are kept from this many before the target, since earlier ones may be missing
MAX_BUFFERED_BYTES = 256 << 20  # a video with rarer keyframes is decoded from the last one that was reached


class StreamStart(NamedTuple):
    time: float  # of the first frame, in seconds on the container's clock
    undecodable_count: int  # the packets before it, as in a recording that starts between keyframes


class PacketSkipper:
    """Drops the packets of a video stream that no frame from a target time on depends on."""

    def __init__(self, container: Any, stream: Any, target_time: float, undecodable_count: int) -> None:
        """`target_time` is in seconds on the container's clock. For `undecodable_count`, see `StreamStart`."""
        self._container, self._stream = container, stream
        self._target_pts = int(target_time / stream.time_base)
        self._max_keyframe_pts = int((target_time - KEYFRAME_MARGIN_SECONDS) / stream.time_base)
        self._skipped_count = -undecodable_count
        self._buffered_pts: list[int] = []  # of the packets that were read ahead, sorted

    def skip_packets(self, packets: Iterator[Any]) -> Iterator[Any]:
        """Return the rest of `packets`, which are the stream's and have not been started."""
        has_seeked = self._seek_by_index()
        gops: list[list[Any]] = [[]]
        previous_dts, buffered_bytes, unbuffered = None, 0, []
        for packet in packets:
            if has_seeked:
                self._skipped_count += self._count_preceding_packets(packet)
                has_seeked = False
            # After a missing or repeated timestamp, only decoding gives the frames' times.
            is_irregular = packet.pts is None or (None not in (packet.dts, previous_dts) and packet.dts <= previous_dts)
            if is_irregular or packet.pts > self._target_pts or buffered_bytes > MAX_BUFFERED_BYTES:
                unbuffered.append(packet)
                break
            if packet.is_keyframe and gops[-1] and packet.pts <= self._max_keyframe_pts:
                gops.append([])
            if len(gops) > BUFFERED_GOP_COUNT:
                skipped = gops.pop(0)
                self._skipped_count += sum(not packet.is_discard for packet in skipped)
                buffered_bytes -= sum(packet.size for packet in skipped)
            gops[-1].append(packet)
            previous_dts, buffered_bytes = packet.dts, buffered_bytes + packet.size
        buffered = [packet for gop in gops for packet in gop]
        self._buffered_pts = sorted(packet.pts for packet in buffered if not packet.is_discard)
        return itertools.chain(buffered, unbuffered, packets)

    def get_frame_index(self, video_frame: av.VideoFrame) -> int | None:
        """Return None for a frame that is to be dropped, and the index of the first one that is not."""
        if self._skipped_count <= 0 or video_frame.pts is None or not self._buffered_pts:
            return max(self._skipped_count, 0)
        if video_frame.pts < self._buffered_pts[-LEAD_FRAME_COUNT:][0]:
            return None
        return self._skipped_count + sum(pts < video_frame.pts for pts in self._buffered_pts)

    def _count_preceding_packets(self, packet: Any) -> int:
        entries = itertools.takewhile(lambda entry: entry.pos != packet.pos, self._stream.index_entries)
        return sum(not entry.is_discard for entry in entries)

    def _seek_by_index(self) -> bool:
        """Seek to an earlier keyframe if the container's index lists every packet. Return whether it does."""
        entries, timestamp = self._stream.index_entries, self._max_keyframe_pts + 1
        if not (self._container.format.name.startswith("mov") and len(entries) == self._stream.frames):
            return False
        for _ in range(BUFFERED_GOP_COUNT + 1):  # one more, since the index has decoding times
            if (index := entries.search_timestamp(timestamp - 1)) <= 0:
                return False
            timestamp = entries[index].timestamp
        self._container.seek(timestamp, stream=self._stream)
        return True


def probe_stream_start(path: str, stream_index: int) -> StreamStart | None:
    """Decode the first frames of a video, and check that each comes from one packet.

    None means that packets cannot be counted as frames: they lack timestamps, or each holds one field.
    """
    packet_pts: list[int] = []
    frame_pts: list[int | None] = []
    try:
        with av.open(path) as container:
            stream: Any = container.streams[stream_index]
            time_base = stream.time_base
            if container.format.flags & av.format.Flags.no_timestamps.value:
                return None
            for packet in container.demux(stream):
                if packet.size and not packet.is_discard:
                    if packet.pts is None:
                        return None
                    packet_pts.append(packet.pts)
                try:
                    frame_pts += [frame.pts for frame in packet.decode() if isinstance(frame, av.VideoFrame)]
                except av.InvalidDataError:
                    continue
                if len(frame_pts) >= PROBE_FRAME_COUNT:
                    break
    except av.FFmpegError:
        return None
    if not frame_pts or frame_pts[0] not in packet_pts:
        return None
    packet_pts.sort()
    count = packet_pts.index(frame_pts[0])
    is_countable = packet_pts[count : count + len(frame_pts)] == frame_pts
    return StreamStart(float(packet_pts[count] * time_base), count) if is_countable else None
