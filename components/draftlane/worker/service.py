"""A worker's life: load the model, serve in its role, and drain."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace

from draftlane.cluster.connection import Cluster
from draftlane.cluster.releases import warn_of_earlier_release
from draftlane.cluster.tasks import background
from draftlane.engines.base import Engine, EngineInfo
from draftlane.engines.dynamo.engine import DynamoEngine
from draftlane.planning.checkpoints.digest import checkpoint_digest
from draftlane.planning.config import EngineConfig
from draftlane.planning.kv_format import Role
from draftlane.worker.base import Worker
from draftlane.worker.forwarding_worker import ForwardingWorker
from draftlane.worker.lane_worker import LaneWorker
from draftlane.worker.prefill_worker import PrefillWorker
from draftlane.worker.registration import ModelRegistration, WorkerConfig

log = logging.getLogger(__name__)


@asynccontextmanager
async def run_worker(
    cluster: Cluster, engine: Engine, plan: EngineConfig, config: WorkerConfig
) -> AsyncIterator[Worker]:
    try:
        if cluster.etcd is not None:
            await warn_of_earlier_release(cluster.etcd)
        log.info("Loading %s", plan.model)
        worker = await _start(cluster, engine, plan, config)
        async with worker.serving(), background(worker.keep_reporting()):
            yield worker
            await worker.drain()
    finally:
        await engine.stop()


async def _start(cluster: Cluster, engine: Engine, plan: EngineConfig, config: WorkerConfig) -> Worker:
    info = await engine.start()
    if isinstance(engine, DynamoEngine):
        return ForwardingWorker(cluster, engine, await _describe(engine.config, config, info))
    worker_type = PrefillWorker if plan.role is Role.PREFILL else LaneWorker
    return worker_type(cluster, engine, await _describe(plan, config, info))


async def _describe(plan: EngineConfig, config: WorkerConfig, info: EngineInfo) -> ModelRegistration:
    """After the engine's start, which has downloaded the drafter and left it in the page cache."""
    speculation, digest = plan.speculation, None
    if speculation is not None and speculation.drafter not in (None, plan.model):
        revision = speculation.options.get("revision")
        digest = await asyncio.to_thread(checkpoint_digest, str(speculation.drafter), revision)
    if info.kv is not None:
        info = replace(info, kv=replace(info.kv, drafter_digest=digest))
    return ModelRegistration(plan, config, info, digest)
