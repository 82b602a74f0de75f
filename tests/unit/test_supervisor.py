"""The child supervisor, with real processes."""

import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from draftlane.launcher.supervisor import Supervisor
from tests.support.processes import wait_for

STUBBORN = "trap '' TERM; sleep 600 & echo $!; wait"
"""It ignores SIGTERM, as does its own child, whose id it prints."""


def first_line(log: Path) -> str:
    deadline = time.monotonic() + 30
    while not log.read_text().endswith("\n"):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return log.read_text().splitlines()[0]


def is_alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_child_gets_its_input_and_environment_and_reports_its_status(tmp_path):
    (tmp_path / "input").write_text("in ")
    with Supervisor(grace_seconds=1) as supervisor:
        command = ["/bin/sh", "-c", "/bin/cat; echo $WORD >&2; exit 7"]
        child = supervisor.start(command, env={"WORD": "out"}, stdin=tmp_path / "input", log=tmp_path / "log")
        assert child.wait() == child.poll() == 7
    assert (tmp_path / "log").read_text() == "in out\n"
    assert not supervisor.folder.exists()


def test_children_stop_newest_first(tmp_path):
    with Supervisor(grace_seconds=30) as supervisor:
        for name in ("server", "worker", "frontend"):
            script = f"trap 'echo {name} >>{tmp_path}/order; exit' TERM; echo; sleep 600 & wait"
            assert supervisor.start(["bash", "-c", script], log=tmp_path / name).wait(0) is None
            first_line(tmp_path / name)
    assert (tmp_path / "order").read_text().split() == ["frontend", "worker", "server"]


def test_what_outstays_the_grace_is_killed_with_its_children(tmp_path):
    with Supervisor(grace_seconds=0.1) as supervisor:
        child = supervisor.start(["bash", "-c", STUBBORN], log=tmp_path / "log")
        grandchild = int(first_line(tmp_path / "log"))
    assert child.poll() == -signal.SIGKILL
    assert not is_alive(grandchild)


def test_a_child_that_dies_takes_its_children_along(tmp_path):
    with Supervisor(grace_seconds=30) as supervisor:
        child = supervisor.start(["bash", "-c", "sleep 600 & echo $!"], log=tmp_path / "log")
        assert child.wait() == 0
        assert not is_alive(int(first_line(tmp_path / "log")))


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_nothing_outlives_a_supervisor_that_is_killed(number):
    program = f"""
import os
from draftlane.launcher.supervisor import Supervisor
with Supervisor(grace_seconds=0.1) as supervisor:
    child = supervisor.start(["bash", "-c", {STUBBORN!r}])
    os.write(1, bytes(supervisor.folder) + os.linesep.encode())  # At once, as the child shares the pipe.
    child.wait()
"""
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE, text=True) as parent:
        folder, grandchild = sorted(parent.stdout.readline().strip() for _ in range(2))
        parent.send_signal(number)
        parent.stdout.read()  # It ends when the last process that shares the pipe has gone.
    wait_for(lambda: not is_alive(int(grandchild)), "the grandchild to end", seconds=5)
    assert not Path(folder).exists()
