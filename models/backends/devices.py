"""Resolution of `--device`. Importing torch takes seconds, so it is deferred until a GPU driver is found."""

import ctypes
import importlib.util
import logging
import os
import re
import warnings
from functools import cache
from pathlib import Path

from ..errors import ModelError, extract_error_line


def is_forked() -> bool:
    """Return whether this process was forked after a runtime started, and so lacks that runtime's thread pools."""
    return _get_initial_pid() != os.getpid()


@cache
def _get_initial_pid() -> int:
    return os.getpid()


AMD_DRIVER_PATH = Path("/dev/kfd")  # also present for the integrated graphics of many Ryzen processors
CUDA_DRIVER_LIBRARY = "nvcuda.dll" if os.name == "nt" else "libcuda.so.1"
CU_DEVICE_ATTRIBUTE_COMPUTE_MODE = 20  # the default mode, 0, lets processes share the GPU


def resolve_devices(requested: str) -> list[str]:
    """Resolve a `--device` value to torch device names, such as ["cuda:0", "cuda:1"].

    Raises:
        ModelError: `requested` is malformed, or names a GPU that is missing or fails a test computation.
    """
    text = requested.lower().replace("cuda:", "").replace(" ", "").replace("none", "")
    if not text:
        return [get_default_device()]
    if text == "cpu":
        return ["cpu"]
    if not re.fullmatch(r"mps|cuda|\d+(,\d+)*,?", text):
        raise ModelError(f"--device {requested}: expected cpu, mps, cuda, or GPU indices such as 0 or 0,1")
    require_torch(f"--device {requested}")
    if text == "mps":
        import torch

        if not torch.backends.mps.is_available():
            raise ModelError("--device mps: torch finds no Apple GPU; use --device cpu")
        return ["mps"]
    if not has_gpu_driver():
        raise ModelError(f"--device {requested}: torch finds no CUDA GPU; use --device cpu")
    device_indices = list(dict.fromkeys(map(int, re.findall(r"\d+", text)))) or [0]
    if 0 < (device_count := count_cuda_devices()) <= max(device_indices):
        available = ", ".join(map(str, range(device_count)))
        raise ModelError(f"--device {requested}: torch finds only the GPU indices {available}")
    for device_index in device_indices:
        if error_message := probe_gpu_error(device_index):
            raise ModelError(
                f"--device {requested}: GPU {device_index} cannot be used ({error_message}); use --device cpu"
            )
    return [f"cuda:{device_index}" for device_index in device_indices]


@cache
def get_default_device() -> str:
    """Return "cuda:0" if that GPU is usable, and otherwise "cpu"."""
    if not has_gpu_driver():
        return "cpu"
    if error_message := probe_gpu_error(0):
        logging.getLogger("lookonce").warning("the GPU cannot be used (%s), so the CPU runs the model", error_message)
        return "cpu"
    return "cuda:0"


def has_gpu_driver() -> bool:
    """Return whether torch is installed and a CUDA or ROCm driver reports a GPU."""
    package = importlib.util.find_spec("torch")
    if package is None or package.origin is None:
        return False
    try:
        return ctypes.CDLL(CUDA_DRIVER_LIBRARY).cuInit(0) == 0
    except OSError:  # torch's ROCm build also exposes AMD GPUs as cuda
        return AMD_DRIVER_PATH.exists() and Path(package.origin).with_name("lib").joinpath("libtorch_hip.so").exists()


def query_free_gpu_bytes(device_index: int) -> int:
    """Return the free memory of an NVIDIA GPU without importing torch, or 0 if processes cannot share that GPU."""
    try:
        driver = ctypes.CDLL(CUDA_DRIVER_LIBRARY)
    except OSError:
        return 0
    device, compute_mode, context = ctypes.c_int(), ctypes.c_int(), ctypes.c_void_p()
    free_bytes, total_bytes = ctypes.c_size_t(), ctypes.c_size_t()
    has_failed = (  # each call returns 0 on success
        driver.cuInit(0)
        or driver.cuDeviceGet(ctypes.byref(device), device_index)
        or driver.cuDeviceGetAttribute(ctypes.byref(compute_mode), CU_DEVICE_ATTRIBUTE_COMPUTE_MODE, device)
        or compute_mode.value
        or driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)
    )
    if not has_failed:
        driver.cuCtxPushCurrent_v2(context)
        driver.cuMemGetInfo_v2(ctypes.byref(free_bytes), ctypes.byref(total_bytes))
        driver.cuCtxPopCurrent_v2(ctypes.byref(context))
        driver.cuDevicePrimaryCtxRelease_v2(device)
    return free_bytes.value


def count_cuda_devices() -> int:
    import torch

    with warnings.catch_warnings(action="ignore"):  # `probe_gpu_error` reports the cause
        return torch.cuda.device_count()


def probe_gpu_error(device_index: int) -> str | None:
    """Run a convolution on the GPU, and return the error message, or None on success.

    Only a real computation shows that torch has kernels and a cuDNN build for the device.
    """
    import torch

    try:
        with warnings.catch_warnings(action="ignore"):  # the warnings repeat the error at greater length
            ones = torch.ones(1, 8, 8, 8, device=f"cuda:{device_index}")
            torch.nn.functional.conv2d(ones, ones).item()
    except (RuntimeError, AssertionError, torch.cuda.DeferredCudaCallError) as error:  # a CPU build asserts
        return extract_error_line(error)
    return None


def require_torch(purpose: str) -> None:
    if not is_installed("torch"):
        raise ModelError(f"{purpose} needs torch, which is not installed: run `pip install torch torchvision`")


def is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None
