"""Instance masks from a model's prototypes.

Tile merging, regions or `max_det` may still drop most boxes that pass NMS. `Detections.masks` therefore first holds a
cheap `MaskPlan` for each box, and `render_masks` converts the plans of the final rows to pixels.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import cv2
import numpy as np

from ..core.types import Array
from ..general import xywh2xyxy
from ..ops.detection_filter import validate_finite
from ..preprocess.letterbox import Letterbox, restore_boxes
from ..preprocess.model_interface import AcceleratorLike, PredictionLike
from .detections import Detections
from .masks import Mask
from .task_handler import Origin, TaskHandler

MASK_STRIP_PIXELS = 1 << 18  # a strip of logits that fits in the CPU cache
UNIT_COEFFICIENT = np.ones(1, np.float32)


class MaskSource(NamedTuple):
    """One view's mask prediction for an object."""

    coefficients: Array  # (m,)
    prototypes: Array  # (m, rows, columns) over the padded view
    letterbox: Letterbox
    origin: tuple[int, int]  # the view's left and top in the image
    box: list[float]  # in the view's pixels; the model was trained on nothing outside it


@dataclass
class MaskPlan:
    sources: list[MaskSource]  # one for each tile fragment of the object


def _add_mask_plans(
    detections: Detections, prediction: PredictionLike, rows: Array, letterbox: Letterbox, origin: Origin
) -> Detections:
    if (prototypes := prediction.prototypes) is None or prediction.coefficients is None:
        return detections
    # `detections.xyxy` may have been averaged by NMS, so the predicted boxes are restored again.
    boxes = restore_boxes(xywh2xyxy(prediction.boxes[rows]), [letterbox], np.zeros_like(rows)).tolist()
    pairs = zip(prediction.coefficients[rows], boxes, strict=True)
    plans = [MaskPlan([MaskSource(coefficients, prototypes, letterbox, origin, box)]) for coefficients, box in pairs]
    return replace(detections, task="segment", masks=np.array(plans, object))


def _merge_mask_plans(detections: Detections, row: int, fragment_rows: Array, view_boxes: Array) -> None:
    assert detections.masks is not None
    detections.masks[row] = MaskPlan([source for plan in detections.masks[fragment_rows] for source in plan.sources])


def _render_batch(batch: list[Detections], accelerator: AcceleratorLike | None, keep_empty: bool) -> list[Detections]:
    if accelerator:
        project_masks_on_device(batch, accelerator)
    return [render_masks(detections, keep_empty) for detections in batch]


def project_masks_on_device(batch: Sequence[Detections], accelerator: AcceleratorLike) -> None:
    """Compute the logits of planned masks on the device, so that the prototypes need not be downloaded.

    Each processed plan is left with its logits as its only prototype. Skipped plans download their prototypes.
    """
    groups = []  # each image's plans
    for detections in batch:
        plans = [] if detections.masks is None else detections.masks.tolist()
        sources = [source for plan in plans for source in plan.sources]
        prototypes = sources[0].prototypes if sources else None
        if prototypes is None or isinstance(prototypes, np.ndarray):
            continue
        # With more objects than prototypes, the logits would be the larger download.
        if len(sources) == len(plans) <= len(prototypes) and all(source.prototypes is prototypes for source in sources):
            groups.append(plans)
    if not groups:
        return
    coefficients = [np.array([plan.sources[0].coefficients for plan in plans]) for plans in groups]
    with suppress(RuntimeError):  # such as a lack of device memory
        all_logits = accelerator.compute_mask_logits([plans[0].sources[0].prototypes for plans in groups], coefficients)
        for plans, image_logits in zip(groups, all_logits, strict=True):
            for plan, logits in zip(plans, image_logits, strict=True):
                plan.sources = [plan.sources[0]._replace(coefficients=UNIT_COEFFICIENT, prototypes=logits[None])]


def render_masks(detections: Detections, keep_empty: bool = False) -> Detections:
    """Replace each `MaskPlan` with a `Mask`. As in Ultralytics, drop objects with an empty mask, unless
    `keep_empty`."""
    if detections.masks is None:
        return detections
    masks = []
    for plan, box in zip(detections.masks, detections.xyxy.tolist(), strict=True):
        fragments = [_render_mask(source, box) for source in plan.sources]
        masks.append(fragments[0] if len(fragments) == 1 else Mask.union(fragments))
    detections = replace(detections, masks=np.array(masks, object))
    return (
        detections if keep_empty or all(mask.area for mask in masks) else detections[[mask.area > 0 for mask in masks]]
    )


def _render_mask(source: MaskSource, box: list[float]) -> Mask:
    """Return the pixels inside `box` (image coordinates) where the bilinearly upsampled logits are positive."""
    (x, y), (x1, y1, x2, y2) = source.origin, source.box
    left, top = max(math.ceil(box[0]) - x, math.floor(x1)), max(math.ceil(box[1]) - y, math.floor(y1))
    right, bottom = min(math.ceil(box[2]) - x, math.ceil(x2)), min(math.ceil(box[3]) - y, math.ceil(y2))
    pixels = np.empty((max(bottom - top, 0), max(right - left, 0)), bool)
    if pixels.size:
        (rows, first_y, step_y), (columns, first_x, step_x) = (
            _compute_cell_span(source, 0, top, bottom),
            _compute_cell_span(source, 1, left, right),
        )
        logits = np.einsum("m,mij->ij", source.coefficients, source.prototypes[:, rows, columns], dtype=np.float32)
        validate_finite(logits)  # NaN logits would otherwise yield an empty mask silently
        strip_rows = max(MASK_STRIP_PIXELS // pixels.shape[1], 1)
        for row in range(0, len(pixels), strip_rows):
            strip = pixels[row : row + strip_rows]
            to_cells = np.array([[step_x, 0, first_x], [0, step_y, first_y + row * step_y]])
            flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
            enlarged = cv2.warpAffine(logits, to_cells, strip.shape[::-1], None, flags, cv2.BORDER_REPLICATE)
            np.greater(enlarged, 0, out=strip)
    return Mask(left + x, top + y, pixels)


def _compute_cell_span(source: MaskSource, axis: int, start: int, end: int) -> tuple[slice, float, float]:
    """Return the prototype cells under pixels `start` to `end`, the first pixel's offset in them, and cells per
    pixel."""
    letterbox = source.letterbox
    cells_per_pixel = source.prototypes.shape[axis + 1] / letterbox.padded_size[axis]
    margin, length = letterbox.margins[axis] * cells_per_pixel, letterbox.resized_size[axis] * cells_per_pixel
    step = length / letterbox.source_size[axis]
    first, last = (margin + (pixel + 0.5) * step - 0.5 for pixel in (start, end - 1))
    # Exclude cells that contain only padding.
    low, high = max(math.floor(first), math.floor(margin)), min(math.floor(last) + 2, math.ceil(margin + length))
    return slice(low, high), first - low, step


HANDLER = TaskHandler(
    unsupported_options=(("save_format", "this model's label files hold polygons; add --task detect for boxes"),),
    add_columns=_add_mask_plans,
    merge_fragments=_merge_mask_plans,
    finalize=_render_batch,
    shape_type="masks",
    has_polygon_labels=True,
)
