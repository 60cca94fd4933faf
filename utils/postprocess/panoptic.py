"""Merging panoptic DETR's masks into one segment for each pixel."""

from typing import Any, NamedTuple

import cv2
import numpy as np

from ..core.types import Array
from ..preprocess.letterbox import Letterbox
from .task_handler import TaskHandler

MAX_DROPPED_AREA = 4  # pixels, as in DETR's own post-processing


class Segmentation(NamedTuple):
    ids: Array  # (height, width); 0 where there is no segment
    segments: list[dict[str, Any]]  # as COCO's `segments_info`


def merge_panoptic_masks(
    masks: Array, category_ids: Array, is_thing: Array, letterbox: Letterbox, names: list[str]
) -> Segmentation:
    """Assign each pixel to the mask with the highest logit, and merge the stuff masks of a class into one segment.

    Segments of at most `MAX_DROPPED_AREA` pixels are then dropped, and their pixels reassigned. As in DETR, the masks
    that were merged count as empty, so the first mask of the class must then have the highest logit on its own.

    Args:
        masks: (n, rows, columns) logits over the padded image.
        category_ids: (n,) indices into `names`.
        is_thing: (n,) bool, false for stuff.
        letterbox: The geometry of the full image.
        names: The category names by ID.
    """
    categories = category_ids.tolist()
    kept = list(range(len(masks)))
    segment_indices = [
        index if is_thing[index] else categories.index(category) for index, category in enumerate(categories)
    ]
    while True:
        ids, max_logits = np.zeros(letterbox.padded_size, np.int32), np.full(letterbox.padded_size, -np.inf, np.float32)
        for segment, query in enumerate(kept):
            logits = cv2.resize(masks[query], letterbox.padded_size[::-1])
            ids[logits > max_logits] = segment_indices[segment] + 1
            np.maximum(max_logits, logits, out=max_logits)
        ids = cv2.resize(ids, letterbox.source_size[::-1], interpolation=cv2.INTER_NEAREST_EXACT)  # type: ignore[assignment]
        areas = np.bincount(ids.ravel(), minlength=len(kept) + 1)[1:]
        if (areas > MAX_DROPPED_AREA).all():
            break
        kept = [query for query, area in zip(kept, areas, strict=True) if area > MAX_DROPPED_AREA]
        segment_indices = list(range(len(kept)))
    segments = [
        {
            "id": segment,
            "category_id": categories[query],
            "name": names[categories[query]],
            "isthing": int(is_thing[query]),
            "iscrowd": 0,
            "area": int(areas[segment - 1]),
            "bbox": list(cv2.boundingRect((ids == segment).view(np.uint8))),
        }
        for segment, query in enumerate(kept, 1)
    ]
    return Segmentation(ids, segments)


HANDLER = TaskHandler(has_polygon_labels=True, has_segment_map=True)
