"""Exports with a known head decode sparsely, and others densely. Both match the export's own output."""

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

from models.api import ModelError, RuntimeConfig, load_model
from models.families.exported.sparse_heads import SparseExportedModel
from tests.helpers import predict_rows
from tests.models.families.test_exports import ULTRALYTICS, YOLOV5, export_onnx, export_openvino

STRIDES = (16, 32)
IMAGES = np.random.default_rng(0).integers(0, 256, (2, 8, 8, 3), np.uint8).repeat(16, 1).repeat(16, 2)


def make_cell_corners(stride):
    return torch.from_numpy(np.indices((128 // stride,) * 2, "f4")[::-1].copy())


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.levels = nn.ModuleList(nn.Conv2d(3, 8, stride, stride) for stride in STRIDES)

    def forward(self, images):
        rows = [self.decode(n, level(images * 8 - 4)) for n, level in enumerate(self.levels)]
        table = torch.cat(rows, 2)
        return table.transpose(1, 2) if isinstance(self, AnchorNetwork) else table


class AnchorNetwork(Network):
    def __init__(self, offset=0.5, power=2):
        super().__init__()
        self.output_convs = nn.ModuleList(nn.Conv2d(8, 2 * 8, 1) for _ in STRIDES)
        self.offset, self.power = offset, power

    def decode(self, level, x):
        stride, anchors = STRIDES[level], torch.tensor([[10.0, 13], [33, 23.5]]) * (level + 1)
        xy, wh, scores = self.output_convs[level](x).reshape(-1, 2, 8, *x.shape[2:]).sigmoid().split([2, 2, 4], 2)
        xy = (xy * 2 - self.offset + make_cell_corners(stride)) * stride
        wh = (wh * 2) ** self.power * anchors[..., None, None]
        return torch.cat([xy, wh, scores], 2).transpose(1, 2).flatten(2)


class AnchorFreeNetwork(Network):
    def __init__(self, activation=nn.SiLU, offset=0.5):
        super().__init__()

        def build_branch(out_channels):
            stem = [layer for _ in range(2) for layer in (nn.Conv2d(8, 8, 3, padding=1), activation())]
            return nn.Sequential(*stem, nn.Conv2d(8, out_channels, 1))

        self.boxes = nn.ModuleList(build_branch(4 * 5) for _ in STRIDES)
        self.classes = nn.ModuleList(nn.Conv2d(8, 3, 1) for _ in STRIDES)
        self.offset = offset

    def decode(self, level, x):
        bins = self.boxes[level](x).reshape(-1, 4, 5, *x.shape[2:]).softmax(2)
        left_top, right_bottom = (bins * torch.arange(5.0)[:, None, None]).sum(2).split(2, 1)
        centers = make_cell_corners(STRIDES[level]) + self.offset + (right_bottom - left_top) / 2
        boxes = torch.cat([centers, left_top + right_bottom], 1) * STRIDES[level]
        return torch.cat([boxes, self.classes[level](x).sigmoid()], 1).flatten(2)


@pytest.mark.parametrize(
    ("network", "metadata", "batch_size", "is_sparse"),
    [
        (AnchorNetwork(), YOLOV5, 1, True),
        (AnchorNetwork(), {}, 3, True),
        (AnchorNetwork(offset=0.49), YOLOV5, 1, False),
        (AnchorNetwork(power=1), YOLOV5, 1, False),
        (AnchorFreeNetwork(), ULTRALYTICS, 2, True),
        (AnchorFreeNetwork(nn.ReLU), ULTRALYTICS, 1, True),
        (AnchorFreeNetwork(offset=0), ULTRALYTICS, 1, False),
    ],
)
def test_rows_match_onnx_runtime(network, metadata, batch_size, is_sparse):
    path, images = export_onnx(network, metadata, batch_size), IMAGES[:batch_size]
    planes = np.resize(IMAGES, (batch_size, 128, 128, 3)).transpose(0, 3, 1, 2) / np.float32(255)
    (tables,) = onnxruntime.InferenceSession(path).run(None, {"images": planes})
    if isinstance(network, AnchorFreeNetwork):
        tables = np.insert(tables.swapaxes(1, 2), 4, 1, axis=2)
    for _ in range(2):  # the second load reads the verification result from the cache
        model = load_model([path], RuntimeConfig("cpu"))
        assert isinstance(model, SparseExportedModel) == is_sparse
        np.testing.assert_allclose(predict_rows(model, images, 0), tables[: len(images)], atol=1e-3)
    for actual, table in zip(predict_rows(model, images, 0.7), tables, strict=False):
        selected_rows = [rows[np.minimum(rows[:, 4], rows[:, 5:].max(1)) > 0.7] for rows in (actual, table)]
        assert len(selected_rows[0]) > 0 and len(actual) < len(table)
        np.testing.assert_allclose(*selected_rows, atol=1e-3)


def test_known_head_is_rejected_for_wrong_names_or_nan_weights():
    with pytest.raises(ModelError, match="metadata has 1 class names"):
        load_model([export_onnx(AnchorNetwork(), {"names": ["one"]})], RuntimeConfig("cpu"))
    network = AnchorFreeNetwork()
    network.levels[1].bias.data[0] = torch.nan
    with pytest.raises(ModelError, match="NaN or infinity"):
        load_model([export_onnx(network, ULTRALYTICS)], RuntimeConfig("cpu"))


def test_openvino_directory_with_fp16_weights_matches_onnx():
    weights = export_onnx(AnchorNetwork(), YOLOV5)
    expected = predict_rows(load_model([weights], RuntimeConfig("cpu")), IMAGES[:1])
    actual = predict_rows(load_model([export_openvino(AnchorNetwork(), YOLOV5)], RuntimeConfig("cpu")), IMAGES[:1])
    np.testing.assert_allclose(actual, expected, atol=0.01, rtol=0.01)
