"""The routes behind `draftlane policy`."""

from typing import Literal

from pydantic import NonNegativeInt, ValidationError

from draftlane.cluster.messages import Lane, WorkerReport
from draftlane.cluster.policy import LanePolicy, PolicyStore
from draftlane.cluster.status import Depth, PolicyStatus
from draftlane.errors import DraftlaneError
from draftlane.frontend.http.body import parse_object
from draftlane.frontend.http.errors import ApiError
from draftlane.frontend.http.exchange import Exchange
from draftlane.frontend.http.limits import Limits
from draftlane.frontend.http.schema import Share, Strict
from draftlane.frontend.registry import LaneRegistry
from draftlane.router.filter import is_called

_BODY_BYTES = 2**16


class PolicyChange(Strict):
    """A setting that is left out stays as it is. Null takes it back to what the workers were started with."""

    model: str | None = None
    lane: str | None = None
    depth: NonNegativeInt | Literal["auto"] | None = None
    max_depth: NonNegativeInt | None = None
    weight: Share | None = None

    def applied_to(self, policy: LanePolicy) -> LanePolicy:
        changes = self.model_dump(include=self.model_fields_set & {"depth", "max_depth", "weight"})
        if "depth" in changes:
            changes |= {"auto": self.depth == "auto", "depth": None if self.depth == "auto" else self.depth}
        return policy.model_copy(update=changes)


class PolicyRoutes:
    def __init__(self, registry: LaneRegistry, policies: PolicyStore) -> None:
        self._registry, self._policies = registry, policies

    async def get(self, exchange: Exchange) -> None:
        try:
            lanes = [_policy_status(lane, await self._policies.get(lane)) for lane in self._registry.lanes]
        except DraftlaneError as error:
            raise ApiError(503, str(error)) from None
        await exchange.respond_json({"lanes": lanes})

    async def patch(self, exchange: Exchange) -> None:
        try:
            change = PolicyChange.model_validate(parse_object(await exchange.body(_BODY_BYTES), Limits()))
        except ValidationError as error:
            raise ApiError.from_validation(error) from None
        lane = _addressed(change, self._registry.lanes)

        def apply(present: LanePolicy) -> LanePolicy:
            changed = change.applied_to(present)
            _check(changed, lane, self._registry.reports().get(lane.address, []))
            return changed

        try:
            policy = await self._policies.update(lane, apply)
        except DraftlaneError as error:
            raise ApiError(503, str(error)) from None
        await exchange.respond_json({"lanes": [_policy_status(lane, policy)]})


def _addressed(change: PolicyChange, lanes: list[Lane]) -> Lane:
    named = [lane for lane in lanes if change.model in (None, lane.model)]
    if change.lane:
        named = [lane for lane in named if is_called(lane, change.lane)]
    else:
        named = [lane for lane in named if lane.method]
    if len(named) != 1:
        choices = ", ".join(f"{lane.name} of {lane.model}" for lane in named or lanes) or "none"
        problem = "Several lanes match" if named else "No speculating lane matches"
        raise ApiError(400, f"{problem}. Name the lane, and the model if need be. Lanes: {choices}.", "lane")
    return named[0]


def _check(policy: LanePolicy, lane: Lane, workers: list[WorkerReport]) -> None:
    """Refuse what the workers would not do."""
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


def _policy_status(lane: Lane, policy: LanePolicy) -> PolicyStatus:
    depth: Depth | None = "auto" if policy.auto else policy.depth
    return PolicyStatus(lane.model, lane.name, depth, policy.max_depth, policy.weight)
