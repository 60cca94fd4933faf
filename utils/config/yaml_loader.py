"""A YAML loader with limits, since PyYAML's time grows with the number of nodes and with their depth."""

from typing import Any

import yaml

MAX_NODE_COUNT = 100_000  # a map of 30,000 class names has 60,000
MAX_DEPTH = 16  # a dataset's file has 3 or 4 levels


class LimitedLoader(yaml.BaseLoader):
    """Raises `yaml.MarkedYAMLError` at the first node past `MAX_NODE_COUNT` or `MAX_DEPTH`."""

    _node_count = _depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._node_count += 1
        self._depth += 1
        if self._node_count > MAX_NODE_COUNT or self._depth > MAX_DEPTH:
            error_message = f"document exceeds the limit of {MAX_NODE_COUNT:,} values or {MAX_DEPTH} levels of nesting"
            raise yaml.MarkedYAMLError(problem=error_message, problem_mark=self.get_mark())
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node


class UniqueKeyLoader(LimitedLoader):
    """Also rejects a repeated key, whose earlier value PyYAML would drop."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        mapping, keys = super().construct_mapping(node, deep), set()
        for key_node, _ in node.value:
            if key_node.value in keys:
                raise yaml.MarkedYAMLError(
                    problem=f"duplicate key {key_node.value!r}", problem_mark=key_node.start_mark
                )
            keys.add(key_node.value)
        return mapping
