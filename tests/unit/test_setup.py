"""dev/setup.sh for a GPU, in a copy of the checkout, with stand-ins for pip and the drivers."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


class Checkout:
    def __init__(self, folder):
        self.root, self.tools, self.host = folder / "checkout", folder / "bin", folder / "host"
        self.site, self.pip_log = self.root / ".venv/site", folder / "pip.log"
        for name in ("dev/lib", "dev/locks", "launch/lib"):
            shutil.copytree(ROOT / name, self.root / name)
        for name in ("dev/setup.sh", "pyproject.toml"):
            shutil.copy(ROOT / name, self.root / name)
        (self.root / "components").symlink_to(ROOT / "components")
        (self.site / "torch").mkdir(parents=True)
        (self.site / "torch/__init__.py").touch()
        (self.site / "torch/version.py").write_text("cuda = '13.0'")
        self.pip_log.touch()
        write_script(
            self.root / ".venv/bin/python",
            f'[[ $2 != pip ]] || {{ echo "$*" >>"{self.pip_log}"; exit; }}',
            f'PYTHONPATH="{self.site}" exec "{sys.executable}" -S "$@"',
        )
        write_script(self.tools / "curl", "echo rocm723")
        self.nvidia("580.65.06")

    def nvidia(self, driver, capability="9.0"):
        answers = {"driver_version": driver, "compute_cap": capability, "memory.total": 81559}
        cases = [f"*={field}) echo '{answer}' ;;" for field, answer in answers.items()]
        write_script(self.tools / "nvidia-smi", "case $1 in", *cases, "esac")

    def has_vllm(self, version):
        (self.site / "vllm-0.dist-info").mkdir()
        (self.site / "vllm-0.dist-info/METADATA").write_text(f"Name: vllm\nVersion: {version}\n")

    def set_up(self, hardware="cuda", **variables):
        env = {"PATH": f"{self.tools}:{os.defpath}", "DRAFTLANE_HOST_ROOT": str(self.host), **variables}
        command = ["bash", self.root / "dev/setup.sh", "--hardware", hardware]
        return subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)

    @property
    def installed(self):
        return [word for word in self.pip_log.read_text().split() if word.startswith("vllm==")]


def write_script(path, *lines):
    path.parent.mkdir(exist_ok=True)
    path.write_text("\n".join(["#!/bin/bash", *lines, ""]))
    path.chmod(0o755)


@pytest.fixture
def checkout(tmp_path):
    return Checkout(tmp_path)


@pytest.mark.parametrize(
    ("hardware", "present", "selected", "installed"),
    [
        ("cuda", None, "", ["vllm==0.36.0"]),
        ("mi300x", None, "", ["vllm==0.36.0+rocm723"]),
        ("cuda", None, "0.35", ["vllm==0.35.0"]),
        ("cuda", "0.35.0", "", []),
        ("cuda", "0.32.0", "", ["vllm==0.36.0"]),
        ("cuda", "0.35.1", "0.35", []),
    ],
)
def test_which_vllm_a_gpu_gets(checkout, hardware, present, selected, installed):
    if present:
        checkout.has_vllm(present)
    result = checkout.set_up(hardware, DRAFTLANE_VLLM_VERSION=selected)
    assert result.returncode == 0, result.stderr
    assert checkout.installed == installed


def test_selecting_another_release_repeats_a_finished_setup(checkout):
    checkout.has_vllm("0.35.0")
    assert "DRAFTLANE_VLLM_VERSION=0.36 asks for that" in checkout.set_up().stderr
    assert checkout.set_up().stderr == ""
    checkout.set_up(DRAFTLANE_VLLM_VERSION="0.36")
    assert checkout.installed == ["vllm==0.36.0"]


def assert_refused(checkout, result, words):
    assert result.returncode != 0
    assert words in result.stderr
    assert "install" not in checkout.pip_log.read_text()


@pytest.mark.parametrize(
    ("hardware", "selected", "words"),
    [
        ("cuda", "0.33", "use 0.32, 0.35 or 0.36"),
        ("cuda", "0.32", "for CPUs only"),
        ("cpu", "0.35", "Unset DRAFTLANE_VLLM_VERSION"),
    ],
)
def test_a_release_that_cannot_be_had_is_refused(checkout, hardware, selected, words):
    assert_refused(checkout, checkout.set_up(hardware, DRAFTLANE_VLLM_VERSION=selected), words)


@pytest.mark.parametrize(
    ("driver", "capability", "words"),
    [
        ("570.133.20", "9.0", "driver is 570.133.20, and vLLM's wheel needs 580"),
        ("580.65.06", "7.0", "compute capability 7.0"),
    ],
)
def test_an_old_driver_or_chip_stops_setup_before_it_installs(checkout, driver, capability, words):
    checkout.nvidia(driver, capability)
    assert_refused(checkout, checkout.set_up(), words)


def test_a_driver_that_does_not_answer_is_quoted(checkout):
    write_script(checkout.tools / "nvidia-smi", "echo 'Driver/library version mismatch'", "exit 18")
    assert_refused(checkout, checkout.set_up(), "does not answer: Driver/library version mismatch")


def test_forward_compatibility_makes_up_for_an_old_driver(checkout):
    checkout.nvidia("535.104.05", "12.0")
    checkout.set_up(VLLM_ENABLE_CUDA_COMPATIBILITY="1")
    assert checkout.installed == ["vllm==0.36.0"]


def test_an_amd_gpu_that_cannot_be_opened_stops_setup_before_it_installs(checkout):
    (checkout.host / "sys/class/kfd").mkdir(parents=True)
    assert_refused(checkout, checkout.set_up("mi300x"), "/dev/kfd cannot be opened")
