"""Object detection from Python: `from lookonce import Detector`. The code is in detect.py, models/ and utils/."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

__all__ = [
    "Detections", "Detector", "InputError", "ModelError", "Options", "OutputError", "Result", "Summary", "UsageError",
    "read_run", "run",
]  # fmt: skip

if not os.path.exists(os.path.join(__path__[0], "detect.py")):  # in a checkout, the modules are in the parent
    __path__.append(os.path.dirname(__path__[0]))

if TYPE_CHECKING:  # type checkers cannot follow detect.py, whose imports also support an uninstalled checkout
    from .models.errors import ModelError
    from .utils.api.detector import LoadedDetector
    from .utils.api.yolo.model import YoloAdapter
    from .utils.entry_points import Detections, InputError, Options, OutputError, Result, Summary, UsageError, read_run

    class Detector(LoadedDetector):
        """A model that is loaded once and called many times.

        Takes the keywords of `run`; output options are ignored.
        """

        def __init__(self, weights: Any = None, **options: Any) -> None: ...

    class YOLO(YoloAdapter):
        """A model with the inference interface of the ultralytics package."""

        def __init__(self, model: Any = ..., task: str | None = None, verbose: bool = False) -> None: ...

    def run(*arguments: Any, **options: Any) -> Summary:
        """Run detection as the command does. Keywords are its options, as in `run(weights=..., conf_thres=0.4)`."""
        ...

else:

    def __getattr__(name: str) -> Any:
        """Import lazily, since the command must tune the process before the libraries load."""
        if name == "YOLO":  # not in `__all__`, so that `import *` does not need torch
            return import_module(".yolo", __name__).YOLO
        if name not in __all__:
            raise AttributeError(f"module 'lookonce' has no attribute {name!r}")
        return getattr(import_module(".detect", __name__), name)

    def __dir__() -> list[str]:
        return [*globals(), *__all__, "YOLO"]
