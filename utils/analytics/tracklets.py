"""Estimating the boxes of objects in the video frames in which the model missed them.

Boxes are linked into tracklets. A gap between two observations is interpolated. Before its first observation and after
its last, a tracklet is extrapolated at constant velocity and constant size. `--track` is not used: it needs an optional
dependency, and cannot estimate backward in time.
"""

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from ..core.types import Array
from ..ops.iou import MIN_POSITIVE_FLOAT, compute_area, compute_intersection, compute_overlap
from ..postprocess.detections import Detections
from .tracked_object import BORDER_PIXELS

# The extrapolation lasts for the longer of these seconds and frames. Looking ahead costs memory and latency.
LOOKAHEAD_SECONDS, LOOKBEHIND_SECONDS, MIN_WINDOW_FRAMES = 0.5, 1.0, 2
TRACKLET_IOU_THRESHOLD = 0.25  # with a tracklet's predicted box
MIN_SIZE_RATIO = 0.6  # of heights, and of widths; a box that shrinks further counts as a miss of the whole object
CLUSTER_IOU_THRESHOLD = 0.45  # with a higher-scoring box of the same frame
MAX_FIRST_STEP = 3  # between an object's first two frames, in multiples of its longer side
COVERED_FRACTION = 0.75  # of a box's area, inside other boxes
VELOCITY_OBSERVATIONS = 12  # the velocity is averaged over this many, since boxes jitter
MIN_VELOCITY_SECONDS = 0.2  # two observations that are closer in time give no usable velocity
MIN_STEP_SECONDS = 1e-3


class Timestamp(NamedTuple):
    frame_index: int  # counts the frames given to `TrackletSet.add_frame`
    seconds: float


class Observation(NamedTuple):
    frame_index: int
    seconds: float
    box: Array  # (4,) x1, y1, x2, y2 in pixels
    is_clipped: Array  # (4,) bool: the edge lies on the image border


@dataclass(eq=False)
class Tracklet:
    observations: list[Observation] = field(default_factory=list)
    velocity: Array = field(default_factory=lambda: np.zeros(4))  # pixels per second, at the last observation
    is_confirmed: bool = False  # it has had a confident box that was neither a duplicate nor a part of another
    # In the frame before its first observation, or after its last, other boxes cover it. It is then a duplicate or
    # is occluded, and a longer extrapolation than `MIN_WINDOW_FRAMES` would leave a patch over no object.
    starts_covered: bool = False
    ends_covered: bool = False

    def predict_box(self, seconds: float) -> Array:
        last = self.observations[-1]
        return last.box + self.velocity * (seconds - last.seconds)

    def estimate_box(self, timestamp: Timestamp) -> Array | None:
        """The (4,) box in a frame without an observation, or None if the object is taken to be absent."""
        observations = self.observations
        index = bisect.bisect_left(observations, timestamp.frame_index, key=attrgetter("frame_index"))
        if index < len(observations) and observations[index].frame_index == timestamp.frame_index:
            return None
        if 0 < index < len(observations):
            before, after = observations[index - 1 : index + 1]
            if self.ends_covered and not self.is_confirmed:
                return None
            fraction = (timestamp.seconds - before.seconds) / (after.seconds - before.seconds)
            return before.box + (after.box - before.box) * fraction
        if index:
            nearest, window, max_seconds = observations[-1], observations[-VELOCITY_OBSERVATIONS:], LOOKBEHIND_SECONDS
        else:
            nearest, window, max_seconds = observations[0], observations[:VELOCITY_OBSERVATIONS], LOOKAHEAD_SECONDS
        duration = window[-1].seconds - window[0].seconds
        has_velocity = len(window) > 2 or duration >= MIN_VELOCITY_SECONDS
        is_covered = self.ends_covered if index else self.starts_covered
        if is_covered or (nearest.is_clipped.any() and not has_velocity):  # the latter is likely outside the image
            max_seconds = 0
        if not (self.is_confirmed and _is_within(nearest, timestamp, max_seconds)):
            return None
        return nearest.box + has_velocity * _estimate_velocity(window) * (timestamp.seconds - nearest.seconds)


class TrackletSet:
    """The tracklets of one video or camera."""

    def __init__(self, confirm_confidence: float) -> None:
        self._confirm_confidence = confirm_confidence
        self._tracklets: list[Tracklet] = []
        self._timestamp = Timestamp(-1, -np.inf)
        self._primary_boxes = np.zeros((0, 4))  # of the last frame

    def add_frame(self, detections: Detections, seconds: float | None) -> Timestamp:
        """Link the next frame's detections, which are sorted by confidence. `seconds` is None if it is unknown."""
        earliest = self._timestamp.seconds + MIN_STEP_SECONDS
        now = self._timestamp = Timestamp(self._timestamp.frame_index + 1, max(seconds or 0.0, earliest))
        boxes = detections.xyxy.astype(np.float64)
        height, width = detections.size or (np.inf, np.inf)
        is_clipped = np.abs(boxes - (0, 0, width, height)) <= BORDER_PIXELS
        is_primary = _find_primary_boxes(boxes.T)
        confirms = is_primary & (detections.confidence >= self._confirm_confidence)
        matches = self._match_boxes(boxes.T, is_clipped.T, is_primary, confirms)
        for row, box in enumerate(boxes):
            if (tracklet := matches.get(row)) is None:
                self._tracklets.append(tracklet := Tracklet(starts_covered=_is_covered(box, self._primary_boxes)))
            tracklet.observations.append(Observation(*now, box, is_clipped[row]))
            tracklet.velocity = _estimate_velocity(tracklet.observations[-VELOCITY_OBSERVATIONS:])
            tracklet.is_confirmed |= bool(confirms[row])
        self._primary_boxes = boxes[is_primary]
        for tracklet in self._tracklets:
            if tracklet.observations[-1].frame_index == now.frame_index - 1:
                tracklet.ends_covered = _is_covered(tracklet.predict_box(now.seconds), self._primary_boxes)
        return now

    def pop_missed_boxes(self, timestamp: Timestamp) -> Array:
        """The (n, 4) estimated boxes of the objects that were not detected in a frame.

        Call it for each frame in order: it discards the observations that later frames do not need.
        """
        estimates = [box for tracklet in self._tracklets if (box := tracklet.estimate_box(timestamp)) is not None]
        for tracklet in self._tracklets:
            observations = tracklet.observations
            while len(observations) > VELOCITY_OBSERVATIONS and observations[1].frame_index <= timestamp.frame_index:
                del observations[0]
        self._tracklets = [tracklet for tracklet in self._tracklets if not _has_expired(tracklet, timestamp)]
        return np.array(estimates).reshape(-1, 4)

    def _match_boxes(self, boxes: Array, is_clipped: Array, is_primary: Array, confirms: Array) -> dict[int, Tracklet]:
        """The tracklet that each of the (4, n) boxes continues, by row."""
        tracklets, now = self._tracklets, self._timestamp
        if not tracklets:
            return {}
        predicted = np.array([tracklet.predict_box(now.seconds) for tracklet in tracklets]).T[:, :, None]
        last = np.array([tracklet.observations[-1].box for tracklet in tracklets]).T[:, :, None]
        sizes, last_sizes = (boxes[2:] - boxes[:2])[:, None], last[2:] - last[:2]
        size_ratio = np.minimum(sizes, last_sizes) / np.maximum(np.maximum(sizes, last_sizes), MIN_POSITIVE_FLOAT)
        size_ratio = np.maximum(size_ratio, (is_clipped[:2] ^ is_clipped[2:])[:, None]).min(0)  # entering or leaving
        # (tracklets, boxes)
        iou = np.maximum(compute_overlap(predicted, boxes[:, None]), compute_overlap(last, boxes[:, None]))
        is_confirmed = np.array([tracklet.is_confirmed for tracklet in tracklets])[:, None]
        was_detected = np.array(
            [tracklet.observations[-1].frame_index == now.frame_index - 1 for tracklet in tracklets]
        )[:, None]
        # Duplicates rank last, or a moving object would match the box that trails it and appear stationary.
        scores = (iou >= TRACKLET_IOU_THRESHOLD) * (
            iou + was_detected + 2 * is_confirmed + 2 * is_primary + 2 * (is_confirmed & is_primary)
        )
        # A new object has no velocity yet, and may move further than its own size.
        is_new = (
            was_detected & is_confirmed & np.array([len(tracklet.observations) == 1 for tracklet in tracklets])[:, None]
        )
        shifts = ((boxes[:2] + boxes[2:])[:, None] - last[:2] - last[2:]) / 2
        steps = np.hypot(*shifts) / np.maximum(sizes.max(0), MIN_POSITIVE_FLOAT)
        is_first_step = is_new & confirms & (steps < MAX_FIRST_STEP)
        scores = np.maximum(scores, is_first_step * (6 - steps / MAX_FIRST_STEP))  # just below an overlap
        return {row: tracklets[index] for index, row in _assign_greedily(scores * (size_ratio >= MIN_SIZE_RATIO))}


def _is_within(observation: Observation, timestamp: Timestamp, max_seconds: float) -> bool:
    frame_count = abs(timestamp.frame_index - observation.frame_index)
    return frame_count <= MIN_WINDOW_FRAMES or abs(timestamp.seconds - observation.seconds) <= max_seconds


def _has_expired(tracklet: Tracklet, timestamp: Timestamp) -> bool:
    last = tracklet.observations[-1]
    max_seconds = LOOKBEHIND_SECONDS if tracklet.is_confirmed else LOOKAHEAD_SECONDS
    return last.frame_index < timestamp.frame_index and not _is_within(last, timestamp, max_seconds)


def _estimate_velocity(observations: Sequence[Observation]) -> Array:
    """(4,) pixels per second, equal for opposite edges so that a box keeps its size.

    Edges that move in opposite directions mean a change of size, not motion. An edge on the image border carries no
    information, so the opposite edge decides.
    """
    first, last = observations[0], observations[-1]
    edges = (last.box - first.box) / max(last.seconds - first.seconds, MIN_STEP_SECONDS)
    edges = np.where(first.is_clipped | last.is_clipped, edges[[2, 3, 0, 1]], edges).reshape(2, 2)
    return np.tile(edges.mean(0) * (edges[0] * edges[1] > 0), 2)


def _find_primary_boxes(boxes: Array) -> Array:
    """For (4, n) boxes sorted by confidence, (n,) bool: neither a duplicate nor a part of a higher-scoring box."""
    pairs = boxes[:, :, None], boxes[:, None]
    is_redundant = (compute_overlap(*pairs) > CLUSTER_IOU_THRESHOLD) | (
        compute_intersection(*pairs) > COVERED_FRACTION * compute_area(boxes)
    )
    return ~np.triu(is_redundant, 1).any(0)


def _is_covered(box: Array, other_boxes: Array) -> bool:
    """Whether the (n, 4) `other_boxes` cover most of a (4,) box, or one of them is a narrower box of its object."""
    other_corners = other_boxes.T
    intersections = compute_intersection(box[:, None], other_corners)
    has_same_height = other_corners[3] - other_corners[1] > COVERED_FRACTION * (box[3] - box[1])
    is_narrower_box = has_same_height & (intersections > COVERED_FRACTION * compute_area(other_corners))
    return bool(intersections.sum() > COVERED_FRACTION * compute_area(box) or is_narrower_box.any())


def _assign_greedily(scores: Array) -> Iterator[tuple[int, int]]:
    """One-to-one (row, column) pairs with a positive score, highest first."""
    rows, columns = np.nonzero(scores > 0)
    order = np.argsort(-scores[rows, columns], kind="stable")
    used_rows, used_columns = set(), set()
    for row, column in zip(rows[order].tolist(), columns[order].tolist(), strict=True):
        if row not in used_rows and column not in used_columns:
            used_rows.add(row)
            used_columns.add(column)
            yield row, column
