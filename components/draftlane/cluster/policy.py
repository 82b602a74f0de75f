"""Live policy for each lane: in etcd, or in memory for `draftlane serve`."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, Protocol
from urllib.parse import urlsplit

import aetcd
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, ValidationError

from draftlane.cluster.messages import Lane
from draftlane.cluster.settings import without_credentials
from draftlane.errors import DraftlaneError
from draftlane.speculation.depth import DepthPolicy

log = logging.getLogger(__name__)

ETCD_SECONDS = 3
FORMAT_VERSION = 1
_NO_PROXY = {"grpc.enable_http_proxy": 0}


class LanePolicy(BaseModel):
    """The stored record. Fields that a later release added are kept when this one rewrites it."""

    model_config = ConfigDict(frozen=True, extra="allow")

    version: int = FORMAT_VERSION
    depth: NonNegativeInt | None = None
    auto: bool = False
    """Let the governor choose, even in workers that were started with `--depth N`."""
    max_depth: NonNegativeInt | None = None
    weight: Annotated[float, Field(ge=0, le=1)] | None = None

    @property
    def is_stored(self) -> bool:
        """False for the blank one that stands in for a missing record."""
        return bool(self.model_fields_set)

    def over(self, launched: DepthPolicy) -> DepthPolicy:
        """The policy in force for a worker that was launched with `launched`."""
        depth = self.depth if self.auto or self.depth is not None else launched.depth
        return DepthPolicy(depth, self.max_depth)


class PolicyStore(Protocol):
    async def get(self, lane: Lane) -> LanePolicy: ...

    async def put(self, lane: Lane, policy: LanePolicy) -> None: ...

    def follow(self, lane: Lane) -> AsyncIterator[LanePolicy]:
        """The present policy, then each change, for as long as the caller listens."""


class MemoryPolicyStore:
    def __init__(self) -> None:
        self._policies: dict[str, LanePolicy] = {}
        self._changed = asyncio.Event()

    async def get(self, lane: Lane) -> LanePolicy:
        return self._policies.get(lane.address, LanePolicy())

    async def put(self, lane: Lane, policy: LanePolicy) -> None:
        self._policies[lane.address] = policy
        self._changed.set()
        self._changed = asyncio.Event()

    async def follow(self, lane: Lane) -> AsyncIterator[LanePolicy]:
        while True:
            changed = self._changed
            yield await self.get(lane)
            await changed.wait()


class EtcdPolicyStore:
    def __init__(self, urls: tuple[str, ...]) -> None:
        self._urls = urls

    async def check_reachable(self) -> None:
        async with self._client():
            pass

    async def get(self, lane: Lane) -> LanePolicy:
        async with self._client() as client:
            return await _read(client, lane)

    async def put(self, lane: Lane, policy: LanePolicy) -> None:
        async with self._client() as client:
            await client.put(_key(lane), policy.model_dump_json().encode())

    async def follow(self, lane: Lane) -> AsyncIterator[LanePolicy]:
        complaint = None
        while True:
            try:
                async with self._client() as client:
                    changes = await client.watch(_key(lane))  # Before the read, so that none is missed.
                    yield await _read(client, lane)
                    complaint = None
                    async for _ in changes:
                        yield await _read(client, lane)
            except DraftlaneError as error:
                if complaint is None:
                    log.warning("Keeping the present policy. %s", error)
                complaint = error
            await asyncio.sleep(0.5)

    @asynccontextmanager
    async def _client(self) -> AsyncIterator[aetcd.Client]:
        """A new connection to the first member that answers. Policy changes too seldom to need a pool."""
        problem: Exception | None = None
        for url in self._urls:
            parts = urlsplit(url if "//" in url else f"//{url}")
            async with aetcd.Client(
                parts.hostname, parts.port or 2379, timeout=ETCD_SECONDS, options=_NO_PROXY
            ) as client:
                try:
                    await client.status()
                except aetcd.ClientError as error:
                    problem = error
                    continue
                try:
                    yield client
                    return
                except aetcd.ClientError as error:
                    problem = error
                    break
        raise DraftlaneError(
            f"Cannot reach etcd at {without_credentials(self._urls)} ({type(problem).__name__}). "
            "Start it, set ETCD_ENDPOINTS, or use `draftlane serve`, which needs no servers."
        )


def _key(lane: Lane) -> bytes:
    return f"draftlane/policy/{lane.address}".encode()


async def _read(client: aetcd.Client, lane: Lane) -> LanePolicy:
    stored = await client.get(_key(lane))
    return parse_record(stored.value, _key(lane).decode()) if stored else LanePolicy()


def parse_record(record: bytes, key: str) -> LanePolicy:
    try:
        policy = LanePolicy.model_validate_json(record)
    except ValidationError as error:
        problem = error.errors()[0]
        detail = " ".join([*map(str, problem["loc"]), problem["msg"]])
        raise DraftlaneError(f"The etcd key {key} is not a policy ({detail}). Delete it.") from None
    if policy.version > FORMAT_VERSION:
        raise DraftlaneError(
            f"The etcd key {key} has format {policy.version}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade Draftlane."
        )
    return policy
