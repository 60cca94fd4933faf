import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np
import pytest

ROOT = Path(__file__).parent.parent
TESTDATA = Path(os.environ.get("LOOKONCE_TESTDATA", ROOT.parent / "shared" / "testdata")).absolute()
RED, GREEN, BLUE = (0, 0, 255), (0, 255, 0), (255, 0, 0)
fork_server = None  # the `isolated_environment` fixture sets it


def make_scene(*squares, size=(128, 128)):
    """Gray, with 32-pixel squares given as (left, top, color). At 4 past a multiple of 8 they are found exactly."""
    image = np.full((*size, 3), 110, np.uint8)
    for left, top, color in squares:
        image[max(top, 0) : max(top + 32, 0), max(left, 0) : max(left + 32, 0)] = color
    return image


ONE_SQUARE = make_scene((20, 36, RED))
TWO_SQUARES = make_scene((20, 36, RED), (84, 76, BLUE))


def mark_slow(*values):
    """One case of a parametrized test that only `make test-all` runs."""
    return pytest.param(*values, marks=pytest.mark.slow)


def write_image(path, image=ONE_SQUARE, suffix=None):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(cv2.imencode(suffix or path.suffix, image)[1].tobytes())
    return path


def build_command(*arguments, script="detect.py"):
    return [sys.executable, str(ROOT / script), *map(str, arguments)]


def run_cli(*arguments, expected_status=0, script="detect.py", fresh=False, timeout=600, **options):
    """Runs the command. With `fresh`, or any of `subprocess.run`'s options, it bypasses the fork server."""
    command_line = build_command(*arguments, script=script)
    if fork_server and fork_server.can_run() and not (fresh or options):
        process = fork_server.run(command_line, timeout=timeout)
    else:
        process = subprocess.run(command_line, capture_output=True, text=True, timeout=timeout, **options)
    # "Warning: " matches Python warnings, not those that lookonce logs.
    assert "Traceback" not in process.stderr and "Warning: " not in process.stderr, process.stderr
    assert expected_status in (process.returncode, None), process.stdout[-2000:] + process.stderr
    return process


def assert_usage_error(*arguments, **options):
    """Assert that the command exits with status 2 and one line on stderr, creating no run directory. Returns stderr."""
    process = run_cli(*arguments, expected_status=2, **options)
    assert len(process.stderr.splitlines()) == 1, process.stderr
    assert not Path("runs").exists()
    return process.stderr


def read_records(directory="runs/detect/exp"):
    return [json.loads(command_line) for command_line in Path(directory, "detections.jsonl").read_text().splitlines()]


def read_output_files(directory="runs/detect/exp"):
    """Every file but the journal, by relative path."""
    files = (path for path in Path(directory).rglob("*") if path.is_file() and not path.name.startswith(".journal"))
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in files}


def list_recordings(name="*", directory="runs/detect/exp"):
    """List a camera's recordings, oldest first."""
    return sorted(Path(directory).glob(f"{name}_????????T??????.???[+-]????.mp4"))


@contextmanager
def start_process(arguments, **options):
    default_streams = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(arguments, **default_streams | options) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_until(condition, timeout_seconds=240):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.005)


def write_video(path, images, times=None, codec="libx264", audio=None, rotation=0, pixel_format="yuv420p", **options):
    """30 frames a second unless `times` are given. `audio` is the codec of a tone of the same length."""
    container_options = {"movflags": options.pop("movflags")} if "movflags" in options else {}
    with av.open(str(path), "w", container_options=container_options) as container:
        stream = container.add_stream(codec, 30, options)
        stream.codec_context.height, stream.codec_context.width = images[0].shape[:2]
        stream.codec_context.pix_fmt = pixel_format
        time_base = stream.codec_context.time_base = Fraction(1, 1000 if times else 30)
        if rotation:
            stream.set_display_rotation(rotation)
        audio_stream = container.add_stream(audio, 48_000, layout="mono") if audio else None
        for index, image in enumerate(images):
            frame = av.VideoFrame.from_ndarray(image, "bgr24")
            frame.pts, frame.time_base = round(times[index] / time_base) if times else index, time_base
            container.mux(stream.encode(frame))
            if audio_stream:
                wave = np.sin((np.arange(1600) + 1600 * index) * 2 * np.pi * 440 / 48_000).astype(np.float32) / 2
                tone = av.AudioFrame.from_ndarray(wave[None], "flt", "mono")
                tone.sample_rate, tone.pts, tone.time_base = 48_000, 1600 * index, Fraction(1, 48_000)
                container.mux(audio_stream.encode(tone))
        for output_stream in container.streams:
            container.mux(output_stream.encode(None))
    return Path(path)


def read_video(path):
    """The frames, their times and the duration."""
    with av.open(str(path)) as container:
        frames = list(container.decode(video=0))
        return (
            [frame.to_ndarray(format="bgr24") for frame in frames],
            [frame.time for frame in frames],
            container.duration / 1e6,
        )


def compute_matched_fraction(actual, expected, pixel_tolerance=1.0, score_tolerance=0.001):
    """Return the fraction of (class, 4 coordinates, confidence) rows with a match: the lower of both directions."""
    matched, totals = np.zeros(2), np.zeros(2)
    for name in actual.keys() | expected.keys():
        a, b = (np.array(side.get(name, []), float).reshape(-1, 6) for side in (actual, expected))
        is_match = (np.abs(a[:, None] - b[None]) <= [0, *[pixel_tolerance + 0.01] * 4, score_tolerance]).all(2)
        matched += is_match.any(1).sum(), is_match.any(0).sum()
        totals += len(a), len(b)
    return (matched / totals).min()


def predict_rows(model, images, min_score=0):
    """For each image, the model's prediction as the rows that `non_max_suppression` takes."""
    return [
        np.column_stack([prediction.boxes, prediction.objectness, prediction.scores])
        for prediction in model.open_sessions(1)[0](images, min_score)
    ]
