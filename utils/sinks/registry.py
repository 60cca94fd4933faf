"""The registry of sinks and tables. A new one is a module and one line here; it is imported only if a run uses it."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

from ..config.options import Options
from ..postprocess.registry import TASK_HANDLERS
from ..preprocess.model_interface import ModelConfigLike
from ..sources.discovery import InputListing
from .base import TableFormat


class RunSpec(NamedTuple):
    """What determines the outputs of a run."""

    options: Options
    model: ModelConfigLike
    listing: InputListing

    @property
    def saves_labels(self) -> bool:
        return self.options.save_txt or self.options.save_empty

    @property
    def sorts_labels_descending(self) -> bool:
        order = TASK_HANDLERS[self.model.task].label_order
        return order == "descending" or (order == "model" and self.model.sort_labels_descending)

    @property
    def replays_urls(self) -> bool:
        return bool(self.options.replay) and any(item.address for item in self.listing.inputs)

    @property
    def tracks_objects(self) -> bool:
        return self.options.uses_tracking and {item.media_type for item in self.listing.inputs} != {"image"}


class Entry(NamedTuple):
    module: str  # relative to this package
    attribute: str  # a `Sink` subclass or a `TableFormat`
    is_enabled: Callable[[RunSpec], object]

    def load(self) -> Any:
        return getattr(import_module(self.module, __package__), self.attribute)


# In call order. `CandidateSink` is first, so that it stores no other sink's error.
SINKS = (
    Entry(".candidates", "CandidateSink", lambda run: run.options.save_candidates),
    Entry(".files", "LabelSink", lambda run: run.saves_labels and not run.sorts_labels_descending),
    Entry(".files", "DescendingLabelSink", lambda run: run.saves_labels and run.sorts_labels_descending),
    Entry(".files", "CropSink", lambda run: run.options.save_crop),
    Entry(".files", "FeatureMapSink", lambda run: run.options.visualize),
    Entry(".files", "PanopticSink", lambda run: TASK_HANDLERS[run.model.task].has_segment_map),
    Entry(".events.sink", "EventSink", lambda run: run.options.save_events),
    Entry(".events.sink", "WebhookEventSink", lambda run: run.options.webhook and not run.options.save_events),
    Entry(".files", "AnnotatedImageSink", lambda run: not run.options.nosave),
    Entry(".video", "VideoSink", lambda run: not (run.options.nosave or run.options.save_events)),
    Entry(".sorted_copies", "SortedCopySink", lambda run: run.options.save_sorted and not run.replays_urls),
    Entry(".sorted_copies", "SortedDownloadSink", lambda run: run.options.save_sorted and run.replays_urls),
    Entry(".geojson.table", "DownloadSink", lambda run: run.options.save_geojson and run.replays_urls),
    Entry(".dataset.writer", "DatasetImageSink", lambda run: run.options.save_dataset),
    Entry(  # a classifier's labels are its directory names
        ".dataset.writer",
        "DatasetLabelSink",
        lambda run: "yolo" in run.options.save_dataset and not TASK_HANDLERS[run.model.task].is_classifier,
    ),
    Entry(".mot", "MotSink", lambda run: run.options.save_mot),
    Entry(".html_report.thumbnails", "ThumbnailSink", lambda run: run.options.save_report),
)

# By path in the run directory, which is also the table's output type in the journal.
TABLES = {
    "predictions.csv": Entry(".tables", "YOLOV5_FORMAT", lambda run: run.options.save_csv),
    "detections.jsonl": Entry(".tables", "JSON_FORMAT", lambda run: run.options.save_json),
    "detections.csv": Entry(".tables", "BOX_FORMAT", lambda run: run.options.save_table),
    "images.csv": Entry(".tables", "IMAGE_FORMAT", lambda run: run.options.save_table),
    "dataset/annotations.json": Entry(
        ".dataset.writer", "TABLE_FORMAT", lambda run: "coco" in run.options.save_dataset
    ),
    "report.html": Entry(".html_report.page", "TABLE_FORMAT", lambda run: run.options.save_report),
    "events.jsonl": Entry(".events.sink", "TABLE_FORMAT", lambda run: run.options.save_events),
    "coco.json": Entry(".tables", "COCO_FORMAT", lambda run: run.options.save_coco),
    "detections.geojson": Entry(".geojson.table", "TABLE_FORMAT", lambda run: run.options.save_geojson),
    "panoptic.json": Entry(".tables", "PANOPTIC_FORMAT", lambda run: TASK_HANDLERS[run.model.task].has_segment_map),
    "tracks.csv": Entry(".track_tables", "TRACKS_FORMAT", lambda run: run.tracks_objects),
    "crossings.csv": Entry(
        ".track_tables", "CROSSINGS_FORMAT", lambda run: run.tracks_objects and run.options.count_line
    ),
    "candidates.jsonl": Entry(".candidates", "TABLE_FORMAT", lambda run: run.options.save_candidates),
}


@cache
def get_table_format(table_name: str) -> TableFormat:
    """Return the format of a key of `TABLES`, importing its module on first use."""
    table_format: TableFormat = TABLES[table_name].load()
    return table_format
