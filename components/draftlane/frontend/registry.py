"""The lanes and workers that a frontend knows of. Pure: the caller supplies the clock."""

from collections.abc import Callable, Sequence, Set

from draftlane.cluster.messages import Lane, PrefillReport, WorkerReport
from draftlane.cluster.registry import WorkerRegistry, by_lane
from draftlane.frontend.http.errors import ApiError
from draftlane.frontend.teams.team import Team

ANY_TEAM = Team()


class LaneRegistry:
    """Workers' reports say what a lane is, and the pipeline says whether it can be reached.

    A lane outlives its reports for as long as it can be reached, so requests flow without NATS.
    """

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._workers: WorkerRegistry[WorkerReport] = WorkerRegistry()
        self._prefill_workers: WorkerRegistry[PrefillReport] = WorkerRegistry()
        self._lanes: dict[str, Lane] = {}
        self._models_seen: set[str] = set()
        self.reachable: Set[str] = frozenset()
        """The addresses of the lanes that can serve."""

    def on_report(self, report: WorkerReport) -> None:
        self._workers.on_report(report, self._clock())
        lane = report.lane
        if self._lanes.get(lane.address, lane) != lane:
            lane = _as_all_offer_it(lane, self.reports().get(lane.address, ()))
        self._lanes[lane.address] = lane
        self._models_seen.update(lane.model_names)

    def on_prefill_report(self, report: PrefillReport) -> None:
        self._prefill_workers.on_report(report, self._clock())

    def set_reachable(self, addresses: Set[str]) -> None:
        """Forgets the lanes that neither report nor can be reached."""
        alive = addresses | self.reports().keys()
        self._lanes = {address: lane for address, lane in self._lanes.items() if address in alive}
        self.reachable = addresses & self._lanes.keys()

    def forget(self, lease: int) -> str:
        """Returns the worker's name."""
        return self._workers.remove(lease) or self._prefill_workers.remove(lease) or f"{lease:x}"

    def reports(self) -> dict[str, list[WorkerReport]]:
        """By lane address."""
        return by_lane(self._workers.live(self._clock()))

    def prefill_reports(self) -> list[PrefillReport]:
        return self._prefill_workers.live(self._clock())

    def prefill_workers_of(self, lane: Lane) -> list[str]:
        return sorted(report.worker for report in self.prefill_reports() if report.serves(lane))

    def leases_reported_since(self, moment: float) -> set[int]:
        reports = [*self._workers.reported_since(moment), *self._prefill_workers.reported_since(moment)]
        return {report.lease for report in reports}

    @property
    def lanes(self) -> list[Lane]:
        """Those that can serve."""
        return [lane for lane in self.known_lanes() if lane.address in self.reachable]

    def known_lanes(self) -> list[Lane]:
        """Also those that cannot serve yet, such as a decode lane that waits for a prefill worker."""
        return [lane for _, lane in sorted(self._lanes.items())]

    def reporting_lanes(self) -> list[Lane]:
        return [workers[0].lane for workers in self.reports().values()]

    def models(self, team: Team = ANY_TEAM) -> list[str]:
        return sorted({lane.model for lane in self.lanes if team.may_ask_for(lane.model, lane)})

    def model_names(self, team: Team = ANY_TEAM) -> list[str]:
        """All that it may ask for: each model, and then its other names and its adapters."""
        names = (name for lane in self.lanes for name in lane.model_names if team.may_ask_for(name, lane))
        return list(dict.fromkeys(names))

    def lanes_of(self, model: str, team: Team = ANY_TEAM) -> list[Lane]:
        """Those of one model that answer to this name. Never empty: it raises the error for the client."""
        lanes = [lane for lane in self.lanes if model in lane.model_names and team.may_ask_for(model, lane)]
        if lanes:
            models = [lane.model for lane in lanes]
            meant = model if model in models else models[0]
            if lanes := [lane for lane in lanes if lane.model == meant and team.may_use(lane)]:
                return lanes
            allowed = ", ".join(team.lanes or ())
            raise ApiError(
                503, f"No lane of `{model}` that this key may use is ready. It may use: {allowed}."
            )
        is_allowed = team.models is None or model in team.models
        if (is_allowed and model in self._models_seen) or not self.lanes:
            raise ApiError(503, f"No worker of `{model}` is ready. Try again when /health answers 200.")
        message = f"The model `{model}` does not exist. Served here: {', '.join(self.model_names(team))}."
        raise ApiError(404, message, "model", "model_not_found")

    def has_worker(self, model: str) -> bool:
        """It has a worker that is alive, as while that registers again."""
        return any(model in lane.model_names for lane in self.reporting_lanes())


def _as_all_offer_it(latest: Lane, workers: Sequence[WorkerReport]) -> Lane:
    """A lane's name does not cover all of it, and the rest must not depend on who reported last.

    Any worker can answer to an alias, and images go by their taint. But a request may go to any worker, so it
    must fit them all. The first worker settles what is left, such as the flags for the API server.
    """
    lanes = [worker.lane for worker in sorted(workers, key=lambda worker: worker.worker)] or [latest]
    images = [lane.images for lane in lanes if lane.images]
    combined = {
        "weight": latest.weight,
        "aliases": tuple(dict.fromkeys(alias for lane in lanes for alias in lane.aliases)),
        "images": max(images, key=lambda support: support.limit, default=None),
        "uses_prediction": any(lane.uses_prediction for lane in lanes),
        "context_length": min(lane.context_length for lane in lanes),
        "refuses": frozenset(field for lane in lanes for field in lane.refuses),
        "undrafted": frozenset(field for lane in lanes for field in lane.undrafted),
    }
    return lanes[0].model_copy(update=combined)
