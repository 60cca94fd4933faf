"""ByteTrack (Zhang et al., 2022), and BoT-SORT (Aharon et al., 2022) without re-identification.

BoT-SORT differs in its Kalman state, which has a box's width instead of its aspect ratio, and in compensating for
camera motion. The constants are those of the papers' reference implementations.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np
from scipy.optimize import linear_sum_assignment

from ...core.types import Array
from ...ops.iou import compute_overlap
from ...ops.rotated import compute_probiou, xywhr_to_gaussians
from .tracker_config import TrackerConfig

POSITION_NOISE, VELOCITY_NOISE = 1 / 20, 1 / 160  # standard deviations per frame, as fractions of the box's size
MAX_LOW_CONFIDENCE_COST = 0.5
MIN_DUPLICATE_IOU = 0.85
TRANSITION_MATRIX = np.eye(8) + np.eye(8, k=4)


class KalmanTrack:
    """One object's constant-velocity filter. Boxes are center x, center y, width, height and angle."""

    def __init__(self, box: Array, row: int, frame_index: int, filters_aspect_ratio: bool) -> None:
        self.track_id = 0  # from 1, once the track is confirmed
        self.evidence = 0.0  # see `EvidenceRule`
        self.row, self.class_id = row, -1  # of the latest matched detection
        self.first_frame_index = self.last_frame_index = frame_index
        self._filters_aspect_ratio, self._angle = filters_aspect_ratio, float(box[4])
        self._mean = np.concatenate([self._to_measurement(box), np.zeros(4)])
        self._covariance = np.diag(self._compute_variances(2, 10))

    @property
    def box(self) -> Array:
        x, y, width, height = self._mean[:4]
        return np.array([x, y, width * height if self._filters_aspect_ratio else width, height, self._angle])

    def predict_state(self, is_lost: bool) -> None:
        if is_lost:  # the size stays constant
            self._mean[7 if self._filters_aspect_ratio else 6 :] = 0
        process_noise = np.diag(self._compute_variances(1, 1))
        self._mean = TRANSITION_MATRIX @ self._mean
        self._covariance = TRANSITION_MATRIX @ self._covariance @ TRANSITION_MATRIX.T + process_noise

    def apply_camera_motion(self, state_matrix: Array, translation: Array) -> None:
        self._mean = state_matrix @ self._mean
        self._mean[:2] += translation
        self._covariance = state_matrix @ self._covariance @ state_matrix.T

    def update_state(self, box: Array, row: int, frame_index: int) -> None:
        # Each quarter turn gives the same rectangle with swapped sides. Use the form nearest to the track's angle.
        quarter_turns = round((box[4] - self._angle) / (math.pi / 2))
        measurement = self._to_measurement(box[[0, 1, 3, 2]] if quarter_turns % 2 else box)
        variances = self._compute_variances(1, 1, aspect_ratio_noise=0.1)[:4]
        gain = np.linalg.solve(self._covariance[:4, :4] + np.diag(variances), self._covariance[:4]).T
        self._mean = self._mean + gain @ (measurement - self._mean[:4])
        self._covariance = self._covariance - gain @ self._covariance[:4]
        self._angle, self.row, self.last_frame_index = box[4] - quarter_turns * math.pi / 2, row, frame_index

    def _to_measurement(self, box: Array) -> Array:
        return np.array([box[0], box[1], box[2] / box[3] if self._filters_aspect_ratio else box[2], box[3]])

    def _compute_variances(self, position_scale: int, velocity_scale: int, aspect_ratio_noise: float = 0.01) -> Array:
        sizes = self._mean[[3, 3, 3, 3] if self._filters_aspect_ratio else [2, 3, 2, 3]]
        noise = np.concatenate([sizes * position_scale * POSITION_NOISE, sizes * velocity_scale * VELOCITY_NOISE])
        if self._filters_aspect_ratio:
            noise[[2, 6]] = aspect_ratio_noise, 1e-5
        return noise**2


class ByteTracker:
    """Tracks the objects of one sequence. With `is_oriented`, overlap is ProbIoU."""

    def __init__(self, config: TrackerConfig, is_oriented: bool = False) -> None:
        self._config, self._is_oriented = config, is_oriented
        self._active_tracks: list[KalmanTrack] = []
        self._lost_tracks: list[KalmanTrack] = []
        self._track_ids = itertools.count(1)
        self.frame_index = -1

    def update_tracks(
        self, boxes: Array, scores: Array, class_ids: Array, camera_motion: Array | None = None
    ) -> list[KalmanTrack]:
        """Advance by one frame, and return the confirmed tracks that matched a detection.

        Args:
            boxes: (n, 5) center x, center y, width and height in pixels, and the angle in radians.
            scores: (n,) confidences.
            class_ids: (n,) integers.
            camera_motion: The 2 x 3 similarity transform from the previous frame to this one.
        """
        config, self.frame_index = self._config, self.frame_index + 1
        has_area, is_high = (boxes[:, 2:4] > 0).all(1), scores >= config.track_high_thresh
        high_rows = np.flatnonzero(has_area & is_high)
        low_rows = np.flatnonzero(has_area & ~is_high & (scores > config.track_low_thresh))
        confirmed = [track for track in self._active_tracks if track.track_id]
        tentative = [track for track in self._active_tracks if not track.track_id]
        self._predict_states(confirmed, camera_motion)

        def match_rows(tracks: list[KalmanTrack], rows: Array, max_cost: float, fuses_score: bool) -> Array:
            """Update the matched `tracks`, and return the unmatched `rows`."""
            similarity = self._compute_overlaps([track.box for track in tracks], boxes[rows])
            if config.class_mismatch_weight != 1:
                is_mismatch = np.array([track.class_id for track in tracks])[:, None] != class_ids[rows]
                similarity[is_mismatch] *= config.class_mismatch_weight
            margins = max_cost - (1 - similarity * (scores[rows] if fuses_score else 1))
            indices, columns = linear_sum_assignment(np.maximum(margins, 0), maximize=True)
            is_match = margins[indices, columns] >= 0
            for index, row in zip(indices[is_match], rows[columns[is_match]], strict=True):
                tracks[index].update_state(boxes[row], row, self.frame_index)
            return np.delete(rows, columns[is_match])

        rows = match_rows(confirmed + self._lost_tracks, high_rows, config.match_thresh, config.fuse_score)
        match_rows(self._select_tracks(confirmed, is_matched=False), low_rows, MAX_LOW_CONFIDENCE_COST, False)
        rows = match_rows(tentative, rows, config.max_tentative_cost, config.fuse_score)
        new_tracks = [
            KalmanTrack(boxes[row], row, self.frame_index, config.tracker_type == "bytetrack")
            for row in rows[scores[rows] >= config.new_track_thresh]
        ]
        self._active_tracks = self._select_tracks(self._active_tracks + new_tracks + self._lost_tracks, is_matched=True)
        self._lost_tracks = [
            track for track in self._lost_tracks if 0 < self.frame_index - track.last_frame_index <= config.track_buffer
        ] + self._select_tracks(confirmed, is_matched=False)
        for track in self._active_tracks:
            track.class_id = class_ids[track.row]
            if rule := config.evidence_rule:
                track.evidence = track.evidence * rule.decay + scores[track.row] - rule.neutral_score
            if not track.track_id and self._can_confirm(track, scores[track.row]):
                track.track_id = next(self._track_ids)
        self._remove_duplicates()
        return [track for track in self._active_tracks if track.track_id and track.evidence >= 0]

    def _can_confirm(self, track: KalmanTrack, score: float) -> bool:
        if rule := self._config.evidence_rule:
            return score >= rule.immediate_score or track.evidence >= rule.min_to_confirm
        return self.frame_index == 0 or self.frame_index > track.first_frame_index

    def _select_tracks(self, tracks: list[KalmanTrack], is_matched: bool) -> list[KalmanTrack]:
        return [track for track in tracks if (track.last_frame_index == self.frame_index) == is_matched]

    def _predict_states(self, confirmed: list[KalmanTrack], camera_motion: Array | None) -> None:
        for track in confirmed + self._lost_tracks:
            track.predict_state(is_lost=track.last_frame_index < self.frame_index - 1)
        if camera_motion is not None:
            rotation = camera_motion[:, :2]
            state_matrix = np.kron(np.diag([1, 0, 1, 0]), rotation) + np.kron(np.diag([0, 1, 0, 1]), abs(rotation))
            for track in self._active_tracks + self._lost_tracks:
                track.apply_camera_motion(state_matrix, camera_motion[:, 2])

    def _remove_duplicates(self) -> None:
        """Of an active and a lost track at one position, keep the one with the longer history."""
        active, lost = self._active_tracks, self._lost_tracks
        overlaps = self._compute_overlaps([track.box for track in active], [track.box for track in lost])
        duplicates = {
            min(active[row], lost[column], key=lambda track: track.last_frame_index - track.first_frame_index)
            for row, column in np.argwhere(overlaps > MIN_DUPLICATE_IOU)
        }
        self._active_tracks = [track for track in active if track not in duplicates]
        self._lost_tracks = [track for track in lost if track not in duplicates]

    def _compute_overlaps(self, first: Sequence[Array] | Array, second: Sequence[Array] | Array) -> Array:
        a, b = np.reshape(first, (-1, 5)), np.reshape(second, (-1, 5))
        if self._is_oriented:
            return compute_probiou(xywhr_to_gaussians(a)[:, :, None], xywhr_to_gaussians(b)[:, None])
        return compute_overlap(_xywh_to_xyxy(a).T[:, :, None], _xywh_to_xyxy(b).T[:, None])


def _xywh_to_xyxy(boxes: Array) -> Array:
    return np.hstack([boxes[:, :2] - boxes[:, 2:4] / 2, boxes[:, :2] + boxes[:, 2:4] / 2])
