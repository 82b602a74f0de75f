"""Where a component finds the rest of its cluster."""

import os
from dataclasses import dataclass
from typing import Self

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


def _urls(variable: str, default: str) -> tuple[str, ...]:
    return tuple(url.strip() for url in (os.environ.get(variable) or default).split(","))


def without_credentials(urls: tuple[str, ...]) -> str:
    """For messages and logs."""
    return ", ".join(url.rpartition("@")[2] for url in urls)
