"""Applies the patches that every engine gets, in each of its processes."""

from collections.abc import Callable
from functools import cache
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.offloading.events import OffloadingEventsTracker
from vllm.v1.core.sched.output import NewRequestData
from vllm.v1.structured_output import StructuredOutputManager

from draftlane.engines.vllm.patches import grammar_backends, grammar_start, offload_events, resume
from draftlane.engines.vllm.plan import capabilities


class Patches:
    """Patches the process that makes or unpickles it. On the config, it reaches the core and its ranks."""

    def __init__(self) -> None:
        _install()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()


@cache
def _install() -> None:
    release = capabilities.installed()
    if not release.mixes_grammar_backends:
        _wrap(StructuredOutputManager, "grammar_init", grammar_backends.grammar_init)
    _wrap(StructuredOutputManager, "grammar_init", grammar_start.grammar_init)
    _wrap(StructuredOutputManager, "_fill_bitmasks", grammar_start.fill_bitmasks)
    _wrap(NewRequestData, "from_request", resume.new_request_data)
    _wrap(OffloadingEventsTracker, "_build_event_metadata", offload_events.build_event_metadata)
    if hasattr(OffloadingEventsTracker, "on_new_request"):
        _wrap(OffloadingEventsTracker, "on_new_request", offload_events.on_new_request)
    if release.has_runner_v1:
        from vllm.v1.worker.gpu_input_batch import InputBatch

        _wrap(InputBatch, "add_request", resume.add_to_v1_batch)


def _wrap(owner: type, method: str, wrapper: Callable[..., Any]) -> None:
    """`wrapper` gets vLLM's method, and then the arguments of the call."""
    original = getattr(owner, method)
    setattr(owner, method, lambda *args, **kwargs: wrapper(original, *args, **kwargs))
