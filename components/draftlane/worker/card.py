"""How a worker presents itself: its lane for Draftlane, and its model card for Dynamo."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from dynamo.llm import ModelInput, ModelRuntimeConfig, ModelType, WorkerType, register_model
from dynamo.runtime import Endpoint

from draftlane.cluster.messages import Lane
from draftlane.worker.engine import EngineInfo
from draftlane.worker.plan import Plan


@dataclass(frozen=True)
class Offer:
    """The operator's choices that concern the pipeline, not the engine."""

    served_name: str
    chat_template: Path | None = None


def lane_of(plan: Plan, offer: Offer, engine: EngineInfo) -> Lane:
    """Workers that can stand in for each other arrive at the same name, with no one to assign it.

    Policy is stored under this name, so what enters the digest must not change between releases.
    """
    method = plan.speculation.method.value if plan.speculation else None
    drafter = plan.speculation.drafter if plan.speculation else None
    template = offer.chat_template.read_text() if offer.chat_template else None
    shared = (
        *(plan.model, drafter, engine.block_size, engine.context_length),
        *(plan.tool_call_parser, plan.reasoning_parser, template),
    )
    return Lane(
        model=offer.served_name,
        name=f"{method or 'plain'}-{hashlib.sha256(repr(shared).encode()).hexdigest()[:4]}",
        method=method,
        drafter=drafter,
        context_length=engine.context_length,
        refuses=engine.refuses if plan.tool_call_parser else engine.refuses | {"tools"},
    )


async def register(endpoint: Endpoint, lane: Lane, plan: Plan, offer: Offer, engine: EngineInfo) -> None:
    config = ModelRuntimeConfig()
    config.context_length = engine.context_length
    config.total_kv_blocks = engine.kv_blocks
    config.max_num_seqs = engine.max_batch_size
    config.tool_call_parser = plan.tool_call_parser
    config.reasoning_parser = plan.reasoning_parser
    config.kv_event_publishing_enabled = config.enable_local_indexer = engine.kv_events is not None
    await register_model(
        ModelInput.Tokens,
        ModelType.Chat | ModelType.Completions,
        endpoint,
        str(engine.tokenizer_folder),
        lane.address,
        worker_type=WorkerType.Aggregated,
        kv_cache_block_size=engine.block_size,
        runtime_config=config,
        custom_template_path=str(offer.chat_template) if offer.chat_template else None,
    )
