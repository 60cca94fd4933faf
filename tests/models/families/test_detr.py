"""DETR, compared with a reference built from torch's layers."""

import argparse
import json
import os
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from detect import Detector
from models.api import RuntimeConfig, load_model
from tests.detr_reference import QUERY_COUNT, ReferenceDetr, build_panoptic_state_dict
from tests.helpers import (
    assert_usage_error,
    compute_matched_fraction,
    make_scene,
    read_output_files,
    read_records,
    run_cli,
    write_image,
    write_video,
)
from utils.config.class_names import load_coco_metadata
from utils.postprocess.panoptic import merge_panoptic_masks
from utils.preprocess.letterbox import Letterbox

NOISE_IMAGES = np.random.default_rng(0).integers(0, 256, (2, 70, 100, 3), np.uint8)
WIDE_IMAGE = make_scene(size=(100, 200))


def save_detr_checkpoint(model, name="detr.pth", **extra):
    torch.save({"model": model if isinstance(model, dict) else model.state_dict(), **extra}, name)
    return name


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("variant", ["plain", "dc5 by name", "training checkpoint", "one layer"])
def test_original_checkpoint_matches_torch_reference(variant, backend):
    is_training_checkpoint, decoder_layers = variant == "training checkpoint", 1 if variant == "one layer" else None
    reference = ReferenceDetr(
        5, dilated=is_training_checkpoint or "dc5" in variant, head_count=4 if is_training_checkpoint else 8
    )
    extra = {"args": argparse.Namespace(dilation=True, nheads=4)} if is_training_checkpoint else {}
    model = load_model(
        [save_detr_checkpoint(reference, f"{variant}.pth", **extra)],
        RuntimeConfig("cpu", backend, 2, visualize=True, decoder_layers=decoder_layers),
    )
    for image, prediction in zip(NOISE_IMAGES, model.open_sessions(1)[0](NOISE_IMAGES, 0), strict=True):
        scores, boxes, attention = reference(image, decoder_layers)
        np.testing.assert_allclose(prediction.scores, scores[:, :-1], atol=1e-4)
        np.testing.assert_allclose(prediction.boxes, boxes * torch.tensor([100, 70] * 2), atol=0.01)
        np.testing.assert_allclose(prediction.attention, attention, atol=1e-4)


@pytest.mark.parametrize(
    ("category_id", "class_id", "name"), [(1, 0, "person"), (13, 11, "stop sign"), (90, 79, "toothbrush")]
)
def test_coco_categories_map_to_yolo_ids_and_boxes_are_clipped(category_id, class_id, name):
    detections = Detector(
        save_detr_checkpoint(ReferenceDetr(91).set_constant_output(category_id)),
        imgsz=64,
        device="cpu",
        classes=[class_id],
    )(WIDE_IMAGE)
    assert detections.name == [name] * QUERY_COUNT
    np.testing.assert_allclose(detections.xyxy[0], [0, 25, 30, 75], atol=0.01)


@pytest.mark.parametrize(
    ("options", "expected_count"),
    [
        ({}, QUERY_COUNT),
        ({"max_det": 5}, 5),
        ({"classes": 1}, 0),
        ({"iou_thres": 0.9}, 1),
        ({"agnostic_nms": True}, 1),
        ({"nms_method": "diou"}, 1),
    ],
)
def test_nms_runs_only_when_requested(options, expected_count):
    assert (
        len(
            Detector(save_detr_checkpoint(ReferenceDetr(91).set_constant_output(1)), imgsz=64, device="cpu", **options)(
                WIDE_IMAGE
            )
        )
        == expected_count
    )


def test_no_object_and_low_scores_give_no_detections():
    assert not Detector(
        save_detr_checkpoint(ReferenceDetr(91).set_constant_output(91)), imgsz=64, device="cpu", conf_thres=0.1
    )(WIDE_IMAGE)
    low_score_weights = save_detr_checkpoint(ReferenceDetr(91).set_constant_output(1, logit=5))  # 0.62
    assert [
        len(Detector(low_score_weights, imgsz=64, device="cpu", conf_thres=threshold)(WIDE_IMAGE))
        for threshold in (None, 0.6)
    ] == [0, QUERY_COUNT]


@pytest.mark.slow
@pytest.mark.parametrize("filename", ["model.safetensors", "pytorch_model.bin"])
def test_fine_tuned_directory_supports_video_tiles_and_attention(filename):
    Path("tuned").mkdir()
    weights = {
        name: x.bfloat16() if x.is_floating_point() else x
        for name, x in ReferenceDetr(2).set_constant_output(1).state_dict().items()
    }
    (save_file if filename.endswith("safetensors") else torch.save)(weights, f"tuned/{filename}")
    Path("tuned/config.json").write_text(json.dumps({"model_type": "detr", "id2label": {0: "crack", 1: "dent"}}))
    arguments = ["--weights", "tuned", "--imgsz", 64, "--max-det", 2, "--exist-ok", "--device", "cpu"]
    assert (
        "Found 6 dent"
        in run_cli(*arguments, "--source", write_video("clip.mp4", [WIDE_IMAGE] * 3), "--tile", 96).stdout
    )
    for tile_arguments in ([], ["--tile", 96]):
        run_cli(*arguments, "--source", write_image("a.png", WIDE_IMAGE), "--visualize", *tile_arguments)
        assert (
            cv2.imread("runs/detect/exp/a/attention1.jpg").shape == WIDE_IMAGE.shape
            and "a/attention2.jpg" not in read_output_files()
        )


def test_excess_decoder_layers_and_unknown_weights_are_rejected():
    weights = ReferenceDetr(2).state_dict()
    assert "must be at most 2" in assert_usage_error("--weights", save_detr_checkpoint(weights), "--decoder-layers", 3)
    assert "encoder.norm.weight" in assert_usage_error(
        "--weights", save_detr_checkpoint(weights | {"transformer.encoder.norm.weight": torch.ones(1)})
    )


@pytest.mark.slow
@pytest.mark.parametrize(("category_id", "expected_count"), [(250, 0), (187, 1), (1, None)])
def test_panoptic_maps_match_annotations_on_both_backends(category_id, expected_count):
    weights = save_detr_checkpoint(
        build_panoptic_state_dict(ReferenceDetr(250).set_constant_output(category_id, logit=12))
    )
    id_maps = []
    for backend in ("auto", "torch"):
        run_cli(
            "--weights",
            weights,
            "--source",
            write_image("7.png", NOISE_IMAGES[0]),
            "--imgsz",
            64,
            "--backend",
            backend,
            "--device",
            "cpu",
            "--exist-ok",
            "--save-json",
        )
        id_maps.append(cv2.imread("runs/detect/exp/panoptic/7.png").astype(int) @ [65_536, 256, 1])
    (annotation,) = json.loads(read_output_files()["panoptic.json"])["annotations"]
    segments = annotation["segments_info"]
    assert (id_maps[0] == id_maps[1]).mean() > 0.95 and id_maps[1].shape == (70, 100) and annotation["image_id"] == 7
    assert len(segments) == expected_count if expected_count is not None else len(segments) > 1
    assert all(
        segment["category_id"] == category_id and segment["area"] == (id_maps[1] == segment["id"]).sum()
        for segment in segments
    )
    assert len(read_records()[0]["detections"]) == QUERY_COUNT * (category_id == 1)


def test_panoptic_checkpoint_with_task_detect_has_no_segments():
    weights = save_detr_checkpoint(build_panoptic_state_dict(ReferenceDetr(250).set_constant_output(1, logit=12)))
    model = load_model([weights], RuntimeConfig("cpu", "torch", task="detect"))
    prediction = model.open_sessions(1)[0](NOISE_IMAGES[:1], 0)[0]
    assert (model.config.task, len(model.runtimes), prediction.segments) == ("detect", 1, None)
    assert len(prediction.boxes) == QUERY_COUNT


def test_merge_joins_stuff_segments_and_drops_tiny_ones():
    masks = np.full((4, 8, 12), -5, np.float32)
    masks[0, :, :4], masks[1, :, 4:8], masks[2, :, 8:], masks[3, 0, 0] = 1, 1, 1, 9
    masks[1, :, 8:] = 0
    prediction = {
        "masks": masks,
        "mask_categories": np.array([1, 2, 2, 1]),
        "mask_things": np.array([True, False, False, True]),
    }
    ids, segments = merge_panoptic_masks(*prediction.values(), Letterbox((8, 12), (8, 12), (8, 12)), ["", "cat", "sky"])
    assert [(segment["name"], segment["area"], segment["bbox"]) for segment in segments] == [
        ("cat", 32, [0, 0, 4, 8]),
        ("sky", 64, [4, 0, 8, 8]),
    ]
    assert ids[0].tolist() == [1] * 4 + [2] * 8


@pytest.mark.slow
def test_real_model_matches_transformers_and_expected_ap(testdata, require_dependency):
    require_dependency(os.environ.get("LOOKONCE_TEST_HUB"), "LOOKONCE_TEST_HUB=1, which allows a download of 167 MB")
    arguments = ["--weights", "facebook/detr-resnet-50", "--device", "cpu"]
    sample_paths = sorted((testdata / "coco/images").iterdir())[::4]  # the AP below covers all of them
    Path("sample.txt").write_text("\n".join(map(str, sample_paths)))
    run_cli(*arguments, "--source", "sample.txt", "--nosave", "--save-json")
    reference, actual, expected = json.loads((testdata / "expected/detr-resnet-50.json").read_text()), {}, {}
    for record in read_records():
        stem, limits = Path(record["source"]).stem, [record["width"], record["height"]] * 2
        actual[stem] = [
            [int(load_coco_metadata()["category_ids"][detection["class"]]), *detection["box"], detection["confidence"]]
            for detection in record["detections"]
        ]
        expected[stem] = [
            [detection[5], *np.clip(detection[:4], 0, limits), detection[4]]
            for detection in reference[stem]["rows"]
            if detection[4] > 0.7
        ]
    print(f"agreement: {(matched_fraction := compute_matched_fraction(actual, expected, score_tolerance=0.01)):.2%}")
    assert matched_fraction >= 0.99
    offline_environment = os.environ | {"HF_ENDPOINT": "http://127.0.0.1:9"}
    arguments += ["--data", testdata / "coco/instances.json"]
    run_cli(*arguments, script="val.py", env=offline_environment, timeout=1800)  # up to 7 s a photo on one slow core
    assert json.loads(Path("runs/val/exp/results.json").read_text())["results"][0]["AP"] == pytest.approx(
        46.90, abs=0.2
    )
