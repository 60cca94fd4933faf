"""The paths in dataset/, relative to the run directory."""

import os
from dataclasses import replace
from pathlib import Path

from ...config.options import Options

DATASET_IMAGES_DIRECTORY, DATASET_LABELS_DIRECTORY, COCO_TABLE = (
    "dataset/images",
    "dataset/labels",
    "dataset/annotations.json",
)
COCO_COPIES, DATA_YAML, CLASS_LIST = "dataset/annotations", "dataset/data.yaml", "dataset/classes.txt"
FORMAT_PATHS = {"yolo": (DATA_YAML, DATASET_LABELS_DIRECTORY), "coco": (COCO_TABLE, COCO_COPIES)}


def add_existing_formats(options: Options, run_directory: Path) -> Options:
    """Return `options` with every format that the dataset already has, so that none goes stale."""
    formats = tuple(
        name
        for name, paths in FORMAT_PATHS.items()
        if name in options.save_dataset or any(os.path.exists(run_directory / path) for path in paths)
    )
    return options if set(formats) == set(options.save_dataset) else replace(options, save_dataset=formats)


def get_label_path(image_name: str) -> str:
    """`image_name` is relative to dataset/images."""
    return f"{DATASET_LABELS_DIRECTORY}/{os.path.splitext(image_name)[0]}.txt"


def list_images(images_directory: str) -> dict[str, str]:
    """Map each image's base name to its path in `images_directory`, which the user may have split into subsets."""
    paths: dict[str, str] = {}
    for parent, _, names in os.walk(images_directory, topdown=False):
        prefix = Path(parent).relative_to(images_directory).as_posix()
        paths |= {name: name if prefix == "." else f"{prefix}/{name}" for name in names if not name.startswith(".")}
    return paths
