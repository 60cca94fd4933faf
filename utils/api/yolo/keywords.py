"""The keywords of `predict` and `track`, and their translation to `Options`."""

import difflib
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

from ...config.converters import to_list
from ...config.options import Options
from ...core.errors import UsageError
from ...preprocess.model_interface import ModelConfigLike
from .tracker_config import DEFAULT_TRACKER

# The defaults of ultralytics 8.4.279
DEFAULT_IOU_THRESHOLD = 0.5
DEFAULT_CONF_THRESHOLD = 0.25
DEFAULT_TRACK_CONF_THRESHOLD = 0.1

HALF_BY_QUANTIZE = {"none": False, "32": False, "fp32": False, "16": True, "fp16": True}
OPTION_BY_KEYWORD = {
    "conf": "conf_thres", "iou": "iou_thres", "imgsz": "imgsz", "max_det": "max_det", "classes": "classes",
    "agnostic_nms": "agnostic_nms", "vid_stride": "vid_stride", "tile": "tile", "tile_overlap": "tile_overlap",
}  # fmt: skip
BOX_KEYWORDS = ("conf", "iou", "agnostic_nms", "classes", "max_det")
# Features that lookonce lacks, each with the values that leave it off, and the reason for refusing any other
UNSUPPORTED_KEYWORDS: dict[str, tuple[tuple[Any, ...], str]] = {
    "visualize": ((None, False), "for feature maps, use run(visualize=True)"),
    "embed": ((None,), "lookonce computes no embeddings"),
    "stream_buffer": ((None, False), "a camera's frames are dropped when inference falls behind"),
    "compile": ((None, False), "lookonce compiles the network itself"),
    "channels_last": ((None,), "lookonce chooses the memory layout itself"),
    "nms": ((None, True), "a checkpoint with both heads runs the one that is trained for NMS"),
    "predictor": ((None,), "there are no predictor classes"),
}


@dataclass(frozen=True)
class PredictSettings:
    """None stands for a default that depends on the model."""

    conf: float | None = None
    iou: float | None = None
    imgsz: Any = None
    max_det: int | None = None
    classes: Any = None
    agnostic_nms: bool = False
    vid_stride: int | None = None
    tile: Any = False
    tile_overlap: float | None = None
    rect: bool = True
    retina_masks: bool = True
    device: Any = None
    half: bool = False
    quantize: Any = None
    batch: int | None = None
    augment: bool = False
    dnn: bool = False
    task: str | None = None
    tracker: Any = DEFAULT_TRACKER
    verbose: bool = True
    show: bool = False
    save: bool = False
    save_frames: bool = False
    save_txt: bool = False
    save_conf: bool = False
    save_crop: bool = False
    show_labels: bool = True
    show_conf: bool = True
    show_boxes: bool = True
    line_width: int | None = None
    project: Any = None
    name: Any = None
    exist_ok: bool = False

    @property
    def uses_half(self) -> bool:
        return bool(self.half) or HALF_BY_QUANTIZE[str(self.quantize).lower()]

    @property
    def writes_files(self) -> bool:
        return self.save or self.save_frames or self.save_txt or self.save_crop


KEYWORD_NAMES = frozenset(field.name for field in fields(PredictSettings))


def parse_keywords(keywords: dict[str, Any]) -> PredictSettings:
    """Raises TypeError for an unknown keyword, and UsageError for a value that asks for an unsupported feature."""
    for name in sorted(keywords.keys() - KEYWORD_NAMES):
        if name not in UNSUPPORTED_KEYWORDS:
            suggestions = difflib.get_close_matches(name, KEYWORD_NAMES, 1)
            hint = f": did you mean {suggestions[0]!r}?" if suggestions else ""
            raise TypeError(f"lookonce's YOLO does not support the keyword {name!r}{hint}")
        accepted_values, reason = UNSUPPORTED_KEYWORDS[name]
        if keywords[name] not in accepted_values:
            raise UsageError(f"{name}={keywords[name]!r} is not supported: {reason}")
    settings = PredictSettings(
        **{name: value for name, value in keywords.items() if name in KEYWORD_NAMES and value is not None}
    )
    if str(settings.quantize).lower() not in HALF_BY_QUANTIZE:
        raise UsageError(f"quantize must be 16 or 32, got {settings.quantize!r}: for int8, use Detector(int8=True)")
    return settings


def build_option_values(
    settings: PredictSettings, model_config: ModelConfigLike, is_tracking: bool, warn: Callable[[str], None]
) -> dict[str, Any]:
    """The per-call fields of `Options`. `warn` gets a message for each keyword that has no effect on this model."""
    values = {
        name: value
        for name in OPTION_BY_KEYWORD
        if (value := getattr(settings, name)) is not None and value is not False
    }
    is_classifier = model_config.task == "classify"
    if settings.task not in (None, model_config.task):
        raise UsageError(f"task must be this model's {model_config.task!r}, got {settings.task!r}")
    if is_classifier and (is_tracking or settings.save_crop):
        raise UsageError(f"{'track' if is_tracking else 'save_crop'} needs boxes, and a classifier has none")
    if settings.tracker != DEFAULT_TRACKER and not is_tracking:
        warn(f"tracker={settings.tracker!r} has no effect on predict: call track")
    if is_classifier or not model_config.needs_nms:
        for name in values.keys() & (BOX_KEYWORDS if is_classifier else ("iou",)):
            warn(f"{name} has no effect on {'a classifier' if is_classifier else 'a model that needs no NMS'}")
            del values[name]
    else:
        values.setdefault("iou", min(DEFAULT_IOU_THRESHOLD, model_config.embedded_iou_thres))
    if is_tracking and model_config.conf_thres <= DEFAULT_CONF_THRESHOLD:  # DETR keeps its higher default
        values.setdefault("conf", max(DEFAULT_TRACK_CONF_THRESHOLD, model_config.embedded_conf_thres))
    if "tile" in values:
        sides = set(to_list(values.get("imgsz", model_config.input_size) if settings.tile is True else settings.tile))
        if len(sides) != 1:
            raise UsageError(f"tile must be square, got sides of {sorted(sides)}")
        values["tile"] = sides.pop()
    return {OPTION_BY_KEYWORD[name]: _convert_value(name, value) for name, value in values.items()}


def _convert_value(keyword: str, value: Any) -> Any:
    try:
        return Options.convert_value(OPTION_BY_KEYWORD[keyword], value)
    except UsageError as error:  # replace the command-line flag with `keyword`
        raise UsageError(f"{keyword}:{str(error).partition(':')[2]}") from None
