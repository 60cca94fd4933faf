"""The journal as a file that several runs may append to."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from ..core.text import encode_compact_json
from ..storage.atomic_files import is_run_active
from ..storage.run_directory import RunDirectory
from .history import JournalIndex

JOURNAL_FILENAME, JOURNAL_LOCK_FILENAME = ".journal.jsonl", ".journal.lock"


class JournalFile:
    def __init__(self, run_directory: RunDirectory, is_shared: bool) -> None:
        """With `is_shared`, other runs may use the directory concurrently."""
        self._run_directory, self.is_shared = run_directory, is_shared
        run_directory.append_bytes(JOURNAL_FILENAME, b"")
        self._file = open(run_directory.get_absolute_path(JOURNAL_FILENAME), "rb")  # noqa: SIM115
        self.index = JournalIndex(self._file)
        self.expected_size = 0  # in bytes, assuming that no other run appends

    def append_records(self, *records: dict[str, Any]) -> None:
        lines = _encode_records(self._run_directory.run_id, records)
        self._run_directory.append_bytes(JOURNAL_FILENAME, lines)
        self.expected_size += len(lines)

    def rewrite_records(self, records: Iterable[dict[str, Any]]) -> None:
        """Replace the journal with `records`, which may be read lazily from `index`."""

        def iter_lines() -> Iterator[bytes]:
            yield from map(_encode_record, records)
            self._file.close()  # Windows cannot replace an open file

        try:
            self._run_directory.write_untracked(JOURNAL_FILENAME, iter_lines())
        finally:
            self.reload()
        self.sync_expected_size()

    def filter_records(self, transform: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
        """Apply `transform` to every line, if it changes any. Lines that a crash has truncated are dropped."""

        def parse_lines() -> Iterator[dict[str, Any] | None]:
            self._file.seek(0)
            for line in self._file:
                try:
                    yield json.loads(line)
                except ValueError:
                    yield None

        has_changes = any(record is None or transform(record) != record for record in parse_lines())
        if has_changes and not any(
            is_run_active(self._run_directory.path, run) for run in self.index.unfinished_run_ids
        ):
            self.rewrite_records(map(transform, filter(None, parse_lines())))

    def reload(self) -> None:
        self._file.close()
        self._file = open(self._run_directory.get_absolute_path(JOURNAL_FILENAME), "rb")  # noqa: SIM115
        self.index.reset(self._file)
        self.index.read_new_records()

    def terminate_partial_line(self) -> None:
        """Append a newline if a crash truncated the last line."""
        if self._get_file_size() > self.index.read_offset:
            self._run_directory.append_bytes(JOURNAL_FILENAME, b"\n")

    def sync_expected_size(self) -> None:
        """Make `is_sole_writer` ignore the lines that `index` has already read."""
        self.expected_size = self.index.read_offset

    def is_sole_writer(self) -> bool:
        """Return whether no other run has written to the tables since this run began or last rewrote them."""
        other_run_ids = self.index.unfinished_run_ids - {self._run_directory.run_id}
        return self._get_file_size() == self.expected_size and not any(
            is_run_active(self._run_directory.path, run) for run in other_run_ids
        )

    def acquire_lock(self) -> AbstractContextManager[object]:
        if not self.is_shared:
            return nullcontext()
        from filelock import FileLock

        return FileLock(self._run_directory.get_absolute_path(JOURNAL_LOCK_FILENAME))

    def close(self) -> None:
        self._file.close()

    def _get_file_size(self) -> int:
        return self._file.seek(0, os.SEEK_END)


def _encode_records(run_id: str, records: Sequence[dict[str, Any]]) -> bytes:
    """Return a line for each of `records`, with `run_id` as its first value. The encoder is called once."""
    array = encode_compact_json([{"run": run_id, **record} for record in records])
    line_start = f'{{"run":"{run_id}"'  # cannot occur in a JSON string, whose quotes are escaped
    return (array[1:-1].replace("," + line_start, "\n" + line_start) + "\n").encode() if records else b""


def _encode_record(record: dict[str, Any]) -> bytes:
    return (encode_compact_json(record) + "\n").encode()
