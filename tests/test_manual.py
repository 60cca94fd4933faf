"""The examples of the README, the manual and `--help` are run, on substitutes for their files and cameras."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from contextlib import ExitStack
from pathlib import Path

import cv2
import pytest

from benchmarks import chart
from tests.cameras import make_mjpeg_handler
from tests.helpers import ROOT, start_process, write_video
from utils.cli import parser as command_line
from utils.cli import val_command as val
from utils.cli.parser import OptionParser

PAGES = {page.name: page for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
EXAMPLES = {name: re.findall(r"^```(sh|python)\n(.*?)^```", x.read_text(), re.M | re.S) for name, x in PAGES.items()}
EXAMPLES["--help"] = [("sh", f"lookonce {flags}") for flags in command_line.USAGE_EXAMPLES.values()]
EXAMPLES["val --help"] = [("sh", f"lookonce-val {flags}") for flags in val.VAL_USAGE_EXAMPLES.values()]
# .ci/run does the installs and the tests, and test_ray_cluster.py runs the commands for a cluster on loopback.
TESTED_ELSEWHERE_PATTERN = re.compile(r"pip install|light|-m venv|^make |pytest|^ray |RAY_AUTH_TOKEN|--ray HEAD")
BENCHMARK_PATTERN = re.compile(r"-m (benchmarks\.\w+)")  # most need a peer, and all take minutes
UNBOUNDED_RUN_PATTERN = re.compile(r"\.streams|--watch|--web |127\.0\.0\.1")


def split_commands(script):
    return [line for line in script.replace("\\\n", " ").splitlines() if line.strip() and not line.startswith("#")]


ALL_LINES = [
    line
    for blocks in EXAMPLES.values()
    for language, code in blocks
    if language == "sh"
    for line in split_commands(code)
]


@pytest.fixture
def substitutions(testdata, yolov5n, start_http_server):
    """Create the examples' input files, and return a replacement for each address pattern."""
    shutil.copytree(ROOT / "data", "data")
    for weights in (testdata / "trained").glob("yolov8*.pt"):
        Path(weights.name).symlink_to(weights)
    for name in ("best.pt", "yolov5n.pt", "yolov5s.pt"):
        Path(name).symlink_to(yolov5n)
    for directory in ("photos", "inbox", "frames", "others"):
        shutil.copytree(ROOT / "data/images", directory)
    for subdirectory in ("images", "labels"):
        Path("scored", subdirectory).mkdir(parents=True)
        for path in sorted((testdata / "coco" / subdirectory).iterdir())[:4]:
            shutil.copy(path, Path("scored", subdirectory))
    Path("dataset.yaml").write_text("val: scored/images\n")
    image = cv2.resize(cv2.imread("photos/astronaut.jpg"), (128, 128))
    for name in ("door.mp4", "road.mp4", "video.mp4"):
        write_video(name, [image] * 4)
    camera = start_http_server(make_mjpeg_handler(image=image))
    Path("cameras.streams").write_text(f"{camera}/gate\n")
    Path("hook.txt").write_text(start_http_server())
    return {
        r"rtsp://\S*": f"{camera}/video",
        r"--web \S+": "--web 0",
        r"--duration \S+": "",
        r"--start \S+": "--start 0.05",
        r"path/to/lookonce": ROOT.as_posix(),
    }


@pytest.mark.slow
@pytest.mark.posix
@pytest.mark.parametrize("page", [name for name, blocks in EXAMPLES.items() if blocks])
def test_examples_run(page, substitutions, installed_scripts, require_dependency, request):
    environment = os.environ | {"PATH": f"{installed_scripts}{os.pathsep}{os.environ['PATH']}"}
    for language, code in EXAMPLES[page]:
        if "facebook/" in code:
            require_dependency(os.environ.get("LOOKONCE_TEST_HUB"), "the model hub: set LOOKONCE_TEST_HUB=1")
        for pattern, replacement in substitutions.items():
            code = re.sub(pattern, replacement, code)
        assert not re.search(r"://(?!127\.0\.0\.1:)", code), "this address needs a substitution"
        commands = [[installed_scripts / "python", "-c", code]] if language == "python" else []
        for line in split_commands(code) if language == "sh" else ():
            if "--serve " in line:  # it runs until the test ends, and later examples use its port
                request.addfinalizer((stack := ExitStack()).close)
                arguments = re.sub(r"--serve \S+", "--serve 0", line).split()
                process = stack.enter_context(start_process(arguments, env=environment, stdout=subprocess.PIPE))
                substitutions[r"http://127\.0\.0\.1:5000"] = re.search(rb"http://[^/]+", process.stdout.readline())[
                    0
                ].decode()
            elif not (TESTED_ELSEWHERE_PATTERN.search(line) or BENCHMARK_PATTERN.search(line)):
                line = line.replace("--source", "--duration 1 --source") if UNBOUNDED_RUN_PATTERN.search(line) else line
                commands.append(["bash", "-o", "pipefail", "-c", line])
        for command in commands:
            result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
            assert result.returncode == 0 and "Traceback" not in result.stderr, f"{command[-1]}\n{result.stderr}"


@pytest.mark.slow
@pytest.mark.parametrize("module", sorted({name for line in ALL_LINES for name in BENCHMARK_PATTERN.findall(line)}))
def test_documented_benchmark_options_exist(module):
    process = subprocess.run(
        [sys.executable, "-m", module, "--help"], cwd=ROOT, capture_output=True, text=True, check=True
    )
    used = {
        flag
        for line in ALL_LINES
        if module in BENCHMARK_PATTERN.findall(line)
        for flag in re.findall(r"--[\w-]+", line)
    }
    assert used <= set(re.findall(r"--[\w-]+", process.stdout))


def test_the_extras_and_make_targets_exist():
    text = "\n".join(page.read_text() for page in PAGES.values())
    extras = {name for names in re.findall(r'"\.\[([\w,]+)\]"', text) for name in names.split(",")}
    assert extras and extras <= set(
        tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    )
    targets = set(re.findall(r"(?:^|`)make ([\w-]+)", text, re.M))
    assert targets and targets <= set(re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M))


def test_every_new_option_is_described():
    text, parser = "".join(page.read_text() for page in PAGES.values()), OptionParser("")
    documented = set(re.findall(r"--\w[\w-]*", text))  # whole flags, so that a longer one cannot stand in
    assert set(parser._option_string_actions) - {*parser._yolov5_flags, "-h"} - documented == set()


@pytest.mark.parametrize("page", [*PAGES.values(), ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_resolve_to_files_and_headings(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings], (
                name,
                anchor,
            )


def test_the_chart_shows_the_measured_figures():
    assert chart.CHART_PATH.read_text() == chart.render_chart(), "run `python -m benchmarks.chart`"
