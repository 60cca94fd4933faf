import os
from pathlib import Path

import pytest

from tests.helpers import run_cli, write_image


@pytest.mark.parametrize(
    ("pattern", "size", "expected"),
    [
        ("candidates.jsonl", (1 << 30) + 1, "limit of 1,024 MB"),
        ("candidates.jsonl", 100 << 20, "line 2 is longer than the limit of 64 MB"),
        ("candidates/*.json", 17 << 20, "limit of 16 MB"),
    ],
)
def test_oversized_saved_run_file_is_rejected(run_detect_cli, pattern, size, expected):
    run_detect_cli("--source", write_image("a.png"), "--save-candidates", "--nosave")
    (path,) = Path("runs/detect/exp").glob(pattern)
    os.truncate(path, size)
    message = run_cli("--replay", "runs/detect/exp", expected_status=2).stderr
    assert path.name in message and expected in message
