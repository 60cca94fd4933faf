"""`--roi`: which detections lie inside which regions, and which regions and lines are a camera's."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import cv2
import numpy as np

from ..config.converters import MIN_PIXEL_COORDINATE, NamedShape
from ..config.options import SHAPE_OPTIONS, Options, format_flag
from ..core.errors import InputError, UsageError
from ..core.text import format_count
from ..core.types import Array, Size
from ..general import xyxy2xywh
from ..postprocess.detections import Detections
from ..sources.frame import InputItem

CAMERA_OPTIONS_CACHE_SIZE = 256  # more than the cameras of any run


def validate_camera_references(options: Options, inputs: Sequence[InputItem]) -> None:
    """Raise UsageError for a region or line whose camera number is not among `inputs`."""
    camera_count = sum(item.media_type == "stream" for item in inputs)
    for name in SHAPE_OPTIONS:
        for shape in getattr(options, name):
            if shape.camera_number is not None and not 1 <= shape.camera_number <= camera_count:
                available = f"{format_count(camera_count, 'camera')}, counted from 1" if camera_count else "none"
                raise UsageError(
                    f"{format_flag(name)} {shape.name} is for camera {shape.camera_number}, "
                    f"but the source has {available}"
                )


def get_input_options(input_item: InputItem, options: Options) -> Options:
    """Return `options` without the regions and lines of other cameras."""
    for name in SHAPE_OPTIONS:
        for shape in getattr(options, name):
            if shape.camera_number is not None:
                return _get_camera_options(options, input_item.number)
    return options


@lru_cache(CAMERA_OPTIONS_CACHE_SIZE)
def _get_camera_options(options: Options, camera_number: int) -> Options:
    shapes: dict[str, Any] = {
        name: tuple(shape for shape in getattr(options, name) if shape.camera_number in (None, camera_number))
        for name in SHAPE_OPTIONS
    }
    return replace(options, **shapes, track=options.uses_tracking)


def shape_to_pixels(shape: NamedShape, size: Size) -> Array:
    """Return the (n, 2) x and y of `shape` in pixels, for an image of `size` (height, width)."""
    points = np.array(shape.points, np.float32).reshape(-1, 2)
    return points * np.array(size[::-1], np.float32) if points.max() < MIN_PIXEL_COORDINATE else points


def region_to_polygon(region: NamedShape, size: Size) -> Array:
    """A polygon's (n, 2) corners in pixels. Two points are a rectangle's opposite corners."""
    points = shape_to_pixels(region, size)
    return np.column_stack([points[[0, 1, 1, 0], 0], points[[0, 0, 1, 1], 1]]) if len(points) == 2 else points


class ShapeOutOfBoundsError(InputError):
    """A region or line lies outside an image, and therefore outside every frame of its video."""


def validate_shape_bounds(regions: Sequence[NamedShape], lines: Sequence[NamedShape], size: Size) -> None:
    """Raise ShapeOutOfBoundsError if a region or line lies entirely outside an image of `size` (height, width)."""
    height, width = size
    shapes = [("--roi", shape.name, region_to_polygon(shape, size)) for shape in regions]
    shapes += [("--count-line", shape.name, shape_to_pixels(shape, size)) for shape in lines]
    for flag, name, points in shapes:
        corners = points.round().clip(-(1 << 30), 1 << 30).astype(int).tolist()
        edges = zip(corners, corners[1:] + corners[:1], strict=True)
        intersects = any(cv2.clipLine((1, 1, max(width - 1, 1), max(height - 1, 1)), *edge)[0] for edge in edges)
        if not intersects and cv2.pointPolygonTest(points, (width / 2, height / 2), False) < 0:
            raise ShapeOutOfBoundsError(f"{flag} {name} lies outside the image, which is {width}x{height} pixels")


def filter_by_regions(detections: Detections, regions: Sequence[NamedShape], size: Size) -> Detections:
    """Return the `detections` whose center is inside a region or on its boundary, with `regions` set."""
    centers = xyxy2xywh(detections.xyxy)[:, :2].tolist()
    inside = {}
    for region in regions:
        polygon = region_to_polygon(region, size)
        inside[region.name] = np.array([cv2.pointPolygonTest(polygon, center, False) >= 0 for center in centers], bool)
    return replace(detections, regions=inside)[np.any(list(inside.values()), axis=0)]
