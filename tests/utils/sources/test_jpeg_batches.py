"""A chunk of JPEG files must decode exactly as each file does alone."""

import io

import numpy as np
import pytest
from PIL import Image, ImageCms

from utils.concurrency.cpu_limits import CpuLimiter
from utils.concurrency.ordered_map import skip_reservation
from utils.core.errors import InputError
from utils.sources.frame import InputItem
from utils.sources.images.formats import JPEG_HEADER_READ_BYTES, read_jpeg_blocks
from utils.sources.images.metadata import get_frame_metadata
from utils.sources.images.pixels import DEFAULT_RENDER_OPTIONS, ORIENTATION_TAG
from utils.sources.jpeg_batches import preload_jpegs
from utils.sources.local_files import InputFileStore, _read_file
from utils.sources.still_images import make_image_frame

MODIFIED_TIME_TAG = 0x0132


def encode_jpeg(mode="RGB", orientation=1, **parameters):
    pixels = np.random.default_rng(orientation).integers(256, size=(80, 112, 3), dtype=np.uint8)
    exif, file = Image.Exif(), io.BytesIO()
    exif.update({ORIENTATION_TAG: orientation, MODIFIED_TIME_TAG: "2020:01:02 03:04:05"})
    Image.fromarray(pixels).convert(mode).save(file, "JPEG", exif=exif, **parameters)
    return file.getvalue()


def make_frame(path):
    return make_image_frame(InputItem(str(path), "image"), InputFileStore(), DEFAULT_RENDER_OPTIONS)


def load_outcome(frame):
    try:
        pixels, warning = frame.load(skip_reservation)
    except InputError as error:
        return str(error)
    return pixels.shape, pixels.tobytes(), warning, get_frame_metadata(frame)


@pytest.fixture
def paths(tmp_path):
    profile, plain = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(), encode_jpeg()
    contents = [encode_jpeg(orientation=orientation) for orientation in range(1, 9)]
    contents += [encode_jpeg("L"), encode_jpeg(icc_profile=profile), plain[:-2000] + plain[-2:]]
    contents += [encode_jpeg("CMYK"), encode_jpeg(progressive=True), plain[:-2000], plain[:100], b""]  # not preloaded
    for index, content in enumerate(contents):
        (tmp_path / f"{index:02}.jpg").write_bytes(content)
    return [*sorted(tmp_path.glob("*.jpg")), tmp_path / "missing.jpg"]


def test_preloaded_frames_equal_frames_loaded_alone(paths):
    frames, expected = list(map(make_frame, paths)), [load_outcome(make_frame(path)) for path in paths]
    reservations = []
    preload_jpegs(frames, reservations.append, CpuLimiter(1))
    preloaded_paths = paths[:11]
    assert reservations == [sum(3 * 80 * 112 + path.stat().st_size for path in preloaded_paths)]
    for path in preloaded_paths:  # neither the pixels nor the metadata need the file again
        path.unlink()
    assert list(map(load_outcome, frames)) == expected


def test_header_longer_than_one_read_is_parsed():
    profile = bytes(range(256)) * (3 * JPEG_HEADER_READ_BYTES // 256)
    assert read_jpeg_blocks(io.BytesIO(encode_jpeg(icc_profile=profile))).icc_profile == profile


@pytest.mark.parametrize("expected_size", [0, 9, 10, 11])
def test_file_is_read_fully_if_its_size_has_changed(tmp_path, expected_size):
    (path := tmp_path / "a.jpg").write_bytes(b"0123456789")
    assert _read_file(str(path), expected_size) == b"0123456789"
