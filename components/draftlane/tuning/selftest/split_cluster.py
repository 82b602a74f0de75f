"""A private cluster on this machine: NATS, etcd, a frontend, and a prefill and a decode worker."""

import asyncio
import os
import re
import shutil
import sys
import tempfile
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from draftlane.client import connect
from draftlane.cluster.settings import LOOPBACK, free_ports
from draftlane.errors import DraftlaneError
from draftlane.launcher import devices, nats_etcd_admin, readiness
from draftlane.launcher.devices import Share
from draftlane.launcher.nats_etcd import ETCD, NATS, Kind, PrivateServer, etcd_command
from draftlane.launcher.options import parse_options
from draftlane.launcher.plan import Goal
from draftlane.launcher.supervisor import Supervisor
from draftlane.planning.args import EngineArgs
from draftlane.planning.hardware import Hardware
from draftlane.planning.kv_format import Connector, Role
from draftlane.tuning.child_server import STOP_SECONDS, start_failure
from draftlane.tuning.lanes import LaneHandle, only_lane

_OF_A_DEPLOYMENT = re.compile("NATS_|ETCD_|DRAFTLANE_.*(KEY|PORT|ADDRESS)")
_PAIRING_SECONDS = 900
"""Once both workers are up. The first request may compile kernels."""


@dataclass(frozen=True)
class SplitCluster:
    connector: Connector
    shares: tuple[Share, Share]
    programs: Mapping[Kind, str]

    @classmethod
    def plan(cls, engine: EngineArgs, connector: Connector, hardware: Hardware) -> Self:
        """Raises what would stop it, so that this is known before any server starts."""
        options = parse_options(replace(engine, hardware=hardware).flags)
        path = os.pathsep.join([*os.get_exec_path(), str(Path(sys.executable).parent), "/usr/sbin"])
        programs = {kind: shutil.which(kind.program, path=path) or "" for kind in (NATS, ETCD)}
        if not all(programs.values()):
            raise DraftlaneError(
                "--connector needs nats-server and etcd on PATH; `bash dev/install_servers.sh` fetches them"
            )
        return cls(connector, devices.halves(options), programs)

    @asynccontextmanager
    async def running(self, engine: EngineArgs) -> AsyncIterator[LaneHandle]:
        """Yields once KV has passed. The logs are kept only after a failure, whose message names them."""
        logs = Path(tempfile.mkdtemp(prefix="draftlane-selftest-"))
        keep_logs = False
        try:
            with Supervisor(STOP_SECONDS) as supervisor:
                url = await self._start(engine, supervisor, logs)
                async with connect(url, is_private=True) as client:
                    yield await only_lane(client)
        except DraftlaneError as error:
            keep_logs = True
            raise DraftlaneError(f"{str(error).rstrip('.')}. The logs are in {logs}") from None
        finally:
            if not keep_logs:
                shutil.rmtree(logs)

    async def _start(self, engine: EngineArgs, supervisor: Supervisor, logs: Path) -> str:
        env = {name: value for name, value in os.environ.items() if not _OF_A_DEPLOYMENT.match(name)}
        first_port = free_ports(3)
        nats = PrivateServer(NATS, LOOPBACK, first_port, self.programs[NATS])
        etcd = PrivateServer(ETCD, LOOPBACK, first_port + 1, self.programs[ETCD])
        nats_command = [nats.program, "--addr", nats.host, "--port", str(nats.port)]
        supervisor.start(nats_command, env=env, log=logs / "nats.log")
        supervisor.start(
            etcd_command(etcd, etcd.url, supervisor.folder / "etcd"), env=env, log=logs / "etcd.log"
        )
        for server in (nats, etcd):
            await nats_etcd_admin.wait_until_up(server)
            env[server.kind.variable] = server.url

        # One at a time: on a shared GPU, vLLM would count the other's weights as its own.
        for role, share in zip((Role.PREFILL, Role.DECODE), self.shares, strict=True):
            flags = replace(engine, role=role, connector=self.connector).to_flags()
            worker_env = {**env, **share.variables}
            if "HIP_VISIBLE_DEVICES" in share.variables:
                worker_env.pop("CUDA_VISIBLE_DEVICES", None)
            command = ["worker", engine.model, *flags, *share.flags]
            await _start_component(command, worker_env, supervisor, logs / f"{role}.log")
        command = ["frontend", "--remote-prefill", "always", "--http-port", str(first_port + 2)]
        await _start_component(command, env, supervisor, logs / "frontend.log")

        url = f"http://{LOOPBACK}:{first_port + 2}"
        try:
            await asyncio.wait_for(readiness.reach(Goal.TRANSFERRING, url, engine.model), _PAIRING_SECONDS)
        except TimeoutError:
            raise DraftlaneError("The frontend never saw both workers") from None
        return url


async def _start_component(
    arguments: Sequence[str], env: Mapping[str, str], supervisor: Supervisor, log: Path
) -> None:
    ready = supervisor.folder / f"{log.stem}.ready"
    command = [sys.executable, "-m", "draftlane", *arguments]
    child = supervisor.start(command, env={**env, "DRAFTLANE_READY_FILE": str(ready)}, log=log)
    while not ready.exists():
        status = child.poll()
        if status is not None:
            raise start_failure(status, log.read_text(errors="replace"))
        await asyncio.sleep(0.2)
