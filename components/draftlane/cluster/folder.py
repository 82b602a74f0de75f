"""The bus, secret and policy of a `draftlane serve` with several processes, in a folder that they share."""

import asyncio
import fcntl
import json
import os
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from draftlane import files
from draftlane.cluster.bus import MemoryBus
from draftlane.cluster.messages import Lane
from draftlane.cluster.policy import Change, LanePolicy, parse_record
from draftlane.cluster.secret import ClusterSecret

_MAX_MESSAGE_BYTES = 2**18
_POLL_SECONDS = 0.1


class FolderBus(MemoryBus):
    """What is published reaches every process. A request is answered only within its own."""

    def __init__(self, folder: Path, own: socket.socket) -> None:
        super().__init__()
        self._folder, self._socket = folder, own

    async def publish(self, subject: str, data: bytes) -> None:
        for address in self._folder.glob("*.bus"):
            with suppress(OSError):  # That process has left, or is too busy to read.
                self._socket.sendto(subject.encode() + b"\n" + data, str(address))

    def receive(self) -> None:
        subject, _, data = self._socket.recv(_MAX_MESSAGE_BYTES).partition(b"\n")
        self.deliver(subject.decode(), data)


@asynccontextmanager
async def open_bus(folder: Path) -> AsyncIterator[FolderBus]:
    loop = asyncio.get_running_loop()
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as own:
        own.setblocking(False)
        own.bind(str(folder / f"{os.getpid()}.bus"))
        bus = FolderBus(folder, own)
        loop.add_reader(own, bus.receive)
        try:
            yield bus
        finally:
            loop.remove_reader(own)


def read_secret(folder: Path) -> ClusterSecret:
    """The first process to ask makes it. Only this user can enter the folder."""
    with (folder / "secret").open("a+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.seek(0)
        stored = file.read()
        secret = ClusterSecret(stored)
        if not stored:
            file.write(secret.value)
    return secret


class FolderPolicyStore:
    def __init__(self, folder: Path) -> None:
        self._folder, self._path = folder, folder / "policy.json"

    async def get(self, lane: Lane) -> LanePolicy:
        return (await self.stored()).get(lane.address, LanePolicy())

    async def stored(self) -> dict[str, LanePolicy]:
        return {address: parse_record(each.encode(), address) for address, each in self._records().items()}

    async def update(self, lane: Lane, change: Change) -> LanePolicy:
        with (self._folder / "policy.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            policy = change(await self.get(lane))
            files.replace(self._path, json.dumps(self._records() | {lane.address: policy.model_dump_json()}))
        return policy

    async def follow(self, lane: Lane) -> AsyncIterator[LanePolicy]:
        while True:
            policy = await self.get(lane)
            yield policy
            while await self.get(lane) == policy:
                await asyncio.sleep(_POLL_SECONDS)

    def _records(self) -> dict[str, str]:
        return json.loads(self._path.read_bytes()) if self._path.exists() else {}
