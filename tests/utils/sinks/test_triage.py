"""`--save-sorted`, images.csv, and the last columns of detections.csv."""

import csv
import json
import os
import shutil
from pathlib import Path

import av
import pytest
from PIL import Image

from detect import UsageError
from tests import checkpoints
from tests.helpers import (
    BLUE,
    GREEN,
    ONE_SQUARE,
    ROOT,
    TWO_SQUARES,
    make_scene,
    read_output_files,
    write_image,
    write_video,
)

EMPTY_IMAGE = make_scene()


def read_table(name, directory="runs/detect/exp"):
    with open(Path(directory, name), newline="", encoding="utf-8") as file:
        head, *rows = csv.reader(file)
    return [dict(zip(head, row, strict=True)) for row in rows]


def test_originals_are_copied_to_each_detected_class(run_in_process):
    (
        write_image("in/two.png", TWO_SQUARES),
        write_image("in/trip/one.JPG", ONE_SQUARE, ".jpg"),
        write_image("in/none.bmp", EMPTY_IMAGE),
        write_image("in/none.jpg", EMPTY_IMAGE),
    )
    (
        write_video("in/late.mp4", [EMPTY_IMAGE, EMPTY_IMAGE, make_scene((20, 36, GREEN))]),
        write_video("in/still.mp4", [EMPTY_IMAGE] * 2),
    )
    Path("in/bad.png").write_text("not an image")
    os.utime("in/two.png", (1e9, 1e9))
    before = read_output_files("in")
    run_in_process(source="in", recursive=True, save_sorted=True, nosave=True)
    rects = "red/two.png blue/two.png red/trip/one.JPG green/late.mp4 failed/bad.png"
    rects += " empty/none.bmp empty/none.jpg empty/still.mp4"
    assert read_output_files("runs/detect/exp/sorted") == {
        path: before[path.partition("/")[2]] for path in rects.split()
    }
    assert read_output_files("in") == before
    copy = os.lstat("runs/detect/exp/sorted/red/two.png")
    assert (copy.st_nlink, copy.st_mtime, copy.st_size) == (1, 1e9, len(before["two.png"]))


def test_copies_keep_filenames_unless_duplicated(run_in_process):
    names = ["a/x.jpg", "a/x.pnm", "b/x.jpg", "b/x.pnm", "b/x.jp2"]
    for number, name in enumerate(names):
        write_image(f"in/{name}", make_scene((20, 36 + number, BLUE)), ".png")
    run_in_process(source="in/*/*", save_sorted=True, nosave=True)
    copies = read_output_files("runs/detect/exp/sorted/blue")
    assert sorted(copies.values()) == sorted(read_output_files("in").values()) and {"x.jpg", "x~2.jpg", "x.jp2"} < set(
        copies
    )


def test_class_directories_are_sanitized_and_unique(run_in_process):
    weights = checkpoints.save_checkpoint(
        {"model": checkpoints.build_square_detector(("Empty", "../up", ".._up"))}, "named.pt"
    )
    (
        write_image("in/a.png", TWO_SQUARES),
        write_image("in/b.png", make_scene((20, 36, GREEN))),
        write_image("in/c.png", EMPTY_IMAGE),
    )
    run_in_process(weights=weights, source="in", save_sorted=True)
    assert set(read_output_files("runs/detect/exp/sorted")) == {
        "Empty~0/a.png",
        "_._up~2/a.png",
        "_._up/b.png",
        "empty/c.png",
    }


def test_downloads_are_copied_byte_for_byte(run_in_process, start_http_server):
    url, expected = (
        start_http_server(),
        {"red/a.jpg": write_image("a.jpg").read_bytes(), "red/v.mp4": write_video("v.mp4", [ONE_SQUARE]).read_bytes()},
    )
    Path("list.txt").write_text(f"{url}/a.jpg\n{url}/v.mp4\n")
    run_in_process(source="list.txt", save_sorted=True)
    assert read_output_files("runs/detect/exp/sorted") == expected


def test_rerun_moves_copy_and_failed_one_leaves_it(run_in_process):
    write_image("in/a.png", TWO_SQUARES), write_image("in/b.png", TWO_SQUARES)
    Path("list.txt").write_text("in/a.png\nin/b.png")
    run_in_process(source="list.txt", save_sorted=True)
    os.rename("in/b.png", "b.png")
    run_in_process(source="list.txt", save_sorted=True, exist_ok=True, classes="green")
    assert set(read_output_files("runs/detect/exp/sorted")) == {"empty/a.png", "red/b.png", "blue/b.png"}
    os.rename("b.png", "in/b.png")
    run_in_process(source="list.txt", save_sorted=True, exist_ok=True, classes="red")
    assert sorted(os.listdir("runs/detect/exp/sorted")) == ["red"]


@pytest.mark.parametrize("source", [".", "**/*.*"])
def test_discovery_skips_copies_unless_they_are_the_source(run_in_process, source):
    write_image("a.png"), write_image("dataset/mine.png")
    options = {"save_sorted": True, "save_dataset": "yolo", "save_report": True, "nosave": True, "recursive": True}
    assert run_in_process(source=source, project="first", **options).frames == 2
    assert run_in_process(source=source, project="second", **options).frames == 2
    assert run_in_process(source="first/exp/sorted", recursive=True).frames == 2


def test_unmanaged_sorted_directory_is_rejected(run_in_process):
    write_image("in/a.png"), write_image("in/sorted/red/a.png", TWO_SQUARES)
    with pytest.raises(UsageError, match="sorted: this output directory was not created by a run"):
        run_in_process(source="in", project=".", name="in", exist_ok=True, save_sorted=True)
    run_in_process(source="in", save_sorted=True)
    with pytest.raises(UsageError, match="sorted: this output directory holds inputs"):
        run_in_process(source="runs/detect/exp/sorted/red", exist_ok=True, save_sorted=True)


def test_images_csv_has_row_for_every_image(run_in_process):
    exif = Image.Exif()
    exif.get_ifd(0x8769).update({0x9003: "2021:06:05 04:03:02", 0x9011: "-03:00"})
    exif.get_ifd(0x8825).update({1: "S", 2: (33.0, 30.0, 0.0), 3: "W", 4: (70.0, 15.0, 0.0)})
    (
        write_image("in/b.png", EMPTY_IMAGE),
        Path("in/c.png").write_text("not an image"),
        write_video("in/v.mp4", [EMPTY_IMAGE, ONE_SQUARE]),
    )
    Image.fromarray(TWO_SQUARES[..., ::-1]).save("in/a.jpg", exif=exif, quality=95)
    run_in_process(source="in", save_table=True, roi=["left=0,0,64,128", "all=0,0,128,128"])
    (image, empty, failed, *frames), boxes = read_table("images.csv"), read_table("detections.csv")
    assert (image["taken"], image["latitude"], image["longitude"]) == ("2021-06-05T04:03:02-03:00", "-33.5", "-70.25")
    assert (image["confidence"], image["name"]) == (boxes[0]["confidence"], boxes[0]["name"])
    assert (image["detections"], json.loads(image["counts"])) == ("2", {"red": 1, "blue": 1})
    assert (empty["detections"], empty["confidence"], empty["taken"], empty["width"]) == ("0", "", "", "128")
    assert (failed["source"], failed["detections"]) == (os.path.abspath("in/c.png"), "")
    assert "not an image" in failed["error"] and [(row["frame"], row["detections"]) for row in frames] == [
        ("0", "0"),
        ("1", "1"),
    ]
    assert list(boxes[0])[-1] == "regions"
    assert {row["name"]: row["regions"] for row in boxes} == {"red": "left;all", "blue": "all"}


def test_video_rows_keep_capture_time_when_blurred_or_replayed(run_in_process):
    with av.open("v.mp4", "w") as video:
        video.metadata["creation_time"] = "2024-02-29T12:00:00Z"
        stream = video.add_stream("libx264", 30, width=128, height=128)
        video.mux([*stream.encode(av.VideoFrame.from_ndarray(ONE_SQUARE, "bgr24")), *stream.encode(None)])
    run_in_process(source="v.mp4", save_table=True, blur=True, save_candidates=True)
    run_in_process(replay="runs/detect/exp", save_table=True, nosave=True)
    for name in ("exp", "exp2"):
        assert [row["taken"] for row in read_table("images.csv", f"runs/detect/{name}")] == [
            "2024-02-29T12:00:00+00:00"
        ]


def test_table_with_first_releases_columns_is_continued(run_in_process):
    """tests/formats/1-table has a.png, an empty b.png, an unreadable c.png and v.mp4, before images.csv existed."""
    shutil.copytree(ROOT / "tests/formats/1-table", "runs/detect/exp")
    before = read_table("detections.csv")
    run_in_process(source=write_image("d.png"), save_table=True, exist_ok=True)
    *kept, added = read_table("detections.csv")
    assert kept == [dict.fromkeys(added, "") | row for row in before] and added["name"] == "red"
    rows = [(Path(row["source"]).name, row["detections"], bool(row["error"])) for row in read_table("images.csv")]
    assert rows == [
        ("a.png", "2", False), ("b.png", "0", False), ("c.png", "", True), ("v.mp4", "1", False), ("d.png", "1", False),
    ]  # fmt: skip
