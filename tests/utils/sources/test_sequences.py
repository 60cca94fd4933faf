"""`--fps`: images as the frames of a video."""

from functools import partial
from pathlib import Path

import cv2
import pytest

from detect import run
from tests.helpers import RED, make_scene, read_output_files, read_records, read_video, write_image, write_video
from utils.core.errors import UsageError

EXPECTED_CROSSINGS = {"line1": {"right": {"red": 1}}}


@pytest.fixture
def run_sequence(square_weights, caplog):
    caplog.set_level("INFO", "lookonce")
    return partial(
        run, square_weights, imgsz=128, device="cpu", fps=5, count_line="0.5,0,0.5,1", save_json=True, save_txt=True
    )


def write_frames(directory="walk.v2", prefix="frame"):
    return [write_image(f"{directory}/{prefix}{n}.png", make_scene((4 + 8 * n, 36, RED))) for n in range(12)]


@pytest.mark.parametrize(("source", "name"), [("walk.v2/", "walk.v2"), ("walk.v2/f*.png", "walk.v2"), ("a.txt", "a")])
def test_images_form_one_video_in_natural_order(run_sequence, source, name):
    paths = write_frames()
    Path("a.txt").write_text("\n".join(map(str, paths)))
    summary = run_sequence(source)
    assert summary.counts == {"red": 1} and list(summary.crossings.values()) == [EXPECTED_CROSSINGS]
    expected = [(n, n / 5, str(path.resolve())) for n, path in enumerate(paths)]
    assert [(record["frame"], record["time"], record["file"]) for record in read_records()] == expected
    frames, _, duration = read_video(f"runs/detect/exp/{name}.mp4")
    assert (len(frames), duration) == (12, 2.4)
    assert {path for path in read_output_files() if path.startswith("labels")} == {
        f"labels/{name}_{n}.txt" for n in range(1, 13)
    }


def test_unreadable_and_resized_frames_keep_their_indices(run_sequence):
    paths = write_frames()
    for path in paths[5:]:
        write_image(path, cv2.resize(cv2.imread(str(path)), (384, 384)))
    paths[3].write_bytes(b"nothing"), paths[11].write_bytes(b"")
    summary = run_sequence("walk.v2")
    assert (
        summary.exit_status == 1
        and summary.counts == {"red": 1}
        and list(summary.crossings.values()) == [EXPECTED_CROSSINGS]
    )
    errors = {record["frame"]: record["error"].partition(":")[0] for record in read_records() if "error" in record}
    assert errors == {3: "frame3.png", 11: "frame11.png"}
    assert read_video("runs/detect/exp/walk.v2.mp4")[1] == pytest.approx([n / 5 for n in range(11) if n != 3])


def test_each_directory_is_a_video_and_resume_detects_changed_frame(run_sequence, caplog):
    write_frames("in/a/frames"), write_frames("in/b/frames"), write_video("in/real.mp4", [make_scene()] * 2)
    resume_run = partial(run_sequence, "in", recursive=True, resume=True, vid_stride=2)
    assert resume_run(max_frames=9).frames == 9
    assert resume_run().counts == {"red": 2} and "Resumed: 1 input" in caplog.text
    assert {path for path in read_output_files() if path.endswith(".mp4")} == {
        "a/frames.mp4",
        "b/frames.mp4",
        "real.mp4",
    }
    write_image("in/a/frames/frame1.png", make_scene())
    assert resume_run().frames == len(read_records()) == 13 and "Resumed: 2 inputs" in caplog.text
    assert "labels/a/frames_1.txt" not in read_output_files()


def test_two_globs_in_one_directory_have_separate_outputs(run_sequence):
    write_frames("in", "left"), write_frames("in", "right")
    run_sequence("in/left*", exist_ok=True, fps=0.002), run_sequence("in/right*", exist_ok=True, fps=29.97)
    assert len(read_records()) == 24 and sum(path.endswith(".mp4") for path in read_output_files()) == 2


@pytest.mark.parametrize("source", ["v.mp4", "a.png", "rtsp://127.0.0.1:9/gate", "-"])
def test_fps_rejects_sources_that_are_not_image_sequences(run_sequence, source):
    write_video("v.mp4", [make_scene()] * 2), write_image("a.png")
    with pytest.raises(UsageError, match="--fps"):
        run_sequence(source)
    assert not Path("runs").exists()


def test_fps_rejects_save_sorted(run_sequence):
    with pytest.raises(UsageError, match="--save-sorted"):
        run_sequence(write_frames()[0].parent, save_sorted=True)
