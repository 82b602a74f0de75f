"""The self-test of a running cluster. It sends a few requests, and changes no policy."""

from collections.abc import Sequence
from dataclasses import replace

from draftlane.client import Client
from draftlane.cluster.status import LaneStatus
from draftlane.planning.hardware import Hardware
from draftlane.tuning.child_server import serving_lane
from draftlane.tuning.compare import HALF_TOLERANCE
from draftlane.tuning.lanes import LaneHandle
from draftlane.tuning.selftest.checklist import Checklist
from draftlane.tuning.selftest.launched import check_machine
from draftlane.tuning.selftest.machine import Machine
from draftlane.tuning.selftest.reference import Reference, record_reference
from draftlane.tuning.selftest.result import DRAFTING, Check, Result, Status
from draftlane.tuning.selftest.transfer import TransferChecks
from draftlane.tuning.selftest.verdicts import engine as engine_verdicts
from draftlane.tuning.selftest.workload import SelftestArgs
from draftlane.tuning.sweep.deployed import lanes_of_model

_WORST_FIRST = (Status.FAIL, Status.SKIPPED, Status.PASS)


async def check_cluster(
    client: Client, args: SelftestArgs, machine: Machine, checklist: Checklist
) -> LaneStatus:
    """Returns the lane that was described: one that is split and drafts, as far as there is one."""
    checklist.skip(
        [*DRAFTING, Check.BORDERS, Check.CANCEL], "It would disturb a running cluster; drop --url."
    )
    checklist.begin(Check.START, "asking the cluster for its lanes")
    served = (await client.status()).lanes
    # MODEL may name the checkpoint of a model that is served under another name.
    is_alias = len({lane.model for lane in served}) == 1
    lanes = lanes_of_model(served, None if is_alias else args.engine.model or None)
    checklist.skip([Check.START], "The cluster was already running.")
    described = max(lanes, key=lambda lane: (lane.role == "decode", lane.method is not None))
    for check, result in engine_verdicts.of_lane(described).items():
        checklist.record(check, result)

    split = [lane for lane in lanes if lane.role == "decode"]
    if not split:
        checklist.skip([Check.TRANSFER], "The cluster has no decode worker.")
    if checklist.is_open(Check.TRANSFER):
        reference = await _aggregated_answers(client, lanes, args, machine, checklist)
        if reference is not None:
            await checklist.run(
                Check.TRANSFER, "sending long prompts", lambda: _worst(client, split, reference)
            )
    return described


async def _worst(client: Client, lanes: Sequence[LaneStatus], reference: Reference) -> Result:
    results = [await TransferChecks(LaneHandle(client, lane), reference).as_deployed() for lane in lanes]
    return min(results, key=lambda result: _WORST_FIRST.index(result.status))


async def _aggregated_answers(
    client: Client, lanes: Sequence[LaneStatus], args: SelftestArgs, machine: Machine, checklist: Checklist
) -> Reference | None:
    """From an aggregated lane of the cluster, or else from a server on this machine."""
    context = min(lane.context_length for lane in lanes)
    aggregated = [lane for lane in lanes if lane.role == "agg"]
    if aggregated:
        lane = min(aggregated, key=lambda lane: lane.method is not None)
        setup = lane.workers[0].setup
        is_on_gpu = setup is not None and setup.device != "cpu"
        workload = args.workload(Hardware.CUDA if is_on_gpu else Hardware.CPU, HALF_TOLERANCE)
        return await record_reference(LaneHandle(client, lane), workload, context, checklist)
    if not args.engine.model:
        reason = (
            "The cluster has no aggregated lane to compare with. Name the MODEL, and one is started here."
        )
        checklist.skip([Check.TRANSFER], reason)
        return None
    launch = check_machine(replace(args, engine=args.engine.without_drafter()), machine, checklist)
    if launch is None:
        checklist.skip([Check.TRANSFER], "This machine cannot run the aggregated server to compare with.")
        return None
    checklist.begin(Check.TRANSFER, f"starting {launch.config.model} here, to compare with")
    async with serving_lane(launch.plain, **launch.config.env) as local:
        workload = args.workload(machine.hardware, HALF_TOLERANCE)
        return await record_reference(local, workload, min(context, local.status.context_length), checklist)
