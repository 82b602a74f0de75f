"""What the tests ask of a server on the stand-in GPU, whose every model repeats its prompt."""

import json
from concurrent.futures import ThreadPoolExecutor

from tests.support.launcher import post
from tests.support.processes import http

START_SECONDS = 1800
"""A first start compiles the model, Triton's kernels and FlashInfer's sampler."""
TINY = ("--served-model-name", "tiny", "--dtype", "bfloat16")
PROMPTS = [f"Request {number} says: the quick brown fox jumps. " * number for number in range(1, 13)]
ANSWER_TOKENS = 150


def status(url):
    return json.loads(http("GET", f"{url}/draftlane/status")[2])


def assert_runs_on_graphs(url):
    [lane] = status(url)["lanes"]
    [worker] = lane["workers"]
    setup = worker["setup"]
    assert (setup["device"], setup["runner"], setup["graph_mode"]) == ("cuda", "V2", "FULL_AND_PIECEWISE")
    assert setup["graphs"] > 0


def complete_together(url):
    """Greedy and sampled requests, some with logprobs. Returns how many tokens were drafted and accepted."""

    def complete(number, prompt):
        request = {"model": "tiny", "prompt": prompt, "max_tokens": ANSWER_TOKENS}
        request |= {"temperature": number % 2, "top_p": 0.9, "speculation": {"report": True}}
        if number % 3 == 0:
            request["logprobs"] = 1
        response = post(f"{url}/v1/completions", request)
        [choice] = response["choices"]
        assert choice["text"] == (prompt * ANSWER_TOKENS)[:ANSWER_TOKENS]
        if "logprobs" in request:
            assert choice["logprobs"]["tokens"] == list(choice["text"])
        return response["speculation"]

    with ThreadPoolExecutor(len(PROMPTS)) as pool:
        reports = list(pool.map(complete, range(len(PROMPTS)), PROMPTS))
    return sum(report["drafted"] for report in reports), sum(report["accepted"] for report in reports)
