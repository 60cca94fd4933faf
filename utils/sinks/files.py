"""Label files, crops, annotated images, panoptic maps and feature maps."""

import io
import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import cv2
import numpy as np

from ..config.options import Options
from ..core.errors import InputError
from ..core.types import Array
from ..general import clip_boxes, xywh2xyxy, xyxy2xywh
from ..ops.rotated import corners_to_xywhr
from ..postprocess.detections import Detections
from ..postprocess.masks import Mask
from ..sources.frame import ImageMetadata, InputItem
from ..sources.images.metadata import get_frame_metadata
from ..storage.output_paths import ENCODER_BY_SUFFIX, split_suffix
from ..storage.run_directory import RunDirectory, truncate_filename
from ..visualization.labels import WHITE
from .base import FrameOutput, ModelInfo, Sink, encode_image
from .image_metadata import embed_metadata
from .label_formats import format_label_batch

CROP_GAIN, CROP_PADDING = 1.02, 10  # as in YOLOv5: the scale factor and then the pixels added to a box's sides


def iter_crops(image: Array, detections: Detections) -> Iterator[Array]:
    """Yield a padded crop for each detection. Pixels outside a mask are black; oriented boxes are derotated."""
    if detections.corners is not None:
        yield from (_crop_rotated_box(image, *box) for box in corners_to_xywhr(detections.corners).tolist())
        return
    boxes = xyxy2xywh(detections.xyxy)
    boxes[:, 2:] = boxes[:, 2:] * CROP_GAIN + CROP_PADDING
    corners = xywh2xyxy(boxes).astype(int)
    clip_boxes(corners, image.shape)
    for row, (x1, y1, x2, y2) in enumerate(corners.tolist()):
        crop = image[y1:y2, x1:x2]
        yield crop if detections.masks is None else _apply_crop_mask(crop, x1, y1, detections.masks[row])


def _apply_crop_mask(crop: Array, x: int, y: int, mask: Mask) -> Array:
    """Zero the pixels outside `mask`. `crop` has its top left corner at (`x`, `y`), and contains the mask's box."""
    left, top, right, bottom = mask.box
    crop_mask = np.zeros(crop.shape[:2], np.uint8)
    crop_mask[top - y : bottom - y, left - x : right - x] = mask.pixels()
    return cv2.bitwise_and(crop, crop, mask=crop_mask)


def _crop_rotated_box(image: Array, x: float, y: float, width: float, height: float, angle: float) -> Array:
    """Crop with the smallest rotation that aligns the box, which keeps text readable. The border is black."""
    quarter_turns = round(angle / (math.pi / 2))
    sides = (height, width) if quarter_turns % 2 else (width, height)
    columns, rows = (round(min(side, math.hypot(*image.shape[:2])) * CROP_GAIN + CROP_PADDING) for side in sides)
    # Pass only the neighborhood, since OpenCV 4 cannot warp an image with a side over 32,767.
    radius = math.hypot(columns, rows) / 2 + 1
    left, top = max(int(x - radius), 0), max(int(y - radius), 0)
    neighborhood = image[top : max(int(y + radius), 0), left : max(int(x + radius), 0)]
    if not neighborhood.size:
        return np.zeros((rows, columns, 3), np.uint8)
    center = x - left - 0.5, y - top - 0.5  # in OpenCV, pixel centers have integer coordinates
    rotation = cv2.getRotationMatrix2D(center, math.degrees(angle) - 90 * quarter_turns, 1)
    rotation[:, 2] += np.array([columns - 1, rows - 1]) / 2 - center
    return cv2.warpAffine(neighborhood, rotation, (columns, rows))


# Label files, crops, annotated images and panoptic maps.

CROP_JPEG_PARAMS = (
    cv2.IMWRITE_JPEG_QUALITY,
    95,
    cv2.IMWRITE_JPEG_SAMPLING_FACTOR,
    cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444,
)
MAX_BATCHED_CROP_BYTES = 64_000  # a larger crop is written at once, which bounds the memory of a batch
# Characters and names that Windows or POSIX rejects or hides in a directory name.
UNSAFE_DIRECTORY_NAME_PATTERN = re.compile(
    r'[\x00-\x1f\x7f-\x9f\ud800-\udfff/\\:*?"<>|]|^\.|[. ]$|(?i:^(?=(con|prn|aux|nul|com\d|lpt\d)$))'
)


class LabelSink(Sink):
    output_type = "labels"
    uses_pixels = False
    is_descending = False

    @classmethod
    def initialize_directory(cls, run_directory: RunDirectory, options: Options, model: ModelInfo) -> None:
        with run_directory.wrap_write_errors("labels"):  # as in YOLOv5, labels/ exists even if it stays empty
            run_directory.create_parent_directory("labels/")

    def prepare_batch(self, outputs: Sequence[FrameOutput]) -> None:
        results, options, files = [output.result for output in outputs], self.options, []
        lines_by_image = format_label_batch(
            [result.detections for result in results],
            [result.image_size or (0, 0) for result in results],
            options.save_conf,
            bool(options.save_format),
        )
        for output, lines in zip(outputs, lines_by_image, strict=True):
            relative_path = f"labels/{output.stem}.txt"
            if lines or options.save_empty:
                text = os.linesep.join([*(lines if self.is_descending else reversed(lines)), ""])
                files.append((output, relative_path, text.encode(errors="backslashreplace")))
            elif self.run_directory.is_preexisting and not (self.is_deferred(output) or output.result.error):
                # It may be YOLOv5's, which no journal lists.
                self.run_directory.remove_file(truncate_filename(relative_path))
        self.save_files(files)


class DescendingLabelSink(LabelSink):
    is_descending = True


@dataclass
class CropSink(Sink):
    """As in YOLOv5, crops are numbered in ascending order of confidence, continuously across a video's frames."""

    output_type = "crops"
    # By class directory.
    _crop_counters: dict[InputItem, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    _pending_crops: dict[FrameOutput, list[memoryview]] = field(default_factory=dict)  # between `prepare` and `commit`

    def prepare(self, output: FrameOutput) -> None:
        crops = (
            encode_image(x, ".jpg", CROP_JPEG_PARAMS)
            for x in iter_crops(output.get_original_image(), output.result.detections[::-1])
        )
        if output.is_image:
            self._write_crops(output, crops, Counter())
        else:
            self._pending_crops[output] = list(crops)

    def commit(self, output: FrameOutput) -> None:
        if not output.is_image:
            self._write_crops(
                output, self._pending_crops.pop(output), self._crop_counters[output.result.source_frame.input]
            )

    def finish_input(self, output: FrameOutput) -> None:
        self._crop_counters.pop(output.result.source_frame.input, None)

    def _write_crops(self, output: FrameOutput, crops: Iterable[memoryview], counters: Counter[str]) -> None:
        files = []
        for name, data in zip(output.result.detections.name[::-1], crops, strict=True):
            directory = truncate_filename(UNSAFE_DIRECTORY_NAME_PATTERN.sub("_", name) or "_")
            number = counters[directory.casefold()] + 1
            while number in output.output_paths.skipped_crops:
                number += 1
            counters[directory.casefold()] = number
            suffix = f"-{number}.jpg" if number > 1 else ".jpg"
            files.append((output, f"crops/{directory}/{output.output_paths.crop_stem}{suffix}", data))
            if data.nbytes >= MAX_BATCHED_CROP_BYTES:
                self.save_files(files)
                files.clear()
        self.save_files(files)


class AnnotatedImageSink(Sink):
    output_type = "images"
    needs_annotation = True

    def prepare_batch(self, outputs: Sequence[FrameOutput]) -> None:
        """Run one stage at a time: an encoder evicts the interpreter's code and data from the CPU cache."""
        options = self.options
        outputs = [x for x in outputs if x.is_image and (len(x.result.detections) or not options.save_hits_only)]
        suffixes = [ENCODER_BY_SUFFIX[split_suffix(x.output_paths.media_path)[1].lower()] for x in outputs]
        metadata = [ImageMetadata() if options.blur else get_frame_metadata(x.result.source_frame) for x in outputs]
        images = FrameOutput.annotate_batch(outputs)
        files = []
        for output, image, suffix, image_metadata in zip(outputs, images, suffixes, metadata, strict=True):
            try:
                files.append((output, output.output_paths.media_path, _encode_annotated(image, suffix, image_metadata)))
            except InputError as error:
                output.result.error = str(error)
        self.save_files(files)


def _encode_annotated(image: Array, suffix: str, metadata: ImageMetadata) -> memoryview:
    if metadata.geotiff_tags and suffix in (".tif", ".tiff"):
        from ..sources.images.geotiff import encode_geotiff

        data = encode_geotiff(image, metadata.geotiff_tags)
    else:
        data = encode_image(image, suffix)
    return embed_metadata(data, suffix, image.shape[:2], metadata)


class PanopticSink(Sink):
    output_type = "segments"
    uses_pixels = False

    def prepare(self, output: FrameOutput) -> None:
        assert output.result.segmentation is not None
        ids = output.result.segmentation.ids
        bgr = np.stack([ids >> 16, ids >> 8, ids], axis=2).astype(np.uint8)  # id = R + 256 G + 65,536 B
        self.save_file(output, f"panoptic/{output.stem}.png", encode_image(bgr, ".png"))


# `--visualize`: YOLO's feature maps, and DETR's attention map for each detection.

MAX_PLOTTED_CHANNELS, FEATURE_GRID_COLUMNS, FEATURE_CELL_WIDTH, FEATURE_GRID_GAP = 32, 8, 240, 4


class FeatureMapSink(Sink):
    output_type = "features"

    def prepare(self, output: FrameOutput) -> None:
        features = {} if output.result.reused else output.result.predictions[0].features
        for title, maps in features.items():
            if min(maps.shape[1:]) > 1:
                raw = io.BytesIO()
                np.save(raw, maps)
                self.save_file(output, f"{output.stem}/{title}_features.npy", raw.getbuffer())
                self.save_file(
                    output,
                    f"{output.stem}/{title}_features.png",
                    encode_image(_make_feature_grid(maps[:MAX_PLOTTED_CHANNELS]), ".png"),
                )

        image, detections = output.get_original_image(), output.result.detections
        if detections.attention is not None:
            boxes = detections.xyxy.astype(int).tolist()
            for rank, (weights, box) in enumerate(zip(detections.attention, boxes, strict=True)):
                heatmap = _apply_colormap(cv2.resize(weights, image.shape[1::-1]), cv2.COLORMAP_INFERNO)
                blended = cv2.rectangle(cv2.addWeighted(image, 0.35, heatmap, 0.65, 0), box[:2], box[2:], WHITE, 2)
                self.save_file(output, f"{output.stem}/attention{rank}.jpg", encode_image(blended, ".jpg"))


def _apply_colormap(values: Array, colormap: int) -> Array:
    scaled = (values - values.min()) / (np.ptp(values) or 1) * 255
    return cv2.applyColorMap(scaled.astype(np.uint8), colormap)


def _make_feature_grid(maps: Array) -> Array:
    height = max(round(FEATURE_CELL_WIDTH * maps.shape[1] / maps.shape[2]), 1)
    rows = math.ceil(len(maps) / FEATURE_GRID_COLUMNS)
    grid = np.full(
        (rows * (height + FEATURE_GRID_GAP), FEATURE_GRID_COLUMNS * (FEATURE_CELL_WIDTH + FEATURE_GRID_GAP), 3),
        255,
        np.uint8,
    )
    for index, channel in enumerate(maps):
        top, left = (
            index // FEATURE_GRID_COLUMNS * (height + FEATURE_GRID_GAP),
            index % FEATURE_GRID_COLUMNS * (FEATURE_CELL_WIDTH + FEATURE_GRID_GAP),
        )
        cell = cv2.resize(
            _apply_colormap(channel, cv2.COLORMAP_VIRIDIS),
            (FEATURE_CELL_WIDTH, height),
            interpolation=cv2.INTER_NEAREST,
        )
        grid[top : top + height, left : left + FEATURE_CELL_WIDTH] = cell
    return grid
