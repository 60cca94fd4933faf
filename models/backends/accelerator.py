"""Image operations that run on the model's device: JPEG decoding, YUV conversion, letterboxing and mask logits.

A device image is a (3, height, width) uint8 RGB tensor. Every method waits for its own work, so its results can be read
on any stream. The same code runs on the CPU, where the tests compare it with the NumPy path.
"""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..ops import Array, Pair
from .cuda_graphs import capture_lock
from .torch_ops import FusedKernels

MAX_RESIZE_ELEMENTS = 48 << 20  # per call to `interpolate`, whose float32 input then takes 200 MB
# For each EXIF orientation: whether to transpose, and then which axes to flip
ORIENTATIONS = {
    2: (False, [2]), 3: (False, [1, 2]), 4: (False, [1]),
    5: (True, []), 6: (True, [2]), 7: (True, [1, 2]), 8: (True, [1]),
}  # fmt: skip
RGB_MODE = 3  # torchvision.io.ImageReadMode.RGB


class TorchAccelerator:
    """Image operations on one device. Thread-safe. A failed operation raises RuntimeError."""

    def __init__(self, device: torch.device, dtype: torch.dtype, fused_kernels: FusedKernels) -> None:
        self.device, self.is_gpu = device, device.type == "cuda"
        self.retains_prototypes = False  # predictions then hold `DevicePrototypes`
        self._dtype, self._fused_kernels = dtype, fused_kernels

    def enable_fused_kernels(self) -> None:
        """Enable the network's Triton kernels. Raises if they fail to compile or differ from torch's operators."""
        with self._run_on("main"):
            self._fused_kernels.enable(self.device, self._dtype)

    def load_jpeg_decoder(self) -> None:
        """Import torchvision, which registers its decoders with torch."""
        import torchvision  # noqa: F401

    def decode_jpegs(self, files: Sequence[bytes], orientations: Sequence[int]) -> tuple[list[Tensor], Array]:
        """Decode baseline JPEG files, and apply their EXIF orientations (1 to 8).

        Returns:
            The device images, and the last 32 pixels of each scan as (n, 3, 32) uint8, for detecting corrupt files.
        """
        buffer = torch.frombuffer(bytearray().join(files), dtype=torch.uint8)
        encoded = list(buffer.split(list(map(len, files))))
        # nvJPEG writes on a stream of its own, so its outputs must not reuse memory that pending kernels still read.
        with self._run_on("decode"):
            # These are the operators behind `torchvision.io.decode_jpeg`, which warns on every call since 0.29.
            if self.is_gpu:
                with capture_lock:  # nvJPEG frees device memory, which a graph capture does not allow
                    images = torch.ops.image.decode_jpegs_cuda(encoded, RGB_MODE, self.device)
            else:
                images = [torch.ops.image.decode_jpeg(data, RGB_MODE, False) for data in encoded]
            [corners] = self._download([torch.stack([image[:, -1, -32:] for image in images])])
            return list(map(_apply_orientation, images, orientations)), corners

    def convert_yuv420(self, frames: Sequence[Sequence[Array]], matrix: Array, offsets: Array) -> list[Tensor]:
        """Upload video frames of one size, and convert them to device images.

        Args:
            frames: For each frame, the (height, width) uint8 Y plane, and the U and V planes of half that size.
            matrix: (3, 3) float32. RGB is `matrix @ yuv + offsets`, rounded down.
            offsets: (3,) float32.
        """
        (height, width), images = frames[0][0].shape, []
        luma = self._allocate_pinned((len(frames), 1, height, width), torch.uint8)
        chroma = self._allocate_pinned((len(frames), 2, height // 2, width // 2), torch.uint8)
        for luma_buffer, chroma_buffer, planes in zip(luma.numpy(), chroma.numpy(), frames, strict=True):
            luma_buffer[0], chroma_buffer[0], chroma_buffer[1] = planes
        chunk_size = max(MAX_RESIZE_ELEMENTS // (3 * height * width), 1)
        with self._run_on("main"):
            gains = torch.from_numpy(np.column_stack([matrix, offsets]).T.reshape(4, 3, 1, 1)).to(self.device)
            for luma_chunk, chroma_chunk in zip(luma.split(chunk_size), chroma.split(chunk_size), strict=True):
                y, uv = (planes.to(self.device, non_blocking=True) for planes in (luma_chunk, chroma_chunk))
                chroma_term = uv[:, :1] * gains[1] + uv[:, 1:] * gains[2] + gains[3]
                # Each chroma sample covers 2x2 pixels, as in FFmpeg's conversion.
                y = y.view(len(y), 1, height // 2, 2, width // 2, 2)
                rgb = chroma_term[:, :, :, None, :, None].add(y, alpha=float(matrix[0, 0]))
                images += rgb.clamp_(0, 255).byte().view(len(y), 3, height, width).unbind()
        return images

    def letterbox(
        self, images: Sequence[Tensor], placements: Sequence[tuple[Pair, Pair]], padded_size: Pair, fill_value: int
    ) -> Tensor:
        """Resize device images bilinearly, and pad them into one (n, *padded_size, 3) uint8 RGB batch.

        `placements` gives each image's resized (height, width), and its (top, left) in the padded image. Neighbors of
        equal size share their kernel launches.
        """
        with self._run_on("main"):
            batch = torch.full((len(images), *padded_size, 3), fill_value, dtype=torch.uint8, device=self.device)
            channels_first, start = batch.permute(0, 3, 1, 2), 0
            pairs = zip(images, placements, strict=True)
            for (shape, (size, (top, left))), group in itertools.groupby(pairs, lambda pair: (pair[0].shape, pair[1])):
                chunk_size = max(MAX_RESIZE_ELEMENTS // shape.numel(), 1)
                for chunk in itertools.batched((image for image, _ in group), chunk_size):
                    pixels = (torch.stack(chunk) if len(chunk) > 1 else chunk[0][None]).to(self.device)
                    if shape[1:] != size:
                        pixels = functional.interpolate(pixels.float(), size, mode="bilinear").add_(0.5)
                    channels_first[start : start + len(chunk), :, top : top + size[0], left : left + size[1]] = pixels
                    start += len(chunk)
        return batch

    def concatenate(self, batches: Sequence[Tensor]) -> Tensor:
        """Join batches from `letterbox` along their first axis."""
        with self._run_on("main"):
            return torch.cat(list(batches))

    def download_images(self, images: Sequence[Tensor]) -> list[Array]:
        """Copy device images to the host, as (height, width, 3) uint8 BGR."""
        with self._run_on("main"):
            return self._download([image.flip(0).permute(1, 2, 0) for image in images])

    def compute_mask_logits(self, prototypes: Sequence[Any], coefficients: Sequence[Array]) -> list[Array]:
        """Multiply each image's (n, m) coefficients by its `DevicePrototypes`, giving (n, rows, columns) float32
        logits.
        """
        with self._run_on("main"):
            uploaded = torch.from_numpy(np.concatenate(coefficients)).to(self.device)
            pairs = zip(uploaded.split(list(map(len, coefficients))), prototypes, strict=True)
            return self._download([(rows @ x.tensor.flatten(1)).view(-1, *x.shape[1:]) for rows, x in pairs])

    def _download(self, tensors: Sequence[Tensor]) -> list[Array]:
        """Copy tensors of one dtype to the host through one pinned buffer, with one synchronization."""
        sizes = [tensor.numel() for tensor in tensors]
        buffers = self._allocate_pinned((sum(sizes),), tensors[0].dtype).split(sizes)
        staged = [buffer.view(x.shape).copy_(x, non_blocking=True) for buffer, x in zip(buffers, tensors, strict=True)]
        self._synchronize()
        return [tensor.numpy().copy() for tensor in staged]  # results may outlive the run, and pinned memory is scarce

    def _allocate_pinned(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, pin_memory=self.is_gpu)

    @contextmanager
    def _run_on(self, stream_name: str) -> Iterator[None]:
        with torch.inference_mode():
            if not self.is_gpu:
                yield
                return
            with torch.cuda.device(self.device), torch.cuda.stream(_get_stream(self.device, stream_name)):
                yield
                self._synchronize()

    def _synchronize(self) -> None:
        if self.is_gpu:
            event = torch.cuda.Event(blocking=True)
            event.record()
            event.synchronize()


class DevicePrototypes:
    """One image's (m, rows, columns) float32 mask prototypes on the device. NumPy downloads them on first use."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.shape = tensor, tuple(tensor.shape)

    @cached_property
    def _array(self) -> Array:
        return self.tensor.cpu().numpy()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self._array, dtype, copy=copy)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Array:
        return self._array[index]


@cache
def _get_stream(device: torch.device, name: str) -> "torch.cuda.Stream":
    """Return the stream called `name`. All models share it, since torch keeps a memory pool for each stream."""
    return torch.cuda.Stream(device)


def _apply_orientation(image: Tensor, orientation: int) -> Tensor:
    if orientation not in ORIENTATIONS:
        return image
    is_transposed, flipped_axes = ORIENTATIONS[orientation]
    return (image.transpose(1, 2) if is_transposed else image).flip(flipped_axes)
