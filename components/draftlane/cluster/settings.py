"""Where a component finds the rest of its cluster."""

import os
import random
import re
import socket
import ssl
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import astuple, dataclass, field
from typing import Self
from urllib.parse import unquote

from draftlane.errors import DraftlaneError, UsageError

LOOPBACK = "127.0.0.1"
DYNAMO_LISTENERS = (
    "DYN_TCP_RPC_HOST",
    "DYN_TCP_RESPONSE_STREAM_HOST",
    "DYN_EVENT_PLANE_HOST",
    "DYN_SYSTEM_HOST",
)
"""The variables that hold the addresses on which Dynamo's runtime listens."""

_BELOW_EPHEMERAL = range(12_000, 32_000)
"""No outgoing connection takes one of these ports while a model loads."""
_MIN_PORTS = 10
"""A session takes three, and the next one starts before it ends."""

_LOGIN_VARIABLES = ("USERNAME", "PASSWORD", "TOKEN")
_NATS_TLS_VARIABLES = ("NATS_TLS_CA_CERT_PATH", "NATS_TLS_CLIENT_CERT_PATH", "NATS_TLS_CLIENT_KEY_PATH")
_ETCD_TLS_VARIABLES = ("ETCD_AUTH_CA", "ETCD_AUTH_CLIENT_CERT", "ETCD_AUTH_CLIENT_KEY")


@dataclass(frozen=True)
class Login:
    username: str | None = None
    password: str | None = field(default=None, repr=False)
    token: str | None = field(default=None, repr=False)

    @classmethod
    def from_environment(cls, prefix: str, urls: tuple[str, ...]) -> Self:
        """From Dynamo's variables, or else from the first address, as in `nats://user:password@host`."""
        username, password, token = (os.environ.get(f"{prefix}_{name}") or None for name in _LOGIN_VARIABLES)
        if bool(username) != bool(password):
            raise UsageError(f"{prefix}_USERNAME and {prefix}_PASSWORD go together. Set both.")
        if username:
            return cls(username, password)
        if token:
            return cls(token=token)
        credentials = urls[0].rpartition("@")[0].rpartition("//")[2]
        if ":" in credentials:
            username, password = credentials.split(":", 1)
            return cls(unquote(username), unquote(password))
        return cls(token=unquote(credentials) or None)

    def variables(self, prefix: str) -> dict[str, str]:
        values = zip(_LOGIN_VARIABLES, astuple(self), strict=True)
        return {f"{prefix}_{name}": value for name, value in values if value}


@dataclass(frozen=True)
class EtcdTls:
    """PEM texts, which is what Dynamo expects in its variables."""

    authority: str
    certificate: str
    key: str = field(repr=False)

    @classmethod
    def from_environment(cls, urls: tuple[str, ...], login: Login) -> Self | None:
        texts = {name: os.environ.get(name, "") for name in _ETCD_TLS_VARIABLES}
        is_https = [url.startswith("https://") for url in urls]
        if not any(is_https) and not any(texts.values()):
            return None
        if not all(is_https):
            raise UsageError("For etcd over TLS, begin every address in ETCD_ENDPOINTS with https://.")
        if login.username:
            raise UsageError(
                "Dynamo cannot send etcd a password over TLS. Unset ETCD_AUTH_USERNAME and "
                "ETCD_AUTH_PASSWORD: etcd takes the user from the client certificate's common name."
            )
        for name, text in texts.items():
            if "-----BEGIN " not in text:
                raise UsageError(f'etcd over TLS needs PEM text in {name}. Set {name}="$(cat FILE.pem)".')
        return cls(*texts.values())


@dataclass(frozen=True)
class NatsTls:
    """Paths of PEM files, from the variables that Dynamo's own client reads."""

    authority: str | None
    """None trusts the system's."""
    certificate: str | None
    key: str | None
    is_insecure: bool

    @classmethod
    def from_environment(cls, urls: tuple[str, ...]) -> Self | None:
        authority, certificate, key = (os.environ.get(name) or None for name in _NATS_TLS_VARIABLES)
        is_insecure = os.environ.get("NATS_TLS_INSECURE", "").strip().lower() in ("1", "true", "on", "yes")
        is_tls = [url.startswith("tls://") for url in urls]
        if not any([*is_tls, authority, certificate, key, is_insecure]):
            return None
        if not all(is_tls):
            raise UsageError("For NATS over TLS, begin every address in NATS_SERVER with tls://.")
        if bool(certificate) != bool(key):
            raise UsageError("NATS_TLS_CLIENT_CERT_PATH and NATS_TLS_CLIENT_KEY_PATH go together. Set both.")
        return cls(authority, certificate, key, is_insecure)

    def context(self) -> ssl.SSLContext:
        variables = "NATS_TLS_CA_CERT_PATH"
        try:
            context = ssl.create_default_context(cafile=self.authority)
            variables = "NATS_TLS_CLIENT_CERT_PATH and NATS_TLS_CLIENT_KEY_PATH"
            if self.certificate:
                context.load_cert_chain(self.certificate, self.key, password="")  # Never a prompt.
        except OSError as error:
            raise UsageError(f"Cannot load {variables} ({error.strerror}). Name PEM files.") from None
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # Python 3.13 would refuse what Dynamo takes.
        if self.is_insecure:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        return context


@dataclass(frozen=True)
class Servers:
    """The NATS and etcd that join separate processes. The addresses hold no credentials."""

    nats: tuple[str, ...]
    etcd: tuple[str, ...]
    nats_login: Login = Login()
    etcd_login: Login = Login()
    etcd_tls: EtcdTls | None = None
    nats_tls: NatsTls | None = None

    @classmethod
    def from_environment(cls) -> Self:
        nats = _urls("NATS_SERVER", f"nats://{LOOPBACK}:4222")
        etcd = _urls("ETCD_ENDPOINTS", f"http://{LOOPBACK}:2379")
        etcd_login = Login.from_environment("ETCD_AUTH", etcd)
        return cls(
            _without_credentials(nats),
            _without_credentials(etcd),
            Login.from_environment("NATS_AUTH", nats),
            etcd_login,
            EtcdTls.from_environment(etcd, etcd_login),
            NatsTls.from_environment(nats),
        )

    def variables(self) -> dict[str, str]:
        """As Dynamo reads them."""
        addresses = {"NATS_SERVER": ",".join(self.nats), "ETCD_ENDPOINTS": ",".join(self.etcd)}
        return addresses | self.nats_login.variables("NATS_AUTH") | self.etcd_login.variables("ETCD_AUTH")


def stall_seconds() -> int:
    """How long a worker may give no sign of life before its streams move."""
    text = os.environ.get("DRAFTLANE_STALL_SECONDS") or "10"
    if not text.isdecimal() or int(text) < 4:
        raise UsageError(f"DRAFTLANE_STALL_SECONDS is {text!r}; use a whole number from 4 up.")
    return int(text)


def node_address() -> str:
    """Where other nodes reach this one. On a single machine, nothing needs to listen beyond loopback."""
    return os.environ.get("DRAFTLANE_NODE_ADDRESS") or LOOPBACK


def port_range() -> range | None:
    """The ports on which a component may listen for its peers, if the operator has named them."""
    text = os.environ.get("DRAFTLANE_PORTS")
    if not text:
        return None
    match = re.fullmatch(r"\s*([0-9]{1,5})\s*-\s*([0-9]{1,5})\s*", text)
    ports = range(int(match[1]), int(match[2]) + 1) if match else range(0)
    if len(ports) < _MIN_PORTS or ports[0] < 1 or ports[-1] > 65535:
        raise UsageError(
            f"DRAFTLANE_PORTS is {text!r}; give {_MIN_PORTS} ports or more from 1 to 65535, as in 9100-9199."
        )
    return ports


def free_ports(count: int = 1) -> int:
    """The first of `count` free ports in a row, for servers that cannot say which one they took."""
    with reserve_ports(count) as first:
        return first


@contextmanager
def reserve_ports(count: int = 1) -> Iterator[int]:
    """Like `free_ports`, but nobody else is given them meanwhile. A server with SO_REUSEADDR can listen."""
    ports = port_range() or _BELOW_EPHEMERAL
    firsts = ports[: max(len(ports) - count + 1, 0)]
    for first in random.SystemRandom().sample(firsts, min(len(firsts), 200)):  # vLLM seeds the shared one.
        with ExitStack() as held:
            try:
                for port in range(first, first + count):
                    placeholder = held.enter_context(socket.socket())
                    placeholder.bind(("", port))
                    placeholder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            except OSError:
                continue
            yield first
            return
    raise DraftlaneError(
        f"Found no {count} free ports in a row from {ports[0]} to {ports[-1]}. Name more in DRAFTLANE_PORTS."
    )


def _urls(variable: str, default: str) -> tuple[str, ...]:
    return tuple(url.strip() for url in (os.environ.get(variable) or default).split(","))


def _without_credentials(urls: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(re.sub(r"(^\w+://)?.*@", r"\1", url) for url in urls)
