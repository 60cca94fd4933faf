"""JPEG XL, proprietary raw files and maker notes."""

import io
import struct
from datetime import datetime
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from tests.helpers import ONE_SQUARE, TESTDATA, read_records
from tests.images import (
    BGR_IMAGE,
    GRAY_BGR_IMAGE,
    GRAY_IMAGE,
    RGB_IMAGE,
    compute_mean_difference,
    decode_and_validate,
    encode_with_pillow,
)
from utils.core.errors import InputError
from utils.sources.images import limits
from utils.sources.images.formats import decode_image
from utils.sources.images.metadata import read_metadata

CAPTURE_TIME = datetime(2015, 5, 7, 8, 9, 31)


def create_exif(tags, orientation=1):
    exif = Image.Exif()
    exif.update({0x0112: orientation, 0x8769: tags})
    return exif.tobytes()


@pytest.mark.parametrize("usecontainer", [False, True])
def test_jpeg_xl_pixels(usecontainer):
    def round_trip(values, **options):
        return decode_and_validate(imagecodecs.jpegxl_encode(values, usecontainer=usecontainer, **options))

    assert (
        compute_mean_difference(round_trip(RGB_IMAGE), BGR_IMAGE)
        == compute_mean_difference(round_trip(GRAY_IMAGE), GRAY_BGR_IMAGE)
        == 0
    )
    assert compute_mean_difference(round_trip(RGB_IMAGE.astype(np.uint16) * 257), BGR_IMAGE) == 0
    assert (
        compute_mean_difference(round_trip(RGB_IMAGE, level=95), BGR_IMAGE) < 4
        and compute_mean_difference(round_trip(GRAY_IMAGE, level=95), GRAY_BGR_IMAGE) < 4
    )
    assert compute_mean_difference(round_trip(((RGB_IMAGE / 255) ** 2.2).astype(np.float32), level=95), BGR_IMAGE) < 6
    rgba = np.dstack([RGB_IMAGE, np.full_like(GRAY_IMAGE, 255)])
    rgba[:8, :, 3] = 0
    pixels = round_trip(rgba)
    assert (pixels[:8] == 255).all() and compute_mean_difference(pixels[8:], BGR_IMAGE[8:]) == 0


def test_transcoded_jpeg_xl_keeps_orientation_and_capture_time():
    jpeg = encode_with_pillow(
        Image.fromarray(RGB_IMAGE), "JPEG", exif=create_exif({0x9003: "2015:05:07 08:09:31"}, 6), subsampling=0
    )
    data = imagecodecs.jpegxl_encode_jpeg(jpeg)
    assert (
        compute_mean_difference(decode_and_validate(data), decode_and_validate(jpeg)) < 2
        and read_metadata(io.BytesIO(data)).capture_time == CAPTURE_TIME
    )


@pytest.mark.parametrize("is_compressed", [False, True])
def test_jpeg_xl_exif_box(is_compressed):
    payload = bytes(4) + create_exif({0x9003: "2015:05:07 08:09:31"})[6:]
    box = b"brobExif" + imagecodecs.brotli_encode(payload) if is_compressed else b"Exif" + payload
    data = imagecodecs.jpegxl_encode(RGB_IMAGE, usecontainer=True) + (len(box) + 4).to_bytes(4) + box
    assert read_metadata(io.BytesIO(data)).capture_time == CAPTURE_TIME


def test_jpeg_xl_limits(monkeypatch):
    pixels, warning = decode_image(imagecodecs.jpegxl_encode(np.stack([RGB_IMAGE, RGB_IMAGE // 2])))
    assert compute_mean_difference(pixels, BGR_IMAGE) == 0 and "first of its 2 frames" in warning
    data = imagecodecs.jpegxl_encode(RGB_IMAGE)
    with pytest.raises(InputError, match="corrupt"):
        decode_image(data[: len(data) // 2])
    monkeypatch.setattr(limits, "MAX_IMAGE_PIXELS", 100)
    with pytest.raises(InputError, match="128x96 exceeds the limit"):
        decode_image(data)


def test_command_reads_jpeg_xl_and_names_raw_formats(run_detect_cli):
    Path("a.jxl").write_bytes(imagecodecs.jpegxl_encode(np.ascontiguousarray(ONE_SQUARE[..., ::-1])))
    run_detect_cli("--source", ".", "--save-json")
    assert read_records()[0]["counts"] == {"red": 1}
    with tifffile.TiffWriter("a.nef") as writer:
        writer.write(RGB_IMAGE[:8, :8], subifds=1, subfiletype=1, extratags=[(271, "s", 0, "NIKON CORPORATION", True)])
        writer.write(GRAY_IMAGE.astype(np.uint16), photometric="cfa")
    Path("a.cr2").write_bytes(b"II*\0\x10\0\0\0CR\x02\0" + bytes(99))
    Path("a.cr3").write_bytes(b"\0\0\0\x18ftypcrx \0\0\0\x01crx isom" + bytes(99))
    Path("a.rw2").write_bytes(b"IIU\0\x18\0\0\0" + bytes(99))
    for name in ("Nikon NEF", "Canon CR2", "Canon CR3", "Panasonic RW2"):
        process = run_detect_cli("--source", f"a.{name[-3:].lower()}", expected_status=1)
        assert f"unsupported camera raw format ({name})" in process.stderr


@pytest.mark.parametrize(
    ("maker_note", "expected"),
    [
        (b"\x01\xf1".ljust(0x16, b"\0") + struct.pack("<6H", 31, 9, 8, 5, 7, 2015), CAPTURE_TIME),
        (b"\x01\xf1".ljust(0x16, b"\0") + struct.pack(">6H", 31, 9, 8, 5, 7, 2015), CAPTURE_TIME),
        (b"RECONYXUF".ljust(0x3B, b"\0") + struct.pack("<5BH", 31, 9, 8, 7, 5, 2015), CAPTURE_TIME),
        (b"RECONYXH2".ljust(0x3E, b"\0") + struct.pack("<6H", 31, 9, 8, 7, 5, 2015), CAPTURE_TIME),
        (b"RECONYXH2".ljust(0x60, b"\0"), None),
        (b"\x01\xf1\x03\0\x03\0", None),
    ],
)
def test_maker_note_time(maker_note, expected):
    jpeg = encode_with_pillow(Image.fromarray(RGB_IMAGE), "JPEG", exif=create_exif({0x927C: maker_note}))
    assert read_metadata(io.BytesIO(jpeg)).capture_time == expected


def test_maker_note_of_a_real_trail_camera(require_dependency):
    path = TESTDATA / "faults/maker_note_time.jpg"
    require_dependency(path.exists(), "the reference data")
    assert read_metadata(io.BytesIO(path.read_bytes())).capture_time == datetime(2015, 5, 7, 8, 8, 31)
