"""Device-independent ordering, batching, out-of-memory back-off and memory bounds."""

import gc
import itertools
import random
import threading
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from benchmarks.host import StubModel
from detect import Detector, Options, run
from models.families.yolo.model import YoloModel
from tests.cameras import make_mjpeg_handler
from tests.helpers import (
    ONE_SQUARE,
    RED,
    TWO_SQUARES,
    make_scene,
    read_output_files,
    read_records,
    write_image,
    write_video,
)
from utils.cli.job import DetectionJob
from utils.concurrency import bucketing, cpu_limits, ordered_map
from utils.concurrency.scheduler import Scheduler, run_ordered_map
from utils.sinks.video_encoder import VideoEncoder

SCENES = [make_scene((4 + 8 * (n % 7), 12, RED), size=[(96, 128), (128, 96), (128, 128)][n % 3]) for n in range(120)]
LEFT_EDGES = [4 + 8 * (n % 7) for n in range(120)]


@pytest.fixture
def batch_sizes(monkeypatch):
    """Record batch sizes. Slows the model so that batches form, and raises MemoryError above `capacity` images."""
    sizes, predict = type("BatchSizes", (list,), {"capacity": 99})(), YoloModel.predict

    def record_batch(model, contexts, images, *arguments):
        if len(images) > sizes.capacity:
            raise MemoryError("out of memory")
        time.sleep(0.02)
        sizes.append(len(images))
        return predict(model, contexts, images, *arguments)

    monkeypatch.setattr(YoloModel, "predict", record_batch)
    return sizes


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("capacity", [99, 3])
def test_batches_separate_shapes_and_preserve_order(square_weights, batch_sizes, backend, capacity):
    detector = Detector(square_weights, imgsz=128, device="cpu", backend=backend, batch_size=8)
    batch_sizes.clear()
    batch_sizes.capacity = capacity
    assert [detections.xyxy.tolist() for detections in detector(SCENES)] == [
        [[left, 12, left + 32, 44]] for left in LEFT_EDGES
    ]
    assert sum(batch_sizes) == len(SCENES) and 1 < max(batch_sizes) <= min(8, capacity)


def test_single_image_runs_immediately_and_out_of_memory_is_reported(square_weights, batch_sizes):
    assert len(Detector(square_weights, imgsz=128, device="cpu", batch_size=64)(ONE_SQUARE)) == 1
    write_image("a.png", ONE_SQUARE)
    run(square_weights, "a.png", device="cpu")
    batch_sizes.capacity = 0
    assert list(run(square_weights, "a.png", device="cpu").failed.values()) == ["out of memory"]


class FakeModel:
    """Returns its inputs, and records the batch size and thread of each forward pass."""

    def __init__(self, capacity=99):
        self.capacity, self.passes, self.failures = capacity, [], 0

    def get_session_count(self, concurrency):
        return 2

    def open_sessions(self, session_count):
        return [self.predict] * session_count

    def predict(self, images, min_score):
        if len(images) > self.capacity:
            self.failures += 1
            raise MemoryError("out of memory")
        self.passes.append((len(images), threading.current_thread()))
        return list(images)


def test_batch_size_shrinks_on_memory_error_and_recovers():
    model, images = FakeModel(capacity=5), np.arange(32)[:, None]
    with Scheduler(model, cpu_limits.CpuLimiter(None), 32, fixed_batch=False).acquire_batcher(2) as batcher:
        for _ in range(100):
            assert np.array_equal(batcher.submit(images, 0.25).result()[0], images)
        assert max(size for size, _ in model.passes) == 4 and model.failures <= 10
        model.capacity = 99
        for _ in range(200):
            batcher.submit(images, 0.25).result()
    assert model.passes[-1][0] == 32 and len({thread for _, thread in model.passes}) <= 2


def test_fixed_batch_size_is_never_halved():
    model = FakeModel(capacity=5)
    with Scheduler(model, cpu_limits.CpuLimiter(None), 8, fixed_batch=True).acquire_batcher(2) as batcher:
        assert [type(result) for result in batcher.submit(np.zeros((8, 1)), 0.25).result()[0]] == [MemoryError] * 8
    assert model.failures == 1


@pytest.mark.parametrize("thread_count", [1, None])
def test_video_fills_batches_and_runs_final_partial_batch(square_weights, batch_sizes, thread_count):
    write_video("clip.mp4", [ONE_SQUARE] * 85)
    detector = Detector(square_weights, imgsz=128, device="cpu", batch_size=8, threads=thread_count)
    batch_sizes.clear()
    assert [(result.frame, len(result.detections)) for result in detector.stream("clip.mp4")] == [
        (n, 1) for n in range(85)
    ]
    assert sum(batch_sizes) == 85 and len(batch_sizes) <= 13  # 11 unless the machine stalls


def test_camera_frames_do_not_wait_for_full_batch(square_weights, batch_sizes, start_http_server):
    stream = Detector(square_weights, imgsz=128, device="cpu", batch_size=32, max_frames=4).stream(
        start_http_server(make_mjpeg_handler(frame_rate=5))
    )
    assert [len(result.detections) for result in stream] == [1] * 4 and max(batch_sizes) <= 2


@pytest.mark.slow
def test_directory_of_mixed_shapes_fills_batches(testdata, monkeypatch):
    for limit in ("MAX_BUCKET_AGE_SECONDS", "IDLE_POLLS_BEFORE_FLUSH"):  # independent of machine load
        monkeypatch.setattr(bucketing, limit, 1000)
    image_paths = sorted((testdata / "coco/images").iterdir())
    Path("in").mkdir()
    for index in range(2048):
        Path(f"in/{index:04}.jpg").symlink_to(image_paths[index % len(image_paths)])
    model = StubModel()
    summary = DetectionJob(Options(source="in", nosave=True, save_json=True), lambda options, concurrency: model).run()
    assert summary.frames == 2048 and np.mean(model.batch_sizes) >= 24
    assert [Path(record["source"]).stem for record in read_records()] == [f"{index:04}" for index in range(2048)]


@pytest.mark.parametrize("seed", range(20))
def test_bucketer_delivers_all_items_within_memory_bounds(seed, monkeypatch):
    monkeypatch.setattr(bucketing, "MAX_BUFFERED_BYTES", 300)
    monkeypatch.setattr(bucketing, "MAX_BUCKET_BYTES", 150)
    rng, bucketer, delivered = random.Random(seed), bucketing.ShapeBucketer(lambda: 4), []
    shapes = rng.choices([None, *range(9)], [1, 50, 30, *[1] * 7], k=1500)

    def iter_chunks():
        for index, shape in enumerate(shapes):
            assert bucketer.buffered_bytes <= 300 and index - len(delivered) <= (40 + 4 if seed % 2 else 257)
            yield [bucketing.BucketItem(index, shape, rng.choice([10, 10, 10, 90]), retains_memory=seed % 2)]

    def iter_bucket_items():
        for bucket in bucketer.iter_buckets(iter_chunks()):
            assert len(bucket.items) <= 4 and len({shapes[index] for index in bucket.items.values()}) == 1
            yield bucket.items

    for ready in bucketing.restore_order(iter_bucket_items()):
        delivered += ready
    assert delivered == list(range(1500))


@pytest.mark.parametrize(
    "options", [[], ["--agnostic-nms", "--max-det", 1], ["--nms-method", "soft", "--roi", "0,0,1,.6"]]
)
def test_output_files_do_not_depend_on_batch_size(run_detect_cli, options):
    for index, image in enumerate([TWO_SQUARES, *SCENES[:40], make_scene(), TWO_SQUARES]):
        write_image(f"in/{index}.png", image)
    write_image("in/17.png").write_text("corrupt"), write_video("in/v.mp4", [ONE_SQUARE, TWO_SQUARES] * 9)
    for size in (1, 8):
        save_flags = ["--save-txt", "--save-csv", "--save-crop", "--name", size, "--batch-size", size]
        run_detect_cli("--source", "in", *save_flags, *options, expected_status=1)
    assert read_output_files("runs/detect/1") == read_output_files("runs/detect/8")


@pytest.mark.slow
def test_real_model_boxes_do_not_depend_on_batch_contents(testdata, yolov5n):
    image_paths = sorted((testdata / "coco/images").iterdir())[:24]
    unbatched, batched = (Detector(yolov5n, device="cpu", backend="torch", batch_size=n)(image_paths) for n in (1, 8))
    for a, b in zip(unbatched, batched, strict=True):
        np.testing.assert_allclose(a.confidence, b.confidence, atol=1e-4)
        np.testing.assert_allclose(a.xyxy, b.xyxy, atol=1)


@pytest.mark.parametrize("seed", range(5))
def test_ordered_map_preserves_order_and_bounds_reserved_bytes(seed, monkeypatch):
    monkeypatch.setattr(ordered_map, "MAX_PREFETCH_BYTES", 100)
    rng, reserved, delivered = random.Random(seed), {}, []
    sizes = [rng.choice([1, 40, 500]) for _ in range(200)]

    def process_item(index, reserve):
        time.sleep(rng.random() / 1000)
        reserve(sizes[index])
        reserved[index] = sizes[index]
        assert index - len(delivered) <= 17
        return index

    for index in run_ordered_map(ordered_map.OrderedParallelMap(process_item, range(200), 17), 8):
        assert sum(list(reserved.values())) - sizes[index] <= 100
        delivered.append(index)
        del reserved[index]
    assert delivered == list(range(200))


def test_ordered_map_raises_after_earlier_results_and_stops_workers():
    thread_count, results = threading.active_count(), []
    with pytest.raises(ZeroDivisionError):
        results.extend(
            run_ordered_map(ordered_map.OrderedParallelMap(lambda n, reserve: 6 // (3 - n), range(1000), 9), 4)
        )
    assert results == [2, 3, 6] and threading.active_count() == thread_count


@pytest.mark.slow
def test_memory_is_constant_with_slow_encoder(square_weights, monkeypatch):
    write_video("clip.mp4", [make_scene((4, 4, RED), size=(64, 64))] * 2000, preset="ultrafast")
    sizes, frames, add_frame = [], itertools.count(), VideoEncoder.add_frame

    def add_frame_slowly(*arguments):
        time.sleep(0.002)
        if next(frames) % 100 == 0:
            gc.collect()  # empties Python's free lists, which take 2,000 frames to fill
            sizes.append(tracemalloc.get_traced_memory()[0])
        add_frame(*arguments)

    monkeypatch.setattr(VideoEncoder, "add_frame", add_frame_slowly)
    tracemalloc.start()
    try:
        with open("log", "w") as log:
            monkeypatch.setattr("sys.stdout", log)
            run(square_weights, "clip.mp4", imgsz=64, device="cpu", save_json=True, save_txt=True)
    finally:
        tracemalloc.stop()
    assert abs(np.median(sizes[-5:]) - np.median(sizes[2:7])) < 100_000


@pytest.mark.parametrize(
    ("membership", "files", "quota"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 1.5),
        ("0::/a/b", {"a/cpu.max": "200000 100000", "a/b/cpu.max": "max 100000"}, 2),
        ("3:cpu,cpuacct:/docker/x", {"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 4),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, float("inf")),
    ],
)
def test_read_cgroup_cpu_quota(membership, files, quota):
    for name, text in (files | {"membership": membership}).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text + "\n")
    assert cpu_limits.read_cgroup_cpu_quota(Path(), Path("membership")) == quota
