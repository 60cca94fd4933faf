"""Choosing a reader for a file."""

import subprocess
import sys
from pathlib import Path

import pytest

from models.families.registry import MODEL_FORMATS
from tests.helpers import ROOT, assert_usage_error
from tests.models.families.test_exports import YOLOV5, export_torchscript


@pytest.mark.parametrize("model_format", MODEL_FORMATS, ids=lambda model_format: model_format.name)
def test_every_reader_can_be_imported(model_format):
    assert model_format.import_reader().__name__ == model_format.reader.partition(":")[2]


def test_no_family_is_imported_before_a_file_matches():
    code = "import sys, models.api; print(*(x for x in sys.modules if x.startswith('models.families.')))"
    process = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=True)
    assert process.stdout.split() == ["models.families.registry"]


@pytest.mark.parametrize("name", ["best.pt", "best.torchscript.pt", "best.pth", "best"])
def test_torchscript_is_rejected_under_another_suffix(name):
    Path(export_torchscript("yolov5", YOLOV5)).rename(name)
    message = assert_usage_error("--weights", name, "--device", "cpu")
    assert f"{name}: the file is a TorchScript program" in message and "*.torchscript" in message
