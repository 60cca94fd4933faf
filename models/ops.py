"""The operations that networks are defined with.

A network is written once, against `Ops`. The torch runtime executes each call. The OpenVINO runtime traces it into a
graph, so the CPU path never imports torch. Batch size, height and width are dynamic during tracing, so no operation
takes them as integers.

Only the head differs by device. On a CPU, it computes only the cells that may pass the threshold (`SparseOps`). On a
GPU, a data-dependent cell count would force a synchronization, so every shape is fixed (`DeviceOps`).
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal, NamedTuple, Protocol

from numpy.typing import NDArray

Array = NDArray[Any]
Tensor = Any
Pair = tuple[int, int]
Activation = Literal["silu", "relu", "relu6", "hardswish", "mish", "gelu", "sigmoid"]
# (image, row, column) offsets into a feature map with a padding of 1
NEIGHBOR_OFFSETS = [(0, row, column) for row in range(3) for column in range(3)]


class ConvParams(NamedTuple):
    """The arguments of torch's `conv2d`, in its order. Pairs are height and width."""

    stride: Pair = (1, 1)
    padding: Pair = (0, 0)
    dilation: Pair = (1, 1)
    groups: int = 1


class Ops(Protocol):
    """Feature maps are (batch, channels, height, width). Weights have torch's layouts."""

    def normalize_image(self, pixels: Tensor) -> Tensor:
        """Convert (batch, height, width, 3) pixels from 0 to 255 to a feature map from 0 to 1."""

    def constant(self, values: Array) -> Tensor: ...
    def size(self, x: Tensor, axis: int) -> int:
        """Return the length of `axis`, which must not depend on the input size."""

    def conv(self, x: Tensor, weight: Array, bias: Array, params: ConvParams) -> Tensor: ...
    def conv_activate(self, x: Tensor, weight: Array, bias: Array, params: ConvParams, function: Activation) -> Tensor:
        """`conv` and then `activate`, which a backend may fuse."""

    def conv_transpose(self, x: Tensor, weight: Array, params: ConvParams, output_padding: Pair) -> Tensor: ...
    def linear(self, x: Tensor, weight: Array, bias: Array) -> Tensor: ...
    def activate(self, x: Tensor, function: Activation) -> Tensor: ...
    def leaky_relu(self, x: Tensor, slope: float) -> Tensor: ...
    def layer_norm(self, x: Tensor, weight: Array, bias: Array) -> Tensor: ...
    def group_norm(self, x: Tensor, groups: int, weight: Array, bias: Array) -> Tensor: ...
    def softmax(self, x: Tensor) -> Tensor: ...
    def attention(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Scaled dot-product attention over (batch, heads, tokens, width)."""

    def matmul_transposed(self, a: Tensor, b: Tensor) -> Tensor:
        """`a` times `b` transposed, over the last two axes."""

    def add(self, a: Tensor, b: Tensor) -> Tensor: ...
    def multiply(self, a: Tensor, b: Tensor) -> Tensor: ...
    def clamp(self, x: Tensor, low: float, high: float) -> Tensor: ...
    def logit(self, x: Tensor) -> Tensor: ...
    def all_between(self, x: Tensor, low: float, high: float) -> Tensor:
        """Return whether `low < x < high` for all values along the last axis, which is kept with length 1."""

    def where(self, condition: Tensor, x: Tensor, fill_value: float) -> Tensor: ...
    def mean(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        """Average over `axes`, and drop them."""

    def channel_max(self, x: Tensor) -> Tensor: ...
    def max_pool(self, x: Tensor, kernel_size: Pair, stride: Pair, padding: Pair, ceil_mode: bool) -> Tensor: ...
    def average_pool(self, x: Tensor, kernel_size: Pair) -> Tensor:
        """Pool with a stride of 1 and no padding."""

    def pad(self, x: Tensor, before: Pair, after: Pair) -> Tensor: ...
    def upsample(self, x: Tensor, factor: Pair, mode: str, align_corners: bool) -> Tensor: ...
    def resize_like(self, x: Tensor, reference: Tensor) -> Tensor:
        """Resize `x` to the height and width of `reference`, by nearest neighbor."""

    def concat(self, parts: Sequence[Tensor], axis: int = 1) -> Tensor: ...
    def split(self, x: Tensor, sizes: Sequence[int], axis: int = 1) -> list[Tensor]: ...
    def reshape(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        """In `shape`, 0 keeps that axis's length and -1 is inferred."""

    def permute(self, x: Tensor, axes: Sequence[int]) -> Tensor: ...
    def to_tokens(self, x: Tensor) -> Tensor:
        """Convert a feature map to (batch, height x width, channels). `to_feature_map` is the inverse."""

    def to_feature_map(self, tokens: Tensor, reference: Tensor) -> Tensor: ...
    def gather_position_encodings(self, table: Array, reference: Tensor) -> Tensor:
        """Return (1, cells, 2 x width): the rows of `table` at the row and column index of each cell of `reference`."""

    def make_cell_boxes(self, reference: Tensor, box_size: float) -> Tensor:
        """Return (1, cells, 4): the center x and y of each cell of `reference`, from 0 to 1, and `box_size` twice."""

    def gather_top_tokens(self, scores: Tensor, count: int, tables: Sequence[Tensor]) -> list[Tensor]:
        """Gather from each of `tables` the `count` tokens with the highest maximum score, or all if there are fewer.

        All tensors are (batch, tokens, width). A table with a batch size of 1 is broadcast.
        """

    def sample_weighted(self, x: Tensor, points: Tensor, weights: Tensor) -> Tensor:
        """Return (batch, channels, queries) weighted sums of bilinear samples of `x`, which is zero-padded.

        The channels are split equally among the heads. `weights` is (batch, queries, heads, n). `points` has one more
        axis for x and y, from 0 to 1 across the feature map.
        """


class SparseOps(Ops, Protocol):
    def find_cells_above(self, x: Tensor, threshold: Tensor) -> Tensor:
        """Return the (n, 4) image, channel, row and column of each value above `threshold` or NaN, in order."""

    def gather_cells(self, x: Tensor, cells: Tensor) -> Tensor:
        """Return the (n, channels) features at the image, row and column of each of `cells`."""

    def to_channels_last(self, x: Tensor) -> Tensor: ...
    def gather_neighbors(self, grid: Tensor, cells: Tensor) -> Tensor:
        """Return the (n, 3 x 3 x channels) neighborhoods of `cells` in the zero-padded, channels-last `grid`."""

    def scatter_cells(self, rows: Tensor, cells: Tensor, reference: Tensor) -> Tensor:
        """Return a channels-last map of the size of `reference`, with `rows` at `cells` and zeros elsewhere."""


class DeviceOps(Ops, Protocol):
    """Operations on torch tensors, whose methods may also be called directly."""

    dtype: Any  # the network's precision

    def get_shape_constant(self, factory: Callable[..., Array], *shape: Hashable) -> Tensor:
        """Return `factory(*shape)` on the device, with its dtype unchanged. Recently used shapes are cached."""

    def to_float32(self, logits: Tensor) -> Tensor:
        """Convert to float32.

        Values that overflowed a narrower dtype become NaN, so that a sigmoid cannot mask them.
        """


class Candidates(NamedTuple):
    """The device output named "rows". The host receives the selected rows in order, and their per-image "counts"."""

    keep_mask: Tensor  # (batch, n) booleans
    decode_rows: Callable[[Tensor, Tensor], Tensor]  # maps (k,) image indices and (k,) indices below n to (k, width)


class TensorSpec(NamedTuple):
    shape: tuple[int, ...]  # -1 for a dynamic axis
    dtype: str = "float32"


class Graph(NamedTuple):
    """A network with named inputs and outputs. `cache_key` identifies it in the cache of compiled networks."""

    cache_key: tuple[object, ...]
    inputs: dict[str, TensorSpec]
    forward: Callable[[SparseOps, dict[str, Tensor]], dict[str, Tensor]]
    # The forward function for torch, which receives each input of shape (1,) as a scalar
    device_forward: Callable[[DeviceOps, dict[str, Tensor]], dict[str, Tensor]] | None = None
