"""Access to inputs as local files, downloading those that are URLs."""

import os
import threading
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from ..core.errors import InputError, describe_error
from ..core.special_files import describe_special_file, describe_special_path
from .frame import InputItem, RejectedInput, SnapshotInput

if TYPE_CHECKING:
    from tempfile import TemporaryDirectory

MAX_INPUT_BYTES = {"image": 4 << 30, "video": 64 << 30}  # above real use; stops an endless body from filling the disk
READ_FLAGS = os.O_RDONLY | getattr(os, "O_BINARY", 0)
DOWNLOAD_POLL_SECONDS = 0.1  # latency with which a download detects a stop request


def _read_file(path: str, expected_size: int) -> bytes:
    """Return a file's content, in three system calls if it has `expected_size` bytes. `readall` takes twice as many."""
    descriptor = os.open(path, READ_FLAGS)
    try:
        data = os.read(descriptor, expected_size + 1)
        if len(data) == expected_size:
            return data
        with open(descriptor, "rb", buffering=0, closefd=False) as file:
            return data + file.readall()
    finally:
        os.close(descriptor)


def validate_trust_cert(path: str | None) -> None:
    if path:
        from ..net.tls import TlsConfig

        TlsConfig.from_file(path)


class InputFileStore:
    """Provides a local path for each input. Downloads are kept until `discard_download` or `close`."""

    def __init__(self, trust_cert: str | None = None) -> None:
        validate_trust_cert(trust_cert)
        self._trust_cert = trust_cert
        self._temp_directory: TemporaryDirectory[str] | None = None
        self._lock = threading.Lock()
        self.stop_event = threading.Event()

    def get_local_path(self, input_item: InputItem) -> str:
        """Return the input's path, downloading it first if it is a URL. Raises InputError on failure."""
        if input_item.address is None:
            if error_message := describe_special_path(input_item.label):
                raise InputError(error_message)
            return input_item.label
        from tempfile import TemporaryDirectory

        with self._lock:
            self._temp_directory = self._temp_directory or TemporaryDirectory(
                prefix="lookonce-", ignore_cleanup_errors=True
            )
        download_path = os.path.join(self._temp_directory.name, str(input_item.number))
        if not os.path.exists(download_path):
            try:
                self._download_file(input_item.address, download_path, MAX_INPUT_BYTES[input_item.media_type])
            except (InputError, OSError) as error:
                self.discard_download(input_item)
                raise InputError(f"download failed: {describe_error(error)}") from None
        input_item.download_path = download_path
        return download_path

    def read_bytes(self, input_item: InputItem) -> bytes:
        """Return the contents of an image input. Raises InputError if it is unreadable or over the size limit."""
        if isinstance(input_item, SnapshotInput):
            return input_item.content
        if isinstance(input_item, RejectedInput):
            raise InputError(input_item.error_message)
        path = self.get_local_path(input_item) if input_item.address else input_item.label
        try:
            stat_result = os.stat(path)
            if error_message := describe_special_file(stat_result):
                raise InputError(error_message)
            if stat_result.st_size > MAX_INPUT_BYTES["image"]:
                raise InputError(f"file is larger than the limit of {MAX_INPUT_BYTES['image'] >> 30} GB")
            return _read_file(path, stat_result.st_size)
        except OSError as error:
            raise InputError(describe_error(error)) from error

    def discard_download(self, input_item: InputItem) -> None:
        if input_item.address and self._temp_directory:
            with suppress(FileNotFoundError, PermissionError):  # on Windows an open file remains until `close`
                Path(self._temp_directory.name, str(input_item.number)).unlink()
            input_item.download_path = None

    def close(self) -> None:
        if self._temp_directory:
            self._temp_directory.cleanup()

    def _download_file(self, url: str, download_path: str, max_bytes: int) -> None:
        from .url_probe import open_url

        with closing(open_url(url, self._trust_cert)) as download, open(download_path, "wb") as file:
            while (data := download.read(1 << 20, DOWNLOAD_POLL_SECONDS)) != b"":
                file.write(data or b"")
                if download.is_multipart or download.is_playlist:
                    raise InputError("URL is a stream, which needs a separate run or a .streams file")
                if max(download.content_length or 0, file.tell()) > max_bytes:
                    raise InputError(f"file is larger than the limit of {max_bytes >> 30} GB")
                # After a stop request, a download gets one more poll interval to finish.
                if self.stop_event.is_set() and not download.wait_until(
                    lambda: download.is_done, DOWNLOAD_POLL_SECONDS
                ):
                    raise InputError("the run was stopped")
