"""Reading a dataset's ground truth from label files or a COCO JSON file."""

import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..config.class_names import get_category_ids, match_names, read_class_names
from ..config.text_files import read_yaml
from ..core import log
from ..core.errors import UsageError, describe_error
from ..core.text import format_count
from ..core.types import Array, Size
from ..postprocess.registry import TASK_HANDLERS
from ..postprocess.task_handler import ShapeType
from ..preprocess.model_interface import ModelConfigLike
from ..sources.frame import InputItem
from .dataset_paths import list_source_images, list_split_images, redact_image_path, resolve_image_paths
from .ground_truth import GroundTruth, SegmentationLabel, to_object_array
from .label_files import LabelReader, find_label_files, validate_polygon_labels

PARSE_ERRORS = (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)


class Annotation(NamedTuple):
    box: Array  # x1, y1, x2, y2 in pixels
    class_index: int
    is_crowd: bool
    area: float
    segmentation: SegmentationLabel
    keypoints: Array  # (k, 3); k is 0 if there are none


class IdIndex:
    """Finds an entry by its id. Tools write one id as 7, 7.0 or "7", and an exact match wins."""

    def __init__(self, ids: Iterable[Any]) -> None:
        self._exact = {value: index for index, value in enumerate(ids)}
        self._normalized = {_normalize_id(value): index for value, index in self._exact.items()}

    def find(self, value: Any) -> int | None:
        return self._exact.get(value, self._normalized.get(_normalize_id(value)))


def read_coco_annotations(path: Path, source: str | None) -> tuple[dict[InputItem, GroundTruth], list[str], list[int]]:
    """Each image's labels, and the classes' names and category ids. Raises UsageError for a malformed file."""
    try:
        content: dict[str, Any] = json.loads(path.read_bytes())
        categories = sorted(content["categories"], key=lambda category: _normalize_id(category["id"]))
        names, category_ids = (
            [str(category["name"]) for category in categories],
            [category["id"] for category in categories],
        )
        images, annotations = list(content["images"]), list(content["annotations"])
        files = [str(image["file_name"]) for image in images]
        if len({image["id"] for image in images}) < len(images):
            raise ValueError("`images` has a duplicate id")
        image_index, class_index = IdIndex(image["id"] for image in images), IdIndex(category_ids)
        sizes = list(map(_read_size, images))
    except (OSError, *PARSE_ERRORS) as error:
        raise UsageError(f"{path}: not a COCO annotations file ({_describe_error(error)})") from error

    by_image: list[list[Annotation]] = [[] for _ in images]
    orphan_indices = []
    for annotation_index, entry in enumerate(annotations):
        index = None
        try:
            if entry["image_id"] is None:
                raise ValueError("image_id is null")
            if (index := image_index.find(entry["image_id"])) is None:
                orphan_indices.append(annotation_index)
            else:
                by_image[index].append(_parse_annotation(entry, class_index))
        except PARSE_ERRORS as error:
            image_name = "" if index is None else f" ({redact_image_path(files[index])})"
            raise UsageError(
                f"{path}: {_format_annotation_label(entry, annotation_index)}: {_describe_error(error)}{image_name}"
            ) from error
    if orphan_indices:  # a subset is often made by shortening `images` alone
        first_label = _format_annotation_label(annotations[orphan_indices[0]], orphan_indices[0])
        log.warning(
            f"{path}: skipping {format_count(len(orphan_indices), 'annotation')} of images not in "
            f"`images`, as {first_label}"
        )

    directories = [source] if source else [str(path.parent / "images"), str(path.parent)]
    paths = resolve_image_paths(str(path), files, directories)
    if not any(map(os.path.isfile, paths.values())):
        raise UsageError(f"{path}: images not found in {directories[0]}; specify their directory with --source")
    keypoint_count = max(
        (len(annotation.keypoints) for image_annotations in by_image for annotation in image_annotations), default=0
    )
    ground_truths = {
        InputItem(paths[filename], "image"): _build_ground_truth(image_annotations, keypoint_count, size)
        for filename, image_annotations, size in zip(files, by_image, sizes, strict=True)
    }
    return ground_truths, names, list(map(_normalize_id, category_ids))


def _normalize_id(value: Any) -> Any:
    return int(value) if isinstance(value, str) and value.isdecimal() else value


def _format_annotation_label(entry: Any, annotation_index: int) -> str:
    has_id = isinstance(entry, dict) and entry.get("id") is not None
    return f"annotation {str(entry['id'])[:100]}" if has_id else f"annotations[{annotation_index}]"


def _describe_error(error: Exception) -> str:
    return f"missing key {error}" if isinstance(error, KeyError) else describe_error(error)


def _read_size(image: dict[str, Any]) -> Size | None:
    """The height and width that the labels refer to, or None if the file gives no usable ones."""
    try:
        height, width = (int(float(image[key])) for key in ("height", "width"))
    except PARSE_ERRORS:
        return None
    return (height, width) if height > 0 and width > 0 else None


def _parse_annotation(entry: dict[str, Any], class_index: IdIndex) -> Annotation:
    index = class_index.find(entry["category_id"])
    if index is None:
        raise ValueError(f"category_id {json.dumps(entry['category_id'])[:100]} is not in `categories`")
    box = _parse_json_numbers(entry["bbox"], "bbox", 4)
    if len(box) != 1:
        raise ValueError(f"bbox has {box.size} numbers, not 4")
    x, y, width, height = box[0]
    area = _parse_json_numbers(entry.get("area") or width * height, "area", 1).item()
    is_crowd = _parse_json_numbers(entry.get("iscrowd") or 0, "iscrowd", 1).item() > 0
    keypoints = _parse_json_numbers(entry.get("keypoints") or (), "keypoints", 3)
    outline = _parse_outline(entry.get("segmentation"))
    return Annotation(np.array([x, y, x + width, y + height]), index, is_crowd, area, outline, keypoints)


def _parse_json_numbers(values: Any, key: str, column_count: int) -> Array:
    """Return (rows, `column_count`) finite floats. Raises ValueError with the name `key`."""
    try:
        numbers = np.array(values, np.float64)
    except (ValueError, TypeError):
        raise ValueError(f"{key} has a value that is not a number") from None
    if not np.isfinite(numbers).all():
        raise ValueError(f"{key} has a value that is null, NaN or infinite")
    if numbers.size % column_count:
        raise ValueError(f"{key} has {numbers.size} numbers, not a multiple of {column_count}")
    return numbers.reshape(-1, column_count)


def _parse_outline(segmentation: Any) -> SegmentationLabel:
    if isinstance(segmentation, dict):
        height, width = _parse_json_numbers(segmentation["size"], "segmentation's size", 2)[0]
        counts = segmentation["counts"]
        if not isinstance(counts, str):
            _parse_json_numbers(counts, "segmentation's counts", 1)
        return {"size": [int(height), int(width)], "counts": counts}
    parts = segmentation or []
    parts = [parts] if parts and not isinstance(parts[0], list) else parts  # some tools leave out the outer list
    return [_parse_json_numbers(part, "segmentation", 2) for part in parts if len(part) >= 6] or None


def _build_ground_truth(annotations: list[Annotation], keypoint_count: int, size: Size | None) -> GroundTruth:
    keypoints = np.zeros((len(annotations), keypoint_count, 3))
    for annotation, points in zip(annotations, keypoints, strict=True):
        points[: len(annotation.keypoints)] = annotation.keypoints
    return GroundTruth(
        np.array([annotation.box for annotation in annotations], np.float64).reshape(-1, 4),
        np.array([annotation.class_index for annotation in annotations], np.int64),
        np.array([annotation.is_crowd for annotation in annotations], bool),
        to_object_array([annotation.segmentation for annotation in annotations]),
        keypoints if keypoint_count else None,
        np.array([annotation.area for annotation in annotations], np.float64),
        declared_size=size,
    )


MAX_KEYPOINTS = 10_000  # far above real models


@dataclass
class Dataset:
    ground_truths: dict[InputItem, GroundTruth]
    names: list[str] | None  # None if label files only number their classes
    category_ids: list[int] | None = None

    def get_shape_type(self, model_config: ModelConfigLike) -> ShapeType | None:
        """Return the shape type of the model's task, or None if only axis-aligned boxes can be evaluated."""
        shape_type, ground_truths = TASK_HANDLERS[model_config.task].shape_type, self.ground_truths.values()
        if model_config.keypoint_shape and shape_type == "keypoints":
            counts = {
                ground_truth.keypoints.shape[1]
                for ground_truth in ground_truths
                if ground_truth.keypoints is not None and ground_truth.keypoints[..., 2].any()
            }
            if counts - {model_config.keypoint_shape[0]}:
                raise UsageError(
                    f"the labels have {max(counts)} keypoints, and the model has {model_config.keypoint_shape[0]}"
                )
            has_shapes = bool(counts)
        else:
            has_shapes = any(outline for ground_truth in ground_truths for outline in ground_truth.segmentations)
        if shape_type and not has_shapes:
            log.warning(f"the labels have no {shape_type}, so only axis-aligned boxes are scored")
        return shape_type if has_shapes else None

    def map_model_classes(self, model_names: Sequence[str]) -> tuple[list[str], Array]:
        """Return the dataset's class names, and the dataset class id of each of `model_names` (-1 for none)."""
        if self.names is None:
            max_class_id = max(
                int(ground_truth.class_ids.max(initial=0)) for ground_truth in self.ground_truths.values()
            )
            if max_class_id >= len(model_names):
                raise UsageError(
                    f"the labels use class {max_class_id}, but the model's highest class id is {len(model_names) - 1}"
                )
            return list(model_names), np.arange(len(model_names))
        mapping = match_names(model_names, self.names)
        has_same_count = len(self.names) == len(model_names)
        # Spellings differ (aeroplane, tvmonitor), but if every name that matches has the same index, ids agree.
        if has_same_count and all(matched_index in (-1, index) for index, matched_index in enumerate(mapping)):
            return self.names, np.arange(len(model_names))
        if max(mapping) < 0 and self.category_ids and set(self.category_ids) <= set(get_category_ids(model_names)):
            by_id = {category: index for index, category in enumerate(self.category_ids)}
            mapping = [by_id.get(category, -1) for category in get_category_ids(model_names)]
        if max(mapping) < 0:
            raise UsageError(f"none of the labels' classes ({', '.join(self.names[:5])}) is among the model's")
        used_class_ids = {
            int(class_id) for ground_truth in self.ground_truths.values() for class_id in ground_truth.class_ids
        }
        if missing_names := [self.names[index] for index in sorted(used_class_ids - set(mapping))]:
            log.warning(f"the model has no class for {', '.join(missing_names)}, which will score 0")
        return self.names, np.array(mapping)


def read_dataset(
    data: str | None, source: str | None, labels: str | None, split: str, keypoint_shape: tuple[int, int] | None = None
) -> Dataset:
    """Read the ground truth of a dataset.

    Args:
        data: A dataset YAML or COCO JSON file.
        source: The images, instead of those that `data` lists.
        labels: A directory of label files, or a COCO JSON file.
        split: The key in the YAML file that lists the images.
        keypoint_shape: The model's keypoint count and dimensions, used if the YAML file has no `kpt_shape`.

    Raises:
        UsageError: The images or labels are missing or malformed.
    """
    if data and data.lower().endswith(".json"):
        data, labels = None, data
    if labels and not os.path.exists(labels):
        raise UsageError(f"{labels}: no such file or directory")
    if labels and os.path.isfile(labels):
        return Dataset(*read_coco_annotations(Path(labels), source))
    if not (source or data):
        raise UsageError(f"{labels}: give --source with the images for these labels")
    images = list_source_images(source) if source else list_split_images(str(data), split)
    files = find_label_files(list({item.label: item for item in images}.values()), labels)
    names = read_class_names(data) if data and "names" in read_yaml(data) else None  # trainers take `nc` alone too
    reader = LabelReader(names, (_read_keypoint_shape(data) if data else None) or keypoint_shape)
    ground_truths = {item: reader.read(path) for item, path in files.items()}
    validate_polygon_labels({path: ground_truths[item] for item, path in files.items()})
    return Dataset(ground_truths, reader.names or None)


def _read_keypoint_shape(data: str) -> tuple[int, int] | None:
    match read_yaml(data).get("kpt_shape"):
        case None:
            return None
        case [str(count), "2" | "3" as dimension_count] if count.isdecimal() and 0 < int(count) <= MAX_KEYPOINTS:
            return int(count), int(dimension_count)
    raise UsageError(f"{data}: `kpt_shape` must be the number of keypoints and 2 or 3, as [17, 3]")
