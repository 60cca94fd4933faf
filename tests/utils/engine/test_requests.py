"""`Engine.submit`: per-request options, shared batches, cancellation and the bounded queue."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

from detect import Detector, Options, UsageError, load_model
from models.families.yolo.model import YoloModel
from tests.helpers import ONE_SQUARE, TWO_SQUARES, wait_until
from utils.concurrency.cpu_limits import CpuLimiter, resolve_thread_count
from utils.concurrency.scheduler import Scheduler
from utils.concurrency.task_queue import QueueFullError
from utils.engine import engine as engine_module
from utils.engine.engine import Engine, Request
from utils.sources.still_images import image_to_frame


@pytest.fixture
def blocked_model(monkeypatch):
    """Passes wait for `release.set()`. `batch_sizes` has an entry for each pass that has started."""
    state, predict = type("State", (), {"release": threading.Event(), "batch_sizes": []}), YoloModel.predict

    def wait_and_predict(model, contexts, images, min_score):
        if images.shape[1] == 128:  # and not the trial run
            state.batch_sizes.append(len(images))
            assert state.release.wait(60)
        return predict(model, contexts, images, min_score)

    monkeypatch.setattr(YoloModel, "predict", wait_and_predict)
    yield state
    state.release.set()


@pytest.fixture
def engine(square_weights, monkeypatch):
    monkeypatch.setattr(engine_module, "MAX_PENDING_REQUESTS", 16)
    options = Options(square_weights, imgsz=128, device="cpu", batch_size=8, threads=1)
    engine = Engine(load_model(options), options)
    with closing(engine.scheduler):
        yield engine


def submit_image(engine, image=TWO_SQUARES, **overrides):
    converted = tuple((name, Options.convert_value(name, value)) for name, value in overrides.items())
    return engine.submit(Request(image_to_frame(image, engine.options), converted))


def test_requests_with_different_options_share_a_batch(engine, blocked_model):
    futures = [submit_image(engine)]
    wait_until(lambda: blocked_model.batch_sizes)
    engine.cpu_limiter._semaphore.release(8)  # the blocked pass holds the only core
    futures += [submit_image(engine, conf_thres=0.1 * n, max_det=1 + n % 2) for n in range(1, 5)]
    futures.append(submit_image(engine, conf_thres=1))
    with engine.scheduler.acquire_batcher(1) as batcher:
        wait_until(lambda: len(batcher._pending) == 5)
    blocked_model.release.set()
    assert [len(future.result(60).detections) for future in futures] == [2, 2, 1, 2, 1, 0]
    assert blocked_model.batch_sizes == [1, 5]


def test_full_queue_rejects_and_canceling_frees_a_slot(engine, blocked_model):
    futures = []
    for _ in range(16):  # as many as run at once
        futures.append(submit_image(engine))
        wait_until(futures[-1].running)
    futures += [submit_image(engine) for _ in range(16)]
    with pytest.raises(QueueFullError, match="16 requests"):
        submit_image(engine)
    assert futures.pop().cancel()
    futures.append(submit_image(engine))
    blocked_model.release.set()
    assert [len(future.result(60).detections) for future in futures] == [2] * 32
    assert sum(blocked_model.batch_sizes) == 32


def test_invalid_option_raises_immediately_and_corrupt_image_fails_only_its_request(engine):
    with pytest.raises(UsageError, match="unicorn"):
        submit_image(engine, classes=["unicorn"])
    corrupt_request, valid_request = submit_image(engine, b"no image"), submit_image(engine, ONE_SQUARE)
    assert "not an image" in corrupt_request.result(60).error and len(valid_request.result(60).detections) == 1


def test_canceling_a_waiting_batch_leaves_the_session_running():
    started, release = threading.Event(), threading.Event()

    class Model:
        def get_session_count(self, concurrency):
            return 1

        def open_sessions(self, session_count):
            return [lambda images, min_score: [started.set(), release.wait(60), min_score][-1:]]

    with Scheduler(Model(), CpuLimiter(None), 1, False).acquire_batcher(1) as batcher:
        first, canceled, last = (batcher.submit(np.zeros((1, 1)), score) for score in (0.1, 0.2, 0.3))
        assert started.wait(60) and canceled.cancel()
        release.set()
        assert (first.result(60)[0], last.result(60)[0]) == ([0.1], [0.3])


@pytest.mark.skipif(resolve_thread_count(None) < 2, reason="needs two cores")
def test_concurrent_detector_calls_run_on_separate_sessions(square_weights, blocked_model):
    detector = Detector(square_weights, imgsz=128, device="cpu", threads=2)
    with ThreadPoolExecutor(3) as pool:
        futures = [pool.submit(detector, TWO_SQUARES, conf_thres=0.1 * n) for n in range(1, 4)]
        wait_until(lambda: len(blocked_model.batch_sizes) >= 2)
        blocked_model.release.set()
        assert [len(future.result(60)) for future in futures] == [2] * 3


def test_warmup_checks_its_sizes_and_changes_no_result(square_weights):
    detector = Detector(square_weights, imgsz=128, device="cpu")
    detector.warmup((128, 128), (96, 128))
    assert len(detector(TWO_SQUARES)) == 2
    with pytest.raises(ValueError, match=r"positive \(height, width\), got \(0, 5\)"):
        detector.warmup((0, 5))
