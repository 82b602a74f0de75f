"""What a worker reports of its drafter: acceptance at the first position, which depth does not change."""

from collections.abc import Sequence
from dataclasses import dataclass

COLLAPSED = 1 / 3
"""Acceptance below this share of a reference has collapsed."""
USELESS = 0.03
"""Below this a drafter counts as broken even if it was never better, as when it is for another target."""


@dataclass(frozen=True)
class Health:
    acceptance: float | None = None
    """Over the last window."""
    usual: float | None = None
    withdrawn: bool = False

    @property
    def has_dropped(self) -> bool:
        return self.acceptance is not None and self.acceptance < max(USELESS, COLLAPSED * (self.usual or 0))


def has_dropped_for_all(workers: Sequence[Health]) -> bool:
    measured = [worker for worker in workers if worker.acceptance is not None and not worker.withdrawn]
    return bool(measured) and all(worker.has_dropped for worker in measured)
