"""Editing an annotations.json in place, and converting an image's annotations between YOLO and COCO."""

import itertools
import json
import posixpath
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np

from ...core.types import Array, Task
from ...postprocess.registry import TASK_HANDLERS
from ..label_formats import round_to_list

# Converting one image's annotations between YOLO and COCO, so that a correction in one format reaches the other.

CocoObject = dict[str, Any]  # an item of `images`, `annotations` or `categories`


def convert_to_coco(
    label: str, image: CocoObject, category_ids: Sequence[int], keypoint_shape: Sequence[int] | None
) -> list[CocoObject]:
    """Return annotations without ids for the text of a YOLO label. Raises ValueError or IndexError if it is invalid."""
    scale, annotations = np.array([image["width"], image["height"]]), []
    for class_id, *cells in filter(None, map(str.split, label.splitlines())):
        values = np.array(cells, float)
        annotation: CocoObject = {"category_id": category_ids[int(class_id)], "segmentation": []}
        if keypoint_shape or len(values) < 6:
            center, sides = values[:4].reshape(2, 2) * scale
            corner, area = center - sides / 2, sides.prod()
        else:
            polygon = values.reshape(-1, 2) * scale
            corner, sides, area = polygon.min(0), np.ptp(polygon, 0), cv2.contourArea(polygon.astype(np.float32))
            annotation["segmentation"] = [round_to_list(polygon.ravel(), 2)]
        annotation |= {"bbox": round_to_list([*corner, *sides], 2), "area": round_to_list(area, 2)}
        if keypoint_shape:
            points = values[4:].reshape(keypoint_shape)
            flags = [int(point[2]) if len(point) > 2 else 2 for point in points]
            triples = zip(round_to_list(points[:, :2] * scale, 2), flags, strict=True)
            annotation["num_keypoints"] = sum(flag > 0 for flag in flags)
            annotation["keypoints"] = [value for point, flag in triples for value in (*point, flag)]
        annotations.append(annotation | {"iscrowd": 0})
    return annotations


def convert_to_yolo(
    annotations: Sequence[CocoObject],
    image: CocoObject,
    class_ids: dict[int, int],
    task: Task,
    keypoint_shape: Sequence[int] | None,
) -> str:
    """Return the text of a YOLO label. `class_ids` is by category id.

    Raises LookupError, TypeError or ValueError for an unknown category, or a shape that YOLO cannot hold, such as RLE.
    """
    scale, lines = np.array([image["width"], image["height"]]), []
    for annotation in annotations:
        if TASK_HANDLERS[task].has_polygon_labels:
            values = (_join_polygons(annotation["segmentation"]) / scale).ravel().tolist()
        else:
            corner, sides = np.reshape(annotation["bbox"], (2, 2)) / scale
            values = [*(corner + sides / 2), *sides]
        if keypoint_shape:
            points = np.reshape(annotation["keypoints"], (keypoint_shape[0], 3)) / [*scale, 1]
            values += points[:, : keypoint_shape[1]].ravel().tolist()
        lines.append(" ".join([str(class_ids[annotation["category_id"]]), *(f"{value:g}" for value in values)]) + "\n")
    return "".join(lines)


def _join_polygons(polygons: Sequence[Sequence[float]]) -> Array:
    """Return (n, 2) points. Each further part is reached from the first point and left again along the same line."""
    first, *other_polygons = (np.array(polygon, float).reshape(-1, 2) for polygon in polygons)
    return np.concatenate(
        [first, *(points for part in other_polygons for points in (first[:1], part, part[:1]))]
        + [first[:1]] * bool(other_polygons)
    )


# An annotations.json that the user may have edited. Updating one image leaves every other key and id as it is.


class ImageAnnotations(NamedTuple):
    """One image and its annotations, without `id` keys, and with the model's category ids."""

    image: CocoObject
    annotations: list[CocoObject]

    @classmethod
    def parse_row(cls, row: str) -> "ImageAnnotations":
        image, *annotations = map(json.loads, row.split("\n"))
        return cls(image, annotations)

    def format_row(self) -> str:
        return "\n".join(map(json.dumps, [self.image, *self.annotations]))

    @property
    def name(self) -> str:
        return posixpath.basename(str(self.image["file_name"]))

    def has_same_content(self, other: "ImageAnnotations") -> bool:
        """Compare everything but `file_name`, since the image may have moved to a subdirectory."""
        is_same_image = _omit_keys(self.image, "file_name") == _omit_keys(other.image, "file_name")
        return is_same_image and self.annotations == other.annotations


class CocoDocument:
    def __init__(self, data: bytes, categories: Sequence[CocoObject]) -> None:
        """`categories` are the model's. Raises ValueError, LookupError or TypeError unless `data` is a COCO dataset."""
        self._document = document = json.loads(data)
        self._categories = {category["id"]: category for category in categories}
        self._images = {posixpath.basename(image["file_name"]): image for image in document["images"]}
        self._annotations: dict[Any, list[CocoObject]] = defaultdict(list)  # by image id
        for annotation in document["annotations"]:
            self._annotations[annotation["image_id"]].append(annotation)
        if len({image["id"] for image in self._images.values()}) < len(document["images"]):
            raise ValueError("two images have the same base name or id")
        self._image_ids = _count_after(document["images"])
        self._annotation_ids = _count_after(document["annotations"])
        self._category_ids = _count_after([*document["categories"], *categories])
        # A labeling tool may have renumbered the categories, and the user may have renamed some.
        model_names = {category["name"] for category in categories}
        by_name = {category["name"]: category["id"] for category in document["categories"]}
        renamed = {category_id for name, category_id in by_name.items() if name not in model_names}
        self._to_document = {category["id"]: category["id"] for category in categories if category["id"] in renamed}
        self._to_document |= {
            category["id"]: by_name[category["name"]] for category in categories if category["name"] in by_name
        }
        self._to_document |= {
            category["id"]: category["id"] for category in categories if category in document["categories"]
        }
        self._to_model = {document_id: model_id for model_id, document_id in self._to_document.items()}

    def list_names(self) -> list[str]:
        return list(self._images)

    def get_image(self, name: str) -> ImageAnnotations | None:
        """`name` is a base name. A category that the model lacks becomes None."""
        if (image := self._images.get(name)) is None:
            return None
        annotations = [
            _omit_keys(annotation, "id", "image_id")
            | {"category_id": self._to_model.get(annotation.get("category_id"))}
            for annotation in self._annotations[image["id"]]
        ]
        return ImageAnnotations(_omit_keys(image, "id"), annotations)

    def set_image(self, item: ImageAnnotations) -> None:
        image_id = self._images[item.name]["id"] if item.name in self._images else next(self._image_ids)
        self._images[item.name] = {"id": image_id, **item.image}
        self._annotations[image_id] = [
            {
                "id": next(self._annotation_ids),
                "image_id": image_id,
                **annotation,
                "category_id": self._add_category(annotation["category_id"]),
            }
            for annotation in item.annotations
        ]

    def move_image(self, name: str, file_name: str) -> None:
        self._images[name]["file_name"] = file_name

    def remove_image(self, name: str) -> None:
        self._annotations.pop(self._images.pop(name)["id"], None)

    def encode(self) -> bytes:
        annotations = list(itertools.chain.from_iterable(self._annotations.values()))
        document = self._document | {"images": list(self._images.values()), "annotations": annotations}
        return json.dumps(document, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"

    def _add_category(self, model_id: int) -> Any:
        """Return the document's id for a category, which is added again if the user has deleted it."""
        if model_id not in self._to_document:
            is_taken = any(category["id"] == model_id for category in self._document["categories"])
            self._to_document[model_id] = new_id = next(self._category_ids) if is_taken else model_id
            self._to_model[new_id] = model_id
            self._document["categories"].append(self._categories[model_id] | {"id": new_id})
        return self._to_document[model_id]


def _omit_keys(item: CocoObject, *keys: str) -> CocoObject:
    return {key: value for key, value in item.items() if key not in keys}


def _count_after(items: Iterable[CocoObject]) -> Iterator[int]:
    return itertools.count(max((item["id"] for item in items if isinstance(item.get("id"), int)), default=0) + 1)
