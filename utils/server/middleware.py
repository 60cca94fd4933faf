"""The access rules and security headers, for any aiohttp application."""

import base64
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from .access import TOKEN_ENV_VAR, AccessControl

NULL_LOGGER = logging.Logger("silent", logging.CRITICAL + 1)  # aiohttp would log a traceback for a malformed request
SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'; base-uri 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}


def create_access_middleware(
    access: AccessControl, port: int, read_body_token: Callable[[web.Request], Awaitable[str]] | None = None
) -> Middleware:
    """Responds with 403 to a disallowed Host or Origin, and with 401 to a request without a valid token.

    The token is read from the `token` query parameter, the cookie that it sets, an Authorization or X-API-Key header,
    or, if none of them is valid, by `read_body_token`.
    """
    cookie_name = f"lookonce-{port}"  # all ports of a host share their cookies

    @web.middleware
    async def check_access(request: web.Request, handler: Handler) -> web.StreamResponse:
        host, origin = request.headers.get("Host", ""), request.headers.get("Origin")
        if not access.is_host_allowed(host):
            raise web.HTTPForbidden(text=f"Host must be localhost unless {TOKEN_ENV_VAR} is set, got {host!a}.")
        if origin is not None and origin.partition("://")[2].lower() != host.lower():
            raise web.HTTPForbidden(text="Other sites may not use this page.")
        query_token = request.query.get("token", "")
        header_tokens = (
            _parse_authorization(request.headers.get("Authorization", "")),
            request.headers.get("X-API-Key", ""),
        )
        is_authorized = any(
            map(access.is_valid_token, (query_token, *header_tokens, request.cookies.get(cookie_name, "")))
        )
        if not (is_authorized or (read_body_token and access.is_valid_token(await read_body_token(request)))):
            text = "The token is missing or wrong. Open the full URL that lookonce printed, or send a Bearer token."
            raise web.HTTPUnauthorized(text=text, headers={"WWW-Authenticate": "Bearer"})
        response = await handler(request)
        if not response.prepared:
            response.headers.update(SECURITY_HEADERS)
            if query_token and access.token:
                response.set_cookie(cookie_name, access.token, httponly=True, samesite="Lax")
        return response

    return check_access


def _parse_authorization(header: str) -> str:
    """Return the password of Basic credentials, or else the token that follows the scheme."""
    scheme, _, credentials = header.partition(" ")
    if scheme.lower() == "basic":
        with suppress(ValueError):
            return base64.b64decode(credentials).decode().partition(":")[2]
    return credentials
