"""Embedding a capture time and an ICC profile in an encoded image, without re-encoding."""

import struct
import zlib
from datetime import datetime

from ..core.types import Size
from ..sources.frame import ImageMetadata
from ..sources.images.formats import APP0, APP1, APP2, JPEG_EXIF_PREFIX, JPEG_ICC_PREFIX
from ..sources.images.metadata import EXIF_IFD, ICC_PROFILE_TAG, ORIGINAL_TIME_TAGS

JPEG_ICC_SEGMENT_BYTES = 65_519  # the bytes of a profile that fit in one segment
PNG_HEADER_BYTES = 33  # the signature and IHDR
WEBP_ICC_FLAG, WEBP_EXIF_FLAG = 0x20, 0x08  # flags of VP8X
TIFF_ASCII, TIFF_LONG, TIFF_UNDEFINED = 2, 4, 7  # TIFF's types
EXIF_VERSION_TAG = 0x9000

ByteChunks = list[bytes | memoryview]


def embed_metadata(data: memoryview, suffix: str, size: Size, metadata: ImageMetadata) -> memoryview:
    """Return `data` with the capture time and ICC profile of `metadata`. Other formats are returned unchanged.

    No other field is copied, so no GPS position, thumbnail or stale orientation reaches the output.

    Args:
        data: An image without metadata, as from `encode_image`.
        suffix: Its format. JPEG, PNG, WebP and little-endian TIFF are supported.
        size: Its (height, width).
    """
    capture_time, profile = metadata.capture_time, metadata.icc_profile or b""
    if not (capture_time or profile):
        return data
    if suffix == ".jpg":
        parts = _embed_in_jpeg(data, _build_exif(capture_time), profile)
    elif suffix == ".png":
        parts = _embed_in_png(data, _build_exif(capture_time), profile)
    elif suffix == ".webp":
        parts = _embed_in_webp(data, _build_exif(capture_time), profile, size)
    elif suffix in (".tif", ".tiff") and bytes(data[:4]) == b"II*\0":
        parts = _embed_in_tiff(data, capture_time, profile)
    else:
        return data
    return memoryview(b"".join(parts))


def _embed_in_jpeg(data: memoryview, exif: bytes, icc_profile: bytes) -> ByteChunks:
    segments = [(APP1, JPEG_EXIF_PREFIX + exif)] if exif else []
    starts = range(0, len(icc_profile), JPEG_ICC_SEGMENT_BYTES)
    for number, start in enumerate(starts if len(starts) < 256 else (), 1):
        segments.append(
            (APP2, JPEG_ICC_PREFIX + bytes([number, len(starts)]) + icc_profile[start : start + JPEG_ICC_SEGMENT_BYTES])
        )
    jfif_end = 4 + int.from_bytes(data[4:6]) if data[3] == APP0 else 2
    added = (struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body for marker, body in segments)
    return [data[:jfif_end], *added, data[jfif_end:]]


def _embed_in_png(data: memoryview, exif: bytes, icc_profile: bytes) -> ByteChunks:
    chunks = filter(None, [icc_profile and b"iCCP" + b"ICC\0\0" + zlib.compress(icc_profile), exif and b"eXIf" + exif])
    added = ((len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4) for chunk in chunks)
    return [data[:PNG_HEADER_BYTES], *added, data[PNG_HEADER_BYTES:]]


def _embed_in_webp(data: memoryview, exif: bytes, icc_profile: bytes, size: Size) -> ByteChunks:
    def pack_chunk(name: bytes, body: bytes) -> bytes:
        return body and name + struct.pack("<I", len(body)) + body + bytes(len(body) % 2)

    flags = WEBP_ICC_FLAG * bool(icc_profile) + WEBP_EXIF_FLAG * bool(exif)
    header = struct.pack("<I", flags) + b"".join((side - 1).to_bytes(3, "little") for side in size[::-1])
    parts: ByteChunks = [
        b"WEBP",
        pack_chunk(b"VP8X", header),
        pack_chunk(b"ICCP", icc_profile),
        data[12:],
        pack_chunk(b"EXIF", exif),
    ]
    return [b"RIFF", struct.pack("<I", sum(map(len, parts))), *parts]


def _embed_in_tiff(data: memoryview, capture_time: datetime | None, icc_profile: bytes) -> ByteChunks:
    """Append an extended copy of the IFD, and point the header to it."""
    (start,) = struct.unpack_from("<I", data, 4)
    (count,) = struct.unpack_from("<H", data, start)
    entries, added = bytes(data[start + 2 : start + 2 + 12 * count]), bytes(len(data) % 2)
    if capture_time:
        entries += struct.pack("<HHII", EXIF_IFD, TIFF_LONG, 1, len(data) + len(added))
        added += _build_time_ifd(capture_time, len(data) + len(added))
    if icc_profile:
        entries += struct.pack("<HHII", ICC_PROFILE_TAG, TIFF_UNDEFINED, len(icc_profile), len(data) + len(added))
        added += icc_profile + bytes(len(icc_profile) % 2)
    return [data[:4], struct.pack("<I", len(data) + len(added)), data[8:], added, _pack_ifd(entries)]


def _build_exif(capture_time: datetime | None) -> bytes:
    """Return a TIFF structure whose only tag points to an EXIF IFD with `capture_time`."""
    if capture_time is None:
        return b""
    exif_ifd_offset = 26
    first = _pack_ifd(struct.pack("<HHII", EXIF_IFD, TIFF_LONG, 1, exif_ifd_offset))
    return b"II*\0" + struct.pack("<I", 8) + first + _build_time_ifd(capture_time, exif_ifd_offset)


def _pack_ifd(entries: bytes) -> bytes:
    """Return an IFD of 12-byte `entries`, which TIFF requires in ascending order of tag."""
    sorted_entries = (struct.pack("<H10s", *entry) for entry in sorted(struct.iter_unpack("<H10s", entries)))
    return struct.pack("<H", len(entries) // 12) + b"".join(sorted_entries) + bytes(4)


def _build_time_ifd(capture_time: datetime, offset: int) -> bytes:
    """Return the EXIF IFD for `capture_time`, to be stored at byte `offset` of its TIFF."""
    from PIL.TiffImagePlugin import ImageFileDirectory_v2

    timestamp = capture_time.isoformat(" ", "seconds")
    texts = timestamp[:19].replace("-", ":"), f"{capture_time.microsecond:06}".rstrip("0"), timestamp[19:]
    tags = ImageFileDirectory_v2(prefix=b"II")
    tags.tagtype.update(dict.fromkeys(ORIGINAL_TIME_TAGS, TIFF_ASCII) | {EXIF_VERSION_TAG: TIFF_UNDEFINED})
    tags.update(
        {tag: text for tag, text in zip(ORIGINAL_TIME_TAGS, texts, strict=True) if text} | {EXIF_VERSION_TAG: b"0232"}
    )
    return tags.tobytes(offset)
