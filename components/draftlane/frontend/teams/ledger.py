"""What each team uses, over all frontends, and whether that is within its limits. Pure."""

import math
from collections import defaultdict
from collections.abc import Iterable

from draftlane.cluster.queues import QUEUE_SILENCE_SECONDS, QueueReport, TeamUsage
from draftlane.frontend.http.errors import ApiError
from draftlane.frontend.teams.team import Team


class Ledger:
    def __init__(self) -> None:
        self.own: defaultdict[str, TeamUsage] = defaultdict(TeamUsage)
        """By team."""
        self._others: dict[str, tuple[float, QueueReport]] = {}
        self._debt: dict[str, float] = {}
        """A token bucket for each team with `tokens_per_minute`. It drains at that rate."""
        self._drained_at: float | None = None

    @property
    def others(self) -> list[QueueReport]:
        return [report for _, report in self._others.values()]

    def total(self, name: str) -> TeamUsage:
        theirs = (report.teams[name] for report in self.others if name in report.teams)
        return sum(theirs, self.own.get(name, TeamUsage()))

    def on_report(self, report: QueueReport, now: float) -> None:
        """From another frontend."""
        _, before = self._others.get(report.frontend, (now, report))
        for name in self._debt.keys() & report.teams.keys():
            self._debt[name] += report.teams[name].charged - before.teams.get(name, TeamUsage()).charged
        self._others[report.frontend] = now, report

    def advance(self, teams: Iterable[Team], now: float) -> None:
        """Drains the buckets, and forgets the frontends that have fallen silent."""
        minutes, self._drained_at = (now - (self._drained_at or now)) / 60, now
        self._debt = {
            team.name: max(self._debt.get(team.name, 0) - minutes * team.tokens_per_minute, 0)
            for team in teams
            if team.tokens_per_minute
        }
        since = now - QUEUE_SILENCE_SECONDS
        self._others = {name: heard for name, heard in self._others.items() if heard[0] > since}

    def charge(self, team: Team, tokens: int) -> None:
        self.own[team.name].charged += tokens
        if team.name in self._debt:
            self._debt[team.name] += tokens

    def seconds_in_debt(self, team: Team) -> float:
        """Until it may start another request. A team can spend a minute's tokens at once."""
        if not team.tokens_per_minute:
            return 0
        return max(60 * (self._debt.get(team.name, 0) / team.tokens_per_minute - 1), 0)

    def check(self, team: Team) -> None:
        if team.max_requests and self.total(team.name).in_flight >= team.max_requests:
            message = f"This key has {team.max_requests} requests in flight, which is its `max_requests`."
            raise ApiError(429, f"{message} Try again when one has ended.", code="max_requests")
        if seconds := math.ceil(self.seconds_in_debt(team)):
            message = f"This key has used its `tokens_per_minute`, {team.tokens_per_minute}."
            error = ApiError(429, f"{message} Try again in {seconds} s.", code="tokens_per_minute")
            error.retry_after = seconds
            raise error
