"""What passes between the planner, which prices drafts, and the n-gram drafter, which makes them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

NOT_TEXT = -1
"""In a prompt, it holds a place and is never drafted. To the n-gram drafter it is `NO_TOKEN`."""

MAX_CUT_WIDTH = 15
"""The longest draft in a graph for unequal lengths. A longer bound slows attention for the whole batch."""


class DraftRequest(NamedTuple):
    """A request that wants drafts."""

    id: str
    max_tokens: int
    prompt: Sequence[int] = ()
    tenant: str | None = None
    """Without one, the request has no part in the memory."""
    prediction: Sequence[int] = ()
    resumed: int = 0
    """How many tokens at the end of `prompt` are the answer so far."""


class Fit(Enum):
    """How drafts are fitted into a step. The device idles from the end of one step until the next begins."""

    OWN = auto()
    """The step is the engine's own, with its model drafter's tokens or with none. Nothing waits."""
    PADDED = auto()
    """Every draft is padded to one width. The inputs are prepared ahead, so only drafting is waited for."""
    CUT = auto()
    """Each request verifies just its draft. The inputs depend on the lengths, so they are waited for too."""


class Plan(NamedTuple):
    fit: Fit
    width: int
    """The most tokens that a request verifies."""
    limit: int = 0
    """How deep to draft. What goes beyond `width` only informs the next plan."""
    price: float = 0.0
    """Of verifying a token, in request-steps. That is one request's equal share of a step without drafts."""
    entry: float = 0.0
    """Of verifying at all, which the batch's drafts must repay together."""


class Outlook(NamedTuple):
    """What a step's drafts promise for the mean request, whether or not they are verified."""

    survival: NDArray[np.float32]
    """By position."""
    length: float
    requests: int


class ChainOutcomes(NamedTuple):
    """For each chain of the model drafter: how many tokens the answer put to the test, and how many held."""

    tried: Sequence[int] = ()
    right: Sequence[int] = ()


@dataclass
class DraftReport:
    """What the drafter did about one step."""

    lengths: Mapping[str, Sequence[int]] | None = None
    """By request, the draft's and that of the model's part of it. None in the engine's own step."""
    verified: int | None = None
    """All the draft tokens that the step ran, with the padding. None in the engine's own step."""
    outlook: Outlook | None = None
    chains: ChainOutcomes = field(default_factory=ChainOutcomes)
    can_cut: bool = True
    """The engine runs drafts of unequal length rightly, and without leaving its full graphs."""
    drafting_seconds: float = 0.0
    preparing_seconds: float = 0.0
    """The host's time for the step's inputs."""
    idle_seconds: float = 0.0
    """As much of those two as came between the last step and this one."""
    ended_at: float | None = None
    """When the step's tokens reached the host."""


def padded_widths(ceiling: int) -> tuple[int, ...]:
    """With the token before it, a draft of these widths fills a power of two, as graphs and tiles do."""
    return (*(width for width in (1, 3, 7, 15) if width < ceiling), ceiling)
