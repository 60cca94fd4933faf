"""`--save-mot`: each video's tracks in MOTChallenge's ten columns."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import IO, NamedTuple

from ..postprocess.detections import Detections
from ..sources.frame import InputItem
from ..storage.atomic_files import try_remove_file
from ..storage.manifest import Provenance
from ..storage.run_directory import truncate_filename
from .base import FrameOutput, Sink


class _OpenFile(NamedTuple):
    file: IO[str]  # at a temporary path
    relative_path: str
    is_deferred: bool
    provenance: Provenance


def iter_mot_lines(frame_index: int, detections: Detections) -> Iterator[str]:
    """Yield frame, ID, left, top, width, height, confidence and three unused columns, sorted by ID.

    The format counts frames, IDs and pixels from 1, and allows one box for each ID, so only a track's best is kept.
    """
    track_ids = [] if detections.track_id is None else detections.track_id.tolist()
    best_rows = {track_id: row for row, track_id in reversed(list(enumerate(track_ids))) if track_id >= 0}
    for track_id, row in sorted(best_rows.items()):
        x1, y1, x2, y2 = detections.xyxy[row].tolist()
        box = ",".join(f"{value:.2f}" for value in (x1 + 1, y1 + 1, x2 - x1, y2 - y1))
        yield f"{frame_index + 1},{track_id + 1},{box},{detections.confidence[row]:.4f},-1,-1,-1\n"


@dataclass
class MotSink(Sink):
    output_type = "mot"
    uses_pixels = False
    _open_files: dict[InputItem, _OpenFile] = field(default_factory=dict)

    def commit_tracks(self, output: FrameOutput) -> None:
        frame = output.result.source_frame
        if frame.index is not None:
            if frame.input not in self._open_files:
                self._open_file(output)
            file, relative_path, *_ = self._open_files[frame.input]
            with self.run_directory.wrap_write_errors(relative_path):
                file.writelines(iter_mot_lines(frame.index, output.result.detections))
        if frame.is_last and frame.input in self._open_files:
            self._commit_file(self._open_files.pop(frame.input))

    def close(self) -> None:
        with ExitStack() as stack:
            while self._open_files:
                stack.callback(self._commit_file, self._open_files.popitem()[1])

    def _open_file(self, output: FrameOutput) -> None:
        relative_path = truncate_filename(f"{self.output_type}/{output.output_paths.label_stem}.txt")
        with self.run_directory.wrap_write_errors(relative_path):
            file = open(self.run_directory.make_partial_path(relative_path), "w", newline="")  # noqa: SIM115
        self._open_files[output.result.source_frame.input] = _OpenFile(
            file, relative_path, self.is_deferred(output), self.get_provenance(output)
        )
        output.files[self.output_type] = [relative_path]

    def _commit_file(self, open_file: _OpenFile) -> None:
        file, relative_path, is_deferred, provenance = open_file
        try:
            with self.run_directory.wrap_write_errors(relative_path):
                file.close()
            self.run_directory.commit_file(file.name, relative_path, is_deferred, provenance)
        finally:
            try_remove_file(file.name)
