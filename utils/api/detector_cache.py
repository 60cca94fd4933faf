"""The detector cache of the hub model and `YOLO`, which reloads the weights for each device and precision."""

import os
import threading
from collections.abc import Callable
from typing import Any

import torch

from ..config.converters import parse_text, to_list
from ..config.options import Options
from ..core.errors import UsageError
from ..preprocess.model_interface import ModelLike
from .detector import LoadedDetector

_load_lock = threading.Lock()


class DetectorCache[DetectorType: LoadedDetector]:
    """Holds the detectors of one device and precision. Thread-safe. A pickle or a copy holds none."""

    def __init__(
        self,
        load_model: Callable[[Options], ModelLike],
        detector_class: type[DetectorType],
        weights: Any,
        task: str | None,
    ) -> None:
        self.weights = _resolve_weights_name(parse_text(weights))
        self._load_model, self._detector_class, self._task = load_model, detector_class, task
        self._detectors: dict[tuple[Any, ...], DetectorType] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_detectors": {}}

    def load_initial(self, device: Any) -> tuple[DetectorType, ModelLike, torch.device]:
        """Load in fp32 on `device`, or on the best device if it is None. Also returns the model and its device."""
        options = Options((self.weights,), device=_format_device_option(device), task=self._task)
        model = self._load_model(options)
        is_default_gpu = not options.device and "cuda" in model.description.lower()
        torch_device = parse_torch_device("cuda" if is_default_gpu else options.device or "cpu")
        detector = self._detectors[torch_device, False] = self._detector_class(model, options)
        return detector, model, torch_device

    def get_detector(self, device: torch.device, half: bool, **load_options: Any) -> DetectorType:
        """Load on first use. `load_options` are fields of `Options`; a false value stands for the default."""
        load_options = {name: value for name, value in load_options.items() if value}
        key = (device, half, *load_options.items())
        if (detector := self._detectors.get(key)) is None:
            with _load_lock:
                if (detector := self._detectors.get(key)) is None:
                    device_option = _format_device_option(device)
                    options = Options((self.weights,), device=device_option, half=half, task=self._task, **load_options)
                    detector = self._detector_class(self._load_model(options), options)
                    retained = {other: value for other, value in self._detectors.items() if other[:2] == key[:2]}
                    self._detectors = retained | {key: detector}
        return detector


def parse_torch_device(device: Any) -> torch.device:
    """Parse a `torch.device`, a device name or a GPU index. Raises UsageError for any other value."""
    name = _format_device_option(device)
    if name in ("cpu", "mps"):
        return torch.device("cpu" if name == "cpu" else "mps:0")
    index = name.removeprefix("cuda").removeprefix(":") or "0"
    if not index.isdecimal():
        raise UsageError(f"device must be 'cpu', 'mps', 'cuda', 'cuda:N' or a GPU index, got {device!r}")
    return torch.device("cuda", int(index))


def _format_device_option(device: Any) -> str:
    """Format `device` as a value of `--device`. If it lists several GPUs, the first is used."""
    if isinstance(device, torch.device) and device.type != "cuda":
        return device.type
    return ",".join(map(str, to_list(device))).strip().lower().replace("none", "").partition(",")[0]


def _resolve_weights_name(name: str) -> str:
    """Make the path of an existing file absolute, since it may be reloaded from another working directory."""
    path = next(filter(os.path.exists, (name, f"{name}.pt")), None)
    if path is None:
        return name if "." in name or "/" in name else f"{name}.pt"
    return os.path.abspath(path)
