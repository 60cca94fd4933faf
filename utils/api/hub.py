"""The model that `torch.hub.load` returns: a `Detector` with the interface of YOLOv5's hub model."""

import os
from collections.abc import Callable, Sequence
from contextlib import closing, nullcontext
from functools import cached_property
from importlib.util import find_spec
from pathlib import PurePath
from typing import Any, Self

import cv2
import numpy as np
import torch

from ..config.converters import parse_text
from ..config.options import Options
from ..core import log
from ..core.errors import UsageError
from ..core.redaction import get_url_filename, redact_url
from ..core.types import Array
from ..engine.result import ImageRetention, Result
from ..preprocess.model_interface import ModelLike
from ..sources.media_types import URL_PATTERN
from .detector import PER_CALL_OPTIONS, LoadedDetector, process_images
from .detector_cache import DetectorCache
from .hub_processor import HubFrameProcessor
from .hub_results import HubResults


class HubDetector(LoadedDetector):
    def detect_images(self, images: list[Any], options: dict[str, Any], multi_label: bool) -> list[Result]:
        engine = self._get_engine(options, PER_CALL_OPTIONS, HubFrameProcessor, multi_label)
        with closing(process_images(engine, images, ImageRetention.ALWAYS)) as results:
            return list(results)

    def predict_raw(self, batch: torch.Tensor) -> torch.Tensor:
        """Run the network without NMS.

        Args:
            batch: (n, 3, height, width) RGB values in [0, 1]. Both sides must be multiples of the stride.

        Returns:
            (n, candidates, 5 + classes) boxes, objectness and class scores, the input of `non_max_suppression`.

        Raises:
            UsageError: `batch` has another shape.
        """
        engine = self._get_engine({}, ())
        stride = engine.model.config.stride
        if batch.ndim != 4 or batch.shape[1] != 3 or batch.shape[2] % stride or batch.shape[3] % stride:
            shape = f"(n, 3, height, width) with sides that are multiples of {stride}, not {tuple(batch.shape)}"
            raise UsageError(f"a tensor must be {shape}: for an image, pass an array")
        images = batch.detach().float().mul(255).round().clamp(0, 255).byte().permute(0, 2, 3, 1)
        with engine.scheduler.acquire_batcher(1) as batcher:
            predictions, _ = batcher.submit(images.contiguous().cpu().numpy(), 0.0).result()
        rows = []
        for prediction in predictions:
            if isinstance(prediction, MemoryError):
                raise prediction
            rows.append(np.column_stack([prediction.boxes, prediction.objectness, prediction.scores]))
        return torch.from_numpy(np.stack(rows))


class HubModel(torch.nn.Module):
    """Thread-safe. A pickled or copied instance reloads the weights file."""

    def __init__(
        self,
        load_model: Callable[[Options], ModelLike],
        read_yaml: Callable[[str], dict[str, Any]],
        weights: Any,
        device: Any,
        verbose: bool,
    ) -> None:
        super().__init__()
        self._read_yaml = read_yaml
        self._detectors = DetectorCache(load_model, HubDetector, weights, "detect")
        with nullcontext() if verbose else log.suppress_info_logs():
            detector, model, torch_device = self._detectors.load_initial(device)
            log.info(f"lookonce: {redact_url(self._detectors.weights)}, {model.description}")
        if torch_device.type == "cpu" and not find_spec("openvino"):  # torch.hub installs no requirements
            log.warning("lookonce is much faster on a CPU with OpenVINO: run `pip install openvino`")
        self._model_config = model.config
        self.names: Any = dict(enumerate(detector.names))
        self.stride, self.pt, self.nc = model.config.stride, True, len(detector.names)
        self.conf, self.iou, self.max_det = model.config.conf_thres, model.config.iou_thres, Options.max_det
        self.classes: Any = None
        self.agnostic = self.multi_label = self.amp = False
        # `to`, `cuda` and `half` change this parameter; the next call loads the network on its device and dtype.
        self.placement = torch.nn.Parameter(torch.empty(0, device=torch_device), requires_grad=False)
        self.eval()

    @property
    def model(self) -> Self:
        """This model. YOLOv5's hub model wraps an inner one, from which callers read `names` and `stride`."""
        return self

    @property
    def device(self) -> torch.device:
        return self.placement.device

    @property
    def fp16(self) -> bool:
        """Whether `half()` is in effect."""
        return self.placement.dtype == torch.float16

    @cached_property
    def yaml(self) -> dict[str, Any]:
        """The network's definition, read from the checkpoint on first use. An export has only `nc`."""
        return self._read_yaml(self._detectors.weights) | {"nc": self.nc}

    def warmup(self, imgsz: Sequence[int] = (1, 3, 640, 640)) -> None:
        """Prepare for inputs of the shape `imgsz`, which ends in the height and the width."""
        height, width = imgsz[-2:]
        self._get_detector(augment=False).warmup((height, width), imgsz=(height, width))

    def fuse(self) -> Self:
        """Do nothing, since the layers are fused at load time."""
        return self

    def forward(self, ims: Any, size: Any = None, augment: bool = False, profile: bool = False) -> Any:
        """Return `HubResults` for a path, URL, PIL image or RGB array, or a list of them; raw rows for a tensor."""
        detector, device = self._get_detector(bool(augment)), self.placement.device
        if isinstance(ims, torch.Tensor):
            return detector.predict_raw(ims).to(device)
        source_images = list(map(_to_channels_last, ims if isinstance(ims, list | tuple) else [ims]))
        options = {
            "conf_thres": self.conf,
            # An explicit threshold would enable NMS for an end-to-end model.
            "iou_thres": None if self.iou == self._model_config.iou_thres else self.iou,
            "classes": self.classes,
            "agnostic_nms": self.agnostic,
            "max_det": self.max_det,
            "imgsz": None if size is None else max(Options.convert_value("imgsz", size)),
        }
        results = detector.detect_images(list(map(_to_bgr, source_images)), options, bool(self.multi_label))
        images = [_to_rgb(image, result) for image, result in zip(source_images, results, strict=True)]
        columns = ((item.detections.xyxy, item.detections.confidence, item.detections.class_id) for item in results)
        pred = [torch.from_numpy(np.column_stack(item).astype(np.float32)).to(device) for item in columns]
        stage_seconds = [(item.timing.preprocess, item.timing.inference, item.timing.nms) for item in results] or [
            (0.0, 0.0, 0.0)
        ]
        max_input_size = np.max([item.input_size for item in results] or [(0, 0)], 0).tolist()
        filenames = [_make_output_filename(image, index) for index, image in enumerate(source_images)]
        milliseconds = tuple((np.mean(stage_seconds, 0) * 1000).tolist())
        return HubResults(images, pred, filenames, milliseconds, self.names, (len(results), 3, *max_input_size))

    def _get_detector(self, augment: bool) -> HubDetector:
        device = self.device
        half = self.placement.dtype in (torch.float16, torch.bfloat16) or (bool(self.amp) and device.type != "cpu")
        return self._detectors.get_detector(device, half, augment=augment)


def _to_channels_last(image: Any) -> Any:
    is_channels_first = isinstance(image, np.ndarray) and image.ndim == 3 and len(image) <= 4 < image.shape[2]
    return image.transpose(1, 2, 0) if is_channels_first else image


def _to_bgr(image: Any) -> Any:
    """Convert an RGB or RGBA array to BGR, dropping alpha as YOLOv5 does. Other inputs are returned unchanged."""
    if not isinstance(image, np.ndarray) or image.shape[2:] not in ((3,), (4,)):
        return image
    if image.dtype == np.uint8 and image.size and image.flags.c_contiguous:
        return cv2.cvtColor(image, cv2.COLOR_RGB2BGR)  # several times faster than NumPy's copy
    return image[..., 2::-1]


def _to_rgb(source_image: Any, result: Result) -> Array:
    """Return `source_image` itself if it is contiguous RGB uint8, since callers expect `render` to modify it."""
    assert result.image is not None
    is_rgb_uint8 = (
        isinstance(source_image, np.ndarray) and source_image.dtype == np.uint8 and source_image.shape[2:] == (3,)
    )
    return (
        source_image
        if is_rgb_uint8 and source_image.flags.c_contiguous
        else cv2.cvtColor(result.image, cv2.COLOR_BGR2RGB)
    )


def _make_output_filename(image: Any, index: int) -> str:
    name = parse_text(image if isinstance(image, str | os.PathLike) else getattr(image, "filename", None) or "")
    return (PurePath(get_url_filename(name) if URL_PATTERN.match(name) else name).stem or f"image{index}") + ".jpg"
