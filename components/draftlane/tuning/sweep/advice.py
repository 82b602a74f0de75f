"""Which way to serve, from the rows of one target. Pure, and blind to the order of the rows."""

import math
import re
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from statistics import geometric_mean

from draftlane.planning import recipes
from draftlane.speculation.methods import Method
from draftlane.tuning.sweep.row import PLAIN, Row, grouped

AUTO_MARGIN = 0.97
"""`auto` wins if it comes this close to the best: it also follows a load that the sweep did not try."""

Arm = list[Row]
"""The rows of one setting."""


@dataclass(frozen=True)
class BestAtLoad:
    concurrency: int
    choice: str
    speedup: float


@dataclass(frozen=True)
class Advice:
    summary: str
    command: str
    choice: str | None = None
    """The label of the recommended rows. None if nothing beats the baseline."""
    speedup: float | None = None
    """The geometric mean over loads and datasets."""
    stops_paying_at: int | None = None
    by_load: tuple[BestAtLoad, ...] = ()
    left_out: tuple[str, ...] = ()
    """What the sweep did not measure, in sentences."""
    simulated: bool = False

    def details(self) -> list[str]:
        loads = [
            f"At {each.concurrency} at once: {each.choice} ({each.speedup:.2f})." for each in self.by_load
        ]
        return [*loads, *self.left_out]


def advise(rows: Sequence[Row]) -> Advice:
    rows = sorted(rows, key=lambda row: (row.concurrency or 0, row.dataset, row.label, row.model_dump_json()))
    drafted = [row for row in rows if row.method != PLAIN]
    compared = [row for row in drafted if row.speedup]
    advice = (
        _recommend(rows, compared) if compared else Advice("Nothing was measured against the baseline.", "")
    )
    simulated = any(row.engine == "sim" for row in rows)
    summary = f"These figures are simulated. {advice.summary}" if simulated else advice.summary
    if not any(row.concurrency for row in rows):
        summary += " The sweep has no loads to compare, so this may not hold at another concurrency."
    return replace(
        advice, summary=summary, by_load=_by_load(compared), left_out=_left_out(drafted), simulated=simulated
    )


def _recommend(rows: Sequence[Row], compared: list[Row]) -> Advice:
    best = _best(compared)
    if not _is_worth_it(best):
        return _nothing_pays(rows, best)
    first = best[0]
    sentences = [f"Use {first.label}: {_mean(best):.2f} times as fast as {first.baseline} on average."]
    limit, break_even = _break_even(best)
    sentences += break_even
    losses = [f"{row.cell or 'one trial'} ({row.speedup:.2f})" for row in best if _speedup(row) < 1]
    if losses:
        sentences.append(f"It is slower than {first.baseline} for {'; '.join(losses)}.")
    missing = _missing(best, compared)
    if missing:
        sentences.append(f"It was not measured for {missing}.")
    return Advice(" ".join(sentences), first.command or _serve(first), first.label, _mean(best), limit)


def _best(compared: list[Row]) -> Arm:
    """A setting gains nothing where it was not measured, or it would be judged on the easier loads alone."""
    worst = {cell: min(1, *map(_speedup, own)) for cell, own in grouped(compared, _cell).items()}

    def score(arm: Arm) -> float:
        measured = grouped(arm, _cell)
        return geometric_mean(_mean(measured[cell]) if cell in measured else worst[cell] for cell in worst)

    def standing(arm: Arm) -> tuple[bool, bool]:
        covers_most = 2 * len(grouped(arm, _cell)) > len(worst)
        return _is_worth_it(arm), covers_most

    arms = list(grouped(compared, lambda row: row.label).values())
    highest = max(map(standing, arms))
    ranked = sorted((arm for arm in arms if standing(arm) == highest), key=score, reverse=True)
    autos = (arm for arm in ranked if arm[0].n == "auto" and score(arm) >= AUTO_MARGIN * score(ranked[0]))
    return next(autos, ranked[0]) if _is_worth_it(ranked[0]) else ranked[0]


def _by_load(compared: list[Row]) -> tuple[BestAtLoad, ...]:
    winners = []
    for load, own in _loads(compared).items():
        best = _best(own)
        if _is_worth_it(best):
            winners.append(BestAtLoad(load, best[0].label, _mean(best)))
        else:
            winners.append(BestAtLoad(load, best[0].baseline, 1.0))
    return tuple(winners)


def _left_out(drafted: list[Row]) -> tuple[str, ...]:
    gaps = {
        label: _missing((row for row in arm if row.speedup), drafted)
        for label, arm in sorted(grouped(drafted, lambda row: row.label).items())
    }
    return tuple(f"No speed-up of {label} is known for {gap}." for label, gap in gaps.items() if gap)


def _missing(arm: Iterable[Row], everything: list[Row]) -> str:
    measured = grouped(arm, _cell)
    return "; ".join(cell or "any load" for cell in grouped(everything, _cell) if cell not in measured)


def _nothing_pays(rows: Sequence[Row], closest: Arm) -> Advice:
    first = closest[0]
    summary = f"Nothing beats {first.baseline}. The closest is {first.label}, at {_mean(closest):.2f} times."
    loads = [load for load, own in _loads(closest).items() if _is_worth_it(own)]
    if _mean(closest) > 1:
        summary = (
            f"No gain is proven. The best is {first.label}, at {_mean(closest):.2f} times {first.baseline}. "
            "That is within the noise; more prompts or rounds may settle it."
        )
    elif loads:
        summary += f" It pays only at a concurrency of {' and '.join(map(str, loads))}."
    plain = next((row.command for row in rows if row.method == PLAIN), "")
    return Advice(summary, plain or shlex.join(["draftlane", "serve", first.target, "--speculate", "off"]))


def _break_even(arm: Arm) -> tuple[int | None, list[str]]:
    loads = _loads(arm)
    sure = [load for load, own in loads.items() if _is_worth_it(own)]
    if not sure:
        return None, []
    last = max(load for load, own in loads.items() if _mean(own) > 1)
    limit = min((load for load in loads if load > last), default=None)
    if limit is None:
        sentences = [f"It still pays at the highest concurrency measured, {last}."]
    else:
        sentences = [f"It pays up to a concurrency of {last}, and no longer at {limit}."]
    if max(sure) < last:
        sentences.append(f"Above {max(sure)} the gain is within the noise; more rounds would settle it.")
    return limit, sentences


def _loads(rows: list[Row]) -> dict[int, list[Row]]:
    return {load: own for load, own in grouped(rows, lambda row: row.concurrency).items() if load}


def _cell(row: Row) -> str:
    return row.cell


def _speedup(row: Row) -> float:
    return row.speedup or math.nan


def _mean(arm: Arm) -> float:
    return geometric_mean(map(_speedup, arm))


def _is_worth_it(arm: Arm) -> bool:
    return _mean(arm) > 1 and any(map(_pays, arm))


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
