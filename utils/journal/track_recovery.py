"""Moving the open tracks of a killed camera run into tracks.csv."""

import csv
import io
from collections.abc import Iterable

from ..sinks.open_tracks import OPEN_TRACKS_PREFIX, OPEN_TRACKS_SUFFIX
from ..sinks.tables import format_csv_rows
from ..sinks.totals import TRACKS_TABLE
from ..sinks.track_tables import TRACK_COLUMNS
from ..storage.atomic_files import is_run_active
from ..storage.run_directory import RunDirectory
from .table_files import TableWriter

KEY_COLUMNS = ("source", "track", "first_time_of_day")


def recover_open_tracks(run_directory: RunDirectory, tables: TableWriter) -> None:
    """Append the snapshot rows of runs that have ended, unless the journal has them. Hold the journal's lock."""
    for path in sorted(run_directory.path.glob(f"{OPEN_TRACKS_PREFIX}*{OPEN_TRACKS_SUFFIX}")):
        if is_run_active(run_directory.path, path.stem.removeprefix(OPEN_TRACKS_PREFIX)):
            continue
        journal_rows = tables.live_journal.iter_rows(tables.live_journal.list_segments(), TRACKS_TABLE)
        known_keys = {_get_key(row) for text in journal_rows for row in _parse_rows(text)}
        with run_directory.wrap_write_errors(path.name):
            header, *rows = _parse_rows(path.read_bytes().decode("utf-8-sig", "replace")) or [[]]
        if tuple(header) != TRACK_COLUMNS or any(len(row) != len(header) for row in rows):
            continue  # an edited file belongs to the user
        if text := format_csv_rows(row for row in rows if _get_key(row) not in known_keys):
            tables.live_journal.append_rows([{TRACKS_TABLE: text}])
            tables.append_rows(TRACKS_TABLE, text)
        run_directory.remove_untracked(path.name)


def _parse_rows(text: str) -> list[list[str]]:
    return list(filter(None, csv.reader(io.StringIO(text, newline=""))))


def _get_key(row: Iterable[str]) -> tuple[str, ...]:
    return tuple(cell for name, cell in zip(TRACK_COLUMNS, row, strict=False) if name in KEY_COLUMNS)
