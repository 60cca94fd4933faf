"""Resumable HTTP downloads, prefetched on a thread so that reads can time out."""

import re
import threading
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import closing

import httpx2

from ..concurrency.scheduler import start_daemon_thread
from ..core.errors import InputError
from .client import HttpClient, describe_http_error

BODY_PREFIX_BYTES = 16 << 10  # enough to identify a format, and to distinguish recordings
READ_AHEAD_BYTES = 4 << 20  # limit on buffered, unread bytes
RETRY_DELAYS_SECONDS = (0.1, 0.5, 1.5)  # between attempts that receive no new bytes
MAX_RESUMES = 100  # heuristic: more disconnects than this fail the download
UNBOUNDED_CONTENT_LENGTHS = (2**31 - 1, 2**32 - 1, 2**63 - 1)  # sentinels for an endless body


class BodyChangedError(InputError):
    """A resumed response does not continue the bytes that were already received."""

    def __init__(self) -> None:
        super().__init__("the connection was lost, and the server then sent different content")


class HttpDownload:
    """Downloads the bytes of `url` from `offset` to `end` exactly once, resuming after disconnects.

    Args:
        client: Sends the requests.
        url: An HTTP or HTTPS URL.
        offset: The first byte to download.
        end: The exclusive end offset, or None for the end of the body.
        chunk_size: The maximum number of bytes per request.
    """

    def __init__(
        self, client: HttpClient, url: str, offset: int = 0, end: int | None = None, chunk_size: int | None = None
    ) -> None:
        self.client, self.url, self.chunk_size = client, url, chunk_size
        self.final_url = url  # after redirects
        self.content_type: str | None = None  # None until the response headers arrive
        self.content_length: int | None = None  # of the whole body
        self.body_prefix = b""  # the first BODY_PREFIX_BYTES
        self.read_offset = self.received_offset = offset  # end offsets of the consumed and the received bytes
        self.start_time = time.monotonic()
        self.read_ahead_bytes = READ_AHEAD_BYTES
        self.can_resume = True  # False for a live stream, whose bytes cannot be requested again
        self.is_done = False
        self.elapsed_seconds = 0.0  # set when `is_done`
        self.has_explicit_end = False  # if False, a disconnect is indistinguishable from the end
        self.error: InputError | None = None
        self._offset, self._end = offset, end
        self._validator: str | None = None
        self._checksum = 0
        self._buffer = bytearray()
        self._closed = False
        self._condition = threading.Condition()
        start_daemon_thread(self._run_download)

    @property
    def is_complete(self) -> bool:
        return self.is_done and not self.error

    @property
    def is_buffer_full(self) -> bool:
        return len(self._buffer) >= self.read_ahead_bytes

    @property
    def is_multipart(self) -> bool:
        return (self.content_type or "").startswith("multipart/") or self.body_prefix.lstrip().startswith(b"--")

    @property
    def is_playlist(self) -> bool:
        return self.body_prefix.startswith(b"#EXTM3U")

    def wait_until(self, condition: Callable[[], object], timeout_seconds: float | None) -> bool:
        """Block until `condition` is true or the download is done. Return False on timeout."""
        with self._condition:
            return bool(self._condition.wait_for(lambda: self.is_done or condition(), timeout_seconds))

    def read(self, size: int, timeout_seconds: float | None = None) -> bytes | None:
        """Return up to `size` bytes, b"" at the end, or None on timeout. Raises InputError if the download failed."""
        with self._condition:
            if not self.wait_until(lambda: self._buffer, timeout_seconds):
                return None
            if self.error and not self._buffer:
                raise self.error
            data = bytes(self._buffer[:size])
            self._consume_buffer(len(data))
            return data

    def skip_to_last(self, marker: bytes) -> None:
        """Discard the buffered bytes before the last occurrence of `marker`."""
        with self._condition:
            self._consume_buffer(max(self._buffer.rfind(marker), 0))

    def close(self) -> None:
        with self._condition:
            self._closed = True
            self._consume_buffer(len(self._buffer))

    def _consume_buffer(self, size: int) -> None:
        del self._buffer[:size]
        self.read_offset += size
        self._condition.notify_all()

    def _run_download(self) -> None:
        download_error: InputError | None = InputError("the download was interrupted")
        try:
            self._fetch_with_retries()
            download_error = None
        except InputError as error:
            download_error = error
        finally:
            with self._condition:
                self.error, self.is_done, self.elapsed_seconds = (
                    download_error,
                    True,
                    time.monotonic() - self.start_time,
                )
                self._condition.notify_all()

    def _fetch_with_retries(self) -> None:
        delays, resume_count = iter(RETRY_DELAYS_SECONDS), 0
        while not self._closed:
            previous_offset, start_time = self.received_offset, time.monotonic()
            try:
                if self._fetch_range():
                    return
            except InputError as error:
                if self.received_offset > previous_offset:
                    delays = iter(RETRY_DELAYS_SECONDS)
                elif self.content_type is None or time.monotonic() - start_time > sum(RETRY_DELAYS_SECONDS):
                    raise  # no response was ever received, or the attempt took longer than all retry delays
                delay, resume_count = next(delays, None), resume_count + 1
                is_camera = self.is_multipart or not self.can_resume
                if is_camera or isinstance(error, BodyChangedError) or delay is None or resume_count > MAX_RESUMES:
                    raise
                time.sleep(delay)

    def _fetch_range(self) -> bool:
        """Send one request. Return False if it fetched a chunk and more chunks remain."""
        range_end = self._end
        if self.chunk_size:
            range_end = min(filter(None, (self.received_offset + self.chunk_size, range_end, self.content_length)))
        is_range_request = range_end or self._offset or (self.received_offset and self.content_length)
        headers = (
            {"Range": f"bytes={self.received_offset}-{range_end - 1 if range_end else ''}"} if is_range_request else {}
        )
        with closing(self.client.send_request(self.url, headers)) as response:
            content_length = _get_content_length(response)
            start_offset = self._validate_response(response, content_length)
            end_offset = self._buffer_response(_iter_body(response, content_length), start_offset)
        expected_end = self._end or self.content_length
        if self._closed or (end_offset >= self.received_offset and end_offset >= (expected_end or 0)):
            return True
        if response.status_code == 206 and content_length and end_offset == start_offset + content_length:
            return False
        raise (
            InputError(f"the download ended after {self.received_offset:,} of {expected_end:,} bytes")
            if expected_end
            else BodyChangedError()
        )

    def _validate_response(self, response: httpx2.Response, content_length: int | None) -> int:
        """Return the response's start offset in the body. Raises BodyChangedError if the resource has changed."""
        range_match = re.fullmatch(r"bytes (\d{1,19})-\d+/(\d{1,19})?\*?", response.headers.get("Content-Range", ""))
        start_offset, length = 0, content_length
        if range_match and response.status_code == 206:
            start_offset, length = int(range_match[1]), int(range_match[2]) if range_match[2] else None
        if length in UNBOUNDED_CONTENT_LENGTHS or _is_encoded(response):
            length = None
        validator = response.headers.get("ETag") or response.headers.get("Last-Modified")
        with self._condition:
            if self.content_type is None:
                self.final_url, self.content_length, self._validator = str(response.url), length, validator
                self.has_explicit_end = length is not None or "Transfer-Encoding" in response.headers
                self.content_type = response.headers.get("Content-Type", "").partition(";")[0].strip().lower()
                self._condition.notify_all()
        if (
            length != self.content_length
            or start_offset > self.received_offset
            or (start_offset and validator != self._validator)
        ):
            raise BodyChangedError
        return start_offset

    def _buffer_response(self, chunks: Iterator[bytes], offset: int) -> int:
        """Return the offset reached. If the server ignores Range, the repeated bytes must match those received."""
        starts_at_zero, checksum = offset == 0 == self._offset, 0
        for data in chunks:
            if offset < self.received_offset:
                repeated, data = data[: self.received_offset - offset], data[self.received_offset - offset :]
                checksum, expected = zlib.crc32(repeated, checksum), self.body_prefix[offset : offset + len(repeated)]
                offset += len(repeated)
                is_identical = repeated.startswith(expected) and (
                    offset < self.received_offset or checksum == self._checksum
                )
                if starts_at_zero and not is_identical:
                    raise BodyChangedError
            if data := data[: self._end - offset] if self._end else data:
                offset += len(data)
                self._checksum = zlib.crc32(data, self._checksum)
                with self._condition:
                    self._condition.wait_for(lambda: not self.is_buffer_full)
                    self._buffer += data
                    self.body_prefix += data[: BODY_PREFIX_BYTES - len(self.body_prefix)]
                    self.received_offset = offset
                    self._condition.notify_all()
            if offset == self._end or self._closed:
                break
        return offset


def _get_content_length(response: httpx2.Response) -> int | None:
    value = response.headers.get("Content-Length")  # h11 has validated it
    return None if value is None or "Transfer-Encoding" in response.headers else int(value)


def _is_encoded(response: httpx2.Response) -> bool:
    return response.headers.get("Content-Encoding", "").lower() in ("gzip", "deflate", "br", "zstd")


def _iter_body(response: httpx2.Response, content_length: int | None) -> Iterator[bytes]:
    """A body that is shorter than `content_length` ends without an error, since the caller compares the lengths."""
    try:
        yield from response.iter_bytes()
    except httpx2.HTTPError as error:
        if not isinstance(error, httpx2.RemoteProtocolError) or content_length is None or _is_encoded(response):
            raise InputError(describe_http_error(error)) from None
