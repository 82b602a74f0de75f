"""NATS and etcd: those that answer already, or the command lines of private ones."""

import os
import shutil
import socket
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from urllib.parse import SplitResult, urlsplit

from draftlane.cluster.settings import LOOPBACK, Login
from draftlane.errors import DraftlaneError, UsageError

NATS_CONFIG = "nats.conf"
"""In a file, the secret stays out of the server's arguments."""
_PLAIN_SCHEMES = ("", "nats", "http")


@dataclass(frozen=True)
class Kind:
    name: str
    variable: str
    scheme: str
    default_port: int
    program: str
    hello: bytes
    signature: bytes
    """What only this kind of server says in answer to `hello`."""

    def url(self, host: str, port: int | None = None) -> str:
        return f"{self.scheme}://{host}:{port or self.default_port}"

    def addresses(self) -> list[SplitResult]:
        """Where the environment says that one is."""
        urls = (url.strip() for url in (os.environ.get(self.variable) or LOOPBACK).split(","))
        try:
            found = [urlsplit(url if "://" in url else f"//{url}") for url in urls]
            is_valid = all(address.hostname and address.port != 0 for address in found)
        except ValueError:
            is_valid = False
        if not is_valid:
            example = f"{LOOPBACK}:{self.default_port}"
            raise UsageError(f"{self.variable} is not a list of addresses such as {example}")
        return found

    def describe_addresses(self) -> str:
        """Without the credentials that they may hold."""
        return ", ".join(address.netloc.rpartition("@")[2] for address in self.addresses())

    def is_running(self) -> bool:
        return any(self.answers_at(address) for address in self.addresses())

    def answers_at(self, address: SplitResult) -> bool:
        try:
            with socket.create_connection((address.hostname, address.port or self.default_port), 2) as peer:
                if address.scheme not in _PLAIN_SCHEMES:
                    return True  # TLS is for the real clients to verify.
                peer.sendall(self.hello)
                return any(self.signature in line for line in islice(peer.makefile("rb"), 20))
        except OSError:
            return False


NATS = Kind("NATS", "NATS_SERVER", "nats", 4222, "nats-server", b"", b"INFO {")
ETCD = Kind("etcd", "ETCD_ENDPOINTS", "http", 2379, "etcd", b"GET /version HTTP/1.0\r\n\r\n", b'"etcdserver"')
KINDS = (NATS, ETCD)


@dataclass(frozen=True)
class PrivateServer:
    kind: Kind
    host: str
    """The only address on which it listens."""
    port: int
    program: str
    """Empty if it is not installed."""

    @property
    def url(self) -> str:
        return self.kind.url(self.host, self.port)

    @property
    def login(self) -> Login:
        return Login.from_environment(f"{self.kind.name.upper()}_AUTH", (self.url,))

    @property
    def is_closed(self) -> bool:
        """Whether it will ask for credentials. Only NATS takes a token."""
        return bool(self.login.username or (self.kind is NATS and self.login.token))

    def command(self, folder: Path) -> list[str]:
        """`folder` is private, and lasts as long as the launch."""
        if self.kind is ETCD:
            return etcd_command(self, self.url)
        command = [self.program, "--addr", self.host, "--port", str(self.port)]
        if self.is_closed:
            command += ["--config", str(folder / NATS_CONFIG)]
        return command


def locate(host: str) -> list[PrivateServer]:
    """A private server for each kind that does not answer."""
    return [_stand_in(kind, host) for kind in KINDS if not kind.is_running()]


def etcd_command(etcd: PrivateServer, client_url: str, data: Path | None = None) -> list[str]:
    return [
        # etcd takes every ETCD_ variable for a flag, and logs those that are not with their values.
        *("env", "-u", "ETCD_AUTH_USERNAME", "-u", "ETCD_AUTH_PASSWORD"),
        *(etcd.program, "--data-dir", str(data or etcd_data(etcd)), "--auto-compaction-retention", "1"),
        *("--listen-peer-urls", f"http://{LOOPBACK}:0"),
        *("--heartbeat-interval", "20", "--election-timeout", "200"),
        *("--listen-client-urls", client_url, "--advertise-client-urls", client_url),
    ]


def etcd_data(etcd: PrivateServer) -> Path:
    """It outlives the launch, because live policy is kept there.

    Each port that was asked for has its own, and so has an etcd with credentials.
    """
    name = "etcd"
    if os.environ.get(ETCD.variable):
        name += f"-{etcd.port}"
    if etcd.is_closed:
        name += "-closed"
    state_home = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
    return Path(os.environ.get("DRAFTLANE_STATE_DIR") or state_home / "draftlane") / name


def try_port(host: str, port: int) -> int:
    """Raises `OSError` unless a server could listen there. For port 0, it returns a free one."""
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
        return int(listener.getsockname()[1])


def _stand_in(kind: Kind, host: str) -> PrivateServer:
    first, *others = kind.addresses()
    is_local = first.hostname in (host, LOOPBACK, "localhost") and first.scheme in _PLAIN_SCHEMES
    if others or not is_local or first.username:
        advice = f"start that server, or unset {kind.variable} to get a private one"
        raise DraftlaneError(f"nothing answers at {kind.describe_addresses()}; {advice}")
    port = first.port or kind.default_port
    try:
        try_port(host, port)
    except OSError as error:
        if os.environ.get(kind.variable):
            problem = f"{kind.variable} names port {port}, which cannot be used: {error.strerror}"
            raise DraftlaneError(f"{problem}; choose another") from None
        port = try_port(host, 0)
    # Debian puts nats-server where only root's PATH looks.
    program = shutil.which(kind.program) or shutil.which(kind.program, path="/usr/sbin")
    return PrivateServer(kind, host, port, program or "")
