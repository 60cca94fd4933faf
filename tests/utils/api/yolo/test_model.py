"""The sources, keywords, tracking and output files of `YOLO`."""

import inspect
import pickle
from contextlib import closing
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

from lookonce import YOLO, InputError, UsageError
from tests.cameras import make_mjpeg_handler
from tests.helpers import BLUE, ONE_SQUARE, RED, TWO_SQUARES, make_scene, read_video, write_image, write_video

EXPECTED_BOXES = {"red": [20, 36, 52, 68], "blue": [84, 76, 116, 108]}
MOVING_FRAMES = [make_scene((20 + 8 * (index // 2), 20, RED), (84, 76, BLUE)) for index in range(6)]


def get_boxes_by_name(results):
    return {results.names[int(box.cls)]: box.xyxy[0].round().tolist() for box in results.boxes}


def get_ids_by_name(results):
    return {results.names[int(box.cls)]: int(box.id) for box in results.boxes}


def list_files(directory):
    paths = (path for path in Path(directory).rglob("*") if path.is_file() and not path.name.startswith("."))
    return sorted(path.relative_to(directory).as_posix() for path in paths)


def test_every_image_source_type_gives_same_boxes(model, start_http_server):
    path, rgb = write_image("in/a.png", TWO_SQUARES), TWO_SQUARES[..., ::-1].copy()
    tensor = torch.from_numpy(rgb).permute(2, 0, 1)[None] / 255
    Path("cells.csv").write_text("in/a.png,\n")
    Path("column.csv").write_text("\ufeffid,source\r\n7,in/a.png\r\n", "utf-8")
    Path("list.txt").write_text("in/a.png\n")
    url = f"{start_http_server()}/in/a.png"
    named = [path, str(path), "in", "in/*.png", "**/*.png", "cells.csv", "column.csv", "list.txt", [path]]
    cases = [(source, str(path.resolve())) for source in named] + [(url, url)]
    cases += [(source, "image0.jpg") for source in (TWO_SQUARES, Image.fromarray(rgb), tensor, (TWO_SQUARES,))]
    for source, expected_path in cases:
        [results] = model(source)
        assert (get_boxes_by_name(results), results.path) == (EXPECTED_BOXES, expected_path)
        assert np.array_equal(results.orig_img, TWO_SQUARES)
    assert (model.task, model.names, model.device) == ("detect", {0: "red", 1: "green", 2: "blue"}, torch.device("cpu"))


def test_list_keeps_its_order_and_duplicates(model):
    one_square_path, two_squares_path = write_image("b.png", ONE_SQUARE), write_image("a.png", TWO_SQUARES)
    assert list(map(len, model([one_square_path, two_squares_path, one_square_path, TWO_SQUARES]))) == [1, 2, 1, 2]
    assert model([]) == []


def test_padding_follows_the_source_and_rect(model, caplog):
    def get_input_sizes(source, **keywords):
        caplog.clear()
        with caplog.at_level("INFO", "lookonce"):
            model(source, verbose=True, **keywords)
        return [message.rpartition(": ")[2].split()[0] for message in caplog.messages]

    wide_image = make_scene(size=(64, 128))
    assert get_input_sizes([wide_image, write_image("wide.png", wide_image)]) == ["64x128"] * 2
    assert get_input_sizes([wide_image, write_image("square.png")]) == ["128x128"] * 2
    assert get_input_sizes(wide_image, rect=False) == ["128x128"]
    assert get_input_sizes(torch.zeros(2, 3, 32, 64)) == ["32x64"] * 2


def test_stream_yields_the_frames_of_a_video(model):
    results = model.predict(source=write_video("a.mp4", MOVING_FRAMES), stream=True, vid_stride=5)
    assert inspect.isgenerator(results)
    assert [get_boxes_by_name(frame)["red"][0] for frame in results] == [20, 36]  # frames 0 and 5


def test_keywords_apply_to_one_call(model):
    assert list(get_boxes_by_name(model(TWO_SQUARES, classes=2)[0])) == ["blue"]
    counts = [
        len(model(TWO_SQUARES, **x)[0]) for x in ({"max_det": 1}, {"conf": 1}, {"classes": []}, {"half": True}, {})
    ]
    assert counts == [1, 0, 0, 2, 2]
    assert len(model(TWO_SQUARES, iou=1)[0]) > 2


@pytest.mark.parametrize(
    ("keywords", "error_type", "pattern"),
    [
        ({"conff": 0.5}, TypeError, "'conff': did you mean 'conf'"),
        ({"epochs": 3}, TypeError, "does not support the keyword 'epochs'"),
        ({"conf": 25}, UsageError, "^conf: "),
        ({"embed": [10]}, UsageError, r"embed=\[10\] is not supported"),
        ({"visualize": True}, UsageError, "visualize=True is not supported"),
        ({"nms": False}, UsageError, "nms=False is not supported"),
        ({"quantize": 8}, UsageError, "quantize must be 16 or 32, got 8"),
        ({"task": "pose"}, UsageError, "task must be this model's 'detect', got 'pose'"),
        ({"tile": (64, 96)}, UsageError, "tile must be square"),
        ({"device": "npu"}, UsageError, "device must be .* got 'npu'"),
    ],
)
def test_invalid_keyword_raises_before_the_first_result(model, keywords, error_type, pattern):
    with pytest.raises(error_type, match=pattern):
        model(TWO_SQUARES, stream=True, **keywords)


def test_training_and_export_raise(model):
    for name in ("train", "export", "val", "tune", "add_callback"):
        with pytest.raises(UsageError, match=f"YOLO.{name} is not supported"):
            getattr(model, name)(data="coco8.yaml")
    with pytest.raises(UsageError, match="yolo11n.yaml describes a network to train"):
        YOLO("yolo11n.yaml")


def test_setting_without_effect_warns_once(model, load_yolo, caplog):
    classifier = load_yolo("classify")
    model.conf = 0.9
    for _ in range(2):
        model(ONE_SQUARE, tracker="bytetrack.yaml", show=True)
        classifier(ONE_SQUARE, conf=0.9)
    subjects = [message.partition(" has no effect")[0] for message in caplog.messages]
    assert subjects == ["model.conf", "tracker='bytetrack.yaml'", "show", "conf"]


def test_unreadable_sources(model, caplog):
    with pytest.raises(FileNotFoundError, match="missing.jpg"):
        model("missing.jpg")
    write_image("in/good.png")
    for name in ("in/corrupt.png", "corrupt.mp4"):
        Path(name).write_text("text")
        with pytest.raises(InputError, match=Path(name).name):
            model(name)
    caplog.clear()
    assert [Path(results.path).name for results in model("in")] == ["good.png"]
    assert "corrupt.png" in caplog.text


def test_persist_continues_tracks_across_calls(model):
    frames = [model.track(frame, persist=True)[0] for frame in MOVING_FRAMES]
    expected = get_ids_by_name(frames[0])
    assert sorted(expected.values()) == [1, 2] and all(get_ids_by_name(frame) == expected for frame in frames)
    assert frames[0].format_labels(save_conf=True).splitlines()[1].endswith(" 2")
    assert [row["track_id"] for row in frames[0].summary()] == [1, 2]
    assert model(TWO_SQUARES)[0].boxes.id is None
    assert model.track(make_scene(), persist=True)[0].boxes.id is None
    last_name = max(expected, key=expected.get)
    only_last = make_scene({"red": (36, 20, RED), "blue": (84, 76, BLUE)}[last_name])
    assert get_ids_by_name(model.track(only_last, persist=True)[0]) == {last_name: 2}
    assert get_ids_by_name(model.track(only_last, tracker="bytetrack.yaml")[0]) == {last_name: 1}


def test_each_video_starts_new_tracks(model):
    videos = [write_video("a.mp4", [ONE_SQUARE] * 3), write_video("b.mp4", [make_scene((84, 76, BLUE))] * 3)]
    assert [frame.boxes.id.tolist() for frame in model.track(videos)] == [[1]] * 6


@pytest.mark.parametrize("task", ["segment", "pose", "obb"])
def test_tracking_keeps_the_task_columns(load_yolo, task):
    results = load_yolo(task).track(MOVING_FRAMES, conf=0.5, persist=True)[-1]
    assert sorted((results.obb or results.boxes).id.tolist()) == [1, 2]
    assert len(results.masks or results.keypoints or results.obb) == 2


def test_calls_share_a_directory_and_replace_no_other_source(model, load_yolo):
    first, second = write_image("a/x.png", ONE_SQUARE), write_image("b/x.png", TWO_SQUARES)
    for source in (first, second, first, ONE_SQUARE, TWO_SQUARES):
        [results] = model(source, save=True, save_txt=True, save_conf=True)
    assert results.save_dir == str(Path("runs/detect/predict").absolute())
    assert list_files(results.save_dir) == [
        "image0-2.jpg", "image0.jpg", "labels/image0-2.txt", "labels/image0.txt", "labels/x-2.txt", "labels/x.txt",
        "x-2.png", "x.png",
    ]  # fmt: skip
    assert [len(line.split()) for line in Path(results.save_dir, "labels/x.txt").read_text().splitlines()] == [6]
    assert np.array_equal(cv2.imread(f"{results.save_dir}/x-2.png"), model(second)[0].plot())
    assert np.array_equal(results.orig_img, make_scene((20, 36, RED), (84, 76, BLUE)))
    load_yolo()(first, save_crop=True)
    assert list_files("runs/detect/predict-2") == ["crops/red/x.jpg"]


def test_output_directory_containing_source_is_rejected(model):
    path = write_image("in/a.png")
    with pytest.raises(UsageError, match="the output directory holds this source"):
        model(path, save=True, project=Path.cwd(), name="in", exist_ok=True)
    assert np.array_equal(cv2.imread(path), ONE_SQUARE)


def test_saved_video_has_every_frame(model):
    model.track(write_video("a.mp4", MOVING_FRAMES[:2]), save=True, save_frames=True, save_txt=True, project="p")
    expected = ["a.mp4", "a_frames/a_1.jpg", "a_frames/a_2.jpg", "labels/a_1.txt", "labels/a_2.txt"]
    assert list_files("runs/detect/p/track") == expected
    assert len(read_video("runs/detect/p/track/a.mp4")[0]) == 2


def test_labels_of_a_frame_and_of_an_image_get_different_names(model):
    for source in (write_image("a_1.png"), write_video("a.mp4", [TWO_SQUARES]), write_image("a-2_1.png")):
        model(source, save_txt=True)
    assert list_files("runs/detect/predict/labels") == ["a-2_1-2.txt", "a-2_1.txt", "a_1.txt"]


def test_pickled_model_loads_its_weights_again(model):
    model.track(ONE_SQUARE, persist=True, save=True)
    assert get_boxes_by_name(pickle.loads(pickle.dumps(model))(TWO_SQUARES)[0]) == EXPECTED_BOXES


def test_each_camera_has_its_own_track_ids(model, start_http_server):
    urls = [f"{start_http_server(make_mjpeg_handler(image=ONE_SQUARE))}/video" for _ in range(2)]
    Path("cameras.streams").write_text("\n".join(urls))
    ids_by_camera = {}
    with closing(model.track("cameras.streams", stream=True, save=True)) as stream:
        for results in stream:
            ids_by_camera[results.path] = results.boxes.id.tolist()
            if len(ids_by_camera) == len(urls):
                break
    assert ids_by_camera == {url: [1] for url in urls}
    assert [Path(name).suffix for name in list_files("runs/detect/track")] == [".mp4"] * 2
