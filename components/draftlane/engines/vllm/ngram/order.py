"""What the scheduler tells the drafter in the worker about a step, and what comes back with its output."""

from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from vllm.v1.outputs import ModelRunnerOutput

from draftlane.speculation.governor.plan import DraftReport, DraftRequest, Plan


class Order(NamedTuple):
    """Travels on the `SchedulerOutput`, as its attribute `draftlane`."""

    plan: Plan
    added: list[DraftRequest]
    removed: list[str]


@dataclass
class ReportedOutput(ModelRunnerOutput):  # type: ignore[misc]
    report: DraftReport | None = None

    @classmethod
    def of(cls, output: Any, report: DraftReport) -> "ReportedOutput":
        return cls(**{name: getattr(output, name) for name in _FIELDS}, report=report)


_FIELDS = [field.name for field in fields(ModelRunnerOutput)]
