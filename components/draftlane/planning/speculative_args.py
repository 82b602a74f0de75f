"""The drafter that the operator asked for, whichever flags said so."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

from draftlane.errors import UsageError
from draftlane.speculation.methods import Method

NEEDS_DRAFTER = (Method.EAGLE3, Method.DFLASH, Method.DRAFT)
"""MTP and DeepSeek's DSpark may ship inside the target's checkpoint."""
SHARED_NGRAM = (
    "SGLang's n-gram drafter drafts one user's text for another; "
    "give --share-memory all to allow that, or choose another drafter"
)


@dataclass(frozen=True)
class SpeculativeArgs:
    method: Method | Literal["auto", "off"] = "auto"
    """With "auto" and a drafter, the drafter's checkpoint tells the method."""
    drafter: str | None = None
    max_depth: int | None = None
    depth: int | None = None
    """Pinned. None leaves the depth to the governor."""
    options: Mapping[str, Any] = field(default_factory=dict)
    from_engine_config: bool = False
    """It came in the engine's own spelling, in which "ngram" is the engine's drafter and not Draftlane's."""
    ngram_memory: int | None = None
    ngram_state: Path | None = None
    mix_ngram: bool | None = None
    """None mixes wherever that can be done, unless the drafter came in the engine's own spelling."""

    @classmethod
    def from_speculate(cls, method: Method, value: str) -> Self:
        """`value` is METHOD or METHOD:DRAFTER, in which the engine has recognised `method`."""
        _, colon, drafter = value.partition(":")
        if colon and not method.has_weights:
            raise UsageError(f"--speculate {method} loads no drafter; drop ':{drafter}'")
        if not drafter and (colon or method in NEEDS_DRAFTER):
            raise UsageError(f"--speculate {method} needs a hub name or a folder: {method}:DRAFTER")
        return cls(method, drafter or None)

    def __str__(self) -> str:
        """As a value of `--speculate`."""
        return f"{self.method}:{self.drafter}" if self.drafter else str(self.method)

    @property
    def ngram_flags(self) -> list[str]:
        """Those of the flags for Draftlane's n-gram drafter that were given."""
        return ["--mix-ngram", *self.memory_flags] if self.mix_ngram else self.memory_flags

    @property
    def memory_flags(self) -> list[str]:
        """Those among them that concern its memory."""
        given = {"--ngram-memory": self.ngram_memory, "--ngram-state": self.ngram_state}
        return [flag for flag, value in given.items() if value is not None]

    @property
    def wants_mixing(self) -> bool:
        return not self.from_engine_config if self.mix_ngram is None else self.mix_ngram

    def with_depths(self, depth: int | None, max_depth: int | None) -> Self:
        """Add `--depth` and `--max-depth`, which must agree with each other and with the JSON."""
        if self.method == "off" and (depth or max_depth):
            flag = "--depth" if depth else "--max-depth"
            raise UsageError(f"{flag} has no meaning with --speculate off; drop one of them")
        if max_depth and self.max_depth and max_depth != self.max_depth:
            raise UsageError(
                f"--max-depth is {max_depth} but num_speculative_tokens is {self.max_depth}; "
                "both are the ceiling, so drop one"
            )
        ceiling = max_depth or self.max_depth
        if depth and ceiling and depth > ceiling:
            name = "--max-depth" if max_depth else "num_speculative_tokens"
            raise UsageError(f"--depth {depth} is above {name} {ceiling}; lower the one or raise the other")
        return replace(self, depth=depth, max_depth=ceiling)

    def with_ngram_flags(self, memory: int | None, mix: bool | None, state: Path | None) -> Self:
        """Add the n-gram drafter's flags. Whether they suit `auto` shows only once it has chosen."""
        result = replace(self, ngram_memory=memory, mix_ngram=mix, ngram_state=state)
        is_model = self.drafter is not None or (isinstance(self.method, Method) and self.method.has_weights)
        if mix and not is_model and self.method != "auto":
            raise UsageError(
                f"--mix-ngram drafts beside a model drafter, and the method is {self.method}; "
                "drop it, or use eagle3, mtp, dflash, dspark or draft"
            )
        if state is not None and memory == 0:
            raise UsageError(
                "--ngram-state keeps the memory that --ngram-memory 0 turns off; drop one of them"
            )
        if result.memory_flags:
            problem = f"{result.memory_flags[0]} is for Draftlane's n-gram drafter"
            if is_model and mix is False:
                raise UsageError(f"{problem}, which --no-mix-ngram turns off; drop one of them")
            if is_model and not mix and self.from_engine_config:
                raise UsageError(
                    f"{problem}, which joins --speculative-config only with --mix-ngram; add that"
                )
            if self.method in ("off", Method.SUFFIX):
                raise UsageError(f"{problem}, and the method is {self.method}; drop it, or use ngram")
            if self.method is Method.NGRAM and self.from_engine_config:
                raise UsageError(
                    f"{problem}, and --speculative-config selects vLLM's own; "
                    "drop it, or use --speculate ngram"
                )
        return result
