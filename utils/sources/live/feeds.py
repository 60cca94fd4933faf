"""Opening of stream URLs with FFmpeg, and detection of whether a stream is a recording or live."""

import errno
import io
import logging
import os
import re
import tempfile
import time
import warnings
from collections.abc import Mapping
from contextlib import ExitStack, closing, suppress
from http.cookiejar import CookieJar
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, urljoin, urlsplit
from urllib.request import DataHandler, Request

import av

from ...config.options import Options
from ...core.errors import InputError, UsageError, describe_error, import_extra
from ...core.redaction import split_credentials
from ...net.client import HTTP_TIMEOUT_SECONDS, HttpClient, HttpError
from ...net.download import HttpDownload
from ...net.tls import TlsConfig
from ..media_types import HTTP_URL_PATTERN, URL_PATTERN
from ..url_probe import VIDEO_SITE_PATTERN, has_declared_duration, open_url


class EmbeddedVideo(NamedTuple):
    """The URL of a web page's video, and the request parameters that its server requires."""

    url: str
    headers: dict[str, str]
    cookies: CookieJar
    chunk_size: int | None


def find_embedded_video(address: str) -> EmbeddedVideo:
    """Find the video in a web page with yt-dlp. Raises InputError if there is none."""
    try:
        yt_dlp = import_extra("yt_dlp", "pages", "URL is not a video stream, and searching a web page for one")
    except UsageError as error:
        raise InputError(str(error)) from None
    downloader_options = {
        "format": "bv*[height<=1080]/bv*/b",
        "noplaylist": True,
        "logger": logging.Logger("yt-dlp", logging.CRITICAL + 1),  # its messages quote the URL
        "socket_timeout": HTTP_TIMEOUT_SECONDS,
        "cachedir": False,
    }
    video_info = {}
    for compat_options in (["no-certifi"], []):  # yt-dlp uses the system's roots or certifi's, never both
        downloader = yt_dlp.YoutubeDL(downloader_options | {"compat_opts": compat_options})
        try:
            page_info = downloader.extract_info(address, download=False)
            video_info = next(iter(page_info.get("entries") or [page_info]))
        except yt_dlp.utils.YoutubeDLError as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                continue
        break
    if not video_info.get("url", "").startswith(("http", "rtmp", "rtsp")):
        raise InputError("URL is neither a video stream nor a page in which yt-dlp finds one")
    chunk_size = video_info.get("downloader_options", {}).get("http_chunk_size")
    return EmbeddedVideo(video_info["url"], dict(video_info.get("http_headers", {})), downloader.cookiejar, chunk_size)


MAX_BUFFERED_BODY_BYTES = 256 << 20  # of a playlist or an encrypted segment
HLS_VARIANT_PATTERN = re.compile(r"(?m)^#EXT-X-STREAM-INF:(.*)\n(?:[ \t\r]*\n|#(?!EXT-X-STREAM-INF).*\n)*+([^#\s].*)")


class HttpFileOpener:
    """Opens HTTP files for FFmpeg. Exceptions cannot cross FFmpeg, so a failure gives EOF and sets `error_message`."""

    def __init__(self, client: HttpClient) -> None:
        self._client = client
        self.read_timeout_seconds: float | None = None
        self.error_message: str | None = None
        self.missing_segment_count = 0  # playlist segments that returned 404 or 410

    def open(self, url: str, flags: int, ffmpeg_options: dict[str, str]) -> "HttpFile | io.BytesIO":
        """FFmpeg's `io_open` callback for the URLs in a playlist. It never opens a local file."""
        try:
            if self.error_message:
                return io.BytesIO()
            if url.startswith("data:"):
                return io.BytesIO(DataHandler().data_open(Request(url)).read())
            offset, end = int(ffmpeg_options.get("offset", 0)), int(ffmpeg_options.get("end_offset", 0)) or None
            download = HttpDownload(self._client, re.sub("^crypto[+:]", "", url), offset, end)
            if url.startswith("crypto"):
                return io.BytesIO(
                    _decrypt_segment(read_full_body(download), ffmpeg_options["key"], ffmpeg_options["iv"])
                )
            return HttpFile(self, download)
        except (InputError, OSError, ValueError, av.FFmpegError) as error:
            self.record_failure(error)
            return io.BytesIO()

    def record_failure(self, error: Exception) -> None:
        if isinstance(error, HttpError) and error.status in (404, 410):
            self.missing_segment_count += 1
        else:
            self.error_message = self.error_message or describe_error(error)


class HttpFile:
    """A download as a file object that FFmpeg reads."""

    def __init__(self, opener: HttpFileOpener, download: HttpDownload, seekable: bool = False) -> None:
        self._opener, self._download, self._seekable = opener, download, seekable
        self._length, self._position = download.content_length, download.read_offset
        self._is_at_eof = False

    def read(self, size: int) -> bytes:
        if self._is_at_eof or (self._length is not None and self._position >= self._length):
            return b""
        previous = self._download
        if self._position != previous.read_offset:  # after a seek
            previous.close()
            self._download = HttpDownload(previous.client, previous.url, self._position, chunk_size=previous.chunk_size)
        try:
            data = self._download.read(size, self._opener.read_timeout_seconds)
            if data is None:
                raise InputError(f"read timed out after {self._opener.read_timeout_seconds:g} s")
        except InputError as error:
            self._opener.record_failure(error)
            self._is_at_eof = True
            return b""
        self._position += len(data)
        return data

    def seekable(self) -> bool:
        return self._seekable

    def seek(self, offset: int, whence: int) -> int:
        self._position = offset + {os.SEEK_CUR: self._position, os.SEEK_END: self._length or 0}.get(whence, 0)
        return self._position

    def tell(self) -> int:
        return self._position

    def close(self) -> None:
        self._download.close()


def select_best_variant(download: HttpDownload) -> tuple[str, bytes]:
    """Return the URL and text of an HLS playlist, or of its highest-resolution variant. FFmpeg would fetch all."""
    text = read_full_body(download)
    if variants := HLS_VARIANT_PATTERN.findall(text.decode(errors="replace")):
        _, path = max(variants, key=lambda variant: _parse_variant_quality(variant[0]))
        download = HttpDownload(download.client, urljoin(download.final_url, path.strip()))
        text = read_full_body(download)
    return download.final_url, text


def _parse_variant_quality(attributes: str) -> tuple[int, int]:
    size = re.search(r"\bRESOLUTION=(\d{1,6})x(\d{1,6})", attributes)
    bandwidth = re.search(r"(?<!-)BANDWIDTH=(\d{1,12})", attributes)
    return int(size[1]) * int(size[2]) if size else 0, int(bandwidth[1]) if bandwidth else 0


def read_full_body(download: HttpDownload) -> bytes:
    body = bytearray()
    with closing(download):
        while data := download.read(1 << 20):
            body += data
            if len(body) > MAX_BUFFERED_BODY_BYTES:
                raise InputError(
                    f"a playlist or segment is larger than the limit of {MAX_BUFFERED_BODY_BYTES >> 20} MB"
                )
    return bytes(body)


def _decrypt_segment(segment: bytes, key: str, iv: str) -> bytes:
    """Decrypt an AES-128 HLS segment through a temporary file: FFmpeg decrypts only files that it opens itself."""
    with tempfile.TemporaryDirectory(prefix="lookonce-") as directory:
        path = Path(directory, "segment")
        path.write_bytes(segment)
        with av.open(f"crypto:file:{path}", format="data", container_options={"key": key, "iv": iv}) as container:
            return b"".join(map(bytes, container.demux()))


OPEN_TIMEOUT_SECONDS, READ_TIMEOUT_SECONDS = 10.0, 5.0  # heuristic timeouts before reconnecting
# Prevents a server from referring to local files, or to URLs that FFmpeg would fetch without verification.
PROTOCOL_WHITELIST = "httpproxy,tcp,tls,dtls,udp,rtp,srtp,srt,rtmp,rtmps"
TLS_PORTS = {"rtsps": 322, "rtmps": 443, "tls": 443}
DEFAULT_FFMPEG_OPTIONS = {"analyzeduration": "1000000", "tls_verify": "1"}
# A body of unknown length is classified as live after this long without arriving faster than real time.
LIVE_PROBE_SECONDS = 10.0
LIVE_PROBE_BYTES = 64 << 20  # 10 seconds at 50 Mbit/s, more than cameras send
REALTIME_RATE_TOLERANCE = 1.25
INITIAL_BURST_SECONDS = 4.0  # a live server first sends everything since its last key frame

# Options are set before the format is known, so some are always unused. `catch_warnings` is not thread-safe.
warnings.filterwarnings("ignore", category=av.error.UnusedOptionWarning, module=re.escape(__name__))


class NotVideoError(InputError):
    """FFmpeg does not recognize the response, which may be a web page."""


class StreamContainer:
    """One connection's FFmpeg container, and whether it is a recording. Closing `stack` releases its resources."""

    def __init__(self, stack: ExitStack, options: Options) -> None:
        self._stack, self._options = stack, options
        self.container: Any = None
        self.http_files: HttpFileOpener | None = None
        self.is_recording = False
        self.unbounded_download: HttpDownload | None = None  # a body of unknown length
        self._probe_deadline: float | None = None

    def open(self, address: str) -> None:
        if not HTTP_URL_PATTERN.match(address):
            scheme = URL_PATTERN.match(address)  # FFmpeg's protocol names are case-sensitive, and URL schemes are not
            return self._open_with_ffmpeg(scheme[0].lower() + address[scheme.end() :] if scheme else address)
        if not VIDEO_SITE_PATTERN.match(address):
            with suppress(NotVideoError):
                return self._open_http(open_url(address, self._options.trust_cert))
        video = find_embedded_video(address)
        if not HTTP_URL_PATTERN.match(video.url):
            return self._open_with_ffmpeg(video.url)
        client = HttpClient(TlsConfig.from_file(self._options.trust_cert), video.headers, video.cookies)
        self._open_http(HttpDownload(client, video.url, chunk_size=video.chunk_size))

    def update_live_detection(self, played_seconds: float) -> None:
        """Treat a body of unknown length as a recording, dropping no frames, until it arrives at a real-time rate."""
        download, now = self.unbounded_download, time.monotonic()
        self._probe_deadline = self._probe_deadline or now + LIVE_PROBE_SECONDS
        if download is None or not self.is_recording or now < self._probe_deadline:
            return
        if download.is_complete or download.is_buffer_full:
            self._probe_deadline = float("inf")
        else:
            arrived_seconds = played_seconds * download.received_offset / download.read_offset
            if arrived_seconds < REALTIME_RATE_TOLERANCE * (now - download.start_time) + INITIAL_BURST_SECONDS:
                self.mark_live()

    def mark_live(self) -> None:
        self.is_recording = False
        if self.http_files:
            self.http_files.read_timeout_seconds = READ_TIMEOUT_SECONDS
        if self.unbounded_download:
            self.unbounded_download.can_resume = False

    def _open_http(self, download: HttpDownload) -> None:
        self._stack.callback(download.close)
        if not download.wait_until(lambda: len(download.body_prefix) >= 16, OPEN_TIMEOUT_SECONDS):
            raise InputError(f"read timed out after {OPEN_TIMEOUT_SECONDS:g} s")
        if download.error and not download.body_prefix:
            raise download.error
        self.http_files = files = HttpFileOpener(download.client)
        self.is_recording, self.unbounded_download = True, None
        if download.is_playlist:
            self._open_playlist(files, *select_best_variant(download))
        elif download.is_multipart:
            self.mark_live()
            # Skip frames buffered during model loading.
            download.skip_to_last(download.body_prefix.lstrip().partition(b"\n")[0])
            self._open_container(HttpFile(files, download), format="mpjpeg")
        else:
            if download.content_length is None and not has_declared_duration(download.body_prefix):
                self.unbounded_download, download.read_ahead_bytes = download, LIVE_PROBE_BYTES
            # An MP4's index may be at the end of the file.
            seekable = download.content_length is not None and download.body_prefix[4:8] == b"ftyp"
            self._open_container(self._stack.enter_context(closing(HttpFile(files, download, seekable))))

    def _open_playlist(self, files: HttpFileOpener, url: str, text: bytes) -> None:
        timeout = None
        if b"#EXT-X-ENDLIST" not in text:
            self.mark_live()
            duration_match = re.search(rb"#EXT-X-TARGETDURATION:(\d{1,3})", text)
            timeout = READ_TIMEOUT_SECONDS + int(duration_match[1] if duration_match else 0)
        playlist = io.BytesIO(text)
        playlist.name = url  # the base for relative segment URLs
        ffmpeg_options = {"http_persistent": "0", "http_multiple": "0"}  # both need FFmpeg's own HTTP
        self._open_container(playlist, ffmpeg_options, format="hls", io_open=files.open, timeout=(None, timeout))

    def _open_with_ffmpeg(self, address: str) -> None:
        credentials, bare_url = split_credentials(address)
        userinfo = ":".join(quote(part, safe="%") for part in credentials.split(":", 1))
        url = bare_url.replace("://", f"://{userinfo}@", 1) if credentials else address
        ffmpeg_options, tls_endpoint = {"rtsp_transport": self._options.rtsp_transport}, _get_tls_endpoint(bare_url)
        if "://" not in address:
            ffmpeg_options["protocol_whitelist"] = "file,crypto,data"
        if address.lower().startswith(("rtsp", "rtmp")):
            ffmpeg_options["fpsprobesize"] = (
                "0"  # starts faster; MPEG-TS needs the probe, or reports twice its frame rate
            )
        if tls_endpoint:
            tls_config = TlsConfig.from_file(self._options.trust_cert)
            ffmpeg_options |= self._stack.enter_context(
                tls_config.provide_ffmpeg_options(*tls_endpoint, OPEN_TIMEOUT_SECONDS)
            )
        try:
            self._open_container(url, ffmpeg_options, timeout=(OPEN_TIMEOUT_SECONDS, READ_TIMEOUT_SECONDS))
        except InputError as error:
            if (
                tls_endpoint
                and str(error) == os.strerror(errno.EIO)
                and (error_message := tls_config.diagnose_certificate(*tls_endpoint, READ_TIMEOUT_SECONDS))
            ):
                raise InputError(error_message) from None
            raise
        format_name = self.container.format.name
        self.is_recording = bool(
            self.container.duration and format_name not in ("mpjpeg", "rtsp")
        ) or format_name.endswith("_pipe")

    def _open_container(self, file: Any, overrides: Mapping[str, str] = {}, **arguments: Any) -> None:
        ffmpeg_options = {**DEFAULT_FFMPEG_OPTIONS, "protocol_whitelist": PROTOCOL_WHITELIST, **overrides}
        try:
            self.container = av.open(file, container_options=ffmpeg_options, **arguments)
        except av.FFmpegError as error:  # FFmpeg's message quotes the URL
            if self.http_files and self.http_files.error_message:
                raise InputError(self.http_files.error_message) from None
            if isinstance(error, av.InvalidDataError) and "format" not in arguments:
                raise NotVideoError(describe_error(error)) from None
            raise InputError(describe_ffmpeg_error(describe_error(error))) from None
        self._stack.callback(self.container.close)


def describe_ffmpeg_error(reason: str) -> str:
    return "read timed out" if reason == "Immediate exit requested" else reason


def _get_tls_endpoint(url: str) -> tuple[str, int] | None:
    try:
        parts = urlsplit(url)
        return (parts.hostname or "", parts.port or TLS_PORTS[parts.scheme]) if parts.scheme in TLS_PORTS else None
    except ValueError:
        raise InputError("not a valid URL") from None
