"""Triton kernels. Importing this module imports Triton, which takes about a second."""

import triton  # type: ignore[import-untyped]
import triton.language as tl  # type: ignore[import-untyped]
from torch import Tensor

BLOCK_SIZE = 1024  # elements per program: 8 per thread, which is one 16-byte load in fp16


@triton.jit(do_not_specialize=["channel_count"])  # type: ignore[untyped-decorator]
def bias_silu_kernel(values, bias, element_count, channel_count, BLOCK_SIZE: tl.constexpr):  # type: ignore[no-untyped-def]
    offsets = tl.program_id(0) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    mask = offsets < element_count
    x = tl.load(values + offsets, mask).to(tl.float32) + tl.load(bias + offsets % channel_count).to(tl.float32)
    tl.store(values + offsets, (x / (1 + tl.exp(-x))).to(values.dtype.element_ty), mask)


def apply_bias_silu(feature_map: Tensor, bias: Tensor) -> Tensor:
    """Compute `silu(feature_map + bias)` in place, in one pass over memory.

    Args:
        feature_map: (batch, channels, height, width), contiguous in channels-last order, under 2**31 elements.
        bias: (channels,), on the same device.
    """
    element_count = feature_map.numel()
    grid = (-(-element_count // BLOCK_SIZE),)
    bias_silu_kernel[grid](feature_map, bias, element_count, len(bias), BLOCK_SIZE, enable_fp_fusion=True)
    return feature_map
