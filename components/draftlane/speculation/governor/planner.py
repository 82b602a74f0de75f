"""The depth policy where the n-gram drafter runs, alone or with a model drafter as one of its sources.

The bandit chooses how deep the model drafts. The planner measures what a verified token and a wait for the
host cost, sets the price at which drafts end, and picks the `Fit` that should give most tokens a second.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from draftlane.speculation.depth import DepthEstimate, DepthPolicy, GovernorState
from draftlane.speculation.governor.acceptance import Acceptance
from draftlane.speculation.governor.bandit import DepthBandit
from draftlane.speculation.governor.base import SAMPLE, Step
from draftlane.speculation.governor.forecast import Forecast
from draftlane.speculation.governor.load import Load
from draftlane.speculation.governor.modes import EngineTraits, Mode, depth_limit
from draftlane.speculation.governor.plan import MAX_CUT_WIDTH, DraftReport, Fit, Plan, padded_widths
from draftlane.speculation.governor.roster import RESTING_SAMPLE
from draftlane.speculation.governor.token_cost import Prices, TokenCost

LEAST_PRICE = 0.005
"""Noise can make a token look free, and then any guess would be verified."""
PRIOR_PRICE = 0.15
PRIOR_WIDTH = 3
"""Until steps have been timed. On an H100 a token adds 0.3% to the step of an 8B model (arXiv 2601.11580)."""
TOKEN_MARKUP = 1.2
"""A token's cost is certain, but a request's share of a step is saved only if others fill it."""
PLACEHOLDER_SHARE = 0.25
"""Of a step's token budget. The scheduler counts every placeholder against it, and prompts need the rest."""
WINDOW = 16
"""Steps over which the reported depth, and the share of steps that are the engine's own, are averaged."""
RESTING_SHARE = 0.9
GLANCE_EVERY = 4
"""While resting, only one step in this many is planned and drafted for."""


class DraftPlanner:
    def __init__(self, engine: EngineTraits, depths: Sequence[int], start_depth: int) -> None:
        """`depths` are the model drafter's. Without one, they are those to show estimates for."""
        self._engine, self._depths = engine, tuple(sorted(depths))
        self._bandit = None if engine.free_drafts else DepthBandit(depths, start_depth)
        self._ceiling = max(engine.ngram.max_depth if engine.ngram else 0, *depths)
        self._cost, self._forecast = TokenCost(), Forecast(self._ceiling)
        self._acceptance = Acceptance(self._ceiling)
        self._load, self._model_depth = Load(1, 0), 0
        self._can_cut = not engine.asynchronous
        self._mean_depth = self._drafted_share = self._own_share = 0.0
        self._chains = self._chains_begun_right = self._own_steps = 0

    @property
    def is_resting(self) -> bool:
        """Drafts have not paid for a while, so the drafter need follow only a few requests."""
        return self._own_share > RESTING_SHARE

    def choose(self, load: Load, policy: DepthPolicy, engine_depth: int) -> int:
        self._load = load
        self._model_depth = self._bandit.choose(load, policy) if self._bandit else 0
        return self._model_depth

    def plan(self, policy: DepthPolicy) -> Plan:
        """For the drafts that follow the last `choose`. Call it once a step.

        Beside a model drafter the policy is about the model's depth, except that 0 stops both drafters.
        """
        limit, is_pinned = depth_limit(policy, self._ceiling), policy.depth is not None
        if not limit or (self.is_resting and self._own_steps % GLANCE_EVERY and not is_pinned):
            plan = Plan(Fit.OWN, self._model_depth if limit else 0)
        else:
            plan = self._best_plan(self._ceiling if self._bandit else limit, is_pinned=is_pinned)
        self._own_steps = self._own_steps + 1 if plan.fit is Fit.OWN else 0
        self._own_share += ((plan.fit is Fit.OWN) - self._own_share) / WINDOW
        return plan

    def _best_plan(self, limit: int, *, is_pinned: bool) -> Plan:
        batch_size = self._load.batch_size
        must_draft = is_pinned and not self._bandit
        prices = self._cost.optimistic_prices(self._load, self._model_depth)
        if prices is None or not self._cost.is_settled:
            price = 0.0 if must_draft else PRIOR_PRICE
            if self._can_cut:
                return Plan(Fit.CUT, self._cut_width(limit), limit, price)
            width = limit if must_draft else max(PRIOR_WIDTH, self._model_depth)
            return Plan(Fit.PADDED, min(width, limit, self._room(share=1)), limit, price)

        request_step = prices.step / batch_size
        price = max(prices.token / request_step, LEAST_PRICE) * (TOKEN_MARKUP if batch_size > 1 else 1)
        if must_draft:
            price = 0.0
        elif not self._can_cut:
            price = LEAST_PRICE  # Padding costs what a guess does.
        if not is_pinned and not self._bandit and self._cost.wants_baseline(self._load):
            return Plan(Fit.OWN, 0, limit, price)

        rates = self._rates(prices, limit)
        # Without overlap, the drafts of a small batch are made in any case, to see whether they would pay.
        if must_draft or (not self._engine.asynchronous and batch_size <= RESTING_SAMPLE):
            del rates[Fit.OWN, self._model_depth]
        fit, width = max(rates, key=rates.__getitem__)
        # Where the device has waited for the drafts, or a model has made some, entering is paid for already.
        is_optional = not (self._engine.asynchronous or self._model_depth or must_draft)
        return Plan(fit, width, limit, price, prices.entry / request_step if is_optional else 0.0)

    def _rates(self, prices: Prices, limit: int) -> dict[tuple[Fit, int], float]:
        """A request's tokens a second, for each fit and width that the engine can run."""
        load, depth = self._load, self._model_depth
        drafting = load.batch_size - load.opted_out
        share, length, tokens = self._forecast.drafts()
        waiting = self._forecast.drafting_seconds(drafting)

        def rate(tokens: float, seconds: float) -> float:
            return (load.opted_out + drafting * tokens) / seconds

        rates = {(Fit.OWN, depth): rate(self._model_tokens(), prices.seconds(drafting * depth))}
        if self._can_cut:
            width = self._cut_width(limit)
            seconds = prices.step + share * prices.entry + drafting * min(length, width) * prices.token
            rates[Fit.CUT, width] = rate(
                tokens[width], seconds + waiting + self._forecast.preparing_seconds()
            )
        if self._engine.asynchronous and not (load.opted_out and self._can_cut):
            room = min(limit, self._room(share=1))
            for width in {min(width, room) for width in (*padded_widths(self._ceiling), depth) if width}:
                rates[Fit.PADDED, width] = rate(tokens[width], prices.seconds(drafting * width) + waiting)
        return rates

    def _model_tokens(self) -> float:
        return 1 + self._bandit.expected_accepted(self._model_depth) if self._bandit else 1.0

    def _cut_width(self, limit: int) -> int:
        if self._engine.full_graphs:
            limit = min(limit, max(MAX_CUT_WIDTH, self._model_depth))
        if self._engine.asynchronous:
            limit = min(limit, max(self._room(PLACEHOLDER_SHARE), self._model_depth, 1))
        return min(limit, self._room(share=1))

    def _room(self, share: float) -> int:
        """The widest draft with which the whole batch takes that share of a step's tokens."""
        return max(math.floor(share * self._engine.token_budget / self._load.batch_size) - 1, 0)

    def observe(self, step: Step) -> None:
        report = step.report or DraftReport(can_cut=self._can_cut)
        self._can_cut = report.can_cut
        self._forecast.observe(report)
        seconds = step.seconds
        if seconds is not None:
            seconds -= min(report.idle_seconds, (seconds - step.prefill_seconds) / 2)
            self._cost.observe(step.load, step.verified, step.depth, seconds, step.prefill_seconds)
        if self._bandit:
            self._teach(self._bandit, step, seconds, report)
        if step.verified:
            self._acceptance.observe(*step.acceptance_sample())
        batch_size = step.load.batch_size
        self._mean_depth += (sum(step.drafted.values()) / batch_size - self._mean_depth) / WINDOW
        self._drafted_share += (len(step.drafted) / batch_size - self._drafted_share) / WINDOW

    def _teach(self, bandit: DepthBandit, step: Step, seconds: float | None, report: DraftReport) -> None:
        """The bandit compares the model's depths, so it hears how the model would have done alone."""
        if seconds is not None and (prices := self._cost.prices(step.load, step.depth)):
            beyond = step.verified - step.depth * (step.load.batch_size - step.load.opted_out)
            seconds -= min(prices.token * beyond, 0.9 * (seconds - step.prefill_seconds))
        tried, right = report.chains
        self._chains += len(tried)
        self._chains_begun_right += len(right) - right.count(0)
        *_, tokens = self._forecast.drafts()
        bandit.free_tokens = max(float(tokens[-1]) - self._model_tokens(), 0.0) * (1 - self._own_share)
        bandit.observe(
            step.load,
            step.depth,
            seconds,
            tried[:SAMPLE],
            right[:SAMPLE],
            step.prefill_seconds,
            is_partial=True,
        )

    def state(self) -> GovernorState:
        if self._bandit:
            return replace(self._bandit.state(self._load), chains=(self._chains, self._chains_begun_right))
        survival, prices = self._acceptance.by_position(), self._cost.prices(self._load, 0)
        return GovernorState(
            mode=Mode.PER_REQUEST,
            depth=self._mean_depth,
            ceiling=self._ceiling,
            batch_size=self._load.batch_size,
            acceptance=survival,
            estimates=tuple(self._estimate(depth, survival[:depth], prices) for depth in self._depths),
        )

    def _estimate(self, depth: int, survival: Sequence[float | None], prices: Prices | None) -> DepthEstimate:
        """What it would expect if the requests that draft now all drafted to this depth."""
        tokens = None
        if None not in survival:
            tokens = 1 + self._drafted_share * sum(share or 0 for share in survival)
        verified = self._drafted_share * self._load.batch_size * depth
        return DepthEstimate(depth, tokens, prices.seconds(verified) if prices else None)
