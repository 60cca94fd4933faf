"""Rebuilding and rotating the tables and the journal of a long run."""

import os
import time
from collections.abc import Collection, Iterator
from datetime import datetime
from typing import Any

from ..core import clock
from ..storage.run_directory import RunDirectory
from .history import JournalIndex
from .journal_file import JournalFile
from .table_files import TableWriter

# Scheduling table rewrites and rotations.

MAX_TABLE_FRACTION = 0.05  # of `--max-disk`; the journal holds the same rows again


class TableRotation:
    def __init__(self, tables: TableWriter, file: JournalFile, interval_seconds: float, max_disk: int | None) -> None:
        self._tables, self._file, self._journal_index, self._interval_seconds = (
            tables,
            file,
            file.index,
            interval_seconds,
        )
        self.is_stale = False  # whether the tables need a rewrite, not only appends
        self.source_order: list[str] = []  # this run's sources, if `is_stale`
        self._next_rotation_time = self._next_refresh_time = 0.0  # by time.monotonic
        self._refreshed_size = 0
        self._max_disk = max_disk
        # Since the last rotation. Earlier runs count, so that a frequently restarted run also rotates.
        self.row_bytes = tables.live_journal.measure_size() if max_disk else 0

    def is_oversized(self) -> bool:
        """Return whether the tables must rotate early, since `--max-disk` cannot remove the current ones."""
        return self._max_disk is not None and self.row_bytes >= self._max_disk * MAX_TABLE_FRACTION

    def refresh_tables(self) -> None:
        """Rewrite the tables that appends cannot keep current. The caller must hold the journal's lock."""
        is_append_only = not self.is_stale and self._file.is_sole_writer()
        if stale := [
            name for name in self._tables.table_names if not (is_append_only and name in self._tables.appendable_tables)
        ]:
            self._journal_index.read_new_records()
            self._tables.preserve_edits(stale)
            self._tables.rewrite_tables(stale, self.source_order)
            self.is_stale = False
            self._file.sync_expected_size()
        self._tables.update_dataset_split()

    def refresh_if_due(self) -> None:
        """Refresh the tables of an unbounded run, using at most 5% of the elapsed time."""
        start = time.monotonic()
        if start >= self._next_refresh_time and self._refreshed_size != self._file.expected_size:
            with self._file.acquire_lock():
                self.refresh_tables()
            self._refreshed_size = self._file.expected_size
            self._next_refresh_time = start + 20 * (time.monotonic() - start)

    def rotate_if_due(self) -> None:
        """Rotate the live tables. The interval counts from the oldest row, so restarts do not reset it."""
        if time.monotonic() < self._next_rotation_time and not self.is_oversized():
            return
        with self._file.acquire_lock():
            segments, interval = self._tables.live_journal.list_rotatable_segments(), self._interval_seconds
            remaining_seconds = (
                interval - (clock.get_local_time() - segments[0].start_time).total_seconds() if segments else interval
            )
            if not 0 < remaining_seconds <= interval or self.is_oversized():  # or the clock has been set back
                self.row_bytes = 0
                self._journal_index.read_new_records()
                has_only_live_rows = self._file.is_sole_writer() and not (
                    self._journal_index.attempts or self._journal_index.imported_rows
                )
                self._tables.rotate_tables(segments, has_only_live_rows)
                self._file.sync_expected_size()
                remaining_seconds = interval
        self._next_rotation_time = time.monotonic() + remaining_seconds


# Rotation for `--watch`. Rows leave the journal, which keeps only what prevents a file from being processed twice.
#
# A watch's header has `started`: the timestamp from which its rows in the journal count.

UNROTATED_TABLES = ("candidates.jsonl", "dataset/annotations.json")  # a replay and a trainer read one file


def get_watch_start_time(journal_index: JournalIndex) -> datetime:
    return min(
        datetime.fromisoformat(header["started"])
        for header in journal_index.run_headers.values()
        if "started" in header
    )


def rotate_watch_journal(run_directory: RunDirectory, tables: TableWriter, file: JournalFile) -> None:
    """Archive the rows of finished sources and compact the journal. No other run may be using the directory.

    A retry after a crash gives the same filenames.
    """
    journal_index = file.index
    watch_run_ids = {run for run, header in journal_index.run_headers.items() if "started" in header}
    watched = [
        source
        for source, attempts in journal_index.attempts.items()
        if all(x.run_id in watch_run_ids for x in attempts)
    ]
    missing = {source for source in watched if not os.path.exists(source)}
    # A source that failed or was stopped is reprocessed at the next start, which replaces its rows.
    finished = [source for source in watched if source in missing or journal_index.attempts[source][-1].file_signature]
    dropped = {source for source in missing if not _has_output_files(source, run_directory, journal_index)}
    names = [name for name in tables.table_names if name not in UNROTATED_TABLES]
    tables.preserve_edits(names)
    tables.archive_rows(finished, names, get_watch_start_time(journal_index))
    file.rewrite_records(_iter_compacted_records(journal_index, set(finished), dropped, names))
    tables.rewrite_tables(names, ())


def _has_output_files(source: str, run_directory: RunDirectory, journal_index: JournalIndex) -> bool:
    """Return whether `source` still has outputs, whose paths must then stay claimed."""
    output_types = {
        output_type
        for attempt in journal_index.attempts[source]
        for output_type in journal_index.run_headers[attempt.run_id]["kinds"]
    }
    has_rows = not output_types.isdisjoint(UNROTATED_TABLES)
    return has_rows or any(
        os.path.exists(run_directory.get_absolute_path(x))
        for output_type in output_types
        for x in journal_index.get_output_files(source, output_type)
    )


def _iter_compacted_records(
    journal_index: JournalIndex,
    rotated_sources: Collection[str],
    dropped_sources: Collection[str],
    tables: Collection[str],
) -> Iterator[dict[str, Any]]:
    for header in journal_index.run_headers.values():
        yield header | {"started": clock.format_timestamp(clock.get_local_time())} if "started" in header else header
    for source, attempts in journal_index.attempts.items():
        for attempt in attempts if source not in dropped_sources else ():
            for record in journal_index.iter_records(attempt):
                rows = record.pop("rows", {})
                if rows := {
                    name: text for name, text in rows.items() if not (source in rotated_sources and name in tables)
                }:
                    record["rows"] = rows
                if record.keys() != {"run", "source"}:
                    yield record | {"source": source}  # its key may have changed since
    for run in journal_index.run_headers:
        if run not in journal_index.unfinished_run_ids:
            yield {"run": run, "status": "finished" if run in journal_index.completed_run_ids else "stopped"}
