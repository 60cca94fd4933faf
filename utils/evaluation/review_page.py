"""val.py's report.html: detect.py's review page, with each image's labels beside its predictions."""

import zlib
from collections.abc import Sequence
from typing import Any

from ..core.text import escape_unprintable
from ..core.types import Array, Size
from ..engine.result import Result
from ..sinks.html_report.page import encode_script_json, format_polygon_path, render_document
from ..sinks.html_report.thumbnails import IMAGE_SIDE, ThumbnailSink, encode_thumbnail, to_thousandths
from ..storage.run_directory import RunDirectory, claim_managed_directories
from .ground_truth import GroundTruth
from .metrics import match_across_classes
from .prediction import EvaluationSample


class ValidationReport:
    """Saves each image's thumbnail once, and writes a page for each model and setting."""

    def __init__(self, run_directory: RunDirectory) -> None:
        claim_managed_directories(run_directory, [ThumbnailSink.output_type])
        self._run_directory = run_directory
        self._image_fields: dict[str, dict[str, Any]] = {}  # by source

    def save_thumbnail(self, result: Result, _ground_truth: GroundTruth) -> None:
        """A result callback of `predict_dataset`, which runs on worker threads."""
        if result.source in self._image_fields or result.image is None:
            return
        item, data = result.source_frame.input, encode_thumbnail(result.image, IMAGE_SIDE)
        path = f"{ThumbnailSink.output_type}/{zlib.crc32(ascii(item.label).encode()):08x}.{zlib.crc32(data):08x}.jpg"
        self._run_directory.write_atomic(path, [data])
        size: Size = result.image.shape[:2]
        name = escape_unprintable(item.subdirectory + item.filename)
        self._image_fields[result.source] = {"name": name, "size": size[::-1], "picture": path}

    def write_page(
        self, path: str, model_title: str, samples: Sequence[EvaluationSample], names: Sequence[str], confidence: float
    ) -> None:
        """Write the page of `samples`, with the detections from `confidence` up."""
        names = list(map(escape_unprintable, names))
        run = {
            "title": escape_unprintable(self._run_directory.path.absolute().name),
            "model": escape_unprintable(model_title),
            "threshold": confidence,
            "classes": [],
            "isValidation": True,
        }
        rows = (encode_script_json(self._build_row(sample, names, confidence)) for sample in samples)
        self._run_directory.write_atomic(path, render_document(run, rows))

    def _build_row(self, sample: EvaluationSample, names: Sequence[str], confidence: float) -> dict[str, Any]:
        labels, detections, pairs = match_across_classes(sample, confidence)
        confidences = list(map(to_thousandths, detections.confidence.tolist()))
        return self._image_fields.get(sample.source, {}) | {
            "source": escape_unprintable(sample.source),
            "found": _build_boxes(names, detections.class_id, confidences, detections.xyxy, detections.corners),
            "labels": _build_boxes(names, labels.class_ids, [None] * len(labels.boxes), labels.boxes, labels.corners),
            "pairs": pairs,
        }


def _build_boxes(
    names: Sequence[str], class_ids: Array, confidences: Sequence[int | None], boxes: Array, corners: Array | None
) -> list[list[Any]]:
    """Return [name, confidence, x1, y1, x2, y2] for each box, plus an SVG path if it is oriented."""
    paths = [[]] * len(boxes) if corners is None else [[format_polygon_path(points)] for points in corners]
    columns = zip(class_ids.tolist(), confidences, boxes.round().astype(int).tolist(), paths, strict=True)
    return [[names[class_id], confidence, *box, *path] for class_id, confidence, box, path in columns]
