"""The launch scripts, from setup to an answered request."""

import json
import re
import subprocess

import pytest

from tests.gpu.checks import PROMPTS, START_SECONDS, TINY, assert_runs_on_graphs, complete_together
from tests.support.checkpoints import write_pair
from tests.support.launcher import ROOT, press_ctrl_c
from tests.support.processes import http, wait_for
from tests.support.stand_in import llama_hub

pytestmark = pytest.mark.thorough


def test_the_readmes_launch_answers_the_readmes_request(machine, tmp_path):
    machine.env |= llama_hub.write(tmp_path / "hub")
    script = ROOT / "launch/agg_spec_decoding.sh"
    launcher, output = machine.launch(
        script, "--hardware", "cuda", "--load-format", "dummy", seconds=START_SECONDS
    )
    [curl] = re.findall(r"curl .*", output)
    response = json.loads(subprocess.check_output(["bash", "-c", curl], timeout=300))

    [question] = re.findall(r'"content": "(.*?)"', curl)
    assert question in (ROOT / "README.md").read_text()
    assert question in response["choices"][0]["message"]["content"]
    assert (response["model"], response["usage"]["completion_tokens"]) == (llama_hub.TARGET, 250)
    assert f"eagle3:{llama_hub.DRAFTER}" in output
    assert_runs_on_graphs(machine.url)
    press_ctrl_c(launcher, seconds=120)
    wait_for(lambda: not machine.processes(), "every process to end")


@pytest.mark.parametrize("method", ["eagle3", "ngram"])
def test_a_split_pair_offloads_and_transfers_kv_and_drafts(method, machine, tmp_path):
    pair = write_pair(method, tmp_path)
    flags = ("--hardware", "cuda", "--model", pair.target, "--speculate", pair.speculate, "--depth", "3")
    flags += ("--kv-offloading-size", "0.25", "--kv-offloading-dir", tmp_path / "kv")
    flags += ("--remote-prefill", "always")
    launcher, _ = machine.launch(
        ROOT / "launch/disagg_spec_decoding.sh", *flags, *TINY, seconds=START_SECONDS
    )
    drafted, _ = complete_together(machine.url)

    def transferred():
        metrics = http("GET", f"{machine.url}/metrics")[2].decode()
        return sum(map(float, re.findall(r'source="external_kv_transfer"\S* (\S+)', metrics)))

    assert drafted > 0
    assert_runs_on_graphs(machine.url)
    wait_for(lambda: transferred() >= len(PROMPTS[-1]), "the decode worker to count the KV that it received")
    wait_for(lambda: any((tmp_path / "kv").rglob("*.bin")), "blocks on disk")
    press_ctrl_c(launcher, seconds=120)
