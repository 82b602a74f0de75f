from dataclasses import replace
from pathlib import Path

import pytest

from draftlane.cluster.messages import RequestOptions
from draftlane.engines.base import EngineInfo, InvalidRequest
from draftlane.worker.dynamo.protocol import to_engine_request

ENGINE = EngineInfo(Path(), context_length=100, block_size=16, kv_blocks=1, max_batch_size=1)


def engine_request(sampling=None, max_tokens=None, prompt=10, **engine):
    request = {
        "token_ids": [1] * prompt,
        "sampling_options": sampling or {},
        "stop_conditions": {"max_tokens": max_tokens},
        "output_options": {},
    }
    return to_engine_request(request, "id", replace(ENGINE, **engine))


def test_the_request_wins_over_the_models_defaults_even_with_zero():
    defaults = {"temperature": 0.6, "top_p": 0.9}
    sampling = engine_request({"temperature": 0, "top_p": None}, sampling_defaults=defaults).sampling
    assert (sampling["temperature"], sampling["top_p"]) == (0, 0.9)


def test_a_seed_opts_out_of_drafts_unless_the_model_is_greedy_by_default():
    assert not engine_request({"seed": 0}).drafts
    assert engine_request({"seed": 0}, sampling_defaults={"temperature": 0}).drafts


@pytest.mark.parametrize(
    ("asked", "engine", "granted"),
    [
        (None, {}, 90),
        (90, {}, 90),
        (None, {"sampling_defaults": {"max_tokens": 20}}, 20),
        (None, {"sampling_defaults": {"max_tokens": 500}}, 90),
        (50, {"sampling_defaults": {"max_tokens": 20}}, 50),
        (50, {"max_tokens_cap": 20}, 20),
    ],
)
def test_max_tokens(asked, engine, granted):
    assert engine_request(max_tokens=asked, **engine).sampling["max_tokens"] == granted


@pytest.mark.parametrize(("prompt", "asked"), [(100, None), (10, 91)])
def test_beyond_the_context_is_refused(prompt, asked):
    with pytest.raises(InvalidRequest, match=f"100 tokens, but the prompt has {prompt}"):
        engine_request(max_tokens=asked, prompt=prompt)


@pytest.mark.parametrize(("can_limit", "budget"), [(True, 9), (False, None)])
def test_anthropics_thinking_budget_reaches_a_model_that_thinks(can_limit, budget):
    annotations = [RequestOptions(thinking_budget=9).to_annotation()]
    request = {"token_ids": [1], "sampling_options": {}, "stop_conditions": {}, "output_options": {}}
    engine = replace(ENGINE, can_limit_thinking=can_limit)
    assert (
        to_engine_request(request | {"annotations": annotations}, "id", engine).sampling.get(
            "thinking_token_budget"
        )
        == budget
    )
