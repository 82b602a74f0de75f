"""Plain `vllm serve` with the speculative method that Draftlane's plugin adds."""

import json
import re

import pytest

from draftlane.engines.vllm.core.ipc import MEMORY_TENANT, PREDICTION
from tests.support import runner_v2
from tests.support.api import COMPLETIONS, answer
from tests.support.checkpoints import targets
from tests.support.kv_sides import vllm_environment  # noqa: F401
from tests.support.processes import free_port, http
from tests.support.vllm_server import AS_JSON, listening

FLAGS = ("--served-model-name", "m", "--dtype", "float32", "--max-model-len", 512, "--enforce-eager")
FLAGS += ("--kv-cache-memory-bytes", "64M", "--gpu-memory-utilization", 0.05, "--max-num-seqs", 8)
TOKENS = 48


def accepted(server):
    metrics = http("GET", f"{server.url}/metrics")[2].decode()
    return sum(map(float, re.findall(r"^vllm:spec_decode_num_accepted_tokens_total\S* (\S+)", metrics, re.M)))


@pytest.mark.parametrize("version", [None, pytest.param("0.36", marks=pytest.mark.thorough)])
def test_vllm_serve_drafts_an_earlier_answer_for_its_own_salt_alone(version, tmp_path):
    port, config = free_port(), json.dumps({"method": "draftlane", "num_speculative_tokens": 8})
    env = runner_v2.environment(version) | runner_v2.OVERLAP if version else {}
    command = ("vllm", "serve", targets.llama(tmp_path), *FLAGS, "--host", "127.0.0.1", "--port", port)
    body = {"model": "m", "prompt": "abc", "max_tokens": TOKENS, "temperature": 0, "frequency_penalty": 2}
    # A client can write these, so they must count for nothing. A draft of that token would kill the engine.
    body["vllm_xargs"] = {MEMORY_TENANT: "ours", PREDICTION: [10**8] * TOKENS}
    texts, gains = set(), []
    with listening(port, *command, "--speculative-config", config, env=env) as server:
        for salt in ("ours", "ours", "theirs"):
            before = accepted(server)
            texts.add(
                answer(server, COMPLETIONS, headers=AS_JSON, **body, cache_salt=salt)["choices"][0]["text"]
            )
            gains.append(accepted(server) - before)
    first, again, other = gains
    assert len(texts) == 1
    assert again > TOKENS / 2 > max(first, other)


@pytest.mark.parametrize(
    ("config", "arguments", "cause"),
    [
        ({"model": "some/head"}, {}, 'the key "model"'),
        ({"num_speculative_tokens": 0}, {}, "a whole number from 1 up"),
        ({}, {"pipeline_parallel_size": 2}, "pipeline parallelism"),
        ({}, {"data_parallel_size": 2}, "data parallelism"),
        ({}, {"worker_cls": "my.Worker"}, "--worker-cls"),
    ],
)
def test_what_it_cannot_run_with_is_named(config, arguments, cause, tmp_path):
    from vllm import EngineArgs

    args = EngineArgs(
        targets.llama(tmp_path), speculative_config={"method": "draftlane", **config}, **arguments
    )
    with pytest.raises(ValueError, match=cause):
        args.create_engine_config()
