"""Host decoding of a chunk of JPEG files, one stage at a time.

Decoding an image evicts the interpreter's code and data from the CPU cache. Python code that runs between two decodes
therefore holds the GIL several times as long as the same code in a loop of its own.
"""

from collections.abc import Sequence
from functools import partial

import cv2

from ..concurrency.cpu_limits import CpuLimiter
from ..concurrency.ordered_map import ReserveMemory
from .device_sources import DeferrableImageLoader, JpegSource
from .frame import DecodedImage, Frame
from .images.formats import decompress_jpeg
from .images.pixels import apply_exif_orientation


def preload_jpegs(frames: Sequence[Frame], reserve: ReserveMemory, cpu_limiter: CpuLimiter) -> None:
    """Decode the baseline JPEG files among `frames`, and replace their `load` with one that returns the pixels.

    Any other frame keeps its `load`, which also reports the error of a file that fails here.
    """
    with cpu_limiter:
        sources = {
            frame: source
            for frame in frames
            if isinstance(frame.load, DeferrableImageLoader)
            and frame.load.source_format == "jpeg"
            and isinstance(source := frame.load.get_device_source(), JpegSource)
        }
    reserve(sum(3 * source.size[0] * source.size[1] + len(source.data) for source in sources.values()))
    with cpu_limiter:
        images = list(map(_try_decode, sources.values()))
    for (frame, source), image in zip(sources.items(), images, strict=True):
        if image is not None:
            frame.load, frame.metadata_blocks = partial(_get_preloaded, image), source.metadata_blocks


def _try_decode(source: JpegSource) -> DecodedImage | None:
    try:
        pixels, warning = decompress_jpeg(source.data)
        return apply_exif_orientation(pixels, source.orientation), warning
    except (ValueError, MemoryError, cv2.error):
        return None


def _get_preloaded(image: DecodedImage, reserve: ReserveMemory) -> DecodedImage:
    return image
