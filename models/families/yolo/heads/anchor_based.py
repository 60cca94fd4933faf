"""YOLOv5's anchor-based heads."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from ....arrays import sigmoid
from ....config import YOLOV5_CONFIG
from ....errors import ModelError
from ....ops import Array, ConvParams, Ops, SparseOps, Tensor
from ..module import PickledModule
from ..torch_layers import build_pointwise_conv
from .base import AnchorPoints, GridHead, LogitGatherer
from .branches import MAX_PROTOTYPES, PrototypeBranch


class AnchorHead(GridHead):
    """Detect, or Segment without its masks."""

    base_config = YOLOV5_CONFIG

    def __init__(self, module: PickledModule) -> None:
        if "m" not in module.children:
            raise ModelError("the head of YOLOv5 v1.0 is unsupported: use v2.0 or later")
        module.validate_structure(module.children.keys() <= {"m", "proto"}, "expected only the branches m and proto")
        super().__init__(module)
        self._convs = [build_pointwise_conv(child) for child in module.children["m"].children.values()]
        module.validate_structure(
            len(self._convs) == len(self.strides),
            f"expected {len(self.strides)} levels, one per stride, got {len(self._convs)}",
        )
        anchors = module.weights["anchors"].to_array().reshape(len(self.strides), -1, 2)
        self.anchors = anchors * np.array(self.strides, np.float32)[:, None, None]
        self._values_per_anchor = 5 + self.class_count  # excludes unused values
        coefficient_count = module.get_int("nm", MAX_PROTOTYPES) if module.class_name == "Segment" else 0
        expected = self._values_per_anchor + coefficient_count
        for conv in self._convs:
            actual = conv.shape[0] / anchors.shape[1]
            error_message = f"expected {expected} values per box, got {actual:g}, as in a landmark or pose head"
            module.validate_structure(actual == expected, error_message)

    @cached_property
    def _kernels(self) -> list[tuple[Array, ...]]:
        """For each level, the objectness weight and bias, then the weight and bias of full rows."""
        kernels = []
        for conv in self._convs:
            weight, bias = (x.reshape(self.anchors.shape[1], -1, *x.shape[1:]) for x in conv.weight_and_bias)
            row_kernel = (
                weight[:, : self._values_per_anchor].reshape(-1, conv.shape[1]),
                bias[:, : self._values_per_anchor].ravel(),
            )
            kernels.append(tuple(map(np.ascontiguousarray, (weight[:, 4], bias[:, 4], *row_kernel))))
        return kernels

    def select_cells(self, ops: SparseOps, level: int, x: Tensor, min_logit: Tensor) -> tuple[Tensor, Tensor]:
        object_weight, object_bias, weight, bias = self._kernels[level]
        cells = ops.find_cells_above(ops.conv(x, object_weight, object_bias, ConvParams()), min_logit)
        return cells, ops.linear(ops.gather_cells(x, cells), weight, bias)

    def compute_dense_scores(self, ops: Ops, level: int, x: Tensor) -> tuple[Tensor, LogitGatherer]:
        object_weight, object_bias, weight, bias = self._kernels[level]
        tokens = ops.to_tokens(x)

        def gather_logits(image_indices: Tensor, positions: Tensor) -> Tensor:
            anchor, cell = positions // tokens.shape[1], positions % tokens.shape[1]
            by_anchor = ops.reshape(
                ops.linear(tokens[image_indices, cell], weight, bias), (0, -1, self._values_per_anchor)
            )
            return by_anchor.gather(1, anchor[:, None, None].expand(-1, 1, self._values_per_anchor))[:, 0]

        return ops.conv(x, object_weight, object_bias, ConvParams()), gather_logits

    def decode_logits(self, logits: Tensor, anchor_points: AnchorPoints) -> Tensor:
        rows = sigmoid(logits)
        rows[:, :2] = (rows[:, :2] * 2 + (anchor_points.cells - 0.5)) * anchor_points.strides
        rows[:, 2:4] = (rows[:, 2:4] * 2) ** 2 * anchor_points.anchors
        rows[:, 5 + self.class_count :] = logits[:, 5 + self.class_count :]  # mask coefficients, if any, get no sigmoid
        return rows


class AnchorMaskHead(AnchorHead):
    """Segment."""

    base_config = replace(YOLOV5_CONFIG, task="segment")
    boxes_only_head = AnchorHead

    def __init__(self, module: PickledModule) -> None:
        super().__init__(module)
        self.prototypes = PrototypeBranch(module)
        self._values_per_anchor += self.prototypes.prototype_count
