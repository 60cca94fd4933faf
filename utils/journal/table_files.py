"""Keeping the table files consistent with the journal, by appending where possible and otherwise by rewriting."""

import csv
import io
import itertools
import os
import zlib
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

from ..core import clock, log
from ..sinks.base import RunState
from ..sinks.dataset.paths import COCO_TABLE
from ..sinks.registry import TABLES, get_table_format
from ..sinks.tables import IMAGE_TABLE, YOLOV5_TABLE, find_ambiguous_ids, quote_image_id
from ..sinks.totals import TRACKS_TABLE
from ..storage.atomic_files import is_run_active
from ..storage.manifest import Fingerprint, Provenance, fingerprint_bytes, fingerprint_file
from ..storage.run_directory import RunDirectory
from .dataset_edits import DatasetEdits
from .history import JournalIndex
from .table_rows import GpsRedactor, JournalSegment, LiveJournal, has_legacy_tables, migrate_legacy_rows, pad_track_rows

if TYPE_CHECKING:
    from .dataset_merge import DatasetMerge


# Detecting edits to the tables that grow during a run.
#
# Several runs may append to one, and a kill may truncate it, so the manifest cannot hold its fingerprint.
# Its lines are compared with the journal's rows instead.

EMPTY_FINGERPRINT: Fingerprint = (0, 0)


class TableEditDetector:
    def __init__(
        self,
        run_directory: RunDirectory,
        journal_index: JournalIndex,
        live_journal: LiveJournal,
        gps_redactor: GpsRedactor,
    ) -> None:
        self._run_directory, self._journal_index, self._live_journal, self._gps_redactor = (
            run_directory,
            journal_index,
            live_journal,
            gps_redactor,
        )
        self._expected: dict[str, Fingerprint] = {}  # of each table, if only this run has written to it
        self._unshared: set[str] = set()  # the tables that no other run was writing when this one began

    def append_bytes(self, name: str, data: bytes, header: bytes) -> None:
        """Append `data` to the table, after `header` if the table is new."""
        self._run_directory.append_bytes(name, data, header)
        size, checksum = self._expected.get(name, EMPTY_FINGERPRINT)
        data = data if size else header + data
        self._expected[name] = size + len(data), zlib.crc32(data, checksum)

    def replace_table(self, name: str, chunks: Iterable[bytes] | None) -> None:
        """Replace the table, or with None remove it, regardless of its content."""
        if chunks is None:
            self._run_directory.remove_untracked(name)
        else:
            self._run_directory.write_untracked(name, chunks)
        self.accept_table(name)

    def accept_table(self, name: str) -> None:
        """Take the table's current content as unedited."""
        self._expected[name] = fingerprint_file(self._run_directory.get_absolute_path(name)) or EMPTY_FINGERPRINT

    def back_up_if_edited(self, name: str, is_start: bool) -> None:
        """Move the table to the backup directory if a line was added, changed or deleted."""
        actual, is_edited = fingerprint_file(self._run_directory.get_absolute_path(name)) or EMPTY_FINGERPRINT, False
        if is_start and not self._can_lag_journal(name):
            self._unshared.add(name)
        if actual not in (self._expected.get(name, EMPTY_FINGERPRINT), EMPTY_FINGERPRINT):
            if name == IMAGE_TABLE:
                self._gps_redactor.read_table(self._run_directory.get_absolute_path(name))
            is_only_writer = name in self._unshared and self._list_writers(name)[-1:] == [self._run_directory.run_id]
            is_edited = is_only_writer or self._differs_from_journal(name, is_start)
        if is_edited:
            self._run_directory.back_up_file(name)
        self._expected[name] = EMPTY_FINGERPRINT if is_edited else actual

    def _differs_from_journal(self, name: str, is_start: bool) -> bool:
        journal_index, header = self._journal_index, get_table_format(name).header.encode()
        with (
            self._run_directory.wrap_write_errors(name),
            open(self._run_directory.get_absolute_path(name), "rb") as file,
        ):
            actual, last_line = set(), b""
            for index, last_line in enumerate(file):
                if index or not header.startswith(last_line.rstrip()):  # an older header has fewer columns
                    actual.add(_hash_line(name, last_line))
        journal_index.read_new_records()  # after reading the table, since a concurrent run writes to the journal first
        may_lag = self._can_lag_journal(name)
        if may_lag and not last_line.endswith(b"\n"):
            actual.discard(_hash_line(name, last_line))
        required = self._hash_lines(name, self._live_journal.iter_rows(self._live_journal.list_segments(), name))
        allowed = self._hash_lines(name, [journal_index.imported_rows] if name == YOLOV5_TABLE else ())
        has_older_runs = any(has_legacy_tables(journal_index, run) for run in journal_index.run_headers)
        for source in journal_index.attempts:
            is_settled = not has_older_runs
            for row, is_written in journal_index.list_recent_rows(source, name):
                is_settled = is_settled and is_written
                (required if is_settled else allowed).update(self._hash_lines(name, [row]))
            if has_older_runs:
                allowed.update(self._hash_lines(name, migrate_legacy_rows(journal_index, source, name) or ()))
        has_deletions = is_start and not may_lag and not required <= actual
        return has_deletions or bool(actual - required - allowed)

    def _list_writers(self, name: str) -> list[str]:
        return [run for run, header in self._journal_index.run_headers.items() if name in header["kinds"]]

    def _can_lag_journal(self, name: str) -> bool:
        """Return whether another run is writing to the table, or was the last to do so and was killed."""
        other_run_ids = [run for run in self._list_writers(name) if run != self._run_directory.run_id]
        unfinished = self._journal_index.unfinished_run_ids
        return any(
            run == other_run_ids[-1] or is_run_active(self._run_directory.path, run)
            for run in other_run_ids
            if run in unfinished
        )

    def _hash_lines(self, name: str, rows: Iterable[str]) -> set[int]:
        restored: Iterator[str] = map(self._gps_redactor.restore_row, rows) if name == IMAGE_TABLE else iter(rows)
        return {
            _hash_line(name, line) for row in restored for line in io.BytesIO(row.encode(errors="backslashreplace"))
        }


class TableWriter:
    def __init__(
        self,
        run_directory: RunDirectory,
        output_types: Iterable[str],
        journal_index: JournalIndex,
        run_state: RunState,
    ) -> None:
        self._run_directory, self._journal_index, self._run_state = run_directory, journal_index, run_state
        self.table_names = [name for name in output_types if name in TABLES]
        self.appendable_tables = [name for name in self.table_names if _is_appendable(name)]
        self.live_journal = LiveJournal(run_directory, self.table_names)
        self._has_foreign_table = False  # whether predictions.csv still has all that YOLOv5 or the user wrote
        self.dataset_edits: DatasetEdits | None = None
        self.gps_redactor = GpsRedactor()
        self._edits = TableEditDetector(run_directory, journal_index, self.live_journal, self.gps_redactor)

    def append_rows(self, name: str, rows: str) -> None:
        if rows:
            self._edits.append_bytes(name, _encode_text(rows), _encode_text(get_table_format(name).header))

    def redact_rows(self, rows: dict[str, str]) -> dict[str, str]:
        """Return a frame's `rows`, by table, as the journal stores them: without GPS positions."""
        redacted_rows = dict(rows)
        for name, row in rows.items():
            if name == IMAGE_TABLE:
                redacted_rows[name] = self.gps_redactor.redact_row(row)
            elif redact_row := get_table_format(name).redact_row:
                redacted_rows[name] = redact_row(row, self._run_state)
        return redacted_rows

    def create_missing_tables(self) -> None:
        """Write the header of each table that got no rows, except predictions.csv, which YOLOv5 omits."""
        for name in self.appendable_tables:
            if name != YOLOV5_TABLE:
                self._edits.append_bytes(name, b"", _encode_text(get_table_format(name).header))

    def rewrite_tables(self, names: Iterable[str], source_order: Iterable[str]) -> None:
        """Rewrite tables from the journal: other runs' sources, then those in `source_order`, then live rows.

        An appendable table is replaced unconditionally, so call `preserve_edits` first.
        """
        current_sources = dict.fromkeys(source_order)
        sources = [source for source in self._journal_index.attempts if source not in current_sources] + list(
            current_sources
        )
        for name in names:
            imported_rows: Iterable[str] = self._iter_imported_rows(sources) if name == YOLOV5_TABLE else ()
            if name == YOLOV5_TABLE and self._has_foreign_table:
                imported_rows = list(imported_rows)
                if (
                    "".join(imported_rows) != self._journal_index.imported_rows
                    or "\ufffd" in self._journal_index.imported_rows
                ):
                    self._run_directory.back_up_file(name)
                    self._has_foreign_table = False
            live_rows = self.live_journal.iter_rows(self.live_journal.list_segments(), name)
            self._write_table(name, name, itertools.chain(imported_rows, self._iter_rows(sources, name), live_rows))

    def rotate_tables(self, segments: Sequence[JournalSegment], has_only_live_rows: bool) -> None:
        """Move the live rows of `segments` to tables whose names have the first segment's start time.

        With `has_only_live_rows`, the tables contain no other rows and can be renamed.
        """
        names = list(dict.fromkeys(name for segment in segments for name in segment.table_names if name in TABLES))
        self.preserve_edits(names)
        for name in names:
            rotated_name = _get_rotated_name(name, segments[0].start_time)
            if (
                has_only_live_rows
                and name in self.appendable_tables
                and os.path.isfile(self._run_directory.get_absolute_path(name))
            ):
                # Rewriting an hour of rows would make the cameras drop frames.
                self._run_directory.rename_file(name, rotated_name)
                self._run_directory.track_file(rotated_name, Provenance(group=rotated_name))
            else:
                self._write_table(name, rotated_name, self.live_journal.iter_rows(segments, name))
        self.live_journal.remove_segments(segments)
        self.rewrite_tables(names, ())

    def archive_rows(self, sources: list[str], names: Iterable[str], start_time: datetime) -> None:
        """Write the rows of `sources` to tables whose names have `start_time`."""
        for name in names:
            if next(self._iter_rows(sources, name), None):
                self._write_table(name, _get_rotated_name(name, start_time), self._iter_rows(sources, name))

    def _write_table(self, name: str, path: str, rows: Iterator[str]) -> None:
        table, run_directory = get_table_format(name), self._run_directory
        rows = map(pad_track_rows, rows) if name == TRACKS_TABLE else rows
        if (
            path == COCO_TABLE
            and self.dataset_edits
            and (run_directory.is_preexisting or self._run_state.options.has_dynamic_inputs)
        ):
            self._create_dataset_merge(self.dataset_edits).write_annotations(rows)
        elif table.write_file:
            table.write_file(run_directory, path, rows, self._run_state)
        elif path == name and _is_appendable(name):
            first = next(rows, None)
            self._edits.replace_table(
                name, None if first is None else _encode_table(name, itertools.chain([first], rows))
            )
        elif table.footer:
            run_directory.write_atomic(path, _encode_table(name, rows))
        elif (first := next(rows, None)) is not None:
            run_directory.write_atomic(path, _encode_table(name, itertools.chain([first], rows)))
        if path != name and not path.startswith("dataset/"):
            run_directory.track_file(path, Provenance(group=path))  # which lets `--max-disk` remove it

    def update_dataset_split(self) -> None:
        """Update the train and val subsets, if the run writes a dataset. The caller must hold the journal's lock."""
        if self._run_state.options.save_dataset:
            from .dataset_split import write_dataset_split

            self._journal_index.read_new_records()
            write_dataset_split(self._run_directory, self._journal_index, self._run_state)

    def _create_dataset_merge(self, edits: DatasetEdits) -> "DatasetMerge":
        from .dataset_merge import DatasetMerge

        return DatasetMerge(self._run_directory, self._journal_index, edits, self._run_state)

    def verify_tables(self) -> bool:
        """At the start of a run, back up edited appendable tables. Return whether one must be rebuilt."""
        journal_index, run_directory = self._journal_index, self._run_directory
        for name in self.table_names if journal_index.run_headers else ():
            # From a release without a manifest.
            if get_table_format(name).footer and not run_directory.manifest.get_entries(name):
                rows = itertools.chain(
                    self._iter_rows(list(journal_index.attempts), name),
                    self.live_journal.iter_rows(self.live_journal.list_segments(), name),
                )
                if fingerprint_file(run_directory.get_absolute_path(name)) == fingerprint_bytes(
                    b"".join(_encode_table(name, rows))
                ):
                    run_directory.track_file(name)
        if self.dataset_edits and COCO_TABLE in self.table_names and not run_directory.manifest.get_entries(COCO_TABLE):
            self._create_dataset_merge(self.dataset_edits).adopt_labels()
        journaled_types = {output_type for run in journal_index.run_headers.values() for output_type in run["kinds"]}
        names = [name for name in self.appendable_tables if name in journaled_types]
        for name in names:
            self._edits.back_up_if_edited(name, is_start=True)
        return not all(os.path.exists(run_directory.get_absolute_path(name)) for name in names)

    def preserve_edits(self, names: Iterable[str]) -> None:
        """Back up those of these appendable tables that the user has edited during this run."""
        for name in filter(_is_appendable, names):
            self._edits.back_up_if_edited(name, is_start=False)

    def back_up_unjournaled_tables(self) -> None:
        """Rename the tables that the journal does not list, as after `cp exp/* other`, since they cannot be rebuilt."""
        journaled_types = {
            output_type for run in self._journal_index.run_headers.values() for output_type in run["kinds"]
        }
        for name in self.table_names:
            if (
                name != YOLOV5_TABLE
                and name not in journaled_types
                and os.path.isfile(self._run_directory.get_absolute_path(name))
            ):
                new_name = self._run_directory.rename_with_tag(name, self._run_directory.run_id)
                log.warning(
                    f"{self._run_directory.path / name} is not in the directory's journal, and is now {new_name}"
                )

    def read_importable_rows(self) -> str | None:
        """Return the rows of a predictions.csv that no journaled run wrote, such as YOLOv5's, or None."""
        path = Path(self._run_directory.get_absolute_path(YOLOV5_TABLE))
        is_journaled = any(YOLOV5_TABLE in run["kinds"] for run in self._journal_index.run_headers.values())
        if YOLOV5_TABLE not in self.table_names or is_journaled or not path.is_file():
            return None
        self._edits.accept_table(YOLOV5_TABLE)
        self._has_foreign_table = True
        return path.read_bytes().decode(errors="replace").removeprefix(get_table_format(YOLOV5_TABLE).header)

    def get_imported_names(self) -> set[str]:
        return set(map(_parse_image_name, self._journal_index.imported_rows.splitlines()))

    def _iter_rows(self, sources: list[str], table: str) -> Iterator[str]:
        stems = {
            source: output_paths.label_stem
            for source, (media_type, output_paths) in self._journal_index.assigned_paths.items()
            if media_type == "image"
        }
        ambiguous = find_ambiguous_ids(stems.values()) if get_table_format(table).has_image_ids else set()
        for source in sources:
            for text in migrate_legacy_rows(self._journal_index, source, table) or self._journal_index.iter_rows(
                source, table
            ):
                text = self.gps_redactor.restore_row(text) if table == IMAGE_TABLE else text
                yield quote_image_id(text, stems[source]) if stems.get(source) in ambiguous else text

    def _iter_imported_rows(self, sources: list[str]) -> Iterator[str]:
        """Yield the imported rows, except those of images that have been reprocessed."""
        if self._journal_index.imported_rows:
            reprocessed = {
                os.path.basename(source)
                for source in sources
                if self._journal_index.get_current_attempt(source, YOLOV5_TABLE)
            }
            for line in self._journal_index.imported_rows.splitlines(keepends=True):
                if _parse_image_name(line) not in reprocessed:
                    yield line


def _hash_line(table_name: str, line: bytes) -> int:
    """A row of tracks.csv has the same hash before and after `pad_track_rows`."""
    return hash(line.replace(b",\r\n", b"\r\n") if table_name == TRACKS_TABLE else line)


def _is_appendable(name: str) -> bool:
    return not (get_table_format(name).footer or get_table_format(name).write_file)


def _encode_table(name: str, rows: Iterator[str]) -> Iterator[bytes]:
    table = get_table_format(name)
    rest = (table.separator + text for text in rows)
    return map(_encode_text, itertools.chain([table.header, next(rows, "")], rest, [table.footer]))


def _get_rotated_name(name: str, start_time: datetime) -> str:
    return f"_{clock.format_filename_timestamp(start_time)}".join(os.path.splitext(name))


def _parse_image_name(line: str) -> str:
    return "".join(next(csv.reader([line]))[:1])


def _encode_text(text: str) -> bytes:
    return text.encode(errors="backslashreplace")
