"""Our n-gram drafter on real decode workers, whose prompts arrive as KV, while one of them is lost."""

import json
import urllib.request
from contextlib import ExitStack

import pytest

from tests.support import runner_v2
from tests.support.api import COMPLETIONS, answer
from tests.support.checkpoints import write_pair
from tests.support.processes import Cluster, wait_for

FLAGS = ("--served-model-name", "m", "--dtype", "float32", "--max-model-len", "1024")
FLAGS += ("--kv-cache-memory-bytes", "400M", "--depth", "3")
REQUEST = {"model": "m", "prompt": "abcdefghijklmnopqrstuvwxyz abc", "temperature": 0}
STREAMS = 4


def events(stream):
    return [json.loads(line.removeprefix(b"data: ")) for line in stream if line.startswith(b"data: {")]


@pytest.mark.parametrize(
    ("runner", "method"),
    [
        ("v2", "ngram"),
        pytest.param("v2", "eagle3", marks=pytest.mark.thorough),
        pytest.param("v1", "ngram", marks=pytest.mark.thorough),
        pytest.param("v1", "eagle3", marks=pytest.mark.thorough),
    ],
)
def test_a_prediction_is_drafted_on_a_decode_worker_and_again_after_a_migration(runner, method, tmp_path):
    # The answers must outlast the kill, and runner V1 is much faster than the interpreter.
    env, tokens = (runner_v2.environment("0.36") | runner_v2.OVERLAP, 96) if runner == "v2" else ({}, 600)
    pair = write_pair(method, tmp_path)
    flags = (*FLAGS, "--speculate", pair.speculate)
    with Cluster(DRAFTLANE_STALL_SECONDS="60") as cluster, ExitStack() as stack:
        front = cluster.frontend("--remote-prefill", "always")
        _, *decoders = (
            cluster.worker(*flags, "--role", role, model=pair.target, env={"OMP_NUM_THREADS": "1", **env})
            for role in ("prefill", "decode", "decode")
        )
        cluster.wait_for_workers(front, 2)

        def ask(max_tokens, **speculation):
            speculation["report"] = True
            return answer(front, COMPLETIONS, **REQUEST, max_tokens=max_tokens, speculation=speculation)

        wait_for(lambda: ask(1)["speculation"]["transferred_prompt_tokens"], "KV", 300)
        plain = ask(tokens, enabled=False)["choices"][0]["text"]

        streams = []
        for number in range(STREAMS):
            body = REQUEST | {
                "max_tokens": tokens,
                "cache_salt": str(number),
                "prediction": {"type": "content", "content": plain},
                "speculation": {"report": True},
                "stream": True,
                "stream_options": {"include_usage": True},
            }
            opened = urllib.request.urlopen(front.url + COMPLETIONS, json.dumps(body).encode(), timeout=300)
            streams.append(stack.enter_context(opened))
        last = opened.headers["x-request-id"]
        (doomed,) = [worker for worker in decoders if last in worker.log]
        doomed.popen.kill()
        answers = list(map(events, streams))

    migrated = 0
    for chunks in answers:
        assert "".join(choice["text"] for chunk in chunks for choice in chunk["choices"]) == plain
        usage, report = chunks[-1]["usage"], chunks[-1]["speculation"]
        assert usage["completion_tokens"] == tokens
        assert usage["completion_tokens_details"]["accepted_prediction_tokens"] == tokens
        assert report["transferred_prompt_tokens"]
        by_source = report["by_source"]
        assert (
            sum(each["accepted"] for each in by_source.values()) == report["accepted"] > 2 * report["steps"]
        )
        assert by_source["ngram"]["accepted"] > 0
        migrated += 1 + report["steps"] + report["accepted"] < tokens  # A report covers the last worker.
    assert migrated
