"""These tests run vLLM's official CUDA wheel on the stand-in GPU, with vLLM's default batch sizes.

The first run has dev/setup.sh put that wheel and torch, several gigabytes, into .venv/cuda.
"""

import os
import subprocess

import pytest

from draftlane.engines.vllm.plan.capabilities import RELEASES
from tests.support import stand_in
from tests.support.launcher import ROOT, Machine

VENV = ROOT / ".venv/cuda"


@pytest.fixture(scope="session")
def gpu():
    """Variables for a process that runs on it. `draftlane` on its PATH is the one with the CUDA wheel."""
    setup = {
        "DRAFTLANE_VENV": str(VENV),
        "DRAFTLANE_VLLM_VERSION": RELEASES[-1].version,
        "DRAFTLANE_SKIP_KERNELS": "1",  # They are gigabytes, and none would run.
    }
    subprocess.run(["bash", ROOT / "dev/setup.sh", "--hardware", "cuda"], env=os.environ | setup, check=True)
    return setup | stand_in.environment(VENV / "bin/python") | {"HF_HUB_OFFLINE": "1"}


@pytest.fixture
def machine(gpu, tmp_path):
    with Machine(tmp_path) as machine:
        machine.env |= gpu | {"DRAFTLANE_COMMAND": ""}
        machine.url = f"http://127.0.0.1:{machine.env['DYN_HTTP_PORT']}"
        yield machine
        print(machine.output()[-6000:])  # pytest shows it when a test fails.
