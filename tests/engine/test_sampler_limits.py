"""The limits that the worker enforces are those of Model Runner V2's sampler."""

import os
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from draftlane.engines.base import CannotResume, InvalidRequest
from draftlane.engines.vllm import environment


@pytest.fixture(autouse=True)
def vllm_environment():
    with patch.dict(os.environ):
        environment.prepare({})
        yield


@pytest.fixture
def check():
    from vllm.sampling_params import SamplingParams

    from draftlane.engines.vllm.driver import sampler_limits

    tokenizer = SimpleNamespace(encode=lambda text, **_: list(text.encode()), max_token_id=255)

    def check(runner_v2=True, **options):
        config = SimpleNamespace(use_v2_model_runner=runner_v2)
        sampler_limits.check(
            SamplingParams(**options), SimpleNamespace(vllm_config=config, get_tokenizer=lambda: tokenizer)
        )

    return check


def test_what_the_sampler_has_no_room_for_is_refused_before_the_engine(check):
    from vllm import envs
    from vllm.v1.worker.gpu.sample import logit_bias as tables

    options = {
        "logit_bias": (tables.MAX_NUM_LOGIT_BIAS_TOKENS, lambda size: dict.fromkeys(range(size), 1.0)),
        "allowed_token_ids": (tables.MAX_NUM_ALLOWED_TOKEN_IDS, lambda size: list(range(size))),
        "stop_token_ids": (tables.MAX_NUM_STOP_TOKEN_IDS - 8, lambda size: list(range(size))),
        "bad_words": (envs.VLLM_MAX_BAD_WORDS_TOTAL_TOKENS, lambda size: ["a" * size]),
    }
    for name, (limit, of_size) in options.items():
        check(min_tokens=1, **{name: of_size(limit)})
        check(runner_v2=False, min_tokens=1, **{name: of_size(limit + 1)})
        with pytest.raises(InvalidRequest, match=name):
            check(min_tokens=1, **{name: of_size(limit + 1)})


@pytest.mark.parametrize("options", [{"seed": 1}, {"thinking_token_budget": 5}])
def test_runner_v1_resumes_no_stream_whose_state_it_cannot_restore(options):
    from vllm.sampling_params import SamplingParams

    from draftlane.engines.vllm.driver import sampler_limits

    config = SimpleNamespace(
        use_v2_model_runner=True,
        model_config=SimpleNamespace(use_fp64_gumbel=True),
        reasoning_config=SimpleNamespace(reasoning_end_token_ids=[1, 2]),
    )
    sampler_limits.check_resumable(SamplingParams(**options), config)
    config.use_v2_model_runner = False
    sampler_limits.check_resumable(SamplingParams(), config)
    with pytest.raises(CannotResume, match=next(iter(options))):
        sampler_limits.check_resumable(SamplingParams(**options), config)
