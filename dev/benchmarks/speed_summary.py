"""What the trials of the speed benchmark add up to. Pure."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from draftlane.tuning.load import Trial
from draftlane.tuning.sweep.figures import log_speedup, rate, standard_error, student_t

OURS = "draftlane"
SAMPLED = "sampled"
"""The workload that has prompts of all the others, at a temperature above 0.

It stays out of the means. vLLM's CPU build samples wrongly beside a drafter, which would flatter us.
"""

Batch = dict[str, Trial]
"""The same prompts on every server, by its name."""
Cells = dict[tuple[str, int], list[Batch]]
"""By workload and concurrency."""


@dataclass(frozen=True)
class LoggedTrial:
    batch: int
    workload: str
    concurrency: int
    is_cold: bool
    """It is among the first answers, from an empty memory."""
    server: str
    trial: Trial


def summarise(trials: Sequence[LoggedTrial], servers: Sequence[str]) -> dict[str, Any]:
    """Only batches that every server has run count, so a stopped run is still fair."""
    warm = _cells([each for each in trials if not each.is_cold], servers)
    cold = _cells([each for each in trials if each.is_cold], servers)
    batches = [
        batch for (name, _), cell in (*warm.items(), *cold.items()) if name != SAMPLED for batch in cell
    ]
    return {
        **_figures(warm, servers),
        "empty_memory": _figures(cold, servers),
        **_compare_texts(batches, servers),
    }


def _cells(trials: Sequence[LoggedTrial], servers: Sequence[str]) -> Cells:
    batches: dict[tuple[str, int, int], Batch] = defaultdict(dict)
    for each in trials:
        batches[each.workload, each.concurrency, each.batch][each.server] = each.trial
    cells: Cells = defaultdict(list)
    for (workload, concurrency, _), batch in batches.items():
        if batch.keys() == set(servers):
            cells[workload, concurrency].append(batch)
    return dict(sorted(cells.items(), key=lambda item: item[0][1]))


def _figures(cells: Cells, servers: Sequence[str]) -> dict[str, Any]:
    """A figure is None if its peer did not run."""
    peers = [name for name in servers if name != OURS] if cells else []
    greedy = [batches for (workload, _), batches in cells.items() if workload != SAMPLED]
    overall = {peer: _speedup(greedy, peer) for peer in peers}
    rows = [
        {
            "workload": workload,
            "concurrency": concurrency,
            "batches": len(batches),
            "tokens_per_second": {name: rate([batch[name] for batch in batches]) for name in servers},
            "vs": {peer: _speedup([batches], peer) for peer in peers},
        }
        for (workload, concurrency), batches in cells.items()
    ]
    fixed = [peer for peer in peers if peer.startswith("depth")]
    best_fixed = min(fixed, key=lambda peer: overall[peer]["ratio"], default="")
    alone = [overall[peer] for peer in peers if peer.endswith("alone")]
    over_plain = [row["vs"]["plain"] for row in rows if "plain" in peers]
    headline = {
        "vs_plain": overall.get("plain"),
        "vs_best_fixed": overall.get(best_fixed),
        "vs_table": overall.get("table"),
        "vs_suffix": overall.get("suffix"),
        "vs_best_alone": min(alone, key=lambda speedup: speedup["ratio"], default=None),
        "worst_vs_plain": min(over_plain, key=lambda speedup: speedup["ratio"], default=None),
    }
    return {
        **{key: speedup["ratio"] if speedup else None for key, speedup in headline.items()},
        "intervals": {key: speedup["interval"] for key, speedup in headline.items() if speedup},
        "best_fixed": best_fixed or None,
        "cells": rows,
    }


def _speedup(cells: Sequence[Sequence[Batch]], peer: str) -> dict[str, Any]:
    """Ours over the peer's, as a geometric mean over the cells, with its 95% interval.

    Each cell's error is a jackknife over its batches. The degrees of freedom are Welch and Satterthwaite's.
    """
    paired = [[(batch[OURS], batch[peer]) for batch in cell] for cell in cells]
    mean = fmean(map(log_speedup, paired))
    if min(map(len, paired)) < 2:
        return {"ratio": math.exp(mean), "interval": None}
    variances = [(standard_error(pairs) / len(paired)) ** 2 for pairs in paired]
    spread = sum(variance**2 / (len(pairs) - 1) for variance, pairs in zip(variances, paired, strict=True))
    freedom = round(sum(variances) ** 2 / spread) if spread else 1
    width = student_t(freedom) * math.sqrt(sum(variances))
    return {"ratio": math.exp(mean), "interval": [math.exp(mean - width), math.exp(mean + width)]}


def _compare_texts(batches: Sequence[Batch], servers: Sequence[str]) -> dict[str, Any]:
    """Where decoding is greedy, every server should write what the first peer does."""
    reference = next(name for name in servers if name != OURS)
    texts = {name: [answer.text for batch in batches for answer in batch[name].answers] for name in servers}
    differing = {
        name: sum(text != expected for text, expected in zip(texts[name], texts[reference], strict=True))
        for name in servers
    }
    return {
        "texts_equal": not any(differing.values()),
        "texts": {"reference": reference, "compared": len(texts[reference]), "differing": differing},
    }
