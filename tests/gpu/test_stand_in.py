"""The stand-in refuses what a real card would, so that the other tests here can fail."""

import json
import os
import subprocess
from textwrap import dedent

import pytest

from tests.gpu.checks import START_SECONDS
from tests.support.checkpoints import targets
from tests.support.launcher import ROOT

pytestmark = pytest.mark.thorough

REFUSED = {
    "out of memory": "torch.empty(81 << 30, dtype=torch.uint8, device='cuda')",
    "not permitted when stream is capturing": """
        counter = torch.zeros(1, device="cuda")
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            counter.item()
    """,
}


def run(gpu, *command):
    return subprocess.run(
        command, env=os.environ | gpu, capture_output=True, text=True, timeout=START_SECONDS
    )


def test_a_command_runs_on_it_by_hand(gpu):
    code = "import os, torch; print(os.environ['DRAFTLANE_STAND_IN_GPU'], torch.arange(3).cuda().tolist())"
    command = [f"{gpu['DRAFTLANE_VENV']}/bin/python", "-m", "tests.support.stand_in", "python", "-c", code]
    assert subprocess.check_output(command, cwd=ROOT, text=True) == "1 [0, 1, 2]\n"


@pytest.mark.parametrize("error", REFUSED)
def test_it_refuses(error, gpu):
    result = run(gpu, "python", "-c", f"import torch\n{dedent(REFUSED[error])}")
    assert result.returncode == 1
    assert error in result.stderr


def test_a_request_writes_its_recorded_answer(gpu, tmp_path):
    answers = [list(b"first"), list(b"and a longer second")]
    code = f"""
        from vllm import LLM, SamplingParams
        llm = LLM({targets.llama(tmp_path)!r}, dtype="bfloat16", enforce_eager=True, enable_trace_replay=True)
        params = [SamplingParams(trace_decode_token_ids=each, max_tokens=len(each)) for each in {answers}]
        print([list(result.outputs[0].token_ids) for result in llm.generate(["a", "b"], params)])
    """
    variables = {
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_LOGGING_STREAM": "ext://sys.stderr",
        "VLLM_NO_USAGE_STATS": "1",
    }
    result = run(gpu | variables, "python", "-c", dedent(code))
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout.splitlines()[-1]) == answers


def test_the_command_that_setup_runs_would_install_flashinfers_kernels(gpu):
    result = run(gpu, "vllm", "download-kernels", "--dry-run")
    assert result.returncode == 0, result.stderr
    assert "flashinfer-cubin==" in result.stdout and "flashinfer-jit-cache==" in result.stdout
