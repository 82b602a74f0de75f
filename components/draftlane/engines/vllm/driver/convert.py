"""Translates between the engine seam and vLLM's requests and outputs."""

from dataclasses import replace
from typing import Any

from vllm.sampling_params import (
    RepetitionDetectionParams,
    RequestOutputKind,
    SamplingParams,
    StructuredOutputsParams,
)

from draftlane.engines.base import EngineOutput, EngineRequest, Logprob
from draftlane.engines.vllm.core.ipc import MEMORY_TENANT, NO_DRAFTS, PREDICTION, RESUMED
from draftlane.engines.vllm.driver.transfer import TRANSFERRED, request_params
from draftlane.engines.vllm.ngram import counts
from draftlane.speculation.stats import SpecDecodeStats

_SALT_TAG = "dynamo-cache-salt:"
"""Dynamo recognises a salt in vLLM's KV events by this prefix."""
_FINISH_REASONS = {"abort": "cancelled"}
_IMPOSSIBLE = -9999.0
"""OpenAI's logprob for a token that a grammar rules out. JSON has no infinity."""


class _CheckedParams(SamplingParams):  # type: ignore[misc]
    def verify(self, model_config: Any, speculative_config: Any, _: Any, tokenizer: Any) -> None:
        """The grammar's backend is chosen by now, and what a drafter refuses is fine without drafts."""
        if (self.extra_args or {}).get(NO_DRAFTS):
            speculative_config = None
        super().verify(model_config, speculative_config, None, tokenizer)


def prompt(request: EngineRequest) -> dict[str, Any]:
    salt = {"cache_salt": _SALT_TAG + request.cache_salt} if request.cache_salt else {}
    inputs = request.images.inputs if request.images else {"type": "token"}
    return {**inputs, "prompt_token_ids": request.prompt, **salt}


def sampling_params(request: EngineRequest, vocab_size: int) -> Any:
    sampling = dict(request.sampling)
    if "repetition_detection" in sampling:
        sampling["repetition_detection"] = RepetitionDetectionParams(**sampling["repetition_detection"])
    ours = {
        NO_DRAFTS: not request.drafts,
        # A tokenizer may know tokens that the model lacks, and a draft of one would kill the engine.
        PREDICTION: [token for token in request.prediction if token < vocab_size],
        RESUMED: request.answer_so_far,
        MEMORY_TENANT: request.memory_tenant,
        "kv_transfer_params": request_params(request),
    }
    extra = {name: value for name, value in sampling.pop("extra_args", {}).items() if name not in ours}
    extra |= {name: value for name, value in ours.items() if value}
    return _CheckedParams(
        **sampling,
        structured_outputs=StructuredOutputsParams(**request.structure) if request.structure else None,
        extra_args=extra or None,
        output_kind=RequestOutputKind.DELTA,
        # The frontend makes the text. vLLM needs its own only to see stop strings and to name logprobs.
        detokenize=not sampling.keys().isdisjoint(
            ("stop", "logprobs", "logprob_token_ids", "prompt_logprobs")
        ),
    )


def output(completion: Any, parent: Any, steps: int) -> EngineOutput:
    """From a `CompletionOutput`, and the `RequestOutput` that holds it."""
    result = EngineOutput(completion.index, completion.token_ids)
    result.steps = min(steps, len(result.tokens)) or 1  # A preempted request sits some out.
    result.cached_prompt_tokens = parent.num_cached_tokens or 0
    if parent.metrics.scheduled_ts:
        result.queue_seconds = parent.metrics.scheduled_ts - parent.metrics.queued_ts
    if completion.logprobs is not None:
        result.logprobs = _logprobs(completion.logprobs)
    if parent.prompt_logprobs:
        result.prompt_logprobs = _logprobs(parent.prompt_logprobs[1:])
    if completion.finish_reason is not None:
        result.finish_reason = _FINISH_REASONS.get(completion.finish_reason, completion.finish_reason)
        result.prefill_seconds = max(parent.metrics.first_token_ts - parent.metrics.scheduled_ts, 0)
        result.handoff = parent.kv_transfer_params
        result.transferred_tokens = (result.handoff or {}).get(TRANSFERRED, 0)
        if (drafts := completion.spec_decode_metrics) is not None:
            result.spec_decode = _spec_decode_stats(drafts)
    return result


def _logprobs(positions: Any) -> list[list[Logprob]]:
    return [
        [
            Logprob(token, each.decoded_token or "", max(each.logprob, _IMPOSSIBLE), each.rank)
            for token, each in at.items()
        ]
        for at in positions
    ]


def _spec_decode_stats(metrics: Any) -> SpecDecodeStats:
    stats = SpecDecodeStats.from_histogram(metrics.histogram, metrics.num_draft_tokens)
    drafted, accepted = counts.of_request(metrics)
    return replace(stats, ngram_drafted=drafted, ngram_accepted=accepted)
