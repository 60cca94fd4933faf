"""Objects that pass through a region in less than the events' debounce time, as through a thin `--roi`."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from ..core.types import Array
from ..ops.iou import compute_overlap
from ..postprocess.detections import Detections
from .events import ADJACENT_IOU, EVENT_DEBOUNCE_SECONDS, STATIONARY_IOU_THRESHOLD

MAX_UNDETECTED_SECONDS = 0.5  # heuristic: a few missed frames


@dataclass(eq=False)
class Trajectory:
    """One object's boxes, linked by overlap. Boxes are (4,) xyxy, and times are in seconds."""

    class_id: int
    box: Array
    reference_box: Array  # its first box, or its box when it last triggered an event
    start_time: float
    last_time: float
    unreported_detection: Detections | None = None  # its latest row inside a region, if that triggered no event


class TransitDetector:
    """Debounces the objects of one video or camera by their time in the whole frame, not their time in a region."""

    def __init__(self) -> None:
        self._trajectories: list[Trajectory] = []

    def update_transits(
        self, inside: Detections, outside: Detections, active_class_ids: Collection[int], now: float
    ) -> list[Detections]:
        """Return one earlier row of `inside` for each moving object that has left a region without an event.

        Args:
            inside: The frame's detections in a region.
            outside: Its other detections.
            active_class_ids: The classes that trigger an event in this frame.
            now: The frame's time in seconds.
        """
        previous, transits = self._trajectories, []
        boxes = np.concatenate([inside.xyxy, outside.xyxy]).astype(np.float64)
        class_ids = np.concatenate([inside.class_id, outside.class_id])
        previous_boxes = np.array([trajectory.box for trajectory in previous]).reshape(-1, 4)
        iou = compute_overlap(boxes.T[:, :, None], previous_boxes.T[:, None])
        iou *= class_ids[:, None] == np.array([trajectory.class_id for trajectory in previous])
        created = []
        for row in np.argsort(-iou.max(1, initial=0), kind="stable").tolist():
            box, class_id = boxes[row], int(class_ids[row])
            if iou[row].max(initial=0) > ADJACENT_IOU:
                index = int(iou[row].argmax())
                trajectory, iou[:, index] = previous[index], 0
                trajectory.box, trajectory.last_time = box, now
            else:
                created.append(trajectory := Trajectory(class_id, box, box, now, now))
            if row < len(inside):
                if class_id in active_class_ids:
                    trajectory.reference_box, trajectory.unreported_detection = box, None
                else:
                    trajectory.unreported_detection = inside[row]
            elif (
                trajectory.unreported_detection is not None
                and now - trajectory.start_time >= EVENT_DEBOUNCE_SECONDS
                and compute_overlap(box, trajectory.reference_box) < STATIONARY_IOU_THRESHOLD
            ):
                transits.append(trajectory.unreported_detection)
                trajectory.reference_box, trajectory.unreported_detection = box, None
        self._trajectories = created + [
            trajectory for trajectory in previous if now - trajectory.last_time <= MAX_UNDETECTED_SECONDS
        ]
        return transits
