"""A validated view of one pickled `torch.nn.Module`."""

import copy
import math
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

from ...errors import ModelError
from ...layers import Layer
from ...ops import Pair
from ...weights.checkpoint import Checkpoint, StoredTensor, get_dict_entries
from ...weights.pickles import PickleRecord

MAX_MODULES = 20_000  # YOLO11x has about 700
MAX_MODULE_DEPTH = 32  # far above real nesting, and far below the recursion limit
MAX_UPSAMPLE_FACTOR = 256  # the product of all upsampling factors; a P2-to-P7 neck needs 32


def is_module(value: Any) -> bool:
    return isinstance(value, PickleRecord) and isinstance(value.state, dict) and "_modules" in value.state


class BuildContext:
    """State shared by the modules of one checkpoint: its tensors, the layer registry, and counters for the limits."""

    def __init__(
        self, checkpoint: Checkpoint, layer_registry: Mapping[str, Callable[["PickledModule"], Layer]]
    ) -> None:
        self.checkpoint, self.layer_registry = checkpoint, layer_registry
        self.module_count = 0
        self._upsample_factor = 1

    def record_upsampling(self, factor: Pair) -> None:
        self._upsample_factor *= max(factor)
        if self._upsample_factor > MAX_UPSAMPLE_FACTOR:
            raise ModelError(
                f"the total upsampling factor must be at most {MAX_UPSAMPLE_FACTOR}, got {self._upsample_factor}"
            )


class PickledModule:
    def __init__(self, record: Any, context: BuildContext, depth: int = 0) -> None:
        context.module_count += 1
        if depth > MAX_MODULE_DEPTH or context.module_count > MAX_MODULES:
            raise ModelError(f"the layers exceed a nesting depth of {MAX_MODULE_DEPTH} or the limit of {MAX_MODULES:,}")
        if not is_module(record):
            raise ModelError("the file is corrupt: expected a torch.nn.Module, got another object")
        self.context, self._depth = context, depth
        self.state: dict[Any, Any] = record.state
        self.qualified_name: str = record.type_name
        package, _, self.class_name = self.qualified_name.rpartition(".")
        # These two packages have moved classes between modules without changing them.
        root_package = next(
            (prefix for prefix in ("ultralytics", "torch.nn") if package.startswith(prefix + ".")), package
        )
        self.type_name = f"{root_package}.{self.class_name}"

    @cached_property
    def children(self) -> dict[str, "PickledModule"]:
        records = get_dict_entries(self.state["_modules"]).items()
        return {
            name: PickledModule(value, self.context, self._depth + 1) for name, value in records if value is not None
        }

    @cached_property
    def weights(self) -> dict[str, StoredTensor]:
        records = get_dict_entries(self.state.get("_parameters")) | get_dict_entries(self.state.get("_buffers"))
        records.pop("num_batches_tracked", None)
        return {name: self.context.checkpoint.get_tensor(value) for name, value in records.items() if value is not None}

    def copy_with(
        self,
        type_name: str | None = None,
        children: dict[str, "PickledModule"] | None = None,
        weights: dict[str, StoredTensor] | None = None,
        **state: object,
    ) -> "PickledModule":
        """Return a copy with these fields replaced. It keeps `qualified_name`, which error messages use."""
        module = copy.copy(self)
        module.type_name, module.state = type_name or self.type_name, self.state | state
        if children is not None:
            module.children = children
        if weights is not None:
            module.weights = weights
        return module

    def build_layer(self) -> Layer:
        if self.type_name not in self.context.layer_registry:
            raise ModelError(f"unsupported layer type {self.qualified_name[:100]}")
        return self.context.layer_registry[self.type_name](self)

    def validate_structure(self, condition: object, error_message: str) -> None:
        """Raise ModelError unless `condition`, since forks modify layers without renaming them."""
        if not condition:
            raise ModelError(f"{self.qualified_name[:100]} is not the standard layer: {error_message}")

    def get_child(self, name: str, type_name: str) -> "PickledModule":
        self.validate_structure(
            name in self.children and self.children[name].type_name == type_name,
            f"the child {name} must be a {type_name}",
        )
        return self.children[name]

    def get_float(self, name: str, default: float | None = None) -> float:
        value: Any = self.state.get(name, default)
        self.validate_structure(
            isinstance(value, int | float) and math.isfinite(value), f"{name} must be a finite number"
        )
        return float(value)

    def get_int(self, name: str, max_value: int, default: int | None = None) -> int:
        value = self.get_float(name, default)
        self.validate_structure(
            value.is_integer() and 1 <= value <= max_value,
            f"{name} must be an integer from 1 to {max_value:,}, got {value:g}",
        )
        return int(value)

    def get_ints(self, name: str, count: int | None, max_value: int = 64) -> tuple[int, ...]:
        """Return the attribute `name` as `count` integers, or any number if None. A scalar is repeated."""
        value: Any = self.state.get(name)
        values = value if isinstance(value, tuple | list) else [value] * (count or 1)
        are_valid = all(isinstance(item, int | float) and item in range(max_value + 1) for item in values)
        self.validate_structure(
            are_valid and count in (None, len(values)),
            f"{name} must be {count or 'one or more'} integers from 0 to {max_value}",
        )
        return tuple(map(int, values))

    def get_pair(self, name: str) -> Pair:
        first, second = self.get_ints(name, 2)
        return first, second
