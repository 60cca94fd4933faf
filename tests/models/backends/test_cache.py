"""The cache of compiled networks, and downloads into it."""

import os
import shutil
import subprocess
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import pytest

from models.api import ModelError
from models.backends import cache
from models.weights import download, http_download
from tests import checkpoints
from tests.helpers import assert_usage_error, build_command, run_cli, write_image


@pytest.fixture(autouse=True)
def isolated_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("LOOKONCE_CACHE", str(tmp_path / "cache"))
    write_image(tmp_path / "a.png")


def test_cache_entry_is_reused_and_corrupt_entry_is_replaced(run_detect_cli):
    run_detect_cli("--source", "a.png")
    (entry,) = Path("cache/compiled").iterdir()
    contents, inode = entry.read_bytes(), entry.stat().st_ino
    run_detect_cli("--source", "a.png")
    assert entry.stat().st_ino == inode
    for corrupt_contents in (b"", contents[:-100], contents[:2000] + bytes(500) + contents[2500:]):
        entry.write_bytes(corrupt_contents)
        assert "1 red" in run_detect_cli("--source", "a.png").stdout
        assert entry.read_bytes() != corrupt_contents


def test_cache_misses_for_new_weights_with_same_name_and_mtime(run_detect_cli):
    for bias, expected_output in ((-14, "1 red"), (-99, "no detections")):
        checkpoints.save_checkpoint({"model": checkpoints.build_square_detector(bias=bias)}, "best.pt")
        os.utime("best.pt", (0, 0))
        assert expected_output in run_detect_cli("--weights", "best.pt", "--source", "a.png").stdout


@pytest.mark.slow
def test_concurrent_runs_share_cache_and_get_distinct_directories(model_arguments):
    processes = [
        subprocess.Popen(build_command(*model_arguments, "--source", "a.png"), stdout=subprocess.PIPE, text=True)
        for _ in range(5)
    ]
    assert all("1 red" in process.communicate()[0] for process in processes)
    assert len(os.listdir("runs/detect")) == 5 and len(os.listdir("cache/compiled")) == 1


def test_run_succeeds_with_unwritable_cache(run_detect_cli):
    Path("cache").write_text("a file blocks mkdir, even for root")
    process = run_detect_cli("--source", "a.png")
    assert "1 red" in process.stdout and not process.stderr


def test_old_entries_and_stale_partial_files_are_evicted(monkeypatch):
    monkeypatch.setattr(cache, "MAX_CACHE_BYTES", 250)
    for mtime in range(3):
        cache.CacheFile(mtime).write(bytes(100))
        os.utime(cache.CacheFile(mtime).path, (mtime, mtime))
    Path("cache/compiled/.killed.part").touch()
    os.utime("cache/compiled/.killed.part", (5, 5))
    cache.CacheFile("new").write(bytes(100))
    assert set(Path("cache/compiled").resolve().iterdir()) == {cache.CacheFile(2).path, cache.CacheFile("new").path}


def test_official_weights_are_downloaded_once(square_weights, start_http_server, monkeypatch):
    shutil.copy(square_weights, Path(os.mkdir("mirror") or "mirror", "yolov5s.pt"))
    monkeypatch.setenv("LOOKONCE_WEIGHTS_URL", f"{start_http_server()}/mirror/")
    for _ in range(2):
        assert "1 red" in run_cli("--source", "a.png", "--imgsz", 128).stdout
        shutil.rmtree("mirror", ignore_errors=True)
    assert os.listdir("cache/weights") == ["yolov5s.pt"]


def test_weights_directory_is_searched(square_weights):
    os.mkdir("weights")
    shutil.copy(square_weights, "weights/yolov5m6.pt")
    assert "1 red" in run_cli("--weights", "yolov5m6.pt", "--source", "a.png", "--imgsz", 128).stdout


@pytest.mark.parametrize(
    ("failure_mode", "cause"), [("missing", "Not Found"), ("short", "expected 9999999"), ("page", "HTML page")]
)
def test_failed_download_leaves_no_file_and_suggests_alternatives(
    square_weights, start_http_server, monkeypatch, failure_mode, cause
):
    class Mirror(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(404 if failure_mode == "missing" else 200)
            if failure_mode == "short":
                self.send_header("Content-Length", "9999999")
            self.end_headers()
            self.wfile.write(square_weights.read_bytes() if failure_mode == "short" else b"<html>Sign in")

    monkeypatch.setenv("LOOKONCE_WEIGHTS_URL", url := start_http_server(Mirror))
    message = assert_usage_error("--weights", "yolov5x6.pt")
    assert all(part in message for part in (cause, f"{url}/yolov5x6.pt", "weights/", "facebook/detr-resnet-50"))
    assert not os.listdir("cache/weights")


def test_unresponsive_server_times_out(start_http_server, monkeypatch):
    class UnresponsiveHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(1)

    monkeypatch.setenv("LOOKONCE_WEIGHTS_URL", start_http_server(UnresponsiveHandler))
    monkeypatch.setattr(http_download, "READ_TIMEOUT_SECONDS", 0.2)
    monkeypatch.setattr(http_download, "RETRY_DELAYS_SECONDS", ())
    with pytest.raises(ModelError, match="timed out"):
        download.resolve_weights_path("yolov5x6.pt")


def test_hub_file_is_downloaded_once(run_detect_cli, square_weights, start_http_server, monkeypatch):
    requests = []

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            requests.append(self.path)
            self.send_response(200 if self.path.endswith("/models/best.pt") else 404)
            for header in (
                ("X-Repo-Commit", "a" * 40),
                ("ETag", '"b0b"'),
                ("Content-Length", square_weights.stat().st_size),
            ):
                self.send_header(*header)
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(square_weights.read_bytes())

    monkeypatch.setenv("HF_ENDPOINT", start_http_server(Hub))
    monkeypatch.setenv("HF_HOME", "hub")
    monkeypatch.setenv("HF_HUB_ETAG_TIMEOUT", "1500000000")
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    assert "hf://owner/repo/other.pt" in assert_usage_error("--weights", "hf://owner/repo/other.pt")
    for _ in range(2):
        requests.clear()
        assert "1 red" in run_detect_cli("--weights", "hf://owner/repo/models/best.pt", "--source", "a.png").stdout
    assert not requests
