"""`--save-candidates`: one file for each input, with the predictions before NMS."""

import json
from dataclasses import dataclass, field

from ..analytics.regions import ShapeOutOfBoundsError
from ..replay.manifest import CANDIDATES_FORMAT_VERSION, CandidateSetup, compute_setup_id
from ..replay.records import (
    CANDIDATES_DIRECTORY,
    INDEX_ENTRY_SCHEMA,
    CandidateRecord,
    IndexEntry,
    compute_sampled_checksum,
)
from ..replay.serialization import pack_predictions, pack_segmentation
from ..sources.frame import Frame, InputItem
from ..sources.images.metadata import get_frame_metadata
from ..storage.run_directory import truncate_filename
from .base import FrameOutput, ModelInfo, Sink, TableFormat


@dataclass
class CandidateSink(Sink):
    """A video's file is appended to under its final name, so that the frames before a kill can be replayed."""

    output_type = "candidates"
    uses_pixels = False
    # Records of video frames, between `prepare` and `commit`.
    _records: dict[FrameOutput, CandidateRecord] = field(default_factory=dict)
    _started_inputs: set[InputItem] = field(default_factory=set)

    def start(self, model: ModelInfo) -> None:
        self._model_config, self._min_score = model.config, model.min_candidate_score
        setup = CandidateSetup.from_model(
            model.config, model.weight_digests, self.options, model.class_names, model.min_score
        ).encode()
        self._setup_directory = f"{CANDIDATES_DIRECTORY}/{compute_setup_id(setup)}"
        self.run_directory.write_atomic(f"{self._setup_directory}.json", [setup])

    def prepare(self, output: FrameOutput) -> None:
        if output.is_image:
            self._write_record(output, self._build_record(output))
        else:
            self._records[output] = self._build_record(output)

    def commit(self, output: FrameOutput) -> None:
        if not output.is_image:
            self._write_record(output, self._records.pop(output))

    def handle_failure(self, output: FrameOutput) -> None:
        self._write_record(output, self._build_record(output))

    def finish_input(self, output: FrameOutput) -> None:
        self._started_inputs.discard(output.result.source_frame.input)

    def _build_record(self, output: FrameOutput) -> CandidateRecord:
        result, frame, record = output.result, output.result.source_frame, CandidateRecord({})
        if result.image_size and not frame.is_unchanged:
            record = pack_predictions(result.views, result.predictions, self._model_config, self._min_score)
            record = pack_segmentation(record, result.segmentation) if result.segmentation else record
        images = frame.input.sequence_images  # with `--fps`, each frame is a file
        # A replay with other regions would not have this error.
        is_shape_error = result.error_type is ShapeOutOfBoundsError
        fields = {
            "size": result.image_size,
            "error": f"no candidates were saved, since {result.error}" if is_shape_error else result.error,
            "frame": frame.stream_info and (frame.number, frame.index, frame.time, *frame.display_interval),
            "unchanged": frame.is_unchanged,
            "more": not frame.is_last,
            "file": images and _get_file_identity(images[frame.index or 0], None),
        }
        return record._replace(fields={name: value for name, value in fields.items() if value} | record.fields)

    def _write_record(self, output: FrameOutput, record: CandidateRecord) -> None:
        frame = output.result.source_frame
        relative_path = truncate_filename(f"{self._setup_directory}/{output.output_paths.media_path}.bin")
        is_first = frame.input not in self._started_inputs
        if is_first:
            record.fields["entry"] = _build_index_entry(frame, relative_path).checksum
            if "file" not in record.fields:
                record.fields["file"] = _get_file_identity(frame.input, frame.file_signature)
            if frame.stream_info:
                record.fields["clip"] = (
                    str(frame.stream_info.frame_rate),
                    str(frame.stream_info.pixel_aspect),
                    frame.stream_info.frame_count,
                )
                if capture_time := get_frame_metadata(frame).capture_time:  # `--blur` removes it from `stream_info`
                    record.fields["created"] = capture_time.isoformat()
        if is_first and frame.is_last:
            self.save_file(output, relative_path, record.encode())
            return
        self._started_inputs.add(frame.input)
        with self.run_directory.wrap_write_errors(relative_path):
            self.run_directory.create_parent_directory(relative_path)
            if is_first and not self.is_deferred(output):
                self.run_directory.reserve_file(relative_path, self.get_provenance(output))
            with open(
                self.run_directory.get_destination_path(relative_path, self.is_deferred(output)),
                "wb" if is_first else "ab",
            ) as file:
                file.write(record.encode())
        if is_first or frame.is_last:
            output.files[self.output_type] = [relative_path]


def format_index_line(output: FrameOutput) -> str:
    """Return the line of candidates.jsonl for `output`, or "" if it has no file."""
    if not (files := output.files.get(CandidateSink.output_type)):
        return ""
    fields = {
        name: value
        for name, value in INDEX_ENTRY_SCHEMA.serialize(
            _build_index_entry(output.result.source_frame, files[0])
        ).items()
        if value != ()
    }
    return json.dumps({"format": CANDIDATES_FORMAT_VERSION, **fields}) + "\n"


def _build_index_entry(frame: Frame, relative_path: str) -> IndexEntry:
    item = frame.input
    return IndexEntry(
        item.label,
        item.media_type,
        item.subdirectory,
        relative_path,
        frame.is_last,
        tuple(image.label for image in item.sequence_images or ()),
    )


def _get_file_identity(input_item: InputItem, file_signature: list[int] | None) -> tuple[list[int], int | None]:
    """Return the file signature and sampled checksum by which a replay identifies the file."""
    file_signature = file_signature or input_item.get_file_signature()
    return file_signature, compute_sampled_checksum(input_item.label, file_signature[0]) if file_signature else None


TABLE_FORMAT = TableFormat(format_index_line)
