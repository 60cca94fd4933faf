"""`read_run`: a run directory's results as the objects of the Python API."""

import csv
import json
import os
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from ..config.options import Options
from ..config.text_files import read_json
from ..core import log
from ..core.errors import UsageError
from ..core.types import Array, Size
from ..journal.history import JournalIndex
from ..journal.journal_file import JOURNAL_FILENAME
from ..journal.run_json import RUN_JSON_FILENAME, get_stored_options
from ..postprocess.panoptic import Segmentation
from ..postprocess.rasterization import rasterize_polygons
from ..sinks.tables import BOX_TABLE, JSON_TABLE
from ..sources.frame import Frame, InputItem, MediaType
from .results import ImageDetections, ImageReference, StreamResult
from .run_tables import FrameFields, iter_csv_frames, iter_json_frames, list_table_files

PANOPTIC_TABLE = "panoptic.json"
TASKS_BY_SHAPE_KEY = {"polygons": "segment", "keypoints": "pose", "corners": "obb"}
MAX_CLASS_COUNT = 1_000_000
RELEVANT_OPTIONS = ("task", "bands", "value_range", "blur", "roi", "track", "count_line", "ground_plane", "save_mot")


@dataclass(eq=False)
class SavedResult(StreamResult):
    """A `Result` from a run directory. Its `image` is None."""

    def plot(self, image: Any = None, **options: Any) -> Array:
        """Draw as `Detections.plot` does. `image` is required unless the source is a local still image."""
        return self.detections.plot(image, **options)


def read_run(directory: str | os.PathLike[str]) -> Iterator[StreamResult]:
    """Return a lazy iterator over the results of a run with `--save-json` or `--save-table`, in the table's order.

    Args:
        directory: The run directory.

    Raises:
        UsageError: `directory` is not a run directory, or has neither table. During iteration, a table is corrupt.
    """
    run_directory = Path(directory).expanduser().absolute()
    run_json_path = run_directory / RUN_JSON_FILENAME
    content = read_json(run_json_path)
    try:
        stored_options = get_stored_options(content)
    except UsageError as error:
        raise UsageError(f"{run_json_path}: {error}") from None
    # In a reused directory, the table of the last run is the current one.
    prefers_csv = stored_options.get("save_table") and not stored_options.get("save_json")
    paths = [] if prefers_csv else list_table_files(run_directory, JSON_TABLE)
    paths = paths or list_table_files(run_directory, BOX_TABLE) or list_table_files(run_directory, JSON_TABLE)
    if not paths:
        raise UsageError(f"{run_directory}: found no {JSON_TABLE} or {BOX_TABLE}: run with --save-json or --save-table")
    if (status := content.get("status")) != "finished":
        log.warning(f"{run_directory} has the status {status}, so results may be missing")
    return _iter_results(run_directory, paths, _ResultBuilder(stored_options))


def _iter_results(run_directory: Path, paths: list[Path], builder: "_ResultBuilder") -> Iterator[StreamResult]:
    with ExitStack() as stack:
        journal_index = None
        if (run_directory / PANOPTIC_TABLE).is_file() and (run_directory / JOURNAL_FILENAME).is_file():
            journal_index = JournalIndex(stack.enter_context(open(run_directory / JOURNAL_FILENAME, "rb")))
            journal_index.read_new_records()
        current_source = None
        panoptic_rows: Iterator[str] = iter(())
        for path in paths:
            try:
                for fields in iter_csv_frames(path) if path.suffix == ".csv" else iter_json_frames(path):
                    result = builder.build_result(fields)
                    if journal_index and result.source != current_source:
                        current_source = result.source
                        panoptic_rows = journal_index.iter_rows(current_source, PANOPTIC_TABLE)
                    if result.image_size and (row := next(panoptic_rows, None)):
                        result.segmentation = _read_segmentation(run_directory, json.loads(row))
                    yield result
            except UsageError:
                raise
            except (OSError, ValueError, LookupError, TypeError, csv.Error) as error:
                raise UsageError(f"{path}: cannot read the results ({type(error).__name__}: {error})") from error


def _read_segmentation(run_directory: Path, annotation: dict[str, Any]) -> Segmentation:
    path = run_directory / "panoptic" / annotation["file_name"]
    bgr = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_COLOR)
    if bgr is None:
        raise UsageError(f"{path}: the PNG is corrupt")
    return Segmentation(bgr @ np.array([1 << 16, 1 << 8, 1], np.int32), annotation["segments_info"])


class _ResultBuilder:
    """Converts frame records to results. Tables name only the classes that occur, so others are named by their id."""

    def __init__(self, stored_options: dict[str, Any]) -> None:
        self._options = Options(**{name: value for name, value in stored_options.items() if name in RELEVANT_OPTIONS})
        self._class_names: list[str] = []
        self._keypoint_shape = 0, 3

    def build_result(self, fields: FrameFields) -> StreamResult:
        source, index, time_of_day = fields["source"], fields["frame"], fields.get("time_of_day")
        size = (fields["height"], fields["width"]) if fields["width"] else None
        media_type: MediaType = "stream" if time_of_day else "image" if index is None else "video"
        frame = Frame(
            InputItem(source, media_type),
            None,
            index=index,
            time=fields["time"],
            wall_time=datetime.fromisoformat(time_of_day) if time_of_day else None,
            is_unchanged=fields.get("reused", False),
        )
        image_path = fields.get("file", source if index is None else None)
        detections = replace(
            self._build_detections(fields.get("detections", []), size, media_type),
            capped=fields.get("capped", False),
            _image_reference=ImageReference(self._options, None, None if self._options.blur else image_path),
        )
        return SavedResult(
            frame, detections, error=fields.get("error"), image_size=size, crossings=fields.get("crossings", {})
        )

    def _build_detections(
        self, records: list[dict[str, Any]], size: Size | None, media_type: MediaType
    ) -> ImageDetections:
        def get_column(key: str, dtype: type, *shape: int) -> Array:
            return np.array([record[key] for record in records], dtype).reshape(len(records), *shape)

        task = self._options.task or "detect"
        if records and task != "classify":  # a reused directory may hold the results of several models
            task = next((name for key, name in TASKS_BY_SHAPE_KEY.items() if key in records[0]), "detect")
        columns: dict[str, Any] = {"task": task}
        if task == "segment":
            masks = (rasterize_polygons(record["polygons"], record["area"], size or (0, 0)) for record in records)
            columns["masks"] = np.fromiter(masks, object)
        elif task == "pose":
            self._keypoint_shape = np.shape(records[0]["keypoints"]) if records else self._keypoint_shape
            columns["keypoints"] = get_column("keypoints", np.float32, *self._keypoint_shape)
        elif task == "obb":
            columns["corners"] = get_column("corners", np.float32, 4, 2)
        track_ids = [-1 if record.get("track") is None else record["track"] for record in records]
        if max(track_ids, default=-1) >= 0 or (self._options.uses_tracking and media_type != "image"):
            columns["track_id"] = np.array(track_ids, np.int64)
        memberships = [record.get("regions", ()) for record in records]
        region_names = [shape.name for shape in self._options.roi] + [name for names in memberships for name in names]
        regions = {
            name: np.array([name in regions for regions in memberships], bool) for name in dict.fromkeys(region_names)
        }
        for record in records:
            self._register_class(record["class"], record["name"])
        return ImageDetections(
            get_column("box", np.float32, 4),
            get_column("confidence", np.float32),
            get_column("class", np.int64),
            self._class_names,
            regions,
            size=size,
            **columns,
        )

    def _register_class(self, class_id: int, name: str) -> None:
        if not 0 <= class_id < MAX_CLASS_COUNT:
            raise ValueError(f"expected a class id from 0 to {MAX_CLASS_COUNT - 1:,}, got {class_id}")
        self._class_names.extend(map(str, range(len(self._class_names), class_id + 1)))
        # Another model gave this ID another name. Earlier results keep their names.
        if self._class_names[class_id] not in (name, str(class_id)):
            self._class_names = self._class_names.copy()
        self._class_names[class_id] = name
