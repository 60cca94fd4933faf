"""The engine, with inputs that arrive while it runs, and the columns that pass through it."""

import threading

import numpy as np
import pytest

from detect import Detections, Options, load_model
from models.prediction import Prediction
from tests.helpers import ONE_SQUARE, TWO_SQUARES, write_image, write_video
from utils.engine.engine import Engine
from utils.sources.discovery import list_inputs
from utils.sources.reader import FrameReader


@pytest.fixture(params=[1, 8])
def engine(square_weights, request):
    options = Options(square_weights, imgsz=128, device="cpu", batch_size=request.param)
    return Engine(load_model(options, 2), options)


def test_inputs_can_be_added_during_a_run(engine):
    with FrameReader(engine.options, engine.cpu_limiter) as reader:
        results = engine.run(reader, 2, lambda result: len(result.detections))
        for path, expected in (
            (write_image("a.png"), [1]),
            (write_video("v.mp4", [TWO_SQUARES, ONE_SQUARE]), [2, 1]),
            (write_image("b.png", TWO_SQUARES), [2]),
        ):
            threading.Timer(0.05, reader.add_inputs, [list_inputs(str(path)).inputs]).start()
            assert [next(results)[1] for _ in expected] == expected
        reader.add_inputs([], is_last=True)
        assert list(results) == []


def test_closing_an_idle_stream_joins_its_threads(engine):
    threads = threading.active_count()
    with FrameReader(engine.options, engine.cpu_limiter) as reader:
        reader.add_inputs(list_inputs(str(write_image("a.png"))).inputs)
        results = engine.run(reader, 2, lambda result: None)
        next(results), results.close()
        assert threading.active_count() <= threads


def test_columns_of_unequal_length_are_rejected():
    with pytest.raises(ValueError, match="'boxes': 2, 'objectness': 3"):
        Prediction(np.zeros((2, 4)), np.zeros(3), np.zeros((2, 80)))
    with pytest.raises(ValueError, match="'track_id': 1"):
        Detections(np.zeros((2, 4)), np.zeros(2), np.zeros(2), ["a"], track_id=np.zeros(1))
