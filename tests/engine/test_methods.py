"""Every drafting method, on real vLLM through the frontend, writes what plain decoding writes.

Plain decoding is done by transformers, which shares no kernel and no cache with the engine.
"""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import pairwise

import pytest

from tests.support.checkpoints import METHODS, write_pair
from tests.support.checkpoints.tokenizer import END, START
from tests.support.checkpoints.weights import ALPHABET
from tests.support.processes import Cluster, http, wait_for

PROMPTS = (
    "Hello",
    "abcdefghijklmnopqrstuvwxyz abcd",
    "Café für zwei, 二人で",
    # A KV block holds 128 tokens on a CPU. This prompt leaves two to cache, and its answer starts a fourth.
    "The quick brown fox jumps over the lazy dog. " * 8,
)
ANSWER_TOKENS = 40
DEPTH = 4
FLAGS = ("--dtype", "float32", "--max-depth", DEPTH, "--served-model-name", "tiny")
FLAGS += ("--max-model-len", 512, "--max-num-seqs", 8)


@cache
def reference_model(target):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(target, dtype="float32")


def decode_plainly(target, prompt):
    """Token ids and their logprobs."""
    import torch

    ids = [START, *f"user\n{prompt}".encode(), END, *b"\n", START, *b"assistant\n"]
    output = reference_model(target).generate(
        torch.tensor([ids]),
        do_sample=False,
        max_new_tokens=ANSWER_TOKENS,
        output_logits=True,
        return_dict_in_generate=True,
    )
    logprobs, tokens = torch.cat(output.logits).log_softmax(-1).max(-1)
    return tokens.tolist(), logprobs.tolist()


def ask(server, prompt):
    request = {
        "model": "tiny",
        "messages": [{"role": "user", "content": prompt}],
        "temperature": 0,
        "max_tokens": ANSWER_TOKENS,
        "logprobs": True,
        "top_logprobs": 1,
        "speculation": {"report": True},
    }
    status, _, body = http("POST", f"{server.url}/v1/chat/completions", request)
    assert status == 200, body
    return json.loads(body)


def ask_together(server):
    with ThreadPoolExecutor(len(PROMPTS)) as pool:
        return list(pool.map(lambda prompt: ask(server, prompt), PROMPTS))


def assert_lossless(responses, expected):
    for response, (tokens, logprobs) in zip(responses, expected, strict=True):
        choice = response["choices"][0]
        assert choice["message"]["content"] == bytes(tokens).decode()
        # Far more sensitive than the text: a stale KV entry moves these long before it changes a choice.
        served = [at["logprob"] for at in choice["logprobs"]["content"]]
        assert served == pytest.approx(logprobs, abs=1e-3)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("checkpoints")


# DSpark needs the interpreter, where test_ngram_on_vllm.py runs it in less time.
SLOW = {"dspark": pytest.mark.thorough}


ALONE = ("--no-mix-ngram",)
LAUNCHES = [
    *(pytest.param(each, (), marks=SLOW.get(each, ()), id=each) for each in METHODS),
    *(
        pytest.param(each, ALONE, marks=() if each == "eagle3" else pytest.mark.thorough, id=f"{each}-alone")
        for each in METHODS
        if each not in ("ngram", "suffix")
    ),
]


@pytest.mark.parametrize(("method", "flags"), LAUNCHES)
def test_method_drafts_and_leaves_the_output_unchanged(method, flags, folder):
    pair = write_pair(method, folder)
    expected = [decode_plainly(pair.target, prompt) for prompt in PROMPTS]

    if method == "suffix":
        flags = ("--share-memory", "all")
    with Cluster() as cluster:  # Under `serve`, nothing is routed by the cache.
        server = cluster.frontend()
        cluster.worker("--speculate", pair.speculate, *FLAGS, *flags, model=pair.target, env=pair.env)
        cluster.wait_for_workers(server, 1)
        governed = ask_together(server)
        mode = server.workers()[0]["governor"]["mode"]
        # The governor may find that drafting does not pay, so the counts are taken at a pinned depth.
        assert http("PATCH", f"{server.url}/draftlane/policy", {"depth": DEPTH})[0] == 200
        wait_for(lambda: server.workers()[0]["governor"]["mode"] == "pinned", "the pin")
        batched = ask_together(server)
        alone = [ask(server, PROMPTS[-1])]
        metrics = http("GET", f"{server.url}/metrics")[2].decode()

    assert_lossless(governed, expected)
    assert_lossless(batched, expected)
    assert_lossless(alone, expected[-1:])
    assert alone[0]["usage"]["prompt_tokens_details"]["cached_tokens"] > 0
    foreseen = re.findall(
        r"^dynamo_component_router_kv_selected_cached_prefix\S+ (.+)", metrics, re.MULTILINE
    )
    assert sum(map(float, foreseen)) > 0, "the router and the worker hash blocks differently"
    assert mode == ("per-request" if method == "ngram" else "uniform")

    reports = [response["speculation"] for response in batched]
    drafted, accepted = (sum(report[count] for report in reports) for count in ("drafted", "accepted"))
    print(f"{method}: {mode}, {drafted} drafted, {accepted} accepted")
    assert {report["method"] for report in reports} == {pair.speculate.partition(":")[0]}
    assert 0 < accepted < drafted
    assert any(report["per_position"][1] for report in reports), "no step accepted two tokens"
    if method == "suffix":
        assert accepted > sum(response["speculation"]["accepted"] for response in governed), "it remembers"
    steps, of_a_reciter = (
        [each["steps"] for each in reports],
        [steps_of_a_reciter(ids) for ids, _ in expected],
    )
    if flags == ALONE:
        # Any drafter is lossless if it is merely rejected. This shows that none of its good drafts is lost.
        assert steps == of_a_reciter
    elif method not in ("ngram", "suffix"):
        assert sum(steps) < sum(of_a_reciter), "the lookups remember the first answers"
        for source in ("engine", "ngram"):
            assert any(report["by_source"][source]["accepted"] for report in reports), source


def steps_of_a_reciter(tokens):
    """How many steps these tokens take, if the drafts are always the next `DEPTH` letters of the alphabet."""
    steps = accepted = 0
    for last, following in pairwise(tokens):
        steps += accepted == 0
        recited = bytes([last, following]) in ALPHABET * 2
        accepted = accepted + 1 if recited and accepted < DEPTH else 0
    return steps


@pytest.mark.parametrize("method", ["ngram", "native_mtp", "gemma4_mtp"])
def test_targets_depend_on_distant_context(method, folder):
    """Otherwise a corrupted KV cache could pass the test above."""
    target = write_pair(method, folder).target
    one, other = (decode_plainly(target, first + PROMPTS[1])[0] for first in "ab")
    assert one != other
