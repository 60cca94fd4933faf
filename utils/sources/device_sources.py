"""Image representations that a GPU decodes itself, so that the host need not decode or convert them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from ..concurrency.ordered_map import ReserveMemory
from ..core.types import Array, Size

SourceFormat = Literal["jpeg", "yuv", "tensor"]


class JpegSource(NamedTuple):
    size: Size  # after the orientation is applied
    data: bytes  # a baseline file that reaches its end marker
    orientation: int  # EXIF orientation, from 1 to 8
    scan_offset: int  # start of the entropy-coded data in `data`
    metadata_blocks: tuple[bytes, bytes]  # EXIF and the ICC profile


class YuvSource(NamedTuple):
    size: Size
    planes: Sequence[Array]  # uint8 Y of `size`, then U and V of half that size
    colorspace: int  # FFmpeg's code
    is_full_range: bool


class TensorSource(NamedTuple):
    size: Size
    tensor: Any  # (3, height, width) uint8 RGB


DeviceSource = JpegSource | YuvSource | TensorSource


@dataclass(slots=True)
class DeferrableImageLoader:
    """An `ImageLoader` whose decoding can be deferred to the device."""

    load_pixels: Callable[[ReserveMemory], tuple[Array, str | None]]  # decodes on the host
    source_format: SourceFormat
    get_device_source: Callable[[], DeviceSource | None]  # None if only the host decodes this image correctly

    def __call__(self, reserve: ReserveMemory) -> tuple[Array, str | None]:
        return self.load_pixels(reserve)
