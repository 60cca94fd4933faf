"""What the outputs for directories add to a run, and how quick the report of a large one is in a browser."""

import json
import random
import statistics
import time
from pathlib import Path

from . import workloads
from .browser import start_chromium
from .harness import DETECT_COMMAND, Command, build_parser, compare_commands, run_command

OUTPUT_FLAGS: dict[str, Command] = {
    "--save-candidates": ["--save-candidates"],
    "--save-report": ["--save-report"],
    "--save-dataset yolo coco": ["--save-dataset", "yolo", "coco"],
    "--save-sorted": ["--save-sorted"],
    "--save-table": ["--save-table"],
}
ROWS_START, ROWS_END = '<script id="rows" type="application/json">', "</script>"
# Until the next frame has been drawn, in milliseconds
MOVE_SLIDER_SCRIPT = """async (value) => {
    const start = performance.now(), slider = document.getElementById("confidence");
    slider.value = value;
    slider.dispatchEvent(new Event("input"));
    await new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
    return performance.now() - start;
}"""


def benchmark_outputs(weights: Path, image_count: int, rounds: int, include_individual: bool) -> None:
    base_command = [
        *DETECT_COMMAND,
        "--weights",
        weights,
        "--source",
        workloads.create_sample_images(image_count),
        "--save-txt",
        "--project",
        "{scratch}",
    ]
    commands: dict[str, Command] = {"annotated images and labels": base_command}
    commands["and all five"] = [*base_command, *(flag for flags in OUTPUT_FLAGS.values() for flag in flags)]
    if include_individual:
        commands |= {f"and {name}": [*base_command, *flags] for name, flags in OUTPUT_FLAGS.items()}
    compare_commands(f"{image_count} photos", commands, rounds)


def create_large_report(weights: Path, image_count: int) -> Path:
    """A real report, whose rows are repeated under other names and with other confidences."""
    directory, generator = workloads.create_temp_directory(), random.Random(0)
    run_command(
        [
            *DETECT_COMMAND,
            "--weights",
            weights,
            "--source",
            workloads.create_sample_images(64),
            "--save-report",
            "--nosave",
        ],
        directory,
    )
    path = directory / "runs/detect/exp/report.html"
    prefix, _, remainder = path.read_text("utf-8").partition(ROWS_START)
    text, _, suffix = remainder.partition(ROWS_END)
    rows = []
    for number, row in enumerate(generator.choices(json.loads(text), k=image_count)):
        detections = [[name, generator.randint(251, 999), *box] for name, _, *box in row["found"]]
        rows.append(row | {"source": f"/photos/{number}.jpg", "name": f"{number}.jpg", "found": detections})
    path.write_text(prefix + ROWS_START + json.dumps(rows, separators=(",", ":")) + ROWS_END + suffix, "utf-8")
    return path


def benchmark_report(path: Path) -> None:
    with start_chromium() as driver:
        start = time.perf_counter()
        driver.get(path.as_uri())
        print(f"{driver.find_element('id', 'counts').text}, {path.stat().st_size / 1e6:.0f} MB")
        print(f"  opens in {time.perf_counter() - start:.2f} s")
        moves = [driver.execute_script(f"return ({MOVE_SLIDER_SCRIPT})({value})") for value in range(30, 90, 5)]
        print(f"  follows the slider in {statistics.median(moves):.0f} ms, and at worst {max(moves):.0f} ms")


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument("case", choices=["outputs", "report"])
    parser.add_argument("--photos", type=int, help="(default: 256 for the outputs, and 50,000 for the report)")
    parser.add_argument("--each", action="store_true", help="also time each output alone")
    arguments = parser.parse_args()
    if arguments.case == "outputs":
        benchmark_outputs(arguments.weights, arguments.photos or 256, arguments.rounds, arguments.each)
    else:
        benchmark_report(create_large_report(arguments.weights, arguments.photos or 50_000))


if __name__ == "__main__":
    main()
