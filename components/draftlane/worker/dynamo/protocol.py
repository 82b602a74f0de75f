"""Translates between the pipeline's requests and messages, and the engine seam. Pure."""

import json
from collections.abc import Sequence
from typing import Any

from pydantic import TypeAdapter

from draftlane.cluster.messages import (
    CONTEXT_EXCEEDED,
    CRASHED,
    OPEN_ENDED,
    PROMPT_LOGPROBS,
    PROMPT_TOKENS,
    REPETITION,
    Json,
    RequestOptions,
)
from draftlane.engines.base import (
    EngineInfo,
    EngineOutput,
    EngineRequest,
    ImagePrompt,
    InvalidRequest,
    Logprob,
)
from draftlane.planning.kv_format import KvFormat
from draftlane.speculation.opt_out import wants_drafts

_KV: TypeAdapter[KvFormat | None] = TypeAdapter(KvFormat | None)

# Where the pipeline puts each option that has the same name in vLLM.
_SAMPLING = {
    "sampling_options": (
        "n",
        "temperature",
        "top_p",
        "top_k",
        "min_p",
        "seed",
        "presence_penalty",
        "frequency_penalty",
        "repetition_penalty",
        "include_stop_str_in_output",
    ),
    "stop_conditions": ("max_tokens", "min_tokens", "stop", "ignore_eos"),
    "output_options": ("logprobs", "skip_special_tokens"),
}


def to_engine_request(
    request: Json, request_id: str, engine: EngineInfo, images: ImagePrompt | None = None
) -> EngineRequest:
    options = _options(request)
    extra = request.get("extra_args") or {}
    stops = request["stop_conditions"]
    # Anthropic's clients send a budget to any model. One that does not think is within it.
    budget = options.thinking_budget if engine.can_limit_thinking else None
    asked = {name: request[group].get(name) for group, names in _SAMPLING.items() for name in names}
    asked |= {
        "stop_token_ids": [*(stops.get("stop_token_ids") or ()), *(stops.get("stop_token_ids_hidden") or ())],
        "thinking_token_budget": budget or stops.get("max_thinking_tokens"),
        "allowed_token_ids": (extra.get("sampling_options") or {}).get("allowed_token_ids"),
        "logit_bias": options.logit_bias,
        "bad_words": options.bad_words,
    }
    sampling = {**engine.sampling_defaults, **_given(asked), **options.sampling}
    structure = _structure(sampling.pop("structured_outputs", None), request)
    resumed, prompt = _resumed(request, options), _prompt(request, options, images)
    if resumed:  # The first worker has sent them.
        sampling.pop("prompt_logprobs", None)
    wanted = None if options.max_tokens == OPEN_ENDED else options.max_tokens or stops.get("max_tokens")
    if images is not None and wanted:  # The frontend could not know how much room they leave.
        wanted = max(min(wanted, engine.context_length - len(images.tokens)), 1)
    sampling["max_tokens"] = _max_tokens(len(prompt) - resumed, wanted, engine)
    handoff = handoff_in(request)
    can_draft = not any(sampling.get(name) for name in engine.undrafted)
    return EngineRequest(
        id=request_id,
        prompt=prompt,
        adapter=_adapter(options, engine),
        images=images,
        sampling=sampling,
        drafts=can_draft
        and wants_drafts(options.drafts, sampling.get("seed"), sampling.get("temperature", 1.0)),
        report=options.report,
        structure=structure,
        reasoning=_given({name: extra.get(name) for name in ("reasoning_ended", "reasoning_parser_kwargs")}),
        cache_salt=_cache_salt(request),
        memory_tenant=options.memory_tenant,
        priority=options.priority,
        kind=options.kind,
        log_id=options.request_id,
        trace_headers=options.trace_headers,
        resumed=resumed,
        handoff=handoff,
        remote_prefill_seconds=_from_prefill(request).get("seconds", 0.0),
    )


def images_in(request: Json, engine: EngineInfo) -> tuple[list[int], list[str]]:
    """The prompt without the answer so far, and its images. A worker fetches nothing."""
    media = request.get("multi_modal_data") or {}
    if not any(media.values()):
        return [], []
    urls = [each.get("Url") for each in media.get("image_url", ())]
    if engine.images is None or media.keys() != {"image_url"}:
        raise InvalidRequest("This worker takes no images or other media. Send text.")
    if not all(isinstance(url, str) and url.startswith("data:") for url in urls):
        raise InvalidRequest("This worker takes images only as `data:` URLs.")
    tokens = request["token_ids"]
    return tokens[: len(tokens) - _resumed(request, _options(request))], urls


def is_count_only(request: Json) -> bool:
    return _options(request).count_only


def count_message(images: ImagePrompt) -> dict[str, Any]:
    return {"token_ids": [], "finish_reason": "stop", "engine_data": {PROMPT_TOKENS: images.tokens}}


def crash_message(worker: str) -> dict[str, Any]:
    return {"token_ids": [], "engine_data": {CRASHED: worker}}


def _options(request: Json) -> RequestOptions:
    return RequestOptions.from_annotations(request.get("annotations") or ())


def _resumed(request: Json, options: RequestOptions) -> int:
    return options.max_tokens - request["stop_conditions"]["max_tokens"] if options.max_tokens else 0


def _prompt(request: Json, options: RequestOptions, images: ImagePrompt | None) -> list[int]:
    tokens: list[int] = request["token_ids"]
    if images is None:
        return tokens
    return images.tokens + tokens[len(tokens) - _resumed(request, options) :]


def _adapter(options: RequestOptions, engine: EngineInfo) -> str | None:
    if options.adapter and all(adapter.name != options.adapter for adapter in engine.adapters):
        raise InvalidRequest(f"This worker lacks the adapter {options.adapter}. Add it to --lora-modules.")
    return options.adapter


def _required_taints(request: Json) -> set[str]:
    constraints = (request.get("routing") or {}).get("routing_constraints") or {}
    return set(constraints.get("required_taints") or ())


def prediction_in(request: Json) -> str:
    return _options(request).prediction


def has_ended(request: EngineRequest) -> bool:
    """The pipeline also migrates a stream whose worker was lost just after its last token.

    The frontend matches stop strings itself, and reads nothing after one.
    """
    if not request.resumed:
        return False
    sampling = request.sampling
    return request.resumed >= sampling["max_tokens"] or request.prompt[-1] in sampling["stop_token_ids"]


def broken_off_message() -> dict[str, Any]:
    """The frontend ends the stream as one whose worker was lost, and tries no other."""
    return {"token_ids": [], "finish_reason": "cancelled"}


def is_left_to_decode(request: Json, engine: EngineInfo) -> bool:
    """For a prefill worker, which may also lack the request's adapter, or make other tokens of its images.

    The first of several choices would free the others' KV, and the prompt's logprobs do not travel with it.
    """
    options = _options(request)
    has_choices = (request["sampling_options"].get("n") or 1) > 1
    lacks_something = not _required_taints(request) <= engine.taints
    return has_choices or "prompt_logprobs" in options.sampling or options.count_only or lacks_something


def to_prefill(
    request: Json, request_id: str, engine: EngineInfo, images: ImagePrompt | None = None
) -> EngineRequest:
    options = _options(request)
    prompt = _prompt(request, options, images)
    _max_tokens(len(prompt), None, engine)
    # Decode samples the first token again, so no option matters. MoRI-IO hands over only at a length limit.
    sampling = {"max_tokens": 1, "temperature": 0.0, "ignore_eos": True}
    return EngineRequest(
        request_id,
        prompt,
        sampling,
        adapter=_adapter(options, engine),
        images=images,
        drafts=False,
        cache_salt=_cache_salt(request),
        priority=options.priority,
        log_id=options.request_id,
        trace_headers=options.trace_headers,
        keep_kv=True,
    )


def handoff_message(handoff: Json | None, seconds: float = 0.0, kv: KvFormat | None = None) -> dict[str, Any]:
    """The prefill worker's whole answer. The pipeline puts it in the decode worker's request."""
    params = {"kv_transfer_params": handoff, "seconds": seconds, "kv": _KV.dump_python(kv, mode="json")}
    return {"token_ids": [], "disaggregated_params": params}


def can_use_handoff(request: Json, own: KvFormat | None) -> bool:
    """The pipeline pairs any two workers of a lane, whose drafters may have one name and other contents."""
    sent = _KV.validate_python(_from_prefill(request).get("kv"))
    return sent is None or own is None or not sent.mismatches(own)


def deferral_message(reference: Json) -> dict[str, Any]:
    return {"token_ids": [], "disaggregated_params": {"deferral": reference}}


def deferral_in(request: Json) -> Json | None:
    return _from_prefill(request).get("deferral")


def handoff_in(request: Json) -> Json | None:
    return _from_prefill(request).get("kv_transfer_params")


def _from_prefill(request: Json) -> Json:
    return (request.get("prefill_result") or {}).get("disaggregated_params") or {}


def to_pipeline(output: EngineOutput, request: EngineRequest, generated: int) -> dict[str, Any]:
    """`generated` counts the tokens of all choices so far, this output's included."""
    message: dict[str, Any] = {"index": output.index, "token_ids": output.tokens}
    if output.logprobs is not None:
        message["log_probs"] = [
            next(candidate.logprob for candidate in candidates if candidate.token_id == token)
            for token, candidates in zip(output.tokens, output.logprobs, strict=True)
        ]
        message["top_logprobs"] = _to_json(output.logprobs)
    if output.prompt_logprobs is not None:
        message["engine_data"] = {PROMPT_LOGPROBS: _to_json(output.prompt_logprobs)}
    if request.images is not None and generated == len(output.tokens):
        message.setdefault("engine_data", {})[PROMPT_TOKENS] = request.images.tokens
    if output.finish_reason is not None:
        message["finish_reason"] = output.finish_reason
        if output.finish_reason == REPETITION:
            message["finish_reason"] = "stop"
            message.setdefault("engine_data", {})[REPETITION] = True
        prompt_tokens = len(request.prompt) - request.resumed
        message["completion_usage"] = {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": request.resumed + generated,
            "total_tokens": len(request.prompt) + generated,
            "prompt_tokens_details": {"cached_tokens": min(output.cached_prompt_tokens, prompt_tokens)},
        }
    return message


def _to_json(positions: Sequence[Sequence[Logprob]]) -> list[list[Json]]:
    return [
        [
            {"token_id": each.token_id, "token": each.token, "logprob": each.logprob, "rank": each.rank}
            for each in candidates
        ]
        for candidates in positions
    ]


def refusal(message: str) -> dict[str, Any]:
    """Becomes a 400. So would raising `InvalidArgument`, but Dynamo logs that, and it can quote a request."""
    error = {"error_type": {"Backend": "InvalidArgument"}, "public": {"type": "message", "message": message}}
    return {"_dynamo_annotated": True, "event": "error", "error": error}


def _cache_salt(request: Json) -> str | None:
    return (request.get("routing") or {}).get("cache_salt")


def _given(values: Json) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _max_tokens(prompt_tokens: int, asked: int | None, engine: EngineInfo) -> int:
    room = engine.context_length - prompt_tokens
    if room < (asked or 1):
        answer = f" and `max_tokens` asks for {asked} more" if asked else ""
        fix = "Shorten the prompt or the answer"
        if engine.context_length < engine.target_context:
            fix += ", or add a plain lane: the limit is the drafter's"
        raise InvalidRequest(
            f"{CONTEXT_EXCEEDED} {engine.context_length} tokens, but the prompt has {prompt_tokens}{answer}. "
            f"{fix}."
        )
    wanted: int = asked or engine.sampling_defaults.get("max_tokens", room)
    return min(wanted, room, engine.max_tokens_cap or room)


def _structure(ours: str | None, request: Json) -> Json | None:
    """Our frontend sends it as JSON text. Dynamo's has a field for it, and then does not migrate."""
    guided = json.loads(ours) if ours else request["sampling_options"].get("guided_decoding")
    structure = _given(guided or {})
    structure.pop("backend", None)
    if isinstance(structure.get("structural_tag"), dict):
        structure["structural_tag"] = json.dumps(structure["structural_tag"])
    return structure or None
