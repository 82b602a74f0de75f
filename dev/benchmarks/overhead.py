#!/usr/bin/env python
"""What Draftlane costs beside vLLM's own server and Dynamo's bare pipeline, from interleaved rounds."""

import argparse
import asyncio
import json
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median
from urllib.request import urlopen

import fleet
import psutil
from load import read_prompts, run_load
from servers import DTYPE, Server, draftlane_server, vllm_server

ENGINE = ("--enforce-eager", "--kv-cache-memory-bytes", "1G", "--gpu-memory-utilization", "0.1")
ENGINE += ("--max-model-len", "2048", "--no-enable-prefix-caching", *DTYPE)
NGRAM = {"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_min": 3, "prompt_lookup_max": 5}
WHOLE_LENGTH = {"ignore_eos": True}

Figures = dict[str, float | list[float]]


def interleaved(arms: Sequence[str], rounds: int) -> Iterator[str]:
    """ABBA, so that neither arm always goes first."""
    for number in range(rounds):
        yield from reversed(arms) if number % 2 else arms


def against_vllm(model: str, prompts: list[str], rounds: int) -> Figures:
    """Both servers stay loaded, with the same engine flags and n-gram at depth 4."""
    figures: Figures = {}
    ours = (*ENGINE, "--speculative-config", json.dumps(NGRAM), "--depth", "4")
    with draftlane_server(model, ours) as draftlane, vllm_server(model, ENGINE, NGRAM) as vllm:
        urls = {"draftlane": draftlane.url, "vllm": vllm.url}
        for concurrency, requests in ((1, 3), (16, 16)):
            speeds: dict[str, list[float]] = {arm: [] for arm in urls}
            for arm in interleaved(list(urls), 1 + rounds):  # The first round warms up.
                run = asyncio.run(
                    run_load(urls[arm], model, prompts[:requests], concurrency, 64, WHOLE_LENGTH)
                )
                speeds[arm].append(run.tokens_per_second)
            ratios = [a / b for a, b in zip(speeds["draftlane"][1:], speeds["vllm"][1:], strict=True)]
            figures[f"vs_vllm_at_{concurrency}"] = median(ratios)
            figures[f"vs_vllm_at_{concurrency}_rounds"] = ratios
        figures["abort_seconds"] = max(abort_seconds(draftlane) for _ in range(rounds))
    return figures


def abort_seconds(server: Server) -> float:
    """From a client's hanging up to a report of an idle engine. Reports come every half second."""

    def running() -> int:
        with urlopen(f"{server.url}/draftlane/status") as status:
            return int(json.load(status)["lanes"][0]["workers"][0]["running"])

    body = {"model": server.model, "prompt": "Once", "max_tokens": 2000, "stream": True, **WHOLE_LENGTH}
    with urlopen(f"{server.url}/v1/completions", json.dumps(body).encode()):
        time.sleep(1)
        assert running()
    left = time.perf_counter()
    while running():
        time.sleep(0.02)
    return time.perf_counter() - left


def against_pipeline(prompts: list[str], rounds: int) -> Figures:
    """One simulated worker behind both. It sends a token a chunk, which is the worst case for a relay."""
    with fleet.cluster() as cluster:
        front, router = cluster.frontend(), cluster.router()
        cluster.worker("--engine", "sim", "--served-model-name", "m", "--speculate", "off")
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
            before = sum(process.cpu_times()[:2])
            run = asyncio.run(run_load(url, model, (prompts * 64)[:64], 64, 256))
            cpu[arm].append((sum(process.cpu_times()[:2]) - before) / run.output_tokens)
            idle = asyncio.run(run_load(url, model, prompts[:1] * 50, 1, 1))
            first[arm].append(median(answer.first_token_seconds for answer in idle.answers))
        memory = sum(psutil.Process(each.popen.pid).memory_info().rss for each in (front, router))
    ratios = [a / b for a, b in zip(cpu["draftlane"][1:], cpu["bare"][1:], strict=True)]
    return {
        "cpu_vs_pipeline": median(ratios),
        "cpu_vs_pipeline_rounds": ratios,
        "cpu_microseconds_per_token": median(cpu["draftlane"][1:]) * 1e6,
        "added_first_token_ms": 1e3
        * median(a - b for a, b in zip(first["draftlane"], first["bare"], strict=True)),
        "frontend_and_router_mb": memory / 1e6,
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
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=("frontend", "engine"))
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    prompts = read_prompts(args.prompts)
    figures: Figures = {"help_seconds": help_seconds()}
    if args.only != "engine":
        figures |= against_pipeline(prompts, args.rounds)
    if args.only != "frontend":
        figures |= against_vllm(args.model, prompts, args.rounds)
    if args.json:
        print(json.dumps(figures, indent=2))
    else:
        for name, value in figures.items():
            print(f"{name:30}", *(f"{each:.3f}" for each in (value if isinstance(value, list) else [value])))


if __name__ == "__main__":
    main()
