"""Speeds and crossing times, from exact boxes with noise."""

import json
from fractions import Fraction

import numpy as np
import pytest

from tests.road_scene import CORNERS, GROUND_PLANE, IMAGE_SIZE, project_car, project_point
from utils.analytics.tracking import MultiSourceTracker
from utils.config.options import Options
from utils.core.errors import UsageError
from utils.postprocess.detections import Detections
from utils.sources.frame import Frame, InputItem, VideoStreamInfo


def track_boxes(boxes, frame_rate=25, stride=1, **options):
    """Track one box or None for each frame. Return the objects and the crossings."""
    trackers, item = MultiSourceTracker(Options(vid_stride=stride, **options)), InputItem("road", "video")
    objects, crossings, indices = [], [], range(0, len(boxes), stride)
    for index in indices:
        xyxy = np.array([] if boxes[index] is None else boxes[index], np.float32).reshape(-1, 4)
        detections = Detections(xyxy, np.full(len(xyxy), 0.9, np.float32), np.zeros(len(xyxy), np.int64), ["car"])
        frame = Frame(item, None, is_last=index == indices[-1], index=index, time=index / frame_rate)
        frame.stream_info = VideoStreamInfo(Fraction(frame_rate))
        result = trackers.update(frame, detections, None, IMAGE_SIZE)
        objects += result.ended_objects
        crossings += result.new_crossings
    return objects, crossings


def make_car_boxes(distances, x=2.0, seed=0):
    """Return boxes with a pixel of jitter, and with one in twenty occluded from below."""
    generator, boxes = np.random.default_rng(seed), []
    for distance in distances:
        box = project_car(x, distance) + generator.normal(0, 1, 4)
        box[3] -= (generator.random() < 0.05) * 0.2 * (box[3] - box[1])
        boxes.append(box.round() if box[3] - box[1] > 10 else None)
    return boxes


@pytest.mark.parametrize("stride", [1, 3])
@pytest.mark.parametrize("direction", [1, -1])
@pytest.mark.parametrize("speed_kmh", [15, 50, 110])
def test_speeds_are_within_5_percent(speed_kmh, direction, stride):
    boxes = make_car_boxes(np.arange(10, 75, speed_kmh / 3.6 / 25)[::direction], x=2.0 * direction, seed=speed_kmh)
    (car,), (crossing,) = track_boxes(boxes, stride=stride, ground_plane=GROUND_PLANE, count_line="0,0.4,1,0.4")
    assert (car.speed_kmh, crossing.speed_kmh) == pytest.approx((speed_kmh, speed_kmh), rel=0.05)


def test_a_crossing_has_the_local_speed_and_a_track_the_mean():
    distances = [*[17.0] * 75, *np.arange(17, 47, 0.4)]  # 3 s stopped, then 3 s at 36 km/h
    (car,), (crossing,) = track_boxes(make_car_boxes(distances), ground_plane=GROUND_PLANE, count_line="0,0.3,1,0.3")
    assert crossing.speed_kmh == pytest.approx(36, rel=0.05) and car.speed_kmh == pytest.approx(18, rel=0.1)


@pytest.mark.parametrize("speed_kmh", [10, 20])
def test_a_turning_object_keeps_its_speed(speed_kmh):
    radius = 7.0
    angles = np.arange(-2.2, 2.2, speed_kmh / 3.6 / radius / 25)
    points = [project_point(radius * np.sin(angle), 26 - radius * np.cos(angle)) for angle in angles]
    boxes = [np.round((x - 30, y - 50, x + 30, y)) for x, y in points]
    (car,), (crossing,) = track_boxes(boxes, ground_plane=GROUND_PLANE, count_line="0.5,0,0.5,1")
    assert (car.speed_kmh, crossing.speed_kmh) == pytest.approx((speed_kmh, speed_kmh), rel=0.05)


def test_jitter_gives_stationary_object_no_speed():
    (car,), _ = track_boxes(make_car_boxes([25.0] * 300), ground_plane=GROUND_PLANE)
    assert car.speed_kmh < 0.5


@pytest.mark.parametrize(
    "boxes",
    [
        make_car_boxes(np.arange(25, 29, 0.5)),
        make_car_boxes(np.arange(90, 98, 0.4)),
        [(100 + 4 * n, 500, 200 + 4 * n, 540) for n in range(50)],
    ],
    ids=["short", "distant", "clipped"],
)
def test_an_unmeasurable_track_has_no_speed(boxes):
    (car,), _ = track_boxes(boxes, ground_plane=GROUND_PLANE)
    assert car.speed_kmh is None


@pytest.mark.parametrize(("stride", "hidden"), [(1, ()), (4, ()), (1, range(35, 55))])
def test_a_crossing_has_the_first_frame_past_the_line(stride, hidden):
    centers = [*range(300, 600, 4), *range(600, 300, -4)]
    boxes = [None if n in hidden else (x - 30, 200, x + 30, 260) for n, x in enumerate(centers)]
    _, crossings = track_boxes(boxes, stride=stride, count_line="gate=482,0,482,540")
    assert [
        (crossing.timestamp.frame_index, crossing.line, crossing.direction, crossing.name, crossing.speed_kmh)
        for crossing in crossings
    ] == [
        (46, "gate", "right", "car", None),
        (105, "gate", "left", "car", None),
    ]
    assert [crossing.timestamp.time for crossing in crossings] == pytest.approx([46 / 25, 105 / 25])


def test_crossings_at_the_border_have_the_first_and_last_frames():
    boxes = [None, *[(max(x - 30, 0), 200, min(x + 30, 960), 260) for x in range(-10, 980, 20)], *[None] * 10]
    _, crossings = track_boxes(boxes, count_line=["entry=2,0,2,540", "exit=958,0,958,540"])
    assert [(crossing.line, crossing.timestamp.frame_index) for crossing in crossings] == [("entry", 1), ("exit", 50)]


def test_ground_plane_forms_are_equivalent():
    corners = CORNERS.round(1).tolist()
    expected = Options(ground_plane=GROUND_PLANE).ground_plane
    for value in (",".join(GROUND_PLANE), [corners, (8, 20)], [*map(str, np.ravel(corners)), "8", "20"], expected):
        assert Options(ground_plane=value).ground_plane == expected
    assert Options(ground_plane=json.loads(json.dumps(expected))).ground_plane == expected
    planes = Options(ground_plane=[*GROUND_PLANE, "@2=" + GROUND_PLANE[0], "4x10"]).ground_plane
    assert [(plane.camera_number, plane.points[8:]) for plane in planes] == [(None, (8, 20)), (2, (4, 10))]


@pytest.mark.parametrize(
    ("value", "expected_message"),
    [
        ("0,0,10,0,10,10,0,10", "four corners and a size"),
        ("0,0,10,0,0,10,10,10 4x4", "convex quadrilateral"),
        ("0,0,5,5,10,10,0,10 4x4", "convex quadrilateral"),
        ("0,0,10,0,10,10,0,10 0x4", "a number from 0.01"),
        ("0,0,10,0,10,10,0,10 4x4 0,0,10,0,10,10,0,10 5x5", "one plane for each camera"),
    ],
)
def test_an_invalid_ground_plane_is_rejected(value, expected_message):
    with pytest.raises(UsageError, match=f"--ground-plane: .*{expected_message}"):
        Options(ground_plane=value)
