"""Label text, colors and rendering."""

import colorsys
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import cv2
import numpy as np

from ..config.converters import NamedShape
from ..config.options import Options
from ..core import log
from ..core.text import escape_unprintable
from ..core.types import Array
from ..postprocess.detections import Detections
from . import fonts

# The colors of classes and tracks, as blue, green and red.

BgrColor = tuple[int, ...]

YOLOV5_HEX_COLORS = (  # YOLOv5's
    "042AFF 0BDBEB F3F3F3 00DFB7 111F68 FF6FDD FF444F CCED00 00F344 BD00FF "
    "00B4FF DD00BA 00FFFF 26C000 01FFB3 7D24FF 7B0068 FF1B6C FC6D2F A2FF0B"
)
YOLOV5_PALETTE: list[BgrColor] = [tuple(bytes.fromhex(color))[::-1] for color in YOLOV5_HEX_COLORS.split()]
# YOLOv5's third color, for COCO's cars, is a white that has no contrast with white cars and road markings.
DEFAULT_PALETTE: list[BgrColor] = [*YOLOV5_PALETTE[:2], (26, 159, 255), *YOLOV5_PALETTE[3:]]
WHITE, NAVY, YELLOW = (255, 255, 255), DEFAULT_PALETTE[4], (0, 215, 255)
GOLDEN_RATIO = 0.618034  # as a hue step, it keeps consecutive track ids distinguishable


def get_class_color(class_id: int, palette: list[BgrColor] = DEFAULT_PALETTE) -> BgrColor:
    return palette[class_id % len(palette)]


def get_track_color(track_id: int) -> BgrColor:
    return tuple(round(255 * channel) for channel in colorsys.hsv_to_rgb(track_id * GOLDEN_RATIO % 1, 0.8, 1))[::-1]


def get_text_color(background: BgrColor) -> BgrColor:
    # By BT.601 luma.
    return NAVY if 0.114 * background[0] + 0.587 * background[1] + 0.299 * background[2] > 150 else WHITE


# Rendering text on a filled rectangle.

PixelPoint = tuple[int, int]
Rectangle = tuple[int, int, int, int]  # left, top, right and bottom in pixels; right and bottom are exclusive
DrawCall = Callable[[], object]  # modifies the image that it is bound to

OPENCV_BASE_FONT_SIZE = 27  # pixels, of OpenCV's font
MIN_FONT_SIZE = 8
DIGITS_TO_ZERO = str.maketrans("123456789", "0" * 9)
MAX_PATCH_PIXELS, PATCH_CACHE_SIZE = 2700, 2048  # 16 MB at most; a label of a 640x480 image has about 1,300 pixels


class TextRenderer:
    """Renders labels of one height. `font_size` and `max_width`, the widest label, are in pixels."""

    def __init__(self, font_size: int, max_width: int, preferred_font: str | None) -> None:
        self.font_size, self.line_height = font_size, round(font_size * 1.25)
        self._max_width, self._preferred_font = max_width, preferred_font

    def measure_width(self, text: str) -> int:
        """Return the width in pixels. All digits count as zeros, so it does not vary with the confidence."""
        return _fit_label(text, self.font_size, self._max_width, self._preferred_font)[0]

    def plan_label(self, image: Array, text: str, rect: Rectangle, color: BgrColor) -> DrawCall:
        """Return the call that draws a label in `rect`, which has the label's measured width and `line_height`."""
        width, size, font = _fit_label(text, self.font_size, self._max_width, self._preferred_font)
        left, top, right, bottom = rect
        if width < self._max_width and bottom <= len(image) and width * self.line_height <= MAX_PATCH_PIXELS:
            patch = _render_label_patch(text, color, width, self.line_height, size, font)
            if patch is not None:
                return partial(image[top:bottom, left:right].__setitem__, ..., patch)
        return partial(_render_label, image, text, rect, color, size, font)


def _render_label(image: Array, text: str, rect: Rectangle, color: BgrColor, font_size: int, font: str | None) -> None:
    left, top, right, bottom = rect
    cv2.rectangle(image, (left, top), (right - 1, bottom - 1), color, -1)
    # The border separates adjacent labels.
    cv2.rectangle(image, (left, top), (right - 1, bottom - 1), [channel // 2 for channel in color])
    if font is None:
        start = left + _get_text_padding(font_size), top + round((bottom - top + font_size * 0.6) / 2)
        scale, stroke_width = font_size / OPENCV_BASE_FONT_SIZE, _get_stroke_width(font_size)
        cv2.putText(
            image, text, start, cv2.FONT_HERSHEY_SIMPLEX, scale, get_text_color(color), stroke_width, cv2.LINE_AA
        )
    else:
        coverage = fonts.rasterize_text(text, font, font_size)
        extra_height = bottom - top - len(coverage)
        blit_text(
            image[:bottom, :right],
            coverage[max(-extra_height // 2, 0) :],
            (left, top + max(extra_height // 2, 0)),
            color,
        )


@lru_cache(maxsize=PATCH_CACHE_SIZE)
def _render_label_patch(
    text: str, color: BgrColor, width: int, height: int, font_size: int, font: str | None
) -> Array | None:
    """Return a label's (height, width, 3) pixels, or None if a glyph extends past them and blends with the image."""
    margin, background = height, 0 if get_text_color(color) == WHITE else 255
    canvas = np.full((height + 2 * margin, width + 2 * margin, 3), background, np.uint8)
    _render_label(canvas, text, (margin, margin, margin + width, margin + height), color, font_size, font)
    patch = canvas[margin:-margin, margin:-margin].copy()
    canvas[margin:-margin, margin:-margin] = background
    return patch if (canvas == background).all() else None


def choose_font_file(text: str, preferred: str | None) -> str | None:
    """Return the font for `text`, or None for OpenCV's Hershey font."""
    if text.isascii() and not preferred:
        return None
    # All digits map to "0", so that the cache has one key for each class name.
    return fonts.find_font("".join(sorted(set(text) - set("0123456789"))) + "0", preferred)


def blit_text(image: Array, coverage: Array, corner: PixelPoint, color: BgrColor) -> None:
    """Draw `coverage` from `fonts.rasterize_text` on a background of `color`, with its top left at `corner`."""
    patch = image[max(corner[1], 0) :, corner[0] :][: coverage.shape[0], : coverage.shape[1]]
    patch[:] = _build_color_ramp(color)[coverage[: patch.shape[0], : patch.shape[1]]]


@lru_cache(maxsize=256)
def _build_color_ramp(color: BgrColor) -> Array:
    return np.linspace(color, get_text_color(color), 256).round().astype(np.uint8)


@lru_cache(maxsize=4096)
def _fit_label(text: str, font_size: int, max_width: int, preferred: str | None) -> tuple[int, int, str | None]:
    return _fit_text(text.translate(DIGITS_TO_ZERO), font_size, max_width, preferred)


@lru_cache(maxsize=4096)
def _fit_text(text: str, font_size: int, max_width: int, preferred: str | None) -> tuple[int, int, str | None]:
    """Return the label's width, the font size at which it fits in `max_width`, and its font."""
    font = choose_font_file(text, preferred)
    if font is None:
        scale = font_size / OPENCV_BASE_FONT_SIZE
        width = cv2.getTextSize(text, cv2.FONT_HERSHEY_SIMPLEX, scale, _get_stroke_width(font_size))[0][
            0
        ] + 2 * _get_text_padding(font_size)
    else:
        width = fonts.rasterize_text(text, font, font_size).shape[1]
    if width > max_width and font_size > MIN_FONT_SIZE:
        return _fit_text(text, max(font_size * max_width // width, MIN_FONT_SIZE), max_width, preferred)
    return min(width, max_width), font_size, font


def _get_stroke_width(font_size: int) -> int:
    return max(round(font_size / 14), 1)


def _get_text_padding(font_size: int) -> int:
    return font_size // 5


# Label and caption text.

MAX_CLASS_NAME_LENGTH = 80  # characters of a class name that are drawn


class Label(NamedTuple):
    text: str
    color: BgrColor
    box: Rectangle  # of the labeled object
    class_id: int = -1
    track_id: int = -1


class Caption(NamedTuple):
    """A line of text in the image's top left corner."""

    text: str
    color: BgrColor = NAVY


class DrawingStyle(NamedTuple):
    """The options that affect drawing, under the same names."""

    line_thickness: int | None  # None selects the adaptive style
    font: str | None
    hide_labels: bool
    hide_conf: bool
    roi: Sequence[NamedShape]
    count_line: Sequence[NamedShape]

    @classmethod
    def from_options(cls, options: Options) -> "DrawingStyle":
        return cls._make(getattr(options, name) for name in cls._fields)


class LabelFormatter:
    def __init__(self, style: DrawingStyle, names: Sequence[str]) -> None:
        self._style, self._names = style, names
        self._display_names: dict[int, str] = {}
        self.palette = YOLOV5_PALETTE if style.line_thickness else DEFAULT_PALETTE

    def format_labels(self, detections: Detections) -> list[Label]:
        """Return a label for each detection. Colors are by track id, except in the YOLOv5 style."""
        tracks = [-1] * len(detections) if detections.track_id is None else detections.track_id.tolist()
        boxes = get_label_boxes(detections)
        if detections.corners is not None:  # on this vertical line, a label stays stable as the box rotates
            boxes[:, ::2] = boxes[:, ::2].mean(1, keepdims=True)
        columns = boxes.astype(int).tolist(), detections.confidence.tolist(), detections.class_id.tolist(), tracks
        style, labels = self._style, []
        for box, confidence, class_id, track in zip(*columns, strict=True):
            name = "" if style.hide_labels else self._get_display_name(class_id)
            name = f"#{track} {name}" if track >= 0 else name
            text = name if style.hide_conf else f"{name} {confidence:.2f}"
            uses_track_color = track >= 0 and not style.line_thickness
            color = get_track_color(track) if uses_track_color else get_class_color(class_id, self.palette)
            labels.append(Label(text, color, tuple(box), class_id, track))
        return labels

    def format_top_classes(self, detections: Detections) -> list[Caption]:
        """Return a classifier's top classes as captions, the first in its class color."""
        labels = [] if self._style.hide_labels else self.format_labels(detections)
        return [Caption(label.text, NAVY if rank else label.color) for rank, label in enumerate(labels)]

    def format_compact_labels(
        self, labels: Sequence[Label], detections: Detections
    ) -> tuple[list[Label], list[Caption]]:
        """Return labels without class names and a legend of those, provided that the class colors are distinct."""
        class_ids = sorted(set(detections.class_id.tolist()))
        if detections.track_id is not None:
            return [label._replace(text=f"#{label.track_id}") for label in labels if label.track_id >= 0], []
        if len(set(map(get_class_color, class_ids))) < len(class_ids):
            return list(labels), []
        compact_labels = [
            x._replace(text=f"{score:.2f}") for x, score in zip(labels, detections.confidence.tolist(), strict=True)
        ]
        return [] if self._style.hide_conf else compact_labels, [
            Caption(self._get_display_name(x), get_class_color(x)) for x in class_ids
        ]

    def _get_display_name(self, class_id: int) -> str:
        if class_id not in self._display_names:
            name = escape_unprintable(self._names[class_id][:MAX_CLASS_NAME_LENGTH])
            if not name.isascii() and fonts.find_font(name, self._style.font) is None:
                log.warning(f'no installed font can draw "{name}", which is drawn as "class {class_id}": pass --font')
                name = f"class {class_id}"
            self._display_names[class_id] = name
        return self._display_names[class_id]


def get_label_boxes(detections: Detections) -> Array:
    """Return (n, 4) xyxy boxes. An oriented box gives the extent of the axes through its center."""
    if detections.corners is None:
        return detections.xyxy
    centers, sides = detections.corners.mean(1), detections.corners[:, 1:3] - detections.corners[:, :2]
    radius = ((sides**2).sum(2, keepdims=True) / np.maximum(np.abs(sides), 1e-6)).min(1) / 2
    return np.column_stack([centers - radius, centers + radius])
