"""The dashboard's HTTP server, which runs on its own thread, and the Prometheus metrics.

All cameras share one WebSocket, since a browser opens only six connections per server. A client requests the next set
of frames after displaying the previous one, so a slow client skips frames and nothing is queued.
"""

import asyncio
import json
import math
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib.resources import files
from typing import Any

from aiohttp import web

from ..core.errors import InputError
from ..core.text import escape_unprintable
from ..core.types import Array
from .access import AccessControl
from .dashboard_state import DashboardState
from .frame_history import MAX_GRID_PREVIEW_SIDE, MAX_PREVIEW_SIDE, encode_preview
from .middleware import NULL_LOGGER, create_access_middleware

METRICS_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
LABEL_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})
# By metric name: the key in a source's status, the label names of its nesting levels, and the help text
METRICS = {
    "up": ("up", (), "Whether the source is sending frames."),
    "frames_total": ("frames", (), "Frames processed."),
    "frames_per_second": ("rate", (), "Recent frames processed per second."),
    "dropped_frames_total": ("dropped", (), "Frames replaced by a newer one before processing."),
    "gaps_total": ("gaps", (), "Times that the connection was lost."),
    "events_total": ("events", (), "Events started."),
    "objects": ("counts", ("class",), "Objects in the latest frame."),
    "region_objects": ("regions", ("region",), "Objects inside a region in the latest frame."),
    "crossings_total": ("crossings", ("line", "direction", "class"), "Crossings of a line."),
}


def format_metrics(sources: Sequence[dict[str, Any]]) -> bytes:
    lines = []
    for name, (key, label_names, description) in METRICS.items():
        metric_type = "counter" if name.endswith("_total") else "gauge"
        lines += [f"# HELP lookonce_{name} {description}", f"# TYPE lookonce_{name} {metric_type}"]
        for source in sources:
            label = source["source"] if source["live"] else "files"  # one series per file would be unbounded
            for path, value in _flatten_values(source[key], (label,)):
                pairs = zip(("source", *label_names), path, strict=True)
                labels = ",".join(f'{label}="{text.translate(LABEL_ESCAPES)}"' for label, text in pairs)
                lines.append(f"lookonce_{name}{{{labels}}} {value}")
    return "\n".join([*lines, ""]).encode(errors="replace")


def _flatten_values(value: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], float]]:
    if isinstance(value, dict):
        for key, nested_value in value.items():
            yield from _flatten_values(nested_value, (*path, key))
    else:
        yield path, int(value) if isinstance(value, bool) else value


SCRIPTS = ("page.js", "connection.js", "dom.js", "events.js", "frames.js", "shapes.js")
STATIC_CONTENT_TYPES = {"": "text/html", "page.css": "text/css"} | dict.fromkeys(SCRIPTS, "text/javascript")
RUN_ENDED_CODE, CLOSE_TIMEOUT_SECONDS = 4000, 0.5  # the WebSocket close code that connection.js expects
HEARTBEAT_SECONDS = 20.0  # ping interval, to detect dead connections


class DashboardServer:
    def __init__(self, state: DashboardState, access: AccessControl, listener: socket.socket) -> None:
        self._state, self._access, self._listener = state, access, listener
        self._loop = asyncio.SelectorEventLoop()  # Windows' default loop replaces the signal wakeup fd
        self._frames_ready, self._stop_event = asyncio.Event(), asyncio.Event()
        self._encoded_frames: dict[int, tuple[Array, bytes]] = {}  # by panel index: the image and its message
        self.websockets: set[web.WebSocketResponse] = set()  # one per open browser tab
        self.waiting_count = 0  # clients that are waiting for a frame
        self.had_viewer = False
        self.metrics_opened_at = -math.inf  # time.monotonic() of a browser's last /metrics request

    def run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._serve())

    def notify_frames_ready(self) -> None:
        """Wake the clients that are waiting for frames. Thread-safe."""
        self._loop.call_soon_threadsafe(self._frames_ready.set)

    def stop(self) -> None:
        """Make `run` return. Thread-safe."""
        self._loop.call_soon_threadsafe(self._stop_event.set)

    async def _serve(self) -> None:
        app = web.Application(middlewares=[create_access_middleware(self._access, self._listener.getsockname()[1])])
        app.router.add_get("/live", self._handle_websocket)
        app.router.add_get("/status", self._handle_status)
        app.router.add_get("/metrics", self._handle_metrics)
        app.router.add_get("/events/{number:[0-9]{1,12}}/{part:clip|snapshot}", self._handle_event_file)
        app.router.add_get("/frames/{index:[0-9]{1,12}}", self._handle_frame)
        for name in STATIC_CONTENT_TYPES:
            app.router.add_get(f"/{name}", self._handle_static)
        runner = web.AppRunner(
            app, access_log=None, logger=NULL_LOGGER, shutdown_timeout=0.1, handler_cancellation=True
        )
        await runner.setup()
        await web.SockSite(runner, self._listener).start()
        await self._stop_event.wait()
        self._state.history.cancel_loading()
        with suppress(TimeoutError):
            close_tasks = asyncio.gather(*(websocket.close(code=RUN_ENDED_CODE) for websocket in self.websockets))
            await asyncio.wait_for(close_tasks, CLOSE_TIMEOUT_SECONDS)
        await runner.cleanup()

    async def _handle_static(self, request: web.Request) -> web.Response:
        name = request.path[1:]
        body = (files(__package__) / "static" / (name or "index.html")).read_bytes()
        return web.Response(body=body, content_type=STATIC_CONTENT_TYPES[name], charset="utf-8")

    async def _handle_status(self, request: web.Request) -> web.Response:
        return web.json_response(self._state.get_status())

    async def _handle_metrics(self, request: web.Request) -> web.Response:
        if "text/html" in request.headers.get("Accept", ""):
            self.metrics_opened_at = time.monotonic()
        body = format_metrics(self._state.get_source_statuses())
        return web.Response(body=body, headers={"Content-Type": METRICS_CONTENT_TYPE})

    async def _handle_event_file(self, request: web.Request) -> web.FileResponse:
        path = self._state.events.find_media(int(request.match_info["number"]), request.match_info["part"])
        if path is None:
            raise web.HTTPNotFound
        return web.FileResponse(path)

    async def _handle_frame(self, request: web.Request) -> web.Response:
        """A JPEG of an entry of the history. The X-Frame header has its source, frame index and time as JSON."""
        history, index = self._state.history, int(request.match_info["index"])
        entries = history.entries
        if index >= len(entries):
            raise web.HTTPNotFound(text=f"index must be below {len(entries)}, got {index}")
        entry = entries[index]
        try:
            jpeg = await asyncio.to_thread(history.load_preview, entry)
        except InputError as error:
            raise web.HTTPNotFound(text=escape_unprintable(f"{entry.input.label}: {error}")) from None
        description = {"source": entry.input.label, "index": entry.frame_index, "time": entry.time}
        return web.Response(body=jpeg, content_type="image/jpeg", headers={"X-Frame": json.dumps(description)})

    async def _handle_websocket(self, request: web.Request) -> web.WebSocketResponse:
        """Answer each message with the new frames (a 2-byte panel index and a JPEG each), then the text "done"."""
        websocket = web.WebSocketResponse(heartbeat=HEARTBEAT_SECONDS, compress=False, max_msg_size=1024)
        await websocket.prepare(request)
        sent_messages: dict[int, bytes] = {}
        self.websockets.add(websocket)
        self.had_viewer = True
        try:
            with suppress(ConnectionError):
                async for _ in websocket:
                    for panel_index, message in (await self._wait_for_frames(sent_messages)).items():
                        await websocket.send_bytes(message)
                        sent_messages[panel_index] = message
                    await websocket.send_str("done")
        finally:
            self.websockets.discard(websocket)
        return websocket

    async def _wait_for_frames(self, sent_messages: dict[int, bytes]) -> dict[int, bytes]:
        """Return unsent frames, waiting up to 1 s for one. The timeout lets the caller detect a disconnect."""
        self.waiting_count += 1
        try:
            self._frames_ready.clear()
            if not self._encode_unsent_frames(sent_messages):
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._frames_ready.wait(), 1)
        finally:
            self.waiting_count -= 1
        return self._encode_unsent_frames(sent_messages)

    def _encode_unsent_frames(self, sent_messages: dict[int, bytes]) -> dict[int, bytes]:
        """Return the messages that differ from `sent_messages`. Each image is encoded once for all clients."""
        panels = self._state.panels
        for panel_index, image in enumerate([panel.annotated_image for panel in panels]):
            if image is not None and image is not self._encoded_frames.get(panel_index, (None,))[0]:
                jpeg = encode_preview(image, MAX_PREVIEW_SIDE if len(panels) == 1 else MAX_GRID_PREVIEW_SIDE)
                self._encoded_frames[panel_index] = image, panel_index.to_bytes(2) + jpeg
        return {
            panel_index: message
            for panel_index, (_, message) in self._encoded_frames.items()
            if sent_messages.get(panel_index) is not message
        }
