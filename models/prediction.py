"""A model's output for one image, before NMS."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, cast

import numpy as np

from .config import ModelConfig
from .ops import Array, Pair

PREDICTION_COLUMNS = ("boxes", "objectness", "scores", "no_object", "attention", "coefficients", "keypoints", "angles")


class SegmentMasks(NamedTuple):
    logits: Array  # (segments, rows, columns), covering the full input
    categories: Array  # (segments,)
    is_thing: Array  # (segments,); false for stuff classes, such as sky


@dataclass(eq=False)
class Prediction:
    """Per-candidate columns, and per-image outputs.

    A classifier has one row, whose box is the full input and whose scores are probabilities.
    """

    boxes: Array  # (n, 4) center x, center y, width and height in input pixels
    objectness: Array  # (n,)
    scores: Array  # (n, classes)
    no_object: Array | None = None  # (n,) DETR's probability of the no-object class
    attention: Array | None = None  # (n, rows, columns) over the input
    features: dict[str, Array] = field(default_factory=dict)  # (channels, rows, columns) for each layer
    segments: SegmentMasks | None = None
    coefficients: Array | None = None  # (n, m): a row's mask logits are `coefficients @ prototypes`
    prototypes: Array | None = None  # (m, rows, columns), covering the full input
    keypoints: Array | None = None  # (n, k, 2 or 3): x and y in input pixels, and visibility from 0 to 1
    angles: Array | None = None  # (n,) rotation of each box about its center, in radians from x toward y

    def __post_init__(self) -> None:
        lengths = {name: len(column) for name, column in self._get_columns().items()}
        if len(set(lengths.values())) > 1:
            raise ValueError(f"prediction columns must have equal lengths, got {lengths}")

    @classmethod
    def without_objectness(cls, boxes: Array, scores: Array) -> "Prediction":
        return cls(boxes, np.ones(len(boxes), np.float32), scores)

    @classmethod
    def from_probabilities(cls, input_size: Pair, probabilities: Array) -> "Prediction":
        """Build a classifier's prediction from (classes,) `probabilities`. `input_size` is (height, width)."""
        height, width = input_size
        return cls.without_objectness(
            np.array([[width / 2, height / 2, width, height]], np.float32), probabilities[None]
        )

    @classmethod
    def from_class_ids(cls, boxes: Array, scores: Array, class_ids: Array, class_count: int) -> "Prediction":
        """Build a prediction from (n, 4) `boxes` that each have one class. `scores` and `class_ids` are (n,)."""
        class_scores = np.zeros((len(boxes), class_count), np.float32)
        class_scores[np.arange(len(boxes)), class_ids] = scores
        return cls.without_objectness(boxes, class_scores)

    @classmethod
    def concatenate(cls, parts: Sequence["Prediction"]) -> "Prediction":
        """Concatenate the rows of `parts`, keeping the first part's features. Prototypes must have equal sizes."""
        prototypes = [part.prototypes for part in parts if part.prototypes is not None]
        if prototypes:
            stacked, starts = np.concatenate(prototypes), accumulate(map(len, prototypes), initial=0)
            # Each row gets coefficients of 0 for the other parts' prototypes.
            expansion_matrices = (
                np.eye(len(x), len(stacked), start, np.float32) for x, start in zip(prototypes, starts, strict=False)
            )
            parts = [
                replace(part, prototypes=stacked, coefficients=cast(Array, part.coefficients) @ matrix)
                for part, matrix in zip(parts, expansion_matrices, strict=True)
            ]
        column_names = parts[0]._get_columns()
        columns: dict[str, Any] = {
            name: np.concatenate([getattr(part, name) for part in parts]) for name in column_names
        }
        return replace(parts[0], **columns)

    def set_task_columns(self, model_config: ModelConfig, extras: Array) -> "Prediction":
        """Set the task's column from `extras`, the (n, values) after the scores in YOLOv5 and Ultralytics rows."""
        if model_config.task == "segment":
            self.coefficients = extras
        elif model_config.task == "obb":
            self.angles = extras[:, 0]
        elif model_config.keypoint_shape:
            self.keypoints = extras.reshape(len(extras), *model_config.keypoint_shape)
        return self

    def select_rows(self, index: Array) -> "Prediction":
        """Return the rows that `index`, a boolean mask or an index array, selects, without features or segments."""
        columns: dict[str, Any] = {name: column[index] for name, column in self._get_columns().items()}
        prototypes = self.prototypes
        if prototypes is not None and not len(columns["boxes"]):
            prototypes = prototypes[:, :1, :1].copy()  # otherwise every empty tile would retain megabytes
        return Prediction(**columns, prototypes=prototypes)

    def split_by_image(self, image_ids: Array, image_count: int) -> list["Prediction"]:
        """Split a batch's rows into `image_count` predictions by their (n,) `image_ids`, preserving row order."""
        if image_count == 1:
            return [self]
        is_sorted = (image_ids[:-1] <= image_ids[1:]).all()
        columns = (self if is_sorted else self.select_rows(image_ids.argsort(kind="stable")))._get_columns().items()
        bounds = pairwise([0, *np.bincount(image_ids, minlength=image_count).cumsum().tolist()])
        views = []
        for start, end in bounds:
            view = object.__new__(Prediction)  # slices of valid columns need no validation
            view.__dict__.update({name: column[start:end] for name, column in columns}, features={})
            views.append(view)
        return views

    def _get_columns(self) -> dict[str, Any]:
        return {name: column for name in PREDICTION_COLUMNS if (column := getattr(self, name)) is not None}
