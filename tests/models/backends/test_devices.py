"""Device selection, and its messages."""

import ctypes
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from detect import Detector
from models.api import ModelError, RuntimeConfig
from models.backends import devices, factory, torch_runtime, torch_transfer
from models.errors import wrap_runtime_errors
from tests.helpers import ONE_SQUARE, ROOT

CAUSE = "CUDA error: no kernel image is available for execution on the device"
NO_KERNEL_MESSAGE = f"""{CAUSE}
CUDA kernel errors might be asynchronously reported at some other API call, so the stacktrace below might be incorrect.
For debugging consider passing CUDA_LAUNCH_BLOCKING=1
Compile with `TORCH_USE_CUDA_DSA` to enable device-side assertions.
"""


@pytest.fixture
def gpu_errors(monkeypatch):
    """A list with an entry for each fake GPU: None, or the error that using it raises."""
    errors, ones = [], torch.ones

    def make_ones(*shape, device):
        if error := errors[torch.device(device).index]:
            raise error
        return ones(*shape)

    monkeypatch.setattr(devices, "has_gpu_driver", lambda: bool(errors))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(errors))
    monkeypatch.setattr(torch, "ones", make_ones)
    devices.get_default_device.cache_clear()
    yield errors
    devices.get_default_device.cache_clear()


def test_resolve_devices_returns_torch_device_names(gpu_errors):
    gpu_errors += [None, None]
    resolved = [factory.resolve_devices(requested) for requested in ("", "CUDA", "cuda:1", "1, 0")]
    assert resolved == [["cuda:0"], ["cuda:0"], ["cuda:1"], ["cuda:1", "cuda:0"]]
    with pytest.raises(ModelError, match="--device 3: torch finds only the GPU indices 0, 1"):
        factory.resolve_devices("3")


def test_default_device_without_gpu_is_cpu_with_no_warning(gpu_errors, caplog):
    assert factory.resolve_devices("") == ["cpu"] and not caplog.messages
    with pytest.raises(ModelError, match="no CUDA GPU"):
        factory.resolve_devices("cuda")


@pytest.mark.parametrize(
    "error", [RuntimeError(NO_KERNEL_MESSAGE), AssertionError("Torch not compiled with CUDA enabled")]
)
def test_unusable_gpu_falls_back_to_cpu_unless_requested(square_weights, gpu_errors, caplog, error):
    gpu_errors.append(error)
    cause = str(error).splitlines()[0]
    detector = Detector(square_weights, imgsz=128)
    assert detector.runtime.endswith("on CPU") and len(detector(ONE_SQUARE)) == 1
    assert caplog.messages == [f"the GPU cannot be used ({cause}), so the CPU runs the model"]
    with pytest.raises(ModelError) as raised:
        Detector(square_weights, device=0)
    assert str(raised.value) == f"--device 0: GPU 0 cannot be used ({cause}); use --device cpu"


@pytest.mark.parametrize("prefix", ["", "The following operation failed in the TorchScript interpreter.\n"])
def test_cuda_error_message_includes_cause(prefix):
    with pytest.raises(ModelError, match=rf"on the GPU \({CAUSE}\)"), wrap_runtime_errors("GPU"):
        raise RuntimeError(prefix + NO_KERNEL_MESSAGE)


@pytest.mark.parametrize(
    ("major", "half", "is_tf32_allowed", "expected_precision"),
    [(8, False, True, "TF32"), (7, False, True, "fp32"), (9, True, True, "fp16"), (8, False, False, "fp32")],
)
def test_description_reports_tf32_only_when_active(monkeypatch, major, half, is_tf32_allowed, expected_precision):
    monkeypatch.setattr(torch_runtime, "get_device_transfers", lambda device: [torch_transfer.DeviceTransfer(device)])
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (major, 0))
    if not is_tf32_allowed:
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    assert (
        torch_runtime.TorchRuntime(None, ["cuda:0"], RuntimeConfig(half=half)).description
        == f"torch {expected_precision} on CUDA:0"
    )


def test_amd_driver_without_rocm_build_does_not_import_torch():
    script = """
import ctypes, pathlib, sys
from models.backends import devices
def raise_os_error(name): raise OSError(name)
devices.AMD_DRIVER_PATH, ctypes.CDLL = pathlib.Path("."), raise_os_error
print(*devices.resolve_devices(""), "torch" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True) == "cpu False\n"


def test_amd_driver_is_detected_with_rocm_build(monkeypatch):
    Path("lib").mkdir()
    Path("lib/libtorch_hip.so").touch()
    monkeypatch.setattr(devices.importlib.util, "find_spec", lambda name: SimpleNamespace(origin="__init__.py"))
    monkeypatch.setattr(ctypes, "CDLL", open)  # no such file
    monkeypatch.setattr(devices, "AMD_DRIVER_PATH", Path("kfd"))
    assert not devices.has_gpu_driver()
    Path("kfd").touch()
    assert devices.has_gpu_driver()


def test_torch_is_used_when_openvino_is_missing(square_weights, monkeypatch):
    monkeypatch.setattr(factory, "is_installed", lambda package: False)
    assert Detector(square_weights, device="cpu").runtime == "torch fp32 on CPU"
