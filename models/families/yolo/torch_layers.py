"""The `torch.nn` layers of YOLO checkpoints, and the fusion of parallel branches into one convolution."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from ...layers import BatchNorm, Convolution, Layer, LayerNorm, Linear, MultiHeadAttention, unpack_projections
from ...ops import Activation, Array, ConvParams, Ops, Tensor
from ...weights.checkpoint import StoredTensor
from .module import PickledModule


def read_conv_params(module: PickledModule) -> ConvParams:
    module.validate_structure(module.state.get("padding_mode", "zeros") == "zeros", "padding_mode must be zeros")
    stride, padding, dilation = map(module.get_pair, ("stride", "padding", "dilation"))
    kernel = module.weights["weight"].shape[2:]
    module.validate_structure(
        len(kernel) == 2 and min(*kernel, *stride, *dilation) > 0,
        "expected a 2-D kernel, and a positive kernel size, stride and dilation",
    )
    module.validate_structure(
        all(pad <= side * step for pad, side, step in zip(padding, kernel, dilation, strict=True)),
        f"padding {padding} exceeds the kernel size {kernel}",
    )
    return ConvParams(stride, padding, dilation, module.get_int("groups", 1 << 16))


def build_convolution(module: PickledModule, norm: BatchNorm | None = None) -> Convolution:
    return Convolution(module.weights, read_conv_params(module), norm)


def build_pointwise_conv(module: PickledModule) -> Convolution:
    """Build a head's 1x1 output convolution, which can be applied to selected cells as a matrix."""
    module.validate_structure(module.type_name == "torch.nn.Conv2d", "the head must end in a convolution")
    layer = build_convolution(module)
    module.validate_structure(
        layer.shape[2:] == (1, 1) and layer.params == ConvParams(), "expected a 1x1 convolution with default parameters"
    )
    return layer


def build_batch_norm(module: PickledModule) -> BatchNorm:
    return BatchNorm(module.weights, module.get_float("eps"))


def build_linear(module: PickledModule) -> Linear:
    return Linear(module.weights)


def build_layer_norm(module: PickledModule) -> Layer:
    module.validate_structure(module.get_float("eps") == 1e-5, "eps must be 1e-5")
    return LayerNorm(module.weights)


def build_multi_head_attention(module: PickledModule) -> Layer:
    """Build a layer whose input is the list [queries, keys, values], each (batch, tokens, width)."""
    projections = [*map(Linear, unpack_projections(module.weights)), build_linear(module.children["out_proj"])]
    attend = MultiHeadAttention(projections, module.get_int("num_heads", 256))
    return lambda ops, inputs: attend(ops, *inputs)


class ConvTranspose:
    def __init__(self, module: PickledModule) -> None:
        self._weights, self._params = module.weights, read_conv_params(module)
        self._output_padding = module.get_pair("output_padding")
        module.context.record_upsampling(self._params.stride)

    @cached_property
    def _weight_arrays(self) -> dict[str, Array]:
        values = {name: tensor.to_array() for name, tensor in self._weights.items()}
        return {name: array.reshape(-1, 1, 1) if name == "bias" else array for name, array in values.items()}

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        y = ops.conv_transpose(x, self._weight_arrays["weight"], self._params, self._output_padding)
        return ops.add(y, ops.constant(self._weight_arrays["bias"])) if "bias" in self._weight_arrays else y


class Sequential:
    def __init__(self, layers: Iterable[Layer]) -> None:
        self.layers = list(layers)

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        match self.layers:
            case [Convolution() as conv, ActivationLayer(function)]:
                return ops.conv_activate(x, *conv.weight_and_bias, conv.params, function)
        for layer in self.layers:
            x = layer(ops, x)
        return x


def build_sequential(module: PickledModule) -> Sequential:
    """Also builds a ModuleList, whose parent uses `layers`, and an Identity, which has no layers."""
    return Sequential(child.build_layer() for child in module.children.values())


@dataclass
class ActivationLayer:
    function: Activation

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.activate(x, self.function)


def make_activation_builder(function: Activation) -> Callable[[PickledModule], Layer]:
    def build_activation(module: PickledModule) -> Layer:
        module.validate_structure(module.state.get("approximate", "none") == "none", "approximate must be none")
        return ActivationLayer(function)

    return build_activation


def build_leaky_relu(module: PickledModule) -> Layer:
    slope = module.get_float("negative_slope")
    return lambda ops, x: ops.leaky_relu(x, slope)


def build_max_pool(module: PickledModule) -> Layer:
    kernel_size, stride, padding = map(module.get_pair, ("kernel_size", "stride", "padding"))
    module.validate_structure(
        module.get_pair("dilation") == (1, 1) and min(*kernel_size, *stride) > 0,
        "expected a dilation of 1, and a positive kernel_size and stride",
    )
    module.validate_structure(
        padding[0] * 2 <= kernel_size[0] and padding[1] * 2 <= kernel_size[1],
        f"padding {padding} exceeds half of kernel_size {kernel_size}",
    )
    ceil_mode = bool(module.state.get("ceil_mode"))
    return lambda ops, x: ops.max_pool(x, kernel_size, stride, padding, ceil_mode)


def build_zero_pad(module: PickledModule) -> Layer:
    left, right, top, bottom = module.get_ints("padding", 4, max_value=8)
    return lambda ops, x: ops.pad(x, (top, left), (bottom, right))


def build_upsample(module: PickledModule) -> Layer:
    factor, mode = module.get_pair("scale_factor"), module.state.get("mode")
    module.validate_structure(
        mode in ("nearest", "bilinear") and min(factor) > 0,
        "expected mode nearest or bilinear, and a positive scale_factor",
    )
    module.context.record_upsampling(factor)
    align_corners = bool(module.state.get("align_corners"))
    return lambda ops, x: ops.upsample(x, factor, str(mode), align_corners)


# Reparameterization: fusing parallel training-time branches into one equivalent convolution.

SATURATED_LOGIT = 1000.0  # a logit whose sigmoid is 1 in any precision


def make_lazy_tensor(shape: tuple[int, ...], factory: Callable[[], Array]) -> StoredTensor:
    """Return a tensor that, like a stored one, is computed only when read."""
    return StoredTensor(shape, np.dtype(np.float32), lambda: factory().astype(np.float32).tobytes())


def make_lazy_weights(shape: tuple[int, ...], factory: Callable[[], tuple[Array, Array]]) -> dict[str, StoredTensor]:
    """Return a convolution's lazy weights. `factory` returns the weight, of `shape`, and the bias."""
    get_weight_and_bias = cache(factory)
    return {
        "weight": make_lazy_tensor(shape, lambda: get_weight_and_bias()[0]),
        "bias": make_lazy_tensor(shape[:1], lambda: get_weight_and_bias()[1]),
    }


def build_fused_conv(module: PickledModule) -> Convolution:
    """Build a convolution, with an optional batch norm folded in, that has no activation."""
    if module.type_name == "torch.nn.Conv2d":
        return build_convolution(module)
    children = [child for child in module.children.values() if child.type_name != "torch.nn.Identity"]
    type_names = [layer.type_name.removeprefix("torch.nn.") for layer in children]
    module.validate_structure(
        type_names in (["Conv2d"], ["Conv2d", "BatchNorm2d"]), "expected a convolution and an optional batch norm"
    )
    return build_convolution(children[0], *map(build_batch_norm, children[1:]))


def build_rep_conv(module: PickledModule) -> Layer:
    """Fuse a RepVGG block, the activated sum of parallel convolutions and a batch norm, into one convolution.

    Each implementation has its own names for the branches.
    """
    branch_names = {"conv", "conv1", "conv2", "bn", "rbr_reparam", "rbr_dense", "rbr_1x1", "rbr_identity"}
    branches = dict(module.children)
    activation = branches.pop("act", None)
    module.validate_structure(
        activation and branches.keys() <= branch_names,
        f"expected act and only the branches {', '.join(sorted(branch_names))}",
    )
    norms = [
        build_batch_norm(module.get_child(name, "torch.nn.BatchNorm2d"))
        for name in branches.keys() & {"bn", "rbr_identity"}
    ]
    convs = [build_fused_conv(branch) for branch in branches.values() if branch.type_name != "torch.nn.BatchNorm2d"]
    module.validate_structure(convs, "expected at least one convolution")
    largest = max(convs, key=lambda conv: conv.shape[2])
    for conv in convs:
        size = conv.shape[2]
        is_centered = size % 2 and conv.shape[2:] == (size, size) and conv.params.padding == (size // 2, size // 2)
        is_compatible = (conv.params.stride, conv.shape[:2]) == (largest.params.stride, largest.shape[:2])
        module.validate_structure(
            is_centered and is_compatible and conv.params.dilation == (1, 1),
            "branches must have centered, undilated kernels, and equal strides and channels",
        )
    weights = make_lazy_weights(largest.shape, lambda: _sum_branches(largest.shape, convs, norms))
    return Sequential([Convolution(weights, largest.params), module.children["act"].build_layer()])


def _sum_branches(
    shape: tuple[int, ...], convs: Sequence[Convolution], norms: Sequence[BatchNorm]
) -> tuple[Array, Array]:
    weight, bias = np.zeros(shape, np.float32), np.zeros(shape[0], np.float32)
    center = shape[2] // 2
    for conv in convs:
        window = slice(center - conv.shape[2] // 2, center + conv.shape[2] // 2 + 1)
        weight[:, :, window, window] += conv.weight_and_bias[0]
        bias += conv.weight_and_bias[1]
    channels = np.arange(shape[0])
    for norm in norms:
        scale, shift = norm.scale_and_shift
        weight[channels, channels % shape[1], center, center] += scale.ravel()
        bias += shift.ravel()
    return weight, bias


def fuse_implicit_layers(
    conv: PickledModule, implicit_add: PickledModule, implicit_multiply: PickledModule
) -> PickledModule:
    """Fold YOLOv7's learned input offset and output gain into the 1x1 convolution `conv`."""
    convolution, offset, gain = (
        build_convolution(conv),
        implicit_add.weights["implicit"],
        implicit_multiply.weights["implicit"],
    )

    def fold_weights() -> tuple[Array, Array]:
        (weight, bias), scale = convolution.weight_and_bias, gain.to_array().ravel()
        return weight * scale[:, None, None, None], (bias + weight[:, :, 0, 0] @ offset.to_array().ravel()) * scale

    return conv.copy_with(weights=make_lazy_weights(convolution.shape, fold_weights))


def saturate_class_score(conv: PickledModule) -> PickledModule:
    """Modify the output convolution of a single-class anchor head so that the class score is always 1."""
    convolution = build_convolution(conv)

    def saturate_weights() -> tuple[Array, Array]:
        weight, bias = (values.copy() for values in convolution.weight_and_bias)
        weight[5::6], bias[5::6] = 0, SATURATED_LOGIT  # each anchor has a box, objectness and the class
        return weight, bias

    return conv.copy_with(weights=make_lazy_weights(convolution.shape, saturate_weights))


def expand_conv_groups(module: PickledModule) -> PickledModule:
    """Convert each grouped convolution to a block-diagonal dense one, which can be applied to cells as a matrix."""
    if module.type_name != "torch.nn.Conv2d":
        return module.copy_with(children={name: expand_conv_groups(child) for name, child in module.children.items()})
    groups, weight = module.get_int("groups", 16), module.weights["weight"]
    shape = (weight.shape[0], weight.shape[1] * groups, *weight.shape[2:])

    def make_block_diagonal() -> Array:
        by_group = weight.to_array().reshape(groups, -1, *weight.shape[1:])
        return np.einsum("goiyx,gh->gohiyx", by_group, np.eye(groups, dtype=np.float32))

    return module.copy_with(weights=module.weights | {"weight": make_lazy_tensor(shape, make_block_diagonal)}, groups=1)
