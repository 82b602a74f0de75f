"""A model drafter's chain as a source of the mixer, and drafting ahead of learning."""

import random

import numpy as np
import pytest

from draftlane.speculation.ngram.sampled import Sampled
from draftlane.tuning.estimate.replay import count_accepted
from tests.unit.ngram.test_drafter import PROMPT, chatter, new, text


def draft_after(drafter, tokens, chain, price=0.01, confidences=None):
    step = Sampled.of(["r"], [tokens], [chain])
    if confidences:
        step = step._replace(confidences=np.array([confidences], np.float32))
    drafts = drafter.propose_after(step, price, 16)
    return drafts, drafter.learn(step)


def test_the_lookups_go_on_where_the_models_chain_ends():
    drafter, passage = new(), text(1, 40)
    drafter.add("r", passage, max_tokens=100)
    drafts, _ = draft_after(drafter, [7], passage[:3], price=0.0)
    assert drafts.tokens == [passage[:16]]
    assert drafts.lengths.tolist() == [[16, 3]]


def test_a_long_match_overrules_the_model():
    drafter, passage = new(), text(1, 80)
    drafter.add("r", passage, max_tokens=100)
    drafter.observe(["r"], [passage[:40]])
    drafts, _ = draft_after(drafter, passage[40:41], [passage[41], 7, 8])
    assert drafts.tokens == [passage[41:57]]
    assert drafts.lengths.tolist() == [[16, 1]]


def test_an_unknown_request_gets_the_chain_as_far_as_it_is_valid():
    drafts, outcomes = draft_after(new(), [5], [6, 7, -1, 8])
    assert (drafts.tokens, drafts.outlook(), list(outcomes.tried)) == ([[6, 7]], None, [])


def test_a_chain_is_judged_only_by_the_tokens_that_reached_it():
    drafter = new()
    drafter.add("r", PROMPT, max_tokens=100)
    draft_after(drafter, [10], [11, 12, 13])
    assert draft_after(drafter, [11, 99, 13], [20, 21, 22])[1] == ([2], [1])
    assert draft_after(drafter, [20], [30])[1] == ([1], [1])
    assert draft_after(drafter, [30, 31, 32], [])[1] == ([1], [1])


def test_the_models_confidences_are_calibrated_online():
    """Here they are upside down: the model is right when it is unsure."""
    drafter, rng, answer, claims = new(), random.Random(0), text(2, 3000), {0.1: [], 0.9: []}
    drafter.add("r", PROMPT, max_tokens=4000)
    for at in range(1, len(answer)):
        confidence = rng.choice(list(claims))
        guess = answer[at] if rng.random() > confidence else rng.randrange(10**8, 10**9)
        drafts, _ = draft_after(drafter, answer[at - 1 : at], [guess], 0.0, [confidence])
        claims[confidence].append(drafts.survival[0, 0])
    assert np.mean(claims[0.1][-300:]) == pytest.approx(0.9, abs=0.07)
    assert np.mean(claims[0.9][-300:]) == pytest.approx(0.1, abs=0.07)


@pytest.mark.parametrize("seed", range(5))
def test_drafting_ahead_of_learning_changes_nothing_and_loses_little(seed):
    rng = random.Random(seed)
    answer, prompt = chatter(rng, 1500, range(10, 500)), chatter(rng, 200, range(10, 500))
    ahead, after = new(), new()
    for drafter in (ahead, after):
        drafter.add("r", prompt, max_tokens=2000)
    before, at, accepted_ahead, accepted_after = 0, 1, 0, 0
    while at < len(answer):
        step = Sampled.of(["r"], [answer[before:at]])
        [early] = ahead.propose_after(step, 0.01, 16).tokens
        for drafter in (ahead, after):
            drafter.learn(step)
        [late] = after.propose(["r"], 0.01, 16).tokens
        assert ahead.propose(["r"], 0.01, 16).tokens == [late]
        accepted_ahead += count_accepted(early, answer, at)
        accepted_after += count_accepted(late, answer, at)
        before, at = at, at + count_accepted(late, answer, at) + 1
    assert accepted_ahead > 0.95 * accepted_after > 500


def test_padding_holds_no_token_of_another_request():
    drafter, secret = new(), text(3, 60)
    drafter.add("theirs", secret, max_tokens=100, tenant="them")
    drafter.add("r", PROMPT, max_tokens=100, tenant="us")
    assert drafter.propose_after(Sampled.of(["theirs"], [secret[:9]]), 0.0, 16).tokens == [secret[9:25]]
    assert not set(draft_after(drafter, [1], [])[0].padded[0].tolist()) & set(secret)
