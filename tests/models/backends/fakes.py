"""CPU fakes of CUDA graphs, streams and the device allocator."""

import threading
import time
import weakref
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from models.backends import torch_runtime, torch_transfer
from models.backends.torch_ops import TorchOps
from tests.helpers import RED, make_scene

SCENES = [make_scene((4 + 8 * (n % 7), 12, RED), size=[(96, 128), (128, 96), (128, 128)][n % 3]) for n in range(120)]
SQUARE_LEFT_EDGES = [4 + 8 * (n % 7) for n in range(120)]
GPU_MARKS = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")]
OUT_OF_MEMORY_MESSAGE = "CUDA out of memory. Tried to allocate 20.00 MiB"


class FakeCudaGraph(TorchDispatchMode):
    """Replays the captured operations on the same memory with the same scalar arguments, as a CUDA graph does."""

    def __init__(self):
        super().__init__()
        self._steps = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self._steps.append((partial(function, *args, **(kwargs or {})), result))
        return result

    def capture_begin(self, pool, capture_error_mode):
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)

    def pool(self):
        return None

    def replay(self):
        for step, result in self._steps:
            for new, old in zip(tree_leaves(step()), tree_leaves(result), strict=True):
                if isinstance(new, torch.Tensor) and new.data_ptr() != old.data_ptr():
                    old.copy_(new)


def use_cuda_transfers(monkeypatch):
    """Route the CPU device through two real `CudaTransfer`s. Return a log of pinned allocations and waits."""
    transfer_log, original_empty = SimpleNamespace(pinned=[], waits=0), torch.empty

    def allocate(*arguments, pin_memory=False, **options):
        tensor = original_empty(*arguments, **options)
        if pin_memory:
            transfer_log.pinned.append(tensor.nbytes)
        return tensor

    def count_wait():
        transfer_log.waits += 1

    monkeypatch.setattr(torch, "empty", allocate)
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: object())
    monkeypatch.setattr(torch.cuda, "Event", lambda blocking: SimpleNamespace(record=id, synchronize=count_wait))
    monkeypatch.setattr(torch.cuda, "CUDAGraph", FakeCudaGraph)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    transfers = torch_transfer._get_cuda_transfers.__wrapped__(torch.device("cpu"))
    monkeypatch.setattr(torch_runtime, "get_device_transfers", lambda device: transfers)
    return transfer_log


class FakeAllocator:
    """Has memory for `capacity` images of the square detector. Memory is freed when its tensor is collected."""

    def __init__(self, monkeypatch, capacity, message=OUT_OF_MEMORY_MESSAGE):
        self.capacity, self.allocated, self.failure_count, self.batch_sizes = capacity, 0, 0, []
        self._message, self._lock = message, threading.RLock()
        normalize_image, conv = TorchOps.normalize_image, TorchOps.conv

        def slow_conv(ops, x, weight, *conv_arguments):
            if weight.shape[2] == 1:  # the head's convolution, which is small
                return conv(ops, x, weight, *conv_arguments)
            time.sleep(0.03)  # long enough for batches to form
            result = self._allocate(conv(ops, x, weight, *conv_arguments))
            self.batch_sizes.append(len(result))
            return result

        monkeypatch.setattr(TorchOps, "normalize_image", lambda *arguments: self._allocate(normalize_image(*arguments)))
        monkeypatch.setattr(TorchOps, "conv", slow_conv)

    def _allocate(self, tensor):
        amount = len(tensor) / 2  # half for the input, and half for the convolution's result
        with self._lock:
            if self.allocated + amount > self.capacity:
                self.failure_count += 1
                raise RuntimeError(self._message)
            self.allocated += amount
        weakref.finalize(tensor, self._free, amount)
        return tensor

    def _free(self, amount):
        with self._lock:
            self.allocated -= amount
