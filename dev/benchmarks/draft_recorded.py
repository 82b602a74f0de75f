"""Replays recorded runs of a model drafter, alone and fused with the n-gram drafter. Simulated.

The files are SpecDecode-Bench's. For each token of an answer they say how far EAGLE-3's chain from there
held, but not which token broke it, nor how sure the drafter was. So the mixer gets no confidences, and a
wrong token is made up by a rule that looks like a right one from the mixer's side: see `WrongTokens`.
"""

import json
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from draftlane.errors import UsageError
from draftlane.speculation.governor.planner import LEAST_PRICE
from draftlane.speculation.methods import NgramConfig
from draftlane.speculation.ngram.drafter import NgramDrafter
from draftlane.speculation.ngram.sampled import Sampled
from draftlane.tuning.estimate.replay import count_accepted

TOKEN_COST, POSITION_COST = 0.003, 0.04
"""A verified token and a position that the model drafts, as shares of a step: an 8B model on an H100."""
MODEL_DEPTHS = (2, 3, 4, 5, 7)
CEILING = NgramConfig.max_depth
LOOP = 1500
"""Longer answers are loops, which would flatter lookups."""
SHARED_ERRORS = 0.5
_IDS = ("replayed",)


@dataclass(frozen=True)
class Run:
    prompt: list[int]
    answer: list[int]
    held: list[int] | None
    """For each token, how much of the model's chain from there was right. None if that was not recorded."""


def read_runs(path: Path) -> list[Run]:
    runs = []
    try:
        for record in map(json.loads, filter(str.strip, path.read_text("utf-8-sig").splitlines())):
            answer, lengths = record["generated_token_ids"], record["acc_eagle"]["acc_len"]
            held = [length - 1 for length in lengths] if len(lengths) == len(answer) < LOOP else None
            runs.append(Run(record["prompt_token_ids"], answer, held))
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UsageError(
            f"Cannot read {path} as one of SpecDecode-Bench's combined files: {error!r}"
        ) from None
    if not any(run.held for run in runs):
        raise UsageError(f"{path} has no answer with an acceptance length for each of its tokens.")
    return runs


class WrongTokens:
    """Half of the time that the lookups' first choice is wrong too, the model makes the same mistake.

    Otherwise it writes a token that follows the previous one somewhere in the file's answers.
    """

    def __init__(self, runs: Sequence[Run]) -> None:
        self._rng = random.Random(0)
        self._all = [token for run in runs for token in run.answer]
        self._after = defaultdict(list)
        for previous, token in pairwise(self._all):
            self._after[previous].append(token)

    def following(self, previous: int, right: int | None = None, looked_up: int | None = None) -> int:
        if looked_up not in (None, right) and self._rng.random() < SHARED_ERRORS:
            return looked_up
        for choices in [self._after[previous] or self._all] * 8:
            if (token := self._rng.choice(choices)) != right:
                return token
        return self._rng.choice([token for token in self._rng.choices(self._all, k=64) if token != right])


def first_choices(runs: Sequence[Run]) -> Iterator[list[int | None]]:
    """For each token of each answer, what the lookups alone expect there."""
    drafter = _new_drafter()
    for run in runs:
        _start(drafter, run)
        choices = []
        for token in run.answer:
            choices.append(next(iter(drafter.propose(_IDS, 0.0, 1).tokens[0]), None) if run.held else None)
            drafter.observe(_IDS, [[token]])
        yield choices


def model_speed(runs: Sequence[Run], depth: int) -> float:
    tokens = steps = 0
    for run in (run for run in runs if run.held):
        at = 1
        while at < len(run.answer):
            at, steps = at + min(run.held[at], depth) + 1, steps + 1
        tokens += len(run.answer) - 1
    return tokens / (steps * (1 + depth * (TOKEN_COST + POSITION_COST)))


def fused_speed(runs: Sequence[Run], looked_up: Sequence[Sequence[int | None]], depth: int) -> float:
    """It drafts before it learns, as in the worker. An answer that cannot be scored is still remembered."""
    drafter, wrong, tokens, cost = _new_drafter(), WrongTokens(runs), 0, 0.0
    for run, choices in zip(runs, looked_up, strict=True):
        _start(drafter, run)
        answer, before, at = run.answer, 0, 1
        while run.held and at < len(answer):
            chain = answer[at : at + min(run.held[at], depth)]
            if len(chain) < depth and (miss := at + len(chain)) < len(answer):
                chain.append(wrong.following(answer[miss - 1], answer[miss], choices[miss]))
            while len(chain) < depth:
                chain.append(wrong.following(chain[-1]))
            step = Sampled.of(_IDS, [answer[before:at]], [chain])
            [draft] = drafter.propose_after(step, LEAST_PRICE, CEILING).tokens
            drafter.learn(step)
            cost += 1 + TOKEN_COST * len(draft) + POSITION_COST * depth
            before, at = at, at + count_accepted(draft, answer, at) + 1
        drafter.observe(_IDS, [answer[before:]])
        tokens += len(answer) - 1 if run.held else 0
    return tokens / cost


def compare_recorded(path: Path) -> dict:
    """Each side gets its best model depth."""
    runs = read_runs(path)
    looked_up = list(first_choices(runs))
    model, model_depth = max((model_speed(runs, depth), depth) for depth in MODEL_DEPTHS)
    fused, fused_depth = max((fused_speed(runs, looked_up, depth), depth) for depth in MODEL_DEPTHS)
    row = {"file": path.stem, "model": model, "model_depth": model_depth}
    return row | {"fused": fused, "fused_depth": fused_depth, "vs_model": fused / model}


def _new_drafter() -> NgramDrafter:
    return NgramDrafter(NgramConfig.memory_bytes, CEILING, secret=b"a replay repeats exactly")


def _start(drafter: NgramDrafter, run: Run) -> None:
    """A server does not know where the answer will end, so `max_tokens` must not tell."""
    drafter.add(_IDS[0], run.prompt, max_tokens=len(run.answer) + 2 * CEILING, tenant="everyone")
    while drafter.is_indexing(_IDS[0]):
        drafter.observe(_IDS, [[]])
