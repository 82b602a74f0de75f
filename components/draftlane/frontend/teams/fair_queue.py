"""Which waiting request goes next, and to which lane. Pure.

Priority comes first. Within one, this is start-time fair queueing by tokens: the team that has had the fewest
for its share goes next, and a team that was idle gets no credit for that. Sheng et al. call it a virtual
token counter (arXiv 2401.00588).
"""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from operator import attrgetter

from draftlane.frontend.teams.room import Room
from draftlane.frontend.teams.team import Team

_order = attrgetter("priority", "arrived")


@dataclass(eq=False, slots=True)
class Ticket:
    team: Team
    lanes: tuple[str, ...]
    """The addresses of those that it would take, the best first."""
    priority: int
    arrived: float
    choices: int
    prompt_bytes: int
    lane: str | None = None
    """Set once it is admitted."""
    has_started: bool = False


class FairQueue:
    def __init__(self) -> None:
        self.rooms: defaultdict[str, Room] = defaultdict(Room)
        """By lane address."""
        self._lines: dict[tuple[str, tuple[str, ...]], list[Ticket]] = {}
        """By team and lanes, so that a request for a full lane holds up none for another."""
        self._service: defaultdict[tuple[str, str], float] = defaultdict(float)
        """By lane and team: its tokens over its share."""
        self._clock: defaultdict[tuple[str, int], float] = defaultdict(float)
        """By lane and the team's priority: the service of the team that was last admitted."""

    def waiting(self) -> Iterator[tuple[Ticket, int]]:
        """The first of each line, and the line's length."""
        return ((line[0], len(line)) for line in self._lines.values())

    def newest_of(self, team: str) -> Ticket | None:
        """The one of its waiting requests that would go last."""
        lasts = (line[-1] for (name, _), line in self._lines.items() if name == team)
        return max(lasts, key=_order, default=None)

    def add(self, ticket: Ticket) -> None:
        insort(self._lines.setdefault((ticket.team.name, ticket.lanes), []), ticket, key=_order)

    def admit_next(self, is_held: Callable[[Team], bool]) -> Ticket | None:
        """Charge it before the next call."""
        heads = ((first, self._open_lane(first)) for first, _ in self.waiting() if not is_held(first.team))
        ready = [(first, lane) for first, lane in heads if lane is not None]
        if not ready:
            return None
        ticket, lane = min(ready, key=lambda each: (each[0].priority, self._start(*each), each[0].arrived))
        self._leave_line(ticket)
        start = self._start(ticket, lane)
        self._service[lane, ticket.team.name] = self._clock[lane, ticket.team.priority] = start
        ticket.lane, room = lane, self.rooms[lane]
        room.choices += ticket.choices
        room.unstarted += ticket.choices
        room.unstarted_bytes += ticket.prompt_bytes
        return ticket

    def charge(self, ticket: Ticket, tokens: int) -> None:
        if ticket.lane is not None:
            self._service[ticket.lane, ticket.team.name] += tokens / ticket.team.share

    def on_first_token(self, ticket: Ticket) -> None:
        if not ticket.has_started:
            ticket.has_started, room = True, self._room_of(ticket)
            room.unstarted -= ticket.choices
            room.unstarted_bytes -= ticket.prompt_bytes

    def remove(self, ticket: Ticket) -> None:
        if ticket.lane is None:
            self._leave_line(ticket)
        else:
            self.on_first_token(ticket)
            self._room_of(ticket).choices -= ticket.choices

    def _open_lane(self, ticket: Ticket) -> str | None:
        return next((lane for lane in ticket.lanes if self.rooms[lane].is_open), None)

    def _room_of(self, ticket: Ticket) -> Room:
        assert ticket.lane is not None
        return self.rooms[ticket.lane]

    def _start(self, ticket: Ticket, lane: str) -> float:
        return max(self._service[lane, ticket.team.name], self._clock[lane, ticket.team.priority])

    def _leave_line(self, ticket: Ticket) -> None:
        line = self._lines[ticket.team.name, ticket.lanes]
        del line[line.index(ticket, bisect_left(line, _order(ticket), key=_order))]
        if not line:
            del self._lines[ticket.team.name, ticket.lanes]
