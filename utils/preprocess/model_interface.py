"""Protocols for the types in `models`, which `utils` cannot import. mypy checks conformance in detect.py."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, Protocol

from ..concurrency.batching import InferenceSession
from ..core.types import Array, Size, Task


class ModelConfigLike(Protocol):
    """See models/config.py."""

    task: Task
    class_count: int
    class_names: list[str] | None
    segment_names: list[str] | None
    keypoint_shape: tuple[int, int] | None
    resize_mode: Literal["letterbox", "top left", "short side", "stretch", "crop then resize", "resize then crop"]
    crop_fraction: float
    antialias: bool
    interpolation: Literal["bilinear", "bicubic", "nearest"]
    input_size: Size
    trained_size: Size | None
    has_fixed_size: bool
    fixed_batch_size: int | None
    stride: int
    pad_to_size: bool
    fractional_padding: bool
    round_boxes: bool
    sort_labels_descending: bool
    conf_thres: float
    iou_thres: float
    needs_nms: bool
    embedded_conf_thres: float
    embedded_iou_thres: float
    embedded_max_det: int | None


class PredictionLike(Protocol):
    """See models/prediction.py."""

    boxes: Array
    objectness: Array
    scores: Array
    no_object: Array | None
    attention: Array | None
    features: dict[str, Array]
    coefficients: Array | None
    prototypes: Array | None
    keypoints: Array | None
    angles: Array | None

    @property
    def segments(self) -> tuple[Array, Array, Array] | None: ...
    def select_rows(self, index: Array) -> "PredictionLike": ...


class AcceleratorLike(Protocol):
    """See models/backends/accelerator.py. `Any` stands for a torch tensor."""

    is_gpu: bool
    retains_prototypes: bool

    def enable_fused_kernels(self) -> None: ...
    def load_jpeg_decoder(self) -> None: ...
    def decode_jpegs(self, files: Sequence[bytes], orientations: Sequence[int]) -> tuple[list[Any], Array]: ...
    def convert_yuv420(self, frames: Sequence[Sequence[Array]], matrix: Array, offsets: Array) -> list[Any]: ...
    def letterbox(
        self, images: Sequence[Any], placements: Sequence[tuple[Size, Size]], padded_size: Size, fill_value: int
    ) -> Any: ...
    def concatenate(self, batches: Sequence[Any]) -> Any: ...
    def download_images(self, images: Sequence[Any]) -> list[Array]: ...
    def compute_mask_logits(self, prototypes: Sequence[Any], coefficients: Sequence[Array]) -> list[Array]: ...


class ModelLike(Protocol):
    """See models/base.py."""

    weight_digests: dict[Path, str]
    sidecar_digests: dict[str, str]
    description: str
    batch_size: int
    accelerator: AcceleratorLike | None

    @property
    def config(self) -> ModelConfigLike: ...
    def get_session_count(self, concurrency: int) -> int: ...
    def open_sessions(self, session_count: int) -> Sequence[InferenceSession[PredictionLike]]: ...
