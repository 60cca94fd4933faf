"""The HTTP client for sources and webhooks. FFmpeg's client would not verify the servers that a playlist names."""

import re
import ssl
from collections.abc import Mapping
from contextlib import suppress
from http.cookiejar import CookieJar
from urllib.parse import unquote
from urllib.request import getproxies, proxy_bypass

import httpx2

from ..core.errors import InputError, describe_error
from ..core.redaction import split_credentials
from .tls import TlsConfig, describe_certificate_error

HTTP_TIMEOUT_SECONDS = 20  # without data; a heuristic that allows for a slow server
MAX_REQUESTS_PER_URL = 12  # including redirects and authentication
DEFAULT_HEADERS = {"User-Agent": "lookonce", "Accept-Encoding": "identity", "Connection": "close"}
EMPTY_TLS_CONTEXT = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # so that plain HTTP does not load the root certificates
# One challenge of a WWW-Authenticate header, which may list several (RFC 9110, section 11.6.1).
DIGEST_CHALLENGE = re.compile(r'(?i)(?:^|,)\s*(digest\b(?:[\s,]*+[\w-]++\s*=\s*(?:"(?:\\.|[^"])*+"|[^\s,]*+))*+)')


class HttpError(InputError):
    """The server returned the error status `status`."""

    def __init__(self, status: int) -> None:
        # The server's own reason phrase may quote the URL.
        super().__init__(f"the server answered {status} {httpx2.codes.get_reason_phrase(status)}".strip())
        self.status = status


class HttpClient:
    """Sends the requests of one source. They share cookies, and credentials are sent only to their own origin.

    It calls httpx's transport directly: `httpx2.Client` logs each URL with its secrets, reads a redirect's body
    without a limit, and sends a URL's password by Basic before the server can ask for Digest.
    """

    def __init__(
        self, tls_config: TlsConfig, headers: Mapping[str, str] = {}, cookies: CookieJar | None = None
    ) -> None:
        self.timeout: float = HTTP_TIMEOUT_SECONDS
        self._tls_config, self._cookies = tls_config, httpx2.Cookies(cookies)
        self._headers = httpx2.Headers(DEFAULT_HEADERS)
        self._headers.update(headers)
        self._credentials: dict[str, tuple[str, str]] = {}  # user and password, by origin
        self._auth_schemes: dict[str, str] = {}  # by origin

    def send_request(
        self, url: str, headers: Mapping[str, str] = {}, json_body: bytes | None = None
    ) -> httpx2.Response:
        """GET `url`, or POST `json_body` to it. The caller closes the returned response, whose body is unread.

        Raises `HttpError` for an error status and `InputError` for any other failure. No message contains the URL.
        """
        try:
            return self._follow_redirects(url, {**self._headers, **headers}, json_body)
        except (httpx2.HTTPError, httpx2.InvalidURL, ValueError) as error:
            raise InputError(describe_http_error(error)) from None

    def _follow_redirects(self, url: str, headers: dict[str, str], body: bytes | None) -> httpx2.Response:
        challenges: list[str] | None = None  # None until this URL returns a client error
        for _ in range(MAX_REQUESTS_PER_URL):
            credentials, url = split_credentials(url)
            request = httpx2.Request("GET" if body is None else "POST", url, headers=headers, content=body)
            if request.url.scheme not in ("http", "https"):
                raise InputError("only http and https URLs can be downloaded")
            if body is not None:
                request.headers["Content-Type"] = "application/json"
            host = request.url.netloc.decode()
            origin = f"{request.url.scheme}://{host}"
            if credentials:
                user, _, password = credentials.partition(":")
                self._credentials[origin] = self._credentials[f"https://{host}"] = unquote(user), unquote(password)
            if challenges:
                _add_digest_authorization(request, challenges, *self._credentials[origin])
            elif self._auth_schemes.get(origin) == "basic":
                next(httpx2.BasicAuth(*self._credentials[origin]).auth_flow(request))

            response = self._send(request)
            status = response.status_code
            if response.is_success or (body is not None and status == 303):  # 303: the POST has been processed
                return response
            response.close()
            if response.has_redirect_location:
                target = request.url.join(response.headers["Location"])
                # RFC 9110 allows either method. A 302 that only adds TLS or a slash has not processed the POST.
                if status == 302 and target.raw_path.replace(b"/", b"") != request.url.raw_path.replace(b"/", b""):
                    body = None
                url, challenges = str(target), None
            elif status < 500 and origin in self._credentials and not challenges:  # not all servers challenge with 401
                challenges = DIGEST_CHALLENGE.findall(response.headers.get("WWW-Authenticate", ""))
                if not challenges and origin in self._auth_schemes:
                    raise HttpError(status)
                self._auth_schemes[origin] = "digest" if challenges else "basic"
            else:
                raise HttpError(status)
        raise InputError(f"too many redirects: the limit is {MAX_REQUESTS_PER_URL} requests")

    def _send(self, request: httpx2.Request) -> httpx2.Response:
        url = request.url
        request.extensions["timeout"] = httpx2.Timeout(self.timeout).as_dict()
        self._cookies.set_cookie_header(request)
        proxy = getproxies().get(url.scheme)
        if proxy:
            proxy = None if proxy_bypass(url.netloc.decode()) else proxy if "://" in proxy else f"http://{proxy}"
        context = self._tls_config.ssl_context if url.scheme == "https" else EMPTY_TLS_CONTEXT
        try:
            response = httpx2.HTTPTransport(context, proxy=proxy).handle_request(request)
        except httpx2.ConnectError as error:
            if not (
                self._tls_config.pinned_certificates and isinstance(_find_os_error(error), ssl.SSLCertVerificationError)
            ):
                raise
            try:
                response = httpx2.HTTPTransport(self._tls_config.create_pinned_context(), proxy=proxy).handle_request(
                    request
                )
            except httpx2.ConnectError:
                raise error from error.__cause__
        response.request = request
        self._cookies.extract_cookies(response)
        return response


def _add_digest_authorization(request: httpx2.Request, challenges: list[str], user: str, password: str) -> None:
    """Answer the first supported challenge: servers list theirs in order of preference (RFC 7616, section 3.7)."""
    for challenge in challenges:
        flow = httpx2.DigestAuth(user, password).auth_flow(request)
        next(flow)
        with suppress(httpx2.ProtocolError, NotImplementedError, StopIteration, ValueError):
            flow.send(httpx2.Response(401, headers={"WWW-Authenticate": challenge}, request=request))
            return
    raise InputError("unsupported Digest challenge: expected algorithm MD5, SHA-256 or SHA-512 and qop auth")


def _find_os_error(error: BaseException | None) -> OSError | None:
    while error is not None and not isinstance(error, OSError):
        error = error.__cause__ or error.__context__
    return error


def describe_http_error(error: BaseException) -> str:
    """Return the cause of a failed request, without the URL or response that httpx's messages may quote."""
    os_error = _find_os_error(error)
    if isinstance(os_error, ssl.SSLCertVerificationError):
        return describe_certificate_error(os_error)
    if isinstance(error, httpx2.TimeoutException):
        return "the request timed out"
    if isinstance(error, httpx2.RemoteProtocolError | httpx2.DecodingError):
        return "the response is truncated or is not valid HTTP"
    if isinstance(error, httpx2.ProxyError):
        return f"the proxy answered {error}"
    return describe_error(os_error) if os_error else "not a valid URL"
