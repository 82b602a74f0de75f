"""Batches requests and steps them at a set cost, with a drafter whose acceptance is set too."""

import asyncio
import itertools
import json
import random
import zlib
from collections import abc
from collections.abc import AsyncGenerator, Iterator, Mapping
from dataclasses import replace
from typing import Any

from tokenizers import Tokenizer

from draftlane import __version__
from draftlane.cluster.messages import EngineStats
from draftlane.engines.base import EngineInfo, EngineOutput, EngineRequest, ImagePrompt
from draftlane.engines.sim.counter import DraftCounter
from draftlane.engines.sim.sequence import Sequence
from draftlane.engines.sim.settings import SimSettings
from draftlane.engines.sim.text import TextGenerator
from draftlane.engines.tokenizer import tokenizer_folder
from draftlane.errors import DraftlaneError
from draftlane.planning.config import EngineConfig
from draftlane.planning.kv_format import Connector, KvFormat, Role, describe_kv
from draftlane.speculation.depth import DepthPolicy, GovernorState
from draftlane.speculation.governor.bandit import DepthBandit
from draftlane.speculation.governor.load import Load
from draftlane.speculation.governor.modes import candidate_depths, under_policy
from draftlane.speculation.governor.speedup import SpeedupMeter
from draftlane.speculation.governor.timer import StepTimer

BLOCK_SIZE = 16
LONG_PROMPT_TOKENS = 8192
"""It is read in a thread. A real engine has a process of its own for that."""


class SimEngine:
    name = "sim"

    def __init__(self, config: EngineConfig, settings: SimSettings) -> None:
        self._config, self._settings = config, settings
        self._max_depth = config.speculation.max_depth if config.speculation else 0
        self._policy = DepthPolicy(config.depth)
        self._governor = None
        if config.speculation is not None:
            start = config.speculation.start_depth
            self._governor = DepthBandit(candidate_depths(self._max_depth, start), start)
        self._timer, self._meter = StepTimer(settling_steps=0), SpeedupMeter(settling_steps=0)
        self._busy_seconds = 0.0
        self._load = Load(1, 0)
        self._acceptance = settings.acceptance_now()
        self._sequences: list[Sequence] = []  # In order of arrival. The first `max_num_seqs` run.
        self._arrived = asyncio.Event()
        self._stepping: asyncio.Task[None] | None = None
        self._prompt_tokens = self._generated_tokens = self._drafts = 0
        self._counter = DraftCounter(config.speculation)

    async def start(self) -> EngineInfo:
        folder = await asyncio.to_thread(tokenizer_folder, self._config.model)
        try:
            end = json.loads((folder / "config.json").read_bytes())["eos_token_id"]
            tokenizer = Tokenizer.from_buffer((folder / "tokenizer.json").read_bytes())
        except (OSError, KeyError, ValueError) as error:
            raise DraftlaneError(
                f"The simulated engine needs tokenizer.json and an eos_token_id in {folder} ({error})."
            ) from None
        self._text = TextGenerator(tokenizer, end[0] if isinstance(end, list) else end)
        self._stepping = asyncio.create_task(self._keep_stepping())
        speculation = self._config.speculation
        return EngineInfo(
            tokenizer_folder=folder,
            context_length=self._settings.max_model_len,
            block_size=BLOCK_SIZE,
            kv_blocks=self._settings.max_num_seqs * self._settings.max_model_len // BLOCK_SIZE,
            max_batch_size=self._settings.max_num_seqs,
            version=__version__,
            uses_prediction=speculation is not None and speculation.ngram is not None,
            undrafted=frozenset({"min_p", "logit_bias"} if speculation else ()),  # As vLLM 0.32.
            adapters=self._config.adapters,
            images=self._settings.image_support(),
            kv=None if self._config.role is Role.AGG else self._kv_format(),
        )

    async def generate(self, request: EngineRequest) -> AsyncGenerator[EngineOutput, None]:
        outbox: asyncio.Queue[EngineOutput] = asyncio.Queue()
        unfinished = request.sampling.get("n", 1)
        if len(request.prompt) < LONG_PROMPT_TOKENS:
            sources = self._text.continuations(request)
        else:
            sources = await asyncio.to_thread(self._text.continuations, request)
        for index, source in enumerate(sources):
            run_lengths, counter = self._run_lengths(request), DraftCounter(self._config.speculation)
            self._sequences.append(Sequence(request, index, self._text, source, run_lengths, counter, outbox))
        self._arrived.set()
        try:
            while unfinished:
                output = await outbox.get()
                if output.finish_reason is not None:
                    unfinished -= 1
                self._generated_tokens += len(output.tokens)
                yield output
        finally:
            if unfinished:
                await self.abort(request.id)

    async def read_images(self, prompt: list[int], urls: abc.Sequence[str]) -> ImagePrompt:
        """The images' tokens come first, and depend on them."""
        size = self._settings.sim_image_tokens
        return ImagePrompt(
            [*(zlib.crc32(url.encode()) % 256 for url in urls for _ in range(size)), *prompt], {}
        )

    async def abort(self, request_id: str) -> None:
        for sequence in self._sequences:
            if sequence.request.id == request_id:
                sequence.cancel()

    async def decline(self, request_id: str, handoff: Mapping[str, Any]) -> None:
        """A simulated prefill worker holds nothing."""

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self._text.encode(text, add_special_tokens)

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
            preemptions=0,
            spec_decode=self._counter.stats(),
            governor=self._governor_state(),
        )

    async def stop(self) -> None:
        if self._stepping is not None:
            self._stepping.cancel()

    def _governor_state(self) -> GovernorState | None:
        if self._governor is None:
            return None
        state = replace(self._governor.state(self._load), totals=self._meter.totals)
        return under_policy(state, self._policy)

    def _kv_format(self) -> KvFormat:
        return describe_kv(
            self._config.hardware,
            self._config.speculation,
            connector=self._config.connector or Connector.NIXL,
            engine=self.name,
            model=self._config.model,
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
        decoding = [sequence for sequence in batch if sequence.tokens]
        self._load = load = _load(decoding or batch)
        depth = self._governor.choose(load, self._meter.policy(self._policy)) if self._governor else 0
        depths = [depth if sequence.tokens and sequence.request.drafts else 0 for sequence in batch]
        tokens = len(batch) + sum(depths)
        prompts = [each.request.prompt for each in batch if not each.tokens and not each.request.handoff]
        prefill_seconds = self._settings.sim_prefill_ms * sum(map(len, prompts)) / 1000
        seconds = (self._settings.sim_step_ms + self._settings.sim_token_ms * tokens) / 1000
        for sequence in batch:
            sequence.schedule()
        await asyncio.sleep(seconds + prefill_seconds)

        outcomes = []
        for sequence, drafted in zip(batch, depths, strict=True):
            if sequence.finished:
                continue
            if not sequence.tokens:
                self._prompt_tokens += len(sequence.request.prompt)
                sequence.prefill()
                continue
            accepted = sequence.decode(drafted)
            self._counter.record(drafted, accepted)
            if drafted:
                outcomes.append(accepted)
        self._drafts += len(outcomes)
        self._busy_seconds += seconds
        if self._governor:
            arrivals = len(batch) - len(decoding)  # Each prefills at the cost of one token.
            time = self._timer.lap(self._busy_seconds, depth, tokens - arrivals, arrivals, arrivals)
            verified = [depth] * len(outcomes)
            self._governor.observe(load, depth, time.seconds, verified, outcomes, time.prefill_seconds)
            if decoding:
                self._meter.observe(load, time, sum(verified), sum(outcomes), has_drafted=any(depths))

    def _run_lengths(self, request: EngineRequest) -> Iterator[int]:
        if self._settings.sim_accepted:
            yield from itertools.cycle(self._settings.sim_accepted)
        rng = random.Random(request.sampling.get("seed"))
        while True:
            right = 0
            while right < self._max_depth and rng.random() < self._acceptance:
                right += 1
            yield right


def _load(batch: list[Sequence]) -> Load:
    context = sum(sequence.length for sequence in batch) // len(batch)
    return Load(len(batch), context, opted_out=sum(not sequence.request.drafts for sequence in batch))
