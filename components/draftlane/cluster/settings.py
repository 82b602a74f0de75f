"""Where a component finds the rest of its cluster."""

import os
import random
import socket
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Self

from draftlane.errors import DraftlaneError

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Servers:
    """The NATS and etcd that join separate processes."""

    nats: tuple[str, ...]
    etcd: tuple[str, ...]

    @classmethod
    def from_environment(cls) -> Self:
        return cls(
            nats=_urls("NATS_SERVER", f"nats://{LOOPBACK}:4222"),
            etcd=_urls("ETCD_ENDPOINTS", f"http://{LOOPBACK}:2379"),
        )


def node_address() -> str:
    """Where other nodes reach this one. On a single machine, nothing needs to listen beyond loopback."""
    return os.environ.get("DRAFTLANE_NODE_ADDRESS") or LOOPBACK


def free_ports(count: int = 1) -> int:
    """The first of `count` free ports in a row, for servers that cannot say which one they took.

    They lie below Linux's ephemeral range, so no outgoing connection takes one while the model loads.
    """
    for _ in range(100):
        first = random.SystemRandom().randrange(12_000, 32_000)  # vLLM seeds the shared generator.
        with ExitStack() as held, suppress(OSError):
            for port in range(first, first + count):
                held.enter_context(socket.socket()).bind(("", port))
            return first
    raise DraftlaneError(f"Found no {count} free ports in a row from 12000 to 32000.")


def _urls(variable: str, default: str) -> tuple[str, ...]:
    return tuple(url.strip() for url in (os.environ.get(variable) or default).split(","))


def without_credentials(urls: tuple[str, ...]) -> str:
    """For messages and logs."""
    return ", ".join(url.rpartition("@")[2] for url in urls)
