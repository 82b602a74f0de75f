"""`prepare` changes a whole process, so each case runs in its own, among made-up packages."""

import json
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import draftlane

PREPARE = "from draftlane.engines.vllm.environment import prepare; prepare({'FROM_PLAN': 'plan'})"
FINDS_TORCHVISION = "import importlib.util; print(importlib.util.find_spec('torchvision') is not None)"


def install(site: Path, **versions: str) -> None:
    for name, version in versions.items():
        (site / f"{name}.py").touch()
        record = site / f"{name}-{version}.dist-info"
        record.mkdir()
        (record / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")


def run(site: Path, code: str, **variables: str) -> subprocess.CompletedProcess[str]:
    """Runs `code` after `prepare`, in a Python that sees only `site`, Draftlane and psutil."""
    for package in (draftlane, psutil):
        (site / package.__name__).symlink_to(package.__path__[0])
    command = [sys.executable, "-S", "-c", f"{PREPARE}\n{code}"]
    return subprocess.run(command, env={"PYTHONPATH": str(site), **variables}, capture_output=True, text=True)


def environment(site: Path, **variables: str) -> dict[str, str]:
    return json.loads(run(site, "import json, os; print(json.dumps(dict(os.environ)))", **variables).stdout)


def test_a_missing_vllm_is_named_with_its_fix(tmp_path):
    error = run(tmp_path, "").stderr
    assert "DraftlaneError: vLLM is not installed" in error
    assert "dev/setup.sh" in error


def test_the_users_variables_win(tmp_path):
    install(tmp_path, vllm="0.32.0+cpu", torch="2.13.0+cpu")
    chosen = {"FROM_PLAN": "user", "OMP_NUM_THREADS": "7", "VLLM_HOST_IP": "127.0.0.2"}
    expected = chosen | {"VLLM_NO_USAGE_STATS": "1", "VLLM_LOGGING_LEVEL": "WARNING"}
    assert environment(tmp_path, **chosen).items() >= expected.items()


def test_a_chosen_thread_binding_is_left_to_vllm(tmp_path):
    install(tmp_path, vllm="0.32.0+cpu", torch="2.13.0+cpu")
    found = environment(tmp_path, VLLM_CPU_OMP_THREADS_BIND="0-3")
    assert not found.keys() & {"OMP_NUM_THREADS", "VLLM_ENABLE_V1_MULTIPROCESSING"}


def test_a_gpu_build_gets_no_cpu_settings(tmp_path):
    install(tmp_path, vllm="0.32.0", torch="2.13.0")
    found = environment(tmp_path)
    assert found["FROM_PLAN"] == "plan"
    assert not found.keys() & {"OMP_NUM_THREADS", "VLLM_CPU_OMP_THREADS_BIND", "LD_PRELOAD"}


@pytest.mark.parametrize(
    ("torch", "torchvision", "visible"),
    [("2.13.0+cpu", "0.28.0", False), ("2.13.0+cpu", "0.28.0+cpu", True), ("2.13.0", "0.28.0", True)],
)
def test_only_a_cuda_torchvision_beside_a_cpu_torch_is_hidden(tmp_path, torch, torchvision, visible):
    install(tmp_path, vllm="0.32.0", torch=torch, torchvision=torchvision)
    (tmp_path / "sitecustomize.py").write_text("print('customized')")
    in_child = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {FINDS_TORCHVISION!r}])"
    printed = run(tmp_path, f"{in_child}\n{FINDS_TORCHVISION}").stdout.split()
    assert printed == ["customized", str(visible), str(visible)]


@pytest.mark.parametrize(("variables", "shown"), [({}, False), ({"DRAFTLANE_LOG": "debug"}, True)])
def test_routine_warnings_show_only_when_debugging(tmp_path, variables, shown):
    install(tmp_path, vllm="0.32.0")
    warn = "import logging; warn = logging.getLogger('vllm.config.vllm').warning"
    logged = run(tmp_path, f"{warn}; warn('Enforce eager set'); warn('Out of memory')", **variables).stderr
    assert "Out of memory" in logged
    assert ("Enforce eager set" in logged) == shown
