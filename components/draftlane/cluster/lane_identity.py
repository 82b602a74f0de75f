"""A lane's name. Workers that can stand in for each other arrive at the same one, with no one to assign it.

Policy is stored under that name, so `worker/former_names.py` must know of each change to its digest.
"""

import hashlib
import re
from dataclasses import asdict, dataclass

from draftlane.errors import UsageError
from draftlane.planning.kv_format import KvFormat
from draftlane.speculation.methods import Method

PLAIN = "plain"

_KV_IN_NAME = (
    "connector",
    "engine",
    "model",
    "revision",
    "dtype",
    "quantization",
    "kv_cache_dtype",
    "fp8_format",
    "attention_backend",
    "block_size",
    "context_length",
    "hybrid_cache",
    "tensor_parallel",
    "drafter",
    "drafter_revision",
    "drafter_kv_cache_dtype",
    "drafter_attention_backend",
    "sharded",
)
"""Listed, so that a new field of `KvFormat` renames no lane."""


@dataclass(frozen=True, kw_only=True)
class LaneIdentity:
    """What the workers of one lane must have in common."""

    method: str | None
    model: str
    weights: str
    drafter: str | None
    drafter_revision: str | None
    block_size: int
    context_length: int
    tool_call_parser: str | None
    reasoning_parser: str | None
    chat_template: str | None
    kv: KvFormat | None
    api_flags: tuple[str, ...] = ()
    """Those that shape answers. Like `adapters`, they leave the name of a launch without them as it was."""
    adapters: tuple[str, ...] = ()
    """Each as NAME=PATH."""
    model_flags: tuple[str, ...] = ()
    """The engine's flags that make it another model, or give it other tokens."""

    @property
    def name(self) -> str:
        parts = [self.model, self.weights, self.drafter, self.drafter_revision]
        settings = [self.block_size, self.context_length]
        rendering = [self.tool_call_parser, self.reasoning_parser, self.chat_template]
        additions = [*self.api_flags, *self.adapters, *self.model_flags]
        digest = _sha256(repr((*parts, *settings, *rendering, *self._kv_fields().values(), *additions)))
        return f"{self.method or PLAIN}-{digest[:4]}"

    def describe(self) -> dict[str, str]:
        """Each field as a short text, for the workers of a named lane to compare."""
        fields = asdict(self) | {"role": "decode" if self.kv else "agg"}
        del fields["kv"]
        if self.chat_template is not None:
            fields["chat_template"] = f"sha256:{_sha256(self.chat_template)[:12]}"
        fields |= {f"kv.{name}": value for name, value in self._kv_fields().items()}
        return {name: str(value or "none") for name, value in fields.items()}

    def _kv_fields(self) -> dict[str, str]:
        return {name: str(getattr(self.kv, name)) for name in _KV_IN_NAME} if self.kv else {}


def check_lane_name(name: str) -> None:
    """For a name that the operator chose. It goes into headers, metric labels and etcd keys."""
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}", name):
        raise UsageError(
            f"--lane is {name[:80]!r}; use 1 to 63 letters, digits, dots, - and _, "
            "with a letter or digit first"
        )
    if name in (PLAIN, *Method):
        raise UsageError(
            f"--lane is {name!r}, which already means any {name} lane in requests and policy; "
            f"use another name, such as {name}-canary"
        )


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
