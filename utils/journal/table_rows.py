"""Stored table rows: those of cameras, those of earlier formats, and their GPS positions."""

import csv
import io
import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from typing import NamedTuple

from ..core import clock
from ..sinks.label_formats import round_to_list
from ..sinks.tables import BOX_COLUMNS, BOX_TABLE, IMAGE_COLUMNS, IMAGE_TABLE, format_image_row
from ..sinks.totals import TRACKS_TABLE
from ..sources.frame import Frame, InputItem
from ..sources.images.metadata import get_frame_metadata
from ..storage.atomic_files import is_run_active
from ..storage.run_directory import RunDirectory
from .history import Attempt, JournalIndex, validate_format_version

# Migrating rows from a journal that predates images.csv and the last columns of detections.csv.

LEGACY_TRACK_ROW_END_PATTERN = re.compile(r'(,\{\}|\}")(\r\n)')


def has_legacy_tables(journal_index: JournalIndex, run_id: str) -> bool:
    output_types = journal_index.run_headers[run_id]["kinds"]
    return BOX_TABLE in output_types and IMAGE_TABLE not in output_types


def migrate_legacy_rows(journal_index: JournalIndex, source: str, table: str) -> Iterator[str] | None:
    """Return the rows of `source` in the current format of `table`, or None if they need no migration."""
    attempt = journal_index.get_current_attempt(source, BOX_TABLE) if table in (BOX_TABLE, IMAGE_TABLE) else None
    if attempt is None or not has_legacy_tables(journal_index, attempt.run_id):
        return None
    return (_pad_box_rows if table == BOX_TABLE else _derive_image_rows)(journal_index, source, attempt)


def has_legacy_tracks(journal_index: JournalIndex, run_id: str) -> bool:
    """Return whether a run wrote tracks.csv without its last column, `speed_kmh`, as releases up to 0.4.0 did."""
    header = journal_index.run_headers[run_id]
    return TRACKS_TABLE in header["kinds"] and "ground_plane" not in header["settings"]


def pad_track_rows(text: str) -> str:
    """Append an empty `speed_kmh` to the rows of tracks.csv that end with the JSON of `seconds_in_regions`."""
    return LEGACY_TRACK_ROW_END_PATTERN.sub(r"\1,\2", text)


def _pad_box_rows(journal_index: JournalIndex, source: str, attempt: Attempt) -> Iterator[str]:
    for text in journal_index.iter_rows(source, BOX_TABLE):
        padded = io.StringIO()
        csv.writer(padded).writerows(row + [""] * (len(BOX_COLUMNS) - len(row)) for row in _parse_csv(text))
        yield padded.getvalue()


def _derive_image_rows(journal_index: JournalIndex, source: str, attempt: Attempt) -> Iterator[str]:
    """Derive images.csv rows from box rows. These lack the size of an empty image, and a video's empty frames."""
    is_image = journal_index.assigned_paths[source][0] == "image"
    metadata = get_frame_metadata(Frame(InputItem(source, "image" if is_image else "video"), None))
    for record in journal_index.iter_records(attempt):
        text, error = record.get("rows", {}).get(BOX_TABLE, ""), record.get("tally", {}).get("failed", {}).get(source)
        boxes = [dict(zip(BOX_COLUMNS, row, strict=False)) for row in _parse_csv(text)]
        if boxes or error or is_image:
            cells = boxes[0] if boxes else {"source": source}
            was_read = bool(boxes or record.get("tally", {}).get("frames"))
            yield format_image_row(cells, metadata, Counter(box["name"] for box in boxes) if was_read else None, error)


def _parse_csv(text: str) -> Iterator[list[str]]:
    return csv.reader(io.StringIO(text, newline=""))


# The live journal. No rerun can replace a camera's results, so it holds only rows, and only until they are rotated.
#
# Each run has one segment file. Its first line has the format version, the start time and the table names. Each
# other line has one frame's rows, by table.

LIVE_JOURNAL_FORMAT_VERSION = 1
LIVE_JOURNAL_PREFIX, LIVE_JOURNAL_SUFFIX = ".journal-", ".jsonl"


class JournalSegment(NamedTuple):
    """One run's file of the live journal."""

    start_time: datetime
    run_id: str
    table_names: list[str]

    @property
    def filename(self) -> str:
        return LIVE_JOURNAL_PREFIX + self.run_id + LIVE_JOURNAL_SUFFIX


class LiveJournal:
    def __init__(self, run_directory: RunDirectory, table_names: list[str]) -> None:
        self._run_directory, self._table_names = run_directory, table_names

    def append_rows(self, rows_by_frame: Sequence[Mapping[str, str]]) -> None:
        if rows_by_frame:
            header = {
                "format": LIVE_JOURNAL_FORMAT_VERSION,
                "started": clock.format_timestamp(clock.get_local_time()),
                "tables": self._table_names,
            }
            self._run_directory.append_bytes(
                LIVE_JOURNAL_PREFIX + self._run_directory.run_id + LIVE_JOURNAL_SUFFIX,
                _encode_json_lines(rows_by_frame),
                _encode_json_lines([header]),
            )

    def list_segments(self) -> list[JournalSegment]:
        """Return the segments of all runs, oldest first. Raises UsageError for an unsupported format version."""
        segments = []
        for path in self._run_directory.path.glob(f"{LIVE_JOURNAL_PREFIX}*{LIVE_JOURNAL_SUFFIX}"):
            with suppress(FileNotFoundError, json.JSONDecodeError), open(path, "rb") as file:  # a crash left it empty
                header = json.loads(file.readline())
                validate_format_version(header, LIVE_JOURNAL_FORMAT_VERSION, str(path))
                run_id = path.stem.removeprefix(LIVE_JOURNAL_PREFIX)
                segments.append(JournalSegment(datetime.fromisoformat(header["started"]), run_id, header["tables"]))
        return sorted(segments)

    def list_rotatable_segments(self) -> list[JournalSegment]:
        """Return the segments of this run and of runs that have ended."""
        run_directory = self._run_directory
        return [
            segment
            for segment in self.list_segments()
            if segment.run_id == run_directory.run_id or not is_run_active(run_directory.path, segment.run_id)
        ]

    def measure_size(self) -> int:
        """Return the total size in bytes of the files that this run may rotate."""
        return sum(
            os.path.getsize(self._run_directory.get_absolute_path(segment.filename))
            for segment in self.list_rotatable_segments()
        )

    def iter_rows(self, segments: Iterable[JournalSegment], table: str) -> Iterator[str]:
        for segment in segments:
            with open(self._run_directory.get_absolute_path(segment.filename), "rb") as file:
                for line in file if table in segment.table_names else ():
                    with suppress(ValueError):  # truncated by a crash
                        if text := json.loads(line).get(table):
                            yield text

    def remove_segments(self, segments: Iterable[JournalSegment]) -> None:
        for segment in segments:
            self._run_directory.remove_untracked(segment.filename)


def _encode_json_lines(records: Iterable[Mapping[str, object]]) -> bytes:
    return "".join(json.dumps(record) + "\n" for record in records).encode()


# GPS positions belong only in images.csv. The hidden journal stores a placeholder, which a rewrite fills in again.

POSITION_PLACEHOLDER = ["?", "?"]
POSITION_COLUMNS = slice(IMAGE_COLUMNS.index("latitude"), IMAGE_COLUMNS.index("longitude") + 1)


class GpsRedactor:
    def __init__(self) -> None:
        self._by_row: dict[int, list[str]] = {}  # by the hash of the cells that identify the image

    def redact_row(self, row: str) -> str:
        """Return a row of images.csv without its position, which is remembered for `restore_row`."""
        cells = _parse_row(row)
        if not any(cells[POSITION_COLUMNS]) or cells[POSITION_COLUMNS] == POSITION_PLACEHOLDER:
            return row
        self._by_row[_hash_image_row(cells)], cells[POSITION_COLUMNS] = cells[POSITION_COLUMNS], POSITION_PLACEHOLDER
        return _format_row(cells)

    def read_table(self, path: str) -> None:
        """Remember the positions in an existing images.csv, since its images may be gone."""
        with suppress(OSError, csv.Error), open(path, encoding="utf-8-sig", errors="replace", newline="") as file:
            for cells in csv.reader(file):
                if len(cells) == len(IMAGE_COLUMNS) and any(cells[POSITION_COLUMNS]):
                    self._by_row.setdefault(_hash_image_row(cells), cells[POSITION_COLUMNS])

    def restore_row(self, row: str) -> str:
        """Undo `redact_row`. A position that is not remembered is read from the image, or else left blank."""
        if ",?,?," not in row or (cells := _parse_row(row))[POSITION_COLUMNS] != POSITION_PLACEHOLDER:
            return row
        if (position := self._by_row.get(_hash_image_row(cells))) is None:
            metadata = get_frame_metadata(Frame(InputItem(cells[0], "image"), None))
            is_same_image = (metadata.capture_time.isoformat() if metadata.capture_time else "") == cells[
                POSITION_COLUMNS.start - 1
            ]
            position = round_to_list(metadata.gps_position, 7) if metadata.gps_position and is_same_image else ["", ""]
        cells[POSITION_COLUMNS] = position
        return _format_row(cells)


def _hash_image_row(cells: list[str]) -> int:
    return hash(
        ",".join(cells[: POSITION_COLUMNS.start] + cells[POSITION_COLUMNS.stop :]).encode(errors="backslashreplace")
    )


def _parse_row(row: str) -> list[str]:
    return next(csv.reader(io.StringIO(row, newline="")))


def _format_row(cells: list[str]) -> str:
    text = io.StringIO()
    csv.writer(text).writerow(cells)
    return text.getvalue()
