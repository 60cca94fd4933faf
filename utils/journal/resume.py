"""Reusing a run directory: `--resume`, and the checks that earlier outputs are compatible."""

import json
import os
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..config.options import Options, format_flag
from ..core.errors import UsageError
from ..core.redaction import redact_url
from ..sinks.tables import GEOJSON_TABLE, IMAGE_TABLE
from ..sinks.totals import Totals
from ..sources.frame import InputItem
from ..sources.media_types import MEDIA_TYPE_BY_SUFFIX, get_suffix
from ..storage.atomic_files import is_run_active
from ..storage.run_directory import RunDirectory
from ..storage.store import BACKUP_PREFIX
from .history import JournalIndex
from .journal_file import JournalFile
from .table_rows import GpsRedactor

# `--resume`: validating the options, and finding the pending inputs.


class RunManifest(NamedTuple):
    """The options and file contents that determine a run's results."""

    options: dict[str, Any]
    weight_digests: dict[Path, str]  # each file's SHA-256
    content_digests: dict[str, Any]  # by option; compared in place of the option's file paths
    calibration: dict[str, Any] | None = None  # the `--int8` calibration summary for run.json

    def to_json(self) -> dict[str, Any]:
        settings = {**self.options, "weights": list(self.weight_digests.values())}
        return json.loads(json.dumps({"settings": settings, "contents": self.content_digests}))

    def list_differences(self, previous_header: dict[str, Any]) -> list[str]:
        """Describe each difference from a run's journal header. A missing option counts as its default."""
        defaults = json.loads(json.dumps(Options().get_result_options()))
        previous, current = defaults | previous_header["settings"], self.to_json()
        had_old_default = "blur" not in previous_header["settings"] and previous["line_thickness"] == 3
        if had_old_default and self.options["line_thickness"] is None:
            previous["line_thickness"] = None  # up to 0.3.0, that was stored when the option was not given
        if previous["event_still"] == 20 and self.options["event_still"] is None:
            previous["event_still"] = None  # up to 0.4.0, that was stored when the option was not given
        previous["source"] = redact_url(previous["source"])  # earlier releases redacted less
        differences = []
        for name, value in current["settings"].items():
            by_content = name in previous_header.get("contents", ()) and name in self.content_digests
            changed = by_content and previous_header["contents"][name] != current["contents"][name]
            if name == "weights" and (changed or previous[name] != value):
                differences.append("--weights are other weights")
            elif name == "int8" and changed:
                differences.append("calibration.json is missing or replaced, and --int8 now has another calibration")
            elif name == "task":  # None means detect, the only task that early releases ran with a mask model
                if (task := previous[name] or "detect") != (value or "detect"):
                    differences.append(f"the saved results are for --task {task}")
            elif changed:
                differences.append(f"the content of {format_flag(name)} has changed")
            elif previous[name] != value and not by_content:
                differences.append(
                    f"{format_flag(name)} was {_format_option_value(previous[name])} and is now "
                    f"{_format_option_value(value)}"
                )
        return differences


def validate_resume_manifest(
    run_directory: RunDirectory, journal_index: JournalIndex, run_manifest: RunManifest
) -> None:
    """Raise UsageError unless `run_manifest` matches the last run of its source. Other sources are ignored."""
    runs = list(journal_index.run_headers.values())
    runs = [run for run in runs if run["settings"].get("source") == run_manifest.options["source"]] or runs
    if runs and (differences := run_manifest.list_differences(runs[-1])):
        raise UsageError(f"{run_directory.path}: cannot resume: {'; '.join(differences)}")


def find_pending_inputs(
    inputs: Sequence[InputItem],
    run_directory: RunDirectory,
    journal_index: JournalIndex,
    run_ids: Collection[str],
    options: Options,
) -> tuple[list[InputItem], Totals]:
    """Return the inputs that no run in `run_ids` has completed, and the totals of the others."""

    def is_intact(name: str) -> bool:
        """Return whether an output file exists with content. A power failure can leave it empty."""
        try:
            size = os.path.getsize(run_directory.get_absolute_path(name))
        except OSError:
            return options.watch  # a consumer that removes a watch's results must not receive them twice
        return (
            size > 0
            or name.startswith(("dataset/labels/", "mot/"))
            or (options.save_empty and name.startswith("labels/"))
        )

    pending, completed_totals = [], Totals()
    needs_json = options.json and not options.watch  # the lines of a skipped input are printed from the journal
    for item in inputs:
        totals, files = journal_index.get_finished_result(item.label, item.get_file_signature(), run_ids)
        if totals and item.address and _has_lost_location(item.label, journal_index):
            pending.append(item)
        elif (
            totals and all(map(is_intact, files)) and (not needs_json or any(journal_index.read_json_lines(item.label)))
        ):
            completed_totals.add(totals)
        else:
            pending.append(item)
    return pending, completed_totals


def _has_lost_location(url: str, journal_index: JournalIndex) -> bool:
    """Return whether the location of `url` was only in the memory of a run that was killed before it wrote its map."""
    attempt = journal_index.get_current_attempt(url, GEOJSON_TABLE)
    if attempt is None or attempt.run_id not in journal_index.unfinished_run_ids:
        return False
    rows = map(json.loads, journal_index.iter_rows(url, GEOJSON_TABLE))
    return any("properties" in row and "location" not in row for row in rows)


def _format_option_value(value: Any) -> str:
    if value is None or value is False or value == []:
        return "not given"
    return "given" if value is True else json.dumps(value)


# `--blur` in a reused directory: no remaining file, including hidden ones, may show the objects.

# Suffixes of the output types that contain no pixels.
NON_IMAGE_OUTPUT_SUFFIXES = (
    "labels",
    "candidates",
    "mot",
    ".csv",
    ".json",
    ".jsonl",
    ".geojson",
    "downloads",
)
REPORT_FILENAME = "report.html"
REPORT_NAME_PATTERN = re.compile(r"report([_~].*)?\.html")
REPORT_LINK = b'"original":"file:'  # to an unblurred input, in a report of release 0.4.0
FILENAME_TIMESTAMP_PATTERN = re.compile(r"_\d{8}T\d{6}\.\d{3}[+-]\d{4}")  # of a camera's files, which no journal lists
BACKUP_DIRECTORY_PATTERN = re.compile(rf"^{BACKUP_PREFIX}[^/]+/")


def validate_no_unblurred_outputs(
    run_directory: RunDirectory, file: JournalFile, run_manifest: RunManifest, gps_redactor: GpsRedactor
) -> None:
    """Raise UsageError if an image may be unblurred. Otherwise remove the reports and hidden data that expose."""
    journal_index, current = file.index, run_manifest.to_json()["settings"]
    safe_runs = {
        run for run, header in journal_index.run_headers.items() if _blurs_classes(header["settings"], current)
    }
    unsafe_runs = {
        run for run, header in journal_index.run_headers.items() if run not in safe_runs and _saves_pixels(header)
    }
    if any(is_run_active(run_directory.path, run) for run in unsafe_runs):
        raise UsageError(f"{run_directory.path}: a run without this --blur is writing there: use another --name")
    reports = []
    for path in _list_exposing_files(run_directory, journal_index, safe_runs, bool(unsafe_runs)):
        if not (REPORT_NAME_PATTERN.fullmatch(path) and run_directory.find_entry(path)):
            raise UsageError(
                f"{run_directory.path}: images saved without this --blur would remain "
                f"(such as {path}): use another --name, or empty the directory"
            )
        reports.append(path)
    for path in reports:
        run_directory.remove_file(path)
    run_directory.remove_partial_files()
    gps_redactor.read_table(run_directory.get_absolute_path(IMAGE_TABLE))
    file.filter_records(lambda record: _redact_record(record, unsafe_runs, gps_redactor))


def _list_exposing_files(
    run_directory: RunDirectory, journal_index: JournalIndex, safe_runs: set[str], has_unsafe_runs: bool
) -> Iterator[str]:
    root, journaled = Path(run_directory.get_absolute_path("")), None
    has_only_safe_runs = not has_unsafe_runs and any(_saves_pixels(journal_index.run_headers[run]) for run in safe_runs)
    for path in sorted(root.rglob("*")):
        name = path.relative_to(root).as_posix()
        if name in run_directory.protected_paths or path.is_dir():
            continue
        if REPORT_NAME_PATTERN.fullmatch(path.name) and os.path.isfile(path):
            with run_directory.wrap_write_errors(name):
                entry = run_directory.find_entry(name)
                if (entry and entry.run_id not in safe_runs) or REPORT_LINK in path.read_bytes():
                    yield name
        elif get_suffix(name) in MEDIA_TYPE_BY_SUFFIX or name.endswith(".npy"):
            if run_directory.manifest.get_entries(name):
                is_safe = (entry := run_directory.find_entry(name)) is not None and entry.run_id in safe_runs
            else:  # from a release without a manifest
                journaled = {x for _, x in journal_index.list_files()} if journaled is None else journaled
                is_known = (
                    BACKUP_DIRECTORY_PATTERN.sub("", name) in journaled
                    or FILENAME_TIMESTAMP_PATTERN.search(name) is not None
                )
                is_safe = has_only_safe_runs and is_known
            if not is_safe:
                yield name


def _redact_record(record: dict[str, Any], unsafe_runs: set[str], gps_redactor: GpsRedactor) -> dict[str, Any]:
    """Drop the report rows of `unsafe_runs`, the locations of rasters, and the positions of releases up to 0.4.0."""
    if not (rows := dict(record.get("rows", ()))):
        return record
    if record["run"] in unsafe_runs:
        rows.pop(REPORT_FILENAME, None)
    if IMAGE_TABLE in rows:
        rows[IMAGE_TABLE] = gps_redactor.redact_row(rows[IMAGE_TABLE])
    if GEOJSON_TABLE in rows:
        rows[GEOJSON_TABLE] = json.dumps({k: v for k, v in json.loads(rows[GEOJSON_TABLE]).items() if k != "location"})
    return record | {"rows": rows}


def _saves_pixels(header: dict[str, Any]) -> bool:
    return not all(output_type.endswith(NON_IMAGE_OUTPUT_SUFFIXES) for output_type in header["kinds"])


def _blurs_classes(previous: dict[str, Any], current: dict[str, Any]) -> bool:
    """Return whether the `previous` settings blur every class that the `current` ones do."""
    if not previous.get("blur"):
        return False
    # None is all
    blurred, required = (
        settings["classes"] if settings["blur"] is True else settings["blur"] for settings in (previous, current)
    )
    return blurred is None or (required is not None and set(required) <= set(blurred))


# A dataset has one class list, so it must not mix labels from models with different classes.


def validate_dataset_classes(
    run_directory: RunDirectory,
    journal_index: JournalIndex,
    digest: str,
    output_types: Collection[str],
    inputs: Sequence[InputItem],
) -> None:
    """Raise UsageError unless this run replaces every dataset output of models with other classes.

    `digest` is `compute_classes_digest` of this run's model.
    """
    if not os.path.isdir(run_directory.get_absolute_path("dataset/images")):
        return
    reprocessed = {item.label for item in inputs}
    for run, header in journal_index.run_headers.items():
        if header.get("contents", {}).get("dataset", digest) == digest:
            continue
        sources = [
            source
            for source, attempts in journal_index.attempts.items()
            if any(attempt.run_id == run for attempt in attempts)
        ]
        remaining = (
            source
            for output_type in header["kinds"]
            if output_type.startswith("dataset/")
            for source in sources
            if (source not in reprocessed or output_type not in output_types)
            and (x := journal_index.get_current_attempt(source, output_type))
            and x.run_id == run
        )
        # Live frames are not in the journal index, and no run replaces them.
        if source := next(remaining, None) if sources else header["settings"]["source"]:
            raise UsageError(
                f"{run_directory.path / 'dataset'}: a model with other classes labeled {source}, which would stay; "
                "use another --name"
            )
