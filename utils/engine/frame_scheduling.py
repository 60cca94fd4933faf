"""Running a stream of frames through a processor on worker threads, with the results in the stream's order."""

import math
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing

from ..concurrency.batching import Batcher
from ..concurrency.bucketing import MAX_BUFFERED_BYTES, BucketItem, ShapeBucket, ShapeBucketer, restore_order
from ..concurrency.ordered_map import OrderedParallelMap, ReserveMemory, skip_reservation
from ..concurrency.scheduler import run_ordered_map
from ..preprocess.model_interface import PredictionLike
from ..sources.frame import Frame
from ..sources.reader import FrameReader
from .frame_processor import FrameProcessor
from .result import ImageRetention, Result

SKIP_STILL_WINDOW_FRAMES = 64  # two seconds of video, so that decoding continues while one frame a second is inferred
# Files are decoded in chunks to reduce thread handoffs: 32 thumbnails, or about six COCO images.
DECODE_CHUNK_FILES, DECODE_CHUNK_BYTES = 32, 1 << 20
DEVICE_CHUNK_BYTES = 8 << 20  # files that the device decodes are only read
IN_FLIGHT_BYTES_PER_CORE = 64 << 20  # a batch of COCO images; one worker draws and saves a whole batch

Finalize = Callable[[list[Result]], None]  # runs on the worker that detected these results


def schedule_frames(
    processor: FrameProcessor,
    batcher: Batcher[PredictionLike],
    frames: Iterable[Frame],
    reader: FrameReader | None,
    finalize: Finalize,
    retention: ImageRetention,
) -> Generator[list[Result]]:
    """Yield the ready results in order, or an empty list after a short idle timeout.

    Each stream has its own worker threads, so a paused consumer blocks no other caller of the engine.
    """
    options, core_count = processor.options, processor.cpu_limiter.core_count
    needs_pixels = retention is not ImageRetention.NONE
    camera_count = len(reader.cameras) if reader else 0

    def process_chunk(chunk: list[Frame], reserve: ReserveMemory) -> list[Result]:
        results = [processor.decode_frame(frame, reserve, needs_pixels) for frame in chunk]
        processor.detect_batch(results, batcher, lambda: reader is not None and reader.is_stopped, needs_pixels)
        finalize(results)
        return results

    if reader and not reader.can_prefetch:
        return (process_chunk([frame], skip_reservation) for frame in frames)
    # Do not bucket for cameras (latency), --tile (tiles form batches) or --skip-still (too few frames).
    if batcher.batch_size > 1 and not (camera_count or options.tile or options.skip_still):
        return _schedule_by_shape(processor, batcher, frames, reader, finalize, retention)

    # More workers than the cameras can keep busy would only add queueing latency.
    worker_count = max(batcher.session_count + 1, min(core_count, camera_count or core_count))
    if camera_count and batcher.batch_size > 1:
        worker_count = 2 * camera_count  # per camera, one running frame and one queued frame
    window = max(2 * worker_count + 1, SKIP_STILL_WINDOW_FRAMES if options.skip_still and not camera_count else 0)
    chunks = processor.chunk_frames(frames, needs_pixels)
    parallel_map = OrderedParallelMap[list[Frame], list[Result]](process_chunk, chunks, window, on_idle=list)
    return run_ordered_map(parallel_map, worker_count, reader.stop if reader else None)


def _schedule_by_shape(
    processor: FrameProcessor,
    batcher: Batcher[PredictionLike],
    frames: Iterable[Frame],
    reader: FrameReader | None,
    finalize: Finalize,
    retention: ImageRetention,
) -> Generator[list[Result]]:
    """Run two worker pools: one decodes, and one runs each same-shape bucket through the model and `finalize`."""
    needs_pixels, core_count = retention is not ImageRetention.NONE, processor.cpu_limiter.core_count

    def decode_chunk(chunk: list[Frame], reserve: ReserveMemory) -> list[BucketItem[Result]]:
        processor.preload_frames(chunk, reserve)
        items = []
        for frame in chunk:
            result = processor.decode_frame(frame, reserve, needs_pixels, is_batched=True)
            key = (result.views[0].letterbox.padded_size, type(result.device_source).__name__) if result.views else None
            items.append(BucketItem(result, key, result.estimate_bytes(needs_pixels), retention.should_retain(frame)))
        return items

    def detect_bucket(bucket: ShapeBucket[Result], reserve: ReserveMemory) -> dict[int, Result]:
        results = list(bucket.items.values())
        processor.detect_batch(results, batcher, needs_pixels=needs_pixels)
        finalize(results)
        return bucket.items

    def get_decode_budget() -> int:
        return MAX_BUFFERED_BYTES + in_flight_bytes - bucketer.buffered_bytes - detecting.reserved_bytes

    stop = reader.stop if reader else None
    decoder_count, detector_count = core_count + 1, 2 * batcher.session_count + core_count
    in_flight_bytes = min(max(core_count, 4), 16) * IN_FLIGHT_BYTES_PER_CORE
    bucketer = ShapeBucketer[Result](lambda: batcher.batch_size)
    decoding: OrderedParallelMap[list[Frame], list[BucketItem[Result]]]
    detecting: OrderedParallelMap[ShapeBucket[Result], dict[int, Result]]
    chunks = _chunk_frames(frames, reader, lambda: processor.uses_fast_path("jpeg"))
    decoding = OrderedParallelMap(decode_chunk, chunks, 2 * decoder_count, list, get_decode_budget)
    with ExitStack() as stack:
        buckets = bucketer.iter_buckets(stack.enter_context(closing(run_ordered_map(decoding, decoder_count, stop))))
        window = detector_count + 1
        detecting = OrderedParallelMap(
            detect_bucket, buckets, window, dict, lambda: in_flight_bytes, _estimate_bucket_bytes
        )
        yield from restore_order(stack.enter_context(closing(run_ordered_map(detecting, detector_count, stop))))


def _estimate_bucket_bytes(bucket: ShapeBucket[Result]) -> int:
    """Return the bytes of the bucket's images and of their letterboxed copies."""
    return bucket.size_bytes + (3 * len(bucket.items) * math.prod(bucket.shape[0]) if bucket.shape else 0)


def _chunk_frames(
    frames: Iterable[Frame], reader: FrameReader | None, decodes_on_device: Callable[[], bool]
) -> Iterator[list[Frame]]:
    chunk: list[Frame] = []
    file_bytes, max_bytes = 0, DECODE_CHUNK_BYTES
    for frame in frames:
        if not chunk:
            max_bytes = DEVICE_CHUNK_BYTES if decodes_on_device() else DECODE_CHUNK_BYTES
        chunk.append(frame)
        file_bytes += (
            frame.file_signature[0] if frame.file_signature and frame.input.media_type == "image" else max_bytes
        )
        may_block = reader is not None and frame.input is reader.last_added_input
        if len(chunk) == DECODE_CHUNK_FILES or file_bytes >= max_bytes or may_block:
            yield chunk
            chunk, file_bytes = [], 0
    if chunk:
        yield chunk
