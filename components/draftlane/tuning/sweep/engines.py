"""What a sweep measures: servers that it starts itself, or the lanes of a running deployment."""

import asyncio
import logging
import shlex
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from functools import partial

from draftlane.client import Client
from draftlane.cluster.status import LaneStatus, PolicyStatus
from draftlane.errors import DraftlaneError, UsageError
from draftlane.speculation.methods import Method
from draftlane.tuning.lanes import POLICY_SECONDS, LaneHandle, only_lane
from draftlane.tuning.server import Launch, serving
from draftlane.tuning.sweep.design import Depth

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class BenchmarkTarget:
    name: str
    ceiling: int
    """0 without a drafter."""
    open: Callable[[], AbstractAsyncContextManager[LaneHandle]]
    command: Callable[[Depth | None], list[str]]
    """What an operator would type to serve this way."""


@asynccontextmanager
async def launched(launch: Launch) -> AsyncIterator[LaneHandle]:
    async with serving(launch) as client:
        yield await only_lane(client)


async def deployed(client: Client, model: str | None, names: Sequence[str]) -> list[BenchmarkTarget]:
    """The model's lanes. With `names`, only those, and the plain ones."""
    lanes = [lane for lane in (await client.status()).lanes if lane.ready and lane.workers]
    models = sorted({lane.model for lane in lanes})
    if not models:
        raise DraftlaneError("No worker is ready there. See `draftlane status`.")
    if model not in models and (model or len(models) > 1):
        raise UsageError(f"Name one of the served models: {', '.join(models)}.")
    lanes = [lane for lane in lanes if lane.model == (model or models[0])]
    known = {name for lane in lanes for name in (lane.lane, lane.method)}
    if unknown := [name for name in names if name not in known]:
        raise UsageError(
            f"No lane is called {unknown[0]}. There are: {', '.join(lane.lane for lane in lanes)}."
        )
    return [
        BenchmarkTarget(
            lane.lane, _ceiling(lane), partial(_borrowed, client, lane), partial(_serve_at, client, lane)
        )
        for lane in lanes
        if not (names and lane.method) or {lane.lane, lane.method} & set(names)
    ]


@asynccontextmanager
async def _borrowed(client: Client, status: LaneStatus) -> AsyncIterator[LaneHandle]:
    """Puts the lane's depth back, however the block ends."""
    lane = LaneHandle(client, status)
    if status.method is None:
        yield lane
        return
    if status.method == Method.SUFFIX:
        log.warning(
            "Lane %s drafts from its earlier answers, so repeated prompts will flatter it", status.lane
        )
    policy = await lane.stored_policy()
    await lane.store_depth(policy.depth)  # Without the right to, fail before anything has changed.
    try:
        yield lane
    finally:
        restoring = asyncio.create_task(_restore(lane, policy))
        try:
            await asyncio.shield(restoring)
        finally:
            await restoring


async def _restore(lane: LaneHandle, policy: PolicyStatus) -> None:
    try:
        await asyncio.wait_for(lane.store_depth(policy.depth), POLICY_SECONDS)
        log.info("The policy of lane %s is as it was", policy.lane)
    except (DraftlaneError, TimeoutError) as error:
        settings = {"--depth": policy.depth, "--max-depth": policy.max_depth, "--weight": policy.weight}
        flags = [f"{flag}={value}" for flag, value in settings.items() if value is not None]
        undo = shlex.join([*_policy_command(lane.client, lane.status), "--reset", *flags])
        log.error("The policy could not be restored. %s Run: %s", error, undo)


def _ceiling(lane: LaneStatus) -> int:
    return min(worker.governor.ceiling if worker.governor else 0 for worker in lane.workers)


def _policy_command(client: Client, lane: LaneStatus) -> list[str]:
    return ["draftlane", "policy", lane.model, "--url", client.url, "--lane", lane.lane]


def _serve_at(client: Client, lane: LaneStatus, depth: Depth | None) -> list[str]:
    return [
        *_policy_command(client, lane),
        *(["--weight", "1"] if depth is None else ["--depth", str(depth)]),
    ]
