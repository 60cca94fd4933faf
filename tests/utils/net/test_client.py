"""Authentication, redirects, proxies and content encodings, against loopback servers."""

import base64
import gzip
import hashlib
import logging
import re
from http.server import BaseHTTPRequestHandler

import pytest

from utils.core.errors import InputError
from utils.net import download
from utils.net.client import HttpClient, HttpError
from utils.net.tls import TlsConfig
from utils.sources.live.feeds import read_full_body


def create_handler(respond):
    """`respond` maps a request to its status, header pairs and body. The handler's `requests` records each one."""

    class Handler(BaseHTTPRequestHandler):
        requests = []

        def do_GET(self):
            self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            Handler.requests.append(self)
            status, headers, body = respond(self)
            self.send_response(status)
            for header in headers:
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body)

        do_POST = do_GET

    return Handler


def create_digest_handler(challenges, hash_name):
    def compute_hash(*parts):
        return hashlib.new(hash_name, ":".join(parts).encode()).hexdigest()

    def respond(request):
        if request.path == "/missing":
            return 404, [], b""
        fields = dict(re.findall(r'(\w+)="?([^",]+)', request.headers.get("Authorization", "")))
        counters = fields.get("nc", ""), fields.get("cnonce", "")
        expected = compute_hash(
            compute_hash("me", "a, b", "p@ss"), "n", *counters, "auth", compute_hash("GET", request.path)
        )
        status = 200 if fields.get("response") == expected else 401
        return status, [("WWW-Authenticate", challenge) for challenge in challenges], b"image"

    return create_handler(respond)


def format_challenge(algorithm):
    return f'Digest realm="a, b", nonce="n", qop="auth, auth-int", algorithm={algorithm}'


def get_auth_schemes(handler):
    return [request.headers.get("Authorization", "").partition(" ")[0] for request in handler.requests]


@pytest.fixture
def client():
    return HttpClient(TlsConfig.from_file(None))


@pytest.mark.parametrize(
    ("challenges", "hash_name"),
    [
        ([format_challenge("SHA-256")], "sha256"),
        ([format_challenge('"sha-256"'), format_challenge("MD5")], "sha256"),
        ([f'Basic realm="x", {format_challenge("SHA-256")}, Bearer realm="y"'], "sha256"),
        (['Basic realm="x"', format_challenge("UNKNOWN"), format_challenge("MD5")], "md5"),
    ],
)
def test_digest_authentication(start_http_server, client, caplog, challenges, hash_name):
    caplog.set_level(logging.INFO)
    handler = create_digest_handler(challenges, hash_name)
    url = start_http_server(handler)
    assert client.send_request(url.replace("//", "//me:p@ss@") + "/a?token=hunter2").read() == b"image"
    with pytest.raises(HttpError, match="404"):
        client.send_request(f"{url}/missing")
    assert get_auth_schemes(handler) == ["", "Digest", ""] and "hunter2" not in caplog.text


@pytest.mark.parametrize("challenge", [format_challenge("UNKNOWN"), "Digest", 'Digest realm="x"'])
def test_unsupported_digest_challenge_is_never_answered_with_basic(start_http_server, client, challenge):
    handler = create_digest_handler([challenge, 'Basic realm="x"'], "md5")
    with pytest.raises(InputError, match="unsupported Digest challenge"):
        client.send_request(start_http_server(handler).replace("//", "//me:p@ss@"))
    assert get_auth_schemes(handler) == [""]


def test_basic_authentication_is_remembered(start_http_server, client):
    expected = "Basic " + base64.b64encode(b"me:p:w").decode()
    handler = create_handler(lambda request: (200 if request.headers["Authorization"] == expected else 401, [], b""))
    url = start_http_server(handler)
    client.send_request(url.replace("//", "//me:p:w@")).close()
    client.send_request(url).close()
    assert get_auth_schemes(handler) == ["", "Basic", "Basic"]


@pytest.mark.parametrize(
    ("status", "location", "expected"),
    [
        (301, "/new", [("POST", b"{}")]),
        (302, "/result", [("GET", b"")]),
        (302, "/hook/", [("POST", b"{}")]),
        (303, "/result", []),
        (307, "/new", [("POST", b"{}")]),
        (308, "/new", [("POST", b"{}")]),
    ],
)
def test_redirect_of_a_post(start_http_server, client, status, location, expected):
    handler = create_handler(
        lambda request: (status if request.path == "/hook" else 200, [("Location", location)], b"")
    )
    client.send_request(f"{start_http_server(handler)}/hook", json_body=b"{}").close()
    assert [(request.command, request.body) for request in handler.requests[1:]] == expected


def test_redirect_keeps_cookies_and_is_bounded(start_http_server, client):
    handler = create_handler(lambda request: (302, [("Location", "/é x"), ("Set-Cookie", "id=1")], b""))
    with pytest.raises(InputError, match="too many redirects"):
        client.send_request(start_http_server(handler))
    assert handler.requests[-1].headers["Cookie"] == "id=1"


def test_proxy_variables(start_http_server, client, monkeypatch):
    proxy, url = (
        create_handler(lambda request: (200, [], b"proxy")),
        start_http_server(create_handler(lambda _: (200, [], b"direct"))),
    )
    monkeypatch.setenv("http_proxy", start_http_server(proxy).removeprefix("http://"))
    monkeypatch.setenv("no_proxy", "")
    assert client.send_request(url).read() == b"proxy"
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    assert client.send_request(url).read() == b"direct"


def test_gzip_body_is_decoded_and_its_truncation_is_reported(start_http_server, client, monkeypatch):
    monkeypatch.setattr(download, "RETRY_DELAYS_SECONDS", ())
    encoded = gzip.compress(expected := bytes(range(256)) * 999)
    url = start_http_server(
        create_handler(lambda request: (200, [("Content-Encoding", "gzip")], encoded[: int(request.path[1:])]))
    )
    assert read_full_body(download.HttpDownload(client, f"{url}/{len(encoded)}")) == expected
    with pytest.raises(InputError, match="truncated"):
        read_full_body(download.HttpDownload(client, f"{url}/{len(encoded) // 2}"))
