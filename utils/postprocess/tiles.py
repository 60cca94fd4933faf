"""`--tile`: splits an image into overlapping tiles, and merges their detections.

A box that touches an inner edge of a tile may be a fragment of a larger object. Two boxes from different views are the
same object if they match within the area that both views cover. This merges a fragment with its complete box, and keeps
a neighbor that merely lies inside a larger box. An unmatched fragment, such as a head, is dropped if a complete box
contains it and extends past the tile edge.
"""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from ..core.errors import InputError
from ..core.types import Array, Size
from ..ops.detection_filter import DetectionFilter
from ..ops.iou import (
    MIN_POSITIVE_FLOAT,
    SweepIndex,
    compute_area,
    compute_enclosing_box,
    compute_intersection,
    compute_overlap,
)
from ..ops.nms import NmsSolver, argsort_descending
from ..ops.rotated import compute_rotated_overlap, corners_to_xywhr
from .detections import Detections
from .obb import compute_windowed_iou
from .registry import TASK_HANDLERS

PixelBox = tuple[int, int, int, int]  # left, top, right, bottom
OUTWARD_SIGNS = np.array([-1, -1, 1, 1])[:, None]  # the direction of each side
# A model rarely ends a box exactly on the edge. On COCO, AP is constant from 8 to 24 pixels, and 2 points lower at 3.
EDGE_MARGIN_PIXELS, EDGE_MARGIN_FRACTION = 8, 0.02  # the fraction is of a tile's side
CROSS_VIEW_IOU_THRESHOLD = 0.5  # COCO's minimum IoU for a match
MIN_CONTAINED_FRACTION = 0.8  # of a fragment's area; on COCO, AP is constant from 0.6 to 0.9
# IoU with the part of an object that lies in a view. At 0.5, one leg can match a whole person.
FULLY_VISIBLE_IOU_THRESHOLD = 0.6
MAX_TILES = 20_000  # per image; a gigapixel image has about 4,000 tiles of 640 pixels


class TilingInterruptedError(InputError):
    """The run was stopped between two tiles. The input is unfinished, not failed."""


def plan_tiles(image_size: Size, tile_size: int, overlap_fraction: float) -> list[PixelBox]:
    """Return equal, evenly spaced tiles that overlap by at least `overlap_fraction`, or [] if one covers the image.

    Raises:
        InputError: There would be more than `MAX_TILES` tiles.
    """

    def compute_spans(side: int, count: int) -> list[tuple[int, int]]:
        starts = np.linspace(0, max(side - tile_size, 0), count).round().astype(int).tolist()
        return [(start, min(start + tile_size, side)) for start in starts]

    if max(image_size) <= tile_size:
        return []
    row_count, column_count = (
        math.ceil(max(side - tile_size, 0) / max(tile_size - round(tile_size * overlap_fraction), 1)) + 1
        for side in image_size
    )
    if row_count * column_count > MAX_TILES:
        raise InputError(
            f"--tile {tile_size} with --tile-overlap {overlap_fraction:g} gives {row_count * column_count:,} tiles for "
            f"{image_size[1]}x{image_size[0]} pixels, expected at most {MAX_TILES:,}: raise --tile or "
            "lower --tile-overlap"
        )
    rows, columns = compute_spans(image_size[0], row_count), compute_spans(image_size[1], column_count)
    return [(left, top, right, bottom) for top, bottom in rows for left, right in columns]


def merge_view_detections(
    detections_by_view: Sequence[Detections], view_boxes: Sequence[PixelBox], detection_filter: DetectionFilter
) -> Detections:
    """Merge the detections of all views into one row per object.

    Args:
        detections_by_view: Each view's detections in image coordinates. The first view is the full image.
        view_boxes: Each view's (left, top, right, bottom) in the image.
        detection_filter: The class groups and IoU thresholds for NMS across views.
    """
    detections = Detections.concatenate(detections_by_view)
    if len(detections) < 2:
        return detections
    order = argsort_descending(detections.confidence)
    detections, view_indices = (
        detections[order],
        np.repeat(np.arange(len(detections_by_view)), list(map(len, detections_by_view)))[order],
    )
    classes, groups = detections.class_id.copy(), detection_filter.get_group_ids(detections.class_id).copy()
    corners, view_bounds = detections.xyxy.T.astype(np.float64), np.array(view_boxes, np.float64)[view_indices].T
    margin = np.maximum(EDGE_MARGIN_FRACTION * (view_bounds[2:] - view_bounds[:2]).max(0), EDGE_MARGIN_PIXELS)
    is_inner_edge = view_bounds != np.array(view_boxes[0])[:, None]
    clipped_sides = is_inner_edge & (np.abs(corners - view_bounds) <= margin)
    is_fragment = clipped_sides.any(0)

    representatives = _merge_fragments(
        detections,
        is_fragment,
        view_indices,
        _match_across_views(corners, view_bounds, view_indices, groups, is_fragment, detections.corners),
    )
    _merge_fragment_shapes(detections, representatives, is_fragment, view_bounds)
    merged_boxes = detections.xyxy.T.astype(np.float64)
    # A side stays open if merging did not extend the box past the tile edge.
    open_sides = np.zeros_like(clipped_sides)
    np.logical_or.at(
        open_sides.T,
        representatives,
        (clipped_sides & (np.abs(merged_boxes[:, representatives] - view_bounds) <= margin)).T,
    )
    open_sides &= is_fragment
    keep = representatives == np.arange(len(detections))
    in_view = merged_boxes[:, representatives].clip(np.tile(view_bounds[:2], (2, 1)), np.tile(view_bounds[2:], (2, 1)))
    is_fully_visible = compute_overlap(corners, in_view) > FULLY_VISIBLE_IOU_THRESHOLD
    keep[
        _find_contained_fragments(
            merged_boxes,
            open_sides,
            groups,
            view_indices,
            is_fully_visible,
            representatives,
            margin,
            detections.corners,
        )
    ] = False
    order = np.flatnonzero(keep)[argsort_descending(detections.confidence[keep])]
    thresholds = detection_filter.get_iou_thresholds(classes[order])
    rotated = (
        None
        if detections.corners is None
        else detection_filter.build_rotated_boxes(corners_to_xywhr(detections.corners[order]), thresholds)
    )
    bounds = rotated.bounds.T if rotated else detections.xyxy[order]
    suppression = NmsSolver(
        bounds, groups[order], thresholds, "hard", detection_filter.overlap, view_indices[order], rotated
    )
    return detections[order[suppression.run_greedy(len(order))]]


def _match_across_views(
    corners: Array, view_bounds: Array, view_indices: Array, groups: Array, is_fragment: Array, oriented: Array | None
) -> list[tuple[int, int]]:
    """Return the row pairs, with at least one fragment, that match in the area common to their views, best first."""
    matches: list[tuple[float, int, int]] = []
    for a, b in SweepIndex(corners, groups).find_pairs()[1]:
        relevant = (is_fragment[a] | is_fragment[b]) & (view_indices[a] != view_indices[b]) & (groups[a] == groups[b])
        a, b = a[relevant], b[relevant]
        low = np.tile(np.maximum(view_bounds[:2, a], view_bounds[:2, b]), (2, 1))
        high = np.tile(np.minimum(view_bounds[2:, a], view_bounds[2:, b]), (2, 1))
        if oriented is None:
            iou = compute_overlap(corners[:, a].clip(low, high), corners[:, b].clip(low, high))
        else:
            iou = compute_windowed_iou(oriented[a], oriented[b], np.vstack([np.minimum(low, high)[:2], high[:2]]).T)
        is_match = iou > CROSS_VIEW_IOU_THRESHOLD
        matches += zip(
            (-iou[is_match]).tolist(),
            np.minimum(a, b)[is_match].tolist(),
            np.maximum(a, b)[is_match].tolist(),
            strict=True,
        )
    return [(a, b) for _, a, b in sorted(matches)]


def _merge_fragments(
    detections: Detections, is_fragment: Array, view_indices: Array, pairs: list[tuple[int, int]]
) -> Array:
    """Return each row's representative row, and update `detections` in place.

    A fragment merges into a complete box if one matches. Otherwise the fragments merge into their enclosing box.
    """
    representatives = list(range(len(detections)))
    members = {row: [row] for pair in pairs for row in pair}
    for pair in pairs:
        a, b = sorted((representatives[row] for row in pair), key=lambda row: (is_fragment[row], row))
        # Two boxes from one view are two objects, and NMS decides between two complete boxes.
        if (
            a == b
            or not is_fragment[b]
            or {view_indices[row] for row in members[a]} & {view_indices[row] for row in members[b]}
        ):
            continue
        if is_fragment[a]:
            detections.xyxy[a] = compute_enclosing_box(detections.xyxy[a], detections.xyxy[b])
        if detections.confidence[b] > detections.confidence[a]:
            detections.confidence[a], detections.class_id[a] = detections.confidence[b], detections.class_id[b]
        for row in members[b]:
            representatives[row] = a
        members[a] += members.pop(b)
    return np.array(representatives)


def _merge_fragment_shapes(
    detections: Detections, representatives: Array, is_fragment: Array, view_bounds: Array
) -> None:
    """Merge the masks, keypoints or corners of each object that was built from fragments, in place."""
    if merge_fragments := TASK_HANDLERS[detections.task].merge_fragments:
        row_counts = np.bincount(representatives, minlength=len(representatives))
        for row in np.flatnonzero(is_fragment & (row_counts > 1)).tolist():
            fragment_rows = np.flatnonzero(representatives == row)
            merge_fragments(detections, row, fragment_rows, view_bounds.T[fragment_rows])


def _find_contained_fragments(
    corners: Array,
    open_sides: Array,
    groups: Array,
    view_indices: Array,
    is_fully_visible: Array,
    representatives: Array,
    margin: Array,
    oriented: Array | None,
) -> list[int]:
    """Return the fragments that are parts of a complete box. A fragment that a view detected in addition to that same
    object is a neighbor, and is kept.

    `is_fully_visible` marks the rows whose box covers all of their object that lies in their view.
    """
    objects = np.unique(representatives)
    views_by_object: dict[int, set[int]] = defaultdict(set)
    full_views_by_object: dict[int, set[int]] = defaultdict(set)
    for row, view_index, is_full in zip(
        representatives.tolist(), view_indices.tolist(), is_fully_visible.tolist(), strict=True
    ):
        views_by_object[row].add(view_index)
        if is_full:
            full_views_by_object[row].add(view_index)
    is_open = open_sides.sum(0) > 0
    contained_rows = []
    for a, b in SweepIndex(corners[:, objects], groups[objects]).find_pairs()[1]:
        fragment, container = objects[np.concatenate([a, b])], objects[np.concatenate([b, a])]
        contained_fraction = compute_intersection(corners[:, fragment], corners[:, container]) / np.maximum(
            compute_area(corners[:, fragment]), MIN_POSITIVE_FLOAT
        )
        if oriented is not None:
            contained_fraction = np.minimum(
                contained_fraction, compute_rotated_overlap(oriented[fragment], oriented[container], "ios")
            )
        is_outside = OUTWARD_SIGNS * (corners[:, container] - corners[:, fragment]) > margin[fragment]
        extends_past_edge = (open_sides[:, fragment] & is_outside).any(0)
        is_contained = (
            extends_past_edge
            & (contained_fraction > MIN_CONTAINED_FRACTION)
            & ~is_open[container]
            & (groups[fragment] == groups[container])
        )
        pairs = zip(fragment[is_contained].tolist(), container[is_contained].tolist(), strict=True)
        contained_rows += [row for row, other in pairs if not views_by_object[row] <= full_views_by_object[other]]
    return contained_rows
