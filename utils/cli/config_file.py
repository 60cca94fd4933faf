"""`--config`: option values from a YAML file, or from the run.json of an earlier run."""

import difflib
import os
import re
from collections.abc import Mapping
from typing import Any

from ..api.detector import HUB_ATTRIBUTE_OPTIONS, OPTION_SUGGESTIONS
from ..config.converters import NamedShape
from ..config.options import SHAPE_OPTIONS, Options, format_flag
from ..config.text_files import read_json, read_yaml
from ..core.errors import UsageError
from ..core.redaction import REDACTED
from ..journal.run_json import RUN_JSON_FILENAME, get_stored_options
from .parser import FLAG_ALIASES

OPTION_FIELDS = Options.__dataclass_fields__
OPTION_NAMES_BY_FLAG = {
    flag: name for name in OPTION_FIELDS for flag in (format_flag(name), *FLAG_ALIASES.get(name, ()))
}
BOOLEAN_VALUES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
NULL_VALUES = ("null", "Null", "NULL", "~")
# Values in one string are separated by whitespace after a digit, so "480 640" has two and "traffic light" has one.
VALUE_SEPARATOR_PATTERN = re.compile(r"(?<=[0-9])\s+(?![\s,=])")
THRESHOLD_ENTRY_PATTERN = re.compile(r"[\s,]*([^=]+=\s*[^\s,]*(?:,[0-9]+(?![^\s,]))?|[^=]+)")


def merge_config_file(explicit_options: Mapping[str, Any]) -> dict[str, Any]:
    """Replace the `config` entry with the options in that file. The other entries take precedence, unless None.

    Raises:
        UsageError: The file is unreadable, or has an unknown key or an invalid value. The message names the file.
    """
    overrides = {name: value for name, value in explicit_options.items() if value is not None}
    path = os.path.expanduser(overrides.pop("config"))
    if not path:  # for example from an unset shell variable
        raise UsageError("--config: expected a YAML file or a run.json, got an empty string")
    path = os.path.join(path, RUN_JSON_FILENAME) if os.path.isdir(path) else path
    content = read_json(path) if path.lower().endswith(".json") else read_yaml(path, is_config=True)
    try:
        if {"format", "options"} <= content.keys():
            return _select_run_options(get_stored_options(content), overrides) | overrides
        return _parse_entries(content) | overrides
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None


def _select_run_options(stored_options: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return the non-default `stored_options`, without those that the run derived or that `overrides` supersede."""
    excluded_names = set(overrides)
    if stored_options.get("task") == "classify":
        excluded_names.add("iou_thres")  # stored, although a classifier rejects the option
    if "weights" in overrides:
        excluded_names |= {"replay"} if stored_options.get("task") == "detect" else {"replay", "task"}
    if "replay" in overrides or (stored_options.get("replay") and "replay" not in excluded_names):
        excluded_names |= {"weights", "source", "task", "save_candidates", "visualize"}
    if not (stored_options.get("save_events") or overrides.keys() & {"save_events", "webhook"}):
        # These would be rejected. `webhook` is not stored, and releases up to 0.4.0 stored `event_still` in every run.
        excluded_names |= {"event_before", "event_after", "event_still"}
    if "serve" in overrides:
        excluded_names.add("source")
    options = {name: value for name, value in stored_options.items() if name not in excluded_names}
    for name in ("source", "calibrate"):
        if REDACTED in (options.get(name) or ""):
            raise UsageError(f"{name} is stored without its secrets, as {options[name]}: also pass {format_flag(name)}")
    return options


def _parse_entries(content: Mapping[str, Any]) -> dict[str, Any]:
    options: dict[str, Any] = {}
    keys_by_name: dict[str, str] = {}
    for key, value in content.items():
        name = _resolve_option_name(key)
        if name in keys_by_name:
            raise UsageError(f"the keys {keys_by_name[name]!r} and {key!r} both set {format_flag(name)}")
        keys_by_name[name] = key
        if (value := _parse_value(name, value)) is not None:
            options[name] = Options.convert_value(name, value)
    return options


def _resolve_option_name(key: str) -> str:
    flag = "--" + re.sub(r"[\s_-]+", "-", key.strip().lstrip("-").lower())
    if flag in OPTION_NAMES_BY_FLAG:
        return OPTION_NAMES_BY_FLAG[flag]
    known_name = (HUB_ATTRIBUTE_OPTIONS | OPTION_SUGGESTIONS | {"model": "weights"}).get(flag[2:])
    suggestions = (
        ([format_flag(known_name)] if known_name else [])
        or difflib.get_close_matches(flag, OPTION_NAMES_BY_FLAG, 1, cutoff=0.8)
        or [candidate for candidate in OPTION_NAMES_BY_FLAG if len(flag) > 4 and candidate.startswith(flag)]
    )
    raise UsageError(f"unknown key {key!r}" + (f"; did you mean {suggestions[0][2:]}?" if suggestions else ""))


def _parse_value(name: str, value: Any) -> Any:
    """Convert a value whose scalars may be strings to the input of the option's converter. None is the default."""
    if value is None or value in NULL_VALUES:
        return None
    option_field = OPTION_FIELDS[name]
    value_count = option_field.metadata["argparse"].get("nargs")
    is_flag, is_list = option_field.metadata["convert"] is bool, value_count not in (None, "?")
    if is_flag or value_count in ("?", "*"):  # these are valid on the command line without a value
        if (is_enabled := BOOLEAN_VALUES.get(str(value).lower())) is not None:
            return is_enabled or None
        if is_flag and str(value) in ("0", "1"):
            return bool(int(value))
        if is_flag or value in ("", []):
            raise UsageError(f"{format_flag(name)}: expected true or false, got {value!r}")
    if value in ("", []):
        return None
    takes_map = option_field.metadata["argparse"].get("action") == "extend" and name != "nms_groups"
    if (isinstance(value, dict) and not takes_map) or (isinstance(value, list) and not is_list and name != "device"):
        raise UsageError(f"{format_flag(name)}: expected {'a list' if is_list else 'one value'}, got {value}")
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        if not (takes_map and all(isinstance(item, dict) for item in value)):
            raise UsageError(f"{format_flag(name)}: expected a list of values, got {value}")
        pairs = [pair for item in value for pair in item.items()]
        if name == "ground_plane":  # its parser reads maps itself
            return value
        return [NamedShape(*pair) for pair in pairs] if name in SHAPE_OPTIONS else pairs
    if isinstance(value, str) and is_list and name != "weights":
        return _split_values(name, value)
    if name in SHAPE_OPTIONS and isinstance(value, list) and all(map(_is_number, value)):
        return [value]
    return value


def _split_values(name: str, text: str) -> list[str]:
    if name.startswith("per_class"):
        return THRESHOLD_ENTRY_PATTERN.findall(text)
    if name in SHAPE_OPTIONS and "," not in text:
        return [text]
    return VALUE_SEPARATOR_PATTERN.split(text)


def _is_number(value: Any) -> bool:
    return re.fullmatch(r"[-+.0-9eE]+", str(value)) is not None
