"""The frame processor of `--replay`: saved records replace inference, and also decoding if no output needs pixels."""

import os
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from functools import partial

from ..concurrency.batching import Batcher
from ..concurrency.ordered_map import ReserveMemory
from ..config.options import Options
from ..core.errors import InputError, describe_error
from ..ops.detection_filter import DetectionFilter
from ..preprocess.model_interface import ModelConfigLike, PredictionLike
from ..replay.records import (
    CANDIDATE_INDEX_FILENAME,
    MALFORMED_DATA_ERRORS,
    CandidateRecord,
    IndexEntry,
    SavedInput,
    compute_sampled_checksum,
    read_candidate_records,
)
from ..replay.serialization import unpack_predictions, unpack_segmentation
from ..replay.time_range import select_records
from ..sources.frame import Frame, InputItem, VideoStreamInfo
from ..sources.reader import FrameReader
from ..sources.time_range import TimeRange
from .frame_processor import FrameProcessor
from .result import FRAME_ERRORS, Result, mark_failed

# Without pixels, per-call overhead dominates a frame's time. Filtering frames in chunks amortizes it.
REPLAY_CHUNK_FRAMES, REPLAY_CHUNK_BYTES = 64, 256 << 10


class ReplayFrameProcessor(FrameProcessor):
    def __init__(
        self, model_config: ModelConfigLike, options: Options, detection_filters: Sequence[DetectionFilter]
    ) -> None:
        super().__init__(model_config, options, detection_filters)
        self._records: dict[Frame, CandidateRecord] = {}  # frames that `decode_frame` has not processed yet

    def iter_frames(self, reader: FrameReader, needs_pixels: bool) -> Iterable[Frame]:
        reader.transform_frames = partial(self._iter_saved_frames, needs_pixels)
        return reader

    def chunk_frames(self, frames: Iterable[Frame], needs_pixels: bool) -> Iterator[list[Frame]]:
        chunk: list[Frame] = []
        chunk_bytes = 0
        for frame in frames:
            chunk.append(frame)
            chunk_bytes += len(self._records[frame].payload) if frame in self._records else 0
            if needs_pixels or len(chunk) == REPLAY_CHUNK_FRAMES or chunk_bytes >= REPLAY_CHUNK_BYTES:
                yield chunk
                chunk, chunk_bytes = [], 0
        if chunk:
            yield chunk

    def decode_frame(
        self, frame: Frame, reserve: ReserveMemory, needs_pixels: bool = True, is_batched: bool = False
    ) -> Result:
        record, has_pixels = self._records.pop(frame, None), frame.load is not None
        result = super().decode_frame(frame, reserve, needs_pixels)
        try:
            if not (record and frame.image_size):
                raise InputError(frame.error_message)
            if result.image is not None and result.image.shape[:2] != frame.image_size:
                raise InputError(self._format_changed_error())
            if not (frame.is_unchanged or result.error_type):
                if not has_pixels:
                    self.assign_views(result, frame.image_size)
                result.predictions = unpack_predictions(record, self._model_config, self.min_score)
                result.segmentation = unpack_segmentation(record, frame.image_size)
                if len(result.predictions) < len(result.views) - result.blur_view_count:
                    raise ValueError(f"expected {len(result.views)} predictions, got {len(result.predictions)}")
                if result.blur_view_count and len(result.predictions) != len(result.views):
                    raise InputError(
                        f"--blur needs tiles at this image size, and {self.options.replay} was saved without them: "
                        "run --blur without --replay"
                    )
                del result.predictions[len(result.views) :]  # tiles that --blur added to the saved run
        except FRAME_ERRORS as error:
            mark_failed(result, error)
        except MALFORMED_DATA_ERRORS:
            mark_failed(result, InputError(self._format_corrupt_error()))
        return result

    def _predict_batch(
        self, results: Sequence[Result], batcher: Batcher[PredictionLike], model_inputs: Iterable[object]
    ) -> None:
        """Do nothing: `decode_frame` has loaded the saved predictions."""

    def _iter_saved_frames(
        self, needs_pixels: bool, input_item: InputItem, source_frames: Iterator[Frame]
    ) -> Iterator[Frame]:
        """Yield a frame for each saved record. A video is decoded only if `source_frames` is consumed."""
        pairs = (
            self._iter_file_records(input_item, source_frames, needs_pixels)
            if input_item.sequence_images is None
            else self._iter_sequence_records(input_item, source_frames)
        )
        try:
            for frame, record in pairs:
                fields = record.fields
                frame.error_message, frame.is_unchanged = fields.get("error"), "unchanged" in fields
                frame.image_size = (fields["size"][0], fields["size"][1]) if "size" in fields else None
                frame.load = frame.load if needs_pixels and frame.image_size else None
                self._records[frame] = record
                yield frame
        except InputError as error:
            yield Frame(input_item, None, str(error))
        except MALFORMED_DATA_ERRORS:
            yield Frame(input_item, None, self._format_corrupt_error())

    def _iter_file_records(
        self, input_item: InputItem, source_frames: Iterator[Frame], needs_pixels: bool
    ) -> Iterator[tuple[Frame, CandidateRecord]]:
        entry, file_signature, stream_info = self._get_entry(input_item), input_item.get_file_signature(), None
        for record in select_records(self._read_records(entry), TimeRange.from_options(self.options)):
            fields = record.fields
            if "file" in fields and not _is_same_file(input_item, file_signature, entry.source, *fields["file"]):
                raise InputError(self._format_changed_error())
            if "clip" in fields:
                frame_rate, pixel_aspect, frame_count = fields["clip"]
                stream_info = VideoStreamInfo(
                    Fraction(frame_rate), pixel_aspect=Fraction(pixel_aspect), frame_count=frame_count
                )
                stream_info = stream_info._replace(creation_time=fields.get("created"))
            frame = Frame(input_item, None, file_signature=file_signature)
            if "frame" in fields:
                frame.number, frame.index, frame.time, start, end = fields["frame"]
                frame.display_interval, frame.stream_info = (start, end), stream_info
            if needs_pixels and ("size" in fields or "frame" in fields):
                index, frame = frame.index, next(source_frames, frame)
                if frame.load is None or frame.index != index:
                    raise InputError(frame.error_message or self._format_changed_error())
            frame.is_last = "more" not in fields
            yield frame, record

    def _iter_sequence_records(
        self, input_item: InputItem, source_frames: Iterator[Frame]
    ) -> Iterator[tuple[Frame, CandidateRecord]]:
        """Yield the records of an `--fps` sequence, saved as one video or as separate images. A failed image keeps its
        index.
        """
        images = input_item.sequence_images or ()
        if not isinstance(input_item, SavedInput):
            yield from ((frame, self._read_image_record(images[frame.index or 0])) for frame in source_frames)
            return
        entry = self._get_entry(input_item)
        if len(images) != len(entry.sequence_images):
            raise InputError(self._format_changed_error())
        records = select_records(self._read_records(entry), TimeRange.from_options(self.options))
        for record, frame in zip(records, source_frames, strict=False):
            image, source = images[frame.index or 0], entry.sequence_images[frame.index or 0]
            if not _is_same_file(image, image.get_file_signature(), source, *record.fields["file"]):
                raise InputError(f"{image.filename}: {self._format_changed_error()}")
            yield frame, record

    def _read_image_record(self, image: InputItem) -> CandidateRecord:
        try:
            _, record = next(self._iter_file_records(image, iter(()), needs_pixels=False))
        except InputError as error:
            record = CandidateRecord({"error": str(error)})
        if "error" in record.fields:
            record.fields["error"] = f"{image.filename}: {record.fields['error']}"
        return record

    def _get_entry(self, input_item: InputItem) -> IndexEntry:
        if not (isinstance(input_item, SavedInput) and input_item.entry):
            raise InputError(f"{self.options.replay} has no candidates for this input")
        return input_item.entry

    def _read_records(self, entry: IndexEntry) -> Iterator[CandidateRecord]:
        path, record = os.path.join(str(self.options.replay), entry.relative_path), None
        try:
            with open(path, "rb") as file:
                for record_index, record in enumerate(read_candidate_records(file, os.fstat(file.fileno()).st_size)):
                    if record_index == 0 and record.fields.get("entry") != entry.checksum:
                        raise InputError(
                            f"the candidates in {path} do not match their checksum in {CANDIDATE_INDEX_FILENAME}"
                        )
                    yield record
        except OSError as error:
            raise InputError(f"cannot read candidates from {path} ({describe_error(error)})") from error
        if record is None or (entry.is_complete and "more" in record.fields):
            raise InputError(f"the candidates in {path} are corrupt")

    def _format_changed_error(self) -> str:
        return f"the input has changed since its candidates were saved in {self.options.replay}"

    def _format_corrupt_error(self) -> str:
        return f"the candidates in {self.options.replay} are corrupt"


def _is_same_file(
    input_item: InputItem, file_signature: list[int], source: str, saved_signature: list[int], checksum: int | None
) -> bool:
    """Return whether the input matches the saved file.

    A missing file matches, since labels do not need its pixels. A copy has another modification time, so its checksum
    is compared.
    """
    if not file_signature or (input_item.label, file_signature) == (source, saved_signature):
        return True
    return (
        file_signature[:1] == saved_signature[:1]
        and compute_sampled_checksum(input_item.label, file_signature[0]) == checksum
    )
