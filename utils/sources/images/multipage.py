"""Multipage and animated image files as video frames."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from functools import partial
from typing import Any

from ...concurrency.ordered_map import ReserveMemory
from ...core.errors import InputError
from ..frame import DecodedImage, Frame, ImageLoader, InputItem, TruncatedInputError, VideoStreamInfo
from . import formats
from .limits import DecodeGuard
from .pixels import RenderOptions, pillow_to_bgr

DEFAULT_PAGE_SECONDS = 0.1  # if the file has no duration; browsers and FFmpeg use this for GIFs
WEBP_ANIMATION_FLAG = 0x02


def has_multiple_pages(path: str) -> bool:
    """Whether the file has several pages or frames. For a single-page image only the header is read."""
    with suppress(InputError), DecodeGuard():  # errors are reported later, when the file is decoded
        if not os.path.isfile(path):  # opening a pipe would block
            return False
        with open(path, "rb") as file:
            header = file.read(64)
            file.seek(0)
            if re.match(formats.TIFF_SIGNATURE, header):
                from .tiff import list_tiff_pages, open_tiff

                with open_tiff(file) as tiff:
                    return len(list_tiff_pages(tiff, max_pages=2)[0]) > 1
            if re.match(formats.PNG_SIGNATURE, header):
                return formats.count_png_frames(formats.read_png_chunks(file)) > 1
            if _has_animation_flag(header):
                return formats.open_with_pillow(file, DecodeGuard()).n_frames > 1
    return False


def _has_animation_flag(header: bytes) -> bool:
    if header[8:16] == b"WEBPVP8X":
        return bool(header[20] & WEBP_ANIMATION_FLAG)
    return header[4:8] == b"ftyp" and b"avis" in header[8 : int.from_bytes(header[:4])]


def read_pages(input_item: InputItem, path: str, stride: int, render_options: RenderOptions) -> Iterator[Frame]:
    """Yield a timestamped frame for every page, as input to `apply_stride`. Raises TruncatedInputError on bad data."""
    file_signature, start_time, stream_info = input_item.get_file_signature(), 0.0, None
    try:
        for index, (load, seconds, page_count) in enumerate(_iter_pages(path, render_options)):
            stream_info = stream_info or VideoStreamInfo(
                1 / Fraction(seconds).limit_denominator(1000), frame_count=page_count // stride
            )
            yield Frame(
                input_item,
                load,
                file_signature=file_signature,
                index=index,
                time=start_time,
                display_interval=(start_time, start_time + seconds),
                stream_info=stream_info,
            )
            start_time += seconds
    except InputError as error:
        raise TruncatedInputError(str(error)) from error


def _iter_pages(path: str, render_options: RenderOptions) -> Iterator[tuple[ImageLoader, float, int]]:
    """Yield (loader, duration in seconds, page count) for each page."""
    with DecodeGuard() as guard, open(path, "rb") as file:
        if re.match(formats.TIFF_SIGNATURE, file.peek(4)):
            from .tiff import list_tiff_pages, open_tiff

            with open_tiff(file) as tiff:
                pages, error_message = list_tiff_pages(tiff)
            for page in pages:
                yield partial(_load_tiff_page, path, page, render_options), DEFAULT_PAGE_SECONDS, len(pages)
            if error_message:
                raise InputError(error_message)
            return
        animation = formats.open_with_pillow(file, guard)
        for index in range(animation.n_frames):  # frames are composited, so they must be decoded in order
            animation.seek(index)
            image = animation.copy()
            milliseconds = image.info.get("duration") or 0
            seconds = milliseconds / 1000 if milliseconds >= 1 else DEFAULT_PAGE_SECONDS
            yield partial(_load_animation_frame, image, render_options), seconds, animation.n_frames


def _load_tiff_page(path: str, page: Any, render_options: RenderOptions, reserve: ReserveMemory) -> DecodedImage:
    from .tiff import decode_tiff_page, open_tiff

    with DecodeGuard(reserve, render_options) as guard, open(path, "rb") as file, open_tiff(file) as tiff:
        return decode_tiff_page(file, tiff, page, guard), None


def _load_animation_frame(image: Any, render_options: RenderOptions, reserve: ReserveMemory) -> DecodedImage:
    with DecodeGuard(reserve) as guard:
        guard.reserve_image(*image.size)
        return pillow_to_bgr(image, render_options), None
