"""The branches of a head that compute boxes, task outputs and mask prototypes."""

from collections.abc import Sequence
from functools import cached_property
from itertools import product

import numpy as np

from ....layers import Convolution, Layer, Weights
from ....ops import Array, ConvParams, Ops, SparseOps, Tensor
from ..module import PickledModule
from ..torch_layers import ActivationLayer, Sequential, build_pointwise_conv, read_conv_params

# The box and task branches of an anchor-free head, computed only at cells where a class may pass the threshold.


class SelectedCells:
    """The cells of `feature_map` whose score may exceed `min_logit`, and the patches that all branches share."""

    def __init__(self, ops: SparseOps, x: Tensor, scores: Tensor, min_logit: Tensor) -> None:
        self.feature_map, self.cells = x, ops.find_cells_above(scores, min_logit)
        self._ops, self._scores, self._min_logit = ops, scores, min_logit

    @cached_property
    def dilated_cells(self) -> Tensor:
        """The selected cells and their neighbors."""
        return self._ops.find_cells_above(
            self._ops.max_pool(self._scores, (3, 3), (1, 1), (1, 1), False), self._min_logit
        )

    @cached_property
    def patches(self) -> Tensor:
        """The 3x3 cells of `feature_map` around each of `dilated_cells`."""
        return self._ops.gather_neighbors(self._ops.to_channels_last(self.feature_map), self.dilated_cells)


class HeadBranch:
    def __init__(self, modules: Sequence[PickledModule]) -> None:
        """The last of `modules` is a 1x1 convolution."""
        *stem, output_module = modules
        self._stem, self._output_conv = (
            Sequential(layer.build_layer() for layer in stem),
            build_pointwise_conv(output_module),
        )
        self._convs = list(filter(None, map(match_conv3x3, self._stem.layers)))
        self.output_channels = self._output_conv.shape[0]

    def compute_dense_logits(self, ops: Ops, x: Tensor) -> Tensor:
        """Return the logits of every cell, as a feature map."""
        return self._output_conv(ops, self._stem(ops, x))

    def __call__(self, ops: SparseOps, selected: SelectedCells) -> Tensor:
        """Return the (n, `output_channels`) logits of the selected cells."""
        if len(self._convs) == len(self._stem.layers) == 2:
            first, second = self._convs
            # The second convolution reads the first one's output only next to the selected cells.
            hidden = ops.scatter_cells(
                _convolve_patches(ops, first, selected.patches), selected.dilated_cells, selected.feature_map
            )
            features = _convolve_patches(ops, second, ops.gather_neighbors(hidden, selected.cells))
        else:  # a nonstandard branch, computed densely
            features = ops.gather_cells(self._stem(ops, selected.feature_map), selected.cells)
        return ops.linear(features, *self._output_conv.linear_weight_and_bias)


def match_conv3x3(layer: Layer) -> tuple[Convolution, Layer] | None:
    """Return the convolution and activation if `layer` is a standard 3x3 Conv, and otherwise None."""
    match getattr(layer, "layers", None):
        case [Convolution(shape=(_, _, 3, 3)) as conv, ActivationLayer() as act] if conv.params == ConvParams(
            padding=(1, 1)
        ):
            return conv, act
    return None


def _convolve_patches(ops: SparseOps, layers: tuple[Convolution, Layer], patches: Tensor) -> Tensor:
    conv, activate = layers
    rows = ops.linear(patches, *conv.linear_weight_and_bias)
    # The reshape prevents OpenVINO from fusing the activation, which would compile a kernel for each cell count.
    return ops.reshape(activate(ops, ops.reshape(rows, (-1,))), (-1, conv.shape[0]))


# The prototype branch. Every mask is a weighted sum of its output maps.

MAX_PROTOTYPES = 1024  # a limit far above real models, which have 32
BIAS_CHANNEL_COUNT = 8  # one channel would suffice, but CPU and GPU kernels need multiples of 8
PROTOTYPE_LAYER_NAMES = ("feat_fuse", "cv1", "upsample", "cv2", "cv3")  # in order; only YOLO26 has the first


class PrototypeBranch:
    """Proto of YOLOv5 and Ultralytics, and Proto26, which first adds the coarser levels to the finest."""

    def __init__(self, head: PickledModule) -> None:
        head.validate_structure("proto" in head.children, "the child proto is missing")
        self.prototype_count, self._module = head.get_int("nm", MAX_PROTOTYPES), head.children["proto"]
        children = dict(self._module.children)
        children.pop("semseg", None)  # used only in training
        expected = (
            {*PROTOTYPE_LAYER_NAMES, "feat_refine"}
            if self._module.class_name == "Proto26"
            else {*PROTOTYPE_LAYER_NAMES[1:]}
        )
        self._module.validate_structure(
            children.keys() == expected, f"expected the children {', '.join(sorted(expected))}"
        )
        self._refine_layers = (
            [child.build_layer() for child in children["feat_refine"].children.values()]
            if "feat_refine" in children
            else []
        )
        layers = [children[name].build_layer() for name in PROTOTYPE_LAYER_NAMES if name in children]
        if _is_plain_2x_upsample(children["upsample"]) and (conv_and_activation := match_conv3x3(layers[-2])):
            conv, activation = conv_and_activation
            layers[-3:-1] = [UpsampledConvolution(children["upsample"].weights, conv), activation]
        self._layers = Sequential(layers)

    def __call__(self, ops: Ops, maps: Sequence[Tensor]) -> Tensor:
        """Return (batch, `prototype_count`, rows, columns) prototypes at twice the resolution of `maps[0]`."""
        x = maps[0]
        for level, refine in enumerate(self._refine_layers, 1):
            x = ops.add(x, ops.upsample(refine(ops, maps[level]), (2**level, 2**level), "nearest", False))
        prototypes = self._layers(ops, x)
        self._module.validate_structure(
            ops.size(prototypes, 1) == self.prototype_count,
            f"expected {self.prototype_count} prototypes, got {ops.size(prototypes, 1)}",
        )
        return prototypes


class UpsampledConvolution:
    """2x upsampling and a 3x3 convolution, fused into a transposed 4x4 convolution: 16 products per cell, not 40."""

    def __init__(self, upsampling: Weights, conv: Convolution) -> None:
        """`upsampling` has the weights of a transposed 2x2 convolution, or is empty for nearest-neighbor upsampling."""
        self._upsampling, self._conv = upsampling, conv

    @cached_property
    def _fused_weights(self) -> tuple[Array, Array, tuple[Array, Array] | None]:
        """The kernel, the bias, and a convolution that outputs constant ones if the upsampling has a bias."""
        (weight, bias), ones_conv = self._conv.weight_and_bias, None
        if "weight" in self._upsampling:
            upsample_kernel = self._upsampling["weight"].to_array()
        else:
            upsample_kernel = np.tile(np.eye(weight.shape[1], dtype=np.float32)[..., None, None], (2, 2))
        # This bias must not reach the 3x3's zero padding, so it becomes extra input channels
        if "bias" in self._upsampling:
            ones_conv = (
                np.zeros((BIAS_CHANNEL_COUNT, len(upsample_kernel), 1, 1), np.float32),
                np.ones(BIAS_CHANNEL_COUNT, np.float32),
            )
            bias_weights = self._upsampling["bias"].to_array()[:, None, None] / BIAS_CHANNEL_COUNT
            upsample_kernel = np.concatenate(
                [upsample_kernel, np.broadcast_to(bias_weights, (BIAS_CHANNEL_COUNT, *upsample_kernel.shape[1:]))]
            )
        kernel = np.zeros((len(upsample_kernel), len(weight), 4, 4), np.float32)
        for (y, x), (row, column) in product(np.ndindex(2, 2), np.ndindex(3, 3)):
            # A BLAS matrix product would round differently for each thread count.
            taps = upsample_kernel[..., y, x].copy(), weight[..., row, column].copy()
            kernel[..., 2 + y - row, 2 + x - column] += np.einsum("im,om->io", *taps)
        return kernel, bias.reshape(1, -1, 1, 1), ones_conv

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        kernel, bias, ones_conv = self._fused_weights
        if ones_conv:
            x = ops.concat([x, ops.conv(x, *ones_conv, ConvParams())])
        return ops.add(ops.conv_transpose(x, kernel, ConvParams((2, 2), (1, 1)), (0, 0)), ops.constant(bias))


def _is_plain_2x_upsample(module: PickledModule) -> bool:
    """Return whether `module` maps each cell independently to 2x2 cells, as in YOLOv5 and Ultralytics."""
    if module.type_name == "torch.nn.Upsample":
        return module.get_pair("scale_factor") == (2, 2) and module.state.get("mode") == "nearest"
    if module.type_name != "torch.nn.ConvTranspose2d":
        return False
    geometry = module.weights["weight"].shape[2:], read_conv_params(module), module.get_pair("output_padding")
    return geometry == ((2, 2), ConvParams((2, 2)), (0, 0))
