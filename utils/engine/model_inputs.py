"""Converts results to letterboxed model inputs, on the host or on the device."""

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

from ..concurrency.cpu_limits import CpuLimiter
from ..concurrency.ordered_map import ReserveMemory, skip_reservation
from ..core.types import Array
from ..postprocess.tiles import TilingInterruptedError
from ..postprocess.views import View
from ..sources.device_sources import DeferrableImageLoader, DeviceSource
from .fast_paths import FastPaths
from .image_batch import ImageBatch
from .result import FRAME_ERRORS, Result, mark_failed


def iter_model_inputs(
    results: Sequence[Result],
    batch_size: int,
    is_stopped: Callable[[], bool],
    needs_pixels: bool,
    cpu_limiter: CpuLimiter,
    fast_paths: FastPaths | None,
) -> Iterator[tuple[list[Result], Any]]:
    """Yield (results, model input): a letterboxed (n, height, width, 3) uint8 RGB batch, and each image's result."""
    if deferred := [result for result in results if result.device_source]:
        for batch_results, model_input in _preprocess_on_device(deferred, needs_pixels, cpu_limiter, fast_paths):
            yield batch_results, model_input
            on_device = set(batch_results)
            results = [result for result in results if result not in on_device]
    for batch_results, views in _batch_views(results, batch_size):
        if views[0] is not batch_results[0].views[0] and is_stopped():
            raise TilingInterruptedError("the run was stopped")
        with cpu_limiter:
            start = time.perf_counter()
            model_input = ImageBatch([result.image for result in batch_results]).letterbox(views)
            seconds = (time.perf_counter() - start) / len(views)
        for result in batch_results:
            result.timing.preprocess += seconds
        yield batch_results, model_input


def load_host_image(result: Result, reserve: ReserveMemory, cpu_limiter: CpuLimiter) -> Array:
    """Decode the frame of `result` on the host, and set and return its (height, width, 3) BGR image."""
    # Clearing `load` frees a decoded video frame once its pixels are converted.
    load, result.source_frame.load = result.source_frame.load, None
    assert load is not None
    image, corruption_message = cpu_limiter.run_decoder(load, reserve)
    result.image, result.error, result.device_source = image, result.error or corruption_message, None
    return image


def _preprocess_on_device(
    results: list[Result], needs_pixels: bool, cpu_limiter: CpuLimiter, fast_paths: FastPaths | None
) -> Iterator[tuple[list[Result], Any]]:
    """Yield the model input for the results that the device decodes, and decode the remaining ones on the host."""
    assert fast_paths
    results.sort(key=lambda result: result.views[0].letterbox.source_size)  # equal sizes share kernel launches
    loaders = [cast(DeferrableImageLoader, result.source_frame.load) for result in results]
    sources, start = [cast(DeviceSource, result.device_source) for result in results], time.perf_counter()
    images = fast_paths.load_images(loaders, sources, [result.views[0] for result in results])
    if decoded := [result for result, image in zip(results, images, strict=True) if image is not None]:
        batch = ImageBatch([image for image in images if image is not None], fast_paths.accelerator)
        try:
            model_input = batch.letterbox([result.views[0] for result in decoded])
            host_images = batch.to_host().images if needs_pixels else [None] * len(decoded)
        except RuntimeError as error:  # such as a lack of device memory
            fast_paths.record_failure(loaders[0].source_format, error)
        else:
            seconds = (time.perf_counter() - start) / len(decoded)
            for result, image in zip(decoded, host_images, strict=True):
                result.image, result.timing.preprocess = image, seconds
                result.source_frame.load = result.device_source = None
            del batch, images, loaders, sources
            yield decoded, model_input
    for result in results:
        try:
            if result.device_source:
                load_host_image(result, skip_reservation, cpu_limiter)
        except FRAME_ERRORS as error:
            mark_failed(result, error)


def _batch_views(results: Sequence[Result], batch_size: int) -> Iterator[tuple[list[Result], list[View]]]:
    """Yield (results, views) in order, in batches of one padded size and at most `batch_size` views."""
    pairs = ((result, view) for result in results for view in result.views)
    for _, same_size_pairs in itertools.groupby(pairs, lambda pair: pair[1].letterbox.padded_size):
        for batch in itertools.batched(same_size_pairs, batch_size):
            yield [result for result, _ in batch], [view for _, view in batch]
