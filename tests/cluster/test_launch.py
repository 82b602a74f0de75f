"""The launch scripts, run as a user runs them, with real servers and the simulated engine."""

import json
import re
import shutil
import signal
import socket
import subprocess
import sys
import venv
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.support.launcher import ROOT, SIMULATED, Machine, press_ctrl_c
from tests.support.processes import CREDENTIALS, SMALL_MODEL, free_port, http, wait_for

SPECULATING = str(ROOT / "launch/agg_spec_decoding.sh")
PLAIN = str(ROOT / "launch/agg.sh")
EVERY_KEY = {"key": "AA==", "range_end": "AA=="}


@pytest.fixture
def machine(tmp_path: Path) -> Iterator[Machine]:
    with Machine(tmp_path) as machine:
        yield machine


@pytest.fixture(scope="module")
def bare_python(tmp_path_factory) -> str:
    """One that has only the standard library."""
    folder = tmp_path_factory.mktemp("bare")
    venv.create(folder, symlinks=True)
    return str(folder / "bin/python")


def test_private_servers_from_dynamos_folder_with_a_key(machine):
    launcher, output = machine.launch(
        "launch/agg_spec_decoding.sh",
        *SIMULATED,
        "--api-key",
        "open-sesame",
        cwd=ROOT / "examples/backends/vllm",
    )
    (curl,) = (line for line in output.splitlines() if line.startswith("curl "))
    answer = machine.run("-c", f"DRAFTLANE_API_KEY=open-sesame; {curl}")
    assert json.loads(answer.stdout)["choices"][0]["message"]["content"]
    assert "error" in json.loads(machine.run("-c", f"DRAFTLANE_API_KEY=wrong; {curl}").stdout)

    assert machine.components().keys() == {"frontend", "router", "worker"}
    assert "open-sesame" not in output + str(list(machine.processes().values()))
    pids = {process.pid for process in machine.processes()}
    sockets = [each for each in psutil.net_connections() if each.pid in pids]
    assert {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN} == {"127.0.0.1"}

    assert press_ctrl_c(launcher) == 0
    assert machine.processes() == {}


def test_running_servers_are_used_and_left_running(machine):
    owner, _ = machine.launch(SPECULATING, *SIMULATED, "--served-model-name", "other")
    machine.env["DYN_HTTP_PORT"] = str(free_port())
    before = machine.components().values()

    # The first model makes this frontend healthy before its own worker is up.
    launcher, output = machine.launch(PLAIN, *SIMULATED)
    assert machine.chat()["speculation"]["drafted"] == 0
    assert "NATS that is already running" in output
    assert "etcd that is already running" in output

    assert press_ctrl_c(launcher) == 0
    assert owner.poll() is None
    assert set(machine.components().values()) == set(before)
    assert press_ctrl_c(owner) == 0


@pytest.mark.thorough
def test_an_upstream_worker_that_never_served_is_not_restarted_beside_a_lane_that_does(machine):
    owner, _ = machine.launch(SPECULATING, *SIMULATED)
    python = machine.folder / "python"
    python.write_text('#!/bin/sh\n[ "$1" = -c ] && exit\nuntil [ -e crash ]; do sleep 0.1; done; exit 3\n')
    python.chmod(0o755)
    machine.env |= {"DYN_HTTP_PORT": str(free_port()), "DRAFTLANE_FRAMEWORK_PYTHON": str(python)}

    launcher, _ = machine.launch(SPECULATING, "--framework", "sglang", "--model", SMALL_MODEL)
    (machine.folder / "crash").touch()
    assert launcher.wait(60) == 3
    assert press_ctrl_c(owner) == 0


def test_without_servers_everything_is_embedded(machine):
    programs = machine.folder / "bin"
    programs.mkdir()
    for name in ("bash", "dirname", "readlink", "setsid", "mktemp", "sleep", "rm"):
        (programs / name).symlink_to(shutil.which(name))
    machine.env |= {"PATH": str(programs), "PYTHON": sys.executable}

    launcher, output = machine.launch(SPECULATING, *SIMULATED, "--speculate", "ngram")
    assert machine.chat()["speculation"]["drafted"] > 0
    assert "`draftlane serve` runs everything in one process" in output
    assert machine.components().keys() == {"serve"}

    assert press_ctrl_c(launcher) == 0
    assert machine.processes() == {}


def test_killed_processes_leave_nothing_that_spoils_a_relaunch(machine):
    launcher, _ = machine.launch(SPECULATING, *SIMULATED)
    machine.etcd("kv/put", key="a2V5", value="a2VwdA==")
    old_leases = machine.etcd("lease/leases")["leases"]
    machine.components()["worker"].kill()
    started = list(machine.processes())
    launcher.kill()
    launcher.wait()
    psutil.wait_procs(started, timeout=10)
    assert machine.processes() == {}

    launcher, _ = machine.launch(SPECULATING, *SIMULATED)
    assert machine.chat()["choices"]
    assert not any(lease in old_leases for lease in machine.etcd("lease/leases")["leases"])
    assert machine.etcd("kv/range", key="a2V5")["kvs"][0]["value"] == "a2VwdA=="


def test_what_dies_after_a_good_start_is_started_again_later_each_time(machine):
    def serves():
        with suppress(OSError, AssertionError):
            return machine.chat()

    machine.env |= CREDENTIALS
    launcher, _ = machine.launch(SPECULATING, *SIMULATED, "--max-choices", "1")
    assert "kvs" not in str(http("POST", f"{machine.env['ETCD_ENDPOINTS']}/v3/kv/range", EVERY_KEY))
    assert "sesame" not in str(list(machine.processes().values()))
    before = machine.components()
    servers = [
        each for each, words in machine.processes().items() if words[0].endswith(("nats-server", "etcd"))
    ]
    assert len(servers) == 2
    for process in (*before.values(), *servers):
        process.kill()
    wait_for(serves, "everything to come back")
    assert machine.components().keys() == before.keys()
    assert "--max-choices" in machine.components()["frontend"].cmdline()

    machine.components()["router"].kill()
    wait_for(
        lambda: re.search(r"router exited with status 137.* in [248] s", machine.output()), "a longer pause"
    )
    assert press_ctrl_c(launcher) == 0
    assert machine.processes() == {}
    assert "sesame" not in machine.output()


def test_a_component_that_fails_at_start_ends_the_launch_with_its_error(machine):
    result = machine.run(SPECULATING, *SIMULATED, "--speculate", "clairvoyance")
    assert result.returncode == 2
    assert "clairvoyance" in result.stderr
    assert result.stderr.splitlines()[-1].startswith("error: worker exited with status 2")
    assert "Ready" not in result.stdout
    assert machine.processes() == {}


@pytest.mark.parametrize("variable", ["DYN_HTTP_PORT", "NATS_SERVER"])
def test_a_busy_port_is_named(machine, variable):
    port = machine.env[variable].rpartition(":")[2]
    with socket.create_server(("127.0.0.1", int(port))):
        result = machine.run(SPECULATING, *SIMULATED)
    assert result.returncode == 1
    assert f"port {port}" in result.stderr


@pytest.mark.parametrize(
    ("hardware", "ending"),
    [
        ("cpu", "HuggingFaceTB/SmolLM2-360M-Instruct --request-plane tcp --hardware cpu --speculate ngram"),
        *(
            (
                gpu,
                f"meta-llama/Meta-Llama-3.1-8B-Instruct --request-plane tcp --hardware {gpu} "
                "--speculate eagle3:yuhuili/EAGLE3-LLaMA3.1-Instruct-8B",
            )
            for gpu in ("mi300x", "mi355x", "cuda")
        ),
    ],
)
def test_a_dry_run_shows_the_defaults_and_no_secret(machine, hardware, ending):
    result = machine.run(SPECULATING, "--dry-run", "--hardware", hardware, "--hf-token=open-sesame")
    assert f"draftlane worker {ending}\n" in result.stdout
    assert "HF_TOKEN=***" in result.stdout
    assert "open-sesame" not in result.stdout + result.stderr
    assert list(machine.folder.iterdir()) == []


def test_a_chosen_drafter_and_vllms_flags_reach_the_worker(machine):
    flags = ["--speculative_config", '{"method": "ngram"}', "--max-model-len=512"]
    result = machine.run(SPECULATING, "--dry-run", *flags)
    assert """ --speculative_config '{"method": "ngram"}' --max-model-len=512\n""" in result.stdout


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ((SPECULATING, "--model"), "--model needs a value"),
        ((SPECULATING, SMALL_MODEL), f"--model {SMALL_MODEL}"),
        ((SPECULATING, "--http-port", "70000"), "1 to 65535"),
        ((SPECULATING, "--hardware", "tpu"), "mi300x, mi355x, cuda, cpu"),
        ((PLAIN, "--speculate", "ngram"), "agg_spec_decoding.sh"),
    ],
)
def test_a_wrong_call_is_told_the_fix(machine, words, advice):
    result = machine.run(*words)
    assert result.returncode == 2
    assert advice in result.stderr


def test_hardware_is_detected_before_anything_is_installed():
    without_packages = [sys.executable, "-S", ROOT / "launch/lib/launcher.py", "hardware"]
    assert subprocess.check_output(without_packages, text=True).strip() in {"cpu", "cuda", "mi300x", "mi355x"}


@pytest.mark.parametrize("script", sorted(ROOT.glob("launch/*.sh")), ids=lambda path: path.name)
def test_help_and_a_dry_run_need_only_the_standard_library(machine, bare_python, script):
    machine.env |= {"PYTHON": bare_python, "DRAFTLANE_COMMAND": ""}
    assert machine.run(script, "--help").stdout.startswith(f"Usage: bash launch/{script.name} ")
    result = machine.run(script, "--dry-run", "--hardware", "mi300x")
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith(f"bash {ROOT}/dev/setup.sh --hardware mi300x\n")
    assert f"VLLM_ROCM_USE_AITER=1 {ROOT}/.venv/bin/draftlane " in result.stdout


def test_a_copy_of_a_script_runs_the_lines_as_edited(machine):
    added = """--override-generation-config '{"temperature": 0}'"""
    script = Path(PLAIN).read_text().replace("--speculate off", f"--speculate off {added}")
    (machine.folder / "lib").symlink_to(ROOT / "launch/lib")
    (machine.folder / "mine.sh").write_text(script)
    assert f"--speculate off {added}\n" in machine.run("mine.sh", "--dry-run", "--hardware", "cpu").stdout


def test_a_first_launch_sets_up_once_and_goes_on_in_the_new_venv(machine, bare_python):
    checkout = machine.folder / "a checkout"
    shutil.copytree(ROOT / "launch", checkout / "launch")
    (checkout / "components").symlink_to(ROOT / "components")
    (checkout / "dev").mkdir()
    (checkout / "dev/setup.sh").write_text(f"echo Installing; ln -s '{sys.prefix}' '{checkout}/.venv'")
    machine.env |= {"PYTHON": bare_python, "DRAFTLANE_COMMAND": ""}

    launcher, output = machine.launch(checkout / "launch/agg.sh", *SIMULATED)
    assert machine.chat()["choices"]
    assert output.count("Installing") == output.count("==> Serving") == 1
    assert press_ctrl_c(launcher) == 0


def test_a_hangup_drains_every_component_and_is_named(machine):
    launcher, _ = machine.launch(PLAIN, *SIMULATED)
    launcher.send_signal(signal.SIGHUP)
    wait_for(lambda: "Stopping on SIGHUP" in machine.output(), "the hangup to be seen")
    launcher.send_signal(signal.SIGHUP)  # The shell sends one too.
    assert launcher.wait(60) == 0
    assert machine.output().count("Draining on SIGTERM") == 3
    assert machine.processes() == {}


def test_under_nohup_a_hangup_is_ignored_and_a_second_ctrl_c_does_not_wait(machine):
    launcher, _ = machine.launch("-c", 'exec nohup bash "$@"', "bash", PLAIN, *SIMULATED)
    launcher.send_signal(signal.SIGHUP)
    assert machine.chat()["choices"]
    with pytest.raises(subprocess.TimeoutExpired):
        launcher.wait(0.5)
    assert "Stopping" not in machine.output()

    machine.components()["frontend"].suspend()  # It would use up the whole grace.
    launcher.send_signal(signal.SIGINT)
    wait_for(lambda: "Stopping" in machine.output(), "the first Ctrl-C to be seen")
    assert "worker" in machine.components()
    assert press_ctrl_c(launcher) == 0
    assert machine.processes() == {}


def test_a_closed_etcd_opens_again_only_with_its_credentials(machine):
    machine.env |= CREDENTIALS
    for _ in range(2):
        assert "worker exited" in machine.run(SPECULATING, *SIMULATED, "--speculate", "clairvoyance").stderr
    machine.env["ETCD_AUTH_PASSWORD"] = "another"
    result = machine.run(SPECULATING, *SIMULATED)
    assert result.returncode == 1
    assert "was made with other credentials" in result.stderr
    assert machine.processes() == {}
