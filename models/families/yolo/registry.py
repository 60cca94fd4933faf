"""The builder for each layer class that a checkpoint may reference. A new layer type is one line here."""

from collections.abc import Callable

from ...layers import Layer
from . import blocks, blocks_attention, blocks_v7_v9, rtdetr, torch_layers
from .module import PickledModule

TORCH_PACKAGE, ULTRALYTICS_PACKAGE, ACTIVATIONS_PACKAGE = "torch.nn", "ultralytics", "utils.activations"
COMMON_PACKAGE, EXPERIMENTAL_PACKAGE = "models.common", "models.experimental"

LAYER_BUILDERS: list[tuple[list[str], str, Callable[[PickledModule], Layer]]] = [
    ([TORCH_PACKAGE], "Sequential ModuleList Identity Dropout", torch_layers.build_sequential),
    ([TORCH_PACKAGE], "Conv2d", torch_layers.build_convolution),
    ([TORCH_PACKAGE], "ConvTranspose2d", torch_layers.ConvTranspose),
    ([TORCH_PACKAGE], "BatchNorm2d", torch_layers.build_batch_norm),
    ([TORCH_PACKAGE], "Linear", torch_layers.build_linear),
    ([TORCH_PACKAGE], "LayerNorm", torch_layers.build_layer_norm),
    ([TORCH_PACKAGE], "MultiheadAttention", torch_layers.build_multi_head_attention),
    ([TORCH_PACKAGE], "MaxPool2d", torch_layers.build_max_pool),
    ([TORCH_PACKAGE], "ZeroPad2d", torch_layers.build_zero_pad),
    ([TORCH_PACKAGE], "Upsample", torch_layers.build_upsample),
    ([TORCH_PACKAGE], "LeakyReLU", torch_layers.build_leaky_relu),
    ([TORCH_PACKAGE], "ReLU", torch_layers.make_activation_builder("relu")),
    ([TORCH_PACKAGE], "ReLU6", torch_layers.make_activation_builder("relu6")),
    ([TORCH_PACKAGE], "GELU", torch_layers.make_activation_builder("gelu")),
    ([TORCH_PACKAGE, ACTIVATIONS_PACKAGE], "SiLU Swish", torch_layers.make_activation_builder("silu")),
    ([TORCH_PACKAGE, ACTIVATIONS_PACKAGE], "Hardswish", torch_layers.make_activation_builder("hardswish")),
    ([TORCH_PACKAGE, ACTIVATIONS_PACKAGE], "Mish MemoryEfficientMish", torch_layers.make_activation_builder("mish")),
    ([COMMON_PACKAGE, ULTRALYTICS_PACKAGE], "Conv DWConv", blocks.build_conv_block),
    ([COMMON_PACKAGE, ULTRALYTICS_PACKAGE], "DWConvTranspose2d", torch_layers.ConvTranspose),
    ([COMMON_PACKAGE, ULTRALYTICS_PACKAGE], "Concat", blocks.build_concat),
    ([COMMON_PACKAGE, ULTRALYTICS_PACKAGE], "Focus", blocks.Focus),
    (
        [COMMON_PACKAGE, ULTRALYTICS_PACKAGE],
        "Bottleneck RepBottleneck RepNBottleneck",
        blocks.make_sequential_builder("cv1", "cv2"),
    ),
    ([COMMON_PACKAGE, ULTRALYTICS_PACKAGE], "BottleneckCSP", blocks.BottleneckCSP),
    ([COMMON_PACKAGE, ULTRALYTICS_PACKAGE], "C3 C3x C3k C3TR C3SPP C3Ghost RepCSP RepNCSP", blocks.C3),
    ([COMMON_PACKAGE, ULTRALYTICS_PACKAGE], "SPP", blocks.SPP),
    ([COMMON_PACKAGE, ULTRALYTICS_PACKAGE], "SPPF", blocks.SPPF),
    ([COMMON_PACKAGE, ULTRALYTICS_PACKAGE], "TransformerBlock", blocks.TransformerBlock),
    ([COMMON_PACKAGE, ULTRALYTICS_PACKAGE], "TransformerLayer", blocks.TransformerLayer),
    ([COMMON_PACKAGE, ULTRALYTICS_PACKAGE, EXPERIMENTAL_PACKAGE], "GhostConv", blocks.GhostConv),
    ([COMMON_PACKAGE, ULTRALYTICS_PACKAGE, EXPERIMENTAL_PACKAGE], "GhostBottleneck", blocks.GhostBottleneck),
    ([COMMON_PACKAGE, EXPERIMENTAL_PACKAGE], "CrossConv", blocks.make_sequential_builder("cv1", "cv2")),
    ([COMMON_PACKAGE], "Contract", blocks.build_contract),
    ([COMMON_PACKAGE], "Expand", blocks.build_expand),
    ([EXPERIMENTAL_PACKAGE], "C3", blocks.BottleneckCSP),  # an older block of the same name
    ([EXPERIMENTAL_PACKAGE], "Sum", blocks.Sum),
    ([EXPERIMENTAL_PACKAGE], "MixConv2d", blocks.MixConv),
    ([ULTRALYTICS_PACKAGE], "C2", blocks.C2),
    ([ULTRALYTICS_PACKAGE], "C2f C3k2 C2fCIB", blocks.C2f),
    ([COMMON_PACKAGE, ULTRALYTICS_PACKAGE], "RepConv RepConvN RepVGGDW", torch_layers.build_rep_conv),
    ([COMMON_PACKAGE], "MP SP", blocks.make_sequential_builder("m")),
    ([COMMON_PACKAGE], "ReOrg", blocks_v7_v9.ReOrg),
    ([COMMON_PACKAGE], "Shortcut", blocks_v7_v9.Shortcut),
    ([COMMON_PACKAGE], "DownC", blocks_v7_v9.DownC),
    ([COMMON_PACKAGE], "SPPCSPC", blocks_v7_v9.SPPCSPC),
    ([COMMON_PACKAGE, ULTRALYTICS_PACKAGE], "Silence", blocks.make_sequential_builder()),
    ([COMMON_PACKAGE, ULTRALYTICS_PACKAGE], "RepNCSPELAN4 ELAN1", blocks_v7_v9.ELAN),
    ([COMMON_PACKAGE, ULTRALYTICS_PACKAGE], "SPPELAN", blocks_v7_v9.SPPELAN),
    ([COMMON_PACKAGE, ULTRALYTICS_PACKAGE], "AConv", blocks_v7_v9.AConv),
    ([COMMON_PACKAGE, ULTRALYTICS_PACKAGE], "ADown", blocks_v7_v9.ADown),
    ([COMMON_PACKAGE, ULTRALYTICS_PACKAGE], "CBLinear", blocks_v7_v9.CBLinear),
    ([COMMON_PACKAGE, ULTRALYTICS_PACKAGE], "CBFuse", blocks_v7_v9.CBFuse),
    ([ULTRALYTICS_PACKAGE], "SCDown", blocks.make_sequential_builder("cv1", "cv2")),
    ([ULTRALYTICS_PACKAGE], "CIB", blocks.make_sequential_builder("cv1")),
    ([ULTRALYTICS_PACKAGE], "PSA", blocks_attention.PSA),
    ([ULTRALYTICS_PACKAGE], "C2PSA", blocks_attention.C2PSA),
    ([ULTRALYTICS_PACKAGE], "PSABlock", blocks_attention.PSABlock),
    ([ULTRALYTICS_PACKAGE], "Attention", blocks_attention.Attention),
    ([ULTRALYTICS_PACKAGE], "A2C2f", blocks_attention.A2C2f),
    ([ULTRALYTICS_PACKAGE], "ABlock", blocks_attention.ABlock),
    ([ULTRALYTICS_PACKAGE], "AAttn", blocks_attention.AreaAttention),
    ([ULTRALYTICS_PACKAGE], "HGStem", rtdetr.HGStem),
    ([ULTRALYTICS_PACKAGE], "HGBlock", rtdetr.HGBlock),
    ([ULTRALYTICS_PACKAGE], "LightConv", blocks.make_sequential_builder("conv1", "conv2")),
    ([ULTRALYTICS_PACKAGE], "ResNetLayer", blocks.make_sequential_builder("layer")),
    ([ULTRALYTICS_PACKAGE], "ResNetBlock", rtdetr.ResNetBlock),
    ([ULTRALYTICS_PACKAGE], "RepC3", rtdetr.RepC3),
    ([ULTRALYTICS_PACKAGE], "AIFI", rtdetr.AIFI),
    ([ULTRALYTICS_PACKAGE], "MLP", rtdetr.MLP),
    ([ULTRALYTICS_PACKAGE], "MSDeformAttn", rtdetr.DeformableAttention),
    ([ULTRALYTICS_PACKAGE], "DeformableTransformerDecoderLayer", rtdetr.DeformableDecoderLayer),
]

LAYER_REGISTRY = {
    f"{package}.{name}": builder
    for packages, names, builder in LAYER_BUILDERS
    for package in packages
    for name in names.split()
}
