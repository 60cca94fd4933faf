"""The interfaces of models and runtimes, and the options for loading them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from .config import ModelConfig
from .ops import Array
from .prediction import Prediction

ExecutionContext = Callable[[dict[str, Array]], dict[str, Array]]  # maps a network's named inputs to its outputs
InferenceSession = Callable[[Array, float], list[Prediction]]  # `Model.predict`, for one thread at a time


class RuntimeConfig(NamedTuple):
    """How to load and run a model. Fields without a comment are the command-line options of the same name."""

    device: str = ""
    backend: str = "auto"
    threads: int = 1
    concurrency: int = 1  # images in flight in the first job; loading compiles for this count
    half: bool = False
    int8: bool = False
    dnn: bool = False
    augment: bool = False
    visualize: bool = False
    update: bool = False
    task: str | None = None  # None for the task that the file declares
    decoder_layers: int | None = None
    imgsz: tuple[int, ...] | None = None  # used only by a TorchScript file that does not record its input size
    can_capture_graphs: Callable[[], bool] = lambda: False  # true while no other code in the process can use a GPU

    @classmethod
    def from_options(cls, options: object, **overrides: Any) -> "RuntimeConfig":
        """Take each field from `overrides` if present, and otherwise from the same attribute of `options`."""
        return cls(**{name: getattr(options, name) for name in cls._fields if name not in overrides}, **overrides)


class Runtime(Protocol):
    """Executes one network."""

    description: str
    batch_size: int  # the default batch size for the device
    is_validated: bool  # the network has run before, so loading needs no validation run

    def get_session_count(self, concurrency: int) -> int:
        """Return how many batches to run in parallel for `concurrency` images in flight."""

    def open_sessions(self, session_count: int) -> list[ExecutionContext]:
        """Return an `ExecutionContext` for each session. Each is for one thread at a time."""


class Model(ABC):
    """A loaded model. `runtimes` has one entry, or one for each member of an ensemble."""

    supported_options: tuple[str, ...] = ()  # the names from OPTION_REQUIREMENTS that this model type supports
    accelerator: Any = None  # a `TorchAccelerator`, if `predict` also accepts device tensors

    def __init__(self, model_config: ModelConfig, weight_digests: dict[Path, str], runtimes: Sequence[Runtime]) -> None:
        self.config, self.runtimes = model_config, runtimes
        self.weight_digests = weight_digests  # the SHA-256 of each weights file
        self.sidecar_digests: dict[str, str] = {}  # the SHA-256 of each other file that affects results, by name
        self.description, self.batch_size = runtimes[0].description, runtimes[0].batch_size

    def get_session_count(self, concurrency: int) -> int:
        return min(runtime.get_session_count(concurrency) for runtime in self.runtimes)

    def open_sessions(self, session_count: int) -> list[InferenceSession]:
        contexts_by_runtime = [runtime.open_sessions(session_count) for runtime in self.runtimes]
        return [partial(self.predict, contexts) for contexts in zip(*contexts_by_runtime, strict=True)]

    def validate_inference(self, session_count: int) -> None:
        """Run once on a small image, so that a network with incompatible layers fails during loading."""
        predict = self.open_sessions(session_count)[0]
        if not all(runtime.is_validated for runtime in self.runtimes):
            predict(np.zeros((1, 2 * self.config.stride, 2 * self.config.stride, 3), np.uint8), 0.5)

    @abstractmethod
    def predict(self, contexts: Sequence[ExecutionContext], images: Array, min_score: float) -> list[Prediction]:
        """Run the model on one batch.

        Args:
            contexts: One context from each of `runtimes`.
            images: (batch, height, width, 3) uint8 RGB.
            min_score: From 0 to 1. Rows that cannot score above it may be omitted.

        Returns:
            One prediction for each image, in input pixels.

        Raises:
            MemoryError: The batch does not fit in memory.
            ModelError: The runtime failed.
        """
