"""Reading inputs of every type as one stream of frames."""

import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from fractions import Fraction
from functools import partial
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, Self

from ..concurrency.cpu_limits import CpuLimiter
from ..concurrency.ordered_map import ReserveMemory
from ..concurrency.scheduler import start_daemon_thread
from ..config.options import Options
from ..core.errors import InputError, UsageError
from .frame import CameraState, DecodedImage, Frame, ImageLoader, InputItem, TruncatedInputError, VideoStreamInfo
from .images.multipage import has_multiple_pages, read_pages
from .images.pixels import RenderOptions
from .local_files import InputFileStore
from .still_images import image_to_frame, make_image_frame, read_sequence
from .time_range import TimeRange, select_time_range

if TYPE_CHECKING:
    from .live.cameras import CameraMultiplexer


def apply_stride(frames: Iterable[Frame], stride: int, keep_first: bool = False) -> Iterator[Frame]:
    """Yield frames `stride`, 2 * `stride` and so on, counted from 1 as in YOLOv5.

    With `keep_first`, yield frames 1, `stride` + 1 and so on. Each frame's `display_interval` extends to the next
    yielded frame. A TruncatedInputError from `frames` becomes the last frame's `error_message`.

    Raises:
        InputError: `frames` is empty.
    """
    offset = stride if keep_first else 1
    kept = frame = error_message = None
    try:
        for position, frame in enumerate(frames):
            assert frame.index is not None
            frame.number = max((frame.index + offset) // stride, 1)
            if position == 0:
                interval_start = frame.display_interval[0]
            if (frame.index + offset) % stride == 0:
                if kept:  # delayed until it is known not to be the last
                    kept.display_interval, kept.is_last = (interval_start, frame.display_interval[0]), False
                    interval_start = frame.display_interval[0]
                    yield kept
                kept = frame
    except TruncatedInputError as error:
        error_message = str(error)
    if frame is None:
        raise InputError(error_message or "video has no frames")
    kept = kept or frame  # fewer frames than the stride still give one
    kept.display_interval, kept.error_message = (interval_start, frame.display_interval[1]), error_message
    yield kept


class FrameReader:
    """Iterates over the frames of a run's inputs.

    Any thread may call `add_inputs` during iteration, which blocks for more inputs until `is_last` or `stop`.
    """

    can_prefetch = True  # if False, the caller's thread reads each frame after the previous frame's result
    keeps_first_frame = False  # of each video, whatever the stride

    def __init__(
        self, options: Options, cpu_limiter: CpuLimiter, log_message: Callable[[str], None] = lambda line: None
    ) -> None:
        self.aborted_inputs: set[InputItem] = set()
        self.last_added_input: InputItem | None = None  # iteration may block after this input
        # Hook that replaces an input's frames. The original iterator is lazy, so unused frames are not decoded.
        self.transform_frames: Callable[[InputItem, Iterator[Frame]], Iterator[Frame]] = lambda item, frames: frames
        self._options, self._cpu_limiter, self._log_message = options, cpu_limiter, log_message
        self._render_options = RenderOptions(options.bands, options.value_range)
        self._file_store = InputFileStore(options.trust_cert)
        self._input_queue: SimpleQueue[Sequence[InputItem] | None] = SimpleQueue()
        self._multiplexer: CameraMultiplexer | None = None
        self._stop_event = self._file_store.stop_event
        self._duration_timer: threading.Thread | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.stop()
        if self._multiplexer:
            self._multiplexer.close()
        self._file_store.close()

    @property
    def cameras(self) -> list[CameraState]:
        return self._multiplexer.cameras if self._multiplexer else []

    @property
    def is_stopped(self) -> bool:
        return self._stop_event.is_set()

    def add_inputs(self, inputs: Sequence[InputItem], is_last: bool = False) -> None:
        """Queue `inputs`. Cameras must come in one call, with no files, and are opened here to fail early."""
        if inputs and inputs[0].media_type == "stream":
            from .live.cameras import CameraMultiplexer

            if self._options.start or self._options.end:
                raise UsageError("--start and --end need a video file, not a live source: use --duration")
            self._multiplexer = CameraMultiplexer(inputs, self._options, self._log_message)
            self._multiplexer.open()
        self.last_added_input = inputs[-1] if inputs else self.last_added_input
        self._input_queue.put(inputs)
        if is_last:
            self._input_queue.put(None)

    def download_input(self, input_item: InputItem) -> None:
        """Download a source that is a single URL. Raises UsageError on failure, since the run has no other input."""
        self.start_duration_timer()
        try:
            self._detect_multipage(input_item)
        except InputError as error:
            if not self.is_stopped:
                raise UsageError(f"{input_item.label}: {error}") from None

    def discard_download(self, input_item: InputItem) -> None:
        """Delete a download. Call it after the outputs are finished, since an output video copies the audio."""
        self._file_store.discard_download(input_item)

    def abort_input(self, frame: Frame) -> None:
        """Mark `frame` as the last of its video or camera."""
        frame.is_last = True
        self.aborted_inputs.add(frame.input)
        if len(self.aborted_inputs) == len(self.cameras):
            self.stop()

    def stop(self) -> None:
        """Stop yielding frames. Frames that were already yielded are still processed."""
        self._stop_event.set()
        self._input_queue.put(None)
        if self._multiplexer:
            self._multiplexer.stop()

    def wait_for_stop(self, timeout_seconds: float) -> bool:
        """Block until `stop` is called or the timeout expires. Return whether the reader is stopped."""
        return self._stop_event.wait(timeout_seconds)

    def start_duration_timer(self) -> None:
        """Start the `--duration` timer, unless it is already running."""
        if self._options.duration and not self._duration_timer:
            self._duration_timer = start_daemon_thread(self._stop_after, self._options.duration)

    def __iter__(self) -> Iterator[Frame]:
        self.start_duration_timer()
        frames = itertools.islice(self._multiplexer or self._iter_file_frames(), self._options.max_frames)
        while not self.is_stopped and (frame := next(frames, None)):
            yield frame

    def _stop_after(self, seconds: float) -> None:
        self.wait_for_stop(seconds)
        self.stop()

    def _iter_file_frames(self) -> Iterator[Frame]:
        for inputs in iter(self._input_queue.get, None):
            is_only_source = len(inputs) == 1 and not self._options.has_dynamic_inputs
            for item in inputs:
                frames = self.transform_frames(item, self._read_input(item, is_only_source))
                while item not in self.aborted_inputs:
                    with self._cpu_limiter:
                        frame = next(frames, None)
                    if frame is None:
                        break
                    yield frame

    def _read_input(self, input_item: InputItem, is_only_source: bool) -> Iterator[Frame]:
        try:
            if is_only_source:
                self._detect_multipage(input_item)
            if input_item.media_type == "image":
                yield make_image_frame(input_item, self._file_store, self._render_options)
                return
            stride, time_range = self._options.vid_stride, TimeRange.from_options(self._options)
            if input_item.sequence_images is not None:
                frames = read_sequence(input_item, self._options, self._file_store, self._render_options)
            elif has_multiple_pages(path := self._file_store.get_local_path(input_item)):
                frames = read_pages(input_item, path, stride, self._render_options)
            else:
                from .video.decoder import read_video

                frames = read_video(input_item, path, stride, self._cpu_limiter.decoder_threads, time_range)
            yield from apply_stride(select_time_range(frames, time_range), stride, self.keeps_first_frame)
        except InputError as error:
            if not self.is_stopped:  # a download interrupted by `stop` is unfinished, not failed
                yield Frame(input_item, None, str(error))

    def _detect_multipage(self, input_item: InputItem) -> None:
        """Reclassify a downloaded image as a video if it has several pages, which needs the whole file to detect."""
        if input_item.address and has_multiple_pages(self._file_store.get_local_path(input_item)):
            input_item.media_type = "video"


DEFAULT_FPS = 30.0  # that of most cameras


class IterableReader(FrameReader):
    """Reads a caller's images as the frames of one video. Only in-memory collections are prefetched.

    Other iterables may block on a camera, be bound to one thread, or reuse their buffer.
    """

    def __init__(self, images: Iterable[Any], options: Options, cpu_limiter: CpuLimiter) -> None:
        super().__init__(options, cpu_limiter)
        self._images, self._input = images, InputItem("frames", "video")
        self.can_prefetch = is_image_batch(images) and isinstance(images, Sized) and len(images) > 1

    def _iter_file_frames(self) -> Iterator[Frame]:
        stride, fps = self._options.vid_stride, self._options.fps or DEFAULT_FPS
        stream_info = VideoStreamInfo(Fraction(fps).limit_denominator(1001))
        time_range = TimeRange.from_options(self._options)
        # `apply_stride` is not used, since it would delay each frame until the next arrives.
        for index, image in itertools.islice(enumerate(self._images), stride - 1, None, stride):
            time, display_interval = index / fps, (index / fps, (index + stride) / fps)
            if time_range.has_ended(time):
                return
            if not time_range.has_started(time):
                continue
            load = image_to_frame(image, self._options).load
            assert load
            yield Frame(
                self._input,
                partial(_load_copy, load),
                is_last=False,
                index=index,
                time=time,
                display_interval=display_interval,
                stream_info=stream_info,
            )
            if self._input in self.aborted_inputs:
                return


def is_image_batch(images: object) -> bool:
    """Whether `images` is a list, a tuple, or a 4D array or tensor."""
    return isinstance(images, list | tuple) or getattr(images, "ndim", 0) == 4


def _load_copy(load: ImageLoader, reserve: ReserveMemory) -> DecodedImage:
    """Copy the pixels: a result must outlive the caller's buffer, and `blur` must not modify that buffer."""
    pixels, warning = load(reserve)
    return pixels.copy(), warning
