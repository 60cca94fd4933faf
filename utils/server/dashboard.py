"""The dashboard's lifecycle within a run."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from ..concurrency.scheduler import start_daemon_thread
from ..config.converters import HostPort
from ..core import log
from ..core.errors import UsageError, import_extra
from ..sinks.base import FrameOutput
from .access import TOKEN_ENV_VAR, AccessControl, create_listener
from .dashboard_state import DashboardState

# Heuristics
MAX_UPDATES_PER_SECOND = 15  # per camera
MAX_TOTAL_FRAMES_PER_SECOND = 24  # across all cameras
# After a run on files, the server waits this long for the first client, or for a client to reconnect.
FIRST_VIEWER_TIMEOUT_SECONDS, RELOAD_TIMEOUT_SECONDS = 60.0, 3.0


class Dashboard:
    """The constructor only validates `address` and the token. `serve_in_background` starts the server."""

    def __init__(self, address: HostPort, quiet: bool) -> None:
        import_extra("aiohttp", "web", "--web")
        self._address, self._access = address, AccessControl(address)
        if quiet and self._access.is_token_generated:
            raise UsageError(f"--quiet would hide the token that --web generates: set one in {TOKEN_ENV_VAR}")
        create_listener(address).close()
        self._next_update_time = -math.inf

    @contextmanager
    def serve_in_background(self, state: DashboardState) -> Iterator[None]:
        from .app import DashboardServer

        with create_listener(self._address) as listener, ExitStack() as stack:
            url = self._access.format_url(listener.getsockname()[1])
            self._state, self._server = state, DashboardServer(state, self._access, listener)
            stack.callback(state.history.close)
            stack.callback(start_daemon_thread(self._server.run).join)
            stack.callback(self._server.stop)
            log.info(f"The page is at {url}")
            yield

    def show(self, output: FrameOutput) -> None:
        self._state.add_frame(output)

    def poll(self) -> None:
        """Render the latest frames if a client is waiting for them."""
        now = self._state.polled_at = time.monotonic()
        if self._server.waiting_count and now >= self._next_update_time and self._state.render_pending():
            self._next_update_time = now + max(
                1 / MAX_UPDATES_PER_SECOND, len(self._state.panels) / MAX_TOTAL_FRAMES_PER_SECOND
            )
            self._server.notify_frames_ready()

    def wait_for_viewers(self, signals: Sequence[int]) -> None:
        """Keep serving while a client is connected, since a short file ends before a region can be drawn on it.

        Returns early when the signal handler appends to `signals`.
        """
        self._state.is_finished = True
        log.info(
            f"The page is served while open in a browser, or else for {FIRST_VIEWER_TIMEOUT_SECONDS:.0f}s; Ctrl-C exits"
        )
        last_open_time = time.monotonic()
        while not signals:
            self.poll()
            time.sleep(0.05)
            # A tab that navigated from the page to /metrics may go back to it.
            may_return = self._server.metrics_opened_at > last_open_time - RELOAD_TIMEOUT_SECONDS
            timeout = (
                RELOAD_TIMEOUT_SECONDS if self._server.had_viewer and not may_return else FIRST_VIEWER_TIMEOUT_SECONDS
            )
            if self._server.websockets:
                last_open_time = time.monotonic()
            elif time.monotonic() - last_open_time > timeout:
                return
