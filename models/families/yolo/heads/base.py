"""The base classes of heads."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from ....arrays import get_array_module
from ....config import ModelConfig
from ....errors import ModelError
from ....ops import Array, Candidates, DeviceOps, Ops, Pair, SparseOps, Tensor
from ....prediction import Prediction
from ..module import PickledModule

MAX_CLASSES = 100_000  # a limit far above real models


class Head(ABC):
    """Reads one feature map per level. A level's `min_logit` is the logit below which its rows may be omitted."""

    base_config: ModelConfig  # the implementation's defaults
    boxes_only_head: "type[Head] | None" = None  # the head that reads the same layer for `--task detect`
    class_count: int
    strides: list[float]  # of each level
    needs_nms = True

    @abstractmethod
    def __init__(self, module: PickledModule) -> None: ...

    def build_config(self) -> ModelConfig:
        """Return `base_config` with this head's class count, stride and `needs_nms`."""
        stride = max(self.base_config.stride, int(max(self.strides)))
        return replace(self.base_config, class_count=self.class_count, stride=stride, needs_nms=self.needs_nms)

    def limit_decoder_layers(self, layer_count: int) -> None:
        """Run only the first `layer_count` decoder layers. Raises ModelError if the head has fewer, or none."""
        raise ModelError("--decoder-layers needs DETR or RT-DETR")

    @abstractmethod
    def forward(
        self, ops: SparseOps, feature_maps: Sequence[Tensor], min_logits: Sequence[Tensor]
    ) -> dict[str, Tensor]:
        """Compute the network's outputs on OpenVINO, with data-dependent shapes."""

    @abstractmethod
    def device_forward(
        self, ops: DeviceOps, feature_maps: Sequence[Tensor], min_logits: Sequence[float]
    ) -> dict[str, Tensor]:
        """Compute the network's outputs on torch, with fixed shapes."""

    @abstractmethod
    def decode_predictions(
        self, outputs: dict[str, Array], batch_size: int, input_size: Pair, min_score: float
    ) -> list[Prediction]:
        """Decode the outputs of `forward` or `device_forward`.

        Args:
            outputs: The network's outputs. This head's entries are removed.
            batch_size: The number of images.
            input_size: The input height and width in pixels.
            min_score: From 0 to 1. Rows that cannot score above it may be omitted.

        Returns:
            One prediction for each image.
        """


# Grid heads, which have a row for each cell of each level.

# A grid head scores every cell cheaply, and computes full rows only for cells above `min_score`, the lowest score that
# any threshold accepts. The results are unchanged. Rows are decoded from logits in float32, whatever the network's
# precision: by NumPy after OpenVINO, and by torch on its device.

MIN_PER_CLASS_SCORE = 0.001  # val.py's threshold; at 0, a row for each box and class would not fit in memory

# Maps (k,) image indices and (k,) flat indices into a score map to (k, values) logits
LogitGatherer = Callable[[Tensor, Tensor], Tensor]


class AnchorPoints(NamedTuple):
    """The cell, stride and anchor of each row, in float32."""

    cells: Tensor  # (n, 2) column and row
    strides: Tensor  # (n, 1) in pixels, or one scalar for all rows
    anchors: Tensor  # (n, 2) width and height in pixels


class GridHead(Head):
    anchors: Array  # (levels, anchors, 2) width and height in pixels
    # Computes mask prototypes from all levels' feature maps
    prototypes: Callable[[Ops, Sequence[Tensor]], Tensor] | None = None

    def __init__(self, module: PickledModule) -> None:
        self.class_count = module.get_int("nc", MAX_CLASSES)
        stride_tensor = module.weights.get("stride") or module.context.checkpoint.get_tensor(module.state.get("stride"))
        self.strides = stride_tensor.to_array().ravel().tolist()
        module.validate_structure(
            self.strides and all(stride in range(1, 257) for stride in self.strides),
            "strides must be integers from 1 to 256",
        )

    @abstractmethod
    def select_cells(self, ops: SparseOps, level: int, x: Tensor, min_logit: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (n, 4) cells of one level that may exceed `min_logit`, and their logits."""

    @abstractmethod
    def compute_dense_scores(self, ops: Ops, level: int, x: Tensor) -> tuple[Tensor, LogitGatherer]:
        """Return the map that `select_cells` thresholds, with a channel per anchor, and a gatherer of full logits."""

    @abstractmethod
    def decode_logits(self, logits: Tensor, anchor_points: AnchorPoints) -> Tensor:
        """Decode (n, values) logits to rows: center and size in input pixels, objectness, class scores and extras."""

    def forward(
        self, ops: SparseOps, feature_maps: Sequence[Tensor], min_logits: Sequence[Tensor]
    ) -> dict[str, Tensor]:
        outputs = self._compute_prototype_outputs(ops, feature_maps)
        for level, (x, min_logit) in enumerate(zip(feature_maps, min_logits, strict=True)):
            outputs[f"cells{level}"], outputs[f"logits{level}"] = self.select_cells(ops, level, x, min_logit)
        return outputs

    def device_forward(
        self, ops: DeviceOps, feature_maps: Sequence[Tensor], min_logits: Sequence[float]
    ) -> dict[str, Tensor]:
        """Rows are ordered by level, anchor, row and column, as on the CPU."""
        array_module = get_array_module(feature_maps[0])
        scores, gatherers = zip(
            *(self.compute_dense_scores(ops, level, x) for level, x in enumerate(feature_maps)), strict=True
        )
        # An fp16 overflow can also produce negative infinity.
        keep_masks = [
            ((x > min_logit) | ~x.isfinite()).flatten(1) for x, min_logit in zip(scores, min_logits, strict=True)
        ]
        bounds = list(pairwise(accumulate((x.shape[1] for x in keep_masks), initial=0)))
        anchor_points = ops.get_shape_constant(_make_anchor_points, self, *(tuple(x.shape[2:]) for x in feature_maps))

        def decode_rows(image_indices: Tensor, positions: Tensor) -> Tensor:
            # The row count per level is data-dependent, so gather every row from every level and select with `where`.
            logits = None
            for gather_logits, (start, end) in zip(gatherers, bounds, strict=True):
                level_logits = gather_logits(image_indices, positions.clamp(start, end - 1) - start)
                logits = (
                    level_logits
                    if logits is None
                    else array_module.where(positions[:, None] >= start, level_logits, logits)
                )
            return self.decode_logits(
                ops.to_float32(logits), AnchorPoints(*ops.split(anchor_points[positions], [2, 1, 2]))
            )

        return self._compute_prototype_outputs(ops, feature_maps) | {
            "rows": Candidates(array_module.concatenate(keep_masks, axis=1), decode_rows)
        }

    def decode_predictions(
        self, outputs: dict[str, Array], batch_size: int, input_size: Pair, min_score: float
    ) -> list[Prediction]:
        if "rows" in outputs:  # already decoded on the device
            table, image_ids = outputs.pop("rows"), np.repeat(np.arange(batch_size), outputs.pop("counts"))
        else:
            table, image_ids = self.decode_levels(outputs)
        scores, extras = np.split(table[:, 5:], [self.class_count], axis=1)
        rows = Prediction(table[:, :4], table[:, 4], scores).set_task_columns(self.base_config, extras)
        if not self.needs_nms:
            rows, source_indices = expand_rows_per_class(rows, min_score)
            image_ids = image_ids[source_indices]
        predictions = rows.split_by_image(image_ids, batch_size)
        for prediction, prototypes in zip(predictions, outputs.pop("prototypes", ()), strict=False):
            prediction.prototypes = prototypes
        return predictions

    def decode_levels(self, outputs: dict[str, Array]) -> tuple[Array, Array]:
        """Remove each level's cells and logits from `outputs`. Return the decoded rows, and each row's image index."""
        cells = [outputs.pop(f"cells{level}") for level in range(len(self.strides))]
        rows = [
            self._decode_level(index, level_cells, outputs.pop(f"logits{index}"))
            for index, level_cells in enumerate(cells)
        ]
        return np.concatenate(rows), np.concatenate([level_cells[:, 0] for level_cells in cells])

    def _decode_level(self, level: int, cells: Array, logits: Array) -> Array:
        """Decode the output of `select_cells`, in which each row has the logits of all anchors of its cell."""
        anchor, anchor_count = cells[:, 1], self.anchors.shape[1]
        if anchor_count > 1:
            logits = logits.reshape(len(cells), anchor_count, logits.shape[1] // anchor_count)[
                np.arange(len(cells)), anchor
            ]
        anchor_points = AnchorPoints(
            cells[:, [3, 2]].astype(np.float32), self.strides[level], self.anchors[level, anchor]
        )
        return self.decode_logits(logits, anchor_points)

    def _compute_prototype_outputs(self, ops: Ops, maps: Sequence[Tensor]) -> dict[str, Tensor]:
        return {"prototypes": self.prototypes(ops, maps)} if self.prototypes else {}


def expand_rows_per_class(prediction: Prediction, min_score: float) -> tuple[Prediction, Array]:
    """Expand the rows of a one-to-one head to one row per box and class above `min_score`.

    Also return each new row's index in `prediction`.
    """
    index, class_ids = np.nonzero(~(prediction.scores <= max(min_score, MIN_PER_CLASS_SCORE)))
    rows = prediction.select_rows(index)
    return replace(rows, scores=np.where(class_ids[:, None] == np.arange(rows.scores.shape[1]), rows.scores, 0)), index


def _make_anchor_points(head: GridHead, *grids: Pair) -> Array:
    """Return the (n, 5) columns of `AnchorPoints` for all rows of one image."""
    levels = []
    for grid, stride, anchors in zip(grids, head.strides, head.anchors, strict=True):
        anchor, row, column = np.indices((len(anchors), *grid)).reshape(3, -1)
        levels.append(np.column_stack([column, row, np.full(len(row), stride), anchors[anchor]]))
    return np.concatenate(levels, dtype=np.float32)
