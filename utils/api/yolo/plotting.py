"""The drawing of `Results.plot`, whose keywords switch parts of the annotator's style on and off."""

from dataclasses import replace

from ...config.options import Options
from ...core.types import Array
from ...postprocess.detections import Detections
from ...visualization import shapes
from ...visualization.annotator import Annotator
from ...visualization.label_layout import LabelLayout, LabelState, place_labels
from ...visualization.labels import MIN_FONT_SIZE, DrawingStyle, LabelFormatter, TextRenderer

SHAPE_LINE_WIDTH_FRACTION = 0.003  # of the image's mean side, for outlines and skeletons


def draw_detections(
    image: Array,
    detections: Detections,
    options: Options,
    with_boxes: bool,
    font_size: float | None,
    keypoint_radius: int | None,
    with_skeleton: bool,
) -> None:
    """Draw in place on (height, width, 3) BGR. Without `with_boxes`, only masks and keypoints are drawn."""
    size = image.shape[0], image.shape[1]
    line_width = options.line_thickness or max(round(sum(size) / 2 * SHAPE_LINE_WIDTH_FRACTION), 1)
    labels = LabelFormatter(DrawingStyle.from_options(options), detections.class_names).format_labels(detections)
    if detections.masks is not None:
        shapes.overlay_masks(image, detections.masks, [label.color for label in labels], line_width)
    for keypoints in () if detections.keypoints is None else detections.keypoints[::-1]:
        shapes.draw_keypoints(image, keypoints, line_width, keypoint_radius, with_skeleton)
    if not with_boxes:
        return
    box_options = replace(options, hide_labels=True) if font_size else options
    Annotator(box_options, detections.class_names).draw_detections(
        image, replace(detections, masks=None, keypoints=None)
    )
    if font_size and not options.hide_labels:
        renderer = TextRenderer(max(round(font_size), MIN_FONT_SIZE), size[1], options.font)
        layout = LabelLayout(size, renderer.line_height, False)
        for label, rect in place_labels(labels, renderer, layout, LabelState()):
            renderer.plan_label(image, label.text, rect, label.color)()
