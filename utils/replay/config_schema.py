"""The stored form of a `ModelConfig`, in a run's candidate setup."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..core.schema import Schema
from ..preprocess.model_interface import ModelConfigLike

# Field name to stored key. The order is part of the format, since the setup's bytes are hashed into file names.
MODEL_CONFIG_KEYS = {
    "task": "task",
    "class_count": "class_count",
    "class_names": "names",
    "segment_names": "segment_names",
    "keypoint_shape": "keypoint_shape",
    "channels": "channels",
    "resize_mode": "resize",
    "crop_fraction": "crop_fraction",
    "antialias": "antialias",
    "interpolation": "interpolation",
    "input_size": "image_size",
    "trained_size": "trained_size",
    "has_fixed_size": "fixed_size",
    "fixed_batch_size": "fixed_batch",
    "stride": "stride",
    "pad_to_size": "pad_to_size",
    "fractional_padding": "fractional_padding",
    "round_boxes": "whole_pixels",
    "sort_labels_descending": "best_first_labels",
    "conf_thres": "conf_thres",
    "iou_thres": "iou_thres",
    "needs_nms": "needs_nms",
    "embedded_conf_thres": "embedded_conf_thres",
    "embedded_iou_thres": "embedded_iou_thres",
    "embedded_max_det": "embedded_max_det",
}


def serialize_model_config(model_config: ModelConfigLike, class_names: Sequence[str]) -> dict[str, Any]:
    """Return `model_config` by stored key, with the run's `class_names` and without a fixed batch size."""
    stored = Schema(type(model_config), MODEL_CONFIG_KEYS).serialize(model_config)
    return stored | {"names": class_names, "fixed_batch": None}


def deserialize_model_config(stored: Mapping[str, Any], config_type: type[ModelConfigLike]) -> ModelConfigLike:
    """Build a `config_type` from parsed JSON. Raises TypeError for an unknown key.

    `iou_thres` gets its current default, since 0.4.0 stored 0.7 for some families.
    """
    return Schema(config_type, MODEL_CONFIG_KEYS).deserialize(
        {
            key: tuple(value) if isinstance(value, list) and key not in ("names", "segment_names") else value
            for key, value in stored.items()
            if key != "iou_thres"
        }
    )
