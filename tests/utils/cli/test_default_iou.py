import json
from pathlib import Path

from tests.helpers import write_image


def read_stored_iou(name):
    return json.loads(Path("runs/detect", name, "run.json").read_text())["options"]["iou_thres"]


def test_a_run_with_the_former_default_iou_resumes_with_it(run_detect_cli):
    write_image("in/a.png")
    run_detect_cli("--source", "in", "--iou-thres", 0.7)  # stored exactly as 0.4.0 stored its default
    write_image("in/b.png")
    assert "b.png" in run_detect_cli("--source", "in", "--resume").stdout
    assert read_stored_iou("exp") == 0.7
    assert "was 0.7" in run_detect_cli("--source", "in", "--resume", "--iou-thres", 0.45, expected_status=2).stderr
    run_detect_cli("--source", "in", "--exist-ok")
    assert read_stored_iou("exp") == 0.45
