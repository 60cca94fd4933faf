"""Creating the run directory, fitting file names to it, and marking its subdirectories as outputs."""

import hashlib
import itertools
import os
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

from ..core.errors import UsageError, describe_error
from ..sources.discovery import get_output_marker_path
from .store import FileStore

MAX_FILENAME_BYTES = 255


def create_run_directory(requested_path: Path, exist_ok: bool) -> tuple[Path, bool]:
    """Create `requested_path`, or else the first free numbered variant (exp2, exp3, ...), atomically.

    Returns:
        The path, and whether it already existed, which requires `exist_ok`.

    Raises:
        UsageError: The directory cannot be created.
    """
    try:
        requested_path.parent.mkdir(parents=True, exist_ok=True)
        for number in itertools.count(1):
            path = (
                requested_path
                if number == 1
                else Path(f"{requested_path if requested_path.name else requested_path.absolute()}{number}")
            )
            with suppress(FileExistsError):
                path.mkdir()
                return path, False
            if exist_ok:
                break
        if not requested_path.is_dir():
            raise UsageError(f"{requested_path}: expected a directory, got a file")
        return requested_path, True
    except OSError as error:
        raise UsageError(f"{requested_path}: cannot create the run directory ({describe_error(error)})") from error


def truncate_filename(relative_path: str) -> str:
    """Return `relative_path` with its filename shortened to `MAX_FILENAME_BYTES`. A hash suffix keeps it unique."""
    if len(relative_path) <= MAX_FILENAME_BYTES // 4:  # a character takes at most four bytes
        return relative_path
    directory, slash, name = relative_path.rpartition("/")
    encoded = os.fsencode(name)
    if len(encoded) <= MAX_FILENAME_BYTES:
        return relative_path
    start = encoded[:200].decode(errors="ignore")
    return f"{directory}{slash}{start}~{hashlib.sha256(encoded).hexdigest()[:16]}{os.path.splitext(name)[1][:8]}"


class RunDirectory(FileStore):
    """The store of one run, which also protects the inputs that are inside its directory."""

    def __init__(self, path: Path, is_preexisting: bool = False, input_paths: Iterable[str] = ()) -> None:
        super().__init__(path)
        self.is_preexisting = is_preexisting
        if is_preexisting:
            self.protected_paths = self.find_contained_paths(input_paths)

    def find_contained_paths(self, paths: Iterable[str]) -> set[str]:
        resolve_directory = cache(os.path.realpath)  # many files share a directory
        contained = set()
        for path in paths:
            directory, name = os.path.split(path)
            link_path = os.path.join(resolve_directory(directory), name)
            target = os.path.realpath(path) if os.path.islink(path) else link_path
            contained |= {real for real in (link_path, target) if real.startswith(self._root)}
        return {real.removeprefix(self._root).replace(os.sep, "/") for real in contained}


# Subdirectories that hold unannotated images, which a later run could mistake for inputs.

MANAGED_DIRECTORIES = ("dataset", "sorted", "thumbnails")  # each is a prefix of its output types


def claim_managed_directories(run_directory: RunDirectory, output_types: Iterable[str]) -> None:
    """Mark the managed directories that `output_types` use, so that input discovery skips them.

    Raises:
        UsageError: One of them contains inputs, or files that no run wrote.
    """
    used, advice = {output_type.partition("/")[0] for output_type in output_types}, "use another --name"
    for name in (name for name in MANAGED_DIRECTORIES if name in used):
        path = run_directory.get_absolute_path(name)
        if any(input_path.startswith(name + "/") for input_path in run_directory.protected_paths):
            raise UsageError(f"{run_directory.path / name}: this output directory holds inputs; {advice}")
        with run_directory.wrap_write_errors(name):
            # List before checking the marker, since a concurrent run creates the marker before any file.
            is_in_use = os.path.lexists(path) and (not os.path.isdir(path) or os.listdir(path))
        if is_in_use and not os.path.exists(get_output_marker_path(path)):
            raise UsageError(
                f"{run_directory.path / name}: this output directory was not created by a run; move it, or {advice}"
            )
        run_directory.append_bytes(get_output_marker_path(name), b"")


def list_managed_directories(run_directory: RunDirectory) -> list[str]:
    return [
        name
        for name in MANAGED_DIRECTORIES
        if os.path.exists(get_output_marker_path(run_directory.get_absolute_path(name)))
    ]


def remove_empty_subdirectories(run_directory: RunDirectory) -> None:
    """Remove the class directories that a rerun has emptied, since trainers reject a class with no images."""
    for name in list_managed_directories(run_directory):
        root = run_directory.get_absolute_path("dataset/images" if name == "dataset" else name)
        for path, _, files in os.walk(root, topdown=False):
            if path != root and not files:
                with suppress(OSError):  # a subdirectory is not empty
                    os.rmdir(path)
