"""From workers' running totals to the window, the speedup and the alert for a lane that loses."""

import pytest

from draftlane.cluster.latency import LatencyModel
from draftlane.cluster.messages import EngineStats, Lane, WorkerReport
from draftlane.cluster.request_stats import RequestStats
from draftlane.frontend.alerts import lane_alerts
from draftlane.frontend.history import HISTORY_SECONDS, History
from draftlane.frontend.speedup import Speedup, speedup
from draftlane.frontend.window import RecentReports
from draftlane.speculation.depth import DepthPolicy, GovernorState, StepTotals
from draftlane.speculation.stats import SpecDecodeStats

DRAFTING = Lane(model="my model", name="eagle3", method="eagle3", context_length=100)
PLAIN = Lane(model="my model", name="plain", context_length=100)


def report(seconds, worker="a", gain=2.0, governed=True, **fields):
    """After so many seconds of work: each has 1 first token, and 10 steps of 4 requests at 2 tokens."""
    requests = RequestStats()
    for _ in range(seconds):
        requests.observe("time_to_first_token_seconds", 0.3)
        requests.observe("inter_token_latency_seconds", 4.0)
    totals = StepTotals(
        10 * seconds, 8 * seconds, 8 * seconds * bool(gain), seconds * bool(gain), gain * seconds
    )
    stats = EngineStats(
        running=4,
        generated_tokens=81 * seconds,
        spec_decode=SpecDecodeStats(40 * seconds, 120 * seconds, (30 * seconds, 10 * seconds, 0)),
        governor=GovernorState("uniform", 3, 7, totals=totals) if governed else None,
        requests=requests,
    )
    return WorkerReport(**{"worker": worker, "engine": "sim", "lane": DRAFTING, "stats": stats, **fields})


def measure(*histories, others=()):
    recent = RecentReports()
    for now, reports in enumerate(zip(*histories, strict=True)):
        for each in reports:
            recent.on_report(each, now)
    window = recent.window(reports)
    return window, speedup(reports, window, {"lane": reports, "others": others})


def test_the_window_forgets_what_is_older_than_ten_seconds():
    window, measured = measure([report(min(now, 25)) for now in range(31)])
    assert (window.seconds, window.tokens_per_second) == (10, 40.5)
    assert window.first_token_seconds.value == pytest.approx(0.3)
    assert window.output_token_seconds.value == 0.05
    assert (window.spec_decode.mean_accepted_length, window.spec_decode.per_position) == (2, [0.75, 0.25, 0])
    assert (measured.value, measured.baseline, measured.unknown) == (2, "depth 0", None)


def test_a_lane_sums_its_workers_and_weighs_them_by_their_work():
    window, measured = measure([report(0), report(3)], [report(0, "b", 0.5), report(1, "b", 0.5)])
    assert window.tokens_per_second == 4 * 81
    assert measured.value == (3 * 2 + 0.5) / 4


def test_history_outlives_workers_and_stays_small_and_close_to_the_time_asked_for():
    recent, history, end = RecentReports(), History(), HISTORY_SECONDS + 7200
    busy = report(1).stats
    for now in range(0, end + 1, 10):
        hour, seconds = divmod(now, 3600)  # Each hour has a worker of its own. The last two lose.
        totals = StepTotals(seconds, seconds, seconds, seconds, seconds * (0.5 if hour >= 24 else 2))
        governor = GovernorState("uniform", 3, 7, totals=totals)
        stats = busy.model_copy(update={"generated_tokens": 81 * seconds, "governor": governor})
        latest = WorkerReport(worker=str(hour), engine="sim", lane=DRAFTING, stats=stats)
        if work := recent.on_report(latest, now):
            history.add(latest, work, now)

    lane = history.lanes[DRAFTING.address]
    assert len(lane.spans) < 400
    for seconds, gain in ((600, 0.5), (3600, 0.5), (4 * 3600, 1.25), (HISTORY_SECONDS, 1.875)):
        window = lane.window(seconds, end)
        assert 0.95 * seconds <= window.seconds <= seconds
        assert window.tokens_per_second == pytest.approx(81, rel=0.02)
        assert speedup([latest], window, {}).value == pytest.approx(gain, rel=0.04)
    assert lane.window(3600, end + 3601) is None
    history.add(report(1, lane=PLAIN), window, end + HISTORY_SECONDS)
    assert list(history.lanes) == [PLAIN.address]


def test_a_silent_worker_is_forgotten():
    recent = RecentReports()
    for now in range(3):
        recent.on_report(report(now), now)
    assert recent.window([report(2)])
    recent.on_report(report(0, "b"), 13)
    assert recent.window([report(2), report(0, "b")]) is None


@pytest.mark.parametrize(
    ("history", "reason"),
    [
        ([report(5)], "Nothing was decoded"),
        ([report(5), report(5)], "Nothing was decoded"),
        ([report(0, gain=0), report(5, gain=0)], "No step without drafts"),
        ([report(0, governed=False), report(5, governed=False)], "no plain lane"),
    ],
)
def test_an_unknown_speedup_says_why(history, reason):
    _, measured = measure(history)
    assert (measured.value, measured.baseline) == (None, None)
    assert reason in measured.unknown


@pytest.mark.parametrize(
    ("steps", "model", "value"),
    [
        (((2, 0.06), (5, 0.09)), PLAIN.model, 1.6),
        (((1, 0.05),), PLAIN.model, None),
        (((4, 1),), "other", None),
    ],
)
def test_a_lane_without_a_governor_is_held_to_a_plain_lane_at_the_same_load(steps, model, value):
    lane = PLAIN.model_copy(update={"model": model})
    plain = report(1, "p", governed=False, lane=lane, latency=LatencyModel(steps))
    _, measured = measure([report(0, governed=False), report(5, governed=False)], others=[plain])
    assert measured.value == pytest.approx(value)
    assert measured.baseline == (value and "no drafter")


def test_a_plain_lane_is_its_own_baseline():
    assert measure([report(0, lane=PLAIN)])[1] == Speedup(1.0, "no drafter")


def alert(value, samples=1000, baseline="depth 0", pin=None, raised=None):
    reports = {DRAFTING.address: [report(1, policy=DepthPolicy(pin))]}
    speedups = {DRAFTING.address: Speedup(value, baseline, samples=samples)}
    return lane_alerts(reports, speedups, {DRAFTING.address: raised or ""}).get(DRAFTING.address)


@pytest.mark.parametrize(
    ("lane", "fix"),
    [({"pin": 16}, "--depth auto"), ({}, "--depth 0"), ({"baseline": "no drafter"}, "--weight 0")],
)
def test_a_lane_that_loses_is_told_the_command_that_mends_it(lane, fix):
    assert f"`draftlane policy 'my model' --lane eagle3 {fix}`" in alert(0.8, **lane)


def test_chance_raises_no_alert_and_a_raised_one_does_not_flap():
    assert [alert(None), alert(1.3), alert(0.97), alert(0.8, samples=10), alert(0.94)] == [None] * 5
    raised = alert(0.8)
    assert alert(0.94, raised=raised) == raised
    assert alert(0.96, raised=raised) is None


@pytest.mark.parametrize("steps", [3, 999, 1000, 123_457])
def test_rounded_shares_still_give_the_counts(steps):
    stats = SpecDecodeStats(steps, 3 * steps, (steps - 1, steps // 3, 1, 0))
    assert SpecDecodeStats.from_summary(stats.summary()) == stats
    assert len(str(stats.per_position[1])) <= 8
