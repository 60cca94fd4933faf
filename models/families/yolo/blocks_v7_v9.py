"""The blocks of YOLOv7 and YOLOv9."""

from functools import reduce

from ...layers import Layer
from ...ops import ConvParams, Ops, Tensor
from .blocks import MAX_CHANNELS, Block, concat_chained_outputs, make_space_to_depth_kernel, split_in_half
from .torch_layers import Sequential

# The blocks of YOLOv7.


class ReOrg(Block):
    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.conv(x, *make_space_to_depth_kernel(ops.size(x, 1), 2, columns_first=True), ConvParams((2, 2)))


class Shortcut(Block):
    def __call__(self, ops: Ops, parts: list[Tensor]) -> Tensor:
        first, second = parts
        return ops.add(first, second)


class DownC(Block):
    cv1: Layer
    cv2: Layer
    cv3: Layer
    mp: Layer

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.concat([self.cv2(ops, self.cv1(ops, x)), self.cv3(ops, self.mp(ops, x))])


class SPPCSPC(Block):
    cv1: Layer
    cv2: Layer
    cv3: Layer
    cv4: Layer
    cv5: Layer
    cv6: Layer
    cv7: Layer
    m: Sequential

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        main_branch = self.cv4(ops, self.cv3(ops, self.cv1(ops, x)))
        pooled = ops.concat([main_branch, *(pool(ops, main_branch) for pool in self.m.layers)])
        return self.cv7(ops, ops.concat([self.cv6(ops, self.cv5(ops, pooled)), self.cv2(ops, x)]))


# The blocks of YOLOv9, which are identical in the original and Ultralytics implementations.


class ELAN(Block):
    cv1: Layer
    cv2: Layer
    cv3: Layer
    cv4: Layer

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        return self.cv4(ops, concat_chained_outputs(ops, split_in_half(ops, self.cv1(ops, x)), [self.cv2, self.cv3]))


class SPPELAN(Block):
    cv1: Layer
    cv2: Layer
    cv3: Layer
    cv4: Layer
    cv5: Layer

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        return self.cv5(ops, concat_chained_outputs(ops, [self.cv1(ops, x)], [self.cv2, self.cv3, self.cv4]))


class AConv(Block):
    cv1: Layer

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        return self.cv1(ops, ops.average_pool(x, (2, 2)))


class ADown(Block):
    cv1: Layer
    cv2: Layer

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        first, second = split_in_half(ops, ops.average_pool(x, (2, 2)))
        return ops.concat([self.cv1(ops, first), self.cv2(ops, ops.max_pool(second, (3, 3), (2, 2), (1, 1), False))])


class CBLinear(Block):
    """Returns a list of feature maps, one for each CBFuse that reads it."""

    conv: Layer

    def __call__(self, ops: Ops, x: Tensor) -> list[Tensor]:
        return ops.split(self.conv(ops, x), self.module.get_ints("c2s", None, MAX_CHANNELS))


class CBFuse(Block):
    def __call__(self, ops: Ops, parts: list[Tensor]) -> Tensor:
        *map_lists, reference = parts
        selected = (maps[index] for maps, index in zip(map_lists, self.module.get_ints("idx", None), strict=False))
        return reduce(ops.add, [*(ops.resize_like(x, reference) for x in selected), reference])
