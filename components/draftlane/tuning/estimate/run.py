"""From a file of transcripts to the estimate."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from draftlane.errors import UsageError
from draftlane.tuning.estimate.replay import PRICES, NgramReplay, replay
from draftlane.tuning.estimate.tokenizer import ChatTokenizer, Turn
from draftlane.tuning.estimate.transcripts import Conversation, read_transcripts
from draftlane.tuning.progress import Progress

LOADS = dict(zip(PRICES, ("light", "medium", "heavy"), strict=True))


@dataclass(frozen=True)
class EstimateArgs:
    model: str
    transcripts: Path
    memory_bytes: int
    chat_template: str | None = None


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


def estimate(args: EstimateArgs) -> Estimate:
    conversations = read_transcripts(args.transcripts)
    tokenizer = ChatTokenizer(args.model, args.chat_template)
    counts = replay(NgramReplay(args.memory_bytes), PRICES, _turns(tokenizer, conversations))
    decoded_tokens = counts[PRICES[0]].tokens
    if not decoded_tokens:
        raise UsageError(f"No answer in {args.transcripts} is longer than one token. Give longer answers.")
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
    answers = sum(len(conversation.answers) for conversation in conversations)
    return Estimate(args.model, len(conversations), answers, decoded_tokens, loads)


def _turns(tokenizer: ChatTokenizer, conversations: list[Conversation]) -> Iterator[Turn]:
    with Progress("Conversation", len(conversations)) as progress:
        for conversation in conversations:
            yield from tokenizer.turns(conversation)
            progress.update()
