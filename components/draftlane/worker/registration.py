"""How a worker presents itself: its lane for Draftlane, and its model card for Dynamo."""

import hashlib
from dataclasses import astuple, dataclass
from pathlib import Path

from dynamo.llm import ModelInput, ModelRuntimeConfig, ModelType, WorkerType, register_model
from dynamo.runtime import Endpoint

from draftlane.cluster.messages import Lane
from draftlane.engines.base import EngineInfo
from draftlane.engines.tokenizer import same_on_every_node
from draftlane.planning.config import EngineConfig
from draftlane.planning.kv_format import Role


@dataclass(frozen=True)
class WorkerConfig:
    """The operator's choices that concern the cluster, not the engine."""

    served_name: str
    chat_template: Path | None = None
    shared_namespace: str | None = None
    """Where to serve under the bare name too, for a frontend that knows no lanes."""
    acceptance_window: float = 0.0
    """In seconds. At 0 acceptance is not watched."""
    weight: float | None = None
    """For a lane that has no policy yet."""


@dataclass(frozen=True)
class ModelRegistration:
    plan: EngineConfig
    offer: WorkerConfig
    engine: EngineInfo

    @property
    def component(self) -> str:
        return "prefill" if self.plan.role is Role.PREFILL else "worker"

    def lane(self) -> Lane:
        """Workers that can stand in for each other arrive at the same name, with no one to assign it.

        Policy is stored under this name, so what enters the digest must not change between releases.
        """
        plan, engine, kv = self.plan, self.engine, self.engine.kv
        method = plan.speculation.method.value if plan.speculation else None
        drafter = plan.speculation.drafter if plan.speculation else None
        drafter_revision = plan.speculation.options.get("revision") if plan.speculation else None
        template = self.offer.chat_template.read_text() if self.offer.chat_template else None
        shared = (
            *(
                plan.model,
                engine.weights,
                drafter,
                drafter_revision,
                engine.block_size,
                engine.context_length,
            ),
            *(plan.tool_call_parser, plan.reasoning_parser, template),
            *(map(str, astuple(kv)) if kv else ()),
        )
        refuses = engine.refuses | ({"tools"} if plan.tool_call_parser is None else set())
        return Lane(
            model=self.offer.served_name,
            name=f"{method or 'plain'}-{hashlib.sha256(repr(shared).encode()).hexdigest()[:4]}",
            method=method,
            drafter=drafter,
            context_length=engine.context_length,
            refuses=refuses if engine.can_prefill else refuses | {"n"},
            kv=kv,
        )

    async def register(self, endpoint: Endpoint, name: str) -> None:
        plan, engine = self.plan, self.engine
        config = ModelRuntimeConfig()
        config.context_length = engine.context_length
        config.total_kv_blocks = engine.kv_blocks
        config.max_num_seqs = engine.max_batch_size
        config.kv_event_publishing_enabled = config.enable_local_indexer = engine.kv_events is not None
        model_type = ModelType.Prefill
        if plan.role is not Role.PREFILL:
            model_type = ModelType.Chat | ModelType.Completions
            config.tool_call_parser, config.reasoning_parser = plan.tool_call_parser, plan.reasoning_parser
        # A worker is ready when one of these sets of peers is. Needing only itself, decode serves alone.
        worker_type, needs = {
            Role.AGG: (WorkerType.Aggregated, []),
            Role.PREFILL: (WorkerType.Prefill, [[WorkerType.Decode]]),
            Role.DECODE: (
                WorkerType.Decode,
                [[WorkerType.Prefill], *[[WorkerType.Decode]] * engine.can_prefill],
            ),
        }[plan.role]
        await register_model(
            ModelInput.Tokens,
            model_type,
            endpoint,
            same_on_every_node(engine.tokenizer_folder),
            name,
            worker_type=worker_type,
            needs=needs,
            kv_cache_block_size=engine.block_size,
            runtime_config=config,
            custom_template_path=str(self.offer.chat_template) if self.offer.chat_template else None,
        )
