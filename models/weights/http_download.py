"""Downloading one file over HTTP, with a progress bar and retries."""

import logging
import ssl
import time
import zipfile
from pathlib import Path

import certifi
import httpx2
from tqdm import tqdm

from ..errors import ModelError
from ..files import atomic_write
from .checkpoint import validate_weights_content

READ_TIMEOUT_SECONDS = 20  # between packets, not for the whole download
RETRY_DELAYS_SECONDS = (0.5, 1, 2)
RETRYABLE_STATUSES = (408, 429, 500, 502, 503, 504)
MAX_DOWNLOAD_BYTES = 8 << 30  # the largest official checkpoint has 0.3 GB


class TransientDownloadError(ModelError):
    """A failure that another attempt may not have."""


def download_file(url: str, target: Path, expects_zip: bool = False) -> None:
    """Download `url` to `target`, which appears only once it is complete.

    With `expects_zip`, the content must be a zip archive, as current PyTorch checkpoints are. Raises ModelError, whose
    message does not contain the URL, or OSError if `target` cannot be written.
    """
    context = ssl.create_default_context()
    context.load_verify_locations(certifi.where())  # python.org's Python on macOS and slim containers have no roots
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # it rejects many corporate root certificates

    def reject_record(record: logging.LogRecord) -> bool:
        return False

    logger = logging.getLogger(httpx2.__name__)
    logger.addFilter(reject_record)  # the client logs each URL with its password and token
    try:
        with httpx2.Client(verify=context, timeout=READ_TIMEOUT_SECONDS, follow_redirects=True) as client:
            for delay_seconds in RETRY_DELAYS_SECONDS:
                try:
                    return _attempt_download(client, url, target, expects_zip)
                except TransientDownloadError:
                    time.sleep(delay_seconds)
            return _attempt_download(client, url, target, expects_zip)
    finally:
        logger.removeFilter(reject_record)


def _attempt_download(client: httpx2.Client, url: str, target: Path, expects_zip: bool) -> None:
    try:
        with client.stream("GET", url, headers={"Accept-Encoding": "identity"}) as response:
            if not response.is_success:
                status = response.status_code
                error_type = TransientDownloadError if status in RETRYABLE_STATUSES else ModelError
                raise error_type(f"the server answered {status} {httpx2.codes.get_reason_phrase(status)}".strip())
            _save_response(response, target, expects_zip)
    except (httpx2.InvalidURL, UnicodeError):  # their messages quote parts of the URL
        raise ModelError("the URL is invalid") from None
    except httpx2.HTTPError as error:
        is_transient = isinstance(error, httpx2.TransportError) and "CERTIFICATE_VERIFY_FAILED" not in str(error)
        raise (TransientDownloadError if is_transient else ModelError)(str(error) or type(error).__name__) from None


def _save_response(response: httpx2.Response, target: Path, expects_zip: bool) -> None:
    total_bytes = int(response.headers.get("Content-Length", 0))
    with (
        atomic_write(target) as file,
        tqdm(desc=f"Downloading {target.name}", total=total_bytes, unit="B", unit_scale=True, disable=None) as bar,
    ):
        for chunk in response.iter_bytes():
            if max(total_bytes, file.tell()) > MAX_DOWNLOAD_BYTES:
                raise ModelError(f"the file is larger than the limit of {MAX_DOWNLOAD_BYTES >> 30} GB")
            bar.update(file.write(chunk))
        file.flush()
        with open(file.name, "rb") as written:
            prefix = written.read(512)
        validate_weights_content(prefix)  # such as a login page
        # Without a Content-Length, only the content shows that the connection closed early.
        if (expects_zip or prefix.startswith(b"PK\3\4")) and not zipfile.is_zipfile(file.name):
            raise TransientDownloadError("the server did not send a complete checkpoint")
