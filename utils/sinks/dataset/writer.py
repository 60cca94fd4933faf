"""Writing a dataset's images, YOLO labels, class lists and COCO annotations."""

import hashlib
import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import simplejpeg
import yaml

from ...config.class_names import get_category_ids, get_supercategory
from ...config.options import Options
from ...core.errors import InputError, UsageError
from ...core.types import Array
from ...postprocess.detections import Detections
from ...postprocess.registry import TASK_HANDLERS
from ...sources.images.formats import APP0
from ...sources.images.metadata import get_frame_metadata
from ...sources.media_types import get_suffix
from ...storage.manifest import fingerprint_bytes, fingerprint_file
from ...storage.run_directory import RunDirectory, truncate_filename
from ..base import FrameOutput, ModelInfo, RunState, Sink, TableFormat, encode_image
from ..image_metadata import embed_metadata
from ..label_formats import build_coco_fields, format_label_lines
from ..originals import COPY_CHUNK_BYTES, assign_class_directories, read_original
from .paths import CLASS_LIST, COCO_COPIES, DATA_YAML

# A dataset's classes: data.yaml, classes.txt, and COCO's categories.

PAIRED_JOINTS = ("eye", "ear", "shoulder", "elbow", "wrist", "hip", "knee", "ankle")
COCO_KEYPOINT_NAMES = ["nose", *(f"{side}_{joint}" for joint in PAIRED_JOINTS for side in ("left", "right"))]
COCO_FLIP_INDICES = [0, *(n + 1 if n % 2 else n - 1 for n in range(1, len(COCO_KEYPOINT_NAMES)))]
DATA_YAML_HEADER = "# Paths are relative to this file's directory.\n"
LEGACY_DATA_YAML_HEADER = (  # up to 0.4.0
    "# Paths start from this file's folder. Set some images aside as `val` before you trust a score.\n"
)


def write_class_files(run_directory: RunDirectory, options: Options, model: ModelInfo) -> None:
    """Write classes.txt and data.yaml, unless the user has edited them."""
    lines = (" ".join(name.splitlines()) + "\n" for name in model.dataset_class_names)
    if not run_directory.is_modified(CLASS_LIST):
        run_directory.write_atomic(CLASS_LIST, [line.encode(errors="backslashreplace") for line in lines])
    if "coco" in options.save_dataset:  # so that a later run finds this format even after a kill
        with run_directory.wrap_write_errors(COCO_COPIES):
            run_directory.create_parent_directory(COCO_COPIES + "/")
    if "yolo" not in options.save_dataset or TASK_HANDLERS[model.config.task].is_classifier:
        return
    if run_directory.is_modified(DATA_YAML):
        legacy_text = LEGACY_DATA_YAML_HEADER + _format_data_yaml(model, is_split=False)
        if fingerprint_file(run_directory.get_absolute_path(DATA_YAML)) != fingerprint_bytes(legacy_text.encode()):
            return
        run_directory.track_file(DATA_YAML)  # unedited, from a release without a manifest
    text = DATA_YAML_HEADER + _format_data_yaml(model, is_split=options.val_fraction > 0)
    run_directory.write_atomic(DATA_YAML, [text.encode()])


def _format_data_yaml(model: ModelInfo, is_split: bool) -> str:
    data: dict[str, Any] = {subset: f"{subset}.txt" if is_split else "images" for subset in ("train", "val")}
    data["nc"] = len(model.dataset_class_names)
    if model.config.keypoint_shape:
        data["kpt_shape"] = list(model.config.keypoint_shape)
    if _has_coco_keypoints(model):
        data["flip_idx"] = COCO_FLIP_INDICES
    data["names"] = dict(enumerate(model.dataset_class_names))
    return yaml.safe_dump(data, allow_unicode=True, sort_keys=False)


def validate_class_ids(run_directory: RunDirectory, names: Sequence[str]) -> None:
    """Raise UsageError if an edited data.yaml gives one of the model's `names` another id."""
    try:
        edited = yaml.safe_load(Path(run_directory.get_absolute_path(DATA_YAML)).read_bytes())["names"]
        pairs = list(edited.items() if isinstance(edited, dict) else enumerate(edited))
    except (OSError, yaml.YAMLError, LookupError, TypeError):
        return
    model_ids = {name: str(class_id) for class_id, name in enumerate(names)}
    model_pairs = {(str(class_id), name) for class_id, name in enumerate(names)}
    for class_id, name in pairs:
        if str(name) in model_ids and (str(class_id), str(name)) not in model_pairs:
            raise UsageError(
                f"{run_directory.path / DATA_YAML}: expected id {model_ids[str(name)]} for class {name}, "
                "as in the model, "
                f"got {class_id}; restore the order, or use another --name"
            )


def compute_classes_digest(model: ModelInfo) -> str:
    """Return a SHA-256 that is equal for two models only if their labels can share a dataset."""
    model_config = model.config
    return hashlib.sha256(
        json.dumps([model.dataset_class_names, model_config.task, model_config.keypoint_shape]).encode()
    ).hexdigest()


def get_dataset_category_ids(names: Sequence[str]) -> list[int]:
    """Return COCO's category ids for COCO's classes. Other ids start at 1, since importers treat 0 as background."""
    ids = get_category_ids(names)
    return ids if ids[0] else [class_id + 1 for class_id in ids]


def build_coco_categories(model: ModelInfo) -> list[dict[str, Any]]:
    pose: dict[str, Any] = {}
    if shape := model.config.keypoint_shape:
        points = COCO_KEYPOINT_NAMES if _has_coco_keypoints(model) else [str(n) for n in range(1, shape[0] + 1)]
        pose = {"keypoints": points, "skeleton": []}
    return [
        {"id": category, "name": name, "supercategory": get_supercategory(name) or "", **pose}
        for category, name in zip(
            get_dataset_category_ids(model.dataset_class_names), model.dataset_class_names, strict=True
        )
    ]


def _has_coco_keypoints(model: ModelInfo) -> bool:
    """Return whether the keypoints are COCO's. Animal datasets also have 17, in another order."""
    shape = model.config.keypoint_shape
    return shape is not None and shape[0] == len(COCO_KEYPOINT_NAMES) and list(model.class_names) == ["person"]


# Stripping metadata from a JPEG or PNG without re-encoding. Datasets are shared, and EXIF can hold GPS positions.

JPEG_MARKER_PATTERN = re.compile(rb"\xff[^\0\xd0-\xd7\xff]")  # not an escaped byte, a restart within a scan, or padding
END_OF_IMAGE, ADOBE_MARKER, COMMENT_MARKER = 0xD9, 0xEE, 0xFE
# APP0 and the Adobe marker specify the color encoding.
JPEG_METADATA_MARKERS = {*range(APP0, APP0 + 16), COMMENT_MARKER} - {
    APP0,
    ADOBE_MARKER,
}
HUFFMAN_FRAME_MARKERS = (0xC0, 0xC1, 0xC2)  # baseline, extended and progressive; browsers read no other
PNG_GRAY8_HEADER, PNG_RGB8_HEADER = b"\x08\x00", b"\x08\x02"  # the depth and color type in the header
# Without an EXIF orientation, Pillow applies this one and OpenCV does not.
XMP_ORIENTATION_PATTERN = re.compile(rb"""tiff:Orientation(=["']|>)[2-8]""")


def strip_jpeg_metadata(data: bytes) -> memoryview | None:
    """Return `data` without metadata or trailing data, such as a motion photo's video.

    Return None unless it is 8-bit gray or color, without an XMP orientation.
    """
    view, parts, position, is_supported = memoryview(data), [memoryview(data)[:2]], 2, False
    while match := JPEG_MARKER_PATTERN.search(data, position):
        (start, body), marker = match.span(), match[0][1]
        parts.append(view[position:start])  # a scan's data
        if marker == END_OF_IMAGE:
            return memoryview(b"".join([*parts, match[0]])) if is_supported else None
        position = body + int.from_bytes(data[body : body + 2])
        if marker in HUFFMAN_FRAME_MARKERS:
            bits, channels = data[body + 2 : body + 3], data[body + 7 : body + 8]
            is_supported = bits == b"\x08" and channels in (b"\1", b"\3")
        if marker not in JPEG_METADATA_MARKERS:
            parts.append(view[start:position])
        elif XMP_ORIENTATION_PATTERN.search(data, body, position):
            return None
    return None


def strip_png_metadata(data: bytes) -> memoryview | None:
    """Return `data` without ancillary chunks, or None unless it is 8-bit gray or RGB, opaque and not animated."""
    if data[24:26] not in (PNG_GRAY8_HEADER, PNG_RGB8_HEADER):
        return None
    view, parts, position = memoryview(data), [memoryview(data)[:8]], 8
    while (name := data[position + 4 : position + 8]) and name not in (b"tRNS", b"acTL"):
        start, position = position, position + 12 + int.from_bytes(data[position : position + 4])
        if name in (b"IHDR", b"IDAT", b"IEND"):
            parts.append(view[start:position])
        if name == b"IEND":
            return memoryview(b"".join(parts))
    return None


# A dataset's images and YOLO labels.

LOSSLESS_SUFFIXES = (".bmp", ".dib", ".pbm", ".pfm", ".pgm", ".png", ".pnm", ".ppm", ".tif", ".tiff")
DATASET_JPEG_QUALITY = 92  # heuristic: typical of cameras, so that re-encoding loses little
JPEG_MAX_SIDE = 65_500  # in pixels
# Characters that Windows rejects in a filename, and undecodable bytes, which importers cannot handle.
UNPORTABLE_NAME_PATTERN = re.compile(r'[\x00-\x1f\x7f-\x9f\ud800-\udfff\\:*?"<>|]')


@dataclass
class DatasetImageSink(Sink):
    output_type = "dataset/images"
    _class_directories: dict[str, str] = field(default_factory=dict)  # a classifier's, by class name
    _model_class_ids: Array = field(init=False)  # (dataset classes,), ascending
    _class_names: Sequence[str] = ()  # by the dataset's class id

    @classmethod
    def initialize_directory(cls, run_directory: RunDirectory, options: Options, model: ModelInfo) -> None:
        write_class_files(run_directory, options, model)

    def start(self, model: ModelInfo) -> None:
        self._class_directories = assign_class_directories(model.class_names)
        self._model_class_ids, self._class_names = np.array(model.dataset_class_ids), model.dataset_class_names

    def prepare(self, output: FrameOutput) -> None:
        detections, directory = output.result.detections, self.output_type
        if output.result.reused:  # it duplicates the previous frame, and inference was skipped
            return
        if TASK_HANDLERS[detections.task].is_classifier:
            if not len(detections):
                return
            directory += "/" + self._class_directories[detections.name[0]]
        suffix, data = _read_stripped_original(output) or _encode_dataset_image(output)
        data = embed_metadata(
            data, suffix, output.get_original_image().shape[:2], get_frame_metadata(output.result.source_frame)
        )
        self.save_file(output, f"{directory}/{flatten_name(output.stem, self.options.recursive)}{suffix}", data)
        class_ids = np.searchsorted(self._model_class_ids, detections.class_id)
        output.dataset_detections = remove_empty_detections(
            replace(detections, class_id=class_ids, class_names=self._class_names)
        )


class DatasetLabelSink(Sink):
    output_type = "dataset/labels"
    uses_pixels = False

    def prepare(self, output: FrameOutput) -> None:
        assert output.result.image_size is not None
        if output.dataset_detections is not None:
            lines = format_label_lines(output.dataset_detections, output.result.image_size, for_training=True)
            relative_path = f"{self.output_type}/{flatten_name(output.stem, self.options.recursive)}.txt"
            self.save_file(output, relative_path, "".join(line + "\n" for line in lines).encode())


def remove_empty_detections(detections: Detections) -> Detections:
    """Return `detections` without zero-area boxes and masks, for which trainers drop the image or fail."""
    has_area: Array = np.all(detections.xyxy[:, 2:] > detections.xyxy[:, :2], axis=1)
    if detections.masks is not None:
        has_area &= np.array([mask.area > 0 for mask in detections.masks], bool)
    return detections if has_area.all() else detections[has_area]


def flatten_name(stem: str, recursive: bool) -> str:
    """Flatten `trip/day1/a` to `trip__day1__a`, since few importers read subdirectories. The result is unique."""
    portable, replaced = UNPORTABLE_NAME_PATTERN.subn("_", stem)
    name = portable.replace("/", "__")
    is_ambiguous = replaced or (recursive and re.search("__|_/|/_", stem))
    if is_ambiguous or name.startswith("."):  # importers skip hidden files
        name = f"{name.lstrip('.')}~{hashlib.sha256(os.fsencode(stem)).hexdigest()[:8]}"
    return truncate_filename(name + ".txt").removesuffix(".txt")  # so that an image and its label share a stem


def _read_stripped_original(output: FrameOutput) -> tuple[str, memoryview] | None:
    """Return a suffix and the input's bytes without metadata, or None unless every decoder yields the model's input."""
    frame = output.result.source_frame
    if not output.is_image or output.result.error or get_frame_metadata(frame).orientation != 1:
        return None
    try:
        chunks = read_original(frame.input)
        start = next(chunks, b"")
        if start.startswith(b"\xff\xd8"):
            suffix, data = ".jpg", strip_jpeg_metadata(b"".join([start, *chunks]))
        elif start.startswith(b"\x89PNG"):
            suffix, data = ".png", strip_png_metadata(b"".join([start, *chunks]))
        else:
            return None
    except InputError:
        return None
    return (suffix, data) if data and frame.input.get_file_signature() == frame.file_signature else None


def _encode_dataset_image(output: FrameOutput) -> tuple[str, memoryview]:
    image = output.get_original_image()
    if get_suffix(output.result.source_frame.input.filename) in LOSSLESS_SUFFIXES or max(image.shape) > JPEG_MAX_SIDE:
        return ".png", encode_image(image, ".png")
    # About 14% faster than OpenCV, which matters when every image has an EXIF rotation, as those of phones do.
    return ".jpg", memoryview(simplejpeg.encode_jpeg(np.ascontiguousarray(image), DATASET_JPEG_QUALITY, "BGR", "420"))


# A dataset's annotations.json. Ids are given when it is written, since runs and workers add images in any order.


def format_row(output: FrameOutput) -> str:
    """Return an image object and then its annotations, one JSON object on each line, without ids."""
    size, detections = output.result.image_size, output.dataset_detections
    if size is None or detections is None:
        return ""
    name = output.files[DatasetImageSink.output_type][0].rpartition("/")[2]
    ids = get_dataset_category_ids(detections.class_names)
    annotations = (
        {"category_id": ids[class_id], "segmentation": [], **fields, "iscrowd": 0}
        for class_id, fields in zip(
            detections.class_id.tolist(), build_coco_fields(detections, size, for_training=True), strict=True
        )
    )
    return "\n".join(map(json.dumps, [{"file_name": name, "width": size[1], "height": size[0]}, *annotations]))


def write_document(run_directory: RunDirectory, path: str, rows: Iterable[str], run: RunState) -> None:
    """Write the COCO file at `path` from the rows of `format_row`, and its copy in annotations/."""
    run_directory.write_atomic(path, (text.encode() for text in _iter_coco_document(rows, run.model)))
    write_copy(run_directory, path, run.model)


def get_copy_paths(path: str, model: ModelInfo) -> tuple[str, str]:
    """Return the path of the copy of the COCO file at `path`, and the stale path that the other task would use.

    Datumaro and CVAT require COCO's directory layout and filenames.
    """
    subset = path.removeprefix("dataset/annotations").removesuffix(".json") or "_default"  # or a rotation timestamp
    boxes, poses = (f"dataset/annotations/{task}{subset}.json" for task in ("instances", "person_keypoints"))
    return (poses, boxes) if model.config.keypoint_shape else (boxes, poses)


def write_copy(run_directory: RunDirectory, path: str, model: ModelInfo) -> None:
    copy, stale = get_copy_paths(path, model)
    with run_directory.wrap_write_errors(path), open(run_directory.get_absolute_path(path), "rb") as file:
        run_directory.write_atomic(copy, iter(partial(file.read, COPY_CHUNK_BYTES), b""))
    run_directory.remove_file(stale)


def _iter_coco_document(rows: Iterable[str], model: ModelInfo) -> Iterator[str]:
    """Yield the JSON text. Annotations precede images, so that only the image objects are buffered."""
    info = {"description": "Labelled by a model, with lookonce"}
    yield f'{{"info": {json.dumps(info)}, "licenses": [],\n'
    yield f'"categories": {json.dumps(build_coco_categories(model))},\n'
    yield '"annotations": ['
    images, ids = [], itertools.count(1)
    for image_id, text in enumerate(rows, 1):
        image, *annotations = text.split("\n")
        images.append(f'\n{{"id": {image_id}, {image[1:]}')
        for annotation, number in zip(annotations, ids, strict=False):
            separator = "," if number > 1 else ""
            yield f'{separator}\n{{"id": {number}, "image_id": {image_id}, {annotation[1:]}'
    yield f'\n],\n"images": [{",".join(images)}\n]}}\n'


TABLE_FORMAT = TableFormat(format_row, write_file=write_document)
