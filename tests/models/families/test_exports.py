"""ONNX, OpenVINO and TorchScript files in the layouts that YOLOv5 and Ultralytics export."""

import hashlib
import json
import warnings
from pathlib import Path

import cv2
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torchvision
from torch import nn
from torch.jit._trace import trace

from detect import Detector, run
from models.api import ModelError, RuntimeConfig, load_model, load_model_cached
from models.backends.openvino_runtime import get_openvino_core, import_openvino
from models.families.exported import readers
from tests.helpers import ONE_SQUARE, TWO_SQUARES, assert_usage_error, predict_rows, read_records, run_cli, write_image

NAMES = {0: "red", 1: "green", 2: "blue"}
YOLOV5 = {"stride": 32, "names": NAMES}
ULTRALYTICS = YOLOV5 | {"task": "detect", "imgsz": [128, 128]}
BOXES = [[20, 36, 52, 68], [84, 76, 116, 108]]


class SquareDetector(nn.Module):
    def __init__(self, layout):
        super().__init__()
        self.layout = layout

    def forward(self, images):
        means = nn.functional.avg_pool2d(images, 32, 8, 12)
        scores = torch.sigmoid(20 * (1.5 * means - 0.5 * means.sum(1, keepdim=True)) - 14)
        ones = torch.ones_like(means[:, :1])
        rows = torch.cat(
            [ones.cumsum(3) * 8 - 4, ones.cumsum(2) * 8 - 4, ones * 32, ones * 32, ones, scores], 1
        ).flatten(2)
        if self.layout == "yolov5":
            return rows.transpose(1, 2)
        if self.layout == "ultralytics":
            return torch.cat([rows[:, :4], rows[:, 5:]], 1)
        top_scores, classes = rows[:, 5:].max(1, keepdim=True)
        table = torch.cat([rows[:, :2] - 16, rows[:, :2] + 16, top_scores, classes.float()], 1).transpose(1, 2)
        return table[:, top_scores[0, 0].topk(2).indices] if self.layout == "end-to-end" else means.mean((2, 3))


class FunctionModule(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, images):
        return self.function(images)


def resolve_network(layout):
    return SquareDetector(layout) if isinstance(layout, str) else layout


def export_onnx(layout, metadata, batch=1, dynamic=False, channels=3):
    """`layout` is a layout name of `SquareDetector`, or a network."""
    axes = {"images": {0: "batch", 2: "height", 3: "width"}} if dynamic else None
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            resolve_network(layout),
            torch.zeros(batch, channels, 128, 128),
            "m.onnx",
            input_names=["images"],
            dynamic_axes=axes,
            dynamo=False,
            opset_version=17,
        )
    model = onnx.load("m.onnx")
    onnx.helper.set_model_props(model, {key: str(value) for key, value in metadata.items()})
    onnx.save(model, "m.onnx")
    return "m.onnx"


def export_openvino(layout, metadata, channels=3):
    Path("m_openvino_model").mkdir()
    import_openvino().save_model(
        get_openvino_core().read_model(export_onnx(layout, {}, channels=channels)), "m_openvino_model/m.xml"
    )
    Path("m_openvino_model", "m.yaml" if layout == "yolov5" else "metadata.yaml").write_text(json.dumps(metadata))
    return "m_openvino_model"


def export_torchscript(layout, metadata, channels=3):
    config = json.dumps(metadata | ({"shape": [1, 3, 128, 128]} if layout == "yolov5" else {}))
    with warnings.catch_warnings(action="ignore"):
        trace(resolve_network(layout), torch.zeros(1, channels, 128, 128)).save(
            "m.torchscript", _extra_files={"config.txt": config}
        )
    return "m.torchscript"


def assert_finds_squares(weights, **options):
    for detections in Detector(weights, device="cpu", **options)([TWO_SQUARES] * 3):
        assert sorted(zip(detections.xyxy.round().tolist(), detections.name, strict=True)) == [
            (BOXES[0], "red"),
            (BOXES[1], "blue"),
        ]


@pytest.mark.parametrize("write", [export_onnx, export_openvino, export_torchscript])
@pytest.mark.parametrize(
    ("layout", "metadata"),
    [("yolov5", YOLOV5), ("ultralytics", ULTRALYTICS), ("end-to-end", ULTRALYTICS | {"end2end": True})],
)
def test_class_names_and_input_size_come_from_metadata(write, layout, metadata):
    assert_finds_squares(write(layout, metadata))


def test_fixed_batch_dynamic_shape_and_dnn_exports_detect_squares():
    assert_finds_squares(export_onnx("yolov5", YOLOV5, batch=2))
    assert_finds_squares(export_onnx("yolov5", YOLOV5, dynamic=True), imgsz=128)
    assert_finds_squares(export_onnx("ultralytics", ULTRALYTICS, dynamic=True))
    assert_finds_squares(export_onnx("yolov5", YOLOV5), dnn=True)


def test_onnx_runtime_is_used_without_openvino(monkeypatch):
    monkeypatch.setattr(readers, "is_installed", lambda package: False)
    assert_finds_squares(weights := export_onnx("yolov5", YOLOV5))
    assert Detector(weights, device="cpu").runtime == "ONNX Runtime fp32 on CPU"


def test_cpu_fallback_description_names_package_to_install(monkeypatch):
    monkeypatch.setattr(readers, "resolve_devices", lambda requested: ["cuda:0"])
    monkeypatch.setattr(readers, "has_onnxruntime_cuda", lambda: False)
    assert "not on the GPU: install onnxruntime-gpu" in Detector(export_onnx("yolov5", YOLOV5)).runtime
    assert "install onnxruntime-gpu and drop --dnn" in Detector("m.onnx", dnn=True).runtime
    assert "not on the GPU: pass the .pt" in Detector(export_openvino("yolov5", YOLOV5)).runtime


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["yolov5", "ultralytics"])
def test_class_names_come_from_data_without_metadata(layout):
    Path("data.yaml").write_text("names: [a, b]")
    arguments = [
        "--weights",
        export_onnx(layout, {}),
        "--source",
        write_image("a.png"),
        "--data",
        "data.yaml",
        "--device",
        "cpu",
    ]
    assert "has 2 class names, and the model has 3" in assert_usage_error(*arguments)
    Path("data.yaml").write_text("names: [no, 1, c]")
    process = run_cli(*arguments, "--save-json", "--imgsz", 320)
    assert read_records()[0]["detections"][0]["name"] == "no" and "--imgsz becomes 128 128" in process.stderr


@pytest.mark.parametrize(
    ("layout", "metadata", "flags", "cause"),
    [
        ("classifier", {}, [], "nor a score for each class name"),
        ("ultralytics", ULTRALYTICS | {"task": "depth"}, [], "got 'depth'"),
        ("ultralytics", ULTRALYTICS | {"task": "segment"}, [], "no prototypes"),
        ("yolov5", {"names": ["one"]}, [], "metadata has 1 class names"),
        ("yolov5", YOLOV5, ["--augment"], "--augment needs a YOLO .pt"),
    ],
)
def test_unsupported_exports_are_rejected_with_cause(layout, metadata, flags, cause):
    assert cause in assert_usage_error("--weights", export_onnx(layout, metadata), *flags)


@pytest.mark.parametrize("int8", [False, True])
def test_every_value_agrees_with_onnx_runtime(int8):
    torch.manual_seed(0)
    weight = torch.randint(-60, 60, (3, 3, 8, 8)) / 512  # 7 bits, so that int8 sums cannot overflow on any CPU

    def network(images):
        pixels, kernel = images, weight
        if int8:
            pixels = torch.fake_quantize_per_tensor_affine(images, 1 / 255, 0, 0, 255)
            kernel = torch.fake_quantize_per_tensor_affine(weight, 1 / 512, 0, -128, 127)
        scores = nn.functional.conv2d(pixels, kernel, stride=8).sigmoid().flatten(2).transpose(1, 2)
        return torch.cat([SquareDetector("yolov5")(images)[..., :5], scores], 2)

    path = export_onnx(FunctionModule(network), YOLOV5)
    image = np.random.default_rng(0).integers(0, 256, (1, 128, 128, 3), np.uint8)
    planes = image.transpose(0, 3, 1, 2) / np.float32(255)
    (expected,) = onnxruntime.InferenceSession(path).run(None, {"images": planes})
    model = load_model([path], RuntimeConfig("cpu"))
    assert ("int8" in model.description) == int8
    np.testing.assert_allclose(predict_rows(model, image, 0)[0], expected[0], atol=1e-4, rtol=0)


@pytest.mark.slow
def test_real_int8_export_does_not_read_uninitialized_memory(testdata, monkeypatch):
    weights, outputs = testdata / "checkpoints/real/corn-pests-416-int8.onnx", set()
    for byte in (1, 77, 165):
        monkeypatch.setenv("MALLOC_PERTURB_", str(byte))  # glibc fills memory with it
        run_cli("--weights", weights, "--nosave", "--device", "cpu", "--save-json", "--name", byte)
        outputs.add(Path(f"runs/detect/{byte}/detections.jsonl").read_text())
    assert len(outputs) == 1 and outputs.pop().count("box") < 100  # uninitialized reads gave thousands


@pytest.mark.slow
def test_real_int8_export_matches_onnx_runtime(testdata):
    path = str(testdata / "checkpoints/real/corn-pests-416-int8.onnx")
    image = cv2.resize(cv2.imread(str(testdata / "checkpoints/input.png")), (416, 416))[None]
    model = load_model([path], RuntimeConfig("cpu"))
    (expected,) = onnxruntime.InferenceSession(path).run(
        None, {"images": image.transpose(0, 3, 1, 2) / np.float32(255)}
    )
    (actual,) = model.runtimes[0].open_sessions(1)[0]({"images": image}).values()
    assert model.config.input_size == (416, 416) and "int8" in model.description
    # Rounding differs between runtimes and grows from layer to layer, so a deep model cannot agree value for value.
    assert np.abs(actual - expected)[..., :2].max() < 16  # pixels; the measured maximum is 7
    assert np.abs(np.log((actual + 4) / (expected + 4)))[..., 2:4].max() < 0.5
    assert np.mean(actual[..., 4:] > 0.5, where=expected[..., 4:] > 0.5) > 0.9
    assert np.mean(actual[..., 4:] > 0.5, where=expected[..., 4:] < 0.5) < 0.02
    assert predict_rows(model, image, -1)[0][:, 4:].max() == 1


def test_repeated_run_reloads_changed_metadata():
    export_openvino("ultralytics", ULTRALYTICS)
    for name in ("red", "scarlet"):
        Path("m_openvino_model/metadata.yaml").write_text(json.dumps(ULTRALYTICS | {"names": NAMES | {0: name}}))
        assert run("m_openvino_model/m.xml", write_image("a.png"), device="cpu").counts == {name: 1}


def test_sidecar_digests_cover_files_that_affect_results():
    def compute_digest(*names):
        return hashlib.sha256(b"".join(Path(name).read_bytes() for name in names)).hexdigest()

    directory = export_openvino("ultralytics", ULTRALYTICS)
    model = load_model([directory], RuntimeConfig("cpu"))
    assert model.sidecar_digests == {"metadata.yaml": compute_digest(f"{directory}/metadata.yaml")}
    assert list(model.weight_digests.values()) == [compute_digest(f"{directory}/m.xml", f"{directory}/m.bin")]
    assert (
        load_model([export_onnx("yolov5", YOLOV5 | {"location": "a farm"})], RuntimeConfig("cpu")).sidecar_digests == {}
    )


@pytest.mark.parametrize("name", ["m.onnx.data", "wéights " + "x" * 150], ids=["default", "long"])
def test_external_data_is_tracked_under_any_file_name(name):
    gain = nn.Conv2d(3, 3, 1, bias=False)
    gain.weight.data = torch.eye(3)[..., None, None]
    graph = onnx.load(export_onnx(nn.Sequential(gain, SquareDetector("yolov5")), YOLOV5))
    onnx.save(graph, "m.onnx", save_as_external_data=True, location=name, size_threshold=0)
    for weights, expected_count in ((Path(name).read_bytes(), 1), (bytes(36), 0)):
        Path(name).write_bytes(weights)
        assert sum(run("m.onnx", write_image("a.png"), device="cpu").counts.values()) == expected_count
        model = load_model_cached(["m.onnx"], RuntimeConfig("cpu"))
        assert model.sidecar_digests == {name: hashlib.sha256(weights).hexdigest()}
        assert list(model.weight_digests.values()) == [hashlib.sha256(Path("m.onnx").read_bytes()).hexdigest()]
    Path(name).unlink()
    with pytest.raises(ModelError, match="is missing"):
        load_model_cached(["m.onnx"], RuntimeConfig("cpu"))


@pytest.mark.parametrize("write", [export_onnx, export_openvino, export_torchscript])
def test_single_channel_export_receives_grayscale(write):
    def score_brightness(gray):
        scores = nn.functional.avg_pool2d(gray, 8).flatten(2)
        return torch.cat([SquareDetector("ultralytics")(gray.expand(-1, 3, -1, -1))[:, :4], scores], 1)

    weights = write(FunctionModule(score_brightness), ULTRALYTICS | {"names": ["light"], "channels": 1}, channels=1)
    primaries = np.repeat(255 * np.eye(3, dtype=np.uint8), 128 * 128, 0).reshape(3, 128, 128, 3)
    model = load_model([weights], RuntimeConfig("cpu"))
    grays = [predict_rows(model, image[None], 0)[0][0, 5] * 255 for image in primaries]
    assert grays == pytest.approx([76, 150, 29], abs=0.01)


def forward_with_nms(images):
    """Like Ultralytics' `nms=True`, return boxes only for the batch size used in tracing, which is 1."""
    rows = SquareDetector("yolov5")(images)[0]
    scores, classes = rows[:, 5:].max(1)
    table = torch.cat([rows[:, :2] - 16, rows[:, :2] + 16, scores[:, None], classes[:, None].float()], 1)
    offset_boxes = table[:, :4] / 128 + classes[:, None] * (1 / 3)
    return table[torchvision.ops.nms(offset_boxes, scores, 0.45)[:2]][None]


@pytest.mark.slow
def test_torchscript_with_nms_runs_without_prior_torchvision_import():
    weights = export_torchscript(FunctionModule(forward_with_nms), ULTRALYTICS | {"args": {"nms": True}})
    for index in range(4):
        write_image(f"in/{index}.png", TWO_SQUARES)
    process = run_cli("--weights", weights, "--source", "in", "--device", "cpu", fresh=True)
    assert process.stdout.count("1 red, 1 blue") == 4
    assert len(process.stderr.splitlines()) == 1 and "4 images reached the max_det of 2" in process.stderr


def test_dynamic_export_with_nms_uses_traced_batch_size():
    weights = export_onnx(
        FunctionModule(forward_with_nms), ULTRALYTICS | {"args": {"nms": True}, "batch": 1}, dynamic=True
    )
    assert [
        len(detections) for detections in Detector(weights, device="cpu", batch_size=8)([ONE_SQUARE, TWO_SQUARES] * 20)
    ] == [
        1,
        2,
    ] * 20
