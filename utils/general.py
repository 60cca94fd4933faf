"""`non_max_suppression` and YOLOv5's box helpers. All take tensors or arrays; none imports torch."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from .core.types import Array
from .ops.detection_filter import DetectionFilter, find_above_or_nan
from .ops.iou import OverlapMetric
from .ops.nms import NmsMethod


def non_max_suppression(
    prediction: Any,
    conf_thres: float = 0.25,
    iou_thres: float = 0.45,
    classes: Any = None,
    agnostic: bool = False,
    multi_label: bool = False,
    labels: Sequence[Any] = (),
    max_det: int = 300,
    nm: int = 0,
    *,
    groups: Iterable[Iterable[int]] = (),
    per_class_conf: Mapping[int, float] | None = None,
    per_class_iou: Mapping[int, float] | None = None,
    method: NmsMethod = "hard",
    overlap: OverlapMetric = "iou",
) -> list[Any]:
    """Filter each image's predictions: best class, confidence threshold, class filter, NMS, then `max_det`.

    Args:
        prediction: (images, rows, 5 + classes + nm): center x, center y, width, height, objectness, class scores and
            mask coefficients. For a tuple or list, its first item is used. It is not modified.
        conf_thres: A box is kept if objectness x class score is strictly above this.
        iou_thres: A box is suppressed if a kept, higher-scoring box overlaps it by strictly more. On tied scores the
            lower row is kept.
        classes: The class ids to keep; None keeps all.
        agnostic: Boxes of any class suppress each other. Otherwise only those of one class or group do.
        multi_label: A row gives a box for every class above the threshold, not only for its best class.
        labels: For each image, (n, 5) known boxes of class, center x, center y, width and height, with score 1.
        max_det: The maximum number of detections per image.
        nm: The number of mask coefficients.
        groups: Sets of class ids that suppress each other.
        per_class_conf, per_class_iou: Threshold overrides by class id. The suppressor's class sets the IoU threshold.
        method: `soft` decays scores instead of dropping boxes, `diou` subtracts the distance between centers from the
            overlap, and `merge` averages each kept box with the boxes that it overlaps.
        overlap: `ios` divides the intersection by the smaller box's area instead of the union.

    Returns:
        For each image, (n, 6 + nm) of x1, y1, x2, y2, confidence, class and coefficients, by descending confidence.
        They are tensors on the input's device, or arrays, in float32 (float64 if the input is).

    Raises:
        ValueError: An argument has the wrong shape or is out of range.
        NonFiniteError: A candidate row contains NaN or infinity.
    """
    if isinstance(prediction, list | tuple):
        prediction = prediction[0]
    if prediction.ndim != 3 or prediction.shape[2] < 6 + nm:
        raise ValueError(
            f"prediction must have shape (images, rows, 5 + classes + nm), got {tuple(prediction.shape)} with nm={nm}"
        )
    if max_det < 0:
        raise ValueError(f"max_det must be at least 0, got {max_det}")
    end_of_scores = prediction.shape[2] - nm
    min_score = float(min([conf_thres, *(per_class_conf or {}).values()]))
    images: Iterable[Array]
    if isinstance(prediction, np.ndarray) or (prediction.is_cpu and prediction.element_size() >= 4):
        images = _iter_candidate_rows(prediction, min_score)
    else:
        images, (classes, *labels) = _download_candidate_rows(prediction, min_score, [classes, *labels])
    class_ids = None if classes is None else _to_numpy(classes).ravel()
    detection_filter = DetectionFilter(
        end_of_scores - 5, conf_thres, iou_thres, class_ids, agnostic, multi_label,
        groups, per_class_conf, per_class_iou, method, overlap,
    )  # fmt: skip
    results = []
    for image_index, rows in enumerate(images):
        if len(labels) and len(labels[image_index]):
            rows = np.concatenate([rows, _labels_to_rows(_to_numpy(labels[image_index]), rows)])
        kept = detection_filter.apply(rows[:, :4], rows[:, 4], rows[:, 5:end_of_scores], max_det)
        columns = [kept.xyxy, kept.confidence[:, None], kept.class_id[:, None]]
        if nm:
            columns.append(rows[kept.row_index, end_of_scores:] * rows[kept.row_index, 4:5])
        results.append(np.concatenate(columns, axis=1, dtype=rows.dtype))
    return results if isinstance(prediction, np.ndarray) else _to_tensors(results, prediction)


def _to_numpy(values: Any) -> Array:
    if hasattr(values, "detach"):
        return (values.float() if values.element_size() < 4 else values).numpy(force=True)
    return np.asarray(list(values) if isinstance(values, set | frozenset) else values)


def _download_candidate_rows(
    prediction: Any, min_score: float, extra_values: list[Any]
) -> tuple[list[Array], list[Any]]:
    """Like `_iter_candidate_rows`, but filtered on the device. The same transfer downloads device `extra_values`."""
    import torch  # already loaded, since the caller passed a tensor

    dtype = torch.float64 if prediction.dtype == torch.float64 else torch.float32
    image_ids, positions = (~(prediction[..., 4].to(dtype) <= min_score)).nonzero(as_tuple=True)
    device_values = {
        index: value
        for index, value in enumerate(extra_values)
        if torch.is_tensor(value) and value.device == prediction.device
    }
    tensors = [prediction[image_ids, positions], image_ids, *device_values.values()]
    packed = torch.cat([tensor.to(dtype).flatten() for tensor in tensors]).numpy(force=True)
    flat_arrays = np.split(packed, np.cumsum([tensor.numel() for tensor in tensors[:-1]]))
    rows, row_image_ids, *downloaded = (
        flat_array.reshape(tensor.shape) for flat_array, tensor in zip(flat_arrays, tensors, strict=True)
    )
    host_values = dict(zip(device_values, downloaded, strict=True))
    end_offsets = row_image_ids.searchsorted(np.arange(len(prediction)), "right")
    return np.split(rows, end_offsets)[:-1], [host_values.get(index, value) for index, value in enumerate(extra_values)]


def _iter_candidate_rows(prediction: Any, min_score: float) -> Iterable[Array]:
    """Yield each image's rows whose objectness is above `min_score` or NaN, on the host, in float32 or wider."""
    images = _to_numpy(prediction)
    dtype = np.float64 if images.dtype == np.float64 else np.float32
    row_indices = (find_above_or_nan(rows[:, 4].astype(dtype), min_score) for rows in images)
    return (
        (rows if len(index) == len(rows) else rows.take(index, 0)).astype(dtype, copy=False)
        for rows, index in zip(images, row_indices, strict=True)
    )


def _labels_to_rows(labels: Array, reference: Array) -> Array:
    rows = np.zeros((len(labels), reference.shape[1]), reference.dtype)
    rows[:, :4], rows[:, 4] = labels[:, 1:5], 1
    rows[np.arange(len(labels)), 5 + labels[:, 0].astype(int)] = 1
    return rows


def _to_tensors(results: list[Array], reference: Any) -> list[Any]:
    import torch  # already loaded, since the caller passed a tensor

    if reference.is_cpu or not results:
        return [torch.from_numpy(result) for result in results]
    return list(
        torch.from_numpy(np.concatenate(results)).to(reference.device).split([len(result) for result in results])
    )


def _copy_boxes(boxes: Any) -> Any:
    return boxes.clone() if hasattr(boxes, "clone") else np.array(boxes)


def xywh2xyxy(x: Any) -> Any:
    """Convert (..., 4) centers and sizes to corners. Further columns are copied unchanged."""
    y, half_size = _copy_boxes(x), x[..., 2:4] / 2
    y[..., :2], y[..., 2:4] = x[..., :2] - half_size, x[..., :2] + half_size
    return y


def xyxy2xywh(x: Any) -> Any:
    """Convert (..., 4) corners to centers and sizes. Further columns are copied unchanged."""
    y = _copy_boxes(x)
    y[..., :2], y[..., 2:4] = (x[..., :2] + x[..., 2:4]) / 2, x[..., 2:4] - x[..., :2]
    return y


def clip_boxes(boxes: Any, shape: Sequence[int]) -> None:
    """Clip (..., 4) corners in pixels, in place, to an image of (height, width)."""
    for axis, side in enumerate((shape[1], shape[0])):
        boxes[..., axis:4:2] = boxes[..., axis:4:2].clip(0, side)


def scale_boxes(img1_shape: Sequence[int], boxes: Any, img0_shape: Sequence[int], ratio_pad: Any = None) -> Any:
    """Move (..., 4) corners, in place, from a letterboxed image of `img1_shape` to the original, and clip them.

    Shapes are (height, width). `ratio_pad`, if given, is ((gain, gain), (left, top)), with the padding in pixels.
    As in YOLOv5, the padding that is subtracted is the fractional value, not the integer padding that was added.
    """
    gain = ratio_pad[0][0] if ratio_pad else min(img1_shape[i] / img0_shape[i] for i in (0, 1))
    padding = ratio_pad[1] if ratio_pad else [(img1_shape[i] - img0_shape[i] * gain) / 2 for i in (1, 0)]
    for axis in (0, 1):
        boxes[..., axis:4:2] = (boxes[..., axis:4:2] - padding[axis]) / gain
    clip_boxes(boxes, img0_shape)
    return boxes
