from collections import Counter
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from draftlane.cluster.health import Health
from draftlane.cluster.latency import KindLatency, LatencyModel
from draftlane.cluster.messages import EngineStats, Lane, Reason, RoutingFeatures, WorkerReport
from draftlane.frontend.request import features
from draftlane.frontend.request.fields import SpeculationField
from draftlane.router import pick as picker
from draftlane.router.latency_model import step_seconds
from draftlane.worker.latency_meter import LatencyMeter
from tests.support.api import user

PLAIN = Lane(model="m", name="plain", context_length=100)
EAGLE = Lane(model="m", name="eagle3", method="eagle3", context_length=100)
LANES = [PLAIN, EAGLE]
LATENCIES = {
    # Alone, the drafter doubles the speed of short prompts. In a full batch, or at long context, it loses.
    "plain": LatencyModel(
        ((1, 0.010), (64, 0.020)), {"short": KindLatency(200, 1, 0.05), "huge": KindLatency(200, 1, 1)}
    ),
    "eagle3": LatencyModel(
        ((1, 0.015), (64, 0.090)), {"short": KindLatency(200, 3, 0.05), "huge": KindLatency(200, 1.1, 1)}
    ),
}


def fleet(plain=0, eagle3=0, latencies=LATENCIES, **eagle_report):
    result = picker.Picker(Random(0))
    result.reports = []
    for lane, running, more in ((PLAIN, plain, {}), (EAGLE, eagle3, eagle_report)):
        common = {"engine": "sim", "max_batch_size": 128, "latency": latencies.get(lane.name, LatencyModel())}
        result.reports.append(
            WorkerReport(worker=lane.name, lane=lane, stats=EngineStats(running=running), **common, **more)
        )
        result.on_report(result.reports[-1], 0)
    return result


def route(router, now=0, lanes=LANES, **features):
    for report in router.reports:
        router.on_report(report, now)
    features = RoutingFeatures(**{"model": "m", "kind": "short"} | features)
    pick = router.pick(features, lanes, now)
    router.record(features, pick.lanes[0], now)
    return pick.lanes[0], pick.reason


@pytest.mark.parametrize(
    ("state", "features", "expected"),
    [
        ({}, {}, ("eagle3", Reason.FASTEST)),
        ({}, {"kind": "huge"}, ("plain", Reason.FASTEST)),
        ({"plain": 8, "eagle3": 8}, {}, ("eagle3", Reason.FASTEST)),
        ({"plain": 60, "eagle3": 60}, {}, ("plain", Reason.FASTEST)),
        ({"plain": 600, "eagle3": 60}, {}, ("eagle3", Reason.FASTEST)),
        ({}, {"drafts": False}, ("plain", Reason.OPTED_OUT)),
        ({"latencies": {}}, {}, ("eagle3", Reason.IDLEST)),
        ({"latencies": {}, "eagle3": 1}, {}, ("plain", Reason.IDLEST)),
        ({"health": Health(withdrawn=True)}, {}, ("plain", Reason.FASTEST)),
    ],
)
def test_the_earliest_expected_finish_wins(state, features, expected):
    assert route(fleet(**state), **features) == expected


def test_a_queue_behind_a_full_kv_cache_counts_as_a_queue():
    def expected_seconds(kv_usage):
        router = fleet()
        queued = EngineStats(running=10, waiting=100, kv_usage=kv_usage)
        router.on_report(router.reports[0].model_copy(update={"stats": queued}), 1)
        return router.pick(RoutingFeatures(model="m", kind="short"), LANES, 1).seconds["plain"]

    assert expected_seconds(kv_usage=1.0) > 4 * expected_seconds(kv_usage=0.5)


def test_a_lane_that_falls_silent_is_passed_over():
    router = fleet()
    router.reports.pop()
    assert (route(router, now=1)[0], route(router, now=10)[0]) == ("eagle3", "plain")


def test_a_burst_between_reports_is_spread_and_then_forgotten():
    router = fleet()
    burst = Counter(route(router, now=0)[0] for _ in range(100))
    assert 20 < burst["eagle3"] < 60
    assert route(router, now=1) == ("eagle3", Reason.FASTEST)


def test_a_lane_that_was_never_timed_is_tried_at_once_and_by_one_request():
    router = fleet(latencies={"plain": LATENCIES["plain"]})
    assert [route(router) for _ in range(2)] == [("eagle3", Reason.MEASURING), ("plain", Reason.FASTEST)]


def test_the_slower_lane_is_measured_now_and_then():
    router = fleet()
    routes = Counter(route(router, now=second) for second in range(1000))
    assert routes == {("eagle3", Reason.FASTEST): 980, ("plain", Reason.MEASURING): 20}


def test_a_conversation_stays_with_its_prefix_unless_that_lane_is_far_slower():
    for running, expected in ((60, ("eagle3", Reason.CONVERSATION)), (128, ("plain", Reason.FASTEST))):
        router = fleet(plain=60, eagle3=running)
        router.record(RoutingFeatures(model="m", conversation=7), "eagle3", 0)
        assert route(router, conversation=7, continues=True) == expected


def test_a_weighted_lane_gets_its_share_whether_fast_or_slow():
    for lanes, weighted in (
        ([PLAIN, EAGLE.model_copy(update={"weight": 0.05})], "eagle3"),
        ([PLAIN.model_copy(update={"weight": 0.05}), EAGLE], "plain"),
    ):
        router = fleet()
        routes = Counter(route(router, second, lanes)[0] for second in range(4000))
        assert routes[weighted] == pytest.approx(200, abs=40)


def test_lanes_that_are_all_drained_compete_on_speed():
    router, lanes = fleet(), [lane.model_copy(update={"weight": 0}) for lane in LANES]
    routes = Counter(route(router, second, lanes) for second in range(100))
    assert routes == {("eagle3", Reason.FASTEST): 98, ("plain", Reason.MEASURING): 2}


def predicting(weight=None, other_weight=None):
    return [
        PLAIN.model_copy(update={"weight": other_weight}),
        EAGLE.model_copy(update={"uses_prediction": True, "weight": weight}),
    ]


@pytest.mark.parametrize(
    ("state", "lanes", "features", "expected"),
    [
        ({}, predicting(), {}, ("eagle3", Reason.PREDICTION)),
        ({}, predicting(), {"conversation": 7, "continues": True}, ("eagle3", Reason.PREDICTION)),
        ({}, predicting(), {"has_prediction": False}, ("plain", Reason.FASTEST)),
        ({}, predicting(), {"drafts": False}, ("plain", Reason.OPTED_OUT)),
        ({}, predicting(weight=0), {}, ("plain", Reason.FASTEST)),
        ({"eagle3": 500}, predicting(), {}, ("plain", Reason.FASTEST)),
        ({"health": Health(withdrawn=True)}, predicting(), {}, ("plain", Reason.FASTEST)),
        ({}, LANES, {}, ("plain", Reason.FASTEST)),
    ],
)
def test_a_prediction_draws_a_request_to_a_slower_lane_within_bounds(state, lanes, features, expected):
    router = fleet(**state)
    router.record(RoutingFeatures(model="m", conversation=7), "plain", 0)
    assert route(router, 1, lanes, **{"kind": "huge", "has_prediction": True} | features) == expected


@pytest.mark.parametrize(
    ("lanes", "weighted"), [(predicting(weight=0.1), "eagle3"), (predicting(other_weight=0.1), "plain")]
)
def test_a_prediction_changes_no_share(lanes, weighted):
    router = fleet()
    routes = Counter(route(router, second, lanes, has_prediction=True)[0] for second in range(2000))
    assert routes[weighted] == pytest.approx(200, abs=40)


def test_old_conversations_are_forgotten(monkeypatch):
    monkeypatch.setattr(picker, "MAX_CONVERSATIONS", 10)
    router = fleet()
    for conversation in range(1, 12):
        router.record(RoutingFeatures(model="m", conversation=conversation), "plain", 0)
    reasons = [route(router, 9, kind="huge", conversation=each, continues=True)[1] for each in (2, 1)]
    assert reasons == [Reason.CONVERSATION, Reason.FASTEST]


@settings(derandomize=True, deadline=None)
@given(
    weights=st.lists(st.sampled_from([None, 0, 0.05, 1]), min_size=2, max_size=2),
    load=st.tuples(st.integers(0, 500), st.integers(0, 500)),
    features=st.fixed_dictionaries(
        {"drafts": st.booleans(), "continues": st.booleans(), "conversation": st.just(1)}
    ),
)
def test_every_lane_is_offered_once_and_a_drained_one_only_as_a_last_resort(weights, load, features):
    lanes = [lane.model_copy(update={"weight": weight}) for lane, weight in zip(LANES, weights, strict=True)]
    router = fleet(*load)
    router.record(RoutingFeatures(model="m", conversation=1), "plain", 0)
    pick = router.pick(RoutingFeatures(model="m", **features), lanes, 0)
    assert sorted(pick.lanes) == ["eagle3", "plain"]
    assert weights == [0, 0] or next(lane for lane in lanes if lane.name == pick.lanes[0]).weight != 0


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(1, 300), st.floats(0.001, 1)), min_size=1), st.floats(1, 1000))
def test_a_step_estimate_is_positive_and_at_most_proportional_to_the_batch(samples, batch_size):
    meter = LatencyMeter()
    for sample in samples:
        meter.step(*sample)
    times = [seconds for _, seconds in samples]
    assert 0.999 * min(times) <= step_seconds(meter.snapshot(), batch_size) <= 1.001 * max(times) * batch_size


def routing_features(messages, tenant=None, **fields):
    return features.routing_features("m", SpeculationField(), {"messages": messages, **fields}, False, tenant)


def test_turns_of_one_conversation_share_a_digest():
    opening = [{"role": "system", "content": "Be brief."}, *user("hi")]
    first, later = (
        routing_features(opening),
        routing_features([*opening, {"role": "assistant", "content": "Hello."}, *user("more")]),
    )
    assert (
        first.conversation == later.conversation != routing_features([opening[0], *user("ho")]).conversation
    )
    assert (first.continues, later.continues) == (False, True)


def test_a_conversation_is_one_tenants():
    assert len({routing_features(user("My PIN is 1234"), tenant).conversation for tenant in "ab"}) == 2


def test_kinds():
    assert routing_features(user("hi")).kind == "short"
    assert (
        routing_features(user("x" * 5000), response_format={"type": "json_object"}).kind == "long+structured"
    )
    assert routing_features(user("x" * 600), tools=[{"type": "function"}]).kind == "medium+tools"
