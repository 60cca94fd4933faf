"""Darknet, TFLite, YOLOX and two-input ONNX files with trained weights, through the commands."""

import json
import shutil
import warnings
from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest
import torch
from torch import nn

from detect import Detector
from models.api import ModelError
from models.config import ModelConfig
from models.families.exported import readers
from tests.helpers import TWO_SQUARES, assert_usage_error, compute_matched_fraction, read_output_files, run_cli
from utils.preprocess.letterbox import plan_letterbox

DARKNET = "formats/yolo-fastest-1.1.weights"
YOLOX = "trained/yolox_nano.onnx"
DEIM = "formats/deimv2_hgnetv2_atto_coco.onnx"
TFLITE = "formats/yolov5n-fp16.tflite"
TELEVISION_LABEL = [62, 0.125, 0.505, 0.23, 0.23]  # in 000000000139.jpg


def to_rows(detections):
    return np.column_stack([detections.class_id, detections.xyxy, detections.confidence])


def measure_agreement(testdata, weights, image_count=32, reference=None, tolerances=(0.5, 0.001), **options):
    """The fraction of boxes that match the reference implementation's."""
    stored = json.loads((testdata / f"expected/formats/{Path(reference or weights).stem}.json").read_text())
    expected = {name: np.roll(np.reshape(stored[name], (-1, 6)), 1, 1) for name in list(stored)[:image_count]}
    detector = Detector(testdata / weights, **{"device": "cpu"} | options)
    actual = {name: to_rows(detector(testdata / f"coco/images/{name}.jpg")) for name in expected}
    return compute_matched_fraction(actual, expected, *tolerances)


@pytest.mark.slow
@pytest.mark.parametrize("weights", [DARKNET, YOLOX, DEIM, "formats/yolo26n.pt"])
def test_boxes_match_the_reference(testdata, weights):
    assert measure_agreement(testdata, weights) >= 0.99


@pytest.mark.slow
@pytest.mark.parametrize(
    ("weights", "options"),
    [
        (DARKNET, {"backend": "torch", "batch_size": 3}),
        (YOLOX, {"dnn": True}),
    ],
)
def test_other_runtimes_match_the_reference(testdata, weights, options):
    assert measure_agreement(testdata, weights, 6, **options) >= 0.99


@pytest.mark.slow
@pytest.mark.parametrize("weights", [YOLOX, DEIM])
def test_onnx_runtime_matches_the_reference(testdata, weights, monkeypatch):
    monkeypatch.setattr(readers, "has_onnxruntime_cuda", lambda: True)
    monkeypatch.setattr(readers, "resolve_devices", lambda requested: ["cuda:0"])
    with warnings.catch_warnings(action="ignore"):  # without CUDA it falls back to the CPU
        assert Detector(testdata / weights, device="cpu").runtime.startswith("ONNX Runtime")
        assert measure_agreement(testdata, weights, 6, tolerances=(1, 0.01)) >= 0.99


@pytest.mark.slow
@pytest.mark.parametrize(
    ("weights", "original", "tolerances", "min_fraction"),
    [
        (TFLITE, "checkpoints/real/yolov5n.pt", (2, 0.01), 0.9),
        ("formats/yolov8n_int8.tflite", "trained/yolov8n.pt", (16, 0.15), 0.7),
    ],
)
def test_tflite_matches_its_checkpoint(testdata, weights, original, tolerances, min_fraction):
    paths = sorted((testdata / "coco/images").iterdir())[:8]
    images = [cv2.resize(cv2.imread(str(path)), (640, 640)) for path in paths]  # so that both get no padding
    actual, expected = (
        dict(enumerate(map(to_rows, Detector(testdata / name, device="cpu")(images)))) for name in (weights, original)
    )
    assert compute_matched_fraction(actual, expected, *tolerances) >= min_fraction


@pytest.mark.slow
def test_int8_weights_give_the_same_boxes_on_every_stream(testdata):
    image = cv2.imread(str(testdata / "coco/images/000000000139.jpg"))
    for _ in range(3):  # compiled, and then from the cache
        detector = Detector(testdata / "formats/yolov8n_int8.tflite", device="cpu", threads=2)
        expected = to_rows(detector(image))
        for detections in detector([image] * 3):
            np.testing.assert_allclose(to_rows(detections), expected, atol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("weights", [DARKNET, YOLOX, DEIM, TFLITE])
def test_tiled_run_replays_exactly(testdata, weights):
    source = shutil.copy(testdata / "coco/images/000000000139.jpg", "a.jpg")
    arguments = ["--weights", testdata / weights, "--source", source, "--device", "cpu", "--tile", 320]
    run_cli(*arguments, "--save-candidates", "--save-txt", "--save-conf")
    run_cli("--replay", "runs/detect/exp", "--save-txt", "--save-conf", "--name", "replay")
    labels = read_output_files()["labels/a.txt"]
    assert read_output_files("runs/detect/replay")["labels/a.txt"] == labels
    rows = np.array(labels.split(), float).reshape(-1, 6)
    assert (np.abs(rows[:, :5] - TELEVISION_LABEL).max(1) < 0.03).any()


@pytest.mark.slow
def test_darknet_in_int8(testdata):
    Path("images").mkdir()
    for path in sorted((testdata / "coco/images").iterdir())[:16]:
        shutil.copy(path, "images")
    arguments = ["--weights", testdata / DARKNET, "--source", "images", "--device", "cpu", "--nosave", "--save-txt"]
    assert "OpenVINO int8" in run_cli(*arguments, "--int8").stdout
    labels = np.loadtxt("runs/detect/exp/labels/000000000139.txt")
    assert (np.abs(labels - TELEVISION_LABEL).max(1) < 0.03).any()


@pytest.mark.parametrize("size", [(100, 500), (500, 100), (417, 333), (1, 900)])
def test_top_left_letterbox_restores_points(size):
    config = ModelConfig(resize_mode="top left", fractional_padding=True)
    letterbox, ratio = plan_letterbox(config, size, (416, 416)), 416 / max(size)
    assert letterbox.margins == (0, 0) and letterbox.padded_size == (416, 416)
    assert letterbox.resized_size == tuple(max(int(side * ratio), 1) for side in size)
    assert np.allclose(letterbox.restore_points(np.array([30, 70]) * ratio), [30, 70])
    tile_letterbox = plan_letterbox(config, (100, 200), (416, 416), allow_upscale=False)
    assert tile_letterbox.restore_points(np.array([30, 70])).tolist() == [30, 70]


def test_supercategories_include_darknet_spellings(testdata):
    detector = Detector(testdata / DARKNET, device="cpu", classes=["electronic"])
    assert list(detector(testdata / "coco/images/000000000139.jpg").name) == ["tvmonitor"]


def edit_onnx(path, edit):
    model = onnx.load(path)
    edit(model.graph)
    onnx.save(model, "edited.onnx")
    return Path("edited.onnx").absolute()


def test_yolox_with_in_graph_decoding(testdata):
    def append_decoding(graph):
        cells = [(x, y, stride) for stride in (8, 16, 32) for y, x in np.ndindex(416 // stride, 416 // stride)]
        constants = {"grid": np.float32(cells)[:, :2], "strides": np.float32(cells)[:, 2:]}
        graph.initializer.extend(onnx.numpy_helper.from_array(value, name) for name, value in constants.items())
        graph.node[-1].output[0] = "raw"
        make_node = onnx.helper.make_node
        graph.node.extend(
            [
                make_node("Split", ["raw"], ["offsets", "log_sizes", "scores"], axis=2, split=[2, 2, 81]),
                make_node("Add", ["offsets", "grid"], ["positions"]),
                make_node("Mul", ["positions", "strides"], ["centers"]),
                make_node("Exp", ["log_sizes"], ["cell_sizes"]),
                make_node("Mul", ["cell_sizes", "strides"], ["sizes"]),
                make_node("Concat", ["centers", "sizes", "scores"], ["output"], axis=2),
            ]
        )

    assert measure_agreement(testdata, edit_onnx(testdata / YOLOX, append_decoding), 4, reference=YOLOX) == 1


def test_yolox_for_normalized_pixels_is_rejected(testdata):
    def rescale_stem(graph):
        kernel = next(tensor for tensor in graph.initializer if list(tensor.dims) == [16, 12, 3, 3])
        kernel.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(kernel) * 57, kernel.name))

    assert "for normalized pixels" in assert_usage_error("--weights", edit_onnx(testdata / YOLOX, rescale_stem))


class TwoInputDetector(nn.Module):
    """One fixed box, whose three class logits are the mean of each input channel."""

    def __init__(self, patch_size, input_gain):
        super().__init__()
        self.patch_size, self.input_gain = patch_size, input_gain

    def forward(self, images, sizes):
        images = images if self.input_gain == 1 else images * self.input_gain
        pixels = nn.functional.conv2d(images, torch.eye(3)[..., None, None], stride=self.patch_size)
        scores, indices = pixels.mean((2, 3))[:, None].sigmoid().flatten(1).topk(2)
        boxes = torch.tensor([[[0.125, 0.25, 0.5, 0.75]] * 2]) * sizes.repeat(1, 2)[:, None]
        return indices % 3, boxes, scores


def export_two_input_onnx(patch_size=2, input_gain=1, output_names=("labels", "boxes", "scores")):
    inputs = {"images": torch.zeros(1, 3, 64, 128), "orig_target_sizes": torch.tensor([[128, 64]])}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            TwoInputDetector(patch_size, input_gain),
            tuple(inputs.values()),
            "m.onnx",
            input_names=list(inputs),
            output_names=list(output_names),
            dynamic_axes={name: {0: "N"} for name in inputs},
            dynamo=False,
        )
    return "m.onnx"


@pytest.mark.parametrize(("patch_size", "expected_logit"), [(2, 1), (16, (1 - 0.485) / 0.229)], ids=["cnn", "vit"])
def test_two_input_onnx_preprocessing_follows_the_backbone(patch_size, expected_logit):
    detector = Detector(export_two_input_onnx(patch_size), device="cpu", conf_thres=0.6, batch_size=2)
    assert len(detector.names) == 3
    for detections in detector([np.full((200, 80, 3), (0, 0, 255), np.uint8)] * 2):
        assert np.allclose(to_rows(detections), [[0, 10, 50, 40, 150, 1 / (1 + np.exp(-expected_logit))]], atol=1e-4)


@pytest.mark.parametrize(
    ("export_options", "options", "expected"),
    [
        ({"input_gain": 2}, {}, "the pixel range is unknown"),
        ({"output_names": ("scores", "boxes", "labels")}, {}, "expected the tensors"),
        ({}, {"dnn": True}, "--dnn needs an ONNX file with one input"),
    ],
)
def test_other_two_input_onnx_is_rejected(export_options, options, expected):
    with pytest.raises(ModelError, match=expected):
        Detector(export_two_input_onnx(**export_options), device="cpu", **options)(TWO_SQUARES)
