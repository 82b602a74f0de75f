"""Starts Dynamo's runtime, which carries requests and tokens between the pipeline and the workers."""

import asyncio
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from uuid import uuid4

from dynamo.runtime import Context, DistributedRuntime

from draftlane.cluster.dynamo.workarounds import SETTINGS
from draftlane.cluster.secret import ClusterSecret
from draftlane.cluster.settings import (
    DYNAMO_LISTENERS,
    LOOPBACK,
    Servers,
    node_address,
    port_range,
    reserve_ports,
    stall_seconds,
)
from draftlane.errors import DraftlaneError

STREAM_TIMEOUT = "DYN_HTTP_BACKEND_STREAM_TIMEOUT_SECS"
"""How long a stream may be silent, or 0 for no limit. Each of Dynamo's clients reads it when it is made."""
_PORTS = [
    name
    for name in ("DYN_TCP_RPC_PORT", "DYN_TCP_RESPONSE_STREAM_PORT", "DYN_SYSTEM_PORT")
    if name not in os.environ
]
"""Those that the operator has left to us."""
_OWN_KEY = "draftlane.cluster.member"


@dataclass(frozen=True)
class Session:
    """A runtime, which is tied to one etcd lease and one token for life."""

    runtime: DistributedRuntime
    secret: ClusterSecret
    request_plane: str = "tcp"

    def new_context(self) -> Context:
        """For a request to a worker, which takes none without the secret in it."""
        return Context(uuid4().hex, self.secret.metadata())

    @property
    def lease(self) -> int:
        """It is also the runtime's instance id, in every namespace."""
        return self.runtime.endpoint(_OWN_KEY).connection_id()

    async def write_own_key(self) -> None:
        """Fails unless etcd accepts both the lease and the token. Each use also renews a simple token."""
        await self.runtime.endpoint(_OWN_KEY).register_endpoint_instance()


@contextmanager
def open_session(
    servers: Servers | Path | None, secret: ClusterSecret, request_plane: str = "tcp"
) -> Iterator[Session]:
    """Discovery goes through the servers, or through a folder. With neither it stays within this process."""
    with ExitStack() as stack:
        if port_range():  # Each session needs its own, since the one before it still listens.
            for name in _PORTS:
                os.environ[name] = str(stack.enter_context(reserve_ports()))
        runtime = _start_runtime(servers, request_plane)
        stack.callback(runtime.shutdown)
        yield Session(runtime, secret, request_plane)


def _start_runtime(servers: Servers | Path | None, request_plane: str) -> DistributedRuntime:
    address = node_address() if isinstance(servers, Servers) else LOOPBACK
    for name, value in (SETTINGS | dict.fromkeys(DYNAMO_LISTENERS, address)).items():
        os.environ.setdefault(name, value)
    if address != LOOPBACK:  # A frontend on another node fetches the tokenizer from its worker, on this port.
        os.environ.setdefault("DYN_SYSTEM_PORT", "0")  # Any free one.
    loop = asyncio.get_running_loop()
    if not isinstance(servers, Servers):
        os.environ.pop("NATS_SERVER", None)  # Dynamo would connect to it.
        if servers is not None:
            os.environ["DYN_FILE_KV"] = str(servers / "discovery")
        return DistributedRuntime(loop, "file" if servers else "mem", "tcp", event_plane="zmq")
    os.environ.update(servers.variables())
    # `serve` has no other worker to move a stream to.
    os.environ.setdefault(STREAM_TIMEOUT, str(stall_seconds()))
    return DistributedRuntime(loop, "etcd", request_plane, event_plane="nats")


class RuntimeEnded(DraftlaneError):
    def __init__(self) -> None:
        super().__init__("Dynamo's runtime has stopped, as it does when its lease runs out.")
