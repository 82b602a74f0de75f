"""Whose answers a real engine remembers, and for how long."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support import runner_v2
from tests.support.api import COMPLETIONS, answer
from tests.support.checkpoints import write_pair
from tests.support.processes import serve, wait_for

FLAGS = ("--served-model-name", "m", "--dtype", "float32", "--max-model-len", "1024")
FLAGS += ("--kv-cache-memory-bytes", "400M", "--depth", "4")
REQUEST = {"model": "m", "prompt": "abc", "ignore_eos": True, "temperature": 0, "frequency_penalty": 2}


def steps(server, user, max_tokens=60, **more):
    body = REQUEST | {"user": user, "max_tokens": max_tokens, "speculation": {"report": True}, **more}
    return answer(server, COMPLETIONS, **body)["speculation"]["steps"]


@pytest.mark.parametrize("version", [None, pytest.param("0.36", marks=pytest.mark.thorough)])
def test_a_users_answer_outlasts_a_closed_terminal_and_stays_that_users(version, tmp_path):
    env = runner_v2.environment(version) | runner_v2.OVERLAP if version else {}
    launch = (write_pair("ngram", tmp_path).target, *FLAGS, "--speculate", "ngram")
    launch += ("--ngram-state", tmp_path / "state")
    with serve(*launch, env=env) as server, ThreadPoolExecutor() as pool:
        first = steps(server, "ann")
        assert steps(server, "ann") < 0.75 * min(first, steps(server, "bob"))
        under_way = pool.submit(steps, server, "cy", 100 if version else 900)
        wait_for(lambda: server.workers()[0]["running"], "the request")
        leader = psutil.Process(server.popen.pid)
        for process in (leader, *leader.children(recursive=True)):
            os.kill(process.pid, signal.SIGHUP)
        assert under_way.result()
        assert server.popen.wait(60) == 0
    with serve(*launch, env=env) as server:
        assert steps(server, "ann") < 0.75 * min(first, steps(server, "dee"))


@pytest.mark.thorough
def test_suffix_decoding_drafts_nobodys_answer_for_another(tmp_path):
    """test_methods.py shows that it remembers with `--share-memory all`."""
    with serve(write_pair("suffix", tmp_path).target, *FLAGS, "--speculate", "suffix") as server:
        assert steps(server, "ann") == steps(server, "bob")
