"""Which way to serve, from the rows of one target. Pure."""

import math
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import geometric_mean

from draftlane.planning import recipes
from draftlane.speculation.methods import Method
from draftlane.tuning.sweep.row import PLAIN, Row, grouped

AUTO_MARGIN = 0.97
"""`auto` wins if it comes this close to the best: it also follows a load that the sweep did not try."""


@dataclass(frozen=True)
class Advice:
    summary: str
    command: str
    choice: str | None = None
    """The label of the recommended rows. None if nothing beats the baseline."""
    speedup: float | None = None
    """The geometric mean over loads and datasets."""
    stops_paying_at: int | None = None


def advise(rows: Sequence[Row]) -> Advice:
    arms = grouped((row for row in rows if row.method != PLAIN and row.speedup), lambda row: row.label)
    if not arms:
        return Advice("Nothing was measured against the baseline.", "")
    most = max(map(len, arms.values()))  # An arm that missed a load would be judged on the easier ones.
    ranked = sorted((arm for arm in arms.values() if len(arm) == most), key=_mean, reverse=True)
    paying = [arm for arm in ranked if _mean(arm) > 1 and any(map(_pays, arm))]
    if not paying:
        return _nothing_pays(rows, ranked[0])
    autos = (arm for arm in paying if arm[0].n == "auto" and _mean(arm) >= AUTO_MARGIN * _mean(paying[0]))
    best = next(autos, paying[0])
    limit, sentence = _break_even(best)
    summary = (
        f"Use {best[0].label}: {_mean(best):.2f} times as fast as {best[0].baseline} on average.{sentence}"
    )
    return Advice(summary, best[0].command or _serve(best[0]), best[0].label, _mean(best), limit)


def _nothing_pays(rows: Sequence[Row], closest: list[Row]) -> Advice:
    first = closest[0]
    summary = f"Nothing beats {first.baseline}. The closest is {first.label}, at {_mean(closest):.2f} times."
    loads = [row.concurrency for row in closest if row.concurrency and _pays(row)]
    if _mean(closest) > 1:
        summary += " That is within the noise; more prompts or rounds may settle it."
    elif loads:
        summary += f" It pays only at a concurrency of {' and '.join(map(str, loads))}."
    plain = next((row.command for row in rows if row.method == PLAIN), "")
    return Advice(summary, plain or shlex.join(["draftlane", "serve", first.target, "--speculate", "off"]))


def _break_even(arm: list[Row]) -> tuple[int | None, str]:
    loads = {row.concurrency: row for row in arm if row.concurrency}
    sure = [load for load, row in loads.items() if _pays(row)]
    if not sure:
        return None, ""
    last = max(load for load, row in loads.items() if (row.speedup or 0) > 1)
    limit = min((load for load in loads if load > last), default=None)
    if limit is None:
        sentences = f" It still pays at the highest concurrency measured, {last}."
    else:
        sentences = (
            f" It pays up to a concurrency of {last}, and no longer at {limit} ({loads[limit].speedup:.2f})."
        )
    if max(sure) < last:
        sentences += f" Above {max(sure)} the gain is within the noise; more rounds would settle it."
    return limit, sentences


def _mean(arm: list[Row]) -> float:
    return geometric_mean(row.speedup or math.nan for row in arm)


def _pays(row: Row) -> bool:
    """A single trial of ours has no interval, and proves nothing. A published figure is taken at its word."""
    assured = row.speedup if row.trials is None else row.speedup_low
    return assured is not None and assured > 1


def _serve(row: Row) -> str:
    """For a published row, which names a method as people write it, and no drafter."""
    spelt = re.sub(r"[^a-z0-9]", "", row.method.lower())
    method = next((each for each in Method if each in spelt), None)
    if method is None:
        return ""
    drafter = row.drafter or _published_drafter(row.target, method)
    speculate = f"{method}:{drafter}" if drafter else str(method)
    return shlex.join(["draftlane", "serve", row.target, "--speculate", speculate, "--depth", str(row.n)])


def _published_drafter(target: str, method: Method) -> str | None:
    published = recipes.find(target)
    for recipe in published.recipes if published else ():
        if recipe.method is method:
            return recipe.drafter
    if method.has_weights and method is not Method.MTP:
        return "DRAFTER"
    return None
