"""Chooses the grammar backend for a structured request, and refuses one that would hold up the others."""

import asyncio
import math
from dataclasses import replace
from typing import Any

from vllm.exceptions import VLLMClientError
from vllm.sampling_params import SamplingParams, StructuredOutputsParams
from vllm.v1.structured_output.backend_guidance import process_for_additional_properties

from draftlane.engines.base import EngineRequest, InvalidRequest
from draftlane.engines.vllm.driver.grammar_cost import compile_cost, most_optional_properties

MAX_OPTIONAL_PROPERTIES = 1000
PREFER_GUIDANCE_COST = 64
"""From this `compile_cost` on, llguidance is tried. It builds states only as they are reached."""
MAX_COST = 512
"""For every other backend."""
_BITMASK_WORD_BITS = 32


async def choose_backend(params: Any, request: EngineRequest, llm: Any) -> None:
    """vLLM would parse the grammar on the event loop."""
    if request.structure:
        params.structured_outputs = await asyncio.to_thread(_choose_backend, dict(request.structure), llm)


def failure(request: EngineRequest, has_tokens: bool) -> Exception:
    """For a request that vLLM ended with an error. It names no cause, but has only two."""
    may_be_kv_transfer = request.handoff is not None and not has_tokens
    if not request.structure or may_be_kv_transfer:
        return RuntimeError(f"vLLM failed request {request.id}")
    return InvalidRequest(
        "The structured output's grammar cannot be compiled, or allows no next token. Look for a pattern "
        "that nothing matches, a `$ref` or rule that refers only to itself, or an option that rules it out."
    )


def _choose_backend(constraint: dict[str, Any], llm: Any) -> Any:
    optional = most_optional_properties(constraint)
    if optional > MAX_OPTIONAL_PROPERTIES:
        raise InvalidRequest(
            f"An object in the schema has {optional} optional properties, and may have "
            f"{MAX_OPTIONAL_PROPERTIES}. List some under `required`, or group them in nested objects."
        )
    backend = llm.vllm_config.structured_outputs_config.backend
    if backend == "auto" and not _backends_share_a_bitmask(llm):
        backend = "xgrammar"
    chosen = _validate(constraint, backend, llm)
    cost = compile_cost(constraint)
    if chosen._backend == "guidance" or cost < PREFER_GUIDANCE_COST:
        return chosen
    if backend == "auto" and (lazy := _on_guidance(constraint, llm)):
        return lazy
    if cost > MAX_COST:
        raise InvalidRequest(
            f"The structured output would take {chosen._backend} too long to compile. Use fewer or smaller "
            "counted repetitions: `minLength`, `maxLength`, and `{m,n}` in patterns."
        )
    return chosen


def _on_guidance(constraint: dict[str, Any], llm: Any) -> Any:
    """None if llguidance would refuse it, or read it in another way."""
    if "grammar" in constraint:  # Its lexer is greedy, so the same rules can allow fewer texts.
        return None
    if "json" in constraint:  # XGrammar writes no property that the schema does not list.
        constraint = constraint | {"json": process_for_additional_properties(constraint["json"])}
    try:
        return _validate(constraint, "guidance", llm)
    except (VLLMClientError, ValueError):
        return None


def _validate(constraint: dict[str, Any], backend: str, llm: Any) -> Any:
    """vLLM's own checks, which also record the backend."""
    params = SamplingParams(structured_outputs=StructuredOutputsParams(**constraint))
    config = replace(llm.vllm_config.structured_outputs_config, backend=backend)
    params.verify(llm.model_config, None, config, llm.get_tokenizer())
    return params.structured_outputs


def _backends_share_a_bitmask(llm: Any) -> bool:
    """XGrammar's is as wide as the model's vocabulary. llguidance's also covers the tokenizer's."""
    words: int = math.ceil(llm.model_config.get_vocab_size() / _BITMASK_WORD_BITS)
    return len(llm.get_tokenizer()) <= words * _BITMASK_WORD_BITS
