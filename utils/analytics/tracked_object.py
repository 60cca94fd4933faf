"""The state of one tracked object: its class, timestamps, line crossings and dwell times in regions."""

import itertools
import math
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

import cv2
import numpy as np

from ..core.types import Array, Size
from .speed import SpeedEstimator

Point = tuple[float, float]
# Heuristics, not measured values.
LINE_HYSTERESIS_FRACTION = 0.15  # of the box size: the distance past a line that counts, so that jitter does not
MIN_TRACK_FRAMES, MIN_TRACK_SECONDS = 4, 0.5  # a track shorter than both is spurious
TRAIL_SECONDS, TRAIL_POINT_RANGE = 1.0, (5, 64)  # the range is the minimum and maximum points at any frame rate
BORDER_PIXELS = 2  # a box edge this near the image border is clipped
MAX_BORDER_SECONDS = 2.0  # for which a clipped box is extrapolated across the border
PATH_STEP_FRACTION, MAX_PATH_POINTS = 0.02, 200  # the step is a fraction of the image's sides


class FrameTimestamp(NamedTuple):
    frame_index: int  # in the video or stream, from 0
    time: float  # seconds from the source's start
    time_of_day: datetime | None  # of a live source


class CountingGeometry(NamedTuple):
    """Counting lines and regions by name, in pixels."""

    lines: dict[str, tuple[Point, Point]]
    regions: dict[str, Array]  # (n, 2) corners
    image_size: Size  # height and width


class TrackObservation(NamedTuple):
    time: float  # seconds
    center: Point
    box: Sequence[float]  # x1, y1, x2, y2


@dataclass(eq=False)
class TrackedObject:
    """One object across frames.

    `first_report`, `last_report`, `frame_count`, `max_confidence` and the class come from the frames in which it was
    reported. For an object that passed through a region between two frames and was never reported, `frame_count` is 0
    and the other fields come from its last detection outside the region.
    """

    class_names: Sequence[str] = field(repr=False)
    track_id: int = -1  # until it is confirmed and reported
    first_report: FrameTimestamp | None = None
    last_report: FrameTimestamp | None = None
    frame_count: int = 0
    max_confidence: float = 0.0
    crossings: dict[str, Counter[str]] = field(default_factory=dict)  # by line and direction
    dwell_seconds: dict[str, float] = field(default_factory=dict)  # by region
    trail: deque[tuple[float, Point]] = field(default_factory=lambda: deque(maxlen=TRAIL_POINT_RANGE[1]), repr=False)
    path: list[Point] = field(default_factory=list, repr=False)  # its smoothed centers in image fractions, simplified
    speed_estimator: SpeedEstimator = field(default_factory=SpeedEstimator, repr=False)
    has_ended: bool = field(default=False, repr=False)
    _class_votes: dict[int, float] = field(default_factory=lambda: defaultdict(float), repr=False)  # by class
    # By line: the last center outside the line's hysteresis band
    _last_off_line_points: dict[str, Point] = field(default_factory=dict, repr=False)
    _recent_observations: deque[TrackObservation] = field(default_factory=deque, repr=False)  # `trail`, unsmoothed
    # The first observation, until the path from the image border has been extrapolated
    _entry: TrackObservation | None = field(default=None, repr=False)
    _exit_checked: bool = field(default=False, repr=False)  # since the last observation
    _skipped_region: bool = field(default=False, repr=False)  # crossed a region between two observations outside it
    _low_confidence: tuple[FrameTimestamp, int, float] | None = field(default=None, repr=False)  # time, class ID, score
    _frozen_class_id: int | None = field(default=None, repr=False)
    _lifetime: tuple[int, float] = field(default=(0, 0.0), repr=False)  # the source's frames, and seconds

    @property
    def class_id(self) -> int:
        if self._frozen_class_id is not None:
            return self._frozen_class_id
        return max(self._class_votes, key=self._class_votes.__getitem__)

    @property
    def name(self) -> str:
        return self.class_names[self.class_id]

    @property
    def has_min_lifetime(self) -> bool:
        """Whether the track has lasted `MIN_TRACK_FRAMES` or `MIN_TRACK_SECONDS`."""
        return self._lifetime[0] >= MIN_TRACK_FRAMES or self._lifetime[1] >= MIN_TRACK_SECONDS

    @property
    def is_counted(self) -> bool:
        return self.track_id >= 0 and self.has_min_lifetime

    @property
    def last_seen_time(self) -> float:
        """The time of the last observation in seconds, reported or not."""
        return self.trail[-1][0]

    @property
    def last_center(self) -> Point:
        return self._recent_observations[-1].center

    @property
    def speed_kmh(self) -> float | None:
        """The mean speed so far. None without `ground_plane`, or if the track is too short to measure."""
        return self.speed_estimator.compute_mean_speed()

    def extend_lifetime(self, frame_count: int, seconds: float) -> None:
        """Record a confident observation, `frame_count` frames and `seconds` after the previous frame."""
        self._lifetime = (
            (self._lifetime[0] + frame_count, self._lifetime[1] + seconds) if self._lifetime[0] else (1, 0.0)
        )

    def record_detection(self, timestamp: FrameTimestamp, class_id: int, confidence: float) -> None:
        self.frame_count += timestamp is not self.last_report  # it may have two labels in one frame
        self.first_report, self.last_report = self.first_report or timestamp, timestamp
        self.max_confidence = max(self.max_confidence, confidence)
        self._class_votes[class_id] += confidence

    def record_low_confidence(self, timestamp: FrameTimestamp, class_id: int, confidence: float) -> None:
        """Record a detection that passed the confidence threshold and was not reported, as outside the regions."""
        self._low_confidence = timestamp, class_id, confidence

    def report_skipped_region(self) -> None:
        """Report the object if it passed through a region without a detection inside."""
        if self._skipped_region and self._low_confidence and not self.first_report:
            self.record_detection(*self._low_confidence)
            self.frame_count = 0

    def freeze_class(self) -> None:
        """Keep its current class from now on, so that a crossing that was counted never moves to another class."""
        self._frozen_class_id = self.class_id

    def update_position(
        self,
        time: float,
        box: Sequence[float],
        smoothed_center: Point,
        geometry: CountingGeometry,
        is_first_frame: bool,
    ) -> None:
        """Record an observation. `box` is x1, y1, x2, y2, and `smoothed_center` is the Kalman filter's center."""
        center = (box[0] + box[2]) / 2, (box[1] + box[3]) / 2
        observation = TrackObservation(time, center, box)
        previous = self._recent_observations[-1] if self._recent_observations else observation
        if not self._recent_observations and not is_first_frame:
            self._entry = observation
        elif self._entry:
            self._extend_to_entry(self._entry, observation, time - previous.time, geometry)
        self._update_dwell_times(previous.center, center, time - previous.time, geometry)

        clearance = _get_clearance(box)
        for name, (start, end) in geometry.lines.items():
            self._last_off_line_points.setdefault(name, center)  # the first observation counts at any distance
            # Both centers must agree: an outlier box moves only the raw one, and a sharp turn overshoots only the
            # smoothed one.
            sides = compute_signed_distance(start, end, center), compute_signed_distance(start, end, smoothed_center)
            if min(sides) > clearance or max(sides) < -clearance:
                self._count_crossing(name, center, geometry)

        self._extend_path(smoothed_center, geometry.image_size)
        self._exit_checked = False
        self._recent_observations.append(observation)
        self.trail.append((time, smoothed_center))
        while len(self.trail) > TRAIL_POINT_RANGE[0] and time - self.trail[0][0] > TRAIL_SECONDS:
            self.trail.popleft()
        while len(self._recent_observations) > len(self.trail):
            self._recent_observations.popleft()

    def extend_to_exit(self, time: float, frame_seconds: float, geometry: CountingGeometry) -> None:
        """For a frame without a detection: if the object has left the image, count the lines and regions on its exit
        path.

        The center of a clipped box never reaches the border, so a line near the border would otherwise count nothing.
        """
        last = self._recent_observations[-1]
        if self._exit_checked:
            return
        if outside := _extrapolate_outside(
            self._recent_observations[0], last, time - last.time, frame_seconds, geometry.image_size
        ):
            self._exit_checked = True
            self._update_dwell_times(last.center, outside, 0.0, geometry)
            for name in geometry.lines:
                self._count_crossing(name, outside, geometry)

    def _extend_path(self, center: Point, image_size: Size) -> None:
        point = center[0] / image_size[1], center[1] / image_size[0]
        if len(self.path) > 1 and math.dist(*self.path[-2:]) < PATH_STEP_FRACTION:
            self.path.pop()
        elif len(self.path) >= MAX_PATH_POINTS:
            del self.path[1::2]
        self.path.append(point)

    def _extend_to_entry(
        self, first: TrackObservation, current: TrackObservation, frame_seconds: float, geometry: CountingGeometry
    ) -> None:
        """The reverse of `extend_to_exit`: start its path outside the image, if it came from there."""
        outside = _extrapolate_outside(current, first, math.inf, frame_seconds, geometry.image_size)
        if outside:
            self._update_dwell_times(outside, first.center, 0.0, geometry)
            for name, line in geometry.lines.items():
                if name not in self.crossings and _has_crossed_line(outside, first.center, *line):
                    self._last_off_line_points[name] = outside
        if outside or current.time - first.time > MAX_BORDER_SECONDS:
            self._entry = None

    def _count_crossing(self, name: str, point: Point, geometry: CountingGeometry) -> None:
        """Count a crossing of line `name` if one occurred. `point` is outside the line's hysteresis band."""
        before, self._last_off_line_points[name] = self._last_off_line_points.get(name, point), point
        if _has_crossed_line(before, point, *geometry.lines[name]):
            self.crossings.setdefault(name, Counter())[get_crossing_direction(*geometry.lines[name], point)] += 1

    def _update_dwell_times(self, start: Point, end: Point, seconds: float, geometry: CountingGeometry) -> None:
        """Add the time inside each region on a straight path that took `seconds`."""
        for name, corners in geometry.regions.items():
            fraction = _compute_fraction_inside(start, end, corners)
            has_end_inside = _is_inside(start, corners) or _is_inside(end, corners)
            if fraction or has_end_inside:
                self.dwell_seconds[name] = self.dwell_seconds.get(name, 0.0) + fraction * seconds
                self._skipped_region |= not has_end_inside


def _get_clearance(box: Sequence[float]) -> float:
    return LINE_HYSTERESIS_FRACTION * min(box[2] - box[0], box[3] - box[1])


def _extrapolate_outside(
    origin: TrackObservation, last: TrackObservation, seconds: float, frame_seconds: float, image_size: Size
) -> Point | None:
    """The center `seconds` further along the way from `origin` to `last`, or None if that is inside the image.

    A box that the border does not clip on that side is extrapolated for one frame at most.
    """
    shift = np.subtract(last.center, origin.center)
    is_moving = np.abs(shift) > _get_clearance(last.box)  # by axis; less is jitter
    if not is_moving.any():
        return None
    velocity, limits = shift / abs(last.time - origin.time), np.array(image_size[::-1])
    is_clipped = np.where(velocity < 0, last.box[:2], limits - last.box[2:]) <= BORDER_PIXELS  # by axis
    for max_seconds, axes in ((frame_seconds, True), (MAX_BORDER_SECONDS, is_clipped)):
        point = last.center + velocity * min(seconds, max_seconds)
        if (((point < 0) | (point > limits)) & axes & is_moving).any():
            return float(point[0]), float(point[1])
    return None


def _is_inside(point: Point, corners: Array) -> bool:
    return cv2.pointPolygonTest(corners, point, False) >= 0


def _compute_fraction_inside(start: Point, end: Point, corners: Array) -> float:
    """The fraction of the segment from `start` to `end` that lies inside a polygon of (n, 2) `corners`."""
    points, crossing_fractions = corners.tolist(), [0.0, 1.0]
    for edge in zip(points, points[1:] + points[:1], strict=True):
        if edge[0] != edge[1] and _has_crossed_line(start, end, *edge):
            before, after = compute_signed_distance(*edge, start), compute_signed_distance(*edge, end)
            crossing_fractions.append(before / (before - after))
    fraction = 0.0
    for low, high in itertools.pairwise(sorted(crossing_fractions)):
        x, y = (a + (b - a) * (low + high) / 2 for a, b in zip(start, end, strict=True))
        fraction += (high - low) * _is_inside((x, y), corners)
    return fraction


def compute_signed_distance(start: Point, end: Point, point: Point) -> float:
    """The signed distance of a point from the line through two others."""
    dx, dy = end[0] - start[0], end[1] - start[1]
    return (dx * (point[1] - start[1]) - dy * (point[0] - start[0])) / (dx * dx + dy * dy) ** 0.5


def _has_crossed_line(before: Point, after: Point, start: Point, end: Point) -> bool:
    changes_side = compute_signed_distance(start, end, before) * compute_signed_distance(start, end, after) < 0
    # between the line's ends
    return (
        changes_side
        and compute_signed_distance(before, after, start) * compute_signed_distance(before, after, end) <= 0
    )


def get_crossing_direction(start: Point, end: Point, position: Point) -> str:
    """Return "up" or "down" for a mostly horizontal line, and "left" or "right" for a mostly vertical one."""
    dx, dy = end[0] - start[0], end[1] - start[1]
    side = compute_signed_distance(start, end, position)
    if abs(dx) >= abs(dy):
        return "down" if side * dx > 0 else "up"
    return "left" if side * dy > 0 else "right"
