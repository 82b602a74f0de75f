"""Runs the pipeline and the edge in front of it."""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass

import uvicorn

from draftlane.cluster.connection import Cluster
from draftlane.cluster.tasks import background
from draftlane.frontend.access import Access
from draftlane.frontend.directory import Directory
from draftlane.frontend.dispatch import Dispatcher
from draftlane.frontend.edge import Edge
from draftlane.frontend.listener import Listener
from draftlane.frontend.pipeline import run_pipeline

log = logging.getLogger(__name__)


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # The command owns signals: it may have a worker to stop too.


@dataclass(frozen=True)
class Frontend:
    _directory: Directory
    _server: _Server
    _serving: asyncio.Task[None]

    async def until_ready(self) -> None:
        while not self._directory.is_ready():
            await asyncio.sleep(0.05)

    async def drain(self) -> None:
        """Take no new connections, and finish the answers under way."""
        self._server.should_exit = True
        await self._serving


@asynccontextmanager
async def run_frontend(cluster: Cluster, listener: Listener, access: Access) -> AsyncIterator[Frontend]:
    async with run_pipeline(cluster.runtime) as pipeline:
        directory = Directory(cluster.bus, pipeline)
        dispatcher = Dispatcher(cluster.bus, directory)
        await dispatcher.start()
        config = uvicorn.Config(
            Edge(directory, dispatcher, pipeline, cluster.policies, access),
            http="httptools",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,
            timeout_keep_alive=75,  # Longer than clients keep an idle connection, so they never race a close.
        )
        server = _Server(config)
        async with background(directory.follow()), asyncio.TaskGroup() as group:
            frontend = Frontend(directory, server, group.create_task(server.serve([listener.socket])))
            log.info("Frontend listening on %s", listener.url)
            if access.exposed and not access.api_key:
                log.warning("Anyone who can reach this port can use it. Set DRAFTLANE_API_KEY.")
            yield frontend
            await frontend.drain()
