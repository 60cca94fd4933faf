"""Three baseline implementations of per-class NMS. Each returns the kept indices, best first."""

from collections.abc import Callable

import torch
from torch import Tensor
from torchvision.ops import batched_nms, nms


def run_offset_nms(boxes: Tensor, scores: Tensor, classes: Tensor, threshold: float) -> Tensor:
    """Move each class past the extent of all the boxes, in float64."""
    boxes_float64 = boxes.double() - boxes.min()
    return nms(boxes_float64 + classes[:, None] * (boxes_float64.max() + 1), scores.double(), threshold)


def run_per_class_nms(boxes: Tensor, scores: Tensor, classes: Tensor, threshold: float) -> Tensor:
    members = [(classes == class_id).nonzero()[:, 0] for class_id in classes.unique()]
    kept = torch.cat([index[nms(boxes[index], scores[index], threshold)] for index in members])
    return kept[scores[kept].argsort(descending=True, stable=True)]


BASELINE_NMS_FUNCTIONS: dict[str, Callable[[Tensor, Tensor, Tensor, float], Tensor]] = {
    "coordinate offset": run_offset_nms,
    "loop over classes": run_per_class_nms,
    "batched_nms": batched_nms,
}
