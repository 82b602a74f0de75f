"""Step times on a busy server, and the speedup that is measured from them, for every kind of governor."""

import random
from collections import Counter

import pytest

from draftlane.speculation.depth import DepthPolicy, StepTotals
from draftlane.speculation.governor.base import Step
from draftlane.speculation.governor.create import create_governor
from draftlane.speculation.governor.load import Load
from draftlane.speculation.governor.modes import EngineTraits, candidate_depths
from draftlane.speculation.governor.speedup import SpeedupMeter
from draftlane.speculation.governor.timer import StepTimer

ENGINES = {"uniform": EngineTraits(full_graphs=True), "lookup": EngineTraits(free_drafts=True)}
EVERY_ENGINE = pytest.mark.parametrize("name", ENGINES)
CEILING = 16


class Engine:
    """Each step verifies the drafts of the step before, and prefills `prefill()` tokens beside them."""

    def __init__(self, name, requests=8, chance=0.7, token=0.0005, start=4, pin=None):
        self.traits, self.policy = ENGINES[name], DepthPolicy(pin)
        self.requests, self.chance, self.token = requests, chance, token
        self.slowdown, self.noise, self.opted_out, self.off_graph = 1.0, 0.03, 0, 0.0
        self.prefill = lambda: 0
        self.rng = random.Random(0)
        self.governor = create_governor(self.traits, candidate_depths(CEILING, start), start)
        settling_steps = 0 if self.traits.free_drafts else 1
        self.timer, self.meter = StepTimer(settling_steps), SpeedupMeter(settling_steps)
        self.names = [str(index) for index in range(64)]
        self.now, self.drafts = 0.0, {}

    def run(self, steps):
        """Sets the true decode speedup of these steps, the measured one, and what each step verified."""
        before, self.verified, seconds, baseline = self.meter.totals, [], 0.0, 0.0
        for _ in range(steps):
            tokens, decode_seconds = self._step()
            seconds += decode_seconds
            baseline += tokens / self.requests * self._decode_seconds(0, 0)
        self.totals = self.meter.totals - before
        self.true = baseline / seconds
        self.measured = (
            self.totals.compared_steps and self.totals.baseline_seconds / self.totals.decode_seconds
        )
        return self

    def usual_depth(self):
        return Counter(self.verified).most_common(1)[0][0] / (self.requests - self.opted_out)

    def _decode_seconds(self, verified, drafter_depth):
        off_graph = self.off_graph if verified and self.opted_out else 0.0
        return self.slowdown * (
            0.01 + off_graph + 3e-4 * drafter_depth + self.token * (self.requests + verified)
        )

    def _step(self):
        names, load = self.names[: self.requests], Load(self.requests, 500, self.opted_out)
        depth = self.governor.choose(load, self.meter.policy(self.policy), CEILING)
        drafts = {name: self.drafts[name] for name in names[self.opted_out :] if self.drafts.get(name)}
        verified, prefill = sum(drafts.values()), self.prefill()
        drafter_depth = 0 if self.traits.free_drafts else depth
        decode_seconds = self._decode_seconds(verified, drafter_depth)
        self.now += (decode_seconds + 2e-4 * prefill) * self.rng.gauss(1, self.noise)
        time = self.timer.lap(self.now, depth, len(names) + verified, prefill, arrivals=int(prefill > 0))

        sampled = [self._sample(drafts.get(name, 0)) for name in names]
        tokens = sum(map(len, sampled))
        step = Step(load, depth, time.seconds, names, sampled, drafts, verified, time.prefill_seconds)
        self.governor.observe(step)
        self.meter.observe(
            load, time, verified, tokens - len(names), has_drafted=verified + drafter_depth > 0
        )
        self.drafts = dict.fromkeys(names, depth)
        self.verified.append(verified)
        return tokens, decode_seconds

    def _sample(self, depth):
        tokens = [int(self.rng.random() < self.chance)]
        while tokens[-1] and len(tokens) <= depth:
            tokens.append(int(self.rng.random() < self.chance))
        return tokens


def busy(engine):
    engine.prefill = lambda: engine.rng.randint(1, 600)
    return engine


def laps(timer, steps):
    return [timer.lap(now, *step, arrivals=0).seconds for now, step in enumerate(steps)]


def test_only_steps_like_the_one_before_are_timed():
    steps = [(4, 0, 9), (4, 5, 0), (4, 5, 0), (2, 5, 0), (2, 3, 0), (2, 3, 9), (2, 3, 0), (2, 3, 0)]
    assert laps(StepTimer(settling_steps=1), steps) == [None, None, 1, None, 1, None, None, 1]


def test_free_drafts_need_no_settling():
    assert laps(StepTimer(settling_steps=0), [(4, 0, 9), (4, 5, 0), (2, 5, 0)]) == [None, 1, 1]


def test_the_wait_for_a_request_is_never_a_step_time():
    timer = StepTimer(settling_steps=0)
    assert laps(timer, [(4, 5, 1 + index % 7) for index in range(100)])[-1] == 1
    assert timer.lap(500, 4, decode_tokens=0, prefill_tokens=3, arrivals=1).seconds is None


def test_the_price_of_prefill_is_learnt_though_every_step_has_some_and_the_first_ones_stall():
    timer, rng, now = StepTimer(settling_steps=0), random.Random(0), 0.0
    for index in range(300):
        prefill = rng.randint(200, 3000)
        now += (0.03 + 2e-5 * prefill) * rng.gauss(1, 0.03) + 5.0 * (index in (1, 2, 150))
        time = timer.lap(now, 4, 1000, prefill, arrivals=2)
    assert time.prefill_seconds == pytest.approx(2e-5 * prefill, rel=0.15)


@EVERY_ENGINE
def test_a_governor_leaves_a_bad_start_though_every_step_has_prefill(name):
    best = max(Engine(name, 32, pin=pin).run(60).true for pin in (1, 2, 3))
    engine = busy(Engine(name, 32, start=13)).run(400).run(300)
    assert engine.true > 0.9 * best
    assert engine.totals.timed_steps > 0.8 * engine.totals.steps


@EVERY_ENGINE
@pytest.mark.parametrize(
    ("settings", "load"),
    [({}, None), ({"pin": 2}, None), ({"pin": 16, "token": 0.002}, None), ({"pin": 3, "requests": 32}, busy)],
    ids=["auto", "winning pin", "losing pin", "busy"],
)
def test_the_speedup_is_within_a_tenth_of_the_truth(name, settings, load):
    engine = Engine(name, **settings)
    if load:
        load(engine).run(800)
    engine.run(450).run(150)
    assert engine.measured == pytest.approx(engine.true, rel=0.1)


@EVERY_ENGINE
def test_a_pin_gives_up_at_most_one_step_in_200_and_until_then_the_speedup_is_unknown(name):
    engine = Engine(name, requests=2, pin=3).run(200)
    assert engine.totals == StepTotals(200, engine.totals.timed_steps)
    verified = engine.verified[1:] + engine.run(1100).verified
    without = [index for index, count in enumerate(verified, 2) if not count]
    assert without and all(index >= 200 * number for number, index in enumerate(without, 1))


def test_depth_zero_is_its_own_baseline():
    assert Engine("uniform", pin=0).run(20).measured == 1


def test_a_machine_that_slows_down_does_not_look_like_a_loss():
    engine = Engine("uniform", pin=3).run(450)
    engine.slowdown = 2.0
    assert engine.run(100).measured == pytest.approx(engine.true, rel=0.1)


def test_a_new_pin_is_judged_at_once_by_the_baselines_from_before():
    engine = Engine("uniform", token=0.002, pin=1).run(450)
    engine.policy = DepthPolicy(16)
    assert engine.run(2).run(50).measured == pytest.approx(engine.true, rel=0.1)
    assert engine.true < 0.4


def test_a_baseline_serves_similar_loads_and_no_others():
    engine = Engine("lookup", requests=5, token=0.002, pin=16).run(250)
    engine.requests = 8
    assert engine.run(2).run(50).measured == pytest.approx(engine.true, rel=0.1)
    engine.requests = 40
    assert engine.run(50).totals.compared_steps == 0


def test_one_slow_baseline_does_not_flatter_a_lane():
    engine = Engine("lookup", requests=4, pin=3).run(199)
    engine.slowdown = 5.0
    engine.run(4)
    engine.slowdown = 1.0
    assert engine.run(450).run(100).measured == pytest.approx(engine.true, rel=0.1)


def test_a_first_baseline_that_compiled_gives_no_speedup_rather_than_a_false_one():
    engine = Engine("lookup", requests=4, pin=0).run(1)
    engine.slowdown = 4.0
    engine.policy = DepthPolicy(3)
    engine.run(1)
    engine.slowdown = 1.0
    assert engine.run(100).totals.compared_steps == 0
    assert engine.run(110).run(50).measured == pytest.approx(engine.true, rel=0.1)


def test_baselines_from_before_any_draft_allow_for_a_slowdown_too():
    engine = Engine("lookup", requests=4, pin=0).run(20)
    engine.policy = DepthPolicy(3)
    engine.run(10)
    engine.slowdown = 2.0
    assert engine.run(100).measured == pytest.approx(engine.true, rel=0.1)


def test_a_lookup_rests_at_depth_zero_and_wakes_when_it_would_pay():
    engine = Engine("lookup", chance=0.02).run(400).run(300)
    assert engine.usual_depth() == 0 and engine.true > 0.96
    engine.chance = 0.95
    assert engine.run(100).true > 1.2
    assert engine.run(400).run(100).true > 2


def test_steps_with_an_opt_out_teach_nothing_about_those_without():
    engine = Engine("uniform", token=0.0001)
    depth = engine.run(400).run(100).usual_depth()
    estimates = engine.governor.state().estimates
    engine.opted_out, engine.off_graph = 1, 0.05
    assert depth >= 3 and engine.run(600).run(100).usual_depth() == 0
    engine.opted_out = 0
    engine.run(1)
    seconds = [each.step_seconds for each in engine.governor.state().estimates]
    assert seconds == [each.step_seconds for each in estimates]
    assert engine.run(50).usual_depth() >= 3


def test_the_requests_that_opted_out_count_against_a_depth():
    engine = Engine("uniform", requests=16, chance=0.6, token=0.0)
    assert engine.run(300).run(100).usual_depth() >= 3
    engine.opted_out = 15
    assert engine.run(600).run(200).usual_depth() <= 1
