"""The workers' reports as Prometheus metrics, under vLLM's names where it has one."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily as Counter
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.core import Metric

from draftlane.cluster.messages import EngineStats
from draftlane.frontend.directory import Directory
from draftlane.frontend.dispatch import RouteCounts

Family = type[Counter] | type[Gauge]

_VALUES: list[tuple[Family, str, str, Callable[[EngineStats], float | None]]] = [
    (Gauge, "vllm:num_requests_running", "Requests in the batch", lambda a: a.running),
    (Gauge, "vllm:num_requests_waiting", "Requests in the queue", lambda a: a.waiting),
    (Gauge, "vllm:kv_cache_usage_perc", "Share of the KV cache in use, 0 to 1", lambda a: a.kv_usage),
    (Counter, "vllm:prompt_tokens", "Prompt tokens", lambda a: a.prompt_tokens),
    (Counter, "vllm:prefix_cache_hits", "Prompt tokens found in the cache", lambda a: a.cached_prompt_tokens),
    (
        Counter,
        "vllm:external_prefix_cache_hits",
        "Prompt tokens received as KV",
        lambda a: a.transferred_prompt_tokens,
    ),
    (Counter, "vllm:generation_tokens", "Tokens generated", lambda a: a.generated_tokens),
    (Counter, "vllm:spec_decode_num_drafts", "Decode steps that verified a draft", lambda a: a.drafts),
    (Counter, "vllm:spec_decode_num_draft_tokens", "Draft tokens verified", lambda a: a.spec_decode.drafted),
    (
        Counter,
        "vllm:spec_decode_num_accepted_tokens",
        "Draft tokens accepted",
        lambda a: a.spec_decode.accepted,
    ),
    (
        Counter,
        "draftlane_decode_steps",
        "Decode steps, with or without a draft",
        lambda a: a.spec_decode.steps,
    ),
    (Gauge, "draftlane_depth", "Depth chosen", lambda a: a.governor.depth if a.governor else None),
    (
        Gauge,
        "draftlane_depth_ceiling",
        "Deepest allowed",
        lambda a: a.governor.ceiling if a.governor else None,
    ),
]

_SERIES: list[
    tuple[Family, str, str, str, Callable[[EngineStats], Iterable[tuple[object, float | None]]]]
] = [
    (
        Counter,
        "vllm:spec_decode_num_accepted_tokens_per_pos",
        "Draft tokens accepted at each position",
        "position",
        lambda a: enumerate(a.spec_decode.accepted_at),
    ),
    (
        Gauge,
        "draftlane_governor_mode",
        "1 for the mode that the governor is in",
        "mode",
        lambda a: [(a.governor.mode, 1)] if a.governor else (),
    ),
    (
        Gauge,
        "draftlane_estimated_acceptance",
        "Estimated chance that a draft is accepted at least to each position",
        "position",
        lambda a: enumerate(a.governor.acceptance) if a.governor else (),
    ),
    (
        Gauge,
        "draftlane_estimated_tokens_per_step",
        "Tokens that one request is expected to gain from a step at each depth",
        "depth",
        lambda a: [(each.depth, each.tokens_per_step) for each in a.governor.estimates] if a.governor else (),
    ),
    (
        Gauge,
        "draftlane_estimated_step_seconds",
        "Expected time of a step at each depth, under the present load",
        "depth",
        lambda a: [(each.depth, each.step_seconds) for each in a.governor.estimates] if a.governor else (),
    ),
]

_LABELS = ["model_name", "lane", "worker"]


@dataclass(frozen=True)
class FleetMetrics:
    """What has not been measured has no sample: it is never shown as zero."""

    directory: Directory
    routed: RouteCounts
    in_flight: int
    errors: Mapping[int, int]
    """By status."""

    def render(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        yield from self._engines()
        yield from self._routing()
        yield from self._edge()

    def _edge(self) -> Iterator[Metric]:
        errors = Counter(
            "draftlane_request_errors", "Requests that the edge refused or failed", labels=["status"]
        )
        zeros = dict.fromkeys((429, 500, 502, 503), 0)  # A rate needs them.
        for status, count in {**zeros, **self.errors}.items():
            errors.add_metric([str(status)], count)
        yield errors
        yield Gauge("draftlane_requests_in_flight", "Generation requests at this frontend", self.in_flight)
        yield Gauge("draftlane_ready", "1 while some model can serve", self.directory.is_ready())

    def _routing(self) -> Iterator[Metric]:
        routed = Counter(
            "draftlane_routed_requests", "Requests sent to a lane", labels=[*_LABELS[:2], "reason"]
        )
        for labels, count in self.routed.items():
            routed.add_metric(labels, count)
        dropped = Gauge(
            "draftlane_acceptance_dropped", "1 if it has on all of a lane's workers", labels=_LABELS[:2]
        )
        withdrawn = Gauge("draftlane_worker_withdrawn", "1 while its acceptance keeps it out", labels=_LABELS)
        for address, workers in self.directory.reports().items():
            lane = workers[0].lane
            dropped.add_metric([lane.model, lane.name], address in self.directory.alerts)
            for each in workers:
                withdrawn.add_metric([lane.model, lane.name, each.worker], each.health.withdrawn)
        yield from (routed, dropped, withdrawn)

    def _engines(self) -> Iterator[Metric]:
        reports = [report for lane in self.directory.reports().values() for report in lane]
        workers = [([each.lane.model, each.lane.name, each.worker], each.stats) for each in reports]
        workers += [
            ([each.model, "prefill", each.worker], each.stats) for each in self.directory.prefill_reports()
        ]
        for kind, name, meaning, read in _VALUES:
            family = kind(name, meaning, labels=_LABELS)
            for labels, activity in workers:
                if (value := read(activity)) is not None:
                    family.add_metric(labels, value)
            yield family
        for kind, name, meaning, label, read_series in _SERIES:
            family = kind(name, meaning, labels=[*_LABELS, label])
            for labels, activity in workers:
                for key, value in read_series(activity):
                    if value is not None:
                        family.add_metric([*labels, str(key)], value)
            yield family
