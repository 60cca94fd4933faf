"""Tiles, and other views of a frame."""

import json

import cv2
import numpy as np
import pytest

from detect import Detector, run
from tests.helpers import RED, make_scene, read_records, write_image, write_video
from utils.engine import image_batch
from utils.ops.detection_filter import DetectionFilter
from utils.postprocess.detections import Detections
from utils.postprocess.tiles import merge_view_detections, plan_tiles
from utils.sources.reader import FrameReader


def test_tiles_find_each_small_object_once(run_detect_cli):
    squares = [(4 + 56 * column, 4 + 72 * row, RED) for row in range(7) for column in range(11)]
    write_image("a.png", make_scene(*squares, size=(512, 704)))
    assert "no detections" in run_detect_cli("--source", "a.png", "--nosave", "--name", "plain").stdout
    run_detect_cli("--source", "a.png", "--tile", 128, "--tile-overlap", 0.25, "--save-json")
    assert sorted(detection["box"] for detection in read_records()[0]["detections"]) == sorted(
        [x, y, x + 32, y + 32] for x, y, _ in squares
    )
    assert "--max-det 5 cut off" in run_detect_cli("--source", "a.png", "--tile", 128, "--max-det", 5).stdout


def test_too_many_tiles_fails_only_that_image(run_detect_cli):
    write_image("in/large.png", make_scene(size=(1000, 1000))), write_image("in/small.png", make_scene(size=(32, 40)))
    stderr = run_detect_cli(
        "--source", "in", "--tile", 32, "--tile-overlap", 0.9, "--save-json", expected_status=1
    ).stderr
    assert "large.png" in stderr and "104,976 tiles for 1000x1000 pixels, expected at most 20,000" in stderr
    assert ["error" in row for row in read_records()] == [True, False]


@pytest.mark.parametrize("source", ["a.png", "a.mp4"])
def test_a_run_stops_between_tiles_and_resume_completes_it(square_weights, monkeypatch, source):
    image = make_scene((20, 36, RED), size=(512, 704))
    write_image("a.png", image), write_video("a.mp4", [image] * 2)
    stack_views, batches = image_batch.preprocess_views, []

    def stop_at_third_batch(views, images):
        batches.append(views)
        if len(batches) == 3:
            readers[0].stop()  # as the handler of SIGTERM does
        return stack_views(views, images)

    readers, enter_reader = [], FrameReader.__enter__
    monkeypatch.setattr(FrameReader, "__enter__", lambda self: readers.append(self) or enter_reader(self))
    monkeypatch.setattr(image_batch, "preprocess_views", stop_at_third_batch)
    options = {
        "weights": square_weights,
        "source": source,
        "imgsz": 128,
        "tile": 64,
        "device": "cpu",
        "save_json": True,
    }
    summary = run(**options)
    assert not summary.complete and not summary.failed and summary.frames == 0
    assert len(batches) < len(plan_tiles((512, 704), 64, 0.2))
    assert run(**options, resume=True).complete
    assert [row["counts"] for row in read_records()] == [{"red": 1}] * (2 if source == "a.mp4" else 1)


@pytest.mark.slow
@pytest.mark.parametrize("tile", [290, 320, 500])
def test_object_in_image_corner_gives_one_box_at_any_tile_size(testdata, yolov5n, tile):
    image = cv2.resize(cv2.imread(str(testdata / "coco/images/000000000285.jpg")), (180, 200))
    mosaic = np.full((900, 1100, 3), 114, np.uint8)
    mosaic[20:220, 20:200] = image
    detections = Detector(yolov5n, tile=tile, device="cpu", agnostic_nms=True, conf_thres=0.4)(mosaic)
    assert len(detections) == 1 and np.abs(detections.xyxy[0] - [20, 35, 200, 220]).max() < 12


@pytest.mark.parametrize("tile", [100, 136, 200])
def test_boxes_in_padded_tiles_are_restored_exactly(square_weights, tile):
    margin = -tile % 32 // 2
    corner = 52 - margin  # on the model's grid once the tile is padded
    detections = Detector(square_weights, imgsz=32, tile=tile, device="cpu")(
        make_scene((corner, corner, RED), size=(tile, 5 * tile))
    )
    assert detections.xyxy.tolist() == [[corner, corner, corner + 32, corner + 32]]


def test_person_fragments_are_not_counted_as_people(testdata, yolov5n):
    image = cv2.resize(cv2.imread(str(testdata / "coco/images/000000000872.jpg")), None, fx=3, fy=3)
    assert Detector(yolov5n, tile=640, device="cpu")(image).counts()["person"] == 2


def merge_tables(tables, views):
    detections = [Detections(table[:, :4], table[:, 4], table[:, 5].astype(int), "abc") for table in tables]
    return merge_view_detections(detections, views, DetectionFilter(3, 0.25, 0.45))


@pytest.mark.parametrize(("tile_detects_adult", "expected"), [(False, 1), (True, 2)])
def test_contained_fragment_is_kept_if_its_tile_detected_both_objects(tile_detects_adult, expected):
    adult, adult_fragment, small = (
        [250, 50, 450, 300, 0.9, 0],
        [250, 50, 400, 300, 0.8, 0],
        [370, 150, 400, 250, 0.7, 0],
    )
    tables = [np.float32([adult]), np.float32([adult_fragment, small] if tile_detects_adult else [small])]
    assert len(merge_tables(tables, [(0, 0, 1000, 1000), (0, 0, 400, 400)])) == expected


def test_two_fragments_of_one_container_are_both_dropped():
    person, leg, other_leg = [100, 50, 300, 900, 0.9, 0], [100, 600, 210, 900, 0.6, 0], [220, 600, 300, 880, 0.5, 0]
    tables = [np.float32([person]), np.float32([leg, other_leg])]
    assert merge_tables(tables, [(0, 0, 1000, 1000), (0, 600, 400, 1000)]).xyxy.tolist() == [person[:4]]


def merge_ideal_detections(objects, full_view_detects):
    """Return the merged boxes of an ideal detector, which boxes the part of each object that lies in its tile."""
    views = [(0, 0, 1000, 1000), *plan_tiles((1000, 1000), 400, 0.2)]
    table = np.column_stack([objects, np.linspace(0.9, 0.5, len(objects)), np.zeros(len(objects))]).astype(np.float32)
    tables = [table.copy() if full_view_detects else table[:0]]
    for view in views[1:]:
        part = table.copy()
        part[:, :4] = part[:, :4].clip(view[:2] * 2, view[2:] * 2)
        tables.append(part[(part[:, 2:4] - part[:, :2]).min(1) > 0])
    return sorted(merge_tables(tables, views).xyxy.tolist())


@pytest.mark.parametrize("full_view_detects", [False, True])
@pytest.mark.parametrize(
    "objects",
    [
        [[350, 50, 450, 100]],  # a fragment in one tile and complete in the next
        [[100, 100, 900, 850]],  # complete in no tile
        [[250, 50, 450, 300], [380, 150, 420, 250]],  # a child in front of an adult
        [[200, top, 800, top + 60] for top in range(20, 900, 45)],  # long objects that overlap their neighbors
    ],
)
def test_objects_split_by_tiles_merge_into_one_complete_box(objects, full_view_detects):
    assert merge_ideal_detections(objects, full_view_detects) == sorted(objects)


@pytest.mark.slow
def test_tiles_raise_recall_on_mosaic(testdata, yolov5n):
    from benchmarks.tiles import compute_recall
    from benchmarks.workloads import create_labeled_mosaics

    images, labels = create_labeled_mosaics(4)
    ground_truth = [
        annotation for annotation in json.loads(labels.read_text())["annotations"] if annotation["image_id"] == 0
    ]

    def detect_coco(**options):
        directory = run(yolov5n, images / "0.jpg", save_coco=True, nosave=True, device="cpu", **options).folder
        return json.loads((directory / "coco.json").read_text())

    tiled = detect_coco(tile=640)
    assert compute_recall(tiled, ground_truth) > 1.5 * compute_recall(
        detect_coco(), ground_truth
    ) and tiled == detect_coco(tile=640, threads=1)


def test_anamorphic_video_is_inferred_at_display_aspect_ratio(testdata, yolov5n):
    detector = Detector(yolov5n, device="cpu", classes=["person"], max_frames=1)
    (result,) = detector.stream(testdata / "faults/anamorphic.mp4")
    assert len(result.detections) >= 10 and result.detections.xyxy[:, 2].max() <= result.image.shape[1]
