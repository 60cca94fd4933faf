"""Creates an int8 calibration, and validates it on held-out images."""

import hashlib
import heapq
import itertools
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from typing import NamedTuple

import cv2

from ..concurrency.cpu_limits import CpuLimiter
from ..concurrency.ordered_map import skip_reservation
from ..config.options import Options
from ..core import log
from ..core.errors import InputError, UsageError
from ..core.text import format_count
from ..core.types import Array, Size
from ..engine.engine import Engine
from ..postprocess.detections import Detections
from ..postprocess.registry import TASK_HANDLERS
from ..preprocess.letterbox import resolve_input_size
from ..preprocess.model_interface import ModelLike
from ..sources.discovery import list_inputs
from ..sources.frame import InputItem
from ..sources.local_files import InputFileStore
from ..sources.reader import FrameReader
from ..sources.still_images import image_to_frame
from .record import MIN_MATCH_SCORE, MIN_REFERENCE_SCORE, Calibration, DetectionAgreement, QuantizableModelLike

SAMPLE_IMAGE_COUNT = 32  # half to calibrate and half to validate; more than 16 images barely improve the ranges
MAX_SAMPLED_FILES = 48  # exceeds the image count, since some files may be unreadable
MAX_DECODED_FRAMES = 600  # for videos with too few key frames: a few seconds of decoding at 1080p


class CalibrationImage(NamedTuple):
    label: str  # of its input
    pixels: Array  # (height, width, 3) BGR


def sample_files(inputs: Sequence[InputItem]) -> list[InputItem]:
    """Sample by a hash of the names, so that the sample is uniform and seldom changes as a large directory grows."""

    def hash_name(item: InputItem) -> bytes:
        return hashlib.sha256(os.fsencode(item.subdirectory + item.filename)).digest()

    return heapq.nsmallest(MAX_SAMPLED_FILES, inputs, key=hash_name)


def read_calibration_images(
    files: Sequence[InputItem], options: Options, input_size: Size
) -> Iterator[CalibrationImage]:
    """Yield at most `SAMPLE_IMAGE_COUNT` images, no larger than `input_size`. The run reports unreadable files."""
    read_options = Options(bands=options.bands, value_range=options.value_range, trust_cert=options.trust_cert)
    video_count = sum(item.media_type == "video" for item in files)
    frames_per_video = math.ceil(max(SAMPLE_IMAGE_COUNT - (len(files) - video_count), 1) / max(video_count, 1))

    def iter_images() -> Iterator[CalibrationImage]:
        for item in files:
            is_video = item.media_type == "video"
            for pixels in (
                _sample_video_frames(item, frames_per_video, read_options)
                if is_video
                else _read_input_images(item, read_options, 1, 1)
            ):
                yield CalibrationImage(item.label, pixels)

    for index, (label, pixels) in enumerate(itertools.islice(iter_images(), SAMPLE_IMAGE_COUNT)):
        # Tiles have objects at native size. Pairs alternate, so that both halves get tiles and full images.
        as_tile = options.tile and index // 2 % 2
        yield CalibrationImage(
            label,
            _crop_tile(pixels, input_size, index / SAMPLE_IMAGE_COUNT)
            if as_tile
            else _downscale_image(pixels, max(input_size)),
        )


def _read_input_images(input_item: InputItem, options: Options, count: int, stride: int) -> Iterator[Array]:
    with FrameReader(
        replace(options, max_frames=count, vid_stride=stride, start=None, end=None), CpuLimiter(1)
    ) as reader:
        reader.add_inputs([replace(input_item)], is_last=True)  # a copy, since reading may change `media_type`
        for frame in reader:
            with suppress(InputError):
                if frame.load:
                    yield frame.load(skip_reservation)[0]


def _sample_video_frames(input_item: InputItem, count: int, options: Options) -> Iterator[Array]:
    """Yield up to `count` frames: evenly spaced key frames, then frames from the start if those are too few."""
    import av

    from ..sources.video.colors import video_frame_to_bgr
    from ..sources.video.decoder import VideoDecoder

    yielded_timestamps, frame_count = set(), 0
    with closing(InputFileStore(options.trust_cert)) as files, suppress(InputError):
        path = files.get_local_path(input_item)
        with suppress(av.FFmpegError, InputError, OSError), av.open(path) as container:
            decoder = VideoDecoder(container)
            frame_count = decoder.estimate_frame_count()
            for index in range(count if container.duration else 0):
                container.seek((container.start_time or 0) + int((container.duration or 0) * (index + 0.5) / count))
                video_frame = next(container.decode(decoder.stream), None)
                if isinstance(video_frame, av.VideoFrame) and video_frame.pts not in yielded_timestamps:
                    yielded_timestamps.add(video_frame.pts)
                    yield video_frame_to_bgr(video_frame, skip_reservation)[0]
        if missing := count - len(yielded_timestamps):
            stride = max(min(frame_count, MAX_DECODED_FRAMES * count // SAMPLE_IMAGE_COUNT) // missing, 1)
            yield from _read_input_images(InputItem(path, "video"), options, missing, stride)


def _downscale_image(pixels: Array, max_side: int) -> Array:
    scale = max_side / max(pixels.shape[:2])
    height, width = (max(round(side * scale), 1) for side in pixels.shape[:2])
    return cv2.resize(pixels, (width, height)) if scale < 1 else pixels


def _crop_tile(pixels: Array, size: Size, position: float) -> Array:
    """Crop a tile of `size`. As `position` goes from 0 to 1, the tile moves down once and across three times."""
    top = int(max(pixels.shape[0] - size[0], 0) * position)
    left = int(max(pixels.shape[1] - size[1], 0) * (3 * position % 1))
    return pixels[top : top + size[0], left : left + size[1]].copy()


SAMPLE_SOURCE_NAME = "the sample images"
MIN_IMAGES_FOR_HOLDOUT = 8  # with fewer, all are needed for the ranges, and mirrored copies are the validation set
# Good calibrations keep 99% on COCO. Validation has about 50 boxes, of which one may be lost by chance.
MIN_KEPT_FRACTION, TOLERATED_LOST_BOXES = 0.95, 1
NO_OBJECT_HEADROOM = 2  # heuristic: if the images have no objects, reserve one bit for objects' larger activations
PROGRESS_BAR_FORMAT = "Calibrating int8: {percentage:3.0f}%|{bar}| {elapsed}"


def list_sample_images() -> list[InputItem]:
    return list_inputs(Options().source).inputs


def calibrate_model(
    model: QuantizableModelLike, options: Options, source: str, files: Sequence[InputItem]
) -> Calibration | None:
    """Return the fastest calibration that passes validation, or None if none of `files` is readable.

    Raises:
        UsageError: No plan keeps enough of the fp32 model's boxes.
    """
    size = resolve_input_size(model.config, options.imgsz)
    if TASK_HANDLERS[model.config.task].is_classifier:  # the center crop must keep its resolution
        size = 2 * size[0], 2 * size[1]
    probe_options = Options(imgsz=options.imgsz, threads=options.threads, conf_thres=MIN_MATCH_SCORE, batch_size=1)
    from tqdm import tqdm

    with tqdm(total=100, bar_format=PROGRESS_BAR_FORMAT, leave=False, disable=not log.should_show_progress()) as bar:
        images = list(read_calibration_images(files, options, size))
        if not images:
            return None
        bar.update(10)
        if len(images) >= MIN_IMAGES_FOR_HOLDOUT:
            calibration_images, validation_images, validation_set = (
                images[::2],
                images[1::2],
                format_count(len(images) // 2, "other image"),
            )
        else:
            calibration_images, validation_images, validation_set = images, _flip_images(images), "mirrored copies"
        reference = _detect_images(model.to_fp32(), probe_options, validation_images)
        if source != SAMPLE_SOURCE_NAME and not _has_objects(reference):
            # Ranges from empty scenes alone would clip the activations of any object.
            samples = list(read_calibration_images(list_sample_images(), Options(), size))
            calibration_images, validation_images = calibration_images[: len(samples)] + samples, _flip_images(samples)
            source, validation_set = f"{source} and {SAMPLE_SOURCE_NAME}", "mirrored copies of the samples"
            reference = _detect_images(model.to_fp32(), probe_options, validation_images)
        bar.update(15)
        recorder = model.create_recorder()
        _detect_images(recorder, probe_options, calibration_images)
        bar.update(15)
        headroom = 1 if _has_objects(reference) else NO_OBJECT_HEADROOM
        for plans, float_fraction in recorder.generate_plans(headroom, lambda fraction: bar.update(int(45 * fraction))):
            agreement = DetectionAgreement.from_pairs(
                zip(reference, _detect_images(model.to_int8(plans), probe_options, validation_images), strict=True)
            )
            if _is_acceptable(agreement):
                return Calibration(
                    source,
                    [image.label for image in calibration_images],
                    validation_set,
                    agreement,
                    float_fraction,
                    plans,
                )
            bar.update(3)
    raise UsageError(
        f"--int8 does not suit this model on {source}: even with {float_fraction:.0%} of its layers in "
        "float, int8 kept "
        f"only {agreement}. Run without --int8, or --calibrate on other images"
    )


def _has_objects(detections: Sequence[Detections]) -> bool:
    return any((image_detections.confidence > MIN_REFERENCE_SCORE).any() for image_detections in detections)


def _is_acceptable(agreement: DetectionAgreement) -> bool:
    matched_count, reference_count = agreement
    return matched_count >= MIN_KEPT_FRACTION * reference_count or (
        matched_count > 0 and reference_count - matched_count <= TOLERATED_LOST_BOXES
    )


def _flip_images(images: Sequence[CalibrationImage]) -> list[CalibrationImage]:
    return [CalibrationImage(label, cv2.flip(pixels, 1)) for label, pixels in images]


def _detect_images(model: ModelLike, options: Options, images: Sequence[CalibrationImage]) -> list[Detections]:
    frames = [image_to_frame(image.pixels, options) for image in images]
    results = list(Engine(model, options).process_images(frames))
    for image, result in zip(images, results, strict=True):
        if result.error:
            raise UsageError(f"--int8 cannot calibrate on {image.label}: {result.error}")
    return [result.detections for result in results]
