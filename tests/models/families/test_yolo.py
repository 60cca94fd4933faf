"""YOLO checkpoints that load, and their outputs."""

import json
import pickle
import types
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from torch import nn

from models.api import RuntimeConfig, load_model
from models.backends import openvino_ops
from models.families.yolo import model as yolo_model
from models.families.yolo.heads import branches
from models.weights.checkpoint import Checkpoint, get_dict_entries
from models.weights.strip import serialize_checkpoint
from tests import checkpoints
from tests.checkpoints import ReduceCall, StubLayer
from tests.helpers import (
    ONE_SQUARE,
    TESTDATA,
    assert_usage_error,
    predict_rows,
    read_output_files,
    read_records,
    run_cli,
    write_image,
)

REFERENCES = [
    path for directory in ("real", "layouts") for path in sorted((TESTDATA / "checkpoints" / directory).glob("*.pt"))
]
BACKENDS = pytest.mark.parametrize("backend", ["auto", "torch"])


def predict_raw_rows(weights, image, backend="auto", min_score=0.0):
    return predict_rows(
        load_model([str(weights)], RuntimeConfig("cpu", backend, 2)), image[None, ..., ::-1].copy(), min_score
    )[0]


@pytest.fixture
def reference_image(testdata):
    return cv2.imread(str(testdata / "checkpoints/input.png"))


@pytest.mark.slow
@BACKENDS
@pytest.mark.parametrize("path", REFERENCES or [None], ids=lambda path: path and path.stem)
def test_every_reference_checkpoint_reproduces_its_output(reference_image, path, backend):
    rows, expected = predict_raw_rows(path, reference_image, backend), np.load(path.with_suffix(".npy"))
    expected = expected.reshape(expected.shape[-2:])
    if path.name.startswith("ultralytics"):
        expected = np.insert(expected.T, 4, 1, axis=1)
    np.testing.assert_allclose(rows[:, :4], expected[:, :4], atol=0.05, rtol=0)
    np.testing.assert_allclose(rows[:, 4:], expected[:, 4 : rows.shape[1]], atol=0.001, rtol=0)


@pytest.mark.slow
def test_fused_yolo26_uses_one_to_one_head(testdata, reference_image):
    checkpoint = Checkpoint((testdata / "checkpoints/layouts/ultralytics-yolo26n.pt").read_bytes())
    *_, head = get_dict_entries(
        get_dict_entries(get_dict_entries(checkpoint.root)["model"].state["_modules"])["model"].state["_modules"]
    ).values()
    get_dict_entries(head.state["_modules"]).update(cv2=None, cv3=None)
    Path("fused.pt").write_bytes(serialize_checkpoint(checkpoint))
    expected = np.load(testdata / "checkpoints/layouts/ultralytics-yolo26n.nms-free.npy").reshape(-1, 6)
    rows = predict_raw_rows("fused.pt", reference_image)
    rows = rows[np.argsort(-rows[:, 5:].max(1))[:50]]
    np.testing.assert_allclose(rows[:, 5:].max(1), expected[:50, 4], atol=1e-4)
    assert not load_model(["fused.pt"], RuntimeConfig("cpu")).config.needs_nms


@BACKENDS
@pytest.mark.parametrize("name", ["real/yolov5n.pt", "layouts/ultralytics-yolov8n.pt"])
def test_min_score_drops_no_passing_row(testdata, reference_image, name, backend):
    def compute_scores(rows):
        return rows[:, 4] * rows[:, 5:].max(1)

    all_rows = predict_raw_rows(testdata / "checkpoints" / name, reference_image, backend)
    min_score = float(np.sort(compute_scores(all_rows))[-12:-10].mean())
    selected_rows = predict_raw_rows(testdata / "checkpoints" / name, reference_image, backend, min_score)
    assert len(selected_rows) < len(all_rows)
    np.testing.assert_allclose(
        selected_rows[compute_scores(selected_rows) > min_score],
        all_rows[compute_scores(all_rows) > min_score],
        atol=1e-3,
    )


@pytest.mark.slow
@BACKENDS
@pytest.mark.parametrize("name", ["yolov8n", "yolo11n"])
def test_sparse_box_branch_matches_dense(testdata, reference_image, name, backend, monkeypatch):
    weights = [str(testdata / f"checkpoints/layouts/ultralytics-{name}.pt")]
    sparse = load_model(weights, RuntimeConfig("cpu", backend, 2))
    monkeypatch.setenv("LOOKONCE_CACHE", "other")
    monkeypatch.setattr(branches, "match_conv3x3", lambda layer: None)
    dense = load_model(weights, RuntimeConfig("cpu", backend, 2))
    monkeypatch.setattr(yolo_model, "MIN_LOGIT_MARGIN", 0)  # these random weights give all cells nearly equal scores
    images = np.stack([reference_image, reference_image[::-1], 255 - reference_image])
    scores = np.sort(predict_rows(dense, images, 0)[0][:, 5:].max(1))
    counts = set()
    for min_score in (*np.quantile(scores, [0.1, 0.5, 0.9, 0.99]), 1):
        for actual, expected in zip(
            predict_rows(sparse, images, min_score), predict_rows(dense, images, min_score), strict=True
        ):
            np.testing.assert_allclose(actual, expected, atol=1e-3)
            counts.add(len(actual))
    assert 0 in counts and len(counts) > 4


def test_bf16_graph_selects_same_cells(square_weights, monkeypatch):
    expected, original_init = (
        predict_raw_rows(square_weights, ONE_SQUARE, min_score=0.25),
        openvino_ops.OpenVinoOps.__init__,
    )
    monkeypatch.setenv("LOOKONCE_CACHE", "other")
    monkeypatch.setattr(
        openvino_ops.OpenVinoOps, "__init__", lambda self, opset, reduced: original_init(self, opset, True)
    )
    assert len(expected) and np.array_equal(predict_raw_rows(square_weights, ONE_SQUARE, min_score=0.25), expected)


def build_weighted_sum():
    return StubLayer("models.experimental.Sum", w=nn.Parameter(torch.tensor([-1.0])), f=[-1, 0])


def space_to_depth(x):
    return torch.cat([x[..., row::2, column::2] for row in (0, 1) for column in (0, 1)], 1)


def depth_to_space(x):
    y = torch.zeros(1, 2, 16, 16)
    for block, part in enumerate(x.chunk(4, 1)):
        y[..., block // 2 :: 2, block % 2 :: 2] = part
    return y


TORCH_LAYERS = [nn.Mish(), nn.ReLU6(), nn.GELU(), nn.ConvTranspose2d(8, 4, 4, 2, 1), nn.MaxPool2d(3, 2, ceil_mode=True)]
TORCH_LAYERS += [
    nn.Upsample(scale_factor=2, mode="bilinear"),
    nn.Upsample(scale_factor=2, mode="bilinear", align_corners=True),
]


@BACKENDS
@pytest.mark.parametrize(
    ("layer", "reference"),
    [
        (StubLayer("models.common.Contract", gain=2), space_to_depth),
        (StubLayer("models.common.Expand", gain=2), depth_to_space),
        (build_weighted_sum(), lambda x: x + x * 2 * torch.sigmoid(torch.tensor(-1.0))),
        *((layer, layer) for layer in TORCH_LAYERS),
    ],
)
@torch.no_grad()
def test_uncommon_layers_match_torch(layer, reference, backend):
    torch.manual_seed(0)
    image, stem = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8), nn.Conv2d(3, 8, 8, 8)
    features = reference(stem(torch.from_numpy(image[..., ::-1] / np.float32(255)).permute(2, 0, 1)[None]))
    head = nn.Conv2d(features.shape[1], 6, 1)
    checkpoints.save_checkpoint({"model": checkpoints.build_detection_model([stem, layer], [head], ["thing"])}, "m.pt")
    expected = head(features).sigmoid().flatten(2)[0].T
    np.testing.assert_allclose(predict_raw_rows("m.pt", image, backend)[:, 4:], expected[:, 4:], atol=1e-5)


@pytest.mark.parametrize(
    "options",
    [{}, {"_use_new_zipfile_serialization": False}, {"pickle_protocol": 4}],
    ids=["zip", "legacy", "protocol 4"],
)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.posix
def test_ema_weights_are_used_and_preserved_by_update(model_arguments, dtype, options):
    empty_model, ema_model = checkpoints.build_square_detector(bias=-99), checkpoints.build_square_detector().to(dtype)
    content = {"model": empty_model, "ema": ema_model, "optimizer": {"state": {0: torch.zeros(99_999)}}, "epoch": 7}
    content |= {"opt": {"weights": ReduceCall("pathlib.WindowsPath", "C:\\", "best.pt")}, "best_fitness": np.ones(1)}
    checkpoints.save_checkpoint(content, "best.pt", **options)
    Path("best.pt").chmod(0o640)
    arguments = [*model_arguments, "--weights", "best.pt", "--source", write_image("a.png")]
    assert "1 red" in run_cli(*arguments, "--update").stdout
    assert Path("best.pt").stat().st_size < 99_999 and Path("best.pt").stat().st_mode & 0o777 == 0o640
    assert "1 red" in run_cli(*arguments).stdout

    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            if module.startswith("models"):
                return nn.Module
            return (lambda *parts: parts) if module == "pathlib" else super().find_class(module, name)

    stripped = torch.load(
        "best.pt", weights_only=False, pickle_module=types.SimpleNamespace(Unpickler=Unpickler, __name__="")
    )
    assert (stripped["ema"], stripped["optimizer"], stripped["epoch"]) == (None, None, -1)
    assert all(map(torch.equal, stripped["model"].state_dict().values(), ema_model.state_dict().values()))
    assert stripped["opt"] == {"weights": ("C:\\", "best.pt")}


def test_ensemble_applies_nms_across_members(model_arguments, square_weights):
    empty_model = checkpoints.save_checkpoint(
        {"model": checkpoints.build_square_detector(("a", "b", "c"), bias=-99)}, "blind.pt"
    )
    four_class_model = checkpoints.save_checkpoint({"model": checkpoints.build_square_detector("abcd")}, "larger.pt")
    assert "same number of classes" in assert_usage_error(
        *model_arguments, "--source", write_image("a.png"), "--weights", square_weights, four_class_model
    )
    run_cli(
        *model_arguments, "--source", "a.png", "--weights", empty_model, square_weights, square_weights, "--save-json"
    )
    assert [detection["name"] for detection in read_records()[0]["detections"]] == ["a"]
    assert len(json.loads(read_output_files()["run.json"])["weights"]) == 2


def test_visualize_saves_feature_maps(run_detect_cli):
    run_detect_cli("--source", write_image("a.png"), "--visualize")
    maps = np.load("runs/detect/exp/a/stage0_Conv_features.npy")
    assert maps.shape == (3, 16, 16) and np.unravel_index(maps.argmax(), maps.shape) == (0, 6, 4)
    assert cv2.imread("runs/detect/exp/a/stage0_Conv_features.png") is not None


@BACKENDS
@pytest.mark.parametrize("name", ["real/yolov5n.pt", "layouts/ultralytics-yolov8n.pt"])
def test_nan_in_network_reaches_output_rows(testdata, name, backend):
    model = load_model([str(testdata / "checkpoints" / name)], RuntimeConfig("cpu", backend, augment=True))
    rows = predict_rows(model, np.full((1, 64, 64, 3), np.nan, np.float32), 0.25)[0]
    assert np.isnan(rows).any()


def test_overflow_is_reported_as_error(model_arguments):
    overflowing_model = checkpoints.build_square_detector()
    overflowing_model.model[0].conv.weight.data *= 1e38
    overflowing_model.model[0].bn.weight.data *= 1e3
    weights = checkpoints.save_checkpoint({"model": overflowing_model}, "m.pt")
    process = run_cli(*model_arguments, "--weights", weights, "--source", write_image("a.png"), expected_status=1)
    assert "NaN" in process.stderr and "no detections" not in process.stdout


@pytest.mark.slow
@BACKENDS
@pytest.mark.linux
def test_out_of_memory_fails_only_that_image(run_detect_cli, backend):
    import resource

    def set_memory_limit():
        resource.setrlimit(resource.RLIMIT_DATA, (3 << 30,) * 2)

    flags = ["--source", write_image("a.png"), "--imgsz", 16_384, "--backend", backend, "--threads", 2]
    assert "too little memory" in run_detect_cli(*flags, expected_status=1, preexec_fn=set_memory_limit).stderr
