"""The workers' reports as Prometheus metrics, under vLLM's names where it has one."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily as Counter
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.core import Metric

from draftlane.cluster.health import has_dropped_for_all
from draftlane.cluster.messages import EngineStats
from draftlane.frontend.dispatch import RouteCounts
from draftlane.frontend.watcher import ClusterWatcher
from draftlane.speculation.depth import GovernorState

_LANE_LABELS = ["model_name", "lane"]
_WORKER_LABELS = [*_LANE_LABELS, "worker"]

_COUNTERS = {
    "vllm:prompt_tokens": "Prompt tokens",
    "vllm:prefix_cache_hits": "Prompt tokens found in the cache",
    "vllm:external_prefix_cache_hits": "Prompt tokens received as KV",
    "vllm:generation_tokens": "Tokens generated",
    "vllm:spec_decode_num_drafts": "Decode steps that verified a draft",
    "vllm:spec_decode_num_draft_tokens": "Draft tokens verified",
    "vllm:spec_decode_num_accepted_tokens": "Draft tokens accepted",
    "vllm:spec_decode_num_accepted_tokens_per_pos": "Draft tokens accepted at each position",
    "draftlane_draft_tokens": "Draft tokens verified, by the drafter that proposed them",
    "draftlane_accepted_tokens": "Draft tokens accepted, by the drafter that proposed them",
    "draftlane_decode_steps": "Decode steps, with or without a draft",
}
_GAUGES = {
    "vllm:num_requests_running": "Requests in the batch",
    "vllm:num_requests_waiting": "Requests in the queue",
    "vllm:kv_cache_usage_perc": "Share of the KV cache in use, 0 to 1",
    "draftlane_depth": "Depth chosen",
    "draftlane_depth_ceiling": "Deepest allowed",
    "draftlane_governor_mode": "1 for the mode that the governor is in",
    "draftlane_estimated_acceptance": "Estimated chance that a draft is accepted at least to each position",
    "draftlane_estimated_tokens_per_step": "Tokens that a request can expect from a step at each depth",
    "draftlane_estimated_step_seconds": "Expected time of a step at each depth, under the present load",
}

Sample = tuple[str, float | None, Mapping[str, object]]
"""A metric's name, its value if that has been measured, and its labels beside the worker's."""


def _engine_samples(stats: EngineStats) -> Iterator[Sample]:
    yield "vllm:num_requests_running", stats.running, {}
    yield "vllm:num_requests_waiting", stats.waiting, {}
    yield "vllm:kv_cache_usage_perc", stats.kv_usage, {}
    yield "vllm:prompt_tokens", stats.prompt_tokens, {}
    yield "vllm:prefix_cache_hits", stats.cached_prompt_tokens, {}
    yield "vllm:external_prefix_cache_hits", stats.transferred_prompt_tokens, {}
    yield "vllm:generation_tokens", stats.generated_tokens, {}
    yield "vllm:spec_decode_num_drafts", stats.drafts, {}
    yield "vllm:spec_decode_num_draft_tokens", stats.spec_decode.drafted, {}
    yield "vllm:spec_decode_num_accepted_tokens", stats.spec_decode.accepted, {}
    yield "draftlane_decode_steps", stats.spec_decode.steps, {}
    for position, count in enumerate(stats.spec_decode.accepted_at):
        yield "vllm:spec_decode_num_accepted_tokens_per_pos", count, {"position": position}
    for source, counts in stats.spec_decode.by_source.items():
        yield "draftlane_draft_tokens", counts.drafted, {"source": source}
        yield "draftlane_accepted_tokens", counts.accepted, {"source": source}
    if stats.governor is not None:
        yield from _governor_samples(stats.governor)


def _governor_samples(governor: GovernorState) -> Iterator[Sample]:
    yield "draftlane_depth", governor.depth, {}
    yield "draftlane_depth_ceiling", governor.ceiling, {}
    yield "draftlane_governor_mode", 1, {"mode": governor.mode}
    for position, chance in enumerate(governor.acceptance):
        yield "draftlane_estimated_acceptance", chance, {"position": position}
    for estimate in governor.estimates:
        yield "draftlane_estimated_tokens_per_step", estimate.tokens_per_step, {"depth": estimate.depth}
        yield "draftlane_estimated_step_seconds", estimate.step_seconds, {"depth": estimate.depth}


@dataclass(frozen=True)
class FleetMetrics:
    """What has not been measured has no sample: it is never shown as zero."""

    watcher: ClusterWatcher
    routed: RouteCounts
    in_flight: int
    errors: Mapping[int, int]
    """By status."""

    def render(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        yield from self._engines()
        yield from self._routing()
        yield from self._frontend()

    def _frontend(self) -> Iterator[Metric]:
        errors = Counter(
            "draftlane_request_errors", "Requests that the frontend refused or failed", labels=["status"]
        )
        zeros = dict.fromkeys((429, 500, 502, 503), 0)  # A rate needs them.
        for status, count in {**zeros, **self.errors}.items():
            errors.add_metric([str(status)], count)
        yield errors
        yield Gauge("draftlane_requests_in_flight", "Generation requests at this frontend", self.in_flight)
        yield Gauge("draftlane_ready", "1 while some model can serve", self.watcher.is_ready())

    def _routing(self) -> Iterator[Metric]:
        routed = Counter(
            "draftlane_routed_requests", "Requests sent to a lane", labels=[*_LANE_LABELS, "reason"]
        )
        for labels, count in self.routed.items():
            routed.add_metric(labels, count)
        dropped = Gauge(
            "draftlane_acceptance_dropped", "1 if it has on all of a lane's workers", labels=_LANE_LABELS
        )
        withdrawn = Gauge(
            "draftlane_worker_withdrawn", "1 while its acceptance keeps it out", labels=_WORKER_LABELS
        )
        for workers in self.watcher.registry.reports().values():
            lane = workers[0].lane
            has_dropped = has_dropped_for_all([each.health for each in workers])
            dropped.add_metric([lane.model, lane.name], has_dropped)
            for each in workers:
                withdrawn.add_metric([lane.model, lane.name, each.worker], each.health.withdrawn)
        yield from (routed, dropped, withdrawn)

    def _engines(self) -> Iterator[Metric]:
        families: dict[str, Metric] = {name: Counter(name, meaning) for name, meaning in _COUNTERS.items()}
        families |= {name: Gauge(name, meaning) for name, meaning in _GAUGES.items()}
        for worker, stats in self._workers():
            for name, value, more in _engine_samples(stats):
                if value is not None:
                    labels = dict(zip(_WORKER_LABELS, worker, strict=True))
                    labels |= {label: str(key) for label, key in more.items()}
                    families[name].add_sample(f"{name}_total" if name in _COUNTERS else name, labels, value)
        yield from families.values()

    def _workers(self) -> Iterator[tuple[list[str], EngineStats]]:
        """The values of each one's labels, and its engine's figures."""
        for reports in self.watcher.registry.reports().values():
            for report in reports:
                yield [report.lane.model, report.lane.name, report.worker], report.stats
        for prefill in self.watcher.registry.prefill_reports():
            yield [prefill.model, "prefill", prefill.worker], prefill.stats
