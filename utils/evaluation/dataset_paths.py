"""Resolution of a dataset's image paths, relative to the dataset's directory and without resolving symlinks."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from ..config.text_files import read_source_list, read_yaml
from ..core import log
from ..core.errors import UsageError
from ..core.redaction import redact_url
from ..sources.discovery import assign_subdirectories, expand_home, list_inputs
from ..sources.frame import InputItem
from ..sources.media_types import MULTIPAGE_SUFFIXES, is_list_file

SPLITS = ("train", "val", "test")


def list_split_images(data: str, split: str) -> list[InputItem]:
    """The images of one entry of a dataset YAML."""
    content, base = read_yaml(data), _join_absolute(os.path.dirname(data))
    root = content.get("path") or "."
    entries = _ensure_list(content.get(split))
    if not entries or not all(entry and isinstance(entry, str) for entry in [root, *entries]):
        raise UsageError(f"{data}: no `{split}` entry; choose another with --split, or give --source")
    all_entries = [
        entry for name in SPLITS for entry in _ensure_list(content.get(name)) if entry and isinstance(entry, str)
    ]
    images = []
    for entry in entries:
        raw_path = _normalize_path(root, entry)
        resolved_path = _resolve_literal_path(raw_path, base)
        if resolved_path is None:
            resolved_path = _resolve_by_suffix(raw_path, base)
            # Of train/images and valid/images, neither may fall back to a bare images/.
            other_splits = {_normalize_path(root, other_path) for other_path in all_entries} - {raw_path}
            if resolved_path is None or any(
                (_resolve_literal_path(split_path, base) or _resolve_by_suffix(split_path, base)) == resolved_path
                for split_path in other_splits
            ):
                raise UsageError(f"{data}: `{split}` images not found at {_join_absolute(base, raw_path)}")
            log.warning(f"{data}: there is no {raw_path}, so {resolved_path} is used")
        images += list_source_images(resolved_path, [_join_absolute(base, _normalize_path(root)), base])
    return images


def list_source_images(source: str, base_directories: Sequence[str] = ()) -> list[InputItem]:
    """The images of a directory, pattern, file or list. A list's paths start from its own directory, or from
    `base_directories`."""
    source = expand_home(source)
    images = _read_image_list(source, base_directories) if is_list_file(source) else _find_images(source)
    if not images:
        raise UsageError(f"{source}: no images found")
    return images


def resolve_image_paths(list_path: str, names: Iterable[str], base_directories: Sequence[str]) -> dict[str, str]:
    """The absolute path of each name that the file `list_path` lists. A missing image gets one that fails when read."""
    base_directories = list(dict.fromkeys(map(_join_absolute, base_directories)))
    raw_paths = {name: _normalize_path(name) for name in names}
    get_candidates = cache(
        lambda directory: _list_candidate_directories(
            directory, base_directories, _is_under_cwd(_join_absolute(list_path))
        )
    )
    matches = {}
    for raw_path in raw_paths.values():
        directory, name = os.path.split(raw_path)
        groups = ([os.path.join(candidate, name) for candidate in group] for group in get_candidates(directory))
        existing = (list(filter(os.path.lexists, group)) for group in groups)
        matches[raw_path] = next(filter(None, existing), [])
    if not any(matches.values()):
        matches = _search_subdirectories(matches, next(filter(os.path.isdir, base_directories), base_directories[0]))

    raw_path_by_match: dict[str, str] = {}
    for raw_path, paths in matches.items():
        if len(paths) > 1 and len(set(map(os.path.realpath, paths))) > 1:
            raise UsageError(f"{list_path}: {redact_image_path(raw_path)} could be {paths[0]} or {paths[1]}")
        other_path = raw_path_by_match.setdefault(paths[0], raw_path) if paths else raw_path
        if other_path != raw_path and {
            _join_absolute(directory, other_path) for directory in base_directories
        }.isdisjoint(_join_absolute(directory, raw_path) for directory in base_directories):
            raise UsageError(
                f"{list_path}: {paths[0]} could be either {redact_image_path(other_path)} or "
                f"{redact_image_path(raw_path)}"
            )
    return {
        name: matches[raw_path][0]
        if matches[raw_path]
        else _join_absolute(base_directories[0], redact_image_path(raw_path))
        for name, raw_path in raw_paths.items()
    }


def _read_image_list(path: str, bases: Sequence[str]) -> list[InputItem]:
    list_directory = _join_absolute(os.path.dirname(path))
    entries = [
        x
        for x in sorted(read_source_list(path))
        if not x.startswith("#") or os.path.exists(os.path.join(list_directory, x))
    ]
    bases = [list_directory, *bases]
    images = []
    for entry, resolved_path in resolve_image_paths(
        path, entries, [*bases, *(os.path.join(directory, "images") for directory in bases)]
    ).items():
        is_pattern = glob.has_magic(entry) and any(
            glob.iglob(_normalize_path(entry), root_dir=list_directory, recursive=True)
        )
        images += (
            list_source_images(resolved_path)
            if is_pattern or os.path.isdir(resolved_path)
            else [InputItem(resolved_path, "image")]
        )
    existing_images = [item for item in images if os.path.exists(item.label)]
    if not existing_images:
        hint = f": the first would be {images[0].label}" if images else ""
        raise UsageError(f"{path}: no images found{hint}")
    # The --labels directory has the same subdirectories.
    assign_subdirectories(existing_images, {os.path.dirname(item.label) for item in existing_images})
    return images


def _find_images(source: str) -> list[InputItem]:
    """List the images of `source` by their unresolved paths, since a symlink's target may have different labels."""
    files = [item for item in list_inputs(source, recursive=True).inputs if not item.address]
    # A file of several pages has the labels of its first.
    images = [item for item in files if item.media_type == "image" or item.label.lower().endswith(MULTIPAGE_SUFFIXES)]
    source_path = Path(_join_absolute(source))
    if source_path.is_file():
        return [InputItem(str(source_path), "image") for _ in images]
    root = next(str(directory) for directory in (source_path, *source_path.parents) if directory.is_dir())
    return [
        InputItem(os.path.join(root, image.subdirectory, image.filename), "image", subdirectory=image.subdirectory)
        for image in images
    ]


def _resolve_literal_path(raw_path: str, base: str) -> str | None:
    """The path from the YAML's directory `base`, which tools may prefix with ../ or its name, or else from the cwd."""
    parts = raw_path.split("/")
    candidates = [_join_absolute(base, raw_path)]
    for count, part in enumerate(parts, 1):
        if part == os.path.basename(base) or set(parts[:count]) == {".."}:
            candidates.append(_join_absolute(base, *parts[count:]))
    if _is_under_cwd(base):
        candidates.append(_join_absolute(raw_path))
    return next(filter(os.path.exists, candidates), None)


def _resolve_by_suffix(raw_path: str, base: str) -> str | None:
    return next(
        filter(os.path.exists, (_join_absolute(base, suffix) for suffix in _list_proper_suffixes(raw_path))), None
    )


def _list_candidate_directories(directory: str, bases: Sequence[str], try_cwd: bool) -> list[list[str]]:
    """List the directories that `directory` may refer to, in groups of equal priority, highest first."""
    exact_matches = [path for base in bases if os.path.isdir(path := _join_absolute(base, directory))]
    groups = [[path] for path in exact_matches]
    # If the exact directory exists in the dataset, a file of the same name elsewhere is a different image.
    if not any(Path(path).is_relative_to(base) for path in exact_matches for base in bases):
        for suffix in [*_list_proper_suffixes(directory), ""]:
            groups.append([path for base in bases if os.path.isdir(path := _join_absolute(base, suffix))])
    if try_cwd and not exact_matches:
        groups.append([_join_absolute(directory)])
    return [group for group in groups if group]


def _search_subdirectories(names: Iterable[str], base: str) -> dict[str, list[str]]:
    """Map each of `names` to at most two files under `base` whose paths end with it."""
    paths_by_suffix = defaultdict(list)
    for directory, _, files in os.walk(base):
        for file in files:
            path = os.path.join(directory, file)
            for suffix in _list_proper_suffixes(path[len(base) :].replace(os.sep, "/")):
                paths_by_suffix[suffix].append(path)
    return {name: paths_by_suffix.get(name, [])[:2] for name in names}


def _list_proper_suffixes(path: str) -> list[str]:
    """List `path` without its first component, its first two and so on, omitting suffixes that contain ".."."""
    parts = path.split("/")
    return ["/".join(parts[start:]) for start in range(1, len(parts)) if ".." not in parts[start:]]


def _normalize_path(*parts: str) -> str:
    """Join `parts` with forward slashes, dropping "." components."""
    return Path(*(os.path.expanduser(part.replace("\\", "/")) for part in parts)).as_posix()


def redact_image_path(raw_path: str) -> str:
    """Labeling tools list URLs too, which may hold secrets."""
    url, is_url = re.subn(r"^(\w\w+):/+", r"\1://", raw_path)
    return redact_url(url) if is_url else raw_path


def _join_absolute(*parts: str) -> str:
    """Join `parts` into an absolute path, resolving symlinks only up to the last ".." component."""
    prefix, separator, remainder = os.path.join(*parts, "").replace(os.sep, "/").rpartition("/../")
    return os.path.abspath(os.path.join(os.path.realpath(prefix + separator), remainder) if separator else remainder)


def _is_under_cwd(path: str) -> bool:
    """A dataset elsewhere must not pick up the working directory's images, which are another dataset's."""
    return Path(os.path.realpath(path)).is_relative_to(os.getcwd())


def _ensure_list(entry: Any) -> list[Any]:
    return entry if isinstance(entry, list) else [entry]
