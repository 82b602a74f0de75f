"""The simulated engine behind the `Backend` protocol. It takes a drafter's flags as vLLM's backend does."""

from dataclasses import replace

from draftlane.engines.base import Backend, Engine
from draftlane.engines.config import build_config
from draftlane.engines.sim.engine import SimEngine
from draftlane.engines.sim.settings import SimSettings
from draftlane.engines.vllm.command_line import server_flags
from draftlane.engines.vllm.command_line.flag_problems import flag_problems
from draftlane.engines.vllm.command_line.flag_table import all_flags
from draftlane.engines.vllm.command_line.speculative_config import read_speculative_args
from draftlane.engines.vllm.plan.sizing import size_drafter
from draftlane.planning.args import EngineArgs
from draftlane.planning.choice import for_role
from draftlane.planning.config import EngineConfig, PreflightResult
from draftlane.planning.flags import Flags
from draftlane.planning.hardware import Hardware
from draftlane.planning.ngram import refuse_memory_above_the_machines, unused_flags, with_ngram
from draftlane.speculation.methods import Method

_WHY = "The engine is simulated: its text is filler and its speed is set by flags."
_FOR_FRONTEND = (*server_flags.API, *server_flags.READ_BY_THE_RENDERER)


class SimBackend(Backend):
    def check(self, args: EngineArgs) -> PreflightResult:
        """It reads no checkpoint, so `auto` is n-gram."""
        requested = read_speculative_args(args, Flags())
        refuse_memory_above_the_machines(requested)
        if requested.method == "auto":
            requested = replace(requested, method=Method.DRAFT if requested.drafter else Method.NGRAM)
        chosen, _ = for_role((requested, _WHY), args.role)
        speculation = None if chosen.method == "off" else with_ngram(size_drafter(chosen), chosen)
        unused = unused_flags(requested, speculation)
        config = build_config(
            args,
            speculation,
            f"{_WHY} {unused}" if unused else _WHY,
            model=args.model,
            hardware=args.hardware or Hardware.CPU,
            flags=args.engine_flags,
        )
        findings = list(flag_problems(args.engine_flags.only(*_FOR_FRONTEND), all_flags()))
        return PreflightResult(config, findings, candidates=[Method.NGRAM.value])

    def create_engine(self, config: EngineConfig) -> Engine:
        flags = config.engine_flags.without("enable-lora", *server_flags.READ_BY_THE_RENDERER)
        return SimEngine(config, SimSettings.from_flags(flags))
