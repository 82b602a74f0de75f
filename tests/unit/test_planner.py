"""The planner against a simulated engine, whose drafter knows the chance of each of its tokens."""

import random
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from draftlane.speculation.depth import DepthPolicy
from draftlane.speculation.governor.base import Step
from draftlane.speculation.governor.load import Load
from draftlane.speculation.governor.modes import EngineTraits, candidate_depths
from draftlane.speculation.governor.plan import ChainOutcomes, DraftReport, Fit, Outlook
from draftlane.speculation.governor.planner import DraftPlanner
from draftlane.speculation.governor.roster import RESTING_SAMPLE, Roster
from draftlane.speculation.governor.token_cost import TokenCost
from draftlane.speculation.methods import NgramConfig

CEILING = 32
H100 = {"step": 0.0065, "token": 2e-5, "preparing": 0.001, "drafting": 1e-5, "asynchronous": True}
CPU = {"step": 0.02, "token": 0.0005}


@dataclass
class Engine:
    """Times are in seconds. `chances` has, for each request, the chance that a drafted token is right."""

    chances: list[float]
    step: float
    token: float
    entry: float = 0.0
    preparing: float = 0.0
    drafting: float = 0.0
    asynchronous: bool = False
    can_cut: bool = True
    model_chance: float | None = None
    policy: DepthPolicy = field(default_factory=DepthPolicy)
    seed: int = 0

    def __post_init__(self):
        has_model = self.model_chance is not None
        traits = EngineTraits(
            free_drafts=not has_model,
            asynchronous=self.asynchronous,
            full_graphs=self.asynchronous,
            ngram=NgramConfig(max_depth=CEILING),
        )
        self.planner = DraftPlanner(traits, candidate_depths(7 if has_model else CEILING, 3), 3)
        self.rng = random.Random(self.seed)

    def run(self, steps, stall=0.0):
        self.plans, self.tokens, self.seconds = [], 0, 0.0
        for _ in range(steps):
            self._step(stall)
        return self

    @property
    def usual_fit(self):
        return Counter(plan.fit for plan in self.plans).most_common(1)[0][0]

    @property
    def speedup(self):
        plain = len(self.chances) / (self.step + self.token * len(self.chances))
        return self.tokens / self.seconds / plain

    def _step(self, stall):
        names, load = list(map(str, range(len(self.chances)))), Load(len(self.chances), 500)
        depth = self.planner.choose(load, self.policy, 0)
        plan = self.planner.plan(self.policy)
        chances = np.repeat(np.array(self.chances)[:, None], plan.limit, axis=1)
        chances[:, :depth] = np.maximum(chances[:, :depth], self.model_chance or 0)
        survival = chances.cumprod(axis=1)
        survival[survival <= 1.3 * plan.price] = 0
        if survival.sum() - plan.price * np.count_nonzero(survival) < plan.entry:
            survival[:] = 0
        lengths = np.count_nonzero(survival, axis=1)
        report = DraftReport(
            outlook=Outlook(survival.mean(axis=0), lengths.mean(), len(names)) if plan.limit else None,
            can_cut=self.can_cut,
            drafting_seconds=self.drafting * len(names),
            preparing_seconds=self.preparing,
        )
        lengths = lengths.clip(max=plan.width)
        if plan.fit is Fit.OWN:
            lengths[:], chances = depth, np.full((len(names), depth), self.model_chance)
        else:
            report.idle_seconds = report.drafting_seconds + self.preparing * (plan.fit is Fit.CUT)
        if depth:
            right = [self._hits([self.model_chance] * depth) for _ in names]
            report.chains = ChainOutcomes([min(each + 1, depth) for each in right], right)
        verified = int(lengths.sum()) if plan.fit is Fit.CUT else plan.width * len(names)
        seconds = self.step * (1 + 0.04 * depth) + self.entry * (verified > 0) + report.idle_seconds
        seconds += self.token * (len(names) + verified)
        sampled = [[0] * (1 + self._hits(row[:length])) for row, length in zip(chances, lengths, strict=True)]
        drafted = {name: int(length) for name, length in zip(names, lengths, strict=True) if length}
        measured = seconds * self.rng.gauss(1, 0.02) + stall
        self.planner.observe(Step(load, depth, measured, names, sampled, drafted, verified, report=report))
        self.plans.append(plan)
        self.tokens, self.seconds = self.tokens + sum(map(len, sampled)), self.seconds + seconds

    def _hits(self, chances):
        return next((at for at, chance in enumerate(chances) if self.rng.random() >= chance), len(chances))


def test_a_small_batch_is_padded_so_that_the_device_waits_for_drafting_alone():
    engine = Engine([0.9, 0.4], **H100).run(100).run(200)
    assert engine.usual_fit is Fit.PADDED
    assert engine.speedup > 4


def test_a_large_batch_of_unequal_drafts_is_cut():
    engine = Engine([0.97, 0.1, 0.1, 0.1] * 32, **H100).run(100).run(100)
    assert engine.usual_fit is Fit.CUT
    assert engine.speedup > 1.5


def test_an_engine_that_cannot_cut_is_never_asked_to():
    engine = Engine([0.97, 0.1] * 32, **H100, can_cut=False).run(200)
    assert Fit.CUT not in {plan.fit for plan in engine.plans}
    assert engine.speedup > 1.5


def test_drafts_that_do_not_repay_the_wait_give_way_to_the_engines_own_steps_until_they_do():
    engine = Engine([0.1] * 256, **H100).run(150).run(200)
    assert engine.usual_fit is Fit.OWN and engine.planner.is_resting
    assert engine.speedup > 0.97
    assert sum(plan.limit > 0 for plan in engine.plans) < 0.4 * len(engine.plans)
    engine.chances = [0.95] * 256
    assert engine.run(32).run(30).speedup > 1.3
    assert not engine.planner.is_resting


def test_a_model_drafts_alone_where_lookups_add_too_little_for_the_wait():
    engine = Engine([0.0] * 64, **H100 | {"drafting": 5e-5}, model_chance=0.7).run(200).run(100)
    assert engine.usual_fit is Fit.OWN
    assert engine.speedup > 1.5


def test_a_useless_model_is_rested_while_the_lookups_go_on():
    engine = Engine([0.8], **H100, model_chance=0.0).run(600).run(100)
    assert engine.planner.state().depth == 0
    assert engine.speedup > 3
    drafts, begun_right = engine.planner.state().chains
    assert drafts > 0 == begun_right


@pytest.mark.parametrize("batch_size", [1, 256, 1024, 4096])
def test_placeholders_leave_room_for_the_whole_batch(batch_size):
    engine = Engine([0.99] * batch_size, **H100 | {"token": 0.0, "drafting": 0.0}).run(12)
    assert 0 < batch_size * (1 + max(plan.width for plan in engine.plans)) <= EngineTraits.token_budget


def test_weak_drafts_are_dropped_when_verifying_at_all_is_dear():
    assert Engine([0.35] * 2, **CPU).run(300).run(300).speedup > 1.2
    assert Engine([0.35] * 2, **CPU, entry=0.05).run(300).run(300).speedup > 0.93


@pytest.mark.parametrize("entry", [0.02, 0.5])
def test_a_cliff_in_the_cost_is_not_taken_for_stalls(entry):
    engine = Engine([0.3], **CPU).run(100)
    engine.entry = entry
    assert engine.run(300).run(600).speedup > 0.85


def test_a_price_that_stopped_all_drafting_is_tried_again():
    engine = Engine([0.7], **CPU, entry=0.3).run(1000)
    engine.entry = 0.0
    assert engine.run(400).run(100).speedup > 2


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    machine=st.sampled_from([CPU, H100]),
    batch_size=st.sampled_from([1, 4]),
    chance=st.sampled_from([0.3, 0.6, 0.9]),
    bursts=st.lists(
        st.tuples(st.integers(0, 150), st.integers(1, 12), st.floats(0.01, 5)), min_size=1, max_size=3
    ),
)
def test_drafting_recovers_from_stalls_within_32_steps(machine, batch_size, chance, bursts):
    """A burst may hit the very first steps, as compiling does. Afterwards the requests begin to copy."""
    calm, stalled = (Engine([chance] * batch_size, **machine) for _ in range(2))
    for steps_before, steps, stall in bursts:
        calm.run(steps_before + steps)
        stalled.run(steps_before).run(steps, stall)
    for engine in (calm, stalled):
        engine.chances = [0.9] * batch_size
        engine.run(32).rng.seed(1)
        engine.run(100)
    assert stalled.speedup > 0.8 * calm.speedup


def test_four_slow_steps_leave_the_price_of_a_token_as_it_was():
    cost, load, rng = TokenCost(), Load(1, 100), random.Random(0)
    steps = [(index % 3, 0.0) for index in range(150)] + [(1, 0.1)] * 3 + [(2, 0.1), (0, 0.0)]
    for verified, stall in [*steps, *[(0, 0.0)] * 30, (1, 0.0)]:
        cost.observe(load, verified, 0, (0.02 + 0.0005 * verified) * rng.gauss(1, 0.02) + stall)
    prices = cost.prices(load, 0)
    assert prices.step == pytest.approx(0.02, rel=0.05)
    assert prices.seconds(4) == pytest.approx(0.022, rel=0.1)


limits = st.none() | st.integers(0, 40)


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.sampled_from([CPU, H100]), st.lists(st.tuples(limits, limits), min_size=1, max_size=4))
def test_every_plan_obeys_the_policy(machine, policies):
    engine = Engine([0.9, 0.2], **machine)
    for pin, cap in policies:
        engine.policy = DepthPolicy(pin, cap)
        deepest = min(limit for limit in (pin, cap, CEILING) if limit is not None)
        for plan in engine.run(12).plans:
            assert plan.width <= deepest
            assert pin is None or (plan.fit is Fit.OWN) == (deepest == 0)


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.tuples(st.sets(st.integers(0, 40)), st.sets(st.integers(0, 40)), st.booleans())))
def test_the_roster_and_the_drafter_agree_on_who_is_followed(steps):
    roster, running, followed = Roster(), set(), set()
    for arrivals, departures, is_resting in [*steps, *[(set(), set(), False)] * 2]:
        for request_id in departures:
            roster.leave(request_id)
        for request_id in arrivals:
            roster.arrive(request_id)
        running = running - departures | arrivals
        joining, gone = roster.changes(is_resting=is_resting)
        followed = (followed | set(joining)) - set(gone)
        assert followed == {request_id for request_id in running if request_id in roster}
        assert not is_resting or len(followed) == min(len(running), RESTING_SAMPLE)
    assert followed == running
