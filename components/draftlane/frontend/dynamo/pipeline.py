"""Takes token ids to a lane's workers. Dynamo picks one, hands the prompt to prefill, and migrates.

Dynamo builds its routed engines only for its own HTTP service. So that service runs on loopback, where the
frontend asks it for nothing but its lanes and its metrics.
"""

import asyncio
import json
import logging
import os
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import aiohttp
from dynamo import llm
from dynamo._core import Context, ModelDeploymentCard, PythonAsyncEngine
from dynamo.llm.exceptions import InvalidArgument

from draftlane.cluster.dynamo.endpoints import MAY_PREFILL_LOCALLY
from draftlane.cluster.dynamo.runtime import RuntimeEnded, Session
from draftlane.cluster.messages import NAMESPACE_PREFIX, Json
from draftlane.cluster.settings import LOOPBACK, free_ports
from draftlane.cluster.tasks import background
from draftlane.frontend.dynamo.card import ModelCard
from draftlane.frontend.retry import WorkerLost, no_worker, refused

log = logging.getLogger(__name__)

MIGRATION_LIMIT = 5
"""Dynamo also counts each attempt on a worker that is dead but still listed."""
DRAIN_SECONDS = 30
_INVALID = "InvalidRequest: "
"""How Dynamo begins a refusal of its own, as of a request that is too large for NATS."""


@dataclass
class _Service:
    """Dynamo's HTTP service, in one session of its runtime."""

    session: Session
    port: int
    http: aiohttp.ClientSession
    cards: dict[str, ModelCard] = field(default_factory=dict)
    engines: dict[str, Any] = field(default_factory=dict)
    """This and `cards` are by the lane's address."""
    streams: int = 0

    async def serve(self, may_prefill_locally: bool) -> None:
        runtime = self.session.runtime
        # This skips the prefill worker for a cached history. A standby does so when that worker is busy.
        routing = llm.KvRouterConfig(conditional_disagg_enabled=may_prefill_locally)
        arguments = llm.EntrypointArgs(
            llm.EngineType.Dynamic,
            http_host=LOOPBACK,
            http_port=self.port,
            namespace_prefix=NAMESPACE_PREFIX,
            router_config=llm.RouterConfig(llm.RouterMode.KV, routing),
            migration_limit=MIGRATION_LIMIT,
            chat_engine_factory=self._on_first_worker,
        )
        await llm.run_input(runtime, "http", await llm.make_engine(runtime, arguments))
        raise RuntimeEnded

    async def _on_first_worker(self, _: Any, card: ModelDeploymentCard, engine: Any) -> PythonAsyncEngine:
        self.cards[card.name()], self.engines[card.name()] = ModelCard.read(card), engine
        return PythonAsyncEngine(_unused_chat_engine, asyncio.get_running_loop())

    async def get(self, path: str) -> bytes:
        """Empty while the service is away, or this process has no descriptor to spare."""
        with suppress(aiohttp.ClientError, OSError):
            async with self.http.get(f"http://{LOOPBACK}:{self.port}{path}") as response:
                if response.ok:
                    return await response.read()
        return b""


class Pipeline:
    """It follows the frontend from one session of Dynamo's runtime to the next."""

    def __init__(self, max_body_bytes: int, may_prefill_locally: bool) -> None:
        # A token id takes more bytes than its text.
        os.environ.setdefault("DYN_TCP_MAX_MESSAGE_SIZE", str(max(4 * max_body_bytes, 2**25)))
        self._may_prefill_locally = may_prefill_locally
        self._service: _Service | None = None
        self._draining: set[asyncio.Task[None]] = set()

    @asynccontextmanager
    async def run(self, session: Session) -> AsyncIterator[None]:
        """New requests go through this session. Leaving waits for the streams that it still carries."""
        async with aiohttp.ClientSession() as http:
            service = _Service(session, free_ports(), http)
            async with background(service.serve(self._may_prefill_locally)):
                while not await service.get("/v1/models"):
                    await asyncio.sleep(0.02)
                self._service = service
                try:
                    yield
                    while service.streams:
                        await asyncio.sleep(0.1)
                finally:  # A session that loses its lease ends with an error.
                    if self._service is service:
                        self._service = None

    async def cards(self) -> dict[str, ModelCard]:
        """By address, of the lanes that can serve now."""
        service = self._service
        if service is None or not (listed := await service.get("/v1/models")):
            return {}
        addresses = {model["id"] for model in json.loads(listed)["data"]}
        return {address: card for address, card in service.cards.items() if address in addresses}

    async def metrics(self) -> bytes:
        return await self._service.get("/metrics") if self._service else b""

    async def generate(self, address: str, request: Json) -> AsyncGenerator[Json, None]:
        """The workers' messages. Raises `ApiError`. Closing it early stops the worker."""
        service = self._service
        if service is None or address not in service.engines:
            raise no_worker()
        if self._may_prefill_locally:
            request = {**request, "annotations": [*request["annotations"], MAY_PREFILL_LOCALLY]}
        unfinished = request["sampling_options"].get("n") or 1
        context = service.session.new_context()
        try:
            opening = service.engines[address].generate(request, context=context)
        except Exception as error:  # It does not fit Dynamo's types.
            raise refused(f"A value in the request is out of range: {error}.") from None
        service.streams += 1
        try:
            # If prefill has begun, a decode worker must still get the request, to free the KV.
            async for item in await asyncio.shield(opening):
                message = item.data()
                if message is None or _is_keep_alive(message):
                    continue
                if message.get("finish_reason"):
                    unfinished -= 1
                yield message
                if not unfinished:
                    return
        except InvalidArgument as error:
            raise refused(str(error)) from None
        except Exception as error:  # Dynamo also raises bare ones.
            if str(error).startswith(_INVALID):
                raise refused(str(error).removeprefix(_INVALID)) from None
            log.warning("Dynamo gave up on a stream of lane %s: %.300s", address, error)
        finally:
            service.streams -= 1
            if unfinished:
                context.stop_generating()
            task = asyncio.create_task(_drain(opening))
            self._draining.add(task)
            task.add_done_callback(self._draining.discard)
        raise WorkerLost


def _is_keep_alive(message: Json) -> bool:
    return not (message["token_ids"] or message.get("finish_reason") or message.get("engine_data"))


async def _drain(opening: Awaitable[AsyncIterator[Any]]) -> None:
    """Dynamo takes a stream that is dropped before its end for a cancelled one."""
    with suppress(Exception):
        async with asyncio.timeout(DRAIN_SECONDS):
            async for _ in await opening:
                pass


async def _unused_chat_engine(request: Json, context: Context | None = None) -> AsyncIterator[Json]:
    """Dynamo wants one for its own chat route, which nothing calls."""
    yield {}
