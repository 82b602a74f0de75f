"""Runs `draftlane serve` as a child, for as long as a measurement needs it."""

import asyncio
import os
import signal
import sys
import tempfile
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from draftlane.child_cleanup import signal_at_parents_death
from draftlane.client import Client, connect
from draftlane.cluster.settings import LOOPBACK, free_ports
from draftlane.errors import DraftlaneError, UsageError

STOP_SECONDS = 20

_ERROR_PREFIX = "draftlane: error: "


@dataclass(frozen=True)
class Launch:
    model: str
    flags: Sequence[str]
    env: Mapping[str, str] = field(default_factory=dict)
    """Defaults: a variable that is already set wins."""


@asynccontextmanager
async def serving(launch: Launch) -> AsyncIterator[Client]:
    """Serves on a free loopback port. The log is kept only after a failure, whose message names it."""
    port = free_ports()
    with tempfile.NamedTemporaryFile(prefix="draftlane-serve-", suffix=".log", delete=False) as output:
        server = await _spawn(launch, port, output.fileno())
    log, keep_log = Path(output.name), False
    try:
        async with connect(f"http://{LOOPBACK}:{port}", is_private=True) as client:
            while not await client.is_ready():
                if server.returncode is not None:
                    raise _failure(server.returncode, log.read_text(errors="replace"))
                await asyncio.sleep(0.2)
            yield client
    except UsageError:
        raise
    except DraftlaneError as error:
        keep_log = True
        raise DraftlaneError(f"{str(error).rstrip('.')}. The server's log is {log}") from None
    finally:
        await _stop(server)
        if not keep_log:
            log.unlink()


async def _spawn(launch: Launch, port: int, output: int) -> asyncio.subprocess.Process:
    # The keys of a deployment would only lock us out of our own server.
    env = {**launch.env, **os.environ, "DRAFTLANE_API_KEY": "", "DRAFTLANE_ADMIN_KEY": ""}
    return await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "draftlane", "serve", launch.model, *launch.flags, "--http-port", str(port)),
        env=env,
        stdin=asyncio.subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        # Even if this process is killed, the server must not keep the GPU.
        preexec_fn=lambda: signal_at_parents_death(signal.SIGTERM),
    )


def _failure(status: int, log: str) -> DraftlaneError:
    _, found, message = log.rpartition(_ERROR_PREFIX)
    if not found:
        return DraftlaneError(f"`draftlane serve` ended with status {status} before it was ready")
    return (UsageError if status == 2 else DraftlaneError)(message.splitlines()[0])


async def _stop(server: asyncio.subprocess.Process) -> None:
    """Waits for the whole family, because the next server needs its memory."""
    family: list[psutil.Process] = []
    with suppress(psutil.NoSuchProcess, ProcessLookupError, TimeoutError):
        if server.returncode is None:
            head = psutil.Process(server.pid)
            family = [head, *head.children(recursive=True)]
            server.terminate()
            await asyncio.wait_for(server.wait(), STOP_SECONDS)
    for process in family:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    await server.wait()
    with suppress(TimeoutError):
        async with asyncio.timeout(STOP_SECONDS):
            while any(map(_holds_memory, family)):
                await asyncio.sleep(0.05)


def _holds_memory(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
