"""A lane that is being measured, and the changes that a measurement makes to its depth."""

import asyncio
import time
from dataclasses import dataclass
from typing import Any

from draftlane.client import Client
from draftlane.cluster.status import Depth, LaneStatus, PolicyStatus
from draftlane.errors import DraftlaneError

POLICY_SECONDS = 30


@dataclass(frozen=True)
class LaneHandle:
    client: Client
    status: LaneStatus
    """As it was when the handle was made."""

    async def stored_policy(self) -> PolicyStatus:
        for policy in await self.client.policies():
            if self._is_this(policy):
                return policy
        raise DraftlaneError(f"Lane {self.status.lane} has gone. See `draftlane status`.")

    async def store_depth(self, depth: Depth | None) -> None:
        await self.client.change_policy(self.status.model, self.status.lane, depth=depth)

    async def set_depth(self, depth: Depth) -> None:
        """Returns once every worker has taken it up."""
        await self.store_depth(depth)
        pinned = None if depth == "auto" else depth
        deadline = time.monotonic() + POLICY_SECONDS
        while await self._pinned_depths() != {pinned}:
            if time.monotonic() > deadline:
                raise DraftlaneError(
                    f"Lane {self.status.lane} did not take up depth {depth}. See `draftlane status`."
                )
            await asyncio.sleep(0.1)

    async def _pinned_depths(self) -> set[int | None]:
        lanes = (await self.client.status()).lanes
        return {worker.policy.depth for lane in lanes if self._is_this(lane) for worker in lane.workers}

    def _is_this(self, other: LaneStatus | PolicyStatus) -> bool:
        return (other.model, other.lane) == (self.status.model, self.status.lane)


async def only_lane(client: Client) -> LaneHandle:
    """Of a server that has just one."""
    lanes = (await client.status()).lanes
    if not lanes or not lanes[0].workers:
        raise DraftlaneError("The server has lost its worker.")
    return LaneHandle(client, lanes[0])


def request_fields(lane: LaneStatus, max_tokens: int, temperature: float = 0) -> dict[str, Any]:
    """Those that send a request to this lane, and ask for a report of its drafts."""
    return {
        "model": lane.model,
        "max_tokens": max_tokens,
        "temperature": temperature,
        "speculation": {"report": True, "lane": lane.lane},
    }
