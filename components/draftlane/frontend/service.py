"""Runs the pipeline and the HTTP server in front of it."""

import asyncio
import gc
import logging
import os
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass
from importlib import import_module
from typing import Any, cast

import uvicorn

from draftlane.cluster.connection import Cluster
from draftlane.cluster.dynamo.rpc import WorkerRpc
from draftlane.cluster.dynamo.runtime import Session
from draftlane.cluster.messages import REPORT_SECONDS
from draftlane.cluster.tasks import background
from draftlane.engines.vllm import environment
from draftlane.frontend.app import App
from draftlane.frontend.dispatch import Dispatcher
from draftlane.frontend.dynamo.pipeline import Pipeline
from draftlane.frontend.eviction import Evictor
from draftlane.frontend.http.acceptor import BalancedAcceptor
from draftlane.frontend.http.auth import Access
from draftlane.frontend.http.limits import Limits
from draftlane.frontend.http.listener import Listener
from draftlane.frontend.http.timeouts import protocol_with_timeout
from draftlane.frontend.peers import Peers
from draftlane.frontend.watcher import ClusterWatcher

log = logging.getLogger(__name__)


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, peers: Peers) -> None:
        super().__init__(config)
        self._peers = peers

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        if self._peers.count == 1:
            await super().startup(sockets)
            return
        await super().startup([])
        counts = [self._peers.counter(f"connections-{index}") for index in range(self._peers.count)]
        for listener in sockets or ():
            self.servers.append(cast(Any, BalancedAcceptor(self, listener, counts, self._peers.index)))

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # The command owns signals: it may have a worker to stop too.


@dataclass(frozen=True)
class Frontend:
    _app: App
    _watcher: ClusterWatcher
    _server: _Server
    _serving: asyncio.Task[None]

    def is_ready(self) -> bool:
        return self._app.is_ready()

    async def metrics(self) -> bytes:
        return await self._app.metrics()

    async def until_ready(self) -> None:
        while not self.is_ready():
            await asyncio.sleep(0.05)

    async def drain(self) -> None:
        """After `--drain-delay`, take no new connections. Finish the answers under way."""
        self._watcher.is_draining = True
        self._server.should_exit = True
        await self._serving


def import_vllm(runs_engine: bool) -> None:
    """Call before the event loop starts, since it takes many seconds."""
    if not runs_engine:
        # Then any build of vLLM starts without a GPU, and leaves alone one that is there.
        os.environ["VLLM_TARGET_DEVICE"] = "cpu"
    environment.prepare({})
    import_module("draftlane.frontend.inference")
    gc.freeze()  # A full collection would walk all of vLLM's modules while every stream waits.


@asynccontextmanager
async def run_frontend(
    cluster: Cluster, listener: Listener, access: Access, limits: Limits, peers: Peers
) -> AsyncIterator[Frontend]:
    from draftlane.frontend.inference import Inference

    pipeline = Pipeline(limits.max_body_bytes)
    watcher = ClusterWatcher(cluster.bus)
    dispatcher = Dispatcher(cluster.bus, watcher.registry)
    await dispatcher.start()
    inference = Inference(watcher.registry, dispatcher, pipeline, limits, is_embedded=cluster.leases is None)

    @asynccontextmanager
    async def register(session: Session) -> AsyncIterator[None]:
        async with pipeline.run(session.runtime), AsyncExitStack() as stack:
            if cluster.leases is not None and peers.index == 0:
                rpc = await WorkerRpc.connect(session)
                evictor = Evictor(rpc, watcher.registry, cluster.bus, cluster.leases)
                await stack.enter_async_context(background(evictor.run()))
            yield

    app = App(inference, watcher, dispatcher, cluster.policies, access, limits, peers)
    server = _Server(_http_settings(app, listener, limits), peers)
    async with (
        cluster.keep_registered(register),
        background(watcher.run(inference.reachable_lanes), app.answer_peers()),
        asyncio.TaskGroup() as group,
    ):
        if cluster.leases is not None:  # Until every worker has reported, a served model would get a 404.
            await asyncio.sleep(2 * REPORT_SECONDS)
        frontend = Frontend(app, watcher, server, group.create_task(server.serve([listener.socket])))
        await peers.until_started()
        if peers.index == 0:
            log.info("Frontend listening on %s, with a console at /console", listener.url)
            if access.exposed and not access.needs_key:
                log.warning("Anyone who can reach this port can use it. Set DRAFTLANE_API_KEY.")
        yield frontend
        await frontend.drain()


def _http_settings(app: App, listener: Listener, limits: Limits) -> uvicorn.Config:
    return uvicorn.Config(
        listener.middleware.around(app),
        http=protocol_with_timeout(limits.client_timeout),
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        server_header=False,
        proxy_headers=False,
        timeout_keep_alive=75,  # Longer than clients keep an idle connection, so they never race a close.
        timeout_lame_duck=limits.drain_delay or 0,
        **(listener.tls.uvicorn_settings if listener.tls else {}),
    )
