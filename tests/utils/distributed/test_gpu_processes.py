"""A process for each GPU, with the CPU standing in for each."""

import os
import signal
from pathlib import Path

import pytest
from PIL import Image

from detect import Options, OutputError, UsageError, run
from tests.helpers import (
    BLUE,
    ONE_SQUARE,
    RED,
    TWO_SQUARES,
    assert_usage_error,
    make_scene,
    read_output_files,
    read_records,
    read_video,
    run_cli,
    write_image,
    write_video,
)
from utils.cli.progress import ProgressReporter
from utils.distributed import gpu_processes, process_planning
from utils.sources.discovery import InputListing
from utils.sources.frame import InputItem

SAVE_OPTIONS = {"source": "in", "imgsz": 128} | {
    f"save_{output_type}": True for output_type in ("txt", "csv", "crop", "json", "coco")
}


@pytest.fixture
def run_in_three_processes(monkeypatch, square_weights):
    def run_job(**options):
        with monkeypatch.context() as patch:
            patch.setenv(process_planning.PROCESS_COUNT_ENV_VAR, "3")
            patch.setattr(gpu_processes, "MAX_PENDING_IMAGES", 6)
            return run(square_weights, **SAVE_OPTIONS, device="cpu", **options)

    for n in range(50):
        write_image(
            f"in/{n // 2}.{'png' if n % 2 else 'jpg'}", make_scene(*[(n, 4, RED), (40, 50 + n % 40, BLUE)][: n % 3])
        )
    for name in "vw":
        write_video(f"in/{name}.mp4", [ONE_SQUARE, TWO_SQUARES] * 15)
    return run_job


def test_worker_outputs_equal_single_process_outputs(run_in_three_processes, square_weights, caplog):
    Path("in/7.png").write_text("damaged")
    caplog.set_level("INFO", "lookonce")
    assert run_in_three_processes().failed == run(square_weights, **SAVE_OPTIONS, device="cpu", name="one").failed != {}
    assert read_output_files() == read_output_files("runs/detect/one") and "in 3 processes" in caplog.text


def test_workers_add_no_warnings(square_weights):
    """OpenCV warns about each private tag of a TIFF, and every engine about the class count of --data."""
    Path("in").mkdir()
    for name in "ab":
        Image.fromarray(ONE_SQUARE).save(f"in/{name}.tif", tiffinfo={65000: "private"})
    Path("names.yaml").write_text("names: [red]")
    process = run_cli(
        *("--weights", square_weights, "--source", "in", "--data", "names.yaml", "--device", "cpu", "--imgsz", "128"),
        env=os.environ | {process_planning.PROCESS_COUNT_ENV_VAR: "2"},
    )
    (warning,) = process.stderr.splitlines()
    assert "names.yaml has 1 class name" in warning and "in 2 processes" in process.stdout


@pytest.mark.slow
def test_sigterm_finalizes_worker_outputs_and_run_resumes(run_in_three_processes, square_weights):
    write_video("in/v.mp4", [ONE_SQUARE, TWO_SQUARES] * 1000)
    add = ProgressReporter.add_records

    def stop_during_video(progress, batch):
        add(progress, batch)
        if batch[-1].media_type == "video" and not stopped:
            stopped.append(signal.raise_signal(signal.SIGTERM))

    stopped, previous_handler = [], signal.signal(signal.SIGTERM, lambda *arguments: None)
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(ProgressReporter, "add_records", stop_during_video)
            assert not run_in_three_processes().complete
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    frames = sum(record["source"].endswith("v.mp4") for record in read_records())
    assert 0 < frames == len(read_video("runs/detect/exp/v.mp4")[0]) < 2000
    write_video("in/v.mp4", [ONE_SQUARE, TWO_SQUARES])
    assert (
        run_in_three_processes(resume=True).complete
        and run(square_weights, **SAVE_OPTIONS, device="cpu", name="one").complete
    )
    assert read_output_files() == read_output_files("runs/detect/one")


def kill_workers_during(monkeypatch, should_kill):
    """Kill a worker whenever `should_kill` accepts the records that it has just sent."""
    add_records = gpu_processes.WorkerProcess.add_records

    def add_and_kill(worker, batch):
        add_records(worker, batch)
        if should_kill(batch):
            worker.process.kill()

    monkeypatch.setattr(gpu_processes.WorkerProcess, "add_records", add_and_kill)


@pytest.mark.slow
@pytest.mark.parametrize("media_type", ["image", "video"])
def test_a_killed_worker_loses_no_result(run_in_three_processes, square_weights, monkeypatch, caplog, media_type):
    write_video("in/v.mp4", [ONE_SQUARE, TWO_SQUARES] * 150)
    kills = iter([True])
    kill_workers_during(monkeypatch, lambda batch: batch[0].media_type == media_type and next(kills, False))
    assert run_in_three_processes().complete and run(square_weights, **SAVE_OPTIONS, device="cpu", name="one").complete
    assert read_output_files() == read_output_files("runs/detect/one") and "a new one takes over" in caplog.text
    assert not list(Path("runs").rglob("*.part"))


@pytest.mark.slow
def test_exceeding_max_restarts_raises_output_error(run_in_three_processes, monkeypatch):
    monkeypatch.setattr(gpu_processes, "MAX_RESTARTS", 1)
    kill_workers_during(monkeypatch, lambda batch: True)
    with pytest.raises(OutputError, match="exited with status -9; --resume continues"):
        run_in_three_processes()
    assert not list(Path("runs").rglob(".lookonce-*"))


@pytest.mark.parametrize(
    ("image_count", "options", "core_count", "free_gigabytes", "expected"),
    [
        (100_000, {"nosave": True}, 16, 80, [""] * 8),
        (100_000, {"device": "0,1"}, 8, 80, ["0", "1"] * 2),
        (100_000, {}, 16, 11, [""] * 2),
        (100_000, {}, 16, 0, []),
        (100_000, {}, 2, 80, []),
        (100_000, {"device": "cpu"}, 16, 80, []),
        (100_000, {"max_frames": 5}, 16, 80, []),
        (2000, {"nosave": True}, 16, 80, []),
        (2000, {}, 16, 80, [""] * 3),
        (2, {"device": "0,1"}, 16, 80, ["0", "1"]),
    ],
)
def test_process_count_follows_job_cores_and_memory(
    monkeypatch, image_count, options, core_count, free_gigabytes, expected
):
    monkeypatch.setattr(process_planning, "resolve_thread_count", lambda requested: core_count)
    monkeypatch.setattr(process_planning, "_get_host_bytes", lambda: 128 << 30)
    listing = InputListing([InputItem("a.jpg", "image")] * image_count, recursive=False)
    assert process_planning.plan_worker_devices(Options(**options), listing, lambda _: free_gigabytes << 30) == expected


def test_missing_gpu_is_rejected_before_processing(square_weights):
    write_image("in/a.png"), write_image("in/b.png")
    assert "--device 6" in assert_usage_error("--weights", square_weights, "--source", "in", "--device", "61,62")


def test_a_local_ray_instance_gets_only_the_gpus_that_were_named(square_weights, monkeypatch):
    import ray

    def init(address, **init_arguments):
        raise ConnectionError(os.environ["CUDA_VISIBLE_DEVICES"])

    monkeypatch.setattr(ray, "init", init)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,7")
    with pytest.raises(UsageError, match=r"\(7,5\)"):
        run(square_weights, write_image("a.png"), ray=True, device="2,1")
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "4,5,7"
    with pytest.raises(UsageError, match="--device cuda"):
        run(square_weights, "a.png", ray="127.0.0.1:9", device="1")
