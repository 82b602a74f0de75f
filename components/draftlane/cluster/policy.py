"""Live policy for each lane: in etcd, or in memory for `draftlane serve`."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from operator import not_
from typing import Annotated, Protocol

import aetcd
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, ValidationError

from draftlane.cluster.etcd import RETRY_SECONDS, Etcd
from draftlane.cluster.messages import Lane
from draftlane.cluster.sizing import Targets
from draftlane.errors import DraftlaneError
from draftlane.speculation.depth import DepthPolicy

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_PREFIX = "draftlane/policy/"

Seconds = Annotated[float, Field(gt=0)]


class UnreadablePolicy(DraftlaneError):
    pass


class LanePolicy(BaseModel):
    """The stored record. Fields that a later release added are kept when this one rewrites it."""

    model_config = ConfigDict(frozen=True, extra="allow")

    version: int = FORMAT_VERSION
    depth: NonNegativeInt | None = None
    auto: bool = False
    """Let the governor choose, even in workers that were started with `--depth N`."""
    max_depth: NonNegativeInt | None = None
    weight: Annotated[float, Field(ge=0, le=1)] | None = None
    ttft_seconds: Seconds | None = Field(default=None, exclude_if=not_)
    tpot_seconds: Seconds | None = Field(default=None, exclude_if=not_)

    @property
    def targets(self) -> Targets | None:
        return (
            Targets(self.ttft_seconds, self.tpot_seconds) if self.ttft_seconds and self.tpot_seconds else None
        )

    @property
    def is_stored(self) -> bool:
        """False for the blank one that stands in for a missing record."""
        return bool(self.model_fields_set)

    def over(self, launched: DepthPolicy) -> DepthPolicy:
        """The policy in force for a worker that was launched with `launched`."""
        depth = self.depth if self.auto or self.depth is not None else launched.depth
        return DepthPolicy(depth, self.max_depth)


Change = Callable[[LanePolicy], LanePolicy]


class PolicyStore(Protocol):
    async def get(self, lane: Lane) -> LanePolicy: ...

    async def stored(self) -> dict[str, LanePolicy]:
        """Every record, by lane address."""

    async def update(self, lane: Lane, change: Change) -> LanePolicy:
        """Stores and returns `change` of the present policy, atomically. It may call `change` again."""

    def follow(self, lane: Lane) -> AsyncIterator[LanePolicy]:
        """The present policy, then each change, for as long as the caller listens."""


class MemoryPolicyStore:
    def __init__(self) -> None:
        self._policies: dict[str, LanePolicy] = {}
        self._changed = asyncio.Event()

    async def get(self, lane: Lane) -> LanePolicy:
        return self._policies.get(lane.address, LanePolicy())

    async def stored(self) -> dict[str, LanePolicy]:
        return dict(self._policies)

    async def update(self, lane: Lane, change: Change) -> LanePolicy:
        policy = self._policies[lane.address] = change(await self.get(lane))
        self._changed.set()
        self._changed = asyncio.Event()
        return policy

    async def follow(self, lane: Lane) -> AsyncIterator[LanePolicy]:
        while True:
            changed = self._changed
            yield await self.get(lane)
            await changed.wait()


class EtcdPolicyStore:
    def __init__(self, etcd: Etcd) -> None:
        self._etcd = etcd

    async def get(self, lane: Lane) -> LanePolicy:
        async with self._etcd.client() as client:
            return await _read(client, lane)

    async def stored(self) -> dict[str, LanePolicy]:
        async with self._etcd.client() as client:
            records = {each.key.decode(): each.value for each in await client.get_prefix(_PREFIX.encode())}
        return {key.removeprefix(_PREFIX): parse_record(each, key) for key, each in records.items() if each}

    async def update(self, lane: Lane, change: Change) -> LanePolicy:
        async with self._etcd.client() as client:
            while True:
                stored = await client.get(_key(lane))
                policy = change(_parse(stored.value if stored else b"", lane))
                if await _compare_and_swap(client, lane, stored.mod_revision if stored else 0, policy):
                    return policy

    async def follow(self, lane: Lane) -> AsyncIterator[LanePolicy]:
        policy, has_warned = LanePolicy(), False
        while True:
            try:
                async with self._etcd.client() as client:
                    if policy.is_stored and await client.get(_key(lane)) is None:
                        # An etcd that comes back empty gets its policy from the workers.
                        await _compare_and_swap(client, lane, 0, policy)
                    changes = await client.watch(_key(lane))  # Before the read, so that none is missed.
                    policy, has_warned = await _read(client, lane), False
                    yield policy
                    async for change in changes:
                        # Not read again: this connection's token may have expired by now.
                        policy = _parse(change.kv.value, lane)
                        yield policy
            except DraftlaneError as error:
                if isinstance(error, UnreadablePolicy):
                    policy = LanePolicy()
                if not has_warned:
                    log.warning("Keeping the present policy. %s", error)
                has_warned = True
            await asyncio.sleep(RETRY_SECONDS)


async def _compare_and_swap(client: aetcd.Client, lane: Lane, revision: int, policy: LanePolicy) -> bool:
    """Writes only if the record was last changed at `revision`. A missing record has revision 0."""
    steps, key = client.transactions, _key(lane)
    put = steps.put(key, policy.model_dump_json().encode())
    succeeded, _ = await client.transaction([steps.mod(key) == revision], [put], [])
    return bool(succeeded)


def _key(lane: Lane) -> bytes:
    return f"{_PREFIX}{lane.address}".encode()


async def _read(client: aetcd.Client, lane: Lane) -> LanePolicy:
    stored = await client.get(_key(lane))
    return _parse(stored.value if stored else b"", lane)


def _parse(record: bytes, lane: Lane) -> LanePolicy:
    return parse_record(record, _key(lane).decode()) if record else LanePolicy()


def parse_record(record: bytes, key: str) -> LanePolicy:
    try:
        policy = LanePolicy.model_validate_json(record)
    except ValidationError as error:
        problem = error.errors()[0]
        detail = " ".join([*map(str, problem["loc"]), problem["msg"]])
        raise UnreadablePolicy(f"The etcd key {key} is not a policy ({detail}). Delete it.") from None
    if policy.version > FORMAT_VERSION:
        raise UnreadablePolicy(
            f"The etcd key {key} has format {policy.version}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade Draftlane."
        )
    return policy
