import io
import json
import os
import shutil
import signal
import subprocess
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch

import detect
from models.base import RuntimeConfig
from tests.detr_reference import ReferenceDetr, build_panoptic_state_dict
from tests.helpers import (
    BLUE,
    RED,
    ROOT,
    TWO_SQUARES,
    assert_usage_error,
    build_command,
    make_scene,
    read_output_files,
    wait_until,
    write_image,
    write_video,
)
from utils.core.errors import UsageError
from utils.ops.detection_filter import DetectionFilter
from utils.postprocess.registry import TASK_HANDLERS
from utils.postprocess.segment import render_masks
from utils.postprocess.views import View, postprocess_views
from utils.preprocess.letterbox import Letterbox
from utils.replay.manifest import REPLAY_FIXED_OPTIONS
from utils.replay.serialization import SavedPrediction, pack_prototypes, unpack_prototypes

TEXT_OUTPUTS = {"save_txt": True, "save_conf": True, "save_json": True, "save_table": True, "save_coco": True}
LABELS_ONLY = TEXT_OUTPUTS | {"nosave": True}
EXPORTS = {"save_dataset": ["yolo", "coco"], "save_sorted": True, "save_events": True}
FILTER_OPTION_SETS = [
    {},
    {"conf_thres": 0.3, "iou_thres": 0.8, "max_det": 3},
    {"agnostic_nms": True, "nms_method": "merge", "iou_thres": 0.1},
    {"nms_method": "soft", "classes": [0], "per_class_conf": {0: 0.27}, "roi": [0.0, 0.0, 0.7, 1.0]},
]


def run_and_read_outputs(**options):
    summary = detect.run(**options)
    files = read_output_files(summary.folder)
    return {name: data for name, data in files.items() if not name.startswith(("run.json", "candidates"))}


def save_candidates(**options):
    return detect.run(**options, save_candidates=True, nosave=True).folder


def assert_replay_matches(saved, input_options, option_sets, output_options=LABELS_ONLY):
    for filter_options in option_sets:
        expected_outputs = run_and_read_outputs(**input_options, **filter_options, **output_options)
        assert any(name.startswith("labels/") for name in expected_outputs)
        assert run_and_read_outputs(replay=saved, **filter_options, **output_options) == expected_outputs


@pytest.fixture
def input_options(square_weights):
    """The options that determine the model's input, for a directory of images, a video and a corrupt file."""
    (
        write_image("in/a.png", TWO_SQUARES),
        write_image("in/a.jpg"),
        write_image("in/empty.png", make_scene()),
        write_image("in/sub/b.png", TWO_SQUARES),
    )
    Path("in/bad.jpg").write_text("not an image")
    write_video("in/v.mp4", [make_scene((20 + 8 * (index // 3), 36, RED), (84, 76, BLUE)) for index in range(12)])
    return {"weights": square_weights, "source": "in", "imgsz": 128, "device": "cpu", "recursive": True}


@pytest.fixture
def coco_options(testdata):
    Path("photos").mkdir()
    for number in (785, 872):
        shutil.copy(testdata / f"coco/images/{number:012}.jpg", "photos")
    return {"source": "photos", "imgsz": 320, "device": "cpu"}


@pytest.mark.parametrize(
    "extra_options", [{}, {"tile": 96}, {"augment": True}, {"skip_still": True}, {"vid_stride": 5}, {"batch_size": 4}]
)
def test_a_replay_gives_the_files_of_a_fresh_run(input_options, extra_options):
    saved = save_candidates(**input_options, **extra_options)
    assert_replay_matches(saved, input_options | extra_options, FILTER_OPTION_SETS)
    assert_replay_matches(
        saved,
        input_options | extra_options,
        [{"count_line": [0.4, 0.0, 0.4, 1.0]}],
        TEXT_OUTPUTS | {"save_crop": True} | EXPORTS,
    )
    assert_replay_matches(saved, input_options | extra_options, [{"blur": ["red"]}], TEXT_OUTPUTS)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("weights", "extra_options"),
    [
        (["checkpoints/real/yolov5n.pt", "trained/yolov8n.pt"], {}),
        (["trained/yolov8n-seg.pt"], {"tile": 448}),
        (["trained/yolov8n-pose.pt"], {}),
    ],
)
def test_real_models_replay_exactly(testdata, coco_options, weights, extra_options):
    coco_options |= {"weights": [testdata / name for name in weights], **extra_options}
    assert_replay_matches(save_candidates(**coco_options), coco_options, FILTER_OPTION_SETS[2:])


@pytest.mark.parametrize(
    ("weights", "source", "option_sets"),
    [
        ("yolov8n-obb.pt", "aerial/P1888.png", [{"conf_thres": 0.4, "iou_thres": 0.1}, {"nms_method": "soft"}]),
        ("yolo11n-cls-pets.pt", "coco/images/000000000785.jpg", [{}, {"max_det": 1, "conf_thres": 0.3}]),
    ],
)
def test_oriented_boxes_and_classes_replay_exactly(testdata, weights, source, option_sets):
    input_options = {
        "weights": testdata / "trained" / weights,
        "source": testdata / source,
        "imgsz": 640,
        "device": "cpu",
    }
    assert_replay_matches(
        save_candidates(**input_options),
        input_options,
        option_sets,
        {"save_txt": True, "save_conf": True, "save_json": True},
    )


def test_detrs_boxes_and_segments_replay_exactly():
    torch.save({"model": build_panoptic_state_dict(ReferenceDetr(250).set_constant_output(1, logit=12))}, "detr.pth")
    noise = np.random.default_rng(0).integers(0, 256, (70, 100, 3), np.uint8)
    input_options = {
        "weights": "detr.pth",
        "source": write_image("7.png", noise),
        "imgsz": 64,
        "device": "cpu",
        "backend": "torch",
    }
    assert_replay_matches(save_candidates(**input_options), input_options, [{}, {"iou_thres": 0.5}], TEXT_OUTPUTS)


@pytest.mark.parametrize("seed", range(12))
def test_compressed_prototypes_give_identical_masks(seed):
    rng = np.random.default_rng(seed)
    letterbox = Letterbox.fit_inside(tuple(rng.choice([9, 60, 500], 2).tolist()), (96, 128))
    prototypes = np.array([cv2.resize(grid, (32, 24)) for grid in rng.normal(size=(8, 3, 4))], np.float32)
    boxes, coefficients = rng.uniform(0, 110, (4, 4)), rng.normal(size=(4, 8))
    columns = (boxes, np.ones(4), np.ones((4, 1)), coefficients)
    prediction = SavedPrediction(*(column.astype(np.float32) for column in columns), prototypes=prototypes)
    packed = pack_prototypes(prediction, letterbox)
    restored = replace(prediction, prototypes=unpack_prototypes(io.BytesIO(packed), prototypes.shape))
    view, detection_filter = View((0, 0, *letterbox.source_size[::-1]), letterbox), DetectionFilter(1, 0, 1)
    detections = (
        render_masks(postprocess_views([view], [x], detection_filter, ["x"], 9, False, TASK_HANDLERS["segment"])[0])
        for x in (prediction, restored)
    )
    before, after = (
        [mask.rle(letterbox.source_size) for mask in view_detections.masks] for view_detections in detections
    )
    assert before == after and len(packed) < prototypes.nbytes


def test_every_runtime_option_is_fixed_or_irrelevant_to_replay():
    irrelevant_fields = {"can_capture_graphs", "device", "backend", "threads", "concurrency"}
    # those two are rejected
    assert set(RuntimeConfig._fields) - set(REPLAY_FIXED_OPTIONS) == irrelevant_fields | {
        "visualize",
        "update",
    }


@pytest.mark.slow
def test_ray_saves_and_replays_the_same_files(input_options):
    local, distributed = save_candidates(**input_options), save_candidates(**input_options, ray="local", threads=1)
    assert read_output_files(local / "candidates") == read_output_files(distributed / "candidates")
    assert run_and_read_outputs(replay=distributed, ray="local", threads=1, **TEXT_OUTPUTS) == run_and_read_outputs(
        **input_options, **TEXT_OUTPUTS, threads=1
    )


@pytest.mark.slow
def test_replay_tracks_with_low_confidence_boxes_of_untracked_run(testdata, yolov5n):
    clip = {"weights": yolov5n, "source": testdata / "tracking/TUD-Campus.mp4", "imgsz": 256, "vid_stride": 2}
    saved = save_candidates(**clip, conf_thres=0.6)
    assert_replay_matches(saved, clip, [{"track": True, "conf_thres": 0.6}])
    assert run_and_read_outputs(replay=saved, **LABELS_ONLY) == run_and_read_outputs(
        **clip, conf_thres=0.6, **LABELS_ONLY
    )


@pytest.mark.parametrize("saved_with", [{}, {"fps": 10}])
def test_images_replay_as_a_video_at_any_rate(input_options, saved_with):
    for number in range(12):
        write_image(f"frames/{number}.png", make_scene((20 + 8 * (number // 2), 36, RED)))
    Path("frames/5.png").write_text("not an image")
    input_options |= {"source": "frames", "vid_stride": 2}
    saved = save_candidates(**input_options, **saved_with)
    for output_options in (LABELS_ONLY, TEXT_OUTPUTS):
        assert_replay_matches(saved, input_options, [{"fps": 5, "track": True}], output_options)
    expected_outputs = run_and_read_outputs(**input_options, **saved_with, **LABELS_ONLY)
    shutil.copytree("frames", "copy", copy_function=shutil.copyfile), shutil.rmtree("frames")
    assert run_and_read_outputs(replay=saved, **LABELS_ONLY) == expected_outputs
    copied = {"source": "copy", "fps": 5, **TEXT_OUTPUTS}
    assert run_and_read_outputs(replay=saved, **copied) == run_and_read_outputs(**input_options | copied)
    write_image("copy/1.png", TWO_SQUARES)
    assert "1.png: the input has changed" in str(detect.run(replay=saved, source="copy", fps=5, max_frames=2).failed)


def test_labels_need_neither_weights_nor_images_and_the_run_may_move(input_options, square_weights):
    input_options["weights"] = shutil.copy(square_weights, "mine.pt")
    expected_outputs = run_and_read_outputs(**input_options, **LABELS_ONLY)
    shutil.move(save_candidates(**input_options), "elsewhere")
    os.unlink("mine.pt"), os.unlink("elsewhere/.journal.jsonl"), shutil.move("in", "moved")
    assert run_and_read_outputs(replay="elsewhere", **LABELS_ONLY) == expected_outputs
    with pytest.raises(UsageError, match="are missing: pass their new path as --source"):
        detect.run(replay="elsewhere")


def test_source_finds_copies_and_a_changed_file_fails(input_options):
    saved = save_candidates(**input_options)
    shutil.copytree("in", "copy", copy_function=shutil.copyfile)
    assert run_and_read_outputs(replay=saved, source="copy", **TEXT_OUTPUTS) == run_and_read_outputs(
        **input_options | {"source": "copy"}, **TEXT_OUTPUTS
    )
    assert detect.run(replay=saved, source="copy/sub/b.png").counts == {"red": 1, "blue": 1}
    write_image("copy/new.png")
    data = Path("copy/a.png").read_bytes()
    Path("copy/a.png").write_bytes(data[:-1] + b"x")
    failed = {
        Path(x).name: message for x, message in detect.run(replay=saved, source="copy", nosave=True).failed.items()
    }
    assert failed.keys() == {"a.png", "new.png", "bad.jpg"}
    assert "has changed" in failed["a.png"] and "no candidates" in failed["new.png"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"conf_thres": 0.2}, "--conf-thres 0.2 is below the 0.25"),
        ({"per_class_conf": {"red": 0.2}}, "--per-class-conf 0.2 is below"),
        ({"imgsz": 64}, "saved with --imgsz 128 128"),
        ({"vid_stride": 1}, "saved with --vid-stride 2"),
        ({"tile": 64}, "saved without --tile"),
        ({"int8": True}, "saved without --int8"),
        ({"skip_still": True}, "saved without --skip-still"),
        ({"weights": "other.pt"}, "--weights differ from those"),
        ({"visualize": True}, "needs the model"),
        ({"source": ROOT / "data/images"}, "no file of the source has candidates"),
        ({"replay": "in"}, "not the directory of a run with --save-candidates"),
    ],
)
def test_options_that_need_the_model_are_rejected(input_options, options, message):
    saved = save_candidates(**input_options, vid_stride=2)
    with pytest.raises(UsageError, match=message):
        detect.run(**{"replay": saved, "project": "replays"} | options)
    assert not Path("replays").exists()


def test_the_saving_command_can_be_repeated_with_replay(input_options):
    assert detect.run(**input_options, replay=save_candidates(**input_options), nosave=True).frames == 16


def test_corruption_is_reported_and_never_changes_results(input_options):
    os.unlink("in/bad.jpg")
    saved, rng = save_candidates(**input_options), np.random.default_rng(0)
    expected = run_and_read_outputs(replay=saved, **LABELS_ONLY)
    for path in [saved / "candidates.jsonl", *saved.glob("candidates/*.json"), *saved.rglob("[av].[pm]*.bin")]:
        data = path.read_bytes()
        flipped = [data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :] for at in rng.integers(0, len(data), 6)]
        for corrupted in [b"", data[: len(data) // 2 + 1], bytes(len(data)), *flipped]:
            path.write_bytes(corrupted)
            try:
                summary = detect.run(replay=saved, **LABELS_ONLY)
                assert (
                    summary.failed
                    or read_output_files(summary.folder)["detections.jsonl"] == expected["detections.jsonl"]
                )
                assert all("candidates" in message for message in summary.failed.values())
            except UsageError as error:
                assert "candidates" in str(error)
        path.write_bytes(data)


def test_index_with_missing_lines_warns(input_options, caplog):
    index = save_candidates(**input_options) / "candidates.jsonl"
    index.write_text(index.read_text().splitlines(keepends=True)[0])
    assert detect.run(replay=index, nosave=True).frames == 1 and "does not list all" in caplog.text


def test_reruns_and_resumed_runs_replay_as_one(input_options):
    directory = {"name": "shared", "exist_ok": True}
    saved = save_candidates(**input_options, **directory, max_frames=9)
    assert run_and_read_outputs(replay=saved, **TEXT_OUTPUTS) == run_and_read_outputs(
        **input_options, max_frames=9, **TEXT_OUTPUTS
    )
    save_candidates(**input_options, name="shared", resume=True)
    assert_replay_matches(saved, input_options, [{}])
    # processes fewer video frames, so the earlier candidates stay
    save_candidates(**input_options, **directory, max_frames=7, conf_thres=0.3)
    assert_replay_matches(saved, input_options, [{"conf_thres": 0.3}])
    save_candidates(**input_options | {"source": "in/sub", "imgsz": 64}, **directory)
    with pytest.raises(UsageError, match="different models or settings"):
        detect.run(replay=saved)
    assert detect.run(replay=saved, source="in/v.mp4", nosave=True).frames == 12


@pytest.mark.posix
def test_killed_run_replays_completed_frames(model_arguments):
    write_video("v.mp4", [TWO_SQUARES] * 1500, preset="ultrafast")
    with subprocess.Popen(
        build_command(*model_arguments, "--source", "v.mp4", "--save-candidates", "--nosave"), stdout=-3
    ) as process:
        wait_until(lambda: sum(path.stat().st_size for path in Path("runs").rglob("*.bin")) > 5000)
        process.send_signal(signal.SIGKILL)
    summary = detect.run(replay="runs/detect/exp", nosave=True)
    assert summary.frames > 5 and summary.counts == dict.fromkeys(["red", "blue"], summary.frames)
    assert not summary.failed


def test_format_1_still_replays():
    saved = ROOT / "tests/formats/candidates-1"
    expected = {name: data for name, data in read_output_files(saved).items() if name.startswith("labels/")}
    assert expected and run_and_read_outputs(replay=saved, nosave=True, save_txt=True, save_conf=True) == expected


def test_newer_format_is_rejected():
    shutil.copytree(ROOT / "tests/formats/candidates-1", "later")
    Path("later/candidates.jsonl").write_text(json.dumps({"format": 2}) + "\n")
    assert "a later lookonce" in assert_usage_error("--replay", "later")
