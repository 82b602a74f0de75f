"""A component's ties to the rest of its cluster."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from dynamo.runtime import DistributedRuntime

from draftlane.cluster.bus import Bus, MemoryBus, connect_nats
from draftlane.cluster.policy import EtcdPolicyStore, MemoryPolicyStore, PolicyStore
from draftlane.cluster.runtime import dynamo_runtime
from draftlane.cluster.settings import Servers


@dataclass(frozen=True)
class Cluster:
    bus: Bus
    policies: PolicyStore
    runtime: DistributedRuntime


@asynccontextmanager
async def join(servers: Servers, request_plane: str) -> AsyncIterator[Cluster]:
    """Our own clients go first: Dynamo retries an absent server for minutes before it says so."""
    policies = EtcdPolicyStore(servers.etcd)
    async with connect_nats(servers.nats) as bus:
        await policies.check_reachable()
        with dynamo_runtime(servers, request_plane) as runtime:
            yield Cluster(bus, policies, runtime)


@asynccontextmanager
async def embed() -> AsyncIterator[Cluster]:
    """A whole cluster within this process."""
    with dynamo_runtime(None) as runtime:
        yield Cluster(MemoryBus(), MemoryPolicyStore(), runtime)
