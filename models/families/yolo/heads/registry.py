"""The head class for each type that a checkpoint's last layer may have. A new head is one line here."""

from ....errors import ModelError
from ..module import PickledModule
from .anchor_based import AnchorHead, AnchorMaskHead
from .anchor_free import AnchorFreeHead, AnchorFreeMaskHead, OrientedBoxHead, PoseHead
from .base import Head
from .classifier import ClassificationHead
from .rtdetr import QueryHead

HEAD_REGISTRY: dict[str, type[Head]] = {
    "models.yolo.Detect": AnchorHead,
    "models.yolo.Segment": AnchorMaskHead,
    "models.common.Classify": ClassificationHead,
    "ultralytics.Detect": AnchorFreeHead,
    "ultralytics.Segment": AnchorFreeMaskHead,
    "ultralytics.Segment26": AnchorFreeMaskHead,
    "ultralytics.Pose": PoseHead,
    "ultralytics.Pose26": PoseHead,
    "ultralytics.OBB": OrientedBoxHead,
    "ultralytics.OBB26": OrientedBoxHead,
    "ultralytics.Classify": ClassificationHead,
    "ultralytics.RTDETRDecoder": QueryHead,
}


def build_head(module: PickledModule, boxes_only: bool) -> Head:
    """Build the head for `module`. With `boxes_only`, its mask and keypoint branches are not read."""
    if module.type_name not in HEAD_REGISTRY:
        raise ModelError(f"unsupported head type {module.qualified_name[:100]}")
    head_class = HEAD_REGISTRY[module.type_name]
    return (head_class.boxes_only_head or head_class)(module) if boxes_only else head_class(module)
