"""Accepts connections in bursts, and spreads them over the processes that share a socket.

uvloop accepts one in each turn of its loop, so behind a flood even a probe would wait for many turns. And
left to the kernel, the first process to wake takes a whole burst, and a client's pool then stays with it.
"""

import asyncio
import socket
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import uvicorn

from draftlane.frontend.http.counter import BoundedCounter

_HEAD_START_SECONDS = 0.002
"""For the other processes. They may be stuck, so one that has its share still accepts after this."""
_SLACK = 2
"""Connections beyond a process's share. With none, the processes would pause in turn after every one."""
_RETRY_SECONDS = 0.1
_BURST = 256


class BalancedAcceptor:
    """Stands in `uvicorn.Server.servers`, in the place of an asyncio server."""

    def __init__(
        self, server: uvicorn.Server, listener: socket.socket, counts: Sequence[BoundedCounter], index: int
    ) -> None:
        """`counts` has the connections of each process, and `index` is this one's."""
        self._server, self._listener = server, listener
        self._counts, self._own = counts, counts[index]
        self._loop = asyncio.get_running_loop()
        self._connecting: set[asyncio.Task[None]] = set()
        self._timer: asyncio.TimerHandle | None = None
        listener.setblocking(False)
        self._loop.add_reader(listener.fileno(), self._on_readable)

    def close(self) -> None:
        self._loop.remove_reader(self._listener.fileno())
        if self._timer is not None:
            self._timer.cancel()

    async def wait_closed(self) -> None:
        """uvicorn itself waits for the connections."""

    def _on_readable(self) -> None:
        self._publish_count()
        for _ in range(_BURST):
            share = sum(count.value for count in self._counts) / len(self._counts)
            if self._own.value > share + _SLACK:
                self._pause(_HEAD_START_SECONDS)
                return
            if not self._accept():
                return

    def _pause(self, seconds: float) -> None:
        self.close()
        self._timer = self._loop.call_later(seconds, self._resume)

    def _resume(self) -> None:
        self._loop.add_reader(self._listener.fileno(), self._on_readable)
        self._accept()

    def _accept(self) -> bool:
        try:
            connection, _ = self._listener.accept()
        except (BlockingIOError, ConnectionError):  # Another process has it, or the client has left.
            return False
        except OSError:  # Out of descriptors.
            self._pause(_RETRY_SECONDS)
            return False
        task = self._loop.create_task(self._connect(connection))
        self._connecting.add(task)
        task.add_done_callback(self._connecting.discard)
        self._publish_count()
        return True

    async def _connect(self, connection: socket.socket) -> None:
        with suppress(OSError):  # Such as a failed TLS handshake.
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await self._loop.connect_accepted_socket(self._protocol, connection, ssl=self._server.config.ssl)

    def _protocol(self) -> Any:
        server = self._server
        create: Any = server.config.http_protocol_class
        return create(config=server.config, server_state=server.server_state, app_state=server.lifespan.state)

    def _publish_count(self) -> None:
        self._own.add(len(self._server.server_state.connections) + len(self._connecting) - self._own.value)
