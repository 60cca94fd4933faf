"""YOLOX's ONNX exports. They have no metadata and YOLOv5's output shape, so their graph identifies them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...backends.devices import is_installed
from ...backends.openvino_rewrites import get_input_node, is_node_type
from ...base import ExecutionContext, Model, RuntimeConfig
from ...errors import ModelError
from ...ops import Array, Pair
from ...prediction import Prediction
from ...weights.checkpoint import ModelFile
from .layouts import OutputLayout, are_xyxy_boxes
from .model import ExportedModel
from .readers import OnnxSource, get_input_shape, validate_fixed_shape

# The mean L1 norm of the first convolution's filters, with batch norm folded in, is inversely proportional to the
# scale of the training input. For 0 to 255 it is 0.26 to 0.63 in five trained YOLO models, and ImageNet normalization
# multiplies it by about 57.
MAX_STEM_FILTER_NORM = 4


class YoloxModel(ExportedModel):
    """Takes BGR from 0 to 255. A row is a cell's offset and log size, then objectness and class scores."""

    def __init__(self, source: OnnxSource, heads: Sequence[Any]) -> None:
        """`heads` are the nodes that `find_head_nodes` returns."""
        shape = validate_fixed_shape(get_input_shape(source.network))
        runtime = source.create_runtime(pixel_divisor=1)
        super().__init__(source.weight_digests, runtime, shape, {}, source.runtime_config)
        head_shapes = [[axis.get_length() for axis in list(node.get_output_partial_shape(0))[1:]] for node in heads]
        levels = []
        for _, height, width in sorted(head_shapes, reverse=True):
            rows, columns = np.indices((height, width)).reshape(2, -1)
            levels.append(np.column_stack([columns, rows, np.full(len(rows), shape[2] / height)]))
        self._cells = np.concatenate(levels, dtype=np.float32)  # (n, 3): column, row and stride
        self._layout = OutputLayout("anchors", head_shapes[0][0] - 5)
        self._is_decoded = any(is_node_type(node, "Exp") for node in source.network.get_ops())  # --decode_in_inference
        self.config.class_count = self._layout.class_count
        self.config.resize_mode, self.config.pad_to_size, self.config.fractional_padding = "top left", True, True

    def _identify_layout(self, context: ExecutionContext, probe_image: Array, size: Pair) -> None:
        outputs = list(context({"images": self._prepare_batch(probe_image[None])}).values())
        expected = [(self.config.fixed_batch_size or 1, len(self._cells), 5 + self._layout.class_count)]
        if (actual := [output.shape for output in outputs]) != expected:
            raise ModelError(f"the output shapes of YOLOX's head must be {expected}, got {actual}")
        if not np.isfinite(outputs[0]).all():
            raise ModelError("the model outputs NaN or infinity for the probe image")
        if self._is_decoded and are_xyxy_boxes(outputs[0][0]):
            raise ModelError("the model has YOLOX's head, but its boxes are corners, not centers and sizes")

    def _prepare_batch(self, images: Array) -> Array:
        return super()._prepare_batch(np.stack([images[..., channel] for channel in (2, 1, 0)], axis=-1))

    def predict(self, contexts: Sequence[ExecutionContext], images: Array, min_score: float) -> list[Prediction]:
        (outputs,) = contexts[0]({"images": self._prepare_batch(images)}).values()
        predictions = []
        for table in outputs[: len(images)].astype(np.float32, copy=False):
            indices = np.flatnonzero(~(table[:, 4] <= min_score))
            rows, cells = table[indices], self._cells[indices]
            if not self._is_decoded:
                rows[:, :2] = (rows[:, :2] + cells[:, :2]) * cells[:, 2:]
                rows[:, 2:4] = np.exp(rows[:, 2:4]) * cells[:, 2:]
            predictions.append(self._layout.decode_output(rows, min_score)[0])
        return predictions


def find_head_nodes(network: Any) -> list[Any]:
    """Return each level's Concat of 4 raw box channels, 1 objectness sigmoid and the class sigmoids."""

    def is_head(node: Any) -> bool:
        if not is_node_type(node, "Concat") or node.get_input_size() != 3 or node.get_axis() != 1:
            return False
        box_shape, objectness_shape = node.get_input_partial_shape(0), node.get_input_partial_shape(1)
        return (
            [get_input_node(node, port).get_type_name() for port in range(3)] == ["Add", "Sigmoid", "Sigmoid"]
            and box_shape.rank == 4
            and (box_shape[1], objectness_shape[1]) == (4, 1)
        )

    return list(filter(is_head, network.get_ops()))


def _validate_input_scale(network: Any) -> None:
    """Raise ModelError for weights trained on normalized pixels, which would silently detect nothing."""
    stem = next(node for node in network.get_ordered_ops() if is_node_type(node, "Convolution"))
    kernel = get_input_node(stem, 1)
    while not is_node_type(kernel, "Constant"):
        kernel = get_input_node(kernel, 0)
    filter_norm = np.abs(kernel.get_data().astype(np.float32)).sum((1, 2, 3)).mean()
    if filter_norm > MAX_STEM_FILTER_NORM:
        raise ModelError(
            "the model is a YOLOX for normalized pixels, as in YOLOX 0.1.0 and ByteTrack, and does not record which "
            "normalization: only YOLOX 0.1.1 or later, which takes values from 0 to 255, is supported"
        )


def read_bare_onnx(model_file: ModelFile, runtime_config: RuntimeConfig) -> Model:
    """Load an ONNX file without class names: as YOLOX if it has that head, and otherwise as any other export."""
    source = OnnxSource(model_file, runtime_config)
    heads = find_head_nodes(source.network) if is_installed("openvino") else []
    if not heads:
        return source.build_model()
    _validate_input_scale(source.network)
    return source.attach_file_info(YoloxModel(source, heads))
