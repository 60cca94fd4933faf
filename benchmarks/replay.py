"""What `--save-candidates` costs a run, how large its files are, and how fast `--replay` writes labels."""

import re

from . import workloads
from .harness import DETECT_COMMAND, build_parser, compare_commands, run_command


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument("--images", type=int, default=2048, help="in the run that is replayed")
    arguments = parser.parse_args()
    directory = workloads.create_temp_directory()
    base_command = [*DETECT_COMMAND, "--nosave", "--save-txt"]
    fresh_command = [
        *base_command,
        "--weights",
        arguments.weights,
        "--source",
        workloads.create_sample_images(min(arguments.images, 256)),
    ]
    compare_commands(
        "A fresh run",
        {"labels": fresh_command, "with --save-candidates": [*fresh_command, "--save-candidates"]},
        arguments.rounds,
    )

    run_command(
        [
            *base_command,
            "--weights",
            arguments.weights,
            "--source",
            workloads.create_sample_images(arguments.images),
            "--save-candidates",
        ],
        directory,
    )
    run_directory = directory / "runs/detect/exp"
    size = sum(path.stat().st_size for path in run_directory.glob("candidates/*/*"))
    print(f"Candidates: {size / arguments.images / 1e3:.1f} kB an image")
    for _ in range(arguments.rounds):
        usage, log = run_command([*base_command, "--replay", run_directory])
        print(f"Replay: {re.findall('Processed (.*), with', log)[0]}; the whole process {usage}")


if __name__ == "__main__":
    main()
