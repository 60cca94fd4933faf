"""Readers for ONNX files and OpenVINO directories."""

import hashlib
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

from ...backends.devices import is_installed, resolve_devices
from ...backends.onnx_runtime import DnnRuntime, OnnxRuntime, has_onnxruntime_cuda
from ...base import Model, Runtime, RuntimeConfig
from ...errors import USE_PT_FILE_HINT, ModelError
from ...files import compute_file_digest
from ...weights.checkpoint import ModelFile, validate_weights_content
from .external_data import find_external_data_files
from .graph_edits import (
    add_pixel_preprocessing,
    dequantize_weights,
    is_8_bit,
    preserve_slice_nodes,
    read_openvino_thresholds,
    remove_prototype_outputs,
    strip_yolov7_nms,
)
from .metadata_yaml import read_metadata_yaml
from .model import ExportedModel, ExportMetadata

OPENVINO_FRONTENDS = {".onnx": "onnx", ".tflite": "tflite", ".xml": "ir"}


class OnnxSource:
    """An ONNX file with its external data, and the choice of a runtime for it."""

    def __init__(self, model_file: ModelFile, runtime_config: RuntimeConfig) -> None:
        validate_weights_content(model_file.data)
        self.runtime_config, self._path = runtime_config, model_file.path
        self.weight_digests = {model_file.path: model_file.digest}
        external_files = find_external_data_files(model_file.path, model_file.data)
        self._sidecar_digests = {name: compute_file_digest(path) for name, path in external_files.items()}
        self._cache_key = (model_file.digest, *self._sidecar_digests.values())
        self._device = resolve_devices(runtime_config.device)[0]
        self._is_on_gpu = self._device.startswith("cuda") and has_onnxruntime_cuda()
        self._uses_openvino = not (runtime_config.dnn or self._is_on_gpu) and is_installed("openvino")

    @cached_property
    def network(self) -> Any:
        """The OpenVINO graph. Raises ModelError if OpenVINO is missing or cannot read the file."""
        return read_network(self._path)

    def create_runtime(self, pixel_divisor: float = 255, float_input: bool = False) -> Runtime:
        """Create a runtime for the unmodified graph.

        Its NHWC input, uint8 unless `float_input`, is divided by `pixel_divisor`.
        """
        if self._uses_openvino:
            key = (self._cache_key, pixel_divisor, float_input)
            return _create_openvino_runtime(
                self.network,
                key,
                lambda: add_pixel_preprocessing(self.network, float_input, pixel_divisor),
                self.runtime_config,
            )
        if self.runtime_config.dnn:
            return DnnRuntime(self._path, self.runtime_config, pixel_divisor)
        return OnnxRuntime(self._path, self._device if self._is_on_gpu else "cpu", self.runtime_config, pixel_divisor)

    def build_model(self) -> Model:
        """Build the model, treating the file as a YOLOv5 or Ultralytics export."""
        digests, runtime_config = self.weight_digests, self.runtime_config
        if runtime_config.dnn:
            get_input_shape(self.network)  # reports a corrupt file more clearly than OpenCV does
        runtime = None if self._uses_openvino else self.create_runtime()
        if isinstance(runtime, OnnxRuntime):
            model = ExportedModel(digests, runtime, runtime.input_shape, runtime.metadata, runtime_config)
        else:
            network = self.network
            runtime_info = network.get_rt_info("framework").astype(dict) if network.has_rt_info("framework") else {}
            metadata = {key: getattr(value, "value", value) for key, value in runtime_info.items()}
            if runtime:
                model = ExportedModel(digests, runtime, get_input_shape(network), metadata, runtime_config)
            else:
                model = _build_openvino_model(digests, network, self._cache_key, metadata, runtime_config)
        if model.has_nms and is_installed("openvino"):
            model.set_embedded_thresholds(read_openvino_thresholds(self.network))
        return self.attach_file_info(model)

    def attach_file_info(self, model: Model) -> Model:
        """Set `model`'s sidecar digests, note in its description why a requested GPU is unused, and return it."""
        if self._device != "cpu" and "CUDA" not in model.description:
            model.description += f" (not on the GPU: {_format_gpu_hint(self._device, self.runtime_config)})"
        model.sidecar_digests = self._sidecar_digests
        return model


def read_onnx(model_file: ModelFile, runtime_config: RuntimeConfig) -> Model:
    return OnnxSource(model_file, runtime_config).build_model()


def append_cpu_only_hint(model: Model, runtime_config: RuntimeConfig) -> None:
    """If a GPU was requested, append to `model.description` that this OpenVINO-only model runs on the CPU."""
    if resolve_devices(runtime_config.device) != ["cpu"]:
        model.description += f" (not on the GPU: {USE_PT_FILE_HINT})"


def _format_gpu_hint(device: str, runtime_config: RuntimeConfig) -> str:
    if not device.startswith("cuda"):
        return USE_PT_FILE_HINT
    if not has_onnxruntime_cuda():
        return "install onnxruntime-gpu and drop --dnn" if runtime_config.dnn else "install onnxruntime-gpu"
    return "drop --dnn" if runtime_config.dnn else "onnxruntime-gpu could not start CUDA"


def read_openvino(model_file: ModelFile, runtime_config: RuntimeConfig) -> Model:
    path = model_file.path
    xml_path = min(path.glob("*.xml"), default=None) if path.is_dir() else path
    if xml_path is None:
        raise ModelError("the directory contains neither an OpenVINO .xml nor a DETR config.json")
    digest = hashlib.sha256(xml_path.read_bytes() + xml_path.with_suffix(".bin").read_bytes()).hexdigest()
    metadata_path = next(
        filter(Path.exists, [xml_path.with_suffix(".yaml"), xml_path.with_name("metadata.yaml")]), None
    )
    metadata = read_metadata_yaml(metadata_path) if metadata_path else {}
    network = read_network(xml_path)
    model = _build_openvino_model({path: digest}, network, (digest,), metadata or {}, runtime_config)
    if model.has_nms:
        model.set_embedded_thresholds(read_openvino_thresholds(network))
    append_cpu_only_hint(model, runtime_config)
    model.sidecar_digests = {metadata_path.name: compute_file_digest(metadata_path)} if metadata_path else {}
    return model


def read_network(path: Path) -> Any:
    if not is_installed("openvino"):
        raise ModelError("reading this format needs the openvino package: run `pip install openvino`")
    from ...backends.openvino_runtime import import_openvino

    # Without an explicit frontend, OpenVINO tries every one on a corrupt file, and some of them print errors.
    manager = import_openvino().frontend.FrontEndManager()
    reader = manager.load_by_framework(OPENVINO_FRONTENDS[path.suffix.lower()])
    try:
        return reader.convert(reader.load(str(path)))
    except Exception as error:  # each frontend has its own exception types
        raise ModelError("the file is truncated, corrupt or not a model that OpenVINO reads") from error


def get_input_shape(network: Any) -> list[int]:
    if len(network.inputs) != 1:
        raise ModelError(f"expected one image input, got {len(network.inputs)} inputs")
    return get_port_shape(network.input())


def validate_fixed_shape(shape: list[int]) -> list[int]:
    """Return the input `shape`. Raises ModelError unless it has four axes, of which only the batch may be dynamic."""
    if len(shape) != 4 or min(shape[1:]) < 1:
        raise ModelError(f"the input shape is {shape}; expected a batch of images of a fixed size")
    return shape


def get_port_shape(port: Any) -> list[int]:
    """The shape of an OpenVINO tensor, with -1 for a dynamic axis."""
    return [axis.get_length() if axis.is_static else -1 for axis in port.get_partial_shape()]


def _is_quantized(network: Any) -> bool:
    return any(map(is_8_bit, network.get_ops()))


def _create_openvino_runtime(
    network: Any, cache_key: tuple[object, ...], build_network: Callable[[], Any], runtime_config: RuntimeConfig
) -> Runtime:
    """A runtime for the edited copy of `network` that `build_network` returns. Its outputs keep their order."""
    from ...backends.openvino_runtime import OpenVinoRuntime

    def build_with_output_names(bf16: bool) -> Any:
        edited = build_network()
        dequantize_weights(edited)
        preserve_slice_nodes(edited)
        for index, port in enumerate(edited.outputs):
            port.get_tensor().set_names({f"result{index}"})
        return edited

    # An export decodes boxes inside its graph, where bf16 rounding would move them by a pixel or more.
    runtime = OpenVinoRuntime(cache_key, build_with_output_names, runtime_config._replace(half=False))
    if _is_quantized(network):
        runtime.description = runtime.description.replace("fp32", "int8")
    return runtime


def create_dense_runtime(
    network: Any, cache_key: tuple[str, ...], metadata: ExportMetadata, runtime_config: RuntimeConfig
) -> Runtime:
    """An OpenVINO runtime that computes every row of an export with one NCHW input."""
    boxes_only = runtime_config.task == "detect"

    def build_network() -> Any:
        # A YOLOv5 classifier's pixels are normalized beforehand.
        is_bare_classifier = network.output(0).get_partial_shape().rank == 2 and not metadata.is_ultralytics
        edited = add_pixel_preprocessing(network, float_input=is_bare_classifier)
        if boxes_only:
            remove_prototype_outputs(edited)
        return edited

    key = (cache_key, boxes_only, metadata.is_ultralytics)
    return _create_openvino_runtime(network, key, build_network, runtime_config)


def _build_openvino_model(
    weight_digests: dict[Path, str],
    network: Any,
    cache_key: tuple[str, ...],
    metadata: dict[str, Any],
    runtime_config: RuntimeConfig,
) -> ExportedModel:
    from ...backends.openvino_runtime import OpenVinoRuntime
    from .sparse_heads import SparseExportedModel, attach_sparse_head, find_head, matches_metadata

    shape, export_metadata = get_input_shape(network), ExportMetadata(metadata)
    can_be_sparse = not (export_metadata.is_end_to_end or export_metadata.task != "detect" or _is_quantized(network))
    if not export_metadata.name_count:
        network = strip_yolov7_nms(network)
    head = find_head(network, cache_key) if can_be_sparse else None
    if head and matches_metadata(head, export_metadata):
        runtime = OpenVinoRuntime(
            (cache_key, "sparse"),
            lambda bf16: add_pixel_preprocessing(attach_sparse_head(network, head)),
            runtime_config._replace(half=False),
        )
        return SparseExportedModel(weight_digests, runtime, shape, metadata, runtime_config, head)
    dense_runtime = create_dense_runtime(network, cache_key, export_metadata, runtime_config)
    return ExportedModel(weight_digests, dense_runtime, shape, metadata, runtime_config)
