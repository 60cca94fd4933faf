"""Loading of class names, and resolution of the class references in options."""

import difflib
import os
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from ..core import log
from ..core.errors import UsageError
from .converters import ClassRef, ClassThresholds
from .options import DATA_DIRECTORY
from .text_files import read_yaml

YOLOV5_DATA_FILES = ("coco.yaml", "coco128.yaml")  # commands copied from YOLOv5 pass these, so they need not exist


@cache
def load_coco_metadata() -> dict[str, Any]:
    """Return the contents of data/coco.yaml: `names`, `category_ids` and `supercategories`."""
    return read_yaml(DATA_DIRECTORY / "coco.yaml")


def get_category_ids(names: Sequence[str]) -> list[int]:
    """Return each class's `category_id` in a COCO results file: COCO's own for its 80 classes, else the index."""
    is_coco = len(names) == 80 and names[0] == "person" and names[-1] == "toothbrush"
    return [int(category) for category in load_coco_metadata()["category_ids"]] if is_coco else list(range(len(names)))


def read_class_names(path: str | Path) -> list[str]:
    """Read the `names` list or map of a dataset YAML file, ordered by class id.

    Raises:
        UsageError: The file is unreadable, or `names` is missing or malformed.
    """
    names = read_yaml(path).get("names")
    if isinstance(names, dict):
        if set(names) != set(map(str, range(len(names)))):
            raise UsageError(f"{path}: the ids under `names` must run from 0 to {len(names) - 1}")
        names = [names[str(index)] for index in range(len(names))]
    if not (names and isinstance(names, list) and all(isinstance(name, str) for name in names)):
        raise UsageError(f"{path}: `names` must be a list of class names, or a map from ids to them")
    return names


def choose_class_names(model_names: list[str] | None, class_count: int, data: str | None) -> list[str]:
    """Select the class names of a model, ordered by class id.

    Args:
        model_names: The names stored in the model file, if any.
        class_count: The number of classes that the model predicts.
        data: The YAML path from `--data`. Its names take precedence if there are `class_count` of them.

    Raises:
        UsageError: `data` is invalid, or has a different class count and `model_names` is None.
    """
    if data and (os.path.exists(data) or Path(data).name not in YOLOV5_DATA_FILES):
        names = read_class_names(data)
        if len(names) == class_count:
            return names
        mismatch = f"{data} has {len(names)} class names, and the model has {class_count} classes"
        if model_names is None:
            raise UsageError(mismatch)
        log.warning(f"{mismatch}: using the model's own names")
    if model_names is None and class_count == 80:
        return list(load_coco_metadata()["names"])
    return model_names or [f"class{index}" for index in range(class_count)]


def resolve_class_ids(reference: ClassRef, names: Sequence[str], flag: str) -> list[int]:
    """Resolve a class reference to class ids.

    Args:
        reference: An id, a name or a COCO supercategory, or several joined by commas. A class name takes precedence
            over a supercategory of the same name.
        names: The model's class names.
        flag: The option to name in messages, such as `--classes`.

    Raises:
        UsageError: `reference` matches no class.
    """
    text = str(reference)
    if ids := _find_class_ids(text, names):
        return ids
    if _is_supercategory(text, names):
        return _get_supercategory_ids(normalize_class_name(text), tuple(names), flag).copy()
    if text.lstrip("-").isdecimal():
        raise UsageError(f"{flag}: there is no class {text}; the model's ids run from 0 to {len(names) - 1}")
    if "," in text and all(text.split(",")):
        return [index for part in text.split(",") for index in resolve_class_ids(part.strip(), names, flag)]
    valid_names = [*names, *filter(None, map(get_supercategory, names))]
    closest_name = difflib.get_close_matches(text.lower(), valid_names, 1, cutoff=0)[0]
    raise UsageError(f'{flag}: there is no class "{text}"; did you mean "{closest_name}"?')


def resolve_class_thresholds(thresholds: ClassThresholds, names: Sequence[str], flag: str) -> dict[int, float]:
    """Map class ids to thresholds. A class's threshold overrides its supercategory's, regardless of their order."""
    supercategories_first = sorted(thresholds, key=lambda pair: not _is_supercategory(str(pair[0]), names))
    return {
        class_id: value
        for reference, value in supercategories_first
        for class_id in resolve_class_ids(reference, names, flag)
    }


def resolve_class_group(group: Sequence[ClassRef], names: Sequence[str], flag: str) -> set[int]:
    """Resolve an NMS group to class ids. A single class raises UsageError: `car truck` is a typo for `car,truck`."""
    if len(group) < 2 and not any(_is_supercategory(str(reference), names) for reference in group):
        requirement = "two or more classes joined by commas, as car,truck,bus, or a supercategory, as vehicle"
        raise UsageError(f"{flag}: each group needs {requirement}")
    return {class_id for reference in group for class_id in resolve_class_ids(reference, names, flag)}


def match_names(names: Sequence[str], candidates: Sequence[str]) -> list[int]:
    """Return the index in `candidates` of each of `names`, or -1.

    Exact matches come first. Unmatched names are then compared ignoring separators, and then also case.
    A name that both sides repeat equally often is paired in order.
    """
    matches = [-1] * len(names)
    for normalize in (str, _normalize_separators, lambda name: _normalize_separators(name).casefold()):
        matched = {candidates[index] for index in matches if index >= 0}
        available, pending = defaultdict(list), defaultdict(list)
        for index, candidate in enumerate(candidates):
            if candidate not in matched:
                available[normalize(candidate)].append(index)
        for index, name in enumerate(names):
            if matches[index] < 0:
                pending[normalize(name)].append(index)
        for key in pending.keys() & available.keys():
            is_paired = len(pending[key]) == len(available[key])
            for position, index in enumerate(pending[key]):
                # Unequal counts use the last: Roboflow lists an unused supercategory first, often under a class's name.
                matches[index] = available[key][position if is_paired else -1]
    return matches


def _normalize_separators(name: str) -> str:
    """Treat hyphens and underscores as spaces, so that DOTA's `small-vehicle` matches `small vehicle`."""
    return " ".join(unicodedata.normalize("NFC", name).replace("_", " ").replace("-", " ").split())


def get_supercategory(name: str) -> str | None:
    """Return the COCO supercategory of the class `name`, or None if COCO has no such class."""
    name = normalize_class_name(name)
    groups = {"person": ["person"], **load_coco_metadata()["supercategories"]}
    return next((group for group, members in groups.items() if name in members), None)


def _find_class_ids(text: str, names: Sequence[str]) -> list[int]:
    """Look up `text` as an id first, as YOLOv5 does, then as an exact name, then as a normalized name."""
    if text.isdecimal() and len(text) < 10 and int(text) < len(names):
        return [int(text)]
    for normalize in (str, normalize_class_name):
        if ids := [index for index, name in enumerate(names) if normalize(name) == normalize(text)]:
            return ids
    return []


def _is_supercategory(text: str, names: Sequence[str]) -> bool:
    return not _find_class_ids(text, names) and normalize_class_name(text) in load_coco_metadata()["supercategories"]


@lru_cache(64)  # cached so that a Detector called in a loop warns once
def _get_supercategory_ids(supercategory: str, names: tuple[str, ...], flag: str) -> list[int]:
    groups = list(map(get_supercategory, names))
    ids = [index for index, group in enumerate(groups) if group == supercategory]
    if not ids:
        raise UsageError(f'{flag}: the model has no class "{supercategory}", and none that COCO counts as one')
    if None in groups:  # a class outside COCO, such as deer, may also belong to the supercategory
        members = ", ".join(names[index] for index in ids)
        log.warning(f'{flag}: "{supercategory}" stands only for {members}; name any class that COCO lacks as well')
    return ids


def normalize_class_name(name: str) -> str:
    """Return `name` in NFC form and case-folded, with underscores and runs of whitespace as single spaces."""
    return " ".join(unicodedata.normalize("NFC", name).casefold().replace("_", " ").split())
