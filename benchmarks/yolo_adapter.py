"""`from lookonce import YOLO`: its cost over a `Detector` call, and its agreement with the ultralytics package.

`agreement` and `tracking` need a Python that has both packages.
"""

import argparse
import importlib
import os
import statistics
import time
from collections.abc import Callable, Iterable
from typing import Any

import cv2
import numpy as np
from lookonce.utils.ops.iou import compute_overlap
from scipy.optimize import linear_sum_assignment
from scipy.stats.contingency import crosstab

from lookonce import YOLO

from .harness import BENCHMARK_ENVIRONMENT, TESTDATA

PIXEL_TOLERANCE, CONFIDENCE_TOLERANCE = 0.5, 0.002
MIN_MASK_IOU, MIN_TRACKED_IOU = 0.9, 0.7
OVERHEAD_WEIGHTS = ("yolov8n", "yolov8n-seg", "yolov8n-pose")
VIDEO_PATH = str(TESTDATA / "tracking/TUD-Campus.mp4")


def count_matches(actual: Any, expected: Any) -> Any:
    """Of one image's two `Results`: the matched objects of each side, and then each side's total."""
    if expected.probs is not None:
        is_equal = np.allclose(actual.probs.data.cpu(), expected.probs.data.cpu(), atol=CONFIDENCE_TOLERANCE)
        return np.array([is_equal, is_equal, 1, 1])
    rows = []
    for results in (actual.numpy(), expected.numpy()):
        boxes = results.boxes if results.obb is None else results.obb
        columns = [boxes.xyxy if results.obb is None else boxes.xyxyxyxy.reshape(-1, 8)]
        if results.keypoints is not None:
            columns += [results.keypoints.xy[..., 0], results.keypoints.xy[..., 1]]
        scaled = [np.column_stack(columns) / PIXEL_TOLERANCE, boxes.conf / CONFIDENCE_TOLERANCE, boxes.cls * 2]
        rows.append(np.column_stack([*scaled, boxes.id * 2 if boxes.is_track else np.zeros(len(boxes))]))
    is_match = (np.abs(rows[0][:, None] - rows[1]) <= 1).all(2)
    for row, column in np.argwhere(is_match) if expected.masks is not None else ():
        a, b = actual.masks.data[row].cpu() > 0, expected.masks.data[column].cpu() > 0
        is_match[row, column] = (a & b).sum() >= MIN_MASK_IOU * (a | b).sum()
    return np.array([is_match.any(1).sum(), is_match.any(0).sum(), *map(len, rows)])


def load_models(weights: str) -> list[Any]:
    """Return lookonce's model and then ultralytics'."""
    os.environ |= BENCHMARK_ENVIRONMENT
    model_classes = YOLO, importlib.import_module("ultralytics").YOLO
    return [model_class(TESTDATA / f"{weights}.pt") for model_class in model_classes]


def print_counts(label: str, counts: Any) -> None:
    print(f"{label:<44}{counts[0]} of lookonce's {counts[2]}, {counts[1]} of ultralytics' {counts[3]}", flush=True)


def report_tracking(video_path: str, trackers: list[str]) -> None:
    """Count the objects that are equal, those that overlap, and those whose ids also agree after renumbering."""
    for tracker in trackers:
        models, capture = load_models("trained/yolov8n"), cv2.VideoCapture(video_path)
        counts, id_pairs = np.zeros(4, int), []
        while (frame := capture.read()[1]) is not None:
            results = [model.track(frame, persist=True, tracker=tracker, verbose=False)[0] for model in models]
            counts += count_matches(*results)
            actual, expected = (result.boxes.numpy() for result in results)
            if actual.is_track and expected.is_track:
                is_match = compute_overlap(actual.xyxy.T[:, :, None], expected.xyxy.T[:, None]) > MIN_TRACKED_IOU
                pairs = zip(*linear_sum_assignment(is_match, maximize=True), strict=True)
                id_pairs += [(actual.id[row], expected.id[column]) for row, column in pairs if is_match[row, column]]
        pair_counts = crosstab(*np.reshape(id_pairs, (-1, 2)).T).count
        same_id_count = pair_counts[linear_sum_assignment(pair_counts, maximize=True)].sum()
        print_counts(f"{tracker}, equal", counts)
        print_counts(f"{tracker}, overlapping", [len(id_pairs), len(id_pairs), *counts[2:]])
        print_counts(f"{tracker}, same track", [same_id_count, same_id_count, *counts[2:]])


def report_agreement(paths: list[str]) -> None:
    aerial_paths = sorted(map(str, (TESTDATA / "aerial").glob("*.png")))

    def predict_individually(sources: list[str], **keywords: Any) -> Callable[[Any], Iterable[Any]]:
        return lambda model: (model(source, verbose=False, **keywords)[0] for source in sources)

    cases: list[tuple[str, str, Callable[[Any], Iterable[Any]]]] = [
        ("trained/yolov8n", "files", predict_individually(paths)),
        ("trained/yolov8n", "imgsz=320, conf=0.5", predict_individually(paths, imgsz=320, conf=0.5)),
        ("trained/yolov8n", "a list", lambda model: model(paths[:16], verbose=False)),
        ("trained/yolov8n", "a video", lambda model: model(VIDEO_PATH, stream=True, vid_stride=3, verbose=False)),
        ("formats/yolo26n", "files", predict_individually(paths)),
        ("trained/yolov10n-cars", "conf=0.05", predict_individually(paths, conf=0.05)),
        ("trained/yolov8n-seg", "files", predict_individually(paths)),
        ("trained/yolov8n-pose", "files", predict_individually(paths)),
        ("trained/yolov8n-obb", "imgsz=1024", predict_individually(aerial_paths, imgsz=1024)),
        ("trained/yolo11n-cls-pets", "files", predict_individually(paths)),
    ]
    for weights, title, run_case in cases:
        results = map(run_case, load_models(weights))
        counts = np.sum([count_matches(a, b) for a, b in zip(*results, strict=True)], 0)
        print_counts(f"{os.path.basename(weights)}, {title}", counts)


def report_overhead(paths: list[str], round_count: int) -> None:
    """Calls alternate, and the result is the median ratio of a pair's CPU times."""
    images = [cv2.imread(path) for path in paths]
    for name in OVERHEAD_WEIGHTS:
        weights = TESTDATA / f"trained/{name}.pt"
        model = YOLO(weights)
        # One loaded network serves both, since two copies differ in speed by more than the adapter costs.
        detector = model._detectors.get_detector(model.device, False)
        ratios, seconds = [], []
        for index, image in enumerate(images * round_count):
            detector(image)  # compiles for a new shape
            times = {}
            for uses_adapter in (True, False) if index % 2 else (False, True):
                start_time = time.process_time()
                model(image, verbose=False)[0].boxes.xyxy if uses_adapter else detector(image, iou_thres=0.5).xyxy
                times[uses_adapter] = time.process_time() - start_time
            ratios.append(times[True] / times[False])
            seconds.append(times[False])
        milliseconds, overhead = statistics.median(seconds) * 1000, statistics.median(ratios) - 1
        print(f"{name:<14}Detector {milliseconds:.1f} ms of CPU time, YOLO {overhead:+.1%}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=("overhead", "agreement", "tracking"))
    parser.add_argument("--video", default=str(TESTDATA / "tracking/TUD-Stadtmitte.mp4"))
    parser.add_argument("--trackers", nargs="+", default=["bytetrack.yaml", "botsort.yaml", "ultralytics-tracker.yaml"])
    parser.add_argument("--photos", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    paths = sorted(map(str, (TESTDATA / "coco/images").iterdir()))[: arguments.photos]
    if arguments.case == "overhead":
        report_overhead(paths, arguments.rounds)
    elif arguments.case == "tracking":
        report_tracking(arguments.video, arguments.trackers)
    else:
        report_agreement(paths)


if __name__ == "__main__":
    main()
