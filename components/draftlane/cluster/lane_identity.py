"""A lane's name. Workers that can stand in for each other arrive at the same one, with no one to assign it.

Policy is stored under that name, so what enters its digest must not change between releases.
"""

import hashlib
from dataclasses import astuple, dataclass

from draftlane.planning.kv_format import KvFormat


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

    @property
    def name(self) -> str:
        parts = [self.model, self.weights, self.drafter, self.drafter_revision]
        settings = [self.block_size, self.context_length]
        rendering = [self.tool_call_parser, self.reasoning_parser, self.chat_template]
        kv = [str(value) for value in astuple(self.kv)] if self.kv else []
        digest = hashlib.sha256(repr((*parts, *settings, *rendering, *kv)).encode()).hexdigest()
        return f"{self.method or 'plain'}-{digest[:4]}"
