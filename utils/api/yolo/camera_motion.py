"""BoT-SORT's camera motion estimate: sparse optical flow between consecutive frames."""

import cv2

from ...core.types import Array

DOWNSCALE_FACTOR = 2
MAX_CORNER_COUNT, MIN_POINT_COUNT = 400, 5


class CameraMotionEstimator:
    def __init__(self) -> None:
        self._previous_image: Array | None = None
        self._previous_points: Array | None = None

    def estimate_motion(self, image: Array) -> Array | None:
        """Return the 2 x 3 similarity transform from the previous BGR image to `image`, or None if it is unknown."""
        size = [max(side // DOWNSCALE_FACTOR, 1) for side in image.shape[1::-1]]
        previous, current = self._previous_image, cv2.resize(cv2.cvtColor(image, cv2.COLOR_BGR2GRAY), size)
        points, current_points = self._previous_points, cv2.goodFeaturesToTrack(current, MAX_CORNER_COUNT, 0.01, 0)
        self._previous_image, self._previous_points = current, current_points
        # A blank image has no corners, and optical flow into it gives arbitrary positions.
        if previous is None or points is None or current_points is None or previous.shape != current.shape:
            return None
        moved_points, status, _ = cv2.calcOpticalFlowPyrLK(previous, current, points, points.copy())
        if (is_found := status.ravel() == 1).sum() < MIN_POINT_COUNT:
            return None
        transform = cv2.estimateAffinePartial2D(points[is_found], moved_points[is_found])[0]
        return None if transform is None else transform * [1, 1, DOWNSCALE_FACTOR]
