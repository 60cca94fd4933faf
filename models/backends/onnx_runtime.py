"""ONNX backends: ONNX Runtime for GPUs and for CPUs without OpenVINO, and OpenCV for `--dnn`."""

import os
import threading
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from ..base import ExecutionContext, RuntimeConfig
from ..errors import ModelError
from ..ops import Array
from .devices import is_installed


def _to_nchw(images: Array, pixel_divisor: float) -> Array:
    return np.ascontiguousarray(images.transpose(0, 3, 1, 2), np.float32) / pixel_divisor


def _import_onnxruntime() -> Any:
    if not is_installed("onnxruntime"):
        raise ModelError("this model needs the onnxruntime package on this device: run `pip install onnxruntime`")
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    return onnxruntime


def has_onnxruntime_cuda() -> bool:
    return is_installed("onnxruntime") and "CUDAExecutionProvider" in _import_onnxruntime().get_available_providers()


class SingleSessionRuntime(ABC):
    """A runtime with one session, which parallelizes each image over all its threads."""

    batch_size = 1
    is_validated = False

    def get_session_count(self, concurrency: int) -> int:
        return 1

    def open_sessions(self, session_count: int) -> list[ExecutionContext]:
        return [self.run]

    @abstractmethod
    def run(self, inputs: dict[str, Array]) -> dict[str, Array]: ...


class OnnxRuntime(SingleSessionRuntime):
    def __init__(self, path: Path, device: str, runtime_config: RuntimeConfig, pixel_divisor: float) -> None:
        self._pixel_divisor = pixel_divisor
        options = _import_onnxruntime().SessionOptions()
        options.intra_op_num_threads = runtime_config.threads
        gpu_providers = (
            [("CUDAExecutionProvider", {"device_id": device.removeprefix("cuda:")})] if device != "cpu" else []
        )
        self._session = _import_onnxruntime().InferenceSession(
            str(path), options, [*gpu_providers, "CPUExecutionProvider"]
        )
        self._input = self._session.get_inputs()[0]
        self._dtype = np.float16 if "float16" in self._input.type else np.float32
        self.input_shape = [axis if isinstance(axis, int) else -1 for axis in self._input.shape]
        self.metadata = self._session.get_modelmeta().custom_metadata_map
        # ONNX Runtime falls back to the CPU, with only a log line, if the CUDA provider fails to start.
        device_label = device.upper() if "CUDAExecutionProvider" in self._session.get_providers() else "CPU"
        self.description = f"ONNX Runtime fp{np.finfo(self._dtype).bits} on {device_label}"

    def run(self, inputs: dict[str, Array]) -> dict[str, Array]:
        images = _to_nchw(inputs["images"], self._pixel_divisor).astype(self._dtype, copy=False)
        other_inputs = {name: value for name, value in inputs.items() if name != "images"}
        outputs = self._session.run(None, {self._input.name: images, **other_inputs})
        return {str(index): output for index, output in enumerate(outputs)}


class DnnRuntime(SingleSessionRuntime):
    description = "OpenCV DNN fp32 on CPU"

    def __init__(self, path: Path, runtime_config: RuntimeConfig, pixel_divisor: float) -> None:
        self._pixel_divisor = pixel_divisor
        self._network = cv2.dnn.readNetFromONNX(str(path))
        self._threads = runtime_config.threads
        self._lock = threading.Lock()

    def run(self, inputs: dict[str, Array]) -> dict[str, Array]:
        with self._lock:
            if cv2.getNumThreads() != self._threads:  # the pipeline disables OpenCV's thread pool
                cv2.setNumThreads(self._threads)
            self._network.setInput(_to_nchw(inputs["images"], self._pixel_divisor))
            outputs = self._network.forward(self._network.getUnconnectedOutLayersNames())
        return {str(index): output for index, output in enumerate(outputs)}
