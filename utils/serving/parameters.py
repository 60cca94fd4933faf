"""From a request's parameters to option overrides."""

import difflib
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from ..api.detector import PER_CALL_OPTIONS
from ..config.converters import to_list
from ..config.options import Options, format_flag
from ..core.errors import UsageError
from ..engine.engine import OptionOverrides
from .limits import MAX_OPTION_VALUES

REQUEST_OPTIONS = (*PER_CALL_OPTIONS, "blur")
BOOLEAN_VALUES = {"": True, "1": True, "true": True, "0": False, "false": False}
# The converters of the other list options give commas a meaning themselves.
SEPARATOR_PATTERNS = {"imgsz": "[, ]+", "value_range": "[, ]+", "per_class_conf": ",", "per_class_iou": ","}
PARAMETERS_BY_FLAG = {format_flag(name): name for name in REQUEST_OPTIONS}


def is_list_option(name: str) -> bool:
    return "nargs" in Options.__dataclass_fields__[name].metadata["argparse"]


def get_option_maximum(name: str, server_options: Options) -> int:
    """Return the largest value that a request may give to `name`, which is a key of `MAX_OPTION_VALUES`."""
    return max(MAX_OPTION_VALUES[name], *to_list(getattr(server_options, name) or 0))


def parse_overrides(parameters: Iterable[tuple[str, str]], server_options: Options) -> OptionOverrides:
    """Convert (name, text) pairs, in which a list option may be repeated. Raises UsageError."""
    texts_by_name = defaultdict(list)
    for name, text in parameters:
        if name not in REQUEST_OPTIONS:
            nearest = difflib.get_close_matches(name, REQUEST_OPTIONS, 1, cutoff=0.5)
            hint = f"did you mean {nearest[0]}?" if nearest else f"expected one of {', '.join(REQUEST_OPTIONS)}"
            raise UsageError(f"unknown parameter {name!r}: {hint}")
        texts_by_name[name].append(text)
    overrides = {name: Options.convert_value(name, _parse_texts(name, texts)) for name, texts in texts_by_name.items()}
    for name in overrides.keys() & MAX_OPTION_VALUES:
        if (value := max(to_list(overrides[name]))) > (maximum := get_option_maximum(name, server_options)):
            raise UsageError(f"{name}: expected at most {maximum}, got {value}")
    return tuple(sorted(overrides.items()))


def _parse_texts(name: str, texts: list[str]) -> Any:
    # 0 and 1 may be booleans or class ids. Each is read in the way that hides more: 0 as an id, and 1 as true.
    if name == "blur" and len(texts) == 1 and texts[0] != "0":
        return BOOLEAN_VALUES.get(texts[0].lower(), texts)
    if name in SEPARATOR_PATTERNS:
        return [item for text in texts for item in re.split(SEPARATOR_PATTERNS[name], text)]
    if is_list_option(name):
        return texts
    if len(texts) > 1:
        raise UsageError(f"{name}: expected one value, got {len(texts)}")
    if getattr(Options, name) is not False:
        return texts[0]
    if texts[0].lower() not in BOOLEAN_VALUES:
        raise UsageError(f"{name}: expected true or false, got {texts[0]!r}")
    return BOOLEAN_VALUES[texts[0].lower()]


def replace_flag_names(message: str) -> str:
    """Rewrite the command-line flags in an error message as the names of query parameters."""
    return re.sub(r"--[a-z-]+", lambda match: PARAMETERS_BY_FLAG.get(match[0], match[0]), message)
