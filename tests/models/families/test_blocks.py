"""The common blocks, and the input properties that a checkpoint declares, compared with plain torch."""

import argparse

import cv2
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import max_pool2d

from detect import Detector
from models.api import RuntimeConfig, load_model
from tests import checkpoints
from tests.checkpoints import StubLayer
from tests.models.families.test_yolo import BACKENDS, predict_raw_rows

YOLOV5, ULTRALYTICS = "models.common", "ultralytics.nn.modules.block"
IMAGE = np.random.default_rng(0).integers(0, 256, (96, 128, 3), np.uint8)


def build_conv(in_channels, out_channels, kernel=1):
    """Return a layer for the checkpoint and its torch reference function, as every builder here does."""
    weights, norm = (
        nn.Conv2d(in_channels, out_channels, kernel, padding=kernel // 2, bias=False),
        nn.BatchNorm2d(out_channels).eval(),
    )
    for values in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        values.uniform_(0.3, 1.5)
    layer = StubLayer("models.common.Conv", conv=weights, bn=norm, act=nn.SiLU())
    return layer, lambda x: nn.functional.silu(norm(weights(x)))


def build_bottleneck(package, first_kernel, shortcut):
    (cv1, first), (cv2, second) = build_conv(4, 4, first_kernel), build_conv(4, 4, 3)
    layer = StubLayer(f"{package}.Bottleneck", cv1=cv1, cv2=cv2, add=shortcut)
    return layer, lambda x: x + second(first(x)) if shortcut else second(first(x))


def build_c3(shortcut):
    (cv1, main_branch), (cv2, skip_branch), (cv3, output_conv) = build_conv(8, 4), build_conv(8, 4), build_conv(8, 8)
    (m0, first), (m1, second) = (build_bottleneck(YOLOV5, 1, shortcut) for _ in range(2))
    layer = StubLayer(f"{YOLOV5}.C3", cv1=cv1, cv2=cv2, cv3=cv3, m=nn.Sequential(m0, m1))
    return layer, lambda x: output_conv(torch.cat([second(first(main_branch(x))), skip_branch(x)], 1))


def build_c2f(shortcut):
    (cv1, input_conv), (cv2, output_conv) = build_conv(8, 8), build_conv(16, 8)
    (m0, first), (m1, second) = (build_bottleneck(ULTRALYTICS, 3, shortcut) for _ in range(2))

    def reference(x):
        expanded = input_conv(x)
        first_output = first(expanded[:, 4:])
        return output_conv(torch.cat([expanded, first_output, second(first_output)], 1))

    return StubLayer(f"{ULTRALYTICS}.C2f", cv1=cv1, cv2=cv2, m=nn.ModuleList([m0, m1])), reference


def build_sppf(shortcut):
    """Repeated 5x5 pooling equals pooling by 5, 9 and 13. Only YOLO26's SPPF has a shortcut."""
    (cv1, input_conv), (cv2, output_conv) = build_conv(8, 4), build_conv(16, 8)

    def reference(x):
        y = output_conv(torch.cat([max_pool2d(input_conv(x), size, 1, size // 2) for size in (1, 5, 9, 13)], 1))
        return x + y if shortcut else y

    package = ULTRALYTICS if shortcut else YOLOV5
    return StubLayer(f"{package}.SPPF", cv1=cv1, cv2=cv2, m=nn.MaxPool2d(5, 1, 2), add=shortcut), reference


def assert_scores(layers, features, backend):
    head = nn.Conv2d(features.shape[1], 13, 1)
    checkpoints.save_checkpoint({"model": checkpoints.build_detection_model(layers, [head], list("abcdefgh"))}, "m.pt")
    expected = head(features).sigmoid().flatten(2)[0].T
    np.testing.assert_allclose(predict_raw_rows("m.pt", IMAGE, backend)[:, 4:], expected[:, 4:], atol=1e-5)


@BACKENDS
@pytest.mark.parametrize("shortcut", [False, True])
@pytest.mark.parametrize("build", [build_c3, build_c2f, build_sppf])
@torch.no_grad()
def test_common_blocks_match_torch(build, shortcut, backend):
    torch.manual_seed(0)
    stem, (layer, reference) = nn.Conv2d(3, 8, 8, 8), build(shortcut)
    pixels = torch.from_numpy(IMAGE[..., ::-1] / np.float32(255)).permute(2, 0, 1)[None]
    assert_scores([stem, layer], reference(stem(pixels)), backend)


@BACKENDS
@torch.no_grad()
def test_single_channel_model_receives_grayscale(backend):
    stem, gray = nn.Conv2d(1, 8, 8, 8), cv2.cvtColor(IMAGE, cv2.COLOR_BGR2GRAY)
    assert_scores([stem], stem(torch.from_numpy(gray / np.float32(255))[None, None]), backend)
    augmented = Detector("m.pt", device="cpu", backend=backend, augment=True, imgsz=128, conf_thres=0.01)
    assert len(augmented(IMAGE)) > 0


@pytest.mark.parametrize(
    ("trained_size", "requested_size", "expected"),
    [(1280, None, (960, 1280)), (1280, 320, (256, 320)), (300, None, (256, 320)), ([96, 256], None, (96, 128))]
    + [(invalid_size, None, (480, 640)) for invalid_size in (None, "large", 0, 10**9)],
)
def test_ultralytics_input_size_defaults_to_training_size(trained_size, requested_size, expected):
    checkpoints.save_checkpoint(
        {"model": checkpoints.build_anchor_free_model(), "train_args": {"imgsz": trained_size}}, "m.pt"
    )
    cv2.imwrite("a.png", IMAGE)
    for weights in (["m.pt"], ["m.pt", "m.pt"]):
        (result,) = Detector(weights, device="cpu", imgsz=requested_size, conf_thres=0.99).stream("a.png")
        assert result.input_size == expected


@pytest.mark.parametrize("options", [{"imgsz": 416}, argparse.Namespace(imgsz=416)])
def test_yolov5_training_size_is_reported_but_not_default(options):
    checkpoints.save_checkpoint({"model": checkpoints.build_square_detector(), "opt": options}, "m.pt")
    model = load_model(["m.pt"], RuntimeConfig("cpu"))
    assert (model.config.trained_size, model.config.input_size, model.sidecar_digests) == ((416, 416), (640, 640), {})
