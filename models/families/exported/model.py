"""An exported network and its metadata, independent of the runtime."""

import ast
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from ...arrays import convert_channels, softmax, validate_channel_count
from ...base import ExecutionContext, Model, Runtime, RuntimeConfig
from ...config import MAX_INPUT_SIDE, RT_DETR_CONFIG, ULTRALYTICS_CONFIG, YOLOV5_CONFIG, ModelConfig, Task
from ...errors import ModelError
from ...files import DATA_DIRECTORY
from ...ops import Array, Pair, Tensor
from ...prediction import Prediction
from ..yolo.heads.classifier import ULTRALYTICS_CLASSIFIER_CONFIG, YOLOV5_CLASSIFIER_CONFIG
from ..yolo.network import parse_class_names
from ..yolo.variants import IMAGENET_MEAN_STD
from .graph_edits import EmbeddedThresholds
from .layouts import SCORE_TOLERANCE, OutputLayout, identify_layout

# Matched as a prefix of the head name, or else of the task. Ultralytics writes "detect" for some other tasks' files.
EXPORT_TASKS: tuple[Task, ...] = ("segment", "pose", "obb", "classify", "detect")


class ExportMetadata(dict[str, Any]):
    """The metadata that an exporter stored. String values that are Python literals are parsed."""

    def __init__(self, stored: Mapping[str, Any]) -> None:
        super().__init__({key: parse_literal(value) for key, value in stored.items()})
        names, arguments = self.get("names"), self.get("args")
        self.name_count = len(names) if isinstance(names, dict | list) else 0
        self.is_ultralytics = "task" in self
        self.has_nms = isinstance(arguments, dict) and bool(arguments.get("nms"))
        self.is_end_to_end = self.has_nms or bool(self.get("end2end"))

    @property
    def task(self) -> Task:
        """The declared task. YOLOv5 declares none, so its segmentation and classification show only in the outputs."""
        declared = [str(self.get("head", "")).lower(), str(self.get("task", "detect"))]
        if declared[1] not in EXPORT_TASKS:
            raise ModelError(f"the task must be one of {', '.join(EXPORT_TASKS)}, got {declared[1][:100]!r}")
        return next(task for name in declared for task in EXPORT_TASKS if name.startswith(task))

    def infer_keypoint_shape(self, value_count: int) -> Pair:
        """Return the keypoint shape for `value_count` values per box. Without `kpt_shape`, it must be unambiguous."""
        shapes = [(value_count // size, size) for size in (2, 3) if value_count > 0 and value_count % size == 0]
        matching_shapes = [shape for shape in shapes if tuple(self.get("kpt_shape", shape)) == shape]
        if len(matching_shapes) != 1:
            raise ModelError(
                f"the metadata has no kpt_shape that fits the {value_count} values after each box's scores"
            )
        return matching_shapes[0]


def parse_literal(value: Any) -> Any:
    try:
        return ast.literal_eval(value) if isinstance(value, str) else value
    except (ValueError, SyntaxError):
        return value


MAX_EXPORT_BATCH_SIZE = 1024  # far above real exports; the validation run allocates a full batch
MASK_COEFFICIENT_COUNT = 32  # of a segmentation head in both families
PROBE_IMAGE_PATH = DATA_DIRECTORY / "images" / "astronaut.jpg"


class ExportedModel(Model):
    def __init__(
        self,
        weight_digests: dict[Path, str],
        runtime: Runtime,
        input_shape: Sequence[int],
        metadata: Mapping[str, Any],
        runtime_config: RuntimeConfig,
    ) -> None:
        """`input_shape` is the network's input shape, with -1 for a dynamic axis."""
        self._metadata, self._boxes_only = ExportMetadata(metadata), runtime_config.task == "detect"
        if len(input_shape) != 4 or (input_shape[1] not in (1, 3, -1) and input_shape[3] in (1, 3)):
            raise ModelError(f"the input shape must be batch x channels x height x width, got {list(input_shape)}")
        config = ModelConfig(
            has_fixed_size=min(input_shape[2:]) > 0,
            stride=max(ModelConfig.stride, int(self._metadata.get("stride", 0))),
        )
        config.task = self._metadata.task
        config.channels = validate_channel_count(
            input_shape[1] if input_shape[1] > 0 else self._metadata.get("channels", 3)
        )
        if input_shape[0] > 0:
            config.fixed_batch_size = input_shape[0]
        elif self._metadata.has_nms:  # the batch loop is unrolled, so additional images would get no boxes
            config.fixed_batch_size = int(self._metadata.get("batch", 1))
        size = input_shape[2:] if config.has_fixed_size else self._metadata.get("imgsz")
        if size:
            config.input_size = int(size[0]), int(size[1])
        if (
            max(config.stride, *config.input_size) > MAX_INPUT_SIDE
            or (config.fixed_batch_size or 1) > MAX_EXPORT_BATCH_SIZE
        ):
            limits = f"{MAX_INPUT_SIDE:,} pixels a side and {MAX_EXPORT_BATCH_SIZE:,} images"
            raise ModelError(f"the input shape {list(input_shape)} exceeds the limit of {limits}")
        super().__init__(config, weight_digests, [runtime])
        self.has_nms = self._metadata.has_nms

    def set_embedded_thresholds(self, thresholds: EmbeddedThresholds) -> None:
        """Record the thresholds of the embedded NMS, and raise the default confidence to the embedded one."""
        self.config.embedded_conf_thres, self.config.embedded_iou_thres = thresholds
        self.config.conf_thres = max(self.config.conf_thres, thresholds.confidence)

    def validate_inference(self, session_count: int) -> None:
        """Identify the task and layout from a run on the probe image, since exports often declare no output shape."""
        config = self.config
        size = config.input_size if config.has_fixed_size else ModelConfig.input_size
        probe_image = cv2.imdecode(np.fromfile(PROBE_IMAGE_PATH, np.uint8), cv2.IMREAD_COLOR)
        assert probe_image is not None
        probe_image = cv2.cvtColor(cv2.resize(probe_image, size[::-1]), cv2.COLOR_BGR2RGB)
        self._identify_layout(self.runtimes[0].open_sessions(session_count)[0], probe_image, size)
        config.class_names = parse_class_names(self._metadata.get("names"), config.class_count)
        if self._boxes_only and config.task in ("segment", "pose"):
            config.task, config.keypoint_shape = "detect", None

    def _identify_layout(self, context: ExecutionContext, probe_image: Array, size: Pair) -> None:
        config, metadata = self.config, self._metadata
        output, prototypes = select_main_outputs(
            context({"images": self._prepare_batch(probe_image[None])}).values(), config.task == "segment"
        )
        batch_size = config.fixed_batch_size or 1
        if output.shape == (batch_size, metadata.name_count) and (
            config.task == "classify" or not metadata.is_ultralytics
        ):
            self._apply_classifier_config()
            self._outputs_logits = not _is_distribution(output[0].astype(np.float32))
            return
        with _wrap_layout_errors(output):
            if output.ndim == 5:
                raise ModelError("the output is one level's raw logits: export YOLOv7 with --grid")
            if output.ndim != 3 or len(output) != batch_size or config.task == "classify":
                raise ModelError("the output is neither a table of boxes nor a score for each class name")
            table, extra_count = output[0].astype(np.float32, copy=False), 0
            if prototypes is not None:
                config.task, extra_count = "segment", prototypes.shape[1]
            elif config.task == "segment":
                raise ModelError("the task is segment, but the model outputs no prototypes")
            elif config.task == "obb":
                extra_count = 1
            elif config.task == "pose":
                extra_count = table.shape[1] - 6 if metadata.is_end_to_end else len(table) - 4 - metadata.name_count
                config.keypoint_shape = None if self._boxes_only else metadata.infer_keypoint_shape(extra_count)
            metadata_arguments = (
                metadata.name_count,
                metadata.is_ultralytics,
                metadata.is_end_to_end,
                config.task == "obb",
            )
            self._apply_layout(identify_layout(table, size, extra_count, *metadata_arguments))
            config.embedded_max_det = len(table) if metadata.has_nms else None

    def _apply_layout(self, layout: OutputLayout) -> None:
        """Apply the defaults of the implementation that uses `layout`."""
        config, self._layout = self.config, layout
        defaults = (
            RT_DETR_CONFIG
            if layout.is_normalized
            else YOLOV5_CONFIG
            if layout.layout_type == "anchors"
            else ULTRALYTICS_CONFIG
        )
        config.fractional_padding, config.round_boxes = defaults.fractional_padding, defaults.round_boxes
        config.resize_mode, config.sort_labels_descending = defaults.resize_mode, defaults.sort_labels_descending
        config.pad_to_size = config.has_fixed_size or defaults is YOLOV5_CONFIG  # YOLOv5 pads exports to the full size
        config.needs_nms = layout.is_dense
        config.class_count, config.stride = layout.class_count, max(config.stride, layout.stride)

    def _apply_classifier_config(self) -> None:
        config, metadata = self.config, self._metadata
        defaults = ULTRALYTICS_CLASSIFIER_CONFIG if metadata.is_ultralytics else YOLOV5_CLASSIFIER_CONFIG
        config.task, config.class_count, config.needs_nms = "classify", metadata.name_count, False
        config.resize_mode, config.antialias, config.conf_thres = (
            defaults.resize_mode,
            defaults.antialias,
            defaults.conf_thres,
        )
        if not config.has_fixed_size and "imgsz" not in metadata:
            config.input_size = defaults.input_size

    def predict(self, contexts: Sequence[ExecutionContext], images: Array, min_score: float) -> list[Prediction]:
        if self.config.task == "classify":
            return self._classify(contexts[0], images)
        outputs, prototypes = select_main_outputs(
            contexts[0]({"images": self._prepare_batch(images)}).values(), self.config.task == "segment"
        )
        predictions = []
        for index, table in enumerate(outputs[: len(images)].astype(np.float32, copy=False)):
            with _wrap_layout_errors(outputs, f"{next(iter(self.weight_digests))}: "):
                prediction, extras = self._layout.decode_output(table, min_score)
            if self._layout.is_normalized:
                prediction.boxes = prediction.boxes * np.array(images.shape[2:0:-1] * 2, np.float32)
            if self.config.task == "segment" and prototypes is not None:
                prediction.prototypes = prototypes[index].astype(np.float32, copy=False)
            predictions.append(prediction.set_task_columns(self.config, extras))
        return predictions

    def _classify(self, context: ExecutionContext, images: Array) -> list[Prediction]:
        """YOLOv5 exports omit the normalization, and exports of either implementation may omit the softmax."""
        batch = self._prepare_batch(images)
        if not self._metadata.is_ultralytics:
            mean, std = np.array(IMAGENET_MEAN_STD, np.float32)
            batch = (batch - 255 * mean) / std  # the runtime divides by 255
        output, *_ = context({"images": batch}).values()
        scores = output[: len(images)].astype(np.float32, copy=False)
        # The probe image's logits may have summed to 1 by chance, so each row is also checked.
        rows = (softmax(row) if self._outputs_logits or not _is_distribution(row) else row for row in scores)
        return [Prediction.from_probabilities(images.shape[1:3], row) for row in rows]

    def _prepare_batch(self, images: Array) -> Array:
        images = convert_channels(images, self.config.channels)
        padding_count = (self.config.fixed_batch_size or 0) - len(images)
        if padding_count > 0:
            images = np.concatenate([images, np.zeros((padding_count, *images.shape[1:]), np.uint8)])
        return images


def _is_distribution(scores: Array) -> bool:
    """Whether (classes,) `scores` are probabilities that sum to 1, allowing each the rounding of an 8-bit output."""
    is_in_range = scores.min() >= -SCORE_TOLERANCE and scores.max() <= 1 + SCORE_TOLERANCE
    return bool(is_in_range and abs(scores.sum() - 1) <= SCORE_TOLERANCE + len(scores) / 255)


@contextmanager
def _wrap_layout_errors(output: Array, prefix: str = "") -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        summary = f"the output of shape {list(output.shape)} cannot be read as YOLOv5's or Ultralytics'"
        raise ModelError(f"{prefix}{summary}: {error}") from error


def select_main_outputs(outputs: Iterable[Tensor], has_masks: bool) -> tuple[Tensor, Tensor | None]:
    """Return the boxes or class scores, and the prototypes or None. YOLOv9's auxiliary output precedes the main one."""
    first, *other_outputs = outputs
    main_output = [first, *(x for x in other_outputs if x.ndim == 3 and x.shape == first.shape)][-1]
    return main_output, next(
        (x for x in other_outputs if x.ndim == 4 and (has_masks or x.shape[1] <= MASK_COEFFICIENT_COUNT)), None
    )
