"""Translates between the engine seam and vLLM's requests and outputs."""

from typing import Any

from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

from draftlane.engines.base import EngineOutput, EngineRequest, Logprob
from draftlane.engines.vllm.governor_client import NO_DRAFTS
from draftlane.engines.vllm.transfer import TRANSFERRED, request_params
from draftlane.speculation.stats import SpecDecodeStats

_SALT_TAG = "dynamo-cache-salt:"
"""Dynamo recognises a salt in vLLM's KV events by this prefix."""
_IMPOSSIBLE = -9999.0
"""OpenAI's logprob for a token that a grammar rules out. JSON has no infinity."""


def prompt(generation: EngineRequest) -> dict[str, Any]:
    salt = {"cache_salt": _SALT_TAG + generation.cache_salt} if generation.cache_salt else {}
    return {"type": "token", "prompt_token_ids": generation.prompt, **salt}


def sampling_params(generation: EngineRequest) -> Any:
    sampling = generation.sampling
    extra = {NO_DRAFTS: not generation.drafts, "kv_transfer_params": request_params(generation)}
    return SamplingParams(
        **sampling,
        structured_outputs=StructuredOutputsParams(**generation.structure) if generation.structure else None,
        extra_args={name: value for name, value in extra.items() if value} or None,
        output_kind=RequestOutputKind.DELTA,
        # The pipeline makes the text. vLLM needs its own only to see stop strings and to name logprobs.
        detokenize="stop" in sampling or "logprobs" in sampling,
    )


def chunk(output: Any, request: Any) -> EngineOutput:
    """From a `CompletionOutput`, and the `RequestOutput` that holds it."""
    result = EngineOutput(output.index, output.token_ids)
    if output.logprobs is not None:
        result.logprobs = [
            [
                Logprob(token, each.decoded_token or "", max(each.logprob, _IMPOSSIBLE), each.rank)
                for token, each in at.items()
            ]
            for at in output.logprobs
        ]
    if output.finish_reason is not None:
        result.finish_reason = {"abort": "cancelled", "repetition": "stop"}.get(
            output.finish_reason, output.finish_reason
        )
        result.cached_prompt_tokens = request.num_cached_tokens or 0
        result.prefill_seconds = max(request.metrics.first_token_ts - request.metrics.scheduled_ts, 0)
        result.handoff = request.kv_transfer_params
        result.transferred_tokens = (result.handoff or {}).get(TRANSFERRED, 0)
        if (drafts := output.spec_decode_metrics) is not None:
            result.spec_decode = SpecDecodeStats.from_histogram(drafts.histogram, drafts.num_draft_tokens)
    return result
