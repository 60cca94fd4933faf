"""Image decoding to 8-bit BGR with the EXIF orientation applied. The format is detected from the content."""

import importlib
import io
import re
import struct
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, BinaryIO, NamedTuple

import cv2
import numpy as np
import simplejpeg

from ...concurrency.ordered_map import ReserveMemory, skip_reservation
from ...core.errors import InputError
from ..frame import DecodedImage
from .limits import (
    MAX_METADATA_BLOCK_BYTES,
    OUT_OF_MEMORY_PATTERN,
    RAW_SIGNATURES,
    DecodeGuard,
    decode_with_opencv,
    format_unread_pages_warning,
    reject_raw_format,
)
from .pixels import (
    DEFAULT_RENDER_OPTIONS,
    RenderOptions,
    apply_exif_orientation,
    bgra_to_bgr,
    composite_over_white,
    compute_robust_range,
    convert_to_bgr,
    pillow_to_bgr,
    read_exif_orientation,
    scale_to_uint8,
)

PNG_GRAY, PNG_GRAY_ALPHA, PNG_RGBA = 0, 4, 6
DISPLAY_CHUNKS = (b"acTL", b"eXIf", b"sBIT", b"tRNS")


def read_png_chunks(
    file: BinaryIO,
    stop_chunk: bytes = b"IDAT",
    chunk_types: tuple[bytes, ...] = DISPLAY_CHUNKS,
    max_bytes: int = 1 << 16,
) -> dict[bytes, bytes]:
    """Return the payloads of `chunk_types` before `stop_chunk`. Of `DISPLAY_CHUNKS`, only eXIf may follow IDAT."""
    chunks = {}
    file.seek(8)
    while len(header := file.read(8)) == 8 and header[4:] != stop_chunk and header[4:].isalpha():
        end = file.tell() + int.from_bytes(header[:4])
        if header[4:] in chunk_types:
            chunks[header[4:]] = file.read(min(end - file.tell(), max_bytes))
        file.seek(end + 4)
    return chunks


def count_png_frames(chunks: dict[bytes, bytes]) -> int:
    return int.from_bytes(chunks.get(b"acTL", b"\1")[:4])


def decode_png(data: bytes, guard: DecodeGuard) -> DecodedImage:
    """Decode with OpenCV, as YOLOv5 does. Pillow would truncate 16-bit color to 8 bits."""
    if data.rfind(b"IEND") < 0:
        raise InputError("the image is truncated")
    width, height, bit_depth, color_type = struct.unpack_from(">2I2B", data, 16)
    guard.reserve_image(width, height, 6 if bit_depth == 16 else 3)
    chunks = read_png_chunks(io.BytesIO(data))
    warning = format_unread_pages_warning(count_png_frames(chunks))
    if bit_depth < 16 and color_type not in (PNG_GRAY_ALPHA, PNG_RGBA) and b"tRNS" not in chunks:
        return decode_with_opencv(data, cv2.IMREAD_COLOR), warning

    values = np.atleast_3d(decode_with_opencv(data, cv2.IMREAD_UNCHANGED))  # this flag ignores EXIF orientation
    exif = read_png_chunks(io.BytesIO(data), b"IEND").get(b"eXIf")
    orientation = read_exif_orientation(exif) if exif else None
    if values.shape[2] == 4 and values.dtype == np.uint8:
        return apply_exif_orientation(bgra_to_bgr(values), orientation), warning
    alpha = scale_to_uint8(values[..., 3], 0, 1 << 16) if values.shape[2] == 4 else None
    if color_type == PNG_GRAY and b"tRNS" in chunks:  # OpenCV applies tRNS only to color images
        transparent_value = int.from_bytes(chunks[b"tRNS"]) * (np.iinfo(values.dtype).max // (2**bit_depth - 1))
        alpha = scale_to_uint8(values[..., 0] != transparent_value, 0, 1)
    colors = values[..., : 1 if color_type in (PNG_GRAY, PNG_GRAY_ALPHA) else 3]
    white_level = None
    significant_bits = max(chunks.get(b"sBIT", b"")[:3], default=16)
    if bit_depth == 16 and 8 <= significant_bits < 16:
        # The standard requires scaling such values to 16 bits, but some cameras store them unscaled.
        white_level = 2**significant_bits if compute_robust_range(colors)[1] < 2**significant_bits else 1 << 16
    pixels = convert_to_bgr(colors, guard.render_options, white_level, alpha=alpha)
    return apply_exif_orientation(
        pixels if alpha is None else composite_over_white(pixels, alpha), orientation
    ), warning


JPEG_EXIF_PREFIX, JPEG_ICC_PREFIX = b"Exif\0\0", b"ICC_PROFILE\0"  # segment signatures
APP0, APP1, APP2, BASELINE_FRAME, START_OF_SCAN, JPEG_FILL_BYTE = 0xE0, 0xE1, 0xE2, 0xC0, 0xDA, 0xFF
JPEG_HEADER_READ_BYTES = 1 << 17  # holds the largest EXIF segment


class MetadataBlocks(NamedTuple):
    exif: bytes = b""
    icc_profile: bytes = b""


class JpegHeader(NamedTuple):
    blocks: MetadataBlocks
    is_baseline: bool
    scan_offset: int | None  # of the first scan's payload, if the segments lead to one
    is_truncated: bool  # the data ends before a scan or an invalid marker


def parse_jpeg_header(data: bytes) -> JpegHeader:
    """Parse the segments of a JPEG file, or of a prefix of one, up to the first scan."""
    exif, profile_parts, is_baseline, scan_offset = b"", [], False, None
    position, last_position = 2, len(data) - 4
    while position <= last_position and data[position] == 0xFF:
        marker, length = data[position + 1], data[position + 2] << 8 | data[position + 3]
        if marker == START_OF_SCAN:
            scan_offset = position + 4
            break
        if marker == BASELINE_FRAME:
            is_baseline = True
        elif marker in (APP1, APP2):
            segment = data[position + 4 : position + 2 + length]
            if segment.startswith(JPEG_EXIF_PREFIX):
                exif = exif or segment
            elif segment.startswith(JPEG_ICC_PREFIX):
                profile_parts.append(segment.removeprefix(JPEG_ICC_PREFIX))  # sequence number, count, data
        position += 1 if marker == JPEG_FILL_BYTE else 2 + (length if length > 2 else 2)
    profile = b"".join(part[2:] for part in sorted(profile_parts)) if profile_parts else b""
    return JpegHeader(MetadataBlocks(exif, profile), is_baseline, scan_offset, position > last_position)


def read_jpeg_blocks(file: BinaryIO) -> MetadataBlocks:
    """Read the header in chunks that double in size."""
    file.seek(0)
    data = file.read(JPEG_HEADER_READ_BYTES)
    while (header := parse_jpeg_header(data)).is_truncated and (chunk := file.read(len(data))):
        data += chunk
    return header.blocks


def read_png_blocks(file: BinaryIO) -> MetadataBlocks:
    chunks = read_png_chunks(file, b"IEND", (b"eXIf", b"iCCP"), MAX_METADATA_BLOCK_BYTES)
    profile = b""
    with suppress(zlib.error):
        compressed = chunks.get(b"iCCP", b"").partition(b"\0")[2][1:]  # skip the name and the compression method
        profile = zlib.decompressobj().decompress(compressed, MAX_METADATA_BLOCK_BYTES)
    return MetadataBlocks(chunks.get(b"eXIf", b""), profile)


def read_webp_blocks(file: BinaryIO) -> MetadataBlocks:
    chunks = {}
    position = file.seek(12)
    while len(header := file.read(8)) == 8 and (length := int.from_bytes(header[4:], "little")):
        if header[:4] in (b"EXIF", b"ICCP"):
            chunks[header[:4]] = file.read(min(length, MAX_METADATA_BLOCK_BYTES))
        position = file.seek(position + 8 + length + length % 2)
    return MetadataBlocks(chunks.get(b"EXIF", b""), chunks.get(b"ICCP", b""))


JPEG_DATA_LOSS_PATTERN = re.compile(r"(?i)premature end|bad (huffman|arithmetic) code|instead of RST")
JPEG_SIGNATURE = rb"\xff\xd8\xff"
PNG_SIGNATURE = rb"\x89PNG"
JPEG_XL_CONTAINER_SIGNATURE = rb"\0\0\0\x0cJXL \r\n"
TIFF_SIGNATURE = rb"II[*+]\0(?![\0-\xff]{4}CR\x02)|MM\0[*+]"  # but not Canon's CR2
AVIF_SIGNATURE = rb"....ftyp(avi[fs]|m[is]f1(....){1,8}avi[fs])"
PILLOW_PLUGINS = {
    JPEG_SIGNATURE: "Jpeg",
    PNG_SIGNATURE: "Png",
    rb"BM": "Bmp",
    rb"RIFF....WEBP": "WebP",
    rb"GIF8": "Gif",
    rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51": "Jpeg2K",
    AVIF_SIGNATURE: "Avif",
}

ImageDecoder = Callable[[bytes, DecodeGuard], DecodedImage]


def decode_image(
    data: bytes, reserve: ReserveMemory = skip_reservation, render_options: RenderOptions = DEFAULT_RENDER_OPTIONS
) -> DecodedImage:
    """Decode the bytes of an image file.

    Args:
        data: The file's contents, in any supported format.
        reserve: Called with a byte count before the pixels are allocated.
        render_options: The mapping of multiband and high-bit-depth values to 8-bit color.

    Returns:
        (height, width, 3) uint8 BGR, and a warning if only part of the file was decoded.

    Raises:
        InputError: The format is unsupported, the data is corrupt, or the image exceeds a size or memory limit.
    """
    decoder = find_decoder(data[:64])
    if decoder is None:
        raise InputError("not an image in a supported format" if data else "the file is empty")
    with DecodeGuard(lambda size: reserve(size + len(data)), render_options) as guard:
        return decoder(data, guard)


def find_decoder(header: bytes) -> ImageDecoder | None:
    return next((decoder for signature, decoder, _ in IMAGE_FORMATS if re.match(signature, header, re.DOTALL)), None)


def open_with_pillow(file: BinaryIO, guard: DecodeGuard) -> Any:
    """Instantiate the plugin directly, which avoids `Image.open`'s global and much lower pixel limit."""
    header = file.read(64)
    file.seek(0)
    name = next(name for signature, name in PILLOW_PLUGINS.items() if re.match(signature, header, re.DOTALL))
    if name in ("Avif", "WebP"):  # the plugin would cache a failed import, such as one caused by low memory
        importlib.import_module(f"PIL._{name.lower()}")
    plugin = getattr(importlib.import_module(f"PIL.{name}ImagePlugin"), f"{name}ImageFile")
    if name == "WebP":  # opening it allocates the canvas
        guard.reserve_image(*_read_webp_size(header))
        return plugin(file)
    image = plugin(file)
    guard.reserve_image(*image.size)
    return image


def _read_webp_size(header: bytes) -> tuple[int, int]:
    def read_bits(position: int, shift: int, bits: int) -> int:
        return (int.from_bytes(header[position : position + 4], "little") >> shift) % (1 << bits)

    if header[12:16] == b"VP8X":
        return read_bits(24, 0, 24) + 1, read_bits(27, 0, 24) + 1
    if header[12:16] == b"VP8L":
        return read_bits(21, 0, 14) + 1, read_bits(21, 14, 14) + 1
    return read_bits(26, 0, 14), read_bits(28, 0, 14)


def _decode_with_pillow(data: bytes, guard: DecodeGuard) -> DecodedImage:
    image = open_with_pillow(io.BytesIO(data), guard)
    if image.format == "BMP" and image.mode == "RGBA" and not image.getbbox():
        image = image.convert("RGB")  # as browsers do: many encoders declare alpha and leave it zero
    return pillow_to_bgr(image, guard.render_options), format_unread_pages_warning(getattr(image, "n_frames", 1))


def _decode_jpeg(data: bytes, guard: DecodeGuard) -> DecodedImage:
    """Decode with libjpeg-turbo: the same pixels as OpenCV, but faster and with catchable warnings."""
    try:
        height, width, color_space, _ = simplejpeg.decode_jpeg_header(data, strict=False)
    except (ValueError, KeyError):  # unusual subsampling, or corrupt data
        return _decode_with_pillow(data, guard)
    if color_space in ("CMYK", "YCCK"):
        return _decode_with_pillow(data, guard)
    guard.reserve_image(width, height)
    exif = parse_jpeg_header(data).blocks.exif
    pixels, warning = decompress_jpeg(data)
    return apply_exif_orientation(pixels, read_exif_orientation(exif) if exif else None), warning


def decompress_jpeg(data: bytes) -> DecodedImage:
    """Decode a gray or YCbCr JPEG whose size is validated, ignoring its orientation. Raises ValueError on failure."""
    try:
        return simplejpeg.decode_jpeg(data, "BGR"), None
    except ValueError as error:
        if OUT_OF_MEMORY_PATTERN.search(str(error)):
            raise
        pixels = simplejpeg.decode_jpeg(data, "BGR", strict=False)
        is_partial = JPEG_DATA_LOSS_PATTERN.search(str(error))
        return pixels, f"the image is corrupt, and was only partly decoded ({error})" if is_partial else None


def _decode_tiff(data: bytes, guard: DecodeGuard) -> DecodedImage:
    from .tiff import decode_tiff

    return decode_tiff(data, guard)


def _decode_jpeg_xl(data: bytes, guard: DecodeGuard) -> DecodedImage:
    from .jpeg_xl import decode_jpeg_xl

    return decode_jpeg_xl(data, guard)


def _decode_netpbm(data: bytes, guard: DecodeGuard) -> DecodedImage:
    magic, width, height, *other_fields = re.sub(rb"#[^\n]*", b"", data[:4096]).split()
    guard.reserve_image(int(width), int(height))
    values = decode_with_opencv(data, cv2.IMREAD_UNCHANGED)
    max_value = int(other_fields[0]) if values.dtype == np.uint16 else None
    return convert_to_bgr(values, guard.render_options, None if max_value == 65535 else max_value), None


def _decode_heif(data: bytes, guard: DecodeGuard) -> DecodedImage:
    import pillow_heif

    image = pillow_heif.open_heif(io.BytesIO(data), bgr_mode=True)  # libheif applies the orientation
    guard.reserve_image(*image.size)
    values = np.array(image)
    if values.shape[2:] == (4,):
        return bgra_to_bgr(values, image.premultiplied_alpha), None
    return convert_to_bgr(values, guard.render_options), None


class ImageFormat(NamedTuple):
    signature: bytes  # a pattern that matches the start of the file
    decoder: ImageDecoder
    suffixes: str = ""  # separated by spaces; a directory scan lists only files with a known suffix


IMAGE_FORMATS = [  # the first match is used
    ImageFormat(JPEG_SIGNATURE, _decode_jpeg, "jfif jif jpe jpeg jpg mpo"),
    ImageFormat(PNG_SIGNATURE, decode_png, "png"),
    ImageFormat(TIFF_SIGNATURE, _decode_tiff, "dng tif tiff"),
    ImageFormat(rb"P[1-6Ff]\s", _decode_netpbm, "pbm pfm pgm pnm ppm"),
    ImageFormat(b"|".join(PILLOW_PLUGINS), _decode_with_pillow, "avif bmp dib jp2 webp"),
    ImageFormat(rb"....ftyp(hei[cxms]|hev[cx]|m[is]f1)", _decode_heif, "heic heif hif"),
    ImageFormat(JPEG_XL_CONTAINER_SIGNATURE + rb"|\xff\x0a", _decode_jpeg_xl, "jxl"),
    *(ImageFormat(signature, partial(reject_raw_format, name)) for signature, name in RAW_SIGNATURES.items()),
]
