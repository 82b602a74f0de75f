"""The last release's components and ours on one NATS and etcd, as in an upgrade. It needs git's history."""

import subprocess
from unittest.mock import patch

import pytest

from draftlane import __version__
from tests.release import unpack
from tests.support.api import COMPLETIONS, answer, say
from tests.support.processes import Cluster, Frontend, draftlane, http, wait_for

pytestmark = pytest.mark.thorough

LAST_RELEASE = "56c2e13"
RENAMED = ("--speculate", "ngram", "--tool-call-parser", "llama4_pythonic")


@pytest.fixture
def release(tmp_path):
    try:
        return {
            "PYTHONPATH": unpack(tmp_path, LAST_RELEASE),
            "DRAFTLANE_API_LAYER": "dynamo",
        }
    except (OSError, subprocess.CalledProcessError):
        pytest.skip(f"git does not have {LAST_RELEASE} here")


def serves(front):
    return answer(front, COMPLETIONS, model="m", prompt=say("a b c"))["choices"][0]["text"] == "a b c"


def test_two_releases_serve_side_by_side_and_the_policy_follows(release):
    with Cluster() as cluster:
        with patch.dict(cluster.env, release):
            old_front = cluster.front = cluster.enter_context(
                Frontend("frontend", env=cluster.env, cold=True)
            )
            (old_worker,) = cluster.simulated("m", 1, *RENAMED)
        assert http("PATCH", f"{old_front.url}/draftlane/policy", {"depth": 2, "weight": 0})[0] == 200

        new_front = cluster.front = cluster.frontend()
        (new_worker,) = cluster.simulated("m", 1, *RENAMED)
        assert serves(old_front) and serves(new_front)
        assert [each["id"] for each in old_front.workers()] == [old_worker.worker_id]
        assert [(each["id"], each["version"]) for each in new_front.workers()] == [
            (new_worker.worker_id, __version__)
        ]
        assert new_front.lanes()[0]["lane"] != old_front.lanes()[0]["lane"]
        assert new_front.lanes()[0]["weight"] == 0
        wait_for(lambda: new_front.workers()[0]["policy"]["depth"] == 2, "the policy")
        for said in (new_worker.log, new_front.log, draftlane("status", "--url", new_front.url).stdout):
            assert "0.2.0 or earlier" in said

        assert old_front.stop() == old_worker.stop() == 0
        assert serves(new_front)
        assert "Traceback" not in old_front.log + new_front.log
