"""Starts vLLM's own server or Draftlane on a free loopback port, in one environment, and stops it."""

import json
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from draftlane.cluster.settings import free_ports
from draftlane.engines.vllm import environment
from draftlane.planning.devices import cpu_has_bfloat16

DTYPE = ("--dtype", "bfloat16" if cpu_has_bfloat16() else "float32")
"""What Draftlane would choose. Left alone, vLLM's server would emulate bfloat16, and lose."""
START_SECONDS = 600
STOP_SECONDS = 20


class ServerError(Exception):
    pass


@dataclass(frozen=True)
class Server:
    url: str
    model: str
    pid: int

    def processes(self) -> list[psutil.Process]:
        parent = psutil.Process(self.pid)
        return [parent, *parent.children(recursive=True)]


@contextmanager
def vllm_server(
    model: str, flags: Sequence[str] = (), speculative_config: Mapping[str, Any] | None = None
) -> Iterator[Server]:
    port = free_ports()
    command = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", "--model", model]
    command += ["--host", "127.0.0.1", "--port", str(port), "--disable-uvicorn-access-log", *flags]
    if speculative_config is not None:
        command += ["--speculative-config", json.dumps(speculative_config)]
    # Draftlane does this for itself. Its peers get the same threads and OpenMP.
    environment.prepare({})
    with running(command, model, port) as server:
        yield server


@contextmanager
def draftlane_server(model: str, flags: Sequence[str] = ()) -> Iterator[Server]:
    port = free_ports()
    command = [str(Path(sys.executable).with_name("draftlane")), "serve", model, "--http-port", str(port)]
    with running([*command, *flags], model, port) as server:
        yield server


@contextmanager
def running(command: Sequence[str], model: str, port: int) -> Iterator[Server]:
    """Runs `command` until its `/health` passes, and afterwards stops it and all that it started."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        server = Server(f"http://127.0.0.1:{port}", model, process.pid)
        try:
            deadline = time.monotonic() + START_SECONDS
            while not _healthy(server):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise ServerError(f"`{' '.join(command)}` did not start:\n{log.read()[-4000:]}")
                time.sleep(0.25)
            yield server
        finally:
            _stop(process, server)


def _healthy(server: Server) -> bool:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with direct.open(f"{server.url}/health", timeout=5):
            return True
    except OSError:
        return False


def _stop(process: subprocess.Popen[bytes], server: Server) -> None:
    if process.poll() is not None:
        return
    family = server.processes()
    process.terminate()
    with suppress(subprocess.TimeoutExpired):
        process.wait(STOP_SECONDS)
    for member in family:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()
