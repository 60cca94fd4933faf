"""Tables for a terminal."""

import unicodedata
from collections.abc import Sequence
from typing import Any

from ..core import log
from ..core.text import escape_unprintable

TERMINAL_WIDTH = 100  # columns
MIN_TITLE_WIDTH = 20  # the first column is not shortened past this to fit the other columns
COLUMN_GAP = "  "


def log_table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    """Log a table within `TERMINAL_WIDTH`, truncating row titles and continuing excess columns in another table."""
    titles, *columns = ([_format_cell(value) for value in column] for column in zip(header, *rows, strict=True))
    max_width = TERMINAL_WIDTH - min(max(map(_get_display_width, titles)), MIN_TITLE_WIDTH)
    while columns:
        lines = [""] * len(titles)
        while columns and len(lines[0]) + len(COLUMN_GAP) + (width := max(map(len, columns[0]))) <= max_width:
            lines = [line + COLUMN_GAP + cell.rjust(width) for line, cell in zip(lines, columns.pop(0), strict=True)]
        truncated_titles = [truncate_middle(title, TERMINAL_WIDTH - len(lines[0])) for title in titles]
        width = max(map(_get_display_width, truncated_titles))
        log.info(
            *(
                title + " " * (width - _get_display_width(title)) + line
                for title, line in zip(truncated_titles, lines, strict=True)
            ),
            "",
        )


def truncate_middle(text: str, width: int) -> str:
    """Escape unprintable characters, and replace the middle of `text` with "..." if it exceeds `width` columns."""
    text = escape_unprintable(text)
    kept_length = min(len(text), width)
    while _get_display_width(text) > width:
        kept_length -= 1
        if (
            _get_display_width(
                truncated := f"{text[: kept_length // 2]}...{text[len(text) - (kept_length + 1) // 2 :]}"
            )
            <= width
        ):
            return truncated
    return text


def _format_cell(value: Any) -> str:
    if value is None:
        return "-"
    return f"{value:.2f}" if isinstance(value, float) else escape_unprintable(str(value))


def _get_display_width(text: str) -> int:
    return sum(
        2 if unicodedata.east_asian_width(character) in "WF" else not unicodedata.combining(character)
        for character in text
    )
