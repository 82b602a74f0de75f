"""Lets a decode worker serve alone from the instant that the last prefill worker is lost.

While etcd lists a prefill worker, the pipeline sends each request there first, and fails it if none answers.
A migration cannot wait for an eviction, and without NATS or etcd none comes. So each decode worker that can
prefill is also listed as a prefill worker. It computes nothing in that role: it forwards the request to a
real one, or else answers with no hand-off, which makes a decode worker run the prompt itself.

The pipeline also picks a standby when the real workers have much more to do than this prompt. Under
`--remote-prefill auto` the prompt then does not wait for them.
"""

import asyncio
import random
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial

from dynamo.runtime import Client, Context

from draftlane.cluster.dynamo.endpoints import MAY_PREFILL_LOCALLY, serve_to_cluster
from draftlane.cluster.dynamo.runtime import Session
from draftlane.cluster.messages import Json, Lane
from draftlane.cluster.tasks import background
from draftlane.planning.kv_format import Role
from draftlane.worker.dynamo import protocol
from draftlane.worker.dynamo.in_flight import InFlight
from draftlane.worker.dynamo.membership import Membership, generate_endpoint
from draftlane.worker.dynamo.model_card import publish_model_card
from draftlane.worker.keep_alive import KEEP_ALIVE_SECONDS, Stream
from draftlane.worker.registration import ModelRegistration

FIRST_MESSAGE_SECONDS = 3 * KEEP_ALIVE_SECONDS
"""A live prefill worker sends its hand-off, or defers it, after one keep-alive period."""

_FORWARDED = "draftlane_forwarded"


@asynccontextmanager
async def join_as_standby(
    session: Session, lane: Lane, model: ModelRegistration, in_flight: InFlight
) -> AsyncIterator[Membership]:
    endpoint = generate_endpoint(session, lane.namespace, Role.PREFILL)
    prefill = await endpoint.client()
    decode = await generate_endpoint(session, lane.namespace, Role.DECODE).client()

    def generate(payload: Json, context: Context) -> Stream:
        real_workers = set(prefill.instance_ids()) - set(decode.instance_ids()) - {session.lease}
        if MAY_PREFILL_LOCALLY in (payload.get("annotations") or ()) and not model.needs_remote_prefill:
            real_workers.clear()
        return in_flight.track(_forward(prefill, list(real_workers), payload, context))

    async with background(serve_to_cluster(session, endpoint, generate)):
        publish_card = partial(publish_model_card, endpoint, lane.address, model, Role.PREFILL)
        await publish_card()
        yield Membership(endpoint, publish_card)


async def _forward(client: Client, workers: list[int], payload: Json, context: Context) -> Stream:
    has_answered = False
    # A standby that is joining or leaving can pass for a real worker, so nothing is forwarded twice.
    if workers and _FORWARDED not in payload:
        with suppress(Exception):  # Dynamo raises bare ones. The decode worker will repeat a refusal.
            async with asyncio.timeout(FIRST_MESSAGE_SECONDS):
                messages = await client.direct(
                    {**payload, _FORWARDED: True}, random.choice(workers), annotated=False, context=context
                )
                first = await anext(messages)
            has_answered = True
            yield first
            async for message in messages:
                yield message
    if not has_answered:
        yield protocol.handoff_message(None)
