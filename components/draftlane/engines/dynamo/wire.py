"""Turns a request into the token request that upstream's handlers read, or refuses it by name. Pure."""

import json
from typing import Any

from draftlane.cluster.messages import OPT_OUT, Json
from draftlane.engines.base import CannotResume, EngineRequest, InvalidRequest
from draftlane.engines.dynamo.card import ModelCard
from draftlane.speculation.opt_out import seed_matters

_SAMPLING = ("temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty")
_HONOURED = {
    *_SAMPLING,
    *("top_k", "seed", "max_tokens", "min_tokens", "stop_token_ids", "ignore_eos", "logprobs"),
    # The lane's worker and the frontend see to these.
    *("n", "stop", "include_stop_str_in_output", "skip_special_tokens", "spaces_between_special_tokens"),
    "stream_interval",
}
"""Any other option is refused. So one that Draftlane gains later is not dropped here."""

_MEANINGFUL_AT_ZERO = ("logprobs", "prompt_logprobs", "thinking_token_budget")

_NEVER_READ = {
    "allowed_token_ids",
    "bad_words",
    "logit_bias",
    "logprob_token_ids",
    "prediction",
    "prompt_logprobs",
    "repetition_detection",
    "thinking_token_budget",
    "vllm_xargs",
}


def refused_fields(card: ModelCard, has_reasoning_parser: bool) -> frozenset[str]:
    """The frontend routes requests that have one of these to another lane."""
    fields = set(_NEVER_READ)
    # Anthropic's clients send a budget to any model, and only one that thinks could exceed it.
    if has_reasoning_parser:
        fields.add("thinking.budget_tokens")
    if card.method is not None:
        fields.add(OPT_OUT)
    if card.framework == "sglang":  # It ignores a seed, unless all of its kernels were made deterministic.
        fields.add("seed")
    if card.framework == "trtllm" and card.method is not None:
        fields |= {"min_p", "min_tokens", "logprobs"}
    return frozenset(fields)


def check(request: EngineRequest, refuses: frozenset[str]) -> None:
    """The frontend routes by the fields that a client sent. A default can also need one of `refuses`."""
    used = {name for name, value in request.sampling.items() if value or name in _MEANINGFUL_AT_ZERO}
    used.discard("seed")
    if _seed(request) is not None:
        used.add("seed")
    unread = (used - _HONOURED) | (used & refuses)
    if not request.drafts and OPT_OUT in refuses:
        unread.add(OPT_OUT)
    if request.structure and request.structure.get("whitespace_pattern"):
        unread.add("whitespace_pattern")
    if unread:
        names = ", ".join(f"`{name}`" for name in sorted(unread))
        raise InvalidRequest(
            f"{names} cannot be honoured by this lane's engine. Leave it out, or use a vLLM lane."
        )


def check_resumable(request: EngineRequest, card: ModelCard) -> None:
    """An upstream worker takes the answer so far for prompt, so what depends on it would start again."""
    sampling = request.sampling
    depends_on_answer = {
        "structured_outputs": bool(request.structure),
        "seed": _seed(request) is not None,
        "presence_penalty": bool(sampling.get("presence_penalty")),
        "frequency_penalty": bool(sampling.get("frequency_penalty")),
        # The other engines apply it to the prompt too.
        "repetition_penalty": card.framework == "sglang" and sampling.get("repetition_penalty", 1) != 1,
    }
    if options := [name for name, is_used in depends_on_answer.items() if is_used]:
        raise CannotResume(", ".join(options))


def token_request(request: EngineRequest, model: str, index: int) -> dict[str, Any]:
    """For one choice. Engines differ in what they do with `n`, so each choice is a request of its own."""
    sampling, seed = request.sampling, _seed(request)
    options = {"temperature": 1.0} | {name: sampling[name] for name in _SAMPLING if name in sampling}
    if sampling.get("top_k", 0) > 0:
        options["top_k"] = sampling["top_k"]
    min_tokens = sampling.get("min_tokens")
    if seed is not None:
        options["seed"] = seed + index  # As vLLM does.
    if request.structure:
        options["guided_decoding"] = _guided_decoding(request.structure)
    return {
        "model": model,
        "token_ids": request.prompt,
        "sampling_options": options,
        "stop_conditions": {
            "max_tokens": sampling["max_tokens"] - request.resumed,
            "min_tokens": min_tokens and max(min_tokens - request.resumed, 0),
            "ignore_eos": sampling.get("ignore_eos", False),
            "stop_token_ids_hidden": list(sampling.get("stop_token_ids", ())),
        },
        "output_options": {"logprobs": sampling.get("logprobs")},
        "eos_token_ids": [],
        "annotations": [],
        "routing": {"cache_salt": request.cache_salt},
        "require_reasoning": bool(request.structure) and request.reasoning.get("reasoning_ended") is False,
        "extra_args": dict(request.reasoning),
    }


def _seed(request: EngineRequest) -> int | None:
    """None also where it has no effect."""
    seed: int | None = request.sampling.get("seed")
    return seed if seed_matters(seed, request.sampling.get("temperature", 1.0)) else None


def _guided_decoding(structure: Json) -> dict[str, Any]:
    guided = dict(structure)
    for name in ("json", "structural_tag"):
        if isinstance(guided.get(name), str):
            guided[name] = json.loads(guided[name])
    return guided
