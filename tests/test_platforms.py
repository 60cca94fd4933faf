"""Windows behavior, simulated on any system."""

import os
from pathlib import Path

import pytest

from detect import OutputError, run
from tests.helpers import read_output_files, write_image
from utils.storage import atomic_files


@pytest.mark.parametrize("failure_count", [2, 3])
def test_rename_is_retried_while_file_is_locked(square_weights, monkeypatch, failure_count):
    replace, remaining_failures = os.replace, iter(range(failure_count))

    def replace_or_fail(source, destination):
        if str(destination).endswith("a.png") and next(remaining_failures, None) is not None:
            raise PermissionError(13, "it is being used by another process")
        replace(source, destination)

    monkeypatch.setattr(atomic_files, "RENAME_RETRY_DELAYS_SECONDS", (0, 0))
    monkeypatch.setattr(os, "replace", replace_or_fail)
    options = {"source": write_image("a.png"), "imgsz": 128, "device": "cpu"}
    if failure_count == 2:
        run(square_weights, **options)
        assert "a.png" in read_output_files()
    else:
        with pytest.raises(OutputError, match=r"a\.png: it is being used"):
            run(square_weights, **options)
        assert not list(Path("runs").rglob("*.part"))
