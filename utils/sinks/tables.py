"""The formats of the CSV, JSON Lines and COCO results tables."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from ..config.class_names import get_category_ids
from ..core import clock
from ..postprocess.detections import Detections
from ..sources.frame import ImageMetadata
from ..sources.images.metadata import get_frame_metadata
from ..storage.output_paths import get_default_paths
from .base import FrameOutput, TableFormat
from .label_formats import build_coco_fields, build_json_columns, build_shape_cells, round_to_list

YOLOV5_TABLE, JSON_TABLE = "predictions.csv", "detections.jsonl"
BOX_TABLE, IMAGE_TABLE = "detections.csv", "images.csv"
GEOJSON_TABLE = "detections.geojson"
# Spreadsheets split at semicolons where the comma is the decimal mark.
OTHER_DELIMITER_PATTERN = re.compile(r"[;\t\r\n]")
DELIMITED_FORMULA_PATTERN = re.compile(r'([;\t\r\n])(?=[ "]*[-=+@])')
# New columns go at the end, since rows from earlier runs are padded there.
BOX_COLUMNS = (
    "source", "frame", "time", "width", "height", "x1", "y1", "x2", "y2", "confidence", "class", "name", "track",
    "area", "points", "time_of_day", "regions",
)  # fmt: skip
IMAGE_COLUMNS = (
    "source", "frame", "time", "width", "height", "taken", "latitude", "longitude", "confidence", "name", "detections",
    "counts", "time_of_day", "error",
)  # fmt: skip


def escape_formula(cell: Any) -> Any:
    """Prefix an apostrophe to a string that a spreadsheet would evaluate as a formula."""
    is_formula = isinstance(cell, str) and (cell.lstrip()[:1] in tuple("=+-@") or cell[:1] in tuple("\t\r"))
    return f"'{cell}" if is_formula else cell


def format_csv_rows(rows: Iterable[Iterable[Any]]) -> str:
    """Return `rows` as CSV in which no text is a formula, also for a reader that splits at semicolons or tabs."""
    text = io.StringIO()
    writer, quoting_writer = csv.writer(text), csv.writer(text, quoting=csv.QUOTE_STRINGS)
    for row in rows:
        cells = list(map(escape_formula, row))
        if OTHER_DELIMITER_PATTERN.search("".join([cell for cell in cells if isinstance(cell, str)])):
            # Such a reader honors only a quote at the start of a line, so later cells need an apostrophe too.
            cells[1:] = (
                DELIMITED_FORMULA_PATTERN.sub(r"\1'", cell) if isinstance(cell, str) else cell for cell in cells[1:]
            )
            quoting_writer.writerow(cells)
        else:
            writer.writerow(cells)
    return text.getvalue()


def _format_yolov5_rows(output: FrameOutput) -> str:
    detections, item = output.result.detections, output.result.source_frame.input
    renamed = output.output_paths.media_path != get_default_paths(item).media_path
    name = output.output_paths.media_path if renamed else item.subdirectory + item.filename
    rows = zip(detections.name, detections.confidence.tolist(), strict=True)
    # Ascending confidence.
    return format_csv_rows([(name, label, f"{confidence:.2f}") for label, confidence in rows][::-1])


def _build_box_records(output: FrameOutput, with_shapes: bool = True) -> list[dict[str, Any]]:
    return build_detection_records(output.result.detections, with_shapes, output.files.get("crops", [])[::-1])


def build_detection_records(
    detections: Detections, with_shapes: bool = True, crops: Sequence[str] = ()
) -> list[dict[str, Any]]:
    columns = {
        "box": round_to_list(detections.xyxy, 2),
        "confidence": round_to_list(detections.confidence, 6),
        "class": detections.class_id.tolist(),
        "name": detections.name,
    }
    if with_shapes:
        columns |= build_json_columns(detections)
    if len(crops) == len(detections):
        columns["crop"] = list(crops)
    if detections.track_id is not None:
        columns["track"] = [track if track >= 0 else None for track in detections.track_id.tolist()]
    if detections.regions:
        columns["regions"] = [
            [name for name, inside in detections.regions.items() if inside[n]] for n in range(len(detections))
        ]
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _get_frame_fields(output: FrameOutput) -> dict[str, Any]:
    result = output.result
    height, width = result.image_size or (None, None)
    time = None if result.time is None else round(result.time, 6)
    return {"source": result.source, "frame": result.frame, "time": time, "width": width, "height": height}


def _format_json_line(output: FrameOutput) -> str:
    result, record = output.result, _get_frame_fields(output)
    if result.image_size:
        record |= {"detections": _build_box_records(output), "counts": result.detections.counts()}
    images = result.source_frame.input.sequence_images
    optional_fields = {
        "file": images and result.frame is not None and images[result.frame].label,
        "time_of_day": _format_time_of_day(output),
        "capped": result.detections.capped,
        "reused": result.reused,
        "crossings": result.crossings,
        "error": result.error,
    }
    record |= {key: value for key, value in optional_fields.items() if value}
    return json.dumps(record) + "\n"


def _format_box_rows(output: FrameOutput) -> str:
    frame_cells, time_of_day = _get_frame_fields(output).values(), _format_time_of_day(output)
    rows = zip(_build_box_records(output, with_shapes=False), build_shape_cells(output.result.detections), strict=True)
    return format_csv_rows(
        [*frame_cells, *x["box"], x["confidence"], x["class"], x["name"], x.get("track"), *shape]
        + [time_of_day, ";".join(x.get("regions", ()))]
        for x, shape in rows
    )


def _format_time_of_day(output: FrameOutput) -> str | None:
    return None if output.result.time_of_day is None else clock.format_timestamp(output.result.time_of_day)


def _format_frame_row(output: FrameOutput) -> str:
    result, detections = output.result, output.result.detections
    cells = _get_frame_fields(output) | {"time_of_day": _format_time_of_day(output)}
    if len(detections):
        cells |= {
            "confidence": round_to_list(detections.confidence[0], 6),
            "name": detections.class_names[detections.class_id[0]],
        }
    return format_image_row(
        cells, get_frame_metadata(result.source_frame), detections.counts() if result.image_size else None, result.error
    )


def format_image_row(
    cells: dict[str, Any], metadata: ImageMetadata, counts: dict[str, int] | None, error: str | None
) -> str:
    """Return a row of images.csv. `cells` has the other columns by name; `counts` is None for an unreadable image."""
    cells = cells | {"taken": metadata.capture_time and metadata.capture_time.isoformat(), "error": error}
    if metadata.gps_position:
        cells["latitude"], cells["longitude"] = round_to_list(metadata.gps_position, 7)  # about 1 cm
    if counts is not None:
        cells |= {"detections": sum(counts.values()), "counts": json.dumps(counts, ensure_ascii=False)}
    return format_csv_rows([map(cells.get, IMAGE_COLUMNS)])


def _parse_image_id(stem: str) -> int | str:
    return int(stem) if stem.isascii() and stem.isdecimal() else stem


def find_ambiguous_ids(stems: Collection[str]) -> set[str]:
    """Return the stems whose integer image id would collide with another's, such as "007" with "7"."""
    id_counts = Counter(map(_parse_image_id, stems))
    return {stem for stem in stems if id_counts[_parse_image_id(stem)] > 1 and stem != str(_parse_image_id(stem))}


def quote_image_id(rows: str, stem: str) -> str:
    return rows.replace(f'{{"image_id": {_parse_image_id(stem)},', f'{{"image_id": "{stem}",')


def _format_coco_rows(output: FrameOutput) -> str:
    detections = output.result.detections
    image_id, categories = _parse_image_id(output.stem), get_category_ids(detections.class_names)
    shapes = build_coco_fields(detections, output.result.image_size or (0, 0))
    rows = zip(detections.class_id.tolist(), shapes, round_to_list(detections.confidence, 6), strict=True)
    return ",\n".join(
        json.dumps({"image_id": image_id, "category_id": categories[class_id], **shape, "score": score})
        for class_id, shape, score in rows
    )


def _format_panoptic_row(output: FrameOutput) -> str:
    if output.result.segmentation is None or "segments" not in output.files:
        return ""
    file_name = output.files["segments"][0].removeprefix("panoptic/")
    segments = output.result.segmentation.segments
    return json.dumps({"image_id": _parse_image_id(output.stem), "file_name": file_name, "segments_info": segments})


YOLOV5_FORMAT = TableFormat(_format_yolov5_rows, "Image Name,Prediction,Confidence\r\n")
JSON_FORMAT = TableFormat(_format_json_line)
BOX_FORMAT = TableFormat(_format_box_rows, format_csv_rows([BOX_COLUMNS]))
IMAGE_FORMAT = TableFormat(_format_frame_row, format_csv_rows([IMAGE_COLUMNS]))
COCO_FORMAT = TableFormat(_format_coco_rows, "[\n", ",\n", "\n]\n", has_image_ids=True)
PANOPTIC_FORMAT = TableFormat(_format_panoptic_row, '{"annotations": [\n', ",\n", "\n]}\n", has_image_ids=True)
