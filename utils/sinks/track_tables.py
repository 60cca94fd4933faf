"""tracks.csv, with a row for each ended track, and crossings.csv, with a row for each line crossing."""

import json
from collections.abc import Iterable
from typing import Any

from ..analytics.tracked_object import FrameTimestamp, TrackedObject
from ..core import clock
from .base import FrameOutput, TableFormat
from .tables import format_csv_rows

TRACK_COLUMNS = (
    "source", "track", "class", "name", "confidence", "frames", "first_frame", "last_frame", "first_time", "last_time",
    "first_time_of_day", "last_time_of_day", "crossings", "seconds_in_regions", "speed_kmh",
)  # fmt: skip
CROSSING_COLUMNS = (
    "source", "frame", "time", "time_of_day", "line", "direction", "class", "name", "track", "speed_kmh",
)  # fmt: skip


def format_track_rows(source: str, tracks: Iterable[TrackedObject]) -> str:
    return format_csv_rows([source, *_build_track_cells(track)] for track in tracks)


def _build_track_cells(track: TrackedObject) -> list[Any]:
    """Crossings and regions are JSON, since they may differ between runs that share the table."""
    assert track.first_report and track.last_report
    first_cells, last_cells = map(_build_timestamp_cells, (track.first_report, track.last_report))
    seconds = {name: round(duration, 3) for name, duration in track.dwell_seconds.items()}
    return [
        track.track_id, track.class_id, track.name, round(track.max_confidence, 6), track.frame_count,
        *(cell for pair in zip(first_cells, last_cells, strict=True) for cell in pair),
        *(json.dumps(value, ensure_ascii=False, sort_keys=True) for value in (track.crossings, seconds)),
        _round_speed(track.speed_kmh),
    ]  # fmt: skip


def _format_crossing_rows(output: FrameOutput) -> str:
    return format_csv_rows(
        [output.result.source, *_build_timestamp_cells(timestamp), *cells, _round_speed(speed_kmh)]
        for timestamp, *cells, speed_kmh in output.result.new_crossings
    )


def _build_timestamp_cells(timestamp: FrameTimestamp) -> tuple[int, float, str | None]:
    frame_index, time, time_of_day = timestamp
    return frame_index, round(time, 6), None if time_of_day is None else clock.format_timestamp(time_of_day)


def _round_speed(speed_kmh: float | None) -> float | None:
    return None if speed_kmh is None else round(speed_kmh, 2)


TRACKS_FORMAT = TableFormat(
    lambda output: format_track_rows(output.result.source, output.result.ended_objects),
    format_csv_rows([TRACK_COLUMNS]),
)
CROSSINGS_FORMAT = TableFormat(_format_crossing_rows, format_csv_rows([CROSSING_COLUMNS]))
