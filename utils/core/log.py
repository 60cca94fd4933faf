"""Logging to the `lookonce` logger, with control codes escaped. Without a handler, messages go to the console."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import TextIO

from .redaction import redact_text
from .text import escape_unprintable

LOGGER = logging.getLogger("lookonce")


class ConsoleHandler(logging.Handler):
    """Writes INFO records to stdout, as YOLOv5 does, and warnings and errors to stderr."""

    def emit(self, record: logging.LogRecord) -> None:
        stream, line = sys.stdout, record.getMessage()
        if record.levelno > logging.INFO:
            stream, line = sys.stderr, f"{record.levelname.lower()}: {line}"
        if stream is None or stream.closed:
            return
        encoding = stream.encoding or "utf-8"
        with suppress(OSError):  # a closed pipe, as with `| head`, must not stop the run
            write_and_flush(stream, line.encode(encoding, "backslashreplace").decode(encoding) + "\n")


def write_and_flush(stream: TextIO, text: str) -> None:
    """Write and flush `text`. On OSError, redirect `stream` to the null device, so that the flush at exit succeeds."""
    try:
        stream.write(text)
        stream.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        raise


CONSOLE_HANDLER = ConsoleHandler()


def info(*lines: str) -> None:
    _log_lines(logging.INFO, *lines)


def warning(line: str) -> None:
    _log_lines(logging.WARNING, redact_text(line))


def error(line: str) -> None:
    _log_lines(logging.ERROR, redact_text(line))


def should_show_progress() -> bool:
    """Whether to show a progress bar: INFO messages go to the console, and stderr is a terminal."""
    is_printed = _is_logging_to_console() and LOGGER.level <= logging.INFO
    return is_printed and is_terminal(sys.stderr)


def is_terminal(stream: TextIO | None) -> bool:
    return stream is not None and not stream.closed and stream.isatty()


def suppress_info_logs() -> AbstractContextManager[None]:
    return suppress_logs_below(logging.WARNING)


@contextmanager
def suppress_logs_below(min_level: int) -> Iterator[None]:
    level = LOGGER.level
    LOGGER.setLevel(max(level, min_level))
    try:
        yield
    finally:
        LOGGER.setLevel(level)


@contextmanager
def log_to_console() -> Iterator[None]:
    """Log directly to the console, regardless of how a library configures the root logger."""
    # Fill closed standard descriptors (`>&-`), or the next opened file would take one and receive library output.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    level, propagates = LOGGER.level, LOGGER.propagate
    LOGGER.addHandler(CONSOLE_HANDLER)
    LOGGER.setLevel(logging.INFO)
    LOGGER.propagate = False
    try:
        yield
    finally:
        LOGGER.removeHandler(CONSOLE_HANDLER)
        LOGGER.setLevel(level)
        LOGGER.propagate = propagates


def _log_lines(level: int, *lines: str) -> None:
    if not _is_logging_to_console():
        for line in lines:
            LOGGER.log(level, escape_unprintable(line))
    elif lines and level >= LOGGER.level and level > LOGGER.manager.disable and not LOGGER.disabled:
        text = "\n".join(map(escape_unprintable, lines))  # one write for all lines of a batch
        CONSOLE_HANDLER.handle(LOGGER.makeRecord(LOGGER.name, level, "", 0, text, (), None))


def _is_logging_to_console() -> bool:
    return LOGGER.handlers == [CONSOLE_HANDLER] or not LOGGER.hasHandlers()
