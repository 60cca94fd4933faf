"""Serialization of a frame's predictions to and from a record.

Rows form one float32 table: the box, objectness, the best class and its score, and then the task's columns. No other
class of a row can become a detection. A classifier's single row keeps every score.
"""

import io
import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import IO, Any

import cv2
import numpy as np

from ..core.types import Array, Size
from ..ops.detection_filter import find_above_or_nan
from ..postprocess.panoptic import Segmentation
from ..postprocess.registry import TASK_HANDLERS
from ..postprocess.views import View
from ..preprocess.letterbox import Letterbox
from ..preprocess.model_interface import ModelConfigLike, PredictionLike
from .records import CandidateRecord

# Mask prototypes are compressed in a way that leaves every candidate's mask unchanged.
#
# A mask is where its bilinearly upsampled logits are positive, so values matter only in cells next to a sign change.
# Those cells are stored. Every other cell repeats the last stored cell to its left, which has the same sign for every
# candidate that covers it.

INTERPOLATION_MARGIN_CELLS = 2  # cells beyond a box that upsampling may read
# A logit this close to 0 may change sign with the summation order. The float32 error is about 1e-5.
LOGIT_SIGN_TOLERANCE = 1e-3
CHUNK_ROWS = 64  # 6 MB of logits at 640 pixels


def pack_prototypes(prediction: PredictionLike, letterbox: Letterbox) -> bytes:
    """Return a bitmap of the stored cells, followed by their float32 values."""
    prototypes, coefficients = prediction.prototypes, prediction.coefficients
    assert prototypes is not None and coefficients is not None
    grid, flat = prototypes.shape[1:], prototypes.reshape(len(prototypes), -1)
    stored, windows = np.zeros(grid, bool), _compute_cell_windows(prediction.boxes, letterbox, grid)
    for first in range(0, len(windows), CHUNK_ROWS):
        chunk = slice(first, first + CHUNK_ROWS)
        for logits, (left, top, right, bottom) in zip(coefficients[chunk] @ flat, windows[chunk], strict=True):
            if left < right and top < bottom:
                window = np.s_[top:bottom, left:right]
                stored[window] |= _find_sign_boundaries(logits.reshape(grid)[window])
    return np.packbits(stored).tobytes() + flat[:, stored.ravel()].astype("<f4").tobytes()


def unpack_prototypes(stream: IO[bytes], shape: Sequence[int]) -> Array:
    """Read the output of `pack_prototypes` from `stream`, and return float32 of `shape` (m, rows, columns)."""
    cells = shape[1] * shape[2]
    stored_counts = np.unpackbits(np.frombuffer(stream.read(math.ceil(cells / 8)), np.uint8))[:cells].cumsum(
        dtype=np.intp
    )
    values = np.frombuffer(stream.read(4 * shape[0] * int(stored_counts[-1])), "<f4").reshape(
        shape[0], stored_counts[-1]
    )
    return values.take(stored_counts - 1, 1).reshape(shape) if values.size else np.zeros(shape, np.float32)


def _compute_cell_windows(boxes: Array, letterbox: Letterbox, grid: Sequence[int]) -> list[list[int]]:
    """Return the (left, top, right, bottom) cells that each of the (n, 4) xywh `boxes`, in input pixels, reads."""
    scale = np.divide(grid, letterbox.padded_size)[::-1]
    pixel = np.divide(letterbox.resized_size, letterbox.source_size)[::-1]  # boxes are rounded outward to source pixels
    centers, half_sizes = boxes[:, :2] * scale, (boxes[:, 2:] + pixel) * scale / 2
    corners = np.hstack(
        [
            np.floor(centers - half_sizes) - INTERPOLATION_MARGIN_CELLS,
            np.ceil(centers + half_sizes) + INTERPOLATION_MARGIN_CELLS,
        ]
    )
    return np.nan_to_num(corners).clip(0, np.tile(grid[::-1], 2)).astype(int).tolist()


def _find_sign_boundaries(logits: Array) -> Array:
    """(rows, columns) bool. The first column is included, so that no cell repeats one from outside."""
    # 0 if negative, 1 if within the tolerance, 2 if positive
    signs = (logits > LOGIT_SIGN_TOLERANCE).view(np.uint8) + ~(logits < -LOGIT_SIGN_TOLERANCE)
    changes = (cv2.morphologyEx(signs, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8)) > 0) | (signs == 1)
    changes[:, 0] = True
    return changes


STORED_FLOAT_DTYPE = np.dtype("<f4")
TASK_COLUMNS = ("coefficients", "keypoints", "angles")


@dataclass(eq=False)
class SavedPrediction:
    """A `PredictionLike`."""

    boxes: Array
    objectness: Array
    scores: Array
    coefficients: Array | None = None
    keypoints: Array | None = None
    angles: Array | None = None
    prototypes: Array | None = None
    no_object: Array | None = None
    attention: Array | None = None
    features: dict[str, Array] = field(default_factory=dict)
    segments: None = None

    def select_rows(self, index: Array) -> "SavedPrediction":
        columns = ("boxes", "objectness", "scores", *TASK_COLUMNS)
        selected: dict[str, Any] = {name: x[index] for name in columns if (x := getattr(self, name)) is not None}
        return SavedPrediction(**selected, prototypes=self.prototypes)


def pack_predictions(
    views: Sequence[View], predictions: Sequence[PredictionLike], model_config: ModelConfigLike, min_score: float
) -> CandidateRecord:
    """Return a record with the rows of each view that score above `min_score`."""
    shapes = {name: x.shape[1:] for name in TASK_COLUMNS if (x := getattr(predictions[0], name)) is not None}
    counts, grids, parts = [], [], []
    for view, prediction in zip(views, predictions, strict=True):
        scores = prediction.scores
        if not TASK_HANDLERS[model_config.task].is_classifier:
            class_ids = scores.argmax(1)
            max_scores = scores[np.arange(len(scores)), class_ids]
            passing = find_above_or_nan(max_scores * prediction.objectness, min_score)
            prediction, scores = prediction.select_rows(passing), np.column_stack([class_ids, max_scores])[passing]
        task_columns = [
            getattr(prediction, name).reshape(len(scores), math.prod(shape)) for name, shape in shapes.items()
        ]
        parts.append(
            np.column_stack([prediction.boxes, prediction.objectness, scores, *task_columns])
            .astype(STORED_FLOAT_DTYPE)
            .tobytes()
        )
        counts.append(len(scores))
        if prediction.prototypes is not None:
            grids.append(prediction.prototypes.shape)
            parts.append(pack_prototypes(prediction, view.letterbox))
    fields = {"rows": counts, "columns": shapes, "prototypes": grids}
    return CandidateRecord({name: value for name, value in fields.items() if value}, b"".join(parts))


def unpack_predictions(
    record: CandidateRecord, model_config: ModelConfigLike, min_score: float
) -> list[PredictionLike]:
    """Return each view's prediction. As a model does, omit the rows that cannot score above `min_score`."""
    shapes, grids = record.fields.get("columns", {}), record.fields.get("prototypes")
    end_of_scores = 5 + (model_config.class_count if TASK_HANDLERS[model_config.task].is_classifier else 2)
    width = end_of_scores + sum(map(math.prod, shapes.values()))
    arrays = io.BytesIO(record.payload)
    predictions: list[PredictionLike] = []
    for view_index, count in enumerate(record.fields["rows"]):
        table = np.frombuffer(arrays.read(count * width * STORED_FLOAT_DTYPE.itemsize), STORED_FLOAT_DTYPE).reshape(
            count, width
        )
        if TASK_HANDLERS[model_config.task].is_classifier:
            scores = table[:, 5:end_of_scores]
        else:
            table = table.take(find_above_or_nan(table[:, 4] * table[:, 6], min_score), 0)
            scores = np.zeros((len(table), model_config.class_count), np.float32)
            scores[np.arange(len(table)), table[:, 5].astype(np.intp)] = table[:, 6]
        prediction, start = SavedPrediction(table[:, :4], table[:, 4], scores), end_of_scores
        for name in filter(shapes.__contains__, TASK_COLUMNS):
            end = start + math.prod(shapes[name])
            setattr(prediction, name, table[:, start:end].reshape(len(table), *shapes[name]))
            start = end
        if grids:
            prediction.prototypes = unpack_prototypes(arrays, grids[view_index])
        predictions.append(prediction)
    return predictions


def pack_segmentation(record: CandidateRecord, segmentation: Segmentation) -> CandidateRecord:
    """Append the final segment map to `record`. Panoptic segments depend on no option, so logits are not stored."""
    ids = zlib.compress(segmentation.ids.astype("<i4").tobytes(), 1)
    return CandidateRecord(record.fields | {"segments": segmentation.segments, "ids": len(ids)}, record.payload + ids)


def unpack_segmentation(record: CandidateRecord, size: Size) -> Segmentation | None:
    if "segments" not in record.fields:
        return None
    ids = np.frombuffer(zlib.decompress(record.payload[-record.fields["ids"] :]), "<i4")
    return Segmentation(ids.reshape(size), record.fields["segments"])
