"""Regions and lines that are for one camera of several."""

from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from detect import Detector, Options, UsageError, run
from tests.cameras import make_mjpeg_handler
from tests.helpers import TWO_SQUARES, assert_usage_error, make_scene, read_records, write_image
from tests.scenes import make_moving_square, make_scripted_camera_handler

LEFT, RIGHT = "0.05,0.05,0.5,0.95", "0.5,0.05,0.95,0.95"


def collect_first_results(stream, count, predicate=lambda result: True):
    """Return the first accepted result of each camera, keyed by the last letter of its URL."""
    results = {}
    with closing(stream):
        while len(results) < count:
            if predicate(result := next(stream)):
                results[result.source[-1]] = result
    return results


def has_yellow(pixels):
    return bool((pixels[..., 1:].min(2).astype(int) - pixels[..., 0] > 100).any())


@pytest.fixture
def cameras(start_http_server):
    """Each shows a red square on the left and a blue one on the right."""
    url = start_http_server(make_mjpeg_handler(image=TWO_SQUARES))
    Path("all.streams").write_text(f"# the yard\n{url}/c\n\n{url}/a\n{url}/b\n")
    return "all.streams"


@pytest.mark.parametrize("options", [{}, {"tile": 96}, {"line_thickness": 3}, {"track": True, "skip_still": True}])
def test_each_camera_keeps_and_draws_its_own_regions(square_weights, cameras, options):
    detector = Detector(square_weights, imgsz=128, device="cpu", roi=[f"porch@1={LEFT}", f"@2={RIGHT}"], **options)
    results = collect_first_results(detector.stream(cameras, duration=60), 3)
    actual = {name: (sorted(x.detections.name), list(x.detections.regions)) for name, x in results.items()}
    assert actual == {"c": (["red"], ["porch@1"]), "a": (["blue"], ["region2@2"]), "b": (["blue", "red"], [])}
    for plot in (lambda result: result.plot(), lambda result: result.detections.plot()):
        assert [has_yellow(plot(results[name])[118:, 10:40]) for name in "cab"] == [True, False, False]


def test_command_combines_camera_region_with_shared_regions(run_detect_cli, cameras):
    flags = "--roi", f"all={LEFT}", f"yard@3={RIGHT}", "--save-json", "--max-frames", 60
    assert "Inside yard@3: " in run_detect_cli("--source", cameras, *flags).stdout
    actual = {
        (record["source"][-1], y["name"], *y["regions"]) for record in read_records() for y in record["detections"]
    }
    assert actual == {(name, "red", "all") for name in "abc"} | {("b", "blue", "yard@3")}


def test_a_line_counts_on_its_camera_and_the_other_still_tracks(square_weights, start_http_server):
    camera = make_scripted_camera_handler()
    camera.show, url = (lambda step: make_scene(make_moving_square(step))), start_http_server(camera)
    detector = Detector(square_weights, imgsz=128, device="cpu", count_line={"door@2": [0.5, 0, 0.5, 1]})

    def has_followed(result):
        return any(result.crossings.values()) if result.source[-1] == "b" else np.any(result.detections.track_id >= 0)

    results = collect_first_results(detector.stream([f"{url}/a", f"{url}/b"], duration=60), 2, has_followed)
    assert results["a"].crossings == {} and list(results["b"].crossings) == ["door@2"]


def test_unknown_camera_number_is_rejected(square_weights, model_arguments, cameras):
    for number in (0, 4):
        message = assert_usage_error(*model_arguments, "--source", cameras, "--count-line", f"door@{number}={LEFT}")
        assert f"--count-line door@{number} is for camera {number}, but the source has 3 cameras" in message
    options = {"imgsz": 128, "device": "cpu", "roi": f"porch@1={LEFT}"}
    detector = Detector(square_weights, **options)
    for attempt in (
        lambda: run(square_weights, write_image("a.png"), **options),
        lambda: detector(TWO_SQUARES),
        lambda: next(detector.stream([TWO_SQUARES])),
        lambda: next(detector.stream("a.png")),
    ):
        with pytest.raises(UsageError, match="--roi porch@1 is for camera 1, but the source has none"):
            attempt()


def test_only_trailing_number_selects_camera():
    names = ["a@b", "a@2b", "a@", "a@2@03", "@7"]
    shapes = Options(roi=[f"{name}={LEFT}" for name in names]).roi
    assert [shape.camera_number for shape in shapes] == [None, None, None, 3, 7] and Options(roi=shapes).roi == shapes
