"""vLLM's own server, started by the line that `draftlane check` prints."""

import json
from contextlib import contextmanager

from tests.support.processes import Process, draftlane, free_port, http, wait_for

AS_JSON = {"content-type": "application/json"}
"""vLLM insists on it."""


@contextmanager
def fallback_server(*arguments, env=None):
    port = free_port()
    checked = draftlane("check", *arguments, "--port", port, "--json")
    assert checked.returncode == 0, checked.stdout + checked.stderr
    with listening(port, "bash", "-c", json.loads(checked.stdout)["vllm_command"], env=env) as server:
        yield server


@contextmanager
def listening(port, *command, env=None):
    with Process(*command, env=env) as server:
        server.url = f"http://127.0.0.1:{port}"

        def is_ready():
            server.assert_alive()
            try:
                return http("GET", f"{server.url}/health")[0] == 200
            except OSError:
                return False

        wait_for(is_ready, "vllm serve", seconds=900)
        yield server
