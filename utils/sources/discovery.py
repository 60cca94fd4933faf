"""Resolution of `--source` to a list of inputs, before processing starts."""

import glob
import os
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from ..config.options import STDIN_SOURCE, Options
from ..config.text_files import read_source_list
from ..core.errors import UsageError, describe_error
from ..core.redaction import redact_url
from ..core.special_files import describe_special_path
from .frame import InputItem, MediaType
from .live.registry import CAMERA_PATTERN, is_url_or_camera
from .local_files import validate_trust_cert
from .media_types import (
    HTTP_URL_PATTERN,
    MEDIA_TYPE_BY_SUFFIX,
    URL_PATTERN,
    get_media_type,
    get_suffix,
    is_list_file,
    sniff_media_type,
)
from .still_images import group_into_sequences

# Lowercase names of the system files that Windows, macOS, Linux and Synology create.
SYSTEM_FILE_PATTERN = re.compile(
    r"(eh)?thumbs\.db|desktop\.ini|\$recycle\.bin|system volume information|__macosx|icon\r|lost\+found|@eadir"
)


class DirectoryScanner:
    """Calls `on_file` for each image and video, and counts skipped entries. `excluded` directories are not entered."""

    def __init__(
        self,
        recursive: bool,
        excluded: Iterable[str],
        on_file: Callable[[str, MediaType], None],
        get_media_type: Callable[[str], MediaType | None] = get_media_type,
    ) -> None:
        self._get_media_type = get_media_type
        self.roots: set[str] = set()  # the real path of each directory in which a scan started
        self.skipped_by_suffix: Counter[str] = Counter()
        self.skipped_directory_count = 0
        self._recursive, self._excluded, self._on_file = recursive, set(map(os.path.realpath, excluded)), on_file

    def scan_directory(self, directory: str) -> None:
        real_path = os.path.realpath(directory)
        self.roots.add(real_path)
        try:
            self._scan_children(real_path, (real_path,))
        except OSError as error:
            raise UsageError(f"{real_path}: {describe_error(error)}") from error

    def scan_pattern(self, pattern: str) -> bool:
        """Scan the matches of a glob and return whether there are any. Existing parent directories are literals."""
        root = next(parent for parent in Path(pattern).absolute().parents if os.path.isdir(parent))
        real_path, relative_pattern = os.path.realpath(root), str(Path(pattern).absolute().relative_to(root))
        self.roots.add(real_path)
        # A pattern rooted inside an excluded directory explicitly selects its files.
        excluded = tuple(
            directory + os.sep for directory in self._excluded if not Path(real_path).is_relative_to(directory)
        )
        is_in_output_directory = cache(
            lambda relative_path: any(
                _is_output_directory(os.path.join(real_path, directory))
                for directory in (relative_path, *relative_path.parents)[:-1]
            )
        )
        matches = sorted(glob.glob(relative_pattern, root_dir=real_path, recursive=True))
        for match in matches:
            path = os.path.join(real_path, match)
            if not any(map(_is_hidden, Path(match).parts)) and not (
                path.startswith(excluded) or is_in_output_directory(Path(match).parent)
            ):
                self._visit_path(path, os.path.isdir(path), os.path.isfile(path), ())
        return bool(matches)

    def _scan_children(self, directory: str, ancestors: tuple[str, ...]) -> None:
        """`ancestors` holds the real paths of `directory` and its parents, to detect symlink cycles."""
        with os.scandir(directory) as entries:
            children = sorted(_classify_entry(entry) for entry in entries if not _is_hidden(entry.name))
        for path, is_directory, is_file in children:
            self._visit_path(path, is_directory, is_file, ancestors)

    def _visit_path(self, path: str, is_directory: bool, is_file: bool, ancestors: tuple[str, ...]) -> None:
        if is_directory:
            real_path = os.path.realpath(path)
            if (
                not self._recursive
                or real_path in ancestors
                or real_path in self._excluded
                or _is_output_directory(real_path)
            ):
                self.skipped_directory_count += 1
                return
            try:
                self._scan_children(path, (*ancestors, real_path))
            except OSError:
                self._on_file(path, "image")  # reading the path fails with the same error, which is reported
        # A broken symlink is passed on, so that reading it reports the error.
        elif (is_file or not os.path.exists(path)) and (media_type := self._get_media_type(path)):
            self._on_file(path, media_type)
        else:
            self.skipped_by_suffix[get_suffix(path) or "no suffix"] += 1


def _classify_entry(entry: os.DirEntry[str]) -> tuple[str, bool, bool]:
    """Return (path, is_directory, is_file)."""
    if entry.is_symlink():  # DirEntry's methods raise for a symlink loop
        return entry.path, os.path.isdir(entry), os.path.isfile(entry)
    return entry.path, entry.is_dir(), entry.is_file()


def get_output_marker_path(directory: str) -> str:
    """Return the path of the marker file that excludes an output directory, such as sorted/, from scans."""
    parent, name = os.path.split(directory)
    return os.path.join(parent, f".{name}.lookonce")


def _is_output_directory(directory: str) -> bool:
    return os.path.exists(get_output_marker_path(directory))


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name.endswith("Zone.Identifier") or bool(SYSTEM_FILE_PATTERN.fullmatch(name.lower()))


def assign_subdirectories(inputs: Iterable[InputItem], roots: Iterable[str]) -> None:
    """Set each local file's `subdirectory`, relative to the common parent of `roots`."""
    try:
        prefix_length = len(os.path.join(os.path.commonpath(list(roots)), ""))
    except ValueError:  # only URLs, or several drives
        return
    for item in inputs:
        if item.address is None:
            subdirectory = os.path.join(os.path.dirname(item.label), "")[prefix_length:]
            item.subdirectory = sys.intern(subdirectory.replace(os.sep, "/"))


@dataclass
class InputListing:
    """The inputs of a run, and counts of the entries that were skipped."""

    inputs: list[InputItem]
    recursive: bool
    skipped_by_suffix: Counter[str] = field(default_factory=Counter)
    skipped_directory_count: int = 0

    @property
    def has_dynamic_inputs(self) -> bool:
        """Whether inputs arrive during the run, and so are not listed."""
        return not self.inputs

    @property
    def files(self) -> list[InputItem]:
        """The inputs, with each `--fps` sequence expanded to its images."""
        return [file for item in self.inputs for file in item.sequence_images or (item,)]

    @property
    def is_live(self) -> bool:
        return not self.has_dynamic_inputs and self.inputs[0].media_type == "stream"


def expand_home(path: str) -> str:
    return path if os.path.exists(path) else os.path.expanduser(path)


def normalize_source_name(source: str) -> str:
    """Return a form of `source` that is independent of the working directory and has no secrets."""
    if source == STDIN_SOURCE:
        return source
    if os.path.exists(source) or not (URL_PATTERN.match(source) or CAMERA_PATTERN.fullmatch(source)):
        return os.path.realpath(os.path.expanduser(source))
    return redact_url(source) if URL_PATTERN.match(source) else source


def list_inputs(
    source: str | Sequence[str],
    recursive: bool = False,
    excluded_directories: Iterable[str] = (),
    trust_cert: str | None = None,
    timeout_seconds: float | None = None,
    as_sequence: bool = False,
) -> InputListing:
    """List and number the inputs of `source`: images before videos, each sorted, as in YOLOv5.

    Args:
        source: A path, glob, list file, URL or camera, or a sequence of paths and URLs.
        recursive: Scan subdirectories, and set each input's `subdirectory`.
        excluded_directories: Directories that are not scanned.
        trust_cert: The path of a PEM file with certificates to trust.
        timeout_seconds: Lowers the timeout for probing the media types of URLs.
        as_sequence: Group the images into videos, for `--fps`.

    Raises:
        UsageError: `source` is invalid, has no images or videos, or mixes cameras and files.
    """
    validate_trust_cert(trust_cert)
    collector = _InputCollector(recursive, excluded_directories)
    if not isinstance(source, str):
        name = "the list"
        for entry in source:
            collector.add_entry(entry)
    else:
        name = expand_home(source)
        if is_list_file(name):
            collector.add_list_file(name)
        else:
            collector.add_entry(name, is_only_source=True)
    collector.resolve_media_types(trust_cert, timeout_seconds)

    inputs, scanner = sorted(collector.inputs.values(), key=lambda item: item.media_type), collector.scanner
    media_types = {item.media_type for item in inputs}
    if not media_types:
        hint = (
            " (add --recursive to scan its subdirectories)" if scanner.skipped_directory_count and not recursive else ""
        )
        raise UsageError(f"{name}: no images or videos found{hint}")
    if "stream" in media_types and len(media_types) > 1:
        raise UsageError(f"{name}: cannot mix both cameras and files in one run")
    if recursive:
        assign_subdirectories(inputs, scanner.roots)
    for number, item in enumerate(inputs, 1):
        item.number = number
    if as_sequence:
        inputs = group_into_sequences(
            inputs, normalize_source_name(source) if isinstance(source, str) else None, recursive
        )
    return InputListing(inputs, recursive, scanner.skipped_by_suffix, scanner.skipped_directory_count)


def list_stdin_entry(entry: str, options: Options, excluded_directories: Iterable[str]) -> list[InputItem]:
    """List the inputs for one line of stdin. An invalid entry or a camera becomes an input that fails when read."""
    collector = _InputCollector(options.recursive, excluded_directories)
    collector.add_entry(expand_home(entry))
    collector.resolve_media_types(options.trust_cert, options.duration)
    inputs = list(collector.inputs.values())
    for item in inputs:
        if item.media_type == "stream":
            item.media_type, item.address = "video", item.address if URL_PATTERN.match(entry) else None
    if options.recursive:
        assign_subdirectories(inputs, collector.scanner.roots)
    return inputs


class _InputCollector:
    def __init__(self, recursive: bool, excluded: Iterable[str]) -> None:
        self.inputs: dict[str, InputItem] = {}  # by path or address, to deduplicate
        self.scanner = DirectoryScanner(recursive, excluded, self._add_file)
        self._label_counts: Counter[str] = Counter()
        self._unresolved_urls: list[InputItem] = []  # media type depends on the response
        self._unresolved_devices: list[InputItem] = []  # cameras only if no file is listed

    def resolve_media_types(self, trust_cert: str | None, timeout_seconds: float | None) -> None:
        if self._unresolved_urls:
            from .url_probe import resolve_url_media_types

            unresolved = {*self._unresolved_urls, *self._unresolved_devices}
            other_media_types = {item.media_type for item in self.inputs.values() if item not in unresolved}
            resolve_url_media_types(self._unresolved_urls, other_media_types, trust_cert, timeout_seconds)
        if self._unresolved_devices and any(item.media_type != "stream" for item in self.inputs.values()):
            for item in self._unresolved_devices:
                item.media_type, item.address = "image", None

    def add_list_file(self, path: str) -> None:
        """Resolve relative entries against the working directory, as YOLOv5 does, or else the list's directory."""
        entries = read_source_list(path)
        is_stream_list, list_directory = path.lower().endswith(".streams"), os.path.dirname(path)
        preserves_order = is_stream_list or any(map(is_url_or_camera, entries))
        for entry in entries if preserves_order else sorted(entries):
            variants = (expand_home(entry), entry.replace("\\", "/"))
            existing_path = next(
                filter(os.path.exists, (*variants, *(os.path.join(list_directory, variant) for variant in variants))),
                None,
            )
            if existing_path is None and entry.startswith("#"):
                continue
            if is_stream_list:
                self._add_address(existing_path or entry)
            else:
                self.add_entry(existing_path or variants[0])

    def add_entry(self, entry: str, is_only_source: bool = False) -> None:
        """An invalid entry raises UsageError if `is_only_source`. Otherwise it becomes an input that fails."""
        if is_url_or_camera(entry):
            item = self._add_address(entry)
            if item and HTTP_URL_PATTERN.match(entry):
                self._unresolved_urls.append(item)
            elif item and os.path.exists(entry) and not CAMERA_PATTERN.fullmatch(os.path.realpath(entry)):
                self._unresolved_devices.append(item)
        elif os.path.isdir(entry):
            self.scanner.scan_directory(entry)
        elif os.path.isfile(entry):
            path = os.path.realpath(entry)
            self._add_explicit_file(
                path, get_media_type(path) or (sniff_media_type(path) if is_only_source else "image")
            )
        elif error_message := describe_special_path(entry):
            if is_only_source:
                raise UsageError(f"{entry}: {error_message}")
            self._add_explicit_file(os.path.abspath(entry), MEDIA_TYPE_BY_SUFFIX.get(get_suffix(entry), "image"))
        elif not (glob.has_magic(entry) and self.scanner.scan_pattern(entry)):
            if is_only_source:
                reason = "nothing matches" if glob.has_magic(entry) else "no such file, directory or camera"
                raise UsageError(f"{redact_url(entry) or '--source'}: {reason}")
            label = entry if redact_url(entry) == entry else self._make_unique_label(entry)  # may be a mistyped URL
            self._add_explicit_file(os.path.realpath(label), MEDIA_TYPE_BY_SUFFIX.get(get_suffix(label), "image"))

    def _add_explicit_file(self, path: str, media_type: MediaType) -> None:
        self.scanner.roots.add(os.path.dirname(path))
        self._add_file(path, media_type)

    def _add_file(self, path: str, media_type: MediaType) -> None:
        self.inputs.setdefault(path, InputItem(path, media_type))

    def _add_address(self, address: str) -> InputItem | None:
        """Return the new input, or None if `address` is already listed."""
        if address in self.inputs:
            return None
        label = address if os.path.exists(address) else self._make_unique_label(address)
        self.inputs[address] = InputItem(label, "stream", address=address)
        return self.inputs[address]

    def _make_unique_label(self, address: str) -> str:
        label = redact_url(address)
        self._label_counts[label] += 1  # URLs may differ only in their secrets
        return label if self._label_counts[label] == 1 else f"{label} ({self._label_counts[label]})"
