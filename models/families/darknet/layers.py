"""The layers that the sections of a Darknet cfg describe."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np

from ...config import MAX_INPUT_SIDE
from ...layers import Convolution, Layer
from ...ops import Array, ConvParams, Ops, Tensor
from ..yolo.heads.base import MAX_CLASSES
from .cfg import ACTIVATIONS, MAX_LIST_LENGTH, CfgSection

MAX_CHANNELS = 1 << 20
MAX_STRIDE = 256
MAX_KERNEL_SIZE = 63
BATCH_NORM_EPSILON = 1e-5
GLOBAL_POOL_STRIDE = 0  # the stride of a map with one cell, whatever the input size
# Options that change inference and are not implemented, each with the value that disables it. Darknet itself ignores
# unknown options, and the remaining known ones affect only training.
UNSUPPORTED_OPTIONS = {
    **dict.fromkeys(("antialiasing", "bin_output", "binary", "coordconv", "dontload", "dontloadscales"), "0"),
    **dict.fromkeys(("flipped", "maxpool_depth", "rotate", "stretch", "stretch_sway", "sway", "xnor"), "0"),
    **dict.fromkeys(("share_index", "stride_x", "stride_y"), "unset"),
    "weights_type": "none",
}


class DarknetConvolution(Convolution):
    """A convolution whose parameters are `float_count` consecutive floats of the weights file."""

    values: Array  # assigned once the file's size has been validated

    def __init__(self, shape: tuple[int, int, int, int], params: ConvParams, has_batch_norm: bool) -> None:
        self.shape, self.params, self._has_batch_norm = shape, params, has_batch_norm
        self.float_count = math.prod(shape) + shape[0] * (4 if has_batch_norm else 1)

    @cached_property
    def weight_and_bias(self) -> tuple[Array, Array]:
        """The file stores the bias, then any batch norm's gain, mean and variance, and then the kernel."""
        vectors, kernel = np.split(self.values, [self.float_count - math.prod(self.shape)])
        if not self._has_batch_norm:
            return kernel.reshape(self.shape).copy(), vectors.copy()
        bias, gain, mean, variance = vectors.reshape(4, -1)
        with np.errstate(all="ignore"):  # NaN weights are reported when they reach an output
            scale = gain / np.sqrt(variance + np.float32(BATCH_NORM_EPSILON))
            return kernel.reshape(self.shape) * scale[:, None, None, None], bias - mean * scale


class Node(NamedTuple):
    """A layer of the network. `forward` takes `Ops` and the output of each of `input_indices`."""

    type_name: str
    input_indices: Sequence[int]  # -1 is the image
    channels: int
    stride: int  # input pixels per cell
    forward: Callable[..., Tensor]


class DetectionLevel(NamedTuple):
    """A `[yolo]` section, with the 1x1 convolution before it."""

    stride: int
    input_index: int  # the layer that `convolution` reads
    convolution: DarknetConvolution
    anchors: Array  # (n, 2) width and height in pixels
    xy_scale: float
    class_count: int
    has_new_coords: bool


class NetworkBuilder:
    """Turns the sections after `[net]` into `nodes`, `convolutions` and `levels`. Raises ModelError if invalid."""

    def __init__(self, sections: Sequence[CfgSection], input_channels: int) -> None:
        self.nodes = {-1: Node("image", (), input_channels, 1, lambda ops, x: x)}
        self.convolutions: dict[int, DarknetConvolution] = {}
        self.levels: list[DetectionLevel] = []
        self._sections = sections
        builders = {
            "convolutional": self._build_convolution,
            "maxpool": self._build_max_pool,
            "avgpool": self._build_global_pool,
            "upsample": self._build_upsample,
            "route": self._build_route,
            "shortcut": self._build_shortcut,
            "scale_channels": self._build_product,
            "sam": self._build_product,
            "dropout": lambda section, index: self._make_node(section, index, lambda ops, x: x),
            "yolo": self._build_detection_level,
        }
        for index, section in enumerate(sections):
            if section.name not in builders:
                section.raise_error(f"unsupported layer; expected one of {', '.join(builders)}")
            for key, disabled in UNSUPPORTED_OPTIONS.items():
                if section.options.get(key, disabled) != disabled:
                    section.raise_error(f"{key} must be {disabled}, got {section.options[key][:40]!r}")
            node = self.nodes[index] = builders[section.name](section, index)
            if any(self.nodes[source].type_name == "yolo" for source in node.input_indices):
                section.raise_error("the input is a [yolo] layer; expected a [route] to a feature map")
            if node.stride > MAX_STRIDE or node.channels > MAX_CHANNELS:
                actual, limits = f"{node.stride} and {node.channels:,}", f"{MAX_STRIDE} and {MAX_CHANNELS:,}"
                section.raise_error(f"the total stride and channel count are {actual}; the limits are {limits}")

    def _make_node(self, section: CfgSection, index: int, forward: Layer, stride: int = 1) -> Node:
        """A node that reads the previous layer, keeps its channel count and downsamples by `stride`."""
        source = self.nodes[index - 1]
        return Node(section.name, (index - 1,), source.channels, source.stride * stride, forward)

    def _resolve_indices(self, section: CfgSection, key: str, index: int) -> list[int]:
        return [value if value >= 0 else index + value for value in section.get_integers(key, -index, index - 1)]

    def _validate_strides(self, section: CfgSection, indices: Sequence[int]) -> None:
        strides = [self.nodes[index].stride for index in indices]
        if len(set(strides)) > 1:
            section.raise_error(f"the inputs must have equal strides, got {strides}")

    def _build_convolution(self, section: CfgSection, index: int) -> Node:
        input_channels = self.nodes[index - 1].channels
        filters, groups = (section.get_integer(key, 1, MAX_CHANNELS, 1) for key in ("filters", "groups"))
        size, stride, dilation = (
            section.get_integer(key, 1, MAX_KERNEL_SIZE, 1) for key in ("size", "stride", "dilation")
        )
        padding = size // 2 if section.get_integer("pad", 0, size, 0) else section.get_integer("padding", 0, size, 0)
        if filters % groups or input_channels % groups:
            section.raise_error(f"groups={groups} must divide filters={filters} and {input_channels} input channels")
        if not 0 < dilation * (size - 1 - 2 * padding) + 1 <= stride:
            section.raise_error(f"size={size} with a padding of {padding} changes the grid; expected pad=1")
        params = ConvParams((stride, stride), (padding * dilation,) * 2, (dilation, dilation), groups)
        has_batch_norm = any(section.get_integer(key, 0, 2, 0) for key in ("batch_normalize", "cbn"))
        shape = filters, input_channels // groups, size, size
        convolution = self.convolutions[index] = DarknetConvolution(shape, params, has_batch_norm)
        activate = section.get_activation("logistic")
        node = self._make_node(section, index, lambda ops, x: activate(ops, convolution(ops, x)), stride)
        return node._replace(channels=filters)

    def _build_max_pool(self, section: CfgSection, index: int) -> Node:
        stride = section.get_integer("stride", 1, MAX_KERNEL_SIZE, 1)
        size = section.get_integer("size", 1, MAX_KERNEL_SIZE, stride)
        section.get_integer("padding", size - 1, size - 1, size - 1)
        # An even kernel has one more cell of padding after the map than before it, which only stride 1 reaches.
        is_asymmetric = stride == 1 and size % 2 == 0
        padding = (size - 1) // 2 + is_asymmetric

        def forward(ops: Ops, x: Tensor) -> Tensor:
            pooled = ops.max_pool(x, (size, size), (stride, stride), (padding, padding), False)
            return ops.pad(pooled, (-1, -1), (0, 0)) if is_asymmetric else pooled

        return self._make_node(section, index, forward, stride)

    def _build_global_pool(self, section: CfgSection, index: int) -> Node:
        shape = 0, self.nodes[index - 1].channels, 1, 1
        node = self._make_node(section, index, lambda ops, x: ops.reshape(ops.mean(x, (2, 3)), shape))
        return node._replace(stride=GLOBAL_POOL_STRIDE)

    def _build_upsample(self, section: CfgSection, index: int) -> Node:
        factor = section.get_integer("stride", 1, MAX_STRIDE, 2)
        section.get_numbers("scale", 1, 1, "1")
        node = self._make_node(section, index, lambda ops, x: ops.upsample(x, (factor, factor), "nearest", False))
        if node.stride == GLOBAL_POOL_STRIDE or node.stride % factor:
            section.raise_error(f"stride={factor} must divide the input's total stride of {node.stride}")
        return node._replace(stride=node.stride // factor)

    def _build_route(self, section: CfgSection, index: int) -> Node:
        indices = self._resolve_indices(section, "layers", index)
        self._validate_strides(section, indices)
        groups = section.get_integer("groups", 1, MAX_LIST_LENGTH, 1)
        group_id = section.get_integer("group_id", 0, groups - 1, 0)
        channels = [self.nodes[source].channels for source in indices]
        if any(count % groups for count in channels):
            section.raise_error(f"groups={groups} must divide the inputs' channel counts {channels}")

        def forward(ops: Ops, *inputs: Tensor) -> Tensor:
            if groups > 1:
                inputs = tuple(ops.split(x, [ops.size(x, 1) // groups] * groups)[group_id] for x in inputs)
            return ops.concat(inputs) if len(inputs) > 1 else inputs[0]

        return Node(section.name, indices, sum(channels) // groups, self.nodes[indices[0]].stride, forward)

    def _build_shortcut(self, section: CfgSection, index: int) -> Node:
        indices = [index - 1, *self._resolve_indices(section, "from", index)]
        self._validate_strides(section, indices)
        activate = section.get_activation()

        def forward(ops: Ops, *inputs: Tensor) -> Tensor:
            return activate(ops, reduce(lambda x, residual: _add_common_channels(ops, x, residual), inputs))

        return self._make_node(section, index, forward)._replace(input_indices=indices)

    def _build_product(self, section: CfgSection, index: int) -> Node:
        """`[scale_channels]` multiplies a map by a vector, and `[sam]` by another map."""
        source_index = self._resolve_indices(section, "from", index)[0]
        source, gate, activate = self.nodes[source_index], self.nodes[index - 1], section.get_activation()
        section.get_integer("scale_wh", 0, 0, 0)
        expected = source.channels, source.stride if section.name == "sam" else GLOBAL_POOL_STRIDE
        if (gate.channels, gate.stride) != expected:
            section.raise_error(f"the input's channels and stride must be {expected}, got {gate.channels, gate.stride}")

        def forward(ops: Ops, x: Tensor, factors: Tensor) -> Tensor:
            return activate(ops, ops.multiply(x, factors))

        return Node(section.name, (source_index, index - 1), source.channels, source.stride, forward)

    def _build_detection_level(self, section: CfgSection, index: int) -> Node:
        class_count = section.get_integer("classes", 1, MAX_CLASSES, 20)
        anchor_count = section.get_integer("num", 1, MAX_LIST_LENGTH // 2, 1)
        sides = section.get_numbers("anchors", 0, MAX_INPUT_SIDE)
        if len(sides) < 2 * anchor_count:
            section.raise_error(f"anchors must have {2 * anchor_count} values for num={anchor_count}, got {len(sides)}")
        mask = section.get_integers("mask", 0, anchor_count - 1, ",".join(map(str, range(anchor_count))))
        has_new_coords = bool(section.get_integer("new_coords", 0, 1, 0))
        activation, filters = "logistic" if has_new_coords else "linear", len(mask) * (5 + class_count)
        convolution, stride = self.convolutions.get(index - 1), self.nodes[index - 1].stride
        if (
            convolution is None
            or convolution.shape != (filters, self.nodes[index - 2].channels, 1, 1)
            or convolution.params.stride != (1, 1)
            or stride == GLOBAL_POOL_STRIDE
            or self._sections[index - 1].get_activation("logistic") is not ACTIVATIONS[activation]
        ):
            section.raise_error(
                f"classes={class_count} and {len(mask)} anchors need a preceding [convolutional] with "
                f"filters={filters}, size=1, stride=1 and activation={activation}"
            )
        anchors = np.array(sides[: 2 * anchor_count], np.float32).reshape(-1, 2)[mask]
        xy_scale = section.get_numbers("scale_x_y", 0, 16, "1")[0]
        for other in self.levels:
            if (other.class_count, other.has_new_coords) != (class_count, has_new_coords):
                section.raise_error("classes and new_coords must be the same in every [yolo] section")
            if other.stride == stride and other.xy_scale != xy_scale:
                section.raise_error(f"scale_x_y must be the same in every [yolo] section of stride {stride}")
        level = DetectionLevel(stride, index - 2, convolution, anchors, xy_scale, class_count, has_new_coords)
        self.levels.append(level)
        return self._make_node(section, index, lambda ops, x: x)


def _add_common_channels(ops: Ops, x: Tensor, residual: Tensor) -> Tensor:
    """Add `residual` to `x` in the leading channels that both have. The result has the channels of `x`."""
    channels, residual_channels = ops.size(x, 1), ops.size(residual, 1)
    if residual_channels > channels:
        residual = ops.split(residual, [channels, residual_channels - channels])[0]
    elif residual_channels < channels:
        leading, trailing = ops.split(x, [residual_channels, channels - residual_channels])
        return ops.concat([ops.add(leading, residual), trailing])
    return ops.add(x, residual)
