"""A web server on loopback that simulates framing, ranges, redirects and truncation, and videos for it."""

import re
import ssl
import subprocess
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import av
import numpy as np

from tests.helpers import ONE_SQUARE, write_video


def write_noisy_video(path, frame_count=60, size=128, seed=0):
    """Every frame takes about as many bytes, so that a fraction of the file holds that fraction of the frames."""
    noise = np.random.default_rng(seed).integers(0, 24, (frame_count, size, size, 1), np.uint8)
    return write_video(
        path, list(np.resize(ONE_SQUARE, (size, size, 3)) // 2 + noise), g="15", preset="veryfast", crf="12"
    )


def write_playlist(path, size=128, **options):
    """HLS of 60 frames in four segments."""
    Path(path).parent.mkdir(exist_ok=True)
    options = {"hls_time": "0.5", "hls_list_size": "0", **options}
    with (
        av.open(str(write_noisy_video("source.mp4", size=size))) as source,
        av.open(path, "w", options=options) as playlist,
    ):
        stream = playlist.add_stream_from_template(source.streams[0])
        for packet in filter(lambda packet: packet.size, source.demux()):
            packet.stream = stream
            playlist.mux(packet)


def make_file_handler(
    framing="length",
    duration_seconds=0.0,
    truncations=(),
    supports_ranges=False,
    is_allowed=lambda request: True,
    redirects=(),
):
    """A handler class for the working directory's files, which records each path in its `requests`.

    A body's end is shown by its "length", by "chunks", or only by "closing"; "endless" holds the connection open.
    It takes `duration_seconds` to send. `truncations` gives, by path, the fraction of the file at which each response
    in turn is truncated.
    """
    truncations, redirects = {path: list(fractions) for path, fractions in dict(truncations).items()}, dict(redirects)

    class FileHandler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        requests = []

        def do_GET(self):
            path, self.close_connection = self.path.partition("?")[0], True
            FileHandler.requests.append(path)
            if path in redirects:
                return self.send_headers(302, {"Location": redirects[path], "Content-Length": 0})
            if not is_allowed(self):
                return self.send_error(403)
            if not Path(path[1:]).is_file():
                return self.send_error(404)
            data = Path(path[1:]).read_bytes()
            range_match = supports_ranges and re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
            start, stop = (
                (int(range_match[1]), min(int(range_match[2] or len(data)) + 1, len(data)))
                if range_match
                else (0, len(data))
            )
            headers = {"length": {"Content-Length": stop - start}, "chunks": {"Transfer-Encoding": "chunked"}}
            range_headers = {"Content-Range": f"bytes {start}-{stop - 1}/{len(data)}"} if range_match else {}
            self.send_headers(206 if range_match else 200, headers.get(framing, {}) | range_headers)
            truncation_offset = int(truncations[path].pop(0) * len(data)) if truncations.get(path) else None
            with suppress(OSError):
                self.send_body(data[start : stop if truncation_offset is None else truncation_offset])
                if framing == "chunks" and truncation_offset is None:
                    self.wfile.write(b"0\r\n\r\n")
                if framing == "endless":
                    self.rfile.read(1)

        def send_headers(self, status, headers):
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()

        def send_body(self, data):
            start_time = time.monotonic()
            for offset in range(0, len(data), 4000):
                chunk = data[offset : offset + 4000]
                time.sleep(max(start_time + duration_seconds * offset / len(data) - time.monotonic(), 0))
                self.wfile.write(b"%x\r\n%b\r\n" % (len(chunk), chunk) if framing == "chunks" else chunk)

    return FileHandler


def write_certificate(name, common_name="camera.invalid", address=None, signer=None):
    """Writes NAME.pem and NAME.key. It is self-signed unless `signer` names another."""
    arguments = ["-keyout", f"{name}.key", "-out", f"{name}.pem", "-subj", f"/CN={common_name}"]
    if address:
        arguments += ["-addext", f"subjectAltName=IP:{address}"]
    if signer:
        arguments += ["-CA", f"{signer}.pem", "-CAkey", f"{signer}.key", "-addext", "basicConstraints=CA:FALSE"]
    else:
        arguments += ["-addext", "keyUsage=digitalSignature,keyCertSign"]
    key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
    subprocess.run(["openssl", "req", "-x509", *key, *arguments], check=True, capture_output=True)
    return name


def wrap_with_tls(handler, name):
    """The handler, with the certificate in NAME.pem and NAME.key."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(f"{name}.pem", f"{name}.key")

    class TlsHandler(handler):
        def __init__(self, request, *args):
            try:
                with context.wrap_socket(request, server_side=True) as wrapped:
                    super().__init__(wrapped, *args)
            except OSError:  # the client refused
                pass

    return TlsHandler
