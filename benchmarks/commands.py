"""Whole processes: lookonce beside YOLOv5's detect.py, or beside `yolo` with --ultralytics."""

import argparse
from pathlib import Path

from .cases import CASES, MODEL_CASES, get_case
from .harness import DETECT_COMMAND, TESTDATA, Command, build_parser, compare_commands

DEFAULT_CASES = ["photos", "half", "large", "one", "cold", "help"]


def build_commands(case_name: str, arguments: argparse.Namespace) -> dict[str, Command]:
    case = get_case(case_name)
    model = TESTDATA / case.weights if case.weights else arguments.weights
    source, weights = case.create_source(), ["--weights", *[model] * case.ensemble_size]
    flags = ["--source", source, "--save-txt", "--project", "{scratch}", "--device", arguments.device]
    flags += ["--conf-thres", arguments.conf, *case.flags]
    cache = ["env", "LOOKONCE_CACHE={scratch}/cache"] if case_name == "cold" else []
    commands: dict[str, Command] = {"lookonce": [*cache, *DETECT_COMMAND, *weights, *flags, *case.lookonce_flags]}
    exports = [(Path(path).absolute(), batches) for path, *batches in arguments.export]
    if arguments.ultralytics:
        mode = ["track", "tracker=bytetrack.yaml"] if case_name == "track" else ["predict"]
        yolo = [Path(arguments.peer_python).with_name("yolo"), *mode, f"source={source}"]
        yolo += [f"conf={arguments.conf}", "iou=0.45", "max_det=1000", f"device={arguments.device}"]
        yolo += ["save_txt=True", f"save={'--nosave' not in flags}", "project={scratch}"]
        models = [] if arguments.exports_only else [(model, arguments.ultralytics)]
        for path, batches in models + exports:
            for batch in batches or [1]:
                commands[f"yolo, {path.name}, batch {batch}"] = [*yolo, f"model={path}", f"batch={batch}"]
        return commands
    upstream = [arguments.peer_python, Path(arguments.upstream, "detect.py")]
    if not arguments.exports_only:
        commands["upstream"] = [*upstream, *weights, *flags]
    return commands | {f"upstream, {path.name}": [*upstream, "--weights", path, *flags] for path, _ in exports}


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument("cases", nargs="*", default=DEFAULT_CASES, help=f"a source, or {' '.join(CASES | MODEL_CASES)}")
    parser.add_argument(
        "--export",
        action="append",
        nargs="+",
        default=[],
        metavar=("PATH", "BATCH"),
        help="also run the peer on its own export of the weights, and `yolo` at these batch sizes; may be repeated",
    )
    parser.add_argument("--exports-only", action="store_true", help="leave out the peer on the weights themselves")
    parser.add_argument("--ultralytics", type=int, nargs="+", metavar="BATCH", help="batch sizes for `yolo predict`")
    parser.add_argument("--conf", default="0.25")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    if not (arguments.peer_python and (arguments.upstream or arguments.ultralytics)):
        parser.error("give --peer-python, and --upstream or --ultralytics")
    if not arguments.ultralytics and any(batches for _, *batches in arguments.export):
        parser.error("upstream's detect.py takes files one at a time, so its --export has no batch size")
    if not arguments.ultralytics and MODEL_CASES.keys() & arguments.cases:
        parser.error("upstream's detect.py cannot run other tasks and families: give --ultralytics")
    for name in arguments.cases:
        compare_commands(get_case(name).title, build_commands(name, arguments), arguments.rounds)


if __name__ == "__main__":
    main()
