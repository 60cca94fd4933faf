"""`Ops` that record an OpenVINO graph."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..ops import NEIGHBOR_OFFSETS, Activation, Array, ConvParams, Pair, Tensor


class OpenVinoOps:
    def __init__(self, opset: Any, reduced_precision: bool) -> None:
        self._opset = opset
        self._reduced_precision = reduced_precision

    def normalize_image(self, pixels: Tensor) -> Tensor:
        planes = self._opset.convert(self.permute(pixels, (0, 3, 1, 2)), np.float32)
        return self._opset.multiply(planes, np.float32(1 / 255))

    def constant(self, values: Array) -> Tensor:
        return self._opset.constant(np.ascontiguousarray(values))

    def size(self, x: Tensor, axis: int) -> int:
        output = x.output(0) if hasattr(x, "output") else x
        return int(output.get_partial_shape()[axis].get_length())

    def conv(self, x: Tensor, weight: Array, bias: Array, params: ConvParams) -> Tensor:
        convolve = self._opset.convolution if params.groups == 1 else self._opset.group_convolution
        y = convolve(
            x, self._make_grouped_kernel(weight, params), params.stride, params.padding, params.padding, params.dilation
        )
        return self.add(y, self.constant(bias.reshape(1, -1, 1, 1)))

    def conv_activate(self, x: Tensor, weight: Array, bias: Array, params: ConvParams, function: Activation) -> Tensor:
        return self.activate(self.conv(x, weight, bias, params), function)

    def conv_transpose(self, x: Tensor, weight: Array, params: ConvParams, output_padding: Pair) -> Tensor:
        opset = self._opset
        convolve = opset.convolution_backprop_data if params.groups == 1 else opset.group_convolution_backprop_data
        kernel = self._make_grouped_kernel(weight, params)
        pads = {"pads_begin": params.padding, "pads_end": params.padding, "output_padding": output_padding}
        return convolve(x, kernel, strides=params.stride, dilations=params.dilation, **pads)

    def _make_grouped_kernel(self, weight: Array, params: ConvParams) -> Tensor:
        return self.constant(weight if params.groups == 1 else weight.reshape(params.groups, -1, *weight.shape[1:]))

    def linear(self, x: Tensor, weight: Array, bias: Array) -> Tensor:
        return self.add(self.matmul_transposed(x, self.constant(weight)), self.constant(bias))

    def activate(self, x: Tensor, function: Activation) -> Tensor:
        if function == "relu6":
            return self._opset.clamp(x, 0.0, 6.0)
        if function == "gelu":
            return self._opset.gelu(x, "erf")
        return getattr(self._opset, {"silu": "swish", "hardswish": "hswish"}.get(function, function))(x)

    def leaky_relu(self, x: Tensor, slope: float) -> Tensor:
        return self._opset.prelu(x, np.array([slope], np.float32))

    def layer_norm(self, x: Tensor, weight: Array, bias: Array) -> Tensor:
        normalized = self._opset.mvn(x, self._make_int_constant([-1]), True, 1e-5, "inside_sqrt")
        return self.add(self.multiply(normalized, self.constant(weight)), self.constant(bias))

    def group_norm(self, x: Tensor, groups: int, weight: Array, bias: Array) -> Tensor:
        return self._opset.group_normalization(x, self.constant(weight), self.constant(bias), groups, 1e-5)

    def softmax(self, x: Tensor) -> Tensor:
        return self._opset.softmax(x, -1)

    def attention(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return self._opset.scaled_dot_product_attention(query, key, value)

    def matmul_transposed(self, a: Tensor, b: Tensor) -> Tensor:
        return self._opset.matmul(a, b, False, True)

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        return self._opset.add(a, b)

    def multiply(self, a: Tensor, b: Tensor) -> Tensor:
        return self._opset.multiply(a, b)

    def clamp(self, x: Tensor, low: float, high: float) -> Tensor:
        return self._opset.clamp(x, low, high)

    def logit(self, x: Tensor) -> Tensor:
        return self._opset.log(self._opset.divide(x, self._opset.subtract(np.float32(1), x)))

    def all_between(self, x: Tensor, low: float, high: float) -> Tensor:
        is_in_range = self._opset.logical_and(
            self._opset.greater(x, np.float32(low)), self._opset.less(x, np.float32(high))
        )
        return self._opset.reduce_logical_and(is_in_range, self._make_int_constant([-1]), True)

    def where(self, condition: Tensor, x: Tensor, fill_value: float) -> Tensor:
        return self._opset.select(condition, x, np.float32(fill_value))

    def mean(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        return self._opset.reduce_mean(x, self._make_int_constant(axes), False)

    def channel_max(self, x: Tensor) -> Tensor:
        return self._opset.reduce_max(x, self._make_int_constant([1]), True)

    def max_pool(self, x: Tensor, kernel_size: Pair, stride: Pair, padding: Pair, ceil_mode: bool) -> Tensor:
        return self._opset.max_pool(
            x, stride, (1, 1), padding, padding, kernel_size, "ceil" if ceil_mode else "floor"
        ).output(0)

    def average_pool(self, x: Tensor, kernel_size: Pair) -> Tensor:
        return self._opset.avg_pool(x, (1, 1), (0, 0), (0, 0), kernel_size, True)

    def pad(self, x: Tensor, before: Pair, after: Pair) -> Tensor:
        return self._opset.pad(
            x, self._make_int_constant([0, 0, *before]), self._make_int_constant([0, 0, *after]), "constant"
        )

    def upsample(self, x: Tensor, factor: Pair, mode: str, align_corners: bool) -> Tensor:
        scales = np.array([1, 1, *factor], np.float32)
        if mode == "nearest":
            return self._resize_nearest(x, scales, "scales")
        origin = "align_corners" if align_corners else "half_pixel"
        return self._opset.interpolate(x, scales, "linear_onnx", "scales", coordinate_transformation_mode=origin)

    def resize_like(self, x: Tensor, reference: Tensor) -> Tensor:
        return self._resize_nearest(x, self._get_spatial_size(reference), "sizes", axes=self._make_int_constant([2, 3]))

    def _resize_nearest(self, x: Tensor, target: Any, shape_mode: str, **axes: Tensor) -> Tensor:
        return self._opset.interpolate(
            x, target, "nearest", shape_mode, coordinate_transformation_mode="asymmetric", nearest_mode="floor", **axes
        )

    def concat(self, parts: Sequence[Tensor], axis: int = 1) -> Tensor:
        return self._opset.concat(list(parts), axis)

    def split(self, x: Tensor, sizes: Sequence[int], axis: int = 1) -> list[Tensor]:
        return list(self._opset.variadic_split(x, axis, self._make_int_constant(sizes)).outputs())

    def reshape(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        return self._opset.reshape(x, self._make_int_constant(shape), True)

    def permute(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        return self._opset.transpose(x, self._make_int_constant(axes))

    def to_tokens(self, x: Tensor) -> Tensor:
        return self.permute(self.reshape(x, (0, 0, -1)), (0, 2, 1))

    def to_feature_map(self, tokens: Tensor, reference: Tensor) -> Tensor:
        shape = self.concat([self._make_int_constant([0, 0]), self._get_spatial_size(reference)], 0)
        return self._opset.reshape(self.permute(tokens, (0, 2, 1)), shape, True)

    def gather_position_encodings(self, table: Array, reference: Tensor) -> Tensor:
        codes = self._opset.gather(self.constant(table), self._make_cell_coordinates(reference), 0)
        return self.reshape(codes, (1, -1, 2 * table.shape[1]))

    def make_cell_boxes(self, reference: Tensor, box_size: float) -> Tensor:
        opset = self._opset
        pixel_centers = opset.add(opset.convert(self._make_cell_coordinates(reference), np.float32), np.float32(0.5))
        centers = opset.gather(
            opset.divide(pixel_centers, opset.convert(self._get_spatial_size(reference), np.float32)), [1, 0], 1
        )
        boxes = opset.pad(
            centers, self._make_int_constant([0, 0]), self._make_int_constant([0, 2]), "constant", np.float32(box_size)
        )
        return opset.unsqueeze(boxes, 0)

    def gather_top_tokens(self, scores: Tensor, count: int, tables: Sequence[Tensor]) -> list[Tensor]:
        opset, shape = self._opset, self._opset.shape_of(scores)
        count = opset.minimum(opset.gather(shape, 1, 0), np.int64(count))
        top_indices = opset.topk(
            opset.reduce_max(scores, self._make_int_constant([2]), False), count, 1, "max", "value"
        ).output(1)
        batch_shape = self.concat([opset.gather(shape, [0], 0), self._make_int_constant([1, 1])], 0)
        return [
            opset.gather(opset.broadcast(x, batch_shape, broadcast_spec="BIDIRECTIONAL"), top_indices, 1, 1)
            for x in tables
        ]

    def sample_weighted(self, x: Tensor, points: Tensor, weights: Tensor) -> Tensor:
        opset, channels, (head_count, point_count) = (
            self._opset,
            self.size(x, 1),
            (self.size(weights, axis) for axis in (2, 3)),
        )
        query_count = opset.gather(opset.shape_of(weights), [1], 0)

        def reshape_dynamic(y: Tensor, *shape: Any) -> Tensor:
            return opset.reshape(
                y,
                self.concat(
                    [self._make_int_constant(lengths) if type(lengths) is list else lengths for lengths in shape], 0
                ),
                False,
            )

        # Move the heads to the batch axis.
        head_maps = reshape_dynamic(x, [-1, channels // head_count], self._get_spatial_size(x))
        grid = opset.subtract(opset.multiply(points, np.float32(2)), np.float32(1))
        grid = reshape_dynamic(self.permute(grid, (0, 2, 3, 1, 4)), [-1, point_count], query_count, [2])
        samples = opset.grid_sample(
            head_maps, grid, {"align_corners": False, "mode": "bilinear", "padding_mode": "zeros"}
        )
        weighted = opset.multiply(
            samples, reshape_dynamic(self.permute(weights, (0, 2, 3, 1)), [-1, 1, point_count], query_count)
        )
        return reshape_dynamic(
            opset.reduce_sum(weighted, self._make_int_constant([2]), False), [-1, channels], query_count
        )

    def find_cells_above(self, x: Tensor, threshold: Tensor) -> Tensor:
        above = self._opset.logical_not(self._opset.less_equal(x, threshold))
        return self.permute(self._opset.non_zero(above, "i32"), (1, 0))

    def gather_cells(self, x: Tensor, cells: Tensor) -> Tensor:
        opset = self._opset
        if self._reduced_precision:  # bf16 cannot hold the coordinates that ROIAlign takes as floats
            return opset.gather_nd(self.to_channels_last(x), self._get_cell_indices(cells))
        # One sample at the cell's center is its exact value. Unlike a gather, ROIAlign reads the convolutions' native
        # memory layout, which avoids reordering the feature map.
        corners = opset.convert(opset.gather(cells, [3, 2, 3, 2], 1), np.float32)
        regions = opset.add(corners, np.array([-0.5, -0.5, 0.5, 0.5], np.float32))
        samples = opset.roi_align(x, regions, opset.gather(cells, 0, 1), 1, 1, 1, 1.0, "avg")
        return opset.squeeze(samples, self._make_int_constant([2, 3]))

    def to_channels_last(self, x: Tensor) -> Tensor:
        # Transposing all four axes at once takes a kernel that is four times slower.
        return self._opset.reshape(self.to_tokens(x), self._get_grid_shape(x, self.size(x, 1)), False)

    def gather_neighbors(self, grid: Tensor, cells: Tensor) -> Tensor:
        padding = self._make_int_constant([0, 1, 1, 0])
        neighbor_indices = self.add(
            self._opset.unsqueeze(self._get_cell_indices(cells), 1), np.array(NEIGHBOR_OFFSETS, np.int32)
        )
        neighbors = self._opset.gather_nd(self._opset.pad(grid, padding, padding, "constant"), neighbor_indices)
        return self.reshape(neighbors, (0, len(NEIGHBOR_OFFSETS) * self.size(grid, 3)))

    def scatter_cells(self, rows: Tensor, cells: Tensor, reference: Tensor) -> Tensor:
        zeros = self._opset.broadcast(np.float32(0), self._get_grid_shape(reference, self.size(rows, 1)))
        return self._opset.scatter_nd_update(zeros, self._get_cell_indices(cells), rows)

    def _get_cell_indices(self, cells: Tensor) -> Tensor:
        return self._opset.gather(cells, [0, 2, 3], 1)

    def _get_grid_shape(self, x: Tensor, channels: int) -> Tensor:
        return self.concat(
            [self._opset.gather(self._opset.shape_of(x), [0, 2, 3], 0), self._make_int_constant([channels])], 0
        )

    def _make_cell_coordinates(self, x: Tensor) -> Tensor:
        """Return the (cells, 2) row and column indices of the feature map `x`."""
        ones = self._opset.broadcast(np.int32(1), self._get_spatial_size(x))
        return self.permute(self._opset.non_zero(ones, "i32"), (1, 0))

    def _get_spatial_size(self, x: Tensor) -> Tensor:
        return self._opset.gather(self._opset.shape_of(x), [2, 3], 0)

    def _make_int_constant(self, values: Sequence[int]) -> Tensor:
        return self._opset.constant(np.array(values, np.int64))
