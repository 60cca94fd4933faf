"""`--serve`, from the options to the exit status."""

import os
import warnings
from contextlib import ExitStack, closing
from dataclasses import fields

from ..analytics.regions import validate_camera_references
from ..concurrency.scheduler import start_daemon_thread
from ..concurrency.signals import handle_stop_signals
from ..config.options import Options, format_flag
from ..core import log
from ..core.errors import UsageError, import_extra
from ..engine.engine import Engine, ModelLoader
from ..postprocess.task_constraints import validate_task_options
from ..quantization import selection
from ..server.access import TOKEN_ENV_VAR, AccessControl, create_listener
from ..visualization.fonts import validate_font
from .parameters import REQUEST_OPTIONS

YOLOV5_TOKEN_ENV_VAR = "API_KEY"
SERVER_OPTIONS = (
    *REQUEST_OPTIONS, "serve", "weights", "data", "device", "augment", "half", "dnn", "task", "backend", "threads",
    "batch_size", "int8", "calibrate", "decoder_layers", "line_thickness", "hide_labels", "hide_conf", "show_counts",
    "font", "quiet", "nosave",
)  # fmt: skip
SIGNAL_POLL_SECONDS = 0.5  # Python runs signal handlers only while the main thread is awake


def validate_server_options(options: Options) -> None:
    """Raise UsageError for an option that would have no effect on the server."""
    for option in fields(options):
        if option.name not in SERVER_OPTIONS and getattr(options, option.name) != option.default:
            raise UsageError(
                f"--serve cannot be combined with {format_flag(option.name)}: "
                "the server takes single images from requests, and saves nothing"
            )
    validate_camera_references(options, ())
    if options.font:
        validate_font(options.font)


def run_server(options: Options, load_model: ModelLoader) -> int:
    """Serve on `options.serve` until a stop signal arrives, and return the exit status."""
    assert options.serve
    validate_server_options(options)
    import_extra("prometheus_client", "web", "--serve")
    aiohttp = import_extra("aiohttp", "web", "--serve")
    from .app import InferenceServer
    from .service import InferenceService

    for category in (aiohttp.BadContentDispositionHeader, aiohttp.BadContentDispositionParam):
        warnings.simplefilter("ignore", category)  # the client gets a 400 instead
    uses_yolov5_key = os.environ.get(YOLOV5_TOKEN_ENV_VAR) and not os.environ.get(TOKEN_ENV_VAR)
    access = AccessControl(options.serve, YOLOV5_TOKEN_ENV_VAR if uses_yolov5_key else TOKEN_ENV_VAR)
    if options.quiet and access.is_token_generated:
        raise UsageError(f"--quiet would hide the token that --serve generates: set {TOKEN_ENV_VAR}")
    with ExitStack() as stack:
        listener = stack.enter_context(create_listener(options.serve, "--serve"))
        url = access.format_url(listener.getsockname()[1])
        model = load_model(options, 1)
        validate_task_options(options, model.config.task)
        model = selection.apply_calibration(model, selection.resolve_calibration(model, options))
        service = stack.enter_context(closing(InferenceService(Engine(model, options))))
        server = InferenceServer(service, access, listener)
        signals = stack.enter_context(handle_stop_signals(server.stop))
        thread = start_daemon_thread(server.run)
        stack.callback(server.stop)
        service.warm_up()
        if not signals:
            service.status = "ready"
            log.info(f"Serving {service.model_name} ({model.description}) at {url}")
        while thread.is_alive():
            thread.join(SIGNAL_POLL_SECONDS)
    return 0 if signals else 1
