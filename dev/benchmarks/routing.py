#!/usr/bin/env python
"""Lane routing against Dynamo's KV routing alone, over the same two real workers: one plain, one n-gram."""

import argparse
import asyncio
import json
import os
import time
from dataclasses import dataclass
from pathlib import Path
from random import Random
from statistics import fmean
from typing import Any

import fleet
from overhead import interleaved

from draftlane.client import Client, connect
from draftlane.tuning.prompts import PromptFile, read_prompts

FOLLOW_UPS = ("Make that shorter.", "Now give an example.")
NAMESPACE = "shared"


@dataclass(frozen=True)
class Arm:
    """One frontend, with a cache salt that keeps this run from the prefixes of all others."""

    client: Client
    salt: str

    async def chat(self, messages: list[dict[str, str]], max_tokens: int) -> Any:
        body = {"model": "m", "messages": messages, "max_tokens": max_tokens, "temperature": 0}
        return await self.client.call("POST", "/v1/chat/completions", body | {"cache_salt": self.salt})


async def mean_latency(arm: Arm, arrivals: list[tuple[float, str]], max_tokens: int) -> float:
    """Open loop: requests arrive on time however slow the server is."""

    async def request(at: float, prompt: str) -> float:
        await asyncio.sleep(at)
        start = time.perf_counter()
        await arm.chat([{"role": "user", "content": prompt}], max_tokens)
        return time.perf_counter() - start

    return fmean(await asyncio.gather(*(request(*each) for each in arrivals)))


async def prefix_hit_rate(arm: Arm, openings: list[str]) -> float:
    """The share of prompt tokens found in a cache, over conversations that run at the same time."""

    async def conversation(opening: str) -> list[Any]:
        messages, usage = [], []
        for turn in (opening, *FOLLOW_UPS):
            messages.append({"role": "user", "content": turn})
            answer = await arm.chat(messages, max_tokens=48)
            messages.append({"role": "assistant", "content": answer["choices"][0]["message"]["content"]})
            usage.append(answer["usage"])
        return usage

    usage = [each for turns in await asyncio.gather(*map(conversation, openings)) for each in turns]
    cached = sum(each.get("prompt_tokens_details", {}).get("cached_tokens", 0) for each in usage)
    return float(cached / sum(each["prompt_tokens"] for each in usage))


def schedule(workloads: dict[str, list[str]], args: argparse.Namespace, seed: int) -> list[tuple[float, str]]:
    """Half of each workload, in random order. Uniform times, once sorted, are a Poisson process's."""
    rng = Random(seed)
    prompts = [
        each for pool in workloads.values() for each in rng.sample(pool, args.requests // len(workloads))
    ]
    return [(rng.uniform(0, len(prompts) / args.rate), prompt) for prompt in prompts]


def read_texts(path: Path) -> list[str]:
    return [prompt.messages[-1]["content"] for prompt in read_prompts(PromptFile(path))]


async def compare(urls: dict[str, str], args: argparse.Namespace) -> dict[str, Any]:
    workloads = {name: read_texts(args.workloads / f"{name}.jsonl") for name in ("edit", "chat")}
    latency: dict[str, list[float]] = {name: [] for name in urls}
    hits: dict[str, list[float]] = {name: [] for name in urls}
    for name in interleaved(list(urls), args.rounds):
        number = len(latency[name])  # Both arms get the same requests. The router's learning is counted.
        async with connect(urls[name], is_private=True) as client:
            arrivals = schedule(workloads, args, seed=number)
            latency[name].append(
                await mean_latency(Arm(client, f"{name}{number}"), arrivals, args.max_tokens)
            )
            openings = Random(number).sample(workloads["chat"], args.conversations)
            hits[name].append(await prefix_hit_rate(Arm(client, f"{name}{number}-turns"), openings))
    return {
        "latency_vs_kv_routing": fmean(latency["kv"]) / fmean(latency["lanes"]),
        "hit_rate_points_vs_kv_routing": 100 * (fmean(hits["lanes"]) - fmean(hits["kv"])),
        "mean_latency_seconds": latency,
        "prefix_hit_rate": hits,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--workloads", type=Path, required=True, help="a folder with edit.jsonl and chat.jsonl"
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--rate", type=float, default=0.4, help="requests a second")
    parser.add_argument("--requests", type=int, default=16, help="in each round")
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--conversations", type=int, default=6, help="in each round")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    threads = {"OMP_NUM_THREADS": str(max(len(os.sched_getaffinity(0)) // 2, 1))}
    with fleet.cluster() as cluster:
        front, _ = cluster.frontend(), cluster.router()
        for speculate in ("off", "ngram"):
            flags = ("--served-model-name", "m", "--shared-namespace", NAMESPACE, "--speculate", speculate)
            cluster.worker(*flags, model=args.model, env=threads)
        cluster.wait_for_workers(front, 2)
        urls = {"lanes": front.url, "kv": fleet.bare_pipeline(cluster, NAMESPACE)[1]}
        figures = asyncio.run(compare(urls, args))
        figures["routed"] = {lane["method"] or "plain": lane["routed"] for lane in front.lanes()}
    print(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main()
