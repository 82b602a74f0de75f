"""What passes between the worker and the scheduler in vLLM's engine core, and the scheduler's end of it.

The settings go by environment, because the worker's event loop is blocked while the core starts. After
that a unix socket carries lines of JSON: `DepthPolicy` in, `GovernorState` out.
"""

import os
import socket
from dataclasses import dataclass

import msgspec

from draftlane.speculation.depth import DepthPolicy, GovernorState
from draftlane.speculation.methods import NgramConfig

SETTINGS_VARIABLE = "DRAFTLANE_GOVERNOR"
_FOR_RAY = "VLLM_RAY_EXTRA_ENV_VARS_TO_COPY"

NO_DRAFTS = "draftlane_no_drafts"
"""A request whose `SamplingParams.extra_args` has this key, set to True, gets zero drafts."""
PREDICTION = "draftlane_prediction"
"""A further key there. It holds `EngineRequest.prediction`, for the n-gram drafter."""
RESUMED = "draftlane_resumed"
"""Another, with `EngineRequest.answer_so_far`."""
MEMORY_TENANT = "draftlane_memory_tenant"
"""Another, with `EngineRequest.memory_tenant`."""


@dataclass(frozen=True)
class GovernorSettings:
    socket_path: str | None
    """None under plain `vllm serve`, where no worker of ours listens."""
    start_depth: int
    depths: tuple[int, ...]
    policy: DepthPolicy
    operator_table: bool = False
    data_parallel: bool = False
    """As the operator asked: a rank of a dense model is told that it is alone."""
    ngram: NgramConfig | None = None

    def export(self) -> None:
        os.environ[SETTINGS_VARIABLE] = msgspec.json.encode(self).decode()
        os.environ[_FOR_RAY] = f"{SETTINGS_VARIABLE},{os.environ.get(_FOR_RAY, '')}".rstrip(",")

    @classmethod
    def from_environment(cls) -> "GovernorSettings":
        return msgspec.json.decode(os.environ[SETTINGS_VARIABLE], type=cls)


def encode(message: DepthPolicy | GovernorState) -> bytes:
    return msgspec.json.encode(message) + b"\n"


class Channel:
    """Never blocks a step and never fails one: without the worker, the last policy stays in force."""

    def __init__(self, path: str | None) -> None:
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
        if path is not None:
            self._socket.connect(path)
        self._socket.setblocking(False)
        self._unread = b""
        self._unsent = b""

    def receive(self) -> DepthPolicy | None:
        """The newest policy that arrived since the last call, if any."""
        try:
            while chunk := self._socket.recv(4096):
                self._unread += chunk
        except OSError:
            pass
        if not self._unread:
            return None
        *lines, self._unread = self._unread.split(b"\n")
        return msgspec.json.decode(lines[-1], type=DepthPolicy) if lines else None

    def send(self, state: GovernorState) -> None:
        """Drops the state if the worker has not yet read an earlier one: a newer one will follow."""
        self._unsent = self._unsent or encode(state)
        try:
            self._unsent = self._unsent[self._socket.send(self._unsent) :]
        except OSError:
            return

    def close(self) -> None:
        self._socket.close()
