"""`torch.hub.load`, and the model and results that it gives."""

import copy
import json
import pickle
import runpy
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

from tests import checkpoints
from tests.helpers import ONE_SQUARE, ROOT, TWO_SQUARES, make_scene, write_image
from utils.general import non_max_suppression

load_hub_model = partial(torch.hub.load, str(ROOT), source="local", device="cpu", _verbose=False)
RGB = np.ascontiguousarray(TWO_SQUARES[..., ::-1])
BOXES = {"red": [20, 36, 52, 68], "blue": [84, 76, 116, 108]}


@pytest.fixture
def hub(square_weights):
    return load_hub_model("custom", path=square_weights)


def get_boxes_by_name(results, index=0):
    table = results.pandas().xyxy[index]
    return dict(zip(table["name"], table.iloc[:, :4].round().values.tolist(), strict=True))


def test_every_form_of_an_image_gives_the_same_boxes(hub, start_http_server):
    path = write_image("in/a.b.png", TWO_SQUARES)
    image_inputs = [
        path,
        str(path),
        f"{start_http_server()}/in/a.b.png?v=1",
        Image.open(path),
        Image.fromarray(RGB),
        RGB,
        TWO_SQUARES[..., ::-1],
    ]
    image_inputs += [RGB.transpose(2, 0, 1), np.dstack([RGB, RGB[..., 0] // 9]), RGB.astype(float)]
    batch_results = hub(image_inputs, size=128)
    for index, image in enumerate(image_inputs):
        assert (
            get_boxes_by_name(hub(image, size=128))
            == get_boxes_by_name(batch_results, index)
            == get_boxes_by_name(batch_results.tolist()[index])
            == BOXES
        )
        assert np.array_equal(batch_results.ims[index], RGB)
    assert batch_results.files[:5] == ["a.b.jpg"] * 4 + ["image4.jpg"] and len(batch_results) == len(image_inputs)
    assert len(hub([])) == 0 and hub(RGB[..., 0], 128).ims[0].shape == RGB.shape


def test_box_formats_as_tensors_and_dataframes(hub):
    results = hub(make_scene((20, 36, (255, 0, 0)), size=(128, 256)), size=256)
    expected = {"xyxy": [20, 36, 52, 68], "xywh": [36, 52, 32, 32]}
    expected |= {box_format + "n": np.divide(box, [256, 128] * 2) for box_format, box in expected.items()}
    for box_format, box in expected.items():
        (tensor,), (table,) = getattr(results, box_format), getattr(results.pandas(), box_format)
        assert tensor.dtype == torch.float32 and np.allclose(tensor[0, :4], box, atol=0.01)
        assert table.iloc[0].tolist() == [*tensor[0].tolist(), "red"]
    assert list(table) == ["xcenter", "ycenter", "width", "height", "confidence", "class", "name"]
    assert json.loads(results.pandas().xyxy[0].to_json(orient="records"))[0]["class"] == 0
    assert results.pred is results.xyxy and results.names == hub.model.names == {0: "red", 1: "green", 2: "blue"}
    empty_results = hub(make_scene(), 128)
    assert (empty_results.xywhn[0].shape, empty_results.pandas().xyxy[0].shape, empty_results.crop(False)) == (
        (0, 6),
        (0, 7),
        [],
    )


@pytest.mark.parametrize(
    ("shape", "size", "expected_size"),
    [((583, 777), None, (480, 640)), ((100, 200), 130, (96, 160)), ((1, 999), 64, (32, 64))],
)
def test_the_input_has_upstreams_shape(hub, shape, size, expected_size):
    assert hub(make_scene(size=shape), size).s == (1, 3, *expected_size)


def test_attribute_changes_apply_from_next_call(hub):
    def count_detections(**attributes):
        model = copy.copy(hub)
        for name, value in attributes.items():
            setattr(model, name, value)
        return len(model(RGB, 128).pred[0])

    assert [
        count_detections(),
        count_detections(conf=1),
        count_detections(classes=[2]),
        count_detections(classes=[]),
        count_detections(max_det=1),
    ] == [2, 0, 1, 0, 1]
    total_count = count_detections(conf=0, max_det=9999)
    assert (
        count_detections(conf=0, max_det=9999, agnostic=True)
        < total_count
        < count_detections(conf=0, max_det=9999, multi_label=True)
    )
    assert total_count < count_detections(conf=0, max_det=9999, iou=0.9)
    with pytest.raises(ValueError, match="expected a number from 0 to 1, got 25"):
        count_detections(conf=25)


def test_model_reloads_after_working_directory_change(square_weights, monkeypatch):
    shutil.copyfile(square_weights, "best.pt")
    hub = load_hub_model("custom", "best")
    monkeypatch.chdir(write_image("other/a.png").parent)
    assert hub.cpu().float().eval().fuse().to(torch.device("cpu")) is hub
    assert next(hub.parameters()).device.type == "cpu"
    hub.classes = [2]
    for other in (copy.deepcopy(hub), pickle.loads(pickle.dumps(hub)), copy.deepcopy(hub).half()):
        assert list(get_boxes_by_name(other(RGB, 128))) == ["blue"]
    hub.classes, hub.conf, hub.iou = None, 0, 1
    assert len(hub(RGB, 128, augment=True).pred[0]) != len(hub(RGB, 128).pred[0])


def test_tensor_input_returns_raw_predictions(hub):
    rows = hub(torch.from_numpy(RGB).permute(2, 0, 1)[None].repeat(2, 1, 1, 1) / 255)
    assert rows.shape == (2, 16 * 16, 8)
    assert torch.allclose(non_max_suppression(rows)[1], hub(RGB, 128).pred[0], atol=1e-3)
    with pytest.raises(ValueError, match="multiples of"):
        hub(torch.zeros(3, 128, 128))


def test_edited_results_are_printed_drawn_and_pickled(hub, capsys):
    results = hub(frame := RGB.copy(), 128)
    results.pred[0] = results.pred[0][results.pred[0][:, 5] == 2]
    results.xyxy[0][:, 4] = 0.5
    results.names = ["r", "g", "sky"]
    for variant in (results, pickle.loads(pickle.dumps(results)), pickle.loads(pickle.dumps(results.pandas()))):
        variant.print()
        assert capsys.readouterr().out.startswith("image 1/1: 128x128 1 sky\nSpeed: ")
        assert [crop["label"] for crop in variant.crop(save=False)] == ["sky 0.50"]
    results.save()
    assert np.array_equal(frame, RGB)
    assert results.render()[0] is results.ims[0] is frame  # programs show their own frame afterwards
    assert np.array_equal(frame[:50], RGB[:50]) and not np.array_equal(frame, RGB)
    assert np.abs(cv2.imread("runs/detect/exp/image0.jpg")[..., ::-1].astype(int) - frame).mean() < 4
    read_only_image = np.asarray(Image.fromarray(RGB))
    assert not np.array_equal(hub(read_only_image, 128).render(labels=False)[0], read_only_image)


def test_saved_files_have_unique_names_inside_run_directory(hub):
    hub.names[0] = "../red"
    results = hub([write_image("x/a.png", TWO_SQUARES), write_image("y/a.png", ONE_SQUARE)], 128)
    crops = results.crop()
    red = next(crop for crop in crops if crop["cls"] == 0)
    assert red["im"].shape == (43, 43, 3) and red["im"][21, 21].tolist() == [0, 0, 255]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: results.save(), range(2)))
    saved = {path.relative_to("runs/detect").as_posix() for path in Path("runs").rglob("*") if path.is_file()}
    assert saved == {f"exp{n}/{name}" for n in (2, 3) for name in ("a.jpg", "a-2.jpg")} | {
        "exp/crops/_._red/a.jpg", "exp/crops/_._red/a-2.jpg", "exp/crops/blue/a.jpg"
    }  # fmt: skip


def test_official_names_and_their_keywords(square_weights, capsys):
    entry_points = {
        name for name, value in runpy.run_path(ROOT / "hubconf.py").items() if callable(value) and name[0] != "_"
    }
    assert entry_points == {"custom", *(f"yolov5{size}{suffix}" for size in "nsmlx" for suffix in ("", "6"))}
    shutil.copyfile(square_weights, "yolov5s6.pt")
    model = load_hub_model(
        "yolov5s6", pretrained=True, channels=3, classes=80, autoshape=True, force_reload=True, device=None
    )
    assert get_boxes_by_name(model(RGB, 128)) == BOXES and capsys.readouterr().out == ""
    for keyword, value in {"pretrained": False, "channels": 4, "classes": 10, "autoshape": False}.items():
        with pytest.raises(ValueError, match=f"{keyword}={value} gives a network to train"):
            load_hub_model("yolov5s6", **{keyword: value})


def test_other_model_families_return_boxes():
    checkpoints.save_checkpoint({"model": checkpoints.build_anchor_free_model()}, "other.pt")
    model = load_hub_model("custom", "other.pt")
    model.conf = 0
    assert set(model(RGB, 64).pandas().xyxy[0]["name"]) == {"thing"}


CALLER = """
import pickle, sys, torch
import {before}
model = torch.hub.load({root!r}, "custom", path={weights!r}, source="local", _verbose=False)
results = pickle.loads(pickle.dumps(model("a.png", size=128)))
results.save()
import models, utils
assert (models.OWNER, utils.OWNER, len(results.pred[0])) == ("caller", "caller", 1)
assert not [name for name in sys.modules if name.startswith(("models.", "utils.", "detect"))]
"""


@pytest.mark.slow
def test_hub_does_not_shadow_caller_utils_and_models(square_weights):
    """One is imported before the model is loaded, and the other after."""
    write_image("a.png")
    Path("models").mkdir()
    for file in ("utils.py", "models/__init__.py"):
        Path(file).write_text("OWNER = 'caller'")
    subprocess.run(
        [sys.executable, "-c", CALLER.format(before="utils", root=str(ROOT), weights=str(square_weights))], check=True
    )


def test_inner_model_attributes_and_stage_times():
    network = checkpoints.build_square_detector()
    network.yaml = {"nc": 3, "anchors": [[32, 32]], "backbone": [[-1, 1, "Conv", [3, 32, 8]]]}
    model = load_hub_model("custom", checkpoints.save_checkpoint({"model": network}, Path("best.pt")))
    inner = model.model
    assert (inner.device, inner.fp16, inner.nc, inner.yaml) == (torch.device("cpu"), False, 3, network.yaml)
    inner.warmup(imgsz=(1, 3, 128, 128))
    results = model([np.zeros((128, 128, 3), np.uint8)] * 2, size=128)
    assert [stage.t * 1000 / 2 for stage in results.times] == pytest.approx(results.t)
    assert model.half().model.fp16
