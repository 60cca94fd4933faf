"""TensorFlow Lite exports of YOLOv5 and Ultralytics, which OpenVINO reads."""

import io
import json
import zipfile
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from ...backends.openvino_rewrites import get_input_node, is_node_type
from ...backends.openvino_runtime import import_openvino
from ...base import ExecutionContext, Model, RuntimeConfig
from ...errors import ModelError
from ...ops import Array, Pair
from ...prediction import Prediction
from ...weights.checkpoint import ModelFile, validate_weights_content
from .graph_edits import read_openvino_thresholds
from .layouts import are_normalized_boxes
from .metadata_yaml import MAX_METADATA_BYTES
from .model import MASK_COEFFICIENT_COUNT, ExportedModel, ExportMetadata, parse_literal
from .readers import append_cpu_only_hint, create_dense_runtime, get_input_shape, read_network, validate_fixed_shape

MAX_NORMALIZED_COORDINATE = 4  # a box can exceed the image; in pixels, a grid's boxes reach far higher values
LAYOUT_OPERATIONS = ("Convert", "Transpose", "Reshape")  # that OpenVINO may place between a port and its quantization


class TfliteModel(ExportedModel):
    """Most TFLite exports give coordinates as fractions of the input size, so that int8 can share one scale."""

    is_channels_last = True  # the file's own input layout, which identifies the exporter
    _scale_to_pixels: Array | None = None  # broadcasts over the table of boxes

    def _identify_layout(self, context: ExecutionContext, probe_image: Array, size: Pair) -> None:
        output, *_ = context({"images": self._prepare_batch(probe_image[None])}).values()
        if output.ndim == 3:
            self._scale_to_pixels = self._compute_scale_to_pixels(output[0], size)
        super()._identify_layout(partial(self._run_in_pixels, context), probe_image, size)

    def _compute_scale_to_pixels(self, output: Array, size: Pair) -> Array | None:
        """The factor for each value of a box, given the 2-D `output` for an input of `size` (height, width)."""
        metadata = self._metadata
        has_box_columns = not metadata.is_end_to_end and len(output) < output.shape[1]
        table = output.T if has_box_columns else output
        is_rt_detr = metadata.get("head") == "RTDETRDecoder" or (
            metadata.is_ultralytics
            and not (has_box_columns or metadata.is_end_to_end)
            and are_normalized_boxes(table[:, :4])
        )
        # RT-DETR's layout is normalized in every format. Channels-first end-to-end exports give pixels.
        if is_rt_detr or (metadata.is_end_to_end and not self.is_channels_last):
            return None
        coordinate_groups = [np.array([[0, 1], [2, 3]])]  # the columns of each x and y
        if metadata.task == "pose":
            start = 6 if metadata.is_end_to_end else 4 + metadata.name_count
            step = metadata.infer_keypoint_shape(table.shape[1] - start)[1]
            coordinate_groups.append(np.arange(start, table.shape[1], step)[:, None] + [0, 1])
        scale = np.ones(table.shape[1], np.float32)
        for columns in coordinate_groups:
            if table[:, columns].max(initial=0) <= MAX_NORMALIZED_COORDINATE:  # early exporters kept pixels
                scale[columns] = size[::-1]
        return scale[:, None] if has_box_columns else scale

    def _run_in_pixels(self, context: ExecutionContext, inputs: dict[str, Array]) -> dict[str, Array]:
        outputs = context(inputs)
        if self._scale_to_pixels is not None:
            outputs[next(iter(outputs))] *= self._scale_to_pixels
        return outputs

    def predict(self, contexts: Sequence[ExecutionContext], images: Array, min_score: float) -> list[Prediction]:
        return super().predict([partial(self._run_in_pixels, contexts[0])], images, min_score)


def read_tflite(model_file: ModelFile, runtime_config: RuntimeConfig) -> Model:
    """Load a `.tflite` file. Raises ModelError if OpenVINO cannot read it or its input size is dynamic."""
    validate_weights_content(model_file.data)
    if b"edgetpu-custom-op" in model_file.data:
        raise ModelError("the model is compiled for an Edge TPU: pass the uncompiled int8 .tflite file")
    network, metadata = read_network(model_file.path), _read_metadata(model_file.data)
    shape = validate_fixed_shape(get_input_shape(network))
    is_channels_last = shape[3] in (1, 3)
    _dequantize_ports(network)
    network = _convert_to_channels_first(network, is_channels_last, ExportMetadata(metadata).is_ultralytics)
    runtime = create_dense_runtime(network, (model_file.digest,), ExportMetadata(metadata), runtime_config)
    weight_digests = {model_file.path: model_file.digest}
    model = TfliteModel(weight_digests, runtime, get_input_shape(network), metadata, runtime_config)
    model.is_channels_last = is_channels_last
    if model.has_nms:
        model.set_embedded_thresholds(read_openvino_thresholds(network))
    append_cpu_only_hint(model, runtime_config)
    return model


def _read_metadata(data: bytes) -> dict[str, Any]:
    """Exporters append a zip archive whose entry is JSON or a Python literal. Returns {} if there is none."""
    if not zipfile.is_zipfile(io.BytesIO(data)):
        return {}
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        entry = min(archive.infolist(), key=lambda entry: entry.filename != "metadata.json", default=None)
        if entry is None:
            return {}
        if entry.file_size > MAX_METADATA_BYTES:
            raise ModelError(f"the metadata is larger than the limit of {MAX_METADATA_BYTES >> 20} MB")
        text = archive.read(entry).decode(errors="replace")
    metadata = json.loads(text) if entry.filename == "metadata.json" else parse_literal(text)
    return metadata if isinstance(metadata, dict) else {}


def _dequantize_ports(network: Any) -> None:
    """Change integer inputs and outputs to float32 real values, in place.

    OpenVINO maps such a port with a FakeQuantize node, whose inputs 1 and 2 are the bounds that it reads and 3 and 4
    those that it writes. Using the real bounds on both sides keeps the rounding and drops the integer encoding.
    """
    float32 = import_openvino().Type.f32

    def copy_bounds(node: Any, source_port: int, target_port: int) -> None:
        if not is_node_type(node, "FakeQuantize"):
            raise ModelError("the model has an integer input or output without quantization parameters")
        for offset in range(2):
            node.input(target_port + offset).replace_source_output(node.input_value(source_port + offset))

    (parameter,) = network.get_parameters()
    if parameter.get_element_type().is_integral():
        pending = [parameter]
        while pending:
            for port in pending.pop().output(0).get_target_inputs():
                if port.get_node().get_type_name() in LAYOUT_OPERATIONS:
                    pending.append(port.get_node())
                else:
                    copy_bounds(port.get_node(), 3, 1)
        parameter.set_element_type(float32)
    for result in network.get_results():
        if result.get_element_type().is_integral():
            node = result
            while (node := get_input_node(node, 0)).get_type_name() in LAYOUT_OPERATIONS:
                if is_node_type(node, "Convert"):
                    node.set_destination_type(float32)
            copy_bounds(node, 1, 3)
    network.validate_nodes_and_infer_types()


def _convert_to_channels_first(network: Any, is_channels_last: bool, is_ultralytics: bool) -> Any:
    """Return `network` with an ONNX export's layouts: an NCHW input, and boxes before NCHW mask prototypes."""
    openvino = import_openvino()
    opset, (parameter,) = openvino.opset13, network.get_parameters()
    outputs = sorted(
        (result.input_value(0) for result in network.get_results()), key=lambda port: len(port.partial_shape)
    )
    if is_channels_last:
        batch, height, width, channels = parameter.get_partial_shape()
        images = opset.parameter(openvino.PartialShape([batch, channels, height, width]), parameter.get_element_type())
        parameter.output(0).replace(opset.transpose(images, [0, 2, 3, 1]).output(0))
        parameter = images
        for index, output in enumerate(outputs):
            shape = output.get_partial_shape()
            # YOLOv5's own graph transposes its prototypes.
            if len(shape) == 4 and (is_ultralytics or shape[1] != MASK_COEFFICIENT_COUNT):
                outputs[index] = opset.transpose(output, [0, 3, 1, 2]).output(0)
    return openvino.Model(outputs, [parameter])
