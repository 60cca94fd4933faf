"""Layers with weights that YOLO and DETR share. Values are read and folded on first use."""

import math
from collections.abc import Callable, Mapping
from functools import cached_property

import numpy as np

from .ops import Array, ConvParams, Ops, Tensor
from .weights.checkpoint import StoredTensor

Weights = Mapping[str, StoredTensor]
Layer = Callable[[Ops, Tensor], Tensor]


class BatchNorm:
    def __init__(self, weights: Weights, eps: float) -> None:
        self._stored_tensors = [weights[name] for name in ("weight", "bias", "running_mean", "running_var")]
        self._eps = eps

    @cached_property
    def scale_and_shift(self) -> tuple[Array, Array]:
        gain, bias, mean, variance = (tensor.to_array().reshape(-1, 1, 1) for tensor in self._stored_tensors)
        scale = gain / np.sqrt(variance + np.float32(self._eps))
        return scale, bias - mean * scale

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        scale, shift = map(ops.constant, self.scale_and_shift)
        return ops.add(ops.multiply(x, scale), shift)


class Affine:
    """A weight and a bias (zero if the file has none), with a convolution's batch norm folded into both."""

    def __init__(self, weights: Weights, norm: BatchNorm | None = None) -> None:
        self._weight, self._bias = weights["weight"], weights.get("bias")
        self.shape, self._norm = self._weight.shape, norm

    @cached_property
    def weight_and_bias(self) -> tuple[Array, Array]:
        weight = self._weight.to_array()
        bias = self._bias.to_array() if self._bias else np.zeros(self.shape[0], np.float32)
        if self._norm is None:
            return weight, bias
        scale, shift = self._norm.scale_and_shift
        return weight * scale[..., None], bias * scale.ravel() + shift.ravel()


class Linear(Affine):
    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.linear(x, *self.weight_and_bias)


class LayerNorm(Affine):
    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.layer_norm(x, *self.weight_and_bias)


class Convolution(Affine):
    def __init__(self, weights: Weights, params: ConvParams, norm: BatchNorm | None = None) -> None:
        super().__init__(weights, norm)
        self.params = params

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.conv(x, *self.weight_and_bias, self.params)

    @cached_property
    def linear_weight_and_bias(self) -> tuple[Array, Array]:
        """The weight and bias for `linear`, on rows that each hold one flattened (height, width, channels) patch."""
        weight, bias = self.weight_and_bias
        return weight.transpose(0, 2, 3, 1).reshape(len(weight), -1), bias


def split_heads(ops: Ops, tokens: Tensor, head_count: int) -> Tensor:
    """Reshape (batch, tokens, width) to (batch, heads, tokens, width / heads)."""
    return ops.permute(ops.reshape(tokens, (0, 0, head_count, ops.size(tokens, 2) // head_count)), (0, 2, 1, 3))


def merge_heads(ops: Ops, x: Tensor) -> Tensor:
    return ops.reshape(ops.permute(x, (0, 2, 1, 3)), (0, 0, ops.size(x, 1) * ops.size(x, 3)))


class MultiHeadAttention:
    def __init__(self, projections: list[Linear], head_count: int) -> None:
        self.query, self.key, self.value, self.out = projections
        self.head_count = head_count

    def __call__(self, ops: Ops, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        projected = self.query(ops, query), self.key(ops, key), self.value(ops, value)
        attended = ops.attention(*(split_heads(ops, x, self.head_count) for x in projected))
        return self.out(ops, merge_heads(ops, attended))


def unpack_projections(weights: Weights) -> list[dict[str, StoredTensor]]:
    """Split torch's packed attention weights into the query, key and value projections."""

    def slice_projection(tensor: StoredTensor, index: int) -> StoredTensor:
        row_count = tensor.shape[0] // 3
        row_stride = tensor.strides[0] if tensor.strides else math.prod(tensor.shape[1:])
        return tensor._replace(
            shape=(row_count, *tensor.shape[1:]), offset=tensor.offset + index * row_count * row_stride
        )

    return [
        {name: slice_projection(weights[f"in_proj_{name}"], projection_index) for name in ("weight", "bias")}
        for projection_index in range(3)
    ]
