"""Converters for option values. Each takes command-line text or a Python value, including its own result."""

import math
import os
import re
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

Converter = Callable[[Any], Any]  # raises ValueError with a user-facing message
ClassRef = int | str  # an id or a name
ClassThresholds = tuple[tuple[ClassRef, float], ...]
MIN_BYTE_COUNT = 100_000  # a smaller value indicates an omitted unit
MIN_PIXEL_COORDINATE = 2  # coordinates below this are fractions, so 1.01 is a fraction slightly out of range
TIMESTAMP_PATTERN = re.compile(
    r"(?:(?P<hours>[0-9]{1,5}):(?=[0-5]?[0-9]:))?(?P<minutes>[0-9]{1,5}):(?P<seconds>[0-5][0-9](?:\.[0-9]*)?)"
)
CAMERA_SUFFIX_PATTERN = re.compile(r"@([0-9]{1,9})$")


class NamedShape(NamedTuple):
    """A rectangle, polygon or line as x, y pairs, in pixels or, if all are below 2, in fractions."""

    name: str
    points: tuple[float, ...]

    @property
    def camera_number(self) -> int | None:
        """The one-based camera number in a name such as `porch@2`, or None if the shape applies to all cameras."""
        match = CAMERA_SUFFIX_PATTERN.search(self.name)
        return int(match[1]) if match else None


class HostPort(NamedTuple):
    host: str
    port: int


def parse_text(value: Any) -> str:
    return os.fsdecode(value) if isinstance(value, os.PathLike) else str(value)


def make_number_parser(minimum: float, maximum: float = math.inf, is_integer: bool = False) -> Converter:
    """Return a converter that accepts finite numbers from `minimum` to `maximum`, inclusive."""

    def convert(value: Any) -> float:
        try:
            result = float(value)
        except (TypeError, ValueError):
            result = math.nan
        if not (math.isfinite(result) and minimum <= result <= maximum and (result.is_integer() or not is_integer)):
            bounds = f"of at least {minimum:,}" if maximum == math.inf else f"from {minimum:,} to {maximum:,}"
            raise ValueError(f"expected {'an integer' if is_integer else 'a number'} {bounds}, got {value}")
        return int(result) if is_integer else result

    return convert


make_integer_parser = partial(make_number_parser, is_integer=True)
parse_fraction = make_number_parser(0, 1)
parse_count = make_integer_parser(1)
parse_image_side = make_integer_parser(1, 16_384)  # in pixels


def make_choice_parser(*choices: str) -> Callable[[Any], str]:
    def convert(value: Any) -> str:
        if value not in choices:
            raise ValueError(f"expected one of {', '.join(choices)}, got {value}")
        return str(value)

    return convert


def to_list(value: Any) -> list[Any]:
    """Convert an iterable, array or tensor to a list, and wrap a scalar or string in one."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def _format_values(value: Any) -> str:
    return " ".join(map(str, to_list(value)))


def parse_paths(value: Any) -> tuple[str, ...]:
    if not to_list(value):
        raise ValueError(f"expected at least one path, got {value!r}")
    return tuple(map(parse_text, to_list(value)))


def parse_device(value: Any) -> str:
    return ",".join(map(str, to_list(value)))


def parse_batch_size(value: Any) -> int | None:
    return None if value == "auto" else make_integer_parser(1, 1024)(value)


def parse_byte_count(value: Any) -> int:
    """Parse a size such as 500M, 1.5 GB or 2GiB into bytes. A number without a unit is in bytes."""
    match = re.fullmatch(r"(?i)\s*([0-9]{1,18}\.?[0-9]*) *([KMGT]?)(i?)B?\s*", str(value))
    size = int(float(match[1]) * (1024 if match[3] else 1000) ** " KMGT".index(match[2].upper() or " ")) if match else 0
    if size < MIN_BYTE_COUNT:
        raise ValueError(f"expected a size of at least 100K, such as 500M or 20G, got {value}")
    return size


def parse_timestamp(value: Any) -> float:
    """Parse seconds, M:SS or H:MM:SS, each with an optional fraction, into seconds."""
    match = TIMESTAMP_PATTERN.fullmatch(str(value).strip())
    try:
        seconds = make_number_parser(0, 1e9)(match["seconds"] if match else value)
    except ValueError:
        raise ValueError(f"expected seconds or H:MM:SS, such as 90 or 0:01:30, got {value}") from None
    return seconds + (3600 * int(match["hours"] or 0) + 60 * int(match["minutes"]) if match else 0)


def parse_ray_address(value: Any) -> str:
    return "local" if value is True else parse_text(value)


def parse_host_port(value: Any) -> HostPort:
    host, _, port = (":".join(map(str, value)) if isinstance(value, tuple) else str(value)).rpartition(":")
    if not (port.isascii() and port.isdecimal() and int(port) < 1 << 16):
        raise ValueError(f"expected PORT or HOST:PORT, such as 8080 or 0.0.0.0:8080, got {value}")
    return HostPort(host.strip("[]").lower() or "127.0.0.1", int(port))


def parse_image_size(value: Any) -> tuple[int, ...]:
    if len(to_list(value)) not in (1, 2) or any(set(str(side)) & set("xX,") for side in to_list(value)):
        raise ValueError(f"expected one size, or a height and a width, such as 480 640, got {_format_values(value)}")
    return tuple(map(parse_image_side, to_list(value)))


def parse_camera_size(value: Any) -> tuple[int, ...]:
    parts = "x".join(map(str, to_list(value))).lower().split("x")
    if len(parts) != 2:
        raise ValueError(f"expected a width and a height, such as 1280x720, got {_format_values(value)}")
    return tuple(map(parse_image_side, parts))


def parse_bands(value: Any) -> tuple[int, ...]:
    bands = _format_values(value).replace(",", " ").split()
    if len(bands) not in (1, 3):
        raise ValueError(
            f"expected three band numbers, such as 3 2 1, or one for grayscale, got {_format_values(value)}"
        )
    return tuple(map(parse_count, bands))


def parse_value_range(value: Any) -> tuple[float, ...]:
    limits = tuple(map(make_number_parser(-1e30, 1e30), to_list(value)))
    if len(limits) != 2 or limits[0] >= limits[1]:
        raise ValueError(f"expected a low value and a higher one, such as 0 4095, got {_format_values(value)}")
    return limits


def parse_dataset_formats(value: Any) -> tuple[str, ...]:
    format_names = _format_values(value).lower().replace(",", " ").split()
    return tuple(sorted(set(map(make_choice_parser("yolo", "coco"), format_names)), reverse=True))


def parse_class_ref(value: Any) -> ClassRef:
    return value.strip() if isinstance(value, str) else make_integer_parser(0)(value)


def parse_class_list(value: Any) -> tuple[ClassRef, ...]:
    return tuple(map(parse_class_ref, to_list(value)))


def parse_classes_or_all(value: Any) -> tuple[ClassRef, ...] | bool:
    """Parse a class list. True, which an empty list also gives, selects all classes."""
    return value if isinstance(value, bool) else parse_class_list(value) or True


def parse_class_groups(value: Any) -> tuple[tuple[ClassRef, ...], ...]:
    return tuple(parse_class_list(group.split(",") if isinstance(group, str) else group) for group in to_list(value))


def parse_class_thresholds(value: Any) -> ClassThresholds:
    entries = to_list(value.items() if isinstance(value, Mapping) else value)
    pairs = [entry.rsplit("=", 1) if isinstance(entry, str) else entry for entry in entries]
    if any(len(to_list(pair)) != 2 for pair in pairs):
        raise ValueError(f"expected CLASS=THRESHOLD, such as person=0.5, got {_format_values(value)}")
    return tuple((parse_class_ref(name), parse_fraction(threshold)) for name, threshold in pairs)


def make_shapes_parser(shape_type: str, max_points: int) -> Callable[[Any], tuple[NamedShape, ...]]:
    """Return a converter for shapes of 2 to `max_points` points. Unnamed shapes get `shape_type` and a number."""
    is_area = max_points > 2

    def convert_shape(position: int, value: Any) -> NamedShape:
        name, points = value if isinstance(value, NamedShape) else ("", value)
        if isinstance(points, str):
            name_prefix, _, coordinate_text = points.rpartition("=")
            name, points = name or name_prefix.strip(), coordinate_text.replace(",", " ").split()
        coordinates = tuple(
            make_number_parser(-1_000_000, 1_000_000)(value) for point in to_list(points) for value in to_list(point)
        )
        if len(coordinates) % 2 or not 2 <= len(coordinates) // 2 <= max_points:
            raise ValueError(f"expected x1,y1,x2,y2{' or a polygon of x,y pairs' if is_area else ''}, got {value}")
        axes = coordinates[0::2], coordinates[1::2]
        if sum(min(axis) < max(axis) for axis in axes) < (2 if is_area else 1):
            raise ValueError(f"expected a {shape_type} of nonzero extent, got {value}")
        if (
            any(min(axis) >= 0 and max(axis) < MIN_PIXEL_COORDINATE for axis in axes)
            and max(coordinates) >= MIN_PIXEL_COORDINATE
        ):
            raise ValueError(f"{value} mixes fractions and pixels: use one or the other")
        return NamedShape(name if CAMERA_SUFFIX_PATTERN.sub("", name) else f"{shape_type}{position}{name}", coordinates)

    def convert(value: Any) -> tuple[NamedShape, ...]:
        shapes = [NamedShape(*pair) for pair in value.items()] if isinstance(value, Mapping) else to_list(value)
        if shapes and isinstance(shapes[0], int | float):
            shapes = [shapes]
        # An exact duplicate is dropped, so the live page's flags can be appended to the command that served it.
        result = tuple(dict.fromkeys(convert_shape(position, shape) for position, shape in enumerate(shapes, 1)))
        if len({shape.name for shape in result}) < len(result):
            raise ValueError(f"two {shape_type}s have the same name: {', '.join(shape.name for shape in result)}")
        return result

    return convert
