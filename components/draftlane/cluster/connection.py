"""A component's ties to the rest of its cluster."""

from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from draftlane.cluster.bus import Bus, MemoryBus, connect_nats
from draftlane.cluster.dynamo.lease import LeaseKeeper, Registration
from draftlane.cluster.dynamo.runtime import open_session
from draftlane.cluster.etcd import Etcd
from draftlane.cluster.folder import FolderPolicyStore, open_bus, read_secret
from draftlane.cluster.leases import Leases
from draftlane.cluster.policy import EtcdPolicyStore, MemoryPolicyStore, PolicyStore
from draftlane.cluster.secret import ClusterSecret, fetch_secret, follow_secret
from draftlane.cluster.settings import Servers
from draftlane.cluster.tasks import background


@dataclass(frozen=True)
class Cluster:
    bus: Bus
    policies: PolicyStore
    keep_registered: Callable[[Registration], AbstractAsyncContextManager[object]]
    """Keeps a registration entered in a session of Dynamo's runtime, and in each one that takes its place."""
    leases: Leases | None = None
    etcd: Etcd | None = None
    """This and `leases` are None where there is no etcd."""


@asynccontextmanager
async def join(servers: Servers, request_plane: str) -> AsyncIterator[Cluster]:
    """Our own clients go first: Dynamo retries an absent server for minutes before it says so."""
    etcd = Etcd(servers.etcd, servers.etcd_login, servers.etcd_tls)
    leases = Leases(etcd)
    async with connect_nats(servers) as bus:
        await leases.check_writable()
        secret = await fetch_secret(etcd)
        keeper = LeaseKeeper(leases, lambda: open_session(servers, secret, request_plane))
        async with background(follow_secret(etcd, secret)):
            yield Cluster(bus, EtcdPolicyStore(etcd), keeper.keep_registered, leases, etcd)


@asynccontextmanager
async def embed(folder: Path | None = None) -> AsyncIterator[Cluster]:
    """A whole cluster within this process, or within those that are given the same folder."""
    secret = ClusterSecret() if folder is None else read_secret(folder)
    with open_session(folder, secret) as session:
        if folder is None:
            yield Cluster(MemoryBus(), MemoryPolicyStore(), lambda register: register(session))
        else:
            async with open_bus(folder) as bus:
                yield Cluster(bus, FolderPolicyStore(folder), lambda register: register(session))
