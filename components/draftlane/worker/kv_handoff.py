"""The deferred KV hand-off of a slow prefill.

The pipeline takes the hand-off from a prefill worker's first message, and gives up on one that stays silent.
So a prefill that outlasts a keep-alive period opens with a reference, which the decode worker redeems by RPC.
"""

import asyncio
from contextlib import aclosing
from uuid import uuid4

from draftlane.cluster.dynamo.rpc import WorkerRpc
from draftlane.cluster.messages import Json
from draftlane.cluster.settings import stall_seconds
from draftlane.worker.dynamo import protocol
from draftlane.worker.keep_alive import KEEP_ALIVE, Stream

KEEP_SECONDS = 120


class HandoffIssuer:
    """The prefill worker's side. Decode workers reach it as `instance_id`."""

    def __init__(self, instance_id: int) -> None:
        self._instance_id = instance_id
        self._handoffs: dict[str, Json] = {}

    async def defer(self, messages: Stream) -> Stream:
        """Turns the first keep-alive into a reference, and keeps the hand-off that follows."""
        key = None
        async with aclosing(messages):
            async for message in messages:
                if message is KEEP_ALIVE and key is None:
                    key = uuid4().hex
                    message = protocol.deferral_message({"instance_id": self._instance_id, "key": key})
                elif message is not KEEP_ALIVE and key is not None:
                    self._handoffs[key] = message
                    asyncio.get_running_loop().call_later(KEEP_SECONDS, self._handoffs.pop, key, None)
                yield message

    def take(self, reference: Json) -> Json:
        """Empty for a reference that is unknown, and for a ping."""
        return self._handoffs.pop(reference.get("key", ""), {})


class HandoffRedeemer:
    """The decode worker's side."""

    def __init__(self, rpc: WorkerRpc) -> None:
        self._rpc = rpc

    async def redeem(self, request: Json) -> Json:
        """The request as if its prefill had been quick, or had not happened if that worker is lost."""
        reference = protocol.deferral_in(request)
        if reference is None:
            return request
        result = await self._rpc.call(reference["instance_id"], reference, stall_seconds())
        return {**request, "prefill_result": result}
