"""--int8. Each calibration starts NNCF, which takes seconds, so tests share them."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import detect as lookonce
from tests import checkpoints
from tests.helpers import (
    BLUE,
    GREEN,
    RED,
    ROOT,
    TWO_SQUARES,
    assert_usage_error,
    make_scene,
    read_records,
    run_cli,
    write_image,
    write_video,
)
from utils.postprocess.masks import Mask
from utils.quantization.calibration import SAMPLE_IMAGE_COUNT, read_calibration_images, sample_files
from utils.quantization.record import Calibration, DetectionAgreement
from utils.sources.discovery import list_inputs
from utils.sources.frame import InputItem

RUN_DIRECTORY = Path("runs/detect/exp")
FIXTURE = ROOT / "tests/formats/calibration-1.json"


def write_scenes(directory, count=10, color=None):
    for index in range(count):
        write_image(
            Path(directory, f"{index}.png"),
            make_scene((4 + 8 * (index % 10), 36, color or (RED, GREEN, BLUE)[index % 3])),
        )
    return directory


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    return write_scenes(tmp_path_factory.mktemp("photos"))


@pytest.fixture
def run(square_weights):
    def run_and_read_manifest(source, weights=square_weights, **options):
        directory = lookonce.run(weights, source, imgsz=128, device="cpu", int8=True, save_json=True, **options).folder
        return json.loads((directory / "run.json").read_text())

    return run_and_read_manifest


def test_calibration_writes_only_to_cache_and_later_runs_reuse_it(
    run_detect_cli, model_arguments, image_directory, tmp_path
):
    home, scratch = tmp_path / "home", tmp_path / "scratch"
    home.mkdir(), scratch.mkdir()
    private = {"HOME": str(home), "TMPDIR": str(scratch), "LOOKONCE_CACHE": str(tmp_path / "cache")}
    environment = {name: x for name, x in os.environ.items() if name != "CI" and "OPTOUT" not in name} | private
    process = run_detect_cli("--source", image_directory, "--int8", "--save-json", env=environment)
    assert "on 5 other images it kept 5 of fp32's 5 boxes" in process.stdout and "int8 on CPU" in process.stdout
    assert not process.stderr and not list(home.iterdir()) and not list(scratch.iterdir())
    assert [len(record["detections"]) for record in read_records()] == [1] * 10

    program = (
        f"import sys; sys.path.append({str(ROOT)!r}); import detect, utils.quantization.selection as c; "
        "del c.calibrate_model;"
        "import models.backends.openvino_runtime as r; del r.OpenVinoRuntime._build_optimized_network;"
        "sys.exit(detect.main() or bool({'nncf', 'torch'} & set(sys.modules)))"
    )
    arguments = map(str, (*model_arguments, "--source", image_directory, "--int8", "--save-json"))
    subprocess.run([sys.executable, "-c", program, *arguments], env=environment, check=True, capture_output=True)
    assert read_records("runs/detect/exp2") == read_records()


@pytest.mark.slow
def test_calibration_is_per_source_and_kept_on_resume(run, image_directory, monkeypatch):
    first = run(image_directory)["calibration"]
    stopped = run(write_scenes("dim", color=(0, 0, 230)), max_frames=4, name="dim")["calibration"]
    assert (first["source"], stopped["source"]) == (str(image_directory), os.path.abspath("dim"))
    assert first["id"] != stopped["id"] and run(image_directory)["calibration"] == first

    for index in range(20):
        write_image(f"dim/new{index}.png", TWO_SQUARES)
    monkeypatch.setenv("LOOKONCE_CACHE", os.path.abspath("empty"))
    resumed = run("dim", resume=True, name="dim")
    assert resumed["calibration"] == stopped and len(read_records("runs/detect/dim")) == 30

    shutil.copy(RUN_DIRECTORY / "calibration.json", "runs/detect/dim")
    with pytest.raises(lookonce.UsageError, match="cannot resume: calibration.json is missing or replaced"):
        run("dim", resume=True, name="dim")


@pytest.mark.slow
def test_runs_sharing_a_directory_keep_their_calibrations(run, image_directory):
    first = run(image_directory, max_frames=4)["calibration"]
    second = run(write_scenes("dim", color=(0, 0, 230)), exist_ok=True)["calibration"]
    assert Calibration.from_file(RUN_DIRECTORY / f"calibration~{first['id']}.json").id == first["id"] != second["id"]
    assert run(image_directory, resume=True)["calibration"] == first


@pytest.mark.slow
def test_ray_workers_and_detectors_take_a_runs_calibration(
    run, run_detect_cli, square_weights, image_directory, tmp_path
):
    first = run(image_directory)["calibration"]
    empty = os.environ | {"LOOKONCE_CACHE": str(tmp_path / "empty")}
    stored = RUN_DIRECTORY / "calibration.json"
    process = run_detect_cli(
        "--source", image_directory, "--int8", "--calibrate", stored, "--save-json", "--ray", "--threads", 1, env=empty
    )
    assert "int8 on CPU, 1 Ray worker" in process.stdout and first["id"] in process.stdout
    assert read_records("runs/detect/exp2") == read_records()
    detector = lookonce.Detector(square_weights, imgsz=128, device="cpu", int8=True, calibrate=stored)
    assert "int8" in detector.runtime and detector(TWO_SQUARES).counts() == {"red": 1, "blue": 1}


@pytest.mark.slow
def test_sample_images_calibrate_detector_but_not_single_image_of_other_classes(run, square_weights, caplog):
    with caplog.at_level("INFO", "lookonce"):
        detector = lookonce.Detector(square_weights, imgsz=128, device="cpu", int8=True)
    assert "--int8 uses the sample images" in caplog.text and "int8 is unchecked" in caplog.text
    assert detector(TWO_SQUARES).counts() == {"red": 1, "blue": 1}
    assert run(write_image("one.png"))["calibration"]["source"] == os.path.abspath("one.png")
    assert len(read_records()[0]["detections"]) == 1


@pytest.mark.slow
def test_augmented_ensemble_runs_in_int8(run, square_weights, image_directory):
    other = checkpoints.save_checkpoint({"model": checkpoints.build_square_detector(bias=-13)}, "other.pt")
    manifest = run(image_directory, [square_weights, other], augment=True)["calibration"]
    assert manifest["kept"] == manifest["confident"] >= 5
    assert len(json.loads(Calibration.from_file(RUN_DIRECTORY / "calibration.json").plans)) == 2


@pytest.mark.slow
def test_url_credentials_are_not_stored(run, image_directory, start_http_server):
    write_video("clip.mp4", [TWO_SQUARES] * 12)
    manifest = run(image_directory, calibrate=start_http_server().replace("//", "//me:hunter2@") + "/clip.mp4")
    assert "clip.mp4" in manifest["calibration"]["source"] and manifest["calibration"]["kept"] == 12
    assert not any(b"hunter2" in path.read_bytes() for path in RUN_DIRECTORY.iterdir())


@torch.no_grad()
def save_sensitive_model(layers):
    """After each added layer, one channel is so large that int8 quantizes the informative channels to zero."""
    model = checkpoints.build_square_detector()
    body, head = model.model
    added = [nn.Conv2d(4 if index else 3, 4, 1) for index in range(layers)]
    for conv in added:
        conv.weight[:], conv.bias[:] = 0, torch.tensor([0, 0, 0, 1e4])
        conv.weight[:3, :3, 0, 0] = torch.eye(3)
    wide = nn.Conv2d(4, 8, 1)
    wide.weight[:], wide.bias[:] = nn.functional.pad(head.m[0].weight, (0, 0, 0, 0, 0, 1)), head.m[0].bias
    sensitive_model = checkpoints.build_detection_model([body, *added], [wide], model.names)
    return checkpoints.save_checkpoint({"model": sensitive_model}, f"fragile{layers}.pt")


@pytest.mark.slow
def test_sensitive_layers_stay_in_float_or_model_is_rejected(run, image_directory):
    with pytest.raises(lookonce.UsageError, match="does not suit this model.*only 0 of fp32's 5 boxes"):
        run(image_directory, save_sensitive_model(5))
    assert not RUN_DIRECTORY.exists()
    assert run(image_directory, save_sensitive_model(1))["calibration"]["kept"] == 5
    assert Calibration.from_file(RUN_DIRECTORY / "calibration.json").float_fraction > 0


@pytest.mark.slow
def test_val_compares_precisions_and_warns_of_calibration_overlap(model_arguments, image_directory):
    Path("labels").mkdir()
    for index in range(10):
        Path(f"labels/{index}.txt").write_text(f"{index % 3} {(20 + 8 * index) / 128} {52 / 128} 0.25 0.25")
    versus_arguments = ("--versus", "int8", "agnostic-nms", "half")
    process = run_cli(
        *model_arguments, "--source", image_directory, "--labels", "labels", *versus_arguments, script="val.py"
    )
    assert "calibrated on 5 of the 10 scored images" in process.stderr
    assert "boxes above 0.4 (100.0%), as OpenVINO int8" in process.stdout
    rows = {
        result["setting"]: result for result in json.loads(Path("runs/val/exp/results.json").read_text())["results"]
    }
    assert [name for name, row in rows.items() if "fp32_boxes" in row] == ["int8", "half"]
    assert [name for name, row in rows.items() if "int8" in row["runtime"]] == ["int8"]
    assert rows["int8"]["AP50"] == pytest.approx(100)


@pytest.mark.slow
def test_real_network_is_fully_quantized_and_keeps_its_boxes(testdata, yolov5n):
    options = lookonce.Options(yolov5n, int8=True, device="cpu", imgsz=320, source=testdata / "coco/images")
    assert lookonce.run(**vars(options) | {"max_frames": 1}).frames == 1
    calibration = Calibration.from_file(RUN_DIRECTORY / "calibration.json")
    assert calibration.agreement.reference_count > 20 and calibration.float_fraction == 0
    from models.backends.openvino_runtime import get_openvino_core

    network = lookonce.load_model(options).to_int8(calibration.plans).runtimes[0].build_network(False)
    layers = [
        node.get_rt_info()
        for node in get_openvino_core().compile_model(network, "CPU").get_runtime_model().get_ordered_ops()
    ]
    wide = [layer for layer in layers if layer["layerType"].astype(str) == "Convolution"]
    assert len(wide) == 60 and {layer["runtimePrecision"].astype(str) for layer in wide} <= {"u8", "i8"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"half": True}, "choose one"),
        ({"backend": "torch"}, "runs on OpenVINO"),
        ({"device": "0"}, "on a GPU use --half"),
        ({"device": "0", "ray": "local"}, "on a GPU use --half"),
        ({"int8": False, "calibrate": "bad"}, "--calibrate needs --int8"),
        ({"calibrate": "missing"}, "--calibrate: missing: no such file"),
        ({"calibrate": "bad"}, "no image or video that can be read"),
        ({"calibrate": "0"}, "is live"),
        ({"calibrate": "bad/cut.json"}, "cut.json: the file cannot be read as a calibration"),
        ({"calibrate": FIXTURE}, "the calibration is for other weights"),
    ],
)
def test_invalid_int8_options_are_rejected(square_weights, image_directory, options, message):
    Path("bad").mkdir()
    for name in ("a.jpg", "b.mp4", "cut.json"):
        Path("bad", name).write_bytes(FIXTURE.read_bytes()[:100])
    with pytest.raises((lookonce.UsageError, lookonce.ModelError), match=message):
        lookonce.run(square_weights, image_directory, **{"int8": True, "device": "cpu"} | options)
    assert not RUN_DIRECTORY.exists()


def test_exported_model_is_rejected(testdata):
    assert "--int8 needs" in assert_usage_error(
        "--weights", testdata / "checkpoints/real/corn-pests-416-int8.onnx", "--int8"
    )


def test_format_1_stays_readable():
    calibration = Calibration.from_file(FIXTURE)
    assert calibration.source == "the sample images" and calibration.encode() == FIXTURE.read_bytes()


@pytest.mark.parametrize("keyint", ["5", "1000"])
def test_video_frames_are_sampled_evenly(keyint):
    write_video("v.mp4", [np.full((32, 32, 3), index, np.uint8) for index in range(240)], g=keyint, sc_threshold="0")
    levels = [
        image.pixels.mean()
        for image in read_calibration_images(list_inputs("v.mp4").inputs, lookonce.Options(), (64, 64))
    ]
    assert len(levels) == SAMPLE_IMAGE_COUNT and np.diff(sorted([0, *levels, 240])).max() < 30


def test_large_images_are_downscaled_or_tiled_and_corrupt_ones_skipped():
    for index in range(4):
        write_image(f"big/{index}.png", make_scene(size=(300, 600)))
    Path("big/empty.jpg").touch()
    images = read_calibration_images(list_inputs("big").inputs, lookonce.Options(tile=64), (64, 64))
    assert [image.pixels.shape[:2] for image in images] == [(32, 64), (32, 64), (64, 64), (64, 64)]


def test_file_sample_is_uniform():
    sampled = sample_files([InputItem(f"/frames/{index:05}.jpg", "image", index) for index in range(10_000)])[
        :SAMPLE_IMAGE_COUNT
    ]
    assert {item.number // 2500 for item in sampled} == {0, 1, 2, 3}


def test_agreement_requires_same_class_and_overlap():
    def make_detections(*rows):
        table = np.array(rows, np.float32).reshape(-1, 3)
        return lookonce.Detections(table[:, :1] + [0, 0, 10, 10], table[:, 1], table[:, 2].astype(int), "ab")

    reference = make_detections((0, 0.9, 0), (20, 0.9, 0), (40, 0.9, 0), (60, 0.9, 0), (80, 0.3, 0))
    other = make_detections((1, 0.3, 0), (20, 0.9, 1), (45, 0.9, 0), (60, 0.2, 0))
    assert DetectionAgreement.from_pairs([(reference, other), (make_detections((0, 0.5, 0)), make_detections())]) == (
        1,
        5,
    )


SQUARE = np.ones((10, 10), bool)
THIN = np.float32([[[0, 1], [1, 0], [10, 9], [9, 10]]])


@pytest.mark.parametrize(
    ("column", "reference", "near", "far"),
    [
        ("masks", *([Mask(0, 0, SQUARE[:rows])] for rows in (10, 8, 4))),
        ("corners", THIN, THIN + 0.1, THIN * [-1, 1] + [10, 0]),
        ("keypoints", [[[2, 2, 0.9], [5, 5, 0.1]]], [[[2.5, 2, 0.9], [9, 9, 0.1]]], [[[4, 2, 0.9], [5, 5, 0.1]]]),
        ("keypoints", [[[2, 2]]], [[[2.5, 2]]], [[[4, 2]]]),
    ],
)
def test_agreement_requires_matching_mask_corners_or_keypoints(column, reference, near, far):
    def make_detections(values):
        box = np.float32([[0, 0, 10, 10]])
        return lookonce.Detections(box, np.ones(1), np.zeros(1, int), "a", **{column: np.array(values)})

    assert DetectionAgreement.from_pairs([(make_detections(reference), make_detections(near))]) == (1, 1)
    assert DetectionAgreement.from_pairs([(make_detections(reference), make_detections(far))]) == (0, 1)


@pytest.mark.slow
def test_int8_masks_match_fp32_masks(testdata):
    image_path, weights = ROOT / "data/images/astronaut.jpg", testdata / "trained/yolov8n-seg.pt"
    fp32_mask, int8_mask = (
        lookonce.Detector(weights, device="cpu", imgsz=256, int8=int8)(image_path).masks[0] for int8 in (False, True)
    )
    assert (
        0.95 * Mask.union([fp32_mask, int8_mask]).area < min(fp32_mask.area, int8_mask.area)
        and fp32_mask.area != int8_mask.area
    )
