"""Workers' reports as Prometheus metrics, under vLLM's names where it has one.

A frontend shows them for every worker, and a worker shows its own.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from prometheus_client.core import CounterMetricFamily as Counter
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.core import HistogramMetricFamily, Metric

from draftlane.cluster.messages import EngineStats, PrefillReport, WorkerReport
from draftlane.cluster.request_stats import HISTOGRAMS
from draftlane.speculation.depth import GovernorState

LANE_LABELS = ["model_name", "lane"]
WORKER_LABELS = [*LANE_LABELS, "worker"]

_COUNTERS = {
    "vllm:prompt_tokens": "Prompt tokens",
    "vllm:prompt_tokens_by_source": "Prompt tokens, by where their KV came from",
    "vllm:prompt_tokens_cached": "Prompt tokens that were not computed",
    "vllm:prefix_cache_queries": "Prompt tokens looked up in the cache",
    "vllm:external_prefix_cache_queries": "Prompt tokens not found in the cache",
    "vllm:num_preemptions": "Requests taken out of the batch for lack of KV cache",
    "vllm:request_success": "Choices that have ended",
    "vllm:prefix_cache_hits": "Prompt tokens found in the cache",
    "vllm:external_prefix_cache_hits": "Prompt tokens received as KV, or loaded from where it was offloaded",
    "vllm:generation_tokens": "Tokens generated",
    "vllm:spec_decode_num_drafts": "Decode steps that verified a draft",
    "vllm:spec_decode_num_draft_tokens": "Draft tokens verified",
    "vllm:spec_decode_num_accepted_tokens": "Draft tokens accepted",
    "vllm:spec_decode_num_accepted_tokens_per_pos": "Draft tokens accepted at each position",
    "draftlane_draft_tokens": "Draft tokens verified, by the drafter that proposed them",
    "draftlane_accepted_tokens": "Draft tokens accepted, by the drafter that proposed them",
    "draftlane_prefills": "Requests, by where the prompt ran: on this worker or on a prefill worker",
    "draftlane_decode_steps": "Decode steps, with or without a draft",
}
_GAUGES = {
    "vllm:num_requests_running": "Requests in the batch",
    "vllm:num_requests_waiting": "Requests in its queue, and its part of those in the frontends'",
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
    yield "vllm:num_requests_waiting", stats.queued, {}
    yield "vllm:kv_cache_usage_perc", stats.kv_usage, {}
    yield "vllm:num_preemptions", stats.preemptions, {}
    yield from _prompt_samples(stats)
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
    if stats.requests is not None:
        for reason, count in stats.requests.finished.items():
            yield "vllm:request_success", count, {"finished_reason": reason}
        for place, count in stats.requests.prefills.items():
            yield "draftlane_prefills", count, {"where": place}
    if stats.governor is not None:
        yield from _governor_samples(stats.governor)


def _prompt_samples(stats: EngineStats) -> Iterator[Sample]:
    total, cached, received = stats.prompt_tokens, stats.cached_prompt_tokens, stats.transferred_prompt_tokens
    yield "vllm:prompt_tokens", total, {}
    yield "vllm:prompt_tokens_cached", cached + received, {}
    yield "vllm:prompt_tokens_by_source", total - cached - received, {"source": "local_compute"}
    yield "vllm:prompt_tokens_by_source", cached, {"source": "local_cache_hit"}
    yield "vllm:prompt_tokens_by_source", received, {"source": "external_kv_transfer"}
    yield "vllm:prefix_cache_queries", total, {}
    yield "vllm:prefix_cache_hits", cached, {}
    yield "vllm:external_prefix_cache_queries", total - cached, {}
    yield "vllm:external_prefix_cache_hits", received, {}


def _governor_samples(governor: GovernorState) -> Iterator[Sample]:
    yield "draftlane_depth", governor.depth, {}
    yield "draftlane_depth_ceiling", governor.ceiling, {}
    yield "draftlane_governor_mode", 1, {"mode": governor.mode}
    for position, chance in enumerate(governor.acceptance):
        yield "draftlane_estimated_acceptance", chance, {"position": position}
    for estimate in governor.estimates:
        yield "draftlane_estimated_tokens_per_step", estimate.tokens_per_step, {"depth": estimate.depth}
        yield "draftlane_estimated_step_seconds", estimate.step_seconds, {"depth": estimate.depth}


def _le(bound: float) -> str:
    return "+Inf" if math.isinf(bound) else str(float(bound))


def _worker_labels(report: WorkerReport | PrefillReport) -> dict[str, str]:
    if isinstance(report, PrefillReport):
        values = [report.model, "prefill", report.worker]
    else:
        values = [report.lane.model, report.lane.name, report.worker]
    return dict(zip(WORKER_LABELS, values, strict=True))


@dataclass(frozen=True)
class EngineMetrics:
    reports: Sequence[WorkerReport | PrefillReport]

    def collect(self) -> Iterator[Metric]:
        families: dict[str, Metric] = {name: Counter(name, meaning) for name, meaning in _COUNTERS.items()}
        families |= {name: Gauge(name, meaning) for name, meaning in _GAUGES.items()}
        for report in self.reports:
            for name, value, more in _engine_samples(report.stats):
                if value is not None:
                    labels = _worker_labels(report) | {label: str(key) for label, key in more.items()}
                    families[name].add_sample(f"{name}_total" if name in _COUNTERS else name, labels, value)
        yield from families.values()
        yield from map(self._histogram, HISTOGRAMS)

    def _histogram(self, name: str) -> Metric:
        bounds, meaning = HISTOGRAMS[name]
        family = HistogramMetricFamily(f"vllm:{name}", meaning, labels=WORKER_LABELS)
        for report in self.reports:
            requests = report.stats.requests
            if isinstance(report, WorkerReport) and requests is not None and name in requests.histograms:
                histogram = requests.histograms[name]
                buckets = [(_le(bound), count) for bound, count in histogram.buckets(bounds)]
                family.add_metric(list(_worker_labels(report).values()), buckets, histogram.total)
        return family
