"""Boils a request down to what routing may know of it. Pure."""

import hashlib
from bisect import bisect
from typing import Any

from pydantic_core import to_json

from draftlane.cluster.messages import RoutingFeatures
from draftlane.frontend.http.schema import Object
from draftlane.frontend.request.fields import SpeculationField
from draftlane.speculation.opt_out import seed_matters, wants_drafts

_SIZES = ("short", "medium", "long", "huge")
_SIZE_BYTES = (2**9, 2**12, 2**15)

_USED_IF_TRUE = (
    "allowed_token_ids",
    "bad_words",
    "logit_bias",
    "logprob_token_ids",
    "min_p",
    "min_tokens",
    "repetition_detection",
    "vllm_xargs",
)
_USED_IF_SET = ("prompt_logprobs", "thinking_token_budget")


def routing_features(
    model: str, speculation: SpeculationField, payload: Object, has_prediction: bool, tenant: str | None
) -> RoutingFeatures:
    """A conversation is one tenant's, or its route would confirm another's guess at how it opened."""
    turns: Any = payload.get("messages") or payload.get("input") or payload.get("prompt")
    preamble = payload.get("system") or payload.get("instructions")
    opening = _opening(turns)
    # Only the worker knows the model's default temperature, and it has the last word on drafts.
    drafts = wants_drafts(speculation.enabled, payload.get("seed"), payload.get("temperature", 1.0))
    return RoutingFeatures(
        model=model,
        lane=speculation.lane,
        drafts=drafts,
        fields=_sometimes_refused(payload),
        has_prediction=has_prediction,
        kind=_kind(len(to_json([preamble, turns])), payload, has_prediction),
        max_tokens=next(
            filter(None, map(payload.get, ("max_completion_tokens", "max_tokens", "max_output_tokens"))), None
        ),
        conversation=_digest([tenant, model, preamble, opening]) if opening else None,
        continues=opening is not None
        and any(turn.get("role") == "assistant" for turn in turns[len(opening) :]),
    )


def _sometimes_refused(payload: Object) -> frozenset[str]:
    fields = {name for name in _USED_IF_TRUE if payload.get(name)}
    fields |= {name for name in _USED_IF_SET if payload.get(name) is not None}
    if payload.get("logprobs", False) is not False or payload.get("top_logprobs"):
        fields.add("logprobs")
        if payload.get("echo"):
            fields.add("prompt_logprobs")
    if seed_matters(payload.get("seed"), payload.get("temperature", 1.0)):
        fields.add("seed")
    thinking = payload.get("thinking")
    if isinstance(thinking, dict) and thinking.get("budget_tokens"):
        fields.add("thinking.budget_tokens")
    if payload.get("n", 1) > 1:
        fields.add("n")
    choice = payload.get("tool_choice", "auto")
    if "tools" in payload and "auto" in (choice, isinstance(choice, dict) and choice.get("type")):
        fields.add("tools")  # A forced call is structured output, which needs no parser.
    return frozenset(fields)


def _kind(prompt_bytes: int, payload: Object, has_prediction: bool) -> str:
    """One of sixteen. They are few so that each lane soon has a speed for every one."""
    size = _SIZES[bisect(_SIZE_BYTES, prompt_bytes)]
    if has_prediction:
        return f"{size}+prediction"
    if "tools" in payload:
        return f"{size}+tools"
    formats = [
        payload.get("response_format"),
        *(payload.get(name, {}).get("format") for name in ("text", "output_config")),
    ]
    has_format = any(isinstance(each, dict) and each.get("type") != "text" for each in formats)
    return f"{size}+structured" if has_format or "structured_outputs" in payload else size


def _opening(turns: Any) -> list[Object] | None:
    """The turns up to the user's first, which every later request of the conversation repeats."""
    for count, turn in enumerate(turns if isinstance(turns, list) else (), start=1):
        if isinstance(turn, dict) and turn.get("role") == "user":
            return list(turns[:count])
    return None


def _digest(value: object) -> int:
    return int.from_bytes(hashlib.blake2b(to_json(value), digest_size=7).digest())
