"""GPU sessions, run on the CPU."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from detect import Detector
from models.api import RuntimeConfig, load_model
from models.backends import torch_runtime, torch_session
from models.backends.torch_ops import TorchOps
from models.prediction import Prediction
from tests import checkpoints
from tests.helpers import ONE_SQUARE, TWO_SQUARES, make_scene, predict_rows
from tests.models.backends.fakes import SCENES, SQUARE_LEFT_EDGES, use_cuda_transfers
from tests.models.families.test_exports import ULTRALYTICS, YOLOV5, export_torchscript

IMAGES = np.stack([TWO_SQUARES, make_scene(), ONE_SQUARE, TWO_SQUARES[::-1], ONE_SQUARE[:, ::-1]])[..., ::-1].copy()
THREADS = torch.get_num_threads()


def load_cpu_model(weights, backend="torch", **config):
    return load_model([str(weights)], RuntimeConfig("cpu", backend, THREADS, **config))


def test_two_sessions_preserve_result_order(square_weights, monkeypatch):
    use_cuda_transfers(monkeypatch)
    detector = Detector(square_weights, imgsz=128, device="cpu", backend="torch", batch_size=8)
    assert [result.xyxy[:, 0].tolist() for result in detector(SCENES)] == [[left] for left in SQUARE_LEFT_EDGES]


@pytest.mark.parametrize("augment", [False, True])
@pytest.mark.parametrize("rows_per_image", [1, 256])
@pytest.mark.parametrize("min_score", [0, 0.25, 1])
def test_rows_match_openvino_in_order_at_any_capacity(square_weights, monkeypatch, min_score, rows_per_image, augment):
    use_cuda_transfers(monkeypatch)
    monkeypatch.setattr(torch_session, "ROWS_PER_IMAGE", rows_per_image)
    model, reference = (
        load_cpu_model(square_weights, augment=augment),
        load_cpu_model(square_weights, "openvino", augment=augment),
    )
    predict_rows(model, np.stack([TWO_SQUARES] * 8), min_score)  # so that the next batch is padded, over stale pixels
    actual_rows, batched_rows = predict_rows(model, IMAGES, min_score), predict_rows(reference, IMAGES, min_score)
    for image, rows, batched in zip(IMAGES, actual_rows, batched_rows, strict=True):
        (expected,) = predict_rows(reference, image[None], min_score)
        np.testing.assert_allclose(rows, expected, atol=1e-3)
        np.testing.assert_allclose(batched, expected, atol=1e-3)


@pytest.mark.parametrize(
    ("layout", "metadata", "expected_waits"), [("yolov5", YOLOV5, 2), ("ultralytics", ULTRALYTICS, 1)]
)
def test_torchscript_device_selection_matches_host_decoding(monkeypatch, layout, metadata, expected_waits):
    """The YOLOv5 export has an objectness of 1 everywhere, so its rows do not fit in one download."""
    model = load_cpu_model(export_torchscript(layout, metadata))
    table = model.runtimes[0].open_sessions(1)[0]({"images": IMAGES[:1]})["0"][0]
    expected, _ = model._layout.decode_output(table, 0.25)
    transfer_log = use_cuda_transfers(monkeypatch)
    monkeypatch.setattr(torch_session, "ROWS_PER_IMAGE", 32)
    session = load_cpu_model("m.torchscript").open_sessions(2)[1]
    transfer_log.waits = 0
    (actual,) = session(IMAGES[:1], 0.25)
    assert len(actual.boxes) and np.array_equal(actual.boxes, expected.boxes)
    assert np.array_equal(actual.scores, expected.scores) and transfer_log.waits == expected_waits


@pytest.mark.parametrize("image_count", [1, 2, 3])
def test_torchscript_batch_is_split_by_image(image_count):
    unbatched_model = load_cpu_model(export_torchscript("ultralytics", ULTRALYTICS))
    expected = [predict_rows(unbatched_model, image[None], 0.25)[0] for image in IMAGES[:image_count]]
    actual = predict_rows(
        load_cpu_model(export_torchscript("ultralytics", ULTRALYTICS | {"batch": 3})), IMAGES[:image_count], 0.25
    )
    for rows, expected_rows in zip(actual, expected, strict=True):
        np.testing.assert_allclose(rows, expected_rows, atol=1e-4)


def test_batch_synchronizes_once_reuses_buffers_and_preserves_results(square_weights, monkeypatch):
    transfer_log = use_cuda_transfers(monkeypatch)
    monkeypatch.setattr(torch_session, "ROWS_PER_IMAGE", 32)
    session = load_cpu_model(square_weights).open_sessions(2)[0]
    first = session(IMAGES, 0.25)
    boxes = first[0].boxes.copy()
    transfer_log.waits, transfer_log.pinned = 0, []
    session(IMAGES[::-1], 0.25), session(IMAGES[2:], 0.25)
    assert (transfer_log.waits, transfer_log.pinned) == (2, []) and len(boxes) and np.array_equal(first[0].boxes, boxes)
    session(IMAGES, 0)
    assert transfer_log.waits == 4


def test_batch_padder_limits_distinct_sizes():
    batch_padder = torch_session.BatchPadder()
    padded = {count: batch_padder.get_padded_size(count) for count in range(32, 0, -1)}
    assert set(padded.values()) == {1, 2, 4, 8, 16, 24, 32} and padded[1] == 1
    assert all(count <= size < 2 * count for count, size in padded.items())


def test_sessions_of_one_device_share_one_replica(monkeypatch):
    use_cuda_transfers(monkeypatch)
    replicas = []

    def create_network(device, dtype):
        time.sleep(0.05)
        replicas.append(device)
        replica_number = torch.tensor([len(replicas)])
        return lambda inputs: {"replica": replica_number}

    runtime = torch_runtime.TorchRuntime(create_network, ["cpu"] * 2, RuntimeConfig(threads=THREADS))
    with ThreadPoolExecutor(4) as pool:
        replica_numbers = list(
            pool.map(lambda session: session({})["replica"].item(), runtime.open_sessions(runtime.get_session_count(1)))
        )
    assert replica_numbers in ([1, 1, 2, 2], [2, 2, 1, 1])


def test_fp16_overflow_is_retried_in_fp32(monkeypatch):
    monkeypatch.setattr(torch_runtime, "get_half_dtype", lambda device: torch.float16)
    runtime = torch_runtime.TorchRuntime(
        lambda device, dtype: lambda inputs: {"y": inputs["x"] ** 2}, ["cpu"], RuntimeConfig(half=True, threads=THREADS)
    )
    squares = [runtime.open_sessions(1)[0]({"x": np.float32([[value]])})["y"].item() for value in (47, 300)]
    assert squares == [2208, 90_000]  # 47^2 is 2209


@pytest.mark.parametrize("sign", [1, -1])
def test_decoding_does_not_mask_fp16_overflow(monkeypatch, sign):
    monkeypatch.setattr(torch_runtime, "get_half_dtype", lambda device: torch.float16)
    network = checkpoints.build_square_detector()
    network.model[-1].m[0].bias.data[4] = sign * 1e5
    model = load_cpu_model(checkpoints.save_checkpoint({"model": network}, "m.pt"), half=True)
    precisions, normalize_image = [], TorchOps.normalize_image
    monkeypatch.setattr(
        TorchOps, "normalize_image", lambda ops, pixels: precisions.append(ops.dtype) or normalize_image(ops, pixels)
    )
    assert np.isfinite(predict_rows(model, IMAGES[:1], 0.25)[0]).all()
    assert precisions == [torch.float16, torch.float32]


def test_split_by_image_preserves_row_order():
    rows = np.arange(5, dtype=np.float32)
    parts = Prediction(np.zeros((5, 4)), rows, np.zeros((5, 1))).split_by_image(np.array([2, 0, 2, 0, 0]), 4)
    assert [part.objectness.tolist() for part in parts] == [[1, 3, 4], [], [0, 2], []]


@pytest.mark.slow
def test_real_boxes_are_independent_of_batch_size(testdata, yolov5n):
    image_paths = sorted((testdata / "coco/images").iterdir())[:12]
    unbatched, batched = (Detector(yolov5n, device="cpu", backend="torch", batch_size=n)(image_paths) for n in (1, 8))
    for expected, actual in zip(unbatched, batched, strict=True):
        np.testing.assert_allclose(expected.confidence, actual.confidence, atol=1e-4)
        np.testing.assert_allclose(expected.xyxy, actual.xyxy, atol=1)
