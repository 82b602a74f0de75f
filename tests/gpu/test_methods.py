"""Every drafting method compiles, captures its graphs and answers, under the governor and at each depth."""

import json
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from tests.gpu.checks import START_SECONDS, TINY, assert_runs_on_graphs, complete_together, status
from tests.support.checkpoints import METHODS, drafters, targets, write_pair
from tests.support.processes import Process, free_port, http, wait_for

pytestmark = pytest.mark.thorough


@contextmanager
def serve(gpu, model, *flags):
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    with Process("draftlane", "serve", model, *flags, *TINY, "--http-port", port, env=gpu) as server:

        def is_ready():
            server.assert_alive()
            with suppress(OSError):
                return http("GET", f"{url}/health")[0] == 200

        wait_for(is_ready, "draftlane serve", seconds=START_SECONDS)
        assert_runs_on_graphs(url)
        yield url
        assert server.stop() == 0


def governor(url):
    return status(url)["lanes"][0]["workers"][0]["governor"]


def pin(url, depth):
    def is_pinned():
        state = governor(url)
        return (state["mode"], state["depth"]) == ("pinned", depth)

    assert http("PATCH", f"{url}/draftlane/policy", {"depth": depth})[0] == 200
    wait_for(is_pinned, f"depth {depth}")


def run_at_each_depth(url):
    """Returns how many drafts were accepted at the last."""
    complete_together(url)
    pin(url, 0)
    assert complete_together(url) == (0, 0)
    for depth in (1, 2, 3, 4):
        pin(url, depth)
        drafted, accepted = complete_together(url)
        assert drafted > 0, depth
    return accepted


@pytest.fixture(scope="module")
def folder(gpu):
    """A model's path is part of the key of vLLM's compile cache, so it stays the same from run to run."""
    return Path(gpu["DRAFTLANE_VENV"], "stand-in/checkpoints")


def test_plain_decoding(gpu, folder):
    with serve(gpu, targets.llama(folder), "--speculate", "off") as url:
        assert complete_together(url) == (0, 0)


@pytest.mark.parametrize("method", METHODS)
def test_method(method, gpu, folder):
    pair = write_pair(method, folder)
    with serve(gpu, pair.target, "--speculate", pair.speculate) as url:
        accepted = run_at_each_depth(url)
    if method == "ngram":  # The others draft in kernels, which do not run.
        assert accepted > 0


def test_the_ngram_drafter_in_the_model_runner_saves_its_state(gpu, folder, tmp_path):
    with serve(
        gpu, write_pair("ngram", folder).target, "--speculate", "ngram", "--ngram-state", tmp_path
    ) as url:
        assert run_at_each_depth(url) > 0
    (saved,) = tmp_path.glob("*.ngram")
    assert b"".join(ord(letter).to_bytes(4, "little") for letter in "Request 1 says") in saved.read_bytes()


def test_dflash2(gpu, folder):
    with serve(gpu, targets.llama(folder), "--speculate", f"dflash:{drafters.dflash2(folder)}") as url:
        run_at_each_depth(url)


@pytest.mark.parametrize("method", ["eagle3", "dflash"])
def test_ngram_beside_a_model_drafter(method, gpu, folder):
    pair = write_pair(method, folder)
    with serve(gpu, pair.target, "--speculate", pair.speculate, "--mix-ngram") as url:
        run_at_each_depth(url)


def test_vllms_own_ngram(gpu, folder):
    drafter = json.dumps({"method": "ngram", "num_speculative_tokens": 4})
    with serve(gpu, targets.llama(folder), "--speculative-config", drafter) as url:
        run_at_each_depth(url)


@pytest.mark.parametrize("method", ["eagle3", "suffix"])
def test_adaptive_verification(method, gpu, folder):
    pair = write_pair(method, folder)
    drafter = {"method": method, "num_speculative_tokens": 4, "enable_adaptive_verification": True}
    if pair.drafter:
        drafter["model"] = pair.drafter
    with serve(gpu, pair.target, "--speculative-config", json.dumps(drafter)) as url:
        complete_together(url)
        assert governor(url)["mode"] == "aside"
