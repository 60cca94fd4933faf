"""Input discovery with real-world directories, list files and file names."""

import json
import os
import random
import socket
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import pytest

from detect import Detector
from tests.helpers import (
    ONE_SQUARE,
    TWO_SQUARES,
    assert_usage_error,
    make_scene,
    read_output_files,
    read_records,
    write_image,
    write_video,
)
from utils.core.errors import InputError, UsageError
from utils.sources.discovery import list_inputs
from utils.sources.frame import InputItem
from utils.storage.output_paths import OutputPathAllocator, get_output_paths

FILENAMES = [
    "사진.png",
    "café 🙂.PNG",
    "-x.jpeg",
    "a,b'c\".JFIF",
    "new\nline.png",
    "*.png",
    "%04d.png",
    "\udcff.png",
    "n" * 251 + ".png",
]


@pytest.mark.parametrize("directory", ["shots [1]", "screenshots", "screen", "0", "a*b", "photos.txt", "http:"])
@pytest.mark.linux
def test_unusual_file_and_directory_names_are_processed(run_detect_cli, directory):
    for name in FILENAMES:
        write_image(Path(directory, name), make_scene((20, 36, (0, 0, 255)), (84, 76, (0, 0, 255))), ".png")
    process = run_detect_cli("--source", directory, "--save-txt", "--save-crop", "--save-json", "--save-csv")
    assert sorted(Path(record["source"]).name for record in read_records()) == sorted(FILENAMES)
    assert len(read_output_files()) == 4 * len(FILENAMES) + 3 and set(FILENAMES) <= set(read_output_files())
    assert len(process.stdout.splitlines()) == len(FILENAMES) + 5


def test_glob_under_directory_with_brackets():
    write_image("shots [1]/a.png"), write_image("shots [1]/b.jpg"), write_image("shots 1/c.png")
    assert [item.filename for item in list_inputs("shots [1]/*.png").inputs] == ["a.png"]


@pytest.mark.posix
def test_unreadable_files_are_reported_and_run_continues(run_detect_cli):
    (
        write_image("in/a.jpg"),
        write_image("in/z.jpg"),
        write_image("in/thin.png", make_scene(size=(1, 2000))),
        write_image("in/sub/x.png"),
    )
    for name, text in {
        "empty.jpg": "",
        "text.jpg": "hi",
        "text.mp4": "hi",
        "notes.txt": "",
        "._a.jpg": "x",
        "Thumbs.db": "",
    }.items():
        Path("in", name).write_text(text)
    Path("in/truncated.tif").write_bytes(write_image("complete.tif").read_bytes()[:-60])
    Path("in/link.png").symlink_to("gone.png")
    os.mkfifo("in/pipe.jpg")
    process = run_detect_cli("--source", "in", "--save-json", expected_status=1)
    records = {Path(record["source"]).name: record for record in read_records()}
    assert {name: record.get("error", "")[:20] or len(record["detections"]) for name, record in records.items()} == {
        "a.jpg": 1, "truncated.tif": "the image is corrupt", "empty.jpg": "the file is empty",
        "link.png": "No such file or dire", "text.jpg": "not an image in a su", "thin.png": 0, "z.jpg": 1,
        "text.mp4": "the file cannot be r",
    }  # fmt: skip
    assert len(process.stderr.splitlines()) == 5
    for line in ("Failed: 5 inputs", "empty.jpg: the file is empty", "Skipped 2 other files", "Skipped 1 subfolder"):
        assert line in process.stdout
    assert len(json.loads(read_output_files()["run.json"])["totals"]["failed"]) == 5


@pytest.mark.posix
def test_special_files_are_reported_and_never_opened(run_detect_cli, model_arguments, square_weights):
    os.mkfifo("pipe.jpg"), os.mkfifo("pipe.mp4"), os.mkfifo("pipe.txt"), write_image("z.png")
    with socket.socket(socket.AF_UNIX) as server:
        server.bind("socket")
    assert "pipe.txt: path is a named pipe" in assert_usage_error(*model_arguments, "--source", "pipe.txt")
    causes = {"pipe.jpg": "a named pipe", "pipe.mp4": "a named pipe", "socket": "a socket", "/dev/zero": "a character"}
    Path("list.txt").write_text("\n".join([*causes, "z.png"]))
    process, detector = (
        run_detect_cli("--source", "list.txt", expected_status=1),
        Detector(square_weights, imgsz=128, device="cpu"),
    )
    assert "Found 1 red" in process.stdout
    for name, cause in causes.items():
        assert f"{name}: path is {cause}" in process.stderr
        with pytest.raises(InputError, match=f"{name}: path is {cause}"):
            detector(name)
    Path("list.streams").write_text("pipe.mp4")
    with pytest.raises(UsageError, match="pipe.mp4: path is a named pipe"):
        next(detector.stream("list.streams"))


def test_media_type_of_explicit_file_is_detected_from_content(run_detect_cli):
    write_image("photo", suffix=".png"), write_video("clip.mkv", [ONE_SQUARE] * 2), os.rename("clip.mkv", "clip.dat")
    assert "1 red" in run_detect_cli("--source", "photo").stdout
    assert "Found 2 red, adding up all frames" in run_detect_cli("--source", "clip.dat").stdout


def test_recursive_run_mirrors_subdirectories_and_skips_run_directories(run_detect_cli):
    write_image("a/1.png"), write_image("b/c/1.png"), Path("b/c/loop").symlink_to("..")
    for name in ("exp", "exp2"):
        run_detect_cli("--source", ".", "--recursive", "--save-txt")
        assert set(read_output_files(f"runs/detect/{name}")) == {
            "a/1.png",
            "b/c/1.png",
            "labels/a/1.txt",
            "labels/b/c/1.txt",
            "run.json",
        }


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("in/a b.png\r\nin/é.png\r\n", "utf-8-sig"),
        ("in/a b.png\rin/é.png", "utf-8"),
        ("\n  in/é.png\t\n\n# note\nin/a b.png \nin/é.png\n\n", "utf-8"),
        ('"in\\a b.png"\r\nin\\é.png\r\n', "utf-16"),
        ("a b.png\né.png\n", "utf-8"),
    ],
)
def test_list_file_encodings_and_line_endings(text, encoding):
    write_image("in/a b.png"), write_image("in/é.png")
    Path("in/list.txt").write_bytes(text.encode(encoding))
    assert [item.label for item in list_inputs("in/list.txt").inputs] == [
        os.path.abspath(path) for path in ("in/a b.png", "in/é.png")
    ]


def test_url_sources_are_downloaded_and_redacted(run_detect_cli, model_arguments, start_http_server):
    write_image("a b.png"), write_video("clip.mp4", [ONE_SQUARE] * 3)
    url = start_http_server()
    assert "404 Not Found" in assert_usage_error(*model_arguments, "--source", f"{url}/missing.jpg")
    run_detect_cli("--source", f"{url}/a%20b.png?token=hunter2")
    assert "a b.png" in read_output_files() and b"hunter2" not in Path("runs/detect/exp/.journal.jsonl").read_bytes()
    Path("list.txt").write_text(f"{url}/clip.mp4\n{url}/missing.jpg\n{url}/a b.png")
    assert "Found 4 red" in run_detect_cli("--source", "list.txt", expected_status=1).stdout


def test_url_password_is_sent_and_redacted(run_detect_cli, start_http_server):
    class BasicAuthHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.headers["Authorization"] == "Basic bWU6cEBzcw==" else 401)
            self.end_headers()
            self.wfile.write(write_image("a.png").read_bytes())

    process = run_detect_cli("--source", start_http_server(BasicAuthHandler).replace("//", "//me:p@ss@") + "/a.png")
    assert "1 red" in process.stdout and "ss@" not in process.stdout + read_output_files()["run.json"].decode()


def test_output_names_differ_from_yolov5_only_on_collision(run_detect_cli):
    (
        write_image("in/a/x.jpg"),
        write_image("in/a/x.png", TWO_SQUARES),
        write_image("in/b/x.jpg"),
        write_image("in/b/y.jpg"),
        write_video("in/b/y.mp4", [ONE_SQUARE]),
    )
    process = run_detect_cli("--source", "in/*/*", "--save-txt")
    labels = {f"labels/{stem}.txt" for stem in ("x", "x~png", "x~2", "y", "y_1")}
    assert set(read_output_files()) == {"x.jpg", "x.png", "x~2.jpg", "y.jpg", "y.mp4", "run.json", *labels}
    assert (
        read_output_files()["labels/x~png.txt"].count(b"\n") == 2
        and "Renamed the results of 2 inputs" in process.stdout
    )


@pytest.mark.parametrize("is_incremental", [False, True])
@pytest.mark.parametrize("seed", range(200))
def test_output_paths_are_unique(seed, is_incremental):
    rng, normalize_case = random.Random(seed), str.casefold if seed % 2 else str
    stems, suffixes = (
        ["x", "X", "x_1", "x-2", "x~2", "x~png", "x_1_1", "x-2-2"],
        [".jpg", ".png", ".heic", ".mp4", ".avi"],
    )
    paths = [f"/{directory}/{stem}{suffix}" for directory in "ab" for stem in stems for suffix in suffixes]
    assigned, files = {}, []
    sampled_paths = rng.sample(paths, 14)
    allocator = OutputPathAllocator(set(), bool(seed % 2), has_crops=True, is_incremental=True)
    for chunk in ([name] for name in sampled_paths) if is_incremental else (sampled_paths[:7], sampled_paths[7:]):
        inputs = [InputItem(path, "video" if path.endswith(("mp4", "avi")) else "image") for path in sorted(chunk)]
        if is_incremental:  # the journal may not contain the earlier inputs yet
            allocator.assign_paths(inputs, {})
        else:
            OutputPathAllocator(set(), bool(seed % 2), has_crops=True, is_incremental=False).assign_paths(
                inputs, assigned
            )
        for item in inputs:
            output_paths = get_output_paths(item)
            assigned = assigned | {item.label: (item.media_type, output_paths)}
            labels = (
                [output_paths.label_stem]
                if item.media_type == "image"
                else [f"{output_paths.label_stem}_{n}" for n in (1, 2)]
            )
            crops = [
                output_paths.crop_stem + f"-{n}" * (n > 1) for n in (1, 2, 3) if n not in output_paths.skipped_crops
            ]
            files += [
                output_paths.media_path,
                *(f"labels/{name}" for name in labels),
                *(f"crops/{name}" for name in crops),
            ]
    assert len(set(map(normalize_case, files))) == len(files)
