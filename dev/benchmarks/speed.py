"""Compares Draftlane's governor with vLLM's own server at every fixed setting, through HTTP.

    python dev/benchmarks/speed.py --workloads DIR [--json]
    python dev/benchmarks/speed.py --workloads DIR --speculate eagle3:DRAFT --workload math

DIR holds edit.jsonl and chat.jsonl, with a `prompt` on each line. The mixed workload alternates the two,
unless there is a mixed.jsonl. docs/benchmarks.md has the method and the results.
"""

import argparse
import asyncio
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
from servers import DTYPE, Server, ServerError, draftlane_server, vllm_server

from draftlane.planning.devices import cpu_has_bfloat16
from draftlane.tuning.sweep.design import batch_of, turns

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
CONCURRENCIES = (1, 24)
# Every server gets these. With a prefix cache, a prompt's cost would depend on what had been sent before.
ENGINE_FLAGS = (
    *("--enforce-eager", "--no-enable-prefix-caching", "--max-model-len", "2048", "--max-num-seqs", "32"),
    *("--kv-cache-memory-bytes", "1G", "--gpu-memory-utilization", "0.02"),
    *DTYPE,
)
SERVER_BYTES = (4.5 if cpu_has_bfloat16() else 5.5) * 2**30
"""What one more server needs, with room for the others to grow."""
WARM_UP = "Count from 1 to 9, and again, and again: 1 2 3 4 5 6 7 8 9 1 2 3"


def ngram(depth: int, shortest_match: int, **more: Any) -> dict[str, Any]:
    lookup = {"prompt_lookup_min": shortest_match, "prompt_lookup_max": 8}
    return {"method": "ngram", "num_speculative_tokens": depth, **lookup, **more}


# Each peer has the lookup that suits its depth best. vLLM's default, 5 to 5, is slower for all of them.
NGRAM_PEERS = {
    "table": ngram(12, 2, num_speculative_tokens_per_batch_size=[[1, 2, 12], [3, 8, 4], [9, 32, 0]]),
    **{f"depth {depth}": ngram(depth, match) for depth, match in ((16, 4), (8, 3), (4, 2), (2, 2))},
}
DRAFTER_DEPTHS = (4, 2, 1)


@dataclass(frozen=True)
class Contest:
    model: str
    speculate: str

    @property
    def peers(self) -> dict[str, dict[str, Any] | None]:
        """The speculative config of each of vLLM's own servers."""
        if self.speculate == "ngram":
            return {"plain": None, **NGRAM_PEERS}
        method, _, drafter = self.speculate.partition(":")
        config = {"method": method, "model": drafter}
        return {"plain": None} | {
            f"depth {n}": config | {"num_speculative_tokens": n} for n in DRAFTER_DEPTHS
        }

    @property
    def servers(self) -> list[str]:
        return ["draftlane", *self.peers]

    def start(self, name: str) -> AbstractContextManager[Server]:
        if name == "draftlane":
            return draftlane_server(self.model, ["--speculate", self.speculate, *ENGINE_FLAGS])
        return vllm_server(self.model, ENGINE_FLAGS, self.peers[name])


@dataclass
class Cell:
    workload: str
    concurrency: int
    rounds: dict[str, list[float]] = field(default_factory=dict)
    """Output tokens per second, by server and round."""

    def rate(self, server: str) -> float:
        return geometric_mean(self.rounds[server])


def read_workload(folder: Path, name: str) -> list[str]:
    if name == "mixed" and not (folder / "mixed.jsonl").exists():
        pairs = zip(read_workload(folder, "edit"), read_workload(folder, "chat"), strict=False)
        return [prompt for pair in pairs for prompt in pair]
    if not (prompts := read_prompts(folder / f"{name}.jsonl")):
        raise ValueError(f"{name}.jsonl has no prompts")
    return prompts


class Lineup:
    """Keeps as many servers loaded as memory allows, so that they can take turns cell by cell."""

    def __init__(self, contest: Contest) -> None:
        self._contest = contest
        self._loaded: dict[str, tuple[Server, ExitStack]] = {}

    def heats(self) -> Iterator[dict[str, Server]]:
        """Every server once, in as few groups as will fit."""
        waiting = self._contest.servers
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
        server = stack.enter_context(self._contest.start(name))
        self._loaded[name] = (server, stack)
        asyncio.run(run_load(server.url, server.model, [WARM_UP] * 2, concurrency=2, max_tokens=24))


def measure(args: argparse.Namespace, contest: Contest, workloads: Mapping[str, list[str]]) -> list[Cell]:
    cells = [Cell(workload, concurrency) for concurrency in CONCURRENCIES for workload in workloads]
    with closing(Lineup(contest)) as lineup:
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

    fixed = [name for name in cells[0].rounds if name.startswith("depth")]
    best_fixed = min(fixed, key=lambda peer: geometric_mean(over(peer)))
    return {
        "vs_plain": geometric_mean(over("plain")),
        "vs_best_fixed": geometric_mean(over(best_fixed)),
        "vs_table": geometric_mean(over("table")) if "table" in cells[0].rounds else None,
        "worst_vs_plain": min(over("plain")),
        "worst_vs_best_of_cell": min(min(over(peer)) for peer in fixed),
        "best_fixed": best_fixed,
    }


def describe_setup(args: argparse.Namespace, contest: Contest) -> dict[str, Any]:
    sizes = ("model", "speculate", "rounds", "max_tokens", "requests_alone", "requests_together")
    return {
        **{name: getattr(args, name) for name in sizes},
        "machine": f"{platform.machine()}, {psutil.cpu_count()} CPUs",
        "vllm": metadata.version(metadata.packages_distributions()["vllm"][0]),
        "engine_flags": ENGINE_FLAGS,
        "peers": contest.peers,
    }


def print_table(cells: Sequence[Cell], servers: Sequence[str], summary: Mapping[str, Any]) -> None:
    print(f"{'tokens/s':12}" + "".join(f"{name:>11}" for name in servers))
    for cell in cells:
        label = f"{cell.workload} at {cell.concurrency}"
        print(f"{label:12}" + "".join(f"{cell.rate(name):11.1f}" for name in servers))
    for key, value in summary.items():
        print(f"{key}: {value:.2f}" if isinstance(value, float) else f"{key}: {value}")


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--workloads", type=Path, required=True, metavar="DIR")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--speculate", default="ngram", help="or METHOD:DRAFT")
    parser.add_argument("--workload", action="append", metavar="NAME", help="default: edit, chat and mixed")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--requests-alone", type=int, default=2, help="per round, at concurrency 1")
    parser.add_argument("--requests-together", type=int, default=24, help="per round, at concurrency 24")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    contest = Contest(args.model, args.speculate)
    try:
        names = args.workload or ("edit", "chat", "mixed")
        workloads = {name: read_workload(args.workloads, name) for name in names}
    except (OSError, ValueError, KeyError) as error:
        parser.error(f"cannot read the workloads in {args.workloads}: {error!r}")
    try:
        cells = measure(args, contest, workloads)
    except (ServerError, LoadError) as error:
        sys.exit(str(error))

    summary = summarise(cells)
    if args.json:
        rows = [{**asdict(c), "tokens_per_second": {name: c.rate(name) for name in c.rounds}} for c in cells]
        print(json.dumps({**summary, "cells": rows, "setup": describe_setup(args, contest)}, indent=2))
    else:
        print_table(cells, contest.servers, summary)


if __name__ == "__main__":
    main()
