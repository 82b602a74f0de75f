"""What a rule reports."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import StrEnum

from draftlane.errors import DraftlaneError


class Severity(StrEnum):
    ERROR = "error"
    """The engine would refuse it, crash on it, or run a drafter that cannot work."""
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


def error(field: str, problem: str, fix: str) -> Finding:
    return Finding(Severity.ERROR, field, problem, fix)


def warning(field: str, problem: str, fix: str) -> Finding:
    return Finding(Severity.WARNING, field, problem, fix)


def note(field: str, problem: str, fix: str) -> Finding:
    return Finding(Severity.NOTE, field, problem, fix)


def errors_in(findings: Iterable[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.severity is Severity.ERROR]


def raise_errors(findings: Iterable[Finding]) -> None:
    errors = errors_in(findings)
    if len(errors) == 1:
        raise DraftlaneError(f"{errors[0]} (--skip-check starts anyway)")
    if errors:
        listed = "".join(f"\n  {error}" for error in errors)
        raise DraftlaneError(f"{len(errors)} checks failed (--skip-check starts anyway):{listed}")
