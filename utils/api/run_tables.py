"""Reading a run's tables as frame records, which have the keys of detections.jsonl."""

import csv
import itertools
import json
import re
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

from ..core.errors import UsageError, describe_error
from ..sinks.tables import BOX_TABLE, IMAGE_TABLE

FrameFields = dict[str, Any]
FRAME_COLUMNS = {"source": str, "frame": int, "time": float, "width": int, "height": int, "time_of_day": str}
MAX_CELL_CHARACTERS = 1 << 30  # the polygons of one mask may exceed the csv module's default
ESCAPED_FORMULA_PATTERN = re.compile(r"""^'(?=\s*[-=+@]|[\t\r])|(?<=[;\t\r\n])'(?=[ "]*[-=+@])""")


def list_table_files(run_directory: Path, table_name: str) -> list[Path]:
    """Return the rotated files of a table, oldest first, and then the current one."""
    current = run_directory / table_name
    prefix = f"{current.stem}_"
    rotated = run_directory.glob(f"{prefix}????????T??????.???[+-]????{current.suffix}")
    paths = sorted(rotated, key=lambda path: datetime.fromisoformat(path.stem.removeprefix(prefix)))
    return [*paths, current] if current.is_file() else paths


def iter_json_frames(path: Path) -> Iterator[FrameFields]:
    """Yield the lines of a detections.jsonl. An unterminated, invalid last line is from a killed run and is skipped."""
    with open(path, "rb") as file:
        for line_number, line in enumerate(file, 1):
            try:
                if line.strip():
                    yield json.loads(line)
            except ValueError as error:
                if line.endswith(b"\n"):
                    raise UsageError(f"{path}: line {line_number}: invalid JSON ({describe_error(error)})") from None


def iter_csv_frames(path: Path) -> Iterator[FrameFields]:
    """Yield the frames of a detections.csv, and those without detections from the images.csv beside it, if any."""
    rows = _iter_csv_rows(path)
    image_path = path.with_name(path.name.replace(Path(BOX_TABLE).stem, Path(IMAGE_TABLE).stem, 1))
    frames = (
        _parse_frame_cells(group[0]) | {"detections": list(map(_parse_detection_cells, group))}
        for group in (list(group) for _, group in itertools.groupby(rows, _get_frame_key))
    )
    frame = next(frames, None)
    for row in _iter_csv_rows(image_path) if image_path.is_file() else ():
        fields = _parse_frame_cells(row) | {"error": row["error"] or None}
        if frame and (frame["source"], frame["frame"]) == (fields["source"], fields["frame"]):
            yield frame | fields
            frame = next(frames, None)
        elif row["detections"] in ("", "0"):
            yield fields
    yield from itertools.chain([frame] if frame else [], frames)


def _iter_csv_rows(path: Path) -> Iterator[dict[str, str]]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARACTERS))
    with open(path, encoding="utf-8-sig", newline="") as file:
        for row in csv.DictReader(file, restval=""):
            yield {column: ESCAPED_FORMULA_PATTERN.sub("", cell) for column, cell in row.items()}


def _get_frame_key(row: dict[str, str]) -> tuple[str, ...]:
    return row["source"], row["frame"], row.get("time_of_day", "")


def _parse_frame_cells(row: dict[str, str]) -> FrameFields:
    return {name: convert(row[name]) if row.get(name) else None for name, convert in FRAME_COLUMNS.items()}


def _parse_detection_cells(row: dict[str, str]) -> dict[str, Any]:
    detection = {
        "box": [float(row[name]) for name in ("x1", "y1", "x2", "y2")],
        "confidence": float(row["confidence"]),
        "class": int(row["class"]),
        "name": row["name"],
        "track": int(row["track"]) if row["track"] else None,
        "regions": row["regions"].split(";") if row.get("regions") else [],
    }
    if row.get("points"):
        points = json.loads(row["points"])
        if not row["area"]:
            detection["keypoints"] = points
        elif points and len(points[0]) == 2:
            detection["corners"] = points
        else:
            detection |= {"polygons": points, "area": int(row["area"])}
    return detection
