#!/usr/bin/env python
"""What Draftlane costs beside vLLM's own server and Dynamo's bare pipeline, from interleaved rounds."""

import argparse
import asyncio
import json
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import aclosing
from pathlib import Path
from statistics import median
from urllib.parse import urlsplit

import fleet
import psutil
from servers import DTYPE, draftlane_server, vllm_server

from draftlane.child_cleanup import API_SERVER_MARK
from draftlane.client import Client, connect
from draftlane.tuning.load import Trial, run_trial
from draftlane.tuning.prompts import Prompt, PromptFile, read_prompts

ENGINE = ("--enforce-eager", "--kv-cache-memory-bytes", "1G", "--gpu-memory-utilization", "0.1")
ENGINE += ("--max-model-len", "2048", "--no-enable-prefix-caching", *DTYPE)
NGRAM = {"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_min": 3, "prompt_lookup_max": 5}
WHOLE_LENGTH = {"ignore_eos": True}
ONE_LAYER = ("--load-format", "dummy", "--hf-overrides", '{"num_hidden_layers": 1}')
"""With this a CPU steps about as often as a GPU, so that the cost of chunks outweighs that of idling."""
SIMULATED = ("--engine", "sim", "--served-model-name", "m", "--speculate", "off")
STREAMS = 64

Figures = dict[str, float | list[float]]


def interleaved(arms: Sequence[str], rounds: int) -> Iterator[str]:
    """ABBA, so that neither arm always goes first."""
    for number in range(rounds):
        yield from reversed(arms) if number % 2 else arms


def ratio(name: str, ours: Sequence[float], theirs: Sequence[float]) -> Figures:
    """Round by round, without the first, which warms up."""
    ratios = [a / b for a, b in zip(ours[1:], theirs[1:], strict=True)]
    return {name: median(ratios), f"{name}_rounds": ratios}


def process_at(url: str) -> psutil.Process:
    """The child that was told to listen there, without the engine's processes under it."""
    return next(child for child in psutil.Process().children() if str(urlsplit(url).port) in child.cmdline())


def cpu_seconds(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:2])


def megabytes(process: psutil.Process) -> float:
    return process.memory_info().rss / 1e6


async def against_vllm(model: str, prompts: list[Prompt], rounds: int) -> Figures:
    """Both servers stay loaded, with the same engine flags and n-gram at depth 4."""
    figures: Figures = {}
    ours = (*ENGINE, "--speculative-config", json.dumps(NGRAM), "--depth", "4")
    options = {"model": model, "max_tokens": 64, "temperature": 0, **WHOLE_LENGTH}
    async with draftlane_server(model, ours) as draftlane, vllm_server(model, ENGINE, NGRAM) as vllm:
        clients = {"draftlane": draftlane, "vllm": vllm}
        for concurrency, requests in ((1, 2), (16, 16)):
            speeds: dict[str, list[float]] = {arm: [] for arm in clients}
            for arm in interleaved(list(clients), 1 + rounds):  # The first round warms up.
                trial = await run_trial(clients[arm], prompts[:requests], concurrency, options)
                speeds[arm].append(trial.tokens_per_second)
            figures |= ratio(f"vs_vllm_at_{concurrency}", speeds["draftlane"], speeds["vllm"])
        figures["serve_mb"] = megabytes(process_at(draftlane.url))
        figures["abort_seconds"] = max([await abort_seconds(draftlane, model) for _ in range(rounds)])
    return figures


async def against_api_process(prompts: list[Prompt], rounds: int, tool_parser: str | None) -> Figures:
    """A frontend of its own beside vLLM's API process, each over a real engine that sends a token a chunk."""
    flags = (*ENGINE, *ONE_LAYER)
    if tool_parser:
        flags += ("--enable-auto-tool-choice", "--tool-call-parser", tool_parser)
    options = {"model": fleet.SMALL_MODEL, "max_tokens": 128, "temperature": 0, **WHOLE_LENGTH}
    with fleet.cluster() as cluster:
        front = cluster.frontend()
        cluster.worker(*flags, "--speculate", "off", cold=True)
        async with vllm_server(fleet.SMALL_MODEL, flags) as vllm, connect(front.url, is_private=True) as ours:
            cluster.wait_for_workers(front, 1)
            clients = {"draftlane": ours, "vllm": vllm}
            processes = {arm: process_at(client.url) for arm, client in clients.items()}
            cpu: dict[str, list[float]] = {arm: [] for arm in clients}
            for arm in interleaved(list(clients), 1 + rounds):
                before = cpu_seconds(processes[arm])
                trial = await run_trial(clients[arm], (prompts * STREAMS)[:STREAMS], STREAMS, options)
                chunks = sum(answer.chunks for answer in trial.answers)
                cpu[arm].append((cpu_seconds(processes[arm]) - before) / chunks)
            return {
                **ratio("chunk_cpu_vs_vllm", cpu["draftlane"], cpu["vllm"]),
                "chunk_microseconds": 1e6 * median(cpu["draftlane"][1:]),
                "vllm_chunk_microseconds": 1e6 * median(cpu["vllm"][1:]),
                "frontend_mb": megabytes(processes["draftlane"]),
                "vllm_api_process_mb": megabytes(processes["vllm"]),
            }


def over_processes(prompts: list[Prompt], rounds: int, count: int) -> Figures:
    """`--api-server-count` against one process, over the same simulated workers.

    Throughput can only grow where there are cores to spare. The busiest process's share of the CPU time
    says on any machine how far it could.
    """
    with fleet.cluster() as cluster:
        fronts = {
            arm: cluster.frontend("--api-server-count", number)
            for arm, number in (("one", 1), ("several", count))
        }
        for _ in range(count):
            cluster.worker(*SIMULATED)
        processes = {}
        for arm, front in fronts.items():
            cluster.wait_for_workers(front, count)
            first = psutil.Process(front.popen.pid)
            processes[arm] = [
                first,
                *(each for each in first.children() if API_SERVER_MARK in each.cmdline()),
            ]
        shares = []
        cpu: dict[str, list[float]] = {arm: [] for arm in fronts}
        speeds: dict[str, list[float]] = {arm: [] for arm in fronts}
        for arm in interleaved(list(fronts), 1 + rounds):
            before = {process: cpu_seconds(process) for process in processes[arm]}
            run = asyncio.run(greedy_trial(fronts[arm].url, "m", (prompts * STREAMS)[:STREAMS], STREAMS, 128))
            spent = [cpu_seconds(each) - before[each] for each in before]
            cpu[arm].append(sum(spent) / run.tokens)
            if arm == "several":
                shares.append(max(spent) / sum(spent))
            speeds[arm].append(run.tokens_per_second)
        return {
            "busiest_process_share": median(shares[1:]),
            **ratio("cpu_vs_one_process", cpu["several"], cpu["one"]),
            **ratio("throughput_vs_one_process", speeds["several"], speeds["one"]),
            "largest_process_mb": max(map(megabytes, processes["several"])),
        }


async def abort_seconds(client: Client, model: str) -> float:
    """From a client's hanging up to a report of an idle engine. Reports come every half second."""

    async def running() -> int:
        return (await client.status()).lanes[0].workers[0].running

    body = {"model": model, "prompt": "Once", "max_tokens": 2000, "stream": True, **WHOLE_LENGTH}
    async with aclosing(client.events("/v1/completions", body)) as events:
        await anext(events)
        await asyncio.sleep(1)
        assert await running()
    left = time.perf_counter()
    while await running():
        await asyncio.sleep(0.02)
    return time.perf_counter() - left


async def greedy_trial(
    url: str, model: str, prompts: list[Prompt], concurrency: int, max_tokens: int
) -> Trial:
    options = {"model": model, "max_tokens": max_tokens, "temperature": 0}
    async with connect(url, is_private=True) as client:
        return await run_trial(client, prompts, concurrency, options)


def against_pipeline(prompts: list[Prompt], rounds: int) -> Figures:
    """The `dynamo` layer. The simulated worker behind both sends a token a chunk, a relay's worst case."""
    with fleet.cluster() as cluster:
        front, router = cluster.frontend(), cluster.router()
        cluster.worker(*SIMULATED)
        cluster.wait_for_workers(front, 1)
        bare, bare_url = fleet.bare_pipeline(cluster)
        arms = {
            "draftlane": (psutil.Process(front.popen.pid), front.url, "m"),
            "bare": (psutil.Process(bare.popen.pid), bare_url, f"m@{front.lanes()[0]['lane']}"),
        }
        cpu: dict[str, list[float]] = {arm: [] for arm in arms}
        first: dict[str, list[float]] = {arm: [] for arm in arms}
        for arm in interleaved(list(arms), 1 + rounds):
            process, url, model = arms[arm]
            before = cpu_seconds(process)
            run = asyncio.run(greedy_trial(url, model, (prompts * STREAMS)[:STREAMS], STREAMS, 256))
            cpu[arm].append((cpu_seconds(process) - before) / run.tokens)
            idle = asyncio.run(greedy_trial(url, model, prompts[:1] * 50, 1, 1))
            first[arm].append(median(answer.ttft for answer in idle.answers))
        memory = sum(megabytes(psutil.Process(each.popen.pid)) for each in (front, router))
    return {
        **ratio("cpu_vs_pipeline", cpu["draftlane"], cpu["bare"]),
        "cpu_microseconds_per_token": median(cpu["draftlane"][1:]) * 1e6,
        "added_first_token_ms": 1e3
        * median(a - b for a, b in zip(first["draftlane"], first["bare"], strict=True)),
        "frontend_and_router_mb": memory,
    }


def help_seconds() -> float:
    def once() -> float:
        start = time.perf_counter()
        subprocess.run(
            [Path(sys.executable).with_name("draftlane"), "--help"], capture_output=True, check=True
        )
        return time.perf_counter() - start

    return median(once() for _ in range(9))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=Path, required=True, help="JSON Lines with a `prompt` in each")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=("frontend", "chunks", "processes", "engine"))
    parser.add_argument("--api-server-count", type=int, default=2, help="what is compared with one process")
    parser.add_argument("--tool-call-parser", help="for both servers whose chunks are compared")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    prompts = read_prompts(PromptFile(args.prompts))
    figures: Figures = {"help_seconds": help_seconds()}
    if args.only in (None, "frontend"):
        figures |= against_pipeline(prompts, args.rounds)
    if args.only in (None, "chunks"):
        figures |= asyncio.run(against_api_process(prompts, args.rounds, args.tool_call_parser))
    if args.only in (None, "processes"):
        figures |= over_processes(prompts, args.rounds, args.api_server_count)
    if args.only in (None, "engine"):
        figures |= asyncio.run(against_vllm(args.model, prompts, args.rounds))
    if args.json:
        print(json.dumps(figures, indent=2))
    else:
        for name, value in figures.items():
            print(f"{name:30}", *(f"{each:.3f}" for each in (value if isinstance(value, list) else [value])))


if __name__ == "__main__":
    main()
