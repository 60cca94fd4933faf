"""Checks a GPU against the CPU, names the stage that limits it, and compares it with the peers.

It runs unattended: a case that fails is reported and the rest go on, and no case starts after `--budget` seconds.
"""

import argparse
import logging
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from models.weights.download import resolve_weights_path

from . import gpu_comparisons, gpu_stages
from .gpu_inputs import BenchmarkConfig

PARTS: dict[str, Callable[[BenchmarkConfig], None]] = {
    "agreement": gpu_stages.check_agreement,
    "stages": gpu_stages.measure_stages,
    "variants": gpu_comparisons.compare_variants,
    "frame": gpu_comparisons.benchmark_single_frames,
    **{name: partial(gpu_comparisons.benchmark_case, name) for name in gpu_comparisons.CASES},
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=list(PARTS), help="by default, agreement and stages")
    parser.add_argument("--weights", default="yolov5s.pt", help="anything that detect.py takes")
    parser.add_argument("--mask-weights", default="yolov8n-seg.pt", help="for the part `masks`")
    parser.add_argument("--device", default="0")
    parser.add_argument("--half", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--photos", type=Path, help="a directory of JPEG files to repeat, in place of the samples")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies every case's number of images")
    parser.add_argument("--budget", type=float, default=360, help="seconds after which no further part starts")
    parser.add_argument("--peer-python", type=os.path.abspath, help="a Python that has ultralytics installed")
    parser.add_argument("--peer-batches", type=int, nargs="+", default=[32], help="the peer's best counts")
    parser.add_argument("--upstream", type=os.path.abspath, help="a checkout of ultralytics/yolov5")
    arguments = parser.parse_args()
    if arguments.scale <= 0 or (arguments.upstream and not arguments.peer_python):
        parser.error("--scale must be positive, and --upstream needs --peer-python")
    return arguments


def main() -> int:
    arguments, start, failed_parts = parse_arguments(), time.monotonic(), []
    logging.getLogger("lookonce").setLevel(logging.WARNING)
    for name in arguments.parts or ["agreement", "stages"]:
        if time.monotonic() - start > arguments.budget:
            print(f"{name}: skipped, since --budget {arguments.budget:g} s is spent", flush=True)
            continue
        try:
            weights = resolve_weights_path(arguments.mask_weights if name == "masks" else arguments.weights).absolute()
            config = BenchmarkConfig._make(getattr(arguments, field) for field in BenchmarkConfig._fields)
            PARTS[name](config._replace(weights=weights))
        except (Exception, SystemExit) as error:
            failed_parts.append(name)
            print(f"{name}: failed: {error}", flush=True)
    return int(bool(failed_parts))


if __name__ == "__main__":
    sys.exit(main())
