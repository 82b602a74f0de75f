import pytest

from draftlane.cluster.messages import CONTEXT_EXCEEDED, QUEUE_FULL, Lane
from draftlane.frontend import retry
from draftlane.frontend.http.errors import ApiError

SHORT, SAME, LONG = (Lane(model="m", name=f"{n}", context_length=n) for n in (10, 9, 20))
TOO_LONG, BUSY = retry.refused(CONTEXT_EXCEEDED), retry.refused(QUEUE_FULL)


@pytest.mark.parametrize(
    ("error", "lanes"), [(retry.WorkerLost(), [SAME, LONG]), (BUSY, [SAME, LONG]), (TOO_LONG, [LONG])]
)
def test_the_other_lanes_are_tried_at_once(error, lanes):
    next_try = retry.Retries().after_failure(error, SHORT, [SAME, LONG], has_worker=True)
    assert (next_try.lanes, next_try.pause) == (lanes, 0)


@pytest.mark.parametrize(
    ("error", "has_worker", "seconds"),
    [
        (retry.WorkerLost(), False, 5),
        (retry.no_worker(), True, 20),
        (retry.no_worker(), False, 0),
        (BUSY, True, 0),
        (TOO_LONG, True, 0),
        (retry.crashes_engines(), True, 0),
        (ApiError(501, "The worker lacks that."), True, 0),
    ],
)
def test_how_long_the_last_lane_is_tried_again(error, has_worker, seconds):
    retries, pauses = retry.Retries(), []
    with pytest.raises(ApiError) as last:
        while True:
            pauses.append(retries.after_failure(error, SHORT, [], has_worker).pause)
    assert (last.value, sum(pauses)) == (error, seconds)


def test_a_resumed_request_counts_its_answer_so_far():
    request = {"token_ids": [1, 2, 3], "stop_conditions": {"max_tokens": 6}}
    assert retry.resumed(request, [4, 5, 6, 7]) == {
        "token_ids": [1, 2, 3, 4, 5, 6, 7],
        "stop_conditions": {"max_tokens": 2},
    }
