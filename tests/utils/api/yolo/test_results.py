"""The views, conversions and files of `Results`, for every task."""

import csv
import io
import json
import pickle
from pathlib import Path

import cv2
import numpy as np
import pytest
import supervision as sv
import torch

from lookonce import Detector, UsageError
from tests.helpers import BLUE, RED, TWO_SQUARES, make_scene

WIDE_SCENE = make_scene((20, 36, RED), (84, 52, BLUE), size=(96, 128))
BOX_TASKS = ["detect", "segment", "pose", "obb"]


def predict_scene(model, **keywords):
    """The results for `WIDE_SCENE`, with the red square first."""
    [results] = model(WIDE_SCENE, **keywords)
    return results[(results.obb or results.boxes).cls.argsort()]


def test_box_views(model):
    results = predict_scene(model)
    boxes = results.boxes
    assert boxes.data.dtype == torch.float32 and boxes.shape == (2, 6) and boxes.id is None
    assert results.orig_shape == (96, 128) and list(results.speed) == ["preprocess", "inference", "postprocess"]
    expected = {
        "xyxy": [20, 36, 52, 68],
        "xywh": [36, 52, 32, 32],
        "xyxyn": [20 / 128, 36 / 96, 52 / 128, 68 / 96],
        "xywhn": [36 / 128, 52 / 96, 1 / 4, 1 / 3],
    }
    for view, value_type in ((boxes.cpu(), torch.Tensor), (boxes.numpy(), np.ndarray)):
        for name, values in expected.items():
            assert isinstance(getattr(view, name), value_type)
            assert getattr(view, name)[0].tolist() == pytest.approx(values, abs=1e-4)
        assert [box.cls.tolist() for box in view] == [[0], [2]]
        assert view[boxes.cls == 2].cls.tolist() == view[-1].cls.tolist() == view[1:].cls.tolist() == [2]
        assert len(view[:1][torch.tensor([False])]) == 0
    assert boxes.to(torch.float64).xywhn.dtype == torch.float64


@pytest.mark.parametrize("task", BOX_TASKS)
def test_supervision_reads_what_detector_gives(load_yolo, task):
    model = load_yolo(task)
    [results] = model(WIDE_SCENE)
    expected = Detector(model.ckpt_path, device="cpu", imgsz=128, iou_thres=0.5)(WIDE_SCENE).to_supervision()
    assert model.task == task and len(expected) == 2
    for variant in (results, results.numpy(), pickle.loads(pickle.dumps(results))):
        actual = sv.Detections.from_ultralytics(variant)
        np.testing.assert_allclose(actual.xyxy, expected.xyxy, atol=1e-3)
        assert list(actual["class_name"]) == list(expected["class_name"])
        assert np.array_equal(actual.confidence, expected.confidence) and np.array_equal(actual.mask, expected.mask)
        if task == "obb":
            np.testing.assert_allclose(actual["xyxyxyxy"], expected["xyxyxyxy"], atol=1e-3)
        if task == "pose":
            assert np.array_equal(sv.KeyPoints.from_ultralytics(variant).xy, expected["keypoints"][..., :2])


@pytest.mark.parametrize("task", BOX_TASKS)
def test_empty_results(load_yolo, task):
    model = load_yolo(task)
    [results] = model(make_scene())
    assert (len(results), results.masks, results.to_json(), results.verbose()) == (0, None, "[]", "(no detections), ")
    assert (results.obb is None, results.keypoints is None) == (task != "obb", task != "pose")
    assert len(sv.Detections.from_ultralytics(results)) == 0
    assert np.array_equal(results.plot(), make_scene())
    assert not Path(results.save_txt("labels.txt")).exists()


def test_classifier_gives_every_probability(load_yolo):
    model = load_yolo("classify")
    model.overrides.clear()  # a call with no option at all
    [results] = model(make_scene((48, 48, BLUE)).repeat(2, 0).repeat(2, 1))
    probs = results.probs
    assert results.boxes is None and probs.shape == (3,) and float(probs.data.sum()) == pytest.approx(1)
    assert probs.top1 == probs.top5[0] == probs.numpy().top1 == 2 and probs.top1conf == probs.top5conf.max()
    assert sv.Classifications.from_ultralytics(results).get_top_k(1)[0].tolist() == [2]
    assert results.summary(decimals=2)[0] == {"name": "blue", "class": 2, "confidence": round(float(probs.top1conf), 2)}
    assert results.format_labels().splitlines()[0] == f"{probs.top1conf:.2f} blue"
    assert not np.array_equal(results.plot(), results.plot(probs=False))
    with pytest.raises(UsageError, match="classifier"):
        results.save_crop("crops")


def test_mask_views(load_yolo):
    model = load_yolo("segment")
    masks = predict_scene(model).masks
    outlines = masks.xy
    assert masks[1].data.shape == (1, 96, 128) and masks.data.dtype == torch.uint8
    for outline, normalized, plane, expanded in zip(outlines, masks.xyn, masks.data, masks.numpy().xy, strict=True):
        assert np.array_equal(cv2.fillPoly(np.zeros((96, 128), np.uint8), [outline.astype(np.int32)], 1), plane)
        assert np.array_equal(outline, expanded) and np.allclose(normalized * (128, 96), outline)

    enlarged = cv2.resize(WIDE_SCENE[:90], None, fx=2, fy=2, interpolation=cv2.INTER_NEAREST)
    full, reduced = (model(enlarged, retina_masks=retina_masks)[0] for retina_masks in (True, False))
    assert (full.masks.shape, reduced.masks.shape) == ((2, 180, 256), (2, 96, 128))
    restored, expected = sv.Detections.from_ultralytics(reduced).mask, full.masks.data.numpy() > 0
    assert (restored & expected).sum() / (restored | expected).sum() > 0.9


def test_mask_covers_the_pixels_whose_centers_are_in_its_box(load_yolo):
    [results] = load_yolo("segment")(cv2.resize(WIDE_SCENE, (168, 126)))
    box, plane = results.boxes.xyxy[0].numpy(), results.masks.data[0].numpy()
    left, top, width, height = cv2.boundingRect(plane)
    assert [left, top, left + width, top + height] == np.ceil(box - 0.5).tolist() != np.ceil(box).tolist()


@pytest.mark.parametrize("task", BOX_TASKS)
def test_summary_json_csv_and_labels_agree(load_yolo, task):
    results = predict_scene(load_yolo(task))
    rows = results.summary()
    extra_keys = {"segment": ["segments"], "pose": ["keypoints"]}.get(task, [])
    assert list(rows[0]) == ["name", "class", "confidence", "box", *extra_keys]
    assert json.loads(results.to_json()) == rows
    assert [row["name"] for row in csv.DictReader(io.StringIO(results.to_csv()))] == ["red", "blue"]
    corners = results.obb.xyxyxyxyn if task == "obb" else results.boxes.xyxyn
    assert list(results.summary(True)[0]["box"].values()) == pytest.approx(corners[0].ravel().tolist(), abs=1e-5)
    expected = results.masks.xyn[0] if results.masks else corners[0] if results.obb else results.boxes.xywhn[0]
    for _ in range(2):
        lines = Path(results.save_txt(Path("new/labels.txt"))).read_text().splitlines()
    values = expected.ravel().tolist()
    assert len(lines) == 4 and list(map(float, lines[0].split()[1:]))[: len(values)] == pytest.approx(values, abs=1e-5)


@pytest.mark.parametrize("task", BOX_TASKS)
def test_plot_draws_a_copy_and_follows_its_keywords(load_yolo, task):
    results = predict_scene(load_yolo(task))
    annotated = results.plot()
    variants = [{"conf": False}, {"labels": False}, {"boxes": False}, {"line_width": 4}, {"img": 255 - WIDE_SCENE}]
    variants += [{"font_size": 30}, {"color_mode": "instance"}]
    variants += {"segment": [{"masks": False}], "pose": [{"kpt_radius": 6}]}.get(task, [])
    assert [keywords for keywords in variants if np.array_equal(results.plot(**keywords), annotated)] == []
    assert not np.array_equal(results[0].plot(), annotated)
    assert np.array_equal(results.plot(boxes=False), WIDE_SCENE) == (task in ("detect", "obb"))
    assert np.array_equal(results.plot(pil=True), annotated[..., ::-1])
    assert np.array_equal(cv2.imread(results.save(filename="new/a.png")), annotated)
    assert results.save() == "results_image0.jpg" and Path("results_image0.jpg").exists()


def test_outputs_follow_edits(model):
    [results] = model(TWO_SQUARES)
    results.update(boxes=results.boxes[results.boxes.cls == 0].data)
    model.names[0] = "../crimson"
    assert results.verbose() == "1 ../crimson, "
    for _ in range(2):
        results.save_crop("crops", "a.b.png")
    assert sorted(path.as_posix() for path in Path("crops").rglob("*.jpg")) == [
        "crops/_._crimson/a.b-2.jpg",
        "crops/_._crimson/a.b.jpg",
    ]
