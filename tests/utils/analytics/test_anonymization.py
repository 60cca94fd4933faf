"""The square detector finds red, green and blue squares. A gray checkerboard simulates a missed object."""

import json
import time
from pathlib import Path

import av
import cv2
import numpy as np
import pytest

import detect as command
from tests.helpers import (
    ONE_SQUARE,
    RED,
    TWO_SQUARES,
    make_scene,
    read_output_files,
    read_records,
    read_video,
    write_image,
    write_video,
)
from tests.utils.sinks.test_metadata import encode_test_image, parse_metadata, write_tagged_video
from utils.analytics.anonymization import BlurTargets, blur_box, blur_objects
from utils.core.errors import UsageError
from utils.engine import anonymizer
from utils.engine.result import Result
from utils.postprocess.detections import Detections
from utils.postprocess.masks import Mask
from utils.sources.frame import Frame, ImageMetadata, InputItem

RUN_DIRECTORY = Path("runs/detect/exp")
CHECKERBOARD = (np.indices((32, 32)) // 4).sum(0)[..., None] % 2 * np.uint8(120) + 50


@pytest.fixture
def run(square_weights):
    return lambda source, imgsz=128, **extra_options: command.run(
        weights=square_weights, source=source, imgsz=imgsz, device="cpu", **extra_options
    )


def compute_max_gradient(image, left, top):
    """Return the largest difference between neighboring pixels in and around a square."""
    part = image[max(top - 2, 0) : top + 34, max(left - 2, 0) : left + 34].astype(int)
    return max(np.abs(np.diff(part, axis=axis)).max() for axis in (0, 1))


def is_blurred(image, left, top):
    return compute_max_gradient(image, left, top) < 60


def make_missed_scene(left, top, size=(128, 128)):
    image = make_scene(size=size)
    image[top : top + 32, left : left + 32] = CHECKERBOARD
    return image


def make_detections(*boxes, confidence=0.9, **columns):
    count = len(boxes)
    xyxy = np.array(boxes, np.float32).reshape(-1, 4)
    return Detections(xyxy, np.full(count, confidence), np.zeros(count, int), ["thing"], **columns)


def make_noise(height=200, width=300, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def test_only_named_class_is_blurred_and_nothing_is_drawn(run):
    run(write_image("a.png", TWO_SQUARES), blur="red")
    saved = cv2.imread(str(RUN_DIRECTORY / "a.png"))
    assert is_blurred(saved, 20, 36) and not is_blurred(TWO_SQUARES, 20, 36)
    saved[24:80, 8:64] = TWO_SQUARES[24:80, 8:64]  # with the boxes that are a cell off, and the margin
    assert np.array_equal(saved, TWO_SQUARES)


def test_boxes_are_drawn_when_requested(run_detect_cli):
    write_image("a.png", TWO_SQUARES)
    run_detect_cli("--source", "a.png", "--blur", "--line-thickness", 0)
    saved = cv2.imread(str(RUN_DIRECTORY / "a.png"))
    assert not is_blurred(saved, 20, 36) and not (saved[44:60, 28:44] == RED).all(2).any()


@pytest.mark.parametrize(
    "filter_options", [{"classes": "blue"}, {"roi": "70,60,128,128"}, {"max_det": 0}, {"conf_thres": 1}, {"tile": 96}]
)
def test_objects_below_confidence_threshold_are_blurred(run, filter_options):
    run(write_image("a.png", TWO_SQUARES), blur="red", **filter_options)
    assert is_blurred(cv2.imread(str(RUN_DIRECTORY / "a.png")), 20, 36)


@pytest.mark.parametrize("options", [{}, {"tile": 4096}, {"batch_size": 4}])
def test_tiles_blur_small_object_in_large_image_without_reporting_it(run, options):
    image = cv2.resize(make_scene((320, 352, RED), size=(704, 1280)), None, fx=2, fy=2, interpolation=cv2.INTER_NEAREST)
    run(write_image("a.png", image), blur="red", save_json=True, **options)
    assert is_blurred(cv2.imread(str(RUN_DIRECTORY / "a.png")), 640, 704) and not is_blurred(image, 640, 704)
    assert read_records()[0]["detections"] == []


def test_replay_blurs_large_image_only_with_saved_tiles(run):
    source = write_image("a.png", make_scene((20, 36, RED), size=(320, 320)))
    for name, blur in [("tiled", True), ("plain", False)]:
        run(source, name=name, blur=blur, save_candidates=True)
    assert not command.run(replay="runs/detect/tiled", blur=True).failed
    assert is_blurred(cv2.imread(str(RUN_DIRECTORY / "a.png")), 20, 36)
    assert not command.run(replay="runs/detect/tiled", name="unblurred").failed
    summary = command.run(replay="runs/detect/plain", blur=True, name="refused")
    assert "--blur needs tiles" in "".join(summary.failed.values()) and not list(summary.folder.glob("*.png"))


@pytest.mark.slow
def test_crowd_in_12_megapixel_image_is_blurred_by_default(testdata):
    source = testdata / "faults/crowd_12mp.jpg"
    detector = command.Detector(testdata / "trained/yolov5s.pt", device="cpu")
    (result,) = detector.stream(source, blur="person")
    changed = (result.image != cv2.imread(str(source))).any(2)
    people = [box for box in json.loads(source.with_suffix(".json").read_text()) if box[3] - box[1] >= 100]
    assert len(people) == 135
    assert sum(changed[y1:y2, x1:x2].mean() < 0.5 for x1, y1, x2, y2 in people) <= 2
    assert np.array_equal(result.detections.xyxy, detector(source).xyxy)


def test_blur_without_names_follows_class_filter(run):
    run(write_image("a.png", TWO_SQUARES), blur=True, classes="blue")
    saved = cv2.imread(str(RUN_DIRECTORY / "a.png"))
    assert is_blurred(saved, 84, 76) and not is_blurred(saved, 20, 36)


@pytest.mark.parametrize("source", ["a.png", "a.mp4"])
def test_crops_are_blurred(run, source):
    write_image("a.png", TWO_SQUARES), write_video("a.mp4", [TWO_SQUARES] * 3)
    run(source, blur="red", save_crop=True, nosave=True)
    assert is_blurred(cv2.imread(str(RUN_DIRECTORY / "crops/red/a.jpg")), 5, 5)
    assert not is_blurred(cv2.imread(str(RUN_DIRECTORY / "crops/blue/a.jpg")), 5, 5)


@pytest.mark.parametrize(
    "options", [{}, {"vid_stride": 3}, {"skip_still": True}, {"max_frames": 30}, {"batch_size": 4}]
)
def test_missed_frames_are_blurred_and_results_are_unchanged(run, options):
    size, lefts = (64, 448), [4 + 8 * index for index in range(48)]
    detected_indices = [*range(8, 20), *range(32, 40)]
    frames = [
        make_scene((x, 20, RED), size=size) if index in detected_indices else make_missed_scene(x, 20, size)
        for index, x in enumerate(lefts)
    ]
    options = options | {"save_json": True, "save_txt": True, "track": True}
    command_line = dict(source=write_video("v.mp4", frames, qp="0"), imgsz=448, **options)
    run(name="plain", **command_line), run(blur=True, **command_line)
    rows, saved = read_records(), read_video(RUN_DIRECTORY / "v.mp4")[0]
    assert rows == read_records("runs/detect/plain") and 0 < sum(bool(record["detections"]) for record in rows) < len(
        rows
    )
    assert read_output_files(RUN_DIRECTORY / "labels") == read_output_files("runs/detect/plain/labels")
    assert [
        row["frame"] for row, x in zip(rows, saved, strict=True) if not is_blurred(x, lefts[row["frame"]], 20)
    ] == []


def test_thumbnails_snapshots_and_event_clips_are_blurred(run):
    write_image("in/a.png", TWO_SQUARES), write_video("in/v.mp4", [TWO_SQUARES] * 30)
    run("in", blur="red", save_report=True, save_events=True, nosave=True)
    (clip,), (snapshot,) = RUN_DIRECTORY.glob("events/*.mp4"), RUN_DIRECTORY.glob("events/*.jpg")
    image_paths = [
        snapshot,
        next(RUN_DIRECTORY.glob("thumbnails/a.*.jpg")),
        next(RUN_DIRECTORY.glob("thumbnails/v_1.*.jpg")),
    ]
    for image in [*read_video(clip)[0], *(cv2.imread(str(path)) for path in image_paths)]:
        assert is_blurred(image, 20, 36) and not is_blurred(image, 84, 76)


def test_blur_is_limited_to_lookahead_and_lookbehind_windows(run):
    run(
        write_video(
            "v.mp4", [make_missed_scene(20, 36)] * 20 + [ONE_SQUARE] + [make_missed_scene(20, 36)] * 35, qp="0"
        ),
        blur=True,
    )
    blurred_indices = [
        index for index, image in enumerate(read_video(RUN_DIRECTORY / "v.mp4")[0]) if is_blurred(image, 20, 36)
    ]
    assert (
        blurred_indices == list(range(blurred_indices[0], blurred_indices[-1] + 1))
        and 3 <= blurred_indices[0] <= 5
        and 49 <= blurred_indices[-1] <= 51
    )


def test_corrupt_image_is_blurred_entirely(run):
    data = write_image("a.jpg", make_noise(128, 128)).read_bytes()
    Path("a.jpg").write_bytes(data[: len(data) // 2])
    run("a.jpg", blur="blue")
    assert is_blurred(cv2.imread(str(RUN_DIRECTORY / "a.jpg")), 60, 4)


def test_metadata_and_audio_are_stripped(run):
    Path("in").mkdir()
    Path("in/a.jpg").write_bytes(encode_test_image())
    write_tagged_video("in/v.mp4", [ONE_SQUARE] * 3)
    run("in", blur=True)
    assert parse_metadata((RUN_DIRECTORY / "a.jpg").read_bytes()) == ImageMetadata()
    with av.open(str(RUN_DIRECTORY / "v.mp4")) as saved:
        assert not saved.streams.audio and not {"creation_time", "location"} & set(saved.metadata)


def test_detector_stream_yields_blurred_images(square_weights):
    detector = command.Detector(square_weights, imgsz=128, device="cpu", blur=True)
    results = list(detector.stream([write_image("a.png"), write_video("v.mp4", [ONE_SQUARE] * 4)]))
    assert [is_blurred(result.image, 20, 36) for result in results] == [True] * 5


@pytest.mark.parametrize(
    "options", [{"visualize": True}, {"save_sorted": True}, {"save_dataset": "yolo"}, {"blur": "purple"}]
)
def test_rejected_options_create_no_directory(run, options):
    with pytest.raises(UsageError, match="--blur"):
        run(write_image("a.png"), **{"blur": True} | options)
    assert not Path("runs").exists()


@pytest.mark.parametrize("previous_options", [{}, {"blur": "blue"}, {"nosave": True, "save_crop": True}, None])
def test_directory_with_unblurred_images_is_rejected_and_unchanged(run, previous_options):
    write_image("a.png")
    write_image(RUN_DIRECTORY / "other.jpg") if previous_options is None else run("a.png", **previous_options)
    before = read_output_files()
    with pytest.raises(UsageError, match="without this --blur"):
        run("a.png", blur="red", exist_ok=True)
    assert read_output_files() == before


def test_directory_without_unblurred_images_is_reused(run):
    run(write_image("a.png"), nosave=True, save_txt=True)
    for options in ({"blur": True}, {"blur": "red"}, {"blur": "red", "resume": True}):
        run("a.png", exist_ok=True, **options)
    assert is_blurred(cv2.imread(str(RUN_DIRECTORY / "a.png")), 20, 36)


@pytest.mark.parametrize("side", [1, 3, 10, 150])
def test_patch_depends_only_on_object_mean_color(side):
    image, box = make_noise(), np.s_[20 : 20 + side, 30 : 30 + side]
    other = image.copy()
    other[box] = np.random.default_rng(1).permutation(image[box].reshape(-1, 3)).reshape(side, side, 3)
    for target in (image, other):
        blur_box(target, (30, 20, 30 + side, 20 + side))
    assert np.array_equal(image, other) and not np.array_equal(image[box], make_noise()[box])


def test_masks_and_oriented_boxes_are_blurred_with_margin():
    rng, original = np.random.default_rng(0), make_noise()
    for _ in range(40):
        corners = cv2.boxPoints((rng.uniform(0, 200, 2), rng.uniform(2, 150, 2), rng.uniform(0, 90)))
        inside = cv2.fillConvexPoly(np.zeros((200, 300), np.uint8), corners.round().astype(np.int32), 1)
        x, y, width, height = cv2.boundingRect(inside)
        mask = Mask(x, y, inside[y : y + height, x : x + width] > 0)
        box = [*corners.min(0), *corners.max(0)]
        for shape in ({"corners": corners[None]}, {"masks": np.array([mask])}):
            image = original.copy()
            blur_objects(image, make_detections(box, **shape))
            changed = (image != original).any(2)
            assert changed[cv2.dilate(inside, np.ones((3, 3))) > 0].mean() > 0.999
            assert not changed[cv2.distanceTransform(1 - inside, cv2.DIST_L2, 3) > 50].any()


class Camera:
    """Feeds frames directly to an `Anonymizer`."""

    def __init__(self, weights):
        engine = command.Detector(weights, device="cpu")._engine
        self.anonymizer = anonymizer.Anonymizer(BlurTargets(engine.options, engine.model.config, engine.names, 0.25))
        self.input = InputItem("camera", "stream")

    def add_frame(self, seconds, objects, age=0):
        frame = Frame(self.input, None, is_last=False, time=seconds, arrival_time=time.monotonic() - age)
        return list(self.anonymizer.add_frame(Result(frame, objects[:0], make_noise(), blur_detections=objects)))


def is_box_blurred(result, box):
    part = np.s_[box[1] : box[3], box[0] : box[2]]
    return (result.image[part] != make_noise()[part]).any(2).mean() > 0.99


def test_object_faster_than_its_size_is_blurred_through_missed_frames(square_weights):
    camera, boxes = Camera(square_weights), [(20 * index, 50, 20 * index + 10, 60) for index in range(14)]
    results = [
        frame
        for index, box in enumerate(boxes)
        for frame in camera.add_frame(index / 30, make_detections(*[box] * (index in (4, 5, 6))))
    ]
    results += camera.anonymizer.flush_stalled(run_ended=True)
    assert all(is_box_blurred(*pair) for pair in zip(results, boxes, strict=True))


def blur_frames(weights, frames):
    camera = Camera(weights)
    results = [frame for index, detections in enumerate(frames) for frame in camera.add_frame(index / 30, detections)]
    return results + list(camera.anonymizer.flush_stalled(run_ended=True))


def test_low_confidence_object_is_blurred_only_between_detections(square_weights):
    box = (200, 100, 240, 140)
    results = blur_frames(
        square_weights, [make_detections(*[box] * (index in (5, 12)), confidence=0.15) for index in range(20)]
    )
    assert [index for index, result in enumerate(results) if is_box_blurred(result, box)] == list(range(5, 13))


@pytest.mark.parametrize("seed", range(5))
def test_a_patch_follows_a_missed_object_and_keeps_its_size(square_weights, seed):
    rng = np.random.default_rng(seed)
    step, gap_start, gap_length = rng.integers(-3, 4), rng.integers(12, 20), rng.integers(1, 25)
    boxes = [np.array([140, 60, 170, 140]) + [step * (index - 30), 0] * 2 for index in range(60)]
    is_detected = [5 <= index < 50 and not 0 <= index - gap_start < gap_length for index in range(60)]
    frames = [
        make_detections(*[box + rng.uniform(-1, 1, 4)] * detection_count)
        for box, detection_count in zip(boxes, is_detected, strict=True)
    ]
    for result, box in zip(blur_frames(square_weights, frames), boxes, strict=True):
        assert is_box_blurred(result, box)
        # the box with its margin and jitter
        assert (result.image != make_noise()).any(2).sum() <= (30 + 14) * (80 + 14)


def test_briefly_shrinking_box_keeps_full_object_blurred(square_weights):
    full_box, legs_box = (100, 20, 150, 180), (100, 110, 150, 180)
    results = blur_frames(
        square_weights, [make_detections(legs_box if 10 <= index < 18 else full_box) for index in range(30)]
    )
    assert all(is_box_blurred(result, full_box) for result in results)


def test_a_duplicate_box_leaves_no_patch_behind_a_moving_object(square_weights):
    boxes = [(20 + 6 * index, 20, 80 + 6 * index, 180) for index in range(30)]
    frames = [make_detections(box, *[(40, 20, 110, 100)] * (index == 4)) for index, box in enumerate(boxes)]
    assert np.array_equal(blur_frames(square_weights, frames)[20].image[:, :120], make_noise()[:, :120])


@pytest.mark.slow
def test_street_video_blurs_every_head_and_little_background(testdata):
    source = testdata / "tracking/TUD-Campus.mp4"
    labels = np.loadtxt(source.with_suffix(".txt"), delimiter=",")[:, :6]
    detector = command.Detector(testdata / "trained/yolov8n.pt", device="cpu", classes="person", conf_thres=0.1)
    originals = [(result.image, result.detections.xyxy) for result in detector.stream(source)]
    for index, result in enumerate(detector.stream(source, blur=True, conf_thres=0.25)):
        changed = (result.image != originals[index][0]).any(2)
        for left, top, width, height in labels[labels[:, 0] == index + 1, 2:].astype(int):
            head = changed[max(top, 0) : top + height // 6, max(left + width // 4, 0) : max(left + 3 * width // 4, 0)]
            assert not head.size or head.mean() > 0.9
        for _, boxes in originals[max(index - 5, 0) : index + 6 : 5]:  # within 0.2 s
            for x1, y1, x2, y2 in (boxes + [-30, -30, 30, 30]).clip(0).astype(int):
                changed[y1:y2, x1:x2] = False
        assert changed.mean() < 0.02


def test_delay_is_bounded_by_bytes_and_stall_timeout(square_weights, monkeypatch):
    camera = Camera(square_weights)
    monkeypatch.setattr(anonymizer, "MAX_PENDING_BYTES", 3 * make_noise().nbytes)
    assert [len(camera.add_frame(index / 1000, make_detections(), age=-60)) for index in range(6)] == [0, 0, 0, 0, 1, 1]
    assert not list(camera.anonymizer.flush_stalled(run_ended=False))
    camera.add_frame(0.007, make_detections(), age=60)
    assert len(list(camera.anonymizer.flush_stalled(run_ended=False))) == 4
