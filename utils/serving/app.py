"""The HTTP server: routing, error responses, and graceful shutdown. Its event loop runs on one thread."""

import asyncio
import socket
from contextlib import suppress
from importlib.resources import files

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from ..concurrency.task_queue import QueueFullError
from ..core import log
from ..core.errors import InputError, UsageError, describe_error
from ..server.access import AccessControl
from ..server.middleware import NULL_LOGGER, SECURITY_HEADERS, create_access_middleware
from ..sources.images.limits import ImageTooLargeError
from . import deepstack_api, limits, yolov5_api
from .limits import ApiError, SharedMemoryBudget
from .native_api import NativeApi
from .openapi import build_openapi_document
from .parameters import replace_flag_names
from .service import InferenceService
from .uploads import UPLOAD_READER_KEY, UploadReader

STATIC_FILES = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
}
UPLOAD_BUDGET_BYTES, EXEMPT_UPLOAD_BYTES = 512 << 20, 2 << 20
SHUTDOWN_TRANSFER_SECONDS = 5.0  # for the uploads and responses that are under way at shutdown
DRAIN_POLL_SECONDS = 0.02
KEEPALIVE_SECONDS = 75.0  # above the 60 seconds of common reverse proxies
LISTEN_BACKLOG = 1024
CLIENT_CLOSED_STATUS = 499  # nginx's code; it appears only in /metrics


class InferenceServer:
    def __init__(self, service: InferenceService, access: AccessControl, listener: socket.socket) -> None:
        self._service, self._access, self._listener = service, access, listener
        self._loop, self._stop_event = asyncio.SelectorEventLoop(), asyncio.Event()
        self._upload_budget = SharedMemoryBudget(UPLOAD_BUDGET_BYTES, EXEMPT_UPLOAD_BYTES)
        self._active_readers: set[UploadReader] = set()  # one for each request whose handler is running
        self._check_access = create_access_middleware(access, listener.getsockname()[1], _read_form_token)

    def run(self) -> None:
        """Serve until `stop` is called and the accepted requests have their responses."""
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._serve())

    def stop(self) -> None:
        """Thread-safe, and may be called again."""
        self._service.status = "stopping"
        with suppress(RuntimeError):  # the loop is closed already
            self._loop.call_soon_threadsafe(self._stop_event.set)

    async def _serve(self) -> None:
        app = web.Application(middlewares=[self._handle_request])
        for api_class in (NativeApi, yolov5_api.Yolov5Api, deepstack_api.DeepStackApi):
            api_class(self._service).add_routes(app.router)
        app.router.add_get("/health", self._handle_health)
        app.router.add_get("/metrics", self._handle_metrics)
        app.router.add_get("/openapi.json", self._handle_openapi)
        for path in STATIC_FILES:
            app.router.add_get(path, self._handle_static)
        runner = web.AppRunner(
            app,
            access_log=None,
            logger=NULL_LOGGER,
            handler_cancellation=True,
            auto_decompress=False,
            keepalive_timeout=KEEPALIVE_SECONDS,
            shutdown_timeout=SHUTDOWN_TRANSFER_SECONDS / 2,  # aiohttp waits for it twice
        )
        await runner.setup()
        site = web.SockSite(runner, self._listener, backlog=LISTEN_BACKLOG)
        await site.start()
        await self._stop_event.wait()
        # asyncio fails on a connection that it has accepted but not yet set up when its server closes.
        self._loop.remove_reader(self._listener)
        await asyncio.sleep(DRAIN_POLL_SECONDS)
        await site.stop()
        # `cleanup` discards incoming data, so it must wait until the accepted uploads have arrived.
        while self._active_readers:
            for reader in self._active_readers:
                reader.shorten_timeout(SHUTDOWN_TRANSFER_SECONDS)
            await asyncio.sleep(DRAIN_POLL_SECONDS)
        await runner.cleanup()

    @web.middleware
    async def _handle_request(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Respond, and record the request in the metrics."""
        resource, metrics = request.match_info.route.resource, self._service.metrics
        route, status, start_time = resource.canonical if resource else "", CLIENT_CLOSED_STATUS, self._loop.time()
        try:
            response = await self._build_response(request, handler)
            if await _send_response(request, response):
                status = response.status
            return response
        finally:
            metrics.requests.labels(route or "other", status).inc()
            if status == 200:
                metrics.request_seconds.labels(route).observe(self._loop.time() - start_time)

    async def _build_response(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        is_yolov5 = request.path.startswith(yolov5_api.PATH_PREFIX)
        max_bytes = yolov5_api.MAX_BODY_BYTES if is_yolov5 else limits.MAX_BODY_BYTES
        with self._upload_budget.open_reservation() as reserve_bytes:
            reader = request[UPLOAD_READER_KEY] = UploadReader(request, max_bytes, reserve_bytes)
            self._active_readers.add(reader)
            try:
                # Health probes of container runtimes have no token.
                return await (handler(request) if request.path == "/health" else self._check_access(request, handler))
            except ConnectionError:
                return web.Response(status=CLIENT_CLOSED_STATUS)
            except Exception as error:
                return _build_error_response(request, error)
            finally:
                self._active_readers.remove(reader)
                del request[UPLOAD_READER_KEY]  # an idle connection must not keep its last upload

    async def _handle_health(self, request: web.Request) -> web.Response:
        if (status := self._service.status) == "ready":
            return web.json_response({"status": status})
        body = {"status": status, "error": f"the server is {status}"}
        return web.json_response(body, status=503, headers={"Retry-After": "1"})

    async def _handle_metrics(self, request: web.Request) -> web.Response:
        body = generate_latest(self._service.metrics.registry)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    async def _handle_openapi(self, request: web.Request) -> web.Response:
        return web.json_response(build_openapi_document(self._service, self._access))

    async def _handle_static(self, request: web.Request) -> web.Response:
        filename, content_type = STATIC_FILES[request.path]
        body = (files(__package__) / "static" / filename).read_bytes()
        return web.Response(body=body, content_type=content_type, charset="utf-8")


async def _read_form_token(request: web.Request) -> str:
    """DeepStack's clients send their key in the body. No other route reads a body before the access check."""
    is_deepstack = request.path.startswith(deepstack_api.PATH_PREFIX)
    return await request[UPLOAD_READER_KEY].read_api_key() if is_deepstack else ""


async def _send_response(request: web.Request, response: web.StreamResponse) -> bool:
    """Return whether the kernel took all of `response`. A client that does not read it is disconnected."""
    if (transport := request.transport) is None:
        return False
    transport.set_write_buffer_limits(0)  # so that no bytes remain buffered at shutdown
    try:
        async with asyncio.timeout(limits.TRANSFER_TIMEOUT_SECONDS):
            await response.prepare(request)
            await response.write_eof()
    except (TimeoutError, ConnectionError):
        transport.abort()
        return False
    return True


def _build_error_response(request: web.Request, error: Exception) -> web.Response:
    """Return `error` as JSON, in the format of the API that the request's path belongs to."""
    message, headers = describe_error(error), dict(SECURITY_HEADERS)
    match error:
        case ApiError():
            status = error.status
        case web.HTTPException():
            status, message = error.status, error.text or error.reason
            headers |= {name: error.headers[name] for name in ("Allow", "WWW-Authenticate") if name in error.headers}
        case QueueFullError() | MemoryError():
            status, message = 503, f"the server is overloaded: {message}"
        case InputError():
            status = 413 if isinstance(error, ImageTooLargeError) else 400
            message = f"image: {replace_flag_names(message)}"
        case UsageError():
            status, message = 400, replace_flag_names(message)
        case _:
            log.error(f"{request.method} {request.path} failed with {type(error).__name__}: {message}")
            status, message = 500, "internal error: see the server's log"
    if status == 503:
        headers["Retry-After"] = str(error.retry_after_seconds if isinstance(error, ApiError) else 1)
    if request.path.startswith(deepstack_api.PATH_PREFIX):
        message = deepstack_api.UNAUTHORIZED_MESSAGE if status == 401 else message
        return web.json_response({"success": False, "error": message, "code": status}, status=status, headers=headers)
    if status == 401 and request.path.startswith(yolov5_api.PATH_PREFIX):
        message = yolov5_api.UNAUTHORIZED_MESSAGE
    return web.json_response({"error": message}, status=status, headers=headers)
