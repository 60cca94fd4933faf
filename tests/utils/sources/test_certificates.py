"""TLS verification of servers, and certificate pinning with `--trust-cert`."""

import os
import shutil
from pathlib import Path
from socketserver import BaseRequestHandler

import pytest

from detect import Detector
from tests.cameras import make_mjpeg_handler
from tests.helpers import assert_usage_error, write_image
from tests.servers import make_file_handler, wrap_with_tls, write_certificate, write_playlist
from tests.utils.sources.test_urls import read_frame_summaries
from utils.core.errors import UsageError


@pytest.fixture
def start_https_server(start_http_server, require_dependency, monkeypatch):
    """Start a server with a certificate: `signed` by a trusted root, `misnamed` but signed, or `self_signed`."""
    require_dependency(shutil.which("openssl"), "openssl")
    write_certificate("root", "root"), write_certificate("self_signed"), write_certificate("unrelated")
    write_certificate("signed", address="127.0.0.1", signer="root"), write_certificate("misnamed", signer="root")
    monkeypatch.setenv("SSL_CERT_FILE", os.path.abspath("root.pem"))

    return lambda handler, certificate_name: start_http_server(wrap_with_tls(handler, certificate_name)).replace(
        "http", "https"
    )


TRUST_CASES = [
    ("signed", None, True),
    ("signed", "self_signed.pem", True),
    ("self_signed", None, False),
    ("self_signed", "self_signed.pem", True),
    ("self_signed", "unrelated.pem", False),
    ("misnamed", None, False),
    ("misnamed", "root.pem", False),
    ("misnamed", "misnamed.pem", True),
]


@pytest.mark.parametrize(("certificate_name", "trust_cert", "is_trusted"), TRUST_CASES)
def test_https_verification_covers_redirects_and_segments(start_https_server, certificate_name, trust_cert, is_trusted):
    write_playlist("v.m3u8")
    camera_url, files_url = (
        start_https_server(make_mjpeg_handler(), certificate_name),
        start_https_server(make_file_handler(), certificate_name),
    )
    Path("v.m3u8").write_text(Path("v.m3u8").read_text().replace("\nv", f"\n{files_url}/v"))
    proxy_url = start_https_server(make_file_handler(redirects={"/go": camera_url}), "signed")
    for url in (camera_url, f"{proxy_url}/go", f"{proxy_url}/v.m3u8", f"{files_url}/v0.ts"):
        try:
            errors = [frame[3] for frame in read_frame_summaries(url, max_frames=2, trust_cert=trust_cert)]
        except UsageError as error:
            errors = [str(error)]
        assert errors == [None] * 2 if is_trusted else "certificate is not trusted" in errors[0]


@pytest.mark.parametrize("scheme", ["rtsps", "rtmps"])
@pytest.mark.parametrize(("certificate_name", "trust_cert", "is_trusted"), TRUST_CASES)
def test_ffmpeg_sends_data_only_to_trusted_server(start_https_server, scheme, certificate_name, trust_cert, is_trusted):
    received = []

    class Listener(BaseRequestHandler):
        def handle(self):
            received.append(self.request.recv(100))

    with pytest.raises(UsageError) as error:
        read_frame_summaries(
            start_https_server(Listener, certificate_name).replace("https", scheme) + "/live/gate",
            trust_cert=trust_cert,
        )
    assert any(received) == is_trusted == ("certificate" not in str(error.value))


def test_detector_accepts_trust_cert(start_https_server, square_weights):
    url = f"{start_https_server(make_file_handler(), 'self_signed')}/{write_image('a.png')}"
    assert len(Detector(square_weights, imgsz=128, device="cpu", trust_cert="self_signed.pem")(url)) == 1


@pytest.mark.parametrize("text", [None, "", "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n"])
def test_invalid_certificate_file_is_usage_error(model_arguments, text):
    if text is not None:
        Path("bad.pem").write_text(text)
    cause = "No such file" if text is None else "not a certificate"
    assert f"--trust-cert bad.pem: {cause}" in assert_usage_error(
        *model_arguments, "--source", write_image("a.png"), "--trust-cert", "bad.pem"
    )
