"""Holds each request in the frontend until a lane has room for it, and tells the fleet what waits."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from uuid import uuid4

from draftlane.cluster.bus import Bus
from draftlane.cluster.messages import REPORT_SECONDS
from draftlane.cluster.queues import BACKLOGS, QUEUES, Backlog, QueueReport, TeamUsage
from draftlane.frontend.http.errors import ApiError
from draftlane.frontend.registry import LaneRegistry
from draftlane.frontend.teams.fair_queue import FairQueue, Ticket
from draftlane.frontend.teams.ledger import Ledger
from draftlane.frontend.teams.team import Team

TICK_SECONDS = 0.1
BYTES_PER_TOKEN = 4
ADVANCE_TOKENS = 64
"""For each choice. This and its prompt are charged as a request is admitted, and set right at its end."""


@dataclass(eq=False, slots=True)
class Turn:
    """A request's time in a lane."""

    ticket: Ticket
    _admission: "Admission"
    has_waited: asyncio.Event
    tokens: int = 0
    charged: int = 0
    refusal: ApiError | None = None

    @property
    def lane(self) -> str:
        assert self.ticket.lane is not None
        return self.ticket.lane

    def count(self, total: int) -> None:
        """With all the tokens that it has used, its prompts included."""
        self.tokens = total
        if total > self.charged:
            self._admission.charge(self, total)

    def on_output(self) -> None:
        if not self.ticket.has_started:
            self._admission.on_first_token(self)


class Admission:
    def __init__(self, bus: Bus, registry: LaneRegistry, teams: Callable[[], Iterable[Team]]) -> None:
        self._bus, self._registry, self._teams = bus, registry, teams
        self._id = uuid4().hex
        self._queue, self.ledger = FairQueue(), Ledger()
        self._waiting: dict[Ticket, Turn] = {}

    @contextmanager
    def in_flight(self, team: Team) -> Iterator[None]:
        """From a request's headers to its end. Raises a 429 if the team is at one of its limits."""
        self.ledger.check(team)
        usage = self.ledger.own[team.name]
        usage.in_flight += 1
        try:
            yield
        finally:
            usage.in_flight -= 1

    @asynccontextmanager
    async def turn(self, ticket: Ticket) -> AsyncIterator[Turn]:
        """Waits until `ticket.lane` is set."""
        usage = self.ledger.own[ticket.team.name]
        turn = self._waiting[ticket] = Turn(ticket, self, asyncio.Event())
        usage.waiting += 1
        self._queue.add(ticket)
        try:
            self._admit()
            await turn.has_waited.wait()
            if turn.refusal:
                raise turn.refusal
            yield turn
        finally:
            if self._waiting.pop(ticket, None):
                usage.waiting -= 1
            self.charge(turn, turn.tokens)
            usage.requests += ticket.has_started
            usage.tokens += turn.tokens
            if not turn.refusal:
                self._queue.remove(ticket)
            self._admit()

    def shed(self, team: str, refusal: ApiError) -> None:
        """Refuses that team's newest waiting request, if it has one."""
        if ticket := self._queue.newest_of(team):
            self._queue.remove(ticket)
            self._end_wait(ticket).refusal = refusal

    def charge(self, turn: Turn, total: int) -> None:
        self._queue.charge(turn.ticket, total - turn.charged)
        self.ledger.charge(turn.ticket.team, total - turn.charged)
        turn.charged = total

    def on_first_token(self, turn: Turn) -> None:
        self._queue.on_first_token(turn.ticket)
        self._admit()

    def usage(self) -> dict[str, TeamUsage]:
        """By team, over all frontends."""
        names = {*self.ledger.own, *(name for report in self.ledger.others for name in report.teams)}
        return {name: self.ledger.total(name) for name in sorted(names)}

    async def run(self) -> None:
        await self._bus.subscribe(QUEUES, self._on_report)
        sent: dict[str, tuple[bytes, float]] = {}
        while True:
            now = time.monotonic()
            self.ledger.advance(self._teams(), now)
            self._update_rooms()
            self._admit()
            choices = {address: room.choices for address, room in self._queue.rooms.items() if room.choices}
            report = QueueReport(frontend=self._id, teams=self.ledger.own, choices=choices)
            backlog = Backlog(frontend=self._id, by_worker=self._backlog())
            for subject, data in ((QUEUES, report.encode()), (BACKLOGS, backlog.encode())):
                before, sent_at = sent.get(subject, (b"", now))
                if data != before or now - sent_at > 2 * REPORT_SECONDS:
                    sent[subject] = data, now
                    await self._bus.publish(subject, data)
            await asyncio.sleep(TICK_SECONDS)

    def _admit(self) -> None:
        while ticket := self._queue.admit_next(lambda team: self.ledger.seconds_in_debt(team) > 0):
            advance = ticket.prompt_bytes // BYTES_PER_TOKEN + ticket.choices * ADVANCE_TOKENS
            self.charge(self._end_wait(ticket), advance)

    def _end_wait(self, ticket: Ticket) -> Turn:
        turn = self._waiting.pop(ticket)
        self.ledger.own[ticket.team.name].waiting -= 1
        turn.has_waited.set()
        return turn

    def _on_report(self, data: bytes) -> None:
        report = QueueReport.model_validate_json(data)
        if report.frontend != self._id:
            self.ledger.on_report(report, time.monotonic())

    def _update_rooms(self) -> None:
        reports = self._registry.reports()
        for address in {*reports, *self._queue.rooms}:
            others = [each.choices[address] for each in self.ledger.others if address in each.choices]
            workers = reports.get(address, [])
            prefill_workers = self._registry.prefill_workers_of(workers[0].lane) if workers else []
            self._queue.rooms[address].update(workers, len(prefill_workers), others)

    def _backlog(self) -> dict[str, int]:
        """If a split lane has free slots, it is prefill that holds its requests up."""
        by_lane: Counter[str] = Counter()
        for first, count in self._queue.waiting():
            if not self.ledger.seconds_in_debt(first.team):  # More workers would not help it.
                by_lane[first.lanes[0]] += count
        backlog: Counter[str] = Counter()
        for address, reports in self._registry.reports().items():
            workers = sorted(report.worker for report in reports)
            if self._queue.rooms[address].has_free_slots:
                workers = self._registry.prefill_workers_of(reports[0].lane) or workers
            each, rest = divmod(by_lane[address], len(workers))
            backlog += Counter({worker: each + (place < rest) for place, worker in enumerate(workers)})
        return backlog
