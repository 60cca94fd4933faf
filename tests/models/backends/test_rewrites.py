"""The rewritten OpenVINO network matches the original."""

from collections import Counter

import numpy as np
import pytest
import torch
from torch import nn

from models.api import RuntimeConfig, load_model
from models.backends.openvino_ops import OpenVinoOps
from models.backends.openvino_rewrites import optimize_network, transform_kernels
from models.backends.openvino_runtime import get_openvino_core, import_openvino
from models.ops import ConvParams
from tests import checkpoints
from tests.checkpoints import StubLayer
from tests.helpers import predict_rows

SAME_PADDING = ConvParams(padding=(1, 1))


def apply_random_conv(ops, x, out_channels, kernel_size, params=None):
    rng = np.random.default_rng(out_channels)
    params = params or ConvParams()
    weight = (
        rng.normal(size=(out_channels, ops.size(x, 1) // params.groups, kernel_size, kernel_size)).astype("f4") / 30
    )
    return ops.conv(x, weight, rng.normal(size=out_channels).astype("f4"), params)


def compare_rewritten(forward, sizes):
    """Assert that the rewritten network matches at each of `sizes`, and return its operation counts by type."""
    opset = import_openvino().opset13
    images = opset.parameter([-1, -1, -1, 3], np.float32)
    ops = OpenVinoOps(opset, False)
    original = import_openvino().Model([forward(ops, ops.permute(images, (0, 3, 1, 2)))], [images])
    rewritten = original.clone()
    optimize_network(opset, rewritten)
    compiled = [
        get_openvino_core().compile_model(network, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
        for network in (original, rewritten)
    ]
    for batch, height, width in sizes:
        values = np.random.default_rng(height).normal(size=(batch, height, width, 3)).astype("f4")
        expected, actual = (compiled_network([values])[0] for compiled_network in compiled)
        np.testing.assert_allclose(actual, expected, atol=2e-5 * np.abs(expected).max(), rtol=0)
    return Counter(node.get_type_name() for node in rewritten.get_ops())


def test_winograd_matches_at_every_tile_remainder_and_batch_size():
    sizes = [(1, 1, 1), *np.random.default_rng(0).integers(1, [4, 23, 23], (40, 3)).tolist()]
    op_counts = compare_rewritten(
        lambda ops, x: apply_random_conv(ops, apply_random_conv(ops, x, 96, 1), 104, 3, SAME_PADDING), sizes
    )
    assert op_counts["Convolution"] == 1 and op_counts["MatMul"] == 3


@pytest.mark.parametrize(
    ("channels", "stride", "params"),
    [
        (64, 1, SAME_PADDING),
        (96, 32, SAME_PADDING),
        (96, 1, ConvParams()),
        (96, 1, ConvParams(padding=(1, 0))),
        (96, 1, ConvParams((2, 2), (1, 1))),
        (96, 1, ConvParams(padding=(1, 1), dilation=(2, 2))),
        (192, 1, ConvParams(padding=(1, 1), groups=2)),
    ],
)
def test_ineligible_convolutions_are_not_rewritten(channels, stride, params):
    def forward(ops, x):
        return apply_random_conv(
            ops, apply_random_conv(ops, x, channels, 1, ConvParams((stride, stride))), channels, 3, params
        )

    assert not compare_rewritten(forward, [(1, 64, 96)])["MatMul"]


@pytest.mark.parametrize(
    ("kernel_size", "activation", "axis", "expected_count"),
    [(1, "silu", 1, 0), (3, "silu", 1, 1), (1, "relu", 1, 1), (1, "silu", 2, 1)],
)
def test_channel_split_of_pointwise_convolution_is_removed(kernel_size, activation, axis, expected_count):
    def forward(ops, x):
        y = apply_random_conv(ops, x, 12, kernel_size, SAME_PADDING if kernel_size == 3 else None)
        return ops.concat(ops.split(ops.activate(y, activation), [3, 4, 5], axis)[::-1], axis)

    assert compare_rewritten(forward, [(2, 12, 7)])["VariadicSplit"] == expected_count


@pytest.mark.parametrize(("mode", "expected_count"), [("nearest", 6), ("bilinear", 4)])
def test_convolution_moves_before_nearest_upsampling_only(mode, expected_count):
    def forward(ops, x):
        upsampled = ops.upsample(apply_random_conv(ops, x, 8, 1, ConvParams((2, 2))), (2, 2), mode, False)
        concatenated = ops.concat([upsampled, apply_random_conv(ops, x, 5, 1)])
        return ops.concat(
            [ops.activate(apply_random_conv(ops, concatenated, out_channels, 1), "silu") for out_channels in (4, 6)]
        )

    assert compare_rewritten(forward, [(1, 2, 2), (3, 10, 24)])["Convolution"] == expected_count


def test_wide_checkpoint_matches_torch_with_cold_and_warm_cache():
    torch.manual_seed(0)
    convs = nn.Conv2d(3, 128, 8, 8), nn.Conv2d(128, 128, 3, padding=1), nn.Conv2d(128, 96, 3, padding=1)
    layers = [StubLayer("models.common.Conv", conv=conv, act=nn.SiLU()) for conv in convs]
    checkpoints.save_checkpoint(
        {"model": checkpoints.build_detection_model(layers, [nn.Conv2d(96, 6, 1)], ["a"])}, "wide.pt"
    )
    images = np.random.default_rng(0).integers(0, 256, (2, 96, 168, 3), np.uint8)
    expected, cold, cached = (
        np.array(predict_rows(load_model(["wide.pt"], RuntimeConfig("cpu", backend, 2)), images))
        for backend in ("torch", "openvino", "openvino")
    )
    np.testing.assert_allclose(cold, expected, rtol=1e-5, atol=1e-5)
    np.testing.assert_array_equal(cached, cold)


def test_winograd_kernel_transform_is_independent_of_partitioning():
    weight = np.random.default_rng(0).normal(size=(96, 101, 3, 3)).astype(np.float32)
    per_channel = [transform_kernels(weight[5:6, channel : channel + 1]) for channel in range(101)]
    assert np.array_equal(transform_kernels(weight)[:, 5:6], np.concatenate(per_channel, 2))
