"""Image metadata: capture time, GPS position, orientation and ICC profile. An invalid field is treated as absent."""

import os
import re
import struct
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from typing import Any, BinaryIO

from ..frame import Frame, ImageMetadata, TiffTag
from . import formats
from .formats import MetadataBlocks, read_jpeg_blocks, read_png_blocks, read_webp_blocks
from .limits import DecodeGuard
from .pixels import ORIENTATION_TAG

# Some Reconyx trail cameras record the capture time only in the EXIF maker note. By the note's signature: the time's
# offset, its struct format, and whether the month precedes the day. Each time starts with the second, minute and hour,
# and ends with the year. The layouts follow ExifTool's Reconyx tags.
TIME_LAYOUTS = {
    b"\x01\xf1": (0x16, "6H", True),  # HyperFire
    b"RECONYXUF\0": (0x3B, "5BH", False),  # UltraFire
    b"RECONYXH2\0": (0x3E, "6H", False),  # HyperFire 2
}


def parse_maker_note_time(maker_note: object) -> datetime | None:
    """Return the capture time in a Reconyx maker note, or None for another vendor or an invalid time."""
    for signature, (offset, layout, is_month_first) in TIME_LAYOUTS.items():
        if isinstance(maker_note, bytes) and maker_note.startswith(signature):
            for byte_order in "<>":  # some firmware writes this one field big-endian
                with suppress(struct.error, ValueError):
                    second, minute, hour, *date, year = struct.unpack_from(byte_order + layout, maker_note, offset)
                    month, day = date if is_month_first else date[::-1]
                    return datetime(year, month, day, hour, minute, second)
    return None


EXIF_IFD, GPS_IFD, ICC_PROFILE_TAG, DNG_TAG = 0x8769, 0x8825, 0x8773, 0xC612
MAKER_NOTE_TAG = 0x927C
# The tags of a time, its fraction of a second and its offset from UTC
ORIGINAL_TIME_TAGS, DIGITIZED_TIME_TAGS, MODIFIED_TIME_TAGS = (
    (0x9003, 0x9291, 0x9011),
    (0x9004, 0x9292, 0x9012),
    (0x0132, 0x9290, 0x9010),
)
LATITUDE_TAG, LONGITUDE_TAG = 2, 4  # each follows its hemisphere reference tag

ExifTags = Mapping[int, Any]


def get_frame_metadata(frame: Frame) -> ImageMetadata:
    """Read and cache the frame's metadata without decoding it. A video frame has only the video's creation time."""
    if frame.metadata is None and frame.metadata_blocks:
        frame.metadata = _parse_metadata(*frame.metadata_blocks)
    if frame.metadata is None:
        images = frame.input.sequence_images  # with `--fps`, each frame is an image file
        item = images[frame.index] if images and frame.index is not None else frame.input
        frame.metadata = ImageMetadata(
            _parse_exif_time(frame.stream_info.creation_time or "") if frame.stream_info else None
        )
        if item.media_type == "image" and os.path.isfile(item.label):
            with suppress(OSError), open(item.label, "rb") as file:
                frame.metadata = read_metadata(file)
    return frame.metadata


def read_metadata(file: BinaryIO) -> ImageMetadata:
    """Read the metadata of a JPEG, PNG, WebP, TIFF, HEIC, AVIF or JPEG XL file."""
    if re.match(formats.TIFF_SIGNATURE, file.read(4)):
        from .geotiff import read_geotiff_tags

        geotiff_tags = None
        with suppress(Exception):
            geotiff_tags = read_geotiff_tags(file)
        return _parse_metadata(b"", b"", file, geotiff_tags)
    blocks = MetadataBlocks()
    with suppress(Exception):  # the libraries raise many types on a corrupt file
        blocks = _read_metadata_blocks(file)
    return _parse_metadata(*blocks)


def _parse_metadata(
    exif_block: bytes,
    profile: bytes,
    tiff_file: BinaryIO | None = None,
    geotiff_tags: tuple[TiffTag, ...] | None = None,
) -> ImageMetadata:
    """Parse `exif_block` and `profile`, or the tags of `tiff_file` in their place."""
    tags: dict[int, Any] = {}
    gps: ExifTags = {}
    if exif_block or tiff_file:
        with suppress(Exception):  # Pillow raises many types on corrupt tags; fields read so far are kept
            from PIL import Image

            exif = Image.Exif()
            if tiff_file:
                tiff_file.seek(0)
                exif.load_from_fp(tiff_file)
            else:
                exif.load(exif_block)
            tags = {
                tag: exif[tag] for tag in (ORIENTATION_TAG, *ORIGINAL_TIME_TAGS, *MODIFIED_TIME_TAGS) if tag in exif
            }
            if tiff_file and DNG_TAG not in exif:  # a DNG's profile does not describe the developed image
                profile = exif.get(ICC_PROFILE_TAG, b"")
            with suppress(Exception):
                tags |= exif.get_ifd(EXIF_IFD)
            gps = exif.get_ifd(GPS_IFD)
    if not (tags or gps):
        return ImageMetadata(icc_profile=_filter_rgb_profile(profile), geotiff_tags=geotiff_tags)
    original, digitized, modified = (
        _parse_exif_time(*(_decode_tag_text(tags.get(tag)) for tag in time_tags))
        for time_tags in (ORIGINAL_TIME_TAGS, DIGITIZED_TIME_TAGS, MODIFIED_TIME_TAGS)
    )
    capture_time = original or digitized or parse_maker_note_time(tags.get(MAKER_NOTE_TAG)) or modified
    orientation = next((value for value in range(1, 9) if value == tags.get(ORIENTATION_TAG)), 1)
    return ImageMetadata(
        capture_time, _parse_gps_position(gps), orientation, _filter_rgb_profile(profile), geotiff_tags
    )


def _read_metadata_blocks(file: BinaryIO) -> MetadataBlocks:
    file.seek(0)
    header = file.read(64)
    file.seek(0)
    if re.match(formats.JPEG_SIGNATURE, header):
        return read_jpeg_blocks(file)
    if re.match(formats.PNG_SIGNATURE, header):
        return read_png_blocks(file)
    if header[8:12] == b"WEBP":
        return read_webp_blocks(file)
    if re.match(formats.JPEG_XL_CONTAINER_SIGNATURE, header):
        from .jpeg_xl import read_jpeg_xl_exif

        return MetadataBlocks(read_jpeg_xl_exif(file))
    if header[4:8] != b"ftyp":
        return MetadataBlocks()
    if re.match(formats.AVIF_SIGNATURE, header, re.DOTALL):
        info = formats.open_with_pillow(file, DecodeGuard()).info
    else:
        import pillow_heif

        info = pillow_heif.open_heif(file).info
    return MetadataBlocks(info.get("exif") or b"", info.get("icc_profile") or b"")


def _filter_rgb_profile(profile: Any) -> bytes | None:
    """Gray and CMYK are decoded to RGB, which their profiles do not describe."""
    is_rgb = isinstance(profile, bytes) and profile[16:20] == b"RGB " and profile[36:40] == b"acsp"
    return profile if is_rgb and int.from_bytes(profile[:4]) <= len(profile) else None


def _parse_exif_time(time: str, fraction: str = "", offset: str = "") -> datetime | None:
    # The standard has colons throughout, and some writers use dashes, slashes or ISO 8601.
    match = re.match(r"(\d{4})\D(\d\d)\D(\d\d)\D(\d\d:\d\d(?::\d\d)?)(?:\.(\d+))?(Z|[+-]\d\d:?\d\d)?", time)
    if not match:
        return None
    year, month, day, time_of_day, inline_fraction, inline_offset = match.groups("")
    fraction = inline_fraction or (fraction if re.fullmatch("[0-9]+", fraction) else "0")
    for zone in (inline_offset or offset, ""):
        with suppress(ValueError):  # a camera whose clock was never set writes zeros
            capture_time = datetime.fromisoformat(
                f"{year}-{month}-{day}T{time_of_day}{zone if zone[:1] in 'Z+-' else ''}"
            )
            return capture_time.replace(microsecond=int(fraction[:6].ljust(6, "0")))
    return None


def _parse_gps_position(gps: ExifTags) -> tuple[float, float] | None:
    try:
        latitude, longitude = _parse_gps_degrees(gps, LATITUDE_TAG), _parse_gps_degrees(gps, LONGITUDE_TAG)
    except (KeyError, TypeError, ValueError, ZeroDivisionError):
        return None
    is_valid = abs(latitude) <= 90 and abs(longitude) <= 180  # False for NaN
    return (latitude, longitude) if is_valid and (latitude or longitude) else None  # (0, 0) means no GPS fix


def _parse_gps_degrees(gps: ExifTags, tag: int) -> float:
    parts = gps[tag] if isinstance(gps[tag], tuple) else (gps[tag],)  # degrees, minutes and seconds
    # Some encoders write unused components as 0/0.
    degrees = sum(float(part) / 60**index for index, part in enumerate(parts) if getattr(part, "numerator", part))
    return -abs(degrees) if _decode_tag_text(gps.get(tag - 1)).upper().startswith(("S", "W")) else degrees


def _decode_tag_text(value: Any) -> str:
    return (value.decode("latin-1") if isinstance(value, bytes) else str(value or "")).strip("\0 ")
