"""Telling rounding from corruption, and what `draftlane verify` concludes."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from draftlane.cli.verify import render
from draftlane.tuning.compare import Answer, Comparison, Outcome, Token, compare
from draftlane.tuning.prompts import Prompt
from draftlane.tuning.verdict import Round, Verdict

IDENTICAL, ROUNDING, CORRUPTION = Outcome
SURE = Token(1, -0.01, {1: -0.01, 2: -5.0})


def greedy(logits):
    """The token that an engine would report for these logits."""
    total = math.log(sum(map(math.exp, logits)))
    ranked = sorted(range(len(logits)), key=lambda token: -logits[token])
    return Token(ranked[0], logits[ranked[0]] - total, {token: logits[token] - total for token in ranked[:5]})


def answer(*tokens, text="", drafted=0, accepted=0):
    return Answer(text, tokens, drafted, accepted)


@pytest.mark.parametrize(
    ("reference", "other", "outcome", "gap"),
    [
        pytest.param([5, 5, 0], [5, 5.1, 0], ROUNDING, 0, id="an exact tie"),
        pytest.param([5, 4.75, 0], [4.9, 5, 0], ROUNDING, 0.25, id="a near-tie"),
        pytest.param([5, 3, 0], [3, 5, 0], CORRUPTION, 2, id="a clear runner-up"),
        pytest.param([5, 5, 0], [0, 0, 5], CORRUPTION, 5, id="a tie is no excuse for a third token"),
        pytest.param([5, 5, 4, 3, 2, 1], [0, 0, 0, 0, 0, 5], CORRUPTION, None, id="nor for an unlisted one"),
        pytest.param([5] * 6, [5] * 5 + [5.1], ROUNDING, None, id="more tokens tie than are listed"),
        pytest.param(
            [5] * 5 + [0], [0] * 5 + [9], CORRUPTION, None, id="a flat top excuses no sure outsider"
        ),
    ],
)
def test_a_parting_is_judged_by_the_gap_in_the_reference(reference, other, outcome, gap):
    found = compare(answer(SURE, greedy(reference), SURE), answer(SURE, greedy(other)), tolerance=0.5)
    assert found == Comparison(outcome, agreed=1, gap=pytest.approx(gap))


def test_an_answer_that_stops_short_or_runs_on_is_corrupt():
    short, long = answer(SURE), answer(SURE, SURE)
    assert compare(short, long, 0.5) == compare(long, short, 0.5) == Comparison(CORRUPTION, 1)


def test_nan_is_never_rounding():
    broken = Token(0, math.nan, {0: math.nan, 1: math.nan})
    assert compare(answer(broken), answer(SURE), 0.5) == Comparison(CORRUPTION, 0)


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.tuples(st.floats(0, 2), st.floats(-0.12, 0.12)), min_size=2, max_size=12))
def test_small_errors_in_the_logits_are_never_corruption(logits):
    reference, other = greedy([exact for exact, _ in logits]), greedy([sum(pair) for pair in logits])
    assert compare(answer(reference), answer(other), tolerance=0.5).outcome is not CORRUPTION


def round_of(logits, drafted=8, accepted=4, depth="4"):
    reference = answer(SURE, greedy([5, 4.9, 0]), text="The sky is blue")
    got = answer(SURE, greedy(logits), text="The sky is plaid", drafted=drafted, accepted=accepted)
    return Round.of(depth, 1, [Prompt("line 7", ())], [reference], [got], tolerance=0.5)


SAME, FLIPPED, WRONG = [9, 0, 0], [0, 9, 0], [0, 0, 9]


@pytest.mark.parametrize(
    ("rounds", "control", "result", "words"),
    [
        ([round_of(SAME)], None, "identical", "all 1 answers"),
        ([round_of(SAME), round_of(FLIPPED)], None, "rounding", "1 of 2 answers differ"),
        ([round_of(FLIPPED), round_of(WRONG)], None, "corruption", "Do not serve"),
        ([round_of(WRONG, 0, 0)], None, "corruption", "Do not serve"),
        ([round_of(WRONG)], round_of(WRONG, depth=None), "corruption", "the drafter may not be the cause"),
        ([round_of(SAME)], round_of(WRONG, depth=None), "identical", "Lossless"),
        ([round_of(SAME, 0, 0)], None, "inconclusive", "no token was drafted"),
        ([round_of(SAME, 8, 0)], None, "inconclusive", "no draft was accepted"),
        ([round_of(SAME, 0, 0), round_of(SAME)], None, "identical", "Lossless"),
    ],
)
def test_the_verdict(rounds, control, result, words):
    verdict = Verdict("model", "ngram", None, 0.5, tuple(rounds), control)
    assert verdict.result == result
    assert words in render(verdict)


def test_corruption_is_shown_with_its_prompt_and_both_texts():
    shown = render(Verdict("model", "ngram", None, 0.5, (round_of(WRONG),) * 7, None))
    assert shown.count("line 7, depth 4, 1 at once: token 2 is 5 below the target's best") == 5
    assert "  plain    'The sky is blue'\n  drafted  'The sky is plaid'" in shown
    assert "--json lists 2 more." in shown
