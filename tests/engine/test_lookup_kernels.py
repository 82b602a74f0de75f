"""vLLM's own n-gram and suffix drafters are Triton kernels on the releases that GPUs get.

Here the interpreter runs them, alone and in an engine. test_gpu_release.py runs this file.
"""

import json
import os
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest

from draftlane.engines.vllm import environment
from draftlane.engines.vllm.plan import capabilities
from tests.engine.test_methods import FLAGS, ask, assert_lossless, decode_plainly
from tests.support import runner_v2
from tests.support.checkpoints import targets
from tests.support.processes import serve

DEPTH, CONTEXT = 4, 64
SETTINGS = SimpleNamespace(
    num_speculative_tokens=DEPTH,
    prompt_lookup_min=2,
    prompt_lookup_max=4,
    suffix_decoding_max_tree_depth=8,
    suffix_decoding_corpus_tokens=256,
    suffix_decoding_max_cached_requests=10,
    enable_adaptive_verification=False,
)

alone = pytest.mark.skipif(capabilities.installed().has_runner_v1, reason="this vLLM looks up on the host")


class Drafter:
    """One of vLLM's speculators, with the little of the runner's state that it reads."""

    def __init__(self, method):
        with patch.dict(os.environ):
            environment.prepare({})
            import torch
            from vllm.v1.worker.gpu.spec_decode.ngram.speculator import NgramGPUSpeculator
            from vllm.v1.worker.gpu.spec_decode.suffix.speculator import SuffixSpeculator

        self._tokens, self._length = torch.zeros(1, CONTEXT, dtype=torch.int32), torch.zeros(1).int()
        states = SimpleNamespace(
            all_token_ids=SimpleNamespace(gpu=self._tokens),
            total_len=SimpleNamespace(gpu=self._length),
            prompt_len=SimpleNamespace(np=np.zeros(1, int)),
            req_id_to_index={"request": 0},
        )
        config = SimpleNamespace(
            speculative_config=SETTINGS,
            scheduler_config=SimpleNamespace(max_num_seqs=1),
            model_config=SimpleNamespace(max_model_len=CONTEXT),
        )
        kind = {"ngram": NgramGPUSpeculator, "suffix": SuffixSpeculator}[method]
        self._speculator = kind(config, torch.device("cpu"), states)

    def propose(self, text):
        import torch

        self._tokens[0, : len(text)], self._length[0] = torch.tensor(list(text)), len(text)
        unused = ("attn_metadata", "slot_mappings", "last_hidden_states", "aux_hidden_states")
        unused += ("next_prefill_tokens", "temperature", "seeds")
        [draft] = self._speculator.propose(
            SimpleNamespace(num_reqs=1, idx_mapping=torch.tensor([0])),
            num_sampled=torch.tensor([1]).int(),
            num_rejected=torch.tensor([0]).int(),
            last_sampled=torch.tensor([[text[-1]]]),
            **dict.fromkeys(unused),
        )
        return bytes(token for token in draft.tolist() if token >= 0)

    def finish(self):
        self._speculator.on_requests_finished(["request"])


@alone
@pytest.mark.parametrize("method", ["ngram", "suffix"])
def test_it_drafts_what_followed_the_longest_match(method):
    assert Drafter(method).propose(b"a red fox, a big bed sheet, a red") == b" fox"


@alone
def test_suffix_drafts_from_a_finished_request():
    drafter = Drafter("suffix")
    assert drafter.propose(b"the quick") != b" bro"
    drafter.propose(b"the quick brown fox")
    drafter.finish()
    assert drafter.propose(b"the quick") == b" bro"


@pytest.mark.thorough
@pytest.mark.parametrize("method", ["ngram", "suffix"])
def test_an_engine_accepts_its_drafts_and_writes_what_plain_decoding_writes(method, tmp_path):
    target, prompt = targets.llama(tmp_path), "abcdefghijklmnopqrstuvwxyz abcd"
    drafter = json.dumps({"method": method, "num_speculative_tokens": DEPTH})
    flags = ("--speculative-config", drafter, "--depth", DEPTH, "--max-num-batched-tokens", 64, *FLAGS)
    with serve(target, *flags, env=runner_v2.environment(capabilities.RELEASES[-1].version)) as server:
        response = ask(server, prompt)
    assert_lossless([response], [decode_plainly(target, prompt)])
    assert 0 < response["speculation"]["accepted"] < response["speculation"]["drafted"]
