"""Measures the host's time for an engine step, on the stand-in GPU, where a step is nothing else.

    .venv/cuda/bin/python -m tests.support.stand_in python dev/benchmarks/host_time.py FILE... [--json]

The engine runs in this process, with no server, on two layers of random weights. It writes the recorded
answers of the transcripts. For `resting` it writes random tokens, so that the n-gram drafter stands down.
A real GPU hides all of a step's host time but the idle part, in which it waits for our drafts.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import random
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any

import random_llama

from draftlane.cli.table import table
from draftlane.engines.vllm import environment
from draftlane.tuning.estimate.tokenizer import ChatTokenizer
from draftlane.tuning.prompts import PromptFile, read_transcripts

ARMS = {
    "plain": None,
    "suffix": {"method": "suffix", "num_speculative_tokens": 8},
    "draftlane": {"method": "draftlane"},
    "resting": {"method": "draftlane"},
}
BATCH_SIZES = (1, 256)
PROMPT_TOKENS, ANSWER_TOKENS = 128, 4000
WARM_UP_STEPS, TIMED_STEPS = 150, 200


def measure(arm: str, model: str, tokens: list[int]) -> dict[int, dict[str, float]]:
    """By batch size, a step's median milliseconds. Each request has its own stretch of `tokens`."""
    environment.prepare({"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_USE_FLASHINFER_SAMPLER": "0"})
    from vllm import LLM, SamplingParams

    engine = LLM(
        model,
        load_format="dummy",
        hf_overrides={"num_hidden_layers": 2},
        enable_trace_replay=True,
        max_model_len=8192,
        max_num_seqs=max(BATCH_SIZES),
        speculative_config=ARMS[arm],
    ).llm_engine
    rng, names, results = random.Random(0), map(str, itertools.count()), {}
    if arm == "resting":
        tokens = rng.choices(range(100_000), k=len(tokens))
    for batch_size in BATCH_SIZES:
        running = list(itertools.islice(names, batch_size))
        for name in running:
            start = rng.randrange(PROMPT_TOKENS, len(tokens) - ANSWER_TOKENS)
            answer = tokens[start : start + ANSWER_TOKENS]
            params = SamplingParams(
                temperature=0, max_tokens=len(answer), trace_decode_token_ids=answer, detokenize=False
            )
            prompt = {"type": "token", "prompt_token_ids": tokens[start - PROMPT_TOKENS : start]}
            engine.add_request(name, prompt | {"cache_salt": name}, params)
        steps = [time_step(engine) for _ in range(WARM_UP_STEPS + TIMED_STEPS)][WARM_UP_STEPS:]
        host, idle = (1000 * median(column) for column in zip(*steps, strict=True))
        results[batch_size] = {"host_ms": host, "idle_ms": idle}
        engine.abort_request(running)
    return results


def time_step(engine: Any) -> tuple[float, float]:
    began = time.perf_counter()
    engine.step()
    seconds = time.perf_counter() - began
    drafter = getattr(engine.model_executor.driver_worker.worker, "_drafter", None)
    return seconds, drafter._report.idle_seconds if drafter else 0.0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE", help="as for `draftlane estimate`")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    if not os.environ.get("DRAFTLANE_STAND_IN_GPU"):
        parser.error("this is not the stand-in GPU; --help shows how to run it there")

    model = str(random_llama.write()[0])
    tokenizer = ChatTokenizer(model)
    turns = (
        turn
        for path in args.files
        for each in read_transcripts(PromptFile(path))
        for turn in tokenizer.turns(each)
    )
    tokens = [token for turn in turns for token in turn.answer]
    if len(tokens) <= PROMPT_TOKENS + ANSWER_TOKENS:
        parser.error(f"the answers have {len(tokens)} tokens; give more than {PROMPT_TOKENS + ANSWER_TOKENS}")
    rounds: dict[str, list[Any]] = {arm: [] for arm in ARMS}
    for arm in list(ARMS) * args.rounds:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            rounds[arm].append(process.submit(measure, arm, model, tokens).result())

    rows = []
    for size in BATCH_SIZES:
        best = {arm: min((each[size] for each in rounds[arm]), key=lambda ms: ms["host_ms"]) for arm in ARMS}
        row = {"batch_size": size, **{f"{arm}_ms": best[arm]["host_ms"] for arm in ARMS}}
        row["idle_ms"] = best["draftlane"]["idle_ms"]
        row["vs_suffix"] = row["draftlane_ms"] / row["suffix_ms"]
        rows.append(row | {"resting_vs_plain": row["resting_ms"] / row["plain_ms"]})
    cells = [[round(cell, 2) for cell in row.values()] for row in rows]
    print(
        json.dumps({"stand_in": True, "rows": rows}, indent=2)
        if args.json
        else table([list(rows[0]), *cells])
    )


if __name__ == "__main__":
    main()
