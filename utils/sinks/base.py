"""The interfaces of sinks and tables."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import cv2

from ..concurrency.cpu_limits import CpuLimiter
from ..config.options import Options
from ..core.errors import InputError
from ..core.types import Array
from ..engine.result import Result
from ..postprocess.detections import Detections
from ..preprocess.model_interface import ModelConfigLike
from ..sources.frame import InputItem, OutputPaths
from ..storage.manifest import UNKNOWN_CONTENT, Provenance, fingerprint_source
from ..storage.run_directory import RunDirectory, truncate_filename
from ..storage.store import NewFile
from ..visualization.annotator import Annotator


class ModelInfo(NamedTuple):
    """What sinks, tables and the journal know about the model."""

    config: ModelConfigLike
    class_names: Sequence[str]  # by class id, after `--data` is applied
    weight_digests: Mapping[Path, str]  # the SHA-256 of each weights file
    conf_thres: float  # `--conf-thres`, or the model's default
    min_score: float  # the lowest score that the detection filter can pass
    min_candidate_score: float  # the lowest score that the model returns
    replay_source: str | None  # with `--replay`, the source of the saved run
    dataset_class_ids: Sequence[int]  # the model's id of each class of `--save-dataset`, in ascending order

    @property
    def dataset_class_names(self) -> list[str]:
        return [self.class_names[class_id] for class_id in self.dataset_class_ids]


@dataclass
class RunState:
    """What a table may report about the run that writes it. The journal keeps it up to date."""

    model: ModelInfo
    options: Options
    # For each source, the report rows that this run's command would not reproduce.
    find_earlier_rows: Callable[[], Iterable[Iterable[str]]]
    status: str = "running"  # as in run.json
    is_live: bool = False  # whether the inputs are cameras
    # What `TableFormat.redact_row` removed, by the hash of the redacted row.
    redacted_values: dict[int, Any] = field(default_factory=dict)


REPORT_PAGE = "report.html"


COPY_OUTPUT_TYPES = ("sorted", "dataset/images")  # outputs that may be the last copy of an input


@dataclass(eq=False)
class FrameOutput:
    """One result, and the outputs that the sinks have produced for it."""

    result: Result
    output_paths: OutputPaths
    annotator: Annotator
    files: dict[str, list[str]] = field(default_factory=dict)  # written so far, by output type
    events: list[dict[str, Any]] = field(default_factory=list)  # events that start or end at this frame
    dataset_detections: Detections | None = None  # with the dataset's class ids, if the frame is in the dataset
    is_retained: bool = False  # whether a sink needs the image after `commit`
    _is_annotated: bool = False

    @property
    def is_image(self) -> bool:
        return self.result.source_frame.input.media_type == "image"

    @property
    def stem(self) -> str:
        return (
            self.output_paths.label_stem
            if self.is_image
            else f"{self.output_paths.label_stem}_{self.result.source_frame.number}"
        )

    def get_original_image(self) -> Array:
        """Return the image as read-only (height, width, 3) uint8 BGR. With `--blur`, it is already anonymized."""
        assert not self._is_annotated, "a sink that calls get_annotated_image must set needs_annotation"
        return self._get_read_only_view()

    def get_annotated_image(self) -> Array:
        """Return the read-only image with the results drawn on it. The first call draws in place."""
        return self.annotate_batch([self])[0]

    @staticmethod
    def annotate_batch(outputs: Sequence["FrameOutput"]) -> list[Array]:
        """Return `get_annotated_image` of each of `outputs`, which share one annotator."""
        pending = [x for x in outputs if not x._is_annotated]
        for output in pending:
            output._is_annotated = True
        if pending:
            pending[0].annotator.draw_results(
                [(x.result.image, x.result) for x in pending if x.result.image is not None]
            )
        return [output._get_read_only_view() for output in outputs]

    def _get_read_only_view(self) -> Array:
        assert self.result.image is not None
        image = self.result.image.view()
        image.setflags(write=False)
        return image


class TableFormat(NamedTuple):
    """A file that aggregates all inputs: a header, the rows of every result, and a footer."""

    format_rows: Callable[[FrameOutput], str]
    header: str = ""
    separator: str = ""
    footer: str = ""  # a table with a footer is written when the run ends; others are appended to
    has_image_ids: bool = False
    # Writes a file that is more than its rows when the run ends, given its relative path and its rows.
    write_file: Callable[[RunDirectory, str, Iterable[str], RunState], None] | None = None
    # Returns a row without the values that the hidden journal must not store.
    redact_row: Callable[[str, RunState], str] | None = None


@dataclass
class Sink:
    """Writes one type of output. A sink must not modify a result's image, or affect what another sink receives.

    `prepare_batch` and `commit` get only frames that were decoded. Register subclasses in `registry.SINKS`.
    """

    output_type: ClassVar[str]  # its key in the journal
    uses_pixels: ClassVar[bool] = True
    needs_annotation: ClassVar[bool] = False  # whether it calls `get_annotated_image`
    run_directory: RunDirectory
    options: Options
    cpu_limiter: CpuLimiter

    @classmethod
    def initialize_directory(cls, run_directory: RunDirectory, options: Options, model: ModelInfo) -> None:
        """Called once for each run, in the main process, before any sink is created."""

    def start(self, model: ModelInfo) -> None:
        """Called before the first result."""

    def prepare_batch(self, outputs: Sequence[FrameOutput]) -> None:
        """Called on worker threads, in any order, for CPU-intensive work. Override either this or `prepare`."""
        for output in outputs:
            try:
                self.prepare(output)
            except InputError as error:
                output.result.error = str(error)

    def prepare(self, output: FrameOutput) -> None:
        """One frame of the default `prepare_batch`. An InputError fails only this frame."""

    def commit(self, output: FrameOutput) -> None:
        """Called in input order, after tracking."""

    def handle_failure(self, output: FrameOutput) -> None:
        """Called in place of `prepare` and `commit` for a frame that failed."""

    def finish_input(self, output: FrameOutput) -> None:
        """Called with an input's last result, even if that frame failed."""

    def commit_tracks(self, output: FrameOutput) -> None:
        """Called for every result in input order, once its track ids are final. Its image is no longer available."""

    def flush_stalled(self, run_ended: bool) -> list[FrameOutput]:
        """Return placeholder outputs for events that end without a frame.

        Called frequently, after all earlier results are recorded.
        """
        return []

    def close(self) -> None:
        """Finalize open files. Called on success and on failure."""

    def is_deferred(self, output: FrameOutput) -> bool:
        return self.output_type in output.result.source_frame.input.deferred_outputs

    def get_provenance(self, output: FrameOutput) -> Provenance:
        frame = output.result.source_frame
        if frame.input.media_type == "stream":
            return Provenance(group=output.output_paths.label_stem)
        return get_file_provenance(frame.input.label, self.output_type, frame.file_signature)

    def save_file(self, output: FrameOutput, relative_path: str, data: bytes | memoryview) -> None:
        self.save_files([(output, relative_path, data)])

    def save_files(self, files: Iterable[tuple[FrameOutput, str, bytes | memoryview]]) -> None:
        """Write (output, relative path, content) items, of one frame or of many, with one append to the manifest."""
        named = [(output, truncate_filename(path), data) for output, path, data in files]
        self.run_directory.write_files(
            [NewFile(path, data, self.get_provenance(x), self.is_deferred(x)) for x, path, data in named]
        )
        for output, path, _ in named:
            output.files.setdefault(self.output_type, []).append(path)


def get_file_provenance(source: str, output_type: str, file_signature: list[int] | None) -> Provenance:
    """Return the provenance of the outputs of `output_type`. `file_signature` is that of `source` before it was
    decoded."""
    if output_type not in COPY_OUTPUT_TYPES:
        return Provenance(source)
    fingerprint = fingerprint_source(source)
    is_unchanged = not file_signature or file_signature == InputItem(source, "image").get_file_signature()
    return Provenance(source, original=fingerprint if is_unchanged else UNKNOWN_CONTENT)


def encode_image(image: Array, suffix: str, params: Sequence[int] = ()) -> memoryview:
    try:
        is_encoded, data = cv2.imencode(suffix, image, params)
    except cv2.error:
        is_encoded = False
    if not is_encoded:
        raise InputError(f"an image of {image.shape[1]}x{image.shape[0]} pixels cannot be saved as {suffix}")
    return data.data
