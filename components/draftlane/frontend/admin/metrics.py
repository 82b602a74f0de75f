"""A frontend's Prometheus metrics: its own, and those of every worker."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily as Counter
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.core import Metric

from draftlane.cluster.engine_metrics import LANE_LABELS, WORKER_LABELS, EngineMetrics
from draftlane.cluster.health import has_dropped_for_all
from draftlane.cluster.queues import TeamUsage
from draftlane.frontend.dispatch import RouteCounts
from draftlane.frontend.watcher import ClusterWatcher


@dataclass(frozen=True)
class FleetMetrics:
    """What has not been measured has no sample: it is never shown as zero."""

    watcher: ClusterWatcher
    routed: RouteCounts
    in_flight: int
    is_ready: bool
    teams: Mapping[str, TeamUsage]
    problems: Mapping[str, str]
    """With the keys, the certificate or the recording. Empty where all is well."""

    def render(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        yield from self._engines()
        yield from self._routing()
        yield self._speedup()
        yield self._desired_workers()
        yield from self._frontend()

    def _frontend(self) -> Iterator[Metric]:
        yield Gauge("draftlane_requests_in_flight", "Generation requests at this frontend", self.in_flight)
        yield Gauge("draftlane_ready", "1 while some model can serve", self.is_ready)
        failing = Gauge("draftlane_file_problem", "1 while it cannot be read or written", labels=["file"])
        for name in ("keys", "certificate", "recording"):
            failing.add_metric([name], bool(self.problems.get(name)))
        running = Gauge("draftlane_team_running_requests", "At all frontends", labels=["key_name"])
        waiting = Gauge("draftlane_team_waiting_requests", "In all frontends' queues", labels=["key_name"])
        for name, usage in self.teams.items():
            running.add_metric([name], usage.running)
            waiting.add_metric([name], usage.waiting)
        yield from (failing, running, waiting)

    def _routing(self) -> Iterator[Metric]:
        routed = Counter(
            "draftlane_routed_requests", "Requests sent to a lane", labels=[*LANE_LABELS, "reason"]
        )
        for labels, count in self.routed.items():
            routed.add_metric(labels, count)
        dropped = Gauge(
            "draftlane_acceptance_dropped", "1 if it has on all of a lane's workers", labels=LANE_LABELS
        )
        withdrawn = Gauge(
            "draftlane_worker_withdrawn", "1 while its acceptance keeps it out", labels=WORKER_LABELS
        )
        for workers in self.watcher.registry.reports().values():
            lane = workers[0].lane
            has_dropped = has_dropped_for_all([each.health for each in workers])
            dropped.add_metric([lane.model, lane.name], has_dropped)
            for each in workers:
                withdrawn.add_metric([lane.model, lane.name, each.worker], each.health.withdrawn)
        yield from (routed, dropped, withdrawn)

    def _speedup(self) -> Metric:
        meaning = "Decode speed over that without drafts, at the same load"
        gauge = Gauge("draftlane_speedup", meaning, labels=[*LANE_LABELS, "baseline"])
        speedups = self.watcher.speedups()
        for lane in self.watcher.registry.known_lanes():
            speedup = speedups.get(lane.address)
            if speedup and speedup.value is not None and speedup.baseline:
                gauge.add_metric([lane.model, lane.name, speedup.baseline], speedup.value)
        return gauge

    def _desired_workers(self) -> Metric:
        gauge = Gauge(
            "draftlane_desired_workers", "To meet the lane's targets", labels=[*LANE_LABELS, "role"]
        )
        for labels, count in self.watcher.planner.desired.items():
            gauge.add_metric(labels, count)
        return gauge

    def _engines(self) -> Iterator[Metric]:
        registry = self.watcher.registry
        in_lanes = [report for reports in registry.reports().values() for report in reports]
        return EngineMetrics([*in_lanes, *registry.prefill_reports()]).collect()
