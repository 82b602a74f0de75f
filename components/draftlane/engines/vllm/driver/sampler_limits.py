"""Refuses what Model Runner V2's sampler has no room for.

Its tables have a fixed width. vLLM 0.32 checks that only in the engine, where an error ends every request.
"""

from collections.abc import Collection
from typing import Any

from vllm import envs

from draftlane.engines.base import InvalidRequest
from draftlane.engines.vllm.plan.capabilities import uses_runner_v2

MAX_LOGIT_BIAS = MAX_ALLOWED_TOKEN_IDS = 1024
MAX_STOP_TOKEN_IDS = 120
"""With `min_tokens`. The table holds 128, and vLLM adds the model's own."""


def check(params: Any, llm: Any, refused: Collection[str] = ()) -> None:
    """`refused` are the options that this engine's sampler would pass over."""
    for option in refused:
        if getattr(params, option):
            raise InvalidRequest(f"`{option}` cannot be honoured while this worker speculates. Leave it out.")
    if not uses_runner_v2(llm.vllm_config):
        return
    _check_count("`logit_bias`", len(params.logit_bias or ()), MAX_LOGIT_BIAS)
    _check_count("`allowed_token_ids`", len(params.allowed_token_ids or ()), MAX_ALLOWED_TOKEN_IDS)
    if params.min_tokens:
        _check_count("With `min_tokens`, `stop_token_ids`", len(params.stop_token_ids), MAX_STOP_TOKEN_IDS)
    if params.bad_words:
        params.update_from_tokenizer(llm.get_tokenizer())
        tokens = sum(map(len, params.bad_words_token_ids))
        _check_count("`bad_words`", tokens, envs.VLLM_MAX_BAD_WORDS_TOTAL_TOKENS)


def _check_count(field: str, tokens: int, limit: int) -> None:
    if tokens > limit:
        raise InvalidRequest(
            f"{field} has {tokens} tokens, and this worker's sampler takes {limit}. Send fewer."
        )
