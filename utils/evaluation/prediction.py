"""Running one model over a dataset once, and choosing detections under each variant of the NMS options."""

import time
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import cv2
import numpy as np
from pycocotools import mask as coco_masks
from scipy.optimize import linear_sum_assignment
from tqdm import tqdm

from ..core import log
from ..core.errors import InputError, NonFiniteError
from ..core.types import Array, Size
from ..engine.engine import Engine
from ..engine.result import Result
from ..general import xywh2xyxy, xyxy2xywh
from ..ops.detection_filter import DetectionFilter
from ..ops.iou import MIN_POSITIVE_FLOAT, compute_area, compute_enclosing_box, compute_intersection, compute_overlap
from ..postprocess.detections import Detections
from ..postprocess.task_handler import ShapeType
from ..preprocess.model_interface import PredictionLike
from ..sources.frame import InputItem
from ..sources.reader import FrameReader
from .dataset import Dataset
from .ground_truth import GroundTruth, SegmentationLabel, has_same_aspect_ratio, to_object_array

# DETR's Hungarian matching and set loss. Boxes are center and size, as fractions of the image.

CLASS_WEIGHT, L1_WEIGHT, GIOU_WEIGHT, NO_OBJECT_WEIGHT = 1, 5, 2, 0.1  # those of the DETR paper


class QuerySet(NamedTuple):
    probabilities: Array  # (n, classes + 1); the last is for no object
    boxes: Array  # (n, 4)


class SetLoss(NamedTuple):
    cross_entropy: float
    l1: float
    giou: float

    @property
    def total(self) -> float:
        return CLASS_WEIGHT * self.cross_entropy + L1_WEIGHT * self.l1 + GIOU_WEIGHT * self.giou


def compute_generalized_iou(a: Array, b: Array) -> Array:
    """Of (..., 4) boxes, which broadcast."""
    a, b = (np.moveaxis(xywh2xyxy(boxes.astype(np.float64)), -1, 0) for boxes in (a, b))
    enclosing_area = np.maximum(compute_area(compute_enclosing_box(a, b)), MIN_POSITIVE_FLOAT)
    return (
        compute_overlap(a, b)
        - (enclosing_area - (compute_area(a) + compute_area(b) - compute_intersection(a, b))) / enclosing_area
    )


def match_queries(queries: QuerySet, classes: Array, boxes: Array) -> tuple[Array, Array]:
    """Match queries to (m,) `classes` and (m, 4) `boxes` at minimum cost. Returns query and label indices."""
    predicted, label_boxes = queries.boxes[:, None], boxes[None]
    cost = L1_WEIGHT * np.abs(predicted - label_boxes).sum(2) - GIOU_WEIGHT * compute_generalized_iou(
        predicted, label_boxes
    )
    return linear_sum_assignment(cost - CLASS_WEIGHT * queries.probabilities[:, classes])


def compute_set_loss(queries: QuerySet, classes: Array, boxes: Array) -> SetLoss:
    """For one image. Queries that match no label should say "no object"."""
    query_indices, labels = match_queries(queries, classes, boxes)
    targets = np.full(len(queries.boxes), -1)
    targets[query_indices] = classes[labels]
    cross_entropy = -np.log(np.maximum(queries.probabilities[np.arange(len(targets)), targets], 1e-30))
    count = max(len(classes), 1)
    return SetLoss(
        float(np.average(cross_entropy, weights=np.where(targets < 0, NO_OBJECT_WEIGHT, 1))),
        float(np.abs(queries.boxes[query_indices] - boxes[labels]).sum() / count),
        float((1 - compute_generalized_iou(queries.boxes[query_indices], boxes[labels])).sum() / count),
    )


QUERY_COUNT = 100  # DETR's query count, so that losses are comparable across models
MAX_RESIZED_MASK_PIXELS = 1 << 28  # a mask that is resized takes a byte for each pixel
MIN_PROBABILITY = 1e-3  # for a class that a model did not report; the same as val.py's default threshold
ResultCallback = Callable[[Result, GroundTruth], None]


class EvaluationSample(NamedTuple):
    """One image under one detection filter, with classes numbered as in the dataset. Masks on both sides are COCO's
    RLE."""

    source: str
    ground_truth: GroundTruth
    detections: Detections
    loss: SetLoss
    nms_seconds: float


@dataclass
class DatasetPredictions:
    names: list[str]  # the dataset's classes
    shape_type: ShapeType | None
    samples: list[list[EvaluationSample]]  # per detection filter
    has_failures: bool = False  # at least one image could not be evaluated
    images_per_second: float = 0.0


def predict_dataset(
    engine: Engine,
    detection_filters: Sequence[DetectionFilter],
    max_dets: Sequence[int],
    dataset: Dataset,
    class_mapping: tuple[list[str], Array],
    result_callbacks: Sequence[ResultCallback] = (),
) -> DatasetPredictions:
    """Run the model once per image, and build a sample for each of `detection_filters` and `max_dets`.

    `class_mapping` is the result of `Dataset.map_model_classes`. `result_callbacks` are called on worker threads with
    each evaluated result and its ground truth.
    """
    (names, mapping), shape_type = class_mapping, dataset.get_shape_type(engine.model.config)

    def build_sample(
        result: Result, ground_truth: GroundTruth, detection_filter: DetectionFilter, max_det: int
    ) -> EvaluationSample:
        detections = engine.filter_detections(result, detection_filter, max_det, round_boxes=False)
        detections = replace(detections, class_id=mapping[detections.class_id], class_names=names)[
            mapping[detections.class_id] >= 0
        ]
        letterbox, prediction = result.views[0].letterbox, result.predictions[0]
        if detections.masks is not None:
            detections = replace(
                detections, masks=to_object_array([mask.rle(letterbox.source_size) for mask in detections.masks])
            )
        if detection_filter.class_mask is not None:
            ground_truth = ground_truth[np.isin(ground_truth.class_ids, mapping[detection_filter.class_mask])]
        scale = np.array(letterbox.source_size[::-1] * 2)
        is_unfiltered = (
            len(result.views) == 1 and detection_filter.iou_thres >= 1 and detection_filter.class_mask is None
        )
        if is_unfiltered and prediction.no_object is not None and len(ground_truth.class_ids) <= QUERY_COUNT:
            queries = _queries_from_prediction(prediction, letterbox.padded_size, mapping, len(names))
        else:
            queries = _queries_from_detections(detections, scale, len(names), len(ground_truth.class_ids))
        loss = compute_set_loss(
            queries,
            ground_truth.class_ids[~ground_truth.is_crowd],
            xyxy2xywh(ground_truth.boxes[~ground_truth.is_crowd]) / scale,
        )
        return EvaluationSample(result.source, ground_truth, detections, loss, result.timing.nms)

    def build_samples(result: Result, size: Size) -> list[EvaluationSample]:
        ground_truth = dataset.ground_truths[result.source_frame.input].to_pixels(size)
        if shape_type == "oriented boxes":
            ground_truth = ground_truth.to_oriented()
        elif shape_type == "masks":
            ground_truth = replace(
                ground_truth,
                segmentations=to_object_array(
                    list(map(partial(_to_rle, size), ground_truth.segmentations, ground_truth.boxes))
                ),
            )
        else:  # skip computing masks that are not evaluated
            result.predictions[:] = map(drop_mask_columns, result.predictions)
        samples = list(map(partial(build_sample, result, ground_truth), detection_filters, max_dets))
        for callback in result_callbacks:
            callback(result, ground_truth)
        return samples

    predictions, start_time, count = (
        DatasetPredictions(names, shape_type, [[] for _ in detection_filters]),
        time.perf_counter(),
        0,
    )
    for samples in map_images(engine, list(dataset.ground_truths), build_samples):
        count += 1
        for collected, new_sample in zip(predictions.samples, samples, strict=True):
            collected.append(new_sample)
    predictions.has_failures = count < len(dataset.ground_truths)
    predictions.images_per_second = len(dataset.ground_truths) / (time.perf_counter() - start_time)
    return predictions


def map_images[Prepared](
    engine: Engine, images: list[InputItem], prepare: Callable[[Result, Size], Prepared]
) -> Iterator[Prepared]:
    """Yield `prepare(result, image_size)`, computed on worker threads, in order. Failed images are logged and
    skipped."""

    def try_prepare(result: Result) -> list[Prepared]:
        try:
            return [prepare(result, result.image_size)] if result.image_size else []
        except (InputError, NonFiniteError) as error:
            result.error = str(error)
            return []

    with FrameReader(engine.options, engine.cpu_limiter) as reader:
        reader.add_inputs(images, is_last=True)
        results = engine.run(reader, engine.cpu_limiter.core_count, try_prepare)
        for result, prepared in tqdm(
            results, total=len(images), unit="img", leave=False, disable=not log.should_show_progress()
        ):
            if result.error:
                (log.warning if prepared else log.error)(f"{result.source}: {result.error}")
            yield from prepared


def drop_mask_columns(prediction: PredictionLike) -> PredictionLike:
    stripped = copy(prediction)
    stripped.coefficients = stripped.prototypes = None
    return stripped


def _to_rle(size: Size, outline: SegmentationLabel, box: Array) -> dict[str, Any]:
    """Encode `outline` as RLE. An object without one gets its box, marked so that evaluation ignores it."""
    if outline is None:
        return _to_rle(size, [box[[0, 1, 2, 1, 2, 3, 0, 3]]], box) | {"is_box": True}
    if isinstance(outline, list):
        max_coordinate = 2 * max(size)  # pycocotools walks every pixel of an edge, however far outside
        return coco_masks.merge(
            coco_masks.frPyObjects(
                [polygon.clip(-max_coordinate, max_coordinate).ravel().tolist() for polygon in outline], *size
            )
        )
    counts, (height, width) = outline["counts"], outline["size"]
    is_scalable = has_same_aspect_ratio((height, width), size) and min(height, width) > 0
    if not is_scalable or ((height, width) != size and height * width > MAX_RESIZED_MASK_PIXELS):
        raise InputError(f"a labeled mask of {width}x{height} does not fit its {size[1]}x{size[0]} pixels")
    if not isinstance(counts, str) and np.sum(counts) != height * width:
        raise InputError(f"a labeled mask's counts add up to {np.sum(counts)}, not {width}x{height} pixels")
    rle = outline if isinstance(counts, str) else coco_masks.frPyObjects(outline, height, width)
    return rle if (height, width) == size else _resize_rle(rle, size)


def _resize_rle(rle: dict[str, Any], size: Size) -> dict[str, Any]:
    try:
        pixels = coco_masks.decode(rle)
    except ValueError as error:
        raise InputError(f"a labeled mask cannot be decoded ({error})") from error
    resized = cv2.resize(pixels, size[::-1], interpolation=cv2.INTER_NEAREST_EXACT)
    return coco_masks.encode(np.asfortranarray(resized))


def _queries_from_prediction(
    prediction: PredictionLike, input_size: Size, mapping: Array, class_count: int
) -> QuerySet:
    probabilities = np.zeros((len(prediction.boxes), class_count + 1))
    probabilities[:, mapping[mapping >= 0]] = prediction.scores[:, mapping >= 0]
    probabilities[:, -1] = prediction.no_object + prediction.scores[:, mapping < 0].sum(1)
    return QuerySet(probabilities, prediction.boxes / (input_size[::-1] * 2))


def _queries_from_detections(detections: Detections, scale: Array, class_count: int, label_count: int) -> QuerySet:
    """The best detections, and then empty queries, so that every label has one to match."""
    count = max(QUERY_COUNT, label_count)
    detections = detections[:count]
    probabilities, boxes = np.zeros((count, class_count + 1)), np.full((count, 4), 0.5)
    probabilities[np.arange(len(detections)), detections.class_id] = detections.confidence
    probabilities[:, -1] = 1 - probabilities.sum(1)
    boxes[: len(detections)] = xyxy2xywh(detections.xyxy) / scale
    return QuerySet(probabilities.clip(min=MIN_PROBABILITY), boxes)
