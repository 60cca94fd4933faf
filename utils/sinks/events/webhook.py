"""`--webhook`: posting events from a background thread. The URL is a secret, so no part of it is logged."""

import itertools
import json
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any
from urllib.parse import urlsplit

from ...concurrency.scheduler import start_daemon_thread
from ...config.text_files import read_source_list
from ...core import log
from ...core.errors import InputError, UsageError
from ...core.redaction import REDACTED, split_credentials
from ...core.special_files import describe_special_path
from ...core.text import format_count
from ...net.client import HttpClient, HttpError
from ...net.tls import TlsConfig
from ...sources.media_types import HTTP_URL_PATTERN
from .sink import has_event_ended

# Heuristics.
WEBHOOK_TIMEOUT_SECONDS = 5.0
WEBHOOK_RETRY_DELAYS_SECONDS = (0.5, 1.0, 2.0, 4.0, 8.0)  # seconds before each retry; the last one repeats
MAX_QUEUED_MESSAGES = 1000  # beyond this, the oldest are dropped
DRAIN_TIMEOUT_SECONDS = 60.0  # the end of a run waits this long for each delivery: enough for a receiver to restart
SHUTDOWN_TIMEOUT_SECONDS = 3.0  # the same after a signal
SHUTDOWN_RETRY_SECONDS = 0.5  # seconds between retries at the end of a run
RETRYABLE_STATUSES = (408, 425, 429)  # in addition to 5xx


def resolve_webhook_url(url_or_path: str) -> tuple[str, str]:
    """Return the URL and its hostname, given an HTTP URL or a file with one. Raises UsageError otherwise."""
    try:
        is_file = not HTTP_URL_PATTERN.match(url_or_path) and not describe_special_path(url_or_path)
        (url,) = read_source_list(url_or_path) if is_file else [url_or_path.strip()]
        parts = urlsplit(split_credentials(url)[1])
        if HTTP_URL_PATTERN.match(url) and parts.hostname and parts.port != 0:
            return url, parts.hostname
    except (UsageError, ValueError, OSError):
        pass
    raise UsageError("--webhook takes an http:// or https:// URL, or a file whose only line is one")


class WebhookClient:
    """Delivers messages sequentially, in order, with retries."""

    def __init__(self, url_or_path: str, trust_cert: str | None) -> None:
        self._url, self._host = resolve_webhook_url(url_or_path)
        self._client = HttpClient(TlsConfig.from_file(trust_cert))
        self._client.timeout = WEBHOOK_TIMEOUT_SECONDS
        self._queue: deque[bytes] = deque(maxlen=MAX_QUEUED_MESSAGES)
        self._condition = threading.Condition()
        self._close_event, self._is_aborted = threading.Event(), False
        self._thread: threading.Thread | None = None
        self._queued_count = self._delivered_count = 0
        self._last_error: str | None = None
        self.loss_message: str | None = None  # set by `close` if any message was not delivered

    def post_events(self, events: Sequence[dict[str, Any]]) -> None:
        """Queue `events` without blocking."""
        with self._condition:
            for event in events:
                self._queue.append(json.dumps({"type": "end" if has_event_ended(event) else "start", **event}).encode())
            self._queued_count += len(events)
            self._condition.notify()
        self._thread = self._thread or start_daemon_thread(self._run_delivery_loop)

    def close(self, is_interrupted: Callable[[], object] = lambda: False) -> None:
        """Wait while messages are being delivered. The timeout is short once `is_interrupted` returns true."""
        with self._condition:
            self._close_event.set()
            self._condition.notify()
        delivered_count, last_delivery_time, has_logged = self._delivered_count, time.monotonic(), False
        while self._thread and self._thread.is_alive():
            self._thread.join(0.1)
            if self._delivered_count != delivered_count:
                delivered_count, last_delivery_time = self._delivered_count, time.monotonic()
            idle_seconds = time.monotonic() - last_delivery_time
            if idle_seconds > (SHUTDOWN_TIMEOUT_SECONDS if is_interrupted() else DRAIN_TIMEOUT_SECONDS):
                break
            if idle_seconds > SHUTDOWN_TIMEOUT_SECONDS and not has_logged:
                has_logged = True
                log.info(f"Waiting up to {DRAIN_TIMEOUT_SECONDS:g} s for the webhook; Ctrl-C drops its messages")
        self._is_aborted = True
        if undelivered_count := self._queued_count - self._delivered_count:
            reason = self._last_error or "delivery timed out"
            self.loss_message = (
                f"the webhook did not accept {undelivered_count} of "
                f"{format_count(self._queued_count, 'message')}: {reason}"
            )
            log.warning(self.loss_message)

    def _run_delivery_loop(self) -> None:
        while not self._is_aborted:
            with self._condition:
                self._condition.wait_for(lambda: self._queue or self._close_event.is_set())
                if not self._queue:
                    return
                message = self._queue.popleft()
            for delay_seconds in itertools.chain(
                WEBHOOK_RETRY_DELAYS_SECONDS, itertools.repeat(WEBHOOK_RETRY_DELAYS_SECONDS[-1])
            ):
                # This is the oldest message, so it is the one to drop when the queue is full.
                if self._is_aborted or self._try_deliver(message) or len(self._queue) == MAX_QUEUED_MESSAGES:
                    break
                if self._close_event.wait(delay_seconds):
                    time.sleep(SHUTDOWN_RETRY_SECONDS)

    def _try_deliver(self, message: bytes) -> bool:
        """Send `message` once. Return whether it was accepted or permanently rejected."""
        try:
            self._client.send_request(self._url, json_body=message).close()
        except InputError as error:
            error_message = str(error).replace(f"'{self._host}'", REDACTED)  # a certificate's errors quote it
            if self._last_error is None and not self._is_aborted:  # once for each outage
                log.warning(f"the webhook failed: {error_message}")
            self._last_error = error_message
            return isinstance(error, HttpError) and error.status < 500 and error.status not in RETRYABLE_STATUSES
        self._delivered_count, self._last_error = self._delivered_count + 1, None
        return True
