"""The picklable summary of a result whose files have been written."""

from typing import Any, NamedTuple

from ..core.text import format_count
from ..engine.result import Timing
from ..postprocess.registry import TASK_HANDLERS
from ..sources.frame import MediaType
from ..storage.output_paths import get_output_paths
from .base import FrameOutput
from .registry import get_table_format
from .tables import JSON_TABLE
from .totals import TRACKS_TABLE, Totals


class FrameRecord(NamedTuple):
    """One frame's data for the journal and the progress log."""

    source: str
    media_type: MediaType
    input_number: int  # the input's number in the run
    output_paths: tuple[str, str, str]
    files: dict[str, list[str]]  # by output type
    rows: dict[str, str]  # by table
    json_line: str  # its line for `--json`
    deferred_outputs: frozenset[str]  # see `InputItem`
    totals: Totals
    is_last: bool  # of its input
    file_signature: list[int] | None  # the file's size and modification time
    progress: tuple[int, int]  # this frame's number, and how many are expected
    log_summary: str  # the suffix of its log line
    timing: Timing
    is_reused: bool  # whether the detections are an earlier frame's
    latency_seconds: float | None  # since a live frame arrived
    events: list[dict[str, Any]]  # events that start or end at this frame


def build_frame_record(
    output: FrameOutput, table_names: list[str], include_json: bool, latency_seconds: float | None
) -> FrameRecord:
    result, frame, item = output.result, output.result.source_frame, output.result.source_frame.input
    rows = {table: text for table in table_names if (text := get_table_format(table).format_rows(output))}
    json_line = (rows.get(JSON_TABLE) or get_table_format(JSON_TABLE).format_rows(output)) if include_json else ""
    totals = Totals.from_result(result, TRACKS_TABLE in table_names)
    detections, (height, width) = result.detections, result.input_size
    if TASK_HANDLERS[detections.task].is_classifier:
        parts = [f"{name} {x:.2f}" for name, x in zip(detections.name, detections.confidence, strict=True)]
    else:
        parts = [format_count(count, name) for name, count in totals.class_counts.items()]
    log_summary = f"{height}x{width} {', '.join(parts) or '(no detections)'}, {result.timing.inference * 1e3:.1f}ms"
    progress = frame.number, frame.stream_info.frame_count if frame.stream_info else 0
    output_paths = output.output_paths if frame.wall_time is None else get_output_paths(item)  # without a timestamp
    return FrameRecord(
        item.label, item.media_type, item.number, output_paths[:3], output.files, rows, json_line,
        item.deferred_outputs, totals,
        frame.is_last, frame.file_signature, progress, log_summary, result.timing, result.reused, latency_seconds,
        output.events,
    )  # fmt: skip
