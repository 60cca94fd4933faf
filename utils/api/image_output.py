"""Saving and displaying images, for the results of the hub model and of `YOLO`."""

import itertools
import os
import sys
from collections.abc import Iterator

from ..core.types import Array
from ..sinks.base import encode_image
from ..sinks.files import CROP_JPEG_PARAMS, UNSAFE_DIRECTORY_NAME_PATTERN
from ..storage.run_directory import RunDirectory, truncate_filename


def iter_numbered_names(stem: str, suffix: str = "") -> Iterator[str]:
    """Yield a.jpg, a-2.jpg, a-3.jpg and so on."""
    return (truncate_filename(f"{stem}-{n}{suffix}" if n > 1 else stem + suffix) for n in itertools.count(1))


def write_crop(directory: RunDirectory, prefix: str, class_name: str, stem: str, crop: Array) -> None:
    """Write BGR `crop` as `prefix`CLASS/`stem`.jpg, numbered so that it replaces no file. An empty crop is skipped."""
    if crop.size:
        class_directory = truncate_filename(UNSAFE_DIRECTORY_NAME_PATTERN.sub("_", class_name) or "_")
        paths = iter_numbered_names(f"{prefix}{class_directory}/{stem}", ".jpg")
        path = next(path for path in paths if not os.path.exists(directory.get_absolute_path(path)))
        directory.write_untracked(path, [encode_image(crop, ".jpg", CROP_JPEG_PARAMS)])


def show_image(image: Array, title: str) -> None:
    """Display a BGR image in the notebook, or else in the system's image viewer."""
    from PIL import Image

    ipython, pil_image = sys.modules.get("IPython"), Image.fromarray(image[..., ::-1])
    if ipython and hasattr(ipython.get_ipython(), "kernel"):
        ipython.display.display(pil_image)
    else:
        pil_image.show(title)
