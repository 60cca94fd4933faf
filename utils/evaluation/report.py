"""The console report and the output files of val.py."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..config.options import Options
from ..core import log
from ..journal.history import JOURNAL_FORMAT_VERSION
from ..postprocess.task_handler import ShapeType
from ..quantization.record import AGREEMENT_SCHEMA, DetectionAgreement
from ..sinks.base import REPORT_PAGE
from ..sinks.tables import format_csv_rows
from ..storage.run_directory import RunDirectory, create_run_directory
from . import plots
from .label_audit import Disagreement, format_disagreements_csv, rank_disagreements
from .metrics import METRIC_NAMES, Metrics, compute_coco_metrics, compute_confusion_matrix
from .prediction import DatasetPredictions, EvaluationSample
from .review_page import ValidationReport
from .text_tables import TERMINAL_WIDTH, log_table, truncate_middle
from .threshold_search import SUGGESTION_SCHEMA, Suggestion

MAX_LOGGED_DISAGREEMENTS = 5
AGNOSTIC_COMPARISON_NOTE = (
    "Per-class or agnostic NMS: decide by best F1, with --single-label as in detect.py. AP also rewards",
    "low-confidence second classes of an object, which only per-class NMS keeps.",
)


class EvaluationResult(NamedTuple):
    """One model's results under one variant of the options."""

    weights: str
    setting: str  # as given to --versus, or empty
    runtime: str
    names: list[str]
    metrics: Metrics  # of boxes, which are rotated if `shape_type` says so
    shape_type: ShapeType | None
    shape_metrics: Metrics | None  # of masks or keypoints
    samples_by_loss: list[EvaluationSample]
    images_per_second: float
    nms_ms: float
    agreement: DetectionAgreement | None  # with fp32, for another precision

    @classmethod
    def from_samples(
        cls,
        weights: str,
        setting: str,
        runtime: str,
        predictions: DatasetPredictions,
        samples: list[EvaluationSample],
        fp32_samples: list[EvaluationSample] | None,
    ) -> "EvaluationResult":
        agreement = None
        if fp32_samples:
            detections_by_source = {sample.source: sample.detections for sample in samples}
            agreement = DetectionAgreement.from_pairs(
                (sample.detections, detections_by_source.get(sample.source, sample.detections[:0]))
                for sample in fp32_samples
            )
        nms_ms = 1e3 * sum(sample.nms_seconds for sample in samples) / len(samples)
        samples_by_loss = sorted(samples, key=lambda sample: -sample.loss.total)
        is_oriented = predictions.shape_type == "oriented boxes"
        metrics = compute_coco_metrics(samples, predictions.names, predictions.shape_type if is_oriented else None)
        shape_metrics = (
            compute_coco_metrics(samples, predictions.names, predictions.shape_type)
            if predictions.shape_type and not is_oriented
            else None
        )
        return cls(
            weights, setting, runtime, predictions.names, metrics, predictions.shape_type, shape_metrics,
            samples_by_loss, predictions.images_per_second, nms_ms, agreement,
        )  # fmt: skip

    @property
    def title(self) -> str:
        return f"{self.weights} {self.setting}".strip()

    @property
    def short_title(self) -> str:
        return f"{os.path.basename(os.path.normpath(self.weights))} {self.setting}".strip()


def create_output_directory(options: Options) -> RunDirectory:
    return RunDirectory(
        *create_run_directory(Path(os.path.expanduser(options.project), options.name), options.exist_ok)
    )


def save_results(run_directory: RunDirectory, **content: Any) -> None:
    run_directory.write_atomic(
        "results.json", [json.dumps({"format": JOURNAL_FORMAT_VERSION, **content}, indent=2).encode()]
    )


def report_evaluations(
    evaluations: Sequence[EvaluationResult],
    suggestions: Sequence[Suggestion],
    run_directory: RunDirectory,
    html_report: ValidationReport | None,
    compares_agnostic_nms: bool,
) -> None:
    suggestion_entry = {"suggestions": list(map(SUGGESTION_SCHEMA.serialize, suggestions))} if suggestions else {}
    save_results(run_directory, results=list(map(_evaluation_to_json, evaluations)), **suggestion_entry)
    _log_class_table(evaluations)
    for number, evaluation in enumerate(evaluations, 1):
        prefix = f"{number}-" if len(evaluations) > 1 else ""
        title = f"{number} {evaluation.short_title}" if prefix else evaluation.short_title
        samples, names, confidence = evaluation.samples_by_loss, evaluation.names, evaluation.metrics.best_confidence
        counts = compute_confusion_matrix(samples, len(names), confidence)
        disagreements = rank_disagreements(
            (sample.source, sample.ground_truth, sample.detections) for sample in samples
        )
        losses = [
            (sample.source, *(round(value, 4) for value in (sample.loss.total, *sample.loss))) for sample in samples
        ]
        tables = {
            "disagreements.csv": format_disagreements_csv(disagreements, names, evaluation.title),
            "image_losses.csv": format_csv_rows([("source", "set_loss", "class", "l1", "giou"), *losses]),
        }
        files = {
            "precision_recall.png": plots.plot_precision_recall(evaluation.metrics, title),
            "confusion.png": plots.plot_confusion_matrix(counts, names, confidence, title),
            **{name: table.encode(errors="backslashreplace") for name, table in tables.items()},
        }
        for name, data in files.items():
            run_directory.write_atomic(prefix + name, [data])
        if html_report:
            html_report.write_page(prefix + REPORT_PAGE, title, samples, names, confidence)
        _log_disagreements(title, disagreements, names)
    rows = []
    for number, evaluation in enumerate(evaluations, 1):
        title = f"{number} {evaluation.short_title}"
        rows.append([title, *_get_accuracy_cells(evaluation.metrics), evaluation.images_per_second, evaluation.nms_ms])
        if evaluation.shape_metrics:
            rows.append(
                [f"{number} {evaluation.shape_type}", *_get_accuracy_cells(evaluation.shape_metrics), None, None]
            )
    log_table(["model", *METRIC_NAMES, "best F1", "conf", "img/s", "NMS ms"], rows)
    if compares_agnostic_nms:
        log.info(*AGNOSTIC_COMPARISON_NOTE)
    for number, evaluation in enumerate(evaluations, 1):
        if evaluation.shape_type == "oriented boxes":
            log.info(f"Row {number} is scored by rotated overlap")
        if evaluation.agreement:
            log.info(f"{evaluation.title} keeps {evaluation.agreement}, as {evaluation.runtime}")
    for suggestion in suggestions:
        log.info(*suggestion.format_lines(), "")
    log.info(f"Results saved to {run_directory.path}")


def _log_disagreements(title: str, disagreements: Sequence[Disagreement], names: Sequence[str]) -> None:
    log.info(f"Suspected label errors by {truncate_middle(title, TERMINAL_WIDTH - 40)}: {len(disagreements)}")
    for row in disagreements[:MAX_LOGGED_DISAGREEMENTS]:
        class_name = truncate_middle(names[(row.label or row.prediction).class_id], 20)
        source = truncate_middle(row.source, TERMINAL_WIDTH - 44)
        log.info(f"  {row.certainty:.2f}  {row.kind:12}  {class_name:20}  {source}")
    log.info("")


def _get_accuracy_cells(metrics: Metrics) -> list[float | None]:
    return [*metrics.average_precisions.values(), 100 * metrics.best_f1, metrics.best_confidence]


def _evaluation_to_json(evaluation: EvaluationResult) -> dict[str, Any]:
    return {
        "weights": evaluation.weights,
        "setting": evaluation.setting,
        "runtime": evaluation.runtime,
        "images": len(evaluation.samples_by_loss),
        "images_per_second": evaluation.images_per_second,
        "nms_ms": evaluation.nms_ms,
        **({"fp32_boxes": AGREEMENT_SCHEMA.serialize(evaluation.agreement)} if evaluation.agreement else {}),
        **({"overlap": "rotated"} if evaluation.shape_type == "oriented boxes" else {}),
        **_metrics_to_json(evaluation.metrics),
        **(
            {str(evaluation.shape_type): _metrics_to_json(evaluation.shape_metrics)} if evaluation.shape_metrics else {}
        ),
    }


def _metrics_to_json(metrics: Metrics) -> dict[str, Any]:
    classes = [
        {
            "name": class_entry.name,
            "labels": class_entry.label_count,
            "AP": class_entry.ap,
            "AP50": class_entry.ap50,
            "precision": class_entry.precision_at_best_f1,
            "recall": class_entry.recall_at_best_f1,
        }
        for class_entry in metrics.per_class
    ]
    return metrics.average_precisions | {
        "best_f1": metrics.best_f1,
        "best_confidence": metrics.best_confidence,
        "classes": classes,
    }


def _log_class_table(evaluations: Sequence[EvaluationResult]) -> None:
    header = ["class", "labels"]
    rows: dict[str, list[Any]] = {
        class_entry.name: [class_entry.name, class_entry.label_count]
        for evaluation in evaluations
        for class_entry in evaluation.metrics.per_class
    }
    for number, evaluation in enumerate(evaluations, 1):
        suffix = f" {number}" if len(evaluations) > 1 else ""
        for prefix, metrics in (("", evaluation.metrics), (f"{evaluation.shape_type} ", evaluation.shape_metrics)):
            if not metrics:
                continue
            title = f"{suffix} {truncate_middle(evaluation.short_title, 40)}".strip()
            log.info(f"{title}: {prefix}precision (P) and recall (R) at confidence {metrics.best_confidence:.2f}")
            header += [f"{prefix}{column}{suffix}" for column in ("P", "R", "AP", "AP50")]
            by_name = {
                entry.name: (entry.precision_at_best_f1, entry.recall_at_best_f1, entry.ap, entry.ap50)
                for entry in metrics.per_class
            }
            for name, cells in rows.items():
                cells += by_name.get(name, (None,) * 4)
    log_table(header, list(rows.values()))
