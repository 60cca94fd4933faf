"""Arithmetic on network inputs and outputs. A `Tensor` is a NumPy array or a torch tensor."""

from typing import Any

import cv2
import numpy as np

from .errors import ModelError
from .ops import Array, Tensor


def validate_channel_count(channel_count: int) -> int:
    """Return `channel_count`, or raise ModelError unless it is 1 (grayscale) or 3 (RGB)."""
    if channel_count not in (1, 3):
        raise ModelError(f"the model takes {channel_count} channels, expected 1 (grayscale) or 3 (RGB)")
    return channel_count


def convert_channels(images: Array, channel_count: int) -> Array:
    """Convert (batch, height, width, 3) RGB to `channel_count` channels: 3, or 1 for OpenCV's grayscale."""
    if channel_count == 3:
        return images
    return np.stack([cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) for image in images])[..., None]


def get_array_module(values: Tensor) -> Any:
    """Return the module of `values`, numpy or torch, for calling the functions that both define."""
    if isinstance(values, np.ndarray):
        return np
    import torch  # already loaded, since this is its tensor

    return torch


def sigmoid(logits: Tensor) -> Tensor:
    if not isinstance(logits, np.ndarray):
        return logits.sigmoid()
    with np.errstate(over="ignore"):
        return np.reciprocal(1 + np.exp(-logits))


def softmax(logits: Tensor) -> Tensor:
    if not isinstance(logits, np.ndarray):
        return logits.softmax(-1)
    exponentials = np.exp(logits - logits.max(-1, keepdims=True))
    return exponentials / exponentials.sum(-1, keepdims=True)


def corners_to_xywh(top_left: Tensor, bottom_right: Tensor) -> Tensor:
    """Convert two (n, 2) arrays of x and y to (n, 4) center x, center y, width and height."""
    return get_array_module(top_left).concatenate([(top_left + bottom_right) / 2, bottom_right - top_left], axis=1)
