"""Dynamo's HTTP service, behind the edge on loopback. It renders, tokenises, picks a worker and migrates."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from dynamo.llm import (
    EngineType,
    EntrypointArgs,
    KvRouterConfig,
    RouterConfig,
    RouterMode,
    make_engine,
    run_input,
)
from dynamo.runtime import DistributedRuntime

from draftlane.cluster.messages import NAMESPACE_PREFIX
from draftlane.cluster.settings import LOOPBACK, free_ports
from draftlane.cluster.tasks import background
from draftlane.errors import DraftlaneError
from draftlane.frontend.upstream import Upstream

MIGRATION_LIMIT = 3


@asynccontextmanager
async def run_pipeline(runtime: DistributedRuntime) -> AsyncIterator[Upstream]:
    """Yields a client of the pipeline, which starts listening a moment later."""
    port = free_ports()
    async with background(serve_pipeline(runtime, port)):
        yield Upstream(port)


async def serve_pipeline(
    runtime: DistributedRuntime, port: int, namespace_prefix: str = NAMESPACE_PREFIX
) -> None:
    arguments = EntrypointArgs(
        EngineType.Dynamic,
        http_host=LOOPBACK,
        http_port=port,
        namespace_prefix=namespace_prefix,
        router_config=RouterConfig(RouterMode.KV, KvRouterConfig()),
        migration_limit=MIGRATION_LIMIT,
        enable_anthropic_api=True,
    )
    await run_input(runtime, "http", await make_engine(runtime, arguments))
    raise DraftlaneError("The frontend lost its etcd lease and sees no workers. Check etcd, then restart it.")
