"""Replacing a known head of an exported network with one that decodes only the cells above the score threshold."""

import json
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any, Self

import numpy as np

from ...backends.cache import CacheFile
from ...backends.openvino_ops import OpenVinoOps
from ...backends.openvino_rewrites import get_channel_bias, get_input_node, get_same_size_kernel, is_node_type
from ...backends.openvino_runtime import get_openvino_core, import_openvino
from ...base import ExecutionContext, Runtime, RuntimeConfig
from ...errors import ModelError
from ...layers import Convolution
from ...ops import Array, ConvParams, Pair, Tensor
from ...prediction import Prediction
from ..yolo.heads.anchor_based import AnchorHead
from ..yolo.heads.anchor_free import AnchorFreeHead
from ..yolo.heads.base import MAX_CLASSES, GridHead
from ..yolo.heads.branches import HeadBranch
from ..yolo.model import compute_min_logit
from ..yolo.torch_layers import ActivationLayer, Sequential
from .layouts import OutputLayout, prediction_to_table
from .model import ExportedModel, ExportMetadata

# The heads of .pt files, with weights from an export's OpenVINO graph.


class GraphConvolution(Convolution):
    """A 1x1 or 3x3 convolution with its bias, and its input and output tensors in the graph."""

    def __init__(self, weight: Array, bias: Array, source: Tensor, output: Tensor) -> None:
        self.weight_and_bias = weight, bias.ravel()
        self.shape, self.params = weight.shape, ConvParams(padding=(weight.shape[2] // 2,) * 2)
        self.source, self.output = source, output

    @classmethod
    def from_output(cls, output: Tensor) -> Self | None:
        node = output.get_node()
        weight = get_same_size_kernel(get_input_node(node, 0)) if is_node_type(node, "Add") else None
        bias = None if weight is None else get_channel_bias(node, len(weight))
        if weight is None or bias is None:
            return None
        return cls(weight, bias, get_input_node(node, 0).input_value(0), output)


class ExportedAnchorHead(AnchorHead):
    def __init__(self, output_convs: Sequence[GraphConvolution], strides: list[float], anchors: Array) -> None:
        """`anchors` is (levels, anchors, 2), in pixels."""
        self._convs, self.strides, self.anchors = list(output_convs), strides, anchors
        self._values_per_anchor = output_convs[0].shape[0] // anchors.shape[1]
        self.class_count = self._values_per_anchor - 5
        self.sources = [output_conv.source for output_conv in output_convs]


class ExportedBoxBranch(HeadBranch):
    def __init__(self, output_conv: GraphConvolution) -> None:
        self._output_conv, self._stem, self.output_channels = output_conv, Sequential([]), output_conv.shape[0]
        self._convs, self.source = [], output_conv.source
        second = _match_silu_conv3x3(output_conv.source)
        first = _match_silu_conv3x3(second.source) if second else None
        if first and second:
            self._convs = [(conv, ActivationLayer("silu")) for conv in (first, second)]
            self._stem, self.source = Sequential(map(Sequential, self._convs)), first.source


class ExportedAnchorFreeHead(AnchorFreeHead):
    def __init__(
        self, boxes: Sequence[GraphConvolution], classes: Sequence[GraphConvolution], strides: list[float]
    ) -> None:
        branches = [ExportedBoxBranch(output_conv) for output_conv in boxes]
        self._box_branches, self.strides = list(branches), strides
        self.anchors = np.zeros((len(strides), 1, 2), np.float32)
        self._class_branches = [lambda ops, x, output_conv=output_conv: output_conv.output for output_conv in classes]  # type: ignore[misc]
        self._bin_count, self.class_count = boxes[0].shape[0] // 4, classes[0].shape[0]
        self.sources = [branch.source for branch in branches]


ExportedHead = ExportedAnchorHead | ExportedAnchorFreeHead


def decode_head_outputs(head: GridHead, outputs: dict[str, Array], batch_size: int) -> list[Prediction]:
    """Decode each level's cells and logits into one prediction for each of `batch_size` images."""
    table, image_ids = head.decode_levels(outputs)
    return Prediction(table[:, :4], table[:, 4], table[:, 5:]).split_by_image(image_ids, batch_size)


def _match_silu_conv3x3(output: Tensor) -> GraphConvolution | None:
    """Return the 3x3 convolution whose SiLU is `output`, or None."""
    node = output.get_node()
    conv = GraphConvolution.from_output(node.input_value(0)) if _is_silu(node) else None
    return conv if conv and conv.shape[2] == 3 else None


def _is_silu(node: Any) -> bool:
    if is_node_type(node, "Multiply") and is_node_type(get_input_node(node, 1), "Sigmoid"):
        return bool(get_input_node(node, 1).input_value(0) == node.input_value(0))
    return is_node_type(node, "Swish") and node.get_input_size() == 1


# Detecting a known head at the end of an export, so that only selected rows are decoded.

# Exporters express the decoding in many ways, so the nodes are not pattern-matched. The graph is cut after its last
# convolutions, and a head is accepted only if it decodes random logits to the same values as the rest of the graph.

MAX_OUTPUT_ELEMENTS = 50_000_000  # verification keeps several copies of the output; YOLOv5 at 1280 has 9 million
DECODE_TOLERANCE = 1e-5  # relative to the value or the input side: a few float32 roundings


def find_head(network: Any, cache_key: tuple[str, ...]) -> ExportedHead | None:
    """Return the network's verified head, or None. `cache_key` identifies the network in the cache.

    A static-shape `network` is constant-folded in place.
    """
    ports = [*network.inputs, *network.outputs]
    if len(ports) != 2 or any(port.get_partial_shape().is_dynamic for port in ports):
        return None
    if len(ports[0].shape) != 4 or len(ports[1].shape) != 3 or math.prod(ports[1].shape) > MAX_OUTPUT_ELEMENTS:
        return None
    import_module("openvino.passes").ConstantFolding().run_on_model(network)
    output_convs = _find_output_convolutions(network)
    if not output_convs:
        return None
    strides = [ports[0].shape[2] / output_conv.output.shape[2] for output_conv in output_convs]
    entry = CacheFile(cache_key, "head")
    if cached := entry.read():
        anchors = json.loads(bytes(cached))
    else:
        anchors = None
        with suppress(RuntimeError, ValueError, IndexError):  # the shapes belong to an unknown head
            anchors = _verify_head_decoding(network, output_convs, strides)
        entry.write(json.dumps(anchors).encode())
    return None if anchors is None else _build_exported_head(output_convs, strides, anchors)


def _build_exported_head(
    output_convs: list[GraphConvolution], strides: list[float], anchors: list[Any]
) -> ExportedHead:
    if anchors:
        return ExportedAnchorHead(output_convs, strides, np.array(anchors, np.float32))
    return ExportedAnchorFreeHead(output_convs[::2], output_convs[1::2], strides[::2])


def _find_output_convolutions(network: Any) -> list[GraphConvolution]:
    """Return the 1x1 convolutions that produce the output, finest first, or [] if the output has other sources."""
    output_convs, visited, pending = [], set(), [network.get_result().input_value(0)]
    while pending:
        output = pending.pop()
        node = output.get_node()
        if node.get_name() in visited:
            continue
        visited.add(node.get_name())
        conv = GraphConvolution.from_output(output)
        if node.get_type_name() == "Parameter" or (conv and conv.shape[2] != 1):
            return []
        if conv:
            output_convs.append(conv)
        else:
            pending += reversed(node.input_values())
    return sorted(output_convs, key=lambda output_conv: -output_conv.output.shape[2])


def _verify_head_decoding(network: Any, output_convs: list[GraphConvolution], strides: list[float]) -> list[Any] | None:
    """Return each level's anchors in pixels, [] for an anchor-free head, or None if the decoding differs."""
    rng = np.random.default_rng(0)
    maps = [rng.uniform(-8, 8, output_conv.output.shape).astype(np.float32) for output_conv in output_convs]
    for logits in maps:
        logits[0, :, 0, 0] = 0  # zero logits decode to the anchor's size
    tables = _decode_in_graph(network, output_convs, maps)

    anchor_free = len(set(strides)) < len(strides)  # boxes and classes have separate branches
    if anchor_free:
        anchors, anchor_count = [], 1
        maps = [np.concatenate(pair, 1) for pair in zip(maps[::2], maps[1::2], strict=True)]
    else:
        anchor_count = output_convs[0].shape[0] // tables.shape[2]
        sizes = [math.prod(logits.shape[2:]) for logits in maps for _ in range(anchor_count)]
        anchors = tables[0, np.cumsum([0, *sizes[:-1]]), 2:4].reshape(len(maps), anchor_count, 2).tolist()
    outputs: dict[str, Array] = {}
    for level, logits in enumerate(maps):
        cells = np.argwhere(np.ones((len(logits), anchor_count, *logits.shape[2:]), bool))
        outputs |= {f"cells{level}": cells, f"logits{level}": logits[cells[:, 0], :, cells[:, 2], cells[:, 3]]}
    head = _build_exported_head(output_convs, strides, anchors)
    actual = np.array(
        [prediction_to_table(prediction, anchor_free) for prediction in decode_head_outputs(head, outputs, len(tables))]
    )
    expected = tables.swapaxes(1, 2) if anchor_free else tables
    scale = np.ones(actual.shape[2], np.float32)
    scale[:4] = max(network.input().shape)
    is_equal = actual.shape == expected.shape and np.allclose(
        actual / scale, expected / scale, DECODE_TOLERANCE, DECODE_TOLERANCE
    )
    return anchors if is_equal else None


def _decode_in_graph(network: Any, output_convs: list[GraphConvolution], maps: list[Array]) -> Array:
    """Compute the network's output with `maps` substituted for the outputs of `output_convs`."""
    openvino, clone = import_openvino(), network.clone()
    nodes = {node.get_friendly_name(): node for node in clone.get_ops()}
    inputs = [openvino.opset13.parameter(logits.shape, np.float32) for logits in maps]
    for output_conv, parameter in zip(output_convs, inputs, strict=True):
        nodes[output_conv.output.get_node().get_friendly_name()].output(0).replace(parameter.output(0))
    config = {"INFERENCE_PRECISION_HINT": "f32", "NUM_STREAMS": 0, "INFERENCE_NUM_THREADS": 1}
    decoder = get_openvino_core().compile_model(openvino.Model(clone.get_results(), inputs), "CPU", config)
    return np.asarray(decoder(maps)[0])


# An export with a known head computes rows only for cells that may pass the threshold, as a .pt file does.

PROBE_MIN_SCORE = 0.25  # arbitrary, since NaN passes any threshold


class SparseExportedModel(ExportedModel):
    def __init__(
        self,
        weight_digests: dict[Path, str],
        runtime: Runtime,
        input_shape: Sequence[int],
        metadata: Mapping[str, Any],
        runtime_config: RuntimeConfig,
        head: ExportedHead,
    ) -> None:
        super().__init__(weight_digests, runtime, input_shape, metadata, runtime_config)
        self._head = head

    def _identify_layout(self, context: ExecutionContext, probe_image: Array, size: Pair) -> None:
        """The head's decoding is already verified, so only check that the weights give finite outputs."""
        (prediction,) = self.predict([context], probe_image[None], PROBE_MIN_SCORE)
        if not np.isfinite(prediction_to_table(prediction, anchor_free=False)).all():
            raise ModelError("the model outputs NaN or infinity for the probe image")
        anchor_free = isinstance(self._head, ExportedAnchorFreeHead)
        self._apply_layout(OutputLayout("anchor-free" if anchor_free else "anchors", self._head.class_count))

    def predict(self, contexts: Sequence[ExecutionContext], images: Array, min_score: float) -> list[Prediction]:
        batch = self._prepare_batch(images)
        outputs = contexts[0]({"images": batch, "min_logit": np.array([compute_min_logit(min_score)], np.float32)})
        return decode_head_outputs(self._head, outputs, len(batch))[: len(images)]


def matches_metadata(head: ExportedHead, metadata: ExportMetadata) -> bool:
    """Return whether `head` agrees with `metadata`. If not, the dense output is needed to identify the layout."""
    fits_family = isinstance(head, ExportedAnchorFreeHead) or not metadata.is_ultralytics
    return fits_family and 0 < head.class_count <= MAX_CLASSES and metadata.name_count in (0, head.class_count)


def attach_sparse_head(network: Any, head: ExportedHead) -> Any:
    """Return a network that takes the images and "min_logit", and outputs each level's cells and logits."""
    opset = import_openvino().opset13
    ops, min_logit = OpenVinoOps(opset, reduced_precision=False), opset.parameter([1], np.float32, name="min_logit")
    results = []
    for level, x in enumerate(head.sources):
        for name, value in zip(("cells", "logits"), head.select_cells(ops, level, x, min_logit), strict=True):
            results.append(opset.result(value))
            results[-1].output(0).get_tensor().set_names({f"{name}{level}"})
    return import_openvino().Model(results, [*network.get_parameters(), min_logit])
