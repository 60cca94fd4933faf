"""TIFFs from scanners and GIS tools, and DNGs."""

import io

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image

from detect import Detector
from tests.helpers import ONE_SQUARE, read_records
from tests.images import (
    BGR_IMAGE,
    GRAY_BGR_IMAGE,
    GRAY_IMAGE,
    RGB_IMAGE,
    compute_mean_difference,
    decode_and_validate,
    encode_tiff,
    encode_with_pillow,
)
from utils.core.errors import InputError
from utils.sources.images.formats import decode_image

GEOTIFF_TAGS = [(33922, "d", 6, (0, 0, 0, 5e5, 5e6, 0))]
RGB_12BIT = RGB_IMAGE.astype(np.uint16) * 16
# simulates lens blur
BLURRED_RGB = cv2.blur(np.pad(RGB_IMAGE[16:], ((16, 0), (0, 0), (0, 0)), constant_values=255), (7, 7))


def iter_basic_tiffs():
    image = Image.fromarray(RGB_IMAGE)
    yield from (encode_with_pillow(image.convert(mode), "TIFF") for mode in ("RGB", "L", "P", "CMYK", "YCbCr", "1"))
    yield encode_with_pillow(image.convert("1"), "TIFF", compression="group4")
    yield encode_with_pillow(image, "TIFF", compression="tiff_lzw")
    yield encode_tiff(RGB_IMAGE, compression="jpeg")
    yield encode_tiff(GRAY_IMAGE, photometric="miniswhite")


def test_basic_tiffs_match_opencv_exactly():
    for data in iter_basic_tiffs():
        assert np.array_equal(decode_and_validate(data), cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR))


@pytest.mark.parametrize(
    "values",
    [RGB_IMAGE, RGB_12BIT, RGB_12BIT.astype(np.int16), RGB_IMAGE.astype(np.float32) / 255],
    ids=lambda values: values.dtype,
)
@pytest.mark.parametrize("compression", [None, "zstd", "lzw", "lerc"])
def test_all_storage_layouts_decode_identically(values, compression):
    options = {"photometric": "rgb", "compression": compression}
    assert np.array_equal(decode_and_validate(encode_tiff(values, tile=(32, 48), bigtiff=True, **options)), BGR_IMAGE)
    assert np.array_equal(
        decode_and_validate(encode_tiff(values.transpose(2, 0, 1), planarconfig="separate", **options)), BGR_IMAGE
    )


def test_color_spaces_decoded_without_opencv():
    palette = Image.fromarray(RGB_IMAGE).quantize()
    colors = np.reshape(palette.getpalette(), (-1, 3)).T.astype(np.uint16) * 257
    indexed = encode_tiff(np.asarray(palette), colormap=colors, compression="zstd")
    assert np.array_equal(decode_and_validate(indexed), np.asarray(palette.convert("RGB"))[..., ::-1])
    cmyk = np.dstack([255 - RGB_IMAGE, np.zeros_like(GRAY_IMAGE)]).astype(np.uint16) * 257
    assert np.array_equal(decode_and_validate(encode_tiff(cmyk, photometric="separated")), BGR_IMAGE)
    assert np.array_equal(
        decode_and_validate(encode_tiff((255 - GRAY_IMAGE).astype(np.uint16) * 257, photometric="miniswhite")),
        GRAY_BGR_IMAGE,
    )
    assert np.array_equal(
        decode_and_validate(encode_tiff(GRAY_IMAGE > 99, photometric="minisblack", compression="zstd")),
        (GRAY_BGR_IMAGE > 99) * 255,
    )
    assert np.array_equal(
        decode_and_validate(encode_tiff(RGB_12BIT, byteorder=">", extratags=[(274, "H", 1, 6)])),
        np.rot90(BGR_IMAGE, -1),
    )


def test_orientation_applies_to_whole_tiled_image():
    data = encode_tiff(RGB_IMAGE, tile=(32, 32), compression="lzw", extratags=[(274, "H", 1, 3)])
    assert np.array_equal(decode_and_validate(data), BGR_IMAGE[::-1, ::-1])


def test_band_selection():
    data = encode_tiff(np.dstack([RGB_12BIT, RGB_12BIT[..., 1::-1]]), photometric="minisblack", planarconfig="contig")
    assert np.array_equal(decode_and_validate(data), BGR_IMAGE)
    assert np.array_equal(decode_and_validate(data, bands=(3, 4, 5)), RGB_IMAGE)
    assert np.array_equal(decode_and_validate(data, bands=(5,)), RGB_IMAGE[..., [0, 0, 0]])
    with pytest.raises(InputError, match="band 6, but the image has 5 bands"):
        decode_and_validate(data, bands=(6, 1, 1))


def test_bands_apply_in_cli_and_detector(run_detect_cli, square_weights):
    stack = np.dstack([np.full_like(ONE_SQUARE, 110), ONE_SQUARE])
    tifffile.imwrite("stack.tif", stack, photometric="minisblack", planarconfig="contig")
    run_detect_cli("--source", "stack.tif", "--bands", 6, 5, 4, "--save-json")
    assert [detection["box"] for detection in read_records()[0]["detections"]] == [[20, 36, 52, 68]]
    detector = Detector(square_weights, imgsz=128, device="cpu", bands=(6, 5, 4))
    assert [detections.xyxy.tolist() for detections in detector([stack, "stack.tif"])] == [[[20, 36, 52, 68]]] * 2


def test_geotiff_fourth_band_is_alpha_only_if_it_is_a_mask():
    infrared = encode_tiff(np.dstack([RGB_IMAGE, GRAY_IMAGE]), extrasamples=["unassalpha"], extratags=GEOTIFF_TAGS)
    assert np.array_equal(decode_and_validate(infrared), BGR_IMAGE)
    mask = np.zeros_like(GRAY_IMAGE)
    mask[:20] = 255
    mosaic = decode_and_validate(
        encode_tiff(np.dstack([RGB_IMAGE, mask]), extrasamples=["unassalpha"], extratags=GEOTIFF_TAGS)
    )
    assert np.array_equal(mosaic[:20], BGR_IMAGE[:20]) and mosaic[20:].min() == 255
    assert np.array_equal(
        decode_and_validate(encode_tiff(np.dstack([RGB_IMAGE, mask]), extrasamples=["unspecified"])), BGR_IMAGE
    )


def test_declared_no_data_does_not_affect_display_range():
    padded = np.pad(RGB_12BIT, ((0, 50), (0, 0), (0, 0)), constant_values=5000)
    assert np.array_equal(decode_and_validate(encode_tiff(padded, extratags=[(42113, "s", 0, "5000")]))[:96], BGR_IMAGE)


def test_overviews_are_not_pages_and_a_mask_is_transparency():
    mask = np.zeros(GRAY_IMAGE.shape, bool)
    mask[:20] = True
    with tifffile.TiffWriter(data := io.BytesIO()) as writer:
        writer.write(RGB_IMAGE, compression="jpeg", compressionargs={"level": 99}, subsampling=(1, 1))
        writer.write(mask, subfiletype=4, photometric="mask")
        writer.write(RGB_IMAGE[::2, ::2], subfiletype=1)
        writer.write(mask[::2, ::2], subfiletype=5, photometric="mask")
    pixels = decode_and_validate(data.getvalue())
    assert compute_mean_difference(pixels[:20], BGR_IMAGE[:20]) < 2 and pixels[20:].min() == 255


@pytest.mark.parametrize(
    "declared_tags",
    [
        {"ImageWidth": 60_000, "ImageLength": 60_000},
        {"TileWidth": 60_000, "TileLength": 60_000},
        {"ImageWidth": 30_000, "ImageLength": 30_000, "SamplesPerPixel": 200},
    ],
)
def test_oversized_tiff_is_rejected_before_decoding(declared_tags):
    data = io.BytesIO(encode_tiff(RGB_12BIT, tile=(32, 32)))
    with tifffile.TiffFile(data) as file:
        for name, value in declared_tags.items():
            file.pages.first.tags[name].overwrite(value)
    with pytest.raises(InputError, match="exceeds the limit"):
        decode_image(data.getvalue(), lambda size: pytest.fail("memory was reserved"))


@pytest.mark.parametrize("compression", [None, "zstd", "lzw"])
def test_truncated_tiff_raises_input_error(compression, capfd):
    data = encode_tiff(RGB_12BIT, compression=compression, tile=(32, 32))
    for length in np.linspace(4, len(data) - 1, 25).astype(int):
        with pytest.raises(InputError, match="truncated|corrupt"):
            decode_image(data[:length])
    assert not capfd.readouterr().err


def encode_dng(pattern, preview, **options):
    """Simulate a sensor with a black level of 256, whose red and blue are half as sensitive as its green."""
    linear_values = (BLURRED_RGB / 255) ** 2.2 * [0.5, 1, 0.5] * 3800 + 256
    colors = np.tile(np.reshape(pattern, (2, 2)), (48, 64))
    mosaic = np.take_along_axis(linear_values, colors[..., None], 2)[..., 0].round().astype(np.uint16)
    with tifffile.TiffWriter(data := io.BytesIO()) as writer:
        camera_tags = [(50706, "B", 4, (1, 4, 0, 0)), (50728, "2I", 3, (1, 2, 1, 1, 1, 2)), (274, "H", 1, 3)]
        writer.write(RGB_IMAGE[::8, ::8], subfiletype=1, subifds=2, extratags=camera_tags)
        sensor_tags = [(33421, "H", 2, (2, 2)), (33422, "B", 4, pattern), (50714, "H", 1, 256)]
        writer.write(mosaic, photometric="cfa", extratags=sensor_tags, **options)
        writer.write(preview, subfiletype=1)
    return data.getvalue()


@pytest.mark.parametrize("pattern", [(0, 1, 1, 2), (1, 0, 2, 1), (1, 2, 0, 1), (2, 1, 1, 0)])
def test_dng_with_small_previews_is_developed(pattern):
    lossless = {"compression": "jpeg", "compressionargs": {"lossless": True, "bitspersample": 12}, "tile": (32, 32)}
    for options in ({}, lossless):
        pixels = decode_and_validate(encode_dng(pattern, RGB_IMAGE[::2, ::2], **options))
        assert compute_mean_difference(pixels, BLURRED_RGB[::-1, ::-1, ::-1]) < 2


def test_dng_full_size_rendering_is_preferred():
    assert np.array_equal(decode_and_validate(encode_dng((0, 1, 1, 2), RGB_IMAGE[2:, 2:])), BGR_IMAGE[:1:-1, :1:-1])
