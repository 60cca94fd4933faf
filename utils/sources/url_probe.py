"""Classification of HTTP URLs as images, videos or live streams, by probing a bounded number of responses."""

import re
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any, Literal

from ..core.redaction import get_url_filename
from ..net.client import HTTP_TIMEOUT_SECONDS, HttpClient
from ..net.download import HttpDownload
from ..net.tls import TlsConfig
from .frame import InputItem, MediaType
from .images.formats import find_decoder
from .media_types import MEDIA_TYPE_BY_SUFFIX, get_suffix

# Heuristic limits that keep the start-up delay short.
MAX_PROBED_URLS = 32  # probed concurrently
BODY_PROBE_SECONDS = 1.0  # to receive enough of a body to classify it
PROBE_GRACE_SECONDS = 2.0  # for the remaining URLs, after one is classified
VIDEO_SITE_PATTERN = re.compile(
    r"(?i)https?://([\w-]+\.)*(youtube\.com|youtu\.be|twitch\.tv|vimeo\.com|dailymotion\.com)/"
)

ProbeResult = MediaType | Literal["page", "open-ended"]  # a web page, or a body of unknown length


class ProbedUrl(str):
    """A URL that keeps its probe's download for the reader, since a signed link may be single-use."""

    download: HttpDownload | None = None

    def __del__(self) -> None:
        if self.download:
            self.download.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)  # another process sends its own request


def open_url(url: str, trust_cert: str | None) -> HttpDownload:
    """Start downloading `url`, or take over the download that probed it."""
    if isinstance(url, ProbedUrl) and url.download:
        download, url.download = url.download, None
        return download
    return HttpDownload(HttpClient(TlsConfig.from_file(trust_cert)), str(url))


def resolve_url_media_types(
    urls: Sequence[InputItem], other_media_types: set[MediaType], trust_cert: str | None, timeout_seconds: float | None
) -> None:
    """Set `media_type` on each of `urls`.

    Args:
        urls: Inputs with HTTP addresses.
        other_media_types: The media types of the run's other inputs, since a run has only files or only live sources.
        trust_cert: The path of a PEM file with certificates to trust.
        timeout_seconds: Lowers the timeout for a response.
    """
    suffix_types = {item: MEDIA_TYPE_BY_SUFFIX.get(get_suffix(get_url_filename(item.address or ""))) for item in urls}
    probe_results: dict[InputItem, ProbeResult] = {
        item: "page" for item in urls if VIDEO_SITE_PATTERN.match(item.address or "")
    }
    if "stream" not in other_media_types:
        probed = [item for item in urls if not suffix_types[item] and item not in probe_results]
        if not other_media_types:
            probed += [item for item in urls if suffix_types[item] == "video" and item not in probe_results]
            probed = probed or [item for item in urls[:1] if item not in probe_results]
        probe_results |= _probe_urls(
            probed[:MAX_PROBED_URLS], trust_cert, min(timeout_seconds or HTTP_TIMEOUT_SECONDS, HTTP_TIMEOUT_SECONDS)
        )

    counts = Counter(probe_results.values())
    if "stream" in other_media_types or counts["stream"]:
        is_live = not other_media_types - {"stream"}
    elif (
        other_media_types
        or counts["image"]
        or "image" in suffix_types.values()
        or (counts["video"] and any(suffix_types.values()))
    ):
        is_live = False
    elif counts["page"] or counts["open-ended"]:
        is_live = True
    else:  # no response: assume offline cameras, unless the suffixes or the URL count indicate files
        is_live = not counts and not any(suffix_types.values()) and len(urls) <= MAX_PROBED_URLS

    default_type: MediaType = "video" if counts["video"] > counts["image"] else "image"
    for item in urls:
        probe_result = probe_results.get(item)
        if is_live or probe_result == "stream":
            item.media_type = "stream"
        elif probe_result == "image":
            item.media_type = "image"
        elif probe_result in ("video", "open-ended"):
            item.media_type = "video"
        else:
            item.media_type = suffix_types[item] or default_type


def _probe_urls(
    items: Sequence[InputItem], trust_cert: str | None, timeout_seconds: float
) -> dict[InputItem, ProbeResult]:
    """`timeout_seconds` limits the wait for headers. Each body then gets `BODY_PROBE_SECONDS`."""
    pending = {}
    for item in items:
        item.address = url = ProbedUrl(item.address)
        pending[item] = url.download = open_url(url, trust_cert)
    probe_results: dict[InputItem, ProbeResult] = {}
    response_times: dict[InputItem, float] = {}
    deadline = time.monotonic() + timeout_seconds
    while pending and "stream" not in probe_results.values():
        now = time.monotonic()
        for item, download in list(pending.items()):
            if download.content_type is not None:
                is_timed_out = now > response_times.setdefault(item, now) + BODY_PROBE_SECONDS
                if probe_result := _classify_response(
                    download, is_timed_out or download.is_done or download.is_buffer_full
                ):
                    probe_results[item], deadline = probe_result, min(deadline, now + PROBE_GRACE_SECONDS)
                    del pending[item]
            elif download.is_done:
                del pending[item]
                if len(items) > 1:  # retry later, since the server may have rejected the concurrent requests
                    item.address = str(item.address)
            elif now >= deadline:
                del pending[item]
        time.sleep(0.002)
    return probe_results


def _classify_response(download: HttpDownload, is_final: bool) -> ProbeResult | None:
    """Return None if more of the body is needed."""
    body_prefix, content_type = download.body_prefix, download.content_type or ""
    if download.is_multipart or download.is_playlist or content_type.endswith(("mpegurl", "/sdp")):
        return "stream"
    if len(body_prefix) < 64 and not is_final:
        return None
    has_end = download.content_length is not None or download.is_complete
    is_motion_jpeg = re.search("(?i)m(otion-)?jpe?g$", content_type) or download.url.endswith((".mjpg", ".mjpeg"))
    if body_prefix.startswith(b"GIF8"):
        return "video"
    if find_decoder(body_prefix[:64]) and not is_motion_jpeg:
        return "image"
    if body_prefix.removeprefix(b"\xef\xbb\xbf").lstrip().startswith((b"<", b"{")):
        return "page"
    if content_type.startswith("image/") and not is_motion_jpeg:
        return "image"
    if has_end or has_declared_duration(body_prefix):
        suffix_type = MEDIA_TYPE_BY_SUFFIX.get(get_suffix(get_url_filename(download.url)))
        is_video = content_type.startswith("video/") or body_prefix[4:8] == b"ftyp"
        return "image" if suffix_type == "image" and not is_video else "video"
    return "open-ended" if is_final else None


def has_declared_duration(body_prefix: bytes) -> bool:
    """Whether `body_prefix` starts an unfragmented MP4, or a Matroska file with a duration."""
    if body_prefix[4:8] == b"ftyp":
        return b"mvex" not in body_prefix and (b"mdat" in body_prefix or len(body_prefix) > 8192)
    return body_prefix.startswith(b"\x1aE\xdf\xa3") and bool(
        re.search(rb"\x44\x89[\x84\x88][^\x00]", body_prefix[:512])
    )
