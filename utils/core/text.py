"""Formatting of text for display and storage."""

import json
import re

encode_compact_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode

# Control codes, line separators, bidirectional overrides, and surrogate escapes of undecodable bytes
UNPRINTABLE_PATTERN = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_unprintable(text: str) -> str:
    if text.isascii() and text.isprintable():
        return text
    return UNPRINTABLE_PATTERN.sub(lambda match: ascii(match[0])[1:-1], text)


def format_count(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
