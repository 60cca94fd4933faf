"""30 fps 720p MJPEG cameras on loopback: delay and fairness."""

import re

from . import workloads
from .events import start_camera
from .harness import DETECT_COMMAND, build_parser, run_command


def main() -> None:
    arguments = build_parser(__doc__).parse_args()
    url = start_camera()[0]
    base_command: list[object] = [*DETECT_COMMAND, "--weights", arguments.weights, "--device", "cpu", "--hide-window"]
    (streams_file := workloads.create_temp_directory() / "four.streams").write_text(
        "\n".join(f"{url}/{n}" for n in range(4))
    )
    for title, flags in (
        ("one camera", ["--source", f"{url}/gate"]),
        ("four cameras", ["--source", streams_file]),
        ("a model slower than the camera", ["--source", f"{url}/gate", "--imgsz", 1280]),
    ):
        log = run_command([*base_command, *flags, "--duration", 15])[1]
        print(title, *re.findall(r"[\d.]+ms inference|\d+ frames, .*|median .*", log), sep="\n  ")


if __name__ == "__main__":
    main()
