"""`track`: one tracker for each sequence, over frames that may come from many calls."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from ...core.errors import import_extra
from ...core.types import Array
from ...engine.result import Result
from ...ops.rotated import corners_to_xyxy, xywhr_to_corners
from ...postprocess.detections import Detections
from .camera_motion import CameraMotionEstimator
from .tracker_config import TrackerConfig


class SequenceTracker:
    """Tracks the objects of one video, camera or series of images."""

    def __init__(self, config: TrackerConfig, is_oriented: bool) -> None:
        import_extra("scipy", "track", "tracking")
        from .byte_tracker import ByteTracker

        self._config, self._tracker = config, ByteTracker(config, is_oriented)
        self._motion_estimator = None if config.gmc_method == "none" else CameraMotionEstimator()

    def track_detections(self, detections: Detections, image: Array) -> Detections:
        """Return the detections that have a confirmed track, with its id and its filtered box.

        If none has, the result is empty and has no ids. In the first frame, ByteTrack and BoT-SORT give `detections`.
        """
        boxes, scores = _get_boxes(detections), detections.confidence
        camera_motion = self._motion_estimator.estimate_motion(image) if self._motion_estimator else None
        tracks = self._tracker.update_tracks(boxes, scores, detections.class_id, camera_motion)
        if not tracks:
            return detections[:0] if self._tracker.frame_index or self._config.is_default else detections
        rows, filtered_boxes = np.array([track.row for track in tracks]), np.array([track.box for track in tracks])
        corners = xywhr_to_corners(filtered_boxes).astype(np.float32)
        tracked = replace(detections[rows], track_id=np.array([track.track_id for track in tracks]))
        if detections.corners is not None:
            return replace(tracked, xyxy=corners_to_xyxy(corners), corners=corners)
        return replace(tracked, xyxy=corners_to_xyxy(corners.clip(0, np.array(image.shape[1::-1], np.float32))))


def _get_boxes(detections: Detections) -> Array:
    """Return (n, 5) center x, center y, width, height and angle. An oriented box's width is its longer side."""
    if (boxes := detections.xywhr) is None:
        top_left, bottom_right = np.hsplit(detections.xyxy.astype(np.float64), 2)
        return np.column_stack([(top_left + bottom_right) / 2, bottom_right - top_left, np.zeros(len(detections))])
    return np.where(boxes[:, 2:3] < boxes[:, 3:4], boxes[:, [0, 1, 3, 2, 4]] + [0, 0, 0, 0, math.pi / 2], boxes)


class TrackingSession:
    """Each camera has its own tracker. Still images and videos share one."""

    def __init__(self, config: TrackerConfig) -> None:
        self.config = config
        self._trackers: dict[Any, SequenceTracker] = {}  # by camera, and None for all other sources
        self._previous_video: Any = None

    def track_frame(self, result: Result, persist: bool) -> Detections:
        """Without `persist`, each video and image starts new tracks, and the default tracker gives images no ids."""
        assert result.image is not None
        item = result.source_frame.input
        camera = item if item.media_type == "stream" else None
        if camera is None and not persist:
            if item.media_type == "image" and self.config.is_default:
                return result.detections
            if item is not self._previous_video:
                self._trackers.pop(None, None)
            self._previous_video = item if item.media_type == "video" else None
        if camera not in self._trackers:
            self._trackers[camera] = SequenceTracker(self.config, result.detections.task == "obb")
        return self._trackers[camera].track_detections(result.detections, result.image)
