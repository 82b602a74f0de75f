"""Upstream's workers for a test cluster: its mocker, and a scripted one that speculates as SGLang would.

Run as a program, this is the scripted one: `upstream.py NAMESPACE MODEL_FOLDER REQUEST_LOG`.
"""

import asyncio
import json
import os
import sys
from pathlib import Path

ANSWER = "One two three four five six seven eight nine ten"
REFUSED_TEMPERATURE, QUEUED_TEMPERATURE, FAILING_TEMPERATURE = 0.125, 0.25, 0.375
QUEUE_SECONDS = 10
LISTENERS = dict.fromkeys(("DYN_TCP_RPC_HOST", "DYN_TCP_RESPONSE_STREAM_HOST"), "127.0.0.1")


def endpoint(namespace):
    return f"dyn://{namespace}.backend.generate"


def environment(cluster):
    return cluster.env | LISTENERS | {"PYTHONPATH": f"{sys.prefix}/upstream", "DYN_LOG": "warn"}


def mocker_command(namespace, folder, *flags):
    """Told the size of its KV, it does not import transformers to work that out."""
    return (
        *(sys.executable, "-m", "dynamo.mocker", "--model-path", folder, "--endpoint", endpoint(namespace)),
        *("--event-plane", "nats", "--kv-bytes-per-token", "1", *flags),
    )


async def serve_script(namespace, folder, request_log):
    from dynamo.llm import ModelInput, ModelRuntimeConfig, ModelType, WorkerType, register_model
    from dynamo.llm.exceptions import InvalidArgument
    from dynamo.runtime import DistributedRuntime
    from tokenizers import Tokenizer

    tokens = Tokenizer.from_file(f"{folder}/tokenizer.json").encode(ANSWER).ids

    async def generate(request):
        with Path(request_log).open("a") as log:
            print(json.dumps(request), file=log)
        temperature = request["sampling_options"].get("temperature")
        if temperature == REFUSED_TEMPERATURE:
            raise InvalidArgument("Too cold.")
        if temperature == FAILING_TEMPERATURE:
            raise RuntimeError("Out of memory.")
        if temperature == QUEUED_TEMPERATURE:
            await asyncio.sleep(QUEUE_SECONDS)
        yield {"token_ids": tokens[:1]}
        for first in range(1, len(tokens), 3):
            yield {"token_ids": tokens[first : first + 3]}
        yield {"token_ids": [], "finish_reason": "stop"}

    config = ModelRuntimeConfig()
    config.context_length = 512
    config.set_engine_specific("sglang_generate", "true")
    config.set_engine_specific("token_budget", json.dumps({"combined_limit": 508}))
    config.set_engine_specific(
        "spec_decode", json.dumps({"nextn": 3, "method": os.environ.get("DRAFTER", "EAGLE3")})
    )
    runtime = DistributedRuntime(asyncio.get_running_loop(), "etcd", "tcp", event_plane="nats")
    served = runtime.endpoint(endpoint(namespace))
    await register_model(
        *(ModelInput.Tokens, ModelType.Chat | ModelType.Completions, served, folder, "scripted"),
        worker_type=WorkerType.Aggregated,
        needs=[],
        kv_cache_block_size=32,
        runtime_config=config,
    )
    await served.serve_endpoint(generate)


if __name__ == "__main__":
    asyncio.run(serve_script(*sys.argv[1:]))
