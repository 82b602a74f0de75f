"""Lanes of one model can share a renderer in the frontend, but each must render with its own settings."""

import json

import pytest

from draftlane.engines.vllm.plan.capabilities import RELEASES
from tests.support import runner_v2
from tests.support.api import CHAT, answer, user
from tests.support.processes import Cluster

TEMPLATE = "{{ mark * (times or 1) }}"
LANES = {"short": ("'1'", 1, 1), "other-template": ("'123'", 1, 3), "other-defaults": ("'1'", 5, 5)}
"""What its template writes, how often by default, and how many tokens that makes."""


@pytest.mark.parametrize("version", [RELEASES[-1].version, pytest.param(None, marks=pytest.mark.thorough)])
def test_each_lane_renders_with_its_own_template_and_defaults(version, tmp_path):
    with Cluster() as cluster:
        own = cluster.env
        cluster.env = own | (runner_v2.environment(version) if version else {})
        front, cluster.env = cluster.frontend(), own
        for name, (mark, times, _) in LANES.items():
            (tmp_path / name).write_text(TEMPLATE.replace("mark", mark))
            flags = ("--engine", "sim", "--served-model-name", "m", "--lane", name)
            defaults = ("--default-chat-template-kwargs", json.dumps({"times": times}))
            cluster.worker(*flags, "--chat-template", tmp_path / name, *defaults)
        cluster.wait_for_workers(front, len(LANES))

        request = {"model": "m", "messages": user("Hi"), "max_tokens": 1}
        usage = {name: answer(front, CHAT, **request, speculation={"lane": name})["usage"] for name in LANES}
    assert {name: each["prompt_tokens"] for name, each in usage.items()} == {
        name: tokens for name, (_, _, tokens) in LANES.items()
    }
