"""Each task's detections as label lines, and as fields of COCO, JSON and CSV. `size` is the image's (height, width)."""

import json
from collections.abc import Iterator, Sequence
from itertools import accumulate, compress, pairwise
from typing import Any

import cv2
import numpy as np

from ..core.types import Array, Size
from ..general import xyxy2xywh
from ..ops.rotated import compute_quadrilateral_area, corners_to_xywhr
from ..postprocess.detections import Detections
from ..postprocess.masks import MAX_EXACT_CONTOUR_POINTS, Mask, join_polygons
from ..postprocess.pose import MIN_KEYPOINT_VISIBILITY
from ..postprocess.registry import TASK_HANDLERS

# Masks as polygons along pixel edges, in which the pixel at column x and row y spans x to x + 1 and y to y + 1.


def trace_polygons(mask: Mask, simplify: bool = False) -> list[Array]:
    """Return a (points, 2) int32 polygon of x and y for each part of `mask`, largest first.

    Each hole is joined to its part's outline by a cut of no width, so pycocotools fills exactly the mask's pixels.
    With `simplify`, an outline of more than `MAX_EXACT_CONTOUR_POINTS` points is approximated to within a pixel.
    """
    if not mask.area:
        return []
    # OpenCV traces through pixels. At twice the size, each pixel on a contour is next to one corner of the original.
    upscaled = cv2.resize(mask.pixels().view(np.uint8), None, fx=2, fy=2, interpolation=cv2.INTER_NEAREST)
    contours, hierarchy = cv2.findContours(upscaled, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    origin = np.array(mask.box[:2], np.int32)
    rings = [_convert_to_corners(contour, simplify) + origin for contour in contours]
    parents = hierarchy[0, :, 3].tolist()
    parts = {index: [rings[index]] for index, parent in enumerate(parents) if parent < 0}
    for ring, parent in zip(rings, parents, strict=True):
        if parent >= 0:
            parts[parent].append(ring)
    return [join_polygons(part) for part in sorted(parts.values(), key=lambda part: -cv2.contourArea(part[0]))]


def _convert_to_corners(contour: Array, simplify: bool) -> Array:
    """Convert a contour of the 2x upscaled mask to (points, 2) pixel corners."""
    points: Array = (contour.reshape(-1, 2) + 1) // 2
    points = points[(points != np.roll(points, 1, axis=0)).any(1)]  # a concave corner gives two equal points
    if simplify and len(points) > MAX_EXACT_CONTOUR_POINTS:
        return cv2.approxPolyDP(points, 1, True).reshape(-1, 2)
    return points


def round_to_list(values: Any, decimal_places: int) -> Any:
    return np.asarray(values, np.float64).round(decimal_places).tolist()


def format_label_lines(
    detections: Detections, size: Size, with_confidence: bool = False, as_xyxy: bool = False, for_training: bool = False
) -> list[str]:
    """Return `format_label_batch` for one image."""
    return format_label_batch([detections], [size], with_confidence, as_xyxy, for_training)[0]


def format_label_batch(
    batch: Sequence[Detections],
    sizes: Sequence[Size],
    with_confidence: bool = False,
    as_xyxy: bool = False,
    for_training: bool = False,
) -> list[list[str]]:
    """Return each image's label lines, in row order and without newlines, in the format of YOLOv5 and Ultralytics.

    `batch` has the detections of one model, and `sizes` has each image's (height, width). With `for_training`,
    coordinates are clipped to the image, visibility is a flag, and polygons enclose exactly the mask.
    """
    row_counts = list(map(len, batch))
    parts = list(compress(batch, row_counts))  # without rows, the task's columns may be missing
    if not parts:
        return [[] for _ in batch]
    scores = _join_column(parts, "confidence")
    if TASK_HANDLERS[parts[0].task].is_classifier:
        names = (" ".join(name.splitlines()) for part in parts for name in part.name)
        lines = [f"{score:.2f} {name}" for score, name in zip(scores.tolist(), names, strict=True)]
    else:
        scales = np.array(sizes, np.float32)[:, ::-1].repeat(row_counts, 0)
        class_ids, last_columns = _join_column(parts, "class_id"), [scores] if with_confidence else []
        if parts[0].masks is None:
            shapes = _normalize_shapes(parts, scales, as_xyxy, for_training)
            lines = _format_label_rows(np.column_stack([class_ids, shapes, *last_columns]))
        else:  # polygons differ in length
            polygons = _normalize_polygons(_join_column(parts, "masks"), scales, for_training)
            rows = map(np.hstack, zip(class_ids, polygons, *last_columns, strict=True))
            lines = [line for row in rows for line in _format_label_rows(row[None])]
    return [lines[start:end] for start, end in pairwise(accumulate(row_counts, initial=0))]


def _format_label_rows(rows: Array) -> list[str]:
    """Return a line for each of the (n, values) `rows`, whose first value is a class id."""
    template = "%d" + " %g" * (rows.shape[1] - 1) + "\n"
    return (template * len(rows) % tuple(rows.ravel().tolist())).splitlines()


def build_coco_fields(detections: Detections, size: Size, for_training: bool = False) -> list[dict[str, Any]]:
    """Return the COCO fields of each detection: `bbox`, and by task `segmentation` and `area`, or `keypoints`.

    With `for_training`, the fields are those of annotations, not results: all have `area`, masks are polygons, and
    visibility is a flag.
    """
    sides = detections.xyxy[:, 2:] - detections.xyxy[:, :2]
    columns = {"bbox": round_to_list(np.column_stack([detections.xyxy[:, :2], sides]), 2)}
    if for_training:
        columns["area"] = round_to_list(sides.prod(1), 2)
    if detections.masks is not None:
        columns["area"] = [mask.area for mask in detections.masks]
        columns["segmentation"] = [
            [part.ravel().tolist() for part in trace_polygons(mask)] if for_training else mask.rle(size)
            for mask in detections.masks
        ]
    if detections.corners is not None:
        corners = detections.corners.clip(0, size[::-1]) if for_training else detections.corners
        columns["area"] = round_to_list(compute_quadrilateral_area(corners), 2)
        columns["segmentation"] = round_to_list(corners.reshape(-1, 1, 8), 2)
    if detections.keypoints is not None:
        points = detections.keypoints
        points = points if points.shape[2] == 3 else np.dstack([points, np.ones(points.shape[:2])])
        points = _to_coco_visibility(points, size[::-1]) if for_training else points
        rows = _round_coordinates(points, 2)
        if for_training:
            rows = [[[x, y, int(flag)] for x, y, flag in row] for row in rows]
            columns["num_keypoints"] = (points[..., 2] > 0).sum(1).tolist()
        columns["keypoints"] = [[value for point in row for value in point] for row in rows]
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def build_json_columns(detections: Detections) -> dict[str, Any]:
    """Return the task-specific keys of detections.jsonl, each with one value for each detection."""
    if detections.masks is not None:
        polygons = [
            [part.ravel().tolist() for part in trace_polygons(mask, simplify=True)] for mask in detections.masks
        ]
        return {"area": [mask.area for mask in detections.masks], "polygons": polygons}
    if detections.corners is not None:
        area, xywhr = (
            round_to_list(compute_quadrilateral_area(detections.corners), 2),
            _round_coordinates(corners_to_xywhr(detections.corners), 4),
        )
        return {"area": area, "corners": round_to_list(detections.corners, 2), "xywhr": xywhr}
    return {} if detections.keypoints is None else {"keypoints": _round_coordinates(detections.keypoints, 2)}


def build_shape_cells(detections: Detections) -> Iterator[tuple[float | None, str | None]]:
    """Yield each detection's `area` and `points` cells of detections.csv. `points` is JSON, as in detections.jsonl."""
    columns, empty_column = build_json_columns(detections), [None] * len(detections)
    shapes = columns.get("polygons") or columns.get("corners") or columns.get("keypoints")
    texts = (json.dumps(shape, separators=(",", ":")) for shape in shapes) if shapes else empty_column
    return zip(columns.get("area", empty_column), texts, strict=True)


def _round_coordinates(values: Array, pixel_column_count: int) -> Any:
    """Return nested lists, with 2 decimals in the first `pixel_column_count` columns and 4 in the others."""
    values_f64 = values.astype(np.float64)
    return np.concatenate(
        [values_f64[..., :pixel_column_count].round(2), values_f64[..., pixel_column_count:].round(4)], axis=-1
    ).tolist()


def _join_column(parts: Sequence[Detections], name: str) -> Array:
    return np.concatenate([getattr(part, name) for part in parts])


def _normalize_polygons(masks: Array, scales: Array, for_training: bool) -> Iterator[Array]:
    """Yield the flat, normalized polygon of each of `masks`. `scales` is the (n, 2) width and height of its image."""
    for mask, scale in zip(masks, scales, strict=True):
        polygon = join_polygons(trace_polygons(mask)) if for_training else mask.polygon()
        yield (polygon.astype(np.float32) / scale).ravel()


def _normalize_shapes(parts: Sequence[Detections], scales: Array, as_xyxy: bool, for_training: bool) -> Array:
    """Return (n, values) normalized coordinates: an oriented box's corners, or a box and any keypoints.

    `scales` is the (n, 2) width and height of each row's image.
    """
    values: Array
    if parts[0].corners is not None:
        values = (_join_column(parts, "corners") / scales[:, None]).reshape(-1, 8)
        values = values.clip(0, 1) if for_training else values
    else:
        xyxy = _join_column(parts, "xyxy")
        values = (xyxy if as_xyxy else xyxy2xywh(xyxy)) / np.concatenate([scales, scales], 1)
        if parts[0].keypoints is not None:
            points = _join_column(parts, "keypoints")
            points = _to_coco_visibility(points, scales[:, None]) if for_training else points
            points[..., :2] /= scales[:, None]
            values = np.column_stack([values, points.reshape(len(points), -1)])
    return values


def _to_coco_visibility(keypoints: Array, extent: Array | tuple[int, int]) -> Array:
    """Return `keypoints` in COCO's convention: (x, y, 2) if visible, and (0, 0, 0) otherwise.

    `extent` is the image's (width, height). A point on the border was outside the image before it was clipped.
    """
    is_outside = ((keypoints[..., :2] <= 0) | (keypoints[..., :2] >= extent)).any(-1)
    flagged = keypoints.copy()
    flagged[..., 2:] = 2
    flagged[is_outside | (keypoints[..., 2:] < MIN_KEYPOINT_VISIBILITY).any(-1)] = 0
    return flagged
