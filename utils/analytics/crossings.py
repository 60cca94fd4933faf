"""The individual crossings of `--count-line`, each with its time and speed."""

import math
from collections import Counter
from dataclasses import dataclass, field
from datetime import timedelta
from typing import NamedTuple

from .speed import SEGMENT_SECONDS
from .tracked_object import (
    CountingGeometry,
    FrameTimestamp,
    Point,
    TrackedObject,
    compute_signed_distance,
    get_crossing_direction,
)

CrossingKey = tuple[str, str]  # a line's name and a direction


class Crossing(NamedTuple):
    timestamp: FrameTimestamp  # of the first frame in which the object's center is past the line
    line: str
    direction: str
    class_id: int
    name: str
    track_id: int
    speed_kmh: float | None


@dataclass
class _ObjectState:
    first_timestamp: FrameTimestamp
    last_timestamp: FrameTimestamp
    last_center: Point
    side_changes: dict[CrossingKey, FrameTimestamp] = field(default_factory=dict)  # the latest, counted or not
    counts: Counter[CrossingKey] = field(default_factory=Counter)  # of the crossings that have a timestamp
    pending: list[tuple[FrameTimestamp, CrossingKey]] = field(default_factory=list)


class CrossingLog:
    """Gives a timestamp to each crossing that a `TrackedObject` counts, which happens only well past the line."""

    def __init__(self, measures_speed: bool) -> None:
        """With `measures_speed`, a crossing is delayed until the positions after it are known."""
        self._delay_seconds = SEGMENT_SECONDS if measures_speed else 0.0
        self._states: dict[TrackedObject, _ObjectState] = {}

    def record_position(
        self, tracked_object: TrackedObject, timestamp: FrameTimestamp, geometry: CountingGeometry
    ) -> None:
        """Call it after each `TrackedObject.update_position`."""
        center = tracked_object.last_center
        if (state := self._states.get(tracked_object)) is None:
            state = self._states[tracked_object] = _ObjectState(timestamp, timestamp, center)
        for name, line in geometry.lines.items():
            previous, current = (compute_signed_distance(*line, point) for point in (state.last_center, center))
            if current and previous * current <= 0:
                key, fraction = (name, get_crossing_direction(*line, center)), previous / (previous - current)
                state.side_changes[key] = _interpolate_timestamp(state.last_timestamp, timestamp, fraction)
        state.last_timestamp, state.last_center = timestamp, center

    def pop_crossings(self, time: float) -> list[Crossing]:
        """Return the crossings that are final at the frame of `time`, in time order. Call it for every frame."""
        crossings = []
        for tracked_object, state in list(self._states.items()):
            _queue_new_crossings(tracked_object, state, time)
            max_time = math.inf if tracked_object.has_ended else time - self._delay_seconds
            while tracked_object.is_counted and state.pending and state.pending[0][0].time <= max_time:
                crossing_timestamp, (line, direction) = state.pending.pop(0)
                identity = tracked_object.class_id, tracked_object.name, tracked_object.track_id
                speed_kmh = tracked_object.speed_estimator.compute_speed_at(crossing_timestamp.time)
                crossings.append(Crossing(crossing_timestamp, line, direction, *identity, speed_kmh))
            if tracked_object.has_ended:
                del self._states[tracked_object]
        return sorted(crossings, key=lambda crossing: crossing.timestamp.frame_index)


def _queue_new_crossings(tracked_object: TrackedObject, state: _ObjectState, time: float) -> None:
    for line, directions in tracked_object.crossings.items():
        for direction, count in directions.items():
            if new_count := count - state.counts[key := (line, direction)]:
                # Without a side change, the path was extrapolated across the image border, at an entry or an exit.
                at_border = state.first_timestamp if state.last_timestamp.time == time else state.last_timestamp
                state.pending += [(state.side_changes.pop(key, at_border), key)] * new_count
                state.counts[key] = count


def _interpolate_timestamp(previous: FrameTimestamp, current: FrameTimestamp, fraction: float) -> FrameTimestamp:
    """Return the first source frame after `fraction` of the way, which a stride or an occlusion may have hidden."""
    frame_count = current.frame_index - previous.frame_index
    remaining_count = frame_count - math.floor(fraction * frame_count) - 1
    if remaining_count <= 0:
        return current
    seconds = (current.time - previous.time) * remaining_count / frame_count
    time_of_day = current.time_of_day and current.time_of_day - timedelta(seconds=seconds)
    return FrameTimestamp(current.frame_index - remaining_count, current.time - seconds, time_of_day)
