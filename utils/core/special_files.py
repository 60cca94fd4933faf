"""Detecting pipes, sockets and devices, on which `open` can block indefinitely."""

import os
import stat

SPECIAL_FILE_TYPES = {
    stat.S_IFIFO: "a named pipe (FIFO)",
    stat.S_IFSOCK: "a socket",
    stat.S_IFCHR: "a character device",
    stat.S_IFBLK: "a block device",
}


def describe_special_path(path: str) -> str | None:
    """Return an error message if `path` is a pipe, socket or device, else None."""
    try:
        return describe_special_file(os.stat(path))
    except (OSError, ValueError):
        return None


def describe_special_file(status: os.stat_result) -> str | None:
    """Return an error message if `status` describes a pipe, socket or device, else None."""
    name = SPECIAL_FILE_TYPES.get(stat.S_IFMT(status.st_mode))
    return name and f"path is {name}, not a regular file"
