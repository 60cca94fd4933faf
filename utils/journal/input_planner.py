"""Deciding which inputs of a run are pending, and assigning their output paths."""

import itertools
import os
from collections.abc import Iterator, Sequence

from ..config.options import Options
from ..sinks.base import REPORT_PAGE
from ..sinks.totals import CROSSINGS_TABLE, TRACKS_TABLE, Totals
from ..sources.frame import InputItem, MediaType
from ..storage.atomic_files import is_run_active
from ..storage.output_paths import DuplicateNameIndex, OutputPathAllocator, get_output_paths
from ..storage.run_directory import RunDirectory, list_managed_directories
from .journal_file import JOURNAL_FILENAME, JournalFile
from .resume import (
    RunManifest,
    find_pending_inputs,
)

CLAIMS_PER_LINE = 1000


class InputPlanner:
    def __init__(
        self,
        run_directory: RunDirectory,
        file: JournalFile,
        output_types: list[str],
        run_manifest: RunManifest,
        options: Options,
    ) -> None:
        self._run_directory, self._file, self._journal_index = run_directory, file, file.index
        self._output_types, self._run_manifest, self._options = output_types, run_manifest, options
        self._compatible_run_ids: set[str] = set()  # runs whose results can be reused
        self._admitted_sources: set[str] = set()  # kept only for the report
        self.reset_paths()

    def reset_paths(self) -> None:
        """Forget the assigned output paths, after a rotation has compacted the journal."""
        self._path_allocator = OutputPathAllocator(
            self._run_directory.protected_paths,
            ignores_case=os.path.exists(self._run_directory.get_absolute_path(JOURNAL_FILENAME.upper())),
            has_crops="crops" in self._output_types,
            is_incremental=self._options.has_dynamic_inputs,
            reserved_directories=list_managed_directories(self._run_directory),
        )
        self._duplicate_names = DuplicateNameIndex()

    def enable_reuse(self) -> None:
        """Treat the inputs that runs with the same options have completed as done."""
        self._compatible_run_ids = {
            run_id
            for run_id, header in self._journal_index.run_headers.items()
            if not self._run_manifest.list_differences(header)
            # Up to 0.3.0, which had no `fps` option, tracking counted no objects.
            and (TRACKS_TABLE not in self._output_types or "fps" in header["settings"])
            # Up to 0.4.0, `count_line` wrote no such table. A watch must still process each file only once.
            and (
                CROSSINGS_TABLE not in self._output_types or "ground_plane" in header["settings"] or self._options.watch
            )
        }

    def protect_inputs(self, inputs: Sequence[InputItem]) -> None:
        """Stop outputs from replacing those of `inputs` that are inside the run directory."""
        contained_paths = self._run_directory.find_contained_paths(
            item.label for item in inputs if item.address is None
        )
        self._run_directory.protected_paths.update(contained_paths)
        self._path_allocator.reserve_paths(contained_paths)

    def find_pending(self, inputs: Sequence[InputItem]) -> tuple[Sequence[InputItem], Totals]:
        """Return the inputs to process, and the totals of the others."""
        if not self._compatible_run_ids:
            return inputs, Totals()
        return find_pending_inputs(
            inputs, self._run_directory, self._journal_index, self._compatible_run_ids, self._options
        )

    def assign_paths(self, inputs: Sequence[InputItem], pending: Sequence[InputItem]) -> None:
        """Set the output paths of `inputs`, and claim those of `pending`. The caller must hold the journal's lock."""
        journal_index, run_directory, options = self._journal_index, self._run_directory, self._options
        previous = journal_index.assigned_paths
        if REPORT_PAGE in self._output_types and not options.watch:
            self._admitted_sources.update(item.label for item in inputs)
        # Live output names end in a timestamp, so they can collide only with those of a concurrent run.
        if inputs and inputs[0].media_type == "stream":
            stream_keys = (key for key, (media_type, _) in previous.items() if media_type == "stream")
            previous = {
                key: previous[key] for key in stream_keys if is_run_active(run_directory.path, key.rpartition(" ")[2])
            }
        self._path_allocator.assign_paths(inputs, previous)
        if options.save_sorted:
            self._duplicate_names.mark_inputs(inputs, previous)
        # Record the paths, so that a concurrent run does not assign the same ones.
        unnamed = (item for item in pending if item.label not in journal_index.assigned_paths)
        claims = (
            (self._get_source_key(item.label, item.media_type), item.media_type, get_output_paths(item)[:3])
            for item in unnamed
        )
        for chunk in itertools.batched(claims, CLAIMS_PER_LINE) if self._file.is_shared else ():
            self._file.append_records({"claims": chunk})

    def find_earlier_rows(self) -> Iterator[Iterator[str]]:
        """Yield the report rows of each source that had other options, or is not an input of this run."""
        journal_index = self._journal_index
        matching_runs = {
            run for run, header in journal_index.run_headers.items() if not self._run_manifest.list_differences(header)
        }
        return (
            journal_index.iter_rows(source, REPORT_PAGE)
            for source in journal_index.attempts
            if (attempt := journal_index.get_current_attempt(source, REPORT_PAGE))
            and attempt.run_id != self._run_directory.run_id
            and not (attempt.run_id in matching_runs and (self._options.watch or source in self._admitted_sources))
        )

    def _get_source_key(self, source: str, media_type: MediaType) -> str:
        """Return the journal key of `source`. A stream gets a new key in each run, so it replaces no results."""
        return f"{source} {self._run_directory.run_id}" if media_type == "stream" else source
