"""The processor time of drawing one image, in the default style and in YOLOv5's, as the number of boxes grows."""

import time
import timeit
from functools import partial

import numpy as np

from utils.config.class_names import load_coco_metadata
from utils.config.options import Options
from utils.postprocess.detections import Detections
from utils.visualization.annotator import Annotator

CASES = [((480, 640), 7), ((480, 640), 20), ((3000, 4000), 20), ((1080, 1920), 100), ((1080, 1920), 1000)]


def make_random_detections(size: tuple[int, int], count: int) -> Detections:
    rng = np.random.default_rng(0)
    corners = rng.uniform(0, 0.9, (count, 2))
    boxes = np.hstack([corners, corners + rng.uniform(0.2, 1, (count, 2)) / count**0.5]).clip(0, 1) * (size[::-1] * 2)
    return Detections(
        boxes.astype(np.float32), np.linspace(0.9, 0.25, count), np.arange(count) % 3, load_coco_metadata()["names"]
    )


def main() -> None:
    print("| Image | Boxes | Default | `--line-thickness 3` |\n|---|---|---|---|")
    for size, count in CASES:
        image, detections = np.zeros((*size, 3), np.uint8), make_random_detections(size, count)
        annotators = (Annotator(Options(line_thickness=thickness), detections.class_names) for thickness in (None, 3))
        draws = (partial(annotator.draw_detections, image, detections) for annotator in annotators)
        default_seconds, yolov5_seconds = (
            min(timeit.repeat(draw, timer=time.process_time, repeat=5, number=1)) for draw in draws
        )
        print(f"| {size[1]}x{size[0]} | {count} | {default_seconds * 1e3:.2f} ms | {yolov5_seconds * 1e3:.2f} ms |")


if __name__ == "__main__":
    main()
