"""The attributes of `Results`. Each wraps `data`, a tensor or an array, and returns values of the same type."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, Self

import cv2
import numpy as np
import torch

from ...core.types import Array, Size
from ...general import xyxy2xywh
from ...ops.rotated import corners_to_xyxy, xywhr_to_corners
from ...postprocess.classify import TOP_K_CLASSES
from ...postprocess.masks import Mask
from ...preprocess.letterbox import Letterbox


def to_array(values: Any) -> Array:
    """Convert a tensor on any device. An array is returned as it is."""
    return values.numpy(force=True) if isinstance(values, torch.Tensor) else np.asarray(values)


class TensorConversions:
    """Methods that return a copy whose tensors have another type or device."""

    def map_data(self, convert: Callable[[Any], Any]) -> Self:
        raise NotImplementedError

    def cpu(self) -> Self:
        return self.map_data(lambda data: data.cpu() if isinstance(data, torch.Tensor) else data)

    def numpy(self) -> Self:
        return self.map_data(to_array)

    def cuda(self) -> Self:
        return self.to("cuda")

    def to(self, *arguments: Any, **keywords: Any) -> Self:
        """Takes the arguments of `torch.Tensor.to`."""
        return self.map_data(lambda data: torch.as_tensor(data).to(*arguments, **keywords))


class TensorView(TensorConversions):
    """`orig_shape` is the image's height and width. Indexing selects objects, and keeps the number of dimensions."""

    dimension_count = 2

    def __init__(self, data: Any, orig_shape: Size) -> None:
        self.data = data[None] if data.ndim == self.dimension_count - 1 else data
        self.orig_shape = orig_shape

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: Any) -> Self:
        return self.map_data(lambda data: data[_convert_index(index) if isinstance(data, np.ndarray) else index])

    def __iter__(self) -> Iterator[Self]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        return f"{type(self).__name__}(orig_shape={self.orig_shape}, data=\n{self.data!r})"

    @property
    def shape(self) -> Any:
        return self.data.shape

    def map_data(self, convert: Callable[[Any], Any]) -> Self:
        return type(self)(convert(self.data), self.orig_shape)

    def _convert_like_data(self, values: Array) -> Any:
        return torch.from_numpy(values).to(self.data) if isinstance(self.data, torch.Tensor) else values

    def _normalize_coordinates(self, coordinates: Any) -> Any:
        """Divide the last axis, which alternates x and y, by the image's width and height."""
        scale = np.array(self.orig_shape[::-1] * (coordinates.shape[-1] // 2), np.float32)
        return coordinates / self._convert_like_data(scale)


class ScoredBoxes(TensorView):
    """Rows of coordinates, a track id if there is one, confidence and class."""

    coordinate_count = 4

    @property
    def conf(self) -> Any:
        return self.data[:, -2]

    @property
    def cls(self) -> Any:
        return self.data[:, -1]

    @property
    def is_track(self) -> bool:
        return bool(self.data.shape[1] == self.coordinate_count + 3)

    @property
    def id(self) -> Any:
        """(n,) track ids from 1, or None without tracks."""
        return self.data[:, -3] if self.is_track else None


class Boxes(ScoredBoxes):
    """Each view is (n, 4), in pixels. Names that end in `n` are fractions of the image."""

    @property
    def xyxy(self) -> Any:
        return self.data[:, :4]

    @property
    def xywh(self) -> Any:
        return self._convert_like_data(xyxy2xywh(to_array(self.xyxy)))

    @property
    def xyxyn(self) -> Any:
        return self._normalize_coordinates(self.xyxy)

    @property
    def xywhn(self) -> Any:
        return self._normalize_coordinates(self.xywh)


class OBB(ScoredBoxes):
    """Oriented boxes."""

    coordinate_count = 5

    @property
    def xywhr(self) -> Any:
        """(n, 5) center, width and height in pixels, and the angle in radians."""
        return self.data[:, :5]

    @property
    def xyxyxyxy(self) -> Any:
        """(n, 4, 2) corners in pixels."""
        return self._convert_like_data(xywhr_to_corners(to_array(self.xywhr)))

    @property
    def xyxyxyxyn(self) -> Any:
        return self._normalize_coordinates(self.xyxyxyxy)

    @property
    def xyxy(self) -> Any:
        """(n, 4) enclosing axis-aligned boxes."""
        return self._convert_like_data(corners_to_xyxy(to_array(self.xyxyxyxy)))


class Keypoints(TensorView):
    """`data` is (n, k, 2) x and y in pixels, or (n, k, 3) with visibility."""

    dimension_count = 3

    @property
    def has_visible(self) -> bool:
        return bool(self.data.shape[-1] == 3)

    @property
    def xy(self) -> Any:
        return self.data[..., :2]

    @property
    def xyn(self) -> Any:
        return self._normalize_coordinates(self.xy)

    @property
    def conf(self) -> Any:
        return self.data[..., 2] if self.has_visible else None


class Probs(TensorView):
    """`data` is (classes,) probabilities."""

    dimension_count = 0  # so that an integer index gives a scalar

    @property
    def top5(self) -> list[int]:
        return (-to_array(self.data)).argsort(kind="stable")[:TOP_K_CLASSES].tolist()

    @property
    def top1(self) -> int:
        return int(self.data.argmax())

    @property
    def top5conf(self) -> Any:
        return self.data[self.top5]

    @property
    def top1conf(self) -> Any:
        return self.data[self.top1]


class Masks(TensorView):
    """`data` is (n, height, width) of 0 and 1, over the image or over its letterboxed input."""

    dimension_count = 3

    @property
    def xy(self) -> list[Array]:
        """A (points, 2) float32 outline for each mask, in the image's pixels."""
        return self._outlines

    @property
    def xyn(self) -> list[Array]:
        return [outline / np.array(self.orig_shape[::-1], np.float32) for outline in self.xy]

    def to_compressed(self) -> Array:
        """(n,) of `Mask`, in the image's pixels."""
        planes, masks = to_array(self.data), []
        letterbox = Letterbox.fit_inside(self.orig_shape, planes.shape[1:])
        for plane in planes:
            if plane.shape != self.orig_shape:
                plane = cv2.resize(letterbox.crop_padding(plane).astype(np.float32), self.orig_shape[::-1])
            pixels = plane > 0.5
            left, top, width, height = cv2.boundingRect(pixels.view(np.uint8))
            masks.append(Mask(left, top, pixels[top : top + height, left : left + width]))
        return np.array(masks, object)

    def map_data(self, convert: Callable[[Any], Any]) -> Any:
        return Masks(convert(self.data), self.orig_shape)

    @cached_property
    def _outlines(self) -> list[Array]:
        return [mask.polygon().astype(np.float32) for mask in self.to_compressed()]


class LazyMasks(Masks):
    """Keeps masks compressed until `data` is read, since that takes a byte a pixel for each object."""

    def __init__(self, masks: Array, orig_shape: Size, data_size: Size, device: torch.device) -> None:
        """`masks` is (n,) of `Mask`, and `data_size` is the height and width of `data`."""
        self._masks, self.orig_shape, self._data_size, self._device = masks, orig_shape, data_size, device

    def __len__(self) -> int:
        return len(self.data if self._is_expanded else self._masks)

    def __getitem__(self, index: Any) -> Any:
        if self._is_expanded:
            return super().__getitem__(index)
        masks = np.atleast_1d(self._masks[_convert_index(index)])
        return LazyMasks(masks, self.orig_shape, self._data_size, self._device)

    @cached_property
    def data(self) -> Any:
        planes = np.zeros((len(self._masks), *self._data_size), np.uint8)
        letterbox = Letterbox.fit_inside(self.orig_shape, self._data_size)
        for plane, mask in zip(planes, self._masks, strict=True):
            if self._data_size == self.orig_shape:
                plane[mask.slices] = mask.pixels()
            else:
                letterbox.crop_padding(plane)[:] = letterbox.resize(mask.full(self.orig_shape).view(np.uint8))
        return torch.from_numpy(planes).to(self._device)

    def to_compressed(self) -> Array:
        return super().to_compressed() if self._is_expanded else self._masks  # the caller may have edited `data`

    @property
    def _is_expanded(self) -> bool:
        return "data" in vars(self)


def _convert_index(index: Any) -> Any:
    """NumPy would take a tensor of one element for an integer, even if it is a boolean mask."""
    return to_array(index) if isinstance(index, torch.Tensor) else index
