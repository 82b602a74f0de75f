"""Which requests the n-gram drafter follows. While drafts do not pay, a few show when they will."""

from itertools import islice

RESTING_SAMPLE = 8
MAX_JOINING = 32
"""In one step. Each has part of its text indexed at once."""


class Roster:
    def __init__(self) -> None:
        self._followed: dict[str, None] = {}
        self._waiting: dict[str, None] = {}
        self._gone: list[str] = []

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._followed

    def arrive(self, request_id: str) -> None:
        """A request that returns from preemption arrives again, as it may have lost its last tokens."""
        self.leave(request_id)
        self._waiting[request_id] = None

    def leave(self, request_id: str) -> None:
        """An unknown id is no error."""
        self._waiting.pop(request_id, None)
        if request_id in self._followed:
            del self._followed[request_id]
            self._gone.append(request_id)

    def changes(self, *, is_resting: bool) -> tuple[list[str], list[str]]:
        """The requests to start following, and those to stop following. None is in both."""
        room = MAX_JOINING
        if is_resting:
            for request_id in list(islice(self._followed, RESTING_SAMPLE, None)):
                self.arrive(request_id)
            room = RESTING_SAMPLE - len(self._followed)
        joining = list(islice(self._waiting, room))
        for request_id in joining:
            self._followed[request_id] = self._waiting.pop(request_id)
        gone, self._gone = self._gone, []
        return joining, [request_id for request_id in gone if request_id not in self._followed]
