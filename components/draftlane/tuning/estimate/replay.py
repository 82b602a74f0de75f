"""Decodes known answers against a drafter, and counts the steps. Pure."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

from draftlane.speculation.ngram.drafter import NgramDrafter
from draftlane.tuning.estimate.tokenizer import Turn

Setting = TypeVar("Setting", bound=Hashable)
_Asked = TypeVar("_Asked", contravariant=True)

PRICES = (0.01, 0.05, 0.2)
"""What one verified token adds to a step, as a share of it."""
MAX_DEPTH = 32


class Drafter(Protocol[_Asked]):
    """Serves one request at a time. Asking for a draft must not change what it knows."""

    def start(self, turn: Turn) -> None: ...
    def observe(self, tokens: list[int]) -> None: ...
    def draft(self, setting: _Asked) -> Sequence[int]: ...
    def finish(self) -> None: ...


@dataclass
class Counts:
    """Of decoding alone: each answer's first token comes from its prefill."""

    steps: int = 0
    tokens: int = 0
    drafted: int = 0
    accepted: int = 0

    def speedup(self, price: float) -> float:
        """Over plain decoding, if a step costs 1, and `price` more for each drafted token."""
        return self.tokens / (self.steps + price * self.drafted)


def replay(
    drafter: Drafter[Setting], settings: Iterable[Setting], turns: Iterable[Turn]
) -> dict[Setting, Counts]:
    """Decodes every turn once for each setting.

    What a drafter knows depends only on the tokens so far, so the settings share one drafter: each is asked
    for a draft when the answer reaches the position where its next step begins.
    """
    counts = {setting: Counts() for setting in settings}
    for turn in turns:
        answer = turn.answer
        drafter.start(turn)
        observed = 0
        steps_at = {1: list(counts)}
        while (position := min(steps_at)) < len(answer):
            drafter.observe(answer[observed:position])
            observed = position
            for setting in steps_at.pop(position):
                draft = drafter.draft(setting)
                accepted = count_accepted(draft, answer, position)
                produced = min(accepted + 1, len(answer) - position)
                total = counts[setting]
                total.steps += 1
                total.tokens += produced
                total.drafted += len(draft)
                total.accepted += accepted
                steps_at.setdefault(position + produced, []).append(setting)
        drafter.observe(answer[observed:])
        drafter.finish()
    return counts


def count_accepted(draft: Sequence[int], answer: list[int], position: int) -> int:
    accepted = 0
    for token, expected in zip(draft, answer[position : position + len(draft)], strict=False):
        if token != expected:
            break
        accepted += 1
    return accepted


class NgramReplay:
    """Our drafter, from an empty memory. Its only setting is the price."""

    _IDS = ("replayed",)

    def __init__(self, memory_bytes: int) -> None:
        self._drafter = NgramDrafter(memory_bytes, MAX_DEPTH, secret=b"a replay repeats exactly")

    def start(self, turn: Turn) -> None:
        # A server does not know where the answer will end, so `max_tokens` must not tell.
        max_tokens = len(turn.answer) + MAX_DEPTH + 1
        tenant = turn.tenant or ""  # Turns that name none are all one tenant's.
        self._drafter.add(
            self._IDS[0], turn.prompt, max_tokens=max_tokens, tenant=tenant, prediction=turn.prediction
        )

    def observe(self, tokens: list[int]) -> None:
        self._drafter.observe(self._IDS, [tokens])

    def draft(self, setting: float) -> list[int]:
        return self._drafter.propose(self._IDS, setting, MAX_DEPTH).tokens[0]

    def finish(self) -> None:
        self._drafter.remove(self._IDS[0])
