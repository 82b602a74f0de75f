"""Compares the host's work for a token with that of vLLM's own server, with tool and reasoning parsers on.

    .venv/cuda/bin/python -m tests.support.stand_in python dev/benchmarks/overhead.py

The model has one small layer and no drafter, so that its steps hide little, and on the stand-in GPU nothing.
Three servers stay loaded and take turns: vLLM's, `draftlane serve`, and a frontend with a worker.
"""

import argparse
import asyncio
import itertools
import time
from contextlib import AsyncExitStack
from pathlib import Path
from statistics import median
from urllib.parse import urlsplit

import fleet
import psutil
import random_llama
from servers import draftlane_server, vllm_server

from draftlane.cli.table import table

FLAGS = (
    "--served-model-name",
    "m",
    "--load-format",
    "dummy",
    "--dtype",
    "bfloat16",
    "--max-model-len",
    "1024",
)
FLAGS += ("--max-num-seqs", "256", "--kv-cache-memory-bytes", "256M", "--gpu-memory-utilization", "0.1")
FLAGS += ("--enable-auto-tool-choice", "--tool-call-parser", "hermes", "--reasoning-parser", "qwen3")
OURS = (*FLAGS, "--speculate", "off")
QUIET = "--disable-uvicorn-access-log"
"""As for vLLM's server."""
TOOLS = [{"type": "function", "function": {"name": "save", "parameters": {"type": "object"}}}]
TOKENS = 256
REQUESTS = {1: 8, 64: 192, 256: 512}
"""In one trial, by the number of users."""
_numbers = itertools.count()


def write_model() -> str:
    """Its vocabulary is small too, or a CPU would spend each step on the logits."""
    from transformers import AutoTokenizer, LlamaConfig

    folder = random_llama.FOLDER / "one-layer"
    loaded = AutoTokenizer.from_pretrained(fleet.SMALL_MODEL)
    tokenizer = loaded.train_new_from_iterator([Path(__file__).read_text()], 1000)
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    tokenizer.save_pretrained(folder)
    shape = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2, "num_hidden_layers": 1}
    LlamaConfig(architectures=["LlamaForCausalLM"], vocab_size=len(tokenizer), **shape).save_pretrained(
        folder
    )
    return str(folder)


def process_at(url: str) -> psutil.Process:
    """The child that was told to listen there, without the engine's processes under it."""
    return next(child for child in psutil.Process().children() if str(urlsplit(url).port) in child.cmdline())


async def trial(url: str, users: int, stream: bool) -> tuple[float, float]:
    """Tokens for a second, and for a second of the API process's CPU time."""
    process, requests = process_at(url), iter(range(REQUESTS[users]))

    async def user() -> int:
        tokens = 0
        for _ in requests:
            body = fleet.chat(
                f"Request {next(_numbers)}: compare the host's work.", TOKENS, stream, tools=TOOLS
            )
            tokens += (await fleet.ask(client, url, body)).tokens
        return tokens

    async with fleet.session() as client:
        began, cpu_before = time.perf_counter(), sum(process.cpu_times()[:2])
        tokens = sum(await asyncio.gather(*(user() for _ in range(users))))
        assert tokens == REQUESTS[users] * TOKENS, "a request failed"
        return tokens / (time.perf_counter() - began), tokens / (sum(process.cpu_times()[:2]) - cpu_before)


async def compare(urls: dict[str, str], rounds: int) -> str:
    ours = [arm for arm in urls if arm != "vllm"]
    rows = [["users", "streamed", "vLLM, tokens/s", *ours, *(f"{arm}, by CPU" for arm in ours)]]
    for url in urls.values():
        await trial(url, 64, stream=True)
    for users, stream in itertools.product(REQUESTS, (True, False)):
        speed: dict[str, list[float]] = {arm: [] for arm in urls}
        thrift: dict[str, list[float]] = {arm: [] for arm in urls}
        for arm in fleet.interleaved(list(urls), rounds):
            per_second, per_cpu_second = await trial(urls[arm], users, stream)
            speed[arm].append(per_second)
            thrift[arm].append(per_cpu_second)
        ratios = [fleet.ratio(figures[arm], figures["vllm"]) for figures in (speed, thrift) for arm in ours]
        rows.append([str(users), "yes" if stream else "no", f"{median(speed['vllm']):,.0f}", *ratios])
    sizes = (f"{arm} {process_at(url).memory_info().rss / 1e6:.0f} MB" for arm, url in urls.items())
    return f"{table(rows)}\nThe API process's memory: {', '.join(sizes)}."


async def main(args: argparse.Namespace) -> None:
    model = write_model()
    eager = ("--enforce-eager",) if args.enforce_eager else ()
    async with AsyncExitStack() as stack:
        vllm = await stack.enter_async_context(vllm_server(model, (*FLAGS, *eager)))
        serve = await stack.enter_async_context(draftlane_server(model, (*OURS, *eager, QUIET)))
        with fleet.cluster() as cluster:
            front = cluster.frontend(QUIET)
            cluster.worker(*OURS, *eager, model=model)
            cluster.wait_for_workers(front, 1)
            report = await compare({"vllm": vllm.url, "serve": serve.url, "frontend": front.url}, args.rounds)
    print(report)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--enforce-eager", action="store_true", help="for a CPU, which has no graphs")
    asyncio.run(main(parser.parse_args()))
