"""Reads from vLLM's resolved configuration what limits the governor."""

from typing import Any

from draftlane.engines.vllm.core.ipc import GovernorSettings
from draftlane.speculation.governor.modes import EngineTraits

LOOKUP_METHODS = ("ngram", "suffix")


def read_traits(config: Any, settings: GovernorSettings) -> EngineTraits:
    scheduling = config.scheduler_config
    return EngineTraits(
        free_drafts=config.speculative_config.method in LOOKUP_METHODS,
        asynchronous=bool(scheduling.async_scheduling),
        full_graphs=config.compilation_config.cudagraph_mode.has_full_cudagraphs(),
        data_parallel=settings.data_parallel,
        adaptive_verification=config.speculative_config.enable_adaptive_verification,
        operator_table=settings.operator_table,
        ngram=settings.ngram,
        token_budget=scheduling.max_num_scheduled_tokens or scheduling.max_num_batched_tokens,
    )


def drafter_follows(config: Any, engine: EngineTraits) -> bool:
    """Whether the drafter may be told the depth. If not, it drafts to the ceiling and drafts are cut."""
    fixed = config.speculative_config.method == "suffix"  # It asserts that the depth is the configured one.
    return not (fixed or engine.data_parallel or engine.adaptive_verification)
