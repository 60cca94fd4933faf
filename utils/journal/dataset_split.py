"""Splitting a dataset into the subsets `train` and `val`.

The lists train.txt and val.txt hold the assignment, so images and labels keep their paths. The unit of assignment is a
group: one image, or all frames of one video or camera.
"""

import hashlib
import json
import os
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

from ..core import log
from ..postprocess.registry import TASK_HANDLERS
from ..sinks.base import RunState
from ..sinks.dataset.paths import COCO_TABLE, DATASET_IMAGES_DIRECTORY, list_images
from ..sources.media_types import MEDIA_TYPE_BY_SUFFIX, get_suffix
from ..storage.manifest import fingerprint_file
from ..storage.run_directory import RunDirectory
from .history import JournalIndex

SUBSETS = ("train", "val")
IMAGE_LINE_PREFIX = "./images/"  # trainers resolve ./ against the list's directory
CAMERA_FRAME_PATTERN = re.compile(r"_\d{8}T\d{6}\.\d{3}[+-]\d{4}_\d+.*")  # a timestamp and a frame number


def write_dataset_split(run_directory: RunDirectory, journal_index: JournalIndex, run_state: RunState) -> None:
    """Update the subsets' lists, COCO files and class directories for the images on disk.

    A `val_fraction` of 0 removes them. The caller must hold the journal's lock. Raises OutputError if a write fails.
    """
    options, is_classifier = run_state.options, TASK_HANDLERS[run_state.model.config.task].is_classifier
    if not options.val_fraction:
        for subset in SUBSETS:
            run_directory.remove_file(f"dataset/{subset}.txt")
            run_directory.remove_file(f"dataset/{subset}.json")
            _sync_class_directories(run_directory, subset, ())
        return
    images = list_images(run_directory.get_absolute_path(DATASET_IMAGES_DIRECTORY))
    images = {name: path for name, path in images.items() if MEDIA_TYPE_BY_SUFFIX.get(get_suffix(name)) == "image"}
    group_by_name = _group_images(images, journal_index)
    previous_lines = {subset: _read_list(run_directory, subset) for subset in SUBSETS}
    previous_subsets = {posixpath.basename(line): subset for subset in SUBSETS for line in previous_lines[subset]}
    votes: dict[str, Counter[str]] = defaultdict(Counter)
    for name, path in images.items():
        directory = "" if is_classifier else posixpath.dirname(path)  # the user may have made images/val/
        if previous_subset := directory if directory in SUBSETS else previous_subsets.get(name):
            votes[group_by_name[name]][previous_subset] += 1
    is_unbounded = run_state.is_live or options.watch  # stopping is then the normal end
    is_finished = run_state.status == "finished" or (run_state.status == "stopped" and is_unbounded)
    subset_by_group = assign_subsets(set(group_by_name.values()), votes, options.val_fraction, is_finished)
    for subset in SUBSETS:
        paths = sorted(path for name, path in images.items() if subset_by_group[group_by_name[name]] == subset)
        external_lines = [
            line
            for line in previous_lines[subset]
            if not line.startswith(IMAGE_LINE_PREFIX) and posixpath.basename(line) not in images
        ]
        lines = [IMAGE_LINE_PREFIX + path for path in paths] + external_lines
        run_directory.write_atomic(
            f"dataset/{subset}.txt", ["".join(line + "\n" for line in lines).encode(errors="surrogateescape")]
        )
        _sync_class_directories(run_directory, subset, paths if is_classifier else ())
        if is_finished and images and not lines:
            log.warning(
                f"dataset/{subset}.txt is empty, since a split needs at least 2 images or videos; "
                "add more with --exist-ok, or use --val-fraction 0"
            )
        elif run_state.status == "stopped" and images and not lines:
            log.warning(f"dataset/{subset}.txt is empty, since the run stopped early; --resume continues it")
    if "coco" in options.save_dataset:
        _write_coco_subsets(run_directory, {name: subset_by_group[group] for name, group in group_by_name.items()})


def assign_subsets(
    groups: Collection[str], votes: Mapping[str, Counter[str]], val_fraction: float, requires_both: bool
) -> dict[str, str]:
    """Return the subset of each group.

    Args:
        groups: The names of the groups.
        votes: For each group that is already assigned, its image count by subset. The majority decides.
        val_fraction: The probability of `val` for any other group, which a hash of its name decides.
        requires_both: Whether to move one of several groups into a subset that would be empty.
    """
    hashes = {group: int.from_bytes(hashlib.sha256(os.fsencode(group)).digest()[:4]) / 2**32 for group in groups}
    subsets = {
        group: max(SUBSETS, key=votes[group].__getitem__) if group in votes else SUBSETS[value < val_fraction]
        for group, value in hashes.items()
    }
    if requires_both and subsets:
        ordered = sorted(groups, key=lambda group: (hashes[group], group))
        if "val" not in subsets.values():
            subsets[ordered[0]] = "val"
        if "train" not in subsets.values():
            subsets[ordered[-1]] = "train"
    return subsets


def _group_images(names: Collection[str], journal_index: JournalIndex) -> dict[str, str]:
    """Map each image's base name to its group, whose name is independent of the source's absolute path."""
    video_stems = {
        posixpath.basename(path): output_paths.label_stem
        for source, (media_type, output_paths) in journal_index.assigned_paths.items()
        if media_type != "image"
        for path in journal_index.get_output_files(source, DATASET_IMAGES_DIRECTORY)
    }
    return {name: video_stems.get(name) or CAMERA_FRAME_PATTERN.sub("", os.path.splitext(name)[0]) for name in names}


def _read_list(run_directory: RunDirectory, subset: str) -> list[str]:
    path = f"dataset/{subset}.txt"
    with run_directory.wrap_write_errors(path), suppress(FileNotFoundError):
        text = Path(run_directory.get_absolute_path(path)).read_text("utf-8-sig", "surrogateescape")
        return [line.strip() for line in text.split("\n") if line.strip()]
    return []


def _write_coco_subsets(run_directory: RunDirectory, subset_by_name: Mapping[str, str]) -> None:
    """Write train.json and val.json: annotations.json, with the images and annotations of one subset."""
    with run_directory.wrap_write_errors(COCO_TABLE):
        document = json.loads(Path(run_directory.get_absolute_path(COCO_TABLE)).read_bytes())
    for subset in SUBSETS:
        images = [
            image
            for image in document["images"]
            if subset_by_name.get(posixpath.basename(image["file_name"])) == subset
        ]
        image_ids = {image["id"] for image in images}
        annotations = [annotation for annotation in document["annotations"] if annotation["image_id"] in image_ids]
        text = json.dumps(document | {"images": images, "annotations": annotations})
        run_directory.write_atomic(f"dataset/{subset}.json", [text.encode(), b"\n"])


def _sync_class_directories(run_directory: RunDirectory, subset: str, paths: Collection[str]) -> None:
    """Make dataset/SUBSET/ a copy of `paths`, which are relative to images/, since classifier trainers read no list."""
    prefix = f"dataset/{subset}/"
    root = Path(run_directory.get_absolute_path(prefix))
    if root.is_dir():
        copies = {path for path in run_directory.manifest.list_entries() if path.startswith(prefix)}
        for path in copies.difference(prefix + path for path in paths):
            run_directory.remove_file(path)
            with suppress(OSError):  # the class directory still has images
                os.removedirs(os.path.dirname(run_directory.get_absolute_path(path)))
    for path in paths:
        original = run_directory.get_absolute_path(f"{DATASET_IMAGES_DIRECTORY}/{path}")
        if fingerprint_file(str(root / path)) != fingerprint_file(original):
            with run_directory.wrap_write_errors(prefix + path):
                run_directory.write_atomic(prefix + path, [Path(original).read_bytes()])
