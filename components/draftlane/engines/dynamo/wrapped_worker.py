"""Finds the upstream worker in etcd, and notices when its process ends."""

import asyncio
import logging
import math
import time
from contextlib import suppress
from dataclasses import dataclass

from draftlane.cluster.dynamo import discovery
from draftlane.cluster.etcd import RETRY_SECONDS, Etcd
from draftlane.cluster.messages import NAMESPACE_PREFIX, Json
from draftlane.engines.dynamo.settings import Address
from draftlane.errors import DraftlaneError

log = logging.getLogger(__name__)

_CONNECT_SECONDS = 3


@dataclass(frozen=True)
class Upstream:
    address: Address
    instance_id: int
    card: Json
    listener: tuple[str, int] | None
    """Its host and port. None on the NATS request plane."""

    async def is_listening(self) -> bool:
        """etcd lists a worker that was killed until its lease ends."""
        if self.listener is None:
            return True
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                _, writer = await asyncio.open_connection(*self.listener)
        except OSError:
            return False
        writer.close()
        return True

    async def until_dead(self) -> None:
        """Holds an idle connection, which the kernel closes the moment that the process ends."""
        if self.listener is None:
            await asyncio.Event().wait()
            return
        while True:
            try:
                reader, writer = await asyncio.open_connection(*self.listener)
            except OSError:
                return
            try:
                with suppress(OSError):
                    await reader.read()
            finally:
                writer.close()
            await asyncio.sleep(0.02)

    async def is_registered(self, etcd: Etcd) -> bool:
        """True also while etcd is away."""
        try:
            return self.instance_id in await discovery.instances(etcd, f"{self.address.path}/")
        except DraftlaneError:
            return True


async def find_upstream(etcd: Etcd, address: Address, timeout: float) -> Upstream:
    deadline = time.monotonic() + (timeout or math.inf)
    log.info("Looking for the upstream worker at %s", address)
    while True:
        listed = await _listed(etcd, address)
        alive = [each for each in listed if await each.is_listening()]
        if len(alive) == 1:
            return alive[0]
        if alive:
            raise DraftlaneError(
                f"{len(alive)} workers serve {address}, and a lane's worker stands for one. "
                "Give each upstream worker its own --endpoint, and start a `draftlane worker` for each."
            )
        if time.monotonic() >= deadline:
            raise DraftlaneError(await _explain_absence(etcd, address, listed, timeout))
        await asyncio.sleep(RETRY_SECONDS)


async def _listed(etcd: Etcd, address: Address) -> list[Upstream]:
    instances = await discovery.instances(etcd, f"{address.path}/")
    cards = await discovery.model_cards(etcd, f"{address.path}/")
    return [
        Upstream(address, each["instance_id"], each["card_json"], _listener(instances[each["instance_id"]]))
        for each in cards
        if each["instance_id"] in instances and not each.get("model_suffix")  # A suffix marks an adapter.
    ]


def _listener(instance: Json) -> tuple[str, int] | None:
    tcp = instance["transport"].get("tcp")
    if tcp is None:
        return None
    host, _, port = tcp.partition("/")[0].rpartition(":")
    return host.strip("[]"), int(port)


async def _explain_absence(etcd: Etcd, address: Address, listed: list[Upstream], timeout: float) -> str:
    if listed and listed[0].listener:
        host, port = listed[0].listener
        return (
            f"etcd lists a worker at {address}, but nothing answers on its port {port} of {host}. "
            "Start it again, or set its DYN_TCP_RPC_HOST to an address that this node reaches."
        )
    cards = await discovery.model_cards(etcd, "")
    served = {str(Address(each["namespace"], each["component"], each["endpoint"])) for each in cards}
    others = sorted(each for each in served if not each.startswith(f"dyn://{NAMESPACE_PREFIX}"))
    return (
        f"Nobody serves a model at {address} after {timeout:g} s. "
        f"Served in this etcd: {', '.join(others) or 'none'}. "
        "Start the upstream worker with that --endpoint and the same ETCD_ENDPOINTS. "
        "If it is still loading, raise --endpoint-timeout."
    )
