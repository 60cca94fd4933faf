"""Shared type aliases."""

from typing import Any, Literal

from numpy.typing import NDArray

Array = NDArray[Any]
Size = tuple[int, int]  # height, width


Task = Literal["detect", "segment", "pose", "obb", "classify", "panoptic"]
