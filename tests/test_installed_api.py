"""`from lookonce import ...`, for those who have installed it."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import write_image

PROGRAM = """
import sys
import lookonce
assert "numpy" not in sys.modules  # the command imports the package before it tunes the libraries
from lookonce import *
import lookonce.hubconf
assert isinstance(detections := Detector(sys.argv[1], imgsz=128)("a.png"), Detections) and detections.name == ["red"]
assert Detector is lookonce.detect.Detector and not {"torch", "pandas", "utils", "models"} & set(sys.modules)
"""
TYPED = """
from typing import assert_type
from lookonce import Detections, Detector, ModelError, Result, Summary, run

detector = Detector("best.pt")
assert_type(detections := detector("a.jpg", conf_thres=0.5), Detections)
assert_type(detections[detections.name == "person"].counts(), dict[str, int])
assert_type(detector(["a.jpg"]), list[Detections])
assert_type(next(detector.stream(0)).detections, Detections)
assert_type(next(detector.stream(0)), Result)
assert_type(run(source="a.jpg"), Summary)
error: Exception = ModelError("a.pt")
"""


@pytest.mark.slow
def test_package_exports_are_imported_lazily(installed_scripts, square_weights):
    write_image("a.png")
    subprocess.run([installed_scripts / "python", "-c", PROGRAM, square_weights], check=True)


@pytest.mark.slow
def test_a_type_checker_sees_real_types(installed_scripts):
    Path("program.py").write_text(TYPED)
    Path("utils.py").write_text("api = 1")
    Path("mypy.ini").write_text("[mypy]\n[mypy-torch.*,av.*,supervision.*,pandas.*]\nfollow_imports = skip")  # slow
    check = ["-m", "mypy", "--strict", "--python-executable", installed_scripts / "python", "program.py"]
    subprocess.run([sys.executable, *check], check=True)
