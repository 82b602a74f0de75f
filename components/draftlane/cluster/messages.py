"""Everything that one component says to another.

Receivers ignore fields that they do not know, so neighbouring versions can share a cluster.
"""

from collections.abc import Iterable
from typing import Self

from pydantic import BaseModel, ConfigDict

from draftlane.speculation.depth import DepthPolicy, GovernorState
from draftlane.speculation.tally import Tally

REPORTS = "draftlane.reports"
PICKS = "draftlane.picks"
REPORT_SECONDS = 0.5

CONTEXT_EXCEEDED = "This model's maximum context length is"
"""How a worker's refusal of an over-long request begins. The pipeline passes on only an error's text."""

_ANNOTATION = "draftlane:"


class Message(BaseModel):
    model_config = ConfigDict(frozen=True)


class Lane(Message):
    """The workers of one model that can stand in for each other."""

    model: str
    name: str
    method: str | None = None
    """None for a plain lane."""
    drafter: str | None = None
    context_length: int
    refuses: frozenset[str] = frozenset()
    """Request fields that this lane cannot honour."""

    @property
    def address(self) -> str:
        """The model name under which the pipeline knows this lane."""
        return f"{self.model}@{self.name}"


class Activity(Message):
    """An engine's load now, and its totals since it started."""

    running: int = 0
    waiting: int = 0
    kv_usage: float = 0.0
    """The share of the KV cache in use, 0 to 1."""
    prompt_tokens: int = 0
    cached_prompt_tokens: int = 0
    generated_tokens: int = 0
    drafts: int = 0
    """The decode steps that verified a draft."""
    tally: Tally = Tally()
    governor: GovernorState | None = None


class WorkerReport(Message):
    """Published on `REPORTS` every `REPORT_SECONDS`. It is also the worker's heartbeat."""

    worker: str
    engine: str
    lane: Lane
    max_depth: int = 0
    """The depth that the engine was built for."""
    policy: DepthPolicy = DepthPolicy()
    activity: Activity = Activity()
    leaving: bool = False


class Needs(Message):
    """What routing knows about a request. It holds nothing of the prompt."""

    model: str
    lane: str | None = None
    drafts: bool = True
    fields: frozenset[str] = frozenset()
    """Those of the request's fields that some lanes refuse."""


class PickRequest(Message):
    """Asked on `PICKS`, and answered with a `Pick`."""

    needs: Needs
    among: tuple[Lane, ...]
    """The lanes that the asking frontend can reach."""


class Pick(Message):
    lanes: tuple[str, ...]
    """Lane names, the best first. The later ones are for retries."""


class RequestOptions(Message):
    """What the pipeline would drop on the way to the worker. It travels as a Dynamo annotation."""

    drafts: bool | None = None
    report: bool = False
    logit_bias: dict[int, float] | None = None
    bad_words: list[str] | None = None

    def to_annotation(self) -> str:
        return _ANNOTATION + self.model_dump_json(exclude_defaults=True)

    @classmethod
    def from_annotations(cls, annotations: Iterable[str]) -> Self:
        for annotation in annotations:
            if annotation.startswith(_ANNOTATION):
                return cls.model_validate_json(annotation.removeprefix(_ANNOTATION))
        return cls()


class RequestReport(Message):
    """What speculation did for one request. It travels as the `engine_data` of a choice's last chunk."""

    tally: Tally
    transferred_prompt_tokens: int = 0
