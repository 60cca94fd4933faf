"""The processed frames of a run on files, so that the page can show any of them again."""

import threading
from functools import lru_cache
from typing import NamedTuple

import cv2

from ..concurrency.ordered_map import skip_reservation
from ..config.options import Options
from ..core.errors import InputError
from ..core.types import Array
from ..sinks.base import FrameOutput, encode_image
from ..sources.frame import ImageLoader, InputItem
from ..sources.images.multipage import has_multiple_pages, read_pages
from ..sources.images.pixels import RenderOptions
from ..sources.local_files import InputFileStore
from ..sources.still_images import make_image_frame

MAX_PREVIEW_SIDE, MAX_GRID_PREVIEW_SIDE = 1280, 800  # pixels
PREVIEW_JPEG_PARAMS = (cv2.IMWRITE_JPEG_QUALITY, 80)


def encode_preview(image: Array, max_side: int = MAX_PREVIEW_SIDE) -> bytes:
    """`image` is (height, width, 3) BGR. It is halved until it fits, which is fast and keeps thin lines."""
    while max(image.shape) > max_side:
        image = cv2.resize(image, [max(side // 2, 1) for side in image.shape[1::-1]])
    return bytes(encode_image(image, ".jpg", PREVIEW_JPEG_PARAMS))


MAX_HISTORY_BYTES = 64 << 20  # above it, every second entry is dropped
ENTRY_BYTES = 160  # without a JPEG, so 400,000 frames fit


class FrameEntry(NamedTuple):
    input: InputItem
    frame_index: int  # in its input, from 0
    time: float | None  # seconds; None for a still image
    jpeg: bytes  # empty if it is decoded from its input on demand


class FrameHistory:
    """The run's thread calls `add_frame`. Any thread may call `load_preview`."""

    def __init__(self, options: Options) -> None:
        self._is_blurred = bool(options.blur)  # decoding the input again would bypass the blur
        self._render_options = RenderOptions(options.bands, options.value_range)
        self._file_store = InputFileStore(options.trust_cert)
        self._load_lock = threading.Lock()  # a download must be complete before another request reads it
        self.entries: list[FrameEntry] = []
        self._copy_input = lru_cache(1)(_copy_input)  # the frames of a video share one copy
        self._frame_count, self._stride, self._byte_count = 0, 1, 0

    def add_frame(self, output: FrameOutput) -> None:
        if self._frame_count % self._stride == 0:
            frame = output.result.source_frame
            jpeg = encode_preview(output.get_annotated_image()) if self._is_blurred else b""
            self.entries.append(FrameEntry(self._copy_input(frame.input), frame.index or 0, frame.time, jpeg))
            self._byte_count += ENTRY_BYTES + len(jpeg)
        self._frame_count += 1
        if self._byte_count > MAX_HISTORY_BYTES:
            self.entries, self._stride = self.entries[::2], 2 * self._stride
            self._byte_count = sum(ENTRY_BYTES + len(entry.jpeg) for entry in self.entries)

    def load_preview(self, entry: FrameEntry) -> bytes:
        """A JPEG. Raises InputError if the input can no longer be read."""
        with self._load_lock:
            return entry.jpeg or encode_preview(self._find_loader(entry)(skip_reservation)[0])

    def cancel_loading(self) -> None:
        self._file_store.stop_event.set()

    def close(self) -> None:
        self._file_store.close()

    def _find_loader(self, entry: FrameEntry) -> ImageLoader:
        item = entry.input
        if item.sequence_images is not None or item.media_type == "image":
            image = _copy_input(item.sequence_images[entry.frame_index]) if item.sequence_images else item
            load = make_image_frame(image, self._file_store, self._render_options).load
        elif has_multiple_pages(path := self._file_store.get_local_path(item)):
            pages = enumerate(read_pages(item, path, 1, self._render_options))
            load = next((page.load for index, page in pages if index == entry.frame_index), None)
        else:
            from ..sources.video.decoder import find_frame

            load = find_frame(path, entry.time or 0.0, self._file_store.stop_event)
        if load is None:
            raise InputError(f"input has no frame {entry.frame_index + 1}")
        return load


def _copy_input(input_item: InputItem) -> InputItem:
    """Copy `input_item` without a `SnapshotInput`'s content, and without sharing the run's download."""
    return InputItem(
        input_item.label,
        input_item.media_type,
        input_item.number,
        address=input_item.address,
        sequence_images=input_item.sequence_images,
    )
