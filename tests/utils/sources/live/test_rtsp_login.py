"""FFmpeg's response to an RTSP authentication challenge."""

import re
from socketserver import StreamRequestHandler

import pytest

from tests.utils.sources.test_urls import read_frame_summaries
from utils.core.errors import UsageError


@pytest.mark.parametrize("scheme", ["rtsp", "RTSP"])
@pytest.mark.parametrize("algorithm", ["MD5", "SHA-256"])
def test_digest_challenge_is_not_answered_with_basic(start_http_server, scheme, algorithm):
    requests = []

    class Camera(StreamRequestHandler):
        def handle(self):
            while request := b"".join(iter(lambda: self.rfile.readline().rstrip(b"\r\n") + b"\n", b"\n")).decode():
                requests.append(request)
                lines = [
                    "RTSP/1.0 401 Unauthorized",
                    re.search(r"CSeq: \d+", request)[0],
                    f'WWW-Authenticate: Digest realm="cam", nonce="n", algorithm={algorithm}',
                    'WWW-Authenticate: Basic realm="cam"',
                ]
                self.wfile.write("\r\n".join([*lines, "", ""]).encode())

    with pytest.raises(UsageError, match="401"):
        read_frame_summaries(start_http_server(Camera).replace("http://", f"{scheme}://me:hunter2@") + "/gate")
    assert f'algorithm="{algorithm}"' in requests[-1] and not any("Basic" in request for request in requests)
