"""OpenVINO graph rewrites that compute the same values with less arithmetic or fewer copies.

OpenVINO's convolutions already run at the processor's peak rate, so other changes gain little. Merging parallel
convolutions, or another input layout, gains under 1%, and summing convolutions instead of concatenating their inputs 2%
at most. A rational approximation of SiLU would gain more, but needs a static graph, and its rounding then depends on
the input shape.
"""

import math
from contextlib import suppress
from typing import Any

import numpy as np

from ..ops import Array, Tensor
from .openvino_ops import OpenVinoOps

# A 3x3 convolution with a quarter of the multiplications: Winograd's F(4x4, 3x3), as an OpenVINO graph.
#
# The feature map is split into overlapping tiles. Each is transformed, multiplied elementwise with the transformed
# kernel, and transformed back. The result differs only by float32 rounding.

OUTPUT_TILE_SIZE, INPUT_TILE_SIZE = 4, 6  # a 6x6 input tile gives 4x4 outputs
INTERPOLATION_POINTS = (0, 1, -1, 2, -0.5)  # less rounding error than the standard 0, 1, -1, 2, -2
OUT_OF_RANGE_INDEX = np.iinfo(np.int32).max  # Gather gives zeros for an index that is out of range


def convolve_winograd(opset: Any, x: Tensor, weight: Array) -> Tensor:
    """Convolve (batch, in_channels, height, width) with (out_channels, in_channels, 3, 3). Stride and padding: 1."""
    out_channels, in_channels = weight.shape[:2]
    point_count = INPUT_TILE_SIZE * INPUT_TILE_SIZE
    input_transform, output_transform = (
        np.linalg.inv(_make_vandermonde(INPUT_TILE_SIZE)).T,
        _make_vandermonde(OUTPUT_TILE_SIZE).T,
    )
    kernels = transform_kernels(weight)
    input_indices, output_indices = _compute_tile_indices(opset, opset.gather(opset.shape_of(x, "i32"), [0, 2, 3], 0))

    def reshape(y: Tensor, *shape: int) -> Tensor:
        return opset.reshape(y, np.array(shape), True)

    cells = reshape(OpenVinoOps(opset, reduced_precision=False).to_tokens(x), -1, in_channels)
    y = opset.matmul(
        _expand_to_2d(input_transform), reshape(opset.gather(cells, input_indices, 0), point_count, -1), False, False
    )
    y = opset.matmul(reshape(y, point_count, -1, in_channels), opset.constant(kernels), False, True)
    y = opset.matmul(_expand_to_2d(output_transform), reshape(y, point_count, -1), False, False)
    return opset.transpose(opset.gather(reshape(y, -1, out_channels), output_indices, 0), [0, 3, 1, 2])


def transform_kernels(weight: Array) -> Array:
    """Transform (out_channels, in_channels, 3, 3) kernels to (36, out_channels, in_channels)."""
    # In float32, rounding would depend on how BLAS partitions the work among its threads.
    exact = _expand_to_2d(_make_vandermonde(3)).astype(np.float64) @ weight.reshape(-1, 9).T
    return exact.astype(np.float32).reshape(INPUT_TILE_SIZE * INPUT_TILE_SIZE, *weight.shape[:2])


def _make_vandermonde(count: int) -> Array:
    """Return the matrix that evaluates a polynomial of `count` coefficients at INTERPOLATION_POINTS and infinity."""
    return np.vstack([np.vander(INTERPOLATION_POINTS, count, increasing=True), np.eye(count)[-1]])


def _expand_to_2d(matrix: Array) -> Array:
    return np.kron(matrix, matrix).astype(np.float32)


def _compute_tile_indices(opset: Any, grid_shape: Tensor) -> tuple[Tensor, Tensor]:
    """Return gather indices from cells to input tiles, and from output tiles to cells.

    `grid_shape` is (batch, height, width). Both results are built by rearranging a range, without index arithmetic,
    since OpenVINO does some integer arithmetic in float32.
    """

    def make_int_array(*values: int) -> Array:
        return np.array(values, np.int32)

    def make_range(stop: Tensor, step: int = 1) -> Tensor:
        return opset.range(np.int32(0), stop, np.int32(step), "i32")

    def make_index_grid(shape: Tensor) -> Tensor:
        return opset.reshape(make_range(opset.reduce_prod(shape, 0)), shape, False)

    cells = opset.pad(
        make_index_grid(grid_shape),
        make_int_array(0, 1, 1),
        make_int_array(0, OUTPUT_TILE_SIZE, OUTPUT_TILE_SIZE),
        "constant",
        np.int32(OUT_OF_RANGE_INDEX),
    )
    for axis in (2, 1):
        starts = make_range(opset.gather(grid_shape, axis, 0), OUTPUT_TILE_SIZE)
        cells = opset.gather(cells, opset.add(starts, make_int_array(*range(INPUT_TILE_SIZE))[:, None]), axis)
    cells = opset.transpose(cells, [1, 3, 0, 2, 4])  # point's row and column, image, tile's row and column

    tile_grid_shape = opset.gather(opset.shape_of(cells, "i32"), [2, 3, 4], 0)
    output_indices = opset.transpose(
        make_index_grid(opset.concat([make_int_array(OUTPUT_TILE_SIZE, OUTPUT_TILE_SIZE), tile_grid_shape], 0)),
        [2, 3, 0, 4, 1],
    )
    output_indices = opset.reshape(
        output_indices, opset.multiply(tile_grid_shape, make_int_array(1, OUTPUT_TILE_SIZE, OUTPUT_TILE_SIZE)), False
    )
    return cells, opset.slice(output_indices, make_int_array(0, 0, 0), grid_shape, make_int_array(1, 1, 1))


REFERENCE_INPUT_SHAPE = (1, 640, 640, 3)
# Within these limits, Winograd saves 6% for DETR and 3% for YOLOv5s. With 64 channels, tiling and untiling cost most of
# the saving: YOLOv8n gains 4% on mixed photos, needs 90 MB more, and is 7% slower on a single image.
WINOGRAD_MIN_CHANNELS = 96
WINOGRAD_MIN_CELLS = 1000  # smaller feature maps would save 2% more, but their 4x larger weights add 340 MB to YOLOv5l


def optimize_network(opset: Any, network: Any) -> None:
    """Rewrite `network` in place. Gains are estimated at REFERENCE_INPUT_SHAPE, so all image sizes get one network."""
    kernels = ((node, get_same_size_kernel(node)) for node in network.get_ordered_ops())
    convolutions = [(node, weight) for node, weight in kernels if weight is not None]
    wide_convolutions = [
        (node, kernel)
        for node, kernel in convolutions
        if kernel.shape[2] == 3 and min(kernel.shape[:2]) >= WINOGRAD_MIN_CHANNELS
    ]
    cell_counts = _count_reference_cells(network) if wide_convolutions else {}
    for node, weight in wide_convolutions:
        if cell_counts.get(node.get_friendly_name(), 0) >= WINOGRAD_MIN_CELLS:
            node.output(0).replace(convolve_winograd(opset, node.input_value(0), weight).output(0))
    for node, weight in convolutions:
        if weight.shape[2] == 1:
            _convolve_before_upsampling(opset, node, weight)
    for node in network.get_ordered_ops():
        if is_node_type(node, "VariadicSplit"):
            _convolve_each_split_part(opset, node)


def _count_reference_cells(network: Any) -> dict[str, int]:
    """Return each convolution's input cell count at REFERENCE_INPUT_SHAPE, by name, where it can be inferred."""
    resized = network.clone()
    declared_shape = resized.input(0).get_partial_shape()
    if len(declared_shape) == 4 and declared_shape[3] == 3:
        shape = [
            x.get_length() if x.is_static else length
            for x, length in zip(declared_shape, REFERENCE_INPUT_SHAPE, strict=True)
        ]
        with suppress(RuntimeError):  # an export may allow only some of the sizes that it declares
            resized.reshape({0: shape})
    shapes = {
        node.get_friendly_name(): node.get_input_partial_shape(0)
        for node in resized.get_ops()
        if is_node_type(node, "Convolution")
    }
    return {name: math.prod(list(shape.to_shape())[2:]) for name, shape in shapes.items() if shape.is_static}


def _convolve_before_upsampling(opset: Any, conv: Any, weight: Array) -> None:
    """Turn conv1x1(concat(upsample(a), b)) into upsample(conv1x1(a)) + conv1x1(b): a has a quarter of the cells."""
    concat, consumers = get_input_node(conv, 0), [port.get_node() for port in conv.output(0).get_target_inputs()]
    if not (
        is_node_type(concat, "Concat")
        and concat.get_axis() == 1
        and concat.get_input_size() == 2
        and len(consumers) == 1
    ):
        return
    upsample, bias_add = get_input_node(concat, 0), consumers[0]
    if not _is_nearest_2x_upsample(upsample) or get_channel_bias(bias_add, len(weight)) is None:
        return

    upsampled_weight, skip_weight = np.split(weight, [upsample.get_input_partial_shape(0)[1].get_length()], axis=1)
    low_resolution = opset.add(
        _convolve_pointwise(opset, upsample.input_value(0), upsampled_weight), bias_add.input_value(1)
    )
    upsampled = opset.interpolate(
        low_resolution, upsample.input_value(1), "nearest", "scales", None, None, "asymmetric", "floor"
    )
    bias_add.output(0).replace(
        opset.add(_convolve_pointwise(opset, concat.input_value(1), skip_weight), upsampled).output(0)
    )


def _convolve_each_split_part(opset: Any, split: Any) -> None:
    """Turn split(silu(conv1x1(x))) into one convolution for each part, since a split along channels is a copy."""
    activation, axis = get_input_node(split, 0), get_input_node(split, 1)
    if not (
        is_node_type(activation, "Swish")
        and len(activation.output(0).get_target_inputs()) == 1
        and is_node_type(axis, "Constant")
        and axis.get_data().item() == 1
        and is_node_type(bias_add := get_input_node(activation, 0), "Add")
        and (weight := get_same_size_kernel(conv := get_input_node(bias_add, 0))) is not None
        and weight.shape[2] == 1
        and (bias := get_channel_bias(bias_add, len(weight))) is not None
        and all(part.get_partial_shape()[1].is_static for part in split.outputs())
    ):
        return
    start = 0
    for part in split.outputs():
        channels = slice(start, start := start + part.get_partial_shape()[1].get_length())
        convolved = _convolve_pointwise(opset, conv.input_value(0), weight[channels])
        biased = opset.add(convolved, bias[:, channels].copy())
        part.replace(opset.swish(biased, *activation.input_values()[1:]).output(0))


def _convolve_pointwise(opset: Any, x: Tensor, kernel: Array) -> Tensor:
    return opset.convolution(x, opset.constant(np.array(kernel, order="C")), [1, 1], [0, 0], [0, 0], [1, 1])


def _is_nearest_2x_upsample(node: Any) -> bool:
    """Return whether `node` repeats each cell of a feature map twice along both axes."""
    if (
        not is_node_type(node, "Interpolate")
        or node.get_input_size() != 2
        or node.get_input_partial_shape(0)[1].is_dynamic
    ):
        return False
    expected_attributes = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    scales = _get_constant_input(node, 1)
    return (
        scales is not None
        and scales.tolist() == [1, 1, 2, 2]
        and expected_attributes.items() <= node.get_attributes().items()
    )


def get_same_size_kernel(node: Any) -> Array | None:
    """Return the weights if `node` is a 1x1 or 3x3 convolution that preserves the input size, and otherwise None."""
    weight = _get_constant_input(node, 1) if is_node_type(node, "Convolution") else None
    if weight is None or weight.shape[2:] not in ((1, 1), (3, 3)):
        return None
    steps, pads = {*node.get_strides(), *node.get_dilations()}, {*node.get_pads_begin(), *node.get_pads_end()}
    return weight if steps == {1} and pads == {weight.shape[2] // 2} else None


def get_channel_bias(node: Any, channels: int) -> Array | None:
    """Return the (1, `channels`, 1, 1) constant if `node` is a per-channel bias addition, and otherwise None."""
    bias = _get_constant_input(node, 1) if is_node_type(node, "Add") else None
    return bias if bias is not None and bias.shape == (1, channels, 1, 1) else None


def _get_constant_input(node: Any, port: int) -> Array | None:
    source = get_input_node(node, port)
    return (
        source.get_data() if is_node_type(source, "Constant") and source.get_element_type().to_dtype() == "f4" else None
    )


def get_input_node(node: Any, port: int) -> Any:
    return node.input_value(port).get_node()


def is_node_type(node: Any, type_name: str) -> bool:
    return node.get_type_name() == type_name
