"""The cache directory, atomic writes and file digests."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

DATA_DIRECTORY = Path(__file__).parents[1] / "data"


def get_cache_directory() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("LOOKONCE_CACHE") or Path(base, "lookonce"))


@contextmanager
def atomic_write(path: Path, durable: bool = True) -> Iterator[IO[bytes]]:
    """Write to a temporary file, and rename it to `path` on success. With `durable`, fsync before the rename."""
    partial_path = path.with_name(f".{os.urandom(8).hex()}.part")
    try:
        with open(partial_path, "xb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial_path.replace(path)
    finally:
        partial_path.unlink(missing_ok=True)


def compute_file_digest(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
