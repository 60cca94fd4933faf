"""The differences between YOLO implementations: head layout, default settings and classifier preprocessing."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ...config import MAX_INPUT_SIDE, ModelConfig
from ...errors import ModelError
from ...ops import Array, Ops, Pair, Tensor
from ...weights.checkpoint import Checkpoint, get_dict_entries, is_tensor
from ...weights.pickles import PickleGlobal, PickleRecord
from .module import PickledModule
from .torch_layers import expand_conv_groups, fuse_implicit_layers, make_lazy_tensor, saturate_class_score

# YOLOv9 stores auxiliary heads first. Each value is the main head's box branch and class branch, and the head count.
YOLOV9_HEADS = {
    "Detect": ("cv2", "cv3", 1),
    "DDetect": ("cv2", "cv3", 1),
    "DualDetect": ("cv4", "cv5", 2),
    "DualDDetect": ("cv4", "cv5", 2),
}


def apply_variant_config(modules: Sequence[PickledModule], head_config: ModelConfig) -> ModelConfig:
    """Adjust `head_config`, the config of the head `modules[-1]`, for the implementation that saved the network."""
    if modules[-1].qualified_name.startswith("models.yolo."):  # YOLOv7 and v9 fork YOLOv5, and keep its detect.py
        return replace(head_config, fractional_padding=True, round_boxes=True, sort_labels_descending=False)
    return head_config


def normalize_head(root: PickledModule, head: PickledModule) -> PickledModule:
    """Convert `head` to the equivalent YOLOv5 or Ultralytics head, without its training-only branches."""
    if head.type_name in ("models.yolo.IDetect", "models.yolo.IAuxDetect"):
        return _convert_yolov7_head(_fuse_implicit_head(head))
    if head.type_name == "models.yolo.Detect" and "traced" in root.state:  # only YOLOv7 sets `traced`
        return _convert_yolov7_head(head)
    if head.type_name == f"models.yolo.{head.class_name}" and "cv2" in head.children:  # YOLOv5's heads have no `cv2`
        if head.class_name == "Segment":
            return head.copy_with(type_name="ultralytics.Segment")
        if head.class_name in YOLOV9_HEADS:
            return _convert_yolov9_head(head)
    if head.type_name == "ultralytics.v10Detect":
        # The original YOLOv10 predicts with the one-to-one branches, and Ultralytics with the one-to-many branches.
        dropped = ("cv2", "cv3") if root.class_name == "YOLOv10DetectionModel" else ()
        children = {name: child for name, child in head.children.items() if name not in dropped}
        return head.copy_with(type_name="ultralytics.Detect", children=children)
    return head


def _fuse_implicit_head(head: PickledModule) -> PickledModule:
    head.validate_structure(
        head.children.keys() - {"m2"} == {"m", "ia", "im"}, "expected the branches m, ia, im and optionally m2"
    )
    convs, offsets, gains = (head.children[name].children for name in ("m", "ia", "im"))
    head.validate_structure(convs.keys() == offsets.keys() == gains.keys(), "m, ia and im must have equal lengths")
    if "forward" not in head.state:  # fusing sets `forward`, and keeps the implicit layers after folding them
        convs = {
            level: fuse_implicit_layers(
                conv,
                head.children["ia"].get_child(level, "models.common.ImplicitA"),
                head.children["im"].get_child(level, "models.common.ImplicitM"),
            )
            for level, conv in convs.items()
        }
    children = {"m": head.children["m"].copy_with(children=convs)}
    return head.copy_with(type_name="models.yolo.Detect", children=children, f=_get_input_indices(head)[: len(convs)])


def _convert_yolov7_head(head: PickledModule) -> PickledModule:
    if head.state.get("nc") == 1:  # a single class's score is never trained, so the confidence is the objectness
        convs = head.get_child("m", "torch.nn.ModuleList")
        saturated_convs = {level: saturate_class_score(conv) for level, conv in convs.children.items()}
        head = head.copy_with(children=head.children | {"m": convs.copy_with(children=saturated_convs)})
    # YOLOv7 decodes with `anchor_grid`, and its autoanchor can leave `anchors` in a different order.
    if "anchor_grid" not in head.weights:
        return head
    anchor_grid, shape = head.weights["anchor_grid"], head.weights["anchors"].shape
    strides = head.context.checkpoint.get_tensor(head.state.get("stride"))
    anchors = make_lazy_tensor(shape, lambda: anchor_grid.to_array().reshape(shape) / strides.to_array()[:, None, None])
    return head.copy_with(weights=head.weights | {"anchors": anchors})


def _convert_yolov9_head(head: PickledModule) -> PickledModule:
    box_branch, class_branch, head_count = YOLOV9_HEADS[head.class_name]
    expected = {f"cv{number}" for number in range(2, 2 + 2 * head_count)}
    head.validate_structure(
        head.children.keys() - {"dfl", "dfl2"} == expected, f"expected the branches {', '.join(sorted(expected))}"
    )
    children = {"cv2": expand_conv_groups(head.children[box_branch]), "cv3": head.children[class_branch]}
    sources = _get_input_indices(head)
    return head.copy_with(type_name="ultralytics.Detect", children=children, f=sources[-(len(sources) // head_count) :])


def _get_input_indices(head: PickledModule) -> list[object]:
    head.validate_structure(isinstance(head.state.get("f"), list), "f must be a list of layer indices")
    return list(head.state["f"])


# A classifier's preprocessing, read from its pickled torchvision transforms, which are never executed.

IMAGENET_MEAN_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # YOLOv5 always trains classifiers with these
SUPPORTED_TRANSFORMS = {"Resize", "CenterCrop", "ToTensor", "Normalize"}


class Normalize:
    def __init__(self, mean: Any, std: Any) -> None:
        """`mean` and `std` have one value, or one per channel, for pixels from 0 to 1."""
        mean, std = (np.array(x, np.float32).reshape(-1, 1, 1) for x in (mean, std))
        if not (np.isfinite(mean).all() and (std > 0).all()):
            raise ModelError(
                f"the preprocessing needs a finite mean and a positive std, got {mean.flat[:3]} and {std.flat[:3]}"
            )
        self._scale, self._shift = 1 / std, -mean / std

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.add(ops.multiply(x, ops.constant(self._scale)), ops.constant(self._shift))


def read_transforms(stored: Any, checkpoint: Checkpoint, model_config: ModelConfig) -> Normalize | None:
    """Update the input size and resize mode of `model_config` from `stored`, and return its normalization or None."""
    is_ultralytics = model_config.resize_mode == "resize then crop"
    transforms = _get_record_state(stored).get("transforms", ())
    if any(map(_is_custom_code, [stored, *transforms])):
        raise ModelError(
            "the preprocessing has a lambda or another step of custom Python code, which lookonce does not execute: "
            "remove that step from the model's `transforms`"
        )
    steps = {_get_transform_name(step): step for step in transforms}
    if not steps:  # as in a model that was never trained
        return None if is_ultralytics else Normalize(*IMAGENET_MEAN_STD)
    if unknown := steps.keys() - SUPPORTED_TRANSFORMS:
        raise ModelError(f"the preprocessing has the unsupported step {min(unknown)[:100]}")
    if crop := _get_record_state(steps.get("CenterCrop")):
        # torchvision's CenterCrop has `size`. Those of YOLOv5 and Ultralytics have `h` and `w`.
        model_config.input_size = _parse_size(crop.get("size") or (crop.get("h"), crop.get("w")))
    if is_ultralytics and (resize := _get_record_state(steps.get("Resize"))):
        crop_size, resize_size = model_config.input_size[0], _parse_size(resize.get("size"))[0]
        if resize_size > crop_size:  # the 0.5 keeps the size derived from `crop_fraction` from rounding down
            model_config.crop_fraction = crop_size / (resize_size + 0.5)
        model_config.interpolation = _parse_interpolation(resize.get("interpolation"))
    else:  # early Ultralytics checkpoints, and all of YOLOv5's
        model_config.resize_mode, model_config.antialias = "crop then resize", False
    if "Normalize" not in steps:
        return None
    mean, std = (_read_array(_get_record_state(steps["Normalize"])[name], checkpoint) for name in ("mean", "std"))
    return Normalize(mean, std) if mean.any() or (std != 1).any() else None


def _parse_size(stored: Any) -> Pair:
    sides = stored if isinstance(stored, list | tuple) else [stored]
    if len(sides) not in (1, 2) or not all(type(side) is int and 0 < side <= MAX_INPUT_SIDE for side in sides):
        raise ModelError(f"the preprocessing size must be 1 or 2 integers from 1 to {MAX_INPUT_SIDE:,}")
    return sides[0], sides[-1]


def _parse_interpolation(stored: Any) -> Any:
    """Parse a pickled torchvision InterpolationMode."""
    name = stored.args[-1] if isinstance(stored, PickleRecord) and stored.args else None
    if not isinstance(name, str) or name.lower() not in ("bilinear", "bicubic", "nearest"):
        raise ModelError("the preprocessing interpolation must be bilinear, bicubic or nearest")
    return name.lower()


def _is_custom_code(step: Any) -> bool:
    """Whether `step` is a function, or an instance of a class that dill stored by value."""
    if not isinstance(step, PickleRecord):
        return isinstance(step, PickleGlobal)
    return isinstance(step.constructor, PickleRecord) or _get_transform_name(step) in ("Lambda", "_create_function")


def _get_transform_name(step: Any) -> str:
    return step.type_name.rpartition(".")[2] if isinstance(step, PickleRecord) else type(step).__name__


def _get_record_state(record: Any) -> dict[Any, Any]:
    return get_dict_entries(getattr(record, "state", None))


def _read_array(stored: Any, checkpoint: Checkpoint) -> Array:
    return checkpoint.get_tensor(stored).to_array() if is_tensor(stored) else np.array(stored, np.float32)
