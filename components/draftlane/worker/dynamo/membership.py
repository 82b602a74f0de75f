"""A worker's membership of one Dynamo namespace: its endpoint, its model card, its KV events and its load."""

import asyncio
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from dynamo.llm import KvEventPublisher, WorkerMetricsPublisher, unregister_model
from dynamo.runtime import Context, Endpoint

from draftlane.cluster.dynamo.endpoints import serve_to_anyone, serve_to_cluster
from draftlane.cluster.dynamo.runtime import Session
from draftlane.cluster.messages import Json
from draftlane.cluster.tasks import background
from draftlane.planning.kv_format import Role
from draftlane.worker.dynamo.model_card import publish_model_card
from draftlane.worker.registration import ModelRegistration

log = logging.getLogger(__name__)

Generate = Callable[[Json, Context], AsyncGenerator[dict[str, Any], None]]


@dataclass(frozen=True)
class Membership:
    _endpoint: Endpoint
    _publish_card: Callable[[], Awaitable[None]]
    _load: WorkerMetricsPublisher | None = None
    _kv_blocks: int = 0

    def publish_load(self, kv_usage: float) -> None:
        if self._load is not None:
            self._load.publish(0, kv_used_blocks=round(kv_usage * self._kv_blocks))

    async def withdraw(self) -> None:
        """New requests go elsewhere. Those under way continue."""
        await self._endpoint.unregister_endpoint_instance()

    async def leave(self) -> None:
        """The card goes first: while one is listed, the pipeline waits for a worker of that role."""
        await unregister_model(self._endpoint)
        await asyncio.sleep(0.1)
        await self.withdraw()

    async def resume(self) -> None:
        await self._endpoint.register_endpoint_instance()

    async def rejoin(self) -> None:
        """Undoes `leave`."""
        await self.resume()
        await self._publish_card()


def generate_endpoint(session: Session, namespace: str, role: Role) -> Endpoint:
    component = "prefill" if role is Role.PREFILL else "worker"
    return session.runtime.endpoint(f"{namespace}.{component}.generate")


@asynccontextmanager
async def join_namespace(
    session: Session, namespace: str, name: str, model: ModelRegistration, generate: Generate
) -> AsyncIterator[Membership]:
    """Serves `generate` as the model `name`."""
    endpoint = generate_endpoint(session, namespace, model.plan.role)
    async with AsyncExitStack() as stack:
        load = WorkerMetricsPublisher()
        await load.create_endpoint(endpoint)
        if model.engine.kv_events is not None:
            events = KvEventPublisher(
                endpoint,
                kv_block_size=model.engine.block_size,
                zmq_endpoint=model.engine.kv_events,
                enable_local_indexer=True,  # A frontend that starts later asks this for what it missed.
            )
            stack.callback(events.shutdown)
        if namespace == model.config.shared_namespace:  # Upstream's frontend cannot send the secret.
            log.warning("In namespace %s, this worker takes requests from whoever reaches it", namespace)
            serving = serve_to_anyone(
                endpoint, lambda payload, context: generate(_untrusted(payload), context)
            )
        else:
            serving = serve_to_cluster(session, endpoint, generate)
        await stack.enter_async_context(background(serving))
        publish_card = partial(publish_model_card, endpoint, name, model, model.plan.role)
        await publish_card()
        yield Membership(endpoint, publish_card, load, model.engine.kv_blocks)


def _untrusted(payload: Json) -> Json:
    """Without what only our own frontend may say, such as whose memory and prefix cache a request can use."""
    routing = dict(payload.get("routing") or {})
    if routing.get("cache_salt"):
        routing["cache_salt"] = f"shared:{routing['cache_salt']}"
    return {**payload, "annotations": [], "routing": routing, "prefill_result": None}
