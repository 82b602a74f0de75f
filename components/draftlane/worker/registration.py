"""What a worker tells the cluster about the model that it serves."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from draftlane.cluster.lane_identity import LaneIdentity
from draftlane.cluster.messages import Lane
from draftlane.engines.base import EngineInfo
from draftlane.engines.tokenizer import speaks_harmony
from draftlane.engines.vllm.command_line import parser_names, server_flags
from draftlane.planning.config import EngineConfig
from draftlane.planning.kv_format import Connector


@dataclass(frozen=True)
class WorkerConfig:
    """The operator's choices that concern the cluster, not the engine."""

    served_name: str
    chat_template: Path | None = None
    aliases: tuple[str, ...] = ()
    """More names that clients may ask for."""
    shared_namespace: str | None = None
    """Where to serve under the bare name too, for a frontend that knows no lanes."""
    acceptance_window: float = 0.0
    """In seconds. At 0 acceptance is not watched."""
    weight: float | None = None
    """For a lane that is not running, and has no policy yet."""
    lane: str | None = None
    """In place of the name that the lane's identity gives it."""


@dataclass(frozen=True)
class ModelRegistration:
    plan: EngineConfig
    config: WorkerConfig
    engine: EngineInfo
    drafter_digest: str | None = None

    @property
    def needs_remote_prefill(self) -> bool:
        """With MoRI-IO, a prompt goes to a prefill worker whenever there is one."""
        return self.engine.kv is not None and self.engine.kv.connector is Connector.MORIIO

    def lane(self) -> Lane:
        identity, plan = self.identity, self.plan
        parsers = parser_names.flags(plan.tool_call_parser, plan.reasoning_parser)
        refuses = set(self.engine.refuses)
        if plan.tool_call_parser is None and not speaks_harmony(self.engine.tokenizer_folder):
            refuses.add("tools")
        return Lane(
            model=self.config.served_name,
            name=self.config.lane or identity.name,
            method=identity.method,
            drafter=identity.drafter,
            context_length=self.engine.context_length,
            refuses=frozenset(refuses),
            undrafted=self.engine.undrafted,
            uses_prediction=self.engine.uses_prediction,
            sets_own_depth=self.engine.sets_own_depth,
            kv=identity.kv,
            aliases=self.config.aliases,
            adapters=self.engine.adapters,
            images=self.engine.images,
            api_flags=server_flags.canonical(plan.api_flags),
            model_flags=(*parsers, *plan.engine_flags.only(*server_flags.READ_BY_THE_RENDERER).argv),
        )

    def settings(self) -> dict[str, str]:
        """What can differ between the workers of one lane, though it seldom should."""
        plan, speculation = self.plan, self.plan.speculation
        shared = plan.engine_flags.only(*server_flags.SHAPE_SAMPLING, *server_flags.READ_BY_THE_RENDERER)
        settings = {
            "engine version": self.engine.version,
            "engine flags": " ".join(server_flags.settings(shared)) or "none",
            "API flags": " ".join(server_flags.settings(plan.api_flags)) or "none",
        }
        if speculation is not None:
            settings |= {
                "drafter files": self.drafter_digest or "",
                "speculative options": json.dumps(dict(speculation.options), sort_keys=True),
                "--depth": "auto" if plan.depth is None else str(plan.depth),
                "--max-depth": str(speculation.max_depth),
                "n-gram memory": str(speculation.ngram.memory_bytes) if speculation.ngram else "none",
            }
        return settings

    @cached_property
    def identity(self) -> LaneIdentity:
        plan, engine = self.plan, self.engine
        speculation, template = plan.speculation, self.config.chat_template
        return LaneIdentity(
            method=speculation.method.value if speculation else None,
            model=plan.model,
            weights=engine.weights,
            drafter=speculation.drafter if speculation else None,
            drafter_revision=speculation.options.get("revision") if speculation else None,
            block_size=engine.block_size,
            context_length=min(engine.context_length, plan.nominal_context(engine.target_context)),
            tool_call_parser=plan.tool_call_parser,
            reasoning_parser=plan.reasoning_parser,
            chat_template=template.read_text("utf-8") if template else None,
            kv=engine.kv,
            api_flags=server_flags.canonical(plan.api_flags.only(*server_flags.SHAPE_ANSWERS)),
            model_flags=server_flags.settings(plan.engine_flags.only(*server_flags.SHAPE_THE_MODEL)),
            adapters=tuple(sorted(f"{adapter.name}={adapter.path}" for adapter in plan.adapters)),
        )
