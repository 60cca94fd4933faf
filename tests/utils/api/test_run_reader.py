"""`read_run`."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from detect import Detections, Detector, Result, UsageError, read_run, run
from tests import checkpoints
from tests.detr_reference import ReferenceDetr, build_panoptic_state_dict
from tests.helpers import RED, ROOT, TWO_SQUARES, make_scene, read_records, write_image, write_video
from utils.postprocess.masks import Mask
from utils.postprocess.rasterization import rasterize_polygons
from utils.sinks.label_formats import trace_polygons


@pytest.mark.parametrize("table_option", ["save_json", "save_table"])
@pytest.mark.parametrize("task", ["detect", "segment", "pose", "obb", "classify"])
def test_results_equal_the_detectors(task, table_option):
    model = checkpoints.build_square_detector() if task == "detect" else checkpoints.build_task_model(task)
    weights = checkpoints.save_checkpoint({"model": model}, "model.pt")
    write_image("in/a.png", TWO_SQUARES), write_image("in/b.png", make_scene())
    Path("in/c.png").write_text("corrupt")
    write_video("in/v.mp4", [TWO_SQUARES] * 2)
    Path("names.yaml").write_text("names: ['=red', green, 'a;-blue']")
    options = {"weights": weights, "imgsz": 128, "device": "cpu", "data": "names.yaml"}
    options |= {} if task == "classify" else {"roi": {"left": [0, 0, 0.5, 1], "all": [0, 0, 1, 1]}}
    run(source="in", nosave=True, **options, **{table_option: True})
    results = list(read_run("runs/detect/exp"))
    for actual, expected in zip(results, Detector(**options).stream("in"), strict=True):
        assert isinstance(actual, Result) and isinstance(actual.detections, Detections)
        for name in ("source", "frame", "error", "image_size"):
            assert getattr(actual, name) == getattr(expected, name)
        if expected.error:
            continue
        assert actual.detections.task == task and actual.detections.name == expected.detections.name
        for name in ("xyxy", "confidence", "class_id", "keypoints", "corners"):
            if len(expected.detections) and (column := getattr(expected.detections, name)) is not None:
                np.testing.assert_allclose(getattr(actual.detections, name), column, atol=0.006)
        np.testing.assert_equal(actual.detections.regions, expected.detections.regions)
        if task == "segment":
            assert np.array_equal(actual.detections.full_masks(), expected.detections.full_masks())
    assert len(results) == 5 and (results[0].plot() != TWO_SQUARES).any()


@pytest.mark.slow
def test_panoptic_segmentation():
    torch.save({"model": build_panoptic_state_dict(ReferenceDetr(250).set_constant_output(1, logit=12))}, "detr.pth")
    write_image("in/a.png", TWO_SQUARES), write_image("in/b.png", make_scene(size=(70, 100)))
    options = {"weights": "detr.pth", "imgsz": 64, "device": "cpu", "backend": "torch"}
    run(source="in", save_json=True, nosave=True, **options)
    run(config="runs/detect/exp", device="cpu", backend="torch")
    for actual, expected in zip(read_run("runs/detect/exp2"), Detector(**options).stream("in"), strict=True):
        assert np.array_equal(actual.segmentation.ids, expected.segmentation.ids) and actual.segmentation.ids.any()
        assert actual.segmentation.segments == expected.segmentation.segments


def test_tracks_and_crossings(run_in_process):
    write_video("v.mp4", [make_scene((4 + 4 * index, 20, RED)) for index in range(22)])
    run_in_process(source="v.mp4", count_line=["64,0,64,128"], save_json=True, nosave=True)
    results = list(read_run("runs/detect/exp"))
    assert {track_id for result in results for track_id in result.detections.track_id.tolist()} == {0}
    assert results[-1].crossings == read_records()[-1]["crossings"] and results[3].time == pytest.approx(0.1)


@pytest.mark.parametrize(("name", "expected_frames"), [("1", [None, 0, 1]), ("1-table", [None, 1])])
def test_earlier_releases(name, expected_frames):
    results = list(read_run(ROOT / "tests/formats" / name))
    assert [result.frame for result in results] == expected_frames
    assert results[0].detections.xyxy.tolist() == [[20, 36, 52, 68], [84, 76, 116, 108]]
    assert results[0].detections.name == ["red", "blue"]


def test_rotated_tables_are_read_lazily_in_time_order():
    shutil.copytree(ROOT / "tests/formats/1", "run")
    lines = Path("run/detections.jsonl").read_text().splitlines(keepends=True)
    Path("run/detections_20271031T025000.000+0200.jsonl").write_text(lines[1])
    Path("run/detections_20271031T021000.000+0100.jsonl").write_text(lines[2])
    Path("run/detections.jsonl").write_text("corrupt\n")
    results = read_run("run")
    assert [next(results).frame, next(results).frame] == [0, 1]
    with pytest.raises(UsageError, match=r"detections\.jsonl: line 1"):
        next(results)


def test_missing_table_is_reported_before_iteration(run_in_process):
    run_in_process(source=write_image("a.png"), nosave=True)
    with pytest.raises(UsageError, match="--save-json or --save-table"):
        read_run("runs/detect/exp")
    with pytest.raises(UsageError, match=r"run\.json: No such file"):
        read_run("runs")


@pytest.mark.parametrize("seed", range(30))
def test_masks_survive_a_round_trip(seed):
    generator = np.random.default_rng(seed)
    mask = Mask(3, 5, generator.random((14, 17)) < generator.uniform(0.1, 0.9))
    polygons = [polygon.ravel().tolist() for polygon in trace_polygons(mask)]
    assert np.array_equal(rasterize_polygons(polygons, mask.area, (19, 20)).full((19, 20)), mask.full((19, 20)))


def test_polygons_through_boundary_pixels():
    """Releases up to 0.4.0 stored `Mask.polygons`."""
    mask = Mask(3, 5, np.tri(12, dtype=bool))
    actual = rasterize_polygons([polygon.ravel().tolist() for polygon in mask.polygons], mask.area, (17, 15))
    assert np.array_equal(actual.full((17, 15)), mask.full((17, 15)))
