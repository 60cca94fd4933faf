"""An export's output layout is validated against its values."""

import numpy as np
import pytest
import torch

from detect import Detector
from models.api import ModelError
from models.families.exported.layouts import identify_layout
from tests.helpers import assert_usage_error, make_scene, write_image
from tests.models.families.test_exports import (
    ULTRALYTICS,
    FunctionModule,
    SquareDetector,
    assert_finds_squares,
    export_onnx,
)

SIZE = (256, 384)


def make_dense_rows(strides=(8, 16, 32), anchors=3, classes=80, size=SIZE):
    """Return rows in YOLOv5's order, with random values in the ranges of its decoding."""
    rng, levels = np.random.default_rng(0), []
    for stride in strides:
        rows = rng.random((anchors, size[0] // stride, size[1] // stride, 5 + classes), np.float32)
        ys, xs = np.indices(rows.shape[1:3])
        rows[..., :2] = (rows[..., :2] * 2 - 0.5 + np.stack([xs, ys], -1)) * stride
        rows[..., 2:4] *= 4 * stride
        levels.append(rows.reshape(-1, 5 + classes))
    return np.concatenate(levels)


def identify(output, size=SIZE, names=0, **metadata):
    return identify_layout(output, size, 0, names, **{"is_ultralytics": False, "is_end_to_end": False} | metadata)


def edit_columns(rows, columns, change):
    rows[:, columns] = change(rows[:, columns])
    return rows


def to_xyxy(boxes):
    return np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2])


@pytest.mark.parametrize("strides", [(8, 16, 32), (4, 8, 16, 32), (8, 16, 32, 64), (16, 32), (32, 16, 8), (8, 32)])
@pytest.mark.parametrize("classes", [1, 2, 5, 80])
def test_any_grid_is_identified_without_metadata(strides, classes):
    for anchors in (1, 2, 3, 4, 6):
        assert identify(make_dense_rows(strides, anchors, classes))[:3] == ("anchors", classes, max(strides))
    without_objectness = np.delete(make_dense_rows(strides, 1, classes), 4, 1).T
    assert identify(without_objectness)[:3] == ("anchor-free", classes, max(strides))


def test_layout_with_more_classes_than_boxes_is_identified():
    assert identify(make_dense_rows(classes=1203, size=(64, 64)), (64, 64))[:2] == ("anchors", 1203)


@pytest.mark.parametrize(
    ("output", "names", "cause"),
    [
        (make_dense_rows()[:-7], 0, "fit no grid"),
        (edit_columns(make_dense_rows(anchors=1), slice(0, 2), lambda xy: xy % 1), 0, "not centered"),
        (edit_columns(make_dense_rows(anchors=1), slice(0, 2), lambda xy: xy + 30), 0, "not centered"),
        (edit_columns(make_dense_rows(), slice(0, 4), lambda boxes: boxes / 384), 80, "not in pixels"),
        (edit_columns(make_dense_rows(), slice(0, 4), to_xyxy), 80, "are corners"),
        (np.delete(edit_columns(make_dense_rows(anchors=1), slice(0, 4), to_xyxy), 4, 1).T, 0, "are corners"),
        (edit_columns(make_dense_rows(), slice(5, None), lambda scores: scores * 9 - 9), 0, "outside 0 to 1"),
        (edit_columns(make_dense_rows(), 4, lambda scores: scores * 100), 80, "outside 0 to 1"),
        (np.rint(make_dense_rows() / 2.5) * 2.5, 80, "rounds every score to 0"),
        (make_dense_rows() * np.nan, 80, "NaN"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unknown_layouts_are_rejected(output, names, cause):
    with pytest.raises(ModelError, match=cause):
        identify(output, names=names)


def test_end_to_end_layout_requires_pixel_corners_and_integer_class_ids():
    xywh_rows = edit_columns(make_dense_rows(classes=1), 5, np.rint)[::20]
    valid_rows = edit_columns(xywh_rows.copy(), slice(0, 4), to_xyxy)
    assert (
        identify(valid_rows, names=2, is_end_to_end=True).layout_type
        == identify(valid_rows * 0, names=2, is_end_to_end=True).layout_type
        == "end-to-end"
    )
    for invalid_rows in (
        xywh_rows,
        edit_columns(valid_rows.copy(), slice(0, 4), lambda boxes: boxes / 384),
        valid_rows[:, [0, 1, 2, 3, 5, 4]],
    ):
        with pytest.raises(ModelError):
            identify(invalid_rows, names=2, is_end_to_end=True)


def test_coarsely_quantized_scores_are_clipped_to_1():
    output = np.rint(make_dense_rows() / 1.6) * 1.6
    prediction, _ = identify(output).decode_output(output, 0.25)
    rows = np.column_stack([prediction.boxes, prediction.objectness, prediction.scores])
    assert len(rows) and set(rows[:, 4:].ravel()) == {0, 1}


def test_end_to_end_layout_requires_class_names_but_no_flag():
    assert "no metadata names the classes" in assert_usage_error(
        "--weights", export_onnx("end-to-end", {}), "--device", "cpu"
    )
    assert_finds_squares(export_onnx("end-to-end", ULTRALYTICS))


def test_out_of_range_scores_on_later_image_raise_model_error():
    def amplify_scores(images):
        rows = SquareDetector("ultralytics")(images)
        return torch.cat([rows[:, :4], rows[:, 4:] * 17 * images[:, 1].mean() ** 8], 1)

    detector = Detector(export_onnx(FunctionModule(amplify_scores), ULTRALYTICS), device="cpu")
    with pytest.raises(ModelError, match="m.onnx: .* scores reach 17"):
        detector(write_image("green.png", make_scene() * 0 + np.uint8([0, 255, 0])))
