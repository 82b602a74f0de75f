"""An upstream worker behind the engine seam."""

import asyncio
import os
import time
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing, suppress
from dataclasses import replace
from importlib.metadata import version
from typing import Any
from uuid import uuid4

from dynamo.llm.exceptions import InvalidArgument
from dynamo.runtime import Client, Context

from draftlane.cluster.dynamo.runtime import STREAM_TIMEOUT, Session
from draftlane.cluster.etcd import Etcd
from draftlane.cluster.messages import EngineStats
from draftlane.cluster.settings import Servers, stall_seconds
from draftlane.cluster.tasks import merged
from draftlane.engines.base import (
    EngineDeadError,
    EngineInfo,
    EngineOutput,
    EngineRequest,
    ImagePrompt,
    InvalidRequest,
)
from draftlane.engines.dynamo import wire
from draftlane.engines.dynamo.card import ModelCard
from draftlane.engines.dynamo.choice import Choice, StepCounter
from draftlane.engines.dynamo.settings import DynamoConfig
from draftlane.engines.dynamo.tokenizer import check_same_tokenizer, load_tokenizer, sampling_defaults
from draftlane.engines.dynamo.wrapped_worker import find_upstream
from draftlane.engines.tokenizer import tokenizer_folder
from draftlane.errors import DraftlaneError, UsageError
from draftlane.planning.speculative_args import SHARED_NGRAM
from draftlane.speculation.depth import DepthPolicy

_POLL_SECONDS = 0.1
_QUIET_SECONDS = 1
"""After this long with requests and no chunk, the upstream worker is pinged."""
_BUSY_STALLS = 30
"""An engine whose process still answers gets this many times as long, as vLLM's does."""


class DynamoEngine:
    """It can generate once it has been given a session, by `connect`."""

    def __init__(self, config: DynamoConfig) -> None:
        self.name = "dynamo"
        self.config = config
        """`start` adds what the model card says."""
        self.kv_used_blocks = 0
        servers = Servers.from_environment()
        self._etcd = Etcd(servers.etcd, servers.etcd_login, servers.etcd_tls)
        self._client: Client
        self._streams: dict[str, set[Context]] = {}
        self._running = self._waiting = 0
        self._prompt_tokens = self._cached_prompt_tokens = self._generated_tokens = 0
        self._quiet_since = 0.0

    async def start(self) -> EngineInfo:
        config, settings = self.config, self.config.settings
        folder = await asyncio.to_thread(tokenizer_folder, config.model, settings.revision)
        self._tokenizer = load_tokenizer(folder)
        self.upstream = await find_upstream(self._etcd, settings.endpoint, settings.endpoint_timeout)
        self.card = card = ModelCard.parse(self.upstream.card)
        if not config.args.skip_check:
            check_same_tokenizer(config.model, folder, card)
        if card.remembers_for_all and not config.args.shares_all_memory:
            raise UsageError(SHARED_NGRAM)
        self.config = replace(config, speculation=card.speculation(config.expected))
        if card.tool_call_parser and config.args.tool_call_parser is None:
            self.config = replace(self.config, tool_call_parser=card.tool_call_parser)
        if card.reasoning_parser and config.args.reasoning_parser is None:
            self.config = replace(self.config, reasoning_parser=card.reasoning_parser)
        self.name = card.framework or self.name
        thinks = self.config.reasoning_parser is not None
        self._steps, self._refuses = StepCounter(card.depth), wire.refused_fields(card, thinks)
        return EngineInfo(
            tokenizer_folder=folder,
            context_length=card.context_length,
            block_size=card.block_size,
            kv_blocks=card.kv_blocks,
            max_batch_size=card.max_batch_size,
            version=settings.engine_version or ("" if card.framework else version("ai-dynamo-runtime")),
            weights=f"{settings.revision} in {self.name}",
            can_limit_thinking=thinks,  # So a budget gets here, to be refused.
            sampling_defaults=sampling_defaults(folder),
            refuses=self._refuses,
            sets_own_depth=True,
            relays_kv_events=card.publishes_kv_events,
            hashes_token_pairs=card.hashes_token_pairs,
        )

    async def connect(self, session: Session) -> None:
        plane = "nats" if self.upstream.listener is None else "tcp"
        if plane != session.request_plane:
            raise DraftlaneError(
                f"The upstream worker's request plane is {plane}, and ours is {session.request_plane}. "
                "Give both the same --request-plane."
            )
        # An upstream worker sends no keep-alives, so a long queue would time out. `watch_progress` pings it.
        os.environ[STREAM_TIMEOUT] = "0"
        client = await session.runtime.endpoint(str(self.upstream.address)).client()
        while self.upstream.instance_id not in client.instance_ids():
            if not await self.upstream.is_registered(self._etcd):
                raise DraftlaneError(f"The upstream worker at {self.upstream.address} has stopped.")
            await asyncio.sleep(_POLL_SECONDS)
        self._client = client

    async def until_lost(self) -> None:
        """Returns when the upstream worker dies or begins to drain."""
        death = asyncio.create_task(self.upstream.until_dead())
        try:
            while not death.done() and await self._is_registered():
                await asyncio.wait([death], timeout=_POLL_SECONDS)
        finally:
            death.cancel()

    async def watch_progress(self) -> None:
        """Raises once the upstream worker has frozen, which our keep-alives would hide from the frontend."""
        stall = stall_seconds()
        while True:
            await asyncio.sleep(_QUIET_SECONDS)
            quiet_since = self._quiet_since
            if not self._running + self._waiting or time.monotonic() < quiet_since + _QUIET_SECONDS:
                continue
            is_hung = time.monotonic() > quiet_since + _BUSY_STALLS * stall
            if (is_hung or not await self._answers_within(stall)) and self._quiet_since == quiet_since:
                raise DraftlaneError(
                    f"The upstream worker at {self.upstream.address} has frozen. "
                    "DRAFTLANE_STALL_SECONDS sets the timeout."
                )

    async def generate(self, request: EngineRequest) -> AsyncGenerator[EngineOutput, None]:
        wire.check(request, self._refuses)
        if request.resumed:
            wire.check_resumable(request, self.card)
        choices = [self._choice(request, index) for index in range(request.sampling.get("n", 1))]
        self._streams[request.id] = set()
        try:
            async with aclosing(choices[0] if len(choices) == 1 else merged(choices)) as outputs:
                async for output in outputs:
                    yield output
        finally:
            self._streams.pop(request.id, None)

    async def read_images(self, prompt: list[int], urls: Sequence[str]) -> ImagePrompt:
        raise InvalidRequest("This lane's engine takes no images. Send text, or use a vLLM lane.")

    async def abort(self, request_id: str) -> None:
        for context in self._streams.get(request_id, ()):
            context.stop_generating()

    async def decline(self, request_id: str, handoff: Mapping[str, Any]) -> None:
        """Its lane has no prefill worker."""

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return list(self._tokenizer.encode_batch([text], add_special_tokens=add_special_tokens)[0].ids)

    def set_policy(self, policy: DepthPolicy) -> None:
        """The upstream worker sets its own depth."""

    def report(self) -> EngineStats:
        steps = self._steps.stats()
        return EngineStats(
            running=self._running,
            waiting=self._waiting,
            kv_usage=min(self.kv_used_blocks / self.card.kv_blocks, 1) if self.card.kv_blocks else 0,
            prompt_tokens=self._prompt_tokens,
            cached_prompt_tokens=self._cached_prompt_tokens,
            generated_tokens=self._generated_tokens,
            drafts=steps.steps if self.card.depth else 0,
            spec_decode=steps,
        )

    async def stop(self) -> None:
        """The upstream worker is not ours to stop."""

    async def _choice(self, request: EngineRequest, index: int) -> AsyncGenerator[EngineOutput, None]:
        choice = Choice(request, index, self._tokenizer, self.card.depth, self._steps)
        context, sent_at, prefill_seconds = Context(uuid4().hex), time.monotonic(), None
        self._streams[request.id].add(context)
        if not self._running + self._waiting:
            self._quiet_since = sent_at
        self._waiting += 1
        try:
            chunks = await self._send(wire.token_request(request, self.card.model, index), context)
            async for chunk in chunks:
                self._quiet_since = time.monotonic()
                output = choice.read(chunk)
                if prefill_seconds is None:
                    prefill_seconds = self._quiet_since - sent_at
                    self._waiting, self._running = self._waiting - 1, self._running + 1
                    self._prompt_tokens += len(request.prompt)
                self._generated_tokens += len(output.tokens)
                if output.finish_reason:
                    output.prefill_seconds = prefill_seconds
                    self._cached_prompt_tokens += output.cached_prompt_tokens
                    yield output
                    return
                yield output
            if not context.is_stopped():
                raise EngineDeadError
        except (InvalidRequest, EngineDeadError):
            raise
        except Exception as error:  # Dynamo raises bare ones.
            if not context.is_stopped():
                raise _translate(error) from None
        finally:
            context.stop_generating()
            if prefill_seconds is None:
                self._waiting -= 1
            else:
                self._running -= 1

    async def _send(self, request: dict[str, Any], context: Context) -> Any:
        """Returns the stream of chunks, once the upstream worker's process has taken the request."""
        return await self._client.direct(request, self.upstream.instance_id, annotated=False, context=context)

    async def _is_registered(self) -> bool:
        """etcd has the last word, because a client also forgets its instances when its own session ends."""
        is_known = self.upstream.instance_id in self._client.instance_ids()
        return is_known or await self.upstream.is_registered(self._etcd)

    async def _answers_within(self, seconds: float) -> bool:
        """The ping is a request for one token, which is withdrawn as soon as it has been taken."""
        ping, context = EngineRequest("ping", [0], {"max_tokens": 1}), Context(uuid4().hex)
        try:
            async with asyncio.timeout(seconds):
                with suppress(Exception):  # A refusal is an answer too, and a dead worker's streams end.
                    await self._send(wire.token_request(ping, self.card.model, 0), context)
        except TimeoutError:
            return False
        finally:
            context.stop_generating()
        return True


def _translate(error: Exception) -> Exception:
    """Dynamo's client raises most errors as a `ValueError`, whose text begins with the error's class."""
    if isinstance(error, InvalidArgument):
        return InvalidRequest(str(error))
    kind, _, message = str(error).partition(": ")
    if kind == "InvalidRequest":
        return InvalidRequest(message)
    if kind == "Unavailable":
        return EngineDeadError()
    # Passed on as it is, a `ValueError` would reach the client as a 400.
    return RuntimeError(str(error)) if isinstance(error, ValueError) else error
