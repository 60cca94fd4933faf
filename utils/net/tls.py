"""TLS trust configuration: the system's roots, certifi's roots, and the certificates in `--trust-cert`."""

import re
import socket
import ssl
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

import certifi

from ..core.errors import InputError, UsageError, describe_error
from ..core.special_files import describe_special_path

MAX_CERTIFICATE_BYTES = 16 << 20  # far more than a bundle of all the public roots
PEM_CERTIFICATE_PATTERN = re.compile(r"-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----")


@dataclass(frozen=True)
class TlsConfig:
    """A server that presents a pinned certificate may have any host name. Certificates that it signed must match."""

    pinned_certificates: tuple[bytes, ...]  # as DER

    @classmethod
    def from_file(cls, path: str | None) -> Self:
        """Pin the certificates in the PEM file `path`, if any. Raises UsageError if the file is invalid."""
        return cls(tuple(_read_certificates(path)) if path else ())

    @property
    def _pinned_pem(self) -> str:
        return "".join(map(ssl.DER_cert_to_PEM_cert, self.pinned_certificates))

    @property
    def ssl_context(self) -> ssl.SSLContext:
        return _create_ssl_context(self._pinned_pem, ssl.get_default_verify_paths())

    def create_pinned_context(self) -> ssl.SSLContext:
        """Create a context that accepts only `pinned_certificates`, regardless of their names and issuers."""
        context = _PinnedContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        context.pinned_certificates = self.pinned_certificates
        return context

    @contextmanager
    def provide_ffmpeg_options(self, host: str, port: int, timeout: float) -> Iterator[dict[str, str]]:
        """Yield FFmpeg options that trust Python's roots, since PyAV's GnuTLS searches only Red Hat's paths."""
        hostname = self._find_pinned_hostname(host, port, timeout) if self.pinned_certificates else None
        with tempfile.TemporaryDirectory(prefix="lookonce-") as directory:
            bundle_path = Path(directory, "trusted.pem")
            bundle_path.write_text(
                self._pinned_pem if hostname else self._pinned_pem + self._export_root_certificates()
            )
            yield {"ca_file": str(bundle_path), "verifyhost": hostname} if hostname else {"ca_file": str(bundle_path)}

    def diagnose_certificate(self, host: str, port: int, timeout: float) -> str | None:
        """Return the server's certificate error, or None. FFmpeg reports only a generic I/O error."""
        try:
            _fetch_peer_certificate(self.ssl_context, host, port, timeout)
        except ssl.SSLCertVerificationError as error:
            if self.pinned_certificates and self._find_pinned_hostname(host, port, timeout):
                return "FFmpeg rejects the server's certificate, which needs a host name or a subjectAltName"
            return describe_certificate_error(error)
        except OSError:
            pass
        return None

    def _export_root_certificates(self) -> str:
        roots = set(self.ssl_context.get_ca_certs(binary_form=True))
        directory = ssl.get_default_verify_paths().capath  # OpenSSL loads these lazily
        for path in Path(directory).glob("*.[0-9]") if directory else ():
            with suppress(UsageError):
                roots.update(_read_certificates(str(path)))
        return "".join(map(ssl.DER_cert_to_PEM_cert, roots))

    def _find_pinned_hostname(self, host: str, port: int, timeout: float) -> str | None:
        """Return a host name from the server's certificate if it is pinned. FFmpeg cannot skip the name check."""
        context = ssl.create_default_context(cadata=self._pinned_pem)
        context.check_hostname = False
        context.verify_flags = ssl.VERIFY_X509_PARTIAL_CHAIN
        try:
            certificate, fields = _fetch_peer_certificate(context, host, port, timeout)
        except OSError:
            return None
        names = [name for name_type, name in fields.get("subjectAltName", ()) if name_type in ("DNS", "IP Address")]
        names += [name for part in fields["subject"] for name_type, name in part if name_type == "commonName"]
        return next(iter(names), host).replace("*", "any") if certificate in self.pinned_certificates else None


class _PinnedContext(ssl.SSLContext):
    """Compares the server's certificate after the handshake, before any request is sent."""

    pinned_certificates: tuple[bytes, ...]

    def wrap_socket(self, *args: Any, **kwargs: Any) -> ssl.SSLSocket:
        connection = super().wrap_socket(*args, **kwargs)
        if connection.getpeercert(binary_form=True) not in self.pinned_certificates:
            connection.close()
            raise ssl.SSLError("the server's certificate is not in --trust-cert")
        return connection

    def wrap_bio(self, *args: Any, **kwargs: Any) -> ssl.SSLObject:
        raise ssl.SSLError("a certificate cannot be pinned through an HTTPS proxy")


def describe_certificate_error(error: ssl.SSLCertVerificationError) -> str:
    reason = error.verify_message.rstrip(".")
    return f"the server's certificate is not trusted ({reason}); pass a self-signed one with --trust-cert"


def _fetch_peer_certificate(context: ssl.SSLContext, host: str, port: int, timeout: float) -> tuple[bytes | None, Any]:
    with (
        socket.create_connection((host, port), timeout) as tcp_socket,
        context.wrap_socket(tcp_socket, server_hostname=host) as tls_socket,
    ):
        return tls_socket.getpeercert(binary_form=True), tls_socket.getpeercert()


@lru_cache(maxsize=4)
def _create_ssl_context(pem: str, roots: ssl.DefaultVerifyPaths) -> ssl.SSLContext:
    """Cached, since loading the roots takes longer than fetching an image. `roots` is only a cache key."""
    context = ssl.create_default_context()
    context.load_verify_locations(certifi.where())  # python.org's macOS build and slim containers have no roots
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # strict mode rejects many corporate roots
    if pem:
        context.load_verify_locations(cadata=pem)
    return context


def _read_certificates(path: str) -> list[bytes]:
    """Return each certificate of a PEM file as DER."""
    try:
        full_path = Path(path).expanduser()
        if error_message := describe_special_path(str(full_path)):
            raise InputError(error_message)
        with full_path.open(encoding="latin-1") as file:
            certificates = [
                ssl.PEM_cert_to_DER_cert(pem)
                for pem in PEM_CERTIFICATE_PATTERN.findall(file.read(MAX_CERTIFICATE_BYTES))
            ]
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=b"".join(certificates))
    except (ssl.SSLError, ValueError):
        raise UsageError(f"--trust-cert {path}: not a certificate in PEM format") from None
    except (OSError, InputError) as error:
        raise UsageError(f"--trust-cert {path}: {describe_error(error)}") from None
    return certificates
