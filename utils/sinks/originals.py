"""Helpers for the sinks that copy their inputs."""

import os
from collections.abc import Collection, Iterator, Sequence

from ..core.errors import InputError, describe_error
from ..sources.frame import InputItem, SnapshotInput
from ..storage.run_directory import truncate_filename
from .files import UNSAFE_DIRECTORY_NAME_PATTERN

COPY_CHUNK_BYTES = 1 << 20


def read_original(input_item: InputItem) -> Iterator[bytes]:
    """Yield the input's bytes in chunks. A read error is raised as InputError, unlike a write error."""
    if isinstance(input_item, SnapshotInput):  # the version that the detections describe
        yield input_item.content
        return
    if not os.path.isfile(input_item.local_path):  # opening a FIFO would block
        raise InputError("the file to copy no longer exists")
    try:
        with open(input_item.local_path, "rb", buffering=0) as file:
            while chunk := file.read(COPY_CHUNK_BYTES):
                yield chunk
    except OSError as error:
        raise InputError(f"cannot copy the file: {describe_error(error)}") from error


def assign_class_directories(names: Sequence[str], reserved: Collection[str] = ()) -> dict[str, str]:
    """Map each class name to a directory name that is unique on any file system. A collision adds ~CLASS_ID."""
    directories: dict[str, str] = {}
    claimed = set(reserved)
    for class_id, name in enumerate(names):
        if name not in directories:
            directory = UNSAFE_DIRECTORY_NAME_PATTERN.sub("_", name) or "_"
            while directory.casefold() in claimed:
                directory += f"~{class_id}"
            claimed.add(directory.casefold())
            directories[name] = truncate_filename(directory)
    return directories
