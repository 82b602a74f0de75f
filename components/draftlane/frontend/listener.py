"""The frontend's socket. It is bound before anything slow starts, so that a busy port fails at once."""

import errno
import ipaddress
import socket
from dataclasses import dataclass
from typing import Self

from draftlane.errors import DraftlaneError


@dataclass(frozen=True)
class Listener:
    socket: socket.socket

    @classmethod
    def bind(cls, host: str, port: int) -> Self:
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            return cls(socket.create_server((host, port), family=family, backlog=2048))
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
        return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
