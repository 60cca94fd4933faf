"""The GPU paths against the NumPy ones: on the CPU, and on a GPU if there is one."""

import io
from pathlib import Path

import av
import cv2
import numpy as np
import pytest
import torch
from PIL import Image

from detect import Detector, UsageError, run
from models.backends.accelerator import DevicePrototypes, TorchAccelerator
from models.backends.torch_ops import FusedKernels
from tests.helpers import ONE_SQUARE, RED, TWO_SQUARES, make_scene, read_records, write_video
from tests.models.backends.fakes import GPU_MARKS
from utils.concurrency.ordered_map import skip_reservation
from utils.engine import fast_paths
from utils.engine.image_batch import ImageBatch
from utils.postprocess.views import View
from utils.preprocess.letterbox import Letterbox
from utils.sources.images.baseline_jpeg import inspect_jpeg
from utils.sources.video import colors


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=GPU_MARKS)])
def device(request):
    return request.param


@pytest.fixture
def accelerator(device):
    return TorchAccelerator(torch.device(device), torch.float32, FusedKernels())


@pytest.fixture
def model_options(square_weights, device):
    return {"weights": square_weights, "imgsz": 128, "device": device, "backend": "torch", "batch_size": 8}


@pytest.fixture
def select_paths(monkeypatch):
    return lambda names: monkeypatch.setenv(fast_paths.FAST_PATHS_ENV_VAR, names)


@pytest.fixture
def device_batch_sizes(monkeypatch):
    """The size of each batch that was letterboxed on the device."""
    sizes, letterbox = [], TorchAccelerator.letterbox
    monkeypatch.setattr(TorchAccelerator, "letterbox", lambda *args: sizes.append(len(args[1])) or letterbox(*args))
    return sizes


def encode_jpeg(image, orientation=1, mode="RGB", **options):
    exif, file = Image.Exif(), io.BytesIO()
    exif[0x0112] = orientation
    Image.fromarray(image[..., ::-1]).convert(mode).save(file, "JPEG", exif=exif, quality=95, **options)
    return file.getvalue()


def add_noise(image):
    return cv2.add(image, np.random.default_rng(0).integers(0, 9, image.shape, np.uint8))


def assert_same_records(actual, expected):
    assert len(actual) == len(expected) > 0
    for actual_record, reference in zip(actual, expected, strict=True):
        boxes, reference_boxes = (
            [[*detection["box"], detection["class"]] for detection in y.pop("detections", [])]
            for y in (actual_record, reference)
        )
        np.testing.assert_allclose(sorted(boxes), sorted(reference_boxes), atol=1)
        assert actual_record == reference


@pytest.mark.parametrize("seed", range(5))
def test_letterboxing_matches_opencv_within_one_level(accelerator, seed):
    random = np.random.default_rng(seed)
    sizes = [tuple(size) for size in random.integers(1, 300, (5, 2)).tolist() for _ in range(2)] + [(96, 128)]
    images = [random.integers(256, size=(*size, 3), dtype=np.uint8) for size in sizes]
    views = [View((0, 0, size[1], size[0]), Letterbox.fit_inside(size, (96, 128))) for size in sizes]
    tensors = [torch.from_numpy(image[..., ::-1].copy()).permute(2, 0, 1).to(accelerator.device) for image in images]
    batch = ImageBatch(tensors, accelerator)
    difference = batch.letterbox(views).numpy(force=True).astype(int) - ImageBatch(images).letterbox(views)
    assert np.abs(difference).max() <= 1
    assert all(map(np.array_equal, batch.to_host().images, images))
    assert (batch.color_order, batch.to_host().color_order) == ("RGB", "BGR")


@pytest.mark.parametrize("colorspace", [1, 2, 6])
@pytest.mark.parametrize("pixel_format", ["yuv420p", "yuvj420p"])
def test_yuv_conversion_matches_ffmpeg(accelerator, colorspace, pixel_format):
    planes = np.random.default_rng(0).integers(256, size=(96, 128), dtype=np.uint8)
    frame = av.VideoFrame.from_ndarray(planes, pixel_format)
    frame.colorspace = colorspace
    source = colors.get_yuv_source(frame)
    transform = fast_paths.compute_yuv_transform(source.colorspace, source.is_full_range)
    [actual] = accelerator.download_images(accelerator.convert_yuv420([source.planes], *transform))
    difference = np.abs(actual.astype(int) - colors.video_frame_to_bgr(frame, skip_reservation)[0])
    assert difference.max() <= 4 and difference.mean() < 1


def test_jpegs_of_every_orientation_and_layout_match_host_results(model_options, select_paths, device_batch_sizes):
    image = add_noise(make_scene((20, 36, RED), size=(96, 128)))
    files = {f"{n}": encode_jpeg(image, n, subsampling=n % 3) for n in range(1, 9)}
    files |= {"gray": encode_jpeg(image, mode="L"), "trailer": files["1"] + b"appended by a phone"}
    on_device_count, half = len(files), len(files["1"]) * 2 // 3
    files |= {"cmyk": encode_jpeg(image, mode="CMYK"), "progressive": encode_jpeg(image, progressive=True)}
    files |= {"truncated": files["1"][:half], "short_scan": files["1"][:half] + b"\xff\xd9", "text": b"no image"}
    Path("in").mkdir()
    for name, data in files.items():
        Path(f"in/{name}.jpg").write_bytes(data)
    summaries = []
    for paths in ("none", "jpeg"):
        select_paths(paths)
        summaries.append(run(source="in", save_json=True, name=paths, **model_options))
    assert summaries[0].failed == summaries[1].failed and len(summaries[0].failed) == 3
    assert_same_records(read_records("runs/detect/jpeg"), read_records("runs/detect/none"))
    assert sum(device_batch_sizes) == on_device_count + 1  # the first is also compared with the host's
    for name in map(str, range(1, 9)):
        assert cv2.PSNR(*(cv2.imread(f"runs/detect/{paths}/{name}.jpg") for paths in ("none", "jpeg"))) > 25


@pytest.mark.filterwarnings("ignore:::PIL")
@pytest.mark.parametrize("seed", range(3))
def test_inspecting_mutated_jpegs_never_raises(seed):
    random, original = np.random.default_rng(seed), encode_jpeg(ONE_SQUARE, 6)
    assert inspect_jpeg(original).orientation == 6
    for _ in range(300):
        data = bytearray(original[: random.integers(1, 2 * len(original))])
        data[random.integers(min(len(data), 700))] = random.integers(256)
        source = inspect_jpeg(bytes(data))
        assert source is None or (source.orientation in range(1, 9) and b"\xff\xd9" in data[source.scan_offset :])


def test_video_matches_host_results(model_options, select_paths, device_batch_sizes):
    write_video("clip.mp4", [ONE_SQUARE, TWO_SQUARES] * 10)
    for paths in ("none", "yuv"):
        select_paths(paths)
        run(source="clip.mp4", save_json=True, nosave=True, name=paths, **model_options)
    assert_same_records(read_records("runs/detect/yuv"), read_records("runs/detect/none"))
    assert sum(device_batch_sizes) == 20 + 1


@pytest.mark.parametrize("convert", [lambda x: x, lambda x: x.permute(2, 0, 1), lambda x: x.permute(2, 0, 1) / 255])
def test_a_tensor_stays_on_its_device(model_options, select_paths, device, convert, monkeypatch):
    select_paths("tensor")
    detector, tensor = Detector(**model_options), convert(torch.from_numpy(TWO_SQUARES[..., ::-1].copy()).to(device))
    expected = detector(TWO_SQUARES).xyxy
    detections = detector(tensor)  # the first is also compared with the host's
    with monkeypatch.context() as patch:
        patch.setattr("utils.sources.still_images._tensor_to_bgr", None)
        batch = [detector(tensor), *detector([tensor] * 3)]
    assert len(expected) == 2 and all(np.array_equal(result.xyxy, expected) for result in [detections, *batch])
    assert detections.plot().shape == TWO_SQUARES.shape


def test_masks_match_without_downloading_prototypes(testdata, device, select_paths, monkeypatch):
    weights, image_paths = testdata / "trained/yolov8n-seg.pt", sorted((testdata / "coco/images").iterdir())[:3]
    options = {"device": device, "backend": "torch", "batch_size": 2, "imgsz": 320}
    select_paths("none")
    expected = Detector(weights, **options)(image_paths)
    select_paths("masks")
    detector = Detector(weights, **options)
    assert len(detector(image_paths[0], tile=256).masks)  # merged tiles read the prototypes on the host
    monkeypatch.setattr(DevicePrototypes, "_array", None)
    for actual, reference in zip(detector(image_paths), expected, strict=True):
        assert len(reference) and (actual.full_masks() != reference.full_masks()).mean() < 1e-4


@pytest.mark.parametrize("failure_mode", ["differs", "raises"])
def test_failing_path_is_disabled_with_one_log_line(model_options, select_paths, monkeypatch, caplog, failure_mode):
    def convert(*arguments):
        if failure_mode == "raises":
            raise RuntimeError("no kernel image")
        return [255 - image for image in convert_yuv420(*arguments)]

    convert_yuv420 = TorchAccelerator.convert_yuv420
    monkeypatch.setattr(TorchAccelerator, "convert_yuv420", convert)
    select_paths("yuv")
    summary = run(source=write_video("clip.mp4", [ONE_SQUARE] * 60), nosave=True, **model_options)
    assert summary.counts == {"red": 60} and caplog.text.count("the GPU path 'yuv' is disabled") == 1


def test_an_unknown_path_name_is_rejected(model_options, select_paths):
    select_paths("jpeg,warp")
    with pytest.raises(UsageError, match="LOOKONCE_GPU_PATHS must be none or a list of jpeg"):
        Detector(**model_options)
