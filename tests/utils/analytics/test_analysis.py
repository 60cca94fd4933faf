"""Regions, tracks and lines."""

from collections import Counter
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch

from detect import Detector, run
from tests import checkpoints
from tests.cameras import make_mjpeg_handler
from tests.helpers import BLUE, RED, TWO_SQUARES, make_scene, read_output_files, read_records, write_image, write_video


def test_regions_filter_count_and_draw_detections(run_detect_cli):
    write_image("a.png", TWO_SQUARES)
    process = run_detect_cli(
        "--source",
        "a.png",
        "--roi",
        "left=0,0,0.5,1",
        "0,0,128,0,0,128",
        "--roi",
        "empty=100,0,128,20",
        "--save-json",
        "--max-det",
        1,
    )
    assert [(detection["name"], detection["regions"]) for detection in read_records()[0]["detections"]] == [
        ("red", ["left", "region2"])
    ]
    assert (
        "Inside left: 1 red\nInside region2: 1 red\nInside empty: nothing" in process.stdout
        and "--max-det" not in process.stdout
    )
    assert cv2.imread("runs/detect/exp/a.png")[120, 64].tolist() == [0, 215, 255]


@pytest.mark.parametrize("region", ["-10,-10,700,700", "0,0,1.01,1", "-.1,-.1,1.1,1.1", "-900,200,64,-900,900,200"])
def test_regions_may_extend_past_image(run_detect_cli, region):
    assert (
        "Inside region1: 1 red, 1 blue"
        in run_detect_cli("--source", write_image("a.png", TWO_SQUARES), "--roi", region).stdout
    )


@pytest.mark.parametrize("region", ["128,0,300,100", "-50,-50,-2,-2", "100,-90,300,-90,300,110"])
def test_region_outside_image_fails_that_image(run_detect_cli, region):
    write_image("in/a.png", make_scene(size=(96, 128)))
    process = run_detect_cli("--source", "in", "--roi", "all=0,0,1,1", f"far={region}", expected_status=1)
    assert process.stderr.endswith("a.png: --roi far lies outside the image, which is 128x96 pixels\n")


def test_line_outside_frame_aborts_video_or_camera(run_detect_cli, start_http_server):
    for source in (write_video("v.mp4", [TWO_SQUARES] * 50), start_http_server(make_mjpeg_handler())):
        process = run_detect_cli(
            "--source", source, "--count-line", "640,0,640,720", "--save-json", "--name", "x", expected_status=1
        )
        assert process.stderr.count("--count-line line1 lies outside the image, which is 128x128") == 1
    assert len(read_records("runs/detect/x")) == 1


def test_shape_mixing_fractions_and_pixels_is_rejected(run_detect_cli):
    assert "mixes fractions and pixels" in run_detect_cli("--count-line", "0,0.5,640,0.5", expected_status=2).stderr


def test_regions_from_python(square_weights):
    for roi in ([64, 64, 128, 128], {"region1": [(0.5, 0.5), (1, 0.5), (1, 1), (0.5, 1)]}, "64,64,128,128"):
        detections = Detector(square_weights, imgsz=128, device="cpu", roi=roi)(TWO_SQUARES)
        assert detections.name == ["blue"] and detections.regions["region1"].all()


@pytest.mark.parametrize("stride", [1, 3])
def test_crossings_are_counted_by_class_and_direction(run_detect_cli, stride):
    def make_frame(index):
        there_and_back = 20 + 4 * min(index, 90 - index)
        hovering = 112 + (2 if index % 2 else -2)
        return make_scene(
            (there_and_back, 4, RED),
            (220 - 4 * index, 68, BLUE),
            (hovering, 140, RED),
            (4 * index, 212, BLUE),
            size=(256, 256),
        )

    write_video("clip.mp4", list(map(make_frame, range(90))), crf="10")
    process = run_detect_cli(
        "--source",
        "clip.mp4",
        "--imgsz",
        256,
        "--count-line",
        "gate=128,0,128,200",
        "--save-json",
        "--vid-stride",
        stride,
    )
    assert read_records()[-1]["crossings"] == {"gate": {"right": {"red": 1}, "left": {"red": 1, "blue": 1}}}
    assert "; right 1 red" in process.stdout
    assert len({detection["track"] for record in read_records() for detection in record["detections"]} - {None}) == 4


@pytest.mark.slow
@pytest.mark.parametrize("stride", [1, 4])
def test_objects_on_known_paths_keep_track_ids(testdata, yolov5n, stride):
    sign, bear = (
        cv2.resize(cv2.imread(str(testdata / f"coco/images/000000000{index}.jpg")), (180, 220)) for index in (724, 285)
    )
    frames, times = [], []
    for index in (index for index in range(80) if index not in range(30, 36)):  # with dropped frames
        frames.append(np.full((480, 640, 3), 114, np.uint8))
        frames[-1][10:230, 10 + 5 * index :][:, :180], frames[-1][250:470, 450 - 5 * index :][:, :180] = sign, bear
        times.append(index / 30)
    summary = run(
        yolov5n,
        write_video("clip.mp4", frames, times),
        count_line="0.5,0,0.5,1",
        classes=["stop sign", "bear"],
        vid_stride=stride,
        save_json=True,
        nosave=True,
    )
    assert list(summary.crossings.values()) == [{"line1": {"right": {"stop sign": 1}, "left": {"bear": 1}}}]
    tracks = Counter(
        (detection["name"], detection["track"]) for record in read_records()[1:] for detection in record["detections"]
    )
    assert sum(count for _, count in tracks.most_common(2)) > 1.9 * (len(read_records()) - 1)


def test_each_camera_has_its_own_tracker(run_detect_cli, start_http_server):
    Path("cameras.txt").write_text(
        f"{start_http_server(make_mjpeg_handler())}/"
        f"a\n{start_http_server(make_mjpeg_handler(image=make_scene((84, 76, BLUE))))}/b"
    )
    run_detect_cli("--source", "cameras.txt", "--track", "--max-frames", 60, "--save-json")
    assert {
        (detection["name"], detection["track"]) for record in read_records()[-20:] for detection in record["detections"]
    } == {
        ("red", 0),
        ("blue", 0),
    }
    assert any(name.startswith("a_") and name.endswith(".mp4") for name in read_output_files())


@pytest.mark.parametrize("second_bias", [-1, 1])
def test_an_object_with_two_labels_crosses_once(run_detect_cli, second_bias):
    """In every other frame the square is midway between two cells. Oppositely biased models then have IoU 0.6."""

    def build_biased_model(side):
        model = checkpoints.build_square_detector()
        model.model[0].conv.weight.data *= 1 + side * torch.linspace(-0.1, 0.1, 32)
        return model

    weights_path = checkpoints.save_checkpoint({"model": build_biased_model(1)}, "finder.pt")
    second_model = build_biased_model(second_bias)
    class_weights = second_model.model[-1].m[0].weight.data[5:]
    class_weights[:] = class_weights.roll(1, 0) * 0.8  # labels red as green
    write_video("clip.mp4", [make_scene((4 + 4 * index, 36, RED)) for index in range(22)])
    weights = [weights_path, checkpoints.save_checkpoint({"model": second_model}, "second.pt")]
    run_detect_cli("--weights", *weights, "--source", "clip.mp4", "--count-line", "64,0,64,128", "--save-json")
    assert [(detection["name"], detection["track"]) for detection in read_records()[-1]["detections"]] == [
        ("red", 0),
        ("green", 0),
    ]
    assert {detection["track"] for record in read_records()[1:] for detection in record["detections"]} == {0}
    assert read_records()[-1]["crossings"] == {"line1": {"right": {"red": 1}}}


def test_count_line_on_still_images_warns(run_detect_cli):
    assert "has only images" in run_detect_cli("--source", write_image("a.png"), "--count-line", "0,0.5,1,0.5").stderr
