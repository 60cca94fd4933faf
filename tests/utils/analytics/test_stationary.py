import json

import numpy as np
import pytest

from detect import run
from utils.analytics.events import StationaryDetector
from utils.postprocess.detections import Detections

FRAME_RATE, STATIONARY_SECONDS = 5, 4
CAR = np.kron(np.random.default_rng(0).integers(0, 256, (6, 10, 3)), np.ones((10, 10, 1)))
BOX = [100, 20, 200, 80]


class ParkingScene:
    """A car at the image's right edge, with sensor noise and box jitter."""

    def __init__(self, seed):
        self.detector, self.now, self.rng = StationaryDetector(STATIONARY_SECONDS), 0.0, np.random.default_rng(seed)

    def observe(self, seconds, box=BOX, left=100, occluded_columns=0, class_id=0, car=CAR):
        """Return whether the box is stationary in each frame. `occluded_columns` columns of the car are occluded."""
        is_stationary = []
        for _ in range(round(seconds * FRAME_RATE)):
            image = np.full((100, 300, 3), 120.0)
            image[20:80, left : left + 100] = car
            image[:, 100 : 100 + occluded_columns] = 30
            pixels = (image + self.rng.normal(0, 6, image.shape))[:, :200].clip(0, 255).astype(np.uint8)
            boxes = np.array([box] if box else [], np.float32).reshape(-1, 4)
            boxes += self.rng.uniform(-3, 3, boxes.shape)
            detections = Detections(boxes, np.ones(len(boxes)), np.full(len(boxes), class_id), ["car", "truck"])
            is_stationary += self.detector.update_stationary_mask(detections, self.now, pixels.view).tolist()
            self.now += 1 / FRAME_RATE
        return is_stationary


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_car_stays_stationary_through_class_changes_occlusion_and_misses(seed):
    scene = ParkingScene(seed)
    assert not any(scene.observe(STATIONARY_SECONDS)) and scene.observe(1)[-1]
    assert all(scene.observe(2, class_id=1))
    assert all(scene.observe(3, [160, 20, 200, 80], occluded_columns=60))
    scene.observe(30, None, occluded_columns=100)
    assert all(scene.observe(3))
    scene.observe(70, None)
    assert all(scene.observe(1))


def test_leaving_the_image_is_not_occlusion():
    scene = ParkingScene(0)
    scene.observe(STATIONARY_SECONDS + 1)
    assert not any(scene.observe(1, [160, 20, 200, 80], left=160))


@pytest.mark.parametrize(("left", "is_stationary"), [(100, True), (200, False)])
def test_appearance_distinguishes_missed_detection_from_departure_and_return(left, is_stationary):
    scene = ParkingScene(0)
    scene.observe(1), scene.observe(10, None, left=left)
    assert scene.observe(1) == [is_stationary] * FRAME_RATE


def test_different_car_at_same_position_is_not_stationary():
    scene = ParkingScene(0)
    scene.observe(STATIONARY_SECONDS + 1), scene.observe(5, None, left=200)
    assert not any(scene.observe(STATIONARY_SECONDS - 1, car=255 - CAR))


def test_observed_departure_frees_slot():
    scene = ParkingScene(0)
    (
        scene.observe(STATIONARY_SECONDS + 1),
        scene.observe(0.4, [160, 20, 200, 80], left=160),
        scene.observe(5, None, left=200),
    )
    assert not any(scene.observe(STATIONARY_SECONDS - 1))


def test_only_inanimate_classes_are_stationary_by_default():
    names = ["person", "dog", "fox", "class7", "car", "Delivery", "Vehicles", "potted_plant"]
    xyxy = np.array([[20 * index, 0, 20 * index + 10, 10] for index in range(len(names))], np.float32)
    detections = Detections(xyxy, np.ones(len(names)), np.arange(len(names)), names)
    detector, image = StationaryDetector(None), np.zeros((20, 200, 3), np.uint8)
    is_stationary = [
        detections[detector.update_stationary_mask(detections, second, image.view)].name for second in range(22)
    ]
    assert list(is_stationary[19]) == [] and list(is_stationary[21]) == ["car", "Vehicles", "potted_plant"]


@pytest.mark.slow
@pytest.mark.parametrize(("event_still", "first_end"), [(None, 24), (10, 10)])
def test_second_person_at_same_position_triggers_event(testdata, event_still, first_end):
    source, weights = testdata / "faults/doorstep.mp4", testdata / "trained/yolov8n.pt"
    summary = run(weights, source, imgsz=320, classes="person", save_events=True, event_still=event_still)
    events = [json.loads(line) for line in (summary.folder / "events.jsonl").read_text().splitlines()]
    assert events[0]["start"] < 1 and events[0]["end"] == pytest.approx(first_end, abs=1)
    assert events[-1]["start"] == pytest.approx(50, abs=1)
