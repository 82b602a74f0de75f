"""The result of planning: what the engine will run, and what the checks said of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from draftlane.planning.adapters import Adapter
from draftlane.planning.finding import Finding, errors_in
from draftlane.planning.flags import Flags
from draftlane.planning.hardware import Hardware
from draftlane.planning.kv_format import Connector, Role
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
    engine_flags: Flags = field(default_factory=Flags)
    """For the engine's parser: defaults, then the operator's. Neither the model nor the drafter is here."""
    api_flags: Flags = field(default_factory=Flags)
    """The flags of vLLM's server that say how requests are rendered and answered. They go to the frontend."""
    adapters: tuple[Adapter, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    """Defaults for the engine's environment. A variable that is already set wins."""
    tool_call_parser: str | None = None
    """In Dynamo's spelling, if Dynamo has it, like `reasoning_parser`. The lane's name depends on both."""
    reasoning_parser: str | None = None
    drafter_context: int | None = None
    """The longest sequence that the drafter can take, where that is below the served context."""
    drafter_overrides: Mapping[str, Any] = field(default_factory=dict)
    """Keys that the engine needs in the drafter's config.json, and does not find there."""
    full_context: int | None = None
    """The model's own context, where the engine will shorten it if it does not fit the GPU."""
    auto_candidates: Sequence[str] = ()
    """The drafters that `auto` chose among, as values of `--speculate`. Empty if the operator chose."""
    has_peers: bool = True
    """Requests may be routed between it and other workers, by what each has cached."""
    role: Role = Role.AGG
    connector: Connector | None = None
    """The one that `--connector` named."""
    kv_offloading_dir: Path | None = None

    def nominal_context(self, fitted: int) -> int:
        """The length that stands for a served context in a lane's name, and in the pairing of two workers.

        What fits varies a little with each start, so a context that was shortened counts as the power of two
        below it.
        """
        if self.full_context is None or fitted >= self.full_context:
            return fitted
        return 1 << (fitted.bit_length() - 1)


@dataclass(frozen=True)
class PreflightResult:
    config: EngineConfig
    findings: Sequence[Finding] = ()
    """The gravest first."""
    candidates: Sequence[str] = ()
    """The drafters worth trying on this target, as values of `--speculate`, the most promising first."""
    weight_bytes_per_device: int | None = None
    device_bytes: int | None = None

    @property
    def errors(self) -> list[Finding]:
        return errors_in(self.findings)
