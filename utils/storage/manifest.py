"""The manifest: an append-only log of the files that lookonce wrote in a run directory.

Each line is a JSON object with `format`, `run_id` and `files`. An item of `files` is
`[path, fingerprint, source, group, original]`, or `[path]` once lookonce no longer owns that path.
A file is logged before it takes its name, so no kill leaves a result that the manifest lacks.
"""

import json
import os
import stat
import sys
import threading
import weakref
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from functools import lru_cache
from typing import Any, NamedTuple

from ..core.errors import UsageError
from ..core.text import encode_compact_json
from .atomic_files import lock_file, make_partial_name, replace_file

# Content fingerprints. They detect edits and replaced inputs, not tampering, so CRC-32 is sufficient.

Fingerprint = tuple[int, int]  # size in bytes, and CRC-32
UNKNOWN_CONTENT: Fingerprint = (-1, 0)  # matches no file
FINGERPRINT_CHUNK_BYTES = 1 << 20
# Of an MP4, only this many bytes at each end are read. They include its index, which any edit rewrites.
MP4_SAMPLE_BYTES = 8 << 20


def fingerprint_bytes(data: bytes | memoryview) -> Fingerprint:
    return memoryview(data).nbytes, zlib.crc32(data)


def fingerprint_file(path: str, name: str = "", max_bytes: int | None = None) -> Fingerprint | None:
    """Return the fingerprint of the first `max_bytes` of `path`, or None unless it is a readable regular file.

    `name` is the final name of a temporary file. Symbolic links are not followed.
    """
    try:
        status = os.lstat(path)
        if not stat.S_ISREG(status.st_mode):
            return None
        size = status.st_size if max_bytes is None else min(status.st_size, max_bytes)
        ranges, checksum = [(0, size)], 0
        if size > 2 * MP4_SAMPLE_BYTES and (name or path).lower().endswith(".mp4"):
            ranges = [(0, MP4_SAMPLE_BYTES), (size - MP4_SAMPLE_BYTES, size)]
        with open(path, "rb") as file:
            for start, end in ranges:
                file.seek(start)
                for offset in range(start, end, FINGERPRINT_CHUNK_BYTES):
                    checksum = zlib.crc32(file.read(min(FINGERPRINT_CHUNK_BYTES, end - offset)), checksum)
    except OSError:
        return None
    return size, checksum


def fingerprint_source(path: str, max_bytes: int | None = None) -> Fingerprint:
    """Return the fingerprint of an input, cached until its inode changes. A URL has UNKNOWN_CONTENT."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return UNKNOWN_CONTENT
    size = status.st_size if max_bytes is None else min(status.st_size, max_bytes)
    return _fingerprint_version(path, size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns)


def starts_with_content(path: str, expected: Fingerprint) -> bool:
    """Return whether the input at `path` still has the `expected` content. It may have grown, as an upload does."""
    return expected != UNKNOWN_CONTENT and fingerprint_source(path, expected[0]) == expected


@lru_cache(maxsize=256)
def _fingerprint_version(path: str, size: int, *version: int) -> Fingerprint:
    return fingerprint_file(os.path.realpath(path), path, size) or UNKNOWN_CONTENT


MANIFEST_FORMAT_VERSION = 1
MANIFEST_FILENAME = ".journal.manifest"
APPEND_FLAGS = os.O_WRONLY | os.O_APPEND | os.O_CREAT | getattr(os, "O_BINARY", 0)


class Provenance(NamedTuple):
    """The origin of an output file. The default is for files that describe the whole run."""

    source: str = ""  # the input, unless it is a camera
    group: str = ""  # without a `source`: shared by the files of one frame, event or rotated table
    original: Fingerprint | None = None  # of `source`, if the file is a copy of it


class ManifestEntry(NamedTuple):
    run_id: str
    fingerprint: Fingerprint | None  # None for a file that is still growing under its final name
    provenance: Provenance


ManifestChange = tuple[str] | tuple[str, Fingerprint | None, str, str, Fingerprint | None]  # an item of `files`


class FileManifest:
    """Thread-safe. It is read only on a lookup, so a run that replaces no result never parses it."""

    def __init__(self, root: str, run_id: str, is_worker: bool = False) -> None:
        """`root` ends with a separator. With `is_worker`, appends take a file lock, which NFS requires."""
        self._root, self._run_id, self._is_worker = root, run_id, is_worker
        self._lock = threading.RLock()
        self._descriptor: int | None = None
        self._entries: dict[str, tuple[ManifestEntry, ...]] = {}
        self._inode = self._offset = self._change_count = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return FileManifest, (self._root, self._run_id, True)

    def append(self, changes: Sequence[ManifestChange]) -> None:
        """Log `changes` with one write. Raises OSError."""
        if not changes:
            return
        line = _encode_line(self._run_id, changes)
        with self._lock, lock_file(self._root + MANIFEST_FILENAME) if self._is_worker else nullcontext():
            if self._descriptor is None:
                self._descriptor = os.open(self._root + MANIFEST_FILENAME, APPEND_FLAGS, 0o666)
                self._finalizer = weakref.finalize(self, os.close, self._descriptor)
            while line:
                line = line[os.write(self._descriptor, line) :]

    def get_entries(self, path: str) -> tuple[ManifestEntry, ...]:
        """Return the last two entries of `path`, newest first: a kill may have come before the newest took effect."""
        with self._lock:
            self._read_new_lines()
            return self._entries.get(path, ())

    def list_entries(self) -> dict[str, tuple[ManifestEntry, ...]]:
        """Return a snapshot of `get_entries` for every path."""
        with self._lock:
            self._read_new_lines()
            return self._entries.copy()

    def compact(self) -> None:
        """Drop superseded lines if they are the majority. No other run may be using the directory. Raises OSError."""
        with self._lock:
            self._read_new_lines()
            if self._change_count > 2 * sum(map(len, self._entries.values())):
                temporary = self._root + make_partial_name(self._run_id, MANIFEST_FILENAME.encode())
                with open(temporary, "wb") as file:
                    file.writelines(self._encode_entries())
                self.close()  # Windows cannot replace an open file
                replace_file(temporary, self._root + MANIFEST_FILENAME)
                self._inode = 0

    def close(self) -> None:
        with self._lock:
            if self._descriptor is not None:
                self._descriptor = None
                self._finalizer()

    def _encode_entries(self) -> Iterator[bytes]:
        for path, entries in self._entries.items():
            for entry in reversed(dict.fromkeys(entries)):
                yield _encode_line(entry.run_id, [(path, entry.fingerprint, *entry.provenance)])

    def _read_new_lines(self) -> None:
        with suppress(FileNotFoundError):
            status = os.stat(self._root + MANIFEST_FILENAME)
            if status.st_ino != self._inode or status.st_size < self._offset:
                self._entries, self._inode, self._offset, self._change_count = {}, status.st_ino, 0, 0
            if status.st_size > self._offset:
                with open(self._root + MANIFEST_FILENAME, "rb") as file:
                    file.seek(self._offset)
                    self._apply_lines(file)

    def _apply_lines(self, lines: Iterable[bytes]) -> None:
        for line in lines:
            if not line.endswith(b"\n"):
                break
            try:
                if len(line) > 1:
                    self._apply_record(json.loads(line))
            except UsageError:
                raise
            except (ValueError, LookupError, TypeError):
                pass  # truncated by a crash; its files have no owner, and are therefore preserved
            self._offset += len(line)

    def _apply_record(self, record: dict[str, Any]) -> None:
        if record["format"] != MANIFEST_FORMAT_VERSION:
            raise UsageError(
                f"{self._root + MANIFEST_FILENAME}: expected format {MANIFEST_FORMAT_VERSION}, got {record['format']}; "
                "upgrade lookonce, or use another --name"
            )
        run_id = sys.intern(record["run"])
        for path, *fields in record["files"]:
            self._change_count += 1
            if fields:
                fingerprint, source, group, original = fields
                provenance = Provenance(sys.intern(source), group, original and tuple(original))
                entry = ManifestEntry(run_id, fingerprint and tuple(fingerprint), provenance)
                previous = (entry for entry in self._entries.get(path, ())[:1] if entry.fingerprint is not None)
                self._entries[path] = (entry, *previous)
            else:
                self._entries.pop(path, None)


def _encode_line(run_id: str, changes: Sequence[ManifestChange]) -> bytes:
    """The leading newline terminates a line that a crash truncated."""
    files = encode_compact_json(changes)
    return f'\n{{"format":{MANIFEST_FORMAT_VERSION},"run":"{run_id}","files":{files}}}\n'.encode()
