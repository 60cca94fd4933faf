"""`torch.hub.load` of lookonce beside that of YOLOv5, on one photo at a time: how many boxes agree, and the speed.

Run it with a Python that has both lookonce's requirements and YOLOv5's.
"""

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import cv2
import numpy as np
import torch

from .harness import BENCHMARK_ENVIRONMENT, ROOT, TESTDATA, build_parser, compare_calls, import_upstream

TOLERANCE = (0.1, 0.1, 0.1, 0.1, 0.001, 0)  # of the corners in pixels, the confidence and the class


def report_agreement(models: Sequence[Any], images: Sequence[Any]) -> None:
    matched, totals = np.zeros(2, int), np.zeros(2, int)
    for image in images:
        actual, expected = (model(image).xyxy[0].cpu().numpy() for model in models)
        is_match = (np.abs(actual[:, None] - expected[None]) <= TOLERANCE).all(2)
        matched += is_match.any(1).sum(), is_match.any(0).sum()
        totals += len(actual), len(expected)
    print(f"{matched[0]} of lookonce's {totals[0]} boxes agree, and {matched[1]} of upstream's {totals[1]}")


def map_images(function: Callable[[Any], object], images: Sequence[Any]) -> list[object]:
    return list(map(function, images))


def detect_to_dataframe(model: Any, image: Any) -> object:
    return model(image).pandas().xyxy[0]


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--photos", type=int, default=32)
    arguments = parser.parse_args()
    if not arguments.upstream:
        parser.error("--upstream is needed")
    os.environ |= BENCHMARK_ENVIRONMENT
    import_upstream(arguments.upstream, "hubconf")
    keywords = {"path": arguments.weights, "source": "local", "device": arguments.device, "_verbose": False}
    repositories = {"lookonce": str(ROOT), "upstream": arguments.upstream}
    models = {name: torch.hub.load(directory, "custom", **keywords) for name, directory in repositories.items()}
    paths = sorted(map(str, (TESTDATA / "coco/images").iterdir()))[: arguments.photos]
    arrays = [np.asarray(cv2.imread(path))[..., ::-1] for path in paths]
    report_agreement(list(models.values()), paths)
    workloads: dict[str, Sequence[Any]] = {
        "files": paths,
        "arrays": arrays,
        "a camera's 720p frames": [cv2.resize(image, (1280, 720)) for image in arrays],
    }
    for title, images in workloads.items():
        calls = {
            name: partial(map_images, partial(detect_to_dataframe, model), images) for name, model in models.items()
        }
        compare_calls(f"{title}, to pandas", calls, arguments.rounds, len(images))


if __name__ == "__main__":
    main()
