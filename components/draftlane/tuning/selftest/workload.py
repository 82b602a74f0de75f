"""What a self-test is asked to do, and what its checks send."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from uuid import uuid4

from draftlane.planning.args import EngineArgs
from draftlane.planning.hardware import Hardware
from draftlane.planning.kv_format import Connector
from draftlane.speculation.stats import SpecDecodeStats
from draftlane.tuning.compare import Answer
from draftlane.tuning.greedy import answer_greedily
from draftlane.tuning.lanes import LaneHandle, request_fields
from draftlane.tuning.load import Trial, run_trial
from draftlane.tuning.prompts import Prompt
from draftlane.tuning.selftest.result import Check

SCHEMA_KEYS = ("topic", "keywords", "is_question")
_SCHEMA = {
    "type": "object",
    "properties": {
        "topic": {"enum": ["programming", "mathematics", "everyday life"]},
        "keywords": {"type": "array", "items": {"type": "string", "maxLength": 24}, "maxItems": 3},
        "is_question": {"type": "boolean"},
    },
    "required": SCHEMA_KEYS,
    "additionalProperties": False,
}
WITH_SCHEMA = {"response_format": {"type": "json_schema", "json_schema": {"name": "note", "schema": _SCHEMA}}}

_GOODS = ("barley", "copper", "linen", "salt", "timber", "wax", "wool")
_FEW = 4


@dataclass(frozen=True)
class Workload:
    prompts: Sequence[Prompt]
    max_tokens: int
    concurrency: int
    long_prompt_tokens: Sequence[int]
    tolerance: float
    """In nats: the widest logprob gap that counts as rounding."""

    @property
    def few(self) -> Sequence[Prompt]:
        """For what has to be sent one at a time."""
        return self.prompts[:_FEW]

    @property
    def loads(self) -> list[int]:
        return sorted({1, self.concurrency})

    async def answer_afresh(self, lane: LaneHandle, prompts: Sequence[Prompt]) -> list[Answer]:
        """One at a time, and with nothing from the prefix cache."""
        answers = []
        for prompt in prompts:
            answers += await answer_greedily(lane, [prompt], self.max_tokens, 1, cache_salt=uuid4().hex)
        return answers

    async def trial(self, lane: LaneHandle, prompts: Sequence[Prompt], count: int, concurrency: int) -> Trial:
        """`count` requests, going round the prompts."""
        options = request_fields(lane.status, self.max_tokens)
        requests = list(islice(cycle(prompts), count))
        return await run_trial(lane.client, requests, concurrency, options, salted=True)

    async def speed(self, lane: LaneHandle, concurrency: int) -> float:
        """Each client sends two requests, so that prefill and decode mix as they do in service."""
        spread = [*self.prompts[::2], *self.prompts[1::2]]
        return (await self.trial(lane, spread, 2 * concurrency, concurrency)).tokens_per_second

    async def long_prompts(self, lane: LaneHandle, context: int) -> list[Prompt]:
        """Of about `long_prompt_tokens`, as far as those leave room for an answer."""
        most = 0.85 * (context - self.max_tokens)
        lengths = [min(tokens, most) for tokens in self.long_prompt_tokens]
        lines = [2]
        for _ in range(2):  # Two lines surely fit, and the shortest prompt gives a closer count.
            (sample,) = await answer_greedily(lane, [_ledger(lines[0])], max_tokens=1, concurrency=1)
            tokens_per_line = sample.prompt_tokens / lines[0]
            lines = sorted({max(1, int(length / tokens_per_line)) for length in lengths})
        return [_ledger(count) for count in lines]


def total_stats(trial: Trial) -> SpecDecodeStats:
    return sum((answer.spec_decode for answer in trial.answers), SpecDecodeStats())


def _ledger(lines: int) -> Prompt:
    """Its continuation repeats its beginning, and so depends on the KV of the whole."""
    entries = [f"Lot {1000 + n * 7919 % 9000} is {_GOODS[n * n % len(_GOODS)]}.\n" for n in range(lines)]
    text = "".join(entries) + "Again:\nLot 1000"
    return Prompt(f"the ledger of {lines} lines", ({"role": "user", "content": text},), raw=True)


@dataclass(frozen=True)
class Sizes:
    model: str
    most_prompts: int
    max_tokens: int
    concurrency: int
    long_prompt_tokens: tuple[int, ...]


CPU_SIZES = Sizes(
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    most_prompts=6,
    max_tokens=32,
    concurrency=4,
    long_prompt_tokens=(200, 1000),
)
GPU_SIZES = Sizes(
    model="Qwen/Qwen3-8B",  # It needs no token, has published drafters, and fits a card of 24 GB.
    most_prompts=12,
    max_tokens=256,
    concurrency=64,
    long_prompt_tokens=(200, 4000, 30_000),
)


def default_sizes(hardware: Hardware) -> Sizes:
    return CPU_SIZES if hardware is Hardware.CPU else GPU_SIZES


@dataclass(frozen=True)
class SelftestArgs:
    """None is the default for the hardware."""

    engine: EngineArgs
    """Its `model` is empty where none was named."""
    prompts: Sequence[Prompt]
    max_tokens: int | None = None
    concurrency: int | None = None
    tolerance: float | None = None
    connector: Connector | None = None
    """With one, a prefill and a decode worker are tested too."""
    url: str | None = None
    """A running cluster, which is tested in place of servers of our own."""
    api_key: str | None = None
    skip: Collection[Check] = ()

    def workload(self, hardware: Hardware, default_tolerance: float) -> Workload:
        sizes = default_sizes(hardware)
        stride = math.ceil(len(self.prompts) / sizes.most_prompts)
        return Workload(
            prompts=self.prompts[::stride],
            max_tokens=self.max_tokens or sizes.max_tokens,
            concurrency=self.concurrency or sizes.concurrency,
            long_prompt_tokens=sizes.long_prompt_tokens,
            tolerance=default_tolerance if self.tolerance is None else self.tolerance,
        )
