"""The events of one video or camera, from their start to their end."""

import json
import math
import sys
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ...analytics.events import ActivityDetector, Event
from ...analytics.region_transits import TransitDetector
from ...core import clock
from ...engine.result import Result
from ...postprocess.detections import Detections
from ...sources.frame import Frame
from ...storage.atomic_files import is_run_active, replace_file
from ...storage.manifest import Provenance
from ...storage.output_paths import get_frame_output_paths
from ...storage.run_directory import RunDirectory, truncate_filename
from ..base import FrameOutput, Sink, encode_image

if TYPE_CHECKING:
    from ..video_encoder import VideoEncoder


# The pre-roll: a source's recent frames. They are buffered unannotated, so frames that are never saved are never drawn.

MAX_PREROLL_BYTES = 512 << 20  # for all cameras together: the default seconds of one at 1080p and 30 frames a second


class BufferedFrame(NamedTuple):
    output: FrameOutput
    time: float
    size_bytes: int  # in bytes


class PrerollBuffer:
    def __init__(self) -> None:
        self._frames: deque[BufferedFrame] = deque()
        self._size_bytes = 0

    def add_frame(self, output: FrameOutput) -> None:
        result, output.is_retained = output.result, True
        assert result.image is not None and result.time is not None
        self._frames.append(BufferedFrame(output, result.time, result.image.nbytes))
        self._size_bytes += result.image.nbytes

    def get_frames_between(self, after: float, until: float) -> list[BufferedFrame]:
        return [frame for frame in self._frames if after < frame.time <= until]

    def evict_frames(self, min_time: float, source_count: int) -> None:
        """Drop frames before `min_time`. Above the memory limit, subsample the rest evenly to keep their time span."""
        frames = self._frames
        while frames and frames[0].time < min_time:
            self._size_bytes -= frames.popleft().size_bytes
        while self._size_bytes > MAX_PREROLL_BYTES // source_count and len(frames) > 2:
            times = [frame.time for frame in frames]
            index = min(range(1, len(times) - 1), key=lambda n: times[n + 1] - times[n - 1])
            self._size_bytes -= frames[index].size_bytes
            del frames[index]


# One event's clip and snapshot.

EVENTS_DIRECTORY = "events"
# Encoding the whole pre-roll at once would stall every camera, so a live clip encodes it incrementally.
MAX_FRAMES_PER_APPEND = 3
FIRST_FRAGMENT_SECONDS = 0.6  # by then a camera's clip has its first fragment


class EventClipWriter:
    def __init__(self, sink: Sink, name: str, output: FrameOutput, start_time: float) -> None:
        """The clip contains the frames after `start_time`, in seconds."""
        self.clip_path, self.snapshot_path = (
            truncate_filename(f"{EVENTS_DIRECTORY}/{name}{suffix}") for suffix in (".mp4", ".jpg")
        )
        self.written_until = start_time
        self._sink, self._run_directory, self._is_deferred = sink, sink.run_directory, sink.is_deferred(output)
        self._is_live = output.result.source_frame.input.media_type == "stream"
        self._encoder: VideoEncoder | None = None
        self._time_origin = self._best_score = 0.0
        self._best_output: FrameOutput | None = None  # until it is saved
        with self._wrap_write_errors():
            self._path = self._run_directory.make_partial_path(self.clip_path)
            self._provenance = Provenance(group=self.clip_path) if self._is_live else sink.get_provenance(output)
            if self._is_live:
                self._run_directory.reserve_file(self.clip_path, self._provenance)
        self._destination = self._run_directory.get_absolute_path(self.clip_path)
        if self._is_live and sys.platform == "win32":  # Windows cannot rename an open file
            self._path = self._destination

    @property
    def size_bytes(self) -> int:
        """The size of the video packets encoded so far."""
        return self._encoder.size_bytes if self._encoder else 0

    def update_snapshot(self, output: FrameOutput, detections: Detections) -> None:
        """Keep `output` as the snapshot if its `detections` have the highest confidence sum so far."""
        if (score := float(detections.confidence.sum())) > self._best_score:
            self._best_output, self._best_score = output, score

    def save_snapshot(self) -> None:
        if self._best_output:
            self._run_directory.write_atomic(
                self.snapshot_path,
                [encode_image(self._best_output.get_annotated_image(), ".jpg")],
                self._is_deferred,
                self._provenance,
            )
            self._best_output = None

    def append_frames(self, frames: Sequence[BufferedFrame]) -> None:
        """Encode `frames`, or for a live source the first `MAX_FRAMES_PER_APPEND` of them."""
        self._encode_frames(frames[:MAX_FRAMES_PER_APPEND] if self._is_live else frames)
        # A live clip cannot be reproduced, so it gets its final name as soon as a kill would leave it playable.
        if self._is_live and self._encoder and self.written_until - self._time_origin >= FIRST_FRAGMENT_SECONDS:
            self._publish_clip()

    def finalize_clip(self, frames: Sequence[BufferedFrame]) -> None:
        try:
            self._encode_frames(frames)
            self.save_snapshot()
        finally:
            if self._encoder:
                with self._wrap_write_errors():
                    self._encoder.close(is_complete=True)
        if self._is_live:
            self._publish_clip()
            self._run_directory.track_file(self.clip_path, self._provenance)
        else:
            self._run_directory.commit_file(self._path, self.clip_path, self._is_deferred, self._provenance)

    def _publish_clip(self) -> None:
        if self._path != self._destination:
            with self._wrap_write_errors():
                replace_file(self._path, self._destination)
            self._path = self._destination

    def _encode_frames(self, frames: Sequence[BufferedFrame]) -> None:
        with self._wrap_write_errors():
            for output, self.written_until, _ in frames:
                start, end = output.result.source_frame.display_interval
                if self._encoder is None:
                    self._encoder, self._time_origin = self._open_encoder(output), start
                self._encoder.add_frame(
                    output.get_annotated_image(), start - self._time_origin, end - self._time_origin
                )

    def _open_encoder(self, first_output: FrameOutput) -> "VideoEncoder":
        from ..video_encoder import VideoEncoder

        source, sink = first_output.result.source_frame.stream_info, self._sink
        assert source is not None
        rate, muted_info = source.frame_rate / sink.options.vid_stride, source._replace(audio_path=None)
        name = self.clip_path if self._is_live or sink.options.watch else ""
        return VideoEncoder(
            self._path,
            first_output.get_annotated_image(),
            muted_info,
            rate,
            self._is_live,
            sink.cpu_limiter.encoder_threads,
            name,
        )

    def _wrap_write_errors(self) -> AbstractContextManager[None]:
        import av

        return self._run_directory.wrap_write_errors(self.clip_path, av.FFmpegError)


# A live event's row is written when it ends. Until then a marker file beside its clip holds the row, and survives a
# kill.

EVENT_MARKER_FORMAT_VERSION = 1


def get_event_marker_path(event: dict[str, Any]) -> str:
    return truncate_filename(f"{EVENTS_DIRECTORY}/{event['id']}.json")


def write_event_marker(run_directory: RunDirectory, event: dict[str, Any]) -> None:
    marker = json.dumps({"format": EVENT_MARKER_FORMAT_VERSION, "run": run_directory.run_id, **event})
    run_directory.write_untracked(get_event_marker_path(event), [marker.encode(), b"\n"])


def recover_interrupted_events(run_directory: RunDirectory) -> Iterator[dict[str, Any]]:
    """Yield the events that terminated runs left open, and reassign their markers to this run."""
    root = Path(run_directory.get_absolute_path(""))
    for path in sorted((root / EVENTS_DIRECTORY).glob("*.json")):
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):  # not an event marker
            event = json.loads(path.read_bytes())
            if event.pop("format") == EVENT_MARKER_FORMAT_VERSION and path == root / get_event_marker_path(event):
                run = event.pop("run")
                if not is_run_active(root, run):
                    write_event_marker(run_directory, event)
                    yield event | {"interrupted": True}


# Heuristics.
# A shorter detection gap never ends an event, regardless of `--event-after`.
MIN_EVENT_GAP_SECONDS = 2.0
MAX_EVENT_SECONDS = 300.0  # then the event ends, and another continues it
MIN_CLIPS_PER_QUOTA = 4  # of each camera, so that an open clip leaves most of `--max-disk` to finished ones
TIME_EPSILON_SECONDS = 1e-6  # so that a frame exactly at either end of a clip is in it


class EventRecorder:
    """Records one source's events. Each start and end is appended to `FrameOutput.events` of the current frame."""

    def __init__(self, sink: Sink, first_output: FrameOutput) -> None:
        self._sink, self._options = sink, sink.options
        self._transit_detector = TransitDetector()
        self._activity, self._preroll = ActivityDetector(sink.options.event_still), PrerollBuffer()
        self._event: Event | None = None
        self._clip_writer: EventClipWriter | None = None
        self._last_active_time = 0.0  # `observed_seconds` when an object was last active
        self._latest_frame, self._empty_detections, self._annotator = (
            first_output.result.source_frame,
            first_output.result.detections[:0],
            first_output.annotator,
        )
        self.last_frame_at = time.monotonic()  # when the last frame arrived

    def add_frame(self, output: FrameOutput, source_count: int) -> None:
        """Process the next frame. `source_count` sources share the pre-roll memory and the disk quota."""
        frame = self._latest_frame = output.result.source_frame
        self.last_frame_at = time.monotonic()
        active_detections = self._activity.update(frame, output.result.detections, output.get_original_image)
        transits = []
        if (outside := output.result.outside_detections) is not None:
            transits = self._transit_detector.update_transits(
                output.result.detections, outside, active_detections.class_id.tolist(), self._activity.observed_seconds
            )
        if transits and not len(active_detections):
            active_detections = transits.pop()
        first, previous_event_id = self._activity.get_first_active_frame() or frame, None
        if self._event and len(active_detections) and self._should_split(self._event, source_count):
            first, previous_event_id = frame, _make_event_id(self._event)
            self.end_event(output)
        if self._options.save_events:
            self._preroll.add_frame(output)
        if len(active_detections):
            is_new = self._event is None
            self._event = self._event or self._start_event(output, Event(first, frame, previous_event_id))
            for detections in (active_detections, *transits):
                self._event.add_frame(frame, detections)
            self._last_active_time = self._activity.observed_seconds
            if self._clip_writer:
                self._clip_writer.update_snapshot(output, active_detections)
            if is_new:
                self._emit_start(output)
        elif self._activity.observed_seconds - self._last_active_time >= max(
            self._options.event_after, MIN_EVENT_GAP_SECONDS
        ):
            self.end_event(output)
        if self._clip_writer:
            self._clip_writer.append_frames(self._get_pending_frames())
        min_time = (
            (_get_frame_time(frame) if self._event else _get_frame_time(first))
            - self._options.event_before
            - TIME_EPSILON_SECONDS
        )
        self._preroll.evict_frames(
            min(min_time, self._clip_writer.written_until if self._clip_writer else math.inf), source_count
        )

    def end_event(self, output: FrameOutput) -> None:
        """End the open event, if any, and finalize its clip."""
        if self._event:
            clip_writer, pending_frames = self._clip_writer, self._get_pending_frames()
            output.events.append(self._build_event_record(has_ended=True))
            self._activity.clear_presence(self._event.last_frame)
            self._event = self._clip_writer = None
            if clip_writer:
                clip_writer.finalize_clip(pending_frames)

    def interrupt_event(self) -> FrameOutput:
        """End any open event without a frame, and return a placeholder output. Stationary objects stay known."""
        frame = Frame(self._latest_frame.input, None, is_last=False, number=self._latest_frame.number)
        output = FrameOutput(Result(frame, self._empty_detections), get_frame_output_paths(frame), self._annotator)
        self.last_frame_at = math.inf
        self.end_event(output)
        self._activity.clear_presence(self._latest_frame)
        self._preroll = PrerollBuffer()
        return output

    def _should_split(self, event: Event, source_count: int) -> bool:
        """Return whether `event` has reached its duration or size limit. `--max-disk` cannot remove an open clip."""
        max_bytes = self._options.max_disk
        is_too_large = bool(
            max_bytes
            and self._clip_writer
            and self._clip_writer.size_bytes * source_count * MIN_CLIPS_PER_QUOTA >= max_bytes
        )
        return (
            is_too_large
            or _get_frame_time(self._latest_frame) - _get_frame_time(event.first_frame) >= MAX_EVENT_SECONDS
        )

    def _start_event(self, output: FrameOutput, event: Event) -> Event:
        if self._options.save_events:
            start = _get_frame_time(event.first_frame) - self._options.event_before - TIME_EPSILON_SECONDS
            self._clip_writer = EventClipWriter(self._sink, _make_event_id(event), output, start)
        return event

    def _emit_start(self, output: FrameOutput) -> None:
        if self._clip_writer:
            self._clip_writer.save_snapshot()  # a better one may replace it at the end
            output.files.setdefault(self._sink.output_type, []).extend(
                [self._clip_writer.clip_path, self._clip_writer.snapshot_path]
            )
        output.events.append(self._build_event_record(has_ended=False))

    def _get_pending_frames(self) -> list[BufferedFrame]:
        if not (self._event and self._clip_writer):
            return []
        until = _get_frame_time(self._event.last_frame) + self._options.event_after + TIME_EPSILON_SECONDS
        return self._preroll.get_frames_between(self._clip_writer.written_until, until)

    def _build_event_record(self, has_ended: bool) -> dict[str, Any]:
        event, clip_writer = self._event, self._clip_writer
        assert event is not None
        first, last = event.first_frame, event.last_frame
        required_fields = {
            "id": _make_event_id(event),
            "source": first.input.label,
            "start": round(_get_frame_time(first), 3),
            "end": round(last.display_interval[1], 3) if has_ended else None,
            "counts": event.counts,
            "confidence": round(event.max_confidence, 6),
        }
        optional_fields = {
            "time_of_day": first.wall_time and clock.format_timestamp(first.wall_time),
            "end_time_of_day": has_ended and last.wall_time and clock.format_timestamp(last.wall_time),
            "regions": sorted(event.regions),
            "tracks": event.track_ids,
            "continues": event.previous_event_id,
            "clip": clip_writer and clip_writer.clip_path,
            "snapshot": clip_writer and clip_writer.snapshot_path,
        }
        return required_fields | {key: value for key, value in optional_fields.items() if value}


def _make_event_id(event: Event) -> str:
    """Return the source's label stem with the first frame's wall-clock time, or else its frame number."""
    stem = get_frame_output_paths(event.first_frame).label_stem
    return stem if event.first_frame.wall_time else f"{stem}_{event.first_frame.number}"


def _get_frame_time(frame: Frame) -> float:
    assert frame.time is not None
    return frame.time
