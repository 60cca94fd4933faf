"""Inspecting and editing an exported network's OpenVINO graph before it is compiled."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ...backends.openvino_rewrites import get_input_node, is_node_type
from ...backends.openvino_runtime import import_openvino

# The thresholds of an `nms=True` export, which its graph holds as constants and its metadata omits.

COMPARISONS = ("Greater", "GreaterEqual", "Less")
TORCH_COMPARISONS = ("aten::gt", "aten::ge", "aten::lt")


class EmbeddedThresholds(NamedTuple):
    confidence: float = 0.0  # no row at or below it is returned
    iou: float = 1.0  # rows with a higher IoU with a higher-scoring row are suppressed


def read_openvino_thresholds(network: Any) -> EmbeddedThresholds:
    """Find the thresholds in an OpenVINO graph."""
    operands: list[float] = []
    nms_ious: list[float] = []
    for node in network.get_ordered_ops():
        type_name = node.get_type_name()
        if type_name in COMPARISONS:
            operands += _read_openvino_scalar(node, 1)
        elif type_name == "NonMaxSuppression" and node.get_input_size() > 3:
            nms_ious += _read_openvino_scalar(node, 3)
    return _assign_thresholds(operands, nms_ious)


def read_torchscript_thresholds(graph: Any) -> EmbeddedThresholds:
    """Find the thresholds in an inlined TorchScript graph."""
    operands: list[Any] = []
    nms_ious: list[Any] = []
    for node in graph.nodes():
        if node.kind() in TORCH_COMPARISONS:
            operands.append(node.inputsAt(1).toIValue())
        elif node.kind() == "torchvision::nms":
            nms_ious.append(node.inputsAt(2).toIValue())
    return _assign_thresholds(
        *([value for value in values if isinstance(value, float)] for values in (operands, nms_ious))
    )


def _read_openvino_scalar(node: Any, port: int) -> list[float]:
    """The value at the input `port` as a list of one, or an empty list unless it is a scalar float constant."""
    source = node.input_value(port).get_node()
    while source.get_type_name() in ("Convert", "ConvertLike", "Reshape", "Squeeze", "Unsqueeze"):
        source = source.input_value(0).get_node()
    is_float = source.get_type_name() == "Constant" and source.get_element_type().is_real()
    return [float(source.get_data().item())] if is_float and source.get_data().size == 1 else []


def _assign_thresholds(operands: Sequence[float], nms_ious: Sequence[float]) -> EmbeddedThresholds:
    """`operands` are the constants of comparisons, in graph order.

    Scores are filtered first. Oriented boxes have no NMS operator: their overlaps are compared last.
    """
    fractions = [operand for operand in operands if 0 <= operand <= 1]
    confidence, iou = next(iter(fractions), 0.0), [1.0, *fractions[1:], *nms_ious][-1]
    return EmbeddedThresholds(float(f"{confidence:.3g}"), float(f"{iou:.3g}"))  # fp16 keeps three digits


# Edits to an export's OpenVINO graph before compilation.


def add_pixel_preprocessing(network: Any, float_input: bool = False, pixel_divisor: float = 255) -> Any:
    """Return a copy whose first input is NHWC, uint8 unless `float_input`, and is divided by `pixel_divisor`."""
    openvino = import_openvino()
    preprocessor = openvino.preprocess.PrePostProcessor(network.clone())
    preprocessor.input(0).tensor().set_element_type(openvino.Type.f32 if float_input else openvino.Type.u8).set_layout(
        openvino.Layout("NHWC")
    )
    preprocessor.input(0).model().set_layout(openvino.Layout("NCHW"))
    preprocessor.input(0).preprocess().convert_layout(openvino.Layout("NCHW")).convert_element_type(
        openvino.Type.f32
    ).scale(float(pixel_divisor))
    return preprocessor.build()


def preserve_slice_nodes(network: Any) -> None:
    """Work around OpenVINO removing a Slice from 0 that GatherElements reads, which causes a shape mismatch.

    One-to-one heads with masks, keypoints or angles end in this pattern. An identity operation separates the nodes.
    """
    for node in network.get_ops():
        if is_node_type(node, "GatherElements") and is_node_type(get_input_node(node, 0), "Slice"):
            sliced = node.input_value(0)
            node.input(0).replace_source_output(import_openvino().opset13.maximum(sliced, sliced).output(0))


def dequantize_weights(network: Any) -> None:
    """Replace 8-bit weights with float32 constants, in place, unless the activations are quantized too.

    OpenVINO would dequantize them at run time, and with several streams its convolutions then give wrong values.
    """
    nodes = network.get_ops()
    if any(is_node_type(node, "FakeQuantize") for node in nodes):
        return
    for node in nodes:
        source = get_input_node(node, 0) if is_node_type(node, "Convert") else node
        if source is not node and is_node_type(source, "Constant") and is_8_bit(source):
            values = source.get_data().astype(node.get_element_type().to_dtype())
            node.output(0).replace(import_openvino().opset13.constant(values).output(0))


def is_8_bit(node: Any) -> bool:
    return node.get_output_element_type(0).to_string() in ("i8", "u8")


def remove_prototype_outputs(network: Any) -> None:
    """Replace each prototype map with a 1x1 constant. The channel count is kept, since it determines the row width."""
    for result in network.get_results()[1:]:
        shape = result.get_input_partial_shape(0)
        if shape.rank == 4 and shape[1].is_static:
            placeholder = import_openvino().opset13.constant(np.zeros((1, shape[1].get_length(), 1, 1), np.float32))
            result.input(0).replace_source_output(placeholder.output(0))
    network.validate_nodes_and_infer_types()


def strip_yolov7_nms(network: Any) -> Any:
    """Cut a YOLOv7 `--end2end` network before its NMS, whose output lacks the class count. Others are unchanged."""
    shape = network.output(0).get_partial_shape()
    if (
        len(network.outputs) != 1
        or shape.rank != 2
        or not any(is_node_type(node, "NonMaxSuppression") for node in network.get_ops())
    ):
        return network
    for node in network.get_ordered_ops():
        is_level_concat = (
            is_node_type(node, "Concat") and node.get_output_partial_shape(0).rank == 3 and node.get_axis() == 1
        )
        if is_level_concat and all(is_node_type(port.get_node(), "Reshape") for port in node.input_values()):
            return import_openvino().Model([node], network.get_parameters())
    return network
