"""Parsing `--ground-plane`."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from .converters import NamedShape, make_number_parser, make_shapes_parser, to_list

COORDINATE_COUNT, VALUE_COUNT = 8, 10  # four points, then two sides
USAGE = "four corners and a size in meters, such as 400,200,600,200,900,700,100,700 7x30"
parse_side_meters = make_number_parser(0.01, 100_000)


def parse_ground_planes(value: Any) -> tuple[NamedShape, ...]:
    """Parse one plane, or one for each camera, into shapes of eight coordinates, a width and a length.

    Numbers may be nested in sequences, or separated by commas, spaces or an x. `@2=` before a plane selects a camera.
    """
    groups: list[tuple[str, list[Any]]] = []
    for token in _iter_tokens(value):
        is_name = isinstance(token, str) and token.endswith("=")
        if is_name or not groups or len(groups[-1][1]) == VALUE_COUNT:
            groups.append((token[:-1] if is_name else "", []))
        if not is_name:
            groups[-1][1].append(token)
    planes = tuple(dict.fromkeys(_parse_plane(name, values) for name, values in groups))
    if len({plane.camera_number for plane in planes}) < len(planes):
        raise ValueError(
            f"expected one plane for each camera, as @2=X,Y,..., got {len(planes)} with a camera in common"
        )
    return planes


def _iter_tokens(value: Any) -> Iterator[Any]:
    """Yield numbers, and names with a trailing =."""
    if _is_named_plane(value):
        yield from (f"{value[0]}=", *value[1])
    elif isinstance(value, Mapping):
        for name, item in value.items():
            yield from (f"{name}=", *_iter_tokens(item))
    elif isinstance(value, str):
        name, separator, numbers = value.rpartition("=")
        yield from filter(None, [name.strip() + separator, *re.split(r"[\s,;xX×]+", numbers)])
    else:
        for item in to_list(value):
            yield from [item] if item is value or isinstance(item, int | float) else _iter_tokens(item)


def _is_named_plane(value: Any) -> bool:
    """Return whether `value` is a parsed plane, or the [name, numbers] that run.json has for one."""
    is_pair = isinstance(value, list | tuple) and len(value) == 2
    return is_pair and isinstance(value[0], str) and len(to_list(value[1])) == VALUE_COUNT


def _parse_plane(name: str, values: list[Any]) -> NamedShape:
    text = ",".join(map(str, values))
    if len(values) != VALUE_COUNT:
        raise ValueError(f"expected {USAGE}, got {text}")
    (shape,) = make_shapes_parser("plane", 4)([NamedShape(name, tuple(values[:COORDINATE_COUNT]))])
    corners = [complex(x, y) for x, y in zip(shape.points[::2], shape.points[1::2], strict=True)]
    edges = [corners[index] - corners[index - 1] for index in range(4)]
    turns = [(edges[index - 1].conjugate() * edges[index]).imag for index in range(4)]  # cross products
    if not (min(turns) > 0 or max(turns) < 0):
        raise ValueError(f"expected the corners of a convex quadrilateral, in order around it, got {text}")
    return NamedShape(shape.name, (*shape.points, *map(parse_side_meters, values[COORDINATE_COUNT:])))
