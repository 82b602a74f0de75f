"""Compares Draftlane with vLLM's own server on one GPU, streaming through HTTP.

    python dev/benchmarks/gpu.py --transcripts FILE... [--model MODEL] [--json] [-- ENGINE FLAGS]
    python dev/benchmarks/gpu.py --summarise gpu.jsonl more.jsonl

Without --model it serves random weights of Llama 3.1 8B's shape, and forces the recorded answers. A run
ends within --seconds. The next one, with the same --log, goes on with the arms that are left.

The arms are `draftlane`, `draftlane-off`, `vllm`, and vLLM's drafters at a depth: `ngram:4`, `suffix:8`,
or `adaptive:16`, which is suffix with adaptive verification. `eagle3:3` and `draftlane-eagle3` use --head,
or a random one, which shows only what a step costs. docs/benchmarks.md has the method and the results.
"""

import argparse
import asyncio
import json
import os
import random
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from hashlib import sha256
from importlib import metadata
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import forced_answers
import msgspec
import random_llama
from gpu_summary import LoggedTrial, summarise
from tokenizers import Tokenizer

from draftlane.cli import options
from draftlane.cli.table import table
from draftlane.client import Client
from draftlane.cluster.settings import LOOPBACK, free_ports
from draftlane.engines.tokenizer import tokenizer_folder
from draftlane.errors import DraftlaneError, UsageError, root_cause
from draftlane.tuning.child_server import running
from draftlane.tuning.load import run_trial
from draftlane.tuning.prompts import Prompt, PromptFile, read_transcripts
from draftlane.tuning.sweep.plan import rotated

ARMS = (
    *("draftlane", "vllm", "suffix:8", "adaptive:16", "draftlane-off"),
    *("suffix:2", "suffix:4", "suffix:16", "ngram:2", "ngram:4", "ngram:8"),
)
CONTEXT = 8192
WARM_UP_USERS = 16
IS_STAND_IN = bool(os.environ.get("DRAFTLANE_STAND_IN_GPU"))


@dataclass(frozen=True)
class Turn(Prompt):
    """A conversation up to its first answer."""

    forced: Sequence[int] = ()
    """The recorded answer's tokens, where the weights are random."""
    expected: str = ""

    def request(self, options: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
        forcing = {"vllm_xargs": {forced_answers.FIELD: self.forced}} if self.forced else {}
        return super().request({**options, **forcing})


class Batch(NamedTuple):
    round: int
    users: int
    turns: list[Turn]


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    bundled = sorted(Path(os.environ.get("DRAFTLANE_TRANSCRIPTS", os.devnull)).glob("*"))
    parser.add_argument("--transcripts", type=Path, nargs="+", default=bundled, metavar="FILE")
    parser.add_argument("--model", help="a model with weights, which writes its own answers")
    parser.add_argument("--head", help="an EAGLE-3 head for it")
    parser.add_argument("--arms", nargs="+", default=ARMS, metavar="ARM")
    parser.add_argument("--users", type=options.count, nargs="+", default=[128, 32, 8, 1])
    parser.add_argument("--rounds", type=options.count, default=2)
    parser.add_argument("--max-tokens", type=options.count, default=256)
    parser.add_argument("--together", type=options.count, default=2, help="servers that share the GPU")
    parser.add_argument("--kv-cache", default="19G", help="for each server (default: %(default)s)")
    parser.add_argument("--seconds", type=options.count, default=570)
    parser.add_argument("--log", type=Path, default=Path("gpu.jsonl"), help="the servers' logs go beside it")
    parser.add_argument("--summarise", type=Path, nargs="+", metavar="LOG")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("flags", nargs="*", help="after --, for every server")
    return parser.parse_args()


def command(arm: str, args: argparse.Namespace) -> list[str]:
    ours = {"draftlane": "ngram", "draftlane-off": "off", "draftlane-eagle3": f"eagle3:{args.head}"}
    theirs = {
        "ngram": {"method": "ngram", "prompt_lookup_min": 2, "prompt_lookup_max": 8},
        "suffix": {"method": "suffix"},
        "adaptive": {"method": "suffix", "enable_adaptive_verification": True},
        "eagle3": {"method": "eagle3", "model": args.head},
    }
    if "eagle3" in arm and not args.head:
        raise UsageError(f"The arm {arm} needs --head.")
    if arm in ours:
        return [sys.executable, "-m", "draftlane", "serve", args.model, "--speculate", ours[arm]]
    vllm = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", "--model", args.model]
    vllm.append("--disable-uvicorn-access-log")
    if arm == "vllm":
        return vllm
    method, _, depth = arm.partition(":")
    if method not in theirs or not depth.isdigit():
        raise UsageError(f"There is no arm {arm!r}; --help lists them.")
    return [
        *vllm,
        "--speculative-config",
        json.dumps(theirs[method] | {"num_speculative_tokens": int(depth)}),
    ]


def read_turns(args: argparse.Namespace, is_forced: bool) -> Iterator[Turn]:
    """In an order that is random, and the same in every run. No prompt comes twice."""
    tokenizer = Tokenizer.from_file(str(Path(tokenizer_folder(args.model, None), "tokenizer.json")))
    conversations = [each for path in args.transcripts for each in read_transcripts(PromptFile(path))]
    random.Random(0).shuffle(conversations)
    seen = set()
    for conversation in conversations:
        *messages, answer = conversation.messages[: conversation.answers[0] + 1]
        prompt = json.dumps(messages)
        tokens = tokenizer.encode(answer.get("content") or "", add_special_tokens=False).ids[
            : args.max_tokens
        ]
        fits = len(tokenizer.encode(prompt).ids) + args.max_tokens < CONTEXT
        if tokens and fits and prompt not in seen:
            seen.add(prompt)
            forced = tokens if is_forced else []
            yield Turn(conversation.place, tuple(messages), forced=forced, expected=tokenizer.decode(forced))


def plan(turns: Iterator[Turn], args: argparse.Namespace) -> list[Batch]:
    """Round 0 warms the servers up. In the others each user sends two requests, or four if alone."""
    sizes = [(0, WARM_UP_USERS, WARM_UP_USERS)]
    sizes += [(number + 1, users, max(2 * users, 4)) for number in range(args.rounds) for users in args.users]
    batches = [Batch(number, users, list(islice(turns, size))) for number, users, size in sizes]
    found, needed = sum(len(batch.turns) for batch in batches), sum(size for *_, size in sizes)
    if found < needed:
        raise UsageError(f"This needs {needed} conversations, and --transcripts has {found} that fit.")
    return batches


def describe(args: argparse.Namespace, batches: Sequence[Batch]) -> dict[str, str]:
    try:
        cards = subprocess.check_output(
            ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"], text=True
        )
    except (OSError, subprocess.CalledProcessError):
        raise UsageError("nvidia-smi finds no GPU. On a CPU, use speed.py.") from None
    return {
        "card": "a stand-in GPU, so host time alone" if IS_STAND_IN else cards.splitlines()[0],
        "model": Path(args.model).name,
        **{name: metadata.version(name) for name in ("vllm", "torch")},
        "flags": " ".join(args.flags),
        "prompts": sha256(repr([batch for batch in batches if batch.round == 1]).encode()).hexdigest()[:8],
    }


class Benchmark:
    def __init__(self, args: argparse.Namespace) -> None:
        self._args, self._env = args, dict(os.environ)
        self._flags = ["--host", LOOPBACK, "--max-model-len", str(CONTEXT)]
        # With a size for the cache, servers that start together do not measure each other's memory.
        self._flags += ["--kv-cache-memory-bytes", args.kv_cache, "--gpu-memory-utilization", "0.1"]
        is_forced = args.model is None
        if is_forced:
            args.model, args.head = map(str, random_llama.write())
            self._flags += ["--load-format", "dummy", "--enable-trace-replay"]
            self._env = forced_answers.environment(random_llama.FOLDER)
        self._commands = {arm: command(arm, args) for arm in args.arms}
        self._batches = plan(read_turns(args, is_forced), args)
        self._setting = describe(args, self._batches)

    async def run(self) -> None:
        """Arms that have no trial at all are left for the next run, rather than begun too late."""
        deadline, longest = time.monotonic() + self._args.seconds, 0.0
        left = self._arms_left()
        while left and time.monotonic() + longest < deadline:
            group, left, began = left[: self._args.together], left[self._args.together :], time.monotonic()
            try:
                await asyncio.wait_for(self._compare(group), deadline - began)
            except TimeoutError:
                break
            longest = time.monotonic() - began
        if left := self._arms_left():
            print(f"Out of time. Run it again for {', '.join(left)}.", file=sys.stderr)

    def _arms_left(self) -> list[str]:
        log = self._args.log
        logged = read_trials([log]) if log.exists() else []
        if any(trial.setting != self._setting for trial in logged):
            raise UsageError(f"{log} is from another setting, {logged[0].setting}. Give another --log.")
        last = self._batches[-1]
        done = {trial.arm for trial in logged if (trial.round, trial.users) == (last.round, last.users)}
        return [arm for arm in self._commands if arm not in done]

    async def _compare(self, arms: Sequence[str]) -> None:
        """The servers take turns at each batch, and the one that goes first changes."""
        async with AsyncExitStack() as stack:
            async with asyncio.TaskGroup() as group:
                starts = {arm: group.create_task(self._start(arm, stack)) for arm in arms}
            for number, batch in enumerate(self._batches):
                for arm in rotated(arms, number):
                    await self._measure(arm, starts[arm].result(), batch)

    async def _start(self, arm: str, stack: AsyncExitStack) -> Client:
        port, began = free_ports(), time.monotonic()
        words = [*self._commands[arm], *self._flags, *self._args.flags, "--port", str(port)]
        log = self._args.log.with_suffix(f".{arm.replace(':', '-')}.log")
        client = await stack.enter_async_context(running(words, port, self._env, log))
        print(f"{arm} started in {time.monotonic() - began:.0f} s", file=sys.stderr)
        return client

    async def _measure(self, arm: str, client: Client, batch: Batch) -> None:
        fields = {"model": self._args.model, "temperature": 0, "max_tokens": self._args.max_tokens}
        trial = await run_trial(client, batch.turns, batch.users, fields)
        for turn, answer in zip(batch.turns, trial.answers, strict=True):
            # A cut may fall inside a character.
            if turn.forced and answer.text.rstrip("\ufffd") != turn.expected.rstrip("\ufffd"):
                raise DraftlaneError(f"{arm} did not write the recorded answer at {turn.place}")
        if batch.round == 0:
            return
        logged = LoggedTrial(
            self._setting,
            arm,
            batch.round,
            batch.users,
            tokens=[answer.tokens for answer in trial.answers],
            seconds=[answer.seconds for answer in trial.answers],
            first_token_seconds=median(answer.ttft for answer in trial.answers),
            tokens_per_chunk=trial.tokens / max(sum(answer.chunks for answer in trial.answers), 1),
        )
        with self._args.log.open("ab") as log:
            log.write(msgspec.json.encode(logged) + b"\n")
        speed = batch.users * trial.tokens / sum(logged.seconds)
        progress = f"{speed:,.0f} tokens/s, {logged.tokens_per_chunk:.2f} a chunk, in {trial.seconds:.1f} s"
        print(f"Round {batch.round}, {batch.users} users, {arm}: {progress}", file=sys.stderr)


def read_trials(logs: Sequence[Path]) -> list[LoggedTrial]:
    try:
        return [
            trial
            for log in logs
            for trial in msgspec.json.Decoder(LoggedTrial).decode_lines(log.read_bytes())
        ]
    except (OSError, msgspec.DecodeError) as error:
        raise UsageError(f"Cannot read the trials: {error}. Give files that --log wrote.") from None


def show(summary: Mapping[str, Any]) -> None:
    def ratio(speedup: Mapping[str, Any] | None) -> str:
        return "{:.2f} ({:.2f}-{:.2f})".format(speedup["ratio"], *speedup["interval"]) if speedup else "-"

    loads = summary["loads"]
    rows = [["over vllm, at users", *(str(load["users"]) for load in loads)]]
    rows.append(["vllm, tokens/s", *(f"{load['tokens_per_second'].get('vllm', 0):,.0f}" for load in loads)])
    for arm in sorted({arm for load in loads for arm in load["over_plain"]} - {"vllm"}):
        rows.append([arm, *(ratio(load["over_plain"].get(arm)) for load in loads)])
    rows.append(["best lookup", *(load["best_lookup"] or "-" for load in loads)])
    rows.append(["draftlane over it", *(ratio(load["vs_best_lookup"]) for load in loads)])
    print("; ".join(f"{name}: {value}" for name, value in summary["setting"].items() if value))
    print(table(rows))


def main() -> None:
    args = parse_args()
    if not args.summarise:
        args.log.parent.mkdir(parents=True, exist_ok=True)
        asyncio.run(Benchmark(args).run())
    trials = read_trials(args.summarise or [args.log])
    if not trials or any(trial.setting != trials[0].setting for trial in trials):
        raise UsageError("The logs must hold trials, and all from one card, model and workload.")
    summary = summarise(trials)
    print(json.dumps(summary, indent=2)) if args.json else show(summary)


if __name__ == "__main__":
    try:
        main()
    except* DraftlaneError as errors:
        print(f"gpu.py: error: {root_cause(errors)}", file=sys.stderr)
        sys.exit(1)
