"""Building the journal records of file inputs, and resolving their deferred outputs when they end."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..sinks.records import FrameRecord
from ..sinks.tables import JSON_TABLE
from ..sinks.totals import Totals
from ..storage.run_directory import RunDirectory
from .history import COMPLETE_PROGRESS, AttemptProgress
from .journal_file import JournalFile
from .replacement import resolve_deferred_outputs
from .table_files import TableWriter


class OpenSourceState(NamedTuple):
    totals: Totals
    deferred_files: dict[str, set[str]]  # the files written so far, by deferred output type
    file_signature: list[int] | None


class SourceRecorder:
    def __init__(
        self,
        run_directory: RunDirectory,
        file: JournalFile,
        tables: TableWriter,
        output_types: list[str],
        is_watch: bool,
    ) -> None:
        self._run_directory, self._file, self._journal_index = run_directory, file, file.index
        self._tables, self._output_types, self._is_watch = tables, output_types, is_watch
        self.open_sources: dict[str, OpenSourceState] = {}
        self.preserved_input_count = 0  # inputs whose earlier results were kept, since this run made less progress

    def append_records(self, records: Sequence[FrameRecord]) -> None:
        self._file.append_records(*filter(None, map(self._build_entry, records)))

    def finish_open_sources(self) -> None:
        """Record the progress of the sources that a stopped run has not finished."""
        for source, (totals, _, _) in list(self.open_sources.items()):
            fields = self._finalize_source(source, AttemptProgress(frame_count=totals.frame_count))
            self._file.append_records({"source": source, "frames": totals.frame_count, **fields})

    def _build_entry(self, record: FrameRecord) -> dict[str, Any] | None:
        source = record.source
        line: dict[str, Any] = {"source": source}
        if record.files:
            line["files"] = record.files
        if record.rows:
            line["rows"] = self._tables.redact_rows(record.rows)
        if record.json_line and JSON_TABLE not in record.rows and not self._is_watch:
            line["json"] = record.json_line  # `--resume` prints it again
        if source not in self.open_sources:
            line["kind"], line["naming"] = record.media_type, record.output_paths
            if record.deferred_outputs:
                line["withheld"] = sorted(record.deferred_outputs)
            if record.deferred_outputs or not record.is_last:  # a new still image needs no state
                deferred_types = filter(record.deferred_outputs.__contains__, self._output_types)
                self.open_sources[source] = OpenSourceState(
                    Totals(), {output_type: set() for output_type in deferred_types}, record.file_signature
                )
        totals = record.totals
        if state := self.open_sources.get(source):
            totals = state.totals
            totals.add(record.totals)
            for output_type, files in state.deferred_files.items():
                files.update(record.files.get(output_type, ()))
            if record.is_last:
                progress = AttemptProgress(frame_count=totals.frame_count) if totals.errors else COMPLETE_PROGRESS
                line |= self._finalize_source(source, progress)
        if record.is_last:
            line["tally"], line["stamp"] = totals.to_json(), None if totals.errors else record.file_signature
        return line if len(line) > 1 else None

    def _finalize_source(self, source: str, progress: AttemptProgress) -> dict[str, Any]:
        """Publish or discard the deferred outputs of `source`. Return the keys to add to its last record."""
        _, deferred_files, file_signature = self.open_sources.pop(source)
        if not deferred_files:
            return {}
        edits = self._tables.dataset_edits
        discarded_types = resolve_deferred_outputs(
            source, file_signature, deferred_files, progress, self._run_directory, self._journal_index, edits
        )
        has_files = any(
            deferred_files[output_type] or self._journal_index.get_output_files(source, output_type)
            for output_type in discarded_types
        )
        self.preserved_input_count += has_files or any(
            output_type in self._tables.table_names for output_type in discarded_types
        )
        return {"withheld": discarded_types}
