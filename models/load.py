"""Loading a model from `--weights`, and validating it against the options."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, cast

from .backends.devices import is_installed
from .backends.factory import uses_openvino
from .base import Model, RuntimeConfig
from .errors import ModelError, wrap_model_errors
from .families.registry import read_model
from .weights.checkpoint import ModelFile, get_dict_entries
from .weights.download import resolve_weights_path

TASK_OUTPUT_DESCRIPTIONS = {
    "detect": "axis-aligned boxes",
    "segment": "masks",
    "pose": "keypoints",
    "obb": "oriented boxes",
    "classify": "classes for the whole image",
    "panoptic": "panoptic segments",
}
OPTION_REQUIREMENTS = {  # the model type that each option needs
    "augment": "a YOLO .pt file or Darknet weights",
    "visualize": "a .pt file, Darknet weights or DETR, not an export",
    "update": "a YOLO .pt file",
    "decoder_layers": "DETR, or the .pt file of an RT-DETR",
}


def load_model(weights: Sequence[str], runtime_config: RuntimeConfig) -> Model:
    """Load a model, or an ensemble if `weights` has several entries.

    Args:
        weights: Paths, URLs, official names or Hugging Face hub ids. Remote weights are downloaded once.
        runtime_config: The device, backend and inference options.

    Returns:
        A model that has passed a validation run or, with `int8`, an uncalibrated `QuantizableModel`.

    Raises:
        ModelError: A file is missing, corrupt or unsupported, or does not support `runtime_config`.
    """
    if runtime_config.int8:
        _validate_int8_support(runtime_config)
    uses_openvino(runtime_config)  # report an invalid device first, without a file name in the message
    members = []
    for path in map(resolve_weights_path, weights):
        with wrap_model_errors(path):
            model = read_model(ModelFile(path), runtime_config)
            _validate_runtime_config(model, runtime_config, in_ensemble=len(weights) > 1)
            if not runtime_config.int8:
                model.validate_inference(model.get_session_count(runtime_config.concurrency))
            _validate_task(model, runtime_config.task)
        members.append(model)
    if len(members) > 1:
        from .families.yolo.model import Ensemble, YoloModel

        model = Ensemble(cast(list[YoloModel], members))
    if runtime_config.int8:
        from .quantization import QuantizableModel

        return QuantizableModel(model, runtime_config)
    return model


def load_model_cached(weights: Sequence[str], runtime_config: RuntimeConfig) -> Model:
    """Like `load_model`, but reuse the last model if the arguments and the files' signatures are unchanged."""
    paths = tuple(map(resolve_weights_path, weights))
    with wrap_model_errors(", ".join(map(str, paths))):
        files = [file for path in paths for file in (path.iterdir() if path.is_dir() else _list_model_files(path))]
        file_signatures = tuple(map(_get_file_signature, files))
    return _load_by_signature(tuple(map(str, paths)), runtime_config, file_signatures)


def read_network_yaml(weights: str) -> dict[str, Any]:
    """Return the model YAML that a YOLO `.pt` checkpoint was built from. It is empty for any other file."""
    from .families.yolo.network import find_model

    path = resolve_weights_path(weights)
    if path.suffix.lower() != ".pt":
        return {}
    with wrap_model_errors(path):
        return get_dict_entries(find_model(ModelFile(path).checkpoint.root).state.get("yaml"))


@lru_cache(maxsize=1)
def _load_by_signature(weights: tuple[str, ...], runtime_config: RuntimeConfig, file_signatures: object) -> Model:
    """`file_signatures` is only part of the cache key."""
    return load_model(weights, runtime_config)


def _get_file_signature(path: Path) -> tuple[int, ...]:
    """Include mtime and ctime: a copy may preserve mtime, and on Windows ctime is the creation time."""
    file_stat = path.stat()
    return file_stat.st_dev, file_stat.st_ino, file_stat.st_size, file_stat.st_mtime_ns, file_stat.st_ctime_ns


def _list_model_files(path: Path) -> list[Path]:
    if path.suffix.lower() == ".onnx":
        return [path, *filter(Path.exists, _list_onnx_external_files(path, _get_file_signature(path)))]
    if path.suffix.lower() == ".weights":
        return [path, *filter(Path.exists, sorted([*path.parent.glob("*.cfg"), *path.parent.glob("*.names")]))]
    sidecar_paths = [path.with_suffix(".bin"), path.with_suffix(".yaml")]
    sidecar_paths += [path.with_name("config.json"), path.with_name("metadata.yaml")]
    return [path, *filter(Path.exists, sidecar_paths)]


@lru_cache(maxsize=1)
def _list_onnx_external_files(path: Path, file_signature: object) -> list[Path]:
    from .families.exported.external_data import find_external_data_files

    return list(find_external_data_files(path, path.read_bytes()).values())


def _validate_int8_support(runtime_config: RuntimeConfig) -> None:
    if runtime_config.backend == "torch" or not is_installed("openvino"):
        raise ModelError("--int8 runs on OpenVINO: install the openvino package, and omit --backend torch")
    if runtime_config.device.lower() not in ("", "cpu", "none") or not uses_openvino(runtime_config):
        raise ModelError("--int8 is for CPUs: on a GPU use --half, or else add --device cpu")
    if not is_installed("nncf"):
        raise ModelError("--int8 needs nncf: run `python -m utils.install_light int8` in lookonce's directory")


def _validate_task(model: Model, expected_task: str | None) -> None:
    """Call this after the validation run, which determines an export's task."""
    if expected_task and expected_task != model.config.task:
        raise ModelError(
            f"the model outputs {TASK_OUTPUT_DESCRIPTIONS[model.config.task]}, not the "
            f"{TASK_OUTPUT_DESCRIPTIONS[expected_task]} of --task {expected_task}"
        )


def _validate_runtime_config(model: Model, runtime_config: RuntimeConfig, in_ensemble: bool) -> None:
    if in_ensemble:
        from .families.yolo.model import YoloModel

        if not isinstance(model, YoloModel):
            raise ModelError("an ensemble needs YOLO .pt files or Darknet weights")
    if runtime_config.int8:
        from .families.exported.model import ExportedModel

        if isinstance(model, ExportedModel) or model.config.task == "panoptic":
            raise ModelError("--int8 needs a YOLO .pt file, Darknet weights or DETR, not an export or a panoptic model")
    for name, requirement in OPTION_REQUIREMENTS.items():
        if getattr(runtime_config, name) and name not in model.supported_options:
            raise ModelError(f"--{name.replace('_', '-')} needs {requirement}")
