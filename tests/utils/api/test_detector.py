"""`run` and `Detector`."""

import gc
import io
import json
import pickle
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np
import pillow_heif
import pytest
import torch
from PIL import AvifImagePlugin, Image

from detect import Detections, Detector, InputError, ModelError, UsageError, run
from tests import checkpoints
from tests.helpers import ONE_SQUARE, RED, TWO_SQUARES, make_scene, read_records, write_image, write_video
from utils.concurrency.cpu_limits import count_available_cores


@pytest.fixture(scope="module")
def detector(square_weights):
    return Detector(square_weights, imgsz=128, device="cpu")


def test_run_accepts_upstream_keywords(square_weights):
    write_image("in/a.png", TWO_SQUARES)
    summary = run(
        weights=Path(square_weights), source=Path("in"), data="data/coco128.yaml", imgsz=(128, 128), conf_thres=0.5,
        classes=[0, "blue"], per_class_conf={"blue": 1.0}, save_txt=True, project=Path("out"), device="cpu",
    )  # fmt: skip
    assert (summary.folder, summary.frames, summary.counts, summary.complete) == (Path("out/exp"), 1, {"red": 1}, True)
    assert Path("out/exp/labels/a.txt").exists()
    with pytest.raises(UsageError, match="conf-thres"):
        run(square_weights, "in", conf_thres=2)
    with pytest.raises(ModelError):
        run("missing.pt", "in")


def test_every_form_of_an_image_gives_the_same_columns(detector, start_http_server):
    rgb = Image.fromarray(ONE_SQUARE[..., ::-1])
    image_inputs = [
        write_image("a.png"),
        "a.png",
        f"{start_http_server()}/a.png",
        ONE_SQUARE,
        ONE_SQUARE / 255,
        ONE_SQUARE.astype(np.uint16) * 16,
        np.dstack([ONE_SQUARE, np.full_like(ONE_SQUARE[..., 0], 255)]),
    ]
    image_inputs += [rgb, rgb.convert("RGBA"), rgb.quantize(), rgb.convert("CMYK"), np.asfortranarray(ONE_SQUARE)]
    tensor, data = torch.from_numpy(np.array(rgb)), Path("a.png").read_bytes()
    image_inputs += [tensor, tensor.permute(2, 0, 1), (tensor.permute(2, 0, 1) / 255).bfloat16().requires_grad_()]
    image_inputs += [data, bytearray(data), memoryview(data), io.BytesIO(data)]
    before = ONE_SQUARE.copy()
    for detections in [*map(detector, image_inputs), *detector(image_inputs)]:
        assert (detections.xyxy.tolist(), detections.class_id.tolist(), detections.name) == (
            [[20, 36, 52, 68]],
            [0],
            ["red"],
        )
    assert np.array_equal(ONE_SQUARE, before)
    for batch in (np.stack([ONE_SQUARE, ONE_SQUARE]), torch.stack([tensor, tensor]).permute(0, 3, 1, 2)):
        assert [detections.name for detections in detector(batch)] == [["red"], ["red"]]
    assert detector([]) == [] and len(detector(ONE_SQUARE[..., 0])) == 0


def test_detections_can_be_indexed(detector):
    detections = detector(TWO_SQUARES)
    assert detections[detections.class_id == 2].counts() == {"blue": 1}
    assert detections[0].xyxy.shape == (1, 4)
    assert (detections[detections.name == "blue"].name, detections[detections.name != "blue"].name) == (
        ["blue"],
        ["red"],
    )
    assert len(detections[detections.name == "cat"]) == 0


def test_names_are_indexed_like_the_other_columns(detector):
    detections = detector(TWO_SQUARES)
    first, second = detections.name
    assert detections.name[detections.class_id == 2] == ["blue"] and detections.name[detections.confidence > 1] == []
    assert detections.name[[1, 0]] == detections.name[np.array([1, 0])] == detections.name[::-1] == [second, first]
    assert (detections.name[0], detections.name[np.int64(-1)]) == (first, second)
    assert (detections.name[:1] == first).tolist() == [True]
    assert detections[:0].name[detections[:0].confidence > 0.5] == []


def test_invalid_call_errors_suggest_the_correct_call(detector, square_weights):
    with pytest.raises(AttributeError, match=r"write Detector\(conf_thres=0.8\)"):
        detector.conf = 0.8
    with pytest.raises(AttributeError, match=r"write Detector\(classes=\[0\]\)"):
        detector.classes = [0]
    with pytest.raises(UsageError, match="detector.stream"):
        Detector(square_weights, device="cpu", track=True)(ONE_SQUARE)
    with pytest.raises(TypeError, match=r"write detector.stream\(source, track="):
        detector(ONE_SQUARE, track=True)
    with pytest.raises(TypeError, match=r"write Detector\(half="):
        detector.stream([ONE_SQUARE], half=True)
    with pytest.raises(TypeError, match="did you mean 'conf_thres'"):
        detector(ONE_SQUARE, conf=0.5)
    with pytest.raises(UsageError, match='no class "cat"'):
        detector.stream([ONE_SQUARE], classes="cat")
    with write_image("a.png").open() as file, pytest.raises(TypeError, match='"rb"'):
        detector(file)
    for frames in (ONE_SQUARE, Image.fromarray(ONE_SQUARE), b"bytes", io.BytesIO(), None):
        with pytest.raises(TypeError, match=r"write detector\(image\)"):
            detector.stream(frames)
    with pytest.raises(TypeError, match="make one in each worker"):
        pickle.dumps(detector)


@pytest.mark.parametrize(
    ("name", "expected_hint"),
    [("confidence", "conf_thres=0.8"), ("multi_label", "one class"), ("names", "data='names.yaml'")],
)
def test_setting_option_attribute_raises_unless_defined_by_subclass(detector, square_weights, name, expected_hint):
    class CustomDetector(Detector):
        def __init__(self):
            super().__init__(square_weights, imgsz=128, device="cpu")
            setattr(self, name, 0.8)

    with pytest.raises(AttributeError, match=expected_hint):
        setattr(detector, name, 0.8)
    assert getattr(CustomDetector(), name) == 0.8


@pytest.mark.parametrize("call", [Detector, run])
@pytest.mark.parametrize(
    ("keyword", "expected_suffix"),
    [("conf", "mean 'conf_thres'?"), ("iou_thresh", "mean 'iou_thres'?"), ("multi_label", "one class"), ("x", "'x'")],
)
def test_unknown_keyword_error_suggests_an_option(square_weights, call, keyword, expected_suffix):
    with pytest.raises(TypeError) as raised:
        call(square_weights, **{keyword: 0.8})
    assert str(raised.value).endswith(expected_suffix)


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [1, 8])
def test_abandoned_stream_is_freed_without_gc(square_weights, batch_size):
    detector = Detector(square_weights, imgsz=128, device="cpu", batch_size=batch_size)

    def count_live_objects():
        return sum(
            type(instance).__name__ in ("Result", "StreamResult", "Frame", "FrameReader")
            for instance in gc.get_objects()
        )

    write_video("clip.mp4", [ONE_SQUARE] * 150)
    gc.collect(), gc.disable()
    try:
        before = count_live_objects()
        for _ in range(20):
            next(detector.stream("clip.mp4"))
        assert count_live_objects() == before
    finally:
        gc.enable()


def test_input_error_identifies_the_image(detector):
    Path("bad.jpg").write_text("no")
    with pytest.raises(InputError, match="bad.jpg: not an image"):
        detector([ONE_SQUARE, "bad.jpg"])
    with pytest.raises(InputError, match="image 1 of the list: not an image"):
        detector([ONE_SQUARE, b"no"])
    with pytest.raises(InputError, match="channels"):
        detector(np.zeros((3, 64, 64), np.uint8))


def test_stream_is_lazy_and_leaks_no_threads(detector):
    write_video("clip.mp4", [ONE_SQUARE] * 300)
    threads, opencv_threads = threading.active_count(), cv2.getNumThreads()
    stream = detector.stream("clip.mp4")
    first, second = next(stream), next(stream)
    stream.close()
    assert (first.frame, second.frame, second.time) == (0, 1, pytest.approx(1 / 30))
    assert first.detections.name == ["red"] and first.image.shape == ONE_SQUARE.shape
    assert (threading.active_count(), cv2.getNumThreads()) == (threads, opencv_threads)
    assert not Path("runs").exists()


def test_stream_continues_after_unreadable_file(detector):
    results = list(detector.stream([write_image("b.png"), "missing.png", write_image("a.png", make_scene())]))
    assert [(len(result.detections), result.error) for result in results] == [
        (1, None),
        (0, "No such file or directory"),
        (0, None),
    ]


def test_many_threads_may_share_a_detector(detector):
    with ThreadPoolExecutor(8) as pool:
        assert [len(detections) for detections in pool.map(detector, [ONE_SQUARE, TWO_SQUARES, make_scene()] * 30)] == [
            1,
            2,
            0,
        ] * 30


def test_per_call_options_are_isolated_between_threads(square_weights):
    # The red square scores below the detector's `conf_thres`.
    low_score_image = make_scene((20, 36, (0, 0, 150)), (84, 76, (255, 0, 0)))
    detector = Detector(square_weights, imgsz=128, device="cpu", conf_thres=0.9, batch_size=4)
    cases = [({}, ["blue"]), ({"conf_thres": 0.05}, ["blue", "red"]), ({"conf_thres": 0.05, "classes": "red"}, ["red"])]
    cases += [({"conf_thres": 0.05, "max_det": 1}, ["blue"]), ({"roi": [0, 0, 0.5, 0.5]}, [])]
    with ThreadPoolExecutor(5) as pool:
        assert all(pool.map(lambda case: detector(low_score_image, **case[0]).name == case[1], cases * 10))
    assert [
        result.detections.name for result in detector.stream([low_score_image] * 2, conf_thres=0.05, classes=[0])
    ] == [["red"]] * 2


MOVING_FRAMES = [make_scene((20 + 8 * (n // 3), 36, RED)) for n in range(24)]


@pytest.mark.parametrize(
    "convert_frames", [list, iter, np.stack, lambda frames: map(Image.fromarray, np.flip(frames, 3))]
)
def test_any_iterable_of_frames_is_tracked_as_a_video_is(detector, convert_frames):
    results = list(detector.stream(convert_frames(MOVING_FRAMES), count_line=[0.5, 0, 0.5, 1], fps=10))
    assert [(result.frame, result.time) for result in results] == [(n, pytest.approx(n / 10)) for n in range(24)]
    assert len({int(track) for result in results[5:] for track in result.detections.track_id}) == 1
    assert [counts for line in results[-1].crossings.values() for counts in line.values()] == [{"red": 1}]


def test_a_generator_is_read_on_the_callers_thread_one_frame_at_a_time(detector):
    buffer, reader_threads = ONE_SQUARE.copy(), []

    def generate_frames():
        for image in (ONE_SQUARE, ONE_SQUARE, TWO_SQUARES, make_scene()):
            buffer[:] = image
            reader_threads.append(threading.current_thread())
            yield buffer

    results = []
    for result in detector.stream(generate_frames(), skip_still=True):
        results.append(result)
        assert reader_threads == [threading.current_thread()] * len(results)
    assert [(len(result.detections), result.reused) for result in results] == [
        (1, False),
        (1, True),
        (2, False),
        (0, False),
    ]
    assert np.array_equal(results[0].image, ONE_SQUARE)
    assert [result.frame for result in detector.stream(iter(MOVING_FRAMES), vid_stride=2, max_frames=3)] == [1, 3, 5]
    assert list(detector.stream([])) == list(detector.stream(iter([]))) == []


def test_generator_paths_are_images_or_with_fps_one_video(detector):
    paths = [write_image(f"in/{n}.png", image) for n, image in enumerate(MOVING_FRAMES[:3])]
    assert [result.source for result in detector.stream(iter(paths))] == [str(path.absolute()) for path in paths]
    assert [result.time for result in detector.stream("in", fps=2)] == [0, 0.5, 1]


def test_plot_equals_saved_image(detector, square_weights):
    run(square_weights, write_image("a.png", TWO_SQUARES), imgsz=128, device="cpu", save_json=True)
    saved, before = cv2.imread("runs/detect/exp/a.png"), TWO_SQUARES.copy()
    plots = [detector(source).plot() for source in ("a.png", TWO_SQUARES, Path("a.png").read_bytes())]
    plots += [detector([TWO_SQUARES, "a.png"])[n].plot() for n in (0, 1)] + [next(detector.stream("a.png")).plot()]
    detections = pickle.loads(pickle.dumps(detector("a.png")))
    assert all(np.array_equal(plot, saved) for plot in [*plots, detections.plot(), detections.plot(TWO_SQUARES)])
    assert np.array_equal(TWO_SQUARES, before) and np.array_equal(detections[:0].plot(), TWO_SQUARES)
    assert not np.array_equal(detections.plot(hide_labels=True), saved)
    assert detections.to_dict() == {key: read_records()[0][key] for key in ("width", "height", "detections", "counts")}
    with pytest.raises(UsageError, match="shape"):
        detections.plot(TWO_SQUARES[:64])


def test_only_recent_images_are_retained_for_notebooks(detector):
    first, *_, last = [detector(TWO_SQUARES.copy()) for _ in range(8)]
    preview = cv2.imdecode(np.frombuffer(last._repr_jpeg_(), np.uint8), cv2.IMREAD_COLOR)
    assert np.abs(preview.astype(int) - last.plot()).mean() < np.abs(preview.astype(int) - TWO_SQUARES).mean() / 2
    assert first._repr_jpeg_() is None
    with pytest.raises(UsageError, match=r"write detections.plot\(image\)"):
        first.plot()


def test_with_blur_no_result_shows_an_original(square_weights):
    detector = Detector(square_weights, imgsz=128, device="cpu", blur=True)
    assert detector(ONE_SQUARE)._repr_jpeg_() is None
    (result,) = detector.stream(iter([source_image := ONE_SQUARE.copy()]))
    assert not (result.plot()[36:68, 20:52] == RED).all(2).any() and np.array_equal(source_image, ONE_SQUARE)


@pytest.mark.parametrize(
    ("name", "column"),
    [("v8n", "x1"), ("v8n-seg", "mask"), ("v8n-pose", "keypoints"), ("v8n-obb", "corners"), ("11n-cls-pets", "name")],
)
def test_every_task_converts_and_plots(testdata, name, column):
    image_path = testdata / ("aerial/P1888.png" if "obb" in name else "coco/images/000000001000.jpg")
    detector = Detector(testdata / f"trained/yolo{name}.pt", imgsz=640 if "obb" in name else 160, device="cpu")
    all_detections = detector(image_path)
    assert (
        isinstance(all_detections, Detections)
        and len(all_detections)
        and not np.array_equal(all_detections.plot(), cv2.imread(str(image_path)))
    )
    for detections in (
        all_detections,
        all_detections[:0],
        detector(make_scene(), conf_thres=1),
        pickle.loads(pickle.dumps(all_detections[0])),
    ):
        table, converted = detections.to_pandas(), detections.to_supervision()
        assert len(table[column]) == len(converted) == len(json.loads(json.dumps(detections.to_dict()))["detections"])
        assert table["name"].tolist() == converted.data["class_name"].tolist() == detections.name
        assert np.array_equal(table[["x1", "y1", "x2", "y2"]], converted.xyxy)
        assert detections.masks is None or converted.mask.sum((1, 2)).tolist() == table["area"].tolist()


def test_thread_limits_are_restored_after_overlapping_streams(square_weights):
    def get_thread_limits():
        return cv2.getNumThreads(), pillow_heif.options.DECODE_THREADS, AvifImagePlugin.DEFAULT_MAX_THREADS

    if count_available_cores() < 2:
        pytest.skip("one core cannot be limited_detector")
    before, limited_detector = get_thread_limits(), Detector(square_weights, imgsz=128, device="cpu", threads=1)
    streams = [limited_detector.stream([write_image("a.png"), write_image("b.png")]) for _ in range(2)]
    for stream in streams:
        next(stream)
    streams[0].close()
    assert get_thread_limits() == (1, 1, 1)
    streams[1].close()
    assert get_thread_limits() == before


def test_downloaded_video_is_deleted_after_processing(detector, start_http_server, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(temporary := Path("temporary").absolute()))
    temporary.mkdir()
    write_video("clip.mp4", [ONE_SQUARE] * 40)
    url = start_http_server()
    file_counts = [
        len(list(temporary.glob("*/*"))) for _ in detector.stream([f"{url}/clip.mp4?v={n}" for n in range(6)])
    ]
    assert len(file_counts) == 240 and max(file_counts) < 4


def test_run_reloads_replaced_weights():
    write_image("a.png")
    for bias, counts in ((-14, {"red": 1}), (-99, {})):
        checkpoints.save_checkpoint({"model": checkpoints.build_square_detector(bias=bias)}, "best.pt")
        assert [run("best.pt", "a.png", imgsz=128, device="cpu").counts for _ in range(2)] == [counts] * 2


def test_plot_rejects_a_file_that_has_changed(detector):
    detections, _ = detector([write_image("snapshot.png", TWO_SQUARES), ONE_SQUARE])  # a batch keeps no pixels
    write_image("snapshot.png", ONE_SQUARE)
    with pytest.raises(UsageError, match=r"snapshot\.png has changed"):
        detections.plot()
    assert np.array_equal(detections.plot(TWO_SQUARES), detector(TWO_SQUARES).plot())
