"""The hand-off of a slow prefill.

The pipeline takes the hand-off from a prefill worker's first message, and gives up on one that stays silent.
So a prefill that outlasts a pulse opens with a ticket, which the decode worker exchanges for the real thing.
"""

import asyncio
from contextlib import aclosing
from typing import Any
from uuid import uuid4

from draftlane.cluster.dynamo.rpc import WorkerRpc
from draftlane.cluster.messages import Json
from draftlane.worker.dynamo import protocol
from draftlane.worker.keep_alive import PULSE, Stream

KEEP_SECONDS = 120


class Tickets:
    def __init__(self) -> None:
        self.lease = 0
        """This worker's."""
        self.questioner: WorkerRpc | None = None
        """Set on a decode worker."""
        self._kept: dict[str, Json] = {}

    async def issue(self, pulsed: Stream) -> Stream:
        """Turns the first pulse into a ticket, and keeps the hand-off that follows."""
        number = None
        async with aclosing(pulsed):
            async for message in pulsed:
                if message is PULSE and number is None:
                    number = uuid4().hex
                    message = protocol.ticket_message({"lease": self.lease, "number": number})
                elif message is not PULSE and number is not None:
                    self._kept[number] = message
                    asyncio.get_running_loop().call_later(KEEP_SECONDS, self._kept.pop, number, None)
                yield message

    def answer(self, question: Json) -> Json:
        """Any other question only asks whether this worker is alive."""
        return self._kept.pop(question.get("number", ""), {})

    async def redeem(self, request: Json) -> Json:
        """The request as if its prefill had been quick, or had not happened if that worker is lost."""
        if (ticket := protocol.ticket_in(request)) is None or self.questioner is None:
            return request
        result: dict[str, Any] = {"prefill_result": await self.questioner.ask(ticket["lease"], ticket)}
        return {**request, **result}
