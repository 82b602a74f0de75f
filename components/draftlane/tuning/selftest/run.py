"""Runs a self-test, and writes its report."""

import os
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from draftlane import __version__
from draftlane.client import connect
from draftlane.errors import UsageError
from draftlane.tuning.child_server import refuse_frontend_flags
from draftlane.tuning.selftest.checklist import Checklist
from draftlane.tuning.selftest.deployed import check_cluster
from draftlane.tuning.selftest.launched import LaunchedTest, check_machine
from draftlane.tuning.selftest.machine import Machine, describe_machine
from draftlane.tuning.selftest.redaction import Redactor
from draftlane.tuning.selftest.result import Check, Result, Status
from draftlane.tuning.selftest.workload import SelftestArgs, default_sizes


@dataclass(frozen=True)
class Report:
    """It holds no secrets."""

    model: str
    method: str | None
    drafter: str | None
    flags: list[str]
    machine: Machine
    seconds: float
    results: Mapping[Check, Result]

    @property
    def has_failed(self) -> bool:
        return any(result.status is Status.FAIL for result in self.results.values())

    def to_json(self) -> dict[str, Any]:
        fields = asdict(self)
        checks = [{"name": check, **result} for check, result in fields.pop("results").items()]
        verdict = Status.FAIL if self.has_failed else Status.PASS
        return {"result": verdict, "draftlane": __version__, **fields, "checks": checks}


async def selftest(args: SelftestArgs) -> Report:
    """A failure is a result in the report. Only a wrong call raises."""
    refuse_frontend_flags(args.engine.engine_flags)
    if args.url and args.connector:
        raise UsageError("--connector starts a cluster, and --url tests one that is running; drop one.")
    if args.url and not args.engine.model and args.engine.to_flags():
        raise UsageError(
            "With --url, engine flags are for an aggregated server that is started here to compare with. "
            "Name its MODEL, or drop them."
        )
    began, machine = time.monotonic(), describe_machine(args.engine.hardware)
    checklist = Checklist()
    checklist.skip(args.skip, "--skip names it.")
    if args.url:
        model, method, drafter = await _test_cluster(args.url, args, machine, checklist)
    else:
        model, method, drafter = await _test_machine(args, machine, checklist)

    redactor = Redactor(args.engine.flags, os.environ, [args.api_key or ""])
    results = {
        check: Result(result.status, redactor.text(result.reason), redactor.everywhere(result.figures))
        for check, result in checklist.results.items()
    }
    seconds = round(time.monotonic() - began, 1)
    drafter = redactor.everywhere(drafter)
    return Report(redactor.text(model), method, drafter, redactor.flags(), machine, seconds, results)


async def _test_machine(
    args: SelftestArgs, machine: Machine, checklist: Checklist
) -> tuple[str, str | None, str | None]:
    """Returns the model, the method and the drafter."""
    model = args.engine.model or default_sizes(machine.hardware).model
    args = replace(args, engine=replace(args.engine, model=model))
    launch = check_machine(args, machine, checklist)
    if launch is None:
        checklist.skip(Check, "Nothing is started after that failure.")
        return model, None, None
    await LaunchedTest(args, launch, checklist).run()
    speculation = launch.config.speculation
    return (model, speculation.method, speculation.drafter) if speculation else (model, None, None)


async def _test_cluster(
    url: str, args: SelftestArgs, machine: Machine, checklist: Checklist
) -> tuple[str, str | None, str | None]:
    with checklist.catching_failure(Check):
        async with connect(url, args.api_key) as client:
            lane = await check_cluster(client, args, machine, checklist)
        checklist.skip(Check, "The cluster runs on machines of its own.")
        return lane.model, lane.method, lane.drafter
    return args.engine.model, None, None
