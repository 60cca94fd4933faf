"""Every page of a file is a frame."""

import os
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

from detect import Detector
from tests.helpers import ONE_SQUARE, TWO_SQUARES, make_scene, read_records, read_video, write_image
from utils.sources.media_types import get_media_type

SCENES = [make_scene(), ONE_SQUARE, TWO_SQUARES]


def write_pages(path, pages=SCENES, **options):
    first_page, *other_pages = (Image.fromarray(page[..., ::-1]) for page in pages)
    first_page.save(path, save_all=True, append_images=other_pages, **options)
    return Path(path)


@pytest.fixture(scope="module")
def detector(square_weights):
    return Detector(square_weights, imgsz=128, device="cpu")


@pytest.mark.parametrize("suffix", ["tif", "webp", "png", "avif"])
def test_every_page_is_a_frame(suffix, detector, caplog):
    write_pages(f"many.{suffix}", duration=[200, 500, 300], lossless=True)
    write_pages(f"one.{suffix}", [ONE_SQUARE])
    assert (get_media_type(f"many.{suffix}"), get_media_type(f"one.{suffix}")) == ("video", "image")
    results = list(detector.stream(f"many.{suffix}"))
    assert [(result.frame, len(result.detections), result.error) for result in results] == [
        (0, 0, None),
        (1, 1, None),
        (2, 2, None),
    ]
    assert [result.time for result in results] == pytest.approx([0, 0.1, 0.2] if suffix == "tif" else [0, 0.2, 0.7])
    detector(f"many.{suffix}")
    assert "only the first of its 3 pages" in caplog.text


def test_pages_may_differ_in_size_and_depth(run_detect_cli):
    with tifffile.TiffWriter("stack.tif", bigtiff=True, byteorder=">") as writer:
        writer.write(ONE_SQUARE[..., ::-1])
        writer.write(ONE_SQUARE[::2, ::2, ::-1], subfiletype=1)
        writer.write(ONE_SQUARE[:96, :, ::-1].astype(np.uint16) * 16, compression="zstd")
        writer.write(TWO_SQUARES[..., ::-1], compression="lzw")
    run_detect_cli("--source", "stack.tif", "--save-json", "--save-txt")
    assert [(record["height"], len(record["detections"])) for record in read_records()] == [(128, 1), (96, 1), (128, 2)]
    assert sorted(os.listdir("runs/detect/exp/labels")) == ["stack_1.txt", "stack_2.txt", "stack_3.txt"]
    frames, _, duration = read_video("runs/detect/exp/stack.mp4")
    assert len(frames) == 3 and duration == pytest.approx(0.3)


@pytest.mark.parametrize(("stride", "frames"), [(2, [1, 3]), (9, [4])])
def test_vid_stride_applies_to_pages(square_weights, stride, frames):
    results = Detector(square_weights, imgsz=128, device="cpu", vid_stride=stride).stream(
        write_pages("x.tif", [ONE_SQUARE] * 5)
    )
    assert [result.frame for result in results] == frames


@pytest.mark.parametrize("suffix", ["tif", "png", "webp"])
def test_truncated_multipage_file_is_reported(suffix, detector):
    data = write_pages(f"complete.{suffix}").read_bytes()
    for fraction in (0.4, 0.6, 0.9):
        Path(f"truncated.{suffix}").write_bytes(data[: int(len(data) * fraction)])
        assert any(result.error for result in detector.stream(f"truncated.{suffix}"))


def test_multipage_file_at_url(run_detect_cli, detector, start_http_server):
    write_pages("many.tif")
    write_image("one.png")
    url = start_http_server()
    run_detect_cli("--source", f"{url}/many.tif", "--save-json")
    assert [len(record["detections"]) for record in read_records()] == [0, 1, 2]
    assert [len(result.detections) for result in detector.stream(f"{url}/many.tif")] == [0, 1, 2]
    multipage_result, single_page_result = sorted(
        detector.stream([f"{url}/many.tif", f"{url}/one.png"]), key=lambda result: result.source
    )
    assert "3 pages" in multipage_result.error and single_page_result.error is None


@pytest.mark.slow
def test_memory_is_independent_of_page_count(detector):
    def measure_peak_bytes(count):
        path = write_pages(f"{count}.tif", [ONE_SQUARE] * count)
        tracemalloc.start()
        try:
            assert sum(len(result.detections) for result in detector.stream(path)) == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert measure_peak_bytes(20) + 60 * ONE_SQUARE.nbytes > measure_peak_bytes(200)


@pytest.mark.parametrize("suffix", ["h264", "264", "h265", "HEVC", "dav", "dv", "mxf", "vob"])
def test_recorder_suffixes_are_videos(suffix):
    assert get_media_type(f"camera.{suffix}") == "video"
