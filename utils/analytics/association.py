"""Associates detections with tracks: ByteTrack from the `trackers` library, with a custom motion model and cost.

The constants were tuned on MOT15's TUD-Campus, TUD-Stadtmitte and PETS09 with three models. Each is the middle of a
range over which IDF1 is constant. benchmarks/tracking.py measures them.
"""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import supervision
from trackers import BIoU, ByteTrackTracker
from trackers.utils.state_representations import XCYCWHStateEstimator

from ..core.types import Array
from ..ops.iou import MIN_POSITIVE_FLOAT
from ..postprocess.detections import Detections
from .tracked_object import Point

# Standard deviations in units of object size and seconds, and so independent of resolution and frame rate
MEASUREMENT_NOISE_STD = 0.05
INITIAL_VELOCITY_STD = 2.0
VELOCITY_NOISE_STD, RELATIVE_VELOCITY_NOISE_STD = 0.15, 0.3  # per second: a constant, and a fraction of the speed
SIZE_NOISE_STD = 0.3  # per second
LARGE_STEP_FRACTION = 0.5  # of the object's size: a longer first step is treated as motion, whatever speed it implies
# Minimum similarity for a box whose score and class are typical of the track, and for any other box
LOOSE_MATCH_THRESHOLD, STRICT_MATCH_THRESHOLD = 0.15, 0.6
TYPICAL_SCORE_FRACTION = 0.75  # of a track's mean confidence, at or above which a score is typical
TYPICAL_CLASS_FRACTION = 0.25  # of a track's boxes, at or above which a class is typical
STATE_IDENTITY = np.eye(8)


class ConstantVelocityEstimator(XCYCWHStateEstimator):  # type: ignore[misc]
    """A Kalman filter with a velocity for the center and none for the size.

    A box shrinks as its object becomes occluded. With a size velocity, it would shrink to zero during the occlusion.
    """

    def __init__(self, xyxy: Array) -> None:
        super().__init__(xyxy)
        self.kf.state_covariance = (
            np.diag([MEASUREMENT_NOISE_STD**2] * 4 + [INITIAL_VELOCITY_STD**2] * 2 + [0, 0])
            * self._compute_state_area()
        )
        self._has_velocity = False

    def predict(self, seconds: float, frame_rate: float) -> None:
        kf, area = self.kf, self._compute_state_area()
        velocity_variance = VELOCITY_NOISE_STD**2 * area + RELATIVE_VELOCITY_NOISE_STD**2 * (
            kf.state[4, 0] ** 2 + kf.state[5, 0] ** 2
        )
        kf.transition_mtx, kf.process_noise = step, noise = STATE_IDENTITY.copy(), np.zeros((8, 8))
        for center, size, velocity in ((0, 2, 4), (1, 3, 5)):
            step[center, velocity] = seconds
            noise[center, center], noise[velocity, velocity] = (
                velocity_variance * seconds**3 / 3,
                velocity_variance * seconds,
            )
            noise[center, velocity] = noise[velocity, center] = velocity_variance * seconds**2 / 2
            noise[size, size] = SIZE_NOISE_STD**2 * area * seconds
        kf.measurement_noise = STATE_IDENTITY[:4, :4] * (MEASUREMENT_NOISE_STD**2 * area)
        kf.predict()

    def update(self, xyxy: Array) -> None:
        kf = self.kf
        if not self._has_velocity:
            step = self.bbox_to_measurement(xyxy)[:2] - kf.state[:2, 0]
            if step @ step > LARGE_STEP_FRACTION**2 * self._compute_state_area():
                kf.state[:2, 0] += step
                kf.state[4:6, 0] = step / kf.transition_mtx[0, 4]
        self._has_velocity = True
        super().update(xyxy)

    def _compute_state_area(self) -> float:
        return max(float(self.kf.state[2, 0] * self.kf.state[3, 0]), 1)


@dataclass(eq=False)
class Track:
    """The state and detection statistics of a track that matching uses."""

    tracklet: Any  # the `trackers` library's state
    hit_count: int = 0
    mean_confidence: float = 0.0
    class_counts: Counter[int] = field(default_factory=Counter)

    @property
    def center(self) -> Point:
        """The center as smoothed by the Kalman filter."""
        return tuple(self.tracklet.state_estimator.kf.state[:2, 0].tolist())

    def predict_box(self, seconds: float) -> Array:
        """Return the (4,) xyxy box in pixels, `seconds` after the last frame."""
        state = self.tracklet.state_estimator.kf.state[:, 0]
        center = state[:2] + state[4:6] * seconds
        return np.concatenate([center - state[2:4] / 2, center + state[2:4] / 2])

    def shift_position(self, offset: Array) -> None:
        """Translate the track by `offset`, (2,) x and y in pixels, without changing its velocity."""
        self.tracklet.state_estimator.kf.state[:2, 0] += offset


class BoxSimilarity(BIoU):  # type: ignore[misc]
    """The IoU of enlarged boxes, multiplied by their height ratio and the detection's confidence."""

    min_similarity: Array  # (tracks, boxes); both are set for each frame
    confidence: Array  # (boxes,)

    def _compute(self, predicted: Array, boxes: Array) -> Array:
        track_heights, box_heights = (predicted[:, 3] - predicted[:, 1])[:, None], boxes[:, 3] - boxes[:, 1]
        height_ratio = np.minimum(track_heights, box_heights) / np.maximum(
            np.maximum(track_heights, box_heights), MIN_POSITIVE_FLOAT
        )
        similarity = super()._compute(predicted, boxes) * height_ratio
        return np.where(similarity >= self.min_similarity, similarity * self.confidence, 0)


class TrackMatcher:
    """Assigns detections to tracks. The caller stores and ends the tracks.

    ByteTrack splits high- and low-confidence boxes at a fixed score, which a weak model never reaches. Here the split
    is relative to each track, and a low-confidence box must closely match the track's predicted box.
    """

    def __init__(self, buffer_ratio: float) -> None:
        """`buffer_ratio` is the fraction by which boxes are enlarged on each side for matching."""
        self._similarity = BoxSimilarity(buffer_ratio)
        self._byte_track = ByteTrackTracker(
            frame_rate=1,  # so that `ConstantVelocityEstimator` gets seconds
            high_conf_det_threshold=0,
            track_activation_threshold=1,
            minimum_iou_threshold=MIN_POSITIVE_FLOAT,
            state_estimator_class=ConstantVelocityEstimator,
            iou=self._similarity,
        )
        self._byte_track.maximum_time_without_update = math.inf

    def match_detections(
        self, tracks: list[Track], detections: Detections, can_start_track: Array, time: float
    ) -> dict[int, Track]:
        """Return the track of each matched row. An unmatched row starts a track where (n,) `can_start_track` is true.

        `tracks` must be in their state at the previous call's `time`, and `time` must be later than that.
        """
        byte_track = self._byte_track
        byte_track.tracks = [track.tracklet for track in tracks]
        classes, column = np.unique(detections.class_id, return_inverse=True)
        is_typical_class = np.zeros((len(tracks), len(classes)), bool)
        for track_index, track in enumerate(tracks):
            track.tracklet.tracker_id = track_index
            is_typical_class[track_index] = [
                track.class_counts[class_id] >= TYPICAL_CLASS_FRACTION * track.hit_count
                for class_id in classes.tolist()
            ]
        is_typical_score = (
            detections.confidence
            >= TYPICAL_SCORE_FRACTION * np.array([track.mean_confidence for track in tracks])[:, None]
        )
        self._similarity.min_similarity = np.where(
            is_typical_score & is_typical_class[:, column], LOOSE_MATCH_THRESHOLD, STRICT_MATCH_THRESHOLD
        )
        self._similarity.confidence = detections.confidence

        # The confidence passed to the library only decides which rows start a track. It ignores classes and reorders
        # rows.
        rows = supervision.Detections(
            detections.xyxy, confidence=can_start_track.astype(float), class_id=np.arange(len(detections))
        )
        rows = byte_track.update(rows, timestamp=time)
        started = map(Track, byte_track.tracks[len(tracks) :])  # in the order of their rows
        tracks_by_row = {}
        for row, track_index in zip(rows.class_id.tolist(), rows.tracker_id.tolist(), strict=True):
            if track_index >= 0 or can_start_track[row]:
                track = tracks_by_row[row] = tracks[track_index] if track_index >= 0 else next(started)
                track.hit_count += 1
                track.mean_confidence += (float(detections.confidence[row]) - track.mean_confidence) / track.hit_count
                track.class_counts[int(detections.class_id[row])] += 1
        return tracks_by_row
