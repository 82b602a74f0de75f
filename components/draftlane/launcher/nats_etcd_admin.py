"""What the launcher does to a NATS or an etcd of its own, and to no other."""

import asyncio
import json
import os
import time
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from aetcd import rpc

from draftlane.cluster.etcd import Etcd
from draftlane.cluster.leases import Leases
from draftlane.cluster.settings import LOOPBACK, Login, free_ports
from draftlane.errors import DraftlaneError
from draftlane.launcher.nats_etcd import ETCD, NATS, NATS_CONFIG, Kind, PrivateServer, etcd_command, etcd_data
from draftlane.launcher.supervisor import Child, Supervisor

_START_SECONDS = 30


async def prepare(server: PrivateServer, supervisor: Supervisor) -> None:
    """Sees to it that the server will ask for the credentials in the environment."""
    login = server.login
    if server.kind is NATS:
        fields = {"user": login.username, "password": login.password, "token": login.token}
        config = {"authorization": {name: value for name, value in fields.items() if value}}
        (supervisor.folder / NATS_CONFIG).write_text(json.dumps(config, ensure_ascii=False))
        return
    data = etcd_data(server)
    try:
        data.parent.mkdir(parents=True, exist_ok=True)
    except OSError:
        raise DraftlaneError(f"cannot create {data.parent}; set DRAFTLANE_STATE_DIR") from None
    if not server.is_closed:
        return
    # etcd starts open, and is closed by a request. So its first run is on loopback alone.
    url = ETCD.url(LOOPBACK, free_ports())
    child = supervisor.start(etcd_command(server, url), log=Path(os.devnull))
    if not await _comes_up(ETCD, url, child):
        raise DraftlaneError(f"etcd did not start on {data}; is another launch using it?")
    await _enable_authentication(url, login)
    if not await Etcd((url,), login).answers():
        advice = "set those, or delete it and its policy"
        raise DraftlaneError(f"the etcd in {data} was made with other credentials; {advice}")
    supervisor.stop(child)


async def wait_until_up(server: PrivateServer) -> None:
    if not await _comes_up(server.kind, server.url):
        raise DraftlaneError(f"the server at {server.url} did not answer within {_START_SECONDS} s")


async def revoke_leases(server: PrivateServer) -> None:
    """Removes every registration from an etcd. Keys without a lease stay."""
    etcd = Etcd((server.url,), server.login)
    async with etcd.client() as client:
        listed = await client.leasestub.LeaseLeases(rpc.LeaseLeasesRequest(), metadata=client.metadata)
    for lease in listed.leases:
        await Leases(etcd).revoke(lease.ID)


async def _comes_up(kind: Kind, url: str, child: Child | None = None) -> bool:
    deadline = time.monotonic() + _START_SECONDS
    while not await asyncio.to_thread(kind.answers_at, urlsplit(url)):
        if time.monotonic() > deadline or (child and child.poll() is not None):
            return False
        await asyncio.sleep(0.05)
    return True


async def _enable_authentication(url: str, login: Login) -> None:
    async with rpc.insecure_channel(urlsplit(url).netloc, [("grpc.enable_http_proxy", 0)]) as channel:
        auth = rpc.AuthStub(channel)
        steps = [(auth.RoleAdd, rpc.AuthRoleAddRequest(name="root"))]
        for user in {"root", login.username}:  # etcd insists on a user of that name.
            steps.append((auth.UserAdd, rpc.AuthUserAddRequest(name=user, password=login.password)))
            steps.append((auth.UserGrantRole, rpc.AuthUserGrantRoleRequest(user=user, role="root")))
        steps.append((auth.AuthEnable, rpc.AuthEnableRequest()))
        for call, request in steps:
            with suppress(rpc.AioRpcError):  # An earlier launch has done it. A login afterwards is the proof.
                await call(request, timeout=_START_SECONDS)
