"""The attention blocks of YOLOv10, YOLO11 and YOLO12."""

from functools import cached_property

import numpy as np

from ...layers import Convolution, Layer, merge_heads, split_heads
from ...ops import Array, Ops, Tensor
from .blocks import MAX_CHANNELS, Block, NestingBlock, concat_chained_outputs, split_in_half
from .module import PickledModule
from .torch_layers import Sequential, build_fused_conv, make_lazy_weights


class Attention(Block):
    qkv: Layer
    proj: Layer
    pe: Layer

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        head_count, key_width, value_width = (
            self.module.get_int(name, MAX_CHANNELS) for name in ("num_heads", "key_dim", "head_dim")
        )
        packed = split_heads(ops, ops.to_tokens(self.qkv(ops, x)), head_count)
        query, key, value = ops.split(packed, [key_width, key_width, value_width], axis=3)
        attended, value_map = (
            ops.to_feature_map(merge_heads(ops, y), x) for y in (ops.attention(query, key, value), value)
        )
        return self.proj(ops, ops.add(attended, self.pe(ops, value_map)))


class PSABlock(Block):
    attn: Layer
    ffn: Layer

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        x = self.apply_shortcut(ops, x, self.attn(ops, x))
        return self.apply_shortcut(ops, x, self.ffn(ops, x))


class C2PSA(NestingBlock):
    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        first, second = split_in_half(ops, self.cv1(ops, x))
        return self.cv2(ops, ops.concat([first, self.m(ops, second)]))


class PSA(Block):
    cv1: Layer
    cv2: Layer
    attn: Layer
    ffn: Layer

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        first, second = split_in_half(ops, self.cv1(ops, x))
        second = ops.add(second, self.attn(ops, second))
        return self.cv2(ops, ops.concat([first, ops.add(second, self.ffn(ops, second))]))


class AreaAttention:
    """Attention within each of `area` horizontal bands of the feature map."""

    def __init__(self, module: PickledModule) -> None:
        self._head_count, self._area_count = module.get_int("num_heads", 1024), module.get_int("area", 64)
        child_names = module.children.keys() - {"proj", "pe"}
        module.validate_structure(
            child_names in ({"qkv"}, {"qk", "v"}), "expected the children proj, pe and either qkv, or qk and v"
        )
        if "qkv" in child_names:  # Ultralytics interleaves query, key and value per head
            self._input_convs = _split_packed_conv(build_fused_conv(module.children["qkv"]), self._head_count, 3)
        else:  # the authors' later design stores all queries, then all keys
            self._input_convs = [
                *_split_packed_conv(build_fused_conv(module.children["qk"]), 1, 2),
                build_fused_conv(module.children["v"]),
            ]
        self._output_projection, self._position_encoding = (
            module.children["proj"].build_layer(),
            module.children["pe"].build_layer(),
        )

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        head_count, area_count = self._head_count, self._area_count
        query, key, value = (conv(ops, x) for conv in self._input_convs)
        width = ops.size(value, 1) // head_count

        def split_areas(y: Tensor) -> Tensor:
            bands = ops.permute(ops.reshape(y, (0, head_count, width, area_count, -1)), (0, 1, 3, 4, 2))
            return ops.reshape(bands, (0, head_count * area_count, -1, width))

        attended = ops.reshape(ops.attention(*map(split_areas, (query, key, value))), (0, head_count, -1, width))
        return self._output_projection(
            ops, ops.add(ops.to_feature_map(merge_heads(ops, attended), x), self._position_encoding(ops, value))
        )


def _split_packed_conv(packed: Convolution, block_count: int, part_count: int) -> list[Convolution]:
    """Split `packed`, whose output channels are ordered (`block_count`, `part_count`, n), into `part_count` parts."""

    def build_part(index: int) -> Convolution:
        def select_weights() -> tuple[Array, Array]:
            rows = np.arange(packed.shape[0]).reshape(block_count, part_count, -1)[:, index].ravel()
            return packed.weight_and_bias[0][rows], packed.weight_and_bias[1][rows]

        return Convolution(
            make_lazy_weights((packed.shape[0] // part_count, *packed.shape[1:]), select_weights), packed.params
        )

    return [build_part(index) for index in range(part_count)]


class ABlock(Block):
    attn: Layer
    mlp: Layer

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        x = ops.add(x, self.attn(ops, x))
        return ops.add(x, self.mlp(ops, x))


class A2C2f(NestingBlock):
    m: Sequential

    @cached_property
    def _layer_scale(self) -> Array | None:
        gamma = self.module.weights.get("gamma")
        return gamma.to_array().reshape(-1, 1, 1) if gamma else None

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        y = self.cv2(ops, concat_chained_outputs(ops, [self.cv1(ops, x)], self.m.layers))
        return y if self._layer_scale is None else ops.add(x, ops.multiply(y, ops.constant(self._layer_scale)))
