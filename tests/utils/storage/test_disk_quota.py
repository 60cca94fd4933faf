"""`--max-disk` holds for everything that a run writes."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from detect import OutputError
from tests.cameras import make_mjpeg_handler
from tests.helpers import (
    TWO_SQUARES,
    build_command,
    list_recordings,
    read_output_files,
    start_process,
    wait_until,
    write_image,
)

RUN = Path("runs/detect/exp")
NOISY_IMAGE = np.where(
    TWO_SQUARES == 110, np.random.default_rng(0).integers(90, 130, TWO_SQUARES.shape), TWO_SQUARES
).astype(np.uint8)


def measure_directory():
    return sum(path.stat().st_size for path in RUN.rglob("*") if path.is_file())


@pytest.mark.slow
@pytest.mark.posix
def test_watch_keeps_newest_results_complete_and_preserves_user_files(model_arguments):
    for index in range(40):
        write_image(f"in/{index:02}.png", NOISY_IMAGE)
    user_file = write_image(RUN / "crops/red/mine.jpg")
    flags = "--watch", "--save-crop", "--save-txt", "--max-disk", "300K", "--exist-ok"
    with start_process(build_command(*model_arguments, "--source", "in", *flags)) as process:
        wait_until(lambda: (RUN / "39.png").exists() or process.poll() is not None)
        process.terminate()
        assert process.wait(60) == 0
    stems = {path.stem for path in RUN.glob("*.png")}
    assert measure_directory() <= 300_000 and user_file.exists() and "39" in stems and "00" not in stems
    assert stems == {path.stem for path in RUN.glob("crops/blue/*")} == {path.stem for path in RUN.glob("labels/*")}


@pytest.mark.slow
def test_run_stops_when_copied_originals_exceed_quota(run_in_process):
    for index in range(5):
        write_image(f"in/{index}.png", NOISY_IMAGE)
    with pytest.raises(OutputError, match="--max-disk is 100,000 bytes, but copied originals"):
        run_in_process(source="in", watch=True, save_sorted=True, max_disk="100K", duration=120)
    assert set(read_output_files(RUN / "sorted").values()) == {Path("in/0.png").read_bytes()}
    assert json.loads((RUN / "run.json").read_bytes())["status"] == "failed"


def test_restarts_share_one_directory_and_keep_copied_recordings(run_in_process, start_http_server):
    options = {
        "source": start_http_server(make_mjpeg_handler(image=NOISY_IMAGE)) + "/gate",
        "max_disk": "100K",
        "save_json": True,
    }
    run_in_process(**options, max_frames=1), run_in_process(**options, max_frames=1)
    moved, edited = list_recordings("gate")
    (RUN / "keep").mkdir()
    copy = Path(shutil.copy(moved, RUN / "keep"))
    edited.write_bytes(edited.read_bytes()[:-1] + bytes([edited.read_bytes()[-1] ^ 1]))
    run_in_process(**options, max_frames=40, save_crop=True)
    assert [path.name for path in RUN.parent.iterdir()] == ["exp"] and measure_directory() <= 100_000
    assert copy.exists() and edited.exists() and not moved.exists()
