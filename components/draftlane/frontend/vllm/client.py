"""Stands where vLLM's serving code expects its `EngineClient`, and sends each prompt to a lane's workers."""

import asyncio
import time
from collections.abc import AsyncGenerator, Awaitable, Coroutine
from contextlib import aclosing
from typing import TYPE_CHECKING, Any, TypeVar

from vllm.sampling_params import SamplingParams

from draftlane.cluster.messages import CONTEXT_EXCEEDED, CRASHED, PROMPT_TOKENS, Json
from draftlane.frontend.dynamo.pipeline import Pipeline
from draftlane.frontend.http.errors import ApiError
from draftlane.frontend.retry import WorkerLost, refused, resume_pauses, resumed
from draftlane.frontend.vllm import errors, side_loop, wire
from draftlane.frontend.vllm.attempt import Attempt
from draftlane.frontend.vllm.outputs import Outputs, logprobs_each
from draftlane.frontend.vllm.pacer import PromptPacer

if TYPE_CHECKING:
    from draftlane.frontend.vllm.serving import Serving

_PASSED_ON = ("reasoning_ended", "reasoning_parser_kwargs")

Result = TypeVar("Result")


class LaneClient:
    """For one attempt. vLLM's code may call it from the side loop."""

    errored = False

    def __init__(
        self, attempt: Attempt, serving: "Serving", pipeline: Pipeline, readers: asyncio.TaskGroup
    ) -> None:
        self.attempt, self._serving, self._pipeline, self._readers = attempt, serving, pipeline, readers
        self.input_processor = serving.input_processor
        self._loop, self._began = asyncio.get_running_loop(), time.monotonic()
        self._pacer = PromptPacer()
        self.has_prompt: asyncio.Future[None] = self._loop.create_future()
        """Done when the first one has been rendered."""
        self.has_output = False
        self._running = 0
        self.outputs: list[Outputs] = []
        """Of each prompt. Those of beam search, which has one for each beam and step, are not kept."""
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def has_ended(self) -> bool:
        """vLLM has had the last token."""
        return self.has_output and not self._running

    def close(self) -> None:
        """vLLM ends a stream early if its parser fails. The workers must not go on with it."""
        for task in self._tasks:
            task.cancel()

    def check_admission(self, n: int = 1, request_id: str | None = None) -> None:
        """The frontend's limiter has done that."""

    async def generate(
        self, prompt: Json, params: Any, request_id: str, **options: Any
    ) -> AsyncGenerator[Any, None]:
        self._running += 1
        passed_on = {name: options[name] for name in _PASSED_ON if name in options}
        outputs = await self._on_main_loop(self._begin(prompt, params, request_id, passed_on))
        while not (output := await self._on_main_loop(outputs.next_output())).finished:
            self.has_output = True
            yield output
        self.has_output = True
        self._running -= 1
        yield output

    async def tokens_with_images(self, prompt: Json) -> list[int]:
        """For the routes that count. Only a worker knows which tokens an image becomes."""
        return await self._on_main_loop(self._count(prompt))

    def _on_main_loop(self, work: Coroutine[Any, Any, Result]) -> Awaitable[Result]:
        return side_loop.run_on(self._loop, work)

    async def _begin(self, prompt: Json, params: Any, request_id: str, options: Json) -> Outputs:
        if not self.has_prompt.done():
            self.has_prompt.set_result(None)
            self.attempt.metrics.on_rendered(time.monotonic() - self._began)
        opened: asyncio.Future[Outputs] = self._loop.create_future()

        async def read() -> None:
            with errors.restated():
                await self._pacer.wait(len(prompt["prompt_token_ids"]))
                self._prepare(prompt["prompt_token_ids"], params)
                request = wire.token_request(self.attempt, prompt, params, **options)
                outputs = Outputs(request_id, prompt, params, self._serving.renderer.tokenizer)
                if not self.attempt.request.searches_beams:
                    self.outputs.append(outputs)
                opened.set_result(outputs)
                await self._read(request, outputs)

        self._tasks.add(task := self._readers.create_task(read()))
        task.add_done_callback(self._tasks.discard)
        return await asyncio.shield(opened)

    def _prepare(self, tokens: list[int], params: Any) -> None:
        """What vLLM's input processor would. Grammars and bad words are left to the worker."""
        attempt, renderer, model = self.attempt, self._serving.renderer, self._serving.model_config
        if not tokens:
            raise ApiError(400, "The prompt is empty.", "prompt")
        _check_fit(attempt, len(tokens))
        renderer.validate_token_ids(tokens)
        params.verify(model, None, None, renderer.tokenizer)
        generation_config = self.input_processor.generation_config_fields
        params.update_from_generation_config(generation_config, renderer.get_eos_token_id())
        request = attempt.request
        if request.holds_whole_answer and request.choices > 1:  # One choice may well end before its limit.
            attempt.hold_logprobs(
                request.choices * (request.features.max_tokens or 1) * logprobs_each(params)
            )
        if params.prompt_logprobs is not None:
            width = params.prompt_logprobs if params.prompt_logprobs >= 0 else model.get_vocab_size()
            attempt.prompt_logprobs += len(tokens) * (width + 1) * params.n
            if attempt.prompt_logprobs > (limit := attempt.limits.max_prompt_logprobs):
                problem = f"The request asks for more than {limit} prompt logprobs"
                raise ApiError.over_limit(400, problem, "max_prompt_logprobs", "prompt_logprobs")

    async def _read(self, request: Json, outputs: Outputs) -> None:
        """Feeds `outputs` until the answer ends. If its worker is lost, it goes on from the last token."""
        attempt, pauses = self.attempt, iter(resume_pauses(request))
        attempt.on_prompt(len(request["token_ids"]))
        with attempt.metrics.stream(attempt.lane, attempt.record) as timer:
            while not outputs.has_ended:
                rest = resumed(request, answer) if (answer := outputs.first_answer) else request
                try:
                    async with aclosing(self._pipeline.generate(attempt.lane.address, rest)) as messages:
                        async for message in messages:
                            timer.on_tokens(await self._on_message(message, outputs))
                            if outputs.has_ended:
                                break
                            await outputs.pass_on(attempt.metrics.streams)
                except WorkerLost:
                    # Until it has begun, another lane can take the request.
                    if not outputs.first_answer or (pause := next(pauses, None)) is None:
                        raise
                    await asyncio.sleep(pause)
        attempt.cached_tokens += outputs.cached_tokens
        outputs.close()

    async def _on_message(self, message: Json, outputs: Outputs) -> int:
        """Returns the tokens that it adds to the answer."""
        if engine_data := message.get("engine_data"):
            self.attempt.on_engine_data(engine_data)
            if CRASHED in engine_data:
                return 0
            await outputs.on_engine_data(engine_data)
        count = outputs.on_message(message)
        self.attempt.on_tokens(count, outputs.logprobs_each)
        return count

    async def _count(self, prompt: Json) -> list[int]:
        request = wire.token_request(self.attempt, prompt, SamplingParams(max_tokens=1))
        async with aclosing(self._pipeline.generate(self.attempt.lane.address, request)) as messages:
            tokens: list[int] = (await anext(messages))["engine_data"][PROMPT_TOKENS]
        return tokens


def _check_fit(attempt: Attempt, prompt_tokens: int) -> None:
    """As in vLLM, an answer ends with the context. But a lane that has room for all of it comes first."""
    wanted = attempt.request.features.max_tokens if attempt.has_longer_lane else None
    if prompt_tokens + (wanted or 1) > attempt.lane.context_length:
        raise refused(
            f"{CONTEXT_EXCEEDED} {attempt.lane.context_length} tokens, but the prompt has {prompt_tokens}. "
            "Shorten it, to leave room for the answer."
        )
