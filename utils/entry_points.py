"""The interface that the top-level scripts import."""

import os
from collections.abc import Iterator
from typing import Any

from .api.detector import LoadedDetector, validate_option_names
from .api.results import ImageDetections as Detections
from .api.results import StreamResult as Result
from .cli.job import DetectionJob
from .cli.parser import OptionParser, run_with_exit_status
from .cli.progress import Summary, configure_console
from .concurrency.cpu_limits import resolve_thread_count
from .concurrency.scheduler import is_graph_capture_safe
from .config.options import Options
from .core import log
from .core.errors import InputError, OutputError, UsageError
from .engine.engine import ModelLoader
from .preprocess.model_interface import ModelLike
from .quantization.record import QuantizableModelLike

__all__ = [
    "Detections", "InputError", "DetectionJob", "LoadedDetector", "ModelLike", "Options", "OutputError", "OptionParser",
    "QuantizableModelLike", "Result", "Summary", "UsageError", "validate_option_names", "configure_console",
    "run_with_exit_status", "log", "is_graph_capture_safe", "serve_gpu", "resolve_thread_count", "run_server",
    "apply_config_file", "read_run",
]  # fmt: skip


def apply_config_file(explicit_options: dict[str, Any]) -> dict[str, Any]:
    """Return `explicit_options` with any `config` entry replaced by the options in that file."""
    if explicit_options.get("config") is None:
        return {name: value for name, value in explicit_options.items() if name != "config"}
    from .cli.config_file import merge_config_file

    return merge_config_file(explicit_options)


def read_run(directory: str | os.PathLike[str]) -> Iterator[Result]:
    """Return a lazy iterator over the results in `directory`, of a run with `--save-json` or `--save-table`.

    Raises:
        UsageError: `directory` is not a run directory, or has neither table. During iteration, a table is corrupt.
    """
    from .api import run_reader

    return run_reader.read_run(directory)


def run_server(options: Options, load_model: ModelLoader) -> int:
    from .serving import command

    return command.run_server(options, load_model)


def serve_gpu(load_model: ModelLoader) -> None:
    """Run the worker process of one GPU in a multi-GPU run."""
    from .distributed.gpu_processes import run_gpu_worker

    run_gpu_worker(load_model)
