"""Adds up what each of a frontend's processes has counted, and picks what a key may see of it. Pure."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from prometheus_client import generate_latest
from prometheus_client.core import Metric
from prometheus_client.parser import text_string_to_metric_families
from pydantic_core import from_json, to_json

from draftlane.frontend.dispatch import RouteCounts

_LABEL = re.compile(rb'(\w+)="((?:[^"\\]|\\.)*)"')
_ADDITIVE_GAUGE = re.compile(r"inflight|queued|active|pending|clients|stage_requests")
"""Dynamo's other gauges describe a model or the latest request, and are not a process's share of anything."""


def encode_routed(routed: RouteCounts) -> bytes:
    return to_json(list(routed.items()))


def add_routed(own: RouteCounts, encoded: Iterable[bytes]) -> RouteCounts:
    total = own.copy()
    for other in encoded:
        total += Counter({tuple(labels): count for labels, count in from_json(other)})
    return total


def seen_by(team: str, metrics: bytes) -> bytes:
    """A named key is not shown the series of other names, nor those of a worker's last request."""
    if not team:
        return metrics
    escaped = team.replace("\\", "\\\\").replace('"', '\\"').encode()
    lines = (
        line for line in metrics.splitlines(keepends=True) if b"_worker_last_" not in line.split(b"{")[0]
    )
    return b"".join(line for line in lines if dict(_LABEL.findall(line)).get(b"key_name", escaped) == escaped)


def add_metrics(own: bytes, others: Sequence[bytes]) -> bytes:
    """All in Prometheus's text format."""
    return generate_latest(_Sum([own, *others])) if others else own


@dataclass(frozen=True)
class _Sum:
    texts: Sequence[bytes]

    def collect(self) -> Iterator[Metric]:
        by_name: dict[str, list[Metric]] = {}
        for text in self.texts:
            for family in text_string_to_metric_families(text.decode()):
                by_name.setdefault(family.name, []).append(family)
        return map(_add_families, by_name.values())


def _add_families(families: list[Metric]) -> Metric:
    first = families[0]
    is_additive = first.type in ("counter", "histogram") or _ADDITIVE_GAUGE.search(first.name)
    series: dict[tuple[str, tuple[tuple[str, str], ...]], list[float]] = {}
    for family in families:
        for sample in family.samples:
            series.setdefault((sample.name, tuple(sorted(sample.labels.items()))), []).append(sample.value)
    total = Metric(first.name, first.documentation, first.type)
    for (name, labels), values in series.items():
        total.add_sample(name, dict(labels), sum(values) if is_additive else max(values))
    return total
