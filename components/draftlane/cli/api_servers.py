"""`--api-server-count`: the first process of a frontend starts the others, and stops them with itself."""

import argparse
import asyncio
import io
import os
import pickle
import signal
import socket
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NoReturn

import uvloop

from draftlane.child_cleanup import API_SERVER_MARK, signal_at_parents_death
from draftlane.cli import http_options, logs
from draftlane.cli.frontend import record_settings
from draftlane.cli.lifecycle import explain
from draftlane.cluster.connection import Cluster, embed, join
from draftlane.cluster.settings import Servers
from draftlane.cluster.tasks import background
from draftlane.errors import DraftlaneError, UsageError
from draftlane.frontend.http.auth import Access
from draftlane.frontend.http.limits import Limits
from draftlane.frontend.http.listener import Listener
from draftlane.frontend.http.reloader import Reloader
from draftlane.frontend.peers import Peers
from draftlane.frontend.service import Frontend, import_vllm, run_frontend

_OWN_PORTS = ("DYN_TCP_RPC_PORT", "DYN_SYSTEM_PORT")


@dataclass(frozen=True)
class Launch:
    """How to be one of the frontend's processes. The others get it pickled on their input, keys included."""

    args: argparse.Namespace
    listener: Listener
    access: Access
    limits: Limits
    servers: Servers | None
    """None for `serve`."""

    @asynccontextmanager
    async def run(self, peers: Peers, reloader: Reloader) -> AsyncIterator[tuple[Cluster, Frontend]]:
        record, traces = record_settings(self.args), self.args.otlp_traces_endpoint
        may_prefill_locally = self.args.remote_prefill == "auto"
        connection = join(self.servers, self.args.request_plane) if self.servers else embed(peers.folder)
        async with (
            connection as cluster,
            run_frontend(
                cluster, self.listener, reloader, self.limits, record, traces, may_prefill_locally, peers
            ) as frontend,
        ):
            yield cluster, frontend


@dataclass(frozen=True)
class ApiServers:
    cluster: Cluster
    first: Frontend
    _others: list[asyncio.subprocess.Process]

    async def drain(self) -> None:
        for process in self._others:
            if process.returncode is None:
                process.send_signal(signal.SIGUSR1)
        await asyncio.gather(self.first.drain(), *(process.wait() for process in self._others))


@asynccontextmanager
async def run_api_servers(launch: Launch, reloader: Reloader) -> AsyncIterator[ApiServers]:
    """If one of them dies, so does the block: nobody could give back what it held of the limits."""
    count = launch.args.api_server_count
    async with AsyncExitStack() as stack:
        peers = Peers()
        if count > 1:
            peers = Peers(count, Path(stack.enter_context(TemporaryDirectory(prefix="draftlane-"))))
        others = [await _start(launch, replace(peers, index=index)) for index in range(1, count)]
        await stack.enter_async_context(background(*map(_watch, others)))
        cluster, first = await stack.enter_async_context(launch.run(peers, reloader))
        servers = ApiServers(cluster, first, others)
        yield servers
        await servers.drain()


class _Pickler(pickle.Pickler):
    """A socket travels as its descriptor, which the child must inherit."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.descriptors: list[int] = []

    def reducer_override(self, value: object) -> Any:
        if not isinstance(value, socket.socket):
            return NotImplemented
        self.descriptors.append(value.fileno())
        return socket.socket, (value.family, value.type, value.proto, value.fileno())


async def _start(launch: Launch, peers: Peers) -> asyncio.subprocess.Process:
    if os.environ.get("DYN_TCP_RESPONSE_STREAM_PORT", "0") != "0":
        raise UsageError(
            "With --api-server-count, each process needs its own port for streams. "
            "Unset DYN_TCP_RESPONSE_STREAM_PORT, and name a range in DRAFTLANE_PORTS."
        )
    pickled = io.BytesIO()
    pickler = _Pickler(pickled)
    pickler.dump((launch, peers, sys.path))
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-c", f"from {__name__} import main; main()", API_SERVER_MARK),
        env={name: value for name, value in os.environ.items() if name not in _OWN_PORTS},
        stdin=asyncio.subprocess.PIPE,
        pass_fds=pickler.descriptors,
        start_new_session=True,  # Ctrl-C is for the first process alone.
    )
    assert process.stdin is not None
    process.stdin.write(pickled.getvalue())
    process.stdin.close()
    return process


async def _watch(process: asyncio.subprocess.Process) -> None:
    status = await process.wait()
    if status:
        raise DraftlaneError(f"The API server with pid {process.pid} has ended with status {status}.")


def main() -> NoReturn:
    """Of each process but the first. A service manager sends SIGTERM to all, so it drains on SIGUSR1."""
    signal_at_parents_death(signal.SIGKILL)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    logs.configure()
    launch, peers, sys.path = pickle.load(sys.stdin.buffer)
    http_options.configure_logs(launch.args)
    import_vllm(runs_engine=False)
    uvloop.run(_serve(launch, peers))
    raise AssertionError("unreachable")


async def _serve(launch: Launch, peers: Peers) -> NoReturn:
    stop = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, stop.set)
    try:
        async with launch.run(peers, Reloader(launch.access, launch.listener.tls)):
            await stop.wait()
    except Exception as error:
        os._exit(explain(error))
    os._exit(0)
