"""How `draftlane verify` is called, and how it runs its servers."""

import re
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from draftlane.engines.vllm.command_line.reader import read_flags
from draftlane.errors import DraftlaneError, UsageError
from draftlane.planning.args import EngineArgs
from draftlane.tuning.child_server import serving
from draftlane.tuning.greedy import answer_greedily
from draftlane.tuning.lanes import only_lane
from draftlane.tuning.prompts import Prompt
from draftlane.tuning.verify import VerifyArgs, verify
from tests.support.checkpoints import write_pair
from tests.support.processes import DRAFTLANE, SMALL_MODEL, Process, draftlane, wait_for


def simulated(*flags):
    return serving(SMALL_MODEL, ["--engine", "sim", "--sim-step-ms", "1", *flags])


def prompt(line, text, raw=False):
    return Prompt(f"line {line}", ({"role": "user", "content": text},), raw)


async def test_rounds_run_governed_then_pinned(monkeypatch, caplog):
    monkeypatch.setenv("DRAFTLANE_API_KEY", "of-a-deployment")
    prompts = [prompt(1, "Hi"), prompt(2, "Once", raw=True), prompt(3, "<say>It ends early.</say>")]
    call = '<say>As 1 < 2: <tool_call>{"name": "area"}</tool_call></say>'
    prompts[0] = replace(prompt(1, call), tools=({"type": "function", "function": {"name": "area"}},))
    prompts.append(prompt(4, "word " * 99))
    others = set(psutil.Process().children())

    flags = ("--sim-step-ms", "1", "--sim-accepted", "1", "--max-model-len", "128")
    engine = EngineArgs(SMALL_MODEL, "sim", read_flags(flags), speculate="ngram", max_depth=3)
    verdict = await verify(VerifyArgs(engine, prompts, max_tokens=21, concurrency=16))

    assert "Skipped a prompt that leaves no room" in caplog.text and "context of 128: line 4" in caplog.text
    assert "tool-call parser" not in caplog.text
    assert verdict.result == "identical"
    assert [(each.depth, each.at_once) for each in verdict.rounds] == [("auto", 3), ("3", 1), ("3", 3)]
    for pinned in verdict.rounds[1:]:
        assert pinned.drafted == 3 * pinned.accepted > 0
    assert (verdict.control.drafted, verdict.control.agreed) == (0, verdict.rounds[0].agreed)
    assert set(psutil.Process().children()) <= others


async def test_a_refused_prompt_is_named_and_the_log_is_kept():
    with pytest.raises(DraftlaneError, match=r"prompt at line 9 failed: .* 64 tokens") as failure:
        async with simulated("--max-model-len", "64") as client:
            await answer_greedily(await only_lane(client), [prompt(1, "Hi"), prompt(9, "word " * 99)], 4, 2)

    log = Path(re.search(r"log is (\S+)$", str(failure.value))[1])
    assert "Ready" in log.read_text()
    log.unlink()


async def test_a_wrong_call_of_the_server_stays_a_wrong_call():
    with pytest.raises(UsageError, match="does not take --misspelt"):
        async with simulated("--misspelt"):
            pass


def test_the_server_does_not_outlive_a_killed_verify(tmp_path):
    target = write_pair("ngram", tmp_path).target
    with Process(*DRAFTLANE, "verify", target, env={"TMPDIR": str(tmp_path)}) as run:

        def servers():
            run.assert_alive()
            return [child for child in psutil.Process(run.popen.pid).children() if "serve" in child.cmdline()]

        [server] = wait_for(servers, "the server")
        run.popen.kill()

    def ended():
        try:
            return server.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    try:
        wait_for(ended, "the server to end")
    finally:
        if not ended():
            server.kill()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--speculate", "off"], "nothing to verify"),
        (["--depth", "0"], "nothing to verify"),
        (["--http-port", "8000"], "drop --http-port"),
        (["--tolerance", "nan"], "not a number from 0 up"),
        (["--max-tokens", "0"], "not a whole number from 1 up"),
        (["--prompts", "absent.jsonl"], "absent.jsonl: No such file"),
    ],
)
def test_a_wrong_call_is_refused_before_anything_starts(tmp_path, flags, message):
    run = draftlane("verify", write_pair("ngram", tmp_path).target, *flags)
    assert run.returncode == 2
    assert message in run.stderr.splitlines()[-1]
    assert "Starting" not in run.stderr
