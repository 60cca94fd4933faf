"""Mock observers of a run, on loopback: a webhook receiver and a dashboard client."""

import asyncio
import json
import re
import subprocess
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import aiohttp

STALL_SECONDS = 6  # longer than the webhook waits


def start_server(handler: type[BaseHTTPRequestHandler]) -> str:
    server = ThreadingHTTPServer(("127.0.0.1", 0), type("Quiet", (handler,), {"log_message": lambda *_: None}))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}"


def start_webhook_receiver(choose_response: Callable[[], str] = lambda: "accept") -> tuple[str, list[dict[str, Any]]]:
    """Return its URL and the accepted messages. `choose_response` returns "accept", "fail" or "stall" per request."""
    messages = []

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            message, choice = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), choose_response()
            if choice == "stall":
                return time.sleep(STALL_SECONDS)
            if choice == "accept":
                messages.append(message)
            self.send_response(200 if choice == "accept" else 503)
            self.end_headers()

    return start_server(Receiver), messages


def wait_for_page_url(log_path: Path, process: subprocess.Popen[bytes]) -> str:
    while not (match := re.search(r"The page is at (\S+)\n", log_path.read_text())):
        if process.poll() is not None:
            raise SystemExit(log_path.read_text())
        time.sleep(0.1)
    return match[1]


def start_viewer(url: str) -> list[int]:
    """Send the requests of an open dashboard until the run ends. The returned list holds the frame count."""
    frame_counter = [0]

    async def watch() -> None:
        with suppress(aiohttp.ClientError, ConnectionError):
            async with aiohttp.ClientSession() as session, session.ws_connect(url + "live") as live:
                last_poll_time = 0.0
                await live.send_str("more")
                async for message in live:
                    if message.type is aiohttp.WSMsgType.BINARY:
                        frame_counter[0] += 1
                        continue
                    await live.send_str("more")
                    if time.monotonic() - last_poll_time > 1:
                        last_poll_time = time.monotonic()
                        await (await session.get(url + "status")).read()

    threading.Thread(target=asyncio.run, args=(watch(),), daemon=True).start()
    return frame_counter
