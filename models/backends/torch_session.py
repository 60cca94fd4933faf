"""Inference on one batch in torch: padding, upload, a fixed-shape forward pass, and download."""

import math
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..errors import translate_runtime_error
from ..ops import Array, Candidates
from .accelerator import DevicePrototypes, TorchAccelerator
from .cuda_graphs import CudaGraphCache
from .torch_transfer import DeviceTransfer

ForwardFunction = Callable[[dict[str, Any]], dict[str, Any]]  # as `Graph.device_forward`
ROWS_PER_IMAGE = 256  # at a `min_score` of 0.25, yolov5n had a mean of 51 and a maximum of 195 on 16 COCO images
BATCH_SIZE_MULTIPLE = 8  # batches are padded to 1, 2, 4 or a multiple of this
THRESHOLD_CACHE_SIZE = 64


class BatchPadder:
    """Rounds batch sizes up to a small set of values, since cuDNN plans each new shape."""

    def __init__(self) -> None:
        # The largest since the last out-of-memory error, so padding exceeds neither --batch-size nor a reduced size
        self._max_batch_size = 0

    def get_padded_size(self, batch_size: int) -> int:
        self._max_batch_size = largest = max(self._max_batch_size, batch_size)
        step = min(BATCH_SIZE_MULTIPLE, 1 << (batch_size - 1).bit_length())
        return min(math.ceil(batch_size / step) * step, largest)

    def reset(self) -> None:
        self._max_batch_size = 0


class TorchExecutionContext:
    """The `ExecutionContext` of one session.

    Retries in float32 on overflow, and raises MemoryError if out of memory.
    """

    def __init__(
        self,
        get_network: Callable[[torch.dtype], ForwardFunction],
        dtype: torch.dtype,
        transfer: DeviceTransfer,
        device_transfers: Sequence[DeviceTransfer],
        batch_padder: BatchPadder | None,
        graph_cache: CudaGraphCache | None,
        accelerator: TorchAccelerator | None = None,
    ) -> None:
        """Create a context that copies through `transfer`, one of the device's `device_transfers`.

        `batch_padder` is None if the network has a fixed batch size. `graph_cache` is None to disable CUDA graphs.
        """
        self._get_network, self._dtype, self._batch_padder = get_network, dtype, batch_padder
        self._transfer, self._device_transfers = transfer, device_transfers
        self._graph_cache, self._accelerator = graph_cache, accelerator
        self._get_threshold = lru_cache(THRESHOLD_CACHE_SIZE)(
            lambda value, dtype: torch.full((), value, dtype=dtype, device=transfer.device)
        )
        self._has_row_overflow = False  # the last batch had more rows than one download holds

    def __call__(self, inputs: dict[str, Array]) -> dict[str, Array]:
        can_split_batch = self._batch_padder is not None and len(inputs.get("images", ())) > 1
        can_retry_exclusively = not can_split_batch and len(self._device_transfers) > 1
        try:
            return self._try_inference(inputs, will_retry=can_split_batch or can_retry_exclusively)
        except MemoryError:
            if not can_retry_exclusively:
                raise
        with ExitStack() as device_locks:  # the other session may have held the memory that this one needs
            for transfer in self._device_transfers:
                device_locks.enter_context(transfer.acquire())
                transfer.empty_cache()
            return self._try_inference(inputs, will_retry=False)

    def _try_inference(self, inputs: dict[str, Array], will_retry: bool) -> dict[str, Array]:
        try:
            with self._transfer.acquire(), _release_tensors_on_error(), torch.inference_mode():
                outputs = self._run_network(inputs, self._dtype)
                arrays = (x for x in outputs.values() if isinstance(x, np.ndarray))
                if self._dtype != torch.float32 and not all(np.isfinite(x).all() for x in arrays):
                    outputs = self._run_network(inputs, torch.float32)
                outputs.pop("prototype_sum", None)
                return outputs
        except (RuntimeError, MemoryError) as error:
            translated_error = translate_runtime_error(
                error, "CPU" if self._transfer.device.type == "cpu" else "GPU", will_retry
            )
        # Raising outside `except` drops the original error, whose traceback would keep the batch's tensors alive.
        if isinstance(translated_error, MemoryError):
            self._transfer.empty_cache()
            if self._batch_padder:
                self._batch_padder.reset()
        try:
            raise translated_error
        finally:
            del translated_error  # breaks the reference cycle with this frame, which would keep the images alive

    def _run_network(self, inputs: dict[str, Array], dtype: torch.dtype) -> dict[str, Array]:
        image_count, network = len(inputs["images"]) if "images" in inputs else None, self._get_network(dtype)
        uploaded = {name: self._upload(name, values, dtype) for name, values in inputs.items()}
        unpadded_count = image_count if image_count and len(uploaded["images"]) > image_count else None
        if self._graph_cache and not self._has_row_overflow:
            replayed = self._graph_cache.run(
                lambda graph_inputs: _decode_first_rows(network(graph_inputs)), uploaded, dtype
            )
            if replayed is not None:
                results, overflow_count = self._fetch_outputs(replayed, unpadded_count)
                if not overflow_count:  # a graph keeps no feature maps, so overflow rows need an eager forward pass
                    return results
        outputs = network(uploaded)
        results, overflow_count = self._fetch_outputs(_decode_first_rows(outputs), unpadded_count)
        self._has_row_overflow = overflow_count > 0
        if overflow_count:
            overflow_rows = _decode_row_range(
                outputs["rows"], len(results["rows"]), len(results["rows"]) + overflow_count
            )
            results["rows"] = np.concatenate([results["rows"], self._download({"rows": overflow_rows})["rows"]])
        return results

    def _fetch_outputs(self, outputs: dict[str, Tensor], image_count: int | None) -> tuple[dict[str, Array], int]:
        """Download the outputs of the first `image_count` images (None for all). Also return the overflow row count."""
        if image_count:
            outputs = {name: x if name == "rows" else x[:image_count] for name, x in outputs.items()}
        retained: dict[str, Any] = {}
        if "prototypes" in outputs and self._accelerator and self._accelerator.retains_prototypes:
            outputs = dict(outputs)
            # Copy, since the next graph replay overwrites its outputs. The sum reveals an fp16 overflow.
            prototypes = outputs.pop("prototypes").to(torch.float32, memory_format=torch.contiguous_format, copy=True)
            outputs["prototype_sum"] = prototypes.sum()
            retained["prototypes"] = list(map(DevicePrototypes, prototypes))
        downloaded, overflow_count = self._download(outputs), 0
        if "rows" in downloaded:
            row_count = int(downloaded["counts"].sum())
            downloaded["rows"], overflow_count = (
                downloaded["rows"][:row_count],
                max(row_count - len(downloaded["rows"]), 0),
            )
        return {name: self._transfer.copy_from_buffer(x) for name, x in downloaded.items()} | retained, overflow_count

    def _upload(self, name: str, values: Array | Tensor, dtype: torch.dtype) -> Any:
        if values.shape == (1,):  # as a tensor, a threshold is not part of a graph's key
            return self._get_threshold(values.item(), dtype) if self._graph_cache else values.item()
        length = len(values)
        if name == "images" and self._batch_padder and self._transfer.pads_batches:
            length = self._batch_padder.get_padded_size(length)
        if isinstance(values, Tensor):  # letterboxed on the device
            return functional.pad(values, (0,) * 7 + (length - len(values),)) if length > len(values) else values
        tensor = self._transfer.upload(name, values, length)
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    def _download(self, tensors: dict[str, Tensor]) -> dict[str, Array]:
        return self._transfer.download({name: x.float() if x.is_floating_point() else x for name, x in tensors.items()})


@contextmanager
def _release_tensors_on_error() -> Iterator[None]:
    """Free a failed batch's tensors while the transfer is still locked, since the other session may need the memory."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        traceback.clear_frames(error.__traceback__)
        raise


def _decode_first_rows(outputs: dict[str, Any]) -> dict[str, Tensor]:
    """Replace `Candidates` with up to ROWS_PER_IMAGE decoded rows per image on average, and per-image "counts"."""
    if "rows" not in outputs:
        return outputs
    keep_mask = outputs["rows"].keep_mask
    row_capacity = min(keep_mask.numel(), len(keep_mask) * ROWS_PER_IMAGE)
    return outputs | {"rows": _decode_row_range(outputs["rows"], 0, row_capacity), "counts": keep_mask.sum(1)}


def _decode_row_range(candidates: Candidates, start: int, end: int) -> Tensor:
    """Decode rows `start` to `end` (exclusive) of those that `keep_mask` selects. Any excess rows are padding.

    This is an order-preserving top-k of the mask, so score ties break as on the CPU, and a crowded image can use the
    capacity that other images leave unused.
    """
    ranks = candidates.keep_mask.flatten().cumsum(0)
    requested_ranks = torch.arange(start + 1, end + 1, device=ranks.device)
    flat_indices = torch.searchsorted(ranks, requested_ranks).clamp(max=len(ranks) - 1)
    candidates_per_image = candidates.keep_mask.shape[1]
    return candidates.decode_rows(flat_indices // candidates_per_image, flat_indices % candidates_per_image)
