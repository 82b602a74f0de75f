"""From transcripts to the estimate."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from jinja2 import TemplateError

from draftlane.errors import UsageError
from draftlane.tuning.estimate.replay import PRICES, NgramReplay, replay
from draftlane.tuning.estimate.tokenizer import ChatTokenizer, Turn
from draftlane.tuning.notes import Notes
from draftlane.tuning.progress import Progress
from draftlane.tuning.prompts import Conversation, PromptFile, read_transcripts

LOADS = dict(zip(PRICES, ("light", "medium", "heavy"), strict=True))


@dataclass(frozen=True)
class LoadEstimate:
    load: str
    token_cost: float
    """What each verified token adds to a request's step, as a share of it."""
    tokens_per_step: float
    drafted_per_step: float
    acceptance: float | None
    """None if nothing was drafted."""
    speedup: float


@dataclass(frozen=True)
class Estimate:
    model: str
    conversations: int
    answers: int
    decoded_tokens: int
    loads: list[LoadEstimate]


def estimate(
    model: str, transcripts: Sequence[PromptFile], memory_bytes: int, template: str | None = None
) -> Estimate:
    conversations = read_transcripts(*transcripts)
    tokenizer = ChatTokenizer(model, template)
    replayed, notes = Counter[int](), Notes()

    def turns() -> Iterator[Turn]:
        with Progress("Conversation", len(conversations)) as progress:
            for number, conversation in enumerate(conversations):
                for turn in _renderable_turns(tokenizer, conversation, notes):
                    replayed[number] += 1
                    yield turn
                progress.update()

    counts = replay(NgramReplay(memory_bytes), PRICES, turns())
    decoded_tokens = counts[PRICES[0]].tokens
    if not decoded_tokens:
        raise UsageError(
            " ".join(["No answer of more than one token could be replayed.", *notes.sentences()])
        )
    notes.warn()
    loads = [
        LoadEstimate(
            load=LOADS[price],
            token_cost=price,
            tokens_per_step=total.tokens / total.steps,
            drafted_per_step=total.drafted / total.steps,
            acceptance=total.accepted / total.drafted if total.drafted else None,
            speedup=total.speedup(price),
        )
        for price, total in counts.items()
    ]
    return Estimate(model, len(replayed), replayed.total(), decoded_tokens, loads)


def _renderable_turns(tokenizer: ChatTokenizer, conversation: Conversation, notes: Notes) -> Iterator[Turn]:
    try:
        yield from tokenizer.turns(conversation)
    except TemplateError as error:
        cause = f"Skipped what the template refuses ({error!s:.200}); --chat-template FILE gives another"
        notes.add(cause, conversation.place)
