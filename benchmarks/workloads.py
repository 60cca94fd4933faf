"""Inputs made from the reference photos. Each is built once, in a temporary directory."""

import atexit
import itertools
import json
import shutil
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path

import av
import cv2
import numpy as np

from utils.core.types import Array

from .harness import TESTDATA

ImageTransform = Callable[[Array, int], Array]


def create_temp_directory() -> Path:
    path = Path(tempfile.mkdtemp(prefix="lookonce-bench-"))
    atexit.register(shutil.rmtree, path)
    return path


@cache
def load_coco_images() -> list[Array]:
    return [read_image(path) for path in sorted((TESTDATA / "coco/images").iterdir())]


def read_image(path: Path) -> Array:
    image = cv2.imread(str(path))
    assert image is not None, path
    return image


def create_image_directory(
    count: int, transform: ImageTransform, suffix: str = ".jpg", unique_count: int = 256
) -> Path:
    """The photos and then their mirror images, edited. Past `unique_count`, files repeat."""
    directory = create_temp_directory()
    source_images = itertools.cycle(load_coco_images() + [cv2.flip(image, 1) for image in load_coco_images()])
    for index, image in zip(range(count), source_images, strict=False):
        path = directory / f"{index:06}{suffix}"
        if index >= unique_count:
            path.hardlink_to(directory / f"{index % unique_count:06}{suffix}")
        elif suffix == ".heic":
            import pillow_heif

            edited = transform(image, index)
            pillow_heif.from_bytes("BGR", edited.shape[1::-1], edited.tobytes()).save(path, quality=50)
        else:
            cv2.imwrite(str(path), transform(image, index))
    return directory


@cache
def create_sample_images(count: int, suffix: str = ".jpg") -> Path:
    return create_image_directory(count, lambda image, index: image, suffix)


@cache
def create_thumbnails(count: int) -> Path:
    return create_image_directory(
        count, lambda image, index: cv2.resize(image, None, fx=0.15, fy=0.15, interpolation=cv2.INTER_AREA)
    )


def create_large_images(count: int) -> Path:
    """A real 12 MP photo, shifted differently each time."""
    source_image = read_image(TESTDATA / "images/large/rooftops_12mp_ultrahdr.jpg")
    return create_image_directory(count, lambda image, index: np.roll(source_image, 101 * index, axis=1))


def create_aerial_images(count: int) -> Path:
    """A harbor and a bus depot in turn, shifted differently each time."""
    source_images = [read_image(path) for path in sorted((TESTDATA / "aerial").glob("*.png"))]
    return create_image_directory(
        count, lambda image, index: np.roll(source_images[index % len(source_images)], 7 * index, axis=1)
    )


def create_random_size_images(count: int) -> Path:
    sizes = np.random.default_rng(0).integers(120, 1400, (count, 2)).tolist()
    return create_image_directory(count, lambda image, index: cv2.resize(image, sizes[index]), unique_count=count)


def make_mosaic(index: int, rows: int, columns: int, size: tuple[int, int]) -> Array:
    cells = (cv2.resize(load_coco_images()[n % len(load_coco_images())], size) for n in itertools.count(index * 7))
    return np.vstack([np.hstack([next(cells) for _ in range(columns)]) for _ in range(rows)])


def create_mosaics(count: int, rows: int, columns: int, size: tuple[int, int]) -> Path:
    return create_image_directory(count, lambda image, index: make_mosaic(index, rows, columns, size))


@cache
def create_video(width: int, height: int, frame_count: int) -> Path:
    """H.264 at 30 frames a second, from a clip of a highway played back and forth."""
    with av.open(str(TESTDATA / "videos/highway_720p_h264.mp4")) as source:
        video_frames = [frame.reformat(width, height, "yuv420p") for frame in source.decode(video=0)]
    path = create_temp_directory() / "clip.mp4"
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 30, {"preset": "veryfast", "crf": "20"})
        stream.codec_context.width, stream.codec_context.height = width, height
        for index, video_frame in zip(
            range(frame_count), itertools.cycle(video_frames + video_frames[::-1]), strict=False
        ):
            frame = av.VideoFrame.from_ndarray(video_frame.to_ndarray(), "yuv420p")
            frame.pts = index
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


def create_labeled_mosaics(grid_size: int, seed: int = 0) -> tuple[Path, Path]:
    """Mosaics of `grid_size` x `grid_size` photos at their own size, placed off any tile grid, and their COCO
    labels."""
    ground_truth = json.loads((TESTDATA / "coco/instances.json").read_text())
    directory, random, cell = create_temp_directory(), np.random.default_rng(seed), 700
    (directory / "images").mkdir()
    images, annotations = [], []
    for number, start in enumerate(range(0, len(ground_truth["images"]), grid_size * grid_size)):
        mosaic = np.full((grid_size * cell, grid_size * cell, 3), 114, np.uint8)
        for cell_index, entry in enumerate(ground_truth["images"][start : start + grid_size * grid_size]):
            source_image = read_image(TESTDATA / "coco/images" / entry["file_name"])
            top, left = (
                n * cell + int(random.integers(cell - size))
                for n, size in zip(divmod(cell_index, grid_size), source_image.shape, strict=False)
            )
            mosaic[top : top + source_image.shape[0], left : left + source_image.shape[1]] = source_image
            for label in (
                annotation for annotation in ground_truth["annotations"] if annotation["image_id"] == entry["id"]
            ):
                box = [label["bbox"][0] + left, label["bbox"][1] + top, *label["bbox"][2:]]
                annotations.append(label | {"image_id": number, "bbox": box})
        cv2.imwrite(str(directory / f"images/{number}.jpg"), mosaic)
        images.append(
            {"id": number, "file_name": f"{number}.jpg", "width": grid_size * cell, "height": grid_size * cell}
        )
    (directory / "instances.json").write_text(json.dumps(ground_truth | {"images": images, "annotations": annotations}))
    return directory / "images", directory / "instances.json"
