"""Readers for user-edited text files: source lists, labels and YAML."""

import json
import re
from pathlib import Path
from typing import Any

from ..core.errors import UsageError, describe_error

MAX_YAML_BYTES = 1 << 20  # enough for 30,000 class names of 25 characters
MAX_JSON_BYTES = 256 << 20  # a run.json lists every failed input


def read_lines(path: str | Path, max_bytes: int | None = None) -> list[str]:
    """Read a UTF-8, UTF-16 or UTF-32 file as lines without trailing whitespace.

    Raises:
        UsageError: The file is unreadable or larger than `max_bytes`.
    """
    try:
        with open(path, "rb") as file:
            data = file.read(max_bytes and max_bytes + 1)
        if max_bytes and len(data) > max_bytes:
            raise ValueError(f"file is larger than the limit of {max_bytes >> 20} MB")
        text = data.decode(json.detect_encoding(data), "surrogateescape")
    except (OSError, ValueError) as error:
        raise UsageError(f"{path}: {describe_error(error)}") from error
    return [line.rstrip() for line in re.split("\r\n|\r|\n", text.rstrip("\x1a"))]


def read_source_list(path: str) -> list[str]:
    """Read the entries of a source list. Raises UsageError if the file is unreadable or binary."""
    lines = read_lines(path)
    if any("\0" in line for line in lines):
        raise UsageError(f"{path}: not a text file: found a NUL character")
    return parse_list_entries(lines)


def parse_list_entries(lines: list[str]) -> list[str]:
    """Return the nonempty `lines`, without the quotes that "Copy as path" adds on Windows."""
    stripped = (line.strip().lstrip("\ufeff") for line in lines)
    return [re.sub(r"""^(["'])(.*)\1$""", r"\2", line) for line in stripped if line]


def read_json(path: str | Path) -> dict[str, Any]:
    """Read a JSON object. Raises UsageError if the file is unreadable, invalid, or not an object."""
    try:
        content = json.loads("\n".join(read_lines(path, MAX_JSON_BYTES)))
    except (json.JSONDecodeError, RecursionError) as error:
        raise UsageError(f"{path}: invalid JSON ({error})") from error
    if not isinstance(content, dict):
        raise UsageError(f"{path}: expected a JSON object, got {type(content).__name__}")
    return content


def read_yaml(path: str | Path, is_config: bool = False) -> dict[str, Any]:
    """Read a YAML mapping. Scalars stay strings, so that a class named `no` or `1` keeps its name.

    With `is_config`, the file may be empty, and must not repeat a key.

    Raises:
        UsageError: The file is unreadable, invalid, over a limit, or not a mapping.
    """
    import yaml

    from .yaml_loader import LimitedLoader, UniqueKeyLoader

    # YAML accepts only ASCII spaces, but editors indent with tabs and text from web pages has no-break spaces.
    text = "\n".join(read_lines(path, MAX_YAML_BYTES)).replace("\xa0", " ")
    text = re.sub(r"(?m)^[ \t]+", lambda indent: indent[0].expandtabs(4), text)
    try:
        content = yaml.load(text, UniqueKeyLoader if is_config else LimitedLoader)
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise UsageError(f"{path}: {line}{error.problem}") from error
    except (yaml.YAMLError, RecursionError) as error:
        raise UsageError(f"{path}: file is not YAML in UTF-8") from error
    if is_config and not content:
        return {}
    if not isinstance(content, dict):
        expected_entries = "lines such as `conf-thres: 0.4`" if is_config else "a `names` entry"
        raise UsageError(f"{path}: expected a YAML map with {expected_entries}, got {type(content).__name__}")
    return content
