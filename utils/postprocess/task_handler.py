"""What distinguishes one task from another. Each task's module defines a `HANDLER`, which registry.py lists."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from ..core.types import Array, Size
from ..ops.detection_filter import DetectionFilter
from ..preprocess.letterbox import Letterbox
from ..preprocess.model_interface import AcceleratorLike, PredictionLike
from .detections import Detections

Origin = tuple[int, int]  # a view's left and top in the image
ShapeType = Literal["masks", "keypoints", "oriented boxes"]


def _add_attention(
    detections: Detections, prediction: PredictionLike, rows: Array, letterbox: Letterbox, origin: Origin
) -> Detections:
    return detections if prediction.attention is None else replace(detections, attention=prediction.attention[rows])


class TaskHandler(NamedTuple):
    """The postprocessing steps and output properties of a task. The defaults are those of plain boxes.

    Attributes:
        unsupported_options: Pairs of space-separated `Options` field names and the reason to reject them. NAME rejects
            any value but the default, and NAME=VALUE rejects one value.
        add_columns: Takes one view's detections after NMS, its prediction, the (n,) prediction rows that were kept,
            its letterbox and its origin. Returns the detections with the task's columns, in image coordinates.
        merge_fragments: Takes detections, an object's row, the (k,) rows of its tile fragments and the (k, 4) xyxy of
            their tiles. Merges the task's columns into the object's row, in place.
        finalize: Takes each image's final detections, the accelerator if its mask path is enabled, and whether to keep
            rows with an empty shape. Does the work that is too costly for rows that may still be dropped.
        classify_image: Replaces NMS for a task that labels the full image. Takes (class count,) scores, the filter, the
            class names, the image's (height, width) and the maximum number of rows.
        label_order: The confidence order of label lines. "model" follows `ModelConfig.sort_labels_descending`.
        shape_type: What evaluation scores in addition to axis-aligned boxes.
        uses_probiou: Whether NMS compares boxes by ProbIoU, unless an option selects a method.
        has_polygon_labels: Whether the task's dataset labels are polygons.
        has_segment_map: Whether results have a `Segmentation` of the full image.
    """

    unsupported_options: tuple[tuple[str, str], ...] = ()
    add_columns: Callable[[Detections, PredictionLike, Array, Letterbox, Origin], Detections] = _add_attention
    merge_fragments: Callable[[Detections, int, Array, Array], None] | None = None
    finalize: Callable[[list[Detections], AcceleratorLike | None, bool], list[Detections]] | None = None
    classify_image: Callable[[Array, DetectionFilter, Sequence[str], Size, int], Detections] | None = None
    label_order: Literal["ascending", "descending", "model"] = "model"
    shape_type: ShapeType | None = None
    uses_probiou: bool = False
    has_polygon_labels: bool = False
    has_segment_map: bool = False

    @property
    def is_classifier(self) -> bool:
        """Whether rows are classes of the full image, and not objects."""
        return self.classify_image is not None
