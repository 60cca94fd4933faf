"""The views of an image that a model receives (the full image and any tiles), and their detections."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import cv2
import numpy as np

from ..core.types import Array, Size
from ..ops.detection_filter import DetectionFilter
from ..preprocess.letterbox import PADDING_VALUE, Letterbox, plan_letterbox, resolve_input_size, restore_boxes
from ..preprocess.model_interface import ModelConfigLike, PredictionLike
from .detections import Detections
from .task_handler import TaskHandler
from .tiles import PixelBox, merge_view_detections, plan_tiles

UNLIMITED_DETECTIONS = 1 << 40
TILED_ATTENTION_GRID = (256, 256)  # finer than the grid of any single view


class View(NamedTuple):
    box: PixelBox  # its rectangle in the image
    letterbox: Letterbox


def plan_views(
    model_config: ModelConfigLike,
    image_input_size: Size,
    tile_size: int | None,
    overlap: float,
    source_size: Size,
    pixel_aspect: float,
) -> list[View]:
    """Return the view of the full image at `image_input_size`, followed by the views of any tiles.

    Sizes are (height, width). `overlap` is a fraction of `tile_size`, and `pixel_aspect` is a pixel's width over its
    height.
    """
    views = [
        View(
            (0, 0, source_size[1], source_size[0]),
            plan_letterbox(model_config, source_size, image_input_size, True, pixel_aspect),
        )
    ]
    if tile_size:
        crop_size = min(source_size[0], tile_size), min(source_size[1], tile_size)
        letterbox = plan_letterbox(
            model_config, crop_size, resolve_input_size(model_config, (tile_size, tile_size)), False, pixel_aspect
        )
        views += [View(box, letterbox) for box in plan_tiles(source_size, tile_size, overlap)]
    return views


def preprocess_views(views: Sequence[View], images: Sequence[Array]) -> Array:
    """Return the (n, height, width, 3) RGB batch for `views` of one padded size and the full BGR image of each."""
    batch = np.empty((len(views), *views[0].letterbox.padded_size, 3), np.uint8)
    if any(letterbox.resized_size != letterbox.padded_size for _, letterbox in views):
        batch.fill(PADDING_VALUE)
    # The slices are made first, while the interpreter's code and data are in the CPU cache.
    crops = [
        image[top:bottom, left:right] for ((left, top, right, bottom), _), image in zip(views, images, strict=True)
    ]
    interiors = [view.letterbox.crop_padding(padded) for padded, view in zip(batch, views, strict=True)]
    for (_, letterbox), crop, interior in zip(views, crops, interiors, strict=True):
        cv2.cvtColor(letterbox.resize(crop), cv2.COLOR_BGR2RGB, interior)
    return batch


def postprocess_views(
    views: Sequence[View],
    predictions: Sequence[PredictionLike],
    detection_filter: DetectionFilter,
    names: Sequence[str],
    max_det: int,
    round_boxes: bool,
    handler: TaskHandler,
) -> list[Detections]:
    """Return up to `max_det` detections for each view, with boxes relative to the view's origin.

    The caller applies `handler.finalize` to the rows that it keeps. Until then, masks are only planned.
    """
    angles = [prediction.angles for prediction in predictions if prediction.angles is not None]
    kept, view_indices = detection_filter.apply_batch(
        [(prediction.boxes, prediction.objectness, prediction.scores) for prediction in predictions], max_det, angles
    )
    xyxy = restore_boxes(kept.xyxy, [view.letterbox for view in views], view_indices)
    if round_boxes:
        xyxy.round(out=xyxy)
    row_counts = np.bincount(view_indices, minlength=len(views)).tolist()
    batch = Detections(xyxy, kept.confidence, kept.class_id, names)
    boxes_by_view = batch.split_by_image(row_counts, [view.letterbox.source_size for view in views])
    return [
        handler.add_columns(boxes, prediction, kept.row_index[end - len(boxes) : end], view.letterbox, view.box[:2])
        for boxes, prediction, view, end in zip(boxes_by_view, predictions, views, accumulate(row_counts), strict=True)
    ]


def postprocess_tiles(
    views: Sequence[View],
    predictions: Sequence[PredictionLike],
    detection_filter: DetectionFilter,
    names: Sequence[str],
    round_boxes: bool,
    handler: TaskHandler,
) -> Detections:
    """Return the merged detections of one image's `views`, in image coordinates. The first view is the full image."""
    detections_by_view = postprocess_views(
        views, predictions, detection_filter, names, UNLIMITED_DETECTIONS, round_boxes=False, handler=handler
    )
    for view_index, (view, detections) in enumerate(zip(views, detections_by_view, strict=True)):
        if view_index:  # boxes in a tile's padding were clipped to zero area
            detections = detections[(detections.xyxy[:, 2:] > detections.xyxy[:, :2]).all(1)]
            detections.xyxy[:] += np.array(view.box[:2] * 2, np.float32)
        if detections.attention is not None and len(views) > 1:
            detections = replace(
                detections,
                attention=_project_attention_to_image(detections.attention, view.box, views[0].letterbox.source_size),
            )
        detections_by_view[view_index] = detections
    merged = (
        merge_view_detections(detections_by_view, [view.box for view in views], detection_filter)
        if len(views) > 1
        else detections_by_view[0]
    )
    return replace(merged, xyxy=merged.xyxy.round()) if round_boxes else merged


def _project_attention_to_image(attention: Array, box: PixelBox, size: Size) -> Array:
    scale = np.tile(np.divide(TILED_ATTENTION_GRID, size)[::-1], 2)
    left, top, right, bottom = (np.multiply(box, scale) + [0, 0, 0.99, 0.99]).astype(int)  # the far sides round up
    maps = np.zeros((len(attention), *TILED_ATTENTION_GRID), np.float32)
    for window, weights in zip(maps[:, top:bottom, left:right], attention, strict=True):
        window[:] = cv2.resize(weights, window.shape[::-1])
    return maps
