"""Sharding for Ray workers and GPU processes. Each worker runs the standard engine on shards of the input files.

Workers write per-input files directly to the run directory, at paths that the driver has assigned, so processing a
shard is idempotent. Only the driver writes the journal and the tables.
"""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from ..concurrency.cpu_limits import resolve_thread_count
from ..config.options import Options
from ..core import log
from ..core.errors import OutputError
from ..engine.engine import Engine, ModelLoader
from ..quantization import selection
from ..quantization.record import Calibration
from ..sources.frame import InputItem
from ..sources.images.decoder_warnings import disable_decoder_warnings

# Heuristics: a shard amortizes its transfer, and is cheap to repeat when a worker dies.
CPU_SHARD_SIZE, GPU_SHARD_SIZE = 32, 512  # images
PACKAGE_PREFIX = __name__.partition("utils.")[0]  # "lookonce." once installed, and nothing in a checkout


class WorkerConfig(NamedTuple):
    """The configuration with which a worker reproduces the driver's results."""

    options: Options
    weight_digests: dict[Path, str]  # each file's SHA-256
    calibration: Calibration | None
    fast_paths: tuple[str, ...] = ()  # optimizations with a load time that this job amortizes

    def with_device(self, device: str, threads: int) -> "WorkerConfig":
        """Return one worker's configuration. Paths become absolute, since its working directory may differ."""
        paths: dict[str, Any] = {
            name: _to_absolute_path(getattr(self.options, name)) for name in ("source", "data", "font", "trust_cert")
        }
        paths["weights"] = tuple(str(path.absolute()) for path in self.weight_digests)
        options = replace(self.options, **paths, device=device, threads=threads, duration=None, ray=None)
        return self._replace(options=options)

    def create_engine(self, load_model: ModelLoader) -> Engine:
        """Set up the worker's process and return its engine. Raises OutputError if its weights differ."""
        disable_decoder_warnings()
        model = load_model(self.options, resolve_thread_count(self.options.threads))
        expected, actual = list(self.weight_digests.values()), list(model.weight_digests.values())
        if actual != expected:
            raise OutputError(
                f"weights checksum mismatch on a worker for {self.options.weights[0]}: "
                f"expected {', '.join(expected)}, got {', '.join(actual)}"
            )
        with log.suppress_logs_below(logging.ERROR):  # the driver has logged the warnings about these options
            engine = Engine(selection.apply_calibration(model, self.calibration), self.options)
        engine.enable_fast_paths(*self.fast_paths)
        return engine


def parse_gpu_ids(device: str) -> list[str]:
    """Return the distinct GPU indices in a `--device` value, or an empty list for a name such as "cpu"."""
    normalized = device.lower().replace("cuda:", "").replace(" ", "")
    return list(dict.fromkeys(re.findall(r"\d+", normalized))) if re.fullmatch(r"[\d,]+", normalized) else []


def split_into_shards(inputs: Sequence[InputItem], max_shard_size: int, worker_count: int) -> Iterator[list[InputItem]]:
    """Yield consecutive shards of `inputs`, each video alone. Shards shrink toward the end to balance the load."""
    start = 0
    while start < len(inputs):
        size = max(min(max_shard_size, (len(inputs) - start) // (2 * worker_count)), 1)
        shard = [item for item in inputs[start : start + size] if item.media_type == "image"] or [inputs[start]]
        yield shard
        start += len(shard)


def build_worker_environment() -> dict[str, str]:
    """Return the environment variables that let a worker import a checkout. An installed package needs none."""
    directories = [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "")]
    return {} if PACKAGE_PREFIX else {"PYTHONPATH": os.pathsep.join(filter(None, directories))}


def _to_absolute_path(path: str | None) -> str | None:
    return os.path.abspath(path) if path and os.path.exists(path) else path
