"""CUDA graphs, on a GPU and with a fake on the CPU."""

import weakref

import numpy as np
import pytest
import torch

from models.api import RuntimeConfig, load_model
from models.backends import torch_ops, torch_session
from models.backends.cuda_graphs import MAX_CACHED_GRAPHS, RUNS_BEFORE_CAPTURE
from tests.helpers import ONE_SQUARE, RED, TWO_SQUARES, make_scene
from tests.models.backends.fakes import GPU_MARKS, OUT_OF_MEMORY_MESSAGE, use_cuda_transfers
from tests.utils.cli.test_process import run_program


@pytest.fixture(params=["cpu", pytest.param("0", marks=GPU_MARKS)])
def model(request, square_weights, graph_replays, monkeypatch):
    if request.param == "cpu":
        use_cuda_transfers(monkeypatch)
    return load_model(
        [str(square_weights)],
        RuntimeConfig(request.param, "torch", torch.get_num_threads(), can_capture_graphs=lambda: True),
    )


def predict_boxes(session, image, min_score=0.25):
    return session(image[None, ..., ::-1].copy(), min_score)[0].boxes


def predict_without_graph(model, image, min_score=0.25):
    return predict_boxes(model.open_sessions(2)[1], image, min_score)


def test_replay_tracks_changed_pixels_shape_and_threshold(model, graph_replays):
    session, rng, variants = model.open_sessions(2)[0], np.random.default_rng(0), set()
    for _ in range(200):
        variants.add(variant := rng.geometric(2 / MAX_CACHED_GRAPHS))
        image, min_score = (
            make_scene((4 + 8 * rng.integers(8), 12, RED), size=(64 + 32 * (variant // 2), 128)),
            (0.001, 0.5)[variant % 2],
        )
        actual = predict_boxes(session, image, min_score)
        assert len(actual) and np.array_equal(actual, predict_without_graph(model, image, min_score))
    assert len(variants) > MAX_CACHED_GRAPHS and 50 < len(graph_replays) < 200


def test_row_overflow_returns_every_row(model, graph_replays, monkeypatch):
    images = [ONE_SQUARE] * 4 + [TWO_SQUARES, TWO_SQUARES, ONE_SQUARE, ONE_SQUARE]
    expected = [predict_without_graph(model, image) for image in images]
    monkeypatch.setattr(torch_session, "ROWS_PER_IMAGE", len(expected[0]))
    session = model.open_sessions(2)[0]
    assert all(
        np.array_equal(predict_boxes(session, image), rows) for image, rows in zip(images, expected, strict=True)
    )
    assert len(expected[4]) > len(expected[0]) and len(graph_replays) == 4


def test_graph_retains_constants_evicted_from_cache(model, graph_replays, monkeypatch):
    constants, get_shape_constant = [], torch_ops.TorchOps.get_shape_constant

    def track_constant(*arguments):
        constants.append(weakref.ref(constant := get_shape_constant(*arguments)))
        return constant

    monkeypatch.setattr(torch_ops.TorchOps, "get_shape_constant", track_constant)
    session = model.open_sessions(2)[0]
    for _ in range(RUNS_BEFORE_CAPTURE + 1):
        predict_boxes(session, ONE_SQUARE)
    captured_ref, count = constants[-1], len(constants)
    for height in range(torch_ops.SHAPE_CONSTANT_CACHE_SIZE + 1):
        predict_boxes(session, make_scene(size=(160 + 32 * height, 32)))
        predict_boxes(session, ONE_SQUARE)
    assert captured_ref() is not None and constants[count]() is None


def test_out_of_memory_disables_capture_in_both_sessions(model, graph_replays, monkeypatch):
    first, second = model.open_sessions(2)
    for _ in range(RUNS_BEFORE_CAPTURE + 1):
        expected = predict_boxes(first, ONE_SQUARE)
    normalize_image, failures = torch_ops.TorchOps.normalize_image, [RuntimeError(OUT_OF_MEMORY_MESSAGE)]

    def fail_once(*arguments):
        if failures:
            raise failures.pop()
        return normalize_image(*arguments)

    monkeypatch.setattr(torch_ops.TorchOps, "normalize_image", fail_once)
    assert (
        all(np.array_equal(predict_boxes(session, ONE_SQUARE), expected) for session in [second, first] * 4)
        and len(graph_replays) == 1
    )


def test_capture_is_safe_only_without_other_threads_or_open_streams(square_weights):
    program = """
import sys, threading, detect
from tests.helpers import ONE_SQUARE
is_safe, detector = detect.utils.is_graph_capture_safe, detect.Detector(sys.argv[1], device="cpu")
print(is_safe(), *(is_safe() for _ in detector.stream([ONE_SQUARE])), is_safe())
threading.Thread(target=threading.Event().wait, daemon=True).start()
print(is_safe())
"""
    process = run_program(program, square_weights)
    assert process.stdout.split() == ["True", "False", "True", "False"], process.stderr
