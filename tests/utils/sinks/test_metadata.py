import io
import random
from datetime import datetime, timedelta, timezone
from pathlib import Path

import av
import imagecodecs
import pillow_heif
import pytest
from PIL import Image, ImageCms
from PIL.TiffImagePlugin import IFDRational

import detect as command
from tests.helpers import ONE_SQUARE, write_video
from tests.images import encode_with_pillow
from utils.sources.frame import ImageMetadata
from utils.sources.images.metadata import read_metadata

PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
CAPTURE_TIME = datetime(2024, 2, 29, 23, 59, 58, 70_000, timezone(-timedelta(hours=3, minutes=30)))
TIME_TAGS = {0x9003: "2024:02:29 23:59:58", 0x9291: "07", 0x9011: "-03:30"}
GPS_TAGS = {1: "S", 2: (33.0, 51.0, 36.0), 3: "W", 4: (70.0, 30.0, 0.0)}
FORMATS = {"jpg": "JPEG", "png": "PNG", "webp": "WEBP", "tif": "TIFF", "avif": "AVIF", "heic": "HEIF"}


def encode_test_image(format="JPEG", time=TIME_TAGS, gps_tags=GPS_TAGS, profile=PROFILE, mode="RGB", orientation=1):
    exif = Image.Exif()
    exif.update({0x010F: "Maker", 0x0112: orientation, 0x8769: time, 0x8825: gps_tags})
    image = Image.fromarray(ONE_SQUARE[:96, :, ::-1]).convert(mode)
    if format == "HEIF":
        data = io.BytesIO()
        pillow_heif.from_pillow(image).save(data, exif=exif.tobytes(), icc_profile=profile)
        return data.getvalue()
    return encode_with_pillow(image, format, exif=exif.tobytes(), icc_profile=profile)


def parse_metadata(data):
    return read_metadata(io.BytesIO(data))


def run_annotation(detector, source="in", **options):
    command.run(weights=detector, source=source, imgsz=128, device="cpu", **options)
    return Path("runs/detect/exp")


@pytest.mark.parametrize("format", FORMATS.values())
def test_every_format_is_read(format):
    assert parse_metadata(encode_test_image(format, orientation=6))[:4] == (
        CAPTURE_TIME,
        pytest.approx((-33.86, -70.5)),
        6,
        PROFILE,
    )


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ({0x9003: "0000:00:00 00:00:00"}, None),
        ({0x9003: "    :  :     :  :  ", 0x9004: "2020:01:02 03:04:05"}, "2020-01-02T03:04:05"),
        ({0x9003: "2020-01-02T03:04:05.5Z"}, "2020-01-02T03:04:05.500000+00:00"),
        ({0x9003: b"2020/01/02 03:04:05\0", 0x9291: "  ", 0x9011: "   :  "}, "2020-01-02T03:04:05"),
        ({0x9003: "2020:01:02 03:04:05", 0x9291: "123456789", 0x9011: "+99:00"}, "2020-01-02T03:04:05.123456"),
    ],
)
def test_malformed_capture_times(tags, expected):
    capture_time = parse_metadata(encode_test_image(time=tags)).capture_time
    assert (capture_time and capture_time.isoformat()) == expected


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ({1: "N", 2: (0.0, 0.0, 0.0), 3: "E", 4: (0.0, 0.0, 0.0)}, None),
        ({2: (91.0, 0.0, 0.0), 4: (1.0, 0.0, 0.0)}, None),
        ({2: (IFDRational(1, 0), 0.0, 0.0), 4: (1.0, 0.0, 0.0)}, None),
        ({2: (1.0, 0.0, 0.0)}, None),
        ({2: (1.0, 30.0, IFDRational(0, 0)), 4: (0.0, 0.0, 0.0)}, (1.5, 0)),
    ],
)
def test_malformed_gps_positions(tags, expected):
    assert parse_metadata(encode_test_image(gps_tags=tags))[:2] == (CAPTURE_TIME, expected)


def test_only_complete_rgb_icc_profile_is_kept():
    assert (
        parse_metadata(encode_test_image(mode="L", profile=imagecodecs.cms_profile("gray", gamma=2.2))).icc_profile
        is None
    )
    assert (
        parse_metadata(encode_test_image(mode="CMYK", profile=PROFILE[:16] + b"CMYK" + PROFILE[20:])).icc_profile
        is None
    )
    assert parse_metadata(encode_test_image(profile=PROFILE[:200])).icc_profile is None


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_corrupt_metadata_never_raises(format):
    rng, complete = random.Random(0), encode_test_image(format)
    for _ in range(150):
        data = bytearray(complete)
        for _ in range(4):
            data[rng.randrange(-400, 400)] = rng.randrange(256)
        assert isinstance(parse_metadata(data[: rng.choice([None, rng.randrange(900)])]), ImageMetadata)


def test_annotated_copies_keep_time_and_profile_and_nothing_else(square_weights):
    large = PROFILE + bytes(150_001)  # three segments of a JPEG, and of odd length
    Path("in").mkdir()
    for suffix, format in FORMATS.items():
        Path(f"in/{suffix}.{suffix}").write_bytes(encode_test_image(format, profile=large, orientation=6))
    copies = [path for path in run_annotation(square_weights).iterdir() if path.stem in FORMATS]
    assert len(copies) == len(FORMATS)
    for path in copies:
        assert parse_metadata(path.read_bytes())[:4] == (CAPTURE_TIME, None, 1, large)
        with Image.open(path) as image:
            image.load()
            exif = image.getexif()
            assert image.size == (96, 128) and image.info["icc_profile"] == large
            assert not {0x010F, 0x0112, 0x8825} & set(exif)
            assert exif.get_ifd(0x8769).items() >= TIME_TAGS.items()


def test_download_keeps_its_time(square_weights, start_http_server):
    Path("a.jpg").write_bytes(encode_test_image())
    assert (
        parse_metadata(
            (run_annotation(square_weights, start_http_server() + "/a.jpg") / "a.jpg").read_bytes()
        ).capture_time
        == CAPTURE_TIME
    )


def write_tagged_video(path, images):
    with av.open(str(write_video("plain.mp4", images, audio="aac"))) as source, av.open(path, "w") as target:
        target.metadata.update(creation_time="2024-02-29T12:00:00.000000Z", location="-33.8600-070.5000/")
        streams = [target.add_stream_from_template(stream) for stream in source.streams]
        for packet in source.demux():
            if packet.size:
                packet.stream = streams[packet.stream_index]
                target.mux(packet)
    return path


def test_video_keeps_creation_time_without_location(square_weights):
    with av.open(write_tagged_video("v.mp4", [ONE_SQUARE] * 3)) as source:
        assert "location" in source.metadata
    with av.open(str(run_annotation(square_weights, "v.mp4") / "v.mp4")) as copy:
        assert copy.metadata["creation_time"] == "2024-02-29T12:00:00.000000Z"
        assert "location" not in copy.metadata
