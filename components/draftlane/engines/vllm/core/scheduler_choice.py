"""Picks the scheduler class. Only in the engine core has vLLM decided whether it schedules asynchronously."""

from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler

from draftlane.engines.vllm.core.ipc import GovernorSettings
from draftlane.engines.vllm.core.scheduler import GovernedAsyncScheduler, GovernedScheduler
from draftlane.engines.vllm.ngram.scheduler import NgramAsyncScheduler, NgramScheduler


def governed_scheduler(*, vllm_config: Any, **arguments: Any) -> Any:
    """The `scheduler_cls`."""
    return governed_class(vllm_config)(vllm_config=vllm_config, **arguments)


def governed_class(vllm_config: Any) -> Any:
    is_async = vllm_config.scheduler_config.async_scheduling
    if getattr(vllm_config.speculative_config, "prefill_context_kv_only", False):  # It makes no drafts.
        return AsyncScheduler if is_async else Scheduler
    if GovernorSettings.from_environment().ngram is None:
        return GovernedAsyncScheduler if is_async else GovernedScheduler
    return NgramAsyncScheduler if is_async else NgramScheduler
