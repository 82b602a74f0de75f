"""Loads LoRA adapters into vLLM. It keys their prefix cache and KV events by name."""

from collections.abc import Sequence
from typing import Any

from vllm.lora.request import LoRARequest

from draftlane.errors import DraftlaneError
from draftlane.planning.adapters import Adapter


def lora_requests(adapters: Sequence[Adapter]) -> dict[str, Any]:
    """By name."""
    return {
        each.name: LoRARequest(each.name, number, each.path, is_3d_lora_weight=each.is_3d)
        for number, each in enumerate(adapters, start=1)
    }


async def load_adapter(llm: Any, request: Any) -> None:
    """At start, because one that failed to load for a request would end the engine."""
    try:
        await llm.add_lora(request)
    except Exception as error:  # The engine core passes on only an error's text.
        raise DraftlaneError(
            f"vLLM could not load the adapter {request.name} from {request.path}: {str(error).rstrip('.')}. "
            "Check --lora-modules, and that the adapter was trained for this model."
        ) from None
