"""Timing whole processes and single calls, alternating between the compared implementations."""

import argparse
import importlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).parent.parent
TESTDATA = Path(os.environ.get("LOOKONCE_TESTDATA", ROOT.parent / "shared" / "testdata")).absolute()
WEIGHTS_BY_NAME = {
    "yolov5n": TESTDATA / "checkpoints/real/yolov5n.pt",
    "yolov5s": TESTDATA / "trained/yolov5s.pt",
    "yolov8n": TESTDATA / "trained/yolov8n.pt",
}
DETECT_COMMAND = [sys.executable, str(ROOT / "detect.py")]
BENCHMARK_ENVIRONMENT = {
    "OPENVINO_TELEMETRY_OPTOUT": "1",
    "ORT_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "YOLO_OFFLINE": "true",
    "YOLO_AUTOINSTALL": "false",
    "PYTHONDONTWRITEBYTECODE": "",  # Python's default, for both sides
}
# A child's peak memory starts from its parent's, so a small process in between does the measuring.
MEASURE_SCRIPT = """
import os, subprocess, sys, time
start = time.perf_counter()
child = subprocess.Popen(sys.argv[1:], stdout=sys.stderr)
_, status, usage = os.wait4(child.pid, 0)
print(time.perf_counter() - start, usage.ru_maxrss / 1024)
sys.exit(status != 0)
"""

Command = Sequence[object]


class ResourceUsage(NamedTuple):
    seconds: float
    peak_megabytes: float

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s, {self.peak_megabytes:.0f} MB"


def resolve_weights(name: str) -> Path:
    """Trained weights by name, since the time that a detector takes depends on what it finds."""
    return WEIGHTS_BY_NAME.get(name) or Path(name).absolute()


def build_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--weights", type=resolve_weights, default="yolov5n", help=f"a file, or {', '.join(WEIGHTS_BY_NAME)}"
    )
    parser.add_argument("--upstream", type=os.path.abspath, help="a checkout of ultralytics/yolov5")
    parser.add_argument("--peer-python", type=os.path.abspath, help="the Python that has the peers installed")
    parser.add_argument("--rounds", type=int, default=3)
    return parser


def import_upstream(checkout: str, module: str) -> Any:
    """Its modules have the same names as lookonce's, which are already loaded and keep working."""
    os.environ |= BENCHMARK_ENVIRONMENT
    for name in [name for name in sys.modules if name.partition(".")[0] in ("utils", "models", "detect")]:
        del sys.modules[name]
    sys.path.insert(0, checkout)
    return importlib.import_module(module)


def run_command(command: Command, directory: Path | None = None) -> tuple[ResourceUsage, str]:
    """Run in `directory`, or else in a new empty one. Also returns all that the command printed."""
    with tempfile.TemporaryDirectory() as scratch:
        arguments = [
            sys.executable,
            "-c",
            MEASURE_SCRIPT,
            *(str(argument).replace("{scratch}", scratch) for argument in command),
        ]
        process = subprocess.run(
            arguments, cwd=directory or scratch, env=os.environ | BENCHMARK_ENVIRONMENT, capture_output=True, text=True
        )
    if process.returncode:
        raise SystemExit(f"{' '.join(map(str, command))} failed:\n{process.stderr[-2000:]}")
    return ResourceUsage(*map(float, process.stdout.split())), process.stderr


def compare_commands(title: str, commands: Mapping[str, Command], rounds: int) -> dict[str, ResourceUsage]:
    """Print each command's median time and peak memory, and its time as a multiple of the first's."""
    run_command(next(iter(commands.values())))  # fills lookonce's cache, and the system's with the inputs
    usages: dict[str, list[ResourceUsage]] = {name: [] for name in commands}
    for _ in range(rounds):
        for name, command in commands.items():
            usages[name].append(run_command(command)[0])
    medians = {name: ResourceUsage(*map(statistics.median, zip(*runs, strict=True))) for name, runs in usages.items()}
    baseline_seconds = next(iter(medians.values())).seconds
    print(title)
    for name, usage in medians.items():
        print(f"  {name:<52}{usage!s:>22}{usage.seconds / baseline_seconds:>9.2f}x", flush=True)
    return medians


def compare_calls(title: str, calls: Mapping[str, Callable[[], object]], rounds: int, item_count: int = 1) -> None:
    """The same for functions in this process, each of which handles `item_count` items."""
    seconds: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds + 1):
        for name, call in calls.items():
            start = time.perf_counter()
            call()
            seconds[name].append((time.perf_counter() - start) / item_count)
    medians = {name: statistics.median(times[1:]) for name, times in seconds.items()}
    baseline_seconds = next(iter(medians.values()))
    print(title)
    for name, median in medians.items():
        print(f"  {name:<34}{median * 1e3:>19.3f} ms{median / baseline_seconds:>9.2f}x", flush=True)
