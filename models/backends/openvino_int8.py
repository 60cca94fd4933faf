"""INT8 quantization for OpenVINO: measuring activation ranges with NNCF, and building the quantized network."""

import hashlib
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..base import RuntimeConfig
from ..errors import ModelError
from ..ops import Array
from .openvino_runtime import OpenVinoRuntime, get_openvino_core, import_openvino

# Building the int8 network from the fp32 network and its activation ranges. This does not need NNCF.

CONVOLUTION_TYPES = ("Convolution", "GroupConvolution")
INTEGER_PASSTHROUGH_TYPES = ("MaxPool", "Interpolate", "VariadicSplit", "Reshape", "Transpose", "Pad")


class ActivationRange(NamedTuple):
    """The range that one activation's 256 levels cover. `low` and `high` have one value, or one per channel."""

    consumers: list[list[int]]  # [layer index, input port] of each layer that reads the quantized activation
    low: list[float]
    high: list[float]


class QuantizationPlan(NamedTuple):
    """The quantization parameters of one network. JSON-serializable, and independent of the CPU."""

    network_fingerprint: str  # `compute_network_fingerprint` of the calibrated network
    ranges: list[ActivationRange]
    # Use 7-bit weights in every convolution. Without VNNI, two products are summed in 16 bits, which 7-bit weights
    # cannot overflow. The first convolution always uses 7 bits, since bright pixels are at the top of their range.
    reduce_range: bool = False


class Int8Runtime(OpenVinoRuntime):
    def __init__(self, fp32_runtime: OpenVinoRuntime, plan: QuantizationPlan, runtime_config: RuntimeConfig) -> None:
        super().__init__(
            (*fp32_runtime.cache_key, plan), lambda bf16: quantize_network(fp32_runtime, plan), runtime_config
        )
        self.description = "OpenVINO int8 on CPU"

    def _build_optimized_network(self) -> Any:
        """Skip the fp32 rewrites, since Winograd's transforms would exceed the 8-bit range."""
        return self.build_network(False)


def compute_network_fingerprint(runtime: OpenVinoRuntime, layers: Sequence[Any]) -> str:
    """Hash the weights and the layer order, on which a plan's layer indices depend."""
    type_names = [layer.get_type_name() for layer in layers]
    return hashlib.sha256(repr((runtime.cache_key, type_names)).encode()).hexdigest()[:16]


def quantize_network(fp32_runtime: OpenVinoRuntime, plan: QuantizationPlan) -> Any:
    """Insert the FakeQuantize nodes of `plan`, which OpenVINO fuses into integer kernels at compile time.

    Raises:
        ModelError: `plan` was measured on another network.
    """
    network = fp32_runtime.build_network(False)
    layers = network.get_ordered_ops()
    if plan.network_fingerprint != compute_network_fingerprint(fp32_runtime, layers):
        raise ModelError("the calibration is for other weights or options, or from another version of lookonce")
    for consumers, low, high in plan.ranges:
        inputs = [layers[layer_index].input(port) for layer_index, port in consumers]
        shape = (1, -1, 1, 1) if len(low) > 1 else ()
        quantized = _fake_quantize(inputs[0].get_source_output(), np.reshape(low, shape), np.reshape(high, shape), 256)
        for layer_input in inputs:
            layer_input.replace_source_output(quantized)
    convolutions = [layer for layer in layers if layer.get_type_name() in CONVOLUTION_TYPES]
    for layer in convolutions:
        if _has_integer_output(layer.input_value(0).get_node()):
            _quantize_weights(layer, 63 if plan.reduce_range or layer is convolutions[0] else 127)
    network.validate_nodes_and_infer_types()
    return network


def _fake_quantize(value: Any, low: Any, high: Any, levels: int) -> Any:
    bounds = np.asarray(low, np.float32), np.asarray(high, np.float32)
    return import_openvino().opset13.fake_quantize(value, *bounds, *bounds, levels).output(0)


def _quantize_weights(convolution: Any, max_magnitude: int) -> None:
    """Quantize to integers from -`max_magnitude` to `max_magnitude`, with a scale for each output channel."""
    opset, weights = import_openvino().opset13, convolution.input_value(1).get_node().data
    rows = weights.reshape(-1, *weights.shape[-3:])  # a grouped convolution has one more axis in front
    scales = np.maximum(np.abs(rows).max((1, 2, 3), keepdims=True), 1e-12) / np.float32(max_magnitude)
    integers = opset.constant(_round_preserving_sums(rows / scales).clip(-max_magnitude, max_magnitude).astype(np.int8))
    dequantized = opset.multiply(opset.convert(integers, np.float32), scales)
    if rows.ndim != weights.ndim:
        dequantized = opset.reshape(dequantized, np.array(weights.shape), False)
    convolution.input(1).replace_source_output(dequantized.output(0))


def _round_preserving_sums(weights: Array) -> Array:
    """Round (out, in, height, width) weights so that each kernel's sum changes by at most 0.5.

    Neighboring cells have similar values, so the output error depends mostly on a kernel's summed error. The weights
    nearest to a tie are rounded in the opposite direction. For a 1x1 convolution, each output row is one kernel.
    """
    area = weights.shape[2] * weights.shape[3]
    kernels = weights.reshape(-1, area if area > 1 else weights.shape[1])
    rounded = np.round(kernels)
    excess = np.round((rounded - kernels).sum(1, keepdims=True))
    ranks = np.argsort(np.argsort((kernels - rounded) * np.sign(excess), kind="stable"))
    return (rounded - np.sign(excess) * (ranks < np.abs(excess))).reshape(weights.shape)


def _has_integer_output(layer: Any) -> bool:
    type_name, sources = layer.get_type_name(), [value.get_node() for value in layer.input_values()]
    if type_name == "Concat":
        return all(map(_has_integer_output, sources))
    if type_name in INTEGER_PASSTHROUGH_TYPES:
        return _has_integer_output(sources[0])
    return bool(type_name == "FakeQuantize")


# Measuring activation ranges with NNCF, and ranking activations by quantization error.

NetworkInputs = dict[str, Array]


def measure_activation_ranges(
    runtime: OpenVinoRuntime, samples: Sequence[NetworkInputs], headroom: int, on_progress: Callable[[], object]
) -> QuantizationPlan:
    """Calibrate a network with NNCF, which selects the activations to quantize and measures their ranges.

    Args:
        runtime: The fp32 network.
        samples: The calibration inputs.
        headroom: The factor by which each measured range is multiplied.
        on_progress: Called once for each sample.

    Raises:
        ModelError: The NNCF subprocess failed.
    """
    network = runtime.build_network(False)
    layers = network.get_ordered_ops()
    for layer_index, layer in enumerate(layers):
        layer.set_friendly_name(str(layer_index))  # NNCF's copy of the network preserves names
    first_conv_index = next(
        layer_index for layer_index, layer in enumerate(layers) if layer.get_type_name() in CONVOLUTION_TYPES
    )
    ranges = []
    for targets, low, high in _run_nncf(network, samples, on_progress):
        # Other nodes were added by NNCF
        consumers = sorted([int(name), port] for name, port in targets if name.isdigit())
        if not consumers:
            continue
        if (
            consumers[0][0] <= first_conv_index and min(low) >= 0
        ):  # unnormalized pixels span 0 to 1, even if the samples are dark
            ranges.append(ActivationRange(consumers, [0.0], [1.0]))
        else:
            ranges.append(
                ActivationRange(consumers, [headroom * bound for bound in low], [headroom * bound for bound in high])
            )
    return QuantizationPlan(compute_network_fingerprint(runtime, layers), sorted(ranges))


def _run_nncf(network: Any, samples: Sequence[NetworkInputs], on_progress: Callable[[], object]) -> Any:
    with tempfile.TemporaryDirectory(prefix="lookonce-") as directory_name:
        directory = Path(directory_name)
        import_openvino().save_model(network, directory / "network.xml", compress_to_fp16=False)
        (directory / "float.json").write_text(json.dumps(_list_unquantized_layers(network)))
        for sample_index, sample in enumerate(samples):
            np.savez(directory / f"{sample_index}.npz", allow_pickle=False, **sample)
        command = [sys.executable, "-P", str(Path(__file__).with_name("nncf_script.py")), directory_name]
        with (
            open(directory / "log", "wb") as log,
            subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log) as process,
        ):
            for _ in process.stdout or ():
                on_progress()
        if process.returncode:
            lines = (directory / "log").read_text(errors="replace").strip().splitlines()
            reason = lines[-1][:200] if lines and process.returncode > 0 else f"status {process.returncode}"
            raise ModelError(f"NNCF calibration for --int8 failed ({reason})")
        return json.loads((directory / "ranges.json").read_bytes())


def _list_unquantized_layers(network: Any) -> list[str]:
    """List the attention layers, and those after the last convolutions, which threshold scores and decode boxes."""
    convolution_ancestors, names = set(), []
    for layer in reversed(network.get_ordered_ops()):
        type_name, name = layer.get_type_name(), layer.get_friendly_name()
        if type_name in CONVOLUTION_TYPES or name in convolution_ancestors:
            convolution_ancestors |= {name, *(value.get_node().get_friendly_name() for value in layer.input_values())}
        if name not in convolution_ancestors or type_name in ("MatMul", "ScaledDotProductAttention"):
            names.append(name)
    return names


def rank_by_sensitivity(
    runtime: OpenVinoRuntime, plan: QuantizationPlan, sample: NetworkInputs
) -> list[ActivationRange]:
    """Sort `plan.ranges` by descending quantization error on `sample`, as a mean fraction of channel variance."""
    network = runtime.build_network(False)
    layers = network.get_ordered_ops()
    activations = [
        layers[layer_index].input_value(port) for layer_index, port in (bounds.consumers[0] for bounds in plan.ranges)
    ]
    probe = import_openvino().Model(activations, network.get_parameters())
    outputs = get_openvino_core().compile_model(probe, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(sample).to_tuple()
    errors = list(map(_compute_relative_error, outputs, plan.ranges))
    return [plan.ranges[index] for index in np.argsort(errors, kind="stable")[::-1]]


def _compute_relative_error(activation: Array, bounds: ActivationRange) -> float:
    channels = activation.swapaxes(0, 1).reshape(activation.shape[1], -1)
    low, high = (np.array(x, np.float32)[:, None] for x in (bounds.low, bounds.high))
    step = (high - low) / 255
    error = np.round((channels.clip(low, high) - low) / step) * step + low - channels
    return float(np.minimum(np.square(error).mean(1) / (channels.var(1) + 1e-12), 1).mean())
