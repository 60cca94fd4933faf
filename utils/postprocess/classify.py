"""Image classification: each of the top classes is a detection whose box is the full image."""

from collections.abc import Sequence

import numpy as np

from ..core.types import Array, Size
from ..ops.detection_filter import DetectionFilter, validate_finite
from .detections import Detections
from .task_handler import TaskHandler

TOP_K_CLASSES = 5  # as YOLOv5 and Ultralytics report


def select_top_classes(
    probabilities: Array, detection_filter: DetectionFilter, names: Sequence[str], size: Size, limit: int
) -> Detections:
    """Return those of the top five classes that pass their threshold and the class filter.

    An image counts as its top class. If that class fails, none is returned, so that the second never replaces it.

    Args:
        probabilities: (class count,) scores.
        detection_filter: The confidence thresholds and the class filter.
        names: The class names by ID.
        size: The image's (height, width).
        limit: The maximum number of classes.
    """
    class_ids = (-validate_finite(probabilities)).argsort(kind="stable")[: min(TOP_K_CLASSES, limit)]
    thresholds = detection_filter.get_conf_thresholds(class_ids)
    passes = (probabilities[class_ids] > thresholds) | np.equal(thresholds, 0)
    if detection_filter.class_mask is not None:
        passes &= detection_filter.class_mask[class_ids]
    class_ids = class_ids[passes & passes[:1]]
    boxes = np.tile(np.array([0, 0, size[1], size[0]], np.float32), (len(class_ids), 1))
    return Detections(boxes, probabilities[class_ids], class_ids, names, task="classify", size=size)


HANDLER = TaskHandler(
    unsupported_options=(
        (
            "tile roi track count_line ground_plane save_mot "
            "blur save_crop save_coco save_format save_dataset=coco save_events webhook",
            "a classifier names the whole image, and finds no objects in it",
        ),
        (
            "iou_thres agnostic_nms nms_groups per_class_iou nms_method nms_overlap",
            "a classifier has no boxes to suppress",
        ),
    ),
    classify_image=select_top_classes,
    label_order="descending",
)
