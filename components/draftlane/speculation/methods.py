"""The drafting methods, and a choice of one that is ready for an engine."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

PLUGIN_METHOD = "draftlane"
"""What selects our n-gram drafter in vLLM's own speculative config."""


class Method(StrEnum):
    """The values are the names that `--speculate` takes."""

    NGRAM = "ngram"
    SUFFIX = "suffix"
    MTP = "mtp"
    EAGLE3 = "eagle3"
    DFLASH = "dflash"
    DSPARK = "dspark"
    DRAFT = "draft"

    @classmethod
    def named(cls, name: str) -> "Method":
        """One of the above, or else a method that only the engine knows, which is taken for a model."""
        if name in list(cls):
            return cls(name)
        other = str.__new__(cls, name)
        other._name_ = other._value_ = name
        return other

    @property
    def is_checked(self) -> bool:
        """Draftlane knows what its checkpoints must hold."""
        return self in list(Method)

    @property
    def has_weights(self) -> bool:
        """It is a model, in a checkpoint of its own or the target's. The others copy text already seen."""
        return self not in (Method.NGRAM, Method.SUFFIX)

    @property
    def reads_aux_layers(self) -> bool:
        """These drafters read the hidden states of several of the target's layers."""
        return self in (Method.EAGLE3, Method.DFLASH, Method.DSPARK)

    @property
    def drafts_blocks(self) -> bool:
        """These drafters propose a whole block in one pass, and were trained for one block size."""
        return self in (Method.DFLASH, Method.DSPARK)

    @property
    def drafts_to_the_ceiling(self) -> bool:
        """On GPUs these always draft `max_depth` tokens, so a ceiling that is never used still costs time."""
        return self.has_weights and self not in (Method.MTP, Method.EAGLE3)


@dataclass(frozen=True)
class NgramConfig:
    """Draftlane's own n-gram drafter, which runs on the host."""

    memory_bytes: int = 512 * 2**20
    """For earlier answers. At 0 it drafts from each request's own text alone."""
    max_depth: int = 32
    """Its longest draft. Beside a model drafter, that is at least the model's own ceiling."""
    state_folder: str | None = None
    """Where its memory and weights outlast it."""


@dataclass(frozen=True)
class Speculation:
    """A drafter, ready to be handed to an engine."""

    method: Method
    drafter: str | None
    """A hub name or a folder. None for lookup drafters and native MTP."""
    max_depth: int
    """The depth that the engine is built for. Nothing can raise it while serving."""
    start_depth: int
    """Where the governor begins."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """Further keys of vLLM's speculative config."""
    ngram: NgramConfig | None = None
    """Set where Draftlane's n-gram drafter runs: alone if `method` is n-gram, else beside that method."""

    @property
    def mixes_ngram(self) -> bool:
        return self.ngram is not None and self.method is not Method.NGRAM

    @property
    def ceiling(self) -> int:
        """The longest draft that a step can verify, from either drafter."""
        if self.ngram is None:
            return self.max_depth
        return max(self.max_depth, self.ngram.max_depth)
