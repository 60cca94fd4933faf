"""Stable labels for URLs that differ only in a redacted part, such as `image?id=***` and `image?id=*** (2)`."""

import hmac
import itertools
import json
import os
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..core.errors import OutputError, UsageError, describe_error
from ..core.redaction import REDACTED, redact_url
from .frame import InputItem

URL_LABELS_FILENAME, URL_LABELS_FORMAT_VERSION = ".urls.jsonl", 1


class UrlLabels:
    """A run directory's map from the salted digest of a full URL to its label.

    The file has a header with `format` and `salt`, then records with `digest` and `label`. Concurrent runs only append,
    and the first header and the first record for a digest or a label win, so no lock is needed. Only its owner can
    read the file, since a digest lets a weak password be guessed offline.
    """

    def __init__(self, run_directory: Path, read_only: bool = False) -> None:
        self.path, self._read_only = run_directory / URL_LABELS_FILENAME, read_only
        self._offset, self._salt = 0, ""
        self._labels: dict[str, str] = {}  # by digest
        self._used_labels: set[str] = set()
        self._counters: dict[str, Iterator[int]] = defaultdict(lambda: itertools.count(1))  # by redacted URL

    def assign_labels(self, inputs: Iterable[InputItem], reserved_labels: Container[str] = ()) -> None:
        """Set `label` on each image or video at a redacted URL. A new URL gets none of `reserved_labels`.

        Raises OutputError if the file cannot be read or written, and UsageError if its format is newer.
        """
        files = (file for item in inputs for file in item.sequence_images or (item,))
        urls = [
            (image, image.address)
            for image in files
            if image.address and image.media_type != "stream" and REDACTED in image.label
        ]
        if not urls:
            return
        self._synchronize([])
        if not self._salt:
            self._synchronize([{"format": URL_LABELS_FORMAT_VERSION, "salt": os.urandom(16).hex()}])
        digests = {url: self._compute_digest(url) for _, url in urls}
        while new_urls := [url for url, digest in digests.items() if digest not in self._labels]:
            self._synchronize(
                [{"digest": digests[url], "label": self._create_label(url, reserved_labels)} for url in new_urls]
            )
        for item, url in urls:
            item.label = self._labels[digests[url]]

    def _compute_digest(self, url: str) -> str:
        return hmac.digest(self._salt.encode(), url.encode(errors="surrogatepass"), "sha256")[:16].hex()

    def _create_label(self, url: str, reserved_labels: Container[str]) -> str:
        redacted = redact_url(url)
        labels = (redacted if number == 1 else f"{redacted} ({number})" for number in self._counters[redacted])
        return next(label for label in labels if label not in self._used_labels and label not in reserved_labels)

    def _synchronize(self, records: list[dict[str, Any]]) -> None:
        """Append `records`, and apply every record that is new in the file."""
        try:
            if records and not self._read_only:
                with open(self.path, "ab", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                    # The leading newline ends a line that a crash has truncated.
                    file.write("".join(["\n", *(json.dumps(record) + "\n" for record in records)]).encode())
            with suppress(FileNotFoundError), open(self.path, "rb") as file:
                file.seek(self._offset)
                for line in itertools.takewhile(lambda line: line.endswith(b"\n"), file):
                    self._offset += len(line)
                    with suppress(json.JSONDecodeError, UnicodeError, KeyError, TypeError):
                        self._apply_record(json.loads(line))
        except OSError as error:
            raise OutputError(f"{self.path}: {describe_error(error)}") from error
        for record in records:  # no effect if they were read back
            self._apply_record(record)

    def _apply_record(self, record: dict[str, Any]) -> None:
        if "format" in record:
            if record["format"] > URL_LABELS_FORMAT_VERSION:
                raise UsageError(
                    f"{self.path}: expected format {URL_LABELS_FORMAT_VERSION}, got {record['format']}; "
                    "upgrade lookonce"
                )
            self._salt = self._salt or str(record["salt"])
        elif record["digest"] not in self._labels and record["label"] not in self._used_labels:
            self._labels[record["digest"]] = record["label"]
            self._used_labels.add(record["label"])
