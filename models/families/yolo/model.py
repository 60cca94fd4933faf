"""YOLO models: single, with test-time augmentation, and in ensembles."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from ...arrays import convert_channels
from ...backends.factory import create_runtime
from ...base import ExecutionContext, Model, RuntimeConfig
from ...errors import ModelError
from ...ops import Array, Graph, Pair, TensorSpec
from ...prediction import Prediction
from ...weights.checkpoint import ModelFile
from .heads.base import Head
from .network import HeadedNetwork, YoloNetwork

# The downscaled copies of an image for `--augment`, and their inverse transforms.

AUGMENT_TRANSFORMS = ((0.83, True), (0.67, False))  # (scale, is_flipped), as in YOLOv5's --augment
AUGMENT_PADDING_VALUE = 0.447 * 255  # ImageNet's mean, as in YOLOv5


class AugmentTransform(NamedTuple):
    source_size: Pair  # the height and width of the untransformed images
    scale: float
    is_flipped: bool

    def transform_images(self, images: Array, stride: int) -> Array:
        """Return (batch, height, width, 3) floats, padded at the bottom and right to a multiple of `stride`."""
        height, width = (int(side * self.scale) for side in self.source_size)
        padded_size = [math.ceil(side * self.scale / stride) * stride for side in self.source_size]
        views = np.full((len(images), *padded_size, 3), AUGMENT_PADDING_VALUE, np.float32)
        for view, image in zip(views, images, strict=True):
            view[:height, :width] = cv2.resize(cv2.flip(image, 1) if self.is_flipped else image, (width, height))
        return views

    def invert_prediction(self, prediction: Prediction, reference: Prediction) -> None:
        """Map `prediction`, in place, to the pixels of the full-size image, whose prediction is `reference`."""
        prediction.boxes /= self.scale
        if self.is_flipped:
            prediction.boxes[:, 0] = self.source_size[1] - prediction.boxes[:, 0]
        if prediction.angles is not None and self.is_flipped:
            prediction.angles = -prediction.angles
        if prediction.keypoints is not None:
            prediction.keypoints[..., :2] /= self.scale
        if prediction.prototypes is not None and reference.prototypes is not None:
            prediction.prototypes = self._upscale_prototypes(prediction.prototypes, reference.prototypes.shape[1:])

    def _upscale_prototypes(self, maps: Array, grid: Pair) -> Array:
        shift = (self.scale - 1) / 2  # scaling is about the map's corner, not the first cell's center
        to_view = np.array([[self.scale, 0, shift], [0, self.scale, shift]])
        flags, border = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP, cv2.BORDER_REPLICATE
        upscaled = np.stack([cv2.warpAffine(x, to_view, grid[::-1], flags=flags, borderMode=border) for x in maps])
        return upscaled[..., ::-1] if self.is_flipped else upscaled


MIN_LOGIT_MARGIN = 0.1  # rounding, even in bf16, must not drop a row that passes the threshold
ENSEMBLE_CONSTRAINTS: dict[str, Callable[["YoloModel"], object]] = {  # properties that all members must share
    "task, or be run with --task detect": lambda model: model.config.task,
    "number of classes": lambda model: model.config.class_count,
    "resize mode": lambda model: model.config.resize_mode,
    "keypoint shape": lambda model: model.config.keypoint_shape,
    "finest stride": lambda model: model.config.task == "segment" and int(model.head.strides[0]),
    "input size": lambda model: model.config.task == "classify" and model.config.input_size,
}


def compute_min_logit(min_score: float) -> float:
    """Convert `min_score`, from 0 to 1, to the logit threshold of a head, lowered by MIN_LOGIT_MARGIN."""
    return math.log(min_score / max(1 - min_score, 1e-7)) - MIN_LOGIT_MARGIN if min_score > 0 else -math.inf


class YoloModel(Model):
    supported_options: tuple[str, ...] = ("augment", "visualize", "update", "decoder_layers")

    def __init__(self, path: Path, digest: str, network: HeadedNetwork, runtime_config: RuntimeConfig) -> None:
        self.head: Head = network.head
        config, self._augment = network.config, runtime_config.augment
        if self._augment and config.task == "classify":
            raise ModelError("--augment needs a detection model, got a classifier")
        if self._augment and not config.needs_nms:
            raise ModelError("--augment needs a head that is trained for NMS, got an NMS-free head")
        if runtime_config.decoder_layers:
            self.head.limit_decoder_layers(runtime_config.decoder_layers)
        inputs = {"images": TensorSpec((-1, -1, -1, config.channels), "float32" if self._augment else "uint8")}
        inputs |= {f"min_logit{level}": TensorSpec((1,)) for level in range(len(self.head.strides))}
        forward = partial(network.forward, return_features=runtime_config.visualize)
        device_forward = partial(network.device_forward, return_features=runtime_config.visualize)
        # Saved calibrations identify their network by this key, so default values are omitted to keep it stable.
        non_default_values = filter(None, [config.task != "detect" and config.task, runtime_config.decoder_layers])
        cache_key = (digest, runtime_config.augment, runtime_config.visualize, *non_default_values)
        super().__init__(
            config, {path: digest}, [create_runtime(Graph(cache_key, inputs, forward, device_forward), runtime_config)]
        )
        if config.channels == 3 and not self._augment:  # gray conversion and augmentation work on host arrays
            self.accelerator = getattr(self.runtimes[0], "accelerator", None)

    def predict(self, contexts: Sequence[ExecutionContext], images: Array, min_score: float) -> list[Prediction]:
        if self._augment:
            return self._predict_augmented(contexts[0], images.astype(np.float32), min_score)
        return self._predict_levels(contexts[0], images, min_score)

    def _predict_levels(
        self, context: ExecutionContext, images: Array, min_score: float, skip_level: int | None = None
    ) -> list[Prediction]:
        levels = range(len(self.head.strides))
        min_logit = compute_min_logit(min_score)
        min_logits = {
            f"min_logit{level}": np.array([math.inf if level == skip_level else min_logit], np.float32)
            for level in levels
        }
        outputs = context({"images": convert_channels(images, self.config.channels), **min_logits})
        predictions = self.head.decode_predictions(outputs, len(images), images.shape[1:3], min_score)
        for name, maps in outputs.items():
            for prediction, features in zip(predictions, maps, strict=True):
                prediction.features[name] = features
        return predictions

    def _predict_augmented(self, context: ExecutionContext, images: Array, min_score: float) -> list[Prediction]:
        # The largest scale skips the level for large objects, and the smallest skips the level for small objects.
        predictions_by_scale = [self._predict_levels(context, images, min_score, skip_level=len(self.head.strides) - 1)]
        for (scale, is_flipped), skip_level in zip(AUGMENT_TRANSFORMS, (None, 0), strict=True):
            # Flipping swaps left and right keypoints, and the checkpoint does not record which those are.
            transform = AugmentTransform(images.shape[1:3], scale, is_flipped and self.config.task != "pose")
            predictions_by_scale.append(
                self._predict_levels(
                    context, transform.transform_images(images, int(max(self.head.strides))), min_score, skip_level
                )
            )
            for prediction, reference in zip(predictions_by_scale[-1], predictions_by_scale[0], strict=True):
                transform.invert_prediction(prediction, reference)
        return list(map(Prediction.concatenate, zip(*predictions_by_scale, strict=True)))


def read_yolo(file: ModelFile, runtime_config: RuntimeConfig) -> Model:
    network = YoloNetwork(file.checkpoint, boxes_only=runtime_config.task == "detect")
    return YoloModel(file.path, file.digest, network, runtime_config)


class Ensemble(Model):
    """Several models whose rows are concatenated before one NMS. Classifiers' probabilities are averaged."""

    def __init__(self, members: Sequence[YoloModel]) -> None:
        for property_name, get_property in ENSEMBLE_CONSTRAINTS.items():
            if len(set(map(get_property, members))) > 1:
                values = ", ".join(
                    f"{next(iter(member.weight_digests))} has {get_property(member)}" for member in members
                )
                raise ModelError(f"an ensemble's models must have the same {property_name}: {values}")
        self._members = members
        config = replace(members[0].config, stride=max(member.config.stride for member in members))
        config.needs_nms = config.task != "classify"
        weight_digests = {path: digest for member in members for path, digest in member.weight_digests.items()}
        super().__init__(config, weight_digests, [member.runtimes[0] for member in members])

    def predict(self, contexts: Sequence[ExecutionContext], images: Array, min_score: float) -> list[Prediction]:
        predictions_by_member = [
            member.predict([context], images, min_score)
            for member, context in zip(self._members, contexts, strict=True)
        ]
        by_image = zip(*predictions_by_member, strict=True)
        if self.config.task == "classify":
            return [replace(parts[0], scores=np.mean([part.scores for part in parts], axis=0)) for parts in by_image]
        return list(map(Prediction.concatenate, by_image))
