"""The release's components and ours in one cluster, as during an upgrade. It needs git's history."""

import subprocess
from unittest.mock import patch

import pytest

from tests.release import COMMIT, unpack
from tests.support.api import COMPLETIONS, answer, say
from tests.support.processes import Cluster, http, wait_for

pytestmark = pytest.mark.thorough

STALL_SECONDS = 4


@pytest.fixture
def release(tmp_path):
    try:
        return {"PYTHONPATH": unpack(tmp_path)}
    except (OSError, subprocess.CalledProcessError):
        pytest.skip(f"git does not have {COMMIT} here")


@pytest.mark.parametrize("old", [("frontend", "decode"), ("router", "prefill")], ids="+".join)
def test_old_and_new_components_serve_together(release, old):
    def version_of(component):
        return patch.dict(cluster.env, release if component in old else {})

    with Cluster(DRAFTLANE_STALL_SECONDS=str(STALL_SECONDS)) as cluster:
        with version_of("frontend"):
            front = cluster.front = cluster.frontend()
        with version_of("router"):
            router = cluster.router()
        with version_of("decode"):
            cluster.simulated("m", 1, "--speculate", "ngram", "--role", "decode", "--sim-accepted", "1")
        with version_of("prefill"):
            cluster.simulated("m", 1, "--speculate", "off")
            # So slow that decode has to come back for the KV.
            cluster.prefill("m", "--speculate", "off", "--sim-step-ms", 1000 * STALL_SECONDS)
        assert http("PATCH", f"{front.url}/draftlane/policy", {"lane": "ngram", "depth": 2})[0] == 200
        wait_for(lambda: front.workers()[0]["policy"]["depth"] == 2, "the policy")

        request = {"model": "m", "prompt": say("a b c d e f")}
        split = answer(front, COMPLETIONS, **request, speculation={"lane": "ngram", "report": True})
        routed = answer(front, COMPLETIONS, **request)

        assert split["choices"][0]["text"] == routed["choices"][0]["text"] == "a b c d e f"
        assert split["speculation"]["drafted"] == 2 * split["speculation"]["accepted"] > 0
        assert split["speculation"]["transferred_prompt_tokens"] > 0
        assert "Traceback" not in front.log + router.log
