"""`--track` and `--count-line`: tracks objects through a video, from their first detection until they expire."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from ..config.options import Options
from ..core.errors import import_extra
from ..core.types import Array, Size
from ..ops.iou import compute_overlap
from ..postprocess.detections import Detections
from ..sources.frame import Frame, InputItem
from .camera_motion import estimate_camera_shift
from .crossings import Crossing, CrossingLog
from .low_confidence import DUPLICATE_IOU_THRESHOLD
from .regions import get_input_options, region_to_polygon, shape_to_pixels
from .speed import GroundPlane
from .tracked_object import CountingGeometry, FrameTimestamp, Point, TrackedObject

if TYPE_CHECKING:
    from .association import Track


MERGED_DUPLICATE_IOU_THRESHOLD = 0.45  # the NMS default: boxes of one class that overlap this much are one object


class DuplicateMerger:
    """Merges boxes of different classes on one object, so that it has one track and is counted once.

    Their IoU fluctuates between frames, so a class pair that was merged stays merged at a lower threshold.
    """

    def __init__(self) -> None:
        self._merged_pairs: list[tuple[set[int], Array, float]] = []  # two classes, their box and when it was seen

    def find_representatives(self, xyxy: Array, class_id: Array, time: float, max_age_seconds: float) -> Array:
        """For each of the (n, 4) boxes, the index of the first one on the same object."""
        corners, classes = xyxy.T.astype(np.float64), class_id.tolist()
        iou = compute_overlap(corners[:, :, None], corners[:, None])
        recent_pairs = [entry for entry in self._merged_pairs if time - entry[2] < max_age_seconds]
        self._merged_pairs = []
        representatives = np.arange(len(xyxy))
        renewed = set()
        for duplicate_row, primary_row in np.argwhere(np.tril(iou > MERGED_DUPLICATE_IOU_THRESHOLD, -1)).tolist():
            if representatives[duplicate_row] != duplicate_row or representatives[primary_row] != primary_row:
                continue
            pair, box = {classes[primary_row], classes[duplicate_row]}, corners[:, primary_row]
            matching_entries = {
                index
                for index, entry in enumerate(recent_pairs)
                if entry[0] == pair and compute_overlap(entry[1], box) > 0
            }
            if matching_entries or iou[duplicate_row, primary_row] > DUPLICATE_IOU_THRESHOLD:
                representatives[duplicate_row] = primary_row
                renewed |= matching_entries
                if len(pair) == 2:
                    self._merged_pairs.append((pair, box, time))
        self._merged_pairs += [entry for index, entry in enumerate(recent_pairs) if index not in renewed]
        return representatives


CrossingCounts = dict[str, dict[str, dict[str, int]]]  # by line, direction and class
# Tuned in the same way as the constants in association.py.
TRACK_MAX_AGE_SECONDS, TRACK_MAX_AGE_FRAMES = 3.0, 5  # an undetected object keeps its ID for the longer of these
CONFIRMED_BUFFER_RATIO, TENTATIVE_BUFFER_RATIO = 0.3, 1.0  # see `TrackMatcher`; a tentative track has no velocity yet
MAX_CONFIRM_SCORE = 0.7  # this score confirms a tentative track immediately
CONFIRM_SCORE_FRACTION, MIN_CONFIRM_SCORE = 0.8, 0.4  # for a weak model, so does a score near the video's maximum
TENTATIVE_SECONDS = 1.0  # any other tentative track must last this long, move by its own size, or cross a line
TRACK_START_SCORE = 0.25  # the default threshold: a box above it starts a track even if it is not reported


def is_tracking_enabled(options: Options) -> bool:
    """Return whether `options` enable tracking. Raises UsageError if they do and `trackers` is not installed."""
    return bool(options.uses_tracking and import_extra("trackers", "track", "tracking"))


class TrackingResult(NamedTuple):
    """The fields of `Result` that tracking gives."""

    detections: Detections
    crossings: CrossingCounts
    trails: dict[int, Array]
    ended_objects: list[TrackedObject]
    new_crossings: list[Crossing]


class Tracker:
    """Tracks the objects of one video or camera. It uses timestamps, so it tolerates skipped frames.

    Confirmed tracks are matched first. The remaining boxes are matched with tentative tracks, which end at their first
    miss. Coordinates are in the pixels of the first frame, since later frames may have another size.
    """

    def __init__(self, options: Options, first_frame: Frame, size: Size) -> None:
        from .association import TrackMatcher

        assert first_frame.stream_info is not None
        self.latest_frame, self._options, self._reference_size = first_frame, options, size
        self._confirmed_matcher, self._tentative_matcher = (
            TrackMatcher(CONFIRMED_BUFFER_RATIO),
            TrackMatcher(TENTATIVE_BUFFER_RATIO),
        )
        self._objects: dict[Track, TrackedObject] = {}
        self._tentative_origins: dict[Track, tuple[float, Point]] = {}  # each tentative track's start time and center
        self._duplicate_merger, self._track_ids = DuplicateMerger(), itertools.count()
        self._time, self._frame_interval = -math.inf, options.vid_stride / float(first_frame.stream_info.frame_rate)
        self._max_confidence = 0.0
        self.reported_objects: list[TrackedObject] = []  # of the latest frame, one for each reported detection
        # The crossings of the objects that have ended
        self._crossings: CrossingCounts = {line.name: {} for line in options.count_line}
        self._crossing_log = CrossingLog(measures_speed=bool(options.ground_plane))
        shape = max(options.ground_plane, key=lambda plane: plane.camera_number is not None, default=None)
        self._ground_plane = GroundPlane(shape, size) if shape else None

    def update(
        self, frame: Frame, reported: Detections, low_confidence: Detections | None, size: Size
    ) -> TrackingResult:
        assert frame.index is not None and frame.time is not None and self.latest_frame.index is not None
        is_first, frame_step = frame is self.latest_frame, frame.index - self.latest_frame.index
        time = max(frame.time, self._time + 1e-6)  # the library skips a frame whose time does not increase
        seconds = self._frame_interval if is_first else time - self._time
        # An exponential moving average of the frame interval, clamped so that one long gap has little effect
        self._frame_interval += 0.2 * (min(seconds, 10 * self._frame_interval) - self._frame_interval)
        visible = [
            candidate
            for candidate, tracked_object in self._objects.items()
            if tracked_object.last_seen_time == self._time and candidate not in self._tentative_origins
        ]
        self.latest_frame, self._time = frame, time
        max_age_seconds = max(TRACK_MAX_AGE_SECONDS, TRACK_MAX_AGE_FRAMES * self._frame_interval)
        ended = self._end_tracks(
            [track for track, candidate in self._objects.items() if time - candidate.last_seen_time > max_age_seconds]
        )

        scale = np.divide(self._reference_size, size)[::-1]
        boxes = _concatenate_scaled_boxes([reported, low_confidence] if low_confidence else [reported], scale)
        is_confident = (np.arange(len(boxes)) < len(reported)) | (boxes.confidence > TRACK_START_SCORE)
        representatives = self._duplicate_merger.find_representatives(boxes.xyxy, boxes.class_id, time, max_age_seconds)
        predicted = np.array([track.predict_box(seconds) for track in visible])
        if (shift := estimate_camera_shift(predicted, boxes.xyxy)) is not None:
            for track in self._objects:
                track.shift_position(shift)
        tracks = self._match_tracks(boxes, np.unique(representatives), is_confident)
        ended += self._end_tracks(self._tentative_origins.keys() - tracks.values())

        self._max_confidence = float(boxes.confidence.max(initial=self._max_confidence))
        confirm_score = min(max(CONFIRM_SCORE_FRACTION * self._max_confidence, MIN_CONFIRM_SCORE), MAX_CONFIRM_SCORE)
        geometry, timestamp = (
            self._build_geometry(size, scale),
            FrameTimestamp(frame.index, frame.time, frame.wall_time),
        )
        is_confirmed = {track: track not in self._tentative_origins for track in self._objects}
        for row, track in tracks.items():
            tracked_object, box = self._objects[track], boxes.xyxy[row].tolist()
            tracked_object.update_position(time, box, track.center, geometry, is_first)
            if row >= len(reported) and boxes.confidence[row] > (self._options.conf_thres or TRACK_START_SCORE):
                tracked_object.record_low_confidence(timestamp, int(boxes.class_id[row]), float(boxes.confidence[row]))
            if geometry.lines:
                self._crossing_log.record_position(tracked_object, timestamp, geometry)
            if is_confident[row]:
                tracked_object.extend_lifetime(frame_step, seconds)
                if self._ground_plane and (ground_point := self._ground_plane.project_box(time, box)):
                    tracked_object.speed_estimator.add_point(ground_point)
            has_confirm_score = boxes.confidence[row] >= confirm_score
            if (
                track in self._tentative_origins
                and track.hit_count > 1
                and (has_confirm_score or self._can_confirm(track, box))
            ):
                del self._tentative_origins[track]
            is_confirmed[track] = track not in self._tentative_origins or (is_first and has_confirm_score)

        track_ids, trails = np.full(len(reported), -1, np.int64), {}
        reported_representatives = representatives[: len(reported)].tolist()
        self.reported_objects = [self._objects[tracks[representative]] for representative in reported_representatives]
        for row, representative in enumerate(reported_representatives):
            track, class_id = tracks[representative], int(reported.class_id[row])
            tracked_object = self._objects[track]
            tracked_object.record_detection(timestamp, class_id, float(reported.confidence[row]))
            track.class_counts[class_id] += row != representative  # a second label
            if tracked_object.track_id < 0 and is_confirmed[track]:
                tracked_object.track_id = next(self._track_ids)
            if tracked_object.track_id >= 0:
                track_ids[row] = tracked_object.track_id
                trails[tracked_object.track_id] = (
                    np.array([center for _, center in tracked_object.trail]) / scale
                ).astype(np.float32)
        for track, tracked_object in self._objects.items():
            if tracked_object.last_seen_time < time and (geometry.lines or geometry.regions):
                tracked_object.extend_to_exit(time, self._frame_interval, geometry)
            tracked_object.report_skipped_region()
            # The track was confirmed outside the regions.
            if tracked_object.track_id < 0 and tracked_object.first_report and is_confirmed[track]:
                tracked_object.track_id = next(self._track_ids)
            if tracked_object.crossings and tracked_object.is_counted:
                tracked_object.freeze_class()
        crossings = _add_crossings(self._crossings, self._objects.values())
        new_crossings = self._crossing_log.pop_crossings(timestamp.time)
        return TrackingResult(replace(reported, track_id=track_ids), crossings, trails, ended, new_crossings)

    def close(self) -> tuple[list[TrackedObject], list[Crossing]]:
        """End all tracks. Return the counted objects among them, and the crossings that `update` has not returned."""
        return self._end_tracks(list(self._objects)), self._crossing_log.pop_crossings(math.inf)

    def list_counted_objects(self) -> list[TrackedObject]:
        """Return the objects that `close` would."""
        return sorted(
            (tracked for tracked in self._objects.values() if tracked.is_counted), key=lambda tracked: tracked.track_id
        )

    def _match_tracks(self, detections: Detections, rows: Array, can_start_track: Array) -> dict[int, "Track"]:
        """Return the track of each of `rows` that has one. Every row with `can_start_track` gets a track."""
        tracks: dict[int, Track] = {}
        if len(rows):
            confirmed = [track for track in self._objects if track not in self._tentative_origins]
            matched = self._confirmed_matcher.match_detections(
                confirmed, detections[rows], np.zeros(len(rows), bool), self._time
            )
            tracks = {int(rows[index]): track for index, track in matched.items()}
        unmatched_rows = [row for row in rows.tolist() if row not in tracks]
        if unmatched_rows and (self._tentative_origins or can_start_track[unmatched_rows].any()):
            matched = self._tentative_matcher.match_detections(
                list(self._tentative_origins), detections[unmatched_rows], can_start_track[unmatched_rows], self._time
            )
            tracks |= {unmatched_rows[index]: track for index, track in matched.items()}
        for track in tracks.values():
            if track not in self._objects:
                self._objects[track], self._tentative_origins[track] = (
                    TrackedObject(detections.class_names),
                    (self._time, track.center),
                )
        return tracks

    def _can_confirm(self, track: "Track", box: list[float]) -> bool:
        tracked_object, (start_time, origin) = self._objects[track], self._tentative_origins[track]
        has_moved = math.dist(origin, track.center) ** 2 > (box[2] - box[0]) * (box[3] - box[1])
        return tracked_object.has_min_lifetime and bool(
            has_moved or tracked_object.crossings or self._time - start_time >= TENTATIVE_SECONDS
        )

    def _end_tracks(self, tracks: Iterable["Track"]) -> list[TrackedObject]:
        ended = []
        for track in tracks:
            self._tentative_origins.pop(track, None)
            tracked_object = self._objects.pop(track)
            tracked_object.has_ended = True
            if tracked_object.is_counted:
                ended.append(tracked_object)
        self._crossings = _add_crossings(self._crossings, ended)
        return sorted(ended, key=lambda tracked_object: tracked_object.track_id)

    def _build_geometry(self, size: Size, scale: Array) -> CountingGeometry:
        ends = {line.name: (shape_to_pixels(line, size) * scale).tolist() for line in self._options.count_line}
        regions = {
            region.name: (region_to_polygon(region, size) * scale).astype(np.float32) for region in self._options.roi
        }
        return CountingGeometry(
            {name: (tuple(start), tuple(end)) for name, (start, end) in ends.items()}, regions, self._reference_size
        )


class MultiSourceTracker:
    """Holds a `Tracker` for each video or camera that is being read."""

    def __init__(self, options: Options) -> None:
        self._options, self._is_enabled = options, is_tracking_enabled(options)
        self._trackers: dict[InputItem, Tracker] = {}
        # For each frame that is still referenced, the object of each reported detection
        self.objects_by_frame = WeakKeyDictionary[Frame, list[TrackedObject]]()

    def update(
        self, frame: Frame, reported: Detections, low_confidence: Detections | None, size: Size | None
    ) -> TrackingResult:
        """Track one frame. `size` is its (height, width), or None if it could not be read."""
        tracked = TrackingResult(reported, {}, {}, [], [])
        if self._is_enabled and size and frame.time is not None:
            if frame.input not in self._trackers:
                self._trackers[frame.input] = Tracker(get_input_options(frame.input, self._options), frame, size)
            tracked = self._trackers[frame.input].update(frame, reported, low_confidence, size)
            self.objects_by_frame[frame] = self._trackers[frame.input].reported_objects
        if frame.is_last and (tracker := self._trackers.pop(frame.input, None)):
            ended_objects, new_crossings = tracker.close()
            tracked.ended_objects.extend(ended_objects)
            tracked.new_crossings.extend(new_crossings)
        return tracked

    def list_camera_objects(self) -> list[tuple[str, list[TrackedObject]]]:
        """Return each live source's label, and its counted objects whose tracks have not ended."""
        cameras = (item for item in self._trackers if item.media_type == "stream")
        return [(item.label, self._trackers[item].list_counted_objects()) for item in cameras]

    def close(self) -> Iterator[tuple[Frame, list[TrackedObject], list[Crossing]]]:
        """Yield the latest frame and `Tracker.close`'s result for each input that was stopped before its end."""
        return ((tracker.latest_frame, *tracker.close()) for tracker in self._trackers.values())


def _concatenate_scaled_boxes(parts: list[Detections], scale: Array) -> Detections:
    scaled = (
        Detections(part.xyxy * np.tile(scale, 2), part.confidence, part.class_id, part.class_names) for part in parts
    )
    return Detections.concatenate(list(scaled))


def _add_crossings(counts: CrossingCounts, objects: Iterable[TrackedObject]) -> CrossingCounts:
    """Return a copy of `counts` plus the crossings of `objects`, each under its majority class."""
    counts = {
        line: {direction: dict(classes) for direction, classes in directions.items()}
        for line, directions in counts.items()
    }
    for tracked_object in objects:
        for line, directions in tracked_object.crossings.items() if tracked_object.is_counted else ():
            for direction, count in directions.items():
                classes = counts[line].setdefault(direction, {})
                classes[tracked_object.name] = classes.get(tracked_object.name, 0) + count
    return counts
