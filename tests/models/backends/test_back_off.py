"""Recovery from GPU out-of-memory errors."""

import gc
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

from detect import Detector, run
from models.api import ModelError, RuntimeConfig, load_model
from tests.helpers import ONE_SQUARE, write_image
from tests.models.backends.fakes import (
    OUT_OF_MEMORY_MESSAGE,
    SCENES,
    SQUARE_LEFT_EDGES,
    FakeAllocator,
    use_cuda_transfers,
)

OPTIONS = {"imgsz": 128, "device": "cpu", "backend": "torch", "batch_size": 32}
CUBLAS_INIT_MESSAGE = "CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`"


@pytest.fixture(autouse=True)
def gpu_without_garbage_collection(monkeypatch):
    use_cuda_transfers(monkeypatch)
    gc.disable()
    yield
    gc.enable()


def open_sessions(weights):
    return load_model([str(weights)], RuntimeConfig("cpu", "torch")).open_sessions(2)


@pytest.mark.parametrize(
    "message",
    [
        OUT_OF_MEMORY_MESSAGE,
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "cuDNN error: CUDNN_STATUS_ALLOC_FAILED",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "GET was unable to find an engine to execute this computation",
        CUBLAS_INIT_MESSAGE,
    ],
)
def test_failed_batch_is_freed_while_exception_is_referenced(square_weights, monkeypatch, message):
    session, allocator = open_sessions(square_weights)[0], FakeAllocator(monkeypatch, 16, message)
    with pytest.raises(MemoryError, match="too little memory") as raised:
        session(np.stack([ONE_SQUARE] * 32), 0.25)
    assert allocator.allocated == 0 and raised.value.__traceback__
    assert len(session(np.stack([ONE_SQUARE] * 16), 0.25)) == 16


def test_failed_batch_is_freed_before_device_lock_is_released(square_weights, monkeypatch):
    session, allocator, allocated_on_exit = open_sessions(square_weights)[0], FakeAllocator(monkeypatch, 16), []

    @contextmanager
    def record_allocation_on_exit(device):
        try:
            yield
        finally:
            allocated_on_exit.append(allocator.allocated)

    monkeypatch.setattr("torch.cuda.device", record_allocation_on_exit)
    with pytest.raises(MemoryError):
        session(np.stack([ONE_SQUARE] * 32), 0.25)
    assert allocated_on_exit and not any(allocated_on_exit)


def test_detector_returns_every_result_after_out_of_memory(square_weights, monkeypatch):
    detector, allocator = Detector(square_weights, **OPTIONS), FakeAllocator(monkeypatch, 16)
    results = detector(SCENES[::3] * 4)
    assert [result.xyxy[:, 0].tolist() for result in results] == [[left] for left in SQUARE_LEFT_EDGES[::3] * 4]
    assert allocator.failure_count and allocator.allocated == 0 and 1 < max(allocator.batch_sizes) <= 16


def test_run_processes_every_image_after_out_of_memory(square_weights, monkeypatch):
    for index in range(160):
        write_image(f"in/{index}.bmp")
    allocator = FakeAllocator(monkeypatch, 16)
    summary = run(square_weights, "in", nosave=True, **OPTIONS)
    assert not summary.failed and summary.counts == {"red": 160}
    assert allocator.failure_count and allocator.allocated == 0


def test_single_image_is_retried_with_exclusive_device_access(square_weights, monkeypatch):
    sessions, allocator = open_sessions(square_weights), FakeAllocator(monkeypatch, 1)
    with ThreadPoolExecutor(2) as pool:
        counts = list(pool.map(lambda session: [len(session(ONE_SQUARE[None], 0.25)) for _ in range(4)], sessions))
    assert counts == [[1] * 4] * 2 and allocator.failure_count


def test_padding_does_not_exceed_reduced_batch_size(square_weights, monkeypatch):
    session, allocator = open_sessions(square_weights)[0], FakeAllocator(monkeypatch, 10)
    with pytest.raises(MemoryError):
        session(np.stack([ONE_SQUARE] * 20), 0.25)
    for batch_size in (10, 9, 5):
        session(np.stack([ONE_SQUARE] * batch_size), 0.25)
    assert allocator.batch_sizes == [10, 10, 8]


@pytest.mark.parametrize(
    ("message", "error_type", "expected_message"),
    [(OUT_OF_MEMORY_MESSAGE, MemoryError, "too little"), (CUBLAS_INIT_MESSAGE, ModelError, "CUBLAS")],
)
def test_single_image_failure_raises_error_matching_its_cause(
    square_weights, monkeypatch, message, error_type, expected_message
):
    session = open_sessions(square_weights)[0]
    FakeAllocator(monkeypatch, 0, message)
    with pytest.raises(error_type, match=expected_message):
        session(ONE_SQUARE[None], 0.25)
