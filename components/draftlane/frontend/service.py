"""Runs the pipeline and the HTTP server in front of it."""

import asyncio
import gc
import logging
import os
import socket
import ssl
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, nullcontext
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
from draftlane.frontend.http.limiter import ConcurrencyLimiter
from draftlane.frontend.http.limits import Limits
from draftlane.frontend.http.listener import Listener
from draftlane.frontend.http.reloader import Reloader
from draftlane.frontend.http.timeouts import protocol_with_timeout
from draftlane.frontend.peers import Peers
from draftlane.frontend.recorder import Recorder, RecordSettings
from draftlane.frontend.teams.admission import Admission
from draftlane.frontend.watcher import ClusterWatcher

log = logging.getLogger(__name__)


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, peers: Peers, tls: ssl.SSLContext | None) -> None:
        super().__init__(config)
        self._peers, self._tls = peers, tls

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([])
        self.config.ssl = self._tls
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
    cluster: Cluster,
    listener: Listener,
    reloader: Reloader,
    limits: Limits,
    record: RecordSettings | None,
    traces_endpoint: str | None,
    may_prefill_locally: bool,
    peers: Peers,
) -> AsyncIterator[Frontend]:
    from draftlane.frontend.inference import Inference
    from draftlane.frontend.vllm.loader import ServingLoader
    from draftlane.frontend.vllm.memory import default_held_bytes
    from draftlane.frontend.vllm.tracing import exporting

    access = reloader.access
    pipeline = Pipeline(limits.max_body_bytes, may_prefill_locally)
    watcher = ClusterWatcher(cluster.bus)
    dispatcher = Dispatcher(cluster.bus)
    await dispatcher.start()
    admission = Admission(cluster.bus, watcher.registry, lambda: reloader.access.teams)
    held_bytes = limits.max_held_bytes or default_held_bytes(peers.count)
    limiter = ConcurrencyLimiter(limits.max_requests, held_bytes, peers.counter, admission.shed)
    recorder = Recorder(record) if record else None
    loader = ServingLoader(is_embedded=cluster.leases is None)
    inference = Inference(watcher.registry, dispatcher, admission, loader, pipeline, limits, access, recorder)

    @asynccontextmanager
    async def register(session: Session) -> AsyncIterator[None]:
        async with pipeline.run(session), AsyncExitStack() as stack:
            if cluster.leases is not None and peers.index == 0:
                rpc = await WorkerRpc.connect(session)
                evictor = Evictor(rpc, watcher.registry, cluster.bus, cluster.leases)
                await stack.enter_async_context(background(evictor.run()))
            yield

    app = App(inference, watcher, dispatcher, admission, limiter, cluster.policies, reloader, peers)
    server = _Server(_http_settings(app, listener, limits), peers, reloader.listening_context())
    async with (
        exporting(traces_endpoint) if traces_endpoint else nullcontext() as app.start_trace,
        cluster.keep_registered(register),
        background(
            watcher.run(inference.reachable_lanes), app.answer_peers(), admission.run(), reloader.run()
        ),
        background(watcher.planner.run(cluster.policies)),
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
        if recorder:
            recorder.close()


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
    )
