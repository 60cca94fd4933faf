"""The mask, keypoint, oriented box and classification heads, combined with options that modify the network."""

import math
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torchvision import transforms

from detect import Detector, run
from models.api import ModelError, RuntimeConfig, load_model
from models.backends import torch_runtime
from models.families.yolo import model as yolo_model
from models.families.yolo.model import AugmentTransform
from models.prediction import Prediction
from tests import checkpoints
from tests.checkpoints import StubLayer
from tests.helpers import ONE_SQUARE, ROOT, assert_usage_error, write_image
from tests.models.families.test_references import BACKENDS, get_task_columns, load_and_predict

IMAGES = np.random.default_rng(0).integers(0, 256, (3, 8, 12, 3), np.uint8).repeat(8, 1).repeat(8, 2)
HEADS = {"segment": "Segment", "pose": "Pose", "obb": "OBB", "detect": "Detect"}
MODULES = "ultralytics.nn.modules"


def build_conv(in_channels, out_channels, size):
    return StubLayer(
        f"{MODULES}.conv.Conv", conv=nn.Conv2d(in_channels, out_channels, size, padding=size // 2), act=nn.SiLU()
    )


def save_task_model(task, name=None, seed=0, kpt_shape=(4, 3), upsample=None):
    """Save a random model with two classes and one level. Return its path and its layers."""
    torch.manual_seed(seed)

    def build_branch(width):
        return nn.ModuleList([nn.Sequential(build_conv(8, 8, 3), build_conv(8, 8, 3), nn.Conv2d(8, width, 1))])

    scores = nn.ModuleList([nn.Sequential(nn.Conv2d(8, 2, 1))])
    head = StubLayer(f"{MODULES}.head.{HEADS[task]}", cv2=build_branch(4), cv3=scores, nc=2, reg_max=1, f=[-1])
    head.stride = torch.tensor([8.0])
    if task != "detect":
        head.cv4 = build_branch({"segment": 5, "pose": math.prod(kpt_shape), "obb": 1}[task])
    if task == "segment":
        children = {
            "cv1": build_conv(8, 6, 3),
            "upsample": upsample or nn.ConvTranspose2d(6, 6, 2, 2),
            "cv2": build_conv(6, 6, 3),
        }
        head.nm, head.proto = 5, StubLayer(f"{MODULES}.block.Proto", **children, cv3=build_conv(6, 5, 1))
    head.kpt_shape = kpt_shape
    stem = nn.Conv2d(3, 8, 8, 8)
    stem.f, stem.weight.data = -1, stem.weight.data * 5
    model = StubLayer("ultralytics.nn.tasks.DetectionModel", model=nn.Sequential(stem, head), names=["a", "b"])
    return checkpoints.save_checkpoint({"model": model}, name or f"{task}.pt"), model.model


def save_classifier(steps, implementation="ultralytics", name="classify.pt"):
    """Save a classifier whose logits are the normalized input's mean color and its horizontal variation."""
    input_conv = nn.Conv2d(3, 4, 3, bias=False)
    input_conv.weight.data = torch.zeros(4, 3, 3, 3)
    input_conv.weight.data[:3, :, 1, 1], input_conv.weight.data[3, 0, 1] = torch.eye(3), torch.tensor([-9.0, 9, 0])
    linear = nn.Linear(4, 4, bias=False)
    linear.weight.data = torch.eye(4)
    body = StubLayer(f"{MODULES}.conv.Conv", conv=input_conv, act=nn.LeakyReLU(0.5))
    path = f"{MODULES}.head.Classify" if implementation == "ultralytics" else "models.common.Classify"
    head = StubLayer(path, conv=body, pool=nn.AdaptiveAvgPool2d(1), drop=nn.Dropout(), linear=linear, f=-1)
    model = StubLayer("models.yolo.ClassificationModel", model=nn.Sequential(head), names=list("rgbv"))
    if steps:
        model.transforms = transforms.Compose(steps)
    checkpoints.save_checkpoint({"model": model, "optimizer": {"state": torch.zeros(9999)}}, name)
    return name, lambda x: body.act(input_conv(x)).mean((1, 2)).softmax(0).detach().numpy()


def to_table(prediction):
    return np.column_stack([prediction.boxes, prediction.scores, get_task_columns(prediction)[0]])


def compute_masks(prediction):
    return np.tensordot(prediction.coefficients, prediction.prototypes, 1)


@BACKENDS
@pytest.mark.parametrize("task", ["segment", "pose", "obb"])
def test_sparse_batch_matches_dense_single_images(task, backend, monkeypatch):
    monkeypatch.setattr(yolo_model, "MIN_LOGIT_MARGIN", 0)
    (session,) = load_model([save_task_model(task)[0]], RuntimeConfig("cpu", backend)).open_sessions(1)
    dense_predictions = [session(image[None], 0)[0] for image in IMAGES]
    min_score = float(np.quantile(dense_predictions[0].scores.max(1), 0.9))
    for sparse, dense in zip(session(IMAGES, min_score), dense_predictions, strict=True):
        assert 0 < len(sparse.boxes) < len(dense.boxes) / 2
        np.testing.assert_allclose(to_table(sparse), to_table(dense)[dense.scores.max(1) > min_score], atol=1e-3)
        if task == "segment":
            np.testing.assert_allclose(sparse.prototypes, dense.prototypes, atol=1e-5)
    assert [to_table(sparse).shape for sparse in session(IMAGES, 1)] == [
        (0, to_table(dense_predictions[0]).shape[1])
    ] * 3


@BACKENDS
@pytest.mark.parametrize(
    "upsample",
    [nn.ConvTranspose2d(6, 6, 2, 2, bias=bias) for bias in (True, False)]
    + [nn.Upsample(scale_factor=2, mode=mode) for mode in ("nearest", "bilinear")],
)
@torch.no_grad()
def test_fused_prototype_layers_match_unfused_layers(upsample, backend):
    weights, (stem, head) = save_task_model("segment", upsample=upsample)
    x = stem(torch.from_numpy(IMAGES[:1] / np.float32(255)).permute(0, 3, 1, 2))
    for layer in head.proto.children():
        x = layer.act(layer.conv(x)) if isinstance(layer, StubLayer) else layer(x)
    np.testing.assert_allclose(load_and_predict(weights, IMAGES[:1], backend)[1][0].prototypes, x[0], atol=1e-6)


@pytest.mark.parametrize("task", ["segment", "pose"])
def test_task_detect_gives_same_boxes_without_reading_task_branches(task):
    weights, layers = save_task_model(task)
    (full_prediction,) = load_and_predict(weights, IMAGES[:1])[1]
    # the full network is already in the cache
    config, (box_prediction,) = load_and_predict(weights, IMAGES[:1], task="detect")
    assert (config.task, config.keypoint_shape, box_prediction.prototypes) == ("detect", None, None)
    np.testing.assert_allclose(to_table(box_prediction), to_table(full_prediction)[:, :6], atol=1e-4)

    layers[1].cv4[0][0] = StubLayer("some.fork.Layer")
    checkpoints.save_checkpoint({"model": StubLayer("models.yolo.Model", model=layers)}, weights)
    assert np.array_equal(
        to_table(load_and_predict(weights, IMAGES[:1], task="detect")[1][0]), to_table(box_prediction)
    )
    with pytest.raises(ModelError, match="some.fork.Layer"):
        load_and_predict(weights, IMAGES[:1])


def test_blur_falls_back_to_box_for_empty_mask():
    weights, layers = save_task_model("segment")
    for values in layers[1].cv4[0][2].parameters():
        values.data.zero_()
    checkpoints.save_checkpoint({"model": StubLayer("models.yolo.Model", model=layers, names=["a", "b"])}, weights)
    write_image("a.png", IMAGES[0])
    options = {"weights": weights, "source": "a.png", "imgsz": 96, "device": "cpu", "blur": True}
    masks, boxes = (cv2.imread(str(run(**options, task=task).folder / "a.png")) for task in ("segment", "detect"))
    assert np.array_equal(masks, boxes) and not np.array_equal(boxes, IMAGES[0])


def test_incompatible_task_combinations_are_rejected():
    files = {task: save_task_model(task)[0] for task in HEADS} | {"classify": save_classifier(None)[0]}
    assert "obb.pt: the model outputs oriented boxes, not the axis-aligned" in assert_usage_error(
        "--weights", "obb.pt", "--task", "detect"
    )
    for weights, config_overrides, cause in [
        (["classify"], {"task": "detect"}, "outputs classes"),
        (["detect"], {"task": "segment"}, "outputs axis-aligned boxes"),
        (["classify"], {"augment": True}, "got a classifier"),
        (["segment", "detect"], {}, "same task, or be run with --task detect"),
    ]:
        with pytest.raises(ModelError, match=cause):
            load_model([files[name] for name in weights], RuntimeConfig("cpu", "torch", **config_overrides))
    with pytest.raises(ModelError, match="same keypoint shape"):
        load_model(["pose.pt", save_task_model("pose", "other.pt", kpt_shape=(6, 2))[0]], RuntimeConfig("cpu", "torch"))
    assert load_model(["segment.pt", "pose.pt"], RuntimeConfig("cpu", "torch", task="detect")).config.task == "detect"


def test_ensemble_rows_keep_masks_of_their_source_model():
    files = [save_task_model("segment", f"{seed}.pt", seed)[0] for seed in range(2)]
    (ensemble_prediction,) = load_model(files, RuntimeConfig("cpu", "torch")).open_sessions(1)[0](IMAGES[:1], 0)
    member_masks = [compute_masks(load_and_predict(file, IMAGES[:1], "torch")[1][0]) for file in files]
    np.testing.assert_allclose(compute_masks(ensemble_prediction), np.concatenate(member_masks), atol=1e-6)


def test_classifier_ensemble_averages_probabilities():
    files = [save_classifier(None, "yolov5", "a.pt")[0], save_classifier([transforms.ToTensor()], "yolov5", "b.pt")[0]]
    (ensemble_prediction,) = load_model(files, RuntimeConfig("cpu", "torch")).open_sessions(1)[0](IMAGES[:1], 0)
    first, second = (load_and_predict(file, IMAGES[:1], "torch")[1][0].scores for file in files)
    assert not np.allclose(first, second) and np.allclose(ensemble_prediction.scores, (first + second) / 2)


@pytest.mark.parametrize("is_flipped", [False, True])
def test_augment_inverse_restores_original_coordinates(is_flipped):
    image = np.zeros((256, 384, 3), np.float32)
    cv2.fillPoly(image, [cv2.boxPoints(((100, 90), (120, 40), 20)).round().astype(np.int32)], (255,) * 3)

    def predict_rectangle(pixels):
        bright = (pixels[..., 0] > 127).astype(np.float32)
        (x, y), sides, degrees = cv2.minAreaRect(cv2.findNonZero(bright))
        angle = math.radians(degrees + 90 * (sides[0] < sides[1]))
        boxes, points = np.float32([[x, y, max(sides), min(sides)]]), np.float32([[[x, y, 0.9]]])
        maps = cv2.resize(bright, None, fx=0.25, fy=0.25, interpolation=cv2.INTER_AREA)[None]
        return Prediction(
            boxes, np.ones(1), np.ones((1, 1)), prototypes=maps, keypoints=points, angles=np.array([angle])
        )

    transform, expected = AugmentTransform((256, 384), 0.67, is_flipped), predict_rectangle(image)
    actual = predict_rectangle(transform.transform_images(image[None], 32)[0])
    transform.invert_prediction(actual, expected)
    np.testing.assert_allclose(actual.boxes, expected.boxes, atol=2)
    assert abs(math.sin(actual.angles[0] - expected.angles[0])) < 0.02
    assert np.abs(actual.prototypes - expected.prototypes).sum() < 0.15 * expected.prototypes.sum()
    if not is_flipped:  # pose models are never flipped
        np.testing.assert_allclose(actual.keypoints, expected.keypoints, atol=1)


@pytest.mark.parametrize("name", ["yolov8n-seg", "yolov8n-pose"])
def test_augment_detects_same_person(testdata, name):
    image_path, weights = ROOT / "data/images/astronaut.jpg", testdata / f"trained/{name}.pt"
    options = {"device": "cpu", "backend": "torch", "imgsz": 256, "classes": [0], "conf_thres": 0.5}
    baseline, augmented = (Detector(weights, augment=augment, **options)(image_path) for augment in (False, True))
    assert len(baseline) == len(augmented) == 1 and augmented.confidence[0] != baseline.confidence[0]
    if baseline.masks is not None:
        baseline_mask, augmented_mask = (
            detections.masks[0].full(cv2.imread(str(image_path)).shape[:2]) for detections in (baseline, augmented)
        )
        assert (baseline_mask & augmented_mask).sum() > 0.85 * (baseline_mask | augmented_mask).sum()
    else:
        assert np.abs(baseline.keypoints - augmented.keypoints)[0, :5, :2].max() < 12  # the face


@pytest.mark.parametrize("task", ["segment", "pose", "obb"])
def test_fp16_output_is_close_to_fp32(task, monkeypatch):
    monkeypatch.setattr(torch_runtime, "get_half_dtype", lambda device: torch.float16)
    full, half = (
        load_and_predict(save_task_model(task)[0], IMAGES[:1], "torch", half=half)[1][0] for half in (False, True)
    )
    assert to_table(half).dtype == np.float32 and 0 < np.abs(to_table(full) - to_table(half)).max() < 0.05


@BACKENDS
@pytest.mark.parametrize(("resized", "mode"), [(64, "bilinear"), (73, "bicubic")])
def test_classifier_applies_pickled_transforms(resized, mode, backend):
    steps = [transforms.Resize(resized, transforms.InterpolationMode(mode)), transforms.CenterCrop(64)]
    steps += [transforms.ToTensor(), transforms.Normalize(torch.tensor([0.1, 0.5, 0.3]), (0.5, 0.2, 1))]
    weights, reference = save_classifier(steps)
    image_path = ROOT / "data/images/chelsea.jpg"
    detections = Detector(weights, device="cpu", backend=backend)(image_path)
    expected = reference(transforms.Compose(steps)(Image.open(image_path)))
    np.testing.assert_allclose(detections.confidence, expected[detections.class_id], atol=2e-3)
    assert len(detections) == 4


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (transforms.Grayscale(), "unsupported step Grayscale"),
        (transforms.Normalize(0, 0), "a positive std"),
        (transforms.CenterCrop(10**6), "size must be"),
        (transforms.Resize(64, transforms.InterpolationMode.LANCZOS), "must be bilinear"),
    ],
)
def test_unsupported_preprocessing_is_rejected(step, cause):
    with pytest.raises(ModelError, match=f"classify.pt: the preprocessing .*{cause}"):
        load_model([save_classifier([step])[0]], RuntimeConfig("cpu"))


def test_update_preserves_classifier_preprocessing():
    weights, _ = save_classifier(
        [transforms.CenterCrop(32), transforms.Normalize(torch.ones(3) / 2, torch.ones(3) / 4)]
    )
    expected = Detector(weights, device="cpu")(ONE_SQUARE)
    run(weights, write_image("a.png"), device="cpu", update=True)
    assert Path(weights).stat().st_size < 9999 * 4
    assert np.array_equal(Detector(weights, device="cpu")(ONE_SQUARE).confidence, expected.confidence)


def test_visualize_saves_feature_maps_but_not_prototypes():
    directory = run(save_task_model("segment")[0], write_image("a.png"), imgsz=128, device="cpu", visualize=True).folder
    assert [path.name for path in directory.glob("a/*.npy")] == ["stage0_Conv2d_features.npy"]
