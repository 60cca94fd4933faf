"""The static description of a model: its task, its preprocessing and its postprocessing defaults."""

from dataclasses import dataclass
from typing import Literal

from .ops import Pair

Task = Literal["detect", "segment", "pose", "obb", "classify", "panoptic"]
ResizeMode = Literal["letterbox", "top left", "short side", "stretch", "crop then resize", "resize then crop"]
MAX_INPUT_SIDE = 16_384  # pixels; a file that declares a larger input is treated as corrupt


@dataclass
class ModelConfig:
    """Sizes are (height, width) in pixels. Every network takes uint8 RGB and normalizes it internally.

    A new field needs a stored key in utils/replay/config_schema.py.
    """

    task: Task = "detect"
    class_count: int = 0
    class_names: list[str] | None = None
    segment_names: list[str] | None = None  # by category id, for the panoptic task
    keypoint_shape: Pair | None = None  # for the pose task: keypoint count, and 2 values each or 3 with visibility
    channels: int = 3
    # "top left" is YOLOX's letterbox, which pads only the bottom and the right.
    # With "short side", `input_size` is the short side and the maximum long side, and there is no padding.
    # "crop then resize" and "resize then crop" are the classifiers' center crops.
    resize_mode: ResizeMode = "letterbox"
    crop_fraction: float = 1.0  # with "resize then crop", the fraction of the short side that the crop keeps
    antialias: bool = False
    interpolation: Literal["bilinear", "bicubic", "nearest"] = "bilinear"  # Pillow's filter, with `antialias`
    input_size: Pair = (640, 640)  # the default for --imgsz
    trained_size: Pair | None = None  # set only if `input_size` does not default to it, as in YOLOv5
    has_fixed_size: bool = False  # the network accepts only `input_size`
    fixed_batch_size: int | None = None  # smaller batches are padded to this size
    stride: int = 32
    pad_to_size: bool = False  # pad to the full input size instead of the next multiple of `stride`
    fractional_padding: bool = False  # invert the letterbox as `scale_boxes` does, with up to 0.5 pixel of error
    round_boxes: bool = False  # round box coordinates to integers
    sort_labels_descending: bool = False  # label lines by descending score; the detect task always has YOLOv5's order
    conf_thres: float = 0.25
    iou_thres: float = 0.45
    needs_nms: bool = True
    # The thresholds of an NMS inside an export. A lower confidence or a higher IoU cannot restore the rows it drops.
    embedded_conf_thres: float = 0.0
    embedded_iou_thres: float = 1.0
    embedded_max_det: int | None = None  # the number of rows that such an export outputs


# The defaults of each implementation. A model derives its config from one of these with `dataclasses.replace`.
YOLOV5_CONFIG = ModelConfig(fractional_padding=True, round_boxes=True)
ULTRALYTICS_CONFIG = ModelConfig(sort_labels_descending=True)
DETR_CONFIG = ModelConfig(
    resize_mode="short side", antialias=True, input_size=(800, 1333), conf_thres=0.7, needs_nms=False
)
RT_DETR_CONFIG = ModelConfig(resize_mode="stretch", needs_nms=False)
