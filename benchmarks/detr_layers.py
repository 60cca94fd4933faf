"""DETR's AP after each decoder layer, with and without NMS, and its AP by size beside YOLO's."""

import json
import sys
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from . import workloads
from .harness import ROOT, TESTDATA, build_parser, run_command

DECODER_LAYER_COUNTS, OBJECT_SIZES = range(1, 7), ["small", "medium", "large"]


def evaluate_model(weights: object, *flags: object) -> Any:
    directory = workloads.create_temp_directory()
    run_command(
        [sys.executable, ROOT / "val.py", "--weights", weights, "--data", TESTDATA / "coco/instances.json", *flags],
        directory,
    )
    rows = json.loads((directory / "runs/val/exp/results.json").read_text())["results"]
    print(
        weights,
        *flags,
        *({key: round(row[key], 2) for key in ("AP", "AP50", *OBJECT_SIZES)} for row in rows),
        flush=True,
    )
    return rows


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument("plot", help="the PNG file to write")
    arguments = parser.parse_args()
    (yolo,) = evaluate_model(arguments.weights)
    layers = [
        evaluate_model("facebook/detr-resnet-50", "--decoder-layers", n, "--versus", "iou-thres 0.7")
        for n in DECODER_LAYER_COUNTS
    ]

    figure = Figure((9, 3.6), layout="constrained")
    by_layer, by_size = figure.subplots(1, 2)
    for setting, label in enumerate(("no NMS", "NMS at IoU 0.7")):
        by_layer.plot(DECODER_LAYER_COUNTS, [rows[setting]["AP"] for rows in layers], marker="o", label=label)
    by_layer.set(xlabel="decoder layers", ylabel="AP")
    for shift, label, row in ((-0.2, "DETR-R50", layers[-1][0]), (0.2, "yolov5n", yolo)):
        by_size.bar_label(
            by_size.bar(np.arange(3) + shift, [row[size] for size in OBJECT_SIZES], 0.4, label=label), fmt="%.1f"
        )
    by_size.set(xticks=range(3), xticklabels=OBJECT_SIZES, xlabel="object size", ylabel="AP", ylim=(0, 72))
    by_layer.legend()
    by_size.legend()
    figure.savefig(arguments.plot, dpi=100)


if __name__ == "__main__":
    main()
