"""A component's `/live`, `/ready` and `/metrics`, on a port of their own.

A thread serves them, so they answer while the event loop is busy importing vLLM or loading a model.
"""

import argparse
import asyncio
import hmac
import json
import os
import socket
import threading
import time
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Protocol

from draftlane.cli import options
from draftlane.cluster.settings import node_address
from draftlane.errors import DraftlaneError, UsageError

HUNG_SECONDS = 60
"""A started component whose event loop has not run for this long is no longer live."""
TIMEOUT_SECONDS = 10

_JSON = "application/json"
_PROMETHEUS = "text/plain; version=0.0.4; charset=utf-8"


class Component(Protocol):
    def is_ready(self) -> bool: ...

    async def metrics(self) -> bytes: ...


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("probes")
    fixed_port = options.whole_number(1, 65535, "port")
    group.add_argument(
        "--probe-port", type=fixed_port, metavar="PORT", help="serve /live, /ready and /metrics here"
    )
    group.add_argument("--probe-host", metavar="HOST", help="default: DRAFTLANE_NODE_ADDRESS, or loopback")


class Probes:
    """The event loop keeps this up to date, and the server's threads read it."""

    def __init__(self) -> None:
        self.is_draining = False
        self._is_ready = False
        self._checked_at: float | None = None
        self._running: tuple[Component, asyncio.AbstractEventLoop] | None = None

    def is_live(self) -> bool:
        return self._checked_at is None or time.monotonic() - self._checked_at < HUNG_SECONDS

    def is_ready(self) -> bool:
        return self._is_ready and self.is_live() and not self.is_draining

    def metrics(self) -> bytes:
        """Empty until the component has started. Call it from another thread than the event loop's."""
        if self._running is None:
            return b""
        component, loop = self._running
        return asyncio.run_coroutine_threadsafe(component.metrics(), loop).result(TIMEOUT_SECONDS)

    async def watch(self, component: Component) -> None:
        self._running = component, asyncio.get_running_loop()
        while True:
            self._is_ready, self._checked_at = component.is_ready(), time.monotonic()
            await asyncio.sleep(0.1)


class _Handler(BaseHTTPRequestHandler):
    server: "_Server"
    timeout = TIMEOUT_SECONDS

    def do_GET(self) -> None:
        status, content_type, body = self._answer(self.path.partition("?")[0])
        self.send_response_only(status)
        self.send_header("content-type", content_type)
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def handle(self) -> None:
        with suppress(ConnectionError):  # The prober has given up.
            super().handle()

    def log_message(self, format: str, *args: object) -> None:
        pass

    def _answer(self, path: str) -> tuple[HTTPStatus, str, bytes]:
        probes = self.server.probes
        if path == "/live":
            return _verdict("live", probes.is_live())
        if path == "/ready":
            return _verdict("ready", probes.is_ready())
        if path != "/metrics":
            return _error(HTTPStatus.NOT_FOUND, "This port has /live, /ready and /metrics.")
        if not self._may_read_metrics():
            return _error(HTTPStatus.UNAUTHORIZED, "Send the metrics key as `Authorization: Bearer KEY`.")
        try:
            return HTTPStatus.OK, _PROMETHEUS, probes.metrics()
        except TimeoutError:
            return _error(HTTPStatus.SERVICE_UNAVAILABLE, "The component is too busy to report.")

    def _may_read_metrics(self) -> bool:
        key = os.environ.get("DRAFTLANE_METRICS_KEY", "").strip()
        scheme, _, offered = self.headers.get("authorization", "").partition(" ")
        is_right = hmac.compare_digest(offered.strip().encode("latin-1"), key.encode())
        return not key or (scheme.lower() == "bearer" and is_right)


def _verdict(name: str, holds: bool) -> tuple[HTTPStatus, str, bytes]:
    status = HTTPStatus.OK if holds else HTTPStatus.SERVICE_UNAVAILABLE
    return status, _JSON, json.dumps({name: holds}).encode()


def _error(status: HTTPStatus, message: str) -> tuple[HTTPStatus, str, bytes]:
    return status, _JSON, json.dumps({"error": {"message": message}}).encode()


class _Server(ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = 64

    def __init__(self, host: str, port: int, probes: Probes) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.probes = probes
        super().__init__((host, port), _Handler)


def listen(args: argparse.Namespace) -> Probes:
    """Call it before anything slow, so that a busy port fails at once and `/live` answers from the start."""
    probes = Probes()
    if args.probe_port is None:
        if args.probe_host:
            raise UsageError("--probe-host needs --probe-port.")
        return probes
    host = args.probe_host or node_address()
    try:
        server = _Server(host, args.probe_port, probes)
    except OSError as error:
        raise DraftlaneError(
            f"Cannot listen on {host}:{args.probe_port} ({error.strerror}). "
            "Check --probe-port and --probe-host."
        ) from None
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return probes
