"""Three workers, their watches, and the reports between them, in simulated time."""

from random import Random

import pytest

from draftlane.cluster.health import Health, has_dropped_for_all
from draftlane.worker.quarantine.acceptance import AcceptanceMonitor, should_return

DROP_AT = 100


def run(after_the_drop, traffic=(50, 50, 50), seed=0):
    """Which workers withdraw, and whether the lane alerts. All accept 0.8 until the drop."""
    chance = Random(seed)
    watches = [AcceptanceMonitor(20) for _ in traffic]
    totals = [[0, 0] for _ in traffic]
    health = [Health() for _ in traffic]
    alerted = False
    for now in range(200):
        for me, watch in enumerate(watches):
            acceptance = 0.8 if now < DROP_AT else after_the_drop[me]
            drafts = traffic[me] if acceptance > 0.2 else max(traffic[me] // 8, 3)  # The governor backs off.
            totals[me][0] += drafts
            totals[me][1] += sum(chance.random() < acceptance for _ in range(drafts))
            watch.observe(now, *totals[me])
            withdrawn = health[me].withdrawn or watch.should_withdraw(now, health[:me] + health[me + 1 :])
            health[me] = Health(watch.acceptance, watch.usual, withdrawn)
        alerted |= has_dropped_for_all(health)
    return [each.withdrawn for each in health], alerted


@pytest.mark.parametrize("seed", range(3))
def test_one_collapse_withdraws_that_worker_without_an_alert(seed):
    assert run([0.05, 0.8, 0.8], seed=seed) == ([True, False, False], False)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("level", [0, 0.02, 0.1])
def test_a_drop_for_all_alerts_and_removes_nobody_however_uneven_the_traffic(level, seed):
    assert run([level] * 3, traffic=(200, 30, 5), seed=seed) == ([False] * 3, True)


def test_a_drafter_that_never_worked_alerts_too():
    assert has_dropped_for_all([Health(0.002, usual=0.002)])
    assert not has_dropped_for_all([Health(0.15, usual=0.15)])


def test_harder_prompts_are_no_collapse():
    assert run([0.4, 0.8, 0.8]) == ([False] * 3, False)


def test_the_last_worker_stays():
    assert run([0], traffic=[50]) == ([False], True)
    assert run([0, 0, 0.8])[0] == [True, True, False]


@pytest.mark.parametrize(
    ("probed", "peers", "returns"),
    [
        (None, [Health(0.8)], False),
        (0.1, [Health(0.8)], False),
        (0.6, [Health(0.8)], True),
        (0.1, [Health(None, usual=0.8)], False),
        (None, [], True),
        (None, [Health(0.8, withdrawn=True)], True),
    ],
)
def test_returning(probed, peers, returns):
    assert should_return(probed, peers) == returns
