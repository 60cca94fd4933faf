"""Positioning labels so that they do not overlap, and keeping them stable between frames."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ..core.types import Array, Size
from .labels import Label, Rectangle, TextRenderer

# Anchor search, whose time does not depend on the number of labels.

CELLS_PER_LABEL_HEIGHT = 6  # the resolution of the occupancy grid
SMALL_OBJECT_LABEL_HEIGHTS = 4  # a label would occlude much of an object that is no taller than this
# The fraction of a crowded image that labels may cover. Tuned visually on an image of 500 boats.
MAX_CROWDED_COVERAGE = 0.03


class LabelAnchor(NamedTuple):
    """A label's position. On each axis, its offset is a fraction of the box's side plus a multiple of the label's."""

    box_x: float
    label_x: float
    box_y: float
    label_y: float

    @property
    def is_inside(self) -> bool:
        return (self.box_x, self.label_x) in ((0, 0), (1, -1)) and (self.box_y, self.label_y) in ((0, 0), (1, -1))


ADJACENT_ANCHORS = [
    LabelAnchor(0, 0, 0, -1), LabelAnchor(0, 0, 0, 0), LabelAnchor(1, -1, 0, -1),  # at its top
    LabelAnchor(0, 0, 1, 0), LabelAnchor(1, -1, 1, 0), LabelAnchor(0, 0, 1, -1),  # at its bottom
    LabelAnchor(1, 0, 0, 0), LabelAnchor(0, -1, 0, 0), LabelAnchor(1, 0, 1, -1), LabelAnchor(0, -1, 1, -1),  # beside it
]  # fmt: skip
DISTANT_ANCHORS = [  # rows above and below the box, connected to it by a leader line
    LabelAnchor(0.5, across, box_y, label_y)
    for rows in (1.3, 2.6, 3.9, 5.2)
    for box_y, label_y in ((0, -1 - rows), (1, rows))
    for across in (-0.5, 0, -1)
]
LABEL_ANCHORS = ADJACENT_ANCHORS + DISTANT_ANCHORS  # in order of preference
OUTSIDE_ANCHORS = [anchor for anchor in ADJACENT_ANCHORS if not anchor.is_inside]
Placement = tuple[LabelAnchor, Rectangle]


class _OccupancyGrid:
    """The occupied cells of an image, as one integer bitmask for each row."""

    def __init__(self, height: int, cell_size: int) -> None:
        self._cell_size, self._rows = cell_size, [0] * (height // cell_size + 1)
        self._columns = 0  # at least the union of all rows

    def is_free(self, rect: Rectangle) -> bool:
        if self._columns:
            rows, bits = self._get_cell_mask(rect)
            if bits & self._columns:
                for row in self._rows[rows]:
                    if row & bits:
                        return False
        return True

    def mark_occupied(self, rect: Rectangle) -> None:
        rows, bits = self._get_cell_mask(rect)
        self._rows[rows] = [row | bits for row in self._rows[rows]]
        self._columns |= bits

    def release(self, rect: Rectangle) -> None:
        rows, bits = self._get_cell_mask(rect)
        self._rows[rows] = [row & ~bits for row in self._rows[rows]]

    def _get_cell_mask(self, rect: Rectangle) -> tuple[slice, int]:
        (left, top, right, bottom), cell = rect, self._cell_size
        return slice(top // cell, (bottom - 1) // cell + 1), (2 << (right - 1) // cell) - (1 << left // cell)


class LabelLayout:
    """The occupancy of one image by labels of equal `label_height`. Boxes and rectangles are in pixels."""

    def __init__(self, image_size: Size, label_height: int, is_crowded: bool) -> None:
        self._image_size, self._label_height, self._is_crowded = image_size, label_height, is_crowded
        self._cell_size = max(label_height // CELLS_PER_LABEL_HEIGHT, 1)
        self._remaining_width = (
            MAX_CROWDED_COVERAGE * image_size[0] * image_size[1] / label_height if is_crowded else math.inf
        )
        self._label_grid, self._object_grid = (
            _OccupancyGrid(image_size[0], self._cell_size),
            _OccupancyGrid(image_size[0], self._cell_size),
        )

    def mark_objects(self, boxes: Iterable[Sequence[int]]) -> None:
        """Exclude the interiors of small objects from label placement."""
        margin, max_height = self._cell_size, SMALL_OBJECT_LABEL_HEIGHTS * self._label_height
        for left, top, right, bottom in boxes:
            if 2 * margin < bottom - top <= max_height and 2 * margin < right - left:
                self._object_grid.mark_occupied(
                    (max(left + margin, 0), max(top + margin, 0), max(right - margin, 1), max(bottom - margin, 1))
                )

    def reserve_caption(self, rect: Rectangle) -> None:
        self._label_grid.mark_occupied(rect)

    def mark_occupied(self, rect: Rectangle) -> None:
        self._label_grid.mark_occupied(rect)
        self._remaining_width -= rect[2] - rect[0]

    def release(self, rect: Rectangle) -> None:
        self._label_grid.release(rect)
        self._remaining_width += rect[2] - rect[0]

    def is_free(self, rect: Rectangle) -> bool:
        return self._label_grid.is_free(rect)

    def choose_placement(self, box: Rectangle, label_width: int) -> Placement | None:
        """Return the first free anchor, preferring those that occlude no small object, or None.

        In a crowded image, the anchor must occlude no small object and be adjacent to `box`.
        """
        if label_width > self._remaining_width:
            return None
        fits_inside = (
            box[2] - box[0] >= label_width and box[3] - box[1] > SMALL_OBJECT_LABEL_HEIGHTS * self._label_height
        )
        occluding_placement = None
        for anchor in ADJACENT_ANCHORS if fits_inside else OUTSIDE_ANCHORS:
            rect = self.compute_rect(box, label_width, anchor)
            if self._label_grid.is_free(rect):
                if self._object_grid.is_free(rect):
                    return anchor, rect
                if not (self._is_crowded or occluding_placement):
                    occluding_placement = anchor, rect
        if self._is_crowded or occluding_placement:
            return occluding_placement
        for anchor in DISTANT_ANCHORS:
            if self._label_grid.is_free(rect := self.compute_rect(box, label_width, anchor)):
                return anchor, rect
        return None

    def compute_rect(self, box: Rectangle, label_width: int, anchor: LabelAnchor) -> Rectangle:
        """Return the label's rectangle at `anchor`, shifted to lie within the image."""
        (x1, y1, x2, y2), (box_x, label_x, box_y, label_y), label_height = box, anchor, self._label_height
        left = round(x1 + box_x * (x2 - x1) + label_x * label_width)
        top = round(y1 + box_y * (y2 - y1) + label_y * label_height)
        max_left, max_top = self._image_size[1] - label_width, self._image_size[0] - label_height
        if not (0 <= left <= max_left and 0 <= top <= max_top):
            left, top = max(min(left, max_left), 0), max(min(top, max_top), 0)
        return left, top, left + label_width, top + label_height


# Assigning anchors, and keeping them stable between frames.

Density = Literal["sparse", "dense", "crowded"]  # default labels; smaller ones; compact ones with a legend

# Heuristics, tuned visually on videos of people who pass each other.
HYSTERESIS_FRAMES = 25  # for which a preferred anchor must stay free before a label moves to it
LABEL_MAX_AGE_FRAMES = 10  # for which the anchor of an undetected object is retained
MATCH_RADIUS_LABEL_HEIGHTS = 2  # how far the center of an untracked box may move between frames
MAX_CANDIDATES_PER_CELL = 8  # bounds the matching time when many boxes coincide


@dataclass(eq=False, slots=True)
class _TrackedLabel:
    """One object's label across the frames of a video."""

    label: Label
    first_frame: int  # the frame in which it appeared
    last_frame: int = 0  # the latest frame that had it
    anchor: LabelAnchor | None = None
    pending_frames: int = 0  # consecutive frames for which a preferred anchor has been free


@dataclass
class LabelState:
    """The drawing state that carries over between the frames of a video."""

    trails: Mapping[int, Array] = field(default_factory=dict)
    density: Density = "sparse"
    density_mismatch_frames: int = 0  # consecutive frames whose density differed from `density`
    frame_number: int = 0
    tracked_labels: list[_TrackedLabel] = field(default_factory=list)

    def debounce_density(self, density: Density) -> Density:
        """Return the density to draw with, which changes to `density` only after `HYSTERESIS_FRAMES` frames."""
        self.density_mismatch_frames = 0 if density == self.density else self.density_mismatch_frames + 1
        if not self.frame_number or self.density_mismatch_frames > HYSTERESIS_FRAMES:
            self.density, self.density_mismatch_frames = density, 0
        return self.density


def place_labels(
    labels: Sequence[Label], text_renderer: TextRenderer, layout: LabelLayout, label_state: LabelState
) -> list[tuple[Label, Rectangle]]:
    """Return the labels that fit, with their rectangles. Priority is by age, and then by order in `labels`."""
    tracked_labels = _track_labels(labels, label_state, MATCH_RADIUS_LABEL_HEIGHTS * text_renderer.line_height)
    rects: dict[_TrackedLabel, Rectangle] = {}
    for tracked in tracked_labels:  # first, keep the anchors that are still free
        if tracked.anchor:
            rect = layout.compute_rect(
                tracked.label.box, text_renderer.measure_width(tracked.label.text), tracked.anchor
            )
            if layout.is_free(rect):
                rects[tracked] = rect
                layout.mark_occupied(rect)
    for tracked in tracked_labels:
        if tracked in rects and tracked.anchor == LABEL_ANCHORS[0]:
            continue
        box, width, current_rect = (
            tracked.label.box,
            text_renderer.measure_width(tracked.label.text),
            rects.pop(tracked, None),
        )
        if current_rect:
            layout.release(current_rect)
        best_anchor, best_rect = layout.choose_placement(box, width) or (None, None)
        tracked.pending_frames = tracked.pending_frames + 1 if current_rect and best_anchor != tracked.anchor else 0
        if not current_rect or tracked.pending_frames > HYSTERESIS_FRAMES:
            tracked.anchor, tracked.pending_frames, current_rect = best_anchor, 0, best_rect
        if current_rect:
            rects[tracked] = current_rect
            layout.mark_occupied(current_rect)
    return [(tracked.label, rect) for tracked, rect in rects.items()]


def _track_labels(labels: Sequence[Label], label_state: LabelState, match_radius: int) -> list[_TrackedLabel]:
    """Match each label by track id, or else to the nearest unmatched label of its class, or else start a new one.

    Returns the matches, oldest first.
    """
    label_state.frame_number += 1
    if not label_state.tracked_labels:
        label_state.tracked_labels = [
            _TrackedLabel(x, label_state.frame_number, label_state.frame_number) for x in labels
        ]
        return label_state.tracked_labels
    by_track = {
        tracked.label.track_id: tracked for tracked in label_state.tracked_labels if tracked.label.track_id >= 0
    }
    by_cell = defaultdict(list)
    track_ids = {label.track_id for label in labels if label.track_id >= 0}
    for tracked in label_state.tracked_labels:
        if tracked.label.track_id not in track_ids:
            by_cell[_get_grid_key(tracked.label, match_radius)].append(tracked)
    tracked_labels = []
    for label in labels:
        match = by_track.pop(label.track_id, None)
        if by_cell and not match:
            class_id, column, row = _get_grid_key(label, match_radius)
            cells = (by_cell.get((class_id, column + x, row + y), []) for x in (-1, 0, 1) for y in (-1, 0, 1))
            candidates = (
                tracked
                for cell in cells
                for tracked in cell[:MAX_CANDIDATES_PER_CELL]
                if tracked.last_frame < label_state.frame_number
            )
            match = min(candidates, key=lambda tracked: math.dist(tracked.label.box, label.box), default=None)
        tracked_labels.append(match or _TrackedLabel(label, label_state.frame_number))
        tracked_labels[-1].label, tracked_labels[-1].last_frame = label, label_state.frame_number
    label_state.tracked_labels = tracked_labels + [
        tracked
        for tracked in label_state.tracked_labels
        if 0 < label_state.frame_number - tracked.last_frame < LABEL_MAX_AGE_FRAMES
    ]
    return sorted(tracked_labels, key=lambda tracked: tracked.first_frame)


def _get_grid_key(label: Label, cell_size: int) -> tuple[int, int, int]:
    left, top, right, bottom = label.box
    return label.class_id, (left + right) // 2 // cell_size, (top + bottom) // 2 // cell_size
