"""What a rule reports."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import StrEnum

from draftlane.planning.context import CheckContext


class Severity(StrEnum):
    ERROR = "error"
    """vLLM would refuse it, crash on it, or run a drafter that cannot work."""
    WARNING = "warning"
    """It may run, but worse than it should; or the files do not tell."""
    NOTE = "note"
    """It is right, and has a price that is better known in advance."""


@dataclass(frozen=True)
class Finding:
    severity: Severity
    field: str
    """The config key, tensor or flag at fault."""
    problem: str
    """With both values, where two disagree."""
    fix: str

    def __str__(self) -> str:
        return f"{self.field}: {self.problem}; {self.fix}"


Findings = Iterator[Finding]
Rule = Callable[[CheckContext], Findings]


def error(field: str, problem: str, fix: str) -> Finding:
    return Finding(Severity.ERROR, field, problem, fix)


def warning(field: str, problem: str, fix: str) -> Finding:
    return Finding(Severity.WARNING, field, problem, fix)


def note(field: str, problem: str, fix: str) -> Finding:
    return Finding(Severity.NOTE, field, problem, fix)
