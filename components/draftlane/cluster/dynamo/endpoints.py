"""Serves a worker's endpoints. Dynamo's request plane lets anyone in, so the handler checks who is asking."""

import logging
import time
from collections.abc import AsyncIterator, Callable
from typing import Any

from dynamo.llm.exceptions import EngineShutdown
from dynamo.runtime import Context, Endpoint

from draftlane.cluster.dynamo.runtime import RuntimeEnded, Session
from draftlane.cluster.messages import Json

log = logging.getLogger(__name__)

Handler = Callable[[Json, Context], AsyncIterator[Any]]

MAY_PREFILL_LOCALLY = "draftlane-may-prefill-locally"
"""The annotation on the requests of a frontend with `--remote-prefill auto`."""

_WARNING_SECONDS = 60


async def serve_to_cluster(session: Session, endpoint: Endpoint, handler: Handler) -> None:
    """Takes only requests whose context has the cluster's secret."""
    next_warning = 0.0

    def guarded(request: Json, context: Context) -> AsyncIterator[Any]:
        nonlocal next_warning
        now = time.monotonic()
        if session.secret.is_in(context.metadata.copy(), now):
            return handler(request, context)
        if now >= next_warning:
            next_warning = now + _WARNING_SECONDS
            log.warning("Refusing requests that lack this cluster's secret, which components read from etcd")
        return _refusal()

    await serve_to_anyone(endpoint, guarded)


async def serve_to_anyone(endpoint: Endpoint, handler: Handler) -> None:
    await endpoint.serve_endpoint(handler)
    raise RuntimeEnded


async def _refusal() -> AsyncIterator[Any]:
    """Dynamo tries again after this error, which carries a frontend through a change of the secret."""
    raise EngineShutdown("The request lacks this cluster's secret.")
    yield
