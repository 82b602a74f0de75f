import pytest

from draftlane.cluster.messages import Lane, RoutingFeatures, WorkerReport
from draftlane.cluster.registry import SILENCE_SECONDS, WorkerRegistry
from draftlane.router.filter import NoLane, eligible

PLAIN = Lane(model="m", name="plain-aaaa", context_length=100)
NGRAM = Lane(model="m", name="ngram-bbbb", method="ngram", context_length=100, refuses={"min_p"})


def report(lane, worker, **more):
    return WorkerReport(worker=worker, engine="sim", lane=lane, **more)


@pytest.mark.parametrize(
    ("features", "lanes"),
    [
        ({}, [PLAIN, NGRAM]),
        ({"fields": {"min_p"}}, [PLAIN]),
        ({"lane": "ngram-bbbb"}, [NGRAM]),
        ({"lane": "ngram"}, [NGRAM]),
        ({"lane": "plain"}, [PLAIN]),
    ],
)
def test_eligible(features, lanes):
    assert eligible(RoutingFeatures(model="m", **features), [PLAIN, NGRAM]) == lanes


@pytest.mark.parametrize(
    ("features", "field", "advice"),
    [
        ({"lane": "fast"}, "speculation.lane", "ngram-bbbb, plain-aaaa"),
        ({"lane": "ngram", "fields": {"min_p"}}, "min_p", "--speculate off"),
    ],
)
def test_a_refusal_names_the_field_and_the_fix(features, field, advice):
    with pytest.raises(NoLane, match=advice) as refusal:
        eligible(RoutingFeatures(model="m", **features), [PLAIN, NGRAM])
    assert refusal.value.field == field


def test_the_fleet_forgets_workers_that_fall_silent_or_leave():
    fleet = WorkerRegistry()
    for worker in "abc":
        fleet.on_report(report(PLAIN, worker), now=0)
    fleet.on_report(report(PLAIN, "a"), now=2)
    fleet.on_report(report(PLAIN, "c", leaving=True), now=2)
    assert [each.worker for each in fleet.live(3)] == ["b", "a"]
    assert [each.worker for each in fleet.live(SILENCE_SECONDS + 1)] == ["a"]
    assert fleet.live(SILENCE_SECONDS + 3) == []
