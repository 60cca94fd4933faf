"""The only component that writes, replaces and removes the files of a run directory.

A file is replaced or removed only if the manifest shows that lookonce wrote it, it is unchanged, and it is not the
last copy of an input. Any other conflicting file moves to the run's backup directory.
"""

import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from ..core import clock
from ..core.errors import OutputError, describe_error
from .atomic_files import (
    PARTIAL_PREFIX,
    PARTIAL_SUFFIX,
    make_partial_name,
    remove_stale_partials,
    replace_file,
    try_remove_file,
)
from .manifest import (
    MANIFEST_FILENAME,
    FileManifest,
    Fingerprint,
    ManifestChange,
    ManifestEntry,
    Provenance,
    fingerprint_bytes,
    fingerprint_file,
    starts_with_content,
)

BACKUP_PREFIX = "backup_"
CREATE_FLAGS = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | getattr(os, "O_BINARY", 0)
RUN_PROVENANCE = Provenance()


class NewFile(NamedTuple):
    path: str  # relative to the run directory
    data: bytes | memoryview
    provenance: Provenance = RUN_PROVENANCE
    is_deferred: bool = False  # whether it stays under a hidden name until `publish_files`


class _Rename(NamedTuple):
    temporary: str
    path: str
    fingerprint: Fingerprint | None
    provenance: Provenance


class FileStore:
    """Paths are relative, with forward slashes. Thread-safe, and picklable for worker processes.

    A file takes its name only once it is complete. Methods raise OutputError if the file system refuses.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._root = os.path.join(os.path.realpath(path), "")
        self.run_id = os.urandom(6).hex()
        self.protected_paths: set[str] = set()  # inputs, which no result may replace
        self.manifest = FileManifest(self._root, self.run_id)
        self.backup_directory = BACKUP_PREFIX + clock.format_filename_timestamp(clock.get_local_time())
        self.written_bytes = 0  # by this process; approximate, since threads update it without a lock
        # Of the files that describe the whole run, so that rewriting one does not load the manifest
        self._run_files: dict[str, Fingerprint | None] = {}

    def get_absolute_path(self, relative_path: str) -> str:
        return self._root + relative_path

    @contextmanager
    def wrap_write_errors(self, relative_path: str, library_error: type[Exception] = OSError) -> Iterator[None]:
        try:
            yield
        except (OSError, library_error) as error:
            raise self._describe_error(relative_path, error) from error

    def create_parent_directory(self, relative_path: str) -> str:
        self._validate_unprotected(relative_path)
        parent = os.path.dirname(self.get_absolute_path(relative_path))
        # The user of a long run may move events/ or labels/ away.
        if "/" in relative_path and not os.path.isdir(parent):
            os.makedirs(parent, exist_ok=True)
        return parent

    def make_partial_path(self, relative_path: str) -> str:
        """Return a unique temporary path in the directory of `relative_path`, which is created if necessary."""
        return os.path.join(self.create_parent_directory(relative_path), make_partial_name(self.run_id, os.urandom(16)))

    def get_destination_path(self, relative_path: str, is_deferred: bool) -> str:
        """Return the absolute path of a complete file. A deferred file has a hidden name in the same directory."""
        path = self.get_absolute_path(relative_path)
        if not is_deferred:
            return path
        return os.path.join(os.path.dirname(path), make_partial_name(self.run_id, os.fsencode(relative_path)))

    def write_files(self, files: Sequence[NewFile]) -> None:
        """Write any number of files with one append to the manifest."""
        if not files:
            return
        prefix, renames, path = f"{PARTIAL_PREFIX}{self.run_id}-{os.urandom(8).hex()}", list[_Rename](), ""
        try:
            for index, (path, data, provenance, is_deferred) in enumerate(files):
                self._validate_unprotected(path)
                if is_deferred:
                    temporary = self.get_destination_path(path, is_deferred)
                else:
                    temporary = f"{self._root}{path[: path.rfind('/') + 1]}{prefix}{index}{PARTIAL_SUFFIX}"
                    renames.append(_Rename(temporary, path, fingerprint_bytes(data), provenance))
                self._create_file(temporary, path, data)
            self._commit_renames(renames)
        except BaseException as error:
            for rename in renames:
                try_remove_file(rename.temporary)
            if isinstance(error, OSError):
                raise self._describe_error(path, error) from error
            raise

    def write_atomic(
        self,
        relative_path: str,
        chunks: Iterable[bytes | memoryview],
        is_deferred: bool = False,
        provenance: Provenance = RUN_PROVENANCE,
    ) -> None:
        """Write one file that need not fit in memory."""
        with self._write_temporary(relative_path, chunks) as temporary:
            self.commit_file(temporary, relative_path, is_deferred, provenance)

    def write_untracked(self, relative_path: str, chunks: Iterable[bytes | memoryview]) -> None:
        """Replace a file unconditionally, and do not log it. For internal state, and for verified tables."""
        with self._write_temporary(relative_path, chunks) as temporary:
            replace_file(temporary, self.get_absolute_path(relative_path))

    def commit_file(self, temporary: str, relative_path: str, is_deferred: bool, provenance: Provenance) -> None:
        """Move a complete file from the absolute path `temporary` to its `get_destination_path`."""
        if is_deferred:
            with self.wrap_write_errors(relative_path):
                replace_file(temporary, self.get_destination_path(relative_path, is_deferred))
        else:
            self._commit_renames(
                [_Rename(temporary, relative_path, fingerprint_file(temporary, relative_path), provenance)]
            )

    def publish_files(self, paths: Iterable[str], provenance: Provenance) -> None:
        """Rename deferred files to their final `paths`."""
        staged = ((self.get_destination_path(path, is_deferred=True), path) for path in paths)
        self._commit_renames([_Rename(x, path, fingerprint_file(x, path), provenance) for x, path in staged])

    def discard_deferred(self, relative_path: str) -> None:
        try_remove_file(self.get_destination_path(relative_path, is_deferred=True))

    def reserve_file(self, relative_path: str, provenance: Provenance) -> None:
        """Clear the path for a file that grows under its final name. Call `track_file` when it is complete."""
        self.create_parent_directory(relative_path)
        self.remove_file(relative_path)
        self._log_changes([(relative_path, None, *provenance)])

    def track_file(self, relative_path: str, provenance: Provenance = RUN_PROVENANCE) -> None:
        """Log the current content of `relative_path`, if it exists, as written by lookonce."""
        if fingerprint := fingerprint_file(self.get_absolute_path(relative_path)):
            self._log_changes([(relative_path, fingerprint, *provenance)])

    def release_files(self, paths: Sequence[str]) -> None:
        """Log that lookonce no longer owns these paths."""
        for path in paths:
            self._run_files.pop(path, None)
        self._log_changes([(path,) for path in paths])

    def append_bytes(self, relative_path: str, data: bytes, header: bytes = b"") -> None:
        """Append all of `data`, or nothing on an error. `header` is written first if the file is empty."""
        with (
            self.wrap_write_errors(relative_path),
            open(self.get_absolute_path(relative_path), "ab", buffering=0) as file,
        ):
            size = file.tell()
            data = data if size else header + data
            self.written_bytes += len(data)
            try:
                while data:
                    data = data[file.write(data) :]
            except OSError:
                file.truncate(size)
                raise

    def find_entry(self, relative_path: str) -> ManifestEntry | None:
        """Return the manifest entry that matches the file's content, or None if it is missing, edited or foreign."""
        entries = self.manifest.get_entries(relative_path)
        actual = fingerprint_file(self.get_absolute_path(relative_path)) if entries else None
        return next((x for x in entries if x.fingerprint in (actual, None)), None) if actual else None

    def is_modified(self, relative_path: str) -> bool:
        """Return whether the file exists with content that lookonce is not known to have written."""
        return os.path.lexists(self.get_absolute_path(relative_path)) and self.find_entry(relative_path) is None

    def remove_file(self, relative_path: str) -> None:
        """Remove a result. If that would lose data, it moves to the backup directory."""
        if self._is_removable(relative_path):
            with self.wrap_write_errors(relative_path):
                if self._is_disposable(relative_path):
                    self.remove_untracked(relative_path)
                else:
                    self.back_up_file(relative_path)
            self.release_files([relative_path])

    def remove_untracked(self, relative_path: str) -> None:
        """Remove a file unconditionally. For internal state, and for files that the caller has verified."""
        if self._is_removable(relative_path):
            with self.wrap_write_errors(relative_path), suppress(FileNotFoundError):
                os.unlink(self.get_absolute_path(relative_path))

    def back_up_file(self, relative_path: str) -> None:
        """Move a file to the same relative path under `backup_directory`, numbered if that is taken."""
        self._validate_unprotected(relative_path)
        stem, suffix = os.path.splitext(self.get_absolute_path(f"{self.backup_directory}/{relative_path}"))
        target, number = stem + suffix, 1
        with self.wrap_write_errors(relative_path), suppress(FileNotFoundError):
            while os.path.lexists(target):
                number += 1
                target = f"{stem}~{number}{suffix}"
            os.makedirs(os.path.dirname(target), exist_ok=True)
            self.append_bytes(f".{self.backup_directory}.lookonce", b"")  # excludes it from searches for inputs
            shutil.move(self.get_absolute_path(relative_path), target)

    def list_backups(self) -> list[str]:
        """Return the files that this run and its workers have moved to `backup_directory`, relative to that."""
        root = Path(self.get_absolute_path(self.backup_directory))
        return sorted(path.relative_to(root).as_posix() for path in root.rglob("*") if not path.is_dir())

    def rename_with_tag(self, relative_path: str, tag: str) -> str:
        """Rename a conflicting file to STEM~TAG.SUFFIX, and return the new relative path."""
        new_path = f"~{tag}".join(os.path.splitext(relative_path))
        self.rename_file(relative_path, new_path)
        return new_path

    def rename_file(self, relative_path: str, new_relative_path: str) -> None:
        self._validate_unprotected(relative_path)
        self._preserve_existing(
            new_relative_path,
            fingerprint_file(self.get_absolute_path(relative_path)) if self._exists(new_relative_path) else None,
        )
        with self.wrap_write_errors(relative_path):
            replace_file(self.get_absolute_path(relative_path), self.get_absolute_path(new_relative_path))

    def remove_partial_files(self) -> None:
        remove_stale_partials(Path(self._root), self.run_id)

    def _commit_renames(self, renames: Sequence[_Rename]) -> None:
        changes: list[ManifestChange] = [(x.path, x.fingerprint, *x.provenance) for x in renames]
        replacing = []
        for rename, change in zip(renames, changes, strict=True):
            if self._exists(rename.path):
                self._preserve_existing(rename.path, rename.fingerprint)
                replacing.append(change)
        self._log_changes(changes)
        for temporary, path, fingerprint, provenance in renames:
            try:
                replace_file(temporary, self._root + path)
            except OSError as error:
                raise self._describe_error(path, error) from error
            if provenance == RUN_PROVENANCE:
                self._run_files[path] = fingerprint
            self.written_bytes += fingerprint[0] if fingerprint else 0
        self._log_changes(replacing)  # a second entry displaces the old content's, so that a revert counts as an edit

    def _preserve_existing(self, relative_path: str, replacement: Fingerprint | None) -> None:
        path = self.get_absolute_path(relative_path)
        if (
            self._exists(relative_path)
            and not os.path.isdir(path)
            and not self._is_disposable(relative_path, replacement)
        ):
            self.back_up_file(relative_path)

    def _is_disposable(self, relative_path: str, replacement: Fingerprint | None = None) -> bool:
        actual = fingerprint_file(self.get_absolute_path(relative_path))
        if actual is None:
            return False
        if actual[0] == 0 or actual in (replacement, self._run_files.get(relative_path)):
            return True
        for _, fingerprint, (source, _, original) in self.manifest.get_entries(relative_path):
            if fingerprint in (actual, None):
                return original is None or starts_with_content(source, original)
        return False

    def _is_removable(self, relative_path: str) -> bool:
        path = self.get_absolute_path(relative_path)
        if relative_path in self.protected_paths or not self._exists(relative_path) or os.path.isdir(path):
            return False
        # Names come from a journal, which may have been copied from anywhere.
        return (os.path.realpath(os.path.dirname(path)) + os.sep).startswith(self._root)

    def _exists(self, relative_path: str) -> bool:
        return os.path.lexists(self._root + relative_path)

    def _validate_unprotected(self, relative_path: str) -> None:
        if relative_path in self.protected_paths:
            raise OutputError(f"{self.path / relative_path} is one of the inputs, and a result would overwrite it")

    def _log_changes(self, changes: Sequence[ManifestChange]) -> None:
        try:
            self.manifest.append(changes)
        except OSError as error:
            raise self._describe_error(MANIFEST_FILENAME, error) from error

    def _create_file(self, temporary: str, relative_path: str, data: bytes | memoryview) -> None:
        try:
            descriptor = os.open(temporary, CREATE_FLAGS, 0o666)
        except FileNotFoundError:
            self.create_parent_directory(relative_path)
            descriptor = os.open(temporary, CREATE_FLAGS, 0o666)
        try:
            remaining = memoryview(data).cast("B")
            while remaining:
                remaining = remaining[os.write(descriptor, remaining) :]
        finally:
            os.close(descriptor)

    @contextmanager
    def _write_temporary(self, relative_path: str, chunks: Iterable[bytes | memoryview]) -> Iterator[str]:
        with self.wrap_write_errors(relative_path):
            temporary = self.make_partial_path(relative_path)
            try:
                with open(temporary, "wb") as file:
                    file.writelines(chunks)
                yield temporary
            except BaseException:
                try_remove_file(temporary)
                raise

    def _describe_error(self, relative_path: str, error: Exception) -> OutputError:
        return OutputError(f"cannot write {self.path / relative_path}: {describe_error(error)}")
