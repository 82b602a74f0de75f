"""`draftlane worker`"""

import argparse
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from draftlane.cli import chatter, engine_options, options
from draftlane.cluster.settings import Servers
from draftlane.errors import UsageError
from draftlane.worker.plan import Plan

if TYPE_CHECKING:
    from draftlane.worker.card import Offer
    from draftlane.worker.engine import Engine

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    options.add_request_plane(parser)


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    engine_options.add_arguments(parser)
    group = parser.add_argument_group("worker")
    group.add_argument(
        "--served-model-name",
        "--served_model_name",
        metavar="NAME",
        help="what clients ask for; default: MODEL",
    )
    group.add_argument(
        "--chat-template", "--chat_template", type=Path, metavar="FILE", help="in place of the model's own"
    )
    group.add_argument("--engine", choices=("vllm", "sim"), default="vllm", help="sim loads only a tokenizer")
    group.add_argument("--role", choices=("agg",), default="agg", help="agg prefills and decodes")


def prepare(args: argparse.Namespace, flags: list[str]) -> tuple["Engine", Plan, "Offer"]:
    """Everything that can be refused before joining a cluster. No weights are loaded yet."""
    if args.chat_template and not args.chat_template.is_file():
        raise UsageError(f"--chat-template {args.chat_template} is not a file.")
    for flag, ours in (("--port", "--http-port"), ("--host", "--http-host")):
        if any(given.partition("=")[0] == flag for given in flags):
            raise UsageError(f"{flag} is spelt {ours} here, and belongs to the frontend.")
    engine, plan = (_simulated if args.engine == "sim" else _vllm)(args, flags)

    from draftlane.worker.card import Offer

    template = args.chat_template.absolute() if args.chat_template else None
    return engine, plan, Offer(args.served_model_name or args.model, template)


def _vllm(args: argparse.Namespace, flags: list[str]) -> tuple["Engine", Plan]:
    from draftlane.worker.vllm import environment

    plan = engine_options.plan_from(args, flags)
    log.info("%s", plan.why)
    environment.prepare(plan.env)

    from draftlane.worker.vllm.engine import VllmEngine

    return VllmEngine(plan), plan


def _simulated(args: argparse.Namespace, flags: list[str]) -> tuple["Engine", Plan]:
    from draftlane.speculation.hardware import Hardware
    from draftlane.worker.preflight import parsers
    from draftlane.worker.sim.engine import SimEngine
    from draftlane.worker.sim.settings import SimSettings

    speculation, depth = engine_options.speculation_from(args)
    plan = Plan(
        args.model,
        Hardware.CPU,
        speculation,
        "The engine is simulated: its text is filler and its speed is set by flags.",
        depth,
        tool_call_parser=parsers.tool_call_parser(args.tool_call_parser),
        reasoning_parser=parsers.reasoning_parser(args.reasoning_parser),
    )
    log.info("%s", plan.why)
    return SimEngine(plan, SimSettings.from_flags(flags)), plan


def run(args: argparse.Namespace, vllm_flags: list[str]) -> int:
    chatter.mute()
    engine, plan, offer = prepare(args, vllm_flags)

    from draftlane.cli.lifecycle import run_until_stopped
    from draftlane.cluster.connection import join
    from draftlane.worker.service import run_worker

    @asynccontextmanager
    async def worker() -> AsyncIterator[None]:
        async with (
            join(Servers.from_environment(), args.request_plane) as cluster,
            run_worker(cluster, engine, plan, offer),
        ):
            yield

    run_until_stopped(worker())
