"""Coordinating a run's journal and tables.

A result's files are written first, then its journal record, then its table rows. After a crash at any point, the
journal therefore lists only complete results, and the tables can be rebuilt from it. If an input already has results,
its new files are published when the input ends, and its new rows when the run ends. Runs that share a directory
append without locking, and hold a lock to rewrite.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from typing import Any

from ..config.options import Options
from ..core import clock, log
from ..core.text import format_count
from ..sinks.base import ModelInfo, RunState
from ..sinks.records import FrameRecord
from ..sinks.totals import TRACKS_TABLE, Totals
from ..sources.frame import InputItem
from ..sources.url_labels import UrlLabels
from ..storage.atomic_files import hold_run_lock, list_lock_files
from ..storage.manifest import MANIFEST_FILENAME
from ..storage.run_directory import RunDirectory, remove_empty_subdirectories
from . import rotation
from .dataset_edits import DatasetEdits
from .history import JOURNAL_FORMAT_VERSION
from .input_planner import InputPlanner
from .journal_file import JOURNAL_FILENAME, JournalFile
from .replacement import mark_deferred_outputs, relabel_redacted_urls, remove_orphans, retire_replaced_sources
from .resume import (
    RunManifest,
    validate_dataset_classes,
    validate_no_unblurred_outputs,
    validate_resume_manifest,
)
from .rotation import TableRotation
from .run_json import RunJsonWriter
from .source_records import SourceRecorder
from .table_files import TableWriter
from .table_rows import has_legacy_tables, has_legacy_tracks
from .track_recovery import recover_open_tracks

MAX_LOGGED_PATHS = 20


class Journal:
    def __init__(
        self,
        run_directory: RunDirectory,
        output_types: list[str],
        run_manifest: RunManifest,
        options: Options,
        model: ModelInfo,
        is_shared: bool,
    ) -> None:
        """With `is_shared`, other runs may use the directory concurrently."""
        self._run_directory, self._output_types, self._run_manifest = run_directory, output_types, run_manifest
        self._options = options
        self._run_json = RunJsonWriter(run_directory, run_manifest, options)
        self._stack = ExitStack()
        self._stack.callback(run_directory.manifest.close)
        self._file = self._stack.enter_context(closing(JournalFile(run_directory, is_shared)))
        self._url_labels = UrlLabels(run_directory.path)
        self._planner = InputPlanner(run_directory, self._file, output_types, run_manifest, options)
        self._journal_index = self._file.index
        self._run_state = RunState(model, options, self._planner.find_earlier_rows)
        self._tables = TableWriter(run_directory, output_types, self._journal_index, self._run_state)
        self._rotation = TableRotation(self._tables, self._file, options.roll_over_seconds, options.max_disk)
        self._recorder = SourceRecorder(run_directory, self._file, self._tables, output_types, options.watch)

    @property
    def preserved_input_count(self) -> int:
        return self._recorder.preserved_input_count

    def begin_run(self, inputs: Sequence[InputItem], resume: bool) -> tuple[Sequence[InputItem], Totals]:
        """Write the run's header, and register `inputs` as `register_inputs` does, with the same return value.

        Raises:
            UsageError: The directory's earlier outputs are incompatible with this run, or with `resume` its options.
        """
        journal_index, run_directory = self._journal_index, self._run_directory
        with self._file.acquire_lock():
            self._reset_if_directory_empty()
            self._file.reload()  # a watch may have replaced it since it was opened
            if resume:
                validate_resume_manifest(run_directory, journal_index, self._run_manifest)
            if not self._options.replay:  # a replay keeps the labels of the saved run
                # Up to 0.4.0 a URL's label followed its position in the list, so a resumed list adopts those labels.
                adopts_labels = resume and not self._url_labels.path.exists()
                self._url_labels.assign_labels(inputs, () if adopts_labels else journal_index.assigned_paths)
            relabel_redacted_urls(inputs, self._file)
            if run_directory.is_preexisting and self._options.blur:
                validate_no_unblurred_outputs(run_directory, self._file, self._run_manifest, self._tables.gps_redactor)
            if digest := self._run_manifest.content_digests.get("dataset"):
                validate_dataset_classes(run_directory, journal_index, digest, self._output_types, inputs)
                self._tables.dataset_edits = DatasetEdits(
                    run_directory, journal_index, digest, self._run_state.model.dataset_class_names
                )
            if resume or journal_index.unfinished_run_ids or list_lock_files(run_directory.path):
                run_directory.remove_partial_files()
            remove_orphans(run_directory, journal_index)
            with run_directory.wrap_write_errors(JOURNAL_FILENAME):
                self._stack.enter_context(hold_run_lock(run_directory.path.absolute(), run_directory.run_id))
            self._tables.live_journal.list_segments()  # rejects an unsupported format before anything is written
            self._tables.back_up_unjournaled_tables()
            lacks_table = self._tables.verify_tables()
            if journal_index.run_headers:
                self._run_json.adopt_existing()
            self._run_json.write_status({"status": "running"})
            self._write_header()
            journal_index.read_new_records()
            self._file.sync_expected_size()
            if resume or self._options.watch:
                self._planner.enable_reuse()
            crashed = journal_index.unfinished_run_ids - {run_directory.run_id}
            self._rotation.is_stale = bool(resume or crashed or journal_index.imported_rows)
            pending, completed_totals = self._plan_inputs(inputs)
            # A crashed run's tables may lag or end in half a line, and an older one's have fewer columns.
            if (
                lacks_table
                or (crashed and (pending or not inputs))
                or any(has_legacy_tables(journal_index, run) for run in journal_index.run_headers)
                or any(has_legacy_tracks(journal_index, run) for run in journal_index.run_headers)
            ):
                self._tables.rewrite_tables(self._tables.appendable_tables, self._rotation.source_order)
            if TRACKS_TABLE in self._output_types:
                recover_open_tracks(run_directory, self._tables)
        return pending, completed_totals

    def assign_url_labels(self, inputs: Sequence[InputItem]) -> None:
        """Give each redacted URL the label that identifies it in this directory. Call it before `register_inputs`."""
        self._url_labels.assign_labels(inputs, self._journal_index.assigned_paths)

    def read_json_lines(self, source: str) -> Iterator[str]:
        """Yield the `--json` lines of an input that `register_inputs` reported as complete."""
        return self._journal_index.read_json_lines(source)

    def register_inputs(self, inputs: Sequence[InputItem]) -> tuple[Sequence[InputItem], Totals]:
        """Assign output paths. Return the pending inputs, and the totals of those that are already complete."""
        self._planner.protect_inputs(inputs)
        with self._file.acquire_lock():
            self._journal_index.read_new_records()
            return self._plan_inputs(inputs)

    def _plan_inputs(self, inputs: Sequence[InputItem]) -> tuple[Sequence[InputItem], Totals]:
        journal_index, run_directory, options = self._journal_index, self._run_directory, self._options
        pending, completed_totals = self._planner.find_pending(inputs)
        if retire_replaced_sources(pending, run_directory, self._file):
            self._rotation.is_stale = True
        self._run_state.is_live |= bool(inputs) and inputs[0].media_type == "stream"
        self._planner.assign_paths(inputs, pending)
        if run_directory.is_preexisting or options.has_dynamic_inputs:
            mark_deferred_outputs(
                pending, self._output_types, run_directory, journal_index, self._tables.get_imported_names()
            )
        self._rotation.is_stale |= any(item.label in journal_index.attempts for item in pending)
        if self._rotation.is_stale and not options.has_dynamic_inputs:
            self._rotation.source_order = [item.label for item in inputs]
        return pending, completed_totals

    def append_records(self, records: Sequence[FrameRecord]) -> None:
        if records[0].media_type == "stream":
            self._rotation.rotate_if_due()
            self._tables.live_journal.append_rows([frame.rows for frame in records if frame.rows])
        else:
            self._recorder.append_records(records)
        for table in self._tables.appendable_tables:
            rows = (frame.rows.get(table, "") for frame in records if table not in frame.deferred_outputs)
            self._tables.append_rows(table, "".join(rows))
        self._rotation.row_bytes += sum(len(row) for frame in records for row in frame.rows.values())

    def refresh_tables(self) -> None:
        """Rewrite the tables that are normally written at the end, for a run of unbounded duration."""
        if not self._recorder.open_sources:
            self._rotation.refresh_if_due()

    def should_rotate(self, inputs: Sequence[InputItem]) -> bool:
        """Return whether a watch's rotation is due. That requires a pending input, which proves the mount is up."""
        options, journal_index = self._options, self._journal_index
        if not options.watch:
            return False
        age = (clock.get_local_time() - rotation.get_watch_start_time(journal_index)).total_seconds()
        is_due = not 0 <= age < options.roll_over_seconds  # or the clock has been set back
        is_due = is_due or self._rotation.is_oversized()
        return is_due and bool(self._planner.find_pending(inputs)[0])

    def rotate(self) -> None:
        """Rotate a watch's tables and journal unless another run is active. No input may be in progress."""
        with self._file.acquire_lock():
            self._rotation.refresh_tables()
            self._journal_index.read_new_records()
            self._file.sync_expected_size()
            if self._file.is_sole_writer():
                rotation.rotate_watch_journal(self._run_directory, self._tables, self._file)
                self._rotation.row_bytes = 0
                self._planner.reset_paths()
                with self._run_directory.wrap_write_errors(MANIFEST_FILENAME):
                    self._run_directory.manifest.compact()

    def finish_run(self, outcome: dict[str, Any]) -> None:
        self._run_state.status = outcome["status"]
        if outcome["status"] == "failed":
            self._run_directory.remove_partial_files()
        else:
            self._recorder.finish_open_sources()
        with self._file.acquire_lock():
            if self._run_directory.is_preexisting and self._file.is_sole_writer():
                if self._tables.dataset_edits:
                    self._tables.dataset_edits.remove_unpaired_labels()
                remove_empty_subdirectories(self._run_directory)
            self._rotation.refresh_tables()
            self._tables.create_missing_tables()
            self._run_json.write_status(outcome)
            self._file.append_records({"status": outcome["status"]})  # marks the run as ended

    def write_run_status(self, outcome: dict[str, Any]) -> None:
        """Replace the outcome in run.json, after `finish_run`."""
        with self._file.acquire_lock():
            self._run_json.write_status(outcome)

    def log_preserved_files(self) -> None:
        """Log the edited dataset files that were kept, and the files that this run moved to its backup directory."""
        run_directory, edits = self._run_directory, self._tables.dataset_edits
        if paths := sorted(edits.preserved_paths if edits else ()):
            log.info(
                f"Kept {format_count(len(paths), 'dataset file')} that you may have edited: {_format_paths(paths)}"
            )
        if paths := run_directory.list_backups():
            directory = run_directory.path / run_directory.backup_directory
            log.info(
                f"Moved {format_count(len(paths), 'file')} to {directory} instead of overwriting: "
                f"{_format_paths(paths)}"
            )

    def close(self) -> None:
        self._stack.close()

    def _reset_if_directory_empty(self) -> None:
        """Truncate the journal if only hidden files remain: `rm *` is meant to reset the directory."""
        with self._run_directory.wrap_write_errors(JOURNAL_FILENAME), os.scandir(self._run_directory.path) as entries:
            if all(entry.name.startswith(".") for entry in entries):
                os.truncate(self._run_directory.get_absolute_path(JOURNAL_FILENAME), 0)
                self._tables.live_journal.remove_segments(self._tables.live_journal.list_rotatable_segments())

    def _write_header(self) -> None:
        self._file.terminate_partial_line()
        header = {"format": JOURNAL_FORMAT_VERSION, "kinds": self._output_types, **self._run_manifest.to_json()}
        if self._options.watch:
            header["started"] = clock.format_timestamp(clock.get_local_time())
        if (imported_rows := self._tables.read_importable_rows()) is not None:
            header["adopted"] = imported_rows
        self._file.append_records(header)


def _format_paths(paths: Sequence[str]) -> str:
    return ", ".join(paths[:MAX_LOGGED_PATHS]) + (", ..." if len(paths) > MAX_LOGGED_PATHS else "")
