"""The conventions of TFLite exports. No TFLite writer is installed, so their graphs are built from ONNX files."""

import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from detect import Detector
from models.backends.openvino_runtime import get_openvino_core, import_openvino
from models.families.exported import tflite
from tests.helpers import TWO_SQUARES, assert_usage_error
from tests.models.families.test_exports import BOXES, ULTRALYTICS, YOLOV5, FunctionModule, SquareDetector, export_onnx

HEIGHT, WIDTH = 128, 160
NORMALIZER = torch.tensor([1 / WIDTH, 1 / HEIGHT] * 2)


@pytest.fixture
def detect_squares(monkeypatch):
    """Runs `forward`, a function of NCHW images, as a TFLite file on the scene of two squares."""

    def detect(forward, metadata, is_channels_last=True, integer_type=None, **options):
        openvino = import_openvino()
        opset, network = (
            openvino.opset13,
            get_openvino_core().read_model(export_onnx(FunctionModule(forward), {}, dynamic=True)),
        )
        network.reshape([1, 3, HEIGHT, WIDTH])
        shape = [1, HEIGHT, WIDTH, 3] if is_channels_last else [1, 3, HEIGHT, WIDTH]
        parameter = opset.parameter(shape, integer_type or np.float32)
        images = opset.transpose(parameter, [0, 3, 1, 2]) if is_channels_last else parameter
        outputs = [result.input_value(0) for result in network.get_results()]
        if integer_type:  # as OpenVINO represents quantized ports
            limits = np.iinfo(integer_type)

            def requantize(x, *bounds):
                return opset.fake_quantize(x, *map(opset.constant, np.float32(bounds)[:, None]), 256)

            images = requantize(opset.convert(images, np.float32), limits.min, limits.max, 0, 1)
            outputs = [
                opset.convert(requantize(output, -0.02, 1, limits.min, limits.max), integer_type) for output in outputs
            ]
        network.get_parameters()[0].output(0).replace(images.output(0))
        monkeypatch.setattr(tflite, "read_network", lambda path: openvino.Model(outputs, [parameter]))
        Path("m.tflite").write_bytes(np.random.default_rng().bytes(32))  # a unique cache key
        with zipfile.ZipFile("m.tflite", "a") as archive:
            is_json = "task" in metadata
            archive.writestr(*(("metadata.json", json.dumps(metadata)) if is_json else ("meta.txt", str(metadata))))
        image = np.pad(TWO_SQUARES, ((0, 0), (0, WIDTH - 128), (0, 0)), "edge")
        detections = Detector("m.tflite", device="cpu", **options)(image)
        detections = detections[detections.xyxy[:, 0].argsort()]
        assert np.allclose(detections.xyxy, BOXES, atol=1) and list(detections.name) == ["red", "blue"]
        return detections

    return detect


def compute_table(images, layout, is_normalized=True):
    """(batch, boxes, values) in any layout."""
    table = SquareDetector(layout)(images)
    table = table.transpose(1, 2) if layout == "ultralytics" else table
    return torch.cat([table[..., :4] * NORMALIZER, table[..., 4:]], 2) if is_normalized else table


@pytest.mark.parametrize("integer_type", [None, np.uint8, np.int8])
def test_yolov5_with_float_or_integer_ports(detect_squares, integer_type):
    detect_squares(lambda images: compute_table(images, "yolov5"), YOLOV5, integer_type=integer_type)


@pytest.mark.parametrize(("is_channels_last", "is_normalized"), [(True, True), (True, False), (False, True)])
def test_ultralytics_exporters(detect_squares, is_channels_last, is_normalized):
    detect_squares(
        lambda x: compute_table(x, "ultralytics", is_normalized).transpose(1, 2), ULTRALYTICS, is_channels_last
    )


@pytest.mark.parametrize("is_channels_last", [True, False])
def test_end_to_end_boxes_are_normalized_only_if_channels_last(detect_squares, is_channels_last):
    metadata = ULTRALYTICS | {"end2end": True}
    detect_squares(lambda x: compute_table(x, "end-to-end", is_channels_last), metadata, is_channels_last)


@pytest.mark.parametrize("is_normalized", [True, False])
def test_keypoints(detect_squares, is_normalized):
    def forward(images):
        centers = compute_table(images, "ultralytics", is_normalized)[..., :2]
        return torch.cat(
            [compute_table(images, "ultralytics"), centers, torch.ones_like(centers[..., :1])], 2
        ).transpose(1, 2)

    detections = detect_squares(forward, ULTRALYTICS | {"task": "pose", "kpt_shape": [1, 3]})
    assert np.allclose(detections.keypoints, [[[36, 52, 1]], [[100, 92, 1]]], atol=0.01)


def test_channels_last_prototypes_before_the_boxes(detect_squares):
    def forward(images):
        table = compute_table(images, "ultralytics")
        prototypes = nn.functional.avg_pool2d(images, 4) * 2 - 1
        return prototypes.permute(0, 2, 3, 1), torch.cat([table, table[..., 4:]], 2).transpose(1, 2)

    metadata = ULTRALYTICS | {"task": "segment"}
    assert np.allclose([mask.area for mask in detect_squares(forward, metadata).masks], 32**2, rtol=0.1)
    assert detect_squares(forward, metadata, task="detect").masks is None


@pytest.mark.parametrize("kept_fraction", [0.00001, 0.5, 0.99])
def test_truncated_file_is_a_usage_error(testdata, kept_fraction):
    data = (testdata / "formats/yolov5n-fp16.tflite").read_bytes()
    Path("m.tflite").write_bytes(data[: int(len(data) * kept_fraction)])
    assert "m.tflite: the file is" in assert_usage_error("--weights", "m.tflite", "--device", "cpu")
