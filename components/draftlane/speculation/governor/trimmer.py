"""A depth for each request: cuts every draft to the length that finishes that request soonest.

A request owes an equal share of the step's fixed cost, and the whole cost of its own draft. Its best depth
then depends only on its standing, so the work per request is a look-up in a table that is remade now and
then. Keep the loop over requests lean: it runs between steps, while the accelerator waits.
"""

from collections.abc import Sequence
from itertools import compress

from draftlane.speculation.depth import DepthEstimate
from draftlane.speculation.governor.load import Load
from draftlane.speculation.governor.payoff import best_depths
from draftlane.speculation.governor.streaks import NEWCOMER, STANDINGS, Score, Streaks
from draftlane.speculation.governor.token_cost import TokenCost

REPLAN = 32
"""Steps between one table and the next, or more in a large batch. A change of load remakes it at once."""
SCORES_PER_STEP = 8
"""Large batches teach no faster than this, which bounds the time spent learning."""
SETTLING = 4
"""Drafts stay within the start depth until this many steps that verified something have been timed."""
CAUTION = 1.2
"""A markup on tokens: their cost is certain, but a step saved counts only if others fill it."""

NO_DRAFT: list[int] = []
"""Shared, to spare an allocation per request. Never edit it."""


class _Track:
    __slots__ = ("depth", "first_cut", "room", "standing", "whole")

    def __init__(self, max_tokens: int) -> None:
        self.standing = NEWCOMER
        self.depth = 0
        """Of the draft that is being verified."""
        self.first_cut: int | None = None
        """The token that came next in that draft."""
        self.whole = False
        """There is a draft, and no next token to check it further by."""
        self.room = max_tokens - 1
        """Any more draft tokens than this would be lost to `max_tokens`."""


class Trimmer:
    def __init__(self, ceiling: int, start_depth: int, *, sees_drafts: bool) -> None:
        """Without `sees_drafts`, drafts are placeholders, and only what is verified can be scored."""
        self.cost = TokenCost()
        self._streaks = Streaks(ceiling)
        self._start_depth = start_depth
        self._sees_drafts = sees_drafts
        self._tracks: dict[str, _Track] = {}
        self._scores: list[Score] = []
        self._score_allowance = 0
        self._drafted_share = 1.0

        self._planned_for: tuple[object, ...] = ()
        self._plan_age = 0
        self._depths = [0] * STANDINGS
        self._savings = [0.0] * STANDINGS
        self._entry = 0.0
        self._abstain = False

    def admit(self, request_id: str, max_tokens: int) -> None:
        """A request that was not admitted gets no drafts, and teaches nothing."""
        self._tracks[request_id] = _Track(max_tokens)

    def release(self, request_id: str) -> None:
        self._tracks.pop(request_id, None)

    def plan(self, load: Load, drafter_depth: int, limit: int, *, pinned: bool) -> None:
        """Remakes the table if it is stale. Call it once a step, before `trim`."""
        self._abstain = self._sees_drafts and not pinned and self.cost.wants_baseline(load)
        knowledge = (self.cost.timings(load).bit_length(), self.cost.abstained // REPLAN)
        situation = (self.cost.cell(load), drafter_depth, limit, pinned, knowledge)
        self._plan_age += 1
        if situation == self._planned_for and self._plan_age < max(REPLAN, load.batch_size // 2):
            return
        self._planned_for, self._plan_age = situation, 0
        self._streaks.learn(self._scores)
        self._scores.clear()

        prices = self.cost.tempting_prices(load, drafter_depth)
        if not pinned and (prices is None or self.cost.verifications < SETTLING):
            limit, prices = min(limit, max(1, self._start_depth)), None
        if prices is None or pinned or limit == 0:
            self._depths, self._entry = [limit] * STANDINGS, 0.0
            return

        share = prices.step / load.batch_size
        entry, token = prices.entry / prices.step, CAUTION * prices.token / share
        depths, savings = best_depths(self._streaks, entry, token, limit)
        self._depths = depths if self._sees_drafts else [max(1, depth) for depth in depths]
        self._savings = (savings * share).tolist()
        self._entry = prices.entry if self._sees_drafts else 0.0

    def trim(
        self, request_ids: Sequence[str], sampled: Sequence[Sequence[int]], drafts: Sequence[list[int]]
    ) -> list[list[int]]:
        """Scores each request's last draft by the tokens just `sampled`, and cuts its new one.

        The target's own token checks the first one that was cut off. So a request keeps its streak, and the
        table keeps learning, even at depth 0.
        """
        tracks = list(map(self._tracks.get, request_ids))
        self._score_allowance = min(self._score_allowance + SCORES_PER_STEP, SCORES_PER_STEP)
        if self._score_allowance > 0 and tracks:
            self._take_scores(tracks, sampled)

        after_hits, after_miss, depths = self._streaks.after_hits, self._streaks.after_miss, self._depths
        trimmed = []
        for track, tokens, draft in zip(tracks, sampled, drafts, strict=True):
            if track is None or not tokens:
                trimmed.append(draft[: depths[track.standing]] if track else NO_DRAFT)
                continue
            count = len(tokens)
            if count > track.depth and (tokens[-1] == track.first_cut or track.whole):
                track.standing = standing = after_hits[track.standing][count]
            else:
                track.standing = standing = after_miss[track.standing][count - 1]

            depth = depths[standing]
            track.room = room = track.room - count
            if depth > room:
                depth = max(room, 0)
            if len(draft) > depth:
                track.depth, track.first_cut, track.whole = depth, draft[depth], False
                trimmed.append(draft[:depth] if depth else NO_DRAFT)
            else:
                track.depth, track.first_cut, track.whole = len(draft), None, bool(draft)
                trimmed.append(draft)

        if not self._sees_drafts:
            for track in filter(None, tracks):
                track.first_cut, track.whole = None, track.depth > 0
        return trimmed if self._repay_entry(tracks, trimmed) else self._withdraw(tracks, trimmed)

    def _take_scores(self, tracks: Sequence[_Track | None], sampled: Sequence[Sequence[int]]) -> None:
        scores = []
        for track, tokens in zip(tracks, sampled, strict=True):
            if track and tokens and (track.whole or track.first_cut is not None):
                hit = len(tokens) > track.depth and tokens[-1] == track.first_cut
                unrefuted = len(tokens) > track.depth and track.whole
                scores.append((track.standing, len(tokens) - (not hit), not (hit or unrefuted)))
        self._scores += scores
        self._score_allowance -= len(tracks)
        self._drafted_share += (len(scores) / len(tracks) - self._drafted_share) / REPLAN

    def _repay_entry(self, tracks: Sequence[_Track | None], drafts: Sequence[list[int]]) -> bool:
        """A few weak drafts do not repay what verifying at all costs the whole batch."""
        if self._abstain:
            return False
        unpaid = self._entry
        for track in compress(tracks, drafts):
            unpaid -= self._savings[track.standing] if track else 0.0
            if unpaid <= 0:
                break
        return unpaid <= 0 or not self._entry

    def _withdraw(self, tracks: Sequence[_Track | None], drafts: Sequence[list[int]]) -> list[list[int]]:
        for track, draft in compress(zip(tracks, drafts, strict=True), drafts):
            if track:
                track.depth, track.first_cut, track.whole = 0, draft[0], False
        return [NO_DRAFT] * len(drafts)

    def acceptance(self) -> tuple[float, ...] | None:
        reach = self._streaks.typical_reach()
        return None if reach is None else tuple(reach.tolist())

    def estimates(self, load: Load, depths: Sequence[int]) -> tuple[DepthEstimate, ...]:
        """What it would expect if free drafts were all cut to one depth."""
        reach = self.acceptance()
        prices = self.cost.prices(load, drafter_depth=0)
        estimates = []
        for depth in depths:
            tokens = seconds = None
            if reach is not None:
                tokens = 1 + self._drafted_share * sum(reach[:depth])
            if prices is not None:
                verified = self._drafted_share * load.batch_size * depth
                seconds = prices.step + prices.entry * min(verified, 1) + prices.token * verified
            estimates.append(DepthEstimate(depth, tokens, seconds))
        return tuple(estimates)
