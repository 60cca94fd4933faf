"""Any two options work together, except those in `tests/option_conflicts.py`, which get one line before any processing.

LOOKONCE_PAIRS=FIRST:LAST draws the pairs of other seeds, for a wider search.
"""

import itertools
import json
import os
import random
import re
import shutil
from dataclasses import fields
from functools import partial
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import cv2
import matplotlib
import pytest

from detect import ModelError, UsageError, load_model
from models.api import ModelConfig
from tests import checkpoints
from tests.cameras import make_mjpeg_handler
from tests.helpers import BLUE, RED, make_scene, read_output_files, read_records, run_cli, write_image
from tests.option_conflicts import list_expected_errors
from tests.samples import OPTION_SAMPLES
from tests.scenes import FRAME_RATE, make_moving_square, write_scene_video
from tests.servers import write_certificate
from utils.cli.job import DetectionJob
from utils.cli.parser import OptionParser
from utils.config.options import Options, format_flag
from utils.quantization import selection

NAMES = [field.name for field in fields(Options)]
TASKS = ("detect", "segment", "pose", "obb", "classify")
SEEDS = range(*map(int, os.environ.get("LOOKONCE_PAIRS", "0:200").split(":")))
QUICK_SEEDS = 35
SLOW_OPTIONS = {"ray", "int8", "calibrate"}  # each starts a cluster or a calibration
SAVED_MODEL_OPTIONS = ("weights", "source", "imgsz", "device", "tile")  # passed to the run that --replay reads
FRAMES = [make_scene(make_moving_square(n, top=20), *[(84, 84, BLUE)] * (n % 2)) for n in range(14)]


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(204)
        self.end_headers()


@pytest.fixture(scope="module")
def input_files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("input_files")
    for task in TASKS:
        model = checkpoints.build_square_detector() if task == "detect" else checkpoints.build_task_model(task)
        checkpoints.save_checkpoint({"model": model}, directory / f"{task}.pt")
    for number, frame in enumerate(FRAMES[:6]):
        write_image(directory / f"images/{number}.png", frame)
    write_image(directory / "images/empty.jpg", make_scene(size=(90, 150)))
    (directory / "video").mkdir()
    write_scene_video(FRAMES, directory / "video/v.mp4")
    (directory / "names.yaml").write_text("names: [red, grün, blue]", "utf-8")
    shutil.copy(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), directory / "font.ttf")
    return directory


@pytest.fixture
def try_options(input_files, start_http_server, require_dependency):
    """Return a function that runs and verifies {name: value} options, giving the run directory or the usage error."""
    shutil.copytree(input_files, ".", dirs_exist_ok=True)

    def run(task, source_type, selected_options):
        source = (
            start_http_server(make_mjpeg_handler(FRAME_RATE, FRAMES[1])) + "/gate"
            if source_type == "camera"
            else source_type
        )
        shutil.copy(f"{task}.pt", "twin.pt")
        Path("list.txt").write_text(source + "\n")
        if "trust_cert" in selected_options:
            require_dependency(shutil.which("openssl"), "openssl") and write_certificate("camera")
        url = start_http_server(Receiver) if "webhook" in selected_options else None
        return run_and_verify(build_options(selected_options, task, source_type, source, url), task, source_type)

    return run


def build_options(selected_options, task, source_type, source, webhook_url):
    """Return `selected_options` with their placeholders filled in, and the other options that the run needs."""
    options = {"weights": f"{task}.pt", "source": source, "imgsz": "128", "device": "cpu"}
    options |= {"max_frames": "7"} if source_type == "camera" else {}  # long enough for a track or an event
    for name in selected_options:
        for flag, value in re.findall(r"--(\S+)((?: (?!--)\S+)*)", OPTION_SAMPLES[name].required_flags):
            options[flag.replace("-", "_")] = value.strip()
    return options | {
        name: value.format(task=task, source=source, url=webhook_url) for name, value in selected_options.items()
    }


def format_arguments(options):
    return [argument for name, value in options.items() for argument in (format_flag(name), *value.split())]


def run_with_options(options, *excluded_names, status=None, **overrides):
    merged_options = {name: value for name, value in options.items() if name not in excluded_names} | overrides
    return run_cli(*format_arguments(merged_options), expected_status=status)


def read_result_files(directory):
    """Read the output files, except those that contain the command line."""
    return {
        name: data for name, data in read_output_files(directory).items() if name not in ("run.json", "report.html")
    }


def run_and_verify(options, task, source_type):
    if "replay" in options and source_type != "camera":
        model_options = {name: options[name] for name in options if name in SAVED_MODEL_OPTIONS}
        run_with_options(model_options, project="saved", save_candidates="", nosave="", status=0)
    if "resume" in options:
        run_with_options(options, "resume", "ray", max_frames="1")
    before = read_output_files("runs"), Path("runs").exists()
    process = run_with_options(options)
    if expected_errors := list_expected_errors(options, task, source_type):
        assert process.returncode == 2, (expected_errors, process.stderr)
        assert any(message in process.stderr for message in expected_errors), (expected_errors, process.stderr)
        assert len(process.stderr.splitlines()) == 1 and (read_output_files("runs"), Path("runs").exists()) == before, (
            process.stderr
        )
        assert any(format_flag(name) in process.stderr for name in options), process.stderr
        return process.stderr
    assert process.returncode == 0, process.stderr

    directory = Path(options.get("project", "runs/detect"), options.get("name", "exp"))
    run = json.loads((directory / "run.json").read_text())
    assert run["status"] == "finished" or "max_frames" in options
    assert not list(directory.rglob("*.part"))
    assert bool(process.stdout) == ("json" in options or "quiet" not in options)
    if "json" in options:
        assert any(json.loads(line)["detections"] for line in process.stdout.splitlines())
    for pattern in iter_expected_patterns(options, source_type):
        assert any(path.stat().st_size for path in directory.glob(pattern)), (
            pattern,
            list(read_output_files(directory)),
        )
    if options.keys() & {"resume", "replay", "ray"} and "max_frames" not in options:
        run_with_options(options, "resume", "replay", "ray", project="plain", name="exp", status=0)
        assert read_result_files(directory) == read_result_files("plain/exp")
    return directory


def iter_expected_patterns(options, source_type):
    is_video = source_type != "images" or "fps" in options
    for name in options:
        yield from OPTION_SAMPLES[name].expected_files.split()
        yield from OPTION_SAMPLES[name].expected_video_files.split() if is_video else ()
    if "save_events" in options:
        return  # the clips take the video's place
    if "nosave" not in options and (source_type == "camera" or options["source"] != "list.txt"):
        yield "*.mp4" if is_video else "*.png"


def sample_case(seed):
    generator = random.Random(seed)
    task, source_type = generator.choice(TASKS), generator.choice(["images", "images", "video", "video", "camera"])
    selected_options = {
        name: generator.choice(OPTION_SAMPLES[name].values) for name in generator.sample(sorted(OPTION_SAMPLES), 2)
    }
    is_slow = seed >= QUICK_SEEDS or SLOW_OPTIONS & selected_options.keys()
    name = f"{seed}-{task}-{source_type}-{'-'.join(selected_options)}"
    return pytest.param(task, source_type, selected_options, id=name, marks=[pytest.mark.slow] if is_slow else [])


def test_every_option_has_samples():
    assert sorted(OPTION_SAMPLES) == sorted(NAMES)


@pytest.mark.parametrize(("task", "source_type", "selected_options"), [sample_case(seed) for seed in SEEDS])
def test_option_pair_succeeds_unless_listed_as_conflict(try_options, task, source_type, selected_options):
    try_options(task, source_type, selected_options)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "value"), [(name, x) for name in OPTION_SAMPLES for x in OPTION_SAMPLES[name].values])
def test_every_option_sample_runs_individually(try_options, name, value):
    """Otherwise a conflict that is too broad could hide an option that never runs."""
    outcome = try_options("detect", {"max_disk": "camera", "fps": "images"}.get(name, "video"), {name: value})
    expected_error = {"decoder_layers": "needs DETR", "serve": "--serve cannot be combined with --source"}.get(name)
    assert expected_error in outcome if expected_error else isinstance(outcome, Path), outcome


@pytest.mark.slow
@pytest.mark.parametrize("source_type", ["images", "video"])
@pytest.mark.parametrize("task", TASKS)
def test_validation_rejects_only_listed_conflicts(input_files, require_dependency, monkeypatch, task, source_type):
    """Validates without running: every value alone and with --replay, and for a detector every pair of options."""
    shutil.copytree(input_files, ".", dirs_exist_ok=True)
    shutil.copy(f"{task}.pt", "twin.pt")
    Path("list.txt").write_text(source_type + "\n")
    require_dependency(shutil.which("openssl"), "openssl") and write_certificate("camera")
    model_options = build_options({}, task, source_type, source_type, None)
    run_with_options(model_options, project="saved", save_candidates="", nosave="", status=0)
    monkeypatch.setattr(selection, "resolve_calibration", lambda *arguments: None)
    parser, load_cached_model = OptionParser(""), partial(load_model, use_cache=True)

    values = {name: sample.values for name, sample in OPTION_SAMPLES.items() if name != "serve"}  # it has no job
    cases = [{name: value} for name in values for value in values[name]]
    cases += [case | {"replay": "saved/exp"} for case in cases]
    if task == "detect":
        cases += [{name: values[name][0] for name in pair} for pair in itertools.combinations(values, 2)]
    mismatches = []
    for case in cases:
        if "replay" in case and case.keys() & set(SAVED_MODEL_OPTIONS):
            continue  # needs its own saved run
        options = build_options(case, task, source_type, source_type, "http://127.0.0.1/never-requested")
        expected_errors = list_expected_errors(options, task, source_type)
        try:
            keywords = parser.parse_options(format_arguments(options))
            DetectionJob(Options(**keywords), load_cached_model, list(keywords), ModelConfig)
        except (UsageError, ModelError) as error:
            if not any(message in str(error) for message in expected_errors):
                mismatches.append(f"{case}: expected {expected_errors or 'no error'}, got {error}")
        else:
            if expected_errors:
                mismatches.append(f"{case}: expected {expected_errors}, got no error")
    assert not mismatches, "\n".join(mismatches)


@pytest.mark.parametrize("source_type", ["images", "video"])
def test_masks_from_tiles_replay(try_options, source_type):
    directory = try_options("segment", source_type, {"tile": "96", "replay": "saved/exp", "save_json": ""})
    (red,) = read_records(directory)[0]["detections"]
    assert red["area"] == pytest.approx(32 * 32, rel=0.1)


def test_oriented_boxes_are_tracked(try_options):
    directory = try_options("obb", "video", {"track": "", "save_json": ""})
    reds = [
        detection
        for record in read_records(directory)[4:]
        for detection in record["detections"]
        if detection["name"] == "red"
    ]
    assert (
        len(reds) == 10
        and len({detection["track"] for detection in reds}) == 1
        and all(detection["xywhr"][4] for detection in reds)
    )


def test_int8_resumes(try_options):
    assert len(read_records(try_options("detect", "images", {"int8": "", "resume": "", "save_json": ""}))) == 7


def test_ray_tracks_and_blurs(try_options):
    assert (
        len(read_records(try_options("segment", "video", {"ray": "", "track": "", "blur": "", "save_json": ""}))) == 14
    )


def test_watch_supports_blur(try_options):
    saved = cv2.imread(str(try_options("detect", "images", {"watch": "", "blur": "red"}) / "1.png"))
    assert not (saved == RED).all(2).any() and (saved[84:116, 84:116] == BLUE).all()
