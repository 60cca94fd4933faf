"""Drawing a result in the style that the options select."""

from collections.abc import Sequence
from functools import lru_cache, partial

import cv2

from ..analytics.regions import get_input_options
from ..config.options import Options
from ..core.text import escape_unprintable
from ..core.types import Array, Size
from ..engine.result import Result
from ..postprocess.detections import Detections
from ..postprocess.registry import TASK_HANDLERS
from ..sources.frame import Frame, InputItem
from . import fonts, shapes
from .label_layout import Density, LabelLayout, LabelState, place_labels
from .labels import (
    BgrColor,
    Caption,
    DrawCall,
    DrawingStyle,
    Label,
    LabelFormatter,
    PixelPoint,
    Rectangle,
    TextRenderer,
    blit_text,
    choose_font_file,
    get_label_boxes,
    get_text_color,
)

# The adaptive (default) style: line width and font size scale with the image, and labels do not overlap.

# Heuristics, tuned visually on images from 640 pixels to 12 MP and on aerial images with up to 500 objects.
# In pixels: the mean side of a 640x480 image, and its font size.
REFERENCE_IMAGE_SIDE, REFERENCE_FONT_SIZE = (
    560,
    13,
)
FONT_SCALE_EXPONENT = 0.85  # below 1, since large images are also viewed on large screens, or zoomed
MIN_LABEL_FONT_SIZE = 11
FONT_TO_LINE_RATIO = 7  # font size divided by line width
MAX_SPARSE_LABELS = 10  # up to this many keep the default font size; twice as many are never "crowded"
SMALL_SIDE_LABEL_HEIGHTS = 2  # if most objects are smaller than this, the font size is reduced
FONT_SCALE_BY_DENSITY = {"dense": 0.7, "crowded": 0.55}  # relative to the default font size
# The fraction of an image that full labels may cover. Above it they are "dense", and then "crowded".
MAX_LABEL_COVERAGE = 0.15


def plan_adaptive_style(
    image: Array,
    detections: Detections,
    geometry: shapes.BoxGeometry,
    captions: Sequence[Caption],
    style: DrawingStyle,
    label_formatter: LabelFormatter,
    label_state: LabelState,
) -> list[DrawCall]:
    """Return the calls that draw in place on `image`, which is (height, width, 3) uint8 BGR."""
    if not (len(detections) or captions or style.roi or style.count_line or label_state.tracked_labels):
        return []
    size, labels = image.shape[:2], label_formatter.format_labels(detections)
    text_renderer = TextRenderer(_compute_font_size(size), size[1], style.font)
    width = max(round(text_renderer.font_size / FONT_TO_LINE_RATIO), 1)
    calls = _plan_objects(image, detections, geometry, [label.color for label in labels], label_state, width)
    region_labels = []
    for region in style.roi:
        call, label = shapes.plan_region(image, region, detections, width)
        calls.append(call)
        region_labels.append(label)
    if style.count_line:
        calls.append(partial(shapes.draw_count_lines, image, style.count_line, width))

    labels = [] if style.hide_labels else labels
    density = label_state.debounce_density(_classify_density(labels, geometry.sides, text_renderer, size))
    if density != "sparse":
        text_renderer = TextRenderer(_compute_font_size(size, FONT_SCALE_BY_DENSITY[density]), size[1], style.font)
    if density == "crowded":
        labels, legend = label_formatter.format_compact_labels(labels, detections)
        captions = [*captions, *legend]
    layout = LabelLayout(size, text_renderer.line_height, density == "crowded")
    if labels:
        layout.mark_objects(geometry.boxes)
    for call, rect in plan_captions(image, captions, style.font) if captions else ():
        calls.append(call)
        layout.reserve_caption(rect)
    placed = place_labels(region_labels + labels, text_renderer, layout, label_state)
    calls += [
        _plan_leader_line(image, label, rect, max(width // 2, 1))
        for label, rect in placed
        if rect[3] < label.box[1] or rect[1] > label.box[3]
    ]
    return calls + [text_renderer.plan_label(image, label.text, rect, label.color) for label, rect in placed]


def plan_captions(image: Array, captions: Sequence[Caption], font: str | None) -> list[tuple[DrawCall, Rectangle]]:
    """Return the call that draws each of `captions` in the top left corner of `image`, and its rectangle."""
    text_renderer = TextRenderer(_compute_font_size(image.shape[:2], 1.2), image.shape[1], font)
    planned = []
    for top, (text, color) in zip(range(0, len(image), text_renderer.line_height + 1), captions, strict=False):
        rect = 0, top, text_renderer.measure_width(text), top + text_renderer.line_height
        planned.append((text_renderer.plan_label(image, text, rect, color), rect))
    return planned


@lru_cache(maxsize=256)
def _compute_font_size(size: Size, factor: float = 1.0) -> int:
    return max(
        round(factor * REFERENCE_FONT_SIZE * (sum(size) / 2 / REFERENCE_IMAGE_SIDE) ** FONT_SCALE_EXPONENT),
        MIN_LABEL_FONT_SIZE,
    )


def _classify_density(
    labels: Sequence[Label], sides: Sequence[float], text_renderer: TextRenderer, size: Size
) -> Density:
    """`text_renderer` has the default font size, and `sides` are the objects' mean side lengths in pixels."""
    if len(labels) <= MAX_SPARSE_LABELS:
        return "sparse"
    coverage = (
        sum(text_renderer.measure_width(label.text) for label in labels)
        * text_renderer.line_height
        / (size[0] * size[1])
    )
    dense_scale = _compute_font_size(size, FONT_SCALE_BY_DENSITY["dense"]) / text_renderer.font_size
    if coverage * dense_scale**2 > MAX_LABEL_COVERAGE and len(labels) > 2 * MAX_SPARSE_LABELS:
        return "crowded"
    are_small = 2 * sum(side < SMALL_SIDE_LABEL_HEIGHTS * text_renderer.line_height for side in sides) > len(sides)
    return "dense" if are_small or coverage > MAX_LABEL_COVERAGE else "sparse"


def _plan_objects(
    image: Array,
    detections: Detections,
    geometry: shapes.BoxGeometry,
    colors: Sequence[BgrColor],
    label_state: LabelState,
    line_width: int,
) -> list[DrawCall]:
    """Masks and trails use `line_width`. A small object's outline is thinner."""
    object_line_widths = [line_width if x >= line_width else int(max(1, x)) for x in geometry.max_line_widths]
    calls: list[DrawCall] = []
    if detections.masks is not None:
        calls.append(partial(shapes.overlay_masks, image, detections.masks, colors, line_width))
    if label_state.trails:
        calls.append(partial(shapes.draw_trails, image, label_state.trails, line_width))
    # The highest score is drawn last.
    if detections.corners is None and detections.keypoints is None:
        return calls + shapes.plan_boxes(image, geometry, range(len(colors)), colors, object_line_widths)
    for row in reversed(range(len(detections))):
        color, width = colors[row], object_line_widths[row]
        if detections.corners is None:
            calls += shapes.plan_boxes(image, geometry, range(row, row + 1), colors, object_line_widths)
        else:
            calls.append(partial(shapes.draw_oriented_box, image, detections.corners[row], color, width))
        if detections.keypoints is not None:
            calls.append(partial(shapes.draw_keypoints, image, detections.keypoints[row], width))
    return calls


def _plan_leader_line(image: Array, label: Label, rect: Rectangle, line_width: int) -> DrawCall:
    """Return the call that connects a label to its box, which is entirely above or below `rect`."""
    left, top, right, bottom = label.box
    end = (left + right) // 2, top if rect[3] < top else bottom
    start = min(max(end[0], rect[0]), rect[2] - 1), (rect[1] + rect[3]) // 2
    return partial(cv2.line, image, start, end, label.color, line_width, cv2.LINE_AA)


# The `--line-thickness` style: as in YOLOv5, the font size follows the line width, and labels may overlap.


def draw_yolov5_style(
    image: Array,
    detections: Detections,
    captions: Sequence[Caption],
    style: DrawingStyle,
    label_formatter: LabelFormatter,
) -> None:
    """Draw in place on `image`, which is (height, width, 3) uint8 BGR."""
    width, font, labels = style.line_thickness or 1, style.font, label_formatter.format_labels(detections)
    if detections.masks is not None:
        shapes.overlay_masks(image, detections.masks, [label.color for label in labels], width)
    for row, label in reversed(list(enumerate(labels))):  # the highest score is drawn last
        if detections.corners is None:
            cv2.rectangle(image, label.box[:2], label.box[2:], label.color, width, cv2.LINE_AA)
        else:
            shapes.draw_oriented_box(image, detections.corners[row], label.color, width)
        if detections.keypoints is not None:
            shapes.draw_keypoints(image, detections.keypoints[row], width)
        if not style.hide_labels:
            _draw_label(image, label.text, label.box[:2], label.color, width, font)
    for region in style.roi:
        draw_outline, label = shapes.plan_region(image, region, detections, width)
        draw_outline()
        _draw_label(image, label.text, label.box[:2], label.color, width, font)
    shapes.draw_count_lines(image, style.count_line, width)
    top = 0
    for text, color in captions:
        top = _draw_label(image, text, (0, top), color, width, font, above=False) + 2 * width


def _draw_label(
    image: Array,
    text: str,
    corner: PixelPoint,
    color: BgrColor,
    line_width: int,
    preferred_font: str | None,
    above: bool = True,
) -> int:
    """Draw a label above `corner` if it fits there, within the image. Return the y of its bottom edge."""
    if (font := choose_font_file(text, preferred_font)) is not None:
        size = max(9 * line_width, 12)
        coverage = fonts.rasterize_text(text, font, size)
        if coverage.shape[1] > image.shape[1]:
            coverage = fonts.rasterize_text(text, font, max(int(size * 0.95 * image.shape[1] / coverage.shape[1]), 8))
        left, top = _compute_label_origin(image, corner, coverage.shape[1], coverage.shape[0], above)
        blit_text(image, coverage, (left, top), color)
        return top + len(coverage)

    scale, thickness = line_width / 3, max(line_width - 1, 1)
    length, height = cv2.getTextSize(text, cv2.FONT_HERSHEY_SIMPLEX, scale, thickness)[0]
    if length > image.shape[1]:
        scale, thickness = max(scale * image.shape[1] / length * 0.95, 0.25), 1
        length, height = cv2.getTextSize(text, cv2.FONT_HERSHEY_SIMPLEX, scale, thickness)[0]
    left, top = _compute_label_origin(image, corner, length, height + 3, above)
    bottom = top + height + 3
    far_edge, baseline = (top, bottom - 2) if top < corner[1] else (bottom, bottom - 1)
    cv2.rectangle(image, (left, corner[1]), (left + length, far_edge), color, -1, cv2.LINE_AA)
    cv2.putText(
        image, text, (left, baseline), cv2.FONT_HERSHEY_SIMPLEX, scale, get_text_color(color), thickness, cv2.LINE_AA
    )
    return bottom


def _compute_label_origin(image: Array, corner: PixelPoint, length: int, height: int, above: bool) -> PixelPoint:
    top = corner[1] - height if above and corner[1] >= height else corner[1]
    return max(min(corner[0], image.shape[1] - length), 0), top


MAX_LABEL_STATES = 256  # exceeds the camera count of any run


class Annotator:
    """Draws results. Still images may be drawn concurrently; a video's frames must be drawn in order, by one thread."""

    def __init__(self, options: Options, names: Sequence[str]) -> None:
        self._options, self._style = options, DrawingStyle.from_options(options)
        self._label_formatter = LabelFormatter(self._style, names)
        self._label_states: dict[InputItem, LabelState] = {}

    def draw_result(self, image: Array, result: Result) -> None:
        """Draw in place on `image`, which is (height, width, 3) uint8 BGR."""
        self.draw_results([(image, result)])

    def draw_results(self, pairs: Sequence[tuple[Array, Result]]) -> None:
        """`draw_result` for each (image, result). All layout precedes the first call that releases the GIL."""
        geometries = shapes.compute_box_geometry([get_label_boxes(result.detections) for _, result in pairs])
        calls: list[DrawCall] = []
        for (image, result), geometry in zip(pairs, geometries, strict=True):
            calls += self._plan_result(image, result, geometry)
        for call in calls:
            call()

    def draw_detections(self, image: Array, detections: Detections) -> None:
        """Draw `detections` in place on (height, width, 3) BGR `image`, without captions, trails or label history."""
        [geometry] = shapes.compute_box_geometry([get_label_boxes(detections)])
        for call in self._plan_styled(image, detections, geometry, (), LabelState(), self._style):
            call()

    def _plan_result(self, image: Array, result: Result, geometry: shapes.BoxGeometry) -> list[DrawCall]:
        options, detections = get_input_options(result.source_frame.input, self._options), result.detections
        texts = [f"{name}: {count}" for name, count in detections.counts().items()] if options.show_counts else []
        if options.blur and options.line_thickness is None:
            captions = [Caption(escape_unprintable(text)) for text in texts]
            return [call for call, _ in plan_captions(image, captions, options.font)]
        for line in options.count_line:
            for direction, counts in sorted(result.crossings.get(line.name, {}).items()):
                texts.append(f"{line.name} {direction}: {', '.join(f'{n} {name}' for name, n in counts.items())}")
        calls: list[DrawCall] = []
        if result.segmentation:
            calls.append(partial(shapes.overlay_segments, image, result.segmentation, self._label_formatter.palette))
        label_state = self._get_label_state(result.source_frame)
        label_state.trails = result.trails
        return calls + self._plan_styled(
            image,
            detections,
            geometry,
            [Caption(escape_unprintable(text)) for text in texts],
            label_state,
            self._style if options is self._options else DrawingStyle.from_options(options),
        )

    def _plan_styled(
        self,
        image: Array,
        detections: Detections,
        geometry: shapes.BoxGeometry,
        captions: Sequence[Caption],
        label_state: LabelState,
        style: DrawingStyle,
    ) -> list[DrawCall]:
        if TASK_HANDLERS[detections.task].is_classifier:
            captions, detections = [*self._label_formatter.format_top_classes(detections), *captions], detections[:0]
            [geometry] = shapes.compute_box_geometry([detections.xyxy])
        if style.line_thickness:
            return [partial(draw_yolov5_style, image, detections, captions, style, self._label_formatter)]
        return plan_adaptive_style(image, detections, geometry, captions, style, self._label_formatter, label_state)

    def _get_label_state(self, frame: Frame) -> LabelState:
        if frame.input.media_type == "image":
            return LabelState()
        label_state = self._label_states.pop(frame.input, None) or LabelState()
        if not frame.is_last:
            self._label_states[frame.input] = label_state
        if len(self._label_states) > MAX_LABEL_STATES:  # of videos whose last frames were not drawn
            del self._label_states[next(iter(self._label_states))]
        return label_state
