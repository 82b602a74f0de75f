"""Waits until the frontend shows what a script has promised. Loading a model has no time limit."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar
from uuid import uuid4

from draftlane.client import Client, HttpError, Unreachable, connect
from draftlane.cluster.status import LaneStatus, PrefillWorkerStatus
from draftlane.errors import DraftlaneError
from draftlane.launcher.output import say
from draftlane.launcher.plan import Goal

_PAIRING_SECONDS = 60
"""For what should take a moment, once both workers are up."""
_FIRST_REQUEST_SECONDS = 600
"""It may compile kernels."""

T = TypeVar("T")


async def reach(goal: Goal, url: str, model: str) -> None:
    async with connect(url, os.environ.get("DRAFTLANE_API_KEY"), is_private=True) as client:
        frontend = _Frontend(client, model)
        match goal:
            case Goal.LISTENING:
                await until(client.status)
            case Goal.SERVING:
                await until(frontend.serves)
            case Goal.BOTH_LANES:
                await _both_lanes(frontend)
            case Goal.TRANSFERRING:
                await _transferring(frontend)


async def until(
    probe: Callable[[], Awaitable[T]], seconds: float = float("inf"), probe_seconds: float = 5
) -> T | None:
    """The probe's first true value, or None when time is up."""
    clock = asyncio.get_running_loop().time
    deadline = clock() + seconds
    while clock() < deadline:
        with suppress(Unreachable, HttpError, TimeoutError):
            if value := await asyncio.wait_for(probe(), probe_seconds):
                return value
        await asyncio.sleep(0.1)
    return None


class _Frontend:
    """What a frontend says of one model. It may serve others too."""

    def __init__(self, client: Client, model: str) -> None:
        self._client, self.model = client, model

    async def serves(self) -> bool:
        return await self._client.is_ready() and self.model in await self._client.models()

    async def lanes(self) -> list[LaneStatus]:
        return [lane for lane in (await self._client.status()).lanes if lane.model == self.model]

    async def lanes_of_two_workers(self) -> list[LaneStatus]:
        lanes = [lane for lane in await self.lanes() if lane.ready]
        return lanes if sum(len(lane.workers) for lane in lanes) >= 2 else []

    async def prefill_workers(self) -> list[PrefillWorkerStatus]:
        return [each for each in (await self._client.status()).prefill_workers if each.model == self.model]

    async def paired_lanes(self) -> list[str]:
        return [lane for worker in await self.prefill_workers() for lane in worker.lanes]

    async def transfer(self, lane: str) -> int:
        """Sends a request, and returns how many of its prompt's tokens came as KV from a prefill worker."""
        request = {
            "model": self.model,
            "prompt": uuid4().hex,  # It is in nobody's prefix cache, so an idle prefill worker gets it.
            "max_tokens": 2,
            "speculation": {"report": True, "lane": lane},
        }
        report = (await self._client.call("POST", "/v1/completions", request)).get("speculation") or {}
        return int(report.get("transferred_prompt_tokens") or 0)


async def _both_lanes(frontend: _Frontend) -> None:
    await until(frontend.serves)
    lanes = await until(frontend.lanes_of_two_workers) or []
    if not any(lane.method for lane in lanes):
        raise DraftlaneError(
            f"no drafter was chosen for {frontend.model}, so both workers are plain; "
            "name one with --speculate"
        )
    say(f"Lanes: {', '.join(lane.lane for lane in lanes)}")


async def _transferring(frontend: _Frontend) -> None:
    await until(frontend.prefill_workers)
    await until(frontend.lanes)
    paired = await until(frontend.paired_lanes, _PAIRING_SECONDS)
    if not paired:
        workers = await frontend.prefill_workers()
        fields = [field for worker in workers for lane in worker.unpaired.values() for field in lane]
        raise DraftlaneError(
            f"the workers do not pair ({'; '.join(fields)}); give the flag that makes them agree"
        )
    await until(frontend.serves)
    tokens = await until(lambda: frontend.transfer(paired[0]), _PAIRING_SECONDS, _FIRST_REQUEST_SECONDS)
    if not tokens:
        raise DraftlaneError(
            "the workers are paired, but no KV arrives; DRAFTLANE_LOG=debug shows the connector's log"
        )
    say(f"Prefill and decode are paired: the KV of a {tokens}-token prompt was transferred")
