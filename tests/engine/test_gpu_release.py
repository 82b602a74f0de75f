"""The release of vLLM that GPUs get, on a CPU through Triton's interpreter. It is imported once for all."""

from tempfile import TemporaryDirectory

import pytest

from draftlane.engines.vllm.plan.capabilities import RELEASES
from tests.engine.test_methods import (
    ALONE,
    DEPTH,
    FLAGS,
    ask,
    assert_lossless,
    decode_plainly,
    steps_of_a_reciter,
)
from tests.support import runner_v2, warm
from tests.support.api import CHAT, answer
from tests.support.checkpoints import METHODS, write_pair
from tests.support.processes import serve

VERSION = RELEASES[-1].version
PROMPT = "abcdefghijklmnopqrstuvwxyz abcd"
USUAL = ("eagle3", "ngram")
OTHERS = [method for method in METHODS if method not in (*USUAL, "suffix")]
"""Suffix decoding is served in test_lookup_kernels.py."""
WITHOUT_AN_ENGINE = (
    "test_vllm_contract.py",
    "test_vllm_changes.py",
    "test_check_contract.py",
    "test_scheduler.py",
    "test_ngram_scheduler.py",
    "test_graphs.py",
    "test_second_resolution.py",
    "test_lookup_kernels.py",
    "test_hybrid_blocks.py",
    "test_moriio.py",
    "test_transfer_plans.py",
    "test_amd_pairing.py",
)


def test_the_scheduler_connector_and_check_tests_pass_on_it():
    files = [f"tests/engine/{name}" for name in WITHOUT_AN_ENGINE]
    # This pytest is a fork of the warm parent, and so is what it starts. It needs no parent of its own.
    flags = ["--vllm", VERSION, "--cold", "--quiet", "-pno:cacheprovider"]
    with TemporaryDirectory() as folder:  # Under pytest's own, a socket's path would be too long.
        warm.run("pytest", *flags, f"--basetemp={folder}", *files, env=runner_v2.environment(VERSION))


@pytest.mark.parametrize(
    "method", [*USUAL, *(pytest.param(each, marks=pytest.mark.thorough) for each in OTHERS)]
)
def test_it_serves_what_plain_decoding_writes(method, tmp_path):
    pair = write_pair(method, tmp_path)
    tokens, logprobs = decode_plainly(pair.target, PROMPT)
    flags = ("--speculate", pair.speculate, "--depth", DEPTH, "--max-num-batched-tokens", 64, *FLAGS, *ALONE)
    with serve(pair.target, *flags, env=runner_v2.environment(VERSION)) as server:
        [worker] = server.workers()
        # The n-gram drafter has the first answer in its memory for the second.
        responses = [ask(server, PROMPT) for _ in range(2 if method == "ngram" else 1)]
        constrained = answer(
            server,
            CHAT,
            model="tiny",
            messages=[{"role": "user", "content": "Hi"}],
            min_p=0.1,
            response_format={"type": "json_schema", "json_schema": {"name": "n", "schema": {"enum": [1, 2]}}},
            max_tokens=4,
        )

    assert worker["engine_version"].startswith(VERSION)
    assert_lossless(responses, [(tokens, logprobs)] * len(responses))
    assert constrained["choices"][0]["message"]["content"].strip() in ("1", "2")
    report = responses[-1]["speculation"]
    assert 0 < report["accepted"] <= report["drafted"] <= DEPTH * report["steps"]
    if method == "ngram":
        assert report["by_source"]["ngram"]["accepted"] == report["accepted"] > len(tokens) / 2
    else:
        assert report["steps"] == steps_of_a_reciter(tokens)
        assert report["accepted"] < report["drafted"]
