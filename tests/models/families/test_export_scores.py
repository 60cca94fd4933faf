"""Exports whose scores are logits, or whose thresholds are fixed in the graph."""

from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision

from detect import Detector
from models.errors import ModelError
from tests.helpers import TWO_SQUARES, assert_usage_error, read_records, run_cli, write_image
from tests.models.families.test_export_tasks import WRITERS
from tests.models.families.test_exports import ULTRALYTICS, YOLOV5, FunctionModule, SquareDetector, export_onnx
from utils.core.errors import UsageError

WITH_NMS = ULTRALYTICS | {"args": {"nms": True}}


def apply_embedded_nms(images):
    """Confidence 0.4 and IoU 0.6, padded to 8 rows."""
    rows = SquareDetector("yolov5")(images + torch.eye(3)[0].view(1, 3, 1, 1) * (images.sum() == 0))[0]
    scores, classes = rows[:, 5:].max(1)
    table = torch.cat([rows[:, :2] - 16, rows[:, :2] + 16, scores[:, None], classes[:, None].float()], 1)
    table = table[scores > 0.4]
    return torch.cat([table[torchvision.ops.nms(table[:, :4], table[:, 4], 0.6)], torch.zeros(8, 6)])[None, :8]


@WRITERS
def test_threshold_beyond_embedded_nms_is_rejected(write):
    detector = Detector(write(FunctionModule(apply_embedded_nms), WITH_NMS), device="cpu")
    assert len(detector(TWO_SQUARES)) == len(detector(TWO_SQUARES, conf_thres=0.4, iou_thres=0.6)) == 2
    for options, expected in [
        ({"conf_thres": 0.25}, "--conf-thres 0.25 is below the confidence of 0.4"),
        ({"per_class_conf": {"red": 0.1}}, "--per-class-conf 0.1 is below the confidence of 0.4"),
        ({"iou_thres": 0.7}, "--iou-thres 0.7 is above the IoU of 0.6"),
        ({"nms_method": "soft"}, "suppresses at IoU 0.6"),
    ]:
        with pytest.raises(UsageError, match=expected):
            detector(TWO_SQUARES, **options)


def test_val_rejects_export_with_embedded_confidence_threshold():
    write_image("a.png", TWO_SQUARES)
    Path("a.txt").write_text("0 0.5 0.5 0.2 0.2")
    arguments = [
        "--weights",
        export_onnx(FunctionModule(apply_embedded_nms), WITH_NMS),
        "--source",
        "a.png",
        "--device",
        "cpu",
    ]
    assert "0.001 is below the confidence of 0.4" in assert_usage_error(*arguments, script="val.py")


@pytest.mark.parametrize("has_softmax", [False, True])
@pytest.mark.parametrize("metadata", [YOLOV5 | {"imgsz": [128, 128]}, ULTRALYTICS | {"task": "classify"}])
@pytest.mark.parametrize("logits", [[4.31, 0.0, -4.54], [0.9, 0.8, 0.1]])
def test_classifier_applies_exactly_one_softmax(logits, metadata, has_softmax):
    def classify(images):
        scores = images.mean((2, 3)) * 1e-9 + torch.tensor(logits)
        return scores.softmax(1) if has_softmax else scores

    detections = Detector(export_onnx(FunctionModule(classify), metadata), device="cpu")(TWO_SQUARES)
    np.testing.assert_allclose(detections.confidence, torch.tensor(logits).softmax(0), atol=1e-5)


def test_blur_rejects_export_with_embedded_confidence_threshold():
    weights = export_onnx(FunctionModule(apply_embedded_nms), WITH_NMS)
    message = assert_usage_error("--weights", weights, "--source", write_image("a.png"), "--device", "cpu", "--blur")
    assert "down to a confidence of 0.1, but the export drops those below 0.4" in message


def test_embedded_max_det_is_reported():
    weights = export_onnx(FunctionModule(lambda images: apply_embedded_nms(images)[:, :2]), WITH_NMS)
    write_image("in/1.png"), write_image("in/2.png", TWO_SQUARES)
    process = run_cli("--weights", weights, "--source", "in", "--device", "cpu", "--save-json")
    assert "1 image reached the max_det of 2 that is fixed in the export" in process.stderr
    assert [record.get("capped", False) for record in read_records()] == [False, True]


@pytest.mark.parametrize(
    "text",
    [
        "names: " + "[" * 500_000,
        "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(40)),
    ],
    ids=["nesting", "aliases"],
)
def test_metadata_yaml_beyond_limits_is_rejected(text):
    Path("m_openvino_model").mkdir()
    for name in ("m.xml", "m.bin", "metadata.yaml"):
        Path("m_openvino_model", name).write_text(text)
    with pytest.raises(ModelError, match="m_openvino_model.*100,000 values or 16 levels"):
        Detector("m_openvino_model", device="cpu")
