"""Translates between the engine seam and vLLM's requests and outputs."""

from typing import Any

from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

from draftlane.speculation.tally import Tally
from draftlane.worker.engine import Candidate, Chunk, Generation
from draftlane.worker.vllm.link import NO_DRAFTS

_SALT_TAG = "dynamo-cache-salt:"
"""Dynamo recognises a salt in vLLM's KV events by this prefix."""


def prompt(generation: Generation) -> dict[str, Any]:
    salt = {"cache_salt": _SALT_TAG + generation.cache_salt} if generation.cache_salt else {}
    return {"type": "token", "prompt_token_ids": generation.prompt, **salt}


def sampling_params(generation: Generation) -> Any:
    sampling = generation.sampling
    return SamplingParams(
        **sampling,
        structured_outputs=StructuredOutputsParams(**generation.structure) if generation.structure else None,
        extra_args=None if generation.drafts else {NO_DRAFTS: True},
        output_kind=RequestOutputKind.DELTA,
        # The pipeline makes the text. vLLM needs its own only to see stop strings and to name logprobs.
        detokenize="stop" in sampling or "logprobs" in sampling,
    )


def chunk(output: Any, cached_prompt_tokens: int) -> Chunk:
    result = Chunk(output.index, output.token_ids)
    if output.logprobs is not None:
        result.candidates = [
            [
                Candidate(token, each.decoded_token or "", each.logprob, each.rank)
                for token, each in at.items()
            ]
            for at in output.logprobs
        ]
    if output.finish_reason is not None:
        result.finish_reason = {"abort": "cancelled", "repetition": "stop"}.get(
            output.finish_reason, output.finish_reason
        )
        result.cached_prompt_tokens = cached_prompt_tokens
        if (drafts := output.spec_decode_metrics) is not None:
            result.tally = Tally.from_histogram(drafts.histogram, drafts.num_draft_tokens)
    return result
