"""Whole processes on one GPU, side by side, with a count of the files that each wrote."""

import statistics
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from utils.distributed import process_planning
from utils.engine import fast_paths

from .gpu_inputs import BenchmarkConfig, list_distinct_photos, make_large_photos, make_photos, make_video
from .harness import DETECT_COMMAND, Command, run_command

PATHS_ENV_VAR, PROCESSES_ENV_VAR = fast_paths.FAST_PATHS_ENV_VAR, process_planning.PROCESS_COUNT_ENV_VAR
YOLO_COMMAND = "from ultralytics.cfg import entrypoint; entrypoint()"
PEER_FRAME_TIMER_SCRIPT = """
import statistics, sys, time, cv2, ultralytics
model, image, seconds = ultralytics.YOLO(sys.argv[1]), cv2.imread(sys.argv[2]), []
for _ in range(300):
    start = time.perf_counter()
    model(image, device=sys.argv[3], quantize=int(sys.argv[4]), verbose=False)[0].boxes.data.cpu()
    seconds.append(time.perf_counter() - start)
print(statistics.median(seconds[50:]))
"""


class GpuBenchmarkCase(NamedTuple):
    make_source: Callable[[Path | None, int], Path]
    image_count: int
    saves_images: bool
    target_ratio: float


CASES = {
    "labels": GpuBenchmarkCase(make_photos, 100_000, False, 4),
    "saved": GpuBenchmarkCase(make_photos, 20_000, True, 3),
    "masks": GpuBenchmarkCase(make_photos, 20_000, False, 3),
    "large": GpuBenchmarkCase(make_large_photos, 2_000, False, 4),
    "video": GpuBenchmarkCase(make_video, 10_000, False, 3),
    "video-saved": GpuBenchmarkCase(make_video, 10_000, True, 6),
    "upstream": GpuBenchmarkCase(make_photos, 20_000, False, 20),
}
VARIANTS = {  # for each case, the settings of `PATHS_ENV_VAR` and `PROCESSES_ENV_VAR` to compare
    "labels": [("none", 1), ("jpeg", 1), ("none", 8), ("jpeg", 4), ("jpeg", 8), ("jpeg,kernels", 8)],
    "large": [("none", 1), ("jpeg", 1)],
    "video": [("none", 1), ("yuv", 1)],
}


def time_command(title: str, command: Command, image_count: int, environment: dict[str, str] | None = None) -> float:
    """Run `command`, and print its time and its output files by suffix. Returns the seconds."""
    with tempfile.TemporaryDirectory() as directory:
        arguments = [str(argument).replace("{output}", directory) for argument in command]
        usage, output = run_command(["env", *(f"{name}={x}" for name, x in (environment or {}).items()), *arguments])
        suffixes = Counter(path.suffix for path in Path(directory).rglob("[!.]*") if path.suffix not in ("", ".json"))
    files = ", ".join(f"{count:,} {suffix}" for suffix, count in sorted(suffixes.items())) or "no files"
    print(f"  {title:<34}{usage.seconds:7.1f} s {image_count / usage.seconds:7,.0f} a second; {files}", flush=True)
    for line in dict.fromkeys(line for line in output.splitlines() if line.startswith(("warning:", "Processed"))):
        print(f"    {line}")
    return usage.seconds


def build_flags(config: BenchmarkConfig, case: GpuBenchmarkCase, source: Path) -> Command:
    flags = ["--weights", config.weights, "--source", source, "--device", config.device, "--project", "{output}"]
    return [*flags, *([] if case.saves_images else ["--nosave", "--save-txt"]), *["--half"] * config.half]


def benchmark_case(name: str, config: BenchmarkConfig) -> None:
    case, count = CASES[name], config.scale_count(CASES[name].image_count)
    source = case.make_source(config.photos, count)
    print(f"{name}: {count:,} images, {config.weights.name}", flush=True)
    seconds = time_command("lookonce", [*DETECT_COMMAND, *build_flags(config, case, source)], count)
    peers: dict[str, Command] = {}
    if name == "upstream" and config.upstream:
        script = Path(config.upstream, "detect.py")
        peers["YOLOv5's detect.py"] = [config.peer_python, script, *build_flags(config, case, source)]
    elif name != "upstream" and config.peer_python:
        command = [config.peer_python, "-c", YOLO_COMMAND, "predict", f"model={config.weights}", f"source={source}"]
        command += [f"device={config.device}", f"quantize={16 if config.half else 32}", "iou=0.45", "project={output}"]
        command += [f"save={case.saves_images}", f"save_txt={not case.saves_images}"]
        peers = {f"yolo predict, batch {size}": [*command, f"batch={size}"] for size in config.peer_batches}
    if peers:
        peer_seconds = min(time_command(title, command, count) for title, command in peers.items())
        print(f"  ratio {peer_seconds / seconds:.2f}x, target {case.target_ratio:g}x", flush=True)


def compare_variants(config: BenchmarkConfig) -> None:
    for name, variants in VARIANTS.items():
        case, count = CASES[name], config.scale_count(CASES[name].image_count // 4)
        command = [*DETECT_COMMAND, *build_flags(config, case, case.make_source(config.photos, count))]
        print(f"variants of {name}: {count:,} images, {config.weights.name}", flush=True)
        for paths, process_count in variants:
            title = f"paths {paths}, {process_count} x process"
            try:
                time_command(title, command, count, {PATHS_ENV_VAR: paths, PROCESSES_ENV_VAR: str(process_count)})
            except SystemExit as error:
                print(f"  {title}: {error}", flush=True)


def time_single_frames(weights: str, image_path: str, device: str, half: bool) -> None:
    """Print the median seconds of a call on an array: alone, and then on a thread of a program that has several."""
    import detect

    from .workloads import read_image

    def time_calls() -> None:
        seconds = []
        for _ in range(300):
            start = time.perf_counter()
            detector(image)
            seconds.append(time.perf_counter() - start)
        print(statistics.median(seconds[50:]))

    image = read_image(Path(image_path))
    for is_threaded in (False, True):
        if is_threaded:
            threading.Thread(target=threading.Event().wait, daemon=True).start()
        detector = detect.Detector(weights, device=device, backend="torch", half=half)
        if is_threaded:
            detector.warmup(image.shape[:2])
            thread = threading.Thread(target=time_calls)
            thread.start()
            thread.join()
        else:
            time_calls()


def benchmark_single_frames(config: BenchmarkConfig) -> None:
    arguments = [str(config.weights), str(list_distinct_photos(config.photos)[0]), config.device]
    program = (
        f"from benchmarks.gpu_comparisons import time_single_frames; time_single_frames(*{arguments}, {config.half})"
    )
    output = run_command([sys.executable, "-c", program], Path(DETECT_COMMAND[1]).parent)[1]
    single_thread_seconds, threaded_seconds = (float(line) for line in output.splitlines() if line[:1].isdigit())
    print(
        f"frame: {config.weights.name}\n  lookonce {single_thread_seconds * 1e3:.2f} ms; threaded "
        f"{threaded_seconds * 1e3:.2f} ms"
    )
    if config.peer_python:
        precisions = (16, 32) if config.half else (32,)
        outputs = (
            run_command([config.peer_python, "-c", PEER_FRAME_TIMER_SCRIPT, *arguments, bits])[1] for bits in precisions
        )
        peer = min(float(output.split()[-1]) for output in outputs)
        print(
            f"  ultralytics {peer * 1e3:.2f} ms; ratio {peer / single_thread_seconds:.2f}x and "
            f"{peer / threaded_seconds:.2f}x, target 4x"
        )
