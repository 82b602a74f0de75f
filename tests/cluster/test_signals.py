"""What SIGHUP does to a component. They all stop through `run_until_stopped`."""

import os
import pty
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.api import COMPLETIONS, answer
from tests.support.processes import SMALL_MODEL, Process, serve, wait_for

COMPONENT = """
import argparse, asyncio, contextlib, logging, pathlib, sys
from draftlane.cli import logs, probes, stderr_filter
from draftlane.cli.lifecycle import run_until_stopped

logs.configure()
stderr_filter.mute()
folder = pathlib.Path(sys.argv[1])

class Component:
    def is_ready(self):
        return True

@contextlib.asynccontextmanager
async def component():
    (folder / "started").touch()
    yield Component()
    (folder / "draining").touch()
    while not (folder / "idle").exists():
        await asyncio.sleep(0.01)
    logging.warning("A line for a terminal that may have closed")
    (folder / "drained").touch()

parser = argparse.ArgumentParser()
probes.add_arguments(parser)
on_hangup = (folder / "reloaded").touch if "reloads" in sys.argv else None
run_until_stopped(component(), probes.listen(parser.parse_args([])), on_hangup)
"""


def test_a_hangup_finishes_the_answers_under_way_even_if_it_comes_twice():
    flags = ("--engine", "sim", "--served-model-name", "m", "--speculate", "off", "--sim-step-ms", "10")
    with serve(SMALL_MODEL, *flags) as server, ThreadPoolExecutor() as pool:
        pending = pool.submit(answer, server, COMPLETIONS, model="m", prompt="hi", max_tokens=300)
        wait_for(lambda: server.workers()[0]["running"], "the request")
        server.popen.send_signal(signal.SIGHUP)
        wait_for(lambda: "Draining on SIGHUP" in server.log, "the line in the log")
        server.popen.send_signal(signal.SIGHUP)
        assert pending.result()["usage"]["completion_tokens"] == 300
        assert server.popen.wait(30) == 0


def test_a_closed_terminal_drains(tmp_path):
    window, terminal = pty.openpty()
    command = ["setsid", "--ctty", sys.executable, "-c", COMPONENT, tmp_path]
    with subprocess.Popen(command, stdin=terminal, stdout=terminal, stderr=terminal) as child:
        try:
            os.close(terminal)
            wait_for((tmp_path / "started").exists, "the start")
            os.close(window)
            wait_for((tmp_path / "draining").exists, "the drain")
            (tmp_path / "idle").touch()
            assert (child.wait(30), (tmp_path / "drained").exists()) == (0, True)
        finally:
            child.kill()


@pytest.mark.parametrize("case", ["reloads", "nohup"])
def test_a_component_that_reloads_or_runs_under_nohup_stays(case, tmp_path):
    (tmp_path / "idle").touch()
    with Process(
        "nohup" if case == "nohup" else "env", sys.executable, "-c", COMPONENT, tmp_path, case
    ) as child:
        wait_for((tmp_path / "started").exists, "the start")
        child.popen.send_signal(signal.SIGHUP)
        assert child.stop() == 0
        assert "Draining on SIGTERM" in child.log
        assert (tmp_path / "reloaded").exists() == (case == "reloads")
