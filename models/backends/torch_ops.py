"""`DeviceOps` that execute in torch. After the constants are uploaded, no operation synchronizes with the device."""

import threading
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..ops import Activation, Array, ConvParams, Pair
from .cuda_graphs import retain_for_graph
from .torch_transfer import synchronize_uploads

SHAPE_CONSTANT_CACHE_SIZE = 64  # images letterbox to about 40 shapes, each with about 1 MB of constants
MAX_FUSED_ELEMENTS = 1 << 30  # the kernels use 32-bit offsets


class FusedKernels:
    """The Triton kernels of one runtime. They are None until `enable`, since importing Triton takes a second."""

    apply_bias_silu: Callable[[Tensor, Tensor], Tensor] | None = None

    def enable(self, device: torch.device, dtype: torch.dtype) -> None:
        """Compile the kernels, and compare them with torch's operators. Raises if either step fails."""
        from .triton_kernels import apply_bias_silu

        bias = torch.linspace(-2, 2, 24).to(device, dtype)
        feature_map = torch.linspace(-20, 20, 2 * 24 * 40).to(device, dtype).view(2, 5, 8, 24).permute(0, 3, 1, 2)
        expected = functional.silu(feature_map + bias[:, None, None])
        if not torch.allclose(apply_bias_silu(feature_map, bias), expected, 0.02, 0.002):
            raise RuntimeError("the bias and SiLU kernel differs from torch's operators")
        self.apply_bias_silu = apply_bias_silu


class TorchOps:
    """Holds one copy of the weights, which all sessions of a device share."""

    def __init__(self, device: torch.device, dtype: torch.dtype, fused_kernels: FusedKernels | None = None) -> None:
        self._device, self.dtype, self._fused_kernels = device, dtype, fused_kernels or FusedKernels()
        self._device_constants: dict[int, tuple[Array, Tensor]] = {}
        self._thread_local = threading.local()

    def normalize_image(self, pixels: Tensor) -> Tensor:
        return pixels.permute(0, 3, 1, 2).to(self.dtype) / 255

    def constant(self, values: Array) -> Tensor:
        """Upload `values` once per array object. The cache key is `id(values)`, so layers must reuse their arrays."""
        if id(values) not in self._device_constants:
            layout = torch.channels_last if values.ndim == 4 else torch.contiguous_format
            tensor = torch.from_numpy(values).to(device=self._device, dtype=self.dtype, memory_format=layout)
            synchronize_uploads(self._device)
            self._device_constants.setdefault(id(values), (values, tensor))  # another session may have uploaded it
        return self._device_constants[id(values)][1]

    def get_shape_constant(self, factory: Callable[..., Array], *shape: Hashable) -> Tensor:
        # The cache is per session, since a tensor must not be freed while another stream reads it.
        if not hasattr(self._thread_local, "upload"):
            device = self._device
            self._thread_local.upload = lru_cache(SHAPE_CONSTANT_CACHE_SIZE)(
                lambda make, shape: torch.from_numpy(make(*shape)).to(device)
            )
        return retain_for_graph(self._thread_local.upload(factory, shape))

    def to_float32(self, logits: Tensor) -> Tensor:
        return logits if logits.dtype == torch.float32 else logits.float().nan_to_num(torch.nan, torch.nan, torch.nan)

    def size(self, x: Tensor, axis: int) -> int:
        return x.shape[axis]

    def conv(self, x: Tensor, weight: Array, bias: Array, params: ConvParams) -> Tensor:
        return functional.conv2d(x, self.constant(weight), self.constant(bias), *params)

    def conv_activate(self, x: Tensor, weight: Array, bias: Array, params: ConvParams, function: Activation) -> Tensor:
        apply_bias_silu = self._fused_kernels.apply_bias_silu
        if apply_bias_silu is None or function != "silu":
            return self.activate(self.conv(x, weight, bias, params), function)
        y = functional.conv2d(x, self.constant(weight), None, *params)
        if y.is_contiguous(memory_format=torch.channels_last) and y.numel() <= MAX_FUSED_ELEMENTS:
            return apply_bias_silu(y, self.constant(bias))
        return functional.silu(y + self.constant(bias)[:, None, None])

    def conv_transpose(self, x: Tensor, weight: Array, params: ConvParams, output_padding: Pair) -> Tensor:
        return functional.conv_transpose2d(x, self.constant(weight), output_padding=output_padding, **params._asdict())

    def linear(self, x: Tensor, weight: Array, bias: Array) -> Tensor:
        return functional.linear(x, self.constant(weight), self.constant(bias))

    def activate(self, x: Tensor, function: Activation) -> Tensor:
        return getattr(functional, function)(x)

    def leaky_relu(self, x: Tensor, slope: float) -> Tensor:
        return functional.leaky_relu(x, slope)

    def layer_norm(self, x: Tensor, weight: Array, bias: Array) -> Tensor:
        return functional.layer_norm(x, weight.shape, self.constant(weight), self.constant(bias))

    def group_norm(self, x: Tensor, groups: int, weight: Array, bias: Array) -> Tensor:
        return functional.group_norm(x, groups, self.constant(weight), self.constant(bias))

    def softmax(self, x: Tensor) -> Tensor:
        return x.softmax(-1)

    def attention(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return functional.scaled_dot_product_attention(query, key, value)

    def matmul_transposed(self, a: Tensor, b: Tensor) -> Tensor:
        return a @ b.transpose(-1, -2)

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        return a + b

    def multiply(self, a: Tensor, b: Tensor) -> Tensor:
        return a * b

    def clamp(self, x: Tensor, low: float, high: float) -> Tensor:
        return x.clamp(low, high)

    def logit(self, x: Tensor) -> Tensor:
        return x.logit().to(self.dtype)

    def all_between(self, x: Tensor, low: float, high: float) -> Tensor:
        return ((x > low) & (x < high)).all(-1, keepdim=True)

    def where(self, condition: Tensor, x: Tensor, fill_value: float) -> Tensor:
        return x.masked_fill(~condition, fill_value)

    def mean(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        return x.mean(tuple(axes))

    def channel_max(self, x: Tensor) -> Tensor:
        return x.amax(1, keepdim=True)

    def max_pool(self, x: Tensor, kernel_size: Pair, stride: Pair, padding: Pair, ceil_mode: bool) -> Tensor:
        return functional.max_pool2d(x, kernel_size, stride, padding, ceil_mode=ceil_mode)

    def average_pool(self, x: Tensor, kernel_size: Pair) -> Tensor:
        return functional.avg_pool2d(x, kernel_size, 1)

    def pad(self, x: Tensor, before: Pair, after: Pair) -> Tensor:
        return functional.pad(x, (before[1], after[1], before[0], after[0]))

    def upsample(self, x: Tensor, factor: Pair, mode: str, align_corners: bool) -> Tensor:
        return functional.interpolate(x, None, factor, mode, None if mode == "nearest" else align_corners)

    def resize_like(self, x: Tensor, reference: Tensor) -> Tensor:
        return functional.interpolate(x, reference.shape[2:])

    def concat(self, parts: Sequence[Tensor], axis: int = 1) -> Tensor:
        return torch.cat(list(parts), axis)

    def split(self, x: Tensor, sizes: Sequence[int], axis: int = 1) -> list[Tensor]:
        return list(torch.split(x, list(sizes), axis))

    def reshape(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        return x.reshape([length or x.shape[axis] for axis, length in enumerate(shape)])

    def permute(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        return x.permute(*axes)

    def to_tokens(self, x: Tensor) -> Tensor:
        return x.flatten(2).transpose(1, 2)

    def to_feature_map(self, tokens: Tensor, reference: Tensor) -> Tensor:
        return tokens.transpose(1, 2).reshape(len(tokens), -1, *reference.shape[2:])

    def gather_position_encodings(self, table: Array, reference: Tensor) -> Tensor:
        codes, (height, width) = self.constant(table), reference.shape[2:]
        return torch.cat(torch.broadcast_tensors(codes[:height, None], codes[None, :width]), 2).flatten(0, 1)[None]

    def make_cell_boxes(self, reference: Tensor, box_size: float) -> Tensor:
        return self.get_shape_constant(_compute_cell_boxes, *reference.shape[2:], box_size)

    def gather_top_tokens(self, scores: Tensor, count: int, tables: Sequence[Tensor]) -> list[Tensor]:
        top_indices = scores.amax(2).topk(min(count, scores.shape[1])).indices[..., None]
        return [x.expand(len(top_indices), -1, -1).gather(1, top_indices.expand(-1, -1, x.shape[2])) for x in tables]

    def sample_weighted(self, x: Tensor, points: Tensor, weights: Tensor) -> Tensor:
        points, weights = (y.transpose(1, 2).flatten(0, 1) for y in (points, weights))
        samples = functional.grid_sample(x.reshape(len(points), -1, *x.shape[2:]), 2 * points - 1, align_corners=False)
        return (samples * weights[:, None]).sum(3).reshape(*x.shape[:2], -1)


def _compute_cell_boxes(height: int, width: int, box_size: float) -> Array:
    rows, columns = np.indices((height, width), np.float32).reshape(2, 1, -1) + 0.5
    return np.stack([columns / width, rows / height, *[np.full_like(rows, box_size)] * 2], axis=2)
