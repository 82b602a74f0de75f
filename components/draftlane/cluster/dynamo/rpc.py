"""Calls to one worker that do not depend on NATS. They run over the request plane."""

import asyncio
from collections.abc import AsyncIterator, Callable
from typing import Self

from dynamo.runtime import Client, Context

from draftlane.cluster.dynamo.endpoints import serve_to_cluster
from draftlane.cluster.dynamo.runtime import Session
from draftlane.cluster.messages import NAMESPACE_PREFIX, Json

_ENDPOINT = f"{NAMESPACE_PREFIX}.cluster.questions"


async def serve_rpc(session: Session, handle: Callable[[Json], Json] = lambda _: {}) -> None:
    """Every worker serves it, if only to answer pings. A ping is an empty request."""

    async def reply(request: Json, context: Context) -> AsyncIterator[Json]:
        yield handle(request)

    await serve_to_cluster(session, session.runtime.endpoint(_ENDPOINT), reply)


class WorkerRpc:
    def __init__(self, session: Session, client: Client) -> None:
        self._session, self._client = session, client

    @classmethod
    async def connect(cls, session: Session) -> Self:
        return cls(session, await session.runtime.endpoint(_ENDPOINT).client())

    def registered(self) -> list[int]:
        """The lease of every worker in etcd."""
        return self._client.instance_ids()

    async def call(self, lease: int, request: Json, timeout: float) -> Json | None:
        """None if that worker is dead or frozen."""
        try:
            async with asyncio.timeout(timeout):
                context = self._session.new_context()
                stream = await self._client.direct(request, lease, annotated=False, context=context)
                replies = [reply async for reply in stream]
        except Exception:  # Dynamo raises bare ones.
            return None
        return replies[0] if replies else None
