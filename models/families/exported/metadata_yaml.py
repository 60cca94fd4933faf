"""Reading an OpenVINO export's metadata file within limits, since PyYAML's time grows with nesting and aliases."""

from pathlib import Path
from typing import Any

import yaml

from ...errors import ModelError

MAX_METADATA_BYTES = 1 << 20  # enough for 30,000 class names of 25 characters
MAX_NODE_COUNT = 100_000  # with aliases expanded; a map of 30,000 class names has 60,000
MAX_DEPTH = 16  # exporters write 3 or 4 levels


class MetadataLoader(yaml.SafeLoader):
    """Raises ModelError at the first node past `MAX_NODE_COUNT` or `MAX_DEPTH`."""

    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self._node_count = self._depth = 0
        self._expanded_counts: dict[int, int] = {}  # by node identity

    def compose_node(self, parent: Any, index: Any) -> Any:
        initial_count = self._node_count
        self._depth += 1
        if self._node_count > MAX_NODE_COUNT or self._depth > MAX_DEPTH:
            raise ModelError(
                f"the metadata exceeds the limit of {MAX_NODE_COUNT:,} values or {MAX_DEPTH} levels of nesting"
            )
        node = super().compose_node(parent, index)  # for an alias, a node that was composed earlier
        self._node_count = initial_count + self._expanded_counts.setdefault(
            id(node), self._node_count - initial_count + 1
        )
        self._depth -= 1
        return node


def read_metadata_yaml(path: Path) -> Any:
    """Return the parsed content of `path`. Raises ModelError if it exceeds a limit."""
    if path.stat().st_size > MAX_METADATA_BYTES:
        raise ModelError(f"{path.name} is larger than the limit of {MAX_METADATA_BYTES >> 20} MB")
    return yaml.load(path.read_bytes(), MetadataLoader)
