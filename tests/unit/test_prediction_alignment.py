from collections import Counter
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from draftlane.speculation.prediction import LONG_RUN, MIN_RUN, Prediction

REPETITIVE = st.lists(st.integers(0, 2), max_size=80)
seeded = settings(derandomize=True, deadline=None)


def accepted(prediction, answer):
    return Prediction(prediction).accepted(answer)


@pytest.mark.parametrize(
    ("prediction", "answer", "expected"),
    [
        ("abcdefgh", "Sure! abcdefgh", 8),
        ("abcdefgh", "abcdXYefgh", 8),
        ("abcdefgh", "abcfgh", 6),
        ("abcdefgh", "abcdXfgh", 7),
        ("abcdefgh", "efghabcd", 8),
        ("abcdefgh", "abcdabcd", 4),
        ("abcdabcd", "abcd", 4),
        ("abcdefgh", "abXdXfgXa", 0),
        ("ab", "ab", 2),
        ("ab", "aXb", 0),
        ("", "abc", 0),
        ("abc", "", 0),
    ],
)
def test_examples(prediction, answer, expected):
    assert accepted([*map(ord, prediction)], [*map(ord, answer)]) == expected


@seeded
@given(REPETITIVE, REPETITIVE)
def test_no_token_is_counted_twice(prediction, answer):
    assert accepted(prediction, answer) <= (Counter(prediction) & Counter(answer)).total()


@seeded
@given(REPETITIVE, st.integers(0, 5), st.integers(0, 5))
def test_a_prediction_that_the_answer_holds_is_accepted_whole(prediction, before, after):
    assert accepted(prediction, [9] * before + prediction + [9] * after) == len(prediction)


@seeded
@given(st.lists(st.tuples(st.integers(MIN_RUN, 40), st.integers(0, 9), st.integers(0, 9)), max_size=8))
def test_edits_lose_only_what_they_delete(edits):
    prediction, answer = [], []
    for kept, deleted, inserted in edits:
        passage = range(len(prediction), len(prediction) + kept + deleted)
        prediction += passage
        answer += [*passage[:kept], *[10**6] * inserted]
    assert accepted(prediction, answer) == sum(kept for kept, _, _ in edits)


@pytest.mark.parametrize("seed", range(20))
def test_a_preamble_that_quotes_phrases_takes_nothing_from_the_passage(seed):
    rng = Random(seed)
    prediction = rng.choices(range(8), k=200)
    starts = rng.choices(range(190), k=10)
    preamble = [token for start in starts for token in (*prediction[start : start + LONG_RUN // 2], 9)]
    assert accepted(prediction, preamble + prediction) == len(prediction)


def test_the_work_is_linear_even_where_every_run_is_the_same():
    class Counting(list):
        reads = 0

        def __getitem__(self, position):
            self.reads += 1
            return super().__getitem__(position)

    size = 2000
    prediction = Prediction([0] * size)
    for index in prediction._indexes:
        index.following = Counting(index.following)
    assert prediction.accepted([0, 0, 0, 0, 1] * size) == size
    assert 0 < sum(index.following.reads for index in prediction._indexes) <= 2 * size


def test_each_choice_is_aligned_afresh():
    prediction = Prediction([1, 2, 3, 4])
    assert [prediction.accepted([1, 2, 3]) for _ in range(2)] == [3, 3]
