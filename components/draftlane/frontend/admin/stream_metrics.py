"""What the frontend measures of prompts and streams. The latencies have Dynamo's names and buckets."""

import logging
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from draftlane.cluster.messages import Lane
from draftlane.cluster.request_stats import Histogram
from draftlane.frontend.http.record import RequestRecord

log = logging.getLogger(__name__)

MAX_IGNORED_NAMES = 100
"""For each key's name. Any more are counted as `other`, since clients choose them."""

_PREFIX = "dynamo_frontend_"
_FIRST, _LATER, _PROMPT = (
    "time_to_first_token_seconds",
    "inter_token_latency_seconds",
    "input_sequence_tokens",
)
_RENDERING = "tokenizer_latency_ms"
_STALLS = (2.3, 4.1, 7.4, 13, 24, 44, 80)
_HISTOGRAMS: dict[str, tuple[str, str, Sequence[float]]] = {
    _FIRST: (
        "Time to the first token",
        "model",
        (0, 0.0022, 0.0047, 0.01, 0.022, 0.047, 0.1, 0.22, 0.47, 1, 2.2, 4.7, 10, 22, 48, 100, 220, 480),
    ),
    _LATER: (
        "Time for each later token",
        "model",
        (0, 0.0018, 0.0033, 0.0059, 0.011, 0.02, 0.035, 0.064, 0.12, 0.21, 0.38, 0.69, 1.2, *_STALLS),
    ),
    _RENDERING: ("Time to render a prompt", "operation", [2**power for power in range(-1, 10)]),
}
"""The meaning, the label and the bounds of each."""


class StreamMetrics:
    def __init__(self) -> None:
        self.streams = 0
        """Those under way."""
        self._histograms = {name: defaultdict[str, Histogram](Histogram) for name in _HISTOGRAMS}
        self._last_seen: defaultdict[str, dict[str, float]] = defaultdict(dict)
        """By worker."""
        self._ignored: defaultdict[str, Counter[str]] = defaultdict(Counter)

    def on_ignored(self, key_name: str | None, fields: Collection[str]) -> None:
        for field in islice(fields, MAX_IGNORED_NAMES):
            counts, name = self._ignored[key_name or ""], field[:64]
            if name not in counts and len(counts) >= MAX_IGNORED_NAMES:
                name = "other"
            elif name not in counts:
                log.warning("Requests have the field %r, which is ignored, as in vLLM", name)
            counts[name] += 1

    def on_rendered(self, seconds: float) -> None:
        self.observe(_RENDERING, "tokenize", 1000 * seconds)

    def observe(self, name: str, label: str, value: float, times: int = 1) -> None:
        self._histograms[name][label].observe(_HISTOGRAMS[name][2], value, times)

    @contextmanager
    def stream(self, lane: Lane, record: RequestRecord) -> Iterator["StreamTimer"]:
        timer = StreamTimer(self, lane.address, record.arrived)
        self.streams += 1
        try:
            yield timer
        finally:
            self.streams -= 1
        if record.workers:
            self._last_seen[record.workers[-1]] |= timer.last | {_PROMPT: record.prompt_tokens}

    def keep_workers(self, workers: Collection[str]) -> None:
        for worker in self._last_seen.keys() - workers:
            del self._last_seen[worker]

    def render(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        meaning = "Unknown fields and tool types in requests"
        ignored = CounterMetricFamily("draftlane_ignored_fields", meaning, labels=["key_name", "field"])
        for key_name, counts in self._ignored.items():
            for field, count in counts.items():
                ignored.add_metric([key_name, field], count)
        yield ignored
        for name, (meaning, label, bounds) in _HISTOGRAMS.items():
            family = HistogramMetricFamily(_PREFIX + name, meaning, labels=[label])
            for value, histogram in self._histograms[name].items():
                buckets = [(_spelt(bound), count) for bound, count in histogram.buckets(bounds)]
                family.add_metric([value], buckets, histogram.total)
            yield family
        for name in (_PROMPT, _FIRST, _LATER):
            labels = ["worker_id", "dp_rank", "worker_type"]
            gauge = GaugeMetricFamily(f"{_PREFIX}worker_last_{name}", "Of its last request", labels=labels)
            for worker, seen in self._last_seen.items():
                if name in seen:
                    gauge.add_metric([str(int(worker, 16)), "0", "decode"], seen[name])
            yield gauge


def _spelt(bound: float) -> str:
    return str(bound).replace("inf", "+Inf")


class StreamTimer:
    def __init__(self, metrics: StreamMetrics, address: str, arrived: float) -> None:
        self._metrics, self._address, self._previous = metrics, address, arrived
        self.last: dict[str, float] = {}

    def on_tokens(self, count: int) -> None:
        if not count:
            return
        now = time.monotonic()
        name, times = (_LATER, count) if self.last else (_FIRST, 1)
        self.last[name] = seconds = (now - self._previous) / times
        self._metrics.observe(name, self._address, seconds, times)
        self._previous = now
