"""Inputs that arrive during a run: from standard input, or in a watched directory."""

import codecs
import glob
import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from ..concurrency.ordered_map import skip_reservation
from ..config.options import Options
from ..config.text_files import parse_list_entries
from ..core import log
from ..core.errors import InputError, UsageError, describe_error
from ..core.redaction import redact_url
from ..core.text import escape_unprintable
from .discovery import DirectoryScanner, assign_subdirectories, expand_home, list_stdin_entry
from .frame import InputItem, MediaType, RejectedInput, SnapshotInput
from .images.formats import decode_image
from .images.multipage import has_multiple_pages
from .images.pixels import RenderOptions
from .local_files import InputFileStore
from .media_types import MEDIA_TYPE_BY_SUFFIX, URL_PATTERN, get_media_type, get_suffix
from .still_images import make_image_frame

MAX_LINE_LENGTH = 1 << 16  # characters; paths are limited to 4,096, and URLs are rarely much longer
MAX_LABEL_LENGTH = 200  # characters of a rejected line that are shown


def read_stdin_inputs(options: Options, excluded_directories: Iterable[str]) -> Iterator[list[InputItem]]:
    """Yield the inputs named on stdin in line order, in chunks as they arrive.

    Raises:
        UsageError: stdin is unreadable or binary, or ends without naming an input.
    """
    input_count = 0
    for entries in map(parse_list_entries, _read_stdin_lines()):
        inputs: dict[str, InputItem] = {}
        for item in (line_item for entry in entries for line_item in _list_line(entry, options, excluded_directories)):
            if (key := item.address or item.label) in inputs:  # a repeated entry is processed again
                yield list(inputs.values())
                inputs = {}
            inputs[key] = item
            input_count += 1
        if inputs:
            yield list(inputs.values())
    if not input_count:
        raise UsageError("standard input: no images or videos were listed")


def _list_line(entry: str, options: Options, excluded_directories: Iterable[str]) -> list[InputItem]:
    """A line that cannot be listed becomes one input that fails, so the other lines are still processed."""
    if len(entry) > MAX_LINE_LENGTH:
        error_message = f"the line is longer than the limit of {MAX_LINE_LENGTH:,} characters"
    elif "\0" in entry:
        error_message = "the line contains a NUL character; expected one path or URL on each line"
    else:
        try:
            return list_stdin_entry(entry, options, excluded_directories)
        except UsageError as error:  # such as an unreadable directory
            error_message = describe_error(error.__cause__ or error)
    label = escape_unprintable(redact_url(entry))
    label = label if len(label) <= MAX_LABEL_LENGTH else label[:MAX_LABEL_LENGTH] + "..."
    return [RejectedInput(label, "image", error_message=error_message)]


def _read_stdin_lines() -> Iterator[list[str]]:
    """Read descriptor 0 directly: Python aborts at exit if a thread is blocked in buffered `sys.stdin`."""
    partial_line, decoder = "", None
    try:
        while data := os.read(0, MAX_LINE_LENGTH):
            decoder = decoder or _create_decoder(data)
            *lines, partial_line = re.split(r"[\r\n]", partial_line + decoder.decode(data))
            partial_line = partial_line[: 2 * MAX_LINE_LENGTH]  # bounds memory, and still exceeds the limit
            yield lines
    except OSError as error:
        raise UsageError(f"standard input: {describe_error(error)}") from error
    yield [partial_line + decoder.decode(b"", final=True)] if decoder else []


def _create_decoder(first_bytes: bytes) -> codecs.IncrementalDecoder:
    """The decoder never raises. Raises UsageError if `first_bytes` are those of a binary file, such as an image."""
    if first_bytes.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return codecs.getincrementaldecoder("utf-16")("replace")
    if first_bytes[:64].count(0) >= 4:
        raise UsageError("standard input: got binary data, expected text with one path or URL on each line")
    return codecs.getincrementaldecoder(sys.getfilesystemencoding())("surrogateescape")


# Heuristic intervals for `--watch`. A file that changes afterwards is processed again, and its results are replaced.
WATCH_POLL_SECONDS = 0.5
POLL_TO_SCAN_TIME_RATIO = 10  # a large or slow directory is scanned less often
STABLE_SECONDS = 1.0  # a file must be unchanged for this long before it is test-decoded
UNVERIFIED_STABLE_SECONDS = 10.0  # likewise if completeness cannot be verified, as for a video with no duration
CORRUPT_STABLE_SECONDS = 30.0  # likewise before a file that fails to decode is treated as corrupt
PREEXISTING_AGE_SECONDS = 600.0  # a file of this age when the watch starts is not test-decoded
ZERO_TAIL_BYTES = 16  # an image that ends in this many zeros may be a preallocated, unfinished copy


def validate_watch_source(source: str) -> None:
    path = expand_home(source)
    is_pattern = glob.has_magic(path) and not (URL_PATTERN.match(path) or os.path.exists(path))
    if not (os.path.isdir(path) or is_pattern):
        raise UsageError(f"{redact_url(source)}: --watch needs a directory or a glob pattern")


@dataclass(slots=True)
class PendingFile:
    file_signature: list[int]
    stable_since: float  # time.monotonic() when this signature was first seen
    pending_since: float  # time.monotonic() when the first unprocessed version was seen
    required_stable_seconds: float | None = None  # set after the test decode


class DirectoryWatcher:
    """Yields each new or changed file of `--source` once it is complete.

    It polls, since network shares send no change notifications.

    Args:
        options: The run's options. `source` is a directory or a glob.
        excluded_directories: Directories that are not scanned.
        wait_for_stop: Sleeps for up to the given seconds, and returns whether to stop.
    """

    def __init__(
        self, options: Options, excluded_directories: Sequence[str], wait_for_stop: Callable[[float], bool]
    ) -> None:
        self._options, self._excluded_directories, self._wait_for_stop = options, excluded_directories, wait_for_stop
        self._source, self._start_time = expand_home(options.source), time.time()
        self._is_directory = os.path.isdir(self._source)
        self._emitted_signatures: dict[str, list[int]] = {}  # by path
        self._pending: dict[str, PendingFile] = {}
        self._roots: set[str] = set()
        self._last_error = ""

    def __iter__(self) -> Iterator[list[InputItem]]:
        """Yield the files that are ready after each scan. A list may be empty."""
        delay_seconds = 0.0
        while not self._wait_for_stop(delay_seconds):
            start_time = time.monotonic()
            self._scan_source()
            delay_seconds = max(WATCH_POLL_SECONDS, POLL_TO_SCAN_TIME_RATIO * (time.monotonic() - start_time))
            yield []
            ready = []
            for path in list(self._pending):
                if item := self._get_ready_input(path):
                    self._emitted_signatures[path] = self._pending.pop(path).file_signature
                    ready.append(item)
                # Test decodes are slow, so yield early to keep the model busy.
                if time.monotonic() - start_time > WATCH_POLL_SECONDS and ready:
                    yield self._assign_subdirectories(ready)
                    ready, start_time = [], time.monotonic()
            yield self._assign_subdirectories(ready)

    def _scan_source(self) -> None:
        signatures: dict[str, list[int]] = {}

        def record_signature(path: str, media_type: MediaType) -> None:
            signatures[path] = InputItem(path, media_type).get_file_signature()

        scanner = DirectoryScanner(
            self._options.recursive,
            self._excluded_directories,
            record_signature,
            lambda path: MEDIA_TYPE_BY_SUFFIX.get(get_suffix(path)),
        )
        try:
            (scanner.scan_directory if self._is_directory else scanner.scan_pattern)(self._source)
        except UsageError as error:  # for example, a network share is offline
            if str(error) != self._last_error:
                log.warning(f"{error}; still watching")
            self._last_error = str(error)
            return
        self._last_error, self._roots, now = "", scanner.roots, time.monotonic()
        self._emitted_signatures = {
            path: signature for path, signature in self._emitted_signatures.items() if path in signatures
        }
        previous_pending, self._pending = self._pending, {}
        for path, signature in signatures.items():
            if signature != self._emitted_signatures.get(path):
                file = previous_pending.get(path) or PendingFile(signature, now, now)
                self._pending[path] = (
                    file if file.file_signature == signature else PendingFile(signature, now, file.pending_since)
                )

    def _get_ready_input(self, path: str) -> InputItem | None:
        file = self._pending[path]
        stable_seconds = time.monotonic() - file.stable_since
        if self._wait_for_stop(0):
            return None
        if (
            stable_seconds < STABLE_SECONDS <= file.stable_since - file.pending_since
        ):  # changes too often to become stable
            return self._read_snapshot(path, file)
        if stable_seconds < (file.required_stable_seconds or STABLE_SECONDS):
            return None
        item = InputItem(path, get_media_type(path) or "image")
        if file.required_stable_seconds is None:
            file.required_stable_seconds = self._choose_stable_seconds(item)
        return (
            item
            if stable_seconds >= file.required_stable_seconds and item.get_file_signature() == file.file_signature
            else None
        )

    def _read_snapshot(self, path: str, file: PendingFile) -> InputItem | None:
        """Read the current version of an image into memory, or return None if it is incomplete."""
        if get_media_type(path) != "image":
            return None
        item = InputItem(path, "image")
        try:
            signature, content = item.get_file_signature(), InputFileStore().read_bytes(item)
            if item.get_file_signature() != signature or not any(content[-ZERO_TAIL_BYTES:]):
                return None
            if decode_image(content, render_options=RenderOptions(self._options.bands, self._options.value_range))[1]:
                return None
        except (InputError, MemoryError):
            return None
        file.file_signature = signature
        return SnapshotInput(path, "image", content=content, file_signature=signature)

    def _choose_stable_seconds(self, input_item: InputItem) -> float:
        """Test-decode the whole file, since a writer may pause and Windows preallocates a copy's full size."""
        try:
            stat_result = os.stat(input_item.label)
            # A copy preserves mtime but not ctime.
            if max(stat_result.st_mtime, stat_result.st_ctime) < self._start_time - PREEXISTING_AGE_SECONDS:
                return STABLE_SECONDS
            if input_item.media_type == "image":
                render_options = RenderOptions(self._options.bands, self._options.value_range)
                load = make_image_frame(input_item, InputFileStore(), render_options).load
                assert load is not None
                if load(skip_reservation)[1]:
                    return CORRUPT_STABLE_SECONDS
                return UNVERIFIED_STABLE_SECONDS if _has_trailing_zeros(input_item.label) else STABLE_SECONDS
            if has_multiple_pages(input_item.label):
                return UNVERIFIED_STABLE_SECONDS
            from .video.decoder import is_video_complete

            return STABLE_SECONDS if is_video_complete(input_item.label) else UNVERIFIED_STABLE_SECONDS
        except (InputError, OSError, MemoryError):
            return CORRUPT_STABLE_SECONDS

    def _assign_subdirectories(self, inputs: list[InputItem]) -> list[InputItem]:
        if self._options.recursive:
            assign_subdirectories(inputs, self._roots)
        return inputs


def _has_trailing_zeros(path: str) -> bool:
    """Some formats decode without an error while the end of a preallocated copy is still zeros."""
    with open(path, "rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - ZERO_TAIL_BYTES, 0))
        return not any(file.read())
