"""Decoding of every still image format."""

import struct
import subprocess
import sys
import zlib

import cv2
import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageOps

from tests.helpers import ONE_SQUARE, ROOT, TESTDATA, make_scene
from tests.images import compute_mean_difference, encode_with_pillow
from utils.core.errors import InputError
from utils.sources.images.formats import decode_image

pillow_heif.register_heif_opener()
REFERENCE_PATHS = sorted((TESTDATA / "images").glob("*/*"))
ASYMMETRIC_IMAGE = make_scene((0, 0, (0, 0, 255)), size=(64, 128))


@pytest.mark.slow
@pytest.mark.parametrize("path", REFERENCE_PATHS or [None], ids=lambda path: path and path.name)
def test_reference_images_match_another_decoder(testdata, path):
    pixels, warning = decode_image(path.read_bytes())
    image = ImageOps.exif_transpose(Image.open(path))
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image, float)
        white_level = next(2**bits for bits in (8, 10, 12, 14, 16) if values.max() < 2**bits)
        image = Image.fromarray((values * 256 / white_level).astype(np.uint8))
    expected = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    assert compute_mean_difference(pixels, np.asarray(expected)[..., 2::-1]) < 0.6
    assert "first of its 42 pages" in warning if path.name == "animated.webp" else warning is None


def test_common_formats_match_opencv_exactly(testdata):
    for path in [
        *(testdata / "coco/images").iterdir(),
        *(testdata / "images/exif").iterdir(),
        testdata / "checkpoints/input.png",
    ]:
        assert np.array_equal(decode_image(path.read_bytes())[0], cv2.imread(str(path))), path


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP", "AVIF", "HEIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_is_applied_once(format, orientation):
    image = Image.fromarray(ASYMMETRIC_IMAGE[..., ::-1])
    image.getexif()[0x0112] = orientation
    data = encode_with_pillow(image, format, exif=image.getexif().tobytes())
    assert compute_mean_difference(decode_image(data)[0], np.asarray(ImageOps.exif_transpose(image))[..., ::-1]) < 4


@pytest.mark.parametrize("suffix", [".png", ".tif", ".ppm"])
@pytest.mark.parametrize("bits", [10, 12, 14, 16])
def test_bit_depth_is_inferred_from_values(suffix, bits):
    image_16bit = (ONE_SQUARE / 255 * (2**bits - 1)).astype(np.uint16)
    assert compute_mean_difference(decode_image(cv2.imencode(suffix, image_16bit)[1].tobytes())[0], ONE_SQUARE) < 0.01


@pytest.mark.parametrize(
    ("mode", "format"),
    [("CMYK", "JPEG"), ("CMYK", "TIFF"), ("P", "PNG"), ("P", "GIF"), ("RGBA", "BMP"), ("RGB", "JPEG2000")],
)
def test_color_modes(mode, format):
    image = Image.fromarray(ONE_SQUARE[..., ::-1])
    assert (
        compute_mean_difference(
            decode_image(encode_with_pillow(image.quantize() if mode == "P" else image.convert(mode), format))[0],
            ONE_SQUARE,
        )
        < 2
    )


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("cutoff", [0.6, -2])
def test_truncated_jpeg_is_partly_decoded_with_warning(cutoff, progressive, capfd):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (128, 128, 3), np.uint8))
    data = encode_with_pillow(noise, "JPEG", progressive=progressive)
    pixels, warning = decode_image(data[: int(len(data) * cutoff) if cutoff > 0 else cutoff])
    assert "corrupt" in warning and compute_mean_difference(pixels[:32], decode_image(data)[0][:32]) < (
        40 if progressive else 0.01
    )
    assert not capfd.readouterr().err


def test_trailing_bytes_after_jpeg_give_no_warning():
    data = encode_with_pillow(Image.fromarray(ONE_SQUARE), "JPEG")
    assert decode_image(data + b"\xff\xda a phone's motion clip")[1] is None


def test_oversized_image_is_rejected_before_decoding():
    header = b"IHDR" + struct.pack(">2I5B", 60_000, 60_000, 8, 2, 0, 0, 0)
    png = b"\x89PNG\r\n\x1a\n\0\0\0\r" + header + struct.pack(">I", zlib.crc32(header)) + b"\0\0\0\0IEND"
    jpeg = bytearray(encode_with_pillow(Image.fromarray(ONE_SQUARE), "JPEG"))
    struct.pack_into(">2H", jpeg, jpeg.index(b"\xff\xc0") + 5, 60_000, 60_000)
    webp = b"RIFF\0\0\0\0WEBPVP8X" + bytes(8) + (59_999).to_bytes(3, "little") * 2
    for data in (png, bytes(jpeg), webp, b"P5 60000 60000 255 "):
        with pytest.raises(InputError, match="60000x60000 exceeds the limit"):
            decode_image(data, lambda size: pytest.fail("memory was reserved"))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP", "AVIF", "HEIF", "BMP", "PPM", "GIF"])
def test_truncation_at_any_offset_is_reported(format):
    data = encode_with_pillow(Image.fromarray(np.random.default_rng(0).integers(0, 256, (48, 48, 3), np.uint8)), format)
    for length in np.linspace(0, len(data) - 40, 25).astype(int):
        try:
            assert decode_image(data[:length])[1]
        except InputError as error:
            assert "\n" not in str(error)


LOW_MEMORY_SCRIPT = """
import resource, sys
import cv2
from utils.core.errors import InputError
from utils.sources.images.formats import decode_image

cv2.setNumThreads(1)
_, hard = resource.getrlimit(resource.RLIMIT_AS)
for path in sys.argv[1:]:
    data = open(path, "rb").read()
    for megabytes in (2, 10, 20, 30, 45, 1000):
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (megabytes << 20), hard))
        try:
            print(decode_image(data)[1])
        except InputError as error:
            print(error)
        resource.setrlimit(resource.RLIMIT_AS, (hard, hard))
"""


@pytest.mark.slow
@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP", "AVIF", "JPEG2000"])
@pytest.mark.linux
def test_out_of_memory_is_not_reported_as_corruption(format, tmp_path, require_dependency):
    require_dependency(sys.platform == "linux", "Linux")
    (tmp_path / "large").write_bytes(
        encode_with_pillow(Image.new("RGB", (2500, 2500), "red"), format, progressive=True, method=0, speed=10)
    )
    script = [sys.executable, "-c", LOW_MEMORY_SCRIPT, tmp_path / "large"]
    messages = subprocess.run(script, cwd=ROOT, capture_output=True, text=True, check=True).stdout.splitlines()
    assert set(messages) == {"not enough memory to decode the image", "None"}
