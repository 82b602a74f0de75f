"""The frontend's socket. It is bound before anything slow starts, so that a busy port fails at once."""

import errno
import ipaddress
import socket
import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from draftlane.errors import DraftlaneError, UsageError
from draftlane.frontend.http.middleware import NO_MIDDLEWARE, Middleware


@dataclass(frozen=True)
class Tls:
    certificate: Path
    key: Path
    client_authorities: Path | None = None
    verify_mode: int = ssl.CERT_NONE
    """Whether a client must show a certificate."""
    ciphers: str | None = None

    def __post_init__(self) -> None:
        self.context()

    @property
    def files(self) -> list[Path]:
        return [file for file in (self.certificate, self.key, self.client_authorities) if file]

    def context(self) -> ssl.SSLContext:
        """From the files as they are now."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.verify_mode = ssl.VerifyMode(self.verify_mode)
        try:
            context.load_cert_chain(self.certificate, self.key, password="")
        except OSError as error:
            raise UsageError(
                f"Cannot use {self.certificate} with {self.key} for TLS ({error.strerror}). "
                "Give a certificate and its unencrypted key, both in PEM."
            ) from None
        try:
            if self.client_authorities:
                context.load_verify_locations(self.client_authorities)
        except OSError as error:
            raise UsageError(
                f"Cannot use {self.client_authorities} ({error.strerror}). Give --ssl-ca-certs a file in PEM."
            ) from None
        try:
            if self.ciphers:
                context.set_ciphers(self.ciphers)
        except ssl.SSLError:
            raise UsageError("--ssl-ciphers selects no cipher. `openssl ciphers` lists them.") from None
        return context


@dataclass(frozen=True)
class Listener:
    socket: socket.socket
    tls: Tls | None = None
    middleware: Middleware = NO_MIDDLEWARE

    @classmethod
    def bind(
        cls, host: str, port: int, tls: Tls | None = None, middleware: Middleware = NO_MIDDLEWARE
    ) -> Self:
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            return cls(socket.create_server((host, port), family=family, backlog=2048), tls, middleware)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                problem = f"Port {port} is in use. Stop what holds it, or choose another with --http-port."
            else:
                problem = (
                    f"Cannot listen on {host}:{port} ({error.strerror}). Check --http-host and --http-port."
                )
            raise DraftlaneError(problem) from None

    @property
    def exposed(self) -> bool:
        return not ipaddress.ip_address(self.socket.getsockname()[0]).is_loopback

    @property
    def url(self) -> str:
        host, port = self.socket.getsockname()[:2]
        if host in ("127.0.0.1", "0.0.0.0"):
            host = "localhost"
        scheme = "https" if self.tls else "http"
        return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
