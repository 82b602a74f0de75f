"""SmolVLM-256M on real vLLM, with drafting on."""

import pytest

from tests.support.api import CHAT, answer, post
from tests.support.images import APIS, MESSAGES, data_url, picture, prompt_tokens, question, text_of
from tests.support.processes import Cluster, serve, wait_for
from tests.support.vllm_server import AS_JSON, fallback_server

pytestmark = pytest.mark.thorough

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
FLAGS = ("--served-model-name", "m", "--dtype", "float32", "--max-model-len", "1024", "--skip-mm-profiling")
FLAGS += ("--mm-processor-kwargs", '{"do_image_splitting": false}', "--limit-mm-per-prompt.image", "2")
FLAGS += ("--speculate", "ngram", "--depth", "4")
SLOW_STEPS = {"DRAFTLANE_STALL_SECONDS": "120"}
IMAGE_TOKENS = 64
RED, BLUE = data_url(picture("red")), data_url(picture("blue", format="JPEG"))
COLOUR = "What colour is this?"


@pytest.fixture(scope="module")
def server():
    with serve(MODEL, *FLAGS, env=SLOW_STEPS) as server:
        yield server


def ask(server, text, *urls, api=CHAT, max_tokens=4, **options):
    body = question(text, *urls, api=api, max_tokens=max_tokens)
    return answer(server, api, headers=AS_JSON, model="m", temperature=0, **body, **options)


def test_each_api_sees_the_image_and_counts_the_tokens_that_the_model_reads(server):
    counted = answer(server, "/tokenize", model="m", return_token_strs=True, **question(COLOUR, RED))
    assert counted["token_strs"].count("<image>") == IMAGE_TOKENS
    for api in APIS:
        seen = ask(server, COLOUR, RED, api=api)
        assert "red" in text_of(seen).lower()
        assert prompt_tokens(seen) == counted["count"]
    body = question(COLOUR, RED, api=MESSAGES)
    assert answer(server, f"{MESSAGES}/count_tokens", model="m", **body)["input_tokens"] == counted["count"]


def test_another_image_is_not_answered_from_the_cache(server):
    text = COLOUR + " Answer with one word." * 16  # It fills a block.
    assert "red" in text_of(ask(server, text, RED)).lower()
    assert "blue" in text_of(ask(server, text, BLUE)).lower()
    assert ask(server, text, RED)["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_drafts_are_accepted_and_leave_the_answer_as_it_was(server):
    options = {"max_tokens": 12, "ignore_eos": True}
    plain = ask(server, "Describe it.", RED, speculation={"enabled": False}, **options)
    prediction = {"type": "content", "content": text_of(plain)}
    fast = ask(server, "Describe it.", RED, speculation={"report": True}, prediction=prediction, **options)
    assert text_of(fast) == text_of(plain)
    assert fast["speculation"]["accepted"] > 0


def test_a_file_that_breaks_off_is_refused_and_the_engine_lives_on(server):
    status, _, refusal = post(server, CHAT, model="m", **question(COLOUR, data_url(picture()[:60])))
    assert (status, "cannot take these images" in refusal["error"]["message"]) == (400, True)
    assert "red" in text_of(ask(server, COLOUR, RED)).lower()


def test_answers_and_usage_equal_those_of_vllms_own_server(server):
    with fallback_server(MODEL, *FLAGS) as theirs:
        for api in APIS:
            ours, expected = (ask(each, "Name both.", RED, BLUE, api=api) for each in (server, theirs))
            assert (text_of(ours), prompt_tokens(ours)) == (text_of(expected), prompt_tokens(expected))


def test_a_prefill_worker_computes_the_image(server):
    expected = ask(server, COLOUR, BLUE)
    with Cluster(**SLOW_STEPS) as cluster:
        front = cluster.frontend()
        for role in ("prefill", "decode"):
            cluster.worker(*FLAGS, "--role", role, model=MODEL)
        cluster.wait_for_workers(front, 1)
        report = {"speculation": {"report": True}}
        wait_for(lambda: ask(front, "Hi", **report)["speculation"]["transferred_prompt_tokens"], "KV", 300)
        split = ask(front, COLOUR, BLUE, **report)
    assert (text_of(split), prompt_tokens(split)) == (text_of(expected), prompt_tokens(expected))
    assert split["speculation"]["transferred_prompt_tokens"] >= prompt_tokens(split) - 1
