"""Indexing a run directory's journal: what earlier runs did with each source.

Lines are indexed by offset and reread on demand, so memory is proportional to the number of sources, not results.
"""

import json
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple

from ..core.errors import UsageError
from ..sinks.tables import JSON_TABLE
from ..sinks.totals import TOTALS_SCHEMA, Totals
from ..sources.frame import OutputPaths

JOURNAL_FORMAT_VERSION = 1


class AttemptProgress(NamedTuple):
    """An attempt's progress, compared as a tuple. Its results replace those of an attempt with no greater progress."""

    is_complete: bool = False  # read to the end without an error
    frame_count: int = 0  # of an attempt that was stopped, or whose input was corrupt


COMPLETE_PROGRESS = AttemptProgress(is_complete=True)


@dataclass(slots=True)
class Attempt:
    """One run's work on one source."""

    run_id: str
    line_offsets: list[int] = field(default_factory=list)  # of its lines in the journal
    progress: AttemptProgress = AttemptProgress()
    is_finished: bool = False
    file_signature: list[int] | None = None  # set only if the attempt is complete
    deferred_outputs: Collection[str] = ()  # the output types whose earlier results remain current


def validate_format_version(header: dict[str, Any], expected_version: int, path: str) -> None:
    if header["format"] != expected_version:
        raise UsageError(
            f"{path}: a later lookonce wrote this journal (expected format {expected_version}, "
            f"got {header['format']}); upgrade, or use another --name"
        )


class JournalIndex:
    def __init__(self, file: IO[bytes]) -> None:
        self.reset(file)

    def reset(self, file: IO[bytes]) -> None:
        self._file = file
        self.read_offset = 0  # of the lines read so far
        self.run_headers: dict[str, dict[str, Any]] = {}
        self.imported_rows = ""  # the rows of a predictions.csv that predates the journal
        self.unfinished_run_ids: set[str] = set()
        self.completed_run_ids: set[str] = set()  # those that recorded a result for every input
        self.assigned_paths: dict[str, tuple[str, OutputPaths]] = {}
        self.attempts: dict[str, list[Attempt]] = {}
        self._open_attempts: dict[tuple[str, str], Attempt] = {}  # by run and source

    def read_new_records(self) -> None:
        """Index the complete lines after `read_offset`. Raises UsageError for an unsupported format version."""
        self._file.seek(self.read_offset)
        for line in self._file:
            if not line.endswith(b"\n"):
                break
            try:
                self._index_record(json.loads(line))
            except UsageError:
                raise
            except (ValueError, KeyError, TypeError):
                pass  # truncated by a crash; the input is processed again
            self.read_offset += len(line)

    def _index_record(self, record: dict[str, Any]) -> None:
        """Index one record: a run header, claimed output paths, a renamed source, the end of a run, or a result."""
        run_id = record["run"]
        if "format" in record:
            validate_format_version(record, JOURNAL_FORMAT_VERSION, self._file.name)
            self.run_headers[run_id] = record
            self.imported_rows = record.get("adopted", self.imported_rows)
            self.unfinished_run_ids.add(run_id)
        elif "claims" in record:
            self.assigned_paths |= {
                source: (media_type, OutputPaths(*output_paths))
                for source, media_type, output_paths in record["claims"]
            }
        elif "rename" in record:
            old_key, new_key = record["rename"]
            self.assigned_paths[new_key], self.attempts[new_key] = (
                self.assigned_paths.pop(old_key),
                self.attempts.pop(old_key),
            )
        elif "source" not in record:
            self.unfinished_run_ids.discard(run_id)
            if record.get("status", "finished") == "finished":
                self.completed_run_ids.add(run_id)
        else:
            source, run_id = record["source"], self.run_headers[run_id]["run"]  # one string for all of a run's attempts
            if "naming" in record:
                self.assigned_paths[source] = record["kind"], OutputPaths(*record["naming"])
            attempts = self.attempts.setdefault(source, [])
            attempt = self._open_attempts.pop((run_id, source), None)
            if attempt is None:
                if not attempts or attempts[-1].run_id != run_id or attempts[-1].is_finished:
                    attempts.append(Attempt(run_id))
                attempt = attempts[-1]
            attempt.line_offsets.append(self.read_offset)
            attempt.is_finished, attempt.file_signature = "tally" in record, record.get("stamp")
            attempt.deferred_outputs = record.get("withheld", attempt.deferred_outputs) or ()
            if not attempt.is_finished:
                self._open_attempts[run_id, source] = attempt
                attempt.progress = AttemptProgress(frame_count=record.get("frames", len(attempt.line_offsets)))
            elif "failed" in record["tally"]:
                attempt.progress = AttemptProgress(frame_count=record["tally"].get("frames", 0))
            else:
                attempt.progress = COMPLETE_PROGRESS

    def iter_records(self, attempt: Attempt) -> Iterator[dict[str, Any]]:
        for offset in attempt.line_offsets:
            self._file.seek(offset)
            yield json.loads(self._file.readline())

    def iter_attempts(self, source: str, output_type: str) -> Iterator[Attempt]:
        """Yield the attempts at `source` that wrote `output_type`, newest first."""
        for attempt in reversed(self.attempts.get(source, ())):
            if output_type in self.run_headers[attempt.run_id]["kinds"] and output_type not in attempt.deferred_outputs:
                yield attempt

    def get_current_attempt(self, source: str, output_type: str) -> Attempt | None:
        """Return the attempt whose `output_type` results are on disk, or None."""
        return next(self.iter_attempts(source, output_type), None)

    def get_output_files(self, source: str, output_type: str) -> set[str]:
        """Return the relative paths that may be on disk: those of the last finished attempt and of later ones."""
        paths: set[str] = set()
        for attempt in self.iter_attempts(source, output_type):
            paths.update(
                name for record in self.iter_records(attempt) for name in record.get("files", {}).get(output_type, ())
            )
            if attempt.is_finished:
                break
        return paths

    def iter_rows(self, source: str, table: str) -> Iterator[str]:
        if attempt := self.get_current_attempt(source, table):
            yield from filter(None, (record.get("rows", {}).get(table) for record in self.iter_records(attempt)))

    def list_files(self, output_types: Collection[str] | None = None) -> Iterator[tuple[str, str]]:
        """Yield the source and path of every current file of these `output_types`; by default, of all."""
        if output_types is None:
            output_types = {output_type for header in self.run_headers.values() for output_type in header["kinds"]}
        for source in self.attempts:
            for output_type in output_types:
                yield from ((source, path) for path in self.get_output_files(source, output_type))

    def list_recent_rows(self, source: str, table: str) -> Iterator[tuple[str, bool]]:
        """Yield each row that the table on disk may have, and whether its run has ended and so has written it."""
        for attempt in self.iter_attempts(source, table):
            has_ended = attempt.run_id not in self.unfinished_run_ids
            for record in self.iter_records(attempt):
                if row := record.get("rows", {}).get(table):
                    yield row, has_ended
            if has_ended:
                break

    def get_finished_result(
        self, source: str, file_signature: list[int], run_ids: Collection[str]
    ) -> tuple[Totals | None, list[str]]:
        """Return the totals and files of `source` if one of `run_ids` completed it with the same `file_signature`.

        Otherwise return (None, []).
        """
        attempt = self._find_last_attempt(source)
        if attempt is None or attempt.file_signature != file_signature or attempt.run_id not in run_ids:
            return None, []
        files = []
        for record in self.iter_records(attempt):
            files += [name for names in record.get("files", {}).values() for name in names]
        return TOTALS_SCHEMA.deserialize(record["tally"]), files

    def read_json_lines(self, source: str) -> Iterator[str]:
        """Yield the JSON lines of the last attempt at `source`, if it ran with `--json` or `--save-json`."""
        if attempt := self._find_last_attempt(source):
            yield from filter(
                None,
                (record.get("json") or record.get("rows", {}).get(JSON_TABLE) for record in self.iter_records(attempt)),
            )

    def _find_last_attempt(self, source: str) -> Attempt | None:
        return next(
            (attempt for attempt in reversed(self.attempts.get(source, ())) if not self._is_fully_discarded(attempt)),
            None,
        )

    def _is_fully_discarded(self, attempt: Attempt) -> bool:
        return bool(attempt.deferred_outputs) and len(attempt.deferred_outputs) == len(
            self.run_headers[attempt.run_id]["kinds"]
        )
