"""What a sweep measures: a server that it starts itself, or a lane of a running deployment."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass

from draftlane.cluster.status import Depth
from draftlane.tuning.lanes import LaneHandle


@dataclass(frozen=True)
class BenchmarkTarget:
    name: str
    ceiling: int
    """0 without a drafter."""
    open: Callable[[], AbstractAsyncContextManager[LaneHandle]]
    command: Callable[[Depth | None], list[str]]
    """What an operator would type to serve this way."""
    context_length: int | None = None
    """Where it may be below the baseline's."""
    variant: str = ""
    """What sets it apart from the usual way to run its drafter."""
