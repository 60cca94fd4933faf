"""Results with the attributes and methods of those from YOLOv5's hub model."""

import os
import sys
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import cv2
import numpy as np
import torch

from ..config.options import Options
from ..core import log
from ..core.text import escape_unprintable, format_count
from ..core.types import Array
from ..general import xyxy2xywh
from ..postprocess.detections import Detections
from ..sinks.base import encode_image
from ..sinks.files import iter_crops
from ..storage.run_directory import RunDirectory, create_run_directory
from ..visualization.annotator import Annotator
from .image_output import iter_numbered_names, show_image, write_crop

if TYPE_CHECKING:
    from pandas import DataFrame

BOX_FORMATS = ("xyxy", "xyxyn", "xywh", "xywhn")
XYXY_COLUMNS, XYWH_COLUMNS = ("xmin", "ymin", "xmax", "ymax"), ("xcenter", "ycenter", "width", "height")
LINE_WIDTH_FRACTION = 0.003  # YOLOv5's line width, as a fraction of the mean side length
DirectoryPath = str | os.PathLike[str]


class StageTime(NamedTuple):
    """A stage's duration in seconds for all images of a call, under both attribute names of YOLOv5's `Profile`."""

    t: float
    dt: float


class HubResults:
    """Lists with an item for each image. `pred`, which is `xyxy`, has (n, 6) tensors: box, confidence and class.

    Drawing, cropping and printing reflect changes to `pred`, `ims` and `names`.
    """

    def __init__(
        self,
        ims: list[Array],
        pred: list[torch.Tensor],
        files: list[str],
        times: tuple[float, ...],
        names: Any,
        shape: tuple[int, ...],
    ) -> None:
        """`ims` are RGB arrays. `times` is milliseconds per image for preprocessing, inference and NMS."""
        self.ims, self.pred, self.files, self.names = ims, pred, files, names
        self.n, self.t, self.s = len(pred), times, shape
        self.xyxy = pred
        self.xywh: list[torch.Tensor] = []
        self.xyxyn: list[torch.Tensor] = []
        self.xywhn: list[torch.Tensor] = []
        for image, tensor in zip(ims, pred, strict=True):  # NumPy is faster than torch on small arrays
            xyxy, scale = _rows_to_array(tensor), np.array([*image.shape[1::-1] * 2, 1, 1], np.float32)
            xywh = np.column_stack([xyxy2xywh(xyxy[:, :4]), xyxy[:, 4:]])
            for tensors, rows in ((self.xywh, xywh), (self.xyxyn, xyxy / scale), (self.xywhn, xywh / scale)):
                tensors.append(torch.from_numpy(rows).to(tensor.device))

    def __len__(self) -> int:
        return self.n

    def __repr__(self) -> str:
        lines = []
        for index, image in enumerate(self.ims):
            counts = ", ".join(
                format_count(count, name) for name, count in self._get_detections(index).counts().items()
            )
            size = f"{image.shape[0]}x{image.shape[1]}"
            lines.append(escape_unprintable(f"image {index + 1}/{len(self.ims)}: {size} {counts or '(no detections)'}"))
        stages = zip(self.t, ("pre-process", "inference", "NMS"), strict=True)
        speed = ", ".join(f"{milliseconds:.1f}ms {stage}" for milliseconds, stage in stages)
        return "\n".join([*lines, f"Speed: {speed} per image at shape {self.s}"])

    @property
    def times(self) -> tuple[StageTime, ...]:
        """The durations of preprocessing, inference and NMS."""
        totals = (milliseconds * self.n / 1000 for milliseconds in self.t)
        return tuple(StageTime(seconds, seconds) for seconds in totals)

    def print(self) -> None:
        sys.stdout.write(f"{self}\n")

    def pandas(self) -> "HubDataFrames":
        return HubDataFrames(self)

    def tolist(self) -> list["HubResults"]:
        """Split into one `HubResults` per image."""
        per_image = zip(self.ims, self.pred, self.files, strict=True)
        return [HubResults([image], [rows], [name], self.t, self.names, self.s) for image, rows, name in per_image]

    def render(self, labels: bool = True) -> list[Array]:
        """Draw the detections on `ims` in place, and return `ims`."""
        for index, image in enumerate(self.ims):
            destination = image if image.flags.writeable and image.flags.c_contiguous else None
            self.ims[index] = cv2.cvtColor(self._annotate_image(index, labels), cv2.COLOR_BGR2RGB, destination)
        return self.ims

    def show(self, labels: bool = True) -> None:
        """Display the annotated images in the notebook, or else in the system's image viewer."""
        for index, name in enumerate(self.files):
            show_image(self._annotate_image(index, labels), name)

    def save(self, labels: bool = True, save_dir: DirectoryPath = "runs/detect/exp", exist_ok: bool = False) -> None:
        run_directory, used_names = RunDirectory(*create_run_directory(Path(save_dir), exist_ok)), set[str]()
        for index, name in enumerate(self.files):
            # An earlier call's file is replaced, but never another image's from this call.
            filename = next(
                candidate
                for candidate in iter_numbered_names(*os.path.splitext(name))
                if candidate.casefold() not in used_names
            )
            used_names.add(filename.casefold())
            suffix = os.path.splitext(filename)[1]
            run_directory.write_untracked(filename, [encode_image(self._annotate_image(index, labels), suffix)])
        log.info(f"Saved {format_count(len(self.files), 'image')} to {run_directory.path}")

    def crop(
        self, save: bool = True, save_dir: DirectoryPath = "runs/detect/exp", exist_ok: bool = False
    ) -> list[dict[str, Any]]:
        """Return each image's crops in ascending confidence, and with `save` write them. `im` is BGR, as in YOLOv5."""
        run_directory = RunDirectory(*create_run_directory(Path(save_dir), exist_ok)) if save else None
        crops = []
        for index, filename in enumerate(self.files):
            detections, rows = self._get_detections(index)[::-1], torch.as_tensor(self.pred[index]).flip(0)
            crop_images = iter_crops(self.ims[index][..., ::-1], detections)
            for (*box, conf, class_id), name, crop in zip(rows, detections.name, crop_images, strict=True):
                crops.append(
                    {"box": box, "conf": conf, "cls": class_id, "label": f"{name} {conf:.2f}", "im": crop.copy()}
                )
                if run_directory:
                    write_crop(run_directory, "crops/", name, Path(filename).stem, crop)
        if run_directory:
            log.info(f"Saved {format_count(len(crops), 'crop')} to {run_directory.path}")
        return crops

    def _get_detections(self, index: int) -> Detections:
        rows = _rows_to_array(self.pred[index]).reshape(-1, 6)
        names = self.names if isinstance(self.names, Mapping) else dict(enumerate(self.names))
        class_ids = rows[:, 5].astype(np.int64)
        class_names = [str(names.get(class_id, class_id)) for class_id in range(class_ids.max(initial=-1) + 1)]
        return Detections(rows[:, :4], rows[:, 4], class_ids, class_names)

    def _annotate_image(self, index: int, labels: bool) -> Array:
        """Return an annotated BGR copy of image `index`."""
        image, detections = cv2.cvtColor(self.ims[index], cv2.COLOR_RGB2BGR), self._get_detections(index)
        options = Options(
            line_thickness=max(round(sum(image.shape) / 2 * LINE_WIDTH_FRACTION), 2), hide_labels=not labels
        )
        Annotator(options, detections.class_names).draw_detections(image, detections)
        return image


class HubDataFrames:
    """`HubResults` with a DataFrame instead of each tensor in `BOX_FORMATS`. Each format is built on first access."""

    def __init__(self, results: HubResults) -> None:
        self._results = results
        self._rows = {
            box_format: [_rows_to_array(rows).astype(float) for rows in getattr(results, box_format)]
            for box_format in BOX_FORMATS
        }

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # `_results` is unset during unpickling
            raise AttributeError(name)
        return getattr(self._results, name)

    def __len__(self) -> int:
        return len(self._results)

    def __repr__(self) -> str:
        return repr(self._results)

    @cached_property
    def xyxy(self) -> list["DataFrame"]:
        return self._build_dataframes("xyxy", XYXY_COLUMNS)

    @cached_property
    def xyxyn(self) -> list["DataFrame"]:
        return self._build_dataframes("xyxyn", XYXY_COLUMNS)

    @cached_property
    def xywh(self) -> list["DataFrame"]:
        return self._build_dataframes("xywh", XYWH_COLUMNS)

    @cached_property
    def xywhn(self) -> list["DataFrame"]:
        return self._build_dataframes("xywhn", XYWH_COLUMNS)

    def _build_dataframes(self, box_format: str, box_columns: tuple[str, ...]) -> list["DataFrame"]:
        from pandas import DataFrame

        dataframes = []
        for rows in self._rows[box_format]:
            *values, classes = rows.reshape(-1, 6).T
            class_ids = classes.astype(np.int64)
            names = np.array([self._results.names[class_id] for class_id in class_ids.tolist()], str)
            columns = dict(zip((*box_columns, "confidence"), values, strict=True))
            dataframes.append(DataFrame(columns | {"class": class_ids, "name": names}))
        return dataframes


def _rows_to_array(rows: Any) -> Array:
    """Convert to a float32 array. Callers may have replaced a tensor with an array."""
    return np.asarray(rows.detach().cpu() if isinstance(rows, torch.Tensor) else rows, np.float32)
