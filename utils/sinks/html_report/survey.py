"""The report's data for its crossing counts and its heat map of tracks."""

from typing import Any

from ...analytics.crossings import Crossing
from ...config.converters import MIN_PIXEL_COORDINATE
from ...config.options import Options
from ...core.text import escape_unprintable
from ...engine.result import Result

PATH_SCALE = 1000  # a path's coordinates are in thousandths of the image's sides


def build_survey_fields(result: Result) -> dict[str, Any]:
    """Return the `crossings` that became final at this frame and the `paths` of the tracks that ended, if any."""
    fields: dict[str, Any] = {}
    if result.new_crossings:
        fields["crossings"] = list(map(_serialize_crossing, result.new_crossings))
    if result.ended_objects:
        fields["paths"] = [
            [escape_unprintable(ended.name), *(round(value * PATH_SCALE) for point in ended.path for value in point)]
            for ended in result.ended_objects
        ]
    return fields | {"live": True} if fields and result.time_of_day else fields


def describe_count_lines(options: Options) -> list[dict[str, Any]]:
    return [
        {
            "name": escape_unprintable(line.name),
            "points": line.points,
            "isFractional": max(line.points) < MIN_PIXEL_COORDINATE,
            "isShared": line.camera_number is None,
        }
        for line in options.count_line
    ]


def _serialize_crossing(crossing: Crossing) -> list[Any]:
    """Return the class name, time, line, direction and speed. A camera's time is a Unix time, as in its rows."""
    _, time, time_of_day = crossing.timestamp
    return [
        escape_unprintable(crossing.name),
        round(time_of_day.timestamp() if time_of_day else time, 6),
        escape_unprintable(crossing.line),
        crossing.direction,
        crossing.speed_kmh and round(crossing.speed_kmh, 1),
    ]
