"""Every https request trusts both the system's roots and certifi's, on every Python."""

import os
import shutil
import ssl
import subprocess
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import certifi
import pytest

from models.errors import ModelError
from models.weights.download import resolve_weights_path
from tests.servers import make_file_handler, wrap_with_tls, write_certificate
from utils.core.errors import InputError
from utils.net.client import HttpClient
from utils.net.tls import TlsConfig
from utils.sources.live.feeds import find_embedded_video


@pytest.fixture
def start_https_server(start_http_server, require_dependency, monkeypatch, tmp_path):
    """Serves with a certificate whose root is known only to `trust_store`: "system", "certifi" or "nobody"."""
    require_dependency(shutil.which("openssl"), "openssl")

    def start(handler, trust_store, omits_key_usage=False):
        write_certificate("root", "root"), write_certificate("stranger")
        if omits_key_usage:  # with no key usage, as companies' roots often are
            arguments = ["-key", "root.key", "-out", "root.pem", "-subj", "/CN=root"]
            subprocess.run(["openssl", "req", "-x509", *arguments], check=True)
        write_certificate("server", address="127.0.0.1", signer="root")
        Path("none").mkdir()
        monkeypatch.setenv("SSL_CERT_DIR", str(tmp_path / "none"))
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "root.pem"))
        if trust_store != "system":
            monkeypatch.delenv("SSL_CERT_FILE")
            paths = ssl.get_default_verify_paths()._replace(capath=str(tmp_path / "none"))
            monkeypatch.setattr(ssl, "get_default_verify_paths", lambda: paths)
        bundle = tmp_path / ("root.pem" if trust_store == "certifi" else "stranger.pem")
        monkeypatch.setattr(certifi, "where", lambda: str(bundle))
        return start_http_server(wrap_with_tls(handler, "server")).replace("http", "https")

    return start


TRUSTED = [("certifi", False), ("system", False), ("system", True)]


@pytest.fixture
def serve_release(start_https_server, square_weights, monkeypatch, tmp_path):
    def start(*trust_arguments):
        Path("release").mkdir()
        shutil.copy(square_weights, "release/yolov5l6.pt")
        monkeypatch.setenv("LOOKONCE_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv(
            "LOOKONCE_WEIGHTS_URL", start_https_server(make_file_handler(), *trust_arguments) + "/release"
        )

    return start


@pytest.mark.parametrize(("trust_store", "omits_key_usage"), TRUSTED)
def test_weights_download_uses_trust_store(serve_release, square_weights, trust_store, omits_key_usage):
    serve_release(trust_store, omits_key_usage)
    assert resolve_weights_path("yolov5l6.pt").read_bytes() == square_weights.read_bytes()


def test_weights_download_rejects_untrusted_certificate(serve_release):
    serve_release("nobody")
    with pytest.raises(ModelError, match="certificate verify failed"):
        resolve_weights_path("yolov5l6.pt")


@pytest.mark.parametrize(("trust_store", "omits_key_usage"), TRUSTED)
def test_http_client_and_ffmpeg_use_trust_store(start_https_server, trust_store, omits_key_usage):
    Path("a.txt").write_text("hello")
    url = start_https_server(make_file_handler(), trust_store, omits_key_usage)
    assert HttpClient(TlsConfig.from_file(None)).send_request(f"{url}/a.txt").read() == b"hello"
    with TlsConfig.from_file(None).provide_ffmpeg_options("127.0.0.1", 0, 1) as ffmpeg_options:
        assert Path("root.pem").read_text() in Path(ffmpeg_options["ca_file"]).read_text()


@pytest.mark.parametrize("trust_store", ["certifi", "system", "nobody"])
def test_embedded_video_lookup_uses_trust_store(start_https_server, trust_store):
    Path("page.html").write_text('<html><title>Gate</title><video src="a.mp4"></video></html>')
    url = start_https_server(make_file_handler(), trust_store)
    if trust_store == "nobody":
        with pytest.raises(InputError):
            find_embedded_video(f"{url}/page.html")
    else:
        assert find_embedded_video(f"{url}/page.html").url == f"{url}/a.mp4"


@pytest.mark.parametrize("trust_store", ["certifi", "system", "nobody"])
def test_hub_download_uses_trust_store(start_https_server, trust_store, monkeypatch, tmp_path):
    from huggingface_hub import close_session, constants

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(200)
            for header in (("X-Repo-Commit", "a" * 40), ("ETag", '"b0b"'), ("Content-Length", 7)):
                self.send_header(*header)
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(b"weights")

    url = start_https_server(Hub, trust_store)
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    close_session()
    initial_cert_file, sleep_delays = os.environ.get("SSL_CERT_FILE"), []
    monkeypatch.setattr("time.sleep", sleep_delays.append)
    try:
        if trust_store == "nobody":
            with pytest.raises(ModelError, match="hub download failed"):
                resolve_weights_path("hf://owner/repo/best.pt")
        else:
            assert resolve_weights_path("hf://owner/repo/best.pt").read_bytes() == b"weights" and not sleep_delays
    finally:
        close_session()
    assert os.environ.get("SSL_CERT_FILE") == initial_cert_file
