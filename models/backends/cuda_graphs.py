"""CUDA graphs: capture the kernels of a forward pass once, then launch them all with one call.

Python takes longer to launch a small network's kernels than the GPU takes to run them, and must reacquire the GIL from
the decoding threads after each launch.

During a capture, another thread gets an error if it synchronizes the device or generates random numbers on it. Capture
is therefore skipped whenever the calling program's code may be running. Replay is always safe.
"""

import logging
import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import extract_error_line

RUNS_BEFORE_CAPTURE = 2  # a capture costs about two forward passes, so rare input shapes are not captured
MAX_CACHED_GRAPHS = 16  # each graph keeps its inputs and outputs on the device; 7 shapes cover 90% of COCO's images

capture_lock = threading.Lock()  # torch allows one capture at a time, and no `empty_cache` during it
_capture_state = threading.local()


class CapturedGraph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: dict[str, Any]
    outputs: dict[str, Tensor]
    constants: list[Tensor]
    scalars: dict[str, Tensor]  # the immutable 0-d inputs whose values are already in `inputs`


def retain_for_graph(constant: Tensor) -> Tensor:
    """Keep `constant` alive as long as the graph being captured, which stores only its address."""
    getattr(_capture_state, "constants", []).append(constant)
    return constant


class CudaGraphCache:
    """The CUDA graphs of one session. They share a memory pool, since a session runs one graph at a time."""

    def __init__(self, can_capture: Callable[[], bool]) -> None:
        self._can_capture = can_capture
        # Least recently used first. A value is the run count until the graph is captured.
        self._entries: dict[Hashable, int | CapturedGraph] = {}

    def run(
        self, forward: Callable[[dict[str, Any]], dict[str, Tensor]], inputs: dict[str, Any], dtype: torch.dtype
    ) -> dict[str, Tensor] | None:
        """Replay the graph of `forward` on `inputs`, capturing it first if their shapes are frequent.

        Returns:
            The outputs, valid until the next call, or None if there is no graph for these shapes and `dtype`.
        """
        cache_key = dtype, *((name, x.shape if isinstance(x, Tensor) else x) for name, x in inputs.items())
        entry = self._entries.pop(cache_key, 0)
        if len(self._entries) >= MAX_CACHED_GRAPHS:
            del self._entries[next(iter(self._entries))]
        if isinstance(entry, int):
            if entry < RUNS_BEFORE_CAPTURE or not self._can_capture():
                self._entries[cache_key] = entry + 1
                return None
            forward(inputs)  # re-upload any evicted constant, since uploads are not allowed during capture
            try:
                entry = self._capture_graph(forward, inputs)
            except RuntimeError as error:  # the same forward pass has just succeeded without capture
                logging.getLogger("lookonce").warning("CUDA graphs are disabled: %s", extract_error_line(error))
                self.disable_capture()
                return None
        else:
            for name, x in inputs.items():
                if isinstance(x, Tensor) and x is not entry.scalars.get(name):
                    entry.inputs[name].copy_(x)
                    if not x.ndim:
                        entry.scalars[name] = x
        self._entries[cache_key] = entry
        entry.graph.replay()
        return entry.outputs

    def disable_capture(self) -> None:
        """Free all captured graphs and disable capture, after an out-of-memory error or a failed capture."""
        self._can_capture = lambda: False
        self._entries.clear()

    def _capture_graph(
        self, forward: Callable[[dict[str, Any]], dict[str, Tensor]], inputs: dict[str, Any]
    ) -> CapturedGraph:
        # Clone the inputs, since each replay overwrites them.
        inputs = {name: x.clone() if isinstance(x, Tensor) else x for name, x in inputs.items()}
        graph = torch.cuda.CUDAGraph()
        pool = next((entry.graph.pool() for entry in self._entries.values() if isinstance(entry, CapturedGraph)), None)
        constants: list[Tensor] = []
        with capture_lock:
            graph.capture_begin(pool, capture_error_mode="thread_local")
            _capture_state.constants = constants
            try:
                outputs = forward(inputs)
            finally:
                del _capture_state.constants
                graph.capture_end()
        return CapturedGraph(graph, inputs, outputs, constants, {})
