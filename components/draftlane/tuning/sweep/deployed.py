"""The lanes of a running deployment, as a sweep measures them."""

import asyncio
import logging
import shlex
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial

from draftlane.client import Client
from draftlane.cluster.status import Depth, LaneStatus, PolicyStatus
from draftlane.errors import DraftlaneError, UsageError
from draftlane.speculation.methods import Method
from draftlane.tuning.lanes import POLICY_SECONDS, LaneHandle
from draftlane.tuning.sweep.run import BenchmarkTarget

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Deployment:
    url: str
    api_key: str | None = None
    model: str | None = None
    """Needed only where several are served."""


async def deployed_targets(client: Client, model: str | None, names: Sequence[str]) -> list[BenchmarkTarget]:
    """The model's lanes. With `names`, of lanes or methods, only those and the plain ones."""
    lanes = lanes_of_model((await client.status()).lanes, model)
    for name in names:
        if not any(name in (lane.lane, lane.method) for lane in lanes):
            raise UsageError(
                f"No lane is called {name}. There are: {', '.join(lane.lane for lane in lanes)}."
            )
    if names:
        lanes = [lane for lane in lanes if lane.method is None or lane.lane in names or lane.method in names]
    return [
        BenchmarkTarget(
            name=lane.lane,
            ceiling=_ceiling(lane),
            open=partial(_borrowed, client, lane),
            command=partial(_serve_at, client, lane),
            context_length=lane.context_length,
        )
        for lane in lanes
    ]


def lanes_of_model(lanes: list[LaneStatus], model: str | None) -> list[LaneStatus]:
    ready = [lane for lane in lanes if lane.ready and lane.workers]
    models = sorted({lane.model for lane in ready})
    if not models:
        raise DraftlaneError("No worker is ready there. See `draftlane status`.")
    if model is None and len(models) == 1:
        return ready
    if model not in models:
        raise UsageError(f"Name one of the served models: {', '.join(models)}.")
    return [lane for lane in ready if lane.model == model]


@asynccontextmanager
async def _borrowed(client: Client, status: LaneStatus) -> AsyncIterator[LaneHandle]:
    """Puts the lane's depth back, however the block ends."""
    lane = LaneHandle(client, status)
    if status.method is None:
        yield lane
        return
    if status.method == Method.SUFFIX:  # Unlike the n-gram drafter, it ignores each trial's `cache_salt`.
        log.warning("If lane %s has --share-memory all, repeated prompts will flatter it", status.lane)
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
    setting = ["--weight", "1"] if depth is None else ["--depth", str(depth)]
    return [*_policy_command(client, lane), *setting]
