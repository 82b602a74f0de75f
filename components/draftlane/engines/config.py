"""Makes the `EngineConfig`, from what the operator asked for and what a backend has settled."""

import logging
from typing import Any

from draftlane.engines.vllm.command_line import parser_names, server_flags
from draftlane.engines.vllm.command_line.lora_modules import read_adapters
from draftlane.planning.args import EngineArgs
from draftlane.planning.config import EngineConfig
from draftlane.planning.flags import Flags
from draftlane.planning.recipes import Target
from draftlane.speculation.methods import Speculation

log = logging.getLogger(__name__)


def build_config(
    args: EngineArgs,
    speculation: Speculation | None,
    why: str,
    published: Target | None = None,
    *,
    flags: Flags,
    **settled: Any,
) -> EngineConfig:
    """`settled` has the fields that only the backend knows. A parser's flag replaces the recipe's parser."""
    from draftlane.cluster.dynamo import parsers  # `--help` has no need to load Dynamo's runtime.

    tool_call_parser = published.tool_call_parser if published else None
    reasoning_parser = published.reasoning_parser if published else None
    if args.tool_call_parser is not None:
        others = _in_vllm("tool_parsers", args.tool_call_parser, "tool-parser-plugin" in flags)
        tool_call_parser = parsers.tool_call_parser(args.tool_call_parser, others)
    if args.reasoning_parser is not None:
        others = _in_vllm("reasoning", args.reasoning_parser, "reasoning-parser-plugin" in flags)
        reasoning_parser = parsers.reasoning_parser(args.reasoning_parser, others)
    if flags.switch("enable-auto-tool-choice") and not (args.tool_call_parser or tool_call_parser):
        log.warning("--enable-auto-tool-choice has no effect without a parser; add --tool-call-parser")
    server_flags.refuse_unserved(flags)
    return EngineConfig(
        engine_flags=server_flags.for_engine(flags),
        api_flags=flags.only(*server_flags.API),
        adapters=read_adapters(flags),
        speculation=speculation,
        why=why,
        depth=args.depth if speculation else None,
        tool_call_parser=tool_call_parser,
        reasoning_parser=reasoning_parser,
        role=args.role,
        connector=args.connector,
        kv_offloading_dir=args.kv_offloading_dir,
        **settled,
    )


def _in_vllm(package: str, name: str, has_plugin: bool) -> frozenset[str]:
    """A plugin may register any name."""
    return frozenset([name]) if has_plugin else parser_names.installed(package)
