"""What only the process that runs the model knows: the runner, attention backends and graphs that it got."""

import logging
from typing import Any

from vllm.compilation.counter import compilation_counter
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase

from draftlane.cluster.status import EngineSetup

log = logging.getLogger(__name__)

EXTENSION = f"{__name__}.SetupReport"


class SetupReport:
    """A `worker_extension_cls`: vLLM mixes it into each process that runs the model."""

    def report_setup(self) -> dict[str, Any] | None:
        """Fields of `EngineSetup`. A description is never worth a failed start, so this does not raise."""
        try:
            return _describe(self)
        except Exception:
            log.debug("The engine cannot be described", exc_info=True)
            return None


async def ask(llm: Any, block_size: int) -> EngineSetup | None:
    """None also where the operator's own `--worker-extension-cls` has taken the place of ours."""
    config = llm.vllm_config
    if not config.parallel_config.worker_extension_cls.startswith("draftlane."):
        return None
    reported = (await llm.collective_rpc("report_setup"))[-1]  # The drafter is on the last pipeline rank.
    if reported is None:
        return None
    return EngineSetup(
        **reported,
        is_asynchronous=bool(config.scheduler_config.async_scheduling),
        planned_graph_mode=config.compilation_config.cudagraph_mode.name,
        block_size=block_size,
    )


def _describe(worker: Any) -> dict[str, Any]:
    compilation = worker.vllm_config.compilation_config
    layers = [
        each for each in compilation.static_forward_context.values() if isinstance(each, AttentionLayerBase)
    ]
    of_target = set(worker.get_model().modules())
    is_v2 = any(".gpu.model_runner" in each.__module__ for each in type(worker.model_runner).__mro__)
    return {
        "device": worker.device.type,
        "runner": "V2" if is_v2 else "V1",
        "attention": _backends([layer for layer in layers if layer in of_target]),
        "drafter_attention": _backends([layer for layer in layers if layer not in of_target]),
        "graph_mode": compilation.cudagraph_mode.name,
        "graphs": compilation_counter.num_cudagraph_captured,
    }


def _backends(layers: list[Any]) -> list[str]:
    return sorted({layer.get_attn_backend().get_name() for layer in layers})
