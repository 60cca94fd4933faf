"""The classification head of YOLOv5 and Ultralytics."""

from collections.abc import Sequence
from dataclasses import replace

from ....arrays import softmax
from ....config import ModelConfig
from ....ops import Array, DeviceOps, Ops, Pair, Tensor
from ....prediction import Prediction
from ..module import PickledModule
from ..torch_layers import build_linear
from .base import MAX_CLASSES, Head

YOLOV5_CLASSIFIER_CONFIG = ModelConfig(
    "classify", resize_mode="crop then resize", input_size=(224, 224), conf_thres=0.0, needs_nms=False
)
ULTRALYTICS_CLASSIFIER_CONFIG = replace(YOLOV5_CLASSIFIER_CONFIG, resize_mode="resize then crop", antialias=True)


class ClassificationHead(Head):
    needs_nms = False

    def __init__(self, module: PickledModule) -> None:
        module.validate_structure(
            module.children.keys() == {"conv", "pool", "drop", "linear"},
            "expected the children conv, pool, drop and linear",
        )
        module.validate_structure(
            module.get_child("pool", "torch.nn.AdaptiveAvgPool2d").get_pair("output_size") == (1, 1),
            "pool.output_size must be 1",
        )
        self._conv, self._linear = (
            module.children["conv"].build_layer(),
            build_linear(module.get_child("linear", "torch.nn.Linear")),
        )
        self.class_count, self.strides = self._linear.shape[0], [ModelConfig.stride]
        module.validate_structure(
            0 < self.class_count <= MAX_CLASSES, f"expected 1 to {MAX_CLASSES:,} classes, got {self.class_count:,}"
        )
        self.base_config = (
            ULTRALYTICS_CLASSIFIER_CONFIG if module.type_name.startswith("ultralytics") else YOLOV5_CLASSIFIER_CONFIG
        )

    def forward(self, ops: Ops, feature_maps: Sequence[Tensor], min_logits: Sequence[Tensor]) -> dict[str, Tensor]:
        return {"logits": self._linear(ops, ops.mean(self._conv(ops, feature_maps[0]), (2, 3)))}

    def device_forward(
        self, ops: DeviceOps, feature_maps: Sequence[Tensor], min_logits: Sequence[float]
    ) -> dict[str, Tensor]:
        return self.forward(ops, feature_maps, min_logits)

    def decode_predictions(
        self, outputs: dict[str, Array], batch_size: int, input_size: Pair, min_score: float
    ) -> list[Prediction]:
        return [Prediction.from_probabilities(input_size, scores) for scores in softmax(outputs.pop("logits"))]
