"""detections.geojson.

A row is one image's features in pixel coordinates, as JSON, and is projected when the file is written. A GPS position,
and with `--blur` any location, must stay out of the hidden journal: `redact_row` removes it and keeps it in memory. A
later run takes it from the image again or, if that has changed or is gone, from the existing file.
"""

import itertools
import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from rasterio.features import shapes as trace_regions
from rasterio.transform import Affine

from ...core import log
from ...core.text import format_count
from ...ops.rotated import xyxy_to_corners
from ...postprocess.detections import Detections
from ...postprocess.masks import Mask
from ...postprocess.registry import TASK_HANDLERS
from ...sources.frame import Frame, InputItem
from ...sources.images.metadata import get_frame_metadata
from ...storage.run_directory import RunDirectory
from ..base import FrameOutput, RunState, Sink, TableFormat
from ..label_formats import round_to_list
from ..tables import GEOJSON_TABLE, build_detection_records
from .locations import Geometry, get_image_item, project_shapes, read_location

HEADER, FOOTER = '{"type": "FeatureCollection", "format": 1, "features": [', "\n]}\n"


class DownloadSink(Sink):
    """Writes nothing, but makes a replay download its URLs, whose locations are not among the candidates."""

    output_type = "downloads"


def _format_row(output: FrameOutput) -> str:
    result, frame = output.result, output.result.source_frame
    detections = result.detections[: 1 if TASK_HANDLERS[result.detections.task].is_classifier else None]
    if not len(detections):
        return ""
    item = get_image_item(frame)
    if (location := read_location(frame)) is None:
        return json.dumps({"source": item.label})
    capture_time = get_frame_metadata(frame).capture_time
    properties = [
        {"source": item.label, "taken": capture_time and capture_time.isoformat()}
        | dict(zip(("x1", "y1", "x2", "y2"), record["box"], strict=True))
        | {key: record[key] for key in ("confidence", "class", "name")}
        for record in build_detection_records(detections, with_shapes=False)
    ]
    row = {
        "source": item.label,
        "signature": frame.file_signature if item is frame.input else item.get_file_signature(),
        "size": result.image_size,
        "properties": properties,
        "shapes": [None] * len(detections) if "point" in location else _build_pixel_shapes(detections),
        "location": location,
    }
    return json.dumps(row)


def _build_pixel_shapes(detections: Detections) -> list[Any]:
    """Return the coordinates of a MultiPolygon for each detection. An empty mask is replaced by its box."""
    corners = xyxy_to_corners(detections.xyxy) if detections.corners is None else detections.corners
    shapes = round_to_list(corners[:, None, None, [0, 1, 2, 3, 0]], 3)
    if detections.masks is None:
        return shapes
    return [_trace_mask(mask) if mask.area else box for mask, box in zip(detections.masks, shapes, strict=True)]


def _trace_mask(mask: Mask) -> list[Any]:
    """Unlike the polygons of label files, these have holes as separate rings, which makes them valid in a GIS."""
    pixels = mask.pixels()
    regions = trace_regions(pixels.view(np.uint8), pixels, transform=Affine.translation(*mask.box[:2]))
    return [geometry["coordinates"] for geometry, _ in regions]


def _redact_row(text: str, run_state: RunState) -> str:
    row = json.loads(text)
    if "location" in row and (run_state.options.blur or "point" in row["location"]):
        location = row.pop("location")
        run_state.redacted_values[hash(text := json.dumps(row))] = location
    return text


def _write_file(run_directory: RunDirectory, relative_path: str, rows: Iterable[str], run_state: RunState) -> None:
    unlocated_sources: dict[str, None] = {}

    @cache
    def read_existing_geometries() -> dict[str, Geometry]:
        with suppress(OSError, ValueError, LookupError, TypeError):
            features = json.loads(Path(run_directory.get_absolute_path(GEOJSON_TABLE)).read_bytes())["features"]
            return {_get_feature_key(feature["properties"]): feature["geometry"] for feature in features}
        return {}

    def iter_features() -> Iterator[dict[str, Any]]:
        for text in rows:
            row = json.loads(text)
            if "properties" not in row:
                unlocated_sources[row["source"]] = None
                continue
            location, item = (
                row.get("location") or run_state.redacted_values.get(hash(text)),
                InputItem(row["source"], "image"),
            )
            if not location and row["signature"] == item.get_file_signature():
                location = read_location(Frame(item, None))
            geometries = project_shapes(row["shapes"], row["size"], location) if location else None
            for index, properties in enumerate(row["properties"]):
                geometry = (
                    geometries[index] if geometries else read_existing_geometries().get(_get_feature_key(properties))
                )
                if geometry:
                    yield {"type": "Feature", "properties": properties, "geometry": geometry}
                else:
                    unlocated_sources[row["source"]] = None

    lines = (f"{',' if index else ''}\n{json.dumps(feature)}" for index, feature in enumerate(iter_features()))
    run_directory.write_atomic(relative_path, map(str.encode, itertools.chain([HEADER], lines, [FOOTER])))
    if unlocated_sources and run_state.status != "running":
        log.warning(
            f"{relative_path} omits {format_count(len(unlocated_sources), 'input')} with neither usable georeferencing "
            f"nor a GPS position, such as {next(iter(unlocated_sources))}"
        )


def _get_feature_key(properties: dict[str, Any]) -> str:
    return repr([properties[key] for key in ("source", "taken", "x1", "y1", "x2", "y2", "confidence", "class")])


TABLE_FORMAT = TableFormat(_format_row, write_file=_write_file, redact_row=_redact_row)
