"""Compares Draftlane with vLLM's own server at its best settings, through HTTP. It takes 15 to 65 minutes.

    python dev/benchmarks/speed.py --workloads DIR [--json]
    python dev/benchmarks/speed.py --workloads DIR --peers plain --rounds 1
    python dev/benchmarks/speed.py --workloads DIR --speculate eagle3:DRAFT --workload math
    python dev/benchmarks/speed.py --summarise speed.jsonl

DIR holds chat.jsonl, math.jsonl, code.jsonl and edit.jsonl. DIR/more holds other prompts under the same
names, which fill the memory of the servers that have one. docs/benchmarks.md has the method and the results.
"""

import argparse
import asyncio
import itertools
import json
import platform
import random
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import asdict, dataclass
from importlib import metadata
from pathlib import Path
from typing import Any, TextIO

import msgspec
import psutil
from servers import DTYPE, draftlane_server, vllm_server
from speed_summary import OURS, SAMPLED, LoggedTrial, summarise

from draftlane import files
from draftlane.cli import options
from draftlane.cli.table import table
from draftlane.client import Client
from draftlane.errors import DraftlaneError, UsageError
from draftlane.tuning.load import run_trial
from draftlane.tuning.prompts import Prompt, PromptFile, read_prompts
from draftlane.tuning.sweep.plan import rotated

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORKLOADS = ("chat", "math", "code", "edit")
# Every server gets these. With a prefix cache, a prompt's cost would depend on what had been sent before.
ENGINE_FLAGS = (
    *("--enforce-eager", "--no-enable-prefix-caching", "--max-model-len", "2048", "--max-num-seqs", "32"),
    *("--kv-cache-memory-bytes", "1G", "--gpu-memory-utilization", "0.02"),
    *DTYPE,
)
WARM_UP = Prompt("warm-up", ({"role": "user", "content": "Repeat: 1 2 3 4 5 6 7 8 9 1 2 3 4 5 6 7 8 9"},))


def ngram(depth: int, shortest_match: int, **more: Any) -> dict[str, Any]:
    lookup = {"prompt_lookup_min": shortest_match, "prompt_lookup_max": 8}
    return {"method": "ngram", "num_speculative_tokens": depth, **lookup, **more}


# Each n-gram peer has the lookup that suits its depth best. vLLM's default, 5 to 5, is slower for all.
LOOKUP_PEERS = {
    "depth 2": ngram(2, 2),
    "depth 8": ngram(8, 3),
    "table": ngram(12, 2, num_speculative_tokens_per_batch_size=[[1, 2, 12], [3, 8, 4], [9, 32, 0]]),
    "suffix": {"method": "suffix"},
}
DRAFTER_DEPTHS = (1, 2, 4)
SAMPLING_TEMPERATURE = 0.7


@dataclass(frozen=True)
class PlannedBatch:
    """Prompts that the servers answer in turn."""

    workload: str
    concurrency: int
    prompts: list[Prompt]


@dataclass(frozen=True)
class Schedule:
    """No prompt is in it twice."""

    cold: list[PlannedBatch]
    """The first of the other prompts. They are measured apart, as answers from an empty memory."""
    memory: list[Prompt]
    """The rest of them, which only a server with a memory answers."""
    measured: list[PlannedBatch]


def choose_peers(speculate: str, names: Sequence[str] | None) -> dict[str, Any]:
    """The speculative config of each of vLLM's own servers, or the flags of another of Draftlane's."""
    peers: dict[str, Any] = {"plain": None}
    if speculate == "ngram":
        peers |= LOOKUP_PEERS
    else:
        method, _, drafter = speculate.partition(":")
        for depth in DRAFTER_DEPTHS:
            peers[f"depth {depth}"] = {"method": method, "model": drafter, "num_speculative_tokens": depth}
        peers["model alone"] = ["--speculate", speculate, "--no-mix-ngram"]
        peers["ngram alone"] = ["--speculate", "ngram"]
    wanted = [name.strip().replace("-", " ") for name in names] if names else list(peers)
    for name in wanted:
        if name not in peers:
            raise UsageError(f"There is no peer {name!r}. There are: {', '.join(peers)}.")
    return {name: config for name, config in peers.items() if name in wanted}


def unseen_prompts(path: Path, seen: set[str]) -> list[Prompt]:
    """Shuffled, since files are often sorted by kind. Adds them to `seen`."""
    prompts = []
    for prompt in read_prompts(PromptFile(path)):
        text = str(prompt.messages)
        if text not in seen:
            seen.add(text)
            prompts.append(prompt)
    random.Random(0).shuffle(prompts)
    return prompts


def plan_schedule(args: argparse.Namespace) -> Schedule:
    names = args.workload or WORKLOADS
    others_each = args.other_prompts // len(names)
    needed = args.rounds * (args.requests_alone + args.concurrency + 1)
    seen: set[str] = set()
    others: dict[str, list[Prompt]] = {}
    pools: dict[str, Iterator[Prompt]] = {}
    for name in names:
        pool = unseen_prompts(args.workloads / f"{name}.jsonl", seen)
        more = unseen_prompts(args.workloads / "more" / f"{name}.jsonl", seen) if others_each else []
        others[name] = more[:others_each]
        pool += more[others_each:]  # Those that no memory gets make up for a short file.
        if len(others[name]) < others_each or len(pool) < needed:
            raise UsageError(
                f"{name} has {len(pool)} prompts to measure and {len(others[name])} others, and this takes "
                f"{needed} and {others_each}. Lower --rounds or --other-prompts."
            )
        pools[name] = iter(pool)

    # The workloads take turns in the memory too, so that none is the freshest.
    in_turns = [(name, others[name][index]) for index in range(others_each) for name in names]
    cold_count = args.cold_prompts * len(names)
    loads = [1] * args.requests_alone + [args.concurrency]
    measured = []
    for _ in range(args.rounds):
        measured += [
            PlannedBatch(name, load, list(itertools.islice(pools[name], load)))
            for load in loads
            for name in names
        ]
        measured += [PlannedBatch(SAMPLED, 1, [next(pools[name])]) for name in names]
    return Schedule(
        cold=[PlannedBatch(name, 1, [prompt]) for name, prompt in in_turns[:cold_count]],
        memory=[prompt for _, prompt in in_turns[cold_count:]],
        measured=measured,
    )


async def measure(
    args: argparse.Namespace, peers: Mapping[str, Any], schedule: Schedule, log: TextIO
) -> None:
    """All servers stay loaded, and one works at a time."""
    request = {"model": args.model, "max_tokens": args.max_tokens, "temperature": 0}
    clients: dict[str, Client] = {}
    batches_run = Counter[tuple[str, int]]()
    total = len(schedule.cold) + len(schedule.measured)

    async def run_batch(number: int, batch: PlannedBatch) -> None:
        rates = {}
        sampling = {"temperature": SAMPLING_TEMPERATURE} if batch.workload == SAMPLED else {}
        turn = batches_run[batch.workload, batch.concurrency]
        batches_run[batch.workload, batch.concurrency] += 1
        for name in rotated(list(clients), turn):
            trial = await run_trial(clients[name], batch.prompts, batch.concurrency, request | sampling)
            is_cold = number < len(schedule.cold)
            logged = LoggedTrial(number, batch.workload, batch.concurrency, is_cold, name, trial)
            print(json.dumps(asdict(logged)), file=log, flush=True)
            rates[name] = trial.tokens_per_second
        listed = "  ".join(f"{name} {rates[name]:.1f}" for name in clients)
        say(f"{number + 1} of {total}, {batch.workload} at {batch.concurrency}: {listed}")

    async with AsyncExitStack() as stack:
        for name in (OURS, *peers):
            say(f"Starting {name}")
            if name == OURS:
                server = draftlane_server(args.model, ["--speculate", args.speculate, *ENGINE_FLAGS])
            elif isinstance(peers[name], list):
                server = draftlane_server(args.model, [*peers[name], *ENGINE_FLAGS])
            else:
                server = vllm_server(args.model, ENGINE_FLAGS, peers[name])
            clients[name] = await stack.enter_async_context(server)
            # Salted, so that it compiles kernels and leaves the measured memory empty.
            await run_trial(clients[name], [WARM_UP] * 2, 2, request | {"max_tokens": 24}, salted=True)
        for number, batch in enumerate(schedule.cold):
            await run_batch(number, batch)
        for name in (OURS, "suffix", "ngram alone"):
            if name in clients and schedule.memory:
                say(f"Filling the memory of {name}")
                await run_trial(clients[name], schedule.memory, args.concurrency, request)
        for number, batch in enumerate(schedule.measured, start=len(schedule.cold)):
            await run_batch(number, batch)


def run(args: argparse.Namespace) -> Path:
    """Returns the log: a line for the setup, then one for each trial."""
    peers = choose_peers(args.speculate, args.peers)
    schedule = plan_schedule(args)
    sizes = ("model", "speculate", "rounds", "max_tokens", "requests_alone", "concurrency", "other_prompts")
    setup = {
        **{name: getattr(args, name) for name in sizes},
        "machine": f"{platform.machine()}, {psutil.cpu_count()} CPUs",
        "vllm": metadata.version(metadata.packages_distributions()["vllm"][0]),
        "engine_flags": ENGINE_FLAGS,
        "peers": peers,
    }
    path = args.log or files.unused("speed", ".jsonl")
    with path.open("x") as log:
        say(f"Trials go to {path}. If this stops early, --summarise reads that.")
        print(json.dumps(setup), file=log, flush=True)
        asyncio.run(measure(args, peers, schedule, log))
    return path


def read_result(path: Path) -> dict[str, Any]:
    first, *lines = path.read_text().split("\n")[:-1]  # A kill may have cut the last line short.
    setup = json.loads(first)
    trials = [msgspec.json.decode(line, type=LoggedTrial) for line in lines]
    return {**summarise(trials, [OURS, *setup["peers"]]), "setup": setup}


def print_figures(title: str, figures: Mapping[str, Any]) -> None:
    if not figures["cells"]:
        return
    rows = [[f"{title}, tokens/s", *figures["cells"][0]["tokens_per_second"]]]
    for cell in figures["cells"]:
        rates = [f"{rate:.1f}" for rate in cell["tokens_per_second"].values()]
        rows.append([f"{cell['workload']} at {cell['concurrency']}", *rates])
    print(table(rows))
    for key, interval in figures["intervals"].items():
        bounds = f" ({interval[0]:.2f} to {interval[1]:.2f})" if interval else ""
        print(f"{key}: {figures[key]:.2f}{bounds}")
    print()


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def parse_arguments(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--workloads", type=Path, metavar="DIR")
    source.add_argument("--summarise", type=Path, metavar="LOG", help="of an earlier run, whole or stopped")
    parser.add_argument("--log", type=Path, metavar="FILE", help="default: speed.jsonl, or a free name")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--speculate", default="ngram", help="or METHOD:DRAFT")
    parser.add_argument(
        "--workload", action="append", metavar="NAME", help=f"default: {', '.join(WORKLOADS)}"
    )
    parser.add_argument(
        "--peers",
        type=lambda text: text.split(","),
        metavar="LIST",
        help="default: plain,depth-2,depth-8,table,suffix",
    )
    for flag, kind, default, meaning in (
        ("--rounds", options.count, 2, "an interval takes two"),
        ("--max-tokens", options.count, 96, "of each answer"),
        ("--requests-alone", options.whole, 2, "of each workload in a round, one at a time"),
        ("--concurrency", options.count, 12, "the requests of each workload that a round then sends at once"),
        ("--other-prompts", options.whole, 96, "that a server with a memory answers first"),
        ("--cold-prompts", options.whole, 1, "the first of those in each workload, which are measured apart"),
    ):
        parser.add_argument(
            flag, type=kind, default=default, metavar="N", help=f"{meaning}; default: {default}"
        )
    parser.add_argument("--json", action="store_true")
    return parser.parse_args(argv)


def main() -> None:
    args = parse_arguments()
    try:
        result = read_result(args.summarise or run(args))
    except (DraftlaneError, OSError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
    if args.json:
        print(json.dumps(result, indent=2))
    else:
        print_figures("From an empty memory", result["empty_memory"])
        print_figures("Measured", result)
    texts = result["texts"]
    differing = ", ".join(f"{name} {count}" for name, count in texts["differing"].items() if count)
    say(f"Texts that differ from {texts['reference']}'s, of {texts['compared']}: {differing or 'none'}")


if __name__ == "__main__":
    main()
