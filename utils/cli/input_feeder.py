"""Adding inputs to a run in progress, from a watched directory or standard input."""

import glob
import itertools
import json
import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from ..concurrency.scheduler import start_daemon_thread
from ..journal.journal import Journal
from ..journal.run_json import RUN_JSON_FILENAME
from ..sinks.records import FrameRecord
from ..sinks.totals import Totals
from ..sources.frame import InputItem
from ..sources.reader import FrameReader
from .progress import JsonPrinter, ProgressReporter, StdoutWriter


class InputFeeder:
    """Synchronizes the journal and the progress reporter between the main thread (records) and a feeder (inputs)."""

    def __init__(
        self,
        reader: FrameReader,
        journal: Journal,
        progress: ProgressReporter,
        write_stdout: StdoutWriter | None,
        is_watch: bool,
    ) -> None:
        """`write_stdout` prints the lines of `--json`."""
        self._printer = JsonPrinter(write_stdout, journal.read_json_lines, reader.stop) if write_stdout else None
        self._is_watch = is_watch
        self._reader, self._journal, self._progress = reader, journal, progress
        self._condition = threading.Condition()
        self._pending_labels: set[str] = set()
        self._input_numbers = itertools.count(1)
        self._error: BaseException | None = None
        self._closed = False

    def register_inputs(
        self, inputs: Sequence[InputItem], pending: Sequence[InputItem], resumed_totals: Totals
    ) -> None:
        """Register `inputs`, of which `pending` will be processed. `resumed_totals` covers the others."""
        self._progress.add_inputs(len(inputs), len(pending), resumed_totals)
        if self._printer and not self._is_watch:
            self._printer.add_inputs(inputs, pending)

    def commit_records(self, records: Sequence[FrameRecord]) -> None:
        with self._condition:
            # A restarted watch prints only new results, so a file is not done until its line has been written.
            if self._printer and self._is_watch:
                self._printer.print_records(records)
                if not self._printer.is_open:
                    records = [record._replace(file_signature=None) for record in records]
            self._journal.append_records(records)
            self._progress.add_records(records)
            if self._printer and not self._is_watch:
                self._printer.print_records(records)
            if self._pending_labels:
                self._pending_labels.difference_update(record.source for record in records if record.is_last)
                self._condition.notify_all()

    @contextmanager
    def feed_in_background(self, input_batches: Iterable[list[InputItem]]) -> Iterator[None]:
        start_daemon_thread(self._feed_all, input_batches)
        try:
            yield
        finally:
            with self._condition:  # the thread may block on stdin indefinitely, so it is flagged and not joined
                self._closed = True
                self._condition.notify_all()
        if self._error:
            raise self._error

    def _feed_all(self, input_batches: Iterable[list[InputItem]]) -> None:
        try:
            for inputs in input_batches:
                if not self._feed_inputs(inputs):
                    break
        except BaseException as error:
            self._error = error
        self._reader.add_inputs([], is_last=True)

    def _feed_inputs(self, inputs: list[InputItem]) -> bool:
        with self._condition:
            if not self._closed:
                self._journal.assign_url_labels(inputs)
            should_rotate = bool(inputs) and not self._closed and self._journal.should_rotate(inputs)
            # A repeated input replaces its results, so wait until those are committed. Rotation moves all results.
            awaited_labels = set(self._pending_labels) if should_rotate else {item.label for item in inputs}
            self._condition.wait_for(lambda: self._closed or self._pending_labels.isdisjoint(awaited_labels))
            if self._closed:
                return False
            if should_rotate:
                self._journal.rotate()
            if not inputs:
                self._journal.refresh_tables()
                return True
            for item in inputs:
                item.number = next(self._input_numbers)
            pending, resumed_totals = self._journal.register_inputs(inputs)
            self.register_inputs(inputs, pending, resumed_totals)
            self._pending_labels.update(item.label for item in pending)
            self._reader.add_inputs(pending)
        return True


def find_previous_watch_run(requested_directory: Path, source: str, key: str = "watch") -> Path | None:
    """Find the latest of `requested_directory` and its numbered successors whose run.json has `source` and `key`."""
    candidates = []
    for directory in requested_directory.parent.glob(glob.escape(requested_directory.name) + "*"):
        with suppress(OSError, ValueError, LookupError, TypeError):
            run_info = json.loads((directory / RUN_JSON_FILENAME).read_bytes())
            is_successor = not directory.name.removeprefix(requested_directory.name).strip("0123456789")
            if is_successor and run_info[key] and run_info["options"]["source"] == source:
                candidates.append((os.path.getmtime(directory / RUN_JSON_FILENAME), directory))
    return max(candidates)[1] if candidates else None
