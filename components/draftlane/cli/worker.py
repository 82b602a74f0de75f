"""`draftlane worker`"""

import argparse
import logging
import re
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, NoReturn, cast

from draftlane.cli import engine_options, options, probes, stderr_filter
from draftlane.cluster.lane_identity import check_lane_name
from draftlane.cluster.settings import Servers
from draftlane.engines.backends import get_backend
from draftlane.errors import UsageError
from draftlane.planning.config import EngineConfig
from draftlane.planning.flags import Flags

if TYPE_CHECKING:
    from draftlane.engines.base import Engine
    from draftlane.engines.vllm.driver.engine import VllmEngine
    from draftlane.worker.registration import WorkerConfig

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    options.add_request_plane(parser)
    probes.add_arguments(parser)
    parser.add_argument(
        "--weight",
        type=options.share,
        metavar="SHARE",
        help="the lane's share of requests, as 5%%, unless it is running or has a policy",
    )
    parser.add_argument(
        "--shared-namespace",
        metavar="NAME",
        help="also serve under the bare model name in this Dynamo namespace, for upstream's frontend",
    )


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    engine_options.add_arguments(parser)
    engine_options.add_memory_arguments(parser)
    group = parser.add_argument_group("worker")
    group.add_argument(
        "--served-model-name",
        "--served_model_name",
        nargs="+",
        metavar="NAME",
        help="what clients ask for; the first is the one in answers and metrics. Default: MODEL",
    )
    group.add_argument(
        "--headless", action="store_true", help="run only this node's share of an engine that spans nodes"
    )
    group.add_argument(
        "--lane",
        metavar="NAME",
        help="the lane to join, such as a canary's; default: named after the drafter and the settings. "
        "A prefill worker then serves only that lane",
    )
    group.add_argument(
        "--engine",
        choices=("vllm", "dynamo", "sim"),
        default="vllm",
        help="dynamo forwards to the upstream worker at --endpoint dyn://NAMESPACE.COMPONENT.ENDPOINT, "
        "such as SGLang's, and waits --endpoint-timeout SECONDS for it; sim loads only a tokenizer",
    )
    group.add_argument(
        "--acceptance-window",
        type=options.amount,
        default=20.0,
        metavar="SECONDS",
        help="over which acceptance is compared with the lane's; 0: never withdraw. Default: %(default)g",
    )


def prepare(args: argparse.Namespace, flags: Flags) -> tuple["Engine", EngineConfig, "WorkerConfig"]:
    """Everything that can be refused before joining a cluster. No weights are loaded yet."""
    backend = get_backend(args.engine)
    config = replace(backend.plan(engine_options.engine_args(args, flags)), has_peers=args.command != "serve")
    name, *aliases = served_names(args, config)
    log.info("%s", config.why)
    engine = backend.create_engine(config)

    from draftlane.worker.registration import WorkerConfig

    worker_config = WorkerConfig(
        name, args.chat_template, tuple(aliases), acceptance_window=args.acceptance_window, lane=args.lane
    )
    return engine, config, worker_config


def served_names(args: argparse.Namespace, config: EngineConfig) -> list[str]:
    names = list(dict.fromkeys(args.served_model_name or ()))
    names = [name for name in names if name] or [args.model]
    for adapter in config.adapters:
        if adapter.name in names:
            raise UsageError(
                f"The model and an adapter are both called {adapter.name!r}. Rename the adapter."
            )
    return names


def validate(args: argparse.Namespace, flags: Flags) -> None:
    """Refuses what is wrong with a worker's own flags."""
    if args.lane is not None:
        check_lane_name(args.lane)
    has_replicas = (flags.count("data-parallel-size") or 1) > 1
    if args.headless and not ((flags.spans_nodes or has_replicas) and args.engine == "vllm"):
        raise UsageError(
            "--headless joins a vLLM engine that another node leads. Give it that node's flags, "
            "with --nnodes or --data-parallel-size."
        )
    if flags.number("node-rank") and not (args.headless or has_replicas):
        raise UsageError("Only the node with --node-rank 0 takes requests. Add --headless on the others.")


def validate_membership(args: argparse.Namespace) -> None:
    """For the flags that only a worker in a cluster has."""
    if args.weight is not None and args.role == "prefill":
        raise UsageError(
            "--weight is a lane's, and a prefill worker has none. Give it to the decode workers."
        )
    if args.shared_namespace and args.role != "agg":
        raise UsageError("--shared-namespace would pair any prefill worker with any decode worker. Drop it.")
    if args.shared_namespace and not re.fullmatch(r"[a-z0-9_-]+", args.shared_namespace):
        raise UsageError("--shared-namespace takes lower-case letters, digits, - and _.")
    if args.shared_namespace and re.match(r"(v\d+-)?draftlane", args.shared_namespace):
        raise UsageError("--shared-namespace begins like the namespaces of our lanes. Choose another.")


def run_headless(args: argparse.Namespace, flags: Flags) -> NoReturn:
    probes.listen(args)
    engine, _, _ = prepare(args, flags)
    log.info("Headless: this node serves no HTTP, and works for the engine's first node")
    cast("VllmEngine", engine).run_headless()
    sys.exit(0)


def run(args: argparse.Namespace, engine_flags: Flags) -> int:
    stderr_filter.mute()
    validate(args, engine_flags)
    validate_membership(args)
    if args.headless:
        run_headless(args, engine_flags)
    state = probes.listen(args)
    engine, config, worker_config = prepare(args, engine_flags)
    worker_config = replace(worker_config, shared_namespace=args.shared_namespace, weight=args.weight)

    from draftlane.cli.lifecycle import run_until_stopped
    from draftlane.cluster.connection import join
    from draftlane.worker.service import run_worker

    @asynccontextmanager
    async def worker() -> AsyncIterator[probes.Component]:
        async with (
            join(Servers.from_environment(), args.request_plane) as cluster,
            run_worker(cluster, engine, config, worker_config) as running,
        ):
            yield running

    run_until_stopped(worker(), state)
