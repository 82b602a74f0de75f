"""A line to one worker that does not depend on NATS. It runs over the request plane."""

import asyncio
from collections.abc import AsyncIterator, Callable
from typing import Self

from dynamo.runtime import Client, DistributedRuntime

from draftlane.cluster.dynamo.runtime import serve_endpoint
from draftlane.cluster.messages import Json
from draftlane.cluster.settings import stall_seconds

_ENDPOINT = "draftlane.cluster.questions"


async def answer_questions(runtime: DistributedRuntime, answer: Callable[[Json], Json]) -> None:
    async def respond(question: Json) -> AsyncIterator[Json]:
        yield answer(question)

    await serve_endpoint(runtime.endpoint(_ENDPOINT), respond)


class WorkerRpc:
    def __init__(self, client: Client) -> None:
        self._client = client

    @classmethod
    async def on(cls, runtime: DistributedRuntime) -> Self:
        return cls(await runtime.endpoint(_ENDPOINT).client())

    def registered(self) -> list[int]:
        """The lease of every worker in etcd."""
        return self._client.instance_ids()

    async def ask(self, lease: int, question: Json) -> Json | None:
        """None if that worker is dead or frozen."""
        try:
            async with asyncio.timeout(stall_seconds()):
                answers = [each async for each in await self._client.direct(question, lease, annotated=False)]
        except Exception:  # Dynamo raises bare ones.
            return None
        return answers[0] if answers else None
