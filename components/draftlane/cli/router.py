"""`draftlane router`"""

import argparse
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from draftlane.cli import probes, stderr_filter
from draftlane.cluster.settings import Servers
from draftlane.planning.flags import Flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "It needs only NATS_SERVER."
    probes.add_arguments(parser)


def run(args: argparse.Namespace, vllm_flags: Flags) -> int:
    stderr_filter.mute()
    state = probes.listen(args)

    from draftlane.cli.lifecycle import run_until_stopped
    from draftlane.cluster.bus import connect_nats
    from draftlane.router.service import run_router

    @asynccontextmanager
    async def router() -> AsyncIterator[probes.Component]:
        async with connect_nats(Servers.from_environment()) as bus, run_router(bus) as running:
            yield running

    run_until_stopped(router(), state)
