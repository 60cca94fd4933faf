"""Blurs objects in still images immediately, and in video frames after a lookahead delay."""

import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from ..analytics.anonymization import BlurTargets, blur_box, blur_objects
from ..analytics.tracklets import LOOKAHEAD_SECONDS, MIN_WINDOW_FRAMES, Timestamp, TrackletSet
from ..postprocess.detections import Detections
from ..sources.frame import InputItem
from ..sources.images.metadata import get_frame_metadata
from .result import Result

MAX_PENDING_BYTES = 400 << 20  # per source: 0.5 s of 4K at 30 frames a second
STALL_TIMEOUT_SECONDS = 3.0  # a camera's pending frames are flushed after this long without a new frame


@dataclass
class _SourceBuffer:
    tracklets: TrackletSet
    pending: deque[tuple[Result, Timestamp]] = field(default_factory=deque)

    def is_ready(self) -> bool:
        """Return whether the oldest pending frame has enough lookahead, or the buffer exceeds `MAX_PENDING_BYTES`."""
        (result, oldest), later_count = self.pending[0], len(self.pending) - 1
        if result.image is not None and later_count * result.image.nbytes > MAX_PENDING_BYTES:
            return True
        return later_count >= MIN_WINDOW_FRAMES and self.pending[-1][1].seconds - oldest.seconds >= LOOKAHEAD_SECONDS


class Anonymizer:
    """Blurs `Result.image` in place. Only `anonymize_image` is thread-safe."""

    def __init__(self, targets: BlurTargets) -> None:
        self._targets = targets
        self._buffers: dict[InputItem, _SourceBuffer] = {}

    def anonymize_image(self, result: Result) -> None:
        self._blur_detections(result)

    def add_frame(self, result: Result) -> Iterator[Result]:
        """Buffer the next frame of a video or camera, and yield that source's frames that are now blurred, in order."""
        frame = result.source_frame
        if (buffer := self._buffers.get(frame.input)) is None:
            buffer = self._buffers[frame.input] = _SourceBuffer(TrackletSet(self._targets.min_score))
        buffer.pending.append((result, buffer.tracklets.add_frame(_get_blur_detections(result), frame.time)))
        while buffer.pending and (frame.is_last or buffer.is_ready()):
            yield self._pop_frame(buffer)
        if frame.is_last:
            del self._buffers[frame.input]

    def flush_stalled(self, run_ended: bool) -> Iterator[Result]:
        """Blur and yield the pending frames of stalled cameras, or of every source if `run_ended`."""
        for buffer in self._buffers.values():
            arrival_time = buffer.pending[-1][0].source_frame.arrival_time if buffer.pending else None
            if run_ended or (arrival_time is not None and time.monotonic() - arrival_time > STALL_TIMEOUT_SECONDS):
                while buffer.pending:
                    yield self._pop_frame(buffer)

    def _pop_frame(self, buffer: _SourceBuffer) -> Result:
        result, timestamp = buffer.pending.popleft()
        self._blur_detections(result, buffer.tracklets.pop_missed_boxes(timestamp))
        if stream_info := result.source_frame.stream_info:  # voices cannot be anonymized, so audio is dropped
            get_frame_metadata(result.source_frame)  # caches the creation time for images.csv before it is removed
            result.source_frame.stream_info = stream_info._replace(audio_path=None, creation_time=None)
        return result

    def _blur_detections(self, result: Result, missed_boxes: Iterable[Sequence[float]] = ()) -> None:
        if result.image is None:
            return
        if result.error:  # the model may miss a partial object in a corrupt image, so blur the whole image
            blur_box(result.image, (0, 0, *result.image.shape[1::-1]))
        else:
            detections = _get_blur_detections(result)
            for box in missed_boxes:
                blur_box(result.image, box)
            blur_objects(result.image, detections)
            blur_objects(result.image, self._targets.find_unblurred(result.detections, detections))


def _get_blur_detections(result: Result) -> Detections:
    # A failed frame has no `blur_detections`.
    return result.detections if result.blur_detections is None else result.blur_detections
