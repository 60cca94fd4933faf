"""Detection of the JPEG files for which GPU decoding matches host decoding."""

import simplejpeg

from ..device_sources import JpegSource
from .formats import parse_jpeg_header
from .pixels import read_exif_orientation

END_OF_IMAGE = b"\xff\xd9"
# In pixels. Smaller images decode faster on the host, and larger ones use too much GPU memory.
MIN_DEVICE_JPEG_SIDE, MAX_DEVICE_JPEG_SIDE = 64, 8192
DEVICE_LAYOUTS = {("YCbCr", "444"), ("YCbCr", "422"), ("YCbCr", "420"), ("Gray", "Gray")}


def inspect_jpeg(data: bytes) -> JpegSource | None:
    """Parse the header. Return None for another format, or a progressive, CMYK, truncated or out-of-range JPEG."""
    try:
        height, width, color_space, subsampling = simplejpeg.decode_jpeg_header(data)
    except (ValueError, KeyError):
        return None
    if not (
        (color_space, subsampling) in DEVICE_LAYOUTS
        and MIN_DEVICE_JPEG_SIDE <= height <= MAX_DEVICE_JPEG_SIDE
        and MIN_DEVICE_JPEG_SIDE <= width <= MAX_DEVICE_JPEG_SIDE
    ):
        return None
    blocks, is_baseline, scan_offset, _ = parse_jpeg_header(data)
    # Phones append data after the end marker, and a thumbnail before the scan has its own end marker.
    if not is_baseline or scan_offset is None or data.rfind(END_OF_IMAGE, scan_offset) < 0:
        return None
    orientation = read_exif_orientation(blocks.exif) if blocks.exif else 1
    orientation = int(orientation) if orientation in range(1, 9) else 1
    return JpegSource((width, height) if orientation > 4 else (height, width), data, orientation, scan_offset, blocks)


def is_intact_jpeg(data: bytes) -> bool:
    """Whether libjpeg reads the whole scan without a warning. Decoding at an eighth of the size halves the cost."""
    try:
        simplejpeg.decode_jpeg(data, "GRAY", min_height=1, min_width=1)
    except ValueError:
        return False
    return True
