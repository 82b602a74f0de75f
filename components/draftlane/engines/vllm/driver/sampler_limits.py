"""Refuses what a model runner's sampler cannot do.

The tables of V2's have a fixed width. vLLM 0.32 checks that only in the engine, where an error ends every
request. V1's keeps some state that an answer's tokens do not restore.
"""

from collections.abc import Collection
from typing import Any

from vllm import envs
from vllm.platforms import CpuArchEnum, current_platform

from draftlane.engines.base import CannotResume, InvalidRequest
from draftlane.engines.vllm.plan.capabilities import uses_runner_v2
from draftlane.speculation.opt_out import seed_matters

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


def check_resumable(params: Any, vllm_config: Any) -> None:
    if uses_runner_v2(vllm_config):
        return
    if seed_matters(params.seed, params.temperature) and not _draws_once_a_token(vllm_config):
        raise CannotResume("seed")
    has_budget = params.thinking_token_budget is not None and vllm_config.reasoning_config is not None
    if has_budget and len(vllm_config.reasoning_config.reasoning_end_token_ids or ()) > 1:
        raise CannotResume("thinking_token_budget")  # It would begin the forced ending again.


def _draws_once_a_token(vllm_config: Any) -> bool:
    """Only then can `patches/resume.py` wind a seed's generator forward."""
    if not current_platform.is_cpu() or vllm_config.model_config.use_fp64_gumbel:
        return False
    return current_platform.get_cpu_architecture() in (CpuArchEnum.X86, CpuArchEnum.ARM)


def _check_count(field: str, tokens: int, limit: int) -> None:
    if tokens > limit:
        raise InvalidRequest(
            f"{field} has {tokens} tokens, and this worker's sampler takes {limit}. Send fewer."
        )
