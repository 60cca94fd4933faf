"""Finding an ONNX graph's external data files without the onnx package, which is slow to import."""

import os
import re
from pathlib import Path

from ...errors import ModelError

# Protobuf's bytes for the pair ("location", name), up to the name's length in one or two bytes.
LOCATION_PATTERN = re.compile(rb"\x0a\x08location\x12([\x80-\xff]?[\x00-\x7f])")
EXTERNAL_DATA_TAG = 13 << 3 | 2  # TensorProto's `external_data` field; the model's metadata has such pairs too


def find_external_data_files(path: Path, graph: bytes) -> dict[str, Path]:
    """Return the external data files that `graph`, the content of `path`, references, by name.

    Raises:
        ModelError: A file is missing, or is outside the directory of `path`.
    """
    names = set()
    for match in LOCATION_PATTERN.finditer(graph):
        length = sum((byte & 0x7F) << 7 * index for index, byte in enumerate(match[1]))  # a varint
        pair_length_bytes = 1 if len(match[0]) + length < 0x80 else 2
        if graph[match.start() - pair_length_bytes - 1] == EXTERNAL_DATA_TAG:
            names.add(os.fsdecode(graph[match.end() : match.end() + length]))
    for name in names:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise ModelError(f"external data must be inside the model's directory, got {name[:100]!r}")
        if not os.path.isfile(path.parent / name):
            raise ModelError(f"the external data file {name[:100]!r} is missing: copy it to the model's directory")
    return {name: path.parent / name for name in sorted(names)}
