"""Runs a plan until it is told to stop, and starts again what dies after a good start."""

import asyncio
import os
import signal
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from draftlane.errors import DraftlaneError
from draftlane.launcher import nats_etcd_admin, readiness
from draftlane.launcher.nats_etcd import ETCD
from draftlane.launcher.options import Options
from draftlane.launcher.output import example_request, say
from draftlane.launcher.plan import Component, Goal, Plan
from draftlane.launcher.script import shell_status
from draftlane.launcher.supervisor import Child, Supervisor

_DRAIN_SECONDS = 60
_ABORT_SECONDS = 3
"""The grace before the launch is ready, or after it has failed, when there are no streams to finish."""
_LONGEST_PAUSE = 30


def run(plan: Plan, options: Options, began: float) -> int:
    """Returns 0 after a signal, or the status of the child whose death ended the launch."""
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    try:
        with Supervisor(_ABORT_SECONDS) as supervisor:
            _Launch(plan, options, began, supervisor).run()
    except _ChildFailed as failure:
        print(f"error: {failure}, so everything was stopped", file=sys.stderr)
        return failure.status or 1
    return 0


def next_pause(last_pause: int, lifetime: float) -> int:
    """Seconds until a restart. They double each time, and start over after a long life."""
    if not last_pause or lifetime >= 2 * _LONGEST_PAUSE:
        return 1
    return min(2 * last_pause, _LONGEST_PAUSE)


class _ChildFailed(Exception):
    def __init__(self, name: str, status: int) -> None:
        super().__init__(f"{name} exited with status {status}")
        self.status = status


@dataclass
class _Service:
    """A component or a private server, through all of its restarts."""

    name: str
    command: Sequence[str]
    env: Mapping[str, str]
    ready_file: Path | None = None
    """A component keeps it from when it has started until it drains."""
    has_started_well: bool = False
    log: Path | None = None
    """A server's output, which is shown only if it dies."""
    child: Child | None = None
    started_at: float = 0
    pause: int = 0
    restart_at: float = 0


class _Launch:
    def __init__(self, plan: Plan, options: Options, began: float, supervisor: Supervisor) -> None:
        self._plan, self._options, self._began, self._supervisor = plan, options, began, supervisor
        self._services: list[_Service] = []
        self._is_ready = False
        self._is_stopping = False
        self._stop_signal = ""

    def run(self) -> None:
        signal.signal(signal.SIGPIPE, signal.SIG_IGN)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) is not signal.SIG_IGN:  # As under nohup.
                signal.signal(number, self._on_signal)
        try:
            asyncio.run(self._supervise())
            say(f"Stopping on {self._stop_signal}")
        except _ChildFailed:
            self._supervisor.grace_seconds = _ABORT_SECONDS
            raise
        finally:
            self._is_stopping = True
            self._supervisor.stop(*(service.child for service in self._services if service.child))

    def _on_signal(self, number: int, _frame: object) -> None:
        if self._is_stopping and number != signal.SIGHUP:
            self._supervisor.grace_seconds = 0
        self._is_stopping, self._stop_signal = True, signal.Signals(number).name

    async def _supervise(self) -> None:
        starting = asyncio.create_task(self._start_all())
        while not self._is_stopping:
            if starting.done():
                starting.result()
            for service in self._services:
                self._tend(service)
            await asyncio.sleep(0.1)

    def _tend(self, service: _Service) -> None:
        now = time.monotonic()
        if service.child is None:
            if now >= service.restart_at:
                self._spawn(service)
            return
        if service.ready_file is None or service.ready_file.exists():
            service.has_started_well = True
        returncode = service.child.poll()
        if returncode is None:
            return
        service.child, status = None, shell_status(returncode)
        if service.log:
            print(*service.log.read_text(errors="replace").splitlines()[-20:], sep="\n", file=sys.stderr)
        if not (self._is_ready and service.has_started_well):
            raise _ChildFailed(service.name, status)
        service.pause = next_pause(service.pause, lifetime=now - service.started_at)
        service.restart_at = now + service.pause
        say(f"The {service.name} exited with status {status}. Starting it again in {service.pause} s")

    def _add(self, service: _Service) -> None:
        self._spawn(service)
        self._services.append(service)

    def _spawn(self, service: _Service) -> None:
        try:
            service.child = self._supervisor.start(service.command, env=service.env, log=service.log)
        except OSError as error:
            raise DraftlaneError(f"cannot run {service.command[0]}: {error.strerror}") from None
        service.started_at = time.monotonic()

    async def _start_all(self) -> None:
        plan, options = self._plan, self._options
        await self._start_servers()
        if plan.warning:
            say(plan.warning)
        for component in plan.components:
            ready_file = self._start_component(component)
            # vLLM measures the whole GPU, and would count another starting worker's weights as its own.
            while component.shares_gpu and not ready_file.exists():
                await asyncio.sleep(0.1)
        if plan.goal:
            await readiness.reach(plan.goal, options.frontend_url, options.served_name)
        self._is_ready = True
        self._supervisor.grace_seconds = _DRAIN_SECONDS
        if plan.goal not in (None, Goal.LISTENING):
            print(_invitation(options, seconds=int(time.monotonic() - self._began)))
        print(plan.hint, end="", flush=True)

    def _start_component(self, component: Component) -> Path:
        ready_file = self._supervisor.folder / f"{component.ready_with or component.name}.ready"
        env = {**os.environ, **self._plan.server_variables, **component.variables}
        env["DRAFTLANE_READY_FILE"] = str(ready_file)
        if "HIP_VISIBLE_DEVICES" in component.variables:
            env.pop("CUDA_VISIBLE_DEVICES", None)  # vLLM refuses to start if the two differ.
        self._add(_Service(component.name, component.command, env, ready_file=ready_file))
        return ready_file

    async def _start_servers(self) -> None:
        folder = self._supervisor.folder
        for server in self._plan.announce_servers():
            await nats_etcd_admin.prepare(server, self._supervisor)
            name = server.kind.name
            self._add(_Service(name, server.command(folder), os.environ, log=folder / f"{name}.log"))
        for server in self._plan.servers or ():
            await nats_etcd_admin.wait_until_up(server)
            # A worker that was killed in an earlier launch would get requests until its lease ran out.
            # A head keeps the leases, because its workers outlive it.
            if server.kind is ETCD and self._options.value("--role") != "head":
                await nats_etcd_admin.revoke_leases(server)


def _invitation(options: Options, seconds: int) -> str:
    url, model = options.frontend_url, options.served_name
    curl = example_request(url, model, needs_key=bool(os.environ.get("DRAFTLANE_API_KEY")))
    return f"\nReady after {seconds} s: {model} at {url}. Ctrl-C stops everything. Try:\n\n{curl}\n"
