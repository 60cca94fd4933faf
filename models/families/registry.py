"""The model families and file formats. A reader's module is imported only when a file matches it."""

import importlib
from collections.abc import Callable
from typing import NamedTuple

from ..backends.devices import require_torch
from ..base import Model, RuntimeConfig
from ..errors import USE_PT_FILE_HINT, ModelError
from ..weights.checkpoint import ModelFile

UNSUPPORTED_FORMATS = {
    "TensorRT": (".engine", ".trt", ".plan"),
    "CoreML": (".mlmodel", ".mlpackage"),
    "TensorFlow": (".pb", ".h5", ".keras", "_saved_model", "_web_model"),
    "Paddle": (".pdmodel", ".pdiparams", "_paddle_model"),
    "NCNN": (".param", "_ncnn_model"),
}


class ModelFormat(NamedTuple):
    name: str
    matches: Callable[[ModelFile], bool]
    reader: str  # MODULE:FUNCTION in this package, which takes a `ModelFile` and `RuntimeConfig`
    requires_torch: bool = False

    def import_reader(self) -> Callable[[ModelFile, RuntimeConfig], Model]:
        if self.requires_torch:
            require_torch(self.name)
        module, _, function = self.reader.partition(":")
        return getattr(importlib.import_module(f".{module}", __package__), function)


def _is_hub_model(file: ModelFile) -> bool:
    is_hub_weights = file.has_suffix(".safetensors") or file.path.name.lower() == "pytorch_model.bin"
    return is_hub_weights or (file.path / "config.json").is_file()


def _is_two_input_onnx(file: ModelFile) -> bool:
    return file.has_suffix(".onnx") and b"\n\x11orig_target_sizes\x12" in file.data  # the name of a typed graph input


def _is_bare_onnx(file: ModelFile) -> bool:
    return file.has_suffix(".onnx") and file.data.rfind(b"\n\x05names\x12") < 0  # the key of a metadata entry


def _is_torchscript(file: ModelFile) -> bool:
    """TorchScript is executable, so the suffix must declare it.

    Raises ModelError for TorchScript with another suffix.
    """
    if file.checkpoint.is_torchscript and not file.has_suffix(".torchscript"):
        raise ModelError(
            "the file is a TorchScript program, which runs only if named *.torchscript: rename it if you trust it"
        )
    return file.checkpoint.is_torchscript


def _is_detr_checkpoint(file: ModelFile) -> bool:
    return "query_embed.weight" in file.state_dict or "detr.query_embed.weight" in file.state_dict


# The first match is used. Formats identified by file name precede those that parse the file as a PyTorch checkpoint.
MODEL_FORMATS = (
    ModelFormat("Hugging Face DETR", _is_hub_model, "detr.model:read_hub_directory"),
    ModelFormat("Darknet", lambda file: file.has_suffix(".weights", ".cfg"), "darknet.model:read_darknet"),
    ModelFormat("TFLite", lambda file: file.has_suffix(".tflite"), "exported.tflite:read_tflite"),
    ModelFormat("RT-DETR, D-FINE and DEIM ONNX", _is_two_input_onnx, "exported.realtime_detr:read_realtime_detr"),
    ModelFormat("YOLOX and other ONNX without names", _is_bare_onnx, "exported.yolox:read_bare_onnx"),
    ModelFormat("ONNX", lambda file: file.has_suffix(".onnx"), "exported.readers:read_onnx"),
    ModelFormat(
        "OpenVINO", lambda file: file.path.is_dir() or file.has_suffix(".xml"), "exported.readers:read_openvino"
    ),
    ModelFormat("TorchScript", _is_torchscript, "exported.torchscript:read_torchscript", requires_torch=True),
    ModelFormat("DETR", _is_detr_checkpoint, "detr.model:read_original_checkpoint"),
    ModelFormat("YOLO", lambda file: True, "yolo.model:read_yolo"),
)


def read_model(file: ModelFile, runtime_config: RuntimeConfig) -> Model:
    """Read `file` with the first format that matches. Raises ModelError for a format that lookonce does not run."""
    children = [child.name for child in file.path.iterdir()] if file.path.is_dir() else []
    for name, suffixes in UNSUPPORTED_FORMATS.items():
        if file.has_suffix(*suffixes) or any(child.endswith(suffixes) for child in children):
            raise ModelError(f"lookonce does not run {name} models: {USE_PT_FILE_HINT}")
    model_format = next(candidate for candidate in MODEL_FORMATS if candidate.matches(file))
    return model_format.import_reader()(file, runtime_config)
