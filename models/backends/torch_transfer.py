"""Host-device copies for one session."""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor

from ..ops import Array
from .cuda_graphs import CudaGraphCache, capture_lock

SESSIONS_PER_GPU = 2  # one session copies while the other computes
MAX_PINNED_OUTPUT_BYTES = 128 << 20  # pinned memory is scarce, but a batch's mask prototypes should fit


class DeviceTransfer:
    """Synchronous copies, for the CPU and Apple GPUs."""

    pads_batches = False

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._lock = threading.RLock()

    def acquire(self) -> AbstractContextManager[object]:
        """Return the context manager to hold during all of a batch's work."""
        return nullcontext() if self.device.type == "cpu" else self._lock  # torch's mps backend is not thread-safe

    def upload(self, name: str, values: Array, padded_length: int) -> Tensor:
        """Copy `values` to the device. With `pads_batches`, zero-pad the first axis to `padded_length`."""
        return torch.from_numpy(values).to(self.device)

    def download(self, tensors: dict[str, Tensor]) -> dict[str, Array]:
        """Synchronize, and copy `tensors` to the host. The next download may overwrite the returned arrays."""
        return {name: x.cpu().numpy() for name, x in tensors.items()}

    def copy_from_buffer(self, downloaded: Array) -> Array:
        """Return the values of `downloaded` in memory that later downloads do not overwrite."""
        return downloaded

    def create_graph_cache(self, can_capture: Callable[[], bool]) -> CudaGraphCache | None:
        """Create a graph cache for one session, or return None if the device has no CUDA graphs."""
        return None

    def empty_cache(self) -> None:
        """Release unused device memory to the driver."""


class CudaTransfer(DeviceTransfer):
    """A CUDA stream and its pinned buffers. Copies are asynchronous on the stream, and only `download` blocks."""

    pads_batches = True  # cuDNN plans each new shape

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._stream = torch.cuda.Stream(device)
        self._download_event = torch.cuda.Event(blocking=True)  # synchronizing the stream would busy-wait
        self._buffers: dict[tuple[str, torch.dtype], Tensor] = {}
        self._graph_caches: WeakSet[CudaGraphCache] = WeakSet()

    @contextmanager
    def acquire(self) -> Iterator[None]:
        # Without `torch.cuda.device`, leaving the stream's context would also initialize CUDA on GPU 0.
        with self._lock, torch.cuda.device(self.device), torch.cuda.stream(self._stream):
            yield

    def upload(self, name: str, values: Array, padded_length: int) -> Tensor:
        staged = self._get_pinned_buffer(f"input {name}", values.shape, getattr(torch, values.dtype.name))
        np.copyto(staged.numpy(), values)
        tensor = torch.empty((padded_length, *values.shape[1:]), dtype=staged.dtype, device=self.device)
        tensor[: len(values)].copy_(staged, non_blocking=True)
        if padded_length > len(values):
            tensor[len(values) :].zero_()
        return tensor

    def download(self, tensors: dict[str, Tensor]) -> dict[str, Array]:
        staged = {}
        for name, x in tensors.items():
            if x.nbytes > MAX_PINNED_OUTPUT_BYTES:
                staged[name] = x.contiguous().cpu()  # reordering on the host is slow
            else:
                staged[name] = self._get_pinned_buffer(f"output {name}", x.shape, x.dtype).copy_(x, non_blocking=True)
        self._download_event.record(self._stream)
        self._download_event.synchronize()
        return {name: x.numpy() for name, x in staged.items()}

    def copy_from_buffer(self, downloaded: Array) -> Array:
        return downloaded.copy()

    def create_graph_cache(self, can_capture: Callable[[], bool]) -> CudaGraphCache:
        with self._lock:
            self._graph_caches.add(graph_cache := CudaGraphCache(can_capture))
        return graph_cache

    def empty_cache(self) -> None:
        with self._lock, capture_lock:
            for graph_cache in self._graph_caches:
                graph_cache.disable_capture()
            torch.cuda.empty_cache()  # cuBLAS and cuDNN allocate outside it

    def _get_pinned_buffer(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size, key = math.prod(shape), (name, dtype)
        if key not in self._buffers or len(self._buffers[key]) < size:
            self._buffers[key] = torch.empty(size, dtype=dtype, pin_memory=True)
        return self._buffers[key][:size].view(shape)


def get_device_transfers(device: torch.device) -> list[DeviceTransfer]:
    """Return one transfer for each session of `device`."""
    return _get_cuda_transfers(device) if device.type == "cuda" else [_get_default_transfer(device)]


@cache
def _get_default_transfer(device: torch.device) -> DeviceTransfer:
    """Return the transfer that all networks share, so that its lock covers the whole device."""
    return DeviceTransfer(device)


@cache
def _get_cuda_transfers(device: torch.device) -> list[DeviceTransfer]:
    """Return the transfers that all networks share, since torch keeps a memory pool for each stream."""
    return [CudaTransfer(device) for _ in range(SESSIONS_PER_GPU)]


def synchronize_uploads(device: torch.device) -> None:
    """Synchronize the current stream, so that other streams can read the weights that it uploaded."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
