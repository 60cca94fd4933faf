"""val.py beside YOLOv5's, as whole processes, on the 128 labeled photos."""

import json
import shutil
import sys
from pathlib import Path

from utils.config.class_names import load_coco_metadata

from . import workloads
from .harness import ROOT, TESTDATA, build_parser, compare_commands


def main() -> None:
    arguments = build_parser(__doc__).parse_args()
    # A copy, since upstream writes a cache next to the labels.
    directory = shutil.copytree(TESTDATA / "coco", workloads.create_temp_directory() / "coco")
    dataset = {"path": str(directory), "train": "images", "val": "images", "names": load_coco_metadata()["names"]}
    (directory / "data.yaml").write_text(json.dumps(dataset))
    flags = [
        "--weights",
        arguments.weights,
        "--data",
        directory / "data.yaml",
        "--project",
        "{scratch}",
        "--device",
        "cpu",
    ]
    command = [sys.executable, ROOT / "val.py", *flags]
    upstream = [arguments.peer_python, Path(arguments.upstream, "val.py"), *flags]
    compare_commands("128 labeled photos", {"lookonce": command, "upstream": upstream}, arguments.rounds)


if __name__ == "__main__":
    main()
