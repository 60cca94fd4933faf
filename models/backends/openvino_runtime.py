"""The OpenVINO CPU runtime, and its cache of static-shape networks."""

import io
import math
import os
import platform
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any, Self

import numpy as np

from ..base import ExecutionContext, RuntimeConfig
from ..errors import wrap_runtime_errors
from ..ops import Array, Graph
from .cache import CacheFile
from .devices import is_forked
from .openvino_ops import OpenVinoOps
from .openvino_rewrites import optimize_network

# Frequent input shapes get a static network, which is compiled for that one shape. It is 3 to 17% faster (most in
# int8), but compilation blocks a session for up to a second. Which images use it depends on timing and on the cache, so
# it is used only after its outputs have matched the dynamic network's bit for bit.

InputShapes = tuple[tuple[int, ...], ...]  # one shape for each input

# A static network saves 1 to 3 ms per image. For yolov5n, loading takes 0.1 s; compiling and validating, 0.6 s.
RUNS_BEFORE_LOAD, RUNS_BEFORE_COMPILE = 48, 256  # runs on one shape
MAX_STATIC_SHAPES = 3  # each has its own weights and activations; 3 shapes cover most image directories
# Above either limit, a static network needs much memory and its relative saving is negligible.
MAX_STATIC_INPUT_ELEMENTS = 1280 * 1280 * 3
MAX_STATIC_NETWORK_BYTES = 64 << 20
MAX_COUNTED_SHAPES = 10_000
# Lowered in steps, since an output row for every cell may take gigabytes
VALIDATION_LOGIT_THRESHOLDS = range(-9, -31, -3)

StaticNetworkLoader = Callable[[dict[str, Array], bool], Any]


class StaticShapeCache:
    def __init__(self, load_network: StaticNetworkLoader) -> None:
        """`load_network(inputs, can_compile)` returns a compiled static network, or None."""
        self._load_network = load_network
        self._run_counts: Counter[InputShapes] = Counter()
        self._networks: dict[InputShapes, Any] = {}
        self._count_lock, self._load_lock = threading.Lock(), threading.Lock()

    def get_network(self, inputs: dict[str, Array]) -> Any:
        """Return the static network for `inputs`, or None to use the dynamic one. Only the loading session blocks."""
        shapes = get_input_shapes(inputs)
        if shapes in self._networks or math.prod(shapes[0]) > MAX_STATIC_INPUT_ELEMENTS:
            return self._networks.get(shapes)
        with self._count_lock:
            if len(self._run_counts) > MAX_COUNTED_SHAPES:
                self._run_counts.clear()
            self._run_counts[shapes] += 1
            run_count = self._run_counts[shapes]
        if run_count in (RUNS_BEFORE_LOAD, RUNS_BEFORE_COMPILE):
            with self._load_lock:
                if len(self._networks) < MAX_STATIC_SHAPES and (
                    network := self._load_network(inputs, run_count == RUNS_BEFORE_COMPILE)
                ):
                    self._networks[shapes] = network
        return self._networks.get(shapes)


def get_input_shapes(inputs: dict[str, Array]) -> InputShapes:
    return tuple(x.shape for x in inputs.values())


def has_identical_outputs(dynamic_network: Any, static_network: Any, inputs: dict[str, Array]) -> bool | None:
    """Compare the networks' outputs bit for bit. Return None if an output is empty at every logit threshold."""
    for min_logit in VALIDATION_LOGIT_THRESHOLDS:
        test_inputs = [np.full_like(x, min_logit) if name.startswith("min_logit") else x for name, x in inputs.items()]
        expected = _infer_once(dynamic_network, test_inputs)
        if all(x.size for x in expected):
            actual = _infer_once(static_network, test_inputs)
            return all(a.tobytes() == b.tobytes() for a, b in zip(expected, actual, strict=True))
    return None


def _infer_once(network: Any, inputs: list[Array]) -> tuple[Array, ...]:
    # Share the inputs, as sessions do. Otherwise OpenVINO copies them into the last shared buffer, even if it is freed.
    return network.create_infer_request().infer(inputs, share_inputs=True).to_tuple()


MAX_STREAMS = 16  # each holds its own activations; further cores join the existing streams
X86_MACHINES = ("x86_64", "AMD64")  # where the rewrites were benchmarked; the ARM kernels already use Winograd
BIT_EXACT_CONFIG = {"SNIPPETS_MODE": "DISABLE"}  # otherwise static shapes get fused kernels, which round differently
UNUSABLE_MARKER = b"unusable"  # cached instead of a static network that failed validation


@cache
def import_openvino() -> Any:
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"  # without this, the import itself reports usage
    import openvino

    openvino.Tensor(np.zeros(1))  # two threads making the first conversion at once can deadlock
    return openvino


@cache
def get_openvino_core() -> Any:
    return import_openvino().Core()


class OpenVinoRuntime:
    batch_size = 1

    def __init__(
        self, cache_key: tuple[object, ...], build_network: Callable[[bool], Any], runtime_config: RuntimeConfig
    ) -> None:
        """`build_network(bf16)` returns the OpenVINO model. `cache_key` identifies it in the cache."""
        capabilities = get_openvino_core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        self._bf16 = runtime_config.half and "BF16" in capabilities
        self.description = f"OpenVINO {'bf16' if self._bf16 else 'fp32'} on CPU"
        if runtime_config.half and not self._bf16:
            self.description += " (--half has no effect: this CPU lacks bf16)"
        processor = get_openvino_core().get_property("CPU", "FULL_DEVICE_NAME")
        self._cache_file = CacheFile(cache_key, self._bf16, import_openvino().__version__, processor, capabilities)
        self.cache_key, self.build_network = cache_key, build_network
        self._threads = runtime_config.threads
        self._compiled: dict[int, Any] = {}  # by stream count
        self._static_caches: dict[int, StaticShapeCache] = {}  # by stream count
        self._compile_lock = threading.Lock()
        self._unsaved_network: Any = None
        self._blobs: list[Any] = []  # an imported network reads its weights from these
        self.is_validated = False

    @classmethod
    def from_graph(cls, graph: Graph, runtime_config: RuntimeConfig) -> Self:
        def build_network(bf16: bool) -> Any:
            opset = import_openvino().opset13
            inputs = {
                name: opset.parameter(list(tensor_spec.shape), np.dtype(tensor_spec.dtype), name=name)
                for name, tensor_spec in graph.inputs.items()
            }
            results = []
            for name, value in graph.forward(OpenVinoOps(opset, bf16), inputs).items():
                results.append(opset.result(value))
                results[-1].output(0).get_tensor().set_names({name})
            return import_openvino().Model(results, list(inputs.values()))

        return cls(graph.cache_key, build_network, runtime_config)

    def get_session_count(self, concurrency: int) -> int:
        return 1 if is_forked() else min(concurrency, MAX_STREAMS)

    def open_sessions(self, session_count: int) -> list[ExecutionContext]:
        # A forked process lacks the streams' threads. With 0 streams, OpenVINO runs on the calling thread.
        stream_count = 0 if is_forked() else session_count
        with self._compile_lock:
            if stream_count not in self._compiled:
                self._compiled[stream_count] = self._load_or_compile(stream_count)
                self._static_caches[stream_count] = StaticShapeCache(partial(self._load_static_network, stream_count))
        compiled = self._compiled[stream_count]
        output_names = [min(port.get_names(), default="") for port in compiled.outputs]
        session_requests = [{compiled: compiled.create_infer_request()} for _ in range(session_count)]
        return [partial(self._run_inference, stream_count, requests, output_names) for requests in session_requests]

    def _run_inference(
        self, stream_count: int, requests: dict[Any, Any], output_names: list[str], inputs: dict[str, Array]
    ) -> dict[str, Array]:
        """`requests` maps each compiled network to this session's request. `inputs` is in the model's input order."""
        with wrap_runtime_errors("CPU"):
            compiled = self._static_caches[stream_count].get_network(inputs) or self._compiled[stream_count]
            if compiled not in requests:
                requests[compiled] = compiled.create_infer_request()
            outputs = requests[compiled].infer(list(inputs.values()), share_inputs=True)
        if self._unsaved_network is not None:
            self._save_to_cache()
        return dict(zip(output_names, outputs.to_tuple(), strict=True))

    def _save_to_cache(self) -> None:
        """Cache the network after its first successful run, so that a cached network needs no validation."""
        with self._compile_lock:
            compiled, self._unsaved_network = self._unsaved_network, None
        if compiled is not None:
            _export_to_cache(compiled, self._cache_file)

    def _build_optimized_network(self) -> Any:
        """Build the OpenVINO model to compile on a cache miss."""
        network = self.build_network(self._bf16)
        if not self._bf16 and platform.machine() in X86_MACHINES:
            optimize_network(import_openvino().opset13, network)
        return network

    def _get_compile_config(self, stream_count: int) -> dict[str, object]:
        return {
            "NUM_STREAMS": stream_count,
            "INFERENCE_NUM_THREADS": self._threads,
            "INFERENCE_PRECISION_HINT": "bf16" if self._bf16 else "f32",  # the default is bf16 where supported
            "ENABLE_CPU_PINNING": False,  # decoders, encoders and other runs share these cores
            "ENABLE_HYPER_THREADING": stream_count > 1,
        }

    def _load_or_compile(self, stream_count: int) -> Any:
        if compiled := self._import_compiled(self._cache_file.read(), self._get_compile_config(stream_count)):
            self.is_validated = True
            return compiled
        self._unsaved_network = _compile_network(
            self._build_optimized_network(), self._get_compile_config(stream_count)
        )
        return self._unsaved_network

    def _import_compiled(self, blob: memoryview | None, config: dict[str, object]) -> Any:
        if blob:
            with suppress(RuntimeError):
                shared = import_openvino().Tensor(np.frombuffer(blob, np.uint8), shared_memory=True)
                compiled = get_openvino_core().import_model(shared, "CPU", config)
                self._blobs.append(shared)
                return compiled
        return None

    def _load_static_network(self, stream_count: int, inputs: dict[str, Array], can_compile: bool) -> Any:
        """Return a static network for the shapes of `inputs`, or None. It is optional, so errors are ignored."""
        dynamic_network, config = (
            self._compiled[stream_count],
            self._get_compile_config(stream_count) | BIT_EXACT_CONFIG,
        )
        if is_forked() or dynamic_network.input(0).get_partial_shape().is_static:
            return None
        with suppress(RuntimeError, MemoryError, OSError):
            if self._cache_file.path.stat().st_size > MAX_STATIC_NETWORK_BYTES:
                return None
            entry = CacheFile(self._cache_file.path.name, get_input_shapes(inputs), stream_count, self._threads)
            blob = entry.read()
            if blob == memoryview(UNUSABLE_MARKER):
                return None
            if blob or not can_compile:
                return self._import_compiled(blob, config)
            network = self._build_optimized_network().clone()
            network.reshape(dict(enumerate(map(list, get_input_shapes(inputs)))))
            static_network = _compile_network(network, config)
            is_identical = has_identical_outputs(dynamic_network, static_network, inputs)
            if is_identical:
                _export_to_cache(static_network, entry)
                return static_network
            if is_identical is not None:
                entry.write(UNUSABLE_MARKER)
        return None


def _compile_network(network: Any, config: dict[str, object]) -> Any:
    try:
        return get_openvino_core().compile_model(network, "CPU", config)
    except RuntimeError:  # the int8 transformations fail on some quantized exports, which run correctly without them
        # Without them, OpenVINO reads uninitialized memory unless the weights are constant-folded first.
        from openvino.passes import ConstantFolding, Manager

        network, passes = network.clone(), Manager()
        passes.register_pass(ConstantFolding())
        passes.run_passes(network)
        return get_openvino_core().compile_model(network, "CPU", config | {"LP_TRANSFORMS_MODE": False})


def _export_to_cache(compiled: Any, cache_file: CacheFile) -> None:
    with suppress(MemoryError, ValueError):  # a BytesIO that cannot grow closes itself
        exported = io.BytesIO()
        compiled.export_model(exported)
        cache_file.write(exported.getbuffer())
