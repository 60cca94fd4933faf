"""Files that are not usable models."""

import io
import os
import pickle
import random
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from models.api import ModelError, RuntimeConfig, load_model
from tests import checkpoints
from tests.checkpoints import ReduceCall, StubLayer
from tests.helpers import ROOT, assert_usage_error, run_cli, write_image


def assert_rejected(weights):
    """Assert that loading fails within memory and CPU limits, and return the error message."""

    def set_resource_limits():
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (2 << 30,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (20,) * 2)

    limits = {"preexec_fn": set_resource_limits} if sys.platform == "linux" else {}
    message = assert_usage_error("--weights", weights, "--device", "cpu", "--threads", 2, **limits)
    assert str(weights) in message
    return message


def build_zip(pickled, members=None):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_STORED if members else zipfile.ZIP_DEFLATED) as archive:
        for name, content in ({**(members or {}), "m/data.pkl": pickled}).items():
            archive.writestr(name, content)
    return data.getvalue()


def build_uncompressed_zip(pickled):
    return build_zip(pickled, {"m/version": "3"})


@pytest.mark.parametrize(
    ("name", "cause"), [("custom-layers.pt", "nn.modules.esp_head"), ("landmark-head.pt", "landmark")]
)
def test_unsupported_fork_models_are_rejected(testdata, name, cause):
    assert cause in assert_rejected(testdata / "checkpoints/unsupported" / name)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("m.pt", b"", "empty"),
        ("m.pt", b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"),
        ("m.onnx", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("m.pt", b"\n<!DOCTYPE html><title>404</title>", "HTML page"),
        ("m.pt", b"weights", "not a PyTorch checkpoint"),
        ("m.onnx", b"weights", "corrupt"),
        ("m.engine", b"x", "TensorRT models: pass the .pt"),
        ("m.tflite", b"x", "corrupt"),
        ("m.tflite", b"edgetpu-custom-op", "Edge TPU"),
        ("m.weights", b"\n<!DOCTYPE html>", "HTML page"),
        ("m_saved_model/saved_model.pb", b"x", "TensorFlow"),
        ("m.mlpackage/Manifest.json", b"x", "CoreML"),
        ("m_paddle_model/model.pdmodel", b"x", "Paddle"),
        ("m/config.json", b'{"model_type": "yolos"}', "yolos"),
        ("m.pt", build_uncompressed_zip(b"\x80\x02" + b"(" * 3_000_000), "limit"),
        ("m.pt", build_uncompressed_zip(b"\x80\x02})" + b"\x85" * 900_000 + b"Ns."), "no model"),
        ("m.pt", build_uncompressed_zip(b"\x80\x02}Nq\x00" + b"h\x00\x86q\x00" * 200 + b"Ns."), "no model"),
        ("m.pt", build_uncompressed_zip(b"\x80\x02Nr\xff\xff\xff\x7f."), "no model"),
        ("m.pt", build_uncompressed_zip(b"\x80\x04\x8e" + (1 << 60).to_bytes(8, "little")), "corrupt"),
        ("m.pt", build_zip(b"N" * (100 << 20)), "far more than weights need"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_non_model_files_are_rejected_with_cause(name, content, cause):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(content)
    assert cause in assert_rejected(name.partition("/")[0])


@pytest.mark.parametrize("zip_format", [True, False])
def test_truncated_checkpoint_is_rejected(zip_format):
    checkpoints.save_checkpoint(
        {"model": checkpoints.build_square_detector()}, "m.pt", _use_new_zipfile_serialization=zip_format
    )
    Path("m.pt").write_bytes(Path("m.pt").read_bytes()[:-2000])
    assert "truncated" in assert_rejected("m.pt")


def test_bare_state_dict_is_rejected():
    for content in (weights := checkpoints.build_square_detector().state_dict(), {"model": weights}):
        torch.save(content, "m.pt")
        assert "bare state dict" in assert_rejected("m.pt")


def test_pickle_globals_are_never_imported_or_called(model_arguments):
    Path("planted.py").write_text("open('imported', 'w')")
    extras = [ReduceCall("os.mkdir", "called"), ReduceCall("planted.anything")]
    checkpoints.save_checkpoint({"model": checkpoints.build_square_detector(), "extras": extras}, "m.pt")
    assert "1 red" in run_cli(*model_arguments, "--weights", "m.pt", "--source", write_image("a.png")).stdout
    Path("plain.pt").write_bytes(build_uncompressed_zip(b"cos\nmkdir\n(Vcalled\ntR."))
    with pytest.raises(ModelError):
        load_model(["plain.pt"], RuntimeConfig("cpu"))
    assert not Path("called").exists() and not Path("imported").exists()


def build_cyclic_layers():
    layer = nn.Sequential()
    layer._modules["0"] = layer
    return [layer]


def build_exponential_layers():
    layer = nn.ReLU()
    for _ in range(30):
        layer = nn.Sequential(layer, layer)
    return [layer]


def override_attributes(layer, **attributes):
    for name, value in attributes.items():
        setattr(layer, name, value)
    return [layer]


def build_oversized_weights():
    return override_attributes(nn.Conv2d(3, 3, 1), weight=nn.Parameter(torch.zeros(1).expand(1 << 20, 1 << 20, 1, 1)))


@pytest.mark.parametrize(
    ("layers", "cause"),
    [
        (lambda: [StubLayer("models.common.CBAM")], "unsupported layer type models.common.CBAM"),
        (lambda: [StubLayer("fork.Conv", conv=nn.Conv2d(3, 3, 1), act=nn.ReLU())], "fork.Conv"),
        (
            lambda: [StubLayer("models.common.Bottleneck", cv1=nn.ReLU(), cv2=nn.ReLU(), se=nn.ReLU())],
            "missing or unexpected children: se",
        ),
        (build_cyclic_layers, "nest"),
        (build_exponential_layers, "the limit of 20,000"),
        (build_oversized_weights, "more weights than the file holds"),
        (lambda: [nn.Upsample(scale_factor=1e6)], "scale_factor"),
        (lambda: [nn.Upsample(scale_factor=8) for _ in range(9)], "upsampling factor"),
        (lambda: [StubLayer("models.common.Concat", d=1, f=[-1, -1]) for _ in range(60)], "too many channels"),
        (lambda: override_attributes(nn.Conv2d(3, 3, 1), padding=(60, 60)), "padding (60, 60)"),
        (lambda: override_attributes(nn.ReLU(), f=5), "an earlier layer"),
        (lambda: [nn.Conv2d(7, 3, 1)], "takes 7 channels"),
        (lambda: [nn.Conv2d(3, 3, 1), nn.Conv2d(7, 3, 1)], "cannot be run"),
        (lambda: override_attributes(nn.Conv2d(3, 3, 1), bias=nn.Parameter(torch.full((3,), np.nan))), "NaN"),
    ],
)
def test_unknown_and_oversized_networks_are_rejected(layers, cause):
    checkpoints.save_checkpoint(
        {"model": checkpoints.build_detection_model(layers(), [nn.Conv2d(3, 6, 1)], ["a"])}, "m.pt"
    )
    assert cause in assert_rejected("m.pt")


@pytest.mark.slow
def test_mutated_pickles_load_or_raise_model_error(square_weights):
    with zipfile.ZipFile(square_weights) as archive:
        members = {"m/" + name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
    rng, error_count = random.Random(0), 0
    opcodes = [value for value in vars(pickle).values() if isinstance(value, bytes) and len(value) == 1]
    for _ in range(1500):
        data = bytearray(members["m/data.pkl"])
        offset = rng.randrange(len(data))
        data[offset : offset + rng.choice([0, 1, 1, 1, 9])] = rng.choice([*opcodes, rng.randbytes(1)])
        Path("m.pt").write_bytes(build_zip(bytes(data), members))
        try:
            load_model(["m.pt"], RuntimeConfig("cpu", "torch"))
        except ModelError as error:
            error_count += 1
            assert str(error).startswith("m.pt: ") and len(str(error)) < 400
    assert 500 < error_count < 1500


@pytest.mark.slow
@pytest.mark.parametrize("spare_megabytes", [4, 80, 160])
@pytest.mark.linux
def test_out_of_memory_is_not_reported_as_corrupt_file(spare_megabytes):
    layers = [nn.Conv2d(3, 2048, 8, 8), nn.Conv2d(2048, 2048, 2, padding=1)]
    checkpoints.save_checkpoint(
        {"model": checkpoints.build_detection_model(layers, [nn.Conv2d(2048, 6, 1)], ["a"])}, "m.pt"
    )
    script = f"""
import resource, sys, detect
from models.backends.openvino_runtime import import_openvino
import_openvino()
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + ({spare_megabytes} << 20),) * 2)
sys.exit(detect.main(["--weights", "m.pt", "--device", "cpu"]))
"""
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    process = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True, timeout=60
    )
    assert (process.returncode, process.stderr) == (2, "error: m.pt: there is too little memory to load the model\n")
