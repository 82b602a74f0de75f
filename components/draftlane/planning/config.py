"""From what the operator typed to what the engine will run."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from draftlane.planning.hardware import Hardware
from draftlane.planning.kv_format import Role
from draftlane.speculation.methods import Speculation


@dataclass(frozen=True)
class EngineConfig:
    model: str
    """A hub name or a folder."""
    hardware: Hardware
    speculation: Speculation | None
    why: str
    """Which drafter was chosen and why, as a sentence for the log."""
    depth: int | None = None
    """The depth that `--depth N` pinned. None is auto."""
    vllm_flags: tuple[str, ...] = ()
    """For vLLM's parser: defaults first, then the operator's. Neither the model nor the drafter is here."""
    env: Mapping[str, str] = field(default_factory=dict)
    """Defaults for the engine's environment. A variable that is already set wins."""
    tool_call_parser: str | None = None
    """In Dynamo's spelling, like `reasoning_parser`: the pipeline does the parsing."""
    reasoning_parser: str | None = None
    drafter_context: int | None = None
    """The longest sequence that the drafter can take, where that is below the served context."""
    role: Role = Role.AGG
