"""A model that is loaded once and called from Python."""

import difflib
import itertools
import os
import weakref
from collections.abc import Generator, Iterable
from contextlib import ExitStack, closing
from dataclasses import fields
from numbers import Integral
from typing import Any, NoReturn, overload

from ..analytics.regions import validate_camera_references
from ..concurrency.scheduler import is_graph_capture_safe, mark_background_work
from ..config.converters import parse_text
from ..config.options import Options
from ..core import log
from ..core.errors import UsageError
from ..engine.engine import Engine, choose_concurrency
from ..engine.result import ImageRetention, Result
from ..preprocess.model_interface import ModelLike
from ..quantization import selection
from ..sources.discovery import list_inputs
from ..sources.reader import FrameReader, IterableReader, is_image_batch
from ..sources.still_images import image_to_frame
from .results import ImageDetections, StreamResult, build_image_detections, build_stream_result

OPTION_NAMES = {field.name for field in fields(Options)}
HUB_ATTRIBUTE_OPTIONS = {
    "conf": "conf_thres",
    "iou": "iou_thres",
    "agnostic": "agnostic_nms",
    "size": "imgsz",
    "amp": "half",
}
OPTION_SUGGESTIONS = {"confidence": "conf_thres", "names": "data"}
MULTI_LABEL_MESSAGE = "there is no multi_label: each box has one class"
# Options that can change between calls without reloading the model
PER_CALL_OPTIONS = (
    "conf_thres", "iou_thres", "max_det", "classes", "agnostic_nms", "nms_groups", "per_class_conf", "per_class_iou",
    "nms_method", "nms_overlap", "imgsz", "tile", "tile_overlap", "roi", "bands", "value_range",
)  # fmt: skip
PER_STREAM_OPTIONS = (
    *PER_CALL_OPTIONS, "track", "count_line", "fps", "vid_stride", "max_frames", "duration", "skip_still", "recursive",
    "blur", "start", "end", "ground_plane",
)  # fmt: skip
WARMUP_IMAGE_SIZES = ((480, 640), (720, 1280))  # 4:3 and 16:9, as most cameras have

# Streams inherited through a fork, kept alive because closing one would acquire locks that the parent's threads may
# have held, and delete the parent's downloaded file.
_inherited_streams: list[object] = []


def validate_option_names(keywords: Iterable[str]) -> None:
    """Raise TypeError, with a spelling suggestion, if any of `keywords` is not a field of `Options`."""
    for name in keywords:
        if name == "multi_label":
            raise TypeError(MULTI_LABEL_MESSAGE)
        if name not in OPTION_NAMES:
            known_option = (HUB_ATTRIBUTE_OPTIONS | OPTION_SUGGESTIONS).get(name)
            suggestions = (
                [known_option] if known_option else difflib.get_close_matches(name, OPTION_NAMES, 1, cutoff=0.8)
            )
            hint = f": did you mean {suggestions[0]!r}?" if suggestions else ""
            raise TypeError(f"unexpected keyword argument {name!r}{hint}")


class LoadedDetector:
    """A loaded model that returns detections and writes no files. Thread-safe and fork-safe."""

    def __init__(self, model: ModelLike, options: Options) -> None:
        model = selection.apply_calibration(model, selection.resolve_calibration(model, options))
        self._start_engine(model, options)
        self.names = self._engine.names
        self.runtime = model.description
        # Capture CUDA graphs now: it is unsafe once the caller has started other threads.
        if model.accelerator and model.accelerator.is_gpu and is_graph_capture_safe():
            self.warmup(*WARMUP_IMAGE_SIZES)

    def __setattr__(self, name: str, value: Any) -> None:
        if hasattr(self, "runtime"):
            option = HUB_ATTRIBUTE_OPTIONS.get(name, name)
            if LoadedDetector in type(self).__bases__:  # a subclass of Detector may have its own use for these names
                if name == "multi_label":
                    raise AttributeError(MULTI_LABEL_MESSAGE)
                option = OPTION_SUGGESTIONS.get(name, option)
            if option in OPTION_NAMES:
                keyword = f"{option}={'names.yaml' if name == 'names' else value!r}"
                per_call_hint = f", or detector(image, {keyword})" if option in PER_CALL_OPTIONS else ""
                raise AttributeError(
                    f"a Detector's options are fixed at construction: write Detector({keyword}){per_call_hint}"
                )
        super().__setattr__(name, value)

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a Detector cannot be sent to another process: "
            "make one in each worker, or call a global one from a function"
        )

    @overload
    def __call__(self, image: list[Any] | tuple[Any, ...], **options: Any) -> list[ImageDetections]: ...
    @overload
    def __call__(self, image: object, **options: Any) -> ImageDetections: ...
    def __call__(self, image: Any, **options: Any) -> ImageDetections | list[ImageDetections]:
        """Detect objects in one image, or in each image of a list or batch.

        Args:
            image: A path, URL, file object, bytes, PIL image, (height, width, 3) BGR array or (3, height, width) RGB
                tensor, or a list or batch of them.
            options: Overrides for this call, such as `conf_thres=0.5`. See `PER_CALL_OPTIONS`.

        Returns:
            Detections in the image's pixel coordinates, or a list of them for a list or batch.

        Raises:
            TypeError: An option is unknown, or cannot change between calls.
            UsageError: An option value is invalid, or tracking is enabled.
            InputError: An image cannot be decoded.
        """
        engine = self._get_engine(options, PER_CALL_OPTIONS)
        if engine.options.uses_tracking:
            raise UsageError('tracking needs the frames in order: write `for result in detector.stream("video.mp4")`')
        validate_camera_references(engine.options, ())
        images = list(image) if is_image_batch(image) else [image]
        with closing(process_images(engine, images)) as results:
            detections = [
                build_image_detections(result, source_image, engine.options)
                for result, source_image in zip(results, images, strict=True)
            ]
        return detections if is_image_batch(image) else detections[0]

    def warmup(self, *image_sizes: tuple[int, int], **options: Any) -> None:
        """Prepare for single images of each (height, width), so that the first call is as fast as later ones.

        On a GPU this captures CUDA graphs. No other thread may synchronize the GPU or draw random numbers on it until
        this returns. `options` are those of a call, such as `imgsz=320`.
        """
        for image_size in image_sizes or WARMUP_IMAGE_SIZES:
            if len(image_size) != 2 or min(image_size) < 1:
                raise ValueError(f"an image size must be a positive (height, width), got {image_size!r}")
            self._get_engine(options, PER_CALL_OPTIONS).warm_up((image_size[0], image_size[1]))

    def stream(self, source: Any, **options: Any) -> Generator[StreamResult]:
        """Return a generator with the result of each image or frame of `source`, in order.

        Args:
            source: Any value of `--source`, a list of paths, or an iterable of frames.
            options: Overrides for this stream, such as `track=True`. See `PER_STREAM_OPTIONS`.

        Raises:
            TypeError: `source` is a single in-memory image, or an option is unknown or cannot be overridden.
            UsageError: An option value is invalid.
        """
        is_image = isinstance(source, bytes | bytearray) or hasattr(source, "read") or hasattr(source, "shape")
        if not (_is_source_name(source) or is_image_batch(source) or (isinstance(source, Iterable) and not is_image)):
            raise TypeError(
                f"stream takes a path, URL or camera number, or an iterable of frames, not {type(source).__name__}: "
                "for one image, write detector(image)"
            )
        self._get_engine(options, PER_STREAM_OPTIONS)  # validate before the first iteration
        return self._iter_stream(source, options)

    def _iter_stream(self, source: Any, options: dict[str, Any], *processor_args: Any) -> Generator[StreamResult]:
        engine = self._get_engine(options, PER_STREAM_OPTIONS, *processor_args)
        results, process_id = _stream_results(engine, source), os.getpid()
        try:
            for result in results:
                yield result
                del result  # free its image before the next one is decoded
                if os.getpid() != process_id:
                    raise UsageError("this stream began before the fork: call detector.stream(...) in the new process")
        finally:
            if os.getpid() == process_id:
                results.close()
            else:
                _inherited_streams.append(results)

    def _start_engine(self, model: ModelLike, options: Options) -> None:
        engine = Engine(model, options)
        weakref.finalize(self, engine.scheduler.close)
        with engine.scheduler.acquire_for_request():  # creates sessions that all calls reuse
            pass
        self._engine, self._process_id = engine, os.getpid()

    def _get_engine(
        self, option_values: dict[str, Any], allowed_options: tuple[str, ...], *processor_args: Any
    ) -> Engine:
        """Return the engine for `option_values`. `processor_args` is a `FrameProcessor` class and its arguments."""
        if self._process_id != os.getpid():  # threads do not survive a fork
            self._start_engine(self._engine.model, self._engine.options)
        if not (option_values or processor_args):
            return self._engine
        validate_option_names(option_values)
        for name in option_values.keys() - allowed_options:
            call_prefix = "detector.stream(source, " if name in PER_STREAM_OPTIONS else "Detector("
            raise TypeError(f"{name} cannot change from call to call: write {call_prefix}{name}=...)")
        overrides = tuple((name, Options.convert_value(name, value)) for name, value in option_values.items())
        return self._engine.with_overrides(overrides, *processor_args)


def process_images(
    engine: Engine, images: list[Any], retention: ImageRetention = ImageRetention.NONE
) -> Generator[Result]:
    """Yield the result of each of `images`. An unreadable image raises its error; a truncated one logs a warning."""
    with closing(
        engine.process_images([image_to_frame(image, engine.options) for image in images], retention)
    ) as results:
        for index, result in enumerate(results):
            name = result.source or (f"image {index} of the list" if len(images) > 1 else "")
            message = f"{name}: {result.error}" if name else str(result.error)
            if result.error_type:
                raise result.error_type(message)
            if result.error:
                log.warning(message)
            yield result


def _stream_results(engine: Engine, source: Any) -> Generator[StreamResult]:
    options = engine.options
    if not _is_source_name(source):
        source = _normalize_stream_source(source)
    with mark_background_work(), ExitStack() as stack:
        reader: FrameReader
        if _is_source_name(source) or (isinstance(source, list) and source and all(map(_is_source_name, source))):
            names = list(map(parse_text, source)) if isinstance(source, list) else parse_text(source)
            listing = list_inputs(
                names, options.recursive, trust_cert=options.trust_cert, as_sequence=bool(options.fps)
            )
            validate_camera_references(options, listing.inputs)
            reader = stack.enter_context(FrameReader(options, engine.cpu_limiter))
            engine.prepare_for_inputs(listing.inputs)
            reader.add_inputs(listing.inputs, is_last=True)
            concurrency = choose_concurrency(listing.inputs, options)
        else:
            validate_camera_references(options, ())
            reader = stack.enter_context(IterableReader(source, options, engine.cpu_limiter))
            concurrency = engine.cpu_limiter.core_count if reader.can_prefetch else choose_concurrency([], options)
        results = stack.enter_context(closing(engine.run(reader, concurrency, lambda result: None)))
        yield from map(lambda pair: build_stream_result(pair[0], options), results)  # noqa: C417 - a loop variable would retain the image


def _normalize_stream_source(items: Iterable[Any]) -> Iterable[Any]:
    """Return a list if the first of `items` is a source name, and otherwise a lazy iterable of frames."""
    if is_image_batch(items):
        return list(items)
    iterator = iter(items)
    first_items = list(itertools.islice(iterator, 1))
    return (
        [*first_items, *iterator]
        if first_items and _is_source_name(first_items[0])
        else itertools.chain(first_items, iterator)
    )


def _is_source_name(source: object) -> bool:
    return isinstance(source, str | os.PathLike | Integral)
