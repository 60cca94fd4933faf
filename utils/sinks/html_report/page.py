"""report.html: the page's HTML, CSS and scripts with the results inlined, since a file:// page cannot fetch them."""

import itertools
import os
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import fields
from pathlib import Path
from string import Template
from typing import Any
from urllib.parse import quote

import cv2
import numpy as np

from ...config.class_names import resolve_class_thresholds
from ...config.converters import ClassThresholds, NamedShape
from ...config.options import DATA_DIRECTORY, Options, format_flag
from ...config.shell_quoting import format_class_argument, join_shell_arguments
from ...core.redaction import redact_url
from ...core.text import encode_compact_json, escape_unprintable
from ...core.types import Array, Size
from ...postprocess.detections import Detections
from ...postprocess.registry import TASK_HANDLERS
from ...sources.discovery import normalize_source_name
from ...storage.run_directory import RunDirectory
from ...visualization.shapes import get_keypoint_visibility, get_visible_limbs
from ..base import REPORT_PAGE, FrameOutput, ModelInfo, RunState, TableFormat
from .survey import build_survey_fields, describe_count_lines
from .thumbnails import ThumbnailSink, to_thousandths

# Masks, keypoints and oriented boxes as SVG paths, in integer image coordinates.

# Of the image's longer side: about one pixel of a card. A smaller tolerance would only slow a large page.
OUTLINE_TOLERANCE_FRACTION = 1 / 250


def build_svg_paths(detections: Detections, size: Size) -> list[str] | None:
    """Return an SVG path for each detection, or None for axis-aligned boxes. `size` is the image's (height, width)."""
    tolerance = max(round(OUTLINE_TOLERANCE_FRACTION * max(size)), 1)
    if detections.masks is not None:
        return [
            "".join(format_polygon_path(cv2.approxPolyDP(polygon, tolerance, True)) for polygon in mask.polygons)
            for mask in detections.masks
        ]
    if detections.corners is not None:
        return list(map(format_polygon_path, detections.corners))
    if detections.keypoints is not None:
        boxes = detections.xyxy[:, [0, 1, 2, 1, 2, 3, 0, 3]]
        return [
            f"{_format_polyline_path(box)}z{_format_pose_path(points, tolerance)}"
            for box, points in zip(boxes, detections.keypoints, strict=True)
        ]
    return None


def _format_pose_path(keypoints: Array, radius: int) -> str:
    """The skeleton, and a small square for each point that is on no limb."""
    visible, points = get_keypoint_visibility(keypoints), keypoints[:, :2]
    pairs = [pair for side in get_visible_limbs(visible).values() for pair in side]
    isolated = (point for n, point in enumerate(points) if visible[n] and not any(n in pair for pair in pairs))
    square = radius * np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)])
    return "".join(
        [
            *(_format_polyline_path(points[pair]) for pair in pairs),
            *(format_polygon_path(point + square) for point in isolated),
        ]
    )


def format_polygon_path(points: Array) -> str:
    return _format_polyline_path(points) + "z"


def _format_polyline_path(points: Array) -> str:
    """Return an SVG path in relative coordinates, which need fewer digits."""
    x, y, *steps = np.diff(points.reshape(-1, 2).round().astype(int), axis=0, prepend=0).ravel().tolist()
    return f"M{x},{y}l{','.join(map(str, steps or (0, 0)))}"


# The rerun command, as shell-quoted fragments. The page appends the selected settings.

# In addition to the options that affect results. The others apply to one invocation, or are secret.
EXTRA_RERUN_OPTIONS = ("weights", "name", "device", "trust_cert", "duration", "max_frames")
PAGE_CONTROLLED_OPTIONS = ("conf_thres", "classes", "per_class_conf", "blur", "replay")
MODEL_ONLY_OPTIONS = ("weights", "device", "save_candidates", "visualize")
PATH_OPTIONS = ("weights", "data", "font", "calibrate", "trust_cert")


def build_rerun_command(options: Options, model: ModelInfo, has_earlier_runs: bool) -> dict[str, Any]:
    """Return the fragments of the rerun command.

    The page adds `--project`, and `--replay` if `replays` is true, from its current location. `command` works from any
    directory. `filter` has the run's `--classes` and `--blur`, and is used if every class is selected. Otherwise the
    page uses `blur`, which lists the classes explicitly so that a narrower `--classes` leaves none unblurred.
    """
    values = options.get_result_options() | {name: getattr(options, name) for name in EXTRA_RERUN_OPTIONS}
    values |= {
        "source": normalize_source_name(options.source),
        "name": os.path.basename(os.path.normpath(options.name)),
    }
    values |= {name: _normalize_path_option(values[name]) for name in PATH_OPTIONS if values[name]}
    if values["name"] in ("", ".", ".."):
        del values["name"]
    excluded = {*PAGE_CONTROLLED_OPTIONS}
    if replays := bool(options.save_candidates or options.replay):
        from ...replay.manifest import REPLAY_FIXED_OPTIONS

        excluded |= {*REPLAY_FIXED_OPTIONS, *MODEL_ONLY_OPTIONS}
        has_moved = model.replay_source not in (None, options.source, values["source"])
        # Without `--source`, the replay would include earlier runs' inputs.
        if options.has_dynamic_inputs or not (has_moved or has_earlier_runs):
            excluded.add("source")
    included = {name: value for name, value in values.items() if name not in excluded}
    blurred = options.blur
    if blurred is True:
        blurred = options.classes or tuple(itertools.starmap(format_class_argument, enumerate(model.class_names)))
    return {
        "command": join_shell_arguments([*_get_program_arguments(), *_options_to_arguments(included)]),
        "replays": replays,
        "filter": join_shell_arguments(_options_to_arguments({"classes": options.classes, "blur": options.blur})),
        "blur": join_shell_arguments(_options_to_arguments({"blur": blurred})),
    }


def describe_filter_effects(options: Options, model: ModelInfo) -> dict[str, str | None]:
    """Explain why a higher `--conf-thres` and `--classes` can do more than remove detections, or give None."""
    threshold_effect = class_filter_effect = None
    if options.tile:
        threshold_effect = "--tile joins and drops boxes according to their weaker neighbors"
    elif options.roi and options.nms_method == "merge":
        threshold_effect = "weak boxes move those that --nms-method merge keeps into or out of --roi"
    if TASK_HANDLERS[model.config.task].is_classifier:
        class_filter_effect = "each image then gets the best of the remaining classes"
    elif options.agnostic_nms or options.nms_groups:
        name = format_flag("agnostic_nms" if options.agnostic_nms else "nms_groups")
        class_filter_effect = f"with {name} a class that is left out no longer suppresses the others"
    return {"thresholdEffect": threshold_effect, "classFilterEffect": class_filter_effect}


def _get_program_arguments() -> list[str]:
    if __name__.startswith("lookonce."):  # -P, since a clone's own lookonce/ is not the installed package
        return [sys.executable, "-P", "-m", "lookonce.detect"]
    return [sys.executable, str(DATA_DIRECTORY.with_name("detect.py").absolute())]


def _normalize_path_option(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_normalize_path_option, value))
    return os.path.abspath(value) if os.path.exists(value) else redact_url(value)


def _options_to_arguments(values: dict[str, Any]) -> Iterator[str]:
    for option_field in fields(Options):
        value = values.get(option_field.name, option_field.default)
        if value == option_field.default:
            continue
        if isinstance(value, str) and value.startswith("-"):
            yield f"{format_flag(option_field.name)}={value}"
            continue
        yield format_flag(option_field.name)
        if value is not True:
            for item in value if isinstance(value, tuple) else [value]:
                yield _format_argument(item, "=" if option_field.type == ClassThresholds else ",")


def _format_argument(value: Any, separator: str) -> str:
    if isinstance(value, NamedShape):
        return f"{value.name}={_format_argument(value.points, ',')}"
    if isinstance(value, tuple):
        return separator.join(_format_argument(item, separator) for item in value)
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


# in the order of execution
SCRIPTS = (
    "results",
    "elements",
    "command",
    "viewer",
    "timeline",
    "survey",
    "validation",
    "state",
    "main",
)
ORIGINAL_LINK_PATTERN = re.compile(r',"original":"[^"]*"')  # in the rows of a 0.4.0 journal


def format_row(output: FrameOutput) -> str:
    """Return one frame as JSON. A detection is [name, confidence], plus its box and path with a thumbnail."""
    result, item = output.result, output.result.source_frame.input
    detections = result.detections[:1] if TASK_HANDLERS[result.detections.task].is_classifier else result.detections
    record: dict[str, Any] = {"source": escape_unprintable(item.label)}
    geometries: list[list[int | str]] = [[]] * len(detections)
    if ThumbnailSink.output_type in output.files and result.image_size:
        record["name"] = escape_unprintable(item.subdirectory + item.filename)
        record["size"] = result.image_size[::-1]
        record["picture"] = quote(os.fsencode(output.files[ThumbnailSink.output_type][0]))
        geometries = detections.xyxy.round().astype(int).tolist()
        if paths := build_svg_paths(detections, result.image_size):
            geometries = [[*box, path] for box, path in zip(geometries, paths, strict=True)]
    if result.image_size:
        confidences = map(to_thousandths, detections.confidence.tolist())
        columns = zip(detections.name, confidences, geometries, strict=True)
        record["found"] = [[escape_unprintable(name), confidence, *geometry] for name, confidence, geometry in columns]
        if detections.capped:
            record["capped"] = True
        if not output.is_image:
            record |= {"frame": result.frame, "time": round(result.time or 0, 3)}
        if result.time_of_day:  # unlike the stream time, it is continuous across reconnections
            record |= {"time": round(result.time_of_day.timestamp(), 3), "live": True}
    if result.error:
        record["error"] = escape_unprintable(result.error)
    return encode_script_json(record | build_survey_fields(result))


def write_document(run_directory: RunDirectory, path: str, rows: Iterable[str], state: RunState) -> None:
    is_period = path != REPORT_PAGE
    earlier_rows = () if is_period else state.find_earlier_rows()
    source_numbers = {hash(text): number for number, texts in enumerate(earlier_rows, 1) for text in texts}
    run = _build_run_metadata(run_directory, state.options, state.model) | build_rerun_command(
        state.options, state.model, has_earlier_runs=bool(source_numbers)
    )
    run |= {"status": state.status, "isLive": state.is_live, "isPeriod": is_period}
    finished_rows = (_finish_row(text, source_numbers.get(hash(text))) for text in rows)
    run_directory.write_atomic(path, render_document(run, finished_rows))


def render_document(run: dict[str, Any], rows: Iterable[str]) -> Iterator[bytes]:
    """Return the page in chunks, for the metadata `run` and the JSON texts `rows`."""
    html, style = (Path(__file__).with_suffix(suffix).read_text("utf-8") for suffix in (".html", ".css"))
    style += Path(__file__).with_name("survey.css").read_text("utf-8")
    script = "".join((Path(__file__).with_name("scripts") / f"{name}.js").read_text("utf-8") for name in SCRIPTS)
    before, after = html.split("$rows")
    before = Template(before).substitute(style=style, run=encode_script_json(run))
    separated = ((",\n" if index else "") + text for index, text in enumerate(rows))
    parts = itertools.chain([before], separated, [Template(after).substitute(script=script)])
    return (text.encode() for text in parts)


def _finish_row(text: str, earlier_source_number: int | None) -> str:
    """Tag a row of an earlier run with its source number, since two versions of a file can have one path."""
    text = ORIGINAL_LINK_PATTERN.sub("", text)
    return f'{{"earlier":{earlier_source_number},{text[1:]}' if earlier_source_number else text


def _build_run_metadata(run_directory: RunDirectory, options: Options, model: ModelInfo) -> dict[str, Any]:
    class_thresholds = resolve_class_thresholds(options.per_class_conf, model.class_names, "--per-class-conf")
    classes = [
        {
            "name": escape_unprintable(name),
            "argument": join_shell_arguments([format_class_argument(n, name)]),
            "threshold": class_thresholds.get(n),
        }
        for n, name in enumerate(model.class_names)
    ]
    return {
        "title": escape_unprintable(run_directory.path.absolute().name),
        "model": escape_unprintable(", ".join(path.name for path in model.weight_digests)),
        "task": model.config.task,
        "threshold": model.conf_thres,
        "classes": classes,
        "lines": describe_count_lines(options),
        "directory": escape_unprintable(os.path.abspath(run_directory.path)),
        "isWindows": sys.platform == "win32",
        **describe_filter_effects(options, model),
    }


def encode_script_json(value: Any) -> str:
    """Encode `value` as JSON with "<" escaped, so that no string can close the script element."""
    return encode_compact_json(value).replace("<", "\\u003c")


TABLE_FORMAT = TableFormat(format_row, write_file=write_document)
