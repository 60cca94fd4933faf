"""Builds a `DetectionFilter` from the options, with class names resolved and the model's defaults applied."""

from collections.abc import Sequence

from ..config.class_names import resolve_class_group, resolve_class_ids, resolve_class_thresholds
from ..config.options import Options
from ..core.errors import UsageError
from ..ops.detection_filter import DetectionFilter
from ..preprocess.model_interface import ModelConfigLike
from .registry import TASK_HANDLERS
from .task_constraints import validate_task_options


def build_detection_filter(
    options: Options,
    model_config: ModelConfigLike,
    names: Sequence[str],
    multi_label: bool = False,
    default_iou: float | None = None,
) -> DetectionFilter:
    """Return the thresholds, class filter and NMS settings that `options` select for a model.

    Args:
        options: The user's options.
        model_config: Supplies the task and the default thresholds.
        names: The class names by ID.
        multi_label: Whether a box may have several classes.
        default_iou: Replaces the model's default IoU threshold.

    Raises:
        UsageError: An option is unsupported for the task, names an unknown class, or repeats a class in `nms_groups`.
    """
    validate_task_options(options, model_config.task)
    class_ids = [
        class_id for reference in options.classes or () for class_id in resolve_class_ids(reference, names, "--classes")
    ]
    groups = [resolve_class_group(group, names, "--nms-groups") for group in options.nms_groups]
    if repeated := [
        class_id for index, group in enumerate(groups) for other in groups[:index] for class_id in group & other
    ]:
        raise UsageError(f'--nms-groups: "{names[repeated[0]]}" is in two groups')
    requests_nms = options.agnostic_nms or groups or options.per_class_iou or options.nms_method or options.nms_overlap
    return DetectionFilter(
        len(names),
        conf_thres=model_config.conf_thres if options.conf_thres is None else options.conf_thres,
        iou_thres=(default_iou or model_config.iou_thres) if options.iou_thres is None else options.iou_thres,
        classes=None if options.classes is None else class_ids,
        agnostic=options.agnostic_nms,
        multi_label=multi_label,
        groups=groups,
        per_class_conf=resolve_class_thresholds(options.per_class_conf, names, "--per-class-conf"),
        per_class_iou=resolve_class_thresholds(options.per_class_iou, names, "--per-class-iou"),
        method=options.nms_method or "hard",
        overlap=options.nms_overlap or "iou",
        applies_nms=bool(model_config.needs_nms or requests_nms or options.iou_thres is not None),
        fast_probiou=TASK_HANDLERS[model_config.task].uses_probiou and not (options.nms_method or options.nms_overlap),
    )
