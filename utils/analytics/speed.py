"""`--ground-plane`: speeds from a track's positions on the ground.

The bottom center of a box is mapped to the ground by a homography. Velocities are robust, weighted line fits over
about a second, so box jitter adds no distance and far positions, where a pixel spans more ground, count less.
"""

import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from ..config.converters import NamedShape
from ..core.types import Size
from .regions import shape_to_pixels

KMH_PER_METER_PER_SECOND = 3.6
CLIPPED_EDGE_PIXELS = 2  # an edge this near the image border may be clipped
# The rest are heuristics.
BOX_ERROR_PIXELS, BOX_ERROR_FRACTION = 1.0, 0.01  # a box edge's standard error: a constant plus a part of the height
MIN_FIT_SECONDS, MIN_FIT_POINTS = 0.5, 4
SEGMENT_SECONDS, MAX_SEGMENT_SECONDS = 1.0, 8.0  # a segment grows from the first length until its fit is precise
MAX_RELATIVE_ERROR, MAX_ABSOLUTE_ERROR = 0.025, 0.05  # a fit's standard error is below either; the latter in m/s
REWEIGHTING_ITERATIONS, OUTLIER_SIGMAS = 4, 2.0


class GroundPoint(NamedTuple):
    time: float  # seconds
    x: float  # meters
    y: float
    error: float  # the standard error of the position, in meters


class GroundPlane:
    """The mapping from the pixels of an image to meters on the ground."""

    def __init__(self, shape: NamedShape, image_size: Size) -> None:
        """`shape` is a value of `Options.ground_plane`, and `image_size` the (height, width) that it refers to."""
        *coordinates, width, length = shape.points
        corners = shape_to_pixels(NamedShape(shape.name, tuple(coordinates)), image_size)
        ground_corners = np.array([(0, 0), (width, 0), (width, length), (0, length)], np.float32)
        matrix = cv2.getPerspectiveTransform(corners, ground_corners)
        self._matrix = (matrix * np.sign(matrix[2] @ (*corners[0], 1))).tolist()  # w > 0 below the horizon
        self._image_size = image_size

    def project_box(self, time: float, box: Sequence[float]) -> GroundPoint | None:
        """Return where an x1, y1, x2, y2 `box` touches the ground, or None if it is clipped or above the horizon."""
        x1, y1, x2, y2 = box
        height, width = self._image_size
        if min(x1, width - x2, height - y2) <= CLIPPED_EDGE_PIXELS:
            return None
        x, pixel_error = (x1 + x2) / 2, BOX_ERROR_PIXELS + BOX_ERROR_FRACTION * (y2 - y1)
        point, *neighbors = map(self._project_point, (x, x + pixel_error, x), (y2, y2, y2 - pixel_error))
        distances = [math.dist(point, neighbor) for neighbor in neighbors if point and neighbor]
        return GroundPoint(time, *point, max(distances)) if point and len(distances) == len(neighbors) else None

    def _project_point(self, x: float, y: float) -> tuple[float, float] | None:
        ground_x, ground_y, w = (a * x + b * y + c for a, b, c in self._matrix)
        return (ground_x / w, ground_y / w) if w > 0 else None


def fit_speed(points: Sequence[GroundPoint]) -> float | None:
    """Return the speed in km/h of the straight line that fits `points`, or None if it is too uncertain."""
    if len(points) < MIN_FIT_POINTS or points[-1].time - points[0].time < MIN_FIT_SECONDS:
        return None
    table = np.array(points)
    times, positions, errors = table[:, 0], table[:, 1:3], table[:, 3]
    weights = errors**-2
    for _ in range(REWEIGHTING_ITERATIONS):
        time_offsets = times - np.average(times, weights=weights)
        position_offsets = positions - np.average(positions, axis=0, weights=weights)
        precision = weights @ time_offsets**2
        velocity = (weights * time_offsets) @ position_offsets / precision
        residuals = np.linalg.norm(position_offsets - np.outer(time_offsets, velocity), axis=1) / errors
        noise_scale = max(float(np.median(residuals)), 1.0)
        weights = errors**-2 / (1 + (residuals / (OUTLIER_SIGMAS * noise_scale)) ** 4)
    speed = math.hypot(*velocity)
    is_precise = noise_scale / math.sqrt(precision) <= max(MAX_RELATIVE_ERROR * speed, MAX_ABSOLUTE_ERROR)
    return speed * KMH_PER_METER_PER_SECOND if is_precise else None


class SpeedEstimator:
    """The speeds of one track, in km/h and in constant memory."""

    def __init__(self) -> None:
        self._points: deque[GroundPoint] = deque()  # of the last `MAX_SEGMENT_SECONDS`
        self._segment_start_time = self._next_fit_time = -math.inf
        self._speed_integral = self._measured_seconds = 0.0  # over the finished segments

    def add_point(self, point: GroundPoint) -> None:
        if not self._points:
            self._next_fit_time = point.time + SEGMENT_SECONDS
        self._points.append(point)
        while len(self._points) > MIN_FIT_POINTS and point.time - self._points[0].time > MAX_SEGMENT_SECONDS:
            self._points.popleft()
        if point.time >= self._next_fit_time:
            speed, seconds = self._fit_open_segment()
            self._speed_integral += speed * seconds
            self._measured_seconds += seconds
            if seconds:
                self._segment_start_time = point.time
            self._next_fit_time = point.time + (SEGMENT_SECONDS if seconds else SEGMENT_SECONDS / 4)

    def compute_mean_speed(self) -> float | None:
        """Return the distance over the time of the measurable parts of the track, or None if there are none."""
        speed, seconds = self._fit_open_segment()
        total_seconds = self._measured_seconds + seconds
        return (self._speed_integral + speed * seconds) / total_seconds if total_seconds else None

    def compute_speed_at(self, time: float) -> float | None:
        """Return the speed around a recent `time`, from the narrowest window that is precise enough."""
        for radius in (SEGMENT_SECONDS / 2, SEGMENT_SECONDS, 2 * SEGMENT_SECONDS, MAX_SEGMENT_SECONDS):
            if (speed := fit_speed([point for point in self._points if abs(point.time - time) <= radius])) is not None:
                return speed
        return None

    def _fit_open_segment(self) -> tuple[float, float]:
        """Return the speed and the duration since the last finished segment, or zeros if they are too uncertain."""
        points = [point for point in self._points if point.time >= self._segment_start_time]
        speed = fit_speed(points)
        return (0.0, 0.0) if speed is None else (speed, points[-1].time - points[0].time)
