"""Run with `python -m pytest -m cuda`."""

import json
import os
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

from detect import Detector
from models.api import RuntimeConfig, load_model
from models.backends import torch_session
from models.backends.cuda_graphs import RUNS_BEFORE_CAPTURE
from tests.detr_reference import ReferenceDetr, build_panoptic_state_dict
from tests.helpers import TWO_SQUARES, assert_usage_error, predict_rows, run_cli, write_image
from tests.models.backends.fakes import GPU_MARKS, SCENES, SQUARE_LEFT_EDGES
from tests.models.families import test_references
from tests.models.families.test_detr import save_detr_checkpoint
from tests.models.families.test_references import reference_images  # noqa: F401
from tests.utils.cli.test_command import compute_agreement
from tests.utils.cli.test_process import run_program
from utils.general import non_max_suppression

pytestmark = GPU_MARKS


@pytest.mark.parametrize("half", [False, True])
def test_gpu_is_default_device_and_preserves_order(square_weights, half):
    detector = Detector(square_weights, imgsz=128, half=half)
    default_precision = "TF32" if torch.cuda.get_device_capability()[0] >= 8 and not torch.version.hip else "fp32"
    assert detector.runtime == f"torch {'fp16' if half else default_precision} on CUDA:0"
    assert [result.xyxy[:, 0].tolist() for result in detector(SCENES)] == [[left] for left in SQUARE_LEFT_EDGES]


def test_batch_synchronizes_only_on_download(yolov5n):
    session, images = load_model([str(yolov5n)], RuntimeConfig("0")).open_sessions(2)[0], np.stack([TWO_SQUARES] * 4)
    session(images, 0.25)
    torch.cuda.set_sync_debug_mode("error")  # this mode still allows waiting on an event
    try:
        assert len(session(images, 0.25)) == 4
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.fixture
def float32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn.conv, "fp32_precision", "ieee")


@pytest.mark.parametrize("path", test_references.CHECKPOINT_PATHS or [None], ids=lambda path: path and path.stem)
def test_cuda_graph_reproduces_reference_output_of_every_family(
    reference_images,  # noqa: F811
    path,
    graph_replays,
    float32,
    monkeypatch,
):
    def predict(weights, images, backend):
        model = load_model([str(weights)], RuntimeConfig("0", can_capture_graphs=lambda: True))
        session = model.open_sessions(2)[0]
        for _ in range(RUNS_BEFORE_CAPTURE + 1):
            session(255 - images, 0)
        graph_replays.clear()
        return model.config, session(images, 0)

    monkeypatch.setattr(torch_session, "ROWS_PER_IMAGE", 1 << 20)
    monkeypatch.setattr(test_references, "load_and_predict", predict)
    test_references.test_every_file_reproduces_its_output(reference_images, path, "torch")
    assert graph_replays


@pytest.mark.parametrize("panoptic", [False, True])
def test_detr_cuda_graph_matches_cpu(panoptic, graph_replays, float32):
    weights = [
        str(save_detr_checkpoint(build_panoptic_state_dict(ReferenceDetr(250)) if panoptic else ReferenceDetr(5)))
    ]
    session = load_model(weights, RuntimeConfig("0", can_capture_graphs=lambda: True)).open_sessions(2)[0]
    reference = load_model(weights, RuntimeConfig("cpu", "torch"))
    for images in np.random.default_rng(0).integers(256, size=(5, 2, 96, 128, 3), dtype=np.uint8):
        for prediction, expected_rows in zip(session(images, 0), predict_rows(reference, images), strict=True):
            np.testing.assert_allclose(
                np.column_stack([prediction.boxes, prediction.objectness, prediction.scores]), expected_rows, atol=0.01
            )
    assert graph_replays


@pytest.mark.parametrize("mode", ["thread", "stream"])
def test_caller_can_use_gpu_concurrently(yolov5n, mode):
    program = """
import sys, threading, numpy, torch, detect
def use_gpu(done):
    while not done.wait(0.001):
        torch.randn(9, device="cuda"), torch.cuda.synchronize()
detector, done = detect.Detector(sys.argv[1], batch_size=1), threading.Event()
frames = [numpy.zeros((480, 640, 3), numpy.uint8)] * 20
if sys.argv[2] == "thread":
    threading.Thread(target=use_gpu, args=(done,)).start()
    list(map(detector, frames))
for result in detector.stream(frames) if sys.argv[2] == "stream" else ():
    for _ in range(200):
        torch.randn(9, device="cuda"), torch.cuda.synchronize()
done.set()
"""
    process = run_program(program, yolov5n, mode)
    assert (process.returncode, process.stderr) == (0, "")


def test_boxes_agree_with_upstream(testdata, yolov5n):
    assert compute_agreement(testdata, yolov5n, "default", "--device", 0, score_tolerance=0.005) >= 0.99


def test_half_precision_preserves_average_precision(testdata, yolov5n):
    pytest.importorskip("pycocotools")
    run_cli("--weights", yolov5n, "--source", testdata / "coco/images", "--half", "--device", 0, script="val.py")
    assert json.loads(Path("runs/val/exp/results.json").read_text())["results"][0]["AP"] == pytest.approx(
        34.34, abs=0.3
    )


class HostCopyCounter(TorchFunctionMode):
    """Counts the elements that are copied from the GPU to the host."""

    element_count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        on_host = isinstance(result, np.ndarray | list) or getattr(result, "is_cpu", False)
        if on_host and any(getattr(value, "is_cuda", False) for value in args):
            self.element_count += np.asarray(result).size
        return result


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_nms_downloads_only_candidates_and_returns_device_tensors(dtype):
    prediction = torch.rand(4, 2000, 10, generator=torch.Generator().manual_seed(0)) * torch.tensor([300] * 4 + [1] * 6)
    prediction[:, 100:, 4] = 0
    prediction = prediction.to(dtype)
    uploaded = prediction.cuda()
    with HostCopyCounter() as copies:
        detections = non_max_suppression(uploaded)
    assert 0 < copies.element_count <= 4 * 100 * 11  # each candidate, with its image index
    for on_gpu, on_cpu in zip(detections, non_max_suppression(prediction), strict=True):
        assert on_gpu.is_cuda and len(on_gpu) and torch.equal(on_gpu.cpu(), on_cpu)


def test_detector_returns_every_result_after_out_of_memory(square_weights):
    images = [np.tile(TWO_SQUARES, (10, 10, 1))] * 100
    torch.cuda.set_per_process_memory_fraction((300 << 20) / torch.cuda.get_device_properties(0).total_memory)
    try:
        assert [len(result) for result in Detector(square_weights, imgsz=1280, batch_size=64)(images)] == [200] * 100
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_missing_gpu_is_error_and_gpu_run_imports_neither_openvino_nor_pyav(square_weights):
    assert "torch finds only" in assert_usage_error("--weights", square_weights, "--device", torch.cuda.device_count())
    process = run_cli(
        "--weights", square_weights, "--source", write_image("a.png"), env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    )
    assert "CUDA" in process.stdout and not re.search(r"\| +(openvino|av)$", process.stderr, re.MULTILINE)
