from functools import partial

import pytest

from detect import run as run_detect


@pytest.fixture
def run_in_process(square_weights):
    """`detect.run` in this process, with `imgsz` equal to the size of the test scenes."""
    return partial(run_detect, weights=square_weights, imgsz=128, device="cpu")
