"""A GPU's agreement with the CPU, and the rate of each stage."""

import json
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from copy import copy
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import cv2
import numpy as np
import simplejpeg

import detect
from utils.concurrency.batching import InferenceSession
from utils.core.types import Array
from utils.engine import fast_paths
from utils.entry_points import DetectionJob, ModelLike, resolve_thread_count
from utils.preprocess.model_interface import AcceleratorLike, PredictionLike

from .gpu_inputs import BenchmarkConfig, list_distinct_photos, make_photos, make_video
from .workloads import create_temp_directory, read_image

CONF_THRESHOLD = 0.25
SCORE_TOLERANCE, PIXEL_TOLERANCE, MIN_AGREEMENT = 0.03, 3, 0.95  # what TF32 and fp16 may change
DECODE_BOUND_FRACTION = 0.5  # of the host's time, above which decoding is named as the limit
STAGE_IMAGE_COUNT, AGREEMENT_VIDEO_FRAMES = 5000, 60


def count_matching_boxes(actual: list[detect.Detections], expected: list[detect.Detections]) -> tuple[int, int]:
    """How many of both sides' confident boxes have a match on the other side, and how many there are."""
    matched = total = 0
    for a, b in [*zip(actual, expected, strict=True), *zip(expected, actual, strict=True)]:
        close = (np.abs(a.xyxy[:, None] - b.xyxy) <= PIXEL_TOLERANCE).all(2) & (a.class_id[:, None] == b.class_id)
        close &= np.abs(a.confidence[:, None] - b.confidence) <= SCORE_TOLERANCE
        has_match = close.any(1)[a.confidence > CONF_THRESHOLD]
        matched, total = matched + int(has_match.sum()), total + len(has_match)
    return matched, total


class CachedOutputModel:
    """A model that repeats its first prediction for each input shape, so that inference takes no time."""

    def __init__(self, model: ModelLike) -> None:
        self.config, self.weight_digests, self.sidecar_digests = (
            model.config,
            model.weight_digests,
            model.sidecar_digests,
        )
        self.description, self.batch_size, self._model = model.description, model.batch_size, model
        self.accelerator: AcceleratorLike | None = None
        self.cached_outputs: dict[tuple[int, ...], tuple[Array, PredictionLike]] = {}

    def get_session_count(self, concurrency: int) -> int:
        return self._model.get_session_count(concurrency)

    def open_sessions(self, session_count: int) -> list[InferenceSession[PredictionLike]]:
        def wrap_with_cache(session: InferenceSession[PredictionLike]) -> InferenceSession[PredictionLike]:
            def predict(images: Array, min_score: float) -> list[PredictionLike]:
                if images.shape[1:] not in self.cached_outputs:
                    self.cached_outputs[images.shape[1:]] = images[0].copy(), session(images[:1], min_score)[0]
                return [copy(self.cached_outputs[images.shape[1:]][1]) for _ in images]

            return predict

        return list(map(wrap_with_cache, self._model.open_sessions(session_count)))


def measure_seconds(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def measure_job_rate(model: ModelLike, options: detect.Options, count: int) -> float:
    """Photos a second through the command's job. As in the command, the device's planning for each shape counts."""
    start = time.perf_counter()
    if failed := DetectionJob(options, lambda *_: model).run().failed:
        raise SystemExit(f"error: {len(failed)} photos failed: {next(iter(failed.values()))}")
    return count / (time.perf_counter() - start)


def measure_decode_rate(directory: Path, count: int, cores: int) -> float:
    with ThreadPoolExecutor(cores) as pool:
        files = sorted(directory.iterdir())
        return count / measure_seconds(
            lambda: list(pool.map(lambda path: simplejpeg.decode_jpeg(path.read_bytes()).shape, files))
        )


def measure_device_rate(model: ModelLike, images: list[Array], batch_size: int, count: int, cores: int) -> float:
    """Images a second when every session always has a full batch ready. Uploads and downloads count."""
    sessions = model.open_sessions(model.get_session_count(cores))
    batches = [np.stack([image] * batch_size) for image in images]
    rounds = max(count // (len(sessions) * len(batches) * batch_size), 1)

    def feed(session: InferenceSession[PredictionLike], times: int) -> None:
        for batch in batches * times:
            session(batch, CONF_THRESHOLD)

    with ExitStack() as stack:  # a thread for each session, since cuDNN's plans belong to the thread that made them
        threads = [stack.enter_context(ThreadPoolExecutor(1)) for _ in sessions]

        def feed_all(times: int) -> None:
            for future in [
                thread.submit(feed, session, times) for thread, session in zip(threads, sessions, strict=True)
            ]:
                future.result()

        feed_all(1)
        return rounds * len(sessions) * len(batches) * batch_size / measure_seconds(lambda: feed_all(rounds))


def find_bottleneck(decoding: float, host: float, device: float) -> str:
    """From each stage's rate, where the host's includes decoding."""
    if device < host:
        return "the device"
    return "decoding" if host / decoding > DECODE_BOUND_FRACTION else "the host"


def detect_boxes(config: BenchmarkConfig, source: Path, paths: str, **options: Any) -> list[Any]:
    """The command's detections for `source`, with exactly the GPU paths `paths`."""
    options |= {
        "conf_thres": CONF_THRESHOLD - SCORE_TOLERANCE,
        "save_json": True,
        "nosave": True,
        "project": create_temp_directory(),
    }
    with mock.patch.dict(os.environ, {fast_paths.FAST_PATHS_ENV_VAR: paths}):
        output_directory = detect.run(config.weights, source, **options).folder
    with open(output_directory / "detections.jsonl") as file:
        frames = [json.loads(line)["detections"] for line in file]
    return [
        SimpleNamespace(
            xyxy=np.array([row["box"] for row in rows]).reshape(-1, 4),
            confidence=np.array([row["confidence"] for row in rows]),
            class_id=np.array([row["class"] for row in rows]),
        )
        for rows in frames
    ]


def check_agreement(config: BenchmarkConfig) -> None:
    """Compare each variant with the CPU in fp32. Raises if fewer than `MIN_AGREEMENT` of the boxes agree."""
    photos, subsampled = list_distinct_photos(config.photos)[: config.scale_count(128)], create_temp_directory()
    for path in photos:
        cv2.imwrite(str(subsampled / path.name), read_image(path))  # OpenCV writes 4:2:0
    video = make_video(config.photos, config.scale_count(AGREEMENT_VIDEO_FRAMES))
    sources = {"photos": (make_photos(config.photos, len(photos)), "jpeg"), "4:2:0 photos": (subsampled, "jpeg")}
    is_passing, options = True, config.model_options | {"batch_size": 32}
    for title, (source, path_name) in (sources | {"video": (video, "yuv")}).items():
        expected = detect_boxes(config, source, "none", device="cpu")
        for paths in ("none", path_name, *["kernels"] * (title == "photos" and config.device != "cpu")):
            matched, total = count_matching_boxes(detect_boxes(config, source, paths, **options), expected)
            print(f"agreement with the CPU, {title}, paths {paths}: {matched} of {total} boxes", flush=True)
            is_passing &= matched >= MIN_AGREEMENT * total
    if not is_passing:
        raise RuntimeError(f"fewer than {MIN_AGREEMENT:.0%} of the boxes agree with the CPU's")


def measure_stages(config: BenchmarkConfig) -> None:
    """Print the rate of each stage of one process that decodes on the host, and name the slowest."""
    count, core_count = config.scale_count(STAGE_IMAGE_COUNT), resolve_thread_count(None)
    source, save_options = (
        make_photos(config.photos, count),
        {"nosave": True, "save_txt": True, "project": create_temp_directory()},
    )
    options = detect.Options(
        (str(config.weights),), str(source), **dict[str, Any](save_options), **config.model_options
    )
    model = detect.load_model(options, core_count)
    replay, batch_size = CachedOutputModel(model), model.config.fixed_batch_size or model.batch_size
    measure_job_rate(replay, options, count)  # fills its cache of predictions
    decoding, host = measure_decode_rate(source, count, core_count), measure_job_rate(replay, options, count)
    device = measure_device_rate(
        model, [image for image, _ in replay.cached_outputs.values()], batch_size, count, core_count
    )
    print(f"stages: {config.weights.name} with {model.description}, {core_count} cores, {count:,} photos")
    rates = {
        "Decoding on the host": decoding,
        "One host process, with a free model": host,
        f"The device alone, in batches of {batch_size}": device,
        "One process in all, save_options labels": measure_job_rate(model, options, count),
    }
    for stage, rate in rates.items():
        print(f"  {stage:<38}{rate:>9,.0f} photos a second")
    print(f"  The limit is {find_bottleneck(decoding, host, device)}", flush=True)
