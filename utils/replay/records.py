"""The stored files of a run's candidates: the index, and the records of each input."""

import itertools
import json
import struct
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

from ..core.schema import Schema
from ..core.text import encode_compact_json
from ..sources.frame import InputItem, MediaType
from ..sources.media_types import URL_PATTERN

# An input's candidate file has one record per frame, so a truncated file is still readable. A record is three little-
# endian uint32 (the lengths of its two parts, and their CRC-32), a JSON object, and arrays.

RECORD_HEADER = struct.Struct("<III")
# Errors from parsing data that has valid checksums but was not written by lookonce
MALFORMED_DATA_ERRORS = (
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    ArithmeticError,
    RecursionError,
    zlib.error,
)
# 64 MB covers any image file, and is quick to read from a long video.
CHECKSUM_BLOCK_COUNT, CHECKSUM_BLOCK_BYTES = 64, 1 << 20


class CandidateRecord(NamedTuple):
    fields: dict[str, Any]
    payload: bytes = b""

    def encode(self) -> bytes:
        text = encode_compact_json(self.fields).encode()
        return (
            RECORD_HEADER.pack(len(text), len(self.payload), zlib.crc32(self.payload, zlib.crc32(text)))
            + text
            + self.payload
        )


def read_candidate_records(file: IO[bytes], file_size: int) -> Iterator[CandidateRecord]:
    """Yield the records of a file of `file_size` bytes, up to the first truncated or corrupt one."""
    while len(header := file.read(RECORD_HEADER.size)) == RECORD_HEADER.size:
        text_length, arrays_length, checksum = RECORD_HEADER.unpack(header)
        if text_length + arrays_length > file_size:
            return
        text, arrays = file.read(text_length), file.read(arrays_length)
        if not text or zlib.crc32(arrays, zlib.crc32(text)) != checksum:
            return
        yield CandidateRecord(json.loads(text.decode()), arrays)


def compute_sampled_checksum(path: str, file_size: int) -> int | None:
    """Return a CRC-32 of sampled blocks, which identifies copies of an input, or None if `path` is unreadable."""
    checksum = 0
    try:
        with open(path, "rb", buffering=0) as file:
            for offset in range(0, file_size, max(file_size // CHECKSUM_BLOCK_COUNT, CHECKSUM_BLOCK_BYTES)):
                file.seek(offset)
                checksum = zlib.crc32(file.read(min(CHECKSUM_BLOCK_BYTES, file_size - offset)), checksum)
    except OSError:
        return None
    return checksum


# The index (candidates.jsonl), and its conversion to inputs.

CANDIDATE_INDEX_FILENAME, CANDIDATES_DIRECTORY = "candidates.jsonl", "candidates"


class IndexEntry(NamedTuple):
    """A line of the index. A video has one written at its first frame, and another at its last."""

    source: str
    media_type: MediaType
    subdirectory: str  # see `InputItem`
    relative_path: str  # relative to the run directory
    is_complete: bool  # the file includes the input's last frame
    sequence_images: Sequence[str] = ()  # the images of an `--fps` sequence

    @property
    def setup_id(self) -> str:
        return self.relative_path.split("/")[1]

    @property
    def checksum(self) -> int:
        """A checksum that the candidate file also stores, so that corruption of either is detected."""
        return zlib.crc32(
            json.dumps(
                [self.source, self.media_type, self.subdirectory, self.relative_path, *self.sequence_images]
            ).encode()
        )


INDEX_ENTRY_SCHEMA = Schema(
    IndexEntry,
    {
        "source": "source",
        "media_type": "kind",
        "subdirectory": "folder",
        "relative_path": "file",
        "is_complete": "whole",
        "sequence_images": "frames",
    },
)


@dataclass(slots=True, eq=False)
class SavedInput(InputItem):
    entry: IndexEntry | None = None  # None for a file of `--source` that the saved run did not have


def entries_to_inputs(entries: Sequence[IndexEntry]) -> list[InputItem]:
    def get_address(source: str) -> str | None:
        return source if URL_PATTERN.match(source) else None

    inputs: list[InputItem] = []
    image_numbers = itertools.count(len(entries) + 1)
    for number, entry in enumerate(sorted(entries, key=lambda entry: entry.media_type), 1):
        frames = [
            InputItem(source, "image", next(image_numbers), address=get_address(source))
            for source in entry.sequence_images
        ] or None
        inputs.append(
            SavedInput(
                entry.source,
                entry.media_type,
                number,
                entry.subdirectory,
                get_address(entry.source),
                sequence_images=frames,
                entry=entry,
            )
        )
    return inputs


def match_inputs_to_entries(inputs: Sequence[InputItem], entries: Sequence[IndexEntry]) -> list[SavedInput]:
    """Pair each input with the entry that shares its longest path suffix. A single file may also have been renamed."""
    entries_by_suffix = {suffix: entry for entry in entries for suffix in _list_path_suffixes(entry.source)}
    only_entry = entries[0] if len(inputs) == len(entries) == 1 else None
    saved_inputs = []
    for item in inputs:
        entry = next(filter(None, map(entries_by_suffix.get, _list_path_suffixes(item.label))), only_entry)
        if entry and item.address and entry.source != item.label:  # a URL has no checksum, so it must match exactly
            entry = None
        # Whether a URL has several pages is known only after a download, so use the saved type.
        media_type = entry.media_type if entry and item.media_type != "stream" else item.media_type
        saved_inputs.append(
            SavedInput(
                item.label,
                media_type,
                item.number,
                item.subdirectory,
                item.address,
                sequence_images=item.sequence_images,
                entry=entry,
            )
        )
    return saved_inputs


def _list_path_suffixes(path: str) -> list[str]:
    """Return the suffixes of `path`, longest first. Both separators count, since the run may be from another OS."""
    parts = path.replace("\\", "/").split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]
