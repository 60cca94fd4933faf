"""Detect objects in images, videos and cameras: a faster replacement for YOLOv5's detect.py."""

import gc
import os
import signal
import sys
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

if __name__ == "__main__":  # as a command, tune the process before the libraries load
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy's and OpenCV's BLAS threads would only busy-wait
    gc.disable()  # imports allocate many objects and almost no garbage

if TYPE_CHECKING or not __package__:
    from models import api as models
    from utils import entry_points as utils
else:
    from .models import api as models
    from .utils import entry_points as utils

if TYPE_CHECKING:
    from models.quantization import QuantizableModel

    _PROTOCOL_CHECK: type[utils.QuantizableModelLike] = QuantizableModel  # for mypy: `load_model` with `int8`

Detections = utils.Detections
Options = utils.Options
Result = utils.Result
Summary = utils.Summary
read_run = utils.read_run
InputError = utils.InputError
ModelError = models.ModelError
OutputError = utils.OutputError
UsageError = utils.UsageError


def load_model(options: Options, concurrency: int = 1, use_cache: bool = False) -> utils.ModelLike:
    """Load the model that `options` names, for `concurrency` images in flight. Raises ModelError on failure.

    With `use_cache`, repeated calls to `run`, or the shards of a Ray worker, load it only once.
    """
    threads = utils.resolve_thread_count(options.threads)
    runtime_config = models.RuntimeConfig.from_options(
        options, threads=threads, concurrency=concurrency, can_capture_graphs=utils.is_graph_capture_safe
    )
    return (models.load_model_cached if use_cache else models.load_model)(options.weights, runtime_config)


class Detector(utils.LoadedDetector):
    """A model that is loaded once and called many times. Takes the keywords of `run`; output options are ignored."""

    def __init__(self, weights: Any = None, **options: Any) -> None:
        utils.validate_option_names(options)
        parsed_options = Options(weights, **options)
        if parsed_options.replay:
            raise UsageError("a Detector runs a model: replay a run with run(replay=...)")
        super().__init__(load_model(parsed_options), parsed_options)


def run(*arguments: Any, **options: Any) -> Summary:
    """Run detection as the command does. Keywords are its options, as in `run(weights=..., conf_thres=0.4)`."""
    if "config" in options:  # positional arguments take precedence over the file too
        options = dict(zip(Options.__dataclass_fields__, arguments, strict=False), **options)
        arguments, options = (), utils.apply_config_file(options)
    utils.validate_option_names(options)
    summary = _run_job(*arguments, **options)
    if summary.signal:
        signal.raise_signal(summary.signal)  # outputs are finalized, so propagate the signal to the caller
    return summary


def _run_job(*arguments: Any, **keywords: Any) -> Summary:
    options = Options(*arguments, **keywords)
    explicit_options = [name for name, value in keywords.items() if value is not None]
    if options.serve:
        raise UsageError("serve is only for the command line: run `lookonce --serve PORT`")
    with utils.configure_console(options) as echo:
        summary = utils.DetectionJob(
            options,
            partial(load_model, use_cache=True),
            explicit_options,
            models.ModelConfig,
            models.query_free_gpu_bytes,
        ).run(echo)
        for weights in options.weights if options.update and not summary.signal else ():
            utils.log.info(models.strip_optimizer(weights))
    return summary


def serve_gpu() -> None:
    """Run one worker process of `--device 0,1`."""
    utils.serve_gpu(load_model)


def _run_command(keywords: dict[str, Any]) -> int:
    keywords = utils.apply_config_file(keywords)
    if "serve" not in keywords:
        return _run_job(**keywords).exit_status
    with utils.configure_console(options := Options(**keywords)):
        return utils.run_server(options, load_model)


def main(arguments: Sequence[str] | None = None) -> int:
    return utils.run_with_exit_status(
        lambda: _run_command(utils.OptionParser(__doc__).parse_options(arguments)), ModelError
    )


if __name__ == "__main__":
    gc.freeze()
    gc.enable()
    status = main()
    if "triton" not in sys.modules:  # torchvision imports Triton, which would report frozen objects as leaks
        gc.freeze()  # every output is closed, so skip garbage collection at interpreter exit
    sys.exit(status)
