"""Inputs, and the frames that are read from them."""

import glob
import math
import os
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from fractions import Fraction
from pathlib import Path
from typing import Any, Literal, NamedTuple

import cv2

from ..concurrency.ordered_map import ReserveMemory, skip_reservation
from ..core.errors import InputError
from ..core.redaction import REDACTED, get_url_filename
from ..core.types import Array, Size
from .device_sources import DeferrableImageLoader

MediaType = Literal["image", "video", "stream"]
DecodedImage = tuple[Array, str | None]  # (height, width, 3) uint8 BGR, and a warning if it was only partly decoded
ImageLoader = Callable[[ReserveMemory], DecodedImage]
YuvPlanes = list[Array]  # uint8 Y of (height, width) after rotation, then U and V, which may be subsampled


@dataclass(slots=True)
class PlanarImageLoader(DeferrableImageLoader):
    """An `ImageLoader` that also exposes the decoder's YUV planes cheaply. Releasing it frees the video frame."""

    load_planes: Callable[[], YuvPlanes | None]


class OutputPaths(NamedTuple):
    """An input's output paths, relative to the run directory, its labels/ and its crops/CLASS/."""

    media_path: str  # the annotated image or video
    label_stem: str  # without a frame number or suffix
    crop_stem: str
    skipped_crops: frozenset[int] = frozenset()  # crop numbers whose file name belongs to another input
    has_duplicate_name: bool = False  # another input has the same file name; known only with `--save-sorted`


@dataclass(slots=True, eq=False)
class InputItem:
    """One image, video or live source of a run. Kept small, because a run may list millions."""

    label: str  # the absolute path or the redacted URL; the only form that is displayed or stored
    media_type: MediaType
    number: int = 0  # one-based position in the run
    subdirectory: str = ""  # mirrored in the outputs; ends with a slash
    address: str | None = None  # the URL or camera, unredacted
    output_paths: OutputPaths | None = None  # set only if the default names would collide
    deferred_outputs: frozenset[str] = frozenset()  # output types that keep earlier results until it completes
    download_path: str | None = None  # a URL's temporary file, until its outputs are finished
    sequence_images: Sequence["InputItem"] | None = None  # frames of an `--fps` video, whose `label` is their location

    @property
    def local_path(self) -> str:
        return self.download_path or self.label

    @property
    def filename(self) -> str:
        if self.sequence_images is not None:
            return get_sequence_name(self.label) + ".mp4"
        if self.address is not None:
            return get_url_filename(self.label)
        return os.path.basename(self.label) if os.altsep else self.label.rpartition(os.sep)[2]  # the latter is faster

    def get_file_signature(self) -> list[int]:
        """Return [size in bytes, modification time in nanoseconds], or [] if the file does not exist."""
        if self.sequence_images:  # a sequence has no file, so its signature covers all of its images
            signatures = [
                (image.label if REDACTED in image.label else image.filename, image.get_file_signature())
                for image in self.sequence_images
            ]
            return [0, zlib.crc32(ascii(signatures).encode())]
        try:
            stat_result = os.stat(self.label)
        except (OSError, ValueError):
            return []
        return [stat_result.st_size, stat_result.st_mtime_ns]


class TiffTag(NamedTuple):
    code: int
    data_type: int
    value_count: int
    value: Any


class ImageMetadata(NamedTuple):
    """Metadata read from an image file."""

    capture_time: datetime | None = None  # by the camera's clock, with a UTC offset if the file has one
    gps_position: tuple[float, float] | None = None  # degrees north and east
    orientation: int = 1  # EXIF orientation, from 1 to 8; already applied by decoding
    icc_profile: bytes | None = None  # only if it describes the decoded pixels
    geotiff_tags: tuple[TiffTag, ...] | None = None  # None unless the file is a TIFF


def get_sequence_name(source: str) -> str:
    """Return the name of the list file or directory, or of the last directory before a glob's first wildcard."""
    path = Path(source)
    while glob.has_magic(str(path)) and not path.exists():
        path = path.parent
    return (path.stem if path.suffix.lower() == ".txt" else path.name) or "frames"


class ColorInfo(NamedTuple):
    """FFmpeg's color codes. 2 means unspecified, which FFmpeg converts as BT.601."""

    matrix: int = 6
    primaries: int = 2
    transfer: int = 2


class VideoStreamInfo(NamedTuple):
    """The properties that an output video copies from its source."""

    frame_rate: Fraction  # frames per second
    time_base: Fraction = Fraction(1, 90_000)
    color: ColorInfo = ColorInfo()
    pixel_aspect: Fraction = Fraction(1)
    frame_count: int = 0  # expected, after the stride; 0 if unknown
    audio_path: str | None = None
    luma_table: Array | None = None  # inverts the luma shift of the conversion to BGR
    creation_time: str | None = None  # FFmpeg's `creation_time`


@dataclass(eq=False)
class Frame:
    """One image or video frame of an input, decoded lazily by `load`."""

    input: InputItem
    load: ImageLoader | None  # None if unreadable
    error_message: str | None = None
    is_last: bool = True  # of its input
    file_signature: list[int] | None = None  # taken before the file was read
    number: int = 0  # in label file names: video frames count from 1, a stream's from 0
    index: int | None = None  # zero-based position in the source
    time: float | None = None  # seconds from the source's start
    display_interval: tuple[float, float] = (0.0, 0.0)  # start and end in an output video, in seconds
    stream_info: VideoStreamInfo | None = None
    arrival_time: float | None = None  # when a camera's frame arrived, by time.monotonic
    wall_time: datetime | None = None  # `arrival_time` as a wall-clock time
    image_size: Size | None = None  # after rotation, if known without calling `load`
    is_unchanged: bool = False  # reuses the detections of its source's last changed frame
    metadata: ImageMetadata | None = None  # cached by `get_frame_metadata`
    # EXIF and the ICC profile, if kept from decoding, so that `get_frame_metadata` need not read the file.
    metadata_blocks: tuple[bytes, bytes] | None = None


@dataclass(eq=False)
class CameraState:
    """The state and frame counters of one live source."""

    input: InputItem
    latest_frame: Frame | None = None
    received_count: int = 0
    consumed_count: int = 0
    dropped_count: int = 0
    disconnect_count: int = 0
    time_origin: float = math.inf  # time.monotonic() at source time 0
    connected_at: float = 0.0  # time.monotonic() at the current connection's first frame
    received_at: float = 0.0  # time.monotonic() at the latest frame
    error_message: str | None = None  # the cause of the current outage
    has_ended: bool = False


class TruncatedInputError(InputError):
    """Raised after the readable frames of an input. The remaining frames are lost, so a retry cannot succeed."""


def read_planes(frame: Frame) -> YuvPlanes | None:
    """Return the frame's YUV planes, directly from the decoder if possible.

    Returns None for an unreadable or corrupt frame, which `frame.load` reports later. If this decodes pixels,
    `frame.load` is replaced to reuse them.
    """
    if frame.load is None:
        return None
    if isinstance(frame.load, PlanarImageLoader) and (planes := frame.load.load_planes()):
        return planes
    try:
        pixels, warning = frame.load(skip_reservation)
    except InputError:
        return None

    def load_cached(reserve: ReserveMemory) -> DecodedImage:
        reserve(pixels.nbytes)
        return pixels, warning

    frame.load = load_cached
    if warning:
        return None
    height, width = pixels.shape[:2]
    if height % 2 or width % 2:
        return list(cv2.split(cv2.cvtColor(pixels, cv2.COLOR_BGR2YUV)))
    packed = cv2.cvtColor(pixels, cv2.COLOR_BGR2YUV_I420)  # faster, but requires even dimensions
    return [packed[:height], *packed[height:].reshape(2, height // 2, width // 2)]


@dataclass(slots=True, eq=False)
class RejectedInput(InputItem):
    """An entry that cannot name a file. Reading it raises InputError with `error_message`."""

    error_message: str = ""


@dataclass(slots=True, eq=False)
class SnapshotInput(InputItem):
    """One complete version of an image file that may have been replaced since."""

    content: bytes = b""
    file_signature: list[int] = field(default_factory=list)  # `InputItem.get_file_signature` of that version

    def get_file_signature(self) -> list[int]:
        return self.file_signature
