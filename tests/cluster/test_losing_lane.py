"""A lane whose pinned depth is slower than no drafts says so, and the command that it names mends it."""

import re
import shlex

import pytest

from tests.support.metrics import Scrape
from tests.support.processes import SMALL_MODEL, draftlane, serve, wait_for
from tests.support.traffic import Traffic

STEP_MS, TOKEN_MS, STREAMS, DEPTH, ACCEPTED = 0.5, 0.1, 8, 16, 2


def step_ms(depth):
    return STEP_MS + TOKEN_MS * STREAMS * (1 + depth)


def test_a_losing_pin_shows_its_speedup_and_an_alert_with_the_fix():
    flags = f"--sim-step-ms {STEP_MS} --sim-token-ms {TOKEN_MS} --sim-accepted {ACCEPTED} --depth {DEPTH}"
    flags += " --engine sim --served-model-name m"
    true = pytest.approx((1 + ACCEPTED) * step_ms(0) / step_ms(DEPTH), rel=0.1)
    with serve(SMALL_MODEL, *flags.split()) as server:
        assert "Speedup: unknown. Nothing was decoded" in draftlane("status", "--url", server.url).stdout
        with Traffic(server.url, streams=STREAMS, tokens=900):
            alert = wait_for(lambda: server.lanes()[0]["alert"], "the alert")
            [lane] = server.lanes()
            assert (lane["speedup"], lane["speedup_baseline"]) == (true, "depth 0")
            assert Scrape(server).values("draftlane_speedup", baseline="depth 0") == [true]
            assert lane["window"]["tokens_per_step"] == pytest.approx(1 + ACCEPTED, rel=0.02)

            printed = draftlane("status", "--url", server.url).stdout
            assert float(re.search(r"Speedup: ([\d.]+)x", printed)[1]) == true
            assert re.search(r"tokens/s, .* ms to the first token, .* ms a token", printed), printed
            assert alert in printed

            fix = shlex.split(re.search("`draftlane (.+)`", alert)[1])
            assert draftlane(*fix, "--url", server.url).returncode == 0
            wait_for(lambda: not server.lanes()[0]["alert"], "the alert to end")
            assert server.lanes()[0]["speedup"] > 0.9
