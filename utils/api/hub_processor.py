"""The preprocessing and rounding of YOLOv5's hub model. This module does not import torch."""

import math
from collections.abc import Sequence
from copy import copy
from typing import Any

from ..config.options import Options
from ..core.types import Size
from ..engine.frame_processor import FrameProcessor
from ..engine.result import Result
from ..postprocess.filter_factory import build_detection_filter
from ..postprocess.views import View
from ..preprocess.letterbox import Letterbox
from ..preprocess.model_interface import ModelConfigLike


class HubFrameProcessor(FrameProcessor):
    """YOLOv5's hub model differs from its detect.py: boxes are not rounded, and the input's size is rounded down."""

    def __init__(
        self, model_config: ModelConfigLike, options: Options, detection_filters: Sequence[Any], multi_label: bool
    ) -> None:
        model_config = copy(model_config)
        model_config.round_boxes = False
        super().__init__(model_config, options, detection_filters)
        self.detection_filter = build_detection_filter(options, model_config, self.names, multi_label)
        self._all_classes_filter = None

    def assign_views(self, result: Result, image_size: Size) -> None:
        super().assign_views(result, image_size)
        model_config = self._model_config
        if model_config.fractional_padding and not (model_config.has_fixed_size or self.options.tile):
            gain = max(self.options.imgsz or model_config.input_size) / max(image_size)
            height, width = (
                math.ceil(max(int(side * gain), 1) / model_config.stride) * model_config.stride for side in image_size
            )
            letterbox = Letterbox.fit_inside(image_size, (height, width))._replace(fractional_padding=True)
            result.views = [View(result.views[0].box, letterbox)]
