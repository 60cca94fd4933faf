"""RT-DETR's head, in which each query has a box and a score for every class."""

from collections.abc import Sequence

import numpy as np

from ....arrays import sigmoid
from ....config import RT_DETR_CONFIG
from ....ops import Array, DeviceOps, Ops, Pair, Tensor
from ....prediction import Prediction
from ..module import PickledModule
from ..rtdetr import RtDetrDecoder
from .base import MAX_CLASSES, Head


class QueryHead(Head):
    """Every query attends to all others, so `min_logits` cannot save any work and is ignored."""

    base_config = RT_DETR_CONFIG
    needs_nms = False

    def __init__(self, module: PickledModule) -> None:
        self.class_count = module.get_int("nc", MAX_CLASSES)
        self._decoder = RtDetrDecoder(module)
        # placeholders, since the checkpoint has no strides and decoding needs none
        self.strides = [RT_DETR_CONFIG.stride] * self._decoder.level_count

    def limit_decoder_layers(self, layer_count: int) -> None:
        self._decoder.limit_decoder_layers(layer_count)

    def forward(self, ops: Ops, feature_maps: Sequence[Tensor], min_logits: Sequence[Tensor]) -> dict[str, Tensor]:
        boxes, logits = self._decoder(ops, feature_maps)
        self._decoder.module.validate_structure(
            ops.size(logits, 2) == self.class_count,
            f"expected {self.class_count} class scores, got {ops.size(logits, 2)}",
        )
        return {"boxes": boxes, "logits": logits}

    def device_forward(
        self, ops: DeviceOps, feature_maps: Sequence[Tensor], min_logits: Sequence[float]
    ) -> dict[str, Tensor]:
        return {name: ops.to_float32(x) for name, x in self.forward(ops, feature_maps, min_logits).items()}

    def decode_predictions(
        self, outputs: dict[str, Array], batch_size: int, input_size: Pair, min_score: float
    ) -> list[Prediction]:
        """Keep the `query_count` highest-scoring (query, class) pairs of each image."""
        all_boxes = sigmoid(outputs.pop("boxes")) * np.array(input_size[::-1] * 2, np.float32)
        predictions = []
        for boxes, scores in zip(all_boxes, sigmoid(outputs.pop("logits")).reshape(batch_size, -1), strict=True):
            candidate_indices = np.flatnonzero(~(scores <= min_score))
            top_indices = candidate_indices[
                np.argsort(-scores[candidate_indices], kind="stable")[: self._decoder.query_count]
            ]
            query_indices, class_ids = np.divmod(top_indices, self.class_count)
            predictions.append(
                Prediction.from_class_ids(boxes[query_indices], scores[top_indices], class_ids, self.class_count)
            )
        return predictions
