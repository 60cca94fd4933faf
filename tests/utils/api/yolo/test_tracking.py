"""The trackers of `YOLO.track`, and their configuration files."""

from pathlib import Path

import cv2
import numpy as np
import pytest

from lookonce import UsageError
from tests.helpers import ONE_SQUARE, TWO_SQUARES, make_scene
from utils.api.yolo.tracker_config import DEFAULT_TRACKER, TrackerConfig, load_tracker_config
from utils.api.yolo.tracking import SequenceTracker
from utils.ops.rotated import corners_to_xyxy, xywhr_to_corners
from utils.postprocess.detections import Detections

BLANK_IMAGE = np.zeros((200, 400, 3), np.uint8)


def track_frames(tracker_name, frames, images=None):
    """Each frame is a list of (left, confidence), for boxes of 20 x 40 pixels."""
    tracker, results = SequenceTracker(load_tracker_config(tracker_name), is_oriented=False), []
    for rows, image in zip(frames, images or [BLANK_IMAGE] * len(frames), strict=True):
        left, scores = np.reshape(rows, (-1, 2)).T
        boxes = left[:, None] * [1, 0, 1, 0] + [0, 50, 20, 90]
        results.append(tracker.track_detections(Detections(boxes, scores, np.zeros(len(rows), int), ["a"]), image))
    return results


def list_ids(results):
    return [[] if result.track_id is None else result.track_id.tolist() for result in results]


@pytest.mark.parametrize("tracker", ["bytetrack.yaml", "botsort.yaml"])
@pytest.mark.parametrize(
    ("frames", "expected"),
    [
        # After the first frame, a track is confirmed at its second detection. An unconfirmed one uses no id.
        ([[(10, 0.3)], [(200, 0.9), (100, 0.9)], [(100, 0.9)]], [[1], [], [2]]),
        # A low confidence continues an active track, but neither starts one nor resumes a lost one.
        ([[(10, 0.9), (100, 0.2)], [(10, 0.2)], [], [(10, 0.2)], [(10, 0.3)]], [[1], [1], [], [], [1]]),
        ([[(10, 0.9)], *[[]] * 30, [(10, 0.9)]], [[1], *[[]] * 30, [1]]),
        ([[(10, 0.9)], *[[]] * 31, [(10, 0.9)], [(10, 0.9)]], [[1], *[[]] * 32, [2]]),
    ],
)
def test_track_lifecycle(tracker, frames, expected):
    assert list_ids(track_frames(tracker, frames)) == expected


@pytest.mark.parametrize(("tracker", "prior_variance"), [("bytetrack.yaml", 26.25), ("botsort.yaml", 6.5625)])
def test_boxes_are_filtered(tracker, prior_variance):
    """The noise is proportional to ByteTrack's height and to BoT-SORT's width, so the gain is the same."""
    gain = prior_variance / (prior_variance + (4 if tracker == "bytetrack.yaml" else 1))
    result = track_frames(tracker, [[(10, 0.9)], [(14, 0.9)]])[1]
    assert result.xyxy[0] == pytest.approx([10 + 4 * gain, 50, 30 + 4 * gain, 90], abs=1e-4)


def test_filtered_boxes_stay_inside_the_image():
    results = track_frames("bytetrack.yaml", [[(left, 0.9)] for left in (*range(60, -1, -6), 0, 0)])
    assert min(result.xyxy[0, 0] for result in results) == 0


@pytest.mark.parametrize(("tracker", "expected"), [("bytetrack.yaml", []), ("botsort.yaml", [1])])
def test_botsort_compensates_for_camera_motion(tracker, expected):
    texture = cv2.resize(np.random.default_rng(0).integers(0, 256, (10, 22, 3), np.uint8), (440, 200))
    images = [texture[:, 24:424], texture[:, :400], BLANK_IMAGE[:1, :1]]
    assert list_ids(track_frames(tracker, [[(100, 0.9)], [(124, 0.9)], []], images)) == [[1], expected, []]


def test_default_tracker_confirms_confident_objects_sooner():
    results = track_frames(DEFAULT_TRACKER, [[(10, 0.95), (100, 0.8), (200, 0.4)]] * 4)
    assert list_ids(results) == [[1], [1], [1, 2], [1, 2]]


def test_oriented_track_survives_swapped_sides():
    tracker = SequenceTracker(TrackerConfig(), is_oriented=True)
    for box in ([50, 50, 31, 30, 0.3], [50, 50, 30, 31, 0.3]):
        corners = xywhr_to_corners(np.array([box]))
        detections = Detections(corners_to_xyxy(corners), np.ones(1), np.zeros(1, int), ["a"], corners=corners)
        result = tracker.track_detections(detections, BLANK_IMAGE)
        assert result.track_id.tolist() == [1] and result.xyxy == pytest.approx(detections.xyxy, abs=1)


def test_images_without_persist_are_independent(model):
    assert [(len(results), results.boxes.id) for results in model.track([TWO_SQUARES] * 2)] == [(2, None)] * 2


def test_tracker_file_is_applied_and_read_again(model):
    def get_id_after_gap():
        frames = [ONE_SQUARE, make_scene(), make_scene(), ONE_SQUARE, ONE_SQUARE]
        return model.track(frames, persist=True, tracker=Path("custom.yaml"))[-1].boxes.id.tolist()

    text = "\ufefftracker_type: botsort\r\nwith_reid: False # off\r\nmodel: auto\r\ngmc_method: None\r\n"
    Path("custom.yaml").write_bytes(text.encode())
    assert get_id_after_gap() == [1]
    Path("custom.yaml").write_bytes(f"{text}track_buffer: 1".encode())
    assert get_id_after_gap() == [2]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("tracker_type: botsort\nwith_reid: True", "with_reid must be False, got 'True'"),
        ("tracker_type: botsort\ngmc_method: orb", "gmc_method must be sparseOptFlow or none, got 'orb'"),
        ("inertia: 0.2\ntracker_type: ocsort", "tracker_type must be bytetrack or botsort, got 'ocsort'"),
        ("", "tracker_type must be bytetrack or botsort, got None"),
        ("tracker_type: bytetrack\nmatch_thresh: 80", "match_thresh must be a number from 0 to 1, got '80'"),
        ("tracker_type: bytetrack\ntrack_buffer: [1]", "track_buffer must be a number"),
        ("tracker_type: bytetrack\ntrack_bufer: 1", "the parameter 'track_bufer' is not supported"),
    ],
)
def test_unsupported_tracker_file_raises(model, text, message):
    Path("custom.yaml").write_text(text)
    with pytest.raises(UsageError, match=f"custom.yaml: {message}"):
        model.track(ONE_SQUARE, tracker="custom.yaml")


def test_unknown_tracker_raises_before_the_first_result(model):
    with pytest.raises(UsageError, match="tracker must be an existing YAML file or one of .* got 'ocsort.yaml'"):
        model.track(ONE_SQUARE, stream=True, tracker="ocsort.yaml")
