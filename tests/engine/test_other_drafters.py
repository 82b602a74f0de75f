"""DFlash's relatives, and a method that only vLLM knows, serve under the governor on the release for GPUs."""

import json

import pytest

from draftlane.engines.vllm.plan.capabilities import RELEASES
from tests.engine.test_methods import DEPTH, ask, assert_lossless, decode_plainly, steps_of_a_reciter
from tests.support import runner_v2
from tests.support.checkpoints import drafters, targets
from tests.support.processes import http, serve, wait_for

PROMPT = "abcdefghijklmnopqrstuvwxyz abcd"
FLAGS = ("--dtype", "float32", "--served-model-name", "tiny", "--max-model-len", 128, "--max-num-seqs", 2)
FLAGS += ("--max-num-batched-tokens", 64, "--depth", DEPTH)
RANDOM = {"draft_load_config": {"load_format": "dummy"}}
_LILICORR = {"hidden_size": 16, "candidate_topk": 4, "num_heads": 2, "num_layers": 1, "mlp_ratio": 2}
_LILICORR |= {"factor_dim": 8, "vector_eps": 1e-6, "logit_scale": 1.0}
KINDS = {
    "LiLiCorrDraftModel": {f"lilicorr_{name}": value for name, value in _LILICORR.items()},
    "DSpineDraftModel": {
        **{"block_size": drafters.BLOCK_SIZE, "causal": True},
        **{"transfer_dim": 16, "message_dim": 16, "transition_top_k": 4},
    },
}


def answers(target, config, *flags):
    """At the launch's depth, and then with the depth left to the governor."""
    environment = runner_v2.environment(RELEASES[-1].version)
    with serve(target, "--speculative-config", json.dumps(config), *FLAGS, *flags, env=environment) as server:
        pinned = ask(server, PROMPT)
        assert http("PATCH", f"{server.url}/draftlane/policy", {"depth": "auto"})[0] == 200
        wait_for(lambda: server.workers()[0]["governor"]["mode"] != "pinned", "the governor")
        governed = ask(server, PROMPT)
    assert_lossless([pinned, governed], [decode_plainly(target, PROMPT)] * 2)
    report = pinned["speculation"]
    assert report["method"] == config.get("method", "dflash")
    assert (DEPTH - 1) * report["steps"] < report["drafted"] <= DEPTH * report["steps"]
    return report


@pytest.mark.parametrize("kind", ["dflash2", pytest.param("xpress", marks=pytest.mark.thorough)])
def test_none_of_its_good_drafts_is_lost(kind, tmp_path):
    target = targets.llama(tmp_path)
    report = answers(target, {"model": getattr(drafters, kind)(tmp_path)})
    assert report["steps"] == steps_of_a_reciter(decode_plainly(target, PROMPT)[0])


@pytest.mark.thorough
@pytest.mark.parametrize("architecture", KINDS)
def test_the_other_kinds_draft_to_the_pinned_depth_and_change_no_answer(architecture, tmp_path):
    drafter = drafters.dflash_variant(tmp_path, architecture, KINDS[architecture])
    answers(
        targets.llama(tmp_path),
        {"model": drafter, **RANDOM},
        "--worker-cls",
        "tests.support.unpacked_weights.Worker",
    )


@pytest.mark.thorough
def test_a_method_that_draftlane_does_not_check_serves_likewise(tmp_path):
    answers(targets.llama(tmp_path), {"method": "eagle", "model": drafters.draft(tmp_path), **RANDOM})
