"""The Triton kernels: under Triton's interpreter, compiled for three GPU generations, and on a GPU."""

import pytest
import torch

from detect import Detector
from tests.helpers import TWO_SQUARES
from tests.models.backends.fakes import GPU_MARKS
from tests.utils.cli.test_process import run_program
from utils.engine import fast_paths

COMPARISON_PROGRAM = """
    import os, sys
    os.environ["TRITON_INTERPRET"] = str(int(sys.argv[1] == "cpu"))
    import numpy, torch
    from models.api import RuntimeConfig, load_model
    from models.backends import triton_kernels

    torch.backends.cudnn.conv.fp32_precision = "ieee"
    images = numpy.random.default_rng(0).integers(256, size=(1, 32, 64, 3), dtype=numpy.uint8)
    model = load_model(sys.argv[2:], RuntimeConfig(sys.argv[1], "torch"))
    calls, kernel = [], triton_kernels.apply_bias_silu
    [expected] = model.open_sessions(1)[0](images, 0)
    triton_kernels.apply_bias_silu = lambda *arguments: calls.append(1) or kernel(*arguments)
    model.accelerator.enable_fused_kernels()
    [actual] = model.open_sessions(1)[0](images, 0)
    assert len(calls) > 50
    numpy.testing.assert_allclose(actual.boxes, expected.boxes, atol=0.01)
    numpy.testing.assert_allclose(actual.scores, expected.scores, atol=1e-4)
"""


@pytest.mark.slow
@pytest.mark.linux
@pytest.mark.parametrize("device", ["cpu", pytest.param("0", marks=GPU_MARKS)])
def test_fused_network_matches_unfused_network(yolov5n, device):
    assert run_program(COMPARISON_PROGRAM, device, yolov5n).returncode == 0


@pytest.mark.slow
@pytest.mark.linux
@pytest.mark.parametrize("capability", [75, 86, 90])
def test_kernel_compiles_for_each_capability(capability, tmp_path, monkeypatch):
    import triton
    from triton.backends.compiler import GPUTarget

    from models.backends.triton_kernels import BLOCK_SIZE, bias_silu_kernel

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    signature = dict(zip(bias_silu_kernel.arg_names, ["*fp16", "*fp16", "i32", "i32", "constexpr"], strict=True))
    source = triton.compiler.ASTSource(bias_silu_kernel, signature, {"BLOCK_SIZE": BLOCK_SIZE})
    assert f"sm_{capability}" in triton.compile(source, target=GPUTarget("cuda", capability, 32)).asm["ptx"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="Triton runs here")
def test_unfused_network_runs_when_triton_is_unavailable(square_weights, monkeypatch, caplog):
    monkeypatch.setenv(fast_paths.FAST_PATHS_ENV_VAR, "kernels")
    assert len(Detector(square_weights, imgsz=128, device="cpu", backend="torch")(TWO_SQUARES)) == 2
    assert caplog.text.count("the GPU path 'kernels' is disabled") == 1
