"""The routes behind `draftlane policy`."""

from collections.abc import Iterable
from typing import Literal

from pydantic import NonNegativeInt, ValidationError

from draftlane.cluster.messages import Lane, WorkerReport
from draftlane.cluster.policy import LanePolicy, PolicyStore, Seconds
from draftlane.cluster.status import Depth, PolicyStatus
from draftlane.errors import DraftlaneError
from draftlane.frontend.http.body import parse_object
from draftlane.frontend.http.errors import ApiError
from draftlane.frontend.http.exchange import Exchange
from draftlane.frontend.http.limits import Limits
from draftlane.frontend.http.schema import Share, Strict
from draftlane.frontend.watcher import ClusterWatcher
from draftlane.router.filter import is_called

_BODY_BYTES = 2**16


class PolicyChange(Strict):
    """A setting that is left out stays as it is. Null takes it back to what the workers were started with."""

    model: str | None = None
    lane: str | None = None
    depth: NonNegativeInt | Literal["auto"] | None = None
    max_depth: NonNegativeInt | None = None
    weight: Share | None = None
    ttft_seconds: Seconds | None = None
    tpot_seconds: Seconds | None = None

    def is_for(self, lane: Lane) -> bool:
        if self.model not in (None, lane.model):
            return False
        return is_called(lane, self.lane) if self.lane else lane.method is not None

    def applied_to(self, policy: LanePolicy) -> LanePolicy:
        changes = self.model_dump(include=self.model_fields_set - {"model", "lane"})
        if "depth" in changes:
            changes |= {"auto": self.depth == "auto", "depth": None if self.depth == "auto" else self.depth}
        return policy.model_copy(update=changes)


class PolicyRoutes:
    def __init__(self, watcher: ClusterWatcher, policies: PolicyStore) -> None:
        self._registry, self._history, self._policies = watcher.registry, watcher.history, policies

    async def get(self, exchange: Exchange) -> None:
        stored = await self._stored()
        blank = LanePolicy().model_dump()
        lanes = self._lanes(address for address, policy in stored.items() if policy.model_dump() != blank)
        policies = [self._status(lane, stored.get(lane.address, LanePolicy())) for lane in lanes]
        await exchange.respond_json({"lanes": policies})

    async def patch(self, exchange: Exchange) -> None:
        try:
            change = PolicyChange.model_validate(parse_object(await exchange.body(_BODY_BYTES), Limits()))
        except ValidationError as error:
            raise ApiError.from_validation(error) from None
        lane = await self._addressed(change)

        def apply(present: LanePolicy) -> LanePolicy:
            changed = change.applied_to(present)
            _check(changed, lane, self._registry.reports().get(lane.address, []))
            return changed

        try:
            policy = await self._policies.update(lane, apply)
        except DraftlaneError as error:
            raise ApiError(503, str(error)) from None
        await exchange.respond_json({"lanes": [self._status(lane, policy)]})

    async def _addressed(self, change: PolicyChange) -> Lane:
        """A lane without a worker answers only to its full name, and only if no running lane does."""
        lanes = self._registry.known_lanes()
        named = [lane for lane in lanes if change.is_for(lane)]
        if not named:
            lanes = self._lanes(await self._stored())
            named = [lane for lane in lanes if change.is_for(lane) and lane.name == change.lane]
        if len(named) != 1:
            choices = ", ".join(f"{lane.name} of {lane.model}" for lane in named or lanes) or "none"
            problem = "Several lanes match" if named else "No speculating lane matches"
            message = f"{problem}. Name the lane, and the model if need be. Lanes: {choices}."
            raise ApiError(400, message, "lane")
        return named[0]

    async def _stored(self) -> dict[str, LanePolicy]:
        try:
            return await self._policies.stored()
        except DraftlaneError as error:
            raise ApiError(503, str(error)) from None

    def _lanes(self, stored: Iterable[str]) -> list[Lane]:
        """Those with workers, then those that had some lately, then those that only have a policy."""
        lanes = {lane.address: lane for lane in self._registry.known_lanes()}
        for address, history in self._history.lanes.items():
            lanes.setdefault(address, history.last_report.lane)
        for address in stored:
            model, _, name = address.rpartition("@")
            lanes.setdefault(address, Lane(model=model, name=name, method="unknown", context_length=0))
        return list(lanes.values())

    def _status(self, lane: Lane, policy: LanePolicy) -> PolicyStatus:
        depth: Depth | None = "auto" if policy.auto else policy.depth
        ready = lane.address in self._registry.reachable
        targets = policy.ttft_seconds, policy.tpot_seconds
        return PolicyStatus(lane.model, lane.name, depth, policy.max_depth, policy.weight, *targets, ready)


def _check(policy: LanePolicy, lane: Lane, workers: list[WorkerReport]) -> None:
    """Refuse what the workers would not do."""
    if (policy.ttft_seconds is None) != (policy.tpot_seconds is None):
        raise ApiError(400, "A lane is sized for both targets. Give --ttft and --tpot.", "ttft_seconds")
    sets_depth = policy.auto or policy.depth is not None or policy.max_depth is not None
    if lane.method is None and sets_depth:
        raise ApiError(400, f"Lane {lane.name} has no drafter, so it has no depth.", "lane")
    if lane.sets_own_depth and sets_depth:
        message = f"Lane {lane.name} runs on another engine, which sets its own depth."
        raise ApiError(400, f"{message} Change the depth in the upstream worker's flags.", "depth")
    if policy.depth is not None and policy.max_depth is not None and policy.depth > policy.max_depth:
        raise ApiError(
            400, f"Depth {policy.depth} is above the ceiling of {policy.max_depth}. Change one.", "depth"
        )
    for worker in workers:
        for field, value in (("depth", policy.depth), ("max_depth", policy.max_depth)):
            if value is not None and value > worker.max_depth:
                message = f"Lane {lane.name} was built for depths up to {worker.max_depth}."
                raise ApiError(400, f"{message} Restart it with `--max-depth {value}` to go deeper.", field)
