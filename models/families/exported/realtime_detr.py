"""The ONNX exports of RT-DETR, D-FINE and DEIM, which take `images` and `orig_target_sizes`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...backends.openvino_rewrites import get_input_node, is_node_type
from ...base import ExecutionContext, Model, RuntimeConfig
from ...errors import ModelError
from ...ops import Array, Pair
from ...prediction import Prediction
from ...weights.checkpoint import ModelFile
from ..yolo.heads.base import MAX_CLASSES
from ..yolo.variants import IMAGENET_MEAN_STD
from .layouts import OutputLayout, identify_layout
from .model import ExportedModel
from .readers import OnnxSource, get_port_shape, validate_fixed_shape

INPUT_NAMES = ("images", "orig_target_sizes")
OUTPUT_NAMES = ("labels", "boxes", "scores")
DEFAULT_CONFIDENCE = 0.4  # that of D-FINE's and DEIM's inference scripts
VIT_PATCH_SIZE = 16


class RealtimeDetrModel(ExportedModel):
    """The graph selects its best (query, class) pairs, and scales their corners by `orig_target_sizes`."""

    def __init__(self, source: OnnxSource) -> None:
        network = source.network
        for ports, expected in ((network.inputs, INPUT_NAMES), (network.outputs, OUTPUT_NAMES)):
            if len(ports) != len(expected) or any(x not in port.names for x, port in zip(expected, ports, strict=True)):
                actual = tuple(min(port.names, default="") for port in ports)
                raise ModelError(f"expected the tensors {expected} of RT-DETR, D-FINE or DEIM, got {actual}")
        shape = validate_fixed_shape(get_port_shape(network.input(0)))
        if source.runtime_config.dnn:
            raise ModelError("--dnn needs an ONNX file with one input, and this one has two")
        self._size_dtype = network.input(1).get_element_type().to_dtype()
        self._normalizes_pixels = _has_vit_backbone(network)
        self._layout = OutputLayout("end-to-end", _infer_class_count(network, shape))
        runtime = source.create_runtime(float_input=self._normalizes_pixels)
        super().__init__(source.weight_digests, runtime, shape, {}, source.runtime_config)
        self.config.class_count, self.config.conf_thres = self._layout.class_count, DEFAULT_CONFIDENCE
        self.config.resize_mode, self.config.needs_nms = "stretch", False

    def _identify_layout(self, context: ExecutionContext, probe_image: Array, size: Pair) -> None:
        table = self._compute_tables(context, probe_image[None])[0]
        identify_layout(table, size, 0, self._layout.class_count, is_ultralytics=False, is_end_to_end=True)

    def _compute_tables(self, context: ExecutionContext, images: Array) -> Array:
        """(images, boxes, 6): corners in input pixels, score and class id."""
        batch = self._prepare_batch(images)
        if self._normalizes_pixels:
            mean, deviation = np.array(IMAGENET_MEAN_STD, np.float32)
            batch = (batch - 255 * mean) / deviation  # the runtime divides by 255
        sizes = np.tile(np.array(images.shape[2:0:-1], self._size_dtype), (len(batch), 1))  # width and height
        labels, boxes, scores = context(dict(zip(INPUT_NAMES, (batch, sizes), strict=True))).values()
        return np.concatenate([boxes, scores[..., None], labels[..., None]], axis=2, dtype=np.float32)[: len(images)]

    def predict(self, contexts: Sequence[ExecutionContext], images: Array, min_score: float) -> list[Prediction]:
        return [self._layout.decode_output(table, min_score)[0] for table in self._compute_tables(contexts[0], images)]


def _has_vit_backbone(network: Any) -> bool:
    """Return whether the network embeds patches, as DEIMv2 S to X do. Only those take ImageNet-normalized pixels.

    Raises ModelError if the graph does its own preprocessing, since its input range is then unknown.
    """
    consumers, pending = [], [network.input(0)]
    while pending:
        for node in (port.get_node() for port in pending.pop().get_target_inputs()):
            if is_node_type(node, "Convert"):
                pending.append(node.output(0))
            elif is_node_type(node, "Convolution"):
                consumers.append(node)
            elif not is_node_type(node, "ShapeOf"):
                raise ModelError(
                    f"the pixel range is unknown: expected a convolution as the first layer, got {node.get_type_name()}"
                )
    return any(list(node.get_strides()) == [VIT_PATCH_SIZE] * 2 for node in consumers)


def _infer_class_count(network: Any, input_shape: Sequence[int]) -> int:
    """The last axis of the (batch, queries, classes) tensor that `scores` is selected from."""
    static_network, batch_size = network.clone(), max(input_shape[0], 1)
    static_network.reshape({0: [batch_size, *input_shape[1:]], 1: [batch_size, 2]})
    node = static_network.output(OUTPUT_NAMES.index("scores")).get_node()
    while node.get_input_size() and (node.get_output_partial_shape(0).rank != 3 or is_node_type(node, "TopK")):
        node = get_input_node(node, 0)
    shape = get_port_shape(node.output(0))
    if len(shape) != 3 or not 0 < shape[2] <= MAX_CLASSES:
        raise ModelError(f"the scores come from a tensor of shape {shape}; expected batch x queries x classes")
    return shape[2]


def read_realtime_detr(model_file: ModelFile, runtime_config: RuntimeConfig) -> Model:
    """Load a two-input ONNX file. Raises ModelError unless it has the interface of these models' exporters."""
    source = OnnxSource(model_file, runtime_config)
    return source.attach_file_info(RealtimeDetrModel(source))
