"""One image's results, with the attributes and methods of the ultralytics package's `Results`."""

import csv
import io
import json
import os
from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from ...config.options import Options
from ...core.errors import UsageError
from ...core.text import format_count
from ...core.types import Array
from ...engine.result import Result
from ...ops.rotated import corners_to_xywhr
from ...postprocess.detections import Detections
from ...sinks.base import encode_image
from ...sinks.files import iter_crops
from ...sinks.label_formats import format_label_lines, round_to_list
from ...sources.images.pixels import array_to_bgr
from ...storage.run_directory import RunDirectory, create_run_directory
from ..image_output import show_image, write_crop
from .plotting import draw_detections
from .tensor_views import OBB, Boxes, Keypoints, LazyMasks, Masks, Probs, TensorConversions, TensorView, to_array

VIEW_CLASSES: dict[str, type[TensorView]] = {
    "boxes": Boxes, "masks": Masks, "probs": Probs, "keypoints": Keypoints, "obb": OBB,
}  # fmt: skip
DEFAULT_FONT = "Arial.ttf"  # the default of `font` in ultralytics; it stands for any font that has the glyphs
FilePath = str | os.PathLike[str]


class Results(TensorConversions):
    """`boxes`, `masks`, `keypoints`, `obb` and `probs` are None unless the task gives them.

    Indexing and iteration select objects. What is drawn and saved follows changes to the attributes.
    """

    def __init__(self, orig_img: Array, path: str, names: dict[int, str], **data: Any) -> None:
        """`orig_img` is (height, width, 3) BGR. `data` takes the keywords of `update`."""
        self.orig_img, self.path, self.names = orig_img, path, names
        self.orig_shape = orig_img.shape[0], orig_img.shape[1]
        self.speed: dict[str, float] = {}  # milliseconds
        self.save_dir: str | None = None
        self.boxes: Any = None
        self.masks: Any = None
        self.probs: Any = None
        self.keypoints: Any = None
        self.obb: Any = None
        self.update(**data)

    def __len__(self) -> int:
        return next(map(len, self._get_views().values()), 0)

    def __getitem__(self, index: Any) -> Self:
        return self._map_views(lambda view: view[index])

    def __iter__(self) -> Iterator[Self]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        return f"Results({self.verbose()}path={self.path!r}, orig_shape={self.orig_shape})"

    def map_data(self, convert: Callable[[Any], Any]) -> Self:
        return self._map_views(lambda view: view.map_data(convert))

    def new(self) -> Self:
        """The same image with no results."""
        return self._map_views(lambda view: None)

    def update(
        self, boxes: Any = None, masks: Any = None, probs: Any = None, obb: Any = None, keypoints: Any = None
    ) -> None:
        """Replace the `data` of each attribute that is given."""
        values = {"boxes": boxes, "masks": masks, "probs": probs, "obb": obb, "keypoints": keypoints}
        for name, data in values.items():
            if data is not None:
                setattr(self, name, VIEW_CLASSES[name](data, self.orig_shape))

    def plot(
        self,
        conf: bool = True,
        line_width: float | None = None,
        font_size: float | None = None,
        font: str = DEFAULT_FONT,
        pil: bool = False,
        img: Any = None,
        *,
        kpt_radius: int | None = None,
        kpt_line: bool = True,
        labels: bool = True,
        boxes: bool = True,
        masks: bool = True,
        probs: bool = True,
        show: bool = False,
        save: bool = False,
        filename: FilePath | None = None,
        color_mode: str = "class",
    ) -> Any:
        """Return an annotated BGR copy of `img` or of `orig_img`, or with `pil` an RGB PIL image.

        `line_width`, `font_size` and `kpt_radius` are in pixels, and by default fit the image.
        """
        if color_mode not in ("class", "instance"):
            raise UsageError(f"color_mode must be 'class' or 'instance', got {color_mode!r}")
        image = array_to_bgr(to_array(self.orig_img if img is None else img)).copy()
        if image.shape[:2] != self.orig_shape:
            raise UsageError(f"img must have the height and width {self.orig_shape}, got {image.shape[:2]}")
        options = Options(
            line_thickness=max(round(line_width), 1) if line_width else None,
            hide_labels=not labels,
            hide_conf=not conf,
            font=None if font == DEFAULT_FONT else font,
        )
        detections = self._build_detections(with_masks=masks)
        if color_mode == "instance":  # colors follow class ids, so each object becomes a class
            detections = replace(detections, class_id=np.arange(len(detections)), class_names=list(detections.name))
        draws_boxes = probs if detections.task == "classify" else boxes
        draw_detections(image, detections, options, draws_boxes, font_size, kpt_radius, kpt_line)
        if show:
            show_image(image, self.path)
        if save:
            path = Path(filename or self._get_default_filename())
            data = encode_image(image, path.suffix)
            _open_directory(path.parent).write_untracked(path.name, [data])
        if pil:
            from PIL import Image

            return Image.fromarray(image[..., ::-1])
        return image

    def show(self, *arguments: Any, **keywords: Any) -> None:
        """Display the annotated image. Takes the arguments of `plot`."""
        keywords.update(show=True)
        self.plot(*arguments, **keywords)

    def save(self, filename: FilePath | None = None, *arguments: Any, **keywords: Any) -> str:
        """Write the annotated image, and return its path. Takes the arguments of `plot`."""
        path = os.fspath(filename or self._get_default_filename())
        keywords.update(save=True, filename=path)
        self.plot(*arguments, **keywords)
        return path

    def format_labels(self, save_conf: bool = False) -> str:
        """The text that `save_txt` writes."""
        detections = self._build_detections()
        lines = format_label_lines(detections, self.orig_shape, save_conf)
        if detections.track_id is not None:
            lines = [f"{line} {track_id}" for line, track_id in zip(lines, detections.track_id.tolist(), strict=True)]
        return "".join(line + "\n" for line in lines)

    def save_txt(self, txt_file: FilePath, save_conf: bool = False) -> str:
        """Append a label line for each object to `txt_file`, and return its path. No objects means no file."""
        if text := self.format_labels(save_conf):
            path = Path(txt_file)
            _open_directory(path.parent).append_bytes(path.name, text.encode(errors="backslashreplace"))
        return os.fspath(txt_file)

    def save_crop(self, save_dir: FilePath, file_name: FilePath = "im.jpg") -> None:
        """Write each box to `save_dir`/CLASS/STEM.jpg, numbered if that exists. Raises UsageError for a classifier."""
        if self.probs is not None:
            raise UsageError("save_crop needs boxes, and a classifier has none")
        detections, directory = self._build_detections(with_masks=False), _open_directory(save_dir)
        for name, crop in zip(detections.name, iter_crops(self.orig_img, detections), strict=True):
            write_crop(directory, "", name, Path(file_name).stem, crop)

    def verbose(self) -> str:
        """The count of each class, or a classifier's best classes, each followed by a comma."""
        if self.probs is not None:
            return "".join(
                f"{self.names[class_id]} {float(self.probs.data[class_id]):.2f}, " for class_id in self.probs.top5
            )
        boxes = self.boxes if self.obb is None else self.obb
        class_ids = [] if boxes is None else to_array(boxes.data)[:, -1].astype(int).tolist()
        counts = (format_count(class_ids.count(class_id), self.names[class_id]) for class_id in sorted(set(class_ids)))
        return (", ".join(counts) or "(no detections)") + ", "

    def summary(self, normalize: bool = False, decimals: int = 5) -> list[dict[str, Any]]:
        """A dict of plain values for each object. With `normalize`, coordinates are fractions of the image."""
        detections = self._build_detections(with_masks=False)
        scale = np.array(self.orig_shape[::-1] if normalize else (1, 1), np.float64)

        def split_axes(points: Array) -> dict[str, Any]:
            values = np.column_stack([points[:, :2] / scale, points[:, 2:]])
            return dict(zip(("x", "y", "visible"), round_to_list(values.T, decimals), strict=False))

        columns: dict[str, Any] = {
            "name": detections.name,
            "class": detections.class_id.tolist(),
            "confidence": round_to_list(detections.confidence, decimals),
        }
        if self.probs is None:
            corners = detections.xyxy.reshape(-1, 2, 2) if detections.corners is None else detections.corners
            columns["box"] = [
                {
                    f"{axis}{number}": coordinate
                    for number, point in enumerate(box, 1)
                    for axis, coordinate in zip("xy", point, strict=True)
                }
                for box in round_to_list(corners / scale, decimals)
            ]
        if detections.track_id is not None:
            columns["track_id"] = detections.track_id.tolist()
        if self.masks is not None:
            columns["segments"] = list(map(split_axes, self.masks.xy))
        if detections.keypoints is not None:
            columns["keypoints"] = list(map(split_axes, detections.keypoints))
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def to_json(self, normalize: bool = False, decimals: int = 5) -> str:
        return json.dumps(self.summary(normalize, decimals), ensure_ascii=False, separators=(",", ":"))

    def to_csv(self, normalize: bool = False, decimals: int = 5) -> str:
        text = io.StringIO()
        if rows := self.summary(normalize, decimals):
            csv.writer(text, lineterminator="\n").writerows([rows[0], *(row.values() for row in rows)])
        return text.getvalue()

    def to_df(self, normalize: bool = False, decimals: int = 5) -> Any:
        """`summary` as a Polars DataFrame. It needs the polars package."""
        return import_module("polars").DataFrame(self.summary(normalize, decimals))

    def _get_views(self) -> dict[str, TensorView]:
        return {name: view for name in VIEW_CLASSES if (view := getattr(self, name)) is not None}

    def _map_views(self, convert: Callable[[TensorView], TensorView | None]) -> Self:
        results = copy(self)
        vars(results).update({name: convert(view) for name, view in self._get_views().items()})
        return results

    def _get_default_filename(self) -> str:
        return f"results_{Path(self.path).stem}{'.png' if self.path.lower().endswith('.png') else '.jpg'}"

    def _build_detections(self, with_masks: bool = True) -> Detections:
        names = [str(self.names.get(class_id, class_id)) for class_id in range(max(self.names, default=-1) + 1)]
        if self.probs is not None:
            class_ids, scores = np.array(self.probs.top5), to_array(self.probs.top5conf)
            return Detections(np.zeros((len(scores), 4), np.float32), scores, class_ids, names, task="classify")
        if (boxes := self.boxes if self.obb is None else self.obb) is None:
            return Detections.empty(names)
        boxes = boxes.numpy()
        return Detections(
            boxes.xyxy,
            boxes.conf,
            boxes.cls.astype(np.int64),
            names,
            track_id=boxes.id.astype(np.int64) if boxes.is_track else None,
            masks=self.masks.to_compressed() if with_masks and self.masks is not None else None,
            keypoints=None if self.keypoints is None else to_array(self.keypoints.data),
            corners=None if self.obb is None else boxes.xyxyxyxy,
            size=self.orig_shape,
        )


def build_results(
    result: Result, path: str, names: dict[int, str], device: torch.device, retina_masks: bool
) -> Results:
    """Convert the engine's `result`, which has its image. Without `retina_masks`, masks have the input's size."""
    assert result.image is not None
    detections, timing, results = result.detections, result.timing, Results(result.image, path, names)
    results.speed = {
        "preprocess": timing.preprocess * 1000,
        "inference": timing.inference * 1000,
        "postprocess": timing.nms * 1000,
    }

    def to_tensor(values: Array) -> torch.Tensor:
        return torch.from_numpy(values.astype(np.float32)).to(device)

    if detections.task == "classify":
        results.update(probs=to_tensor(detections.confidence))
        return results
    track_ids = [] if detections.track_id is None else [detections.track_id]
    coordinates = detections.xyxy if detections.corners is None else corners_to_xywhr(detections.corners)
    rows = to_tensor(np.column_stack([coordinates, *track_ids, detections.confidence, detections.class_id]))
    results.update(**{"boxes" if detections.corners is None else "obb": rows})
    if detections.keypoints is not None:
        results.update(keypoints=to_tensor(detections.keypoints))
    if detections.masks is not None and len(detections):
        data_size = results.orig_shape if retina_masks else result.input_size
        results.masks = LazyMasks(detections.masks, results.orig_shape, data_size, device)
    return results


def _open_directory(path: FilePath) -> RunDirectory:
    return RunDirectory(*create_run_directory(Path(path), exist_ok=True))
