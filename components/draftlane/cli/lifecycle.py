"""Runs a long-lived component until it is told to stop, and leaves no process behind."""

import asyncio
import logging
import os
import resource
import signal
import sys
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, suppress
from pathlib import Path
from typing import NoReturn

import uvloop

from draftlane.child_cleanup import kill_descendants
from draftlane.cli import stderr_filter
from draftlane.cli.main import report
from draftlane.cli.probes import Component, Probes
from draftlane.cluster.settings import port_range, stall_seconds
from draftlane.errors import DraftlaneError, root_cause

log = logging.getLogger(__name__)


def run_until_stopped(
    component: AbstractAsyncContextManager[Component],
    probes: Probes,
    on_hangup: Callable[[], None] | None = None,
) -> NoReturn:
    """SIGTERM, SIGINT or SIGHUP leaves the context, which drains. A later SIGTERM or SIGINT does not wait.

    With `on_hangup`, SIGHUP calls that on the event loop instead, even while the component starts or drains.
    """
    stall_seconds(), port_range()  # Wrong ones are refused before weights load.
    with suppress(ValueError):  # Each stream takes several descriptors, and the usual soft limit is 1,024.
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    uvloop.run(_supervise(component, probes, on_hangup))
    raise AssertionError("unreachable")


async def _supervise(
    component: AbstractAsyncContextManager[Component], probes: Probes, on_hangup: Callable[[], None] | None
) -> NoReturn:
    stop, started = asyncio.Event(), False

    async def live() -> None:
        nonlocal started
        _set_ready_file(exists=False)  # One that a killed process left.
        async with asyncio.TaskGroup() as group:
            async with component as running:
                started = True
                watching = group.create_task(probes.watch(running))
                _set_ready_file(exists=True)
                try:
                    await stop.wait()
                finally:
                    probes.is_draining = True
                    _set_ready_file(exists=False)
            watching.cancel()

    def on_signal(number: signal.Signals) -> None:
        if stop.is_set() and number is signal.SIGHUP:  # A closing terminal and its shell each send one.
            return
        if stop.is_set() or not started:
            log.info("Stopping at once on %s", number.name)
            life.cancel()
        else:
            log.info("Draining on %s", number.name)
        stop.set()

    life, loop = asyncio.create_task(live()), asyncio.get_running_loop()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, on_signal, number)
    if on_hangup is not None:
        loop.add_signal_handler(signal.SIGHUP, on_hangup)
    elif signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # `nohup` has asked us to stay.
        loop.add_signal_handler(signal.SIGHUP, on_signal, signal.SIGHUP)
    try:
        await life
    except asyncio.CancelledError:
        pass
    except Exception as error:
        if not stop.is_set():  # Ctrl-C reaches the engine's process too, and its death is then no news.
            _exit(explain(error))
    _exit(0)


def _set_ready_file(exists: bool) -> None:
    name = os.environ.get("DRAFTLANE_READY_FILE")
    if not name:
        return
    try:
        if exists:
            Path(name).touch()
        else:
            Path(name).unlink(missing_ok=True)
    except OSError as error:
        raise DraftlaneError(f"Cannot write {name} ({error.strerror}). Check DRAFTLANE_READY_FILE.") from None


def explain(error: BaseException) -> int:
    error = root_cause(error)
    if isinstance(error, DraftlaneError):
        return report(error)
    log.error("Stopped by an unexpected error", exc_info=error)
    return 1


def _exit(status: int) -> NoReturn:
    """An orderly interpreter exit would wait for Dynamo's threads, and for a model that is still loading."""
    kill_descendants()
    for flush in (sys.stdout.flush, stderr_filter.flush):
        with suppress(OSError):  # The terminal may have closed.
            flush()
    os._exit(status)
