"""Turns a worker's messages into the outputs that vLLM's serving code expects, with vLLM's detokenizer."""

import asyncio
import time
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

from vllm.logprobs import Logprob
from vllm.outputs import CompletionOutput, RequestOutput
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.detokenizer import IncrementalDetokenizer

from draftlane.cluster import recording
from draftlane.cluster.messages import PROMPT_LOGPROBS, PROMPT_TOKENS, REPETITION, Json, WorkerTrace
from draftlane.frontend.http.errors import ApiError
from draftlane.frontend.retry import WorkerLost
from draftlane.frontend.vllm.wire import stop_tokens

_FINISH_REASONS = {"stop": "stop", "eos": "stop", "length": "length"}
"""By Dynamo's name. With any other, the worker gave up."""
_DETOKENIZER_CONTEXT = 256
"""Of a prompt's tokens. Only the last few bear on the answer's text, but each choice would decode all."""
CHUNKS_PER_SECOND = 2500
"""For all streams together. Beyond this, the tokens of a stream are merged before vLLM's parsers see them."""
LEAST_STREAMS = 32
LONGEST_PAUSE = 0.1
MAX_UNREAD_TOKENS = 1024
"""A client that is this far behind holds its worker back."""


def logprobs_each(params: Any) -> int:
    """For each token: its own, and those of the likeliest."""
    return 0 if params.num_logprobs is None else 1 + abs(params.num_logprobs)


class Choice:
    def __init__(self, index: int, detokenizer: Any, params: Any) -> None:
        self._index, self._detokenizer, self._params = index, detokenizer, params
        self._stop_tokens = stop_tokens(params)
        self._wants_logprobs = params.num_logprobs is not None
        self._logprobs: list[dict[int, Any]] = []
        self._cumulative_logprob = 0.0 if self._wants_logprobs else None
        self.tokens: list[int] = []
        self._tokens_sent = 0
        self.has_news = False
        self.finish_reason: str | None = None
        self._stop_reason: int | str | None = None

    def update(self, message: Json) -> int:
        """Returns how many of its tokens belong to the answer. Those after a stop string do not."""
        tokens, ended = message["token_ids"], message.get("finish_reason")
        if ended is not None:
            if str(ended) not in _FINISH_REASONS:
                raise WorkerLost
            self.finish_reason = _FINISH_REASONS[ended]
            if REPETITION in (message.get("engine_data") or ()):
                self.finish_reason, self._stop_reason = REPETITION, "repetition_detected"
        at_stop_token = self.finish_reason == "stop" and bool(tokens) and tokens[-1] in self._stop_tokens
        if at_stop_token and tokens[-1] != self._params.eos_token_id:
            self._stop_reason = tokens[-1]
        before = self._detokenizer.num_output_tokens()
        stop_string = self._detokenizer.update(tokens, at_stop_token)
        if stop_string is not None:
            self.finish_reason, self._stop_reason = "stop", stop_string
        kept: int = self._detokenizer.num_output_tokens() - before
        self.tokens += tokens[:kept]
        self.has_news = True
        if self._wants_logprobs and kept:
            self._add_logprobs(tokens[:kept], message)
        return kept

    def as_written(self) -> recording.Choice:
        return recording.Choice(self._detokenizer.get_next_output_text(True, False), self.finish_reason)

    def take_text(self) -> str:
        text: str = self._detokenizer.get_next_output_text(self.finish_reason is not None, True)
        return text

    def take_output(self) -> Any:
        """All that has not been taken yet."""
        text = self.take_text()
        tokens, self._tokens_sent = self.tokens[self._tokens_sent :], len(self.tokens)
        self.has_news = False
        logprobs = None
        if self._wants_logprobs:
            logprobs, self._logprobs = self._logprobs, []
        return CompletionOutput(
            self._index,
            text,
            tokens,
            self._cumulative_logprob,
            logprobs,
            finish_reason=self.finish_reason,
            stop_reason=self._stop_reason,
        )

    def _add_logprobs(self, tokens: list[int], message: Json) -> None:
        if message.get("log_probs") is None:
            raise _worker_lacks("logprob_token_ids" if self._params.logprob_token_ids else "logprobs")
        for position, token in enumerate(tokens):
            logprob = message["log_probs"][position]
            likeliest = message["top_logprobs"][position] if message.get("top_logprobs") else ()
            # vLLM expects the chosen token first.
            self._logprobs.append({token: Logprob(logprob)} | _position(likeliest))
            self._cumulative_logprob += logprob


class Outputs:
    """Of one prompt, in all its choices. One task feeds it, and another takes all that has come since."""

    def __init__(self, request_id: str, prompt: Json, params: Any, tokenizer: Any) -> None:
        self._request_id, self._params = request_id, params
        self._prompt_text, self._prompt_tokens = prompt.get("prompt"), prompt["prompt_token_ids"]
        self._is_stream = params.output_kind is RequestOutputKind.DELTA
        request = SimpleNamespace(
            request_id=request_id,
            sampling_params=params,
            prompt_token_ids=self._prompt_tokens[-_DETOKENIZER_CONTEXT:],
            prompt_embeds=None,
        )
        tokenizer = tokenizer if params.detokenize else None
        self._choices = [
            Choice(index, IncrementalDetokenizer.from_new_request(tokenizer, request), params)
            for index in range(params.n)
        ]
        self._unfinished = len(self._choices)
        self._prompt_logprobs: list[dict[int, Any] | None] | None = None
        self.cached_tokens = 0
        self.logprobs_each = logprobs_each(params)
        self._has_news, self._is_read, self._is_closed = asyncio.Event(), asyncio.Event(), False
        self._unread_tokens = 0
        self._passed_on_at = 0.0
        self._timer: asyncio.TimerHandle | None = None

    @property
    def has_ended(self) -> bool:
        return not self._unfinished

    @property
    def first_answer(self) -> list[int]:
        return self._choices[0].tokens

    def as_written(self) -> list[recording.Choice]:
        return [choice.as_written() for choice in self._choices]

    async def on_engine_data(self, engine_data: Json) -> None:
        trace = WorkerTrace.from_engine_data(engine_data)
        if trace is not None:
            self.cached_tokens = trace.cached_prompt_tokens
        self._prompt_tokens = engine_data.get(PROMPT_TOKENS, self._prompt_tokens)
        if PROMPT_LOGPROBS in engine_data and self._prompt_logprobs is None:
            positions = map(_position, engine_data[PROMPT_LOGPROBS])  # There can be a hundred thousand.
            self._prompt_logprobs = [None, *await asyncio.to_thread(list, positions)]

    def on_message(self, message: Json) -> int:
        """Returns the tokens that it adds to the answer."""
        choice = self._choices[message.get("index") or 0]
        if choice.finish_reason is not None:  # After a migration, a worker can miss a stop string.
            return 0
        if self._prompt_logprobs is None and self._params.prompt_logprobs is not None:
            raise _worker_lacks("prompt_logprobs")
        count = choice.update(message)
        self._unread_tokens += count
        if choice.finish_reason is not None:
            self._unfinished -= 1
            details = (message.get("completion_usage") or {}).get("prompt_tokens_details") or {}
            self.cached_tokens = details.get("cached_tokens") or self.cached_tokens
        return count

    async def pass_on(self, streams: int) -> None:
        """Wakes a stream's reader: at once, or after a pause if the frontend has many `streams`."""
        if not self._is_stream or not any(choice.has_news for choice in self._choices):
            return
        pause = min(streams / CHUNKS_PER_SECOND, LONGEST_PAUSE) if streams >= LEAST_STREAMS else 0.0
        delay = self._passed_on_at + pause - time.monotonic()
        if delay <= 0:
            self._has_news.set()
        elif self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(delay, self._has_news.set)
        if self._unread_tokens > MAX_UNREAD_TOKENS:
            self._is_read.clear()
            self._has_news.set()
            await self._is_read.wait()

    def close(self) -> None:
        """The reader gets the end only now, when the attempt's counts are whole."""
        self._is_closed = True
        self._has_news.set()

    async def next_output(self) -> Any:
        """A `RequestOutput`."""
        await self._news()
        return self._output([choice.take_output() for choice in self._choices if choice.has_news])

    async def next_text(self) -> str | None:
        """Of the only choice, until it ends. `next_output` then has the rest, with all the tokens."""
        await self._news()
        return None if self._is_closed else self._choices[0].take_text()

    async def _news(self) -> None:
        if not self._is_closed:
            await self._has_news.wait()
        self._has_news.clear()
        self._is_read.set()
        self._unread_tokens, self._passed_on_at = 0, time.monotonic()
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _output(self, completions: list[Any]) -> Any:
        return RequestOutput(
            self._request_id,
            self._prompt_text,
            self._prompt_tokens,
            self._prompt_logprobs,
            completions,
            not self._unfinished,
            num_cached_tokens=self.cached_tokens,
        )


def _position(candidates: Iterable[Json]) -> dict[int, Any]:
    return {
        each["token_id"]: Logprob(each["logprob"], each["rank"], each.get("token")) for each in candidates
    }


def _worker_lacks(field: str) -> ApiError:
    return ApiError(501, f"The worker cannot give `{field}`. Leave it out.", field)
