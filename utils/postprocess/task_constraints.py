"""Rejects the options that a task does not support, or that a model cannot apply."""

from ..config.options import Options, format_flag
from ..core.errors import UsageError
from ..core.types import Task
from ..preprocess.model_interface import ModelConfigLike
from .registry import TASK_HANDLERS

YOLOV5_EXPLICIT_DEFAULTS = {"iou_thres": 0.45}  # defaults that scripts written for YOLOv5 pass to every model


def validate_task_options(options: Options, task: Task) -> None:
    """Raise UsageError if `options` sets one of the `unsupported_options` of `task`."""
    for option_names, reason in TASK_HANDLERS[task].unsupported_options:
        for option in option_names.split():
            name, _, rejected_value = option.partition("=")
            value = getattr(options, name)
            values = value if isinstance(value, tuple) else (value,)
            is_default = value in (getattr(Options, name), YOLOV5_EXPLICIT_DEFAULTS.get(name))
            if (rejected_value in values) if rejected_value else not is_default:
                raise UsageError(f"{format_flag(name)} {rejected_value}".rstrip() + f" cannot be used: {reason}")


def validate_embedded_thresholds(options: Options, model_config: ModelConfigLike) -> None:
    """Raise UsageError if `options` ask for boxes that the NMS inside an export has already dropped."""
    min_confidence, max_iou = model_config.embedded_conf_thres, model_config.embedded_iou_thres
    advice = "use the .pt file, or export without nms=True"
    for name, value in _list_thresholds("conf_thres", "per_class_conf", options):
        if value < min_confidence:
            raise UsageError(
                f"{format_flag(name)} {value:g} is below the confidence of {min_confidence:g} that is "
                "fixed in the export: "
                f"give {format_flag(name)} {min_confidence:g} or more, {advice}"
            )
    for name, value in _list_thresholds("iou_thres", "per_class_iou", options):
        if value > max_iou:
            raise UsageError(
                f"{format_flag(name)} {value:g} is above the IoU of {max_iou:g} that is fixed in the export: "
                f"give {format_flag(name)} {max_iou:g} or less, {advice}"
            )
    if max_iou < 1 and options.nms_method not in (None, "hard"):
        raise UsageError(
            f"--nms-method {options.nms_method} needs the boxes that the export suppresses at IoU {max_iou:g}: {advice}"
        )


def _list_thresholds(common_name: str, per_class_name: str, options: Options) -> list[tuple[str, float]]:
    """Return (option name, value) for each threshold that is set in the two options."""
    thresholds = [(per_class_name, value) for _, value in getattr(options, per_class_name)]
    common_value = getattr(options, common_name)
    return thresholds if common_value is None else [(common_name, common_value), *thresholds]
