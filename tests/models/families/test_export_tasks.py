"""Exports with masks, keypoints, angles or class scores, and exports of other implementations."""

import numpy as np
import pytest
import torch
import torchvision

from detect import Detector
from models.api import ModelError, RuntimeConfig, load_model
from models.families.exported import readers
from tests.helpers import TWO_SQUARES
from tests.models.families.test_exports import (
    BOXES,
    ULTRALYTICS,
    YOLOV5,
    FunctionModule,
    SquareDetector,
    assert_finds_squares,
    export_onnx,
    export_openvino,
    export_torchscript,
)

WRITERS = pytest.mark.parametrize("write", [export_onnx, export_openvino, export_torchscript])


def compute_task_columns(rows, task):
    """From (batch, n, 8) rows: mask coefficients for each square's color, its center as a keypoint, or an angle."""
    centers, scores = rows[..., :2], rows[..., 5:]
    if task == "pose":
        return torch.cat([centers, rows[..., 4:5], centers + 8, rows[..., 4:5] / 4], 2)
    return scores if task == "segment" else rows[..., 4:5] * 0.5


def build_network(task, layout):
    def forward(images):
        rows = SquareDetector("yolov5")(images)
        table = torch.cat([rows, compute_task_columns(rows, task)], 2)
        if layout == "ultralytics":
            table = torch.cat([table[..., :4], table[..., 5:]], 2).transpose(1, 2)
        elif layout == "end-to-end":  # sliced and then gathered, as a one-to-one head does
            top_scores, classes = rows[..., 5:].max(2, keepdim=True)
            index = top_scores[..., 0].topk(2).indices[..., None]
            boxes, task_columns = (
                x.gather(1, index.expand(-1, -1, x.shape[2])) for x in (table[..., :4], table[..., 8:])
            )
            boxes = boxes if task == "obb" else torch.cat([boxes[..., :2] - 16, boxes[..., :2] + 16], 2)
            table = torch.cat([boxes, top_scores.gather(1, index), classes.gather(1, index).float(), task_columns], 2)
        return (table, torch.nn.functional.avg_pool2d(images, 4) * 2 - 1) if task == "segment" else table

    return FunctionModule(forward)


def assert_task_outputs(weights, task, **options):
    for detections in Detector(weights, device="cpu", **options)([TWO_SQUARES] * 3):
        detections = detections[detections.class_id.argsort()]
        assert detections.task == task and detections.name == ["red", "blue"]
        if task == "segment":
            assert [mask.box for mask in detections.masks] == list(map(tuple, BOXES))
            assert all(mask.area > 0.95 * 32**2 for mask in detections.masks)
        elif task == "pose":
            np.testing.assert_allclose(detections.keypoints[0], [[36, 52, 1], [44, 60, 0.25]], atol=0.01)
        else:
            x, y = detections.corners[0, 0] - detections.corners[0, 3]
            assert np.arctan2(y, x) % (np.pi / 2) == pytest.approx(0.5, abs=1e-3)
            np.testing.assert_allclose(detections.corners[0].mean(0), [36, 52], atol=0.01)


@WRITERS
@pytest.mark.parametrize("layout", ["ultralytics", "end-to-end"])
@pytest.mark.parametrize("task", ["segment", "pose", "obb"])
def test_ultralytics_export_of_each_task_is_decoded(task, layout, write):
    weights = write(
        build_network(task, layout),
        ULTRALYTICS | {"task": task, "kpt_shape": [2, 3], "end2end": layout == "end-to-end"},
    )
    assert_task_outputs(weights, task)
    if task != "obb":
        assert_finds_squares(weights, task="detect")
        assert Detector(weights, device="cpu", task="detect")(TWO_SQUARES).task == "detect"


def test_end_to_end_rows_below_min_score_are_dropped_and_prototypes_freed():
    weights = export_onnx(build_network("segment", "end-to-end"), ULTRALYTICS | {"task": "segment", "end2end": True})
    (session,) = load_model([str(weights)], RuntimeConfig("cpu")).open_sessions(1)
    (prediction,) = session(np.zeros((1, *TWO_SQUARES.shape), np.uint8), 0.25)
    assert len(prediction.boxes) == 0 and prediction.select_rows(prediction.objectness > 0.25).prototypes.size == 3


def test_yolov5_masks_support_batches_dynamic_shapes_and_every_runtime(monkeypatch):
    assert_task_outputs(export_onnx(build_network("segment", "yolov5"), YOLOV5, dynamic=True), "segment", imgsz=128)
    assert_finds_squares("m.onnx", imgsz=128, task="detect")
    assert_task_outputs(export_onnx(build_network("segment", "yolov5"), YOLOV5, batch=2), "segment")
    assert_task_outputs("m.onnx", "segment", dnn=True)
    monkeypatch.setattr(readers, "is_installed", lambda package: False)
    assert_task_outputs("m.onnx", "segment")


def test_metadata_head_name_overrides_task():
    assert_task_outputs(export_onnx(build_network("obb", "ultralytics"), ULTRALYTICS | {"head": "OBB26"}), "obb")
    weights = export_onnx(build_network("pose", "ultralytics"), ULTRALYTICS | {"head": "Pose26"})
    with pytest.raises(ModelError, match="no kpt_shape that fits the 6 values"):  # ambiguous: (3, 2) or (2, 3)
        load_model([weights], RuntimeConfig("cpu"))
    assert_finds_squares(weights, task="detect")


@WRITERS
@pytest.mark.parametrize("implementation", ["yolov5", "ultralytics"])
def test_classifier_uses_preprocessing_of_its_implementation(implementation, write):
    color = np.float32([200, 100, 50]) / 255
    if implementation == "yolov5":
        weights = write(FunctionModule(lambda x: x.mean((2, 3))), YOLOV5 | {"imgsz": [128, 128]})
        color = (color - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    else:
        weights = write(FunctionModule(lambda x: x.mean((2, 3)).softmax(1)), ULTRALYTICS | {"task": "classify"})
    image = np.zeros((128, 300, 3), np.uint8)
    image[:, 80:220] = 50, 100, 200  # the sides are cropped away
    detections = Detector(weights, device="cpu")(image)
    assert detections.task == "classify" and detections.name == ["red", "green", "blue"]
    np.testing.assert_allclose(detections.confidence, np.exp(color) / np.exp(color).sum(), atol=1e-4)


@pytest.mark.parametrize("has_class_ids", [False, True])
def test_rtdetr_normalized_boxes_map_to_stretched_image(has_class_ids):
    def forward(images):
        rows = SquareDetector("yolov5")(images)
        top_scores, classes = rows[..., 5:].max(2, keepdim=True)
        table = torch.cat(
            [rows[..., :4] / 128, *([top_scores, classes.float()] if has_class_ids else [rows[..., 5:]])], 2
        )
        return table[:, top_scores[0, :, 0].topk(2).indices]

    detections = Detector(export_onnx(FunctionModule(forward), ULTRALYTICS), device="cpu")(
        TWO_SQUARES.repeat(2, axis=1)
    )
    assert sorted(detections.xyxy.round().tolist()) == (np.array(BOXES) * [2, 1, 2, 1]).tolist()


@pytest.mark.parametrize("write", [export_onnx, export_torchscript])
def test_yolov9_auxiliary_output_is_ignored(write):
    dual_head_network = FunctionModule(
        lambda images: (SquareDetector("ultralytics")(1 - images), SquareDetector("ultralytics")(images))
    )
    assert_finds_squares(write(dual_head_network, YOLOV5 | {"imgsz": [128, 128]}))


def test_yolov7_end2end_export_runs_and_gridless_export_is_rejected():
    def forward(images):
        rows = SquareDetector("yolov5")(images)
        rows = torch.cat([level.reshape(1, -1, 8) for level in (rows.reshape(1, 2, 128, 8) * 1).split(1, 1)], 1)[0]
        boxes, (scores, classes) = torch.cat([rows[:, :2] - 16, rows[:, :2] + 16], 1), rows[:, 5:].max(1)
        table = torch.cat([boxes[:, :1] * 0, boxes, classes[:, None].float(), scores[:, None]], 1)
        return table[torchvision.ops.nms(boxes, scores, 0.45)]

    assert sorted(Detector(export_onnx(FunctionModule(forward), {}), device="cpu")(TWO_SQUARES).xyxy.tolist()) == BOXES
    with pytest.raises(ModelError, match="export YOLOv7 with --grid"):
        load_model(
            [export_onnx(FunctionModule(lambda images: images.reshape(1, 3, 32, 64, 8)), {})], RuntimeConfig("cpu")
        )


def test_yolov10_export_has_common_default_iou():
    weights = export_onnx("ultralytics", ULTRALYTICS | {"description": "Ultralytics YOLOv10n model trained on a.yaml"})
    assert load_model([weights], RuntimeConfig("cpu")).config.iou_thres == 0.45
