"""`non_max_suppression` beside upstream's, lsnms and the baseline implementations, on the same tensors.

Run it with a Python that has both lookonce's requirements and the peers.
"""

import tracemalloc
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from models.api import RuntimeConfig, load_model
from utils.core.types import Array
from utils.general import non_max_suppression, xywh2xyxy
from utils.ops.nms import NmsSolver, argsort_descending
from utils.postprocess.views import plan_views, preprocess_views

from . import workloads
from .harness import build_parser, compare_calls, import_upstream
from .nms_baselines import BASELINE_NMS_FUNCTIONS


def compute_real_predictions(weights: str) -> list[torch.Tensor]:
    model = load_model([str(weights)], RuntimeConfig(device="cpu", threads=2))
    (predict,) = model.open_sessions(1)
    images = workloads.load_coco_images()[:64]
    inputs = (
        preprocess_views(plan_views(model.config, (640, 640), None, 0, image.shape[:2], 1), [image]) for image in images
    )
    predictions = (predict(batch, 0)[0] for batch in inputs)
    return [
        torch.from_numpy(np.column_stack([prediction.boxes, prediction.objectness, prediction.scores])[None])
        for prediction in predictions
    ]


def make_random_prediction(count: int, class_count: int, extent: float) -> Array:
    random = np.random.default_rng(count)
    rows = random.random((1, count, 5 + class_count), np.float32)
    rows[..., :2] *= extent
    rows[..., 2:4] = 10 + 70 * rows[..., 2:4]
    rows[..., 4:] = 0.6 + 0.4 * rows[..., 4:]
    return rows


def run_nms(boxes: Array, scores: Array, classes: Array) -> Array:
    """Run lookonce's NMS on the arguments that the baselines take."""
    order = argsort_descending(scores)
    return order[NmsSolver(boxes[order], classes[order], 0.45, "hard", "iou").run_greedy(len(order))]


def bind_batches(function: Callable[..., Any], batches: list[torch.Tensor], **options: Any) -> Callable[[], object]:
    return lambda: [function(batch, **options) for batch in batches]


def benchmark_lsnms(rounds: int) -> None:
    import lsnms

    for count in (10_000, 100_000):
        rows = make_random_prediction(count, 1, 40 * count**0.5)
        boxes, scores = (
            xywh2xyxy(rows[0, :, :4]).astype(np.float64) + 40,
            (rows[0, :, 4] * rows[0, :, 5]).astype(np.float64),
        )
        run_lookonce = partial(non_max_suppression, rows, max_det=count)
        tracemalloc.start()
        kept = len(run_lookonce()[0])
        title = f"{count:,} scattered boxes, no cap ({kept:,} kept, peak {tracemalloc.get_traced_memory()[1] >> 20} MB)"
        tracemalloc.stop()
        compare_calls(title, {"lookonce": run_lookonce, "lsnms": partial(lsnms.nms, boxes, scores, 0.45)}, rounds)


def benchmark_baselines(device: str, min_rounds: int) -> None:
    for count in (30, 300, 3000, 30_000):
        for class_count in (1, 80):
            table = make_random_prediction(count, class_count, 640)[0]
            columns = xywh2xyxy(table[:, :4]), table[:, 4].copy(), table[:, 5:].argmax(1)
            tensors = [torch.from_numpy(column).to(device) for column in columns]
            baselines = {name: partial(function, *tensors, 0.45) for name, function in BASELINE_NMS_FUNCTIONS.items()}  # type: ignore[call-arg,arg-type]
            rounds = max(min_rounds, 3000 // count)
            compare_calls(
                f"{count:,} boxes of {class_count} classes",
                {"lookonce": partial(run_nms, *columns), **baselines},
                rounds,
            )


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--only-upstream", action="store_true")
    arguments = parser.parse_args()
    real = [prediction.to(arguments.device) for prediction in compute_real_predictions(arguments.weights)]
    dense = [torch.from_numpy(make_random_prediction(25_200, 80, 640)).to(arguments.device)]
    same_shape = [prediction for prediction in real if prediction.shape == real[0].shape]
    batch = [torch.cat((same_shape * 32)[:32])]
    functions = {"lookonce": non_max_suppression}
    if arguments.upstream:
        functions["upstream"] = import_upstream(arguments.upstream, "utils.general").non_max_suppression
    for title, batches, keywords in (
        ("real predictions", real, {}),
        (
            "real predictions, conf 0.001, multi_label",
            real,
            {"conf_thres": 0.001, "iou_thres": 0.6, "multi_label": True},
        ),
        ("a batch of 32", batch, {}),
        ("25,200 candidates, max_det 300", dense, {}),
    ):
        calls = {name: bind_batches(function, batches, **keywords) for name, function in functions.items()}
        compare_calls(title, calls, 3 * arguments.rounds, len(batches))
    if not arguments.only_upstream:
        benchmark_lsnms(arguments.rounds)
        benchmark_baselines(arguments.device, arguments.rounds)


if __name__ == "__main__":
    main()
