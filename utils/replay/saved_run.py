"""Reads a run directory for `--replay`.

candidates.jsonl lists the inputs in order, each with its file in candidates/SETUP/. candidates/SETUP.json is a
`CandidateSetup`.
"""

import json
import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import IO, Any

from ..config.options import Options
from ..core import log
from ..core.errors import UsageError, describe_error
from ..preprocess.model_interface import ModelConfigLike
from ..sources.discovery import InputListing, expand_home, list_inputs, normalize_source_name
from ..sources.still_images import group_into_sequences
from ..sources.url_labels import UrlLabels
from .manifest import (
    CANDIDATES_FORMAT_VERSION,
    SETUP_SCHEMA,
    CandidateSetup,
    SavedModel,
    compute_setup_id,
    resolve_replay_options,
)
from .records import (
    CANDIDATE_INDEX_FILENAME,
    CANDIDATES_DIRECTORY,
    INDEX_ENTRY_SCHEMA,
    MALFORMED_DATA_ERRORS,
    IndexEntry,
    entries_to_inputs,
    match_inputs_to_entries,
)


def find_candidates_directory(directory: Path, has_new_source: bool) -> Path:
    """Return `directory`, or if it holds a replay, the run that was replayed: a sibling, or at its recorded path.

    That run must have the replay's weights and, unless `has_new_source`, its source. Raises `UsageError` if none does.
    """
    if (directory / CANDIDATE_INDEX_FILENAME).is_file():
        return directory
    try:
        description = json.loads((directory / "run.json").read_bytes())
        former_path, source = Path(description["options"]["replay"]), description["options"]["source"]
        digests = [file["sha256"] for file in description["weights"]]
    except (OSError, *MALFORMED_DATA_ERRORS):
        return directory
    for origin in (directory.resolve().with_name(former_path.name), former_path):
        for setup_path in (origin / CANDIDATES_DIRECTORY).glob("*.json"):
            with suppress(OSError, *MALFORMED_DATA_ERRORS):
                setup = json.loads(setup_path.read_bytes())
                if list(setup["weights"].values()) == digests and (has_new_source or setup["source"] == source):
                    return origin
    raise UsageError(f"--replay: {directory} is a replay of {former_path}, which has moved: give that run's new path")


NEWER_FORMAT_MESSAGE = "written by a later lookonce; upgrade, or save the candidates again"
MAX_INDEX_BYTES = 1 << 30  # about five million inputs
MAX_LINE_BYTES = 64 << 20  # the line of an `--fps` video lists every image: about 500,000 paths
MAX_SETUP_BYTES = 16 << 20


class SavedRun:
    """A run with saved candidates, validated before any work starts. A corrupt candidate file fails only its input."""

    def __init__(
        self,
        options: Options,
        explicit_options: Collection[str],
        output_directories: Iterable[str],
        config_type: type[ModelConfigLike],
    ) -> None:
        """Read the index and the setups of `options.replay`.

        Args:
            options: The replay's options.
            explicit_options: The names of the options that the user passed, even at their default values.
            output_directories: The directories that `list_inputs` excludes.
            config_type: The `ModelConfig` class.

        Raises:
            UsageError: The run is missing, corrupt, of a newer format, or incompatible with `options`.
        """
        explicit_names = {
            *explicit_options,
            *(field.name for field in fields(options) if getattr(options, field.name) != field.default),
        }
        path = Path(expand_home(str(options.replay)))
        self._path = find_candidates_directory(
            path.parent if path.name == CANDIDATE_INDEX_FILENAME else path, "source" in explicit_names
        )
        entries = self._read_index()
        is_index_incomplete = len(entries) < sum(
            name.endswith(".bin") for _, _, names in os.walk(self._path / CANDIDATES_DIRECTORY) for name in names
        )
        setups = {name: self._read_setup(name) for name in dict.fromkeys(entry.setup_id for entry in entries)}
        latest = setups[entries[-1].setup_id]
        recursive, saved_as_frames = latest.options["recursive"], bool(latest.options["fps"])
        if "source" in explicit_names:
            listing = list_inputs(
                options.source, recursive, output_directories, options.trust_cert, as_sequence=saved_as_frames
            )
            UrlLabels(self._path, read_only=True).assign_labels(listing.inputs)
            listing.inputs[:] = inputs = match_inputs_to_entries(listing.inputs, entries)
            entries = [item.entry for item in inputs if item.entry]
            if listing.is_live or not entries:
                raise UsageError(f"--source: no file of the source has candidates in {self._path}")
        else:
            listing = InputListing(entries_to_inputs(entries), recursive)
        setup = self._merge_setups([setups[name] for name in dict.fromkeys(entry.setup_id for entry in entries)])
        try:
            self.model = SavedModel(setup, config_type)
        except TypeError:  # the model config has a key that this version does not know
            raise UsageError(f"{self._path}: {NEWER_FORMAT_MESSAGE}") from None
        replay_options = resolve_replay_options(options, explicit_names, setup, self.model.config)
        self.options = replace(replay_options, replay=os.path.realpath(self._path))
        if options.fps and not saved_as_frames:
            sequences = group_into_sequences(listing.inputs, normalize_source_name(replay_options.source), recursive)
            listing = replace(listing, inputs=sequences)
        self.listing = listing
        if options.conf_thres is None and setup.min_score > self.model.config.conf_thres:
            log.info(f"Using --conf-thres {setup.min_score:g}, which {self._path} was saved with")
        if self._read_status() not in ("finished", None) or not all(entry.is_complete for entry in entries):
            log.warning(f"{self._path} did not finish, so only the completed frames are replayed")
        elif is_index_incomplete:
            log.warning(
                f"{self._path / CANDIDATE_INDEX_FILENAME} does not list all the saved inputs, and only "
                "the listed ones are replayed"
            )

    def validate_inputs_exist(self) -> None:
        """Raise UsageError if none of the inputs exists. Outputs that need pixels require them."""
        inputs = self.listing.files
        if not any(item.address or os.path.exists(item.label) for item in inputs):
            advice = "pass their new path as --source, or use --nosave and only outputs that need no pixels"
            raise UsageError(f"{self._path}: the inputs, such as {inputs[0].label}, are missing: {advice}")

    def _read_index(self) -> list[IndexEntry]:
        path = self._path / CANDIDATE_INDEX_FILENAME
        if not os.path.isfile(path):
            raise UsageError(f"--replay: {self._path} is not the directory of a run with --save-candidates")
        entries, line = {}, b""
        with _open_limited(path, MAX_INDEX_BYTES) as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES + 1), b""), 1):
                if len(line) > MAX_LINE_BYTES:
                    raise UsageError(f"{path}: line {number} is longer than the limit of {MAX_LINE_BYTES >> 20} MB")
                if line.endswith(b"\n"):
                    entry = _parse_entry(line, path, number)
                    entries[entry.source] = entry
        # A killed run may leave a partial last line.
        if not entries or (not line.endswith(b"\n") and self._read_status() == "finished"):
            raise UsageError(f"{path}: the index is corrupt (truncated)")
        return list(entries.values())

    def _read_setup(self, name: str) -> CandidateSetup:
        path = self._path / CANDIDATES_DIRECTORY / f"{name}.json"
        with _open_limited(path, MAX_SETUP_BYTES) as file:
            data = file.read(MAX_SETUP_BYTES)
        if compute_setup_id(data) != name:
            raise UsageError(
                f"{path}: the setup is corrupt (checksum mismatch: expected {name}, got {compute_setup_id(data)})"
            )
        try:
            return SETUP_SCHEMA.deserialize(_parse_versioned_json(data, path))
        except UsageError:
            raise
        except MALFORMED_DATA_ERRORS:
            raise UsageError(f"{path}: the setup is corrupt (not a model description)") from None

    def _merge_setups(self, setups: Sequence[CandidateSetup]) -> CandidateSetup:
        """Merge the setups of runs that shared the directory. They may differ only in source and confidence."""
        if not all(map(setups[-1].is_compatible_with, setups)):
            raise UsageError(
                f"{self._path} holds runs of different models or settings: select one run's files with --source"
            )
        return setups[-1]._replace(min_score=max(setup.min_score for setup in setups))

    def _read_status(self) -> str | None:
        with suppress(OSError, *MALFORMED_DATA_ERRORS):
            return json.loads((self._path / "run.json").read_bytes())["status"]
        return None


@contextmanager
def _open_limited(path: Path, max_bytes: int) -> Iterator[IO[bytes]]:
    """Open `path` for reading. Raises UsageError if it is unreadable or larger than `max_bytes`."""
    try:
        with open(path, "rb") as file:
            if (size := os.fstat(file.fileno()).st_size) > max_bytes:
                raise UsageError(f"{path}: the file has {size:,} bytes, more than the limit of {max_bytes >> 20:,} MB")
            yield file
    except OSError as error:
        raise UsageError(f"{path}: {describe_error(error)}") from error


def _parse_entry(line: bytes, path: Path, line_number: int) -> IndexEntry:
    try:
        entry = INDEX_ENTRY_SCHEMA.deserialize(_parse_versioned_json(line, path))
        _validate_entry(entry)
    except UsageError:
        raise
    except MALFORMED_DATA_ERRORS:
        raise UsageError(f"{path}: the index is corrupt (at line {line_number})") from None
    return entry


def _parse_versioned_json(text: bytes, path: Path) -> dict[str, Any]:
    content = json.loads(text.decode())
    if content.pop("format") > CANDIDATES_FORMAT_VERSION:
        raise UsageError(f"{path}: {NEWER_FORMAT_MESSAGE}")
    return content


def _validate_entry(entry: IndexEntry) -> None:
    """Reject path traversal: a run directory is untrusted, and its paths must stay inside it and the new directory."""
    paths = f"/{entry.relative_path}/{entry.subdirectory}".replace(os.sep, "/")
    if (
        "/../" in f"{paths}/"
        or os.path.isabs(entry.subdirectory)
        or "\0" in "".join([paths, entry.source, *entry.sequence_images])
    ):
        raise ValueError(entry)
    if entry.media_type not in ("image", "video") or not entry.relative_path.startswith(
        f"{CANDIDATES_DIRECTORY}/{entry.setup_id}/"
    ):
        raise ValueError(entry)
