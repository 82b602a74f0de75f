"""Starts Dynamo's runtime, which carries requests and tokens between the pipeline and the workers."""

import asyncio
import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager

from dynamo.runtime import DistributedRuntime

from draftlane.cluster.messages import Lane
from draftlane.cluster.settings import LOOPBACK, Servers

NAMESPACE_PREFIX = "draftlane"

_DEFAULTS = {
    "DYN_TCP_RPC_HOST": LOOPBACK,
    "DYN_TCP_RESPONSE_STREAM_HOST": LOOPBACK,
    "DYN_EVENT_PLANE_HOST": LOOPBACK,
    "DYN_SYSTEM_HOST": LOOPBACK,
    "DYN_DISABLE_FRONTEND_ADMIN_API": "1",
    # Hold a stream's headers until its first chunk, so that a worker's refusal gets a true status.
    "DYN_HTTP_PRE_COMMIT_ERROR_PEEK_MS": "30000",
}


def namespace(lane: Lane) -> str:
    """Each lane has its own, so that Dynamo never migrates or pairs across lanes."""
    return f"{NAMESPACE_PREFIX}-{hashlib.sha256(lane.address.encode()).hexdigest()[:16]}"


@contextmanager
def dynamo_runtime(servers: Servers | None, request_plane: str = "tcp") -> Iterator[DistributedRuntime]:
    """With no servers, discovery stays within this process."""
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)
    loop = asyncio.get_running_loop()
    if servers is None:
        os.environ.pop("NATS_SERVER", None)  # Dynamo would connect to it.
        runtime = DistributedRuntime(loop, "mem", "tcp", event_plane="zmq")
    else:
        os.environ.update(NATS_SERVER=",".join(servers.nats), ETCD_ENDPOINTS=",".join(servers.etcd))
        runtime = DistributedRuntime(loop, "etcd", request_plane, event_plane="nats")
    try:
        yield runtime
    finally:
        runtime.shutdown()
