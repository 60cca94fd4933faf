"""Still images as frames, singly or as a sequence with a frame rate."""

import io
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np

from ..concurrency.ordered_map import ReserveMemory
from ..config.converters import parse_text
from ..config.options import Options
from ..core.errors import InputError, UsageError
from ..core.redaction import redact_url
from ..core.types import Array
from .device_sources import DeferrableImageLoader, JpegSource, TensorSource
from .frame import DecodedImage, Frame, InputItem, SnapshotInput, VideoStreamInfo
from .images.baseline_jpeg import inspect_jpeg
from .images.formats import decode_image
from .images.limits import DecodeGuard
from .images.metadata import read_metadata
from .images.pixels import RenderOptions, array_to_bgr, choose_display_range, get_sampling_step, pillow_to_bgr
from .local_files import InputFileStore
from .media_types import URL_PATTERN

JPEG_SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif", ".jif")


def image_to_frame(image: Any, options: Options) -> Frame:
    """Wrap one image in a lazily decoded `Frame`.

    Args:
        image: A path, a URL, a binary file or its bytes, a PIL image, an RGB tensor, or a BGR array.
        options: Supplies `bands`, `value_range` and `trust_cert`.

    Raises:
        TypeError: `image` has an unsupported type.
    """
    render_options = RenderOptions(options.bands, options.value_range)
    if isinstance(image, bytes | bytearray | memoryview) or hasattr(image, "read"):
        data = _read_file_object(image) if hasattr(image, "read") else bytes(image)
        return Frame(InputItem("", "image"), lambda reserve: decode_image(data, reserve, render_options))
    if hasattr(image, "detach"):  # a tensor, detected without importing torch
        _synchronize_stream(image)  # worker threads read the tensor on other CUDA streams
        get_source = partial(_get_tensor_source, image, render_options)
        load_tensor = DeferrableImageLoader(
            lambda reserve: (_tensor_to_bgr(image, render_options), None), "tensor", get_source
        )
        return Frame(InputItem("", "image"), load_tensor)
    if isinstance(image, np.ndarray):
        return Frame(InputItem("", "image"), lambda reserve: (array_to_bgr(image, render_options), None))
    if hasattr(image, "getexif"):  # a PIL image, detected without importing Pillow
        return Frame(InputItem("", "image"), lambda reserve: (pillow_to_bgr(image, render_options), None))
    if not isinstance(image, str | os.PathLike):
        raise TypeError(f"expected a path, file, bytes, array, tensor or PIL image, not {type(image).__name__}")
    name = parse_text(image)
    is_url = URL_PATTERN.match(name)
    item = (
        InputItem(redact_url(name), "image", address=name) if is_url else InputItem(os.path.expanduser(name), "image")
    )

    def load(reserve: ReserveMemory) -> DecodedImage:
        with closing(InputFileStore(options.trust_cert)) as file_store:
            return _load_image(Frame(item, None), file_store, render_options, reserve)

    return Frame(item, load if is_url else DeferrableImageLoader(load, "jpeg", partial(_get_jpeg_source, item, None)))


def _read_file_object(file: Any) -> bytes:
    """Read from offset 0, as Pillow does: a buffer that was just written is positioned at its end."""
    if isinstance(file, io.TextIOBase):
        raise TypeError('the file is open as text: open it with "rb"')
    if hasattr(file, "seekable") and file.seekable():
        file.seek(0)
    if not isinstance(data := file.read(), bytes):
        raise TypeError(f"{type(file).__name__}.read() must return the bytes of an image, got {type(data).__name__}")
    return data


def _tensor_to_bgr(tensor: Any, render_options: RenderOptions) -> Array:
    """Convert a gray, RGB or RGBA tensor, channels first as in torchvision or channels last."""
    tensor = tensor.detach().cpu()
    values = (tensor.float() if tensor.is_floating_point() else tensor).numpy()  # NumPy has no bfloat16
    if values.ndim == 3 and len(values) <= 4 < values.shape[2]:
        values = values.transpose(1, 2, 0)
    if values.shape[2:] in ((3,), (4,)) and not render_options.bands:
        values = values[..., [2, 1, 0, 3][: values.shape[2]]]
    return array_to_bgr(values, render_options)


def _get_tensor_source(tensor: Any, render_options: RenderOptions) -> TensorSource | None:
    """The on-device equivalent of `_tensor_to_bgr`, for uint8 or float RGB. Returns None for other tensors."""
    if tensor.ndim != 3 or render_options.bands or not tensor.numel():
        return None
    image = tensor.detach() if len(tensor) <= 4 < tensor.shape[2] else tensor.detach().permute(2, 0, 1)
    if len(image) != 3 or not (image.is_floating_point() or str(image.dtype) == "torch.uint8"):
        return None
    if image.is_floating_point():
        step = get_sampling_step(*image.shape[1:])
        sample = image[:, ::step, ::step].permute(1, 2, 0).float().numpy(force=True)
        black_level, white_level = render_options.value_range or choose_display_range(sample)
        image = ((image.float() - black_level) * (256 / (white_level - black_level))).nan_to_num(0).clamp(0, 255).byte()
        _synchronize_stream(image)
    return TensorSource((image.shape[1], image.shape[2]), image)


def _synchronize_stream(tensor: Any) -> None:
    if tensor.is_cuda:
        import torch  # already loaded, since the caller passed a tensor

        torch.cuda.current_stream(tensor.device).synchronize()


def _get_jpeg_source(input_item: InputItem, file_store: InputFileStore | None) -> JpegSource | None:
    try:
        return (
            inspect_jpeg((file_store or InputFileStore()).read_bytes(input_item))
            if input_item.label.lower().endswith(JPEG_SUFFIXES)
            else None
        )
    except (InputError, MemoryError):  # the host decoder reports the error
        return None


def make_image_frame(input_item: InputItem, file_store: InputFileStore, render_options: RenderOptions) -> Frame:
    """Create the lazily decoded `Frame` of an image input."""
    frame = Frame(input_item, None, file_signature=input_item.get_file_signature())
    frame.load = partial(_load_image, frame, file_store, render_options)
    if type(input_item) is InputItem and not input_item.address:
        frame.load = DeferrableImageLoader(frame.load, "jpeg", partial(_get_jpeg_source, input_item, file_store))
    return frame


def _load_image(
    frame: Frame, file_store: InputFileStore, render_options: RenderOptions, reserve: ReserveMemory
) -> DecodedImage:
    with DecodeGuard():  # the file itself may not fit in memory
        data = file_store.read_bytes(frame.input)
    if frame.input.address or isinstance(frame.input, SnapshotInput):  # the file is gone when a sink needs this
        frame.metadata = read_metadata(io.BytesIO(data))
    return decode_image(data, reserve, render_options)


def get_natural_sort_key(input_item: InputItem) -> tuple[list[str | int], str]:
    """Return a key that sorts frame2 before frame10."""
    parts = re.split(r"(\d+)", input_item.label.casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], input_item.label


def group_into_sequences(inputs: Sequence[InputItem], source: str | None, by_directory: bool) -> list[InputItem]:
    """Group the images into `--fps` videos, and return these followed by the other inputs, renumbered.

    Args:
        inputs: The listed inputs.
        source: The normalized source name, or None for a Python list.
        by_directory: Create one video per directory instead of one in total.

    Raises:
        UsageError: There are fewer than two images.
    """
    images = sorted((item for item in inputs if item.media_type == "image"), key=get_natural_sort_key)
    if len(images) < 2:
        hint = "pass a directory, a glob pattern or a list"
        raise UsageError(f"--fps makes a video of images, and {source or 'the list'} has fewer than two: {hint}")
    groups: dict[str, list[InputItem]] = defaultdict(list)
    default_label = source or os.path.dirname(images[0].label)
    for image in images:
        groups[os.path.dirname(image.label) if by_directory and not image.address else default_label].append(image)
    videos = [
        InputItem(label, "video", subdirectory=_get_parent_directory(frames[0].subdirectory), sequence_images=frames)
        for label, frames in groups.items()
    ]
    videos += [item for item in inputs if item.media_type != "image"]
    for number, item in enumerate([*videos, *images], 1):  # the number names a download's temporary file
        item.number = number
    return videos


def read_sequence(
    input_item: InputItem, options: Options, file_store: InputFileStore, render_options: RenderOptions
) -> Iterator[Frame]:
    """Yield a timestamped frame for every image, as input to `apply_stride`. An unreadable image keeps its index."""
    images, file_signature = input_item.sequence_images or (), input_item.get_file_signature()
    frame_rate = Fraction(options.fps or 1).limit_denominator(1001)
    stream_info = VideoStreamInfo(frame_rate, frame_count=len(images) // options.vid_stride)
    for index, image in enumerate(images):
        start, end = float(index / frame_rate), float((index + 1) / frame_rate)
        yield Frame(
            input_item,
            partial(_load_sequence_image, image, file_store, render_options),
            file_signature=file_signature,
            index=index,
            time=start,
            display_interval=(start, end),
            stream_info=stream_info,
        )


def _load_sequence_image(
    image: InputItem, file_store: InputFileStore, render_options: RenderOptions, reserve: ReserveMemory
) -> DecodedImage:
    """Prefix errors and warnings with the image's file name, since the result's source is the whole sequence."""
    load = make_image_frame(image, file_store, render_options).load
    assert load
    try:
        pixels, warning = load(reserve)
    except InputError as error:
        raise InputError(f"{image.filename}: {error}") from error
    return pixels, warning and f"{image.filename}: {warning}"


def _get_parent_directory(directory: str) -> str:
    """Strip the last component of `directory`: the video of a/b/ is a/b.mp4."""
    return re.sub(r"[^/]+/$", "", directory)
