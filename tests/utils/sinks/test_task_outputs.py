"""Each task through the command, with trained weights."""

import csv
import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from pycocotools import mask as coco

from detect import Detector, run
from tests.helpers import read_output_files, read_records, write_image, write_video
from utils.core.errors import UsageError

MODELS = {"segment": "yolov8n-seg", "pose": "yolov8n-pose", "obb": "yolov8n-obb", "classify": "yolo11n-cls-pets"}
TABLES = {"save_txt": True, "save_json": True, "save_table": True, "save_csv": True}


@pytest.fixture
def task_inputs(testdata):
    """Return a function that writes in/a.png and an empty image for a task, and returns the options to run it."""

    def prepare(task):
        path = testdata / ("aerial/P0706.png" if task == "obb" else "coco/images/000000000872.jpg")
        image = cv2.imread(str(path))
        image = image[300:620, 100:420] if task == "obb" else cv2.resize(image, (310, 320))
        write_image("in/a.png", image), write_image("in/b.png", np.full_like(image, 114))
        return {"weights": testdata / f"trained/{MODELS[task]}.pt", "imgsz": 320, "device": "cpu"}, image

    return prepare


@pytest.mark.parametrize(("task", "key"), [("segment", "polygons"), ("pose", "keypoints"), ("obb", "corners")])
def test_every_output_contains_task_shapes(task_inputs, task, key):
    options, image = task_inputs(task)
    detections = Detector(**options)(image)
    directory = run(source="in", **options, **TABLES, save_coco=True, save_crop=True).folder
    square_detections, empty_detections = (record["detections"] for record in read_records())
    rows = list(csv.DictReader((directory / "detections.csv").read_text().splitlines()))
    results = json.loads((directory / "coco.json").read_text())
    lines = [np.array(line.split(), float) for line in (directory / "labels/a.txt").read_text().splitlines()]
    assert detections.task == task and len(detections) == len(lines) == len(results) >= 2 and empty_detections == []
    assert [json.loads(row["points"]) for row in rows] == [detection[key] for detection in square_detections]
    assert [line[0] for line in lines] == detections.class_id.tolist()
    if task == "segment":
        for mask, result, row in zip(detections.full_masks(), results, rows, strict=True):
            assert (coco.decode(result["segmentation"]) != mask).sum() <= 2 and int(row["area"]) == result["area"]
        crop = cv2.imread(str(directory / square_detections[0]["crop"]))
        assert crop[:3].max() < 20 and (crop.max(2) > 8).sum() == pytest.approx(square_detections[0]["area"], rel=0.25)
    elif task == "pose":
        assert np.allclose([result["keypoints"] for result in results], detections.keypoints.reshape(-1, 51), atol=0.02)
        assert np.allclose([detection[key] for detection in square_detections], detections.keypoints, atol=0.02)
    else:
        assert np.allclose(
            [result["segmentation"][0] for result in results], detections.corners.reshape(-1, 8), atol=0.02
        )
        assert np.allclose([detection["xywhr"] for detection in square_detections], detections.xywhr, atol=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("task", ["segment", "pose", "obb"])
def test_shapes_stay_with_their_objects_through_tiles_regions_and_tracking(task_inputs, task):
    options, image = task_inputs(task)
    clip = write_video("clip.mp4", [np.hstack([image[:, :304]] * 2)] * 4, crf="0")
    detector = Detector(**options, tile=320, roi=["0.5,0,1,1"], track=True, skip_still=True, max_det=5)
    *_, last = detector.stream(clip)
    detections = last.detections
    assert (
        last.reused and 1 <= len(detections) <= 5 and detections.track_id.max() >= 0 and detections.size == (320, 608)
    )
    points = (
        [mask.polygon() for mask in detections.masks]
        if task == "segment"
        else detections.keypoints
        if task == "pose"
        else detections.corners
    )
    centers = np.array([keypoints[:, :2].mean(0) for keypoints in points])
    assert (
        (detections.xyxy[:, :2] < centers).all()
        and (centers < detections.xyxy[:, 2:]).all()
        and centers[:, 0].min() > 290
    )


def test_classifier_counts_each_image_once(task_inputs, caplog):
    caplog.set_level("INFO", "lookonce")
    options, _ = task_inputs("classify")
    summary = run(source="in", **options, **TABLES, iou_thres=0.45)
    best, second = read_records()[0]["detections"]
    assert sum(summary.counts.values()) == 2 and read_records()[0]["counts"] == {best["name"]: 1}
    assert f"{best['name']} {best['confidence']:.2f}, {second['name']} " in caplog.text
    assert (summary.folder / "labels/a.txt").read_text().startswith(f"{best['confidence']:.2f} {best['name']}\n")


@pytest.mark.parametrize(
    ("task", "option", "words"),
    [
        ("classify", {"tile": 64}, "--tile cannot be used: a classifier"),
        ("classify", {"iou_thres": 0}, "--iou-thres cannot be used"),
        ("classify", {"save_dataset": ["yolo", "coco"]}, "--save-dataset coco cannot be used"),
        ("segment", {"save_format": 1}, "--save-format .* add --task detect"),
        ("obb", {"nms_method": "merge"}, "--nms-method merge cannot be used"),
    ],
)
def test_option_unsupported_by_task_is_rejected(task_inputs, task, option, words):
    with pytest.raises(UsageError, match=words):
        run(source="in", **task_inputs(task)[0], **option)
    assert not Path("runs").exists()


@pytest.mark.slow
def test_segment_run_resumes_but_rejects_legacy_detect_journal(task_inputs):
    options = {"source": "in", **task_inputs("segment")[0], **TABLES, "nosave": True}
    complete = read_output_files(run(**options, name="whole").folder)
    run(**options, max_frames=1)
    with pytest.raises(UsageError, match="results are for --task segment"):
        run(**options, resume=True, task="detect")
    resumed = read_output_files(run(**options, resume=True).folder)
    assert all(resumed[name] == complete[name] for name in ("labels/a.txt", "detections.jsonl", "detections.csv"))

    shutil.rmtree("runs")
    journal = run(**options, task="detect", max_frames=1).folder / ".journal.jsonl"
    header, *entry_lines = journal.read_text().splitlines(keepends=True)
    legacy_header = json.loads(header)
    del legacy_header["settings"]["task"]
    journal.write_text(json.dumps(legacy_header, separators=(",", ":")) + "\n" + "".join(entry_lines))
    with pytest.raises(UsageError, match="results are for --task detect"):
        run(**options, resume=True)
    assert run(**options, resume=True, task="detect").frames == 2
