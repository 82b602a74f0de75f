"""An engine that dies as it starts ends `serve` with its cause and status 1, and leaves no process behind."""

import psutil
import pytest

from tests.support.checkpoints import targets
from tests.support.processes import Frontend, wait_for, wait_until_gone

FAULTY = "tests.support.faulty_cores"
PLANTED = "ValueError: a fault that the test has planted"
FAULTS = {
    "after the handshake": (("--scheduler-cls", f"{FAULTY}.RefusesItsConfig"), PLANTED),
    "killed": (("--scheduler-cls", f"{FAULTY}.IsKilled"), "its engine core was killed by SIGKILL"),
    "without exiting": (("--scheduler-cls", f"{FAULTY}.Lingers"), PLANTED),
    "in the warm-up": (("--scheduler-cls", f"{FAULTY}.FailsItsFirstStep"), PLANTED),
    "while loading": (("--worker-cls", f"{FAULTY}.FailsToLoad"), PLANTED),
    "in a rank": (("--worker-cls", f"{FAULTY}.FailsToLoad", "--tensor-parallel-size", 2), PLANTED),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_serve_ends_with_the_cause(fault, tmp_path):
    flags, cause = FAULTS[fault]
    flags += ("--speculate", "off", "--dtype", "float32", "--max-model-len", 128)
    family = set()

    with Frontend("serve", targets.llama(tmp_path), *flags) as server:
        process = psutil.Process(server.popen.pid)

        def has_ended():
            family.update(process.children(recursive=True))
            return server.popen.poll() is not None

        wait_for(has_ended, "serve to end", seconds=240)  # Left to itself, vLLM waits for 600.
        assert server.popen.returncode == 1
        assert f"draftlane: error: vLLM could not start: {cause}" in server.log
        assert "Ready" not in server.log
    wait_until_gone(family)
