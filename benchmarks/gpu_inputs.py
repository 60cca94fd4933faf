"""The settings and inputs of `benchmarks.gpu`, which needs no reference data."""

import itertools
import shutil
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import av
import cv2
import numpy as np

from .harness import ROOT
from .workloads import create_temp_directory, read_image

SAMPLE_SIZES = ((640, 480), (640, 427), (480, 640))  # COCO's commonest widths and heights
LARGE_SIZE, VIDEO_SIZE = (4000, 3000), (1920, 1080)
DISTINCT_LARGE_IMAGE_COUNT, DISTINCT_VIDEO_FRAMES = 8, 240


class BenchmarkConfig(NamedTuple):
    weights: Path
    device: str
    half: bool
    photos: Path | None
    scale: float
    peer_python: str | None
    peer_batches: list[int]
    upstream: str | None

    @property
    def model_options(self) -> dict[str, Any]:
        return {"device": self.device, "backend": "torch", "half": self.half}

    def scale_count(self, count: int) -> int:
        return max(round(count * self.scale), 2)


@cache
def list_distinct_photos(directory: Path | None) -> list[Path]:
    """Copies of the JPEG files in `directory`, or else the sample images, resized and mirrored."""
    output_directory = create_temp_directory()
    if directory:
        return [Path(shutil.copy(path, output_directory)) for path in sorted(directory.glob("*.jpg"))]
    samples = [read_image(path) for path in sorted((ROOT / "data/images").glob("*.jpg"))]
    variants = itertools.product(samples + [cv2.flip(image, 1) for image in samples], SAMPLE_SIZES)
    for index, (image, size) in enumerate(variants):
        cv2.imwrite(str(output_directory / f"{index:02}.jpg"), cv2.resize(image, size))
    return sorted(output_directory.iterdir())


def link_repeatedly(files: list[Path], count: int) -> Path:
    directory = create_temp_directory()
    for index, path in zip(range(count), itertools.cycle(files), strict=False):
        (directory / f"{index:06}.jpg").hardlink_to(path)
    return directory


@cache
def make_photos(directory: Path | None, count: int) -> Path:
    return link_repeatedly(list_distinct_photos(directory), count)


@cache
def make_large_photos(directory: Path | None, count: int) -> Path:
    """12 MP in 4:2:0. Noise gives the enlarged photos a camera's file size, about 3 MB."""
    output_directory, random = create_temp_directory(), np.random.default_rng(0)
    noise = random.integers(0, 12, (*LARGE_SIZE[::-1], 1), np.uint8).repeat(3, 2)
    for path in list_distinct_photos(directory)[:DISTINCT_LARGE_IMAGE_COUNT]:
        image = cv2.add(cv2.resize(read_image(path), LARGE_SIZE), noise)
        cv2.imwrite(str(output_directory / path.name), image, (cv2.IMWRITE_JPEG_QUALITY, 92))
    return link_repeatedly(sorted(output_directory.iterdir()), count)


@cache
def make_video(directory: Path | None, frame_count: int) -> Path:
    """1080p H.264 at 30 frames a second that pans across photos. The encoded packets repeat."""
    path, (width, height) = create_temp_directory() / "clip.mp4", VIDEO_SIZE
    images = [cv2.resize(read_image(path), (width + 120, height)) for path in list_distinct_photos(directory)[:8]]
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 30, {"preset": "veryfast", "crf": "20", "bf": "0"})
        stream.codec_context.width, stream.codec_context.height = width, height
        packets = []
        for index in range(min(frame_count, DISTINCT_VIDEO_FRAMES)):
            pixels = images[index // 30 % len(images)][:, 4 * (index % 30) :][:, :width]
            frame = av.VideoFrame.from_ndarray(pixels.astype(np.uint8), "bgr24").reformat(format="yuv420p")
            frame.pts = index
            packets += stream.encode(frame)
        packets += stream.encode(None)
        for index, original in zip(range(frame_count), itertools.cycle(packets), strict=False):
            packet = av.Packet(bytes(original))
            packet.stream, packet.time_base, packet.is_keyframe = stream, original.time_base, original.is_keyframe
            packet.pts, packet.dts, packet.duration = index, index, 1
            container.mux(packet)
    return path
