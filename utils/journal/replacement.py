"""Reprocessing an input. New files are deferred until their progress reaches that of the old ones."""

import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cache
from pathlib import Path

from ..sinks.base import COPY_OUTPUT_TYPES, get_file_provenance
from ..sinks.dataset.paths import DATASET_IMAGES_DIRECTORY
from ..sinks.files import CropSink, LabelSink
from ..sinks.tables import YOLOV5_TABLE
from ..sinks.video import VideoSink
from ..sources.frame import InputItem
from ..storage.atomic_files import is_run_active
from ..storage.manifest import UNKNOWN_CONTENT, Fingerprint, fingerprint_source, starts_with_content
from ..storage.output_paths import get_output_paths
from ..storage.run_directory import RunDirectory, truncate_filename
from .dataset_edits import DatasetEdits
from .history import COMPLETE_PROGRESS, AttemptProgress, JournalIndex
from .journal_file import JournalFile

# A different file at the path of an earlier input, as on the next memory card.
#
# If the earlier input was copied to sorted/ or dataset/, that may be its last copy. Its results then move to another
# journal key, so that the new file is a new source with its own output paths and rows.


def retire_replaced_sources(inputs: Iterable[InputItem], run_directory: RunDirectory, file: JournalFile) -> bool:
    """Re-key the earlier results of each of `inputs` whose content has changed. Return whether there were any."""
    journal_index, has_retired = file.index, False
    if not any(
        output_type in header["kinds"]
        for header in journal_index.run_headers.values()
        for output_type in COPY_OUTPUT_TYPES
    ):
        return False
    for item in inputs:
        if item.label in journal_index.attempts and (
            version := _find_replaced_version(item, run_directory, journal_index)
        ):
            file.append_records({"rename": [item.label, _get_version_key(item.label, version)]})
            if (key := _get_version_key(item.label, fingerprint_source(item.label))) in journal_index.attempts:
                file.append_records({"rename": [key, item.label]})  # an earlier version has returned
            journal_index.read_new_records()
            has_retired = True
    return has_retired


def relabel_redacted_urls(inputs: Iterable[InputItem], file: JournalFile) -> None:
    """Re-key the results of URLs that an earlier release stored in full, and that are now redacted."""
    attempts = file.index.attempts
    for item in inputs if attempts else ():
        if item.address in attempts and item.label not in attempts:
            file.append_records({"rename": [item.address, item.label]})
            file.index.read_new_records()


def _find_replaced_version(
    input_item: InputItem, run_directory: RunDirectory, journal_index: JournalIndex
) -> Fingerprint | None:
    """Return what identifies the content that was copied, if `input_item` now has other content."""
    for output_type in COPY_OUTPUT_TYPES if (file_signature := input_item.get_file_signature()) else ():
        if (attempt := journal_index.get_current_attempt(input_item.label, output_type)) and (
            copies := journal_index.get_output_files(input_item.label, output_type)
        ):
            entries = (
                entry for entry in run_directory.manifest.get_entries(min(copies)) if entry.run_id == attempt.run_id
            )
            original = next((entry.provenance.original for entry in entries), None)
            if original and original != UNKNOWN_CONTENT:
                if not starts_with_content(input_item.label, original):
                    return original
            # From a release without a manifest, or a sequence.
            elif attempt.file_signature and attempt.file_signature != file_signature:
                return attempt.file_signature[0], attempt.file_signature[1]
    return None


def _get_version_key(source: str, version: Fingerprint) -> str:
    """Return the journal key of a replaced version. The key ends with `source`, to keep its base name."""
    return f"version {version[0]}-{version[1]:x} of {source}"


# Removing the results that a killed or stopped run wrote but never recorded in the journal.


def remove_orphans(run_directory: RunDirectory, journal_index: JournalIndex) -> None:
    """Remove unedited files that interrupted runs wrote but did not journal, since no rerun would replace them."""
    interrupted = {
        run
        for run in journal_index.run_headers.keys() - journal_index.completed_run_ids
        if not is_run_active(run_directory.path, run)
    }
    if not interrupted:
        return
    entries = run_directory.manifest.list_entries()
    candidates = {
        path
        for path, path_entries in entries.items()
        if any(entry.run_id in interrupted and entry.provenance.source for entry in path_entries)
    }
    if candidates:
        candidates.difference_update(path for _, path in journal_index.list_files())
    for path in candidates:
        if (entry := run_directory.find_entry(path)) and entry.run_id in interrupted:
            run_directory.remove_file(path)


UNJOURNALED_PROGRESS = COMPLETE_PROGRESS  # assumed for YOLOv5's outputs, which no journal describes


def mark_deferred_outputs(
    inputs: Iterable[InputItem],
    output_types: Collection[str],
    run_directory: RunDirectory,
    journal_index: JournalIndex,
    imported_names: Collection[str],
) -> None:
    """Set each input's `deferred_outputs` to the output types for which it already has results.

    `imported_names` are the image names in a predictions.csv from YOLOv5.
    """
    intern_set = cache(frozenset[str])  # a million inputs need only a few sets
    for item in inputs:
        if item.media_type == "stream":
            continue
        existing_types = [
            output_type for output_type in output_types if journal_index.get_current_attempt(item.label, output_type)
        ]
        if DATASET_IMAGES_DIRECTORY in existing_types:
            existing_types += [output_type for output_type in output_types if output_type.startswith("dataset/")]
        if item.filename in imported_names:
            existing_types.append(YOLOV5_TABLE)
        if item.media_type == "video" and os.path.exists(
            run_directory.get_absolute_path(truncate_filename(get_output_paths(item).media_path))
        ):
            existing_types.append(VideoSink.output_type)
        item.deferred_outputs = intern_set(
            tuple(output_type for output_type in output_types if output_type in existing_types)
        )


def resolve_deferred_outputs(
    source: str,
    file_signature: list[int] | None,
    deferred_files: Mapping[str, Collection[str]],
    progress: AttemptProgress,
    run_directory: RunDirectory,
    journal_index: JournalIndex,
    dataset_edits: DatasetEdits | None,
) -> list[str]:
    """Publish or discard `deferred_files`, which are keyed by output type. Return the discarded output types."""
    if not progress.is_complete:
        journal_index.read_new_records()  # a concurrent run may have made more progress

    def should_discard(output_type: str) -> bool:
        previous = journal_index.get_current_attempt(source, output_type)
        is_shorter = progress < (previous.progress if previous else UNJOURNALED_PROGRESS)
        needs_file = output_type == VideoSink.output_type and (
            previous is None or journal_index.assigned_paths[source][0] != "image"
        )
        return is_shorter and not _are_outputs_missing(
            needs_file, journal_index.get_output_files(source, output_type), deferred_files[output_type], run_directory
        )

    # A dataset's formats follow its images, so that they agree.
    discarded_types = [
        output_type
        for output_type in deferred_files
        if should_discard(
            DATASET_IMAGES_DIRECTORY
            if output_type.startswith("dataset/") and DATASET_IMAGES_DIRECTORY in deferred_files
            else output_type
        )
    ]
    preserved = (
        dataset_edits.find_preserved_files(source, deferred_files)
        if dataset_edits and DATASET_IMAGES_DIRECTORY not in discarded_types
        else ()
    )
    for output_type, files in deferred_files.items():
        discarded = set(files) if output_type in discarded_types else set(files).intersection(preserved)
        for name in discarded:
            run_directory.discard_deferred(name)
        if output_type not in discarded_types:
            previous, journaled = (
                journal_index.get_current_attempt(source, output_type),
                journal_index.get_output_files(source, output_type),
            )
            run_directory.publish_files(
                set(files) - discarded, get_file_provenance(source, output_type, file_signature)
            )
            if previous and not previous.is_finished:
                journaled.update(_find_frame_outputs(source, output_type, run_directory, journal_index))
            for stale in journaled.difference(files):
                run_directory.remove_file(stale)
    return discarded_types


def _are_outputs_missing(
    needs_file: bool, journaled_files: Collection[str], new_files: Collection[str], run_directory: RunDirectory
) -> bool:
    """Return whether the user has deleted the earlier files, or a killed run never wrote its video."""
    had_files = bool(journaled_files) or needs_file
    return had_files and not any(
        os.path.exists(run_directory.get_absolute_path(name)) for name in (*journaled_files, *new_files)
    )


def _find_frame_outputs(
    source: str, output_type: str, run_directory: RunDirectory, journal_index: JournalIndex
) -> Iterator[str]:
    """Yield a video's per-frame files on disk, since a killed run wrote more than its journal lists."""
    output_paths = journal_index.assigned_paths[source][1]
    flat_stem = re.escape(output_paths.label_stem.replace("/", "__"))
    patterns = {
        LabelSink.output_type: rf"labels/({re.escape(output_paths.label_stem)}_\d+)\.txt",
        CropSink.output_type: rf"crops/[^/]+/({re.escape(output_paths.crop_stem)}(?:-\d+)?)\.jpg",
        "thumbnails": rf"thumbnails/({re.escape(output_paths.label_stem)}_\d+)(?:\.[0-9a-f]{{8}})?\.jpg",
        "dataset/images": rf"dataset/images/(?:[^/]+/)?({flat_stem}_\d+)\.(?:jpg|png)",
        "dataset/labels": rf"dataset/labels/({flat_stem}_\d+)\.txt",
    }
    if output_type in patterns:
        root = Path(run_directory.get_absolute_path(""))
        other_paths = (other for label, (_, other) in journal_index.assigned_paths.items() if label != source)
        other_stems = {
            other.crop_stem if output_type == CropSink.output_type else other.label_stem for other in other_paths
        }
        if output_type.startswith("dataset/"):
            other_stems = {name.replace("/", "__") for name in other_stems}
        for path in (root / output_type).rglob("*"):
            match = re.fullmatch(patterns[output_type], path.relative_to(root).as_posix())
            if match and match[1] not in other_stems:
                yield match[0]
