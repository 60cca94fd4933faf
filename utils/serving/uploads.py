"""Reading a request's body into memory. aiohttp's `Request.post` is not used, since it spools files to disk."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from urllib.parse import parse_qsl

from aiohttp import BodyPartReader, web
from aiohttp.http_exceptions import HttpProcessingError

from . import limits
from .limits import MAX_FIELD_BYTES, MAX_FORM_FIELDS, ApiError

CHUNK_BYTES = 256 << 10


@dataclass
class Upload:
    image: bytes | None = None  # the multipart field `image`, or else the whole body
    filename: str | None = None  # of the multipart field
    fields: list[tuple[str, str]] = field(default_factory=list)  # the form's other fields

    def get_field(self, name: str) -> str:
        """Return the value of the form field `name`, or an empty string. Raises ApiError if it is repeated."""
        values = [value for key, value in self.fields if key == name]
        if len(values) > 1:
            raise ApiError(400, f"{name}: expected one value, got {len(values)}")
        return values[0] if values else ""


class UploadReader:
    """Reads one request's body at most once, for both the access check and the handler."""

    def __init__(self, request: web.Request, max_bytes: int, reserve_bytes: Callable[[int], None]) -> None:
        """`reserve_bytes` is called with the number of bytes received so far."""
        self._request, self._max_bytes, self._reserve_bytes = request, max_bytes, reserve_bytes
        self._upload: Upload | None = None
        self._deadline = asyncio.get_running_loop().time() + limits.TRANSFER_TIMEOUT_SECONDS
        self._timeout: asyncio.Timeout | None = None

    def shorten_timeout(self, seconds: float) -> None:
        """Give the client at most `seconds` more to send the body."""
        self._deadline = min(self._deadline, asyncio.get_running_loop().time() + seconds)
        if self._timeout and not self._timeout.expired():
            self._timeout.reschedule(self._deadline)

    async def read_upload(self) -> Upload:
        """Raises ApiError: 400 for a malformed body, 408 after the timeout, or 413 above `max_bytes`."""
        if self._upload is None:
            self._validate_size(self._request.content_length or 0)
            try:
                async with asyncio.timeout_at(self._deadline) as self._timeout:
                    is_multipart = self._request.content_type == "multipart/form-data"
                    self._upload = await (self._read_multipart() if is_multipart else self._read_raw_body())
            except TimeoutError:
                raise ApiError(408, "the request body did not arrive before the timeout") from None
            # aiohttp's multipart parser raises all of these for malformed input.
            except (ValueError, RuntimeError, AssertionError, HttpProcessingError, web.RequestPayloadError) as error:
                raise ApiError(400, f"the request body is malformed: {error}") from None
            finally:
                self._timeout = None
        return self._upload

    async def _read_raw_body(self) -> Upload:
        body = await self._read_chunks(self._request.content.readany, self._request.content.at_eof)
        return Upload(body or None)

    async def _read_multipart(self) -> Upload:
        upload, reader = Upload(), await self._request.multipart()
        while (part := await reader.next()) is not None:
            if not isinstance(part, BodyPartReader) or part.name is None:
                raise ValueError("expected named parts that are not nested")
            if len(upload.fields) >= MAX_FORM_FIELDS:
                raise ValueError(f"expected at most {MAX_FORM_FIELDS} form fields")
            data = await self._read_chunks(partial(part.read_chunk, CHUNK_BYTES), part.at_eof)
            if part.name != "image":
                if len(data) > MAX_FIELD_BYTES:
                    raise ValueError(
                        f"the field {part.name!r} has {len(data):,} bytes, expected at most {MAX_FIELD_BYTES:,}; "
                        "the image belongs in the field 'image'"
                    )
                upload.fields.append((part.name, data.decode(errors="replace")))
            elif upload.image is None:
                upload.image, upload.filename = data, part.filename
            else:
                raise ValueError("expected one field 'image', got several")
        return upload

    async def read_api_key(self) -> str:
        """Return the form field `api_key` of a multipart or URL-encoded body, or an empty string."""
        upload = await self.read_upload()
        if self._request.content_type == "application/x-www-form-urlencoded" and upload.image:
            upload = Upload(fields=parse_qsl(upload.image[:MAX_FIELD_BYTES].decode(errors="replace")))
        return upload.get_field("api_key")

    async def _read_chunks(self, read_chunk: Callable[[], Awaitable[bytes]], is_at_eof: Callable[[], bool]) -> bytes:
        chunks = []
        while not is_at_eof():
            chunks.append(await read_chunk())
            self._validate_size(received_bytes := self._request.content.total_bytes)
            self._reserve_bytes(received_bytes)
        return b"".join(chunks)

    def _validate_size(self, size_bytes: int) -> None:
        if size_bytes > self._max_bytes:
            raise ApiError(413, f"File too large. Maximum size is {self._max_bytes >> 20} MB.")  # YOLOv5's message


UPLOAD_READER_KEY = web.RequestKey("upload_reader", UploadReader)
