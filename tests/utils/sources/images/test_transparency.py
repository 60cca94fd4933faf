"""Transparent pixels are composited over white in every format."""

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageOps

from tests.images import (
    BGR_IMAGE,
    GRAY_BGR_IMAGE,
    GRAY_IMAGE,
    RGB_IMAGE,
    compute_mean_difference,
    decode_and_validate,
    encode_tiff,
    encode_with_opencv,
    encode_with_pillow,
)
from utils.sources.images.pixels import array_to_bgr, pillow_to_bgr

pillow_heif.register_heif_opener()
ALPHA = np.tile(np.repeat(np.uint8([0, 90, 255, 255]), 32), (96, 1))
RGBA, BGRA = np.dstack([RGB_IMAGE, ALPHA]), np.dstack([BGR_IMAGE, ALPHA])


def blend_over_white(pixels, alpha=ALPHA):
    opacity = alpha[..., None] / 255
    return (pixels * opacity + 255 * (1 - opacity)).round().astype(np.uint8)


@pytest.mark.parametrize("format", ["PNG", "TIFF", "WEBP", "AVIF", "HEIF", "JPEG2000"])
def test_alpha_channel_is_composited(format):
    pixels = decode_and_validate(encode_with_pillow(Image.fromarray(RGBA), format, quality=100, exact=True))
    assert compute_mean_difference(pixels, blend_over_white(BGR_IMAGE)) < 3 and pixels[:, :30].min() > 250


@pytest.mark.parametrize("format", ["PNG", "TIFF"])
def test_gray_with_alpha(format):
    assert (
        compute_mean_difference(
            decode_and_validate(encode_with_pillow(Image.fromarray(np.dstack([GRAY_IMAGE, ALPHA])), format)),
            blend_over_white(GRAY_BGR_IMAGE),
        )
        < 0.1
    )


def test_high_bit_depth_and_premultiplied_alpha():
    premultiplied = np.dstack([(RGB_IMAGE * (ALPHA[..., None] / 255)).round().astype(np.uint8), ALPHA])
    for data in (
        encode_with_opencv(BGRA.astype(np.uint16) * 257),
        encode_with_opencv(BGRA, ".bmp"),
        encode_tiff(RGBA.astype(np.uint16) * 257, extrasamples=["unassalpha"]),
        encode_tiff(RGBA.astype(np.float32) / 255, photometric="rgb", extrasamples=["unassalpha"]),
        encode_tiff(premultiplied, extrasamples=["assocalpha"]),
    ):
        assert compute_mean_difference(decode_and_validate(data), blend_over_white(BGR_IMAGE)) < 0.1


@pytest.mark.parametrize(
    ("mode", "format"), [("P", "PNG"), ("P", "GIF"), ("L", "PNG"), ("1", "PNG"), ("I;16", "PNG"), ("RGB", "PNG")]
)
def test_transparent_color_key(mode, format):
    image = Image.new("L", (8, 8))
    image = image.convert(mode)
    image.info["transparency"] = (0, 0, 0) if mode == "RGB" else 0
    assert decode_and_validate(encode_with_pillow(image, format, transparency=image.info["transparency"])).min() == 255
    assert pillow_to_bgr(image).min() == 255


@pytest.mark.parametrize("orientation", [3, 6, 7])
def test_orientation_is_applied_to_transparent_png(orientation):
    image = Image.fromarray(RGBA)
    image.getexif()[0x0112] = orientation
    expected = np.asarray(ImageOps.exif_transpose(image))
    pixels = decode_and_validate(encode_with_pillow(image, "PNG", exif=image.getexif().tobytes()))
    assert compute_mean_difference(pixels, blend_over_white(expected[..., 2::-1], expected[..., 3])) < 0.1


def test_arrays_and_pillow_images():
    for array in (BGRA, BGRA.astype(np.uint16) * 257, BGRA / 255, BGRA.astype(int), np.asfortranarray(BGRA)):
        assert compute_mean_difference(array_to_bgr(array), blend_over_white(BGR_IMAGE)) < 0.1
    for mode in ("RGBA", "RGBa"):
        assert (
            compute_mean_difference(pillow_to_bgr(Image.fromarray(RGBA).convert(mode)), blend_over_white(BGR_IMAGE))
            < 0.3
        )


def test_opaque_pixels_are_kept_exactly():
    assert np.array_equal(
        decode_and_validate(encode_with_opencv(np.dstack([BGR_IMAGE, np.full_like(GRAY_IMAGE, 255)]))), BGR_IMAGE
    )
    assert np.array_equal(decode_and_validate(encode_with_opencv(BGRA))[:, 64:], BGR_IMAGE[:, 64:])


def test_zero_alpha_is_padding_in_an_array_or_bitmap_but_not_in_a_png():
    padded = np.dstack([BGR_IMAGE, np.zeros_like(GRAY_IMAGE)])
    assert np.array_equal(array_to_bgr(padded), BGR_IMAGE)
    assert np.array_equal(decode_and_validate(encode_with_opencv(padded, ".bmp")), BGR_IMAGE)
    assert decode_and_validate(encode_with_opencv(padded)).min() == 255
