"""`--blur`: selecting the objects to anonymize, and obscuring their pixels."""

import math
from collections.abc import Sequence

import cv2
import numpy as np

from ..config.class_names import resolve_class_ids
from ..config.options import Options
from ..core.errors import UsageError
from ..core.types import Array
from ..ops.iou import compute_area
from ..postprocess.detections import Detections
from ..postprocess.filter_factory import build_detection_filter
from ..postprocess.tiles import plan_tiles
from ..postprocess.views import View
from ..preprocess.letterbox import plan_letterbox, resolve_input_size
from ..preprocess.model_interface import ModelConfigLike
from .low_confidence import TRACKER_MIN_SCORE

# Inpainting. A Gaussian blur can be inverted, and so can a mosaic that moves in a video. The patch used here looks like
# a heavy blur, but is computed only from the colors around the object and the object's mean color.

# Heuristic: hair, hands and compression ringing lie within this margin of a box or mask.
MARGIN_FRACTION, MIN_MARGIN_PIXELS = 0.1, 4  # of the object's mean side; in pixels
PATCH_GRID_SIZE = 5  # along each side of a patch


def blur_objects(image: Array, detections: Detections) -> None:
    """Blur `detections` in a (height, width, 3) BGR `image` in place, by mask or oriented box if any, else by box."""
    # The largest object comes last, which leaves the fewest visible seams.
    for row in np.argsort(compute_area(detections.xyxy.T), kind="stable").tolist():
        box = detections.xyxy[row].tolist()
        if detections.masks is not None and (mask := detections.masks[row]).area:
            _blur_mask(image, mask.box, mask.pixels())
        elif detections.corners is not None:
            _blur_polygon(image, box, detections.corners[row])
        else:
            blur_box(image, box)


def blur_box(image: Array, box: Sequence[float]) -> None:
    """Blur `box` in `image` in place. `box` is x1, y1, x2, y2 in pixels, and may extend past the image."""
    crop, _ = _crop_with_margin(image, box)
    if crop.size:
        cv2.resize(_compute_color_grid(crop), crop.shape[1::-1], crop)


def _blur_polygon(image: Array, box: Sequence[float], corners: Array) -> None:
    left, top = math.floor(box[0]), math.floor(box[1])
    inside = np.zeros((math.ceil(box[3]) - top + 1, math.ceil(box[2]) - left + 1), np.uint8)
    cv2.fillConvexPoly(inside, (corners - (left, top)).round().astype(np.int32), 1)
    _blur_mask(image, (left, top, left + inside.shape[1], top + inside.shape[0]), inside.view(bool))


def _blur_mask(image: Array, box: Sequence[int], mask: Array) -> None:
    """`mask` is (height, width) bool, and fills `box`."""
    crop, (left, top) = _crop_with_margin(image, box)
    if not crop.size:
        return
    margin = _compute_margin(box)
    outside = np.pad(~mask, margin, constant_values=True).view(np.uint8)
    dilated_mask = cv2.distanceTransform(outside, cv2.DIST_L2, 3) <= margin
    dilated_mask = dilated_mask[top - box[1] + margin :, left - box[0] + margin :][: crop.shape[0], : crop.shape[1]]
    cv2.copyTo(cv2.resize(_compute_color_grid(crop), crop.shape[1::-1]), dilated_mask.view(np.uint8), crop)


def _compute_margin(box: Sequence[float]) -> int:
    return max(math.ceil(MARGIN_FRACTION * math.sqrt(abs((box[2] - box[0]) * (box[3] - box[1])))), MIN_MARGIN_PIXELS)


def _crop_with_margin(image: Array, box: Sequence[float]) -> tuple[Array, tuple[int, int]]:
    """Return the view of `box` plus its margin, clipped to `image`, and the view's (left, top)."""
    margin = _compute_margin(box)
    left, top = (max(math.floor(coordinate) - margin, 0) for coordinate in box[:2])
    right, bottom = (max(math.ceil(coordinate) + margin, 0) for coordinate in box[2:])
    return image[top:bottom, left:right], (left, top)


def _compute_color_grid(crop: Array) -> Array:
    """Return a (`PATCH_GRID_SIZE`, `PATCH_GRID_SIZE`, 3) grid: the border colors of `crop` around its mean color."""
    cells = np.full((PATCH_GRID_SIZE, PATCH_GRID_SIZE, 3), np.rint(cv2.mean(crop)[:3]), np.uint8)
    for edge in (np.s_[:1], np.s_[-1:]):
        cells[edge] = cv2.resize(crop[edge], (PATCH_GRID_SIZE, 1), interpolation=cv2.INTER_AREA)
        cells[:, edge] = cv2.resize(crop[:, edge], (1, PATCH_GRID_SIZE), interpolation=cv2.INTER_AREA)
    return cells


# Selection of the objects to blur. Options that filter the reported detections do not apply to it.

# At the default of 0.45, a person in a group suppressed the one behind, whose face stayed visible.
MIN_BLUR_IOU_THRESHOLD = 0.7
MAX_DOWNSCALE = 2  # source pixels per model input pixel, above which an image is also tiled
TILE_INPUT_SIZE, TILE_OVERLAP = 640, 0.2  # pixels; fraction of a tile


class BlurTargets:
    def __init__(
        self, options: Options, model_config: ModelConfigLike, names: Sequence[str], min_reported_score: float
    ) -> None:
        """`min_reported_score` is the lowest confidence that is reported."""
        classes = options.classes
        if isinstance(options.blur, tuple):
            classes = tuple(class_id for name in options.blur for class_id in resolve_class_ids(name, names, "--blur"))
        self.min_score = min(min_reported_score, model_config.conf_thres)
        conf_thres, iou_thres = (
            min(self.min_score, TRACKER_MIN_SCORE),
            max(options.iou_thres or 0, MIN_BLUR_IOU_THRESHOLD),
        )
        if model_config.embedded_conf_thres > conf_thres:
            raise UsageError(
                f"--blur needs boxes down to a confidence of {conf_thres:g}, but the export drops those below "
                f"{model_config.embedded_conf_thres:g}: use the .pt file, or export without nms=True"
            )
        self.detection_filter = build_detection_filter(
            Options(classes=classes, conf_thres=conf_thres, iou_thres=iou_thres), model_config, names
        )
        self._model_config = model_config
        self._tile_input_size = resolve_input_size(model_config, (TILE_INPUT_SIZE, TILE_INPUT_SIZE))

    def plan_extra_views(self, views: Sequence[View], pixel_aspect: float) -> list[View]:
        """Tiles in which to detect small objects, if `views` downscale the image by more than `MAX_DOWNSCALE`.

        `views` are the whole image and then any tiles of `--tile`. `pixel_aspect` is a pixel's width over its height.
        """
        height, width = views[0].letterbox.source_size
        finest = views[-1].letterbox
        if max(finest.source_size) <= MAX_DOWNSCALE * max(finest.resized_size):
            return []
        tile = MAX_DOWNSCALE * max(self._tile_input_size)
        tile_size = min(height, tile), min(width, tile)
        allow_upscale = max(tile_size) > max(self._tile_input_size)
        letterbox = plan_letterbox(self._model_config, tile_size, self._tile_input_size, allow_upscale, pixel_aspect)
        boxes = plan_tiles((height, width), tile, TILE_OVERLAP) or [views[0].box]
        return [View(box, letterbox) for box in boxes]

    def find_unblurred(self, reported: Detections, blurred: Detections) -> Detections:
        """Return the `reported` detections that still need blurring, because other NMS options changed their boxes."""
        blurred_boxes = set(map(tuple, blurred.xyxy.tolist()))
        is_unblurred = np.array([tuple(box) not in blurred_boxes for box in reported.xyxy.tolist()], bool)
        class_mask = self.detection_filter.class_mask
        return reported[is_unblurred if class_mask is None else is_unblurred & class_mask[reported.class_id]]
