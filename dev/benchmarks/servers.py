"""Starts vLLM's own server or Draftlane on a free loopback port, in one environment."""

import json
import sys
from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any

from draftlane.client import Client
from draftlane.cluster.settings import LOOPBACK, free_ports
from draftlane.engines.vllm import environment
from draftlane.planning.devices import cpu_has_bfloat16
from draftlane.tuning.child_server import running, serving

DTYPE = ("--dtype", "bfloat16" if cpu_has_bfloat16() else "float32")
"""What Draftlane would choose. Left alone, vLLM's server would emulate bfloat16, and lose."""


def vllm_server(
    model: str, flags: Sequence[str] = (), speculative_config: Mapping[str, Any] | None = None
) -> AbstractAsyncContextManager[Client]:
    port = free_ports()
    command = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", "--model", model]
    command += ["--host", LOOPBACK, "--port", str(port), "--disable-uvicorn-access-log", *flags]
    if speculative_config is not None:
        command += ["--speculative-config", json.dumps(speculative_config)]
    # Draftlane does this for itself. Its peers get the same threads and OpenMP.
    environment.prepare({})
    return running(command, port)


def draftlane_server(model: str, flags: Sequence[str] = ()) -> AbstractAsyncContextManager[Client]:
    return serving(model, flags)
