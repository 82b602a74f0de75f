"""The model card from which a frontend builds its pipeline to this worker."""

from dynamo.llm import (
    KvRouterConfig,
    ModelInput,
    ModelRuntimeConfig,
    ModelType,
    RouterConfig,
    RouterMode,
    WorkerType,
    register_model,
)
from dynamo.runtime import Endpoint

from draftlane.cluster.dynamo import parsers
from draftlane.cluster.messages import STANDBY_TAINT
from draftlane.engines.tokenizer import same_on_every_node
from draftlane.planning.kv_format import Role
from draftlane.worker.registration import ModelRegistration

_WORKER_TYPES = {
    Role.AGG: WorkerType.Aggregated,
    Role.PREFILL: WorkerType.Prefill,
    Role.DECODE: WorkerType.Decode,
}
_REQUIRED_PEERS: dict[Role, list[list[WorkerType]]] = {
    Role.AGG: [],
    Role.PREFILL: [[WorkerType.Decode]],
    Role.DECODE: [[WorkerType.Prefill], [WorkerType.Decode]],
}
"""A worker is ready when one of these sets of peers is. Needing only itself, decode serves alone."""


async def publish_model_card(endpoint: Endpoint, name: str, model: ModelRegistration, role: Role) -> None:
    """A `role` other than the worker's own is that of a standby."""
    plan, engine = model.plan, model.engine
    config = ModelRuntimeConfig()
    # Dynamo sends nothing to a worker whose card has another length than its peers'. It refuses no
    # request for it, so the worker still serves all that fits.
    config.context_length = model.identity.context_length
    config.total_kv_blocks = engine.kv_blocks
    config.max_num_seqs = engine.max_batch_size
    is_standby = role is not plan.role
    publishes_kv_events = engine.kv_events is not None and not is_standby
    config.kv_event_publishing_enabled = publishes_kv_events or engine.relays_kv_events
    config.enable_local_indexer = publishes_kv_events
    config.enable_eagle = engine.hashes_token_pairs
    config.taints = {STANDBY_TAINT, *engine.taints} if is_standby else engine.taints
    # The cards of one role must agree, so those for prefill leave out what prefill does not use.
    model_type, template = ModelType.Prefill, None
    if role is not Role.PREFILL:
        model_type, template = ModelType.Chat | ModelType.Completions, model.config.chat_template
        config.tool_call_parser, config.reasoning_parser = parsers.for_model_card(
            plan.tool_call_parser, plan.reasoning_parser
        )
    # A card's routing replaces the frontend's, which may skip the prefill worker.
    is_always_remote = role is Role.DECODE and model.needs_remote_prefill
    await register_model(
        ModelInput.Tokens,
        model_type,
        endpoint,
        same_on_every_node(engine.tokenizer_folder),
        name,
        worker_type=_WORKER_TYPES[role],
        needs=_REQUIRED_PEERS[role],
        kv_cache_block_size=engine.block_size,
        runtime_config=config,
        router_config=RouterConfig(RouterMode.KV, KvRouterConfig()) if is_always_remote else None,
        custom_template_path=str(template) if template else None,
    )
