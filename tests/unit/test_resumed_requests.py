"""What the worker makes of a stream that has moved, and what the engines without vLLM do with it."""

from dataclasses import replace
from pathlib import Path

import pytest
from tokenizers import Tokenizer

from draftlane.cluster.messages import RequestOptions
from draftlane.engines.base import CannotResume, EngineInfo, EngineRequest
from draftlane.engines.dynamo import wire
from draftlane.engines.dynamo.card import ModelCard
from draftlane.engines.sim.text import TextGenerator
from draftlane.worker.dynamo import protocol
from tests.support.checkpoints.tokenizer import END, write_tokenizer

ENGINE = EngineInfo(Path(), context_length=100, block_size=16, kv_blocks=1, max_batch_size=1)


def moved(answer, **stops):
    """As the pipeline restates a request for 10 tokens, at least 6, after a prompt of 3."""
    limits = {"max_tokens": 10 - len(answer)}
    payload = {
        "token_ids": [1, 2, 3, *answer],
        "sampling_options": {},
        "stop_conditions": limits | stops,
        "output_options": {},
        "annotations": [RequestOptions(max_tokens=10, sampling={"min_tokens": 6}).to_annotation()],
    }
    return protocol.to_engine_request(payload, "id", ENGINE)


def card(framework):
    fields = {"display_name": "m", "model_type": "Chat", "model_input": "Tokens", "kv_cache_block_size": 32}
    runtime = {"runtime_data": {"token_budget": {"combined_limit": 99}}}
    return replace(ModelCard.parse(fields | {"runtime_config": runtime}), framework=framework)


@pytest.mark.parametrize("answer", [[], [7, 8]])
def test_the_limits_count_the_whole_answer(answer):
    request = moved(answer)
    assert request.answer_so_far == answer
    assert (request.sampling["max_tokens"], request.sampling["min_tokens"]) == (10, 6)


@pytest.mark.parametrize(("answer", "has_ended"), [([7] * 9, False), ([7] * 10, True), ([7, 9], True)])
def test_an_answer_that_has_ended_is_recognised(answer, has_ended):
    assert protocol.has_ended(moved(answer, stop_token_ids=[9])) == has_ended


def test_an_upstream_worker_is_asked_for_what_is_left():
    request = moved([7, 8])
    wire.check_resumable(request, card("sglang"))
    stops = wire.token_request(request, "m", 0)["stop_conditions"]
    assert (stops["max_tokens"], stops["min_tokens"]) == (8, 4)


@pytest.mark.parametrize(
    "option", [{"seed": 1}, {"presence_penalty": 1}, {"frequency_penalty": -1}, {"repetition_penalty": 1.1}]
)
def test_an_upstream_worker_gets_no_stream_whose_options_it_would_start_again(option):
    request = moved([7])
    with pytest.raises(CannotResume, match=next(iter(option))):
        wire.check_resumable(replace(request, sampling={**request.sampling, **option}), card("sglang"))
    with pytest.raises(CannotResume, match="structured_outputs"):
        wire.check_resumable(replace(request, structure={"regex": "a+"}), card("trtllm"))


@pytest.mark.parametrize("prompt", [b"Hello", b"<say>one two</say>"])
def test_the_simulated_model_goes_on_from_any_token(prompt, tmp_path):
    write_tokenizer(tmp_path)
    text = TextGenerator(Tokenizer.from_file(str(tmp_path / "tokenizer.json")), END)

    def rest(answer):
        [tokens] = text.continuations(EngineRequest("id", [*prompt, *answer], {}, resumed=len(answer)))
        return [next(tokens) for _ in range(12 - len(answer))]

    whole = rest([])
    assert [rest(whole[:cut]) for cut in range(12)] == [whole[cut:] for cut in range(12)]
