"""The syntax of a Darknet `.cfg` file: its sections, and their validated values."""

import math
import re
from dataclasses import dataclass, field
from typing import NoReturn

from ...errors import ModelError
from ...layers import Layer

MAX_SECTIONS = 5_000  # YOLOv4-P7 has 500
MAX_LIST_LENGTH = 256  # of `layers`, `from`, `mask` and `anchors`

ACTIVATIONS: dict[str, Layer] = {
    "linear": lambda ops, x: x,
    "leaky": lambda ops, x: ops.leaky_relu(x, 0.1),
    "relu": lambda ops, x: ops.activate(x, "relu"),
    "relu6": lambda ops, x: ops.activate(x, "relu6"),
    "mish": lambda ops, x: ops.activate(x, "mish"),
    "swish": lambda ops, x: ops.activate(x, "silu"),
    "logistic": lambda ops, x: ops.activate(x, "sigmoid"),
}
SECTION_ALIASES = {"network": "net", "conv": "convolutional", "max": "maxpool", "avg": "avgpool"}


@dataclass
class CfgSection:
    """One `[name]` block of a cfg. Its getters raise ModelError for a missing or out-of-range value."""

    name: str
    location: str  # file name and line number
    options: dict[str, str] = field(default_factory=dict)

    def raise_error(self, message: str) -> NoReturn:
        raise ModelError(f"{self.location}, [{self.name[:40]}]: {message}")

    def get_numbers(self, key: str, low: float, high: float, default: str = "") -> list[float]:
        """The comma-separated values of `key`, each from `low` to `high`."""
        text = self.options.get(key, default)
        try:
            values = [float(part) for part in text.removesuffix(",").split(",")]
        except ValueError:
            values = [math.nan]
        if len(values) > MAX_LIST_LENGTH or not all(low <= value <= high for value in values):
            self.raise_error(f"{key} must be from {low:,} to {high:,}, got {text[:40]!r}")
        return values

    def get_integers(self, key: str, low: int, high: int, default: str = "") -> list[int]:
        values = self.get_numbers(key, low, high, default)
        if not all(value.is_integer() for value in values):
            self.raise_error(f"{key} must be an integer, got {self.options[key][:40]!r}")
        return [int(value) for value in values]

    def get_integer(self, key: str, low: int, high: int, default: int | str = "") -> int:
        return self.get_integers(key, low, high, str(default))[0]

    def get_activation(self, default: str = "linear") -> Layer:
        name = self.options.get("activation", default)
        if name not in ACTIVATIONS:
            self.raise_error(f"activation must be one of {', '.join(ACTIVATIONS)}, got {name[:40]!r}")
        return ACTIVATIONS[name]


def parse_cfg(text: str, filename: str) -> list[CfgSection]:
    """Split a cfg into sections, the first of which is `[net]`. Raises ModelError for invalid syntax.

    As in Darknet, whitespace is ignored and the first of duplicate keys applies.
    """
    sections: list[CfgSection] = []
    for line_number, raw_line in enumerate(text.splitlines(), 1):
        line, location = re.sub(r"\s|[#;].*", "", raw_line), f"{filename} line {line_number}"
        key, separator, value = line.partition("=")
        if line.startswith("[") and line.endswith("]"):
            sections.append(CfgSection(SECTION_ALIASES.get(line[1:-1], line[1:-1]), location))
        elif separator and sections:
            sections[-1].options.setdefault(key, value)
        elif line:
            raise ModelError(f"{location}: expected [section], or key=value in a section, got {line[:40]!r}")
    if not sections or sections[0].name != "net":
        raise ModelError(f"{filename} does not start with a [net] section")
    if len(sections) > MAX_SECTIONS:
        raise ModelError(f"{filename} has {len(sections):,} sections, more than the limit of {MAX_SECTIONS:,}")
    return sections
