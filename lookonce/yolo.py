"""`from lookonce import YOLO`. It is apart from detect.py because it imports torch."""

from typing import Any

from .detect import load_model
from .utils.api.yolo.model import DEFAULT_WEIGHTS, YoloAdapter


class YOLO(YoloAdapter):
    """A model with the inference interface of the ultralytics package. `model` is a weights file or its name."""

    def __init__(self, model: Any = DEFAULT_WEIGHTS, task: str | None = None, verbose: bool = False) -> None:
        super().__init__(load_model, model, task, verbose)
