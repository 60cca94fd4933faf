"""GPU implementations of host stages. Each path is verified against the host's output on first use."""

import itertools
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

import numpy as np

from ..concurrency.ordered_map import skip_reservation
from ..core import log
from ..core.errors import UsageError, describe_error
from ..core.types import Array
from ..postprocess.views import View
from ..preprocess.model_interface import AcceleratorLike
from ..sources.device_sources import DeferrableImageLoader, DeviceSource, JpegSource, TensorSource, YuvSource
from ..sources.frame import InputItem
from ..sources.images.baseline_jpeg import END_OF_IMAGE, is_intact_jpeg
from .image_batch import ImageBatch

FAST_PATHS_ENV_VAR = "LOOKONCE_GPU_PATHS"
FAST_PATH_NAMES = ("jpeg", "yuv", "tensor", "masks", "kernels")
DEFAULT_FAST_PATHS: frozenset[str] = frozenset()
MAX_MEAN_DIFFERENCE = 2.0  # of 255, in the letterboxed input. Chroma upsampling and rounding differ by under 1.
MAX_CONSECUTIVE_FAILURES = 3  # one file that the decoder rejects fails its whole batch
MIN_BYTES_FOR_DEVICE_JPEG, MIN_IMAGES_FOR_KERNELS = 1 << 30, 50_000  # job sizes that amortize the load time
TIMING_SAMPLE_FILES, TIMING_SAMPLE_BYTES = 32, 16 << 20
LUMA_WEIGHTS = {1: (0.2126, 0.0722), 4: (0.3, 0.11), 7: (0.212, 0.087), 9: (0.2627, 0.0593)}  # red, blue; by colorspace
BT601_WEIGHTS = 0.299, 0.114


def get_forced_paths() -> set[str] | None:
    """Return the paths that `LOOKONCE_GPU_PATHS` forces for every job and device, or None if it is unset."""
    if (text := os.environ.get(FAST_PATHS_ENV_VAR)) is None:
        return None
    names = set(text.replace(",", " ").split()) - {"none"}
    if not names.issubset(FAST_PATH_NAMES):
        raise UsageError(f"{FAST_PATHS_ENV_VAR} must be none or a list of {', '.join(FAST_PATH_NAMES)}, got {text!r}")
    return names


def choose_bulk_paths(inputs: Sequence[InputItem]) -> tuple[str, ...]:
    """Return the slow-loading paths whose load time `inputs` amortize, estimated from a sample of 16 files."""
    sample = inputs[:: len(inputs) // 16 + 1]
    sample_bytes = sum(sum(item.get_file_signature()[:1]) for item in sample if item.media_type == "image")
    has_many_bytes = sample_bytes * len(inputs) > MIN_BYTES_FOR_DEVICE_JPEG * len(sample)
    return ("jpeg",) * has_many_bytes + ("kernels",) * (len(inputs) >= MIN_IMAGES_FOR_KERNELS)


class FastPaths:
    """The enabled paths of one model. A path that fails or mismatches is disabled with one log line. Thread-safe."""

    def __init__(self, accelerator: AcceleratorLike, core_count: int) -> None:
        self.accelerator, self._core_count = accelerator, core_count
        forced_paths = get_forced_paths()
        self._is_forced = forced_paths is not None
        self._available = (
            set(DEFAULT_FAST_PATHS if accelerator.is_gpu else ()) if forced_paths is None else forced_paths
        )
        self.enabled: set[str] = set()
        self._verified: set[str] = set()
        self._failure_counts: Counter[str] = Counter()
        self._lock = threading.RLock()
        self.enable(("yuv", "tensor", "jpeg", "kernels") if self._is_forced else ("yuv", "tensor"))

    def enable(self, names: Iterable[str]) -> None:
        """Enable the available paths among `names`. `jpeg` and `kernels` each take a second or more to load."""
        with self._lock:
            for name in [name for name in names if name in self._available]:
                self._available.remove(name)
                try:
                    if name == "kernels":
                        self.accelerator.enable_fused_kernels()
                    elif name == "jpeg":
                        self.accelerator.load_jpeg_decoder()
                    elif name == "masks":
                        self.accelerator.retains_prototypes = True
                    self.enabled.add(name)
                except Exception as error:  # Triton raises many types where it lacks a compiler or a build
                    self._disable(name, describe_error(error))

    def load_images(
        self, loaders: Sequence[DeferrableImageLoader], sources: Sequence[DeviceSource], views: Sequence[View]
    ) -> list[Any | None]:
        """Turn sources of one format into device images. An entry is None if the host must load that image."""
        name = loaders[0].source_format
        try:
            if name not in self._verified:
                with self._lock:
                    if name in self.enabled and name not in self._verified:
                        self._verify(loaders[0], sources, views[0])
            if name in self.enabled:
                images = self._convert(sources)
                self._failure_counts[name] = 0
                return images
        except RuntimeError as error:
            self.record_failure(name, error)
        return [None] * len(sources)

    def record_failure(self, name: str, error: Exception) -> None:
        with self._lock:
            self._failure_counts[name] += 1
            if name in self.enabled and self._failure_counts[name] >= MAX_CONSECUTIVE_FAILURES:
                self._disable(name, describe_error(error))

    def _convert(self, sources: Sequence[DeviceSource]) -> list[Any | None]:
        if isinstance(sources[0], TensorSource):
            return [source.tensor for source in cast(Sequence[TensorSource], sources)]
        if isinstance(sources[0], JpegSource):
            return self._decode_jpegs(cast(Sequence[JpegSource], sources))
        images: list[Any | None] = []
        for (_, *colors), group in itertools.groupby(
            cast(Sequence[YuvSource], sources), lambda source: (source.size, source.colorspace, source.is_full_range)
        ):
            images += self.accelerator.convert_yuv420(
                [source.planes for source in group], *compute_yuv_transform(*colors)
            )
        return images

    def _decode_jpegs(self, sources: Sequence[JpegSource]) -> list[Any | None]:
        """Decode on the device, which reports no corruption. A truncated scan leaves repeated blocks: check those files
        on the host.
        """
        images, corners = self.accelerator.decode_jpegs(
            [source.data for source in sources], [source.orientation for source in sources]
        )
        steps = corners[..., 16:].astype(np.int16) - corners[..., :16]
        is_suspect = ~np.ptp(steps, axis=2).any(1)
        rows = zip(images, sources, is_suspect.tolist(), strict=True)
        return [None if is_suspect and not is_intact_jpeg(source.data) else image for image, source, is_suspect in rows]

    def _verify(self, loader: DeferrableImageLoader, sources: Sequence[DeviceSource], view: View) -> None:
        name, source, [image] = loader.source_format, sources[0], self._convert(sources[:1])
        if image is None:  # a corrupt file cannot be the reference, so the next batch verifies the path
            raise RuntimeError("the first file of the batch is corrupt")
        start = time.perf_counter()
        expected = ImageBatch([loader(skip_reservation)[0]]).letterbox([view])
        host_seconds = time.perf_counter() - start
        actual = ImageBatch([image], self.accelerator).letterbox([view]).numpy(force=True)
        if (difference := np.abs(actual.astype(np.int16) - expected).mean()) > MAX_MEAN_DIFFERENCE:
            self._disable(name, f"mean pixel error is {difference:.1f}, expected at most {MAX_MEAN_DIFFERENCE:g}")
        elif isinstance(source, JpegSource):
            if not self._rejects_truncated_scan(source):
                self._disable(name, "the decoder does not detect a truncated scan")
            elif not self._is_forced and not self._is_faster_than_host(source, host_seconds):
                self.enabled.discard(name)  # as expected on a card without JPEG hardware
        self._verified.add(name)

    def _rejects_truncated_scan(self, source: JpegSource) -> bool:
        scan_end = source.data.find(END_OF_IMAGE, source.scan_offset)
        truncated = source.data[: (source.scan_offset + scan_end) // 2] + END_OF_IMAGE
        try:
            return self._decode_jpegs([source, source._replace(data=truncated)])[1] is None
        except RuntimeError:
            return True

    def _is_faster_than_host(self, source: JpegSource, host_seconds: float) -> bool:
        """Compare the device with half of the cores, since the other stages of the job need the rest."""
        sample = [source] * min(TIMING_SAMPLE_FILES, TIMING_SAMPLE_BYTES // len(source.data) + 1)
        device_seconds = min(_measure_seconds(lambda: self._decode_jpegs(sample)) for _ in range(3)) / len(sample)
        return device_seconds < host_seconds / max(self._core_count / 2, 1)

    def _disable(self, name: str, reason: str) -> None:
        self.enabled.discard(name)
        log.warning(f"the GPU path {name!r} is disabled, and the default path is used: {reason.splitlines()[0][:200]}")


def compute_yuv_transform(colorspace: int, is_full_range: bool) -> tuple[Array, Array]:
    """Return the (3, 3) matrix and (3,) offsets that convert 8-bit YUV to RGB, for FFmpeg's `colorspace` code."""
    red, blue = LUMA_WEIGHTS.get(colorspace, BT601_WEIGHTS)
    green = 1 - red - blue
    matrix = np.array([[1, 0, 1 - red], [1, -blue * (1 - blue) / green, -red * (1 - red) / green], [1, 1 - blue, 0]])
    matrix *= [1, 2, 2] if is_full_range else [255 / 219, 255 / 112, 255 / 112]
    offsets = -matrix @ [0 if is_full_range else 16, 128, 128]
    return matrix.astype(np.float32), offsets.astype(np.float32)


def _measure_seconds(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start
