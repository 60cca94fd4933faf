"""lookonce beside itself: what size, outputs, tracking, the journal, resuming and Ray cost."""

import argparse
import re
import sys
from collections.abc import Callable

from . import workloads
from .harness import DETECT_COMMAND, ROOT, Command, build_parser, compare_commands, run_command

ALL_OUTPUT_FLAGS = [
    "--save-txt",
    "--save-conf",
    "--save-csv",
    "--save-crop",
    "--save-json",
    "--save-table",
    "--save-coco",
]
JOURNAL_TIMING_SCRIPT = """
import sys, time, detect
from utils.journal.journal import Journal
spent, record = [], Journal.append_records
def timed(*arguments):
    start = time.thread_time(); record(*arguments); spent.append(time.thread_time() - start)
Journal.append_records = timed
detect.main(sys.argv[1:])
print(f"journal: {sum(spent) / time.process_time():.2%} of the processor time")
"""
LISTING_SCRIPT = """
import sys
from utils.storage.output_paths import OutputPathAllocator
from utils.sources.discovery import list_inputs
allocator = OutputPathAllocator(set(), False, has_crops=True, is_incremental=False)
allocator.assign_paths(list_inputs(sys.argv[1], recursive=True).inputs, {})
"""


def measure_rate(command: Command) -> str:
    usage, log = run_command(command)
    return f"{usage}, {re.findall(r'[0-9.]+ a second', log)[0]}"


def benchmark_sizes(base_command: list[object], rounds: int) -> None:
    for count in (256, 2560):
        print(
            f"{count:,} photos:",
            measure_rate([*base_command, "--source", workloads.create_sample_images(count), "--save-txt"]),
        )
    for count in (2000, 20_000):
        print(
            f"{count:,} thumbnails:",
            measure_rate([*base_command, "--source", workloads.create_thumbnails(count), "--save-txt", "--imgsz", 160]),
        )


def benchmark_outputs(base_command: list[object], rounds: int) -> None:
    command = [*base_command, "--source", workloads.create_sample_images(256)]
    compare_commands("256 photos", {"images only": command, "every output": [*command, *ALL_OUTPUT_FLAGS]}, rounds)
    journal = [sys.executable, "-c", JOURNAL_TIMING_SCRIPT, *command[2:], *ALL_OUTPUT_FLAGS, "--project", "{scratch}"]
    print(run_command(journal, ROOT)[1].splitlines()[-1])


def benchmark_tracking(base_command: list[object], rounds: int) -> None:
    command = [*base_command, "--source", workloads.create_video(1280, 720, 450)]
    for flags in [[], ["--count-line", "0,0.6,1,0.6"]] * rounds:
        print("tracking:" if flags else "plain:   ", measure_rate([*command, *flags]))


def benchmark_resume(base_command: list[object], rounds: int) -> None:
    command = [
        *base_command,
        "--source",
        workloads.create_thumbnails(100_000),
        "--imgsz",
        32,
        "--nosave",
        "--save-empty",
        "--save-json",
    ]
    directory = workloads.create_temp_directory()
    print("100,000 files:", run_command(command, directory)[0])
    print("resumed when finished:", run_command([*command, "--resume"], directory)[0])


def benchmark_listing(base_command: list[object], rounds: int) -> None:
    directory = workloads.create_temp_directory()
    for camera in range(100):
        (subdirectory := directory / f"camera-{camera:03}").mkdir()
        (first := subdirectory / "first.jpg").touch()
        for index in range(9_999):
            (subdirectory / f"2026-01-01_{index:06}.jpg").hardlink_to(first)
    print("a million paths listed and named:", run_command([sys.executable, "-c", LISTING_SCRIPT, directory], ROOT)[0])


def benchmark_ray(base_command: list[object], rounds: int) -> None:
    """The difference between two sizes leaves start-up out."""
    for name, flags in (("plain", []), ("Ray", ["--ray"])):
        small, large = (
            run_command([*base_command, "--source", workloads.create_sample_images(n), "--save-txt", *flags])[0].seconds
            for n in (256, 1280)
        )
        seconds_per_image = (large - small) / 1024
        print(f"{name}: {1 / seconds_per_image:.1f} a second after {small - 256 * seconds_per_image:.1f} s of start-up")


CASES: dict[str, Callable[[list[object], int], None]] = {
    "sizes": benchmark_sizes,
    "outputs": benchmark_outputs,
    "tracking": benchmark_tracking,
    "resuming": benchmark_resume,
    "listing": benchmark_listing,
    "ray": benchmark_ray,
}


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=" ".join(CASES))
    arguments: argparse.Namespace = parser.parse_args()
    base_command: list[object] = [*DETECT_COMMAND, "--weights", arguments.weights, "--device", "cpu"]
    run_command(base_command)
    for name in arguments.cases:
        CASES[name](base_command, arguments.rounds)


if __name__ == "__main__":
    main()
