"""Static-shape networks are bit-exact, and are not compiled for short jobs."""

from pathlib import Path

import numpy as np
import pytest

from models.api import RuntimeConfig, load_model
from models.backends import openvino_runtime
from models.backends.openvino_runtime import OpenVinoRuntime, import_openvino
from tests.helpers import TWO_SQUARES, predict_rows


@pytest.fixture(autouse=True)
def low_run_thresholds(monkeypatch, tmp_path):
    monkeypatch.setenv("LOOKONCE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(openvino_runtime, "RUNS_BEFORE_LOAD", 2)
    monkeypatch.setattr(openvino_runtime, "RUNS_BEFORE_COMPILE", 4)


def create_scaling_runtime(*factors):
    """Return a runtime that multiplies by the next factor on each build, a run function, and the unused factors."""
    unused_factors = list(factors)

    def build_network(bf16):
        opset = import_openvino().opset13
        x = opset.parameter([-1], np.float32)
        return import_openvino().Model([opset.multiply(x, np.float32(unused_factors.pop(0)))], [x])

    runtime = OpenVinoRuntime(("scaling",), build_network, RuntimeConfig("cpu"))
    (run,) = runtime.open_sessions(1)
    return runtime, lambda size: run({"x": np.ones(size, "f4")}).popitem()[1].tolist(), unused_factors


def count_static_networks(runtime):
    return len(runtime._static_caches[1]._networks)


def test_static_network_is_compiled_late_and_loaded_early():
    for factors, expected in (((3, 3), [0, 0, 0, 1, 1]), ((), [0, 1, 1, 1, 1])):
        runtime, run, _ = create_scaling_runtime(*factors)
        assert [(run(2), count_static_networks(runtime)) for _ in expected] == [([3, 3], count) for count in expected]


def test_mismatching_static_network_is_never_used_or_recompiled():
    for factors, expected_unused in (((3, np.nextafter(np.float32(3), 4)), []), ((3,), [3])):
        runtime, run, unused_factors = create_scaling_runtime(*factors)
        assert [run(1) for _ in range(6)] == [[3]] * 6
        assert count_static_networks(runtime) == 0 and unused_factors == expected_unused


def test_static_network_count_is_limited():
    runtime, run, _ = create_scaling_runtime(*[3] * 9)
    for size in [1, 2, 3, 4, 5, 6] * 5:
        assert run(size) == [3] * size
    assert count_static_networks(runtime) == openvino_runtime.MAX_STATIC_SHAPES


def test_corrupt_static_network_is_replaced():
    for _ in range(2):
        runtime, run, _ = create_scaling_runtime(3, 3)
        assert [run(1) for _ in range(5)] == [[3]] * 5 and count_static_networks(runtime) == 1
        for entry in Path("cache/compiled").iterdir():
            entry.write_bytes(entry.read_bytes()[:-9])


def test_real_network_output_is_identical_before_and_after_static_compilation(yolov5n):
    model = load_model([str(yolov5n)], RuntimeConfig("cpu"))
    assert len({predict_rows(model, TWO_SQUARES[None], 0.0001)[0].tobytes() for _ in range(6)}) == 1
    assert len(list(Path("cache/compiled").iterdir())) == 2  # the second is the static network, or UNUSABLE_MARKER


def test_validation_does_not_overwrite_previous_input():
    runtime, _, _ = create_scaling_runtime(3, 3)
    (run,) = runtime.open_sessions(1)
    inputs = [np.full(64, index, "f4") for index in range(6)]
    for x in inputs:
        run({"x": x})
    assert count_static_networks(runtime) == 1 and [x[0] for x in inputs] == list(range(6))
