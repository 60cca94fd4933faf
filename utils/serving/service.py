"""From an uploaded image to an encoded result, on the engine's worker threads."""

import asyncio
import concurrent.futures
import re
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import PurePath
from typing import Any

from ..analytics.regions import validate_camera_references
from ..api.detector import WARMUP_IMAGE_SIZES
from ..concurrency.ordered_map import ReserveMemory
from ..concurrency.task_queue import QueueFullError
from ..config.options import Options
from ..core.errors import InputError, UsageError
from ..core.redaction import get_url_filename
from ..engine.engine import Engine, OptionOverrides, Request
from ..engine.result import ImageRetention, Result
from ..postprocess.task_constraints import validate_task_options
from ..postprocess.tiles import plan_tiles
from ..sources.frame import DecodedImage, Frame, ImageMetadata, InputItem
from ..sources.images.formats import decode_image
from ..sources.images.limits import ImageTooLargeError, format_unread_pages_warning
from ..sources.images.pixels import RenderOptions
from ..sources.media_types import URL_PATTERN
from . import limits
from .limits import MAX_REQUEST_TILES, REFERENCE_TILE_SIDE, ApiError, QueueLimit, SharedMemoryBudget
from .metrics import ServerMetrics
from .uploads import Upload

DECODED_BUDGET_BYTES, EXEMPT_DECODED_BYTES = 1 << 30, 80 << 20  # the latter is a 24-megapixel image


class InvalidImageError(InputError):
    """The upload cannot be decoded."""


class InferenceService:
    def __init__(self, engine: Engine) -> None:
        self.engine, self.model_name = engine, format_model_name(engine.options)
        self.status = "starting"  # then "ready", and then "stopping"
        self.metrics = ServerMetrics(engine.requests.__len__)
        self._queue_limit = QueueLimit(engine.requests.max_workers)
        self._decoded_budget = SharedMemoryBudget(DECODED_BUDGET_BYTES, EXEMPT_DECODED_BYTES)
        self._futures: set[concurrent.futures.Future[Any]] = set()

    def warm_up(self) -> None:
        """Compile and run the sessions of every concurrency level. This blocks."""
        for batcher in self.engine.warm_up_requests(WARMUP_IMAGE_SIZES):
            batcher.on_batch = self.metrics.batch_size.observe

    def close(self) -> None:
        """Wait for the work of disconnected clients, and end the model's sessions."""
        concurrent.futures.wait(self._futures.copy())
        self.engine.scheduler.close()

    def validate_capacity(self) -> None:
        """Raise ApiError with status 503 unless a new request can be accepted."""
        if self.status != "ready":
            raise ApiError(503, f"the server is {self.status}")
        self._queue_limit.validate_depth(len(self.engine.requests))

    def get_variant(self, overrides: OptionOverrides, *processor: Any) -> Engine:
        """`Engine.with_overrides`, with the command's checks. Raises UsageError."""
        variant = self.engine.with_overrides(overrides, *processor)
        if overrides:
            validate_task_options(variant.options, variant.model.config.task)
            validate_camera_references(variant.options, ())
        return variant

    async def detect[Encoded](
        self,
        variant: Engine,
        upload: Upload,
        encode_result: Callable[[Result], Encoded],
        retention: ImageRetention = ImageRetention.NONE,
    ) -> Encoded:
        """Return `encode_result` of the result for `upload.image`. Cancellation withdraws the request.

        Raises:
            InvalidImageError: The image cannot be decoded.
            ImageTooLargeError: The image exceeds `MAX_REQUEST_PIXELS`.
            InputError, UsageError: The options do not fit the image.
            ApiError, QueueFullError, MemoryError: The server is overloaded.
        """
        self._queue_limit.validate_depth(len(self.engine.requests))  # the queue may have filled during the upload
        submit_time = start_time = time.monotonic()
        cleanup, is_abandoned = ExitStack(), threading.Event()

        def load_image(_: ReserveMemory) -> DecodedImage:
            nonlocal start_time
            start_time = time.monotonic()
            self.metrics.queue_seconds.observe(start_time - submit_time)
            reserve_bytes = cleanup.enter_context(self._decoded_budget.open_reservation())
            decoded = _decode_upload(upload.image or b"", variant.options, reserve_bytes)
            if (variant.options.tile, variant.options.tile_overlap) != server_tiling:
                _validate_tile_count(decoded[0].shape[:2], variant.options)
            return decoded

        def finalize_result(result: Result) -> Encoded:
            if result.error_type:
                raise result.error_type(result.error)
            encoded = encode_result(result)
            self._queue_limit.record_duration(time.monotonic() - start_time)
            return encoded

        server_tiling = self.engine.options.tile, self.engine.options.tile_overlap
        # Setting `metadata` keeps the engine from opening the client's filename as a path.
        frame = Frame(InputItem(upload.filename or "", "image"), load_image, metadata=ImageMetadata())
        future = variant.submit(Request(frame, (), retention, is_abandoned.is_set), finalize_result)
        self._futures.add(future)
        future.add_done_callback(self._futures.discard)
        future.add_done_callback(lambda _: cleanup.close())
        try:
            return await asyncio.wrap_future(future)
        finally:
            is_abandoned.set()
            del future  # a raised error's traceback would form a cycle that keeps the upload in memory


def _decode_upload(data: bytes, options: Options, reserve_bytes: ReserveMemory) -> DecodedImage:
    overload_errors: list[Exception] = []

    def reserve_pixels(size_bytes: int) -> None:
        pixel_count = (size_bytes - len(data)) // 3  # `decode_image` adds the file's size
        if pixel_count > limits.MAX_REQUEST_PIXELS:
            raise ImageTooLargeError(f"expected at most {limits.MAX_REQUEST_PIXELS:,} pixels, got {pixel_count:,}")
        try:
            reserve_bytes(size_bytes)
        except QueueFullError as error:
            overload_errors.append(MemoryError(str(error)))  # the decoder reports any error as an InputError
            raise

    try:
        return decode_image(data, reserve_pixels, RenderOptions(options.bands, options.value_range))
    except ImageTooLargeError:
        raise
    except InputError as error:
        raise (overload_errors.pop() if overload_errors else InvalidImageError(str(error))) from None


def _validate_tile_count(image_size: tuple[int, ...], options: Options) -> None:
    if options.tile:
        tile_count = len(plan_tiles((image_size[0], image_size[1]), options.tile, options.tile_overlap))
        max_count = MAX_REQUEST_TILES * REFERENCE_TILE_SIDE**2 // max(options.tile, REFERENCE_TILE_SIDE) ** 2
        if tile_count > max_count:
            raise UsageError(
                f"tile={options.tile} with tile_overlap={options.tile_overlap:g} gives {tile_count:,} tiles, "
                f"expected at most {max_count:,}"
            )


def validate_image_integrity(result: Result) -> None:
    """Raise InvalidImageError if only a part of the image was decoded. Further pages of a file are ignored."""
    if result.error:
        page_count = re.search(r"\d+", result.error)
        if not page_count or result.error != format_unread_pages_warning(int(page_count[0])):
            raise InvalidImageError(result.error)


def format_model_name(options: Options) -> str:
    """Return the MODEL of the routes: the weights' filename without its suffix, joined by `+` for an ensemble."""
    paths = (get_url_filename(path) if URL_PATTERN.match(path) else path for path in options.weights)
    return "+".join(PurePath(path).stem or "model" for path in paths)
