"""Turns what vLLM asks of its engine into Dynamo's token request. Pure.

`worker/dynamo/protocol.py` reads it.
"""

import json
from dataclasses import asdict
from typing import Any

from draftlane.cluster.inputs import taints
from draftlane.cluster.messages import AVOID_STANDBYS, OPEN_ENDED, Json
from draftlane.frontend.vllm.attempt import Attempt

UNSTREAMED_PIECE_TOKENS = 256
"""A worker sends such an answer in pieces too, so that it can be counted, and moved to another worker."""

_FROM_GENERATION_CONFIG = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
)
"""These go only if the client gave them. The defaults are the worker's, whose flags may have changed them."""
_OTHER_SAMPLING = ("prompt_logprobs", "logprob_token_ids", "stream_interval", "watermarking")


def token_request(
    attempt: Attempt,
    prompt: Json,
    params: Any,
    reasoning_ended: bool | None = None,
    reasoning_parser_kwargs: Json | None = None,
) -> dict[str, Any]:
    """`prompt` is vLLM's `EngineInput`, and `params` are its `SamplingParams`."""
    request = attempt.request
    is_open_ended = request.features.max_tokens is None and params.max_tokens > 1
    max_tokens = OPEN_ENDED if is_open_ended else params.max_tokens
    adapter = attempt.lane.adapter(request.features.model)
    required = taints([adapter] if adapter else [], attempt.lane.images if "images" in prompt else None)
    options = request.options.model_copy(
        update={
            "adapter": adapter and adapter.name,
            "count_only": not request.route.generates,
            "max_tokens": max_tokens,
            "logit_bias": params.logit_bias,
            "bad_words": params.bad_words or None,
            "sampling": _other_sampling(params, request.stream),
            "memory_tenant": attempt.memory_tenant,
            "request_id": attempt.record.id,
            "trace_headers": attempt.record.spans.headers if attempt.record.spans else None,
        }
    )
    return {
        "model": attempt.lane.address,
        "token_ids": prompt["prompt_token_ids"],
        "multi_modal_data": {"image_url": [{"Url": url} for url in prompt["images"]]}
        if "images" in prompt
        else None,
        "stop_conditions": {
            "max_tokens": max_tokens,
            "stop": params.stop or None,
            "stop_token_ids": list(stop_tokens(params)),
            "ignore_eos": params.ignore_eos,
            "max_thinking_tokens": params.thinking_token_budget,
        },
        "sampling_options": {
            **{name: getattr(params, name) for name in _FROM_GENERATION_CONFIG if name in request.payload},
            "n": params.n,
            "seed": params.seed,
            "include_stop_str_in_output": params.include_stop_str_in_output,
        },
        "output_options": {"logprobs": params.logprobs, "skip_special_tokens": params.skip_special_tokens},
        "eos_token_ids": [],
        "annotations": [options.to_annotation()],
        "routing": {
            "cache_salt": request.tenant.cache_salt,
            "lora_name": adapter and adapter.name,
            "routing_constraints": {**AVOID_STANDBYS, "required_taints": list(required)},
        },
        "extra_args": {
            "sampling_options": {"allowed_token_ids": params.allowed_token_ids},
            "reasoning_ended": reasoning_ended,
            "reasoning_parser_kwargs": reasoning_parser_kwargs,
        },
    }


def stop_tokens(params: Any) -> set[int]:
    """The request's own and, unless it ignores them, the model's."""
    return set(params.stop_token_ids if params.ignore_eos else params.all_stop_token_ids)


def _other_sampling(params: Any, is_streamed: bool) -> dict[str, Any]:
    sampling = {name: getattr(params, name) for name in _OTHER_SAMPLING if getattr(params, name) is not None}
    if not is_streamed:
        sampling["stream_interval"] = UNSTREAMED_PIECE_TOKENS // (1 + abs(params.num_logprobs or 0)) or 1
    if params.min_tokens:  # In Dynamo's own field, a migration would lower it.
        sampling["min_tokens"] = params.min_tokens
    if params.structured_outputs is not None:  # There, it would rule a migration out.
        sampling["structured_outputs"] = json.dumps(_structure(params.structured_outputs))
    if not params.spaces_between_special_tokens:
        sampling["spaces_between_special_tokens"] = False
    if params.repetition_detection is not None:
        sampling["repetition_detection"] = asdict(params.repetition_detection)
    if params.extra_args:
        sampling["extra_args"] = params.extra_args
    return sampling


def _structure(structure: Any) -> dict[str, Any]:
    guided = {
        name: getattr(structure, name) for name in ("json", "regex", "choice", "grammar", "structural_tag")
    }
    if structure.json_object:
        guided["json"] = {"type": "object"}
    for name in ("json", "structural_tag"):
        if guided[name] is not None:
            text = guided[name] if isinstance(guided[name], str) else json.dumps(guided[name])
            guided[name] = json.loads(text, parse_int=_number)
    return guided | {"whitespace_pattern": structure.whitespace_pattern}


def _number(digits: str) -> int | float:
    """Integers have 64 bits in the messages of both vLLM and Dynamo."""
    number = int(digits)
    return number if -(2**63) <= number < 2**64 else float(number)
