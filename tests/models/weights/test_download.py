"""Weights by official name and by URL, from loopback servers."""

import base64
import logging
import shutil
import sys
from http.server import SimpleHTTPRequestHandler
from pathlib import Path

import pytest

from models.errors import ModelError
from models.weights import http_download
from models.weights.download import resolve_weights_path
from models.weights.releases import find_release_url
from tests.helpers import read_output_files, run_cli, write_image
from tests.models.families.test_darknet import write_darknet_files
from tests.servers import make_file_handler


@pytest.fixture(autouse=True)
def mirror_directory(square_weights, monkeypatch, tmp_path):
    monkeypatch.setenv("LOOKONCE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(http_download, "RETRY_DELAYS_SECONDS", (0, 0, 0))
    Path("mirror").mkdir()
    shutil.copy(square_weights, "mirror/best.pt")


def list_cached_weights():
    return [path.name for path in Path("cache/weights").rglob("*")]


@pytest.mark.parametrize(
    ("names", "release"),
    [
        ("yolov5n.pt yolov5x6.pt yolov5s-seg.pt yolov5n-cls.pt", "ultralytics/yolov5/releases/download/v7.0"),
        ("yolov8n-seg.pt yolo11n.pt yolo12x.pt yolo26n.pt yolov10b.pt", "ultralytics/assets/releases/download/v8.4.0"),
        ("yolov5n6u.pt yolov3-tinyu.pt yolov9t.pt rtdetr-l.pt", "ultralytics/assets/releases/download/v8.4.0"),
        ("yolov7.pt yolov7-tiny.pt yolov7-e6e.pt", "WongKinYiu/yolov7/releases/download/v0.1"),
        ("yolov9-c.pt yolov9-t-converted.pt gelan-e.pt", "WongKinYiu/yolov9/releases/download/v0.1"),
        ("yolox_nano.onnx yolox_s.onnx", "Megvii-BaseDetection/YOLOX/releases/download/0.1.1rc0"),
    ],
)
def test_release_urls(names, release):
    assert set(map(find_release_url, names.split())) == {f"https://github.com/{release}"}


@pytest.mark.parametrize("name", ["best.pt", "yolov8n.onnx", "yolov8s-world.pt", "yolo11n.pt.bak", "data/yolo11n.pt"])
def test_other_names_are_not_downloaded(name):
    with pytest.raises(ModelError, match="no such weights file"):
        resolve_weights_path(name)


@pytest.mark.parametrize("name", ["yolov8n-seg.pt", "yolo11n.pt", "yolo26n.pt", "yolov5n-cls.pt"])
def test_official_name_is_downloaded_from_the_mirror(start_http_server, square_weights, monkeypatch, name):
    Path("mirror/best.pt").rename(f"mirror/{name}")
    monkeypatch.setenv("LOOKONCE_WEIGHTS_URL", f"{start_http_server()}/mirror")
    assert resolve_weights_path(name).read_bytes() == square_weights.read_bytes()
    assert list_cached_weights() == [name]


@pytest.mark.parametrize("is_url", [False, True])
def test_darknet_weights_are_downloaded_with_their_cfg(start_http_server, monkeypatch, is_url):
    write_darknet_files(stem="mirror/yolov4-tiny")
    monkeypatch.setenv("LOOKONCE_WEIGHTS_URL", url := f"{start_http_server()}/mirror")
    path = resolve_weights_path(f"{url}/yolov4-tiny.weights?v=1" if is_url else "yolov4-tiny.weights")
    for suffix in (".weights", ".cfg"):
        assert path.with_suffix(suffix).read_bytes() == Path("mirror/yolov4-tiny").with_suffix(suffix).read_bytes()


def test_url_is_downloaded_once_and_its_secrets_are_not_stored(start_http_server):
    expected_header = f"Basic {base64.b64encode(b'user:hunter2').decode()}"
    handler = make_file_handler(
        redirects={"/latest.pt": "/mirror/best.pt"},
        is_allowed=lambda request: request.headers["Authorization"] == expected_header,
    )
    url = start_http_server(handler).replace("//", "//user:hunter2@") + "/latest.pt?token=hunter2"
    arguments = ["--weights", url, "--source", write_image("images/a.png"), "--imgsz", 128, "--device", "cpu"]
    outputs = run_cli(*arguments, "--save-candidates", "--save-report")
    assert "1 red" in outputs.stdout
    replay_outputs = run_cli("--replay", "runs/detect/exp", "--weights", url)
    Path("labels").mkdir()
    Path("labels/a.txt").write_text("0 0.28 0.41 0.25 0.25\n")
    val_outputs = run_cli(*arguments[:3], "images", *arguments[4:], script="val.py")
    assert handler.requests == ["/latest.pt", "/mirror/best.pt"]
    assert not any("hunter2" in process.stdout + process.stderr for process in (outputs, replay_outputs, val_outputs))
    assert [name for name, content in read_output_files("runs").items() if b"hunter2" in content] == []


def test_urls_with_one_file_name_have_separate_cache_entries(start_http_server):
    url = start_http_server()
    Path("best.pt").write_bytes(b"other weights")
    assert resolve_weights_path(str(Path(f"{url}/best.pt"))).read_bytes() == b"other weights"
    assert resolve_weights_path(f"{url}/mirror/best.pt").read_bytes() == Path("mirror/best.pt").read_bytes()


@pytest.mark.parametrize("url_path", ["", "/", "/..", "/%2e%2e%2f%2e%2e%2fa.pt", "/a%00.pt", "/" + "猫" * 300 + ".pt"])
def test_file_name_stays_inside_the_cache_entry(start_http_server, url_path):
    class ConstantHandler(SimpleHTTPRequestHandler):
        def translate_path(self, path):
            return "mirror/best.pt"

    path = resolve_weights_path(start_http_server(ConstantHandler) + url_path)
    assert path.is_file() and path.resolve().parents[1] == Path("cache/weights").resolve()


@pytest.mark.parametrize("framing", ["length", "chunks", "closing"])
def test_interrupted_download_is_retried(start_http_server, square_weights, framing):
    handler = make_file_handler(framing, truncations={"/mirror/best.pt": [0.2, 0.9]})
    path = resolve_weights_path(f"{start_http_server(handler)}/mirror/best.pt")
    assert path.read_bytes() == square_weights.read_bytes() and len(handler.requests) == 3


@pytest.mark.parametrize(("status", "expected_request_count"), [(503, 4), (429, 4), (404, 1), (401, 1)])
def test_only_transient_statuses_are_retried(start_http_server, caplog, status, expected_request_count):
    requests = []

    class FailingHandler(SimpleHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_error(status)

    caplog.set_level(logging.INFO)
    url = start_http_server(FailingHandler).replace("//", "//user:hunter2@")
    with pytest.raises(ModelError, match=rf"//\*\*\*@127.0.0.1:\d+/best.pt \(the server answered {status}") as raised:
        resolve_weights_path(f"{url}/best.pt?token=hunter2")
    assert "hunter2" not in str(raised.value) + caplog.text
    assert len(requests) == expected_request_count and list_cached_weights() == []


def test_oversized_download_is_rejected(start_http_server, monkeypatch):
    monkeypatch.setattr(http_download, "MAX_DOWNLOAD_BYTES", 100)
    with pytest.raises(ModelError, match="larger than the limit"):
        resolve_weights_path(f"{start_http_server()}/mirror/best.pt")
    assert list_cached_weights() == []


def test_progress_bar_is_shown_on_a_terminal(start_http_server, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    resolve_weights_path(f"{start_http_server()}/mirror/best.pt")
    assert "Downloading best.pt: 100%" in capsys.readouterr().err


def test_hub_model_log_omits_the_url_token(start_http_server, caplog, capfd):
    import hubconf

    caplog.set_level(logging.INFO)
    hubconf.custom(f"{start_http_server()}/mirror/best.pt?token=hunter2", device="cpu")
    output = caplog.text + "".join(capfd.readouterr())
    assert "/mirror/best.pt" in output and "hunter2" not in output
