"""The base class of blocks, and the blocks of YOLOv5 and v8. Attribute names match those in checkpoints."""

from collections.abc import Callable, Sequence
from functools import cache, cached_property
from inspect import get_annotations

import numpy as np

from ...arrays import sigmoid
from ...layers import Layer
from ...ops import Array, ConvParams, Ops, Tensor
from .module import PickledModule
from .torch_layers import Sequential, build_batch_norm, build_convolution

MAX_CHANNELS = 1 << 16  # a limit far above real models
DROPOUT_TYPE = "torch.nn.Dropout"  # a no-op at inference, so it is allowed in any block


def validate_children(module: PickledModule, expected: set[str], optional: frozenset[str] = frozenset()) -> None:
    actual = {name for name, child in module.children.items() if name in expected or child.type_name != DROPOUT_TYPE}
    unmatched = (expected ^ actual) - optional
    module.validate_structure(
        not unmatched, f"missing or unexpected children: {', '.join(sorted(map(str, unmatched)))}"
    )


class Block:
    """Builds each child that a subclass or its bases annotate, and rejects a module with any other child."""

    optional_children = frozenset[str]()  # children that may be absent

    def __init__(self, module: PickledModule) -> None:
        self.module = module
        expected = {name for base in type(self).__mro__ for name in get_annotations(base)}
        validate_children(module, expected, self.optional_children)
        for name in expected:
            setattr(self, name, module.children[name].build_layer() if name in module.children else Sequential([]))

    def apply_shortcut(self, ops: Ops, x: Tensor, y: Tensor) -> Tensor:
        return ops.add(x, y) if self.module.state.get("add") else y


def build_conv_block(module: PickledModule) -> Layer:
    """Convolution, batch norm (absent once fused) and activation."""
    module.validate_structure(
        {"conv", "act"} == module.children.keys() - {"bn"}, "expected the children conv, act and optionally bn"
    )
    norm = build_batch_norm(module.get_child("bn", "torch.nn.BatchNorm2d")) if "bn" in module.children else None
    return Sequential(
        [build_convolution(module.get_child("conv", "torch.nn.Conv2d"), norm), module.children["act"].build_layer()]
    )


def build_concat(module: PickledModule) -> Layer:
    module.validate_structure(module.state.get("d") == 1 and not module.weights, "expected d=1 and no weights")

    def concatenate(ops: Ops, parts: list[Tensor]) -> Tensor:
        module.validate_structure(
            sum(ops.size(x, 1) for x in parts) <= MAX_CHANNELS, f"too many channels, the limit is {MAX_CHANNELS:,}"
        )
        return ops.concat(parts)

    return concatenate


def split_in_half(ops: Ops, x: Tensor) -> list[Tensor]:
    return ops.split(x, [ops.size(x, 1) // 2] * 2)


def concat_chained_outputs(ops: Ops, parts: list[Tensor], layers: Sequence[Layer]) -> Tensor:
    """Concatenate `parts` and the output of each of `layers`, where each layer reads the preceding tensor."""
    for layer in layers:
        parts = [*parts, layer(ops, parts[-1])]
    return ops.concat(parts)


def make_sequential_builder(*names: str) -> Callable[[PickledModule], Layer]:
    """Return a builder for a block that runs the children `names` in order, with a shortcut if `add` is set."""

    def build_block(module: PickledModule) -> Layer:
        validate_children(module, set(names))
        layers = Sequential(module.children[name].build_layer() for name in names)
        return (lambda ops, x: ops.add(x, layers(ops, x))) if module.state.get("add") else layers

    return build_block


class NestingBlock(Block):
    """The children common to all blocks with inner layers `m` and two or more convolutions."""

    cv1: Layer
    cv2: Layer
    m: Layer


class BottleneckCSP(NestingBlock):
    cv3: Layer
    cv4: Layer
    bn: Layer
    act: Layer

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        main_branch = self.cv3(ops, self.m(ops, self.cv1(ops, x)))
        return self.cv4(ops, self.act(ops, self.bn(ops, ops.concat([main_branch, self.cv2(ops, x)]))))


class C3(NestingBlock):
    cv3: Layer

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        return self.cv3(ops, ops.concat([self.m(ops, self.cv1(ops, x)), self.cv2(ops, x)]))


class C2(NestingBlock):
    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        first, second = split_in_half(ops, self.cv1(ops, x))
        return self.cv2(ops, ops.concat([self.m(ops, first), second]))


class C2f(NestingBlock):
    m: Sequential

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        return self.cv2(ops, concat_chained_outputs(ops, split_in_half(ops, self.cv1(ops, x)), self.m.layers))


class SPP(NestingBlock):
    m: Sequential

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        x = self.cv1(ops, x)
        return self.cv2(ops, ops.concat([x, *(pool(ops, x) for pool in self.m.layers)]))


class SPPF(NestingBlock):
    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        pools = [self.m] * self.module.get_int("n", 16, default=3)
        return self.apply_shortcut(ops, x, self.cv2(ops, concat_chained_outputs(ops, [self.cv1(ops, x)], pools)))


class GhostConv(Block):
    cv1: Layer
    cv2: Layer

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        x = self.cv1(ops, x)
        return ops.concat([x, self.cv2(ops, x)])


class GhostBottleneck(Block):
    conv: Layer
    shortcut: Layer

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.add(self.conv(ops, x), self.shortcut(ops, x))


class MixConv(Block):
    m: Sequential
    bn: Layer
    act: Layer

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        return self.act(ops, self.bn(ops, ops.concat([layer(ops, x) for layer in self.m.layers])))


class TransformerLayer(Block):
    q: Layer
    k: Layer
    v: Layer
    ma: Layer
    fc1: Layer
    fc2: Layer

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        x = ops.add(x, self.ma(ops, [self.q(ops, x), self.k(ops, x), self.v(ops, x)]))
        return ops.add(x, self.fc2(ops, self.fc1(ops, x)))


class TransformerBlock(Block):
    conv: Layer
    linear: Layer
    tr: Layer
    optional_children = frozenset({"conv"})

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        x = self.conv(ops, x)
        tokens = ops.to_tokens(x)
        return ops.to_feature_map(self.tr(ops, ops.add(tokens, self.linear(ops, tokens))), x)


class Sum(Block):
    @cached_property
    def _scales(self) -> list[Array]:
        weight = self.module.weights.get("w")
        return list(2 * sigmoid(weight.to_array().reshape(-1, 1))) if weight else []

    def __call__(self, ops: Ops, parts: list[Tensor]) -> Tensor:
        total = parts[0]
        for index, x in enumerate(parts[1:]):
            total = ops.add(total, ops.multiply(x, ops.constant(self._scales[index])) if self._scales else x)
        return total


@cache
def make_space_to_depth_kernel(channels: int, block_size: int, columns_first: bool = False) -> tuple[Array, Array]:
    """Return the weight and bias of a convolution that moves each `block_size` square of pixels into channels."""
    out_channels = channels * block_size * block_size
    if out_channels > 4096:  # the kernel has `out_channels` squared elements
        raise ValueError(f"space-to-depth supports at most 4096 channels, got {out_channels}")
    kernel = np.eye(out_channels, dtype=np.float32).reshape(out_channels, block_size, block_size, channels)
    return kernel.transpose((0, 3, 2, 1) if columns_first else (0, 3, 1, 2)).copy(), np.zeros(out_channels, np.float32)


class Focus(Block):
    conv: Layer

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        kernel = make_space_to_depth_kernel(ops.size(x, 1), 2, columns_first=True)
        return self.conv(ops, ops.conv(x, *kernel, ConvParams((2, 2))))


def build_contract(module: PickledModule) -> Layer:
    gain = module.get_int("gain", 8)
    return lambda ops, x: ops.conv(x, *make_space_to_depth_kernel(ops.size(x, 1), gain), ConvParams((gain, gain)))


def build_expand(module: PickledModule) -> Layer:
    gain = module.get_int("gain", 8)
    module.context.record_upsampling((gain, gain))

    def depth_to_space(ops: Ops, x: Tensor) -> Tensor:
        kernel, _ = make_space_to_depth_kernel(ops.size(x, 1) // gain**2, gain)
        return ops.conv_transpose(x, kernel, ConvParams((gain, gain)), (0, 0))

    return depth_to_space
