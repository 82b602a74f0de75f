"""The model card from which a frontend builds its pipeline to this worker."""

from dynamo.llm import ModelInput, ModelRuntimeConfig, ModelType, WorkerType, register_model
from dynamo.runtime import Endpoint

from draftlane.engines.tokenizer import same_on_every_node
from draftlane.planning.kv_format import Role
from draftlane.worker.registration import ModelRegistration

_WORKER_TYPES = {
    Role.AGG: WorkerType.Aggregated,
    Role.PREFILL: WorkerType.Prefill,
    Role.DECODE: WorkerType.Decode,
}


async def publish_model_card(endpoint: Endpoint, name: str, model: ModelRegistration) -> None:
    plan, engine, template = model.plan, model.engine, model.config.chat_template
    config = ModelRuntimeConfig()
    config.context_length = engine.context_length
    config.total_kv_blocks = engine.kv_blocks
    config.max_num_seqs = engine.max_batch_size
    config.kv_event_publishing_enabled = config.enable_local_indexer = engine.kv_events is not None
    model_type = ModelType.Prefill
    if plan.role is not Role.PREFILL:
        model_type = ModelType.Chat | ModelType.Completions
        config.tool_call_parser, config.reasoning_parser = plan.tool_call_parser, plan.reasoning_parser
    await register_model(
        ModelInput.Tokens,
        model_type,
        endpoint,
        same_on_every_node(engine.tokenizer_folder),
        name,
        worker_type=_WORKER_TYPES[plan.role],
        needs=_required_peers(model),
        kv_cache_block_size=engine.block_size,
        runtime_config=config,
        custom_template_path=str(template) if template else None,
    )


def _required_peers(model: ModelRegistration) -> list[list[WorkerType]]:
    """A worker is ready when one of these sets of peers is. Needing only itself, decode serves alone."""
    if model.plan.role is Role.AGG:
        return []
    if model.plan.role is Role.PREFILL:
        return [[WorkerType.Decode]]
    if model.engine.can_prefill:
        return [[WorkerType.Prefill], [WorkerType.Decode]]
    return [[WorkerType.Prefill]]
