"""What frontends tell each other, and the workers, about the requests that they hold."""

import time
from dataclasses import astuple, dataclass
from operator import add

from draftlane.cluster.messages import NAMESPACE_PREFIX, Message

QUEUES = f"{NAMESPACE_PREFIX}.queues"
BACKLOGS = f"{NAMESPACE_PREFIX}.backlogs"
QUEUE_SILENCE_SECONDS = 3
"""What a frontend has said no longer counts after this."""


@dataclass(slots=True)
class TeamUsage:
    in_flight: int = 0
    waiting: int = 0
    """Those of them that are in the queue."""
    requests: int = 0
    tokens: int = 0
    refused: int = 0
    """These three count from the frontend's start."""
    charged: int = 0
    """`tokens`, and what the requests under way are taken to need."""

    @property
    def running(self) -> int:
        return self.in_flight - self.waiting

    def __add__(self, other: "TeamUsage") -> "TeamUsage":
        return TeamUsage(*map(add, astuple(self), astuple(other)))


class QueueReport(Message):
    """Published on `QUEUES` by each process of each frontend."""

    frontend: str
    teams: dict[str, TeamUsage]
    choices: dict[str, int]
    """Under way in each lane, by its address."""


class Backlog(Message):
    """Published on `BACKLOGS`: a frontend's waiting requests, spread over the workers that they wait for."""

    frontend: str
    by_worker: dict[str, int]


class Backlogs:
    """A worker reports its part as its own, so that whatever watches its queue also sees the frontends'."""

    def __init__(self) -> None:
        self._heard: dict[str, tuple[float, Backlog]] = {}

    def on_message(self, data: bytes) -> None:
        backlog = Backlog.model_validate_json(data)
        self._heard[backlog.frontend] = time.monotonic(), backlog

    def of(self, worker: str) -> int:
        since = time.monotonic() - QUEUE_SILENCE_SECONDS
        self._heard = {name: heard for name, heard in self._heard.items() if heard[0] > since}
        return sum(backlog.by_worker.get(worker, 0) for _, backlog in self._heard.values())
