"""Drawing masks, boxes, keypoints, trails, regions and lines, in place on (height, width, 3) uint8 BGR images."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import accumulate, pairwise, starmap
from typing import NamedTuple

import cv2
import numpy as np

from ..analytics.regions import region_to_polygon, shape_to_pixels
from ..config.converters import NamedShape
from ..core.text import escape_unprintable
from ..core.types import Array
from ..postprocess.detections import Detections
from ..postprocess.panoptic import Segmentation
from ..postprocess.pose import MIN_KEYPOINT_VISIBILITY
from .labels import YELLOW, BgrColor, DrawCall, Label, Rectangle, get_class_color, get_track_color

MASK_OPACITY = 0.4
MAX_THIN_LINE_WIDTH = 2
OBJECT_TO_LINE_RATIO = 10  # a box's mean side divided by its maximum line width, so small objects stay visible
# A thin box is one or two concentric 1-pixel rings. These are their corners' indices into xyxy, and their offsets.
RING_INDICES = np.array([[[0, 1], [2, 1], [2, 3], [0, 3]]] * 2)
RING_OFFSETS = np.array([[[0, 0], [-1, 0], [-1, -1], [0, -1]], [[-1, -1], [0, -1], [0, 0], [-1, 0]]], np.int32)
SUBPIXEL_BITS = 4  # fractional bits of OpenCV's fixed-point coordinates
MAX_FIXED_POINT_COORDINATE = 1 << 26  # outside any image, with no overflow in sums; NaN also maps to it
# COCO's 17 points are the nose, and then the left and right eye, ear, shoulder, elbow, wrist, hip, knee and ankle.
COCO_KEYPOINT_COUNT = 17
LEFT_LIMB_COLOR, RIGHT_LIMB_COLOR, CENTER_LIMB_COLOR = (60, 230, 60), (0, 150, 255), (255, 220, 80)
COCO_KEYPOINT_COLORS = [CENTER_LIMB_COLOR, *(LEFT_LIMB_COLOR, RIGHT_LIMB_COLOR) * 8]
COCO_SKELETON = {
    LEFT_LIMB_COLOR: [(0, 1), (1, 3), (3, 5), (5, 7), (7, 9), (5, 11), (11, 13), (13, 15)],
    RIGHT_LIMB_COLOR: [(0, 2), (2, 4), (4, 6), (6, 8), (8, 10), (6, 12), (12, 14), (14, 16)],
    CENTER_LIMB_COLOR: [(1, 2), (5, 6), (11, 12)],
}


def overlay_segments(image: Array, segmentation: Segmentation, palette: list[BgrColor]) -> None:
    colors = np.array([(0, 0, 0), *(get_class_color(n, palette) for n in range(len(segmentation.segments)))], np.uint8)
    if segmentation.segments:
        cv2.addWeighted(image, 0.5, colors[segmentation.ids], 0.5, 0, image)


def overlay_masks(image: Array, masks: Array, colors: Sequence[BgrColor], line_width: int) -> None:
    """Blend each mask within its box, largest first. A light outline separates masks of the same color."""
    for mask, color in sorted(zip(masks, colors, strict=True), key=lambda pair: -pair[0].area):
        if mask.area:
            region = image[mask.slices]
            blend_matrix = np.column_stack([np.eye(3) * (1 - MASK_OPACITY), np.multiply(color, MASK_OPACITY)])
            cv2.copyTo(cv2.transform(region, blend_matrix), mask.pixels().view(np.uint8), region)
            cv2.polylines(image, mask.polygons, True, [(value + 255) // 2 for value in color], max(line_width // 2, 1))


class BoxGeometry(NamedTuple):
    """What drawing needs of one image's n boxes, in pixels."""

    boxes: list[Rectangle]
    sides: list[float]  # the geometric mean of each width and height
    max_line_widths: list[float]
    rings: Array  # (n, 2, 4, 2) int32: the x and y of the corners of the inner and the outer ring


def compute_box_geometry(batch: Sequence[Array]) -> list[BoxGeometry]:
    """Return the geometry of each image's (n, 4) xyxy boxes, with one NumPy call for each step of the whole batch."""
    if not batch:
        return []
    xyxy = np.concatenate(batch)
    sides = np.sqrt(np.abs((xyxy[:, 2] - xyxy[:, 0]) * (xyxy[:, 3] - xyxy[:, 1])))
    corners = xyxy.astype(np.int32)
    rings = corners.take(RING_INDICES, 1) + RING_OFFSETS
    boxes, mean_sides, line_widths = corners.tolist(), sides.tolist(), (sides / OBJECT_TO_LINE_RATIO).tolist()
    bounds = pairwise(accumulate(map(len, batch), initial=0))
    return [BoxGeometry(boxes[x], mean_sides[x], line_widths[x], rings[x]) for x in starmap(slice, bounds)]


def plan_boxes(
    image: Array, geometry: BoxGeometry, rows: range, colors: Sequence[BgrColor], line_widths: Sequence[int]
) -> list[DrawCall]:
    """Return the calls that draw the boxes in `rows`, last row first. Adjacent thin boxes of one style share a call."""
    calls: list[DrawCall] = []
    end = rows.stop
    for row in reversed(rows):
        color, line_width = colors[row], line_widths[row]
        if line_width > MAX_THIN_LINE_WIDTH:
            calls.append(partial(_draw_thick_box, image, geometry.boxes[row], color, line_width))
        elif row > rows.start and colors[row - 1] == color and line_widths[row - 1] == line_width:
            continue
        else:
            rings = geometry.rings[row:end, :line_width].reshape(-1, 4, 2)
            calls.append(partial(cv2.polylines, image, rings, True, color))
        end = row
    return calls


def _draw_thick_box(image: Array, box: Rectangle, color: BgrColor, line_width: int) -> None:
    """Draw `box` as four filled rectangles, since OpenCV's thick lines are slow and one pixel too wide."""
    margin = line_width // 2
    left, top, right, bottom = box[0] - margin, box[1] - margin, box[2] + margin, box[3] + margin
    for x, y in ((left, top), (right - line_width, bottom - line_width)):
        cv2.rectangle(image, (left, y, right - left, line_width), color, -1)
        cv2.rectangle(image, (x, top, line_width, bottom - top), color, -1)


def draw_oriented_box(image: Array, corners: Array, color: BgrColor, line_width: int) -> None:
    cv2.polylines(image, [_to_fixed_point(corners)], True, color, line_width, _get_line_type(line_width), SUBPIXEL_BITS)


def draw_keypoints(
    image: Array, keypoints: Array, line_width: int, point_radius: int | None = None, with_skeleton: bool = True
) -> None:
    """Draw one object's (k, 2 or 3) x, y and visibility. Only COCO's keypoints have a skeleton."""
    visible, points, is_coco = (
        get_keypoint_visibility(keypoints),
        _to_fixed_point(keypoints[:, :2]),
        len(keypoints) == COCO_KEYPOINT_COUNT,
    )
    for side, pairs in get_visible_limbs(visible).items() if with_skeleton else ():
        cv2.polylines(
            image, [points[pair] for pair in pairs], False, side, line_width, _get_line_type(line_width), SUBPIXEL_BITS
        )
    radius = (max(line_width, 2) if point_radius is None else point_radius) << SUBPIXEL_BITS
    for index in np.flatnonzero(visible).tolist():
        color = COCO_KEYPOINT_COLORS[index] if is_coco else get_track_color(index)
        cv2.circle(image, points[index].tolist(), radius, color, -1, cv2.LINE_AA, SUBPIXEL_BITS)


def get_keypoint_visibility(keypoints: Array) -> list[bool]:
    return np.logical_and(np.isfinite(keypoints).all(1), (keypoints[:, 2:] >= MIN_KEYPOINT_VISIBILITY).all(1)).tolist()


def get_visible_limbs(visible: Sequence[bool]) -> dict[BgrColor, list[list[int]]]:
    """Return the index pairs of the visible limbs, by color. Only COCO's keypoints have a skeleton."""
    sides = COCO_SKELETON if len(visible) == COCO_KEYPOINT_COUNT else {}
    return {side: [[a, b] for a, b in pairs if visible[a] and visible[b]] for side, pairs in sides.items()}


def draw_trails(image: Array, trails: Mapping[int, Array], line_width: int) -> None:
    for track_id, centers in trails.items():
        cv2.polylines(
            image, [_to_fixed_point(centers)], False, get_track_color(track_id), line_width, cv2.LINE_AA, SUBPIXEL_BITS
        )


def plan_region(image: Array, region: NamedShape, detections: Detections, line_width: int) -> tuple[DrawCall, Label]:
    """Return the call that outlines `region`, and a label for its top vertex with the number of objects inside."""
    points = region_to_polygon(region, image.shape[:2]).round().astype(np.int32)
    x, y = points[points[:, 1].argmin()].tolist()
    label = Label(escape_unprintable(f"{region.name}: {detections.regions[region.name].sum()}"), YELLOW, (x, y, x, y))
    return partial(cv2.polylines, image, [points], True, YELLOW, line_width, cv2.LINE_AA), label


def draw_count_lines(image: Array, lines: Sequence[NamedShape], line_width: int) -> None:
    for line in lines:
        start, end = shape_to_pixels(line, image.shape[:2]).round().astype(int).tolist()
        cv2.line(image, start, end, YELLOW, line_width, cv2.LINE_AA)


def _get_line_type(line_width: int) -> int:
    """Return the OpenCV line type. Antialiasing fades a 1-pixel line, and doubles the width of a 2-pixel line."""
    return cv2.LINE_AA if line_width > 2 else cv2.LINE_8


def _to_fixed_point(points: Array) -> Array:
    return np.fmax(
        np.fmin(points * (1 << SUBPIXEL_BITS), MAX_FIXED_POINT_COORDINATE), -MAX_FIXED_POINT_COORDINATE
    ).astype(np.int32)
