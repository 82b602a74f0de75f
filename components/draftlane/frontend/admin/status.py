"""The answer to `draftlane status`. It has types of its own, so that internal messages can change."""

import time
from typing import Any
from urllib.parse import parse_qsl

import msgspec

from draftlane import __version__
from draftlane.cluster.messages import Lane, PrefillReport, WorkerReport
from draftlane.cluster.queues import TeamUsage
from draftlane.cluster.status import (
    GovernorStatus,
    LaneStatus,
    PrefillWorkerStatus,
    SpeculationStatus,
    Status,
    TeamStatus,
    WindowStatus,
    WorkerPolicyStatus,
    WorkerStatus,
)
from draftlane.frontend.alerts import fleet_alerts
from draftlane.frontend.dispatch import RouteCounts
from draftlane.frontend.history import HISTORY_SECONDS
from draftlane.frontend.http.errors import ApiError
from draftlane.frontend.speedup import speedup
from draftlane.frontend.watcher import ClusterWatcher
from draftlane.frontend.window import WINDOW_SECONDS, Window
from draftlane.speculation.stats import SpecDecodeStats


def since_of(query: bytes) -> int | None:
    text = dict(parse_qsl(query.decode("latin-1"), keep_blank_values=True)).get("since")
    if text is None:
        return None
    if not text.isdecimal() or not WINDOW_SECONDS <= float(text) <= HISTORY_SECONDS:
        limits = f"from {WINDOW_SECONDS:g} to {HISTORY_SECONDS}, which is 24 hours"
        raise ApiError(400, f"`since` must be a whole number of seconds {limits}.", "since")
    return int(float(text))


def status(watcher: ClusterWatcher, routed: RouteCounts, since: int | None) -> Status:
    """With `since`, lanes' figures are of that many seconds, and lanes that left in them are listed too."""
    registry, now = watcher.registry, time.monotonic()
    reports, lanes = registry.reports(), registry.known_lanes()
    prefill = sorted(registry.prefill_reports(), key=lambda report: report.worker)
    ready = {lane.address for lane in registry.lanes}
    listed, past = {lane.address: lane for lane in lanes}, {}
    for address, history in watcher.history.lanes.items():
        if since and (window := history.window(since, now)):
            listed.setdefault(address, history.last_report.lane)
            past[address] = ([history.last_report], window)

    def figures(workers: list[WorkerReport], window: Window | None) -> dict[str, Any]:
        """The fields that a lane and a worker have in common."""
        measured = speedup(workers, window, reports)
        return {
            "window": _window(window) if window else None,
            "speedup": _rounded(measured.value),
            "speedup_baseline": measured.baseline,
            "speedup_unknown": measured.unknown,
        }

    def lane_status(lane: Lane) -> LaneStatus:
        workers = sorted(reports.get(lane.address, []), key=lambda report: report.worker)
        measured_by, window = past.get(lane.address) or (workers, watcher.recent.window(workers))
        return LaneStatus(
            model=lane.model,
            lane=lane.name,
            role="decode" if lane.kv else "agg",
            method=lane.method,
            drafter=lane.drafter,
            context_length=lane.context_length,
            refuses=sorted(lane.refuses),
            weight=lane.weight,
            speculation=_speculation(sum((each.stats.spec_decode for each in workers), SpecDecodeStats())),
            workers=[_worker(each, figures([each], watcher.recent.window([each]))) for each in workers],
            ready=lane.address in ready,
            alert=watcher.alerts.get(lane.address),
            routed=_routed_to(lane, routed),
            prefill_workers=registry.prefill_workers_of(lane),
            **figures(measured_by, window),
        )

    lost = watcher.lost_workers.status(now)
    return Status(
        ready=watcher.is_ready(),
        lanes=[lane_status(lane) for lane in listed.values()],
        prefill_workers=[_prefill_worker(each, lanes) for each in prefill],
        lost_workers=lost,
        nats_connected=watcher.bus_connected,
        alerts=[*fleet_alerts(watcher.bus_connected, lost), *watcher.roster.alerts()],
        version=__version__,
        components=watcher.roster.components(),
    )


def team_status(name: str, usage: TeamUsage) -> TeamStatus:
    return TeamStatus(name, usage.running, usage.waiting, usage.requests, usage.tokens, usage.refused)


def _routed_to(lane: Lane, routed: RouteCounts) -> dict[str, int]:
    return {
        reason: count
        for (model, name, reason), count in routed.items()
        if (model, name) == (lane.model, lane.name)
    }


def _worker(report: WorkerReport, figures: dict[str, Any]) -> WorkerStatus:
    stats = report.stats
    return WorkerStatus(
        id=report.worker,
        engine=report.engine,
        running=stats.running,
        waiting=stats.queued,
        kv_usage=stats.kv_usage,
        prompt_tokens=stats.prompt_tokens,
        cached_prompt_tokens=stats.cached_prompt_tokens,
        transferred_prompt_tokens=stats.transferred_prompt_tokens,
        generated_tokens=stats.generated_tokens,
        governor=msgspec.convert(stats.governor, GovernorStatus | None, from_attributes=True),
        speculation=_speculation(stats.spec_decode),
        policy=WorkerPolicyStatus(report.policy.depth, report.policy.max_depth),
        withdrawn=report.health.withdrawn,
        setup=report.setup,
        host=report.host,
        version=report.version,
        engine_version=report.engine_version or None,
        **figures,
    )


def _window(window: Window) -> WindowStatus:
    stats, steps = window.spec_decode, window.steps
    return WindowStatus(
        seconds=round(window.seconds, 1),
        tokens_per_second=round(window.tokens_per_second, 1),
        time_to_first_token_seconds=_rounded(window.first_token_seconds.value),
        time_per_output_token_seconds=_rounded(window.output_token_seconds.value),
        tokens_per_step=_rounded(stats.mean_accepted_length) if stats.steps else None,
        per_position=[share for share in stats.per_position if share],
        timed_share=_rounded(steps.timed_steps / steps.steps) if steps.steps else None,
    )


def _rounded(value: float | None) -> float | None:
    """To four significant digits."""
    return None if value is None else float(f"{value:.4g}")


def _speculation(stats: SpecDecodeStats) -> SpeculationStatus:
    return msgspec.convert(stats.summary(), SpeculationStatus)


def _prefill_worker(report: PrefillReport, lanes: list[Lane]) -> PrefillWorkerStatus:
    mismatches = {
        lane.name: report.kv.mismatches(lane.kv) for lane in lanes if lane.model == report.model and lane.kv
    }
    return PrefillWorkerStatus(
        id=report.worker,
        engine=report.engine,
        model=report.model,
        running=report.stats.running,
        waiting=report.stats.queued,
        kv_usage=report.stats.kv_usage,
        prompt_tokens=report.stats.prompt_tokens,
        lanes=[name for name in report.lanes if name in mismatches],
        unpaired={name: fields for name, fields in mismatches.items() if fields and name not in report.lanes},
        host=report.host,
        version=report.version,
        engine_version=report.engine_version or None,
    )
