"""Conversion of decoded samples to 8-bit BGR: range mapping, band selection, alpha compositing and orientation."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np

from ...core.errors import InputError
from ...core.text import format_count
from ...core.types import Array

RANGE_SAMPLE_PIXELS = 1 << 15  # fast to sort, and OUTLIER_FRACTION of it is still about 30 pixels
# The fraction ignored at each end of the range. Sensor vendors allow about this many defective pixels.
OUTLIER_FRACTION = 0.001
# Bit depths are inferred in steps of two, so an image that starts at black spans at least a quarter of its range.
NARROW_RANGE_FRACTION = 1 / 4
LOW_CONTRAST_FRACTION = 1 / 16  # of the declared range: a smaller span would leave under 16 gray levels
OVERSHOOT_FRACTION = 0.1  # of the span: resampling undershoots black by this much, and signed data by more
MAX_SYNTHETIC_LEVELS = 16  # an image with no more levels is synthetic, and has no fill values
SCALE_CHUNK_ELEMENTS = 1 << 18  # 2 MB as float64


def scale_to_uint8(values: Array, black_level: float, white_level: float) -> Array:
    """Map `black_level`..`white_level` linearly to uint8. 0 to a power of two keeps the top 8 bits. NaN maps to 0."""
    shift = math.log2(white_level / 256) if black_level == 0 and values.dtype.kind == "u" else -1.0
    if shift >= 0 and shift.is_integer():  # the common case, and several times faster
        shifted = values >> min(int(shift), 64)
        return shifted.clip(0, 255, out=shifted).astype(np.uint8)
    result = np.empty(values.shape, np.uint8)
    chunk_rows = max(SCALE_CHUNK_ELEMENTS // values[0].size, 1)
    for top in range(0, len(values), chunk_rows):  # in chunks, since a float64 copy of a whole mosaic may not fit
        with np.errstate(over="ignore", invalid="ignore"):
            levels = (values[top : top + chunk_rows].astype(np.float64) - black_level) * (
                256 / (white_level - black_level)
            )
        result[top : top + chunk_rows] = np.fmin(np.fmax(levels, 0), 255)
    return result


def choose_display_range(
    values: Array, declared_white_level: float | None = None, no_data: float | None = None, alpha: Array | None = None
) -> Sequence[float]:
    """Return the black and white levels of (height, width, bands) `values`.

    `declared_white_level` comes from the file's header. Pixels that equal `no_data` or have zero `alpha` are ignored.
    """
    low, high = compute_robust_range(values, no_data, alpha)
    span, is_gray = high - low, values.shape[2] == 1
    if declared_white_level:
        is_thermal = is_gray and 0 < span < min(LOW_CONTRAST_FRACTION * declared_white_level, low)
        return (low, high) if is_thermal else (0, declared_white_level)
    white_level = infer_white_level(high, values.dtype)
    is_widened = not is_gray and white_level in (255, 256)  # 8-bit data stored in a wider dtype
    is_narrow = 0 < span < NARROW_RANGE_FRACTION * white_level and not is_widened
    is_signed = span > 0 and low < -OVERSHOOT_FRACTION * span
    return (low, high) if is_narrow or is_signed else (0, white_level)


def infer_white_level(max_value: float, dtype: np.dtype[np.generic]) -> float:
    """Return the maximum of the smallest common range that contains `max_value`: 1, or an even bit depth from 8."""
    if dtype.kind in "bf" and max_value < 2:  # allows for resampling overshoot
        return 1
    if dtype.kind == "f" and max_value < 256 * (1 + OVERSHOOT_FRACTION):
        return 255
    bits = max(int(max(max_value, 0)).bit_length(), 8)
    return 2.0 ** min(bits + bits % 2, 1022)


def get_sampling_step(height: int, width: int) -> int:
    """Return the row and column stride that samples about `RANGE_SAMPLE_PIXELS`."""
    return math.ceil(math.sqrt(height * width / RANGE_SAMPLE_PIXELS))


def compute_robust_range(
    values: Array, no_data: float | None = None, alpha: Array | None = None
) -> tuple[float, float]:
    """Return the minimum and maximum of `values`, excluding outliers, `no_data` and transparent pixels."""
    step = get_sampling_step(values.shape[0], values.shape[1])
    sample = values[::step, ::step]
    if alpha is not None:
        sample = sample[alpha[::step, ::step] > 0]
    sample = sample[np.isfinite(sample)]
    if no_data is not None:
        with np.errstate(over="ignore"):
            sample = sample[sample != no_data]
    if not sample.size:
        return 0, 0
    sample = _remove_fill_values(np.sort(sample, kind="stable" if sample.itemsize <= 2 else None))  # a radix sort
    low, high = _compute_trimmed_range(sample)
    return (low, high) if low < high else (float(sample[0]), float(sample[-1]))


def _remove_fill_values(sorted_values: Array) -> Array:
    """Drop an undeclared no-data value, such as 0, -9999 or 65535, that lies far outside the other values."""
    interior = sorted_values[(sorted_values > sorted_values[0]) & (sorted_values < sorted_values[-1])]
    if np.count_nonzero(interior[1:] != interior[:-1]) < MAX_SYNTHETIC_LEVELS:
        return sorted_values
    low, high = _compute_trimmed_range(interior)
    if float(sorted_values[0]) < low - (high - low):
        sorted_values = sorted_values[sorted_values > sorted_values[0]]
    if float(sorted_values[-1]) > high + (high - low):
        sorted_values = sorted_values[sorted_values < sorted_values[-1]]
    return sorted_values


def _compute_trimmed_range(sorted_values: Array) -> tuple[float, float]:
    outlier_count = int(len(sorted_values) * OUTLIER_FRACTION)
    return float(sorted_values[outlier_count]), float(sorted_values[-1 - outlier_count])


ORIENTATION_TAG = 0x0112
EXIF_ROTATIONS = {
    3: cv2.ROTATE_180,
    5: cv2.ROTATE_90_CLOCKWISE,
    6: cv2.ROTATE_90_CLOCKWISE,
    7: cv2.ROTATE_90_COUNTERCLOCKWISE,
    8: cv2.ROTATE_90_COUNTERCLOCKWISE,
}
EXIF_FLIPS = {2: 1, 4: 0, 5: 1, 7: 1}  # applied after the rotation


class RenderOptions(NamedTuple):
    """`--bands` and `--value-range`: the mapping of multiband and high-bit-depth values to 8-bit color."""

    bands: tuple[int, ...] | None = None
    value_range: tuple[float, ...] | None = None


DEFAULT_RENDER_OPTIONS = RenderOptions()


def convert_to_bgr(
    colors: Array,
    render_options: RenderOptions,
    white_level: float | None = None,
    no_data: float | None = None,
    alpha: Array | None = None,
) -> Array:
    """Convert (height, width) or (height, width, 1 or 3) samples of any depth to (height, width, 3) uint8 BGR.

    `white_level` comes from the file's header. Pixels that equal `no_data` or have zero `alpha` do not affect the
    display range.
    """
    colors = np.atleast_3d(colors)
    if colors.dtype.kind == "b":
        colors = scale_to_uint8(colors, 0, 1)
    elif colors.dtype != np.uint8:
        colors = scale_to_uint8(
            colors, *(render_options.value_range or choose_display_range(colors, white_level, no_data, alpha))
        )
    elif white_level:  # fewer than 8 bits
        colors = scale_to_uint8(colors, 0, white_level)
    colors = np.ascontiguousarray(colors)
    return cv2.cvtColor(colors, cv2.COLOR_GRAY2BGR) if colors.shape[2] == 1 else colors


def composite_over_white(pixels: Array, alpha: Array, premultiplied: bool = False) -> Array:
    """Composite 8-bit BGR `pixels` over white. `alpha` is (height, width) uint8, with 255 for opaque."""
    if alpha.min() == 255:
        return pixels
    alpha_bgr = cv2.cvtColor(np.ascontiguousarray(alpha), cv2.COLOR_GRAY2BGR)
    foreground = pixels if premultiplied else cv2.multiply(pixels, alpha_bgr, scale=1 / 255)
    return cv2.add(foreground, cv2.bitwise_not(alpha_bgr, alpha_bgr), alpha_bgr)


def bgra_to_bgr(bgra: Array, premultiplied: bool = False) -> Array:
    """Composite 8-bit BGRA over white. OpenCV splits the channels several times faster than NumPy."""
    return composite_over_white(cv2.cvtColor(bgra, cv2.COLOR_BGRA2BGR), cv2.extractChannel(bgra, 3), premultiplied)


def select_bands(values: Array, bands: tuple[int, ...]) -> Array:
    """Extract gray or BGR from (height, width, bands). `bands` holds one index, or red, green and blue, from 1."""
    if max(bands) > values.shape[2]:
        raise InputError(
            f"--bands asks for band {max(bands)}, but the image has {format_count(values.shape[2], 'band')}"
        )
    return np.stack([values[..., band - 1] for band in reversed(bands)], axis=2)


def apply_exif_orientation(pixels: Array, orientation: Any) -> Array:
    """Rotate and flip `pixels` according to an EXIF `orientation`. The input may be overwritten."""
    if orientation in EXIF_ROTATIONS:
        pixels = cv2.rotate(pixels, EXIF_ROTATIONS[orientation])
    return cv2.flip(pixels, EXIF_FLIPS[orientation], pixels) if orientation in EXIF_FLIPS else pixels


def read_exif_orientation(block: bytes) -> Any:
    from PIL import Image

    exif = Image.Exif()
    try:
        exif.load(block)
        return exif.get(ORIENTATION_TAG)
    except Exception:  # corrupt metadata does not invalidate the pixels
        return None


def array_to_bgr(array: Array, render_options: RenderOptions = DEFAULT_RENDER_OPTIONS) -> Array:
    """Convert an array of any bit depth to (height, width, 3) uint8 BGR.

    Args:
        array: Gray, gray with alpha, BGR or BGRA, channels last. With `render_options.bands`, any number of channels.
        render_options: The band selection and value range.

    Raises:
        InputError: `array` has an unsupported shape or dtype.
    """
    has_too_many_channels = array.shape[2:] > (4,) and not render_options.bands
    if array.ndim not in (2, 3) or not array.size or array.dtype.kind not in "biuf" or has_too_many_channels:
        raise InputError(
            f"expected a numeric array of height x width x 1 to 4 channels, got {array.dtype} with shape {array.shape}"
        )
    array = np.atleast_3d(array)
    if render_options.bands:
        return convert_to_bgr(select_bands(array, render_options.bands), render_options)
    if array.shape[2] in (1, 3):
        return convert_to_bgr(array, render_options)
    colors, alpha = array[..., :-1], array[..., -1]
    if not alpha.any():  # screen grabbers and cameras pad each pixel with a zero
        return convert_to_bgr(colors, render_options)
    if array.dtype == np.uint8 and array.shape[2] == 4:
        return bgra_to_bgr(np.ascontiguousarray(array))
    alpha = scale_to_uint8(alpha, 0, infer_white_level(float(np.nan_to_num(alpha).max()), alpha.dtype))
    return composite_over_white(convert_to_bgr(colors, render_options, alpha=alpha), alpha)


def pillow_to_bgr(image: Any, render_options: RenderOptions = DEFAULT_RENDER_OPTIONS) -> Array:
    """Convert a PIL image of any mode to (height, width, 3) uint8 BGR, applying its EXIF orientation."""
    from PIL import ImageOps

    if image.getexif().get(ORIENTATION_TAG, 1) != 1:
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image)
        if "transparency" not in image.info:
            return convert_to_bgr(values, render_options)
        alpha = scale_to_uint8(values != image.info["transparency"], 0, 1)
        return composite_over_white(convert_to_bgr(values, render_options, alpha=alpha), alpha)
    if image.mode in ("L", "RGB") and not image.has_transparency_data:
        return cv2.cvtColor(np.asarray(image), cv2.COLOR_GRAY2BGR if image.mode == "L" else cv2.COLOR_RGB2BGR)
    image = image.convert("LA") if image.mode == "La" else image
    rgba = np.asarray(image if image.mode == "RGBA" else image.convert("RGBA"))
    return composite_over_white(cv2.cvtColor(rgba, cv2.COLOR_RGBA2BGR), cv2.extractChannel(rgba, 3))
