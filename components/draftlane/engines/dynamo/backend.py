"""An upstream worker behind the `Backend` protocol. That worker has chosen the drafter and the depth."""

from draftlane.engines.base import Backend, Engine
from draftlane.engines.config import build_config
from draftlane.engines.dynamo.settings import FLAGS, DynamoConfig, DynamoSettings
from draftlane.engines.vllm.command_line.server_flags import ALREADY_SO, API
from draftlane.engines.vllm.command_line.speculative_config import parse_speculate
from draftlane.errors import UsageError
from draftlane.planning import recipes
from draftlane.planning.args import EngineArgs
from draftlane.planning.config import EngineConfig, PreflightResult
from draftlane.planning.flags import Flags
from draftlane.planning.hardware import Hardware
from draftlane.planning.kv_format import Role


class DynamoBackend(Backend):
    def check(self, args: EngineArgs) -> PreflightResult:
        """The rest is checked against the upstream worker's model card, when the engine starts."""
        flags = args.engine_flags
        _refuse_unused(args, flags)
        settings = DynamoSettings.from_flags(flags)
        config = build_config(
            args,
            None,
            f"The upstream worker at {settings.endpoint} runs the model, and chooses how to draft.",
            published=recipes.find(args.model),
            model=args.model,
            hardware=args.hardware or Hardware.CPU,
            flags=flags.without(*FLAGS),
        )
        expected = parse_speculate(args.speculate or "auto")
        return PreflightResult(DynamoConfig(**vars(config), settings=settings, args=args, expected=expected))

    def create_engine(self, config: EngineConfig) -> Engine:
        from draftlane.engines.dynamo.engine import DynamoEngine

        assert isinstance(config, DynamoConfig)
        return DynamoEngine(config)


def _refuse_unused(args: EngineArgs, flags: Flags) -> None:
    if args.role is not Role.AGG:
        raise UsageError(
            f"--role {args.role} cannot go with --engine dynamo, whose lanes are aggregated; drop it"
        )
    given = {
        "--depth": args.depth is not None,
        "--max-depth": args.max_depth is not None,
        "--speculative-config": args.speculative_config is not None,
        "--ngram-memory": args.ngram_memory is not None,
        "--ngram-state": args.ngram_state is not None,
        "--kv-offloading-dir": args.kv_offloading_dir is not None,
        "--mix-ngram": args.mix_ngram is True,
        "--no-mix-ngram": args.mix_ngram is False,
    }
    unused = [flag for flag, is_given in given.items() if is_given]
    unused += [flag.spelling for flag in flags.without(*FLAGS, "trust-remote-code", *API, *ALREADY_SO)]
    if unused:
        own = ", ".join(f"--{name}" for name in FLAGS)
        raise UsageError(
            f"{unused[0]} has no effect with --engine dynamo, which takes {own}; "
            "give the engine's own flags to the upstream worker"
        )
