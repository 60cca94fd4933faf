"""Annotated videos and recordings of cameras."""

from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from ..sources.frame import Frame, InputItem
from ..storage.atomic_files import try_remove_file
from ..storage.manifest import Provenance
from ..storage.run_directory import truncate_filename
from .base import FrameOutput, Sink

if TYPE_CHECKING:
    from .video_encoder import VideoEncoder

RECORDINGS_PER_QUOTA = 10  # for each camera, so that `--max-disk` frees a tenth at a time


class Recording(NamedTuple):
    encoder: "VideoEncoder"
    path: str  # the absolute path that the encoder writes
    is_deferred: bool
    provenance: Provenance
    relative_path: str
    start_time: float  # the source timestamp of its first frame, in seconds


@dataclass
class VideoSink(Sink):
    output_type = "videos"
    needs_annotation = True
    _recordings: dict[InputItem, Recording] = field(default_factory=dict)

    def commit(self, output: FrameOutput) -> None:
        frame = output.result.source_frame
        if output.is_image:
            return
        if frame.input.media_type == "stream" and self._should_rotate(frame):
            self._finish_recording(self._recordings.pop(frame.input), is_complete=True)
        if frame.input not in self._recordings:
            self._start_recording(output)
        recording = self._recordings[frame.input]
        with self._wrap_write_errors(recording.relative_path):
            recording.encoder.add_frame(
                output.get_annotated_image(), *(time - recording.start_time for time in frame.display_interval)
            )

    def finish_input(self, output: FrameOutput) -> None:
        if recording := self._recordings.pop(output.result.source_frame.input, None):
            self._finish_recording(recording, is_complete=not self.options.end)

    def close(self) -> None:
        with ExitStack() as stack:
            while self._recordings:
                stack.callback(self._finish_recording, self._recordings.popitem()[1], is_complete=False)

    def _should_rotate(self, frame: Frame) -> bool:
        """Return whether a stream's recording has reached its duration or size limit."""
        recording, max_bytes = self._recordings.get(frame.input), self.options.max_disk
        if recording is None:
            return False
        if frame.display_interval[0] - recording.start_time >= self.options.roll_over_seconds:
            return True
        return bool(
            max_bytes and recording.encoder.size_bytes * RECORDINGS_PER_QUOTA * len(self._recordings) >= max_bytes
        )

    def _start_recording(self, output: FrameOutput) -> None:
        from .video_encoder import VideoEncoder

        frame, relative_path = output.result.source_frame, truncate_filename(output.output_paths.media_path)
        assert frame.stream_info is not None
        is_live = frame.input.media_type == "stream"
        provenance = Provenance(group=relative_path) if is_live else self.get_provenance(output)
        with self._wrap_write_errors(relative_path):
            if is_live:  # a recording is playable at every moment, and must be found after a kill
                self.run_directory.reserve_file(relative_path, provenance)
            path = (
                self.run_directory.get_absolute_path(relative_path)
                if is_live
                else self.run_directory.make_partial_path(relative_path)
            )
            rate, threads = frame.stream_info.frame_rate / self.options.vid_stride, self.cpu_limiter.encoder_threads
            name = relative_path if is_live or self.options.watch else ""
            start = frame.display_interval[0] if is_live or self.options.start else 0.0
            encoder = VideoEncoder(
                path, output.get_annotated_image(), frame.stream_info, rate, is_live, threads, name, start
            )
        self._recordings[frame.input] = Recording(
            encoder, path, self.is_deferred(output), provenance, relative_path, start
        )
        output.files[self.output_type] = [relative_path]

    def _finish_recording(self, recording: Recording, is_complete: bool) -> None:
        encoder, path, is_deferred, provenance, relative_path, _ = recording
        is_in_place = path == self.run_directory.get_absolute_path(relative_path)
        try:
            with self._wrap_write_errors(relative_path):
                encoder.close(is_complete)
            if is_in_place:
                self.run_directory.track_file(relative_path, provenance)
            else:
                self.run_directory.commit_file(path, relative_path, is_deferred, provenance)
        finally:
            if not is_in_place:
                try_remove_file(path)

    def _wrap_write_errors(self, relative_path: str) -> AbstractContextManager[None]:
        import av

        return self.run_directory.wrap_write_errors(relative_path, av.FFmpegError)
