"""From Python, with the model loaded: `Detector` and `run` beside the peers' own Python interfaces.

Run it with a Python that has both lookonce's requirements and the peers. The peer follows the
weights: torch.hub's YOLOv5 with --upstream, transformers for DETR, and ultralytics otherwise. Cases
of `benchmarks.commands` may be named, to time them through `run` and `Detector.stream` instead.
"""

import argparse
import contextlib
import importlib
import io
import os
import sys
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import torch

from utils.cli.parser import OptionParser
from utils.core.types import Array

from . import workloads
from .cases import BenchmarkCase, get_case, get_single_image
from .harness import (
    BENCHMARK_ENVIRONMENT,
    DETECT_COMMAND,
    build_parser,
    compare_calls,
    compare_commands,
    import_upstream,
)

PeerFunction = Callable[[list[Array]], object]
PEER_BATCH_SIZE = 8
CALLER_THREAD_COUNT = 8
TRANSFORMERS_SCRIPT = """
import sys, torch
from PIL import Image
from transformers import AutoImageProcessor, DetrForObjectDetection
processor, model = AutoImageProcessor.from_pretrained(sys.argv[1]), DetrForObjectDetection.from_pretrained(sys.argv[1])
image = Image.open(sys.argv[2])
with torch.inference_mode():
    outputs = model(**processor(image, return_tensors="pt"))
print(processor.post_process_object_detection(outputs, 0.7, [image.size[::-1]]))
"""


def load_transformers_peer(weights: str, device: str) -> PeerFunction:
    library = importlib.import_module("transformers")
    processor = library.AutoImageProcessor.from_pretrained(weights)
    model = library.DetrForObjectDetection.from_pretrained(weights).to(device)

    @torch.inference_mode()
    def detect_images(images: list[Array]) -> object:
        rgb = [np.ascontiguousarray(image[..., ::-1]) for image in images]
        outputs = model(**processor(rgb, return_tensors="pt").to(device))
        return processor.post_process_object_detection(outputs, 0.7, [image.shape[:2] for image in images])

    return detect_images


def wrap_without_stdout(function: Callable[..., Any], **options: Any) -> Callable[[], object]:
    def call_quietly() -> None:
        with contextlib.redirect_stdout(io.StringIO()):
            function(**options)

    return call_quietly


def benchmark_detector(detect_module: Any, arguments: argparse.Namespace) -> None:
    weights, device = arguments.detr or str(arguments.weights), arguments.device
    detector = detect_module.Detector(weights, device=device, half=arguments.half, conf_thres=arguments.conf)
    if arguments.detr:
        peer = load_transformers_peer(weights, device)
    elif arguments.upstream:
        hub = import_upstream(arguments.upstream, "hubconf").custom(weights, device=device, _verbose=False)
        peer = lambda images: hub([image[..., ::-1] for image in images])  # noqa: E731
    else:
        peer_keywords = {"conf": arguments.conf or 0.25, "iou": 0.45, "device": device, "verbose": False}
        peer = partial(importlib.import_module("ultralytics").YOLO(weights), **peer_keywords)
    images = workloads.load_coco_images()[: 6 if arguments.detr else arguments.photos]

    def bind_batch_size(size: int) -> Callable[[], object]:
        return lambda: [peer(images[start : start + size]) for start in range(0, len(images), size)]

    def detect_in_threads() -> object:
        """Make single calls concurrently, with thresholds that differ between them."""
        thresholds = [(arguments.conf or 0.25) + 0.01 * (index % CALLER_THREAD_COUNT) for index in range(len(images))]
        with ThreadPoolExecutor(CALLER_THREAD_COUNT) as pool:
            return list(pool.map(lambda image, threshold: detector(image, conf_thres=threshold), images, thresholds))

    calls = {"Detector, one at a time": lambda: list(map(detector, images)), "peer, one at a time": bind_batch_size(1)}
    if not (arguments.detr or arguments.upstream):
        adapter = partial(importlib.import_module("lookonce").YOLO(weights), **peer_keywords)
        calls["YOLO, one at a time"] = lambda: list(map(adapter, images))
    compare_calls("arrays", calls, arguments.rounds, len(images))
    if arguments.no_lists:
        return
    calls = {
        "Detector": lambda: detector(images),
        f"Detector, {CALLER_THREAD_COUNT} threads": detect_in_threads,
        "peer, one at a time": bind_batch_size(1),
    }
    compare_calls(
        "a list",
        calls | {f"peer, {PEER_BATCH_SIZE} at a time": bind_batch_size(PEER_BATCH_SIZE)},
        arguments.rounds,
        len(images),
    )


def benchmark_detr_processes(arguments: argparse.Namespace) -> None:
    weights, image_path = arguments.detr, get_single_image()
    commands = {
        "lookonce": [*DETECT_COMMAND, "--weights", weights, "--source", image_path, "--device", arguments.device],
        "transformers": ["env", "HF_HUB_OFFLINE=1", sys.executable, "-c", TRANSFORMERS_SCRIPT, weights, image_path],
    }
    compare_commands("one photo, whole process", commands, arguments.rounds)


def benchmark_case(detect_module: Any, upstream_run: Any, case: BenchmarkCase, arguments: argparse.Namespace) -> None:
    """Upstream's hub model reads neither directories nor videos, so `stream` is compared with its `run` with nothing
    saved."""
    explicit_options = OptionParser("").parse_options(
        ["--device", arguments.device, "--conf-thres", str(arguments.conf or 0.25), *case.flags]
    )
    parsed_options = detect_module.Options(**explicit_options)
    options = {name: getattr(parsed_options, name) for name in explicit_options} | {
        "imgsz": (parsed_options.imgsz or (640,)) * 2
    }
    options |= {"weights": [str(arguments.weights)] * case.ensemble_size, "project": workloads.create_temp_directory()}
    source, detector = case.create_source(), detect_module.Detector(**options)
    save_options, nosave_options = options | {"save_txt": True}, options | {"nosave": True, "save_crop": False}
    calls = {
        "run": wrap_without_stdout(detect_module.run, source=source, **save_options),
        "upstream": wrap_without_stdout(upstream_run, source=source, **save_options),
    }
    compare_calls(case.title, calls, arguments.rounds)
    calls = {
        "Detector.stream": lambda: deque(detector.stream(source), 0),
        "upstream, nothing saved": wrap_without_stdout(upstream_run, source=source, **nosave_options),
    }
    compare_calls(case.title, calls, arguments.rounds)


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument("cases", nargs="*", help="these need --upstream")
    parser.add_argument("--detr", metavar="HUB_ID", help="in place of --weights")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--half", action="store_true")
    parser.add_argument("--no-lists", action="store_true", help="time `Detector` only one call at a time")
    parser.add_argument("--conf", type=float)
    parser.add_argument("--photos", type=int, default=64)
    arguments = parser.parse_args()
    os.environ |= BENCHMARK_ENVIRONMENT
    # The installed package, since upstream's `models`, `utils` and `detect` are imported into this process too.
    detect_module = importlib.import_module("lookonce.detect")
    if arguments.cases:
        upstream = import_upstream(arguments.upstream, "detect").run
        for name in arguments.cases:
            benchmark_case(detect_module, upstream, get_case(name), arguments)
    else:
        benchmark_detector(detect_module, arguments)
        if arguments.detr:
            benchmark_detr_processes(arguments)


if __name__ == "__main__":
    main()
