"""Decoding JPEG XL with imagecodecs."""

from typing import Any, BinaryIO

import imagecodecs
import numpy as np

from ..frame import DecodedImage
from .limits import MAX_METADATA_BLOCK_BYTES, DecodeGuard
from .pixels import array_to_bgr


def decode_jpeg_xl(data: bytes, guard: DecodeGuard) -> DecodedImage:
    """Decode the first frame to (height, width, 3) uint8 BGR. libjxl applies the orientation."""
    info: Any = imagecodecs.jpegxl_info(data)
    height, width, *channels = info["shape"][1:] if info["frames"] > 1 else info["shape"]
    guard.reserve_image(width, height, max(channels, default=1) * info["dtype"].itemsize)
    # A lossy image may otherwise be decoded to linear light.
    color_encoding: dict[str, Any] = {"transfer": imagecodecs.JPEGXL.TRANSFER_FUNCTION.SRGB} if info["xyb"] else {}
    values = np.atleast_3d(imagecodecs.jpegxl_decode(data, index=0, **color_encoding))
    order = [0] if info["colorspace"] == imagecodecs.JPEGXL.COLOR_SPACE.GRAY else [2, 1, 0]
    if imagecodecs.JPEGXL.CHANNEL.ALPHA in info["extrachannels"]:
        order.append(len(order) + info["extrachannels"].index(imagecodecs.JPEGXL.CHANNEL.ALPHA))
    warning = f"only the first of its {info['frames']} frames was used" if info["frames"] > 1 else None
    return array_to_bgr(values[..., order], guard.render_options._replace(bands=None)), warning


def read_jpeg_xl_exif(file: BinaryIO) -> bytes:
    """Return the EXIF block of a JPEG XL container, or b"". Its box may be compressed with Brotli."""
    offset = file.seek(0)
    while len(header := file.read(8)) == 8:
        size, box_type = int.from_bytes(header[:4]), header[4:]
        size = int.from_bytes(file.read(8)) if size == 1 else size  # 0 means that the box extends to the end
        if box_type == b"Exif" or (box_type == b"brob" and file.read(4) == b"Exif"):
            payload = file.read(
                min(max(offset + size - file.tell(), 0), MAX_METADATA_BLOCK_BYTES) if size else MAX_METADATA_BLOCK_BYTES
            )
            if box_type == b"brob":
                payload = bytes(imagecodecs.brotli_decode(payload, out=MAX_METADATA_BLOCK_BYTES))
            return payload[4 + int.from_bytes(payload[:4]) :]
        if size < 8:
            break
        offset = file.seek(offset + size)
    return b""
