"""The self-test of this machine, on servers that it starts one after another."""

import time
from dataclasses import dataclass, replace

from draftlane.engines.backends import get_backend
from draftlane.engines.vllm.backend import VllmBackend
from draftlane.engines.vllm.plan.memory import share_of_gpu
from draftlane.errors import UsageError
from draftlane.planning.args import EngineArgs
from draftlane.planning.config import EngineConfig
from draftlane.speculation.methods import Method
from draftlane.tuning.child_server import serving_lane
from draftlane.tuning.lanes import LaneHandle
from draftlane.tuning.selftest.checklist import Checklist
from draftlane.tuning.selftest.drafting import DraftingChecks
from draftlane.tuning.selftest.machine import Machine
from draftlane.tuning.selftest.reference import Reference, record_reference
from draftlane.tuning.selftest.result import DRAFTING, SPLIT, Check
from draftlane.tuning.selftest.split_cluster import SplitCluster
from draftlane.tuning.selftest.transfer import TransferChecks
from draftlane.tuning.selftest.verdicts import engine as engine_verdicts
from draftlane.tuning.selftest.verdicts import machine as machine_verdicts
from draftlane.tuning.selftest.workload import SelftestArgs
from draftlane.tuning.verdict import Round
from draftlane.tuning.verify import default_tolerance, server_args


@dataclass(frozen=True)
class Launch:
    config: EngineConfig
    speculating: EngineArgs
    plain: EngineArgs
    planned_runner: str | None


def check_machine(args: SelftestArgs, machine: Machine, checklist: Checklist) -> Launch | None:
    """None after a failure. No weights are downloaded."""
    checklist.record(Check.CHIP, machine_verdicts.chip(machine))
    checklist.record(Check.DRIVER, machine_verdicts.driver(machine))
    if checklist.any_failed(Check.CHIP, Check.DRIVER):
        return None
    with checklist.catching_failure(Check):
        checklist.begin(Check.PLAN, "reading the checkpoints' headers")
        backend, runner, gpu_share = get_backend(args.engine.engine), None, 1.0
        if isinstance(backend, VllmBackend):
            preflight, context = backend.inspect(args.engine)
            runner, gpu_share = "V2" if context.uses_runner_v2 else "V1", share_of_gpu(context)
        else:
            preflight = backend.check(args.engine)
        checklist.record(Check.PLAN, machine_verdicts.plan(preflight))
        checklist.record(Check.MEMORY, machine_verdicts.memory(machine, preflight, gpu_share))
        if not checklist.any_failed(Check.PLAN, Check.MEMORY):
            engine, config = args.engine, preflight.config
            if config.speculation and config.speculation.mixes_ngram and not engine.mix_ngram:
                # Lookups would hide a fault in the model drafter, so fusing has a server of its own.
                engine = replace(engine, mix_ngram=False)
                config = backend.plan(engine)
            return Launch(config, *server_args(engine, args.prompts, config), runner)
    return None


class LaunchedTest:
    def __init__(self, args: SelftestArgs, launch: Launch, checklist: Checklist) -> None:
        self._args, self._launch, self._checklist = args, launch, checklist
        self._plain_seconds = 0.0
        self._aggregated: Round | None = None

    async def run(self) -> None:
        checklist, config, connector = self._checklist, self._launch.config, self._args.connector
        split = None
        if connector is None:
            checklist.skip(SPLIT, "Give --connector, or --url for a running cluster.")
        else:
            with checklist.catching_failure(SPLIT):
                checklist.begin(Check.TRANSFER, "dividing the machine between two workers")
                split = SplitCluster.plan(self._args.engine, connector, config.hardware)
        if config.speculation is None:
            checklist.skip(DRAFTING, "There is no drafter.")
        mixed = self._plan_mixing()

        reference = None
        with checklist.catching_failure(Check):
            reference = await self._without_drafter()
        if reference is None:
            return
        if config.speculation is not None:
            with checklist.catching_failure(Check):
                await self._with_drafter(reference)
        if mixed and checklist.is_open(Check.MIX_NGRAM):
            with checklist.catching_failure(()):
                await self._mixed(mixed, reference)
        if split and any(map(checklist.is_open, SPLIT)):
            with checklist.catching_failure(SPLIT):
                await self._split(split, reference)

    def _plan_mixing(self) -> EngineArgs | None:
        """The server that `mix-ngram` needs, unless the first one already mixes."""
        speculation = self._launch.config.speculation
        if speculation is None or speculation.mixes_ngram or not self._checklist.is_open(Check.MIX_NGRAM):
            return None
        mixed = replace(self._launch.speculating, mix_ngram=True)
        if obstacle := self._obstacle_to_mixing(mixed, speculation.method):
            self._checklist.skip([Check.MIX_NGRAM], obstacle)
            return None
        return mixed

    def _obstacle_to_mixing(self, mixed: EngineArgs, method: Method) -> str | None:
        if not method.has_weights:
            return f"It needs a model drafter, and this is {method}."
        if self._args.engine.mix_ngram is False:
            return "--no-mix-ngram turns it off."
        try:
            errors = get_backend(mixed.engine).check(mixed).errors
        except UsageError as error:
            return f"{str(error).partition('; ')[0]}."
        return f"With it, {errors[0]}." if errors else None

    async def _without_drafter(self) -> Reference:
        config = self._launch.config
        self._checklist.begin(Check.START, f"starting {config.model} with no drafter")
        began = time.monotonic()
        async with serving_lane(self._launch.plain, **config.env) as lane:
            self._plain_seconds = time.monotonic() - began
            if config.speculation is None:
                self._record_start(lane, self._plain_seconds, None)
            context = lane.status.context_length
            if config.full_context:
                context //= 4  # Memory may be short, and a drafter leaves less.
            context = min(context, config.drafter_context or context)
            workload = self._args.workload(config.hardware, default_tolerance(config))
            return await record_reference(lane, workload, context, self._checklist)

    async def _with_drafter(self, reference: Reference) -> None:
        checklist, launch = self._checklist, self._launch
        checklist.begin(Check.START, "starting it with the drafter")
        began = time.monotonic()
        async with serving_lane(launch.speculating, **launch.config.env) as lane:
            self._record_start(lane, time.monotonic() - began, self._plain_seconds)
            checks = DraftingChecks(lane, reference)
            await checklist.run(Check.GREEDY, "comparing with plain decoding", checks.greedy)
            await checklist.run(Check.SCHEMA, "comparing under a JSON schema", checks.schema)
            if launch.speculating.mix_ngram:
                await checklist.run(Check.MIX_NGRAM, "comparing with plain decoding", checks.mixed)
            await checklist.run(Check.BATCH, "measuring acceptance as the batch grows", checks.batch)
            await checklist.run(Check.RESUME, "measuring acceptance after depth 0", checks.resume)
            await checklist.run(Check.PREFIX, "repeating a long prompt", checks.prefix)
            await checklist.run(Check.SPEED, "timing auto and pinned depths", checks.speed)
            if checklist.is_open(Check.TRANSFER):
                checklist.begin(Check.TRANSFER, "measuring acceptance without a transfer")
                self._aggregated = await checks.long_round()

    async def _mixed(self, engine: EngineArgs, reference: Reference) -> None:
        self._checklist.begin(Check.MIX_NGRAM, "starting it with the n-gram drafter beside the model's")
        async with serving_lane(engine, **self._launch.config.env) as lane:
            checks = DraftingChecks(lane, reference)
            await self._checklist.run(Check.MIX_NGRAM, "comparing with plain decoding", checks.mixed)

    async def _split(self, cluster: SplitCluster, reference: Reference) -> None:
        checklist = self._checklist
        checklist.begin(next(filter(checklist.is_open, SPLIT)), "starting a prefill and a decode worker")
        async with cluster.running(self._launch.speculating) as lane:
            checks = TransferChecks(lane, reference)
            await checklist.run(
                Check.TRANSFER, "sending long prompts", lambda: checks.at_both_ends(self._aggregated)
            )
            await checklist.run(Check.BORDERS, "sending prompts that end near a block's end", checks.borders)
            await checklist.run(Check.CANCEL, "disconnecting clients", checks.cancel)

    def _record_start(self, lane: LaneHandle, seconds: float, plain_seconds: float | None) -> None:
        self._checklist.record(Check.START, engine_verdicts.start(seconds, plain_seconds))
        for check, result in engine_verdicts.of_lane(lane.status, self._launch.planned_runner).items():
            self._checklist.record(check, result)
