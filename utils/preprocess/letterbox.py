"""Letterbox geometry: fitting an image to a model's input, and mapping boxes back."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import cv2
import numpy as np

from ..core.types import Array, Size
from .model_interface import ModelConfigLike

CropWindow = tuple[float, float, float, float]  # left, top, right, bottom
PADDING_VALUE = 114  # the gray that YOLO models are trained with
PIXEL_ASPECT_TOLERANCE = 0.03  # encoder rounding stays under 1%; the nearest real format, PAL's 16:15, is 7%


class Letterbox(NamedTuple):
    """An image's (height, width) as stored, after resizing, and after padding."""

    source_size: Size
    resized_size: Size
    padded_size: Size
    antialias: bool = False
    fractional_padding: bool = False
    crop_window: CropWindow | None = None  # the part of the source that a classifier receives
    interpolation: str = "bilinear"  # Pillow's filter, with `antialias`
    is_top_left: bool = False  # all padding is below and on the right

    @classmethod
    def fit_inside(cls, source_size: Size, target_size: Size, allow_upscale: bool = True) -> "Letterbox":
        """Return the largest resize that keeps the aspect ratio and fits `target_size`, padded to `target_size`."""
        ratio = min(target_size[0] / source_size[0], target_size[1] / source_size[1], math.inf if allow_upscale else 1)
        height, width = (max(round(side * ratio), 1) for side in source_size)
        return cls(source_size, (height, width), target_size)

    @property
    def margins(self) -> Size:
        """The padding above and on the left; an odd pixel goes below or on the right."""
        if self.is_top_left:
            return 0, 0
        return (self.padded_size[0] - self.resized_size[0]) // 2, (self.padded_size[1] - self.resized_size[1]) // 2

    @property
    def inverse_transform(self) -> tuple[float, ...]:
        """For `restore_boxes`: the padding, the gain and the source's size, each as x, y, x, y."""
        (height, width), (top, left) = self.source_size, self.margins
        padding: tuple[float, float] = left, top
        gain = self.resized_size[1] / width, self.resized_size[0] / height
        if self.fractional_padding:  # matches YOLOv5's `scale_boxes`
            uniform_gain = min(self.padded_size[0] / height, self.padded_size[1] / width)
            gain = uniform_gain, uniform_gain
            if not self.is_top_left:
                padding = (
                    (self.padded_size[1] - width * uniform_gain) / 2,
                    (self.padded_size[0] - height * uniform_gain) / 2,
                )
        return padding * 2 + gain * 2 + (width, height) * 2

    def restore_points(self, points: Array) -> Array:
        """Convert (..., 2) x and y from the padded image to source pixels, without clipping."""
        transform = np.array(self.inverse_transform, np.float32)
        return (points - transform[:2]) / transform[4:6]

    def resize(self, image: Array) -> Array:
        if self.resized_size == self.source_size and self.crop_window is None:
            return image
        if self.antialias:
            from PIL import Image

            resampling = Image.Resampling[self.interpolation.upper()]
            return np.asarray(Image.fromarray(image).resize(self.resized_size[::-1], resampling, self.crop_window))
        if self.crop_window:
            left, top, right, bottom = self.crop_window
            image = image[int(top) : math.ceil(bottom), int(left) : math.ceil(right)]
        return cv2.resize(image, self.resized_size[::-1])

    def crop_padding(self, padded_image: Array) -> Array:
        """Return the view of `padded_image` that excludes the padding."""
        (top, left), (height, width) = self.margins, self.resized_size
        return padded_image[top : top + height, left : left + width]


@lru_cache(maxsize=256)
def _get_inverse_transform(letterbox: Letterbox) -> Array:
    return np.array(letterbox.inverse_transform, np.float32)


def restore_boxes(boxes: Array, letterboxes: Sequence[Letterbox], letterbox_indices: Array) -> Array:
    """Convert boxes from padded images to their source images.

    Args:
        boxes: (n, 4) float32 xyxy in padded pixels.
        letterboxes: The geometry of each image.
        letterbox_indices: (n,) index into `letterboxes` for each box.

    Returns:
        (n, 4) float32 xyxy in source pixels, clipped to the image.
    """
    transforms = np.array(list(map(_get_inverse_transform, letterboxes))).take(letterbox_indices, 0)
    return ((boxes - transforms[:, :4]) / transforms[:, 4:8]).clip(0, transforms[:, 8:])


def resolve_input_size(model_config: ModelConfigLike, requested: Sequence[int] | None) -> Size:
    """Resolve `--imgsz` to (height, width), or to (short side, maximum long side) in the "short side" mode."""
    if model_config.has_fixed_size:
        return model_config.input_size
    first, *second = requested or model_config.input_size
    if model_config.resize_mode == "short side":
        long_side = second[0] if second else round(first * model_config.input_size[1] / model_config.input_size[0])
        return min(first, long_side), max(first, long_side)
    return _round_up_to_stride((first, second[0] if second else first), model_config.stride)


def plan_letterbox(
    model_config: ModelConfigLike,
    source_size: Size,
    input_size: Size,
    allow_upscale: bool = True,
    pixel_aspect: float = 1.0,
) -> Letterbox:
    """Return the resize and padding of an image under the model's `resize_mode`.

    Args:
        model_config: The model's preprocessing settings.
        source_size: The image's stored (height, width).
        input_size: The result of `resolve_input_size`.
        allow_upscale: Whether a smaller image is enlarged.
        pixel_aspect: A stored pixel's width over its height. The model receives the display aspect ratio.
    """
    is_anamorphic = abs(pixel_aspect - 1) > PIXEL_ASPECT_TOLERANCE
    display_size = (source_size[0], max(round(source_size[1] * pixel_aspect), 1)) if is_anamorphic else source_size
    if model_config.resize_mode in ("crop then resize", "resize then crop"):
        window = _compute_center_crop(model_config, display_size, input_size, source_size[1])
        return Letterbox(
            source_size,
            input_size,
            input_size,
            model_config.antialias,
            crop_window=window,
            interpolation=model_config.interpolation,
        )
    if model_config.resize_mode == "short side":
        resized = padded = _scale_by_short_side(display_size, *input_size) if allow_upscale else display_size
    elif model_config.resize_mode == "stretch" and allow_upscale:
        resized = padded = input_size
    elif model_config.resize_mode == "top left":  # YOLOX truncates the sides
        ratio = min(input_size[0] / display_size[0], input_size[1] / display_size[1], math.inf if allow_upscale else 1)
        resized, padded = (max(int(display_size[0] * ratio), 1), max(int(display_size[1] * ratio), 1)), input_size
    else:
        resized = Letterbox.fit_inside(display_size, input_size, allow_upscale).resized_size
        padded = (
            input_size
            if model_config.pad_to_size or model_config.resize_mode == "stretch"
            else _round_up_to_stride(resized, model_config.stride)
        )
    # `scale_boxes` is valid only for YOLOv5's own case: a full image, scaled uniformly until it touches two sides.
    return Letterbox(
        source_size,
        resized,
        padded,
        model_config.antialias,
        model_config.fractional_padding and allow_upscale and not is_anamorphic,
        is_top_left=model_config.resize_mode == "top left",
    )


def _round_up_to_stride(size: Size, stride: int) -> Size:
    return math.ceil(size[0] / stride) * stride, math.ceil(size[1] / stride) * stride


def _scale_by_short_side(source: Size, short_side: int, max_long_side: int) -> Size:
    low, high = sorted(source)
    exact = min(short_side, max_long_side * low / high)
    sides = max(round(exact), 1), max(int(exact * high / low), 1)
    if sides[0] == low and exact >= 1:
        return source
    return sides if source[0] <= source[1] else sides[::-1]


def _compute_center_crop(
    model_config: ModelConfigLike, display_size: Size, size: Size, stored_width: int
) -> CropWindow:
    """Return the window that a classifier's resize and center crop keep, in stored pixels."""
    (height, width), short_side = display_size, min(display_size)
    if model_config.resize_mode == "crop then resize":
        scaled, crop = display_size, (short_side, short_side)
        top, left = (height - short_side) // 2, (width - short_side) // 2
    else:  # as torchvision rounds; Ultralytics stretches to a size that is not square
        sides = [max(math.floor(side / model_config.crop_fraction), side) for side in size]
        if size[0] == size[1]:
            sides = [sides[0] * side // short_side for side in display_size]
        scaled, crop = (sides[0], sides[1]), size
        top, left = round((sides[0] - size[0]) / 2), round((sides[1] - size[1]) / 2)
    x1, x2 = (x * stored_width / scaled[1] for x in (left, left + crop[1]))
    y1, y2 = (y * height / scaled[0] for y in (top, top + crop[0]))
    return x1, y1, x2, y2
