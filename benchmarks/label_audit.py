"""Count the injected label errors in the first 100 rows of disagreements.csv, on the 128 COCO photos."""

import argparse
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, get_args

import numpy as np

import detect
from utils.config.options import Options
from utils.core.types import Array, Size
from utils.engine.engine import Engine
from utils.evaluation.dataset import read_dataset
from utils.evaluation.ground_truth import MATCH_IOU_THRESHOLD, GroundTruth
from utils.evaluation.label_audit import Disagreement, DisagreementKind, rank_disagreements
from utils.evaluation.prediction import EvaluationSample, predict_dataset
from utils.ops.iou import compute_overlap
from utils.postprocess.filter_factory import build_detection_filter

from .harness import TESTDATA

KINDS = get_args(DisagreementKind)
ERRORS_PER_KIND, ROW_COUNT, CLASS_COUNT = 20, 100, 80
SHIFTED_IOU_RANGE, DUPLICATE_IOU_RANGE = (0.2, 0.6), (0.7, 1.0)  # with the original label


class InjectedError(NamedTuple):
    source: str
    kind: DisagreementKind
    class_id: int  # of the original label
    box: Array


def predict_samples(weights: str) -> tuple[list[EvaluationSample], dict[str, Size]]:
    """Return the samples under val.py's default settings, and each source's image size."""
    options = Options(weights=(weights,), conf_thres=0.001, device="cpu")
    model, dataset = detect.load_model(options, 2), read_dataset(None, str(TESTDATA / "coco/images"), None, "val")
    names, sizes = Engine(model, options).names, {}
    filters = [build_detection_filter(options, model.config, names, model.config.needs_nms, default_iou=0.6)]
    callbacks = [lambda result, _: sizes.update({result.source: result.image_size})]
    engine = Engine(model, options, filters)
    return predict_dataset(engine, filters, [300], dataset, dataset.map_model_classes(names), callbacks).samples[
        0
    ], sizes


def perturb_box(box: Array, size: Size, iou_range: tuple[float, float], generator: np.random.Generator) -> Array:
    """Move each edge of `box` at random within an image of `size`, until the IoU with `box` is in `iou_range`."""
    while True:
        offsets = generator.normal(0, (1 - iou_range[0]) / 3, 4) * np.tile(box[2:] - box[:2], 2)
        moved = (box + offsets).clip(0, size[::-1] * 2)
        if (moved[2:] > moved[:2]).all() and iou_range[0] <= compute_overlap(box, moved) <= iou_range[1]:
            return moved


def inject_errors(
    samples: Sequence[EvaluationSample], sizes: dict[str, Size], seed: int, min_confidence: float
) -> tuple[list[GroundTruth], list[InjectedError]]:
    """Corrupt labels that have a detection of their class from `min_confidence` up."""
    generator, visible_labels = np.random.default_rng(seed), []
    for sample_index, sample in enumerate(samples):
        detections = sample.detections[sample.detections.confidence >= min_confidence]
        is_match = sample.ground_truth.compute_iou(detections) >= MATCH_IOU_THRESHOLD
        is_match &= sample.ground_truth.class_ids[:, None] == detections.class_id
        visible_labels += [(sample_index, index) for index in np.flatnonzero(is_match.any(1)).tolist()]
    selected = generator.permutation(visible_labels)[: ERRORS_PER_KIND * len(KINDS)].tolist()
    kinds = {tuple(key): KINDS[number % len(KINDS)] for number, key in enumerate(selected)}
    ground_truths, errors = [], []
    for sample_index, (source, labels, *_) in enumerate(samples):
        rows = []
        for index, (class_id, box) in enumerate(zip(labels.class_ids.tolist(), labels.boxes, strict=True)):
            if kind := kinds.get((sample_index, index)):
                errors.append(InjectedError(source, kind, class_id, box))
            if kind in (None, "duplicate"):
                rows.append((index, class_id, box))
            if kind == "wrong class":
                rows.append((index, (class_id + generator.integers(1, CLASS_COUNT)) % CLASS_COUNT, box))
            if kind in ("badly placed", "duplicate"):
                iou_range = DUPLICATE_IOU_RANGE if kind == "duplicate" else SHIFTED_IOU_RANGE
                rows.append((index, class_id, perturb_box(box, sizes[source], iou_range, generator)))
        indices, class_ids = (np.array([row[column] for row in rows], np.int64) for column in (0, 1))
        boxes = np.reshape([row[2] for row in rows], (-1, 4))
        ground_truths.append(replace(labels[indices], class_ids=class_ids, boxes=boxes))
    return ground_truths, errors


def count_reported_errors(errors: Sequence[InjectedError], rows: Sequence[Disagreement]) -> Counter[str]:
    """Count by kind the `errors` for which one of `rows` has the same kind and predicts the original object."""
    return Counter(
        error.kind
        for error in errors
        if any(
            (row.source, row.kind, row.prediction.class_id) == (error.source, error.kind, error.class_id)
            and compute_overlap(error.box, np.array(row.prediction.xyxy)) >= MATCH_IOU_THRESHOLD
            for row in rows
        )
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights")
    parser.add_argument("--seeds", type=int, nargs="+", default=range(100, 110))
    parser.add_argument("--min-confidence", type=float, default=0.5, help="of the objects that get an error")
    arguments = parser.parse_args()
    samples, sizes = predict_samples(arguments.weights)
    for seed in arguments.seeds:
        ground_truths, errors = inject_errors(samples, sizes, seed, arguments.min_confidence)
        rows = rank_disagreements(
            (sample.source, labels, sample.detections) for sample, labels in zip(samples, ground_truths, strict=True)
        )
        counts = count_reported_errors(errors, rows[:ROW_COUNT])
        print(f"seed {seed}: {counts.total()} of {len(errors)};", ", ".join(f"{kind} {counts[kind]}" for kind in KINDS))


if __name__ == "__main__":
    main()
