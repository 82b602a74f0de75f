"""Runs a server as a child, for as long as a measurement needs it."""

import asyncio
import os
import re
import sys
import tempfile
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from pathlib import Path

from draftlane.client import Client, connect
from draftlane.cluster.settings import LOOPBACK, free_ports
from draftlane.engines.vllm.command_line import server_flags
from draftlane.errors import DraftlaneError, UsageError
from draftlane.launcher.supervisor import Supervisor
from draftlane.planning.args import EngineArgs
from draftlane.planning.flags import Flags
from draftlane.tuning.lanes import LaneHandle, only_lane

STOP_SECONDS = 20

IDLE_TOOL_PARSER = "deepseek_v3"
"""The pipeline renders `tools` only in a lane that has a parser. This one looks for markers that few models
write, so calls come back as the text that the model wrote."""

_ERROR_PREFIX = "draftlane: error: "
_EXCEPTION = re.compile(r"^[\w.]+Error: .+", re.MULTILINE)


def refuse_frontend_flags(engine_flags: Flags) -> None:
    ours = (
        "http-host",
        "http-port",
        "admin-key",
        "api-keys-file",
        "tls-cert-path",
        "served-model-name",
        "headless",
        "share-memory",
        "ngram-state",
    )
    for flag in engine_flags:
        if flag.name in (*ours, *server_flags.FRONTEND):
            raise UsageError(f"This command runs its own private servers; drop {flag.spelling}.")


@asynccontextmanager
async def serving_lane(engine: EngineArgs, **default_env: str) -> AsyncIterator[LaneHandle]:
    async with serving(engine.model, engine.to_flags(), **default_env) as client:
        yield await only_lane(client)


def serving(model: str, flags: Sequence[str], **default_env: str) -> AbstractAsyncContextManager[Client]:
    """`draftlane serve` on a free loopback port. A variable that is already set wins over `default_env`."""
    port = free_ports()
    command = [sys.executable, "-m", "draftlane", "serve", model, *flags, "--http-port", str(port)]
    # The keys of a deployment would only lock us out of our own server.
    env = {
        **default_env,
        **os.environ,
        "DRAFTLANE_API_KEY": "",
        "DRAFTLANE_ADMIN_KEY": "",
        "VLLM_API_KEY": "",
    }
    return running(command, port, env)


@asynccontextmanager
async def running(
    command: Sequence[str], port: int, env: Mapping[str, str] | None = None, log: Path | None = None
) -> AsyncIterator[Client]:
    """Yields once `/health` passes. Unless it is named, the log is kept only after a failure."""
    keep_log = log is not None
    if log is None:
        with tempfile.NamedTemporaryFile(prefix="draftlane-serve-", suffix=".log", delete=False) as file:
            log = Path(file.name)
    try:
        with Supervisor(STOP_SECONDS) as supervisor:
            server = supervisor.start(command, env=env, log=log)
            async with connect(f"http://{LOOPBACK}:{port}", is_private=True) as client:
                while not await client.is_ready():
                    status = server.poll()
                    if status is not None:
                        raise start_failure(status, log.read_text(errors="replace"))
                    await asyncio.sleep(0.2)
                yield client
    except UsageError:
        raise
    except DraftlaneError as error:
        keep_log = True
        raise DraftlaneError(f"{str(error).rstrip('.')}. The server's log is {log}") from None
    finally:
        if not keep_log:
            log.unlink()


def start_failure(status: int, log: str) -> DraftlaneError:
    _, found, message = log.rpartition(_ERROR_PREFIX)
    if not found:
        message = f"The server ended with status {status} before it was ready"
        exceptions = _EXCEPTION.findall(log)
        return DraftlaneError(f"{message} ({exceptions[-1]})" if exceptions else message)
    error_type = UsageError if status == 2 else DraftlaneError
    return error_type(message.splitlines()[0])
