"""Size limits and error handling shared by all image decoders."""

import re
from typing import Any, NoReturn, Self

import cv2
import numpy as np

from ...concurrency.ordered_map import ReserveMemory, skip_reservation
from ...core.errors import InputError, describe_error
from ...core.types import Array
from .pixels import DEFAULT_RENDER_OPTIONS, RenderOptions

MAX_METADATA_BLOCK_BYTES = 8 << 20  # printer ICC profiles, the largest in use, have a few megabytes


# Proprietary camera raw formats are recognized, so that they are not reported as corrupt.

RAW_SIGNATURES = {
    rb"II\*\0....CR\x02": "Canon CR2",
    rb"....ftypcrx ": "Canon CR3",
    rb"II....HEAPCCDR": "Canon CRW",
    rb"IIU\0": "Panasonic RW2",
    rb"IIR[OS]|MMOR": "Olympus ORF",
    rb"FUJIFILMCCD-RAW": "Fujifilm RAF",
    rb"FOVb": "Sigma X3F",
    rb"\0MRM": "Minolta MRW",
}
# The other raw formats are valid TIFF files. Their names, by the first word of the Make tag:
TIFF_RAW_NAMES = {"NIKON": "Nikon NEF", "SONY": "Sony ARW", "PENTAX": "Pentax PEF", "SAMSUNG": "Samsung SRW"}
RAW_COMPRESSIONS = (32767, 32769, 32770, 32772, 34713, 65535)


def reject_raw_format(format_name: str, *decoder_arguments: object) -> NoReturn:
    raise InputError(f"unsupported camera raw format ({format_name}): convert the file to DNG, TIFF or JPEG")


MAX_IMAGE_PIXELS = 1_000_000_000  # just under OpenCV's own limit of 2**30
MAX_IMAGE_SIDE = 1 << 20  # OpenCV's own limit
MAX_DECODED_BYTES = 16 << 30  # MAX_IMAGE_PIXELS in four float32 bands
# OpenJPEG, which needs the most memory, holds 4 bytes per sample in addition to Pillow's copies.
DECODER_MEMORY_FACTOR = 8
DECODER_OVERHEAD_BYTES = 64 << 20  # to load a decoder and start its threads
OUT_OF_MEMORY_PATTERN = re.compile(
    r"(?i)(insufficient|out of|not enough) memory|bad_alloc|(cannot|failed to) (allocate|map segment)"
)


class ImageTooLargeError(InputError):
    """An image exceeds a limit on its dimensions or decoded size."""


class DecodeGuard:
    """Limits the memory used to decode one image. As a context manager, it converts any exception to InputError."""

    def __init__(
        self, reserve: ReserveMemory = skip_reservation, render_options: RenderOptions = DEFAULT_RENDER_OPTIONS
    ) -> None:
        self.render_options = render_options
        self._reserve, self._size_bytes = reserve, 0

    def reserve_image(self, width: int, height: int, bytes_per_pixel: int = 3) -> None:
        """Validate the size and reserve memory before allocating pixels. Blocks while the memory budget is used up."""
        validate_image_size(width, height, bytes_per_pixel)
        self._size_bytes = width * height * max(bytes_per_pixel, 3)
        self._reserve(self._size_bytes)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, InputError) or not isinstance(error, Exception):
            return
        if self._is_out_of_memory(error):
            raise InputError("not enough memory to decode the image") from error
        reason = " ".join(describe_error(error).split())
        if isinstance(error, ImportError):
            raise InputError(f"the image's decoder cannot be loaded ({reason})") from error
        if isinstance(error, OSError) and error.filename:
            raise InputError(reason) from error
        raise InputError(f"the image is corrupt ({reason})") from error  # decoders raise many exception types

    def _is_out_of_memory(self, error: Exception) -> bool:
        """Several decoders report a failed allocation as corrupt data, so also test whether their memory fits."""
        if isinstance(error, MemoryError) or OUT_OF_MEMORY_PATTERN.search(str(error)):
            return True
        try:
            np.empty(DECODER_MEMORY_FACTOR * self._size_bytes + DECODER_OVERHEAD_BYTES, np.uint8)
        except MemoryError:
            return True
        return False


def validate_image_size(width: int, height: int, bytes_per_pixel: int) -> None:
    if width * height > MAX_IMAGE_PIXELS or max(width, height) > MAX_IMAGE_SIDE:
        raise ImageTooLargeError(
            f"{width}x{height} exceeds the limit of {MAX_IMAGE_PIXELS:,} pixels, or {MAX_IMAGE_SIDE:,} per side"
        )
    if width * height * bytes_per_pixel > MAX_DECODED_BYTES:
        raise ImageTooLargeError(
            f"{width}x{height} at {bytes_per_pixel:,} bytes per pixel exceeds the limit of {MAX_DECODED_BYTES >> 30} GB"
        )


def format_unread_pages_warning(page_count: int) -> str | None:
    """Return the warning for a file of `page_count` pages that is read as one image, or None for a single page."""
    if page_count < 2:
        return None
    return f"only the first of its {page_count} pages was used: pass the file alone to --source or stream() to read all"


def decode_with_opencv(data: Any, flags: int = cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH) -> Array:
    pixels = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
    if pixels is None:
        raise ValueError("OpenCV cannot decode the data")
    return pixels
