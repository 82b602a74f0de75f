"""What the operator asked for, from `--speculate` or from vLLM's `--speculative-config`."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from draftlane.engines.vllm.speculative_options import validated
from draftlane.errors import UsageError
from draftlane.planning.spelling import suggest
from draftlane.speculation.methods import Method

_NEEDS_DRAFTER = (Method.EAGLE3, Method.DFLASH, Method.DRAFT)
"""MTP and DeepSeek's DSpark may ship inside the target's checkpoint."""

_ALIASES = {"draft_model": Method.DRAFT, "[ngram]": Method.NGRAM}
_NOT_SERVED = {
    "eagle": "eagle3",
    "medusa": "eagle3",
    "mlp_speculator": "eagle3",
    "ngram_gpu": "ngram",
    "custom_class": "draft",
    "extract_hidden_states": "eagle3",
}
"""vLLM's other methods, and the nearest of ours."""


@dataclass(frozen=True)
class SpeculativeArgs:
    method: Method | Literal["auto", "off"] = "auto"
    """With "auto" and a drafter, the drafter's checkpoint tells the method."""
    drafter: str | None = None
    max_depth: int | None = None
    depth: int | None = None
    """Pinned. None leaves the depth to the governor."""
    options: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def parse(cls, speculate: str) -> Self:
        """From the value of `--speculate`: METHOD or METHOD:DRAFTER."""
        name, colon, drafter = speculate.strip().partition(":")
        if speculate.strip().lower() == "off":
            return cls("off")
        if speculate.strip().lower() == "auto":
            return cls("auto")
        if "/" in name:
            raise UsageError(f"--speculate {speculate} names no method; write it as in eagle3:{speculate}")
        method = _method("--speculate", name)
        if not method.has_weights and colon:
            raise UsageError(f"--speculate {method} loads no drafter; drop ':{drafter}'")
        if not drafter and (colon or method in _NEEDS_DRAFTER):
            raise UsageError(f"--speculate {method} needs a hub name or a folder: {method}:DRAFTER")
        return cls(method, drafter or None)

    @classmethod
    def from_vllm_config(cls, config: Mapping[str, Any]) -> Self:
        options = validated(config)
        name, drafter = options.pop("method", None), options.pop("model", None)
        max_depth = options.pop("num_speculative_tokens", None)
        if drafter in ("ngram", "[ngram]", "suffix"):
            name, drafter = name or drafter, None
        if name is None:
            if drafter is None:
                raise UsageError('--speculative-config needs a "method" or a "model"')
            return cls("auto", drafter, max_depth, options=options)
        method = _method("--speculative-config", name)
        if not method.has_weights and drafter:
            raise UsageError(f'--speculative-config: {method} loads no drafter; drop "model"')
        if drafter is None and method in _NEEDS_DRAFTER:
            raise UsageError(f'--speculative-config: {name} needs a "model", a hub name or a folder')
        return cls(method, drafter, max_depth, options=options)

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


def _method(origin: str, name: str) -> Method:
    name = name.lower()
    known = [method.value for method in Method]
    if name in known:
        return Method(name)
    if name in _ALIASES:
        return _ALIASES[name]
    if name.endswith("_mtp"):  # vLLM's older names, one for each model family
        return Method.MTP
    if name in _NOT_SERVED:
        raise UsageError(
            f"{origin}: Draftlane does not serve vLLM's method {name!r}; the nearest is {_NOT_SERVED[name]}"
        )
    if origin == "--speculate":
        known += ["auto", "off"]
    raise UsageError(f"{origin}: unknown method {name!r}; {suggest(name, known)}")
