"""Compares Draftlane's governor with vLLM's own server at every fixed setting, through HTTP.

    python dev/benchmarks/speed.py --workloads DIR [--json]

DIR holds edit.jsonl and chat.jsonl, with a `prompt` on each line. The mixed workload alternates the two,
unless there is a mixed.jsonl. docs/benchmarks.md has the method and the results.
"""

import argparse
import asyncio
import itertools
import json
import platform
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import asdict, dataclass, field
from importlib import metadata
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import psutil
from load import LoadError, read_prompts, run_load
from servers import Server, ServerError, draftlane_server, vllm_server

from draftlane.worker.preflight.hardware import cpu_has_bfloat16

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
CONCURRENCIES = (1, 24)
# Every server gets these. With a prefix cache, a prompt's cost would depend on what had been sent before.
ENGINE_FLAGS = (
    *("--enforce-eager", "--no-enable-prefix-caching", "--max-model-len", "2048", "--max-num-seqs", "32"),
    *("--kv-cache-memory-bytes", "1G", "--gpu-memory-utilization", "0.02"),
    *("--dtype", "bfloat16" if cpu_has_bfloat16() else "float32"),  # As Draftlane would choose.
)
SERVER_BYTES = (4.5 if cpu_has_bfloat16() else 5.5) * 2**30
"""What one more server needs, with room for the others to grow."""
WARM_UP = "Count from 1 to 9, and again, and again: 1 2 3 4 5 6 7 8 9 1 2 3"


def ngram(depth: int, shortest_match: int, **more: Any) -> dict[str, Any]:
    lookup = {"prompt_lookup_min": shortest_match, "prompt_lookup_max": 8}
    return {"method": "ngram", "num_speculative_tokens": depth, **lookup, **more}


# Each peer has the lookup that suits its depth best. vLLM's default, 5 to 5, is slower for all of them.
FIXED = {"depth 2": ngram(2, 2), "depth 4": ngram(4, 2), "depth 8": ngram(8, 3), "depth 16": ngram(16, 4)}
TABLE = ngram(12, 2, num_speculative_tokens_per_batch_size=[[1, 2, 12], [3, 8, 4], [9, 32, 0]])
PEERS: dict[str, dict[str, Any] | None] = {"plain": None, **FIXED, "table": TABLE}
SERVERS = ("draftlane", "plain", "table", *reversed(FIXED))


@dataclass
class Cell:
    workload: str
    concurrency: int
    rounds: dict[str, list[float]] = field(default_factory=dict)
    """Output tokens per second, by server and round."""

    def rate(self, server: str) -> float:
        return geometric_mean(self.rounds[server])


def start(name: str, model: str) -> AbstractContextManager[Server]:
    if name == "draftlane":
        return draftlane_server(model, ["--speculate", "ngram", *ENGINE_FLAGS])
    return vllm_server(model, ENGINE_FLAGS, PEERS[name])


def read_workloads(folder: Path) -> dict[str, list[str]]:
    edit, chat = (read_prompts(folder / f"{name}.jsonl") for name in ("edit", "chat"))
    if (folder / "mixed.jsonl").exists():
        mixed = read_prompts(folder / "mixed.jsonl")
    else:
        mixed = [prompt for pair in zip(edit, chat, strict=False) for prompt in pair]
    workloads = {"edit": edit, "chat": chat, "mixed": mixed}
    if not all(workloads.values()):
        raise ValueError("a workload has no prompts")
    return workloads


def batch_of(prompts: Sequence[str], count: int, round_: int) -> list[str]:
    """Each round takes the next prompts of the file, and wraps around at its end."""
    return list(itertools.islice(itertools.cycle(prompts), round_ * count, (round_ + 1) * count))


def turns(servers: Sequence[str], shift: int) -> Iterator[str]:
    """So that no server always runs first, or always after the same one."""
    order = servers if shift % 2 else servers[::-1]
    return itertools.islice(itertools.cycle(order), shift // 2, shift // 2 + len(order))


class Lineup:
    """Keeps as many servers loaded as memory allows, so that they can take turns cell by cell."""

    def __init__(self, model: str) -> None:
        self._model = model
        self._loaded: dict[str, tuple[Server, ExitStack]] = {}

    def heats(self) -> Iterator[dict[str, Server]]:
        """Every server once, in as few groups as will fit."""
        waiting = list(SERVERS)
        while waiting:
            if not self._has_room() and self._loaded.keys().isdisjoint(waiting):
                self._loaded.popitem()[1][1].close()
            for name in waiting:
                if name not in self._loaded and (self._has_room() or self._loaded.keys().isdisjoint(waiting)):
                    self._load(name)
            yield {name: self._loaded[name][0] for name in waiting if name in self._loaded}
            waiting = [name for name in waiting if name not in self._loaded]

    def close(self) -> None:
        while self._loaded:
            self._loaded.popitem()[1][1].close()

    def _has_room(self) -> bool:
        return not self._loaded or psutil.virtual_memory().available > SERVER_BYTES

    def _load(self, name: str) -> None:
        say(f"starting {name}")
        stack = ExitStack()
        server = stack.enter_context(start(name, self._model))
        self._loaded[name] = (server, stack)
        asyncio.run(run_load(server.url, self._model, [WARM_UP] * 2, concurrency=2, max_tokens=24))


def measure(args: argparse.Namespace, workloads: Mapping[str, list[str]]) -> list[Cell]:
    cells = [Cell(workload, concurrency) for concurrency in CONCURRENCIES for workload in workloads]
    with closing(Lineup(args.model)) as lineup:
        for round_ in range(args.rounds):
            for heat in lineup.heats():
                for shift, cell in enumerate(cells, start=round_ * (len(cells) + 1)):
                    count = args.requests_alone if cell.concurrency == 1 else args.requests_together
                    prompts = batch_of(workloads[cell.workload], count, round_)
                    for name in turns(list(heat), shift):
                        load = run_load(
                            heat[name].url, args.model, prompts, cell.concurrency, args.max_tokens
                        )
                        cell.rounds.setdefault(name, []).append(asyncio.run(load).tokens_per_second)
                    rates = "  ".join(f"{name} {cell.rounds[name][-1]:.1f}" for name in heat)
                    say(f"round {round_ + 1}, {cell.workload} at {cell.concurrency}: {rates}")
    return cells


def summarise(cells: Sequence[Cell]) -> dict[str, Any]:
    def over(peer: str) -> list[float]:
        return [cell.rate("draftlane") / cell.rate(peer) for cell in cells]

    best_fixed = min(FIXED, key=lambda peer: geometric_mean(over(peer)))
    return {
        "vs_plain": geometric_mean(over("plain")),
        "vs_best_fixed": geometric_mean(over(best_fixed)),
        "vs_table": geometric_mean(over("table")),
        "worst_vs_plain": min(over("plain")),
        "best_fixed": best_fixed,
    }


def describe_setup(args: argparse.Namespace) -> dict[str, Any]:
    sizes = ("model", "rounds", "max_tokens", "requests_alone", "requests_together")
    return {
        **{name: getattr(args, name) for name in sizes},
        "machine": f"{platform.machine()}, {psutil.cpu_count()} CPUs",
        "vllm": metadata.version(metadata.packages_distributions()["vllm"][0]),
        "engine_flags": ENGINE_FLAGS,
        "peers": PEERS,
    }


def print_table(cells: Sequence[Cell], summary: Mapping[str, Any]) -> None:
    print(f"{'tokens/s':12}" + "".join(f"{name:>11}" for name in SERVERS))
    for cell in cells:
        label = f"{cell.workload} at {cell.concurrency}"
        print(f"{label:12}" + "".join(f"{cell.rate(name):11.1f}" for name in SERVERS))
    for key, value in summary.items():
        print(f"{key}: {value:.2f}" if isinstance(value, float) else f"{key}: {value}")


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--workloads", type=Path, required=True, metavar="DIR")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--requests-alone", type=int, default=2, help="per round, at concurrency 1")
    parser.add_argument("--requests-together", type=int, default=24, help="per round, at concurrency 24")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    try:
        workloads = read_workloads(args.workloads)
    except (OSError, ValueError, KeyError) as error:
        parser.error(f"cannot read the workloads in {args.workloads}: {error!r}")
    try:
        cells = measure(args, workloads)
    except (ServerError, LoadError) as error:
        sys.exit(str(error))

    summary = summarise(cells)
    if args.json:
        rows = [{**asdict(c), "tokens_per_second": {name: c.rate(name) for name in SERVERS}} for c in cells]
        print(json.dumps({**summary, "cells": rows, "setup": describe_setup(args)}, indent=2))
    else:
        print_table(cells, summary)


if __name__ == "__main__":
    main()
