"""Partial files and run locks. A partial file's name has the id of its run, which holds a lock until it exits."""

import hashlib
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

PARTIAL_PREFIX, PARTIAL_SUFFIX, LOCK_SUFFIX = ".lookonce-", ".part", ".lock"
# Seconds before each retry. Windows cannot rename a file while a virus scanner, a thumbnailer or a viewer has it open.
RENAME_RETRY_DELAYS_SECONDS = (0.01, 0.05, 0.2, 0.5, 1.0, 2.0) if sys.platform == "win32" else ()


def make_partial_name(run_id: str, key: bytes) -> str:
    return f"{PARTIAL_PREFIX}{run_id}-{hashlib.sha256(key).hexdigest()[:24]}{PARTIAL_SUFFIX}"


def replace_file(source: str, destination: str) -> None:
    for delay_seconds in RENAME_RETRY_DELAYS_SECONDS:
        with suppress(PermissionError):
            return os.replace(source, destination)
        time.sleep(delay_seconds)
    os.replace(source, destination)


def try_remove_file(path: str | Path) -> None:
    with suppress(OSError):
        os.unlink(path)


@contextmanager
def lock_file(path: str | Path) -> Iterator[None]:
    """Create `path` if necessary, and lock it until the context exits or the process dies."""
    with open(path, "ab") as file:
        if sys.platform != "win32":  # on Windows, an open handle acts as the lock
            import fcntl

            with suppress(OSError):  # on a file system without locks, every file counts as in use
                fcntl.flock(file, fcntl.LOCK_EX)
        yield


def is_locked(path: str | Path) -> bool:
    try:
        if sys.platform == "win32":
            os.rename(path, path)  # fails if the file is open
        else:
            import fcntl

            with open(path, "rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, FileNotFoundError)
    return False


@contextmanager
def hold_run_lock(directory: Path, run_id: str) -> Iterator[None]:
    """Hold the lock of `run_id`, which stops other runs from removing its partial files."""
    try:
        with lock_file(_get_run_lock_path(directory, run_id)):
            yield
    finally:
        try_remove_file(_get_run_lock_path(directory, run_id))


def is_run_active(directory: Path, run_id: str) -> bool:
    return is_locked(_get_run_lock_path(directory, run_id))


def list_lock_files(directory: Path) -> list[Path]:
    """Return the lock files of the runs that are in progress or were killed."""
    return list(directory.glob(f"{PARTIAL_PREFIX}*{LOCK_SUFFIX}"))


def has_concurrent_runs(directory: Path, current_run_id: str) -> bool:
    return any(
        is_locked(path) for path in list_lock_files(directory) if path != _get_run_lock_path(directory, current_run_id)
    )


def remove_stale_partials(directory: Path, current_run_id: str) -> None:
    """Remove the partial files of `current_run_id`, and the partial files and locks of terminated runs."""
    is_dead = cache(lambda run_id: not is_run_active(directory, run_id))
    for parent, _, names in os.walk(directory):
        for name in names:
            if name.startswith(PARTIAL_PREFIX) and name.endswith((PARTIAL_SUFFIX, LOCK_SUFFIX)):
                run_id = os.path.splitext(name)[0].split("-")[1]
                # The current run's lock is kept.
                is_stale = name.endswith(PARTIAL_SUFFIX) if run_id == current_run_id else is_dead(run_id)
                if is_stale:
                    try_remove_file(os.path.join(parent, name))


def _get_run_lock_path(directory: Path, run_id: str) -> Path:
    return directory / f"{PARTIAL_PREFIX}{run_id}{LOCK_SUFFIX}"
