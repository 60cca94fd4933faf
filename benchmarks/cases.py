"""The work that whole processes and Python calls are both timed on."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from . import workloads


class BenchmarkCase(NamedTuple):
    title: str
    create_source: Callable[[], Path]
    flags: tuple[str, ...] = ()
    lookonce_flags: tuple[str, ...] = ()  # upstream cannot track or quantize, and its --half is far slower on a CPU
    ensemble_size: int = 1  # number of copies of the weights
    weights: str | None = None  # in the reference data, in place of --weights


def get_case(name: str) -> BenchmarkCase:
    """Any other name is the path of a source."""
    if name not in CASES | MODEL_CASES and not Path(name).exists():
        raise SystemExit(f"{name} is neither a case nor a file or directory")
    return (CASES | MODEL_CASES).get(name) or BenchmarkCase(name, Path(name).absolute)


def get_single_image() -> Path:
    return workloads.create_sample_images(256) / "000000.jpg"


CASES = {
    "photos": BenchmarkCase("256 photos", lambda: workloads.create_sample_images(256)),
    "half": BenchmarkCase(
        "256 photos with --half", lambda: workloads.create_sample_images(256), lookonce_flags=("--half",)
    ),
    "int8": BenchmarkCase(
        "256 photos with --int8", lambda: workloads.create_sample_images(256), lookonce_flags=("--int8",)
    ),
    "large": BenchmarkCase("24 photos of 12 MP", lambda: workloads.create_large_images(24)),
    "one": BenchmarkCase("one photo", get_single_image),
    "cold": BenchmarkCase("one photo, cold cache", get_single_image),
    "help": BenchmarkCase("--help", get_single_image, ("--help",)),
    "augment": BenchmarkCase("128 photos with --augment", lambda: workloads.create_sample_images(128), ("--augment",)),
    "ensemble": BenchmarkCase(
        "128 photos, an ensemble of two", lambda: workloads.create_sample_images(128), ensemble_size=2
    ),
    "video": BenchmarkCase("300 frames of 1080p", lambda: workloads.create_video(1920, 1080, 300)),
    "video-int8": BenchmarkCase(
        "300 frames of 1080p with --int8", lambda: workloads.create_video(1920, 1080, 300), (), ("--int8",)
    ),
    "video-nosave": BenchmarkCase(
        "300 frames of 1080p with --nosave", lambda: workloads.create_video(1920, 1080, 300), ("--nosave",)
    ),
    "video-4k": BenchmarkCase("90 frames of 4K", lambda: workloads.create_video(3840, 2160, 90)),
    "video-tiny": BenchmarkCase("300 frames of 160x120", lambda: workloads.create_video(160, 120, 300)),
    "track": BenchmarkCase(
        "300 frames of 720p, tracked", lambda: workloads.create_video(1280, 720, 300), lookonce_flags=("--track",)
    ),
    "thumbnails": BenchmarkCase("256 thumbnails", lambda: workloads.create_thumbnails(256)),
    "panoramas": BenchmarkCase("32 panoramas of 7680x960", lambda: workloads.create_mosaics(32, 1, 6, (1280, 960))),
    "png": BenchmarkCase("128 PNG photos", lambda: workloads.create_sample_images(128, ".png")),
    "heic": BenchmarkCase("64 HEIC photos", lambda: workloads.create_sample_images(64, ".heic")),
    "shapes": BenchmarkCase("300 images of 300 shapes", lambda: workloads.create_random_size_images(300)),
    "crowds": BenchmarkCase(
        "64 crowded scenes with crops",
        lambda: workloads.create_mosaics(64, 3, 3, (426, 320)),
        ("--save-crop", "--conf-thres", "0.05"),
    ),
    "1280": BenchmarkCase("64 photos at --imgsz 1280", lambda: workloads.create_sample_images(64), ("--imgsz", "1280")),
}

# Each task and family on its own weights, for --ultralytics. Those under families/ are random, and find little.
MODEL_CASES = {
    name: BenchmarkCase(
        f"256 photos, {Path(weights).stem}", lambda: workloads.create_sample_images(256), weights=weights
    )
    for name, weights in {
        "masks": "trained/yolov8n-seg.pt",
        "masks-26": "trained/yolo26n-seg-paving.pt",
        "pose": "trained/yolov8n-pose.pt",
        "classify": "trained/yolo11n-cls-pets.pt",
        "v9": "families/yolov9t.pt",
        "v10": "trained/yolov10n-cars.pt",
        "v12": "families/yolo12.pt",
        "rtdetr": "families/rtdetr.pt",
    }.items()
} | {
    "obb": BenchmarkCase(
        "128 aerial photos, yolov8n-obb", lambda: workloads.create_aerial_images(128), weights="trained/yolov8n-obb.pt"
    ),
    "masks-large": BenchmarkCase(
        "24 photos of 12 MP, yolov8n-seg",
        lambda: workloads.create_mosaics(24, 3, 3, (1333, 1000)),
        weights="trained/yolov8n-seg.pt",
    ),
}
