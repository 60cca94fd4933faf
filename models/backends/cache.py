"""The per-user cache of compiled networks and calibrations. Any entry can be deleted, and is then recomputed."""

import hashlib
import mmap
import os
import time
import zlib
from contextlib import suppress
from functools import cache
from pathlib import Path

from ..files import atomic_write, get_cache_directory

MAX_CACHE_BYTES = 4 << 30  # heuristic: holds several of the largest networks
STALE_PARTIAL_SECONDS = 3600  # longer than any write, so an older partial file was left by a killed process


class CacheFile:
    """A cache entry. Its file name is a hash of `key`, which must include every input that determines the contents."""

    def __init__(self, *key: object) -> None:
        name = hashlib.sha256(repr((key, _compute_source_digest())).encode()).hexdigest()[:32]
        self.path = get_cache_directory() / "compiled" / f"{name}.blob"

    def read(self) -> memoryview | None:
        """Return the memory-mapped contents, or None if the entry is missing or corrupt.

        Mapping is safe because an entry is only replaced atomically, never modified in place.
        """
        try:
            with open(self.path, "rb") as file:
                mapped = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
        except (OSError, ValueError):  # mmap raises ValueError for an empty file
            return None
        data, checksum = mapped[:-4], mapped[-4:]
        with suppress(OSError):
            os.utime(self.path)  # eviction is least recently used first
        return data if checksum == self._compute_checksum(data) else None

    def write(self, data: bytes | memoryview) -> None:
        """Store `data` with a checksum, and evict old entries. I/O errors are ignored."""
        with suppress(OSError):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(self.path, durable=False) as file:
                file.write(data)
                file.write(self._compute_checksum(data))
            _evict_entries(self.path.parent)

    def _compute_checksum(self, data: bytes | memoryview) -> bytes:
        return zlib.crc32(data, zlib.crc32(self.path.name.encode())).to_bytes(4, "little")


@cache
def _compute_source_digest() -> str:
    """Hash this package's source. It defines the networks, so an upgrade must invalidate every entry."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


def _evict_entries(directory: Path) -> None:
    total_bytes = 0
    files = [(path.stat(), path) for path in directory.iterdir()]
    for file_stat, path in sorted(files, key=lambda file: file[0].st_mtime, reverse=True):
        total_bytes += file_stat.st_size
        is_stale_partial = path.suffix == ".part" and time.time() - file_stat.st_mtime > STALE_PARTIAL_SECONDS
        if is_stale_partial or total_bytes > MAX_CACHE_BYTES:
            path.unlink(missing_ok=True)
