"""Replays agents' conversations as concurrent sessions, on a KV cache that is too small for them all.

    python dev/benchmarks/agents.py agent.jsonl [--json]

The file has one conversation a line, as OpenAI `messages`, such as tau-bench's trajectories. A session
sends its recorded history, reads the served model's own answer, pauses as for a tool, and goes on with the
recorded turn. Its first turn fills the cache and is not measured. A run takes about 10 minutes on two cores.

Every server has the same cache. Those that offload have the same room in the host's memory, which on a CPU
they reach through tests/support/offload_on_cpu.py.
"""

import argparse
import asyncio
import json
import os
import random
import sys
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from pathlib import Path
from statistics import mean
from typing import Any
from uuid import uuid4

import fleet
from servers import DTYPE, draftlane_server, vllm_server
from speed import LOOKUP_PEERS, say
from transformers import AutoTokenizer

from draftlane.cli.table import table
from draftlane.client import Client
from draftlane.launcher.plan import Goal
from draftlane.launcher.readiness import reach
from tests.support.offloading import offloading_flags

BLOCK = 128
OFFLOADED_GIB = 2
PLAIN, OURS, ALWAYS, AUTO = "vllm serve", "Draftlane", "split, always", "split, auto"


@dataclass(frozen=True)
class Turn:
    messages: list[dict[str, str]]
    prompt_tokens: int
    answer_tokens: int
    pause_seconds: float


def as_text(message: dict[str, Any]) -> dict[str, str]:
    """A small model's template knows neither calls nor tools."""
    calls = [json.dumps(call["function"]) for call in message.get("tool_calls") or ()]
    role = "user" if message["role"] == "tool" else message["role"]
    return {"role": role, "content": "\n".join(filter(None, [message.get("content"), *calls]))}


def read_sessions(args: argparse.Namespace) -> list[list[Turn]]:
    """The file's first conversations that have enough turns between `--history` and `--context`."""
    tokenizer, pauses, sessions = AutoTokenizer.from_pretrained(args.model), random.Random(0), []
    for line in args.conversations.read_text().splitlines():
        messages, turns = [as_text(each) for each in json.loads(line)["messages"]], []
        for index, message in enumerate(messages):
            if message["role"] != "assistant":
                continue
            prompt = tokenizer.apply_chat_template(
                messages[:index], add_generation_prompt=True, tokenize=False
            )
            length = len(tokenizer.encode(prompt))
            answer = min(len(tokenizer.encode(message["content"])) or 1, args.max_tokens)
            if args.history <= length < args.context - answer:
                turns.append(Turn(messages[:index], length, answer, pauses.uniform(0.5, 1.5) * args.pause))
        if len(turns) > args.turns:
            sessions.append(turns[: args.turns + 1])
        if len(sessions) == args.sessions:
            return sessions
    sys.exit(f"Only {len(sessions)} conversations have that many turns. Lower --sessions or --turns.")


async def replay(url: str, sessions: Sequence[Sequence[Turn]]) -> list[fleet.Reply]:
    """The follow-up turns' replies. Under a salt of its own, a replay finds nothing of an earlier one."""
    salt = uuid4().hex

    async def send(turn: Turn) -> fleet.Reply:
        fields = {"messages": turn.messages, "cache_salt": salt, "ignore_eos": False}
        reply = await fleet.ask(client, url, fleet.chat("", turn.answer_tokens, **fields))
        if reply.status != 200:
            sys.exit(f"{url} answered {reply.status}")
        return reply

    async def follow_up(turns: Sequence[Turn]) -> list[fleet.Reply]:
        replies = []
        for turn in turns:
            await asyncio.sleep(turn.pause_seconds)
            replies.append(await send(turn))
        return replies

    async with fleet.session() as client:
        first_turns = [await send(session[0]) for session in sessions]
        say(f"The first turns took {sum(reply.seconds for reply in first_turns):.0f} s")
        answered = await asyncio.gather(*(follow_up(session[1:]) for session in sessions))
    return [reply for replies in answered for reply in replies]


async def measure(args: argparse.Namespace, sessions: list[list[Turn]]) -> dict[str, list[fleet.Reply]]:
    """One arm runs at a time."""
    flags = ("--served-model-name", "m", "--enforce-eager", "--max-model-len", str(args.context), *DTYPE)
    flags += ("--block-size", str(BLOCK), "--num-gpu-blocks-override", str(args.cache_tokens // BLOCK))
    flags += ("--kv-cache-memory-bytes", "1G", "--gpu-memory-utilization", "0.02", "--max-num-seqs", "32")
    offloading = (*flags, *offloading_flags(OFFLOADED_GIB))
    replies = {}

    async def run(arm: str, server: AbstractAsyncContextManager[Client]) -> None:
        say(f"Running {arm}")
        async with server as client:
            replies[arm] = await replay(client.url, sessions)

    await run(PLAIN, vllm_server(args.model, flags))
    for name in args.drafters:
        await run(f"{PLAIN}, offloading, {name}", vllm_server(args.model, offloading, LOOKUP_PEERS[name]))
    await run(OURS, draftlane_server(args.model, (*offloading, "--speculate", "ngram")))

    with fleet.cluster() as cluster:
        fronts = {ALWAYS: cluster.frontend("--remote-prefill", "always"), AUTO: cluster.frontend()}
        split = (*flags, *offloading_flags(OFFLOADED_GIB, is_split=True), "--speculate", "ngram")
        # On shared cores, each worker's OpenMP threads would spin while the other's need to run.
        half = {"OMP_NUM_THREADS": str(max(len(os.sched_getaffinity(0)) // 2, 1))}
        cluster.worker(*split, "--role", "prefill", model=args.model, env=half)
        # The two arms share the pair, so the second must not draft from the first's answers.
        cluster.worker(*split, "--role", "decode", "--ngram-memory", "0", model=args.model, env=half)
        for arm, front in fronts.items():
            say(f"Running {arm}")
            cluster.wait_for_workers(front, 1)
            await asyncio.wait_for(reach(Goal.TRANSFERRING, front.url, "m"), 600)
            replies[arm] = await replay(front.url, sessions)
    return replies


def summarise(replies: dict[str, list[fleet.Reply]]) -> dict[str, Any]:
    turn = {arm: mean(reply.seconds for reply in each) for arm, each in replies.items()}
    first = {arm: mean(reply.first_seconds for reply in each) for arm, each in replies.items()}
    tokens = {arm: mean(reply.tokens for reply in each) for arm, each in replies.items()}
    best = min((arm for arm in turn if arm.startswith(f"{PLAIN}, ")), key=turn.__getitem__)
    return {
        "arms": {
            arm: {"turn_seconds": turn[arm], "first_token_seconds": first[arm], "tokens": tokens[arm]}
            for arm in replies
        },
        "ratios": [
            {"of": f"a turn, against {PLAIN}", "ratio": turn[PLAIN] / turn[OURS], "target": 2},
            {"of": f"a turn, against {best}", "ratio": turn[best] / turn[OURS], "target": 1.15},
            {
                "of": "the first token, auto against always",
                "ratio": first[ALWAYS] / first[AUTO],
                "target": 1.3,
            },
        ],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("conversations", type=Path)
    parser.add_argument("--model", default=fleet.SMALL_MODEL)
    parser.add_argument("--sessions", type=int, default=4)
    parser.add_argument("--turns", type=int, default=4, help="measured in each session, after its first")
    parser.add_argument("--history", type=int, default=2500, help="the tokens at which a session joins")
    parser.add_argument("--context", type=int, default=4608)
    parser.add_argument("--cache-tokens", type=int, default=5120)
    parser.add_argument(
        "--max-tokens", type=int, default=64, help="an answer is also cut to the recorded one"
    )
    parser.add_argument("--pause", type=float, default=2.0, help="the mean seconds that a tool takes")
    parser.add_argument("--drafters", nargs="+", choices=LOOKUP_PEERS, default=["suffix"], help="vLLM's")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()

    root = str(Path(__file__).parents[2])  # The engines import the stand-in from there.
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), root]))
    sessions = read_sessions(args)
    lengths = ", ".join(f"{each[0].prompt_tokens} to {each[-1].prompt_tokens}" for each in sessions)
    say(f"The histories grow from {lengths} tokens. The cache holds {args.cache_tokens}.")
    summary = summarise(asyncio.run(measure(args, sessions)))
    if args.json:
        print(json.dumps(summary, indent=2))
        return
    rows = [[arm, *(f"{value:.2f}" for value in means.values())] for arm, means in summary["arms"].items()]
    print(table([["Mean of the follow-up turns", "Turn (s)", "First token (s)", "Tokens"], *rows]))
    for each in summary["ratios"]:
        print(f"{each['ratio']:.2f} times as fast for {each['of']}; the target is {each['target']}")


if __name__ == "__main__":
    main()
