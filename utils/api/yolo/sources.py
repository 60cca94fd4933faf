"""The `source` of `predict` and `track`: still images, or names for `Detector.stream`."""

import csv
import errno
import glob
import os
from collections.abc import Sequence
from contextlib import suppress
from numbers import Integral
from typing import Any, NamedTuple

import torch
from PIL import ExifTags, Image

from ...config.converters import parse_text
from ...config.options import Options
from ...config.text_files import read_lines
from ...core.errors import UsageError
from ...core.redaction import get_url_filename, redact_url
from ...core.types import Size
from ...sources.live.registry import is_url_or_camera
from ...sources.media_types import HTTP_URL_PATTERN, MEDIA_TYPE_BY_SUFFIX, URL_PATTERN, get_media_type, get_suffix
from ...sources.reader import is_image_batch

FIRST_TRANSPOSED_ORIENTATION = 5  # EXIF orientations from this one on swap the height and the width


class ResolvedSource(NamedTuple):
    images: list[Any]  # still images, if `names` is None
    names: str | list[str] | None = None  # of videos, directories, patterns, list files and cameras
    input_size: Size | None = None  # of a batch tensor, which is the network's input as it is


def resolve_source(source: Any) -> ResolvedSource:
    """None stands for the sample images. Raises FileNotFoundError for a path that does not exist."""
    if isinstance(source, torch.Tensor):
        batch = source[None] if source.ndim == 3 else source
        if batch.ndim != 4 or batch.shape[1] not in (1, 3):
            raise UsageError(f"a tensor source must be (n, 3, height, width), got {tuple(source.shape)}")
        return ResolvedSource(list(batch), input_size=(batch.shape[2], batch.shape[3]))
    is_batch = is_image_batch(source)
    entries = [
        _resolve_entry(entry) for entry in (source if is_batch else [Options.source if source is None else source])
    ]
    if all(map(_is_still_image, entries)):
        return ResolvedSource(entries)
    if not all(isinstance(entry, str) for entry in entries):
        raise UsageError("source cannot mix in-memory images with videos, directories or cameras")
    if not is_batch and get_suffix(entries[0]) == ".csv" and os.path.isfile(entries[0]):
        return ResolvedSource([], _read_csv_sources(entries[0]))
    return ResolvedSource([], entries if is_batch else entries[0])


def get_image_path(image: Any, index: int) -> str:
    """The `path` of a still image's results. `index` is its position in the source."""
    if isinstance(image, str):
        return redact_url(image) if URL_PATTERN.match(image) else os.path.abspath(image)
    return parse_text(getattr(image, "filename", None) or f"image{index}.jpg")


def has_mixed_sizes(images: Sequence[Any]) -> bool:
    """Whether still images differ in size. Only headers are read, and an image without one counts as different."""
    if len(images) < 2:
        return False
    first_size = _read_image_size(images[0])
    return first_size is None or any(_read_image_size(image) != first_size for image in images[1:])


def _resolve_entry(entry: Any) -> Any:
    if not isinstance(entry, str | os.PathLike | Integral):
        return entry
    name = parse_text(entry)
    if os.path.exists(name) or os.path.exists(name := os.path.expanduser(name)):
        return name
    if not (is_url_or_camera(name) or glob.has_magic(name)):
        raise FileNotFoundError(errno.ENOENT, "source does not exist", redact_url(name))
    return name


def _is_still_image(entry: Any) -> bool:
    if not isinstance(entry, str):
        return True
    if HTTP_URL_PATTERN.match(entry):
        return MEDIA_TYPE_BY_SUFFIX.get(get_suffix(get_url_filename(entry))) == "image"
    return os.path.isfile(entry) and get_media_type(entry) == "image"


def _read_csv_sources(path: str) -> list[str]:
    """The column headed `source`, or else every cell. A relative path may start from the file's directory."""
    rows = [[cell.strip() for cell in row] for row in csv.reader(read_lines(path), skipinitialspace=True) if row]
    if rows and "source" in rows[0]:
        column = rows[0].index("source")
        rows = [row[column : column + 1] for row in rows[1:]]
    cells = [(cell, os.path.join(os.path.dirname(path), cell)) for row in rows for cell in row if cell]
    return [next(filter(os.path.exists, candidates), candidates[0]) for candidates in cells]


def _read_image_size(image: Any) -> tuple[int, ...] | None:
    if hasattr(image, "shape"):
        return tuple(image.shape[-2:] if isinstance(image, torch.Tensor) else image.shape[:2])
    if isinstance(image, Image.Image):
        is_transposed = image.getexif().get(ExifTags.Base.Orientation, 1) in range(FIRST_TRANSPOSED_ORIENTATION, 9)
        return image.size if is_transposed else image.size[::-1]
    if isinstance(image, str):
        with suppress(OSError, ValueError, Image.DecompressionBombError), Image.open(image) as opened:
            return _read_image_size(opened)
    return None
