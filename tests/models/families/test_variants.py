"""Fused branches, training-only branches, and the defaults of each implementation."""

from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import avg_pool2d, interpolate, max_pool2d, silu

from detect import Detector
from models.api import ModelError, RuntimeConfig, load_model
from models.weights.checkpoint import Checkpoint, get_dict_entries
from models.weights.pickles import PickleGlobal
from models.weights.strip import serialize_checkpoint
from tests import checkpoints
from tests.checkpoints import StubLayer
from tests.helpers import predict_rows
from tests.models.families.test_blocks import IMAGE, ULTRALYTICS, YOLOV5, assert_scores, build_conv
from tests.models.families.test_yolo import BACKENDS, predict_raw_rows
from utils.config.options import Options
from utils.postprocess.filter_factory import build_detection_filter

PIXELS = torch.from_numpy(IMAGE[..., ::-1] / np.float32(255)).permute(2, 0, 1)[None]


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def build_norm(channels=8):
    layer = nn.BatchNorm2d(channels).eval()
    for values in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
        values.uniform_(0.3, 1.5)
    return layer


def build_branch(kernel, groups=1, in_channels=8, out_channels=8):
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, kernel, 1, kernel // 2, groups=groups, bias=False),
        build_norm(out_channels),
    )


def to_conv_block(pair):
    return StubLayer(f"{YOLOV5}.Conv", conv=pair[0], bn=pair[1], act=nn.Identity())


@pytest.mark.parametrize(
    ("path", "children"),
    [
        (
            f"{YOLOV5}.RepConv",
            lambda: {"rbr_identity": build_norm(), "rbr_dense": build_branch(3, 2), "rbr_1x1": build_branch(1, 2)},
        ),
        (f"{YOLOV5}.RepConv", lambda: {"rbr_reparam": nn.Conv2d(8, 8, 3, 1, 1)}),
        (f"{YOLOV5}.RepConvN", lambda: {"conv1": build_branch(3), "conv2": build_branch(1)}),
        (f"{ULTRALYTICS}.RepConv", lambda: {"bn": build_norm(), "conv1": build_branch(3), "conv2": build_branch(1)}),
        (f"{ULTRALYTICS}.RepVGGDW", lambda: {"conv": build_branch(7, 8), "conv1": build_branch(3, 8)}),
    ],
)
def test_parallel_branches_fuse_to_their_sum(path, children):
    stem, children = nn.Conv2d(3, 8, 8, 8), children()
    stub_children = {
        name: to_conv_block(child) if name.startswith("conv") else child for name, child in children.items()
    }
    expected = silu(sum(child(stem(PIXELS)) for child in children.values()))
    assert_scores([stem, StubLayer(path, act=nn.SiLU(), **stub_children)], expected, "torch")


def test_unfusable_branches_are_rejected():
    stem, activated = nn.Conv2d(3, 8, 8, 8), build_conv(8, 8, 3)[0]
    layer = StubLayer(f"{ULTRALYTICS}.RepConv", act=nn.SiLU(), conv1=activated, conv2=to_conv_block(build_branch(1)))
    with pytest.raises(ModelError, match="not the standard layer"):
        assert_scores([stem, layer], stem(PIXELS), "torch")


@BACKENDS
def test_yolov9_adown_and_cbfuse_match_torch(backend):
    stem, split = nn.Conv2d(3, 8, 8, 8), nn.Conv2d(8, 12, 1)
    strided, (cv2, pointwise) = nn.Conv2d(4, 4, 3, 2, 1), build_conv(4, 4)
    layers = [
        stem,
        StubLayer(f"{YOLOV5}.ADown", cv1=strided, cv2=cv2),
        StubLayer(f"{YOLOV5}.CBLinear", conv=split, c2s=[4, 8]),
        StubLayer(f"{YOLOV5}.CBFuse", idx=[1], f=[2, 0]),
    ]
    first, second = avg_pool2d(stem(PIXELS), 2, 1).chunk(2, 1)
    low_resolution = split(torch.cat([strided(first), pointwise(max_pool2d(second, 3, 2, 1))], 1))
    assert_scores(layers, stem(PIXELS) + interpolate(low_resolution[:, 4:], scale_factor=2), backend)


@pytest.mark.parametrize("fused", [False, True])
def test_implicit_layers_apply_once_and_auxiliary_layers_are_not_built(fused):
    stem, output_conv = nn.Conv2d(3, 8, 8, 8), nn.Conv2d(8, 7, 1)
    offset, gain = (nn.Parameter(torch.rand(1, channels, 1, 1)) for channels in (8, 7))
    model = checkpoints.build_detection_model([stem, StubLayer("elsewhere.Unknown")], [output_conv], ["a", "b"])
    head = model.model[-1]
    head.path, head.f, head.m2 = "models.yolo.IAuxDetect", [0, 1], nn.ModuleList([StubLayer("elsewhere.Unknown")])
    head.ia = nn.ModuleList([StubLayer(f"{YOLOV5}.ImplicitA", implicit=offset)])
    head.im = nn.ModuleList([StubLayer(f"{YOLOV5}.ImplicitM", implicit=gain)])
    if fused:
        head.forward = checkpoints.GlobalReference("models.yolo.fuseforward")
    logits = output_conv(stem(PIXELS)) if fused else output_conv(stem(PIXELS) + offset) * gain
    rows = predict_raw_rows(checkpoints.save_checkpoint({"model": model}, "m.pt"), IMAGE, "torch")
    np.testing.assert_allclose(rows[:, 4:], logits.sigmoid().flatten(2)[0].T[:, 4:], atol=1e-5)


@pytest.mark.parametrize(
    ("name", "resize_mode", "round_boxes", "iou_thres"),
    [
        ("families/yolov7", "letterbox", True, 0.45),
        ("families/yolov9-t-dual", "letterbox", True, 0.45),
        ("families/yolov9t", "letterbox", False, 0.45),
        ("trained/yolov10n-cars", "letterbox", False, 0.45),
        ("trained/yolov12n-parking", "letterbox", False, 0.45),
        ("trained/yolov8n", "letterbox", False, 0.45),
        ("families/rtdetr", "stretch", False, None),
    ],
)
def test_each_family_has_defaults_of_its_implementation(testdata, name, resize_mode, round_boxes, iou_thres):
    config = load_model([str(testdata / f"{name}.pt")], RuntimeConfig("cpu", "torch")).config
    detection_filter = build_detection_filter(Options(), config, config.class_names)
    assert (config.resize_mode, config.round_boxes, config.fractional_padding) == (
        resize_mode,
        round_boxes,
        round_boxes,
    )
    assert (detection_filter.iou_thres if detection_filter.applies_nms else None) == iou_thres


def test_original_yolov10_needs_no_nms(testdata):
    checkpoint = Checkpoint((testdata / "trained/yolov10n-cars.pt").read_bytes())
    get_dict_entries(checkpoint.root)["model"].constructor = PickleGlobal(
        "ultralytics.nn.tasks", "YOLOv10DetectionModel"
    )
    Path("m.pt").write_bytes(serialize_checkpoint(checkpoint))
    top_scores = np.load(testdata / "trained/yolov10n-cars.npz")["nms_free"][0, :, 4]
    rows = predict_raw_rows("m.pt", cv2.imread(str(testdata / "checkpoints/input.png")), "torch")
    np.testing.assert_allclose(np.sort(rows[:, 5:].max(1))[::-1], top_scores[top_scores > 0.001], atol=1e-4)
    assert len(rows) and not load_model(["m.pt"], RuntimeConfig("cpu", "torch")).config.needs_nms


@pytest.mark.slow
@BACKENDS
def test_rtdetr_batch_matches_single_images(testdata, backend):
    model = load_model([str(testdata / "families/rtdetr.pt")], RuntimeConfig("cpu", backend))
    images = np.stack([IMAGE, IMAGE[::-1]])
    for image, rows in zip(images, predict_rows(model, images), strict=True):
        np.testing.assert_allclose(rows, predict_rows(model, image[None])[0], atol=1e-3)


def test_rtdetr_boxes_invert_stretch_resize(testdata):
    detector = Detector(str(testdata / "families/rtdetr.pt"), device="cpu", backend="torch", imgsz=128)
    wide, square = detector(IMAGE), detector(cv2.resize(IMAGE, (128, 128)))
    assert len(wide) > 0
    np.testing.assert_allclose(wide.xyxy, square.xyxy * [1, 0.75, 1, 0.75], atol=1e-3)


def test_rtdetr_runs_only_requested_decoder_layers(testdata):
    def compute_rows(**config_overrides):
        model = load_model([str(testdata / "families/rtdetr.pt")], RuntimeConfig("cpu", "torch", **config_overrides))
        return predict_rows(model, IMAGE[None])[0]

    np.testing.assert_array_equal(compute_rows(decoder_layers=3), compute_rows())
    assert not np.allclose(compute_rows(decoder_layers=1), compute_rows())
    with pytest.raises(ModelError, match="must be at most 3"):
        compute_rows(decoder_layers=4)
    with pytest.raises(ModelError, match="--augment"):
        compute_rows(augment=True)


def test_yolov7_decodes_with_anchor_grid():
    """YOLOv7's autoanchor can leave `anchors`, which is in cells, in a different order."""
    model = checkpoints.build_square_detector()
    model.traced = False
    model.model[-1].register_buffer("anchor_grid", torch.full((1, 1, 1, 1, 1, 2), 50.0))
    rows = predict_raw_rows(checkpoints.save_checkpoint({"model": model}, "m.pt"), IMAGE, "torch")
    np.testing.assert_allclose(rows[:, 2:4], 50)


def test_single_class_yolov7_confidence_equals_objectness():
    stem, output_conv = nn.Conv2d(3, 8, 8, 8), nn.Conv2d(8, 6, 1)
    model = checkpoints.build_detection_model([stem], [output_conv], ["a"])
    model.traced = False
    rows = predict_raw_rows(checkpoints.save_checkpoint({"model": model}, "m.pt"), IMAGE, "torch")
    np.testing.assert_allclose(rows[:, 4] * rows[:, 5], output_conv(stem(PIXELS))[0, 4].sigmoid().ravel(), atol=1e-5)


@BACKENDS
@pytest.mark.parametrize("packed", [False, True])
def test_packed_and_split_area_attention_match_torch(packed, backend):
    stem, proj, pe = nn.Conv2d(3, 8, 8, 8), nn.Conv2d(8, 8, 1), nn.Conv2d(8, 8, 5, 1, 2, groups=8)
    x = stem(PIXELS)
    if packed:
        children = {"qkv": build_branch(1, out_channels=24)}
        query, key, value = children["qkv"](x).reshape(2, 3, 4, -1).unbind(1)
    else:
        children = {"qk": build_branch(1, out_channels=16), "v": build_branch(1)}
        query, key, value = *children["qk"](x).reshape(2, 2, 4, -1), children["v"](x).reshape(2, 4, -1)
    bands = zip(*(y.chunk(4, 2) for y in (query, key, value)), strict=True)
    attended = torch.cat([v @ (q.mT @ k / 2).softmax(-1).mT for q, k, v in bands], 2)
    stub_children = {name: to_conv_block(child) for name, child in children.items()}
    layer = StubLayer(f"{ULTRALYTICS}.AAttn", num_heads=2, area=4, proj=proj, pe=pe, **stub_children)
    assert_scores([stem, layer], proj(attended.reshape(x.shape) + pe(value.reshape(x.shape))), backend)
