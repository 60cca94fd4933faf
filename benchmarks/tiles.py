"""`--tile` beside sahi and beside no tiles, on mosaics of labeled photos; and a 20,000-pixel image."""

import io
import json
from contextlib import redirect_stdout
from typing import Any

import cv2
import numpy as np
from pycocotools import mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from . import workloads
from .harness import DETECT_COMMAND, Command, build_parser, compare_commands, run_command

# sahi loads a YOLOv5 file through torch.hub, here from the checkout, and keeps its own defaults for merging.
SAHI_SCRIPT = """
import json, pathlib, sys, torch
from sahi import AutoDetectionModel
from sahi.models.base import DetectionModel
from sahi.predict import get_sliced_prediction
checkout, weights, images, confidence, categories, merge, output = sys.argv[1:]
DetectionModel.check_dependencies = lambda self: None  # the checkout stands in for the yolov5 package
network = torch.hub.load(checkout, "custom", weights, source="local", device="cpu")
model = AutoDetectionModel.from_pretrained(
    "yolov5", model=network, confidence_threshold=float(confidence), device="cpu"
)
options = dict(postprocess_type="NMS", postprocess_match_metric="IOU") if merge == "nms" else {}
ids, rows = json.loads(categories), []
for path in sorted(pathlib.Path(images).iterdir()):
    detections = get_sliced_prediction(str(path), model, 640, 640, 0.2, 0.2, verbose=0, **options)
    rows += [x | {"category_id": ids[x["category_id"]]} for x in detections.to_coco_predictions(int(path.stem))]
pathlib.Path(output).mkdir(exist_ok=True)
rows = [{key: x[key] for key in ("image_id", "category_id", "bbox", "score")} for x in rows]
pathlib.Path(output, "coco.json").write_text(json.dumps(rows, default=float))
"""


def compute_recall(detections: list[dict[str, Any]], labels: list[dict[str, Any]]) -> float:
    """The fraction of labels that a box of their class covers at IoU 0.5."""
    hits = 0
    for label in labels:
        boxes = [
            detection["bbox"]
            for detection in detections
            if all(detection[key] == label[key] for key in ("image_id", "category_id"))
        ]
        hits += bool(boxes) and mask.iou(np.array(boxes, float), np.array([label["bbox"]], float), [0]).max() >= 0.5
    return hits / len(labels)


def evaluate_accuracy(results: str, labels: str) -> str:
    with redirect_stdout(io.StringIO()):
        ground_truth = COCO(labels)
        detections = ground_truth.loadRes(results)
        evaluation = COCOeval(ground_truth, detections, "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    recall = compute_recall(detections.dataset["annotations"], ground_truth.dataset["annotations"])
    ap, ap50 = 100 * evaluation.stats[:2]
    return f"AP {ap:.1f}, AP50 {ap50:.1f}, recall {recall:.1%}, {len(detections.anns)} boxes"


def main() -> None:
    from utils.config.class_names import load_coco_metadata

    parser = build_parser(__doc__)
    parser.add_argument("--conf", default="0.25")
    parser.add_argument("--seed", type=int, default=0, help="of where the photos lie on the mosaics")
    parser.add_argument("--huge", action="store_true", help="run the 20,000-pixel image instead")
    arguments = parser.parse_args()
    output_directory = workloads.create_temp_directory()
    base_command: list[object] = [
        *DETECT_COMMAND,
        "--weights",
        arguments.weights,
        "--device",
        "cpu",
        "--project",
        output_directory,
        "--exist-ok",
    ]
    if arguments.huge:
        cv2.imwrite(str(output_directory / "huge.jpg"), workloads.make_mosaic(0, 32, 32, (625, 625)))
        print(
            "20,000 x 20,000 (1,144 MB of pixels):",
            run_command([*base_command, "--source", output_directory / "huge.jpg", "--tile", 640, "--max-det", 10**5])[
                0
            ],
        )
        return

    images, labels = workloads.create_labeled_mosaics(4, arguments.seed)
    base_command += ["--source", images, "--conf-thres", arguments.conf, "--nosave", "--save-coco"]
    commands: dict[str, Command] = {
        "tiles": [*base_command, "--name", "tiles", "--tile", 640],
        "whole": [*base_command, "--name", "whole"],
    }
    if arguments.peer_python:
        categories = json.dumps(list(map(int, load_coco_metadata()["category_ids"])))
        sahi = [
            arguments.peer_python,
            "-c",
            SAHI_SCRIPT,
            arguments.upstream,
            arguments.weights,
            images,
            arguments.conf,
            categories,
        ]
        commands |= {
            f"sahi-{merge}": [*sahi, merge, output_directory / f"sahi-{merge}"] for merge in ("default", "nms")
        }
    compare_commands("8 mosaics of 2800x2800", commands, arguments.rounds)
    for name in commands:
        print(f"  {name:<14}{evaluate_accuracy(str(output_directory / name / 'coco.json'), str(labels))}")


if __name__ == "__main__":
    main()
