"""Batches requests and steps them at a set cost, with a drafter whose acceptance is set too."""

import asyncio
import itertools
import json
import random
from collections.abc import AsyncGenerator, Iterator, Mapping
from typing import Any

from tokenizers import Tokenizer

from draftlane.cluster.messages import EngineStats
from draftlane.engines.base import EngineInfo, EngineOutput, EngineRequest
from draftlane.engines.sim.sequence import Sequence
from draftlane.engines.sim.settings import SimSettings
from draftlane.engines.sim.text import TextGenerator
from draftlane.engines.tokenizer import tokenizer_folder
from draftlane.errors import DraftlaneError
from draftlane.planning.config import EngineConfig
from draftlane.planning.kv_format import Connector, KvFormat, Role, describe_kv
from draftlane.speculation.depth import DepthPolicy
from draftlane.speculation.governor.bandit import DepthBandit
from draftlane.speculation.governor.load import Load
from draftlane.speculation.governor.modes import candidate_depths, under_policy
from draftlane.speculation.stats import SpecDecodeStats

BLOCK_SIZE = 16


class SimEngine:
    name = "sim"

    def __init__(self, plan: EngineConfig, settings: SimSettings) -> None:
        self._plan, self._settings = plan, settings
        self._max_depth = plan.speculation.max_depth if plan.speculation else 0
        self._policy = DepthPolicy(plan.depth)
        self._governor = None
        if plan.speculation is not None:
            start = plan.speculation.start_depth
            self._governor = DepthBandit(candidate_depths(self._max_depth, start), start)
        self._load = Load(1, 0)
        self._acceptance = settings.acceptance_now()
        self._sequences: list[Sequence] = []  # In order of arrival. The first `max_num_seqs` run.
        self._arrived = asyncio.Event()
        self._stepping: asyncio.Task[None] | None = None
        self._prompt_tokens = self._generated_tokens = self._drafts = self._drafted = 0
        self._histogram = [0] * (self._max_depth + 1)

    async def start(self) -> EngineInfo:
        folder = await asyncio.to_thread(tokenizer_folder, self._plan.model)
        try:
            end = json.loads((folder / "config.json").read_bytes())["eos_token_id"]
            tokenizer = Tokenizer.from_buffer((folder / "tokenizer.json").read_bytes())
        except (OSError, KeyError, ValueError) as error:
            raise DraftlaneError(
                f"The simulated engine needs tokenizer.json and an eos_token_id in {folder} ({error})."
            ) from None
        self._author = TextGenerator(tokenizer, end[0] if isinstance(end, list) else end)
        self._stepping = asyncio.create_task(self._keep_stepping())
        return EngineInfo(
            tokenizer_folder=folder,
            context_length=self._settings.max_model_len,
            block_size=BLOCK_SIZE,
            kv_blocks=self._settings.max_num_seqs * self._settings.max_model_len // BLOCK_SIZE,
            max_batch_size=self._settings.max_num_seqs,
            refuses=frozenset({"min_p", "logit_bias"} if self._plan.speculation else ()),  # As vLLM 0.32.
            kv=None if self._plan.role is Role.AGG else self._kv_format(),
        )

    async def generate(self, generation: EngineRequest) -> AsyncGenerator[EngineOutput, None]:
        outbox: asyncio.Queue[EngineOutput] = asyncio.Queue()
        unfinished = generation.sampling.get("n", 1)
        self._sequences += [
            Sequence(generation, index, self._author, self._luck(generation), self._max_depth, outbox)
            for index in range(unfinished)
        ]
        self._arrived.set()
        try:
            while unfinished:
                chunk = await outbox.get()
                unfinished -= chunk.finish_reason is not None
                self._generated_tokens += len(chunk.tokens)
                yield chunk
        finally:
            if unfinished:
                await self.abort(generation.id)

    async def abort(self, generation_id: str) -> None:
        for sequence in self._sequences:
            if sequence.generation.id == generation_id:
                sequence.cancel()

    async def decline(self, generation_id: str, handoff: Mapping[str, Any]) -> None:
        """A simulated prefill worker holds nothing."""

    def encode(self, text: str) -> list[int]:
        return self._author.encode(text)

    def decode(self, tokens: list[int]) -> str:
        return self._author.spell(tokens)

    def set_policy(self, policy: DepthPolicy) -> None:
        self._policy = policy

    def report(self) -> EngineStats:
        if self._stepping is not None and self._stepping.done():
            raise DraftlaneError(f"The simulated engine has died: {self._stepping.exception()!r}")
        self._acceptance = self._settings.acceptance_now()
        limit = self._settings.max_num_seqs
        held = sum(each.length for each in self._sequences[:limit])
        return EngineStats(
            running=min(len(self._sequences), limit),
            waiting=max(len(self._sequences) - limit, 0),
            kv_usage=held / (limit * self._settings.max_model_len),
            prompt_tokens=self._prompt_tokens,
            generated_tokens=self._generated_tokens,
            drafts=self._drafts,
            spec_decode=SpecDecodeStats.from_histogram(self._histogram, self._drafted),
            governor=under_policy(self._governor.state(self._load), self._policy) if self._governor else None,
        )

    async def stop(self) -> None:
        if self._stepping is not None:
            self._stepping.cancel()

    def _kv_format(self) -> KvFormat:
        return describe_kv(
            self._plan.hardware,
            self._plan.speculation,
            connector=self._plan.connector or Connector.NIXL,
            engine=self.name,
            model=self._plan.model,
            revision=None,
            dtype="bfloat16",
            quantization=None,
            kv_cache_dtype=self._settings.kv_cache_dtype,
            attention_backend=self.name,
            block_size=BLOCK_SIZE,
            context_length=self._settings.max_model_len,
            hybrid_cache=False,
            tensor_parallel=1,
        )

    async def _keep_stepping(self) -> None:
        while True:
            self._sequences = [sequence for sequence in self._sequences if not sequence.finished]
            if self._sequences:
                await self._step(self._sequences[: self._settings.max_num_seqs])
            else:
                self._arrived.clear()
                await self._arrived.wait()

    async def _step(self, batch: list[Sequence]) -> None:
        self._load = load = Load(len(batch), sum(sequence.length for sequence in batch) // len(batch))
        depth = self._governor.choose(load, self._policy) if self._governor else 0
        depths = [depth if sequence.tokens and sequence.generation.drafts else 0 for sequence in batch]
        seconds = (
            self._settings.sim_step_ms + self._settings.sim_token_ms * (len(batch) + sum(depths))
        ) / 1000
        await asyncio.sleep(seconds)

        outcomes = []
        for sequence, drafted in zip(batch, depths, strict=True):
            if sequence.finished:
                continue
            if not sequence.tokens:
                self._prompt_tokens += len(sequence.generation.prompt)
                sequence.prefill()
                continue
            accepted = sequence.decode(drafted)
            self._histogram[accepted] += 1
            if drafted:
                outcomes.append(accepted)
        self._drafts += len(outcomes)
        self._drafted += depth * len(outcomes)
        if self._governor:
            timed = seconds if seconds and min(depths) == depth else None
            self._governor.observe(load, depth, timed, [depth] * len(outcomes), outcomes)

    def _luck(self, generation: EngineRequest) -> Iterator[int]:
        if self._settings.sim_accepted:
            yield from itertools.cycle(self._settings.sim_accepted)
        chance = random.Random(generation.sampling.get("seed"))
        while True:
            right = 0
            while right < self._max_depth and chance.random() < self._acceptance:
                right += 1
            yield right
