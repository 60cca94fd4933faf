"""Totals over a frame, an input or a run."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ..analytics.tracking import CrossingCounts
from ..core.schema import Schema
from ..engine.result import Result

TRACKS_TABLE, CROSSINGS_TABLE = "tracks.csv", "crossings.csv"


@dataclass
class Totals:
    """Counts over a frame, an input or a run. `TOTALS_SCHEMA` has the stored keys."""

    frame_count: int = 0  # images and video frames that were processed
    class_counts: dict[str, int] = field(default_factory=dict)
    capped_frame_count: int = 0  # frames truncated by `max_det`
    region_counts: dict[str, dict[str, int]] = field(default_factory=dict)  # by region and class
    crossings: dict[str, CrossingCounts] = field(default_factory=dict)  # by source
    errors: dict[str, str] = field(default_factory=dict)  # error messages, by source
    track_counts: dict[str, int] = field(default_factory=dict)  # distinct tracked objects, by class
    region_track_counts: dict[str, dict[str, int]] = field(default_factory=dict)  # by region and class
    # By class: detections that `--classes` removed from frames with no other detections.
    excluded_class_counts: dict[str, int] = field(default_factory=dict)

    @classmethod
    def from_result(cls, result: Result, is_tracking: bool = False) -> "Totals":
        detections = result.detections
        totals = cls(
            int(result.image_size is not None),
            detections.counts(),
            int(detections.capped),
            {name: detections[inside].counts() for name, inside in detections.regions.items()},
            {result.source: result.crossings} if result.crossings else {},
            {result.source: result.error} if result.error else {},
            excluded_class_counts=result.excluded_class_counts,
        )
        # In a run that tracks videos, each detection in a still image counts as one object.
        if is_tracking and result.source_frame.input.media_type == "image":
            totals.track_counts, totals.region_track_counts = totals.class_counts, totals.region_counts
        for ended in result.ended_objects:
            _add_counts(totals.track_counts, {ended.name: 1})
            for name in ended.dwell_seconds:
                _add_counts(totals.region_track_counts.setdefault(name, {}), {ended.name: 1})
        return totals

    def add(self, other: "Totals") -> None:
        self.frame_count += other.frame_count
        self.capped_frame_count += other.capped_frame_count
        _add_counts(self.class_counts, other.class_counts)
        if other.region_counts or other.region_track_counts:
            for name, counts in other.region_counts.items():
                _add_counts(self.region_counts.setdefault(name, {}), counts)
            for name, counts in other.region_track_counts.items():
                _add_counts(self.region_track_counts.setdefault(name, {}), counts)
        if other.track_counts or other.excluded_class_counts or other.crossings or other.errors:
            _add_counts(self.track_counts, other.track_counts)
            _add_counts(self.excluded_class_counts, other.excluded_class_counts)
            self.crossings |= other.crossings  # each frame has its source's cumulative counts
            self.errors |= other.errors

    def to_json(self) -> dict[str, Any]:
        return {key: value for name, key in TOTALS_SCHEMA.stored_keys.items() if (value := getattr(self, name))}


# The keys of `tally` in the journal, and of `totals` in run.json.
TOTALS_SCHEMA = Schema(
    Totals,
    {
        "frame_count": "frames",
        "class_counts": "classes",
        "capped_frame_count": "capped",
        "region_counts": "regions",
        "crossings": "crossings",
        "errors": "failed",
        "track_counts": "objects",
        "region_track_counts": "objects_inside",
        "excluded_class_counts": "other_classes",
    },
)


def _add_counts(totals: dict[str, int], counts: Mapping[str, int]) -> None:
    for name, count in counts.items():
        totals[name] = totals.get(name, 0) + count
