"""The dashboard's listening socket and access control."""

import os
import secrets
import socket
from urllib.parse import quote, urlsplit

from ..config.converters import HostPort
from ..core.errors import UsageError, describe_error

LOOPBACK_HOSTS = ("127.0.0.1", "::1", "localhost")
WILDCARD_HOSTS = ("0.0.0.0", "::")
TOKEN_ENV_VAR, MIN_TOKEN_LENGTH = "LOOKONCE_WEB_TOKEN", 16


def create_listener(address: HostPort, flag: str = "--web") -> socket.socket:
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    try:
        return socket.create_server(address, family=family)
    except (OSError, TypeError) as error:  # TypeError: the host name cannot be encoded
        reason = describe_error(error).partition(" (while")[0]
        raise UsageError(f"{flag} {_format_host_port(*address)}: cannot listen on this address ({reason})") from None


class AccessControl:
    def __init__(self, address: HostPort, token_env_var: str = TOKEN_ENV_VAR) -> None:
        """Another program's `token_env_var` may hold any token, provided that `address` is loopback."""
        self._host, self.token_env_var, is_loopback = address.host, token_env_var, address.host in LOOPBACK_HOSTS
        self.token = explicit_token = os.environ.get(token_env_var) or None
        if self.token and (token_env_var == TOKEN_ENV_VAR or not is_loopback):
            _validate_token(self.token, token_env_var)
        if not is_loopback:
            self.token = explicit_token or secrets.token_urlsafe(24)
        self.is_token_generated = self.token != explicit_token

    def format_url(self, port: int) -> str:
        """Format the URL for the log. A token from the environment outlives the run, so only its variable is named."""
        host = socket.gethostname() if self._host in WILDCARD_HOSTS else self._host
        token = self.token if self.is_token_generated else f"${self.token_env_var}"
        return f"http://{_format_host_port(host, port)}/" + (f"?token={token}" if self.token else "")

    def is_host_allowed(self, host_header: str) -> bool:
        """With a token, any name is allowed: a site that rebinds its own name to this machine has no token or cookie.

        The port is ignored, since tunnels change it.
        """
        try:
            return self.token is not None or urlsplit("//" + host_header).hostname in LOOPBACK_HOSTS
        except ValueError:
            return False

    def is_valid_token(self, token: str) -> bool:
        return self.token is None or secrets.compare_digest(ascii(token), ascii(self.token))


def _validate_token(token: str, env_var: str) -> None:
    if len(token) < MIN_TOKEN_LENGTH or quote(token, "", errors="replace") != token:
        raise UsageError(f"{env_var} needs at least {MIN_TOKEN_LENGTH} letters, digits, - or _, and no others")


def _format_host_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
