"""One depth for the whole batch, against a simulated engine whose best depth is known."""

import pickle
import random
from collections import Counter
from dataclasses import dataclass, field
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from draftlane.speculation.depth import DepthPolicy
from draftlane.speculation.governor.acceptance import Acceptance
from draftlane.speculation.governor.bandit import DepthBandit
from draftlane.speculation.governor.load import Load
from draftlane.speculation.governor.modes import candidate_depths

DEPTHS = candidate_depths(12, 4)
AUTO = DepthPolicy()


@dataclass
class Engine:
    chance: float
    load: Load = field(default_factory=lambda: Load(16, 500))
    slowdown: float = 1.0
    cliffs: dict[int, float] = field(default_factory=dict)
    rng: random.Random = field(default_factory=lambda: random.Random(0))

    def seconds(self, depth):
        per_token = 1e-4 * (1 + self.load.context_tokens / 2000)
        smooth = 0.02 + 5e-4 * depth + per_token * self.load.batch_size * (1 + depth)
        return smooth * self.slowdown * self.cliffs.get(depth, 1.0)

    def rate(self, depth):
        return sum(self.chance**position for position in range(depth + 1)) / self.seconds(depth)

    def share(self, depths):
        """Of the best fixed depth's throughput."""
        tokens = sum(self.rate(depth) * self.seconds(depth) for depth in depths)
        return tokens / sum(map(self.seconds, depths)) / max(map(self.rate, DEPTHS))

    def run(self, governor, steps, policy=AUTO, distort=lambda step, seconds: seconds):
        depths = []
        for step in range(steps):
            depth = governor.choose(self.load, policy)
            accepted = [self._accepted(depth) for _ in range(self.load.batch_size if depth else 0)]
            seconds = distort(step, self.seconds(depth) * self.rng.gauss(1, 0.05))
            governor.observe(self.load, depth, seconds, [depth] * len(accepted), accepted)
            depths.append(depth)
        return depths

    def _accepted(self, depth):
        return next((position for position in range(depth) if self.rng.random() > self.chance), depth)


def usual(depths):
    return Counter(depths).most_common(1)[0][0]


def test_positions_that_were_not_drafted_are_unknown_rather_than_rejected():
    acceptance = Acceptance(4)
    acceptance.observe(drafted=[2] * 40, accepted=[2, 2, 1, 0] * 10)
    assert acceptance.by_position() == (0.75, 0.5, None, None)
    tokens = acceptance.tokens_per_step()
    assert tokens[3] - tokens[2] == pytest.approx(0.5 * 2 / 3, abs=0.02)


def test_shallow_drafts_do_not_dilute_deep_positions():
    acceptance = Acceptance(3)
    acceptance.observe(drafted=[3, 1, 1, 1], accepted=[3, 1, 1, 1])
    assert acceptance.by_position() == (1.0, 1.0, 1.0)


def test_it_starts_from_the_recipe_and_stays_until_a_step_is_timed():
    depths = Engine(0.1).run(DepthBandit(DEPTHS, 6), 100, distort=lambda step, seconds: None)
    assert set(depths) == {6}


@pytest.mark.parametrize("chance", [0.05, 0.4, 0.7, 0.95])
@pytest.mark.parametrize("batch_size", [1, 16, 128])
def test_it_finds_the_best_depth_and_does_not_flap(chance, batch_size):
    engine, governor = Engine(chance, Load(batch_size, 500)), DepthBandit(DEPTHS, 4)
    engine.run(governor, 500)
    depths, settled = [], []
    for _ in range(100):
        depths += engine.run(governor, 10)
        settled.append(governor.settled_depth(engine.load))
    assert engine.share(depths) > (0.96 if batch_size > 1 else 0.94)  # One request is a thin sample.
    assert sum(a != b for a, b in pairwise(settled)) <= 3


def test_a_lone_request_is_not_spent_on_positions_that_it_rarely_reaches():
    engines = [Engine(0.5, Load(1, 500), rng=random.Random(seed)) for seed in range(20)]
    depths = [depth for engine in engines for depth in engine.run(DepthBandit(DEPTHS, 2), 200)]
    assert sum(depth >= 9 for depth in depths) < 0.1 * len(depths)


def test_it_avoids_a_depth_that_is_slow_for_no_visible_reason():
    engine = Engine(0.8, cliffs={4: 1.6, 6: 1.6})
    assert engine.share(engine.run(DepthBandit(DEPTHS, 4), 1500)[500:]) > 0.96


def test_it_recovers_from_depth_zero():
    engine, governor = Engine(0.0), DepthBandit(DEPTHS, 4)
    assert usual(engine.run(governor, 3000)[-500:]) == 0
    engine.chance = 0.9
    assert engine.share(engine.run(governor, 300)[200:]) > 0.9


def test_it_follows_a_collapse_of_acceptance():
    engine, governor = Engine(0.95), DepthBandit(DEPTHS, 4)
    engine.run(governor, 2000)
    engine.chance = 0.2
    assert engine.share(engine.run(governor, 250)[150:]) > 0.9


@pytest.mark.parametrize("heavy", [Load(200, 500), Load(16, 40_000)], ids=["batch", "context"])
def test_it_follows_the_load_and_remembers_each(heavy):
    governor = DepthBandit(DEPTHS, 4)
    light, loaded = Engine(0.7, Load(2, 500)), Engine(0.7, heavy)
    light.run(governor, 500)
    assert loaded.share(loaded.run(governor, 250)[150:]) > 0.93
    assert governor.settled_depth(light.load) > governor.settled_depth(heavy)
    assert light.share(light.run(governor, 50)) > 0.93


def test_warm_up_and_pauses_do_not_poison_the_timings():
    def spiky(step, seconds):
        return seconds + 5.0 * (step < 3 or step % 37 == 0)

    engine, governor = Engine(0.7), DepthBandit(DEPTHS, 4)
    assert engine.share(engine.run(governor, 1000, distort=spiky)[300:]) > 0.96
    [estimate] = [each for each in governor.state(engine.load).estimates if each.depth == 4]
    assert estimate.step_seconds == pytest.approx(engine.seconds(4), rel=0.1)


def test_a_machine_that_slows_down_does_not_move_the_depth():
    engine, governor = Engine(0.7), DepthBandit(DEPTHS, 4)
    engine.run(governor, 1000)
    engine.slowdown = 2.0
    assert engine.share(engine.run(governor, 500)) > 0.95


limits = st.none() | st.integers(0, 20)


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.lists(st.tuples(limits, limits, st.integers(1, 40), st.floats(0, 1)), min_size=1, max_size=5))
def test_the_depth_is_a_rung_or_the_pin_and_never_over_the_ceiling(phases):
    governor = DepthBandit(DEPTHS, 4)
    for pin, cap, batch_size, chance in phases:
        depths = set(Engine(chance, Load(batch_size, 100)).run(governor, 30, DepthPolicy(pin, cap)))
        ceiling = 12 if cap is None else min(cap, 12)
        assert max(depths) <= ceiling
        assert depths <= set(DEPTHS) if pin is None else depths == {min(pin, ceiling)}


def test_its_memory_does_not_grow():
    engine, governor = Engine(0.7), DepthBandit(DEPTHS, 4)
    engine.run(governor, 300)
    early = len(pickle.dumps(governor))
    engine.run(governor, 3000)
    assert len(pickle.dumps(governor)) < early + 64
