"""What the n-gram drafter itself costs in time and RAM. Times are this thread's CPU time, Python included."""

import random
import subprocess
import sys
from collections.abc import Iterable
from itertools import chain, cycle, islice, pairwise
from statistics import median
from time import thread_time

from draftlane.speculation.methods import NgramConfig
from draftlane.speculation.ngram.drafter import NgramDrafter
from draftlane.tuning.estimate.replay import MAX_DEPTH, PRICES, count_accepted
from draftlane.tuning.estimate.tokenizer import Turn

BATCH_SIZE = 64
LONG_PROMPT = 100_000
REPEATS = 5
WARM_START = """
import time, numpy
start = time.perf_counter()
from draftlane.speculation.ngram.drafter import NgramDrafter
NgramDrafter(512 << 20, 32)
print(time.perf_counter() - start)
"""


def new_drafter(memory_bytes: int = NgramConfig.memory_bytes) -> NgramDrafter:
    return NgramDrafter(memory_bytes, MAX_DEPTH)


def prefill(drafter: NgramDrafter, request_id: str, prompt: list[int], max_tokens: int) -> list[float]:
    """Adds a request, steps until its prompt is indexed, and returns each step's seconds."""
    times = [thread_time()]
    drafter.add(request_id, prompt, max_tokens=max_tokens)
    while len(times) == 1 or drafter.is_indexing(request_id):
        drafter.observe([request_id], [[]])
        times.append(thread_time())
    return [after - before for before, after in pairwise(times)]


def step_microseconds(drafter: NgramDrafter, turns: list[Turn], price: float) -> float:
    """`observe` and `propose` for one request in one step, while the batch is full."""
    waiting = list(enumerate(turns))
    answers: dict[str, list[int]] = {}
    positions: dict[str, int] = {}
    sampled: dict[str, list[int]] = {}
    seconds, request_steps = 0.0, 0
    while waiting:
        while waiting and len(answers) < BATCH_SIZE:
            number, turn = waiting.pop()
            request_id = f"request-{number}"
            prefill(drafter, request_id, turn.prompt, len(turn.answer) + MAX_DEPTH)
            answers[request_id], positions[request_id], sampled[request_id] = turn.answer, 1, turn.answer[:1]
        request_ids, tokens = list(sampled), list(sampled.values())
        start = thread_time()
        drafter.observe(request_ids, tokens)
        drafts = drafter.propose(request_ids, price, MAX_DEPTH)
        seconds += thread_time() - start
        request_steps += len(request_ids)
        for request_id, draft in zip(request_ids, drafts.tokens, strict=True):
            answer, position = answers[request_id], positions[request_id]
            positions[request_id] += count_accepted(draft, answer, position) + 1
            sampled[request_id] = answer[position : positions[request_id]]
            if not sampled[request_id]:
                drafter.remove(request_id)
                del answers[request_id], sampled[request_id]
    return 1e6 * seconds / request_steps


def memorize(drafter: NgramDrafter, answers: Iterable[tuple[str, list[int]]]) -> None:
    for tenant, answer in answers:
        drafter.add("earlier", [0], max_tokens=len(answer), tenant=tenant)
        drafter.observe(["earlier"], [answer])
        drafter.remove("earlier")


def copies(turns: list[Turn], tokens: int) -> list[tuple[str, list[int]]]:
    """At least this many tokens of answers. Each round of them is another tenant's, so it is new."""
    answers = []
    for number, turn in enumerate(cycle(turns)):
        answers.append((f"tenant-{number // len(turns)}", turn.answer))
        tokens -= len(turn.answer)
        if tokens <= 0:
            break
    return answers


def bytes_per_token(turns: list[Turn]) -> float:
    """Overfills a memory, then samples the places from which it still drafts the next eight tokens."""
    size, stride = 16 << 20, 100
    drafter = new_drafter(size)
    answers = copies(turns, size // 32)
    memorize(drafter, answers)
    rng = random.Random(0)
    recalled = 0
    for tenant, answer in answers:
        for position in range(rng.randrange(stride), len(answer), stride):
            context = answer[max(0, position - 24) : position]
            drafter.add("probe", context, max_tokens=9, tenant=tenant, resumed=len(context))
            [draft] = drafter.propose(["probe"], 0, 8).tokens
            expected = answer[position : position + 8]
            recalled += draft[: len(expected)] == expected
    return size / (max(recalled, 1) * stride)


def measure_costs(turns: list[Turn]) -> dict[str, float]:
    turns = random.Random(0).sample(turns, len(turns))
    traffic = list(islice(cycle(turns), max(len(turns), 2 * BATCH_SIZE)))
    costs = {
        f"step_us_at_{price:.0%}".replace("%", "_percent"): step_microseconds(new_drafter(), traffic, price)
        for price in PRICES
    }
    costs["bytes_per_token"] = bytes_per_token(turns)

    prompt = list(islice(chain.from_iterable(turn.answer for turn in cycle(turns)), LONG_PROMPT))
    short, long = (
        [prefill(new_drafter(), "long", prompt[:length], 4096) for _ in range(REPEATS)]
        for length in (LONG_PROMPT // 10, LONG_PROMPT)
    )
    costs["long_prompt_worst_step_ms"] = 1e3 * median(map(max, long))
    costs["prompt_us_per_token"] = 1e6 * median(map(sum, long)) / LONG_PROMPT
    costs["ten_times_the_prompt"] = median(map(sum, long)) / median(map(sum, short)) / 10

    step_times = []
    for remembered in (300_000, 3_000_000):
        drafter = new_drafter()
        memorize(drafter, copies(turns, remembered))
        step_times.append(step_microseconds(drafter, traffic, PRICES[1]))
    costs["ten_times_the_memory"] = step_times[1] / step_times[0]
    costs["warm_start_seconds"] = float(subprocess.check_output([sys.executable, "-c", WARM_START]))
    return costs
