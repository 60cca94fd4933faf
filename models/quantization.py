"""`--int8`: an fp32 model that can be calibrated, and that creates int8 copies of itself."""

import copy
import json
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import cast

from .backends.cache import CacheFile
from .backends.openvino_int8 import (
    ActivationRange,
    Int8Runtime,
    NetworkInputs,
    QuantizationPlan,
    measure_activation_ranges,
    rank_by_sensitivity,
)
from .backends.openvino_runtime import OpenVinoRuntime, get_openvino_core
from .base import ExecutionContext, Model, RuntimeConfig
from .errors import ModelError, wrap_model_errors
from .ops import Array
from .prediction import Prediction

# Fractions of the activations to leave in float, tried in order. Heuristic: above 0.5, little speedup remains.
FLOAT_FALLBACK_FRACTIONS = (0.125, 0.25, 0.5)


class QuantizableModel(Model):
    """Compiles lazily, so that the fp32 network is never compiled if a calibration already exists."""

    def __init__(self, model: Model, runtime_config: RuntimeConfig) -> None:
        super().__init__(model.config, model.weight_digests, model.runtimes)
        self.sidecar_digests = model.sidecar_digests
        self._model, self._runtime_config = model, runtime_config
        self._fp32_runtimes = cast(Sequence[OpenVinoRuntime], model.runtimes)
        self._name = ", ".join(map(str, model.weight_digests))
        self._cached_int8_model: tuple[str, Model] | None = None

    def predict(self, contexts: Sequence[ExecutionContext], images: Array, min_score: float) -> list[Prediction]:
        return self._model.predict(contexts, images, min_score)

    def to_fp32(self) -> Model:
        return self._validate_model(self._model)

    def create_recorder(self) -> "CalibrationRecorder":
        return CalibrationRecorder(self.to_fp32())

    def to_int8(self, plans: str) -> Model:
        """Build the int8 model for `plans`, which is JSON from `CalibrationRecorder.generate_plans`.

        Raises:
            ModelError: `plans` is corrupt, or was measured on other weights.
        """
        if self._cached_int8_model is None or self._cached_int8_model[0] != plans:
            try:
                parsed_plans = [
                    QuantizationPlan(
                        fingerprint, [ActivationRange(*range_fields) for range_fields in ranges], reduce_range
                    )
                    for fingerprint, ranges, reduce_range in json.loads(plans)
                ]
                pairs = list(zip(self._fp32_runtimes, parsed_plans, strict=True))
            except (ValueError, TypeError):
                raise ModelError(f"{self._name}: the calibration is corrupt, or for other weights") from None
            model = copy.copy(self._model)
            model.runtimes = [Int8Runtime(runtime, plan, self._runtime_config) for runtime, plan in pairs]
            model.description = model.runtimes[0].description
            self._cached_int8_model = plans, self._validate_model(model)
        return self._cached_int8_model[1]

    def get_cache_file(self, key: object) -> CacheFile:
        """Return the cache entry for a calibration of this model. It is per CPU model, as its accuracy check is."""
        processor = get_openvino_core().get_property("CPU", "FULL_DEVICE_NAME")
        return CacheFile("calibration", key, [runtime.cache_key for runtime in self._fp32_runtimes], processor)

    def _validate_model(self, model: Model) -> Model:
        with wrap_model_errors(self._name):
            model.validate_inference(model.get_session_count(self._runtime_config.concurrency))
        return model


class CalibrationRecorder(Model):
    """Records each network's inputs, after augmentation and channel conversion. Takes one image per batch.

    Its predictions are placeholders: to save time, the first image's outputs are returned for every image.
    """

    def __init__(self, model: Model) -> None:
        super().__init__(model.config, model.weight_digests, model.runtimes)
        self._model = model
        self._samples: list[list[NetworkInputs]] = [[] for _ in model.runtimes]
        self._first_outputs: dict[int, dict[str, Array]] = {}

    def predict(self, contexts: Sequence[ExecutionContext], images: Array, min_score: float) -> list[Prediction]:
        recording_contexts = [
            partial(self._record_inputs, runtime_index, context) for runtime_index, context in enumerate(contexts)
        ]
        return self._model.predict(recording_contexts, images, min_score)

    def _record_inputs(self, runtime_index: int, context: ExecutionContext, inputs: NetworkInputs) -> dict[str, Array]:
        self._samples[runtime_index].append({name: value.copy() for name, value in inputs.items()})
        if runtime_index not in self._first_outputs:
            self._first_outputs[runtime_index] = context(inputs)
        return dict(self._first_outputs[runtime_index])

    def generate_plans(self, headroom: int, on_progress: Callable[[float], object]) -> Iterator[tuple[str, float]]:
        """Yield candidate quantizations, fastest first, as (JSON, fraction of activations left in float).

        Args:
            headroom: The factor by which each measured range is multiplied.
            on_progress: Called after each sample, with that sample's fraction of the total work.
        """
        runtimes = cast(Sequence[OpenVinoRuntime], self.runtimes)
        # Threads record the samples in any order, and the rounding of a mean depends on the order.
        samples = [
            sorted(runtime_samples, key=lambda inputs: zlib.crc32(inputs["images"].tobytes()))
            for runtime_samples in self._samples
        ]
        report_sample = partial(on_progress, 1 / sum(map(len, samples)))
        with wrap_model_errors(", ".join(map(str, self.weight_digests))):
            plans = [
                measure_activation_ranges(runtime, runtime_samples, headroom, report_sample)
                for runtime, runtime_samples in zip(runtimes, samples, strict=True)
            ]
        yield json.dumps(plans), 0.0
        yield json.dumps([plan._replace(reduce_range=True) for plan in plans]), 0.0
        ranked = list(map(rank_by_sensitivity, runtimes, plans, (runtime_samples[0] for runtime_samples in samples)))
        for float_fraction in FLOAT_FALLBACK_FRACTIONS:
            quantized_ranges = [sorted(ranges[round(float_fraction * len(ranges)) :]) for ranges in ranked]
            yield (
                json.dumps(
                    [
                        plan._replace(ranges=plan_ranges)
                        for plan, plan_ranges in zip(plans, quantized_ranges, strict=True)
                    ]
                ),
                float_fraction,
            )
