"""Event detection: objects that persist past a debounce time and are not stationary."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

import cv2
import numpy as np

from ..config.class_names import load_coco_metadata
from ..core.types import Array
from ..ops.iou import compute_area, compute_intersection, compute_overlap
from ..postprocess.detections import Detections
from ..sources.frame import Frame

# Stationary objects, such as parked cars. Boxes are the primary signal. Pixels only decide whether an undetected object
# is still present.

# Heuristics, not measured values.
STATIONARY_IOU_THRESHOLD = 0.6  # a box that moves by a quarter of its size falls below this, and jitter does not
MIN_PARTIAL_OVERLAP = (
    0.7  # fraction of a box inside a stationary object's box, for it to be that object partly occluded
)
APPEARANCE_GRID_SIZE, CELL_CHANGE_THRESHOLD = 16, 15  # cells per side; levels of 255 by which a changed cell differs
MAX_CHANGED_FRACTION, MAX_PARTIAL_CHANGED_FRACTION = 0.15, 0.3  # fractions of cells
COMPARE_INTERVAL_SECONDS, REFRESH_INTERVAL_SECONDS = 0.5, 2.0  # between samples while undetected, and while detected
UNDETECTED_STATIONARY_SECONDS = 2.0  # an object that is undetected this long with unchanged pixels is stationary
# Undetected and with a changed appearance. The second is long because a bus may stop in front of a parked car.
ABSENCE_TIMEOUT_SECONDS, STATIONARY_ABSENCE_TIMEOUT_SECONDS = 1.5, 60.0
UNDETECTED_TIMEOUT_SECONDS = 3600.0  # undetected but with an unchanged appearance
DEFAULT_STATIONARY_SECONDS = 20.0
ADJACENT_IOU = 0.1  # between a moving object's boxes in consecutive frames
# Common class names of custom models, in addition to COCO's
OTHER_INANIMATE_NAMES = (
    "vehicle", "van", "suv", "pickup", "lorry", "taxi", "trailer", "tractor", "forklift", "scooter", "bike", "ship",
    "package", "parcel", "box", "bag", "pallet", "bin", "license plate", "licence plate",
)  # fmt: skip


class Appearance(NamedTuple):
    box: Array
    cells: Array  # (APPEARANCE_GRID_SIZE, APPEARANCE_GRID_SIZE, 3) mean colors


@dataclass(eq=False)
class ObjectSlot:
    """The current or recent position of an object. A moving object leaves a series of slots, which expire quickly."""

    box: Array  # the mean of its boxes until it became stationary
    class_id: int
    appearance: Appearance
    created_at: float  # all times are in `ActivityDetector.observed_seconds`
    detected_at: float  # by the detector
    present_at: float  # by the detector or by appearance
    sampled_at: float
    detection_count: int = 1
    is_stationary: bool = False
    is_departing: bool = False  # a moving box has started from this one since it was last detected


class StationaryDetector:
    """Finds the stationary objects of one video or camera."""

    def __init__(self, stationary_seconds: float | None) -> None:
        """With `stationary_seconds`, any class can be stationary. With None, only inanimate classes can, after
        `DEFAULT_STATIONARY_SECONDS`.
        """
        self._stationary_seconds = stationary_seconds
        self._slots: list[ObjectSlot] = []

    def update_stationary_mask(self, detections: Detections, now: float, get_image: Callable[[], Array]) -> Array:
        """Return (n,) bool: whether each detection is stationary. `get_image` returns the unannotated (height, width,
        3) frame.
        """
        can_be_stationary = np.array(
            [self._stationary_seconds is not None or _is_inanimate(name) for name in detections.name], bool
        )
        is_stationary = np.zeros(len(detections), bool)
        is_stationary[can_be_stationary] = self._update_slots(detections[can_be_stationary], now, get_image)
        return is_stationary

    def _update_slots(self, detections: Detections, now: float, get_image: Callable[[], Array]) -> Array:
        boxes, previous_slots = detections.xyxy.astype(np.float64), list(self._slots)
        is_stationary = np.zeros(len(boxes), bool)
        matches: list[int] = [-1] * len(boxes)
        if previous_slots and len(boxes):
            iou = compute_overlap(boxes.T[:, :, None], np.array([slot.box for slot in previous_slots]).T[:, None])
            for index in np.flatnonzero((iou >= STATIONARY_IOU_THRESHOLD).any(0)).tolist():
                if _is_replaced(previous_slots[index], now, get_image):
                    iou[:, index] = 0
            # The class is ignored, since it can change between frames.
            match_scores = (iou >= STATIONARY_IOU_THRESHOLD) * (iou + [slot.is_stationary for slot in previous_slots])
            matches = np.where(match_scores.any(1), match_scores.argmax(1), -1).tolist()
        stationary_slots = [slot for slot in previous_slots if slot.is_stationary]
        for row, (box, class_id, match) in enumerate(zip(boxes, detections.class_id.tolist(), matches, strict=True)):
            if match >= 0:
                self._update_slot(previous_slots[match], box, now, get_image)
                is_stationary[row] = previous_slots[match].is_stationary
            if not is_stationary[row] and (
                container := _find_containing_slot(box, class_id, stationary_slots, get_image)
            ):
                is_stationary[row], container.detected_at, container.present_at, container.is_departing = (
                    True,
                    now,
                    now,
                    False,
                )
            elif match < 0:
                _mark_departure(box, previous_slots, now)
                self._slots.append(ObjectSlot(box, class_id, _sample_appearance(get_image(), box), now, now, now, now))
        self._slots = [slot for slot in self._slots if _refresh_presence(slot, now, get_image)]
        return is_stationary

    def _update_slot(self, slot: ObjectSlot, box: Array, now: float, get_image: Callable[[], Array]) -> None:
        if not slot.is_stationary:
            slot.detection_count += 1
            slot.box = slot.box + (box - slot.box) / slot.detection_count
            stationary_seconds = self._stationary_seconds or DEFAULT_STATIONARY_SECONDS
            slot.is_stationary = (
                now - slot.created_at >= stationary_seconds
                or slot.present_at - slot.detected_at >= UNDETECTED_STATIONARY_SECONDS
            )
        if now - slot.sampled_at >= REFRESH_INTERVAL_SECONDS:
            slot.appearance, slot.sampled_at = _sample_appearance(get_image(), slot.box), now
        slot.detected_at = slot.present_at = now
        slot.is_departing = False


@cache
def _is_inanimate(class_name: str) -> bool:
    """Return False for an unknown name, since an extra recording is better than a missed event."""
    supercategories = load_coco_metadata()["supercategories"]
    names = [
        member for supercategory, members in supercategories.items() if supercategory != "animal" for member in members
    ]
    name = class_name.casefold().replace("_", " ").replace("-", " ")
    return not {name, name.removesuffix("s")}.isdisjoint([*names, *OTHER_INANIMATE_NAMES])


def _is_replaced(slot: ObjectSlot, now: float, get_image: Callable[[], Array]) -> bool:
    """Return whether a box at the position of a stationary object that was absent or occluded is another object."""
    was_absent = (
        slot.is_stationary and now - slot.present_at > ABSENCE_TIMEOUT_SECONDS and slot.sampled_at > slot.present_at
    )
    return was_absent and bool(_compute_change_mask(slot, get_image()).mean() > MAX_PARTIAL_CHANGED_FRACTION)


def _mark_departure(box: Array, slots: list[ObjectSlot], now: float) -> None:
    """Mark the stationary objects from which a new (4,) `box` departs. An object that passes in front has earlier
    boxes, and marks none.
    """
    adjacent = [slot for slot in slots if compute_overlap(box, slot.box) > ADJACENT_IOU]
    if all(slot.is_stationary for slot in adjacent):
        for slot in adjacent:
            slot.is_departing |= 0 < now - slot.detected_at <= ABSENCE_TIMEOUT_SECONDS


def _refresh_presence(slot: ObjectSlot, now: float, get_image: Callable[[], Array]) -> bool:
    if now - max(slot.detected_at, slot.sampled_at) >= COMPARE_INTERVAL_SECONDS:
        slot.sampled_at = now
        if _compute_change_mask(slot, get_image()).mean() <= MAX_CHANGED_FRACTION:
            slot.present_at = now
    is_absent = now - slot.present_at > (
        STATIONARY_ABSENCE_TIMEOUT_SECONDS if slot.is_stationary and not slot.is_departing else ABSENCE_TIMEOUT_SECONDS
    )
    return not is_absent and now - slot.detected_at < UNDETECTED_TIMEOUT_SECONDS


def _find_containing_slot(
    box: Array, class_id: int, stationary_slots: list[ObjectSlot], get_image: Callable[[], Array]
) -> ObjectSlot | None:
    """Return the stationary object of which `box` is an unchanged part. A departing object's pixels change."""
    for slot in stationary_slots:
        if slot.class_id == class_id and compute_intersection(box, slot.box) > MIN_PARTIAL_OVERLAP * compute_area(box):
            top_left, bottom_right = slot.appearance.box.reshape(2, 2)
            cells = (box.reshape(2, 2) - top_left) / np.maximum(bottom_right - top_left, 1) * APPEARANCE_GRID_SIZE
            (left, top), (right, bottom) = cells.clip(0, APPEARANCE_GRID_SIZE - 1).astype(int).tolist()
            if (
                _compute_change_mask(slot, get_image())[top : bottom + 1, left : right + 1].mean()
                <= MAX_PARTIAL_CHANGED_FRACTION
            ):
                return slot
    return None


def _compute_change_mask(slot: ObjectSlot, image: Array) -> Array:
    """Return, for each cell of the appearance grid, whether `image` differs from the slot's appearance."""
    return (
        cv2.absdiff(slot.appearance.cells, _sample_appearance(image, slot.appearance.box).cells).max(axis=2)
        > CELL_CHANGE_THRESHOLD
    )


def _sample_appearance(image: Array, box: Array) -> Appearance:
    height, width = image.shape[:2]
    left, top, right, bottom = box.clip(0, [width - 1, height - 1] * 2).astype(int).tolist()
    # Subsampling makes the cost independent of box size, and 16 samples per cell still average out noise.
    samples = cv2.resize(
        image[top : bottom + 1, left : right + 1], (4 * APPEARANCE_GRID_SIZE, 4 * APPEARANCE_GRID_SIZE)
    )
    return Appearance(
        box, cv2.resize(samples, (APPEARANCE_GRID_SIZE, APPEARANCE_GRID_SIZE), interpolation=cv2.INTER_AREA)
    )


# Heuristics, not measured values.
EVENT_DEBOUNCE_SECONDS = 0.35  # a class must be detected for this long, and in at least two frames
MAX_INITIAL_PRESENCE_SECONDS = 0.1  # the maximum presence credited for a class's first frame
# presence lost per second undetected, so a class in over a quarter of the frames accumulates presence
MISS_WEIGHT = 1 / 3
MAX_FRAME_GAP_SECONDS = 1.0  # between a camera's frames; the rest of a disconnect does not count as absence


@dataclass
class ClassPresence:
    first_frame: Frame
    seconds: float


class ActivityDetector:
    """Decides which detections of one video or camera trigger an event."""

    def __init__(self, stationary_seconds: float | None) -> None:
        self.observed_seconds = 0.0  # excluding disconnects
        self._last_frame_time: float | None = None
        self._stationary_detector = StationaryDetector(stationary_seconds)
        self._presence: dict[int, ClassPresence] = {}  # by class

    def update(self, frame: Frame, detections: Detections, get_image: Callable[[], Array]) -> Detections:
        """Return the `detections` that are not stationary and whose class has passed the debounce time."""
        assert frame.time is not None
        step = 0.0 if self._last_frame_time is None else frame.time - self._last_frame_time
        step = min(step, MAX_FRAME_GAP_SECONDS) if frame.input.media_type == "stream" else step
        self._last_frame_time, self.observed_seconds = frame.time, self.observed_seconds + step
        moving = ~self._stationary_detector.update_stationary_mask(detections, self.observed_seconds, get_image)
        present_classes = set(detections.class_id[moving].tolist())
        for class_id, presence in list(self._presence.items()):
            change = step if class_id in present_classes else -MISS_WEIGHT * step
            presence.seconds = min(presence.seconds + change, 2 * EVENT_DEBOUNCE_SECONDS)
            if presence.seconds < 0:
                del self._presence[class_id]
        for class_id in present_classes - self._presence.keys():
            self._presence[class_id] = ClassPresence(frame, min(step, MAX_INITIAL_PRESENCE_SECONDS))
        debounced_classes = [
            class_id for class_id in present_classes if self._presence[class_id].seconds >= EVENT_DEBOUNCE_SECONDS
        ]
        return detections[moving & np.isin(detections.class_id, debounced_classes)] if len(detections) else detections

    def get_first_active_frame(self) -> Frame | None:
        """Return the earliest frame of any class that is present or still being debounced."""
        return min(
            (presence.first_frame for presence in self._presence.values()), key=lambda frame: frame.number, default=None
        )

    def clear_presence(self, until: Frame) -> None:
        """Forget the classes first detected at or before `until`, so that the next event starts after that frame."""
        self._presence = {
            key: presence for key, presence in self._presence.items() if presence.first_frame.number > until.number
        }


@dataclass(eq=False)
class Event:
    first_frame: Frame
    last_frame: Frame  # the last frame with a triggering detection
    previous_event_id: str | None = None  # the event that this one continues, if that reached the maximum duration
    max_confidence: float = 0.0
    regions: set[str] = field(default_factory=set)
    _peak_counts: Counter[str] = field(default_factory=Counter)
    _class_votes: dict[int, Counter[str]] = field(default_factory=dict)  # by track ID

    def add_frame(self, frame: Frame, detections: Detections) -> None:
        self.last_frame = frame
        self.max_confidence = max(self.max_confidence, float(detections.confidence.max()))
        self.regions.update(name for name, inside in detections.regions.items() if inside.any())
        self._peak_counts |= Counter(detections.counts())
        if detections.track_id is not None:
            for track, name in zip(detections.track_id.tolist(), detections.name, strict=True):
                if track >= 0:
                    self._class_votes.setdefault(track, Counter())[name] += 1

    @property
    def track_ids(self) -> list[int]:
        return sorted(self._class_votes)

    @property
    def counts(self) -> dict[str, int]:
        """By class: the number of distinct tracks, or for an untracked class the maximum count in one frame."""
        distinct = Counter(votes.most_common(1)[0][0] for votes in self._class_votes.values())
        tracked = {name for votes in self._class_votes.values() for name in votes}
        untracked = Counter({name: count for name, count in self._peak_counts.items() if name not in tracked})
        return dict((distinct + untracked).most_common())
